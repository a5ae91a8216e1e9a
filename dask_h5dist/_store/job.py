"""A job: one call's write to a store, as a writer for each partition and a last step."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from dask_h5dist._io import disk, storage
from dask_h5dist._io.tempfiles import remove_abandoned
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import UNKNOWN_ROWS, Header, Plan, block_of, make_tag
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Schema
from dask_h5dist._store.commit import commit
from dask_h5dist._store.master import (
    RevisionProbe,
    amend_master,
    current_master,
    retry_on_new_revision,
    revision_of,
)
from dask_h5dist._store.metadata import StoreMetadata, read_metadata
from dask_h5dist._store.plans import (
    discard,
    discard_stale,
    is_committed,
    plans,
    read_plan,
    running,
    write_plan,
)
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist.errors import ConflictError


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """Everything that a job is to store, except the rows."""

    schema: Schema
    lengths: list[int | None]  # Rows of each block; None where unknown.
    metadata: StoreMetadata
    token: str
    extra: Mapping[str, Any]
    placeholders: bool = False  # Whether the job only lays the store out, for others to fill.
    in_memory: bool = False  # Whether the token is a checksum of the values, and not a name of Dask's.

    @property
    def known(self) -> list[int] | None:
        """The lengths of the partitions, if all are known."""
        return None if None in self.lengths else [rows for rows in self.lengths if rows]


@dataclass(frozen=True, slots=True)
class Finish:
    """The last step of a job. Call it with the rows of each block whose length was unknown."""

    master: Path
    store: str
    plan: Path | None = None
    job: str = ""

    def __call__(self, counts: Mapping[int, int]) -> Path:
        if self.plan:
            with running(self.job):
                commit(self.master, self.plan, self.job, counts)
        else:
            _seal(self.master, self.store)
            discard_stale(self.master)
            remove_abandoned(self.master.parent)
        return self.master

    @property
    def committed(self) -> bool:
        """Whether a staged job has been committed, so that only cleaning up is left."""
        return self.plan is not None and is_committed(self.master, self.job)

    def abandon(self) -> None:
        """Drop a staged job that can never succeed."""
        if self.plan and (plan := read_plan(self.plan)):
            discard(self.plan, plan, self.master)


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    slots: Mapping[int, PartitionWriter]  # By block. Blocks known to be empty have none.
    finish: Finish
    resumed: bool = False  # Whether some partitions may be written already.
    plan: Plan | None = None  # Of a staged job.

    def keep_plan(self) -> None:
        """Keep the plan of a committed job on disk, so that a repeated call sees that it is done."""
        if self.plan and self.finish.plan and not storage.exists(self.finish.plan):
            master = self.finish.master
            write_plan(master, self.plan, read_metadata(master, self.plan.store, self.plan.schema))

    def discard_if_conflicting(self) -> None:
        """Remove the files of an uncommitted staged job, if another writer has committed first."""
        if (path := self.finish.plan) is None:
            return
        plan = read_plan(path)
        if plan and plan.base == revision_of(self.finish.master):
            return
        # Without its plan the job is either discarded, or another process has taken it over.
        if plan is None and any(other.job == self.finish.job for _, other in plans(self.finish.master)):
            return
        if not self.finish.committed:
            for file in (*(slot.path for slot in self.slots.values()), path):
                disk.remove(file)


def _seal(path: Path, store: str) -> None:
    """Record in the master that every partition has been written."""

    def latest() -> Master:
        master = current_master(path)
        if master is None or master.manifest.store != store:
            raise ConflictError(f"The store {path} was replaced or removed while this job wrote to it.")
        return master

    def seal(master: Master) -> None:
        if master.manifest.sealed:
            return
        if lost := set(master.manifest.files).difference(storage.list_folder(path.parent)):
            raise ConflictError(
                f"{path.with_name(min(lost))} was written but is not there. Every worker must see the same "
                "file system; finish the job with mode='resume'."
            )
        amend_master(master, sealed=True)

    retry_on_new_revision(seal, latest(), lambda _: latest(), ConflictError)


def in_place(master: Master, request: Request, *, resumed: bool = False) -> Job:
    """A job that writes partitions under their final names, for a master that already lists them."""
    manifest, ids = master.manifest, request.metadata.ids
    if request.known is None:
        blocks = [block_of(tag) for tag in manifest.tags]
    else:
        blocks = [block for block, rows in enumerate(request.lengths) if rows]
    slots, probe = {}, RevisionProbe.of(master)
    for index, (block, (start, stop)) in enumerate(zip(blocks, pairwise(manifest.bounds), strict=True)):
        slots[block] = PartitionWriter(
            block=block,
            header=master.header(index),
            path=master.partition_path(index),
            master=master.path,
            ids=None if ids is None else ids[start:stop],
            holds_metadata=index == 0 and not manifest.is_skerch,
            probe=probe,
        )
    return Job(slots, Finish(master.path, manifest.store), resumed)


def staged(master: Path, path: Path, plan: Plan, ids: Array | None, *, resumed: bool = False) -> Job:
    """A job that writes partitions under temporary names, and commits them all at once."""
    known = None not in plan.lengths
    starts = list(accumulate((rows or 0 for rows in plan.lengths), initial=0))
    slots: dict[int, PartitionWriter] = {}
    old = current_master(master)
    probe = RevisionProbe.of(old) if old and old.revision == plan.base else None
    for block, rows in enumerate(plan.lengths):
        if rows == 0:
            continue
        header = Header(
            store=plan.store,
            template=plan.template,
            schema=plan.schema,
            tag=make_tag(plan.job, block),
            rows=UNKNOWN_ROWS if rows is None else rows,
            start=plan.start + starts[block] if known else None,
            total=plan.start + starts[-1] if known else None,
        )
        slots[block] = PartitionWriter(
            block=block,
            header=header,
            path=master.with_name(plan.template.staged(plan.job, block)),
            master=master,
            plan=path,
            ids=ids[starts[block] : starts[block + 1]] if known and ids is not None else None,
            holds_metadata=not slots and not plan.start,
            holds_ids=ids is None,
            probe=probe,
        )
    return Job(slots, Finish(master, plan.store, path, plan.job), resumed, plan)
