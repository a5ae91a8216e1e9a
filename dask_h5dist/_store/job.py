"""A job: one call's write to a store, as a writer for each partition and a last step."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from dask_h5dist._io import storage
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.visit import afresh
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.grid import box_at, boxes_per_slab, lengths_of
from dask_h5dist._model.header import UNKNOWN_ROWS, Header
from dask_h5dist._model.manifest import ROOT_GROUP, PartitionId, VariableSet, block_of, make_tag
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import Plan, SetPlan, numbered, row_lengths
from dask_h5dist._model.schema import Schema
from dask_h5dist._store.commit import after_commit, commit
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.garbage import collect_garbage
from dask_h5dist._store.master import amend_master, conflict_error, current_master, retry_on_new_revision
from dask_h5dist._store.metadata import StoreMetadata
from dask_h5dist._store.plans import (
    discard,
    discard_stale,
    is_committed,
    plans,
    read_plan,
    remove_plan,
    running,
    write_plan,
)
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.staged import job_change, job_message
from dask_h5dist._store.transaction import Transaction
from dask_h5dist.errors import ConflictError, DamagedError


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """Everything that a job is to store, except the partitions."""

    schema: Schema
    sets: list[SetPlan]  # Those of the rows come first.
    metadata: StoreMetadata
    token: str
    extra: Mapping[str, Any]
    group: str = ROOT_GROUP
    placeholders: bool = False  # Whether the job only lays the store out, for others to fill.
    in_memory: bool = False  # Whether the token is a checksum of the values, and not a name of Dask's.
    in_use: frozenset[str] = frozenset()  # The versions of stores that the source reads.
    template_jobs: int = 0  # As in `Plan`.

    @property
    def lengths(self) -> list[int | None]:
        """The rows of each block of the first set; None where unknown."""
        return row_lengths(self.sets, self.schema.dim)

    @property
    def known(self) -> list[int] | None:
        """The lengths of that set's partitions, if all are known."""
        return None if None in self.lengths else [rows for rows in self.lengths if rows]

    @property
    def rows(self) -> int | None:
        if not self.schema.variables and self.metadata.ids is not None:
            return len(self.metadata.ids)
        return None if self.known is None else sum(self.known)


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
                self._commit(self.plan, counts)
        else:
            with afresh():
                storage.foresee([self.master], folders=[self.master.parent])
                seal_store(self.master, self.store)
                discard_stale(self.master)
                remove_abandoned(self.master.parent)
                collect_garbage(self.master)
        return self.master

    def _commit(self, path: Path, counts: Mapping[int, int]) -> None:
        plan, master = read_plan(path), current_master(self.master)
        if master is None or not master.manifest.has_job(self.job):
            master = self._try_commit(path, plan, master, counts)
        after_commit(lambda _: self._tidy(path, plan, master), self.master)

    def _tidy(self, path: Path, plan: Plan | None, master: Master) -> None:
        finalize_commit(master)
        with afresh():
            discard_stale(self.master, keep=path)
            remove_abandoned(self.master.parent)
            collect_garbage(self.master)
        if plan:  # Removed last: while the plan exists, a repeated call sees that the job was committed.
            remove_plan(path, plan, self.master)

    def _try_commit(
        self, path: Path, plan: Plan | None, old: Master | None, counts: Mapping[int, int]
    ) -> Master:
        try:
            if plan is None or not plan.applies_to(old):
                raise conflict_error(self.master)
            change = job_change(self.master, path, plan, counts)
            return commit(self.master, change, job_message(plan), partial(storage.exists, path))
        except (ConflictError, DamagedError) as error:
            master = current_master(self.master)
            if master and master.manifest.has_job(self.job):  # Another run of this step was quicker.
                return master
            if plan is None or (plan.applies_to(master) and storage.exists(path)):
                raise
            discard(path, plan, self.master)
            raise conflict_error(self.master) from error

    def add_to(self, transaction: Transaction, counts: Mapping[int, int]) -> Path:
        """In place of the commit, for a job that is part of a transaction."""
        if self.plan is None or (plan := read_plan(self.plan)) is None:
            raise conflict_error(self.master)
        transaction.add(job_change(self.master, self.plan, plan, counts))
        storage.delete(self.plan)
        return self.master

    @property
    def committed(self) -> bool:
        """Whether a staged job has been committed, so that only cleaning up is left."""
        return self.plan is not None and is_committed(self.master, self.job)

    def abandon(self) -> None:
        """Drop a staged job that can never succeed."""
        if self.plan and (plan := read_plan(self.plan)):
            discard(self.plan, plan, self.master)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Job:
    schema: Schema
    sets: list[SetPlan]  # How the source is to be cut, which an append or resume takes from the store.
    slots: Mapping[int, PartitionWriter]  # By block. Blocks known to be empty have none.
    finish: Finish
    resumed: bool = False  # Whether some partitions may be written already.
    plan: Plan | None = None  # Of a staged job.

    def keep_plan(self) -> None:
        """Keep the plan of a committed job on disk, so that a repeated call sees that it is done."""
        if self.plan and self.finish.plan and not storage.exists(self.finish.plan):
            write_plan(self.finish.master, self.plan, StoreMetadata())

    def discard_if_conflicting(self) -> None:
        """Remove the files of an uncommitted staged job, if another writer's commit has made it useless."""
        path, master = self.finish.plan, current_master(self.finish.master)
        if path is None or self.plan is None or self.plan.is_committed(master):
            return
        if storage.exists(path):
            if self.plan.applies_to(master):
                return
        # Without its plan the job is either discarded, or another process has taken it over.
        elif any(other.job == self.finish.job for _, other in plans(self.finish.master)):
            return
        discard(path, self.plan, self.finish.master)


