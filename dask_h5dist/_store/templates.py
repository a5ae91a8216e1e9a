"""Templates: lazy jobs that are never computed, and whose partitions regions fill instead.

The job of a new store has an unsealed master, which takes regions as it is. Any other has only a plan, so
that nothing is destroyed. The first region commits that plan with placeholders for its partitions.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from dask_h5dist._io import storage
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import Plan
from dask_h5dist._store.commit import commit
from dask_h5dist._store.job import Request, in_place, seal_store, staged
from dask_h5dist._store.locate import Target, destination
from dask_h5dist._store.metadata import Snapshot, metadata_of
from dask_h5dist._store.plans import is_committed, plan_metadata, plans
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.staged import job_message, planned_change
from dask_h5dist._store.transaction import token_of
from dask_h5dist.errors import ConflictError, H5DistError

LayOut = Callable[[Sequence[PartitionWriter]], object]


def waiting_template(target: Target) -> list[tuple[Path, Plan]]:
    """The plans of the newest lazy call that has a job for the group, parents first."""
    path, _, root = destination(target.given)
    waiting = [
        (file, plan) for file, plan in plans(path) if plan.template_jobs and not plan.is_committed(root)
    ]
    for token in (token_of(plan.job) for _, plan in waiting if plan.group == target.group):
        own = sorted(
            (each for each in waiting if token_of(each[1].job) == token), key=lambda each: each[1].group
        )
        if own[0][1].applies_to(root):
            if len(own) < own[0][1].template_jobs and not is_committed(path, own[0][1].job):
                raise ConflictError(
                    f"Another job has discarded part of the template for {path}; write it again."
                )
            return own
    return []


def commit_template(target: Target, template: Sequence[tuple[Path, Plan]], lay_out: LayOut) -> None:
    """Any number of processes may do this at once."""
    path, _, root = destination(target.given)
    first = template[0][1]
    try:
        jobs = [staged(path, root, file, plan, plan_metadata(file, plan).ids) for file, plan in template]
        lay_out([writer for job in jobs for writer in job.slots.values()])
        changes = [planned_change(path, file, plan) for file, plan in template]

        def replay(snapshot: Snapshot | None) -> Snapshot:
            for change in changes:
                snapshot = change(snapshot)
            assert snapshot is not None
            return snapshot

        commit(path, replay, job_message(first), lambda: all(storage.exists(file) for file, _ in template))
    except (H5DistError, FileNotFoundError):
        if not is_committed(path, first.job):
            raise
        return
    for job in jobs:
        job.finish({})


def seal_template(master: Master, lay_out: LayOut) -> None:
    """Give each absent partition of a new store a placeholder, so that the store takes commits."""
    request = Request(master.schema, [], metadata_of(master), master.group.token, master.extra)
    present = set(storage.list_folder(master.path.parent))
    lay_out(
        [writer for writer in in_place(master, request).slots.values() if writer.path.name not in present]
    )
    seal_store(master.path, master.manifest.store)


def seal_if_filled(master: Master) -> None:
    """From then on, an absent partition is lost."""
    manifest = master.manifest
    if manifest.is_template and set(manifest.file_names()) <= set(storage.list_folder(master.path.parent)):
        with suppress(ConflictError):  # It has been replaced meanwhile.
            seal_store(master.path, manifest.store)