def finished_job(master: Master, finish: Finish, plan: Plan | None = None) -> Job:
    """A job that has nothing left to write."""
    return Job(schema=master.schema, sets=[], slots={}, finish=finish, plan=plan)


def seal_store(path: Path, store: str) -> None:
    """Record in the master that every partition has been written."""

    def latest() -> Master:
        master = current_master(path)
        if master is None or master.manifest.store != store:
            raise ConflictError(f"The store {path} was replaced or removed while this job wrote to it.")
        return master

    def seal(master: Master) -> None:
        storage.sync_names(path.parent)
        if master.manifest.sealed:
            return
        master = finalize_commit(master)
        if lost := set(master.manifest.file_names()).difference(storage.list_folder(path.parent)):
            raise ConflictError(
                f"{path.with_name(min(lost))} was written but is not there. Every worker must see the same "
                "file system; finish the job with mode='resume'."
            )
        amend_master(master, sealed=True, is_template=False)

    retry_on_new_revision(seal, latest(), lambda _: latest(), ConflictError)


def holds_metadata(master: Master, partition: PartitionId) -> bool:
    """Whether a partition is the one with the copy of the root's metadata."""
    is_first = partition.number == 0 and master.group.row_sets[:1] == [partition.set]
    return is_first and master.group_path == ROOT_GROUP and not master.manifest.is_skerch


def _cut_as(stored: VariableSet, dim: str, request: Request) -> SetPlan:
    """How to cut a source so that its blocks are the partitions of a set."""
    lengths: list[int | None] = [*lengths_of(stored.grid.bounds)]
    if stored.dim == dim and request.known in (None, lengths):
        lengths = request.lengths  # With its empty blocks, and those of unknown length.
    return SetPlan(dim=stored.dim, variables=stored.variables, lengths=lengths, splits=stored.grid.splits)


def in_place(master: Master, request: Request, *, resumed: bool = False) -> Job:
    """A job that writes partitions under their usual names, for a master that already lists them."""
    ids, slots = request.metadata.ids, {}
    given = {*request.schema.variables, *request.schema.statics}
    stored = [each for each in master.group.sets if given.issuperset(each.variables)]
    stored.sort(key=lambda each: each.dim != master.schema.dim)
    sets = [_cut_as(each, master.schema.dim, request) for each in stored]
    for variable_set, (first, set_plan) in zip(stored, numbered(sets), strict=True):
        known = [first + block for block in set_plan.filled_blocks]
        for number, block in enumerate(map(block_of, variable_set.tags) if set_plan.known is None else known):
            partition = PartitionId(variable_set, number)
            header = master.header(partition)
            slots[block] = PartitionWriter(
                block=block,
                header=header,
                path=master.partition_path(partition),
                master=master.path,
                ids=ids[slice(*partition.extent[:2])] if ids is not None and header.schema.ids else None,
                holds_metadata=holds_metadata(master, partition),
                version=master.manifest.version,
            )
    finish = Finish(master.path, master.manifest.store)
    return Job(schema=master.schema, sets=sets, slots=slots, finish=finish, resumed=resumed)


def _is_alone(plan: Plan, old: Master | None) -> bool:
    """Whether the job's only set will be the store's only one."""
    if plan.group != ROOT_GROUP or len(plan.sets) != 1 or not plan.schema.variables:
        return False
    if old is None or plan.replaces_store:
        return True
    return plan.appends and len(old.manifest.sets) == len(old.manifest.groups) == 1


def staged(
    master: Path, old: Master | None, path: Path, plan: Plan, ids: Array | None, *, resumed: bool = False
) -> Job:
    """A job that writes partitions under hidden names, and commits them all at once."""
    slots: dict[int, PartitionWriter] = {}
    alone = _is_alone(plan, old)
    for first, set_plan in numbered(plan.sets):
        schema = plan.schema.of_set(set_plan.dim, set_plan.variables, set_plan.flags or plan.schema.flags)
        starts = list(accumulate((rows or 0 for rows in set_plan.lengths), initial=0))
        known, is_first_rows = set_plan.known is not None, not first and set_plan.dim == plan.schema.dim
        for block in set_plan.filled_blocks:
            slab, within = divmod(block, boxes_per_slab(set_plan.splits))
            rows = set_plan.lengths[slab]
            header = Header(
                store=plan.store,
                template=plan.template,
                schema=schema,
                tag=make_tag(plan.job, first + block),
                rows=UNKNOWN_ROWS if rows is None else rows,
                start=plan.start + starts[slab] if known else None,
                total=plan.start + starts[-1] if known else None,
                box=box_at(set_plan.splits, within),
                group=plan.group,
                alone=alone,
            )
            slots[first + block] = PartitionWriter(
                block=first + block,
                header=header,
                path=master.with_name(plan.file_name(first + block)),
                master=master,
                plan=path,
                ids=ids[starts[slab] : starts[slab + 1]]
                if known and ids is not None and schema.ids
                else None,
                holds_metadata=is_first_rows and not (slots or plan.start or plan.group or plan.parent),
                holds_ids=ids is None,
                version=old.manifest.version if old else None,
            )
    finish = Finish(master, plan.store, path, plan.job)
    return Job(schema=plan.schema, sets=plan.sets, slots=slots, finish=finish, resumed=resumed, plan=plan)
