"""Starting and finishing a write, in each mode. The graph in between only fills the slots."""

import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from dask_h5dist._format.compare import appended_schema, difference
from dask_h5dist._format.dtypes import Array
from dask_h5dist._format.manifest import SKERCH, Header, Manifest, Plan, check_partition_count, new_id
from dask_h5dist._format.master import Master
from dask_h5dist._format.names import Template
from dask_h5dist._format.schema import Schema
from dask_h5dist._format.values import exact_cast, same_values
from dask_h5dist._storage import staging
from dask_h5dist._storage.annex import Annex, annex_of, read_annex
from dask_h5dist._storage.leftovers import remove, sweep
from dask_h5dist._storage.locate import destination
from dask_h5dist._storage.master import (
    Bookmark,
    amend_master,
    building_on,
    publish_master,
    read_master,
    refuse_borrowed,
    refuse_merging,
    revision_of,
)
from dask_h5dist._storage.publish import make_folder
from dask_h5dist._storage.slots import UNKNOWN, Slot
from dask_h5dist.errors import ArgumentError, ConflictError, ExistsError

MODES = ("w-", "w", "resume", "append")


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """What is to be stored, but for the data itself."""

    schema: Schema
    lengths: list[int | None]  # Rows of each block; None where unknown.
    annex: Annex
    token: str
    extra: Mapping[str, Any]
    placeholders: bool = False  # Whether the job only lays the store out, for others to fill.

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
            with staging.running(self.job):
                staging.commit(self.master, self.plan, self.job, counts)
        else:
            _seal(self.master, self.store)
            staging.discard_stale(self.master)
            sweep(self.master.parent)
        return self.master

    @property
    def committed(self) -> bool:
        """Whether a staged job has become the store, so that only tidying is left."""
        return self.plan is not None and staging.is_committed(self.master, self.job)

    def abandon(self) -> None:
        """Drop a staged job that can never succeed."""
        if self.plan and (plan := staging.read_plan(self.plan)):
            staging.discard(self.plan, plan, self.master)


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    slots: Mapping[int, Slot]  # By block. Blocks known to be empty have none.
    finish: Finish
    resumed: bool = False  # Whether some slots may be filled already.

    def drop_if_outrun(self) -> None:
        """Remove the files of a staged job, not committed, that another writer has made pointless."""
        if (path := self.finish.plan) is None:
            return
        plan = staging.read_plan(path)
        if plan and plan.base == revision_of(self.finish.master):
            return
        # Without its plan the job is either discarded, or another process has taken it over.
        if plan is None and any(
            other.job == self.finish.job for _, other in staging.plans(self.finish.master)
        ):
            return
        if not self.finish.committed:
            for file in (*(slot.path for slot in self.slots.values()), path):
                remove(file)


def _seal(path: Path, store: str) -> None:
    while True:
        master = read_master(path) if path.exists() else None
        if master is None or master.manifest.store != store:
            raise ConflictError(f"The store {path} was replaced or removed while this job wrote to it.")
        if master.manifest.sealed:
            return
        if lost := set(master.manifest.files).difference(os.listdir(path.parent)):
            raise ConflictError(
                f"{path.with_name(min(lost))} was written but is not there. Every worker must see the same "
                "file system; finish the job with mode='resume'."
            )
        try:
            amend_master(master, sealed=True)
        except ConflictError:
            continue


def start_job(given: Any, mode: str, request: Request, *, tidy: bool = True) -> Job:
    """Check a request against what is at the path, and record the job there.

    Without `tidy` the staged files of dead jobs are left alone.
    """
    if mode not in MODES:
        raise ArgumentError(f"mode={mode!r}; expected one of {MODES}.")
    check_partition_count(len(request.lengths))
    path, template, old = destination(given)
    if old and (job := _cut_short(old, mode, request)):
        return job
    if old and mode == "w-":
        raise ExistsError(
            f"A store is already at {path}; choose another path, or write to it with store() and "
            "mode='w', 'resume' or 'append'."
        )
    if old:
        refuse_merging(old)
    if old and mode == "w":
        _refuse_replacing(old)
    if tidy:
        sweep(path.parent)
    old = old and staging.settle(old)
    if mode == "resume" and (job := _resume(path, old, request)):
        return job
    own = staging.own_files(old, path, template) if old is None or mode == "w" else []
    if own and old is None and mode != "w":
        raise ExistsError(
            f"{path.parent} holds partitions whose master is lost; rebuild it with `h5dist repair`, "
            "or replace them with store(..., mode='w')."
        )
    store, start, base = new_id(), 0, None if old is None else old.manifest.revision
    appends = mode == "append" and old is not None
    if old is not None and appends:
        with building_on(path, base):
            store, start, request = old.manifest.store, old.manifest.rows, _continuing(old, request)
    if request.known is not None:
        bounds = list(accumulate(request.known, initial=start))
        with building_on(path, base) if old else nullcontext():
            staging.check_names_free(path, staging.usual_names(template, bounds), own)
    make_folder(path.parent)
    if tidy:
        staging.discard_stale(path, superseded=True)
    # Even the first append is all or nothing, so that the same call can follow a kill.
    if old is None and not own and request.known is not None and mode != "append":
        return _in_place(_begin(path, template, store, request), request)
    lengths, token = request.lengths, request.token
    plan = Plan(
        new_id(), store, template, request.schema, lengths, base, start, appends, token, request.extra, mode
    )
    return _staged(path, staging.write_plan(path, plan, request.annex), plan, request.annex.ids)


def _cut_short(old: Master, mode: str, request: Request) -> Job | None:
    """What is left of this very call, if it was killed after it had made or changed the master."""
    manifest = old.manifest
    if request.placeholders and not manifest.sealed and not manifest.token:
        kept = annex_of(old)
        same = manifest.schema.to_json() == request.schema.to_json()
        if same and _store_difference(old, request, kept) is None:
            return _in_place(old, request)
    # Doing a committed append again would add its rows twice. An overwrite may as well start afresh.
    for path, plan in staging.plans(old.path) if mode != "w" else ():
        same = plan.token == request.token and mode in (plan.mode, "resume")
        if same and manifest.jobs[-1:] == [plan.job] and not staging.is_live(path, plan):
            return Job({}, Finish(old.path, plan.store, path, plan.job))
    return None


def _refuse_replacing(old: Master) -> None:
    if old.manifest.merged and old.path.name != old.manifest.template.master:
        raise ExistsError(
            f"{old.path} is a merged file, and a store is a folder or template; remove the file, or choose "
            "another path."
        )
    refuse_borrowed(old)


def _begin(path: Path, template: Template, store: str, request: Request) -> Master:
    """The master comes first, so that a job can be watched and its finished rows read."""
    bounds, job = list(accumulate(request.known or (), initial=0)), new_id()
    manifest = Manifest(
        store,
        template,
        request.schema,
        bounds,
        staging.usual_names(template, bounds),
        [f"{job}:{block}" for block, rows in enumerate(request.lengths) if rows],
        sealed=False,
        jobs=[job],
        token=request.token,
        blocks=len(request.lengths),
        extra=request.extra,
    )
    try:
        return publish_master(path, manifest, request.annex, None)
    except ConflictError:
        raise ExistsError(f"Another writer has just made a store at {path}.") from None


def _in_place(master: Master, request: Request, *, resumed: bool = False) -> Job:
    manifest, ids = master.manifest, request.annex.ids
    if request.known is None:
        blocks = [int(tag.partition(":")[2]) for tag in manifest.tags]
    else:
        blocks = [block for block, rows in enumerate(request.lengths) if rows]
    slots, bookmark = {}, Bookmark.of(master)
    for index, (block, (start, stop)) in enumerate(zip(blocks, pairwise(manifest.bounds), strict=True)):
        own_ids = None if ids is None else ids[start:stop]
        first = index == 0 and manifest.store != SKERCH
        header, path = master.header(index), master.partition_path(index)
        slots[block] = Slot(block, header, path, master.path, None, own_ids, first, bookmark=bookmark)
    return Job(slots, Finish(master.path, manifest.store), resumed)


def _staged(master: Path, path: Path, plan: Plan, ids: Array | None, *, resumed: bool = False) -> Job:
    known = None not in plan.lengths
    starts = list(accumulate((rows or 0 for rows in plan.lengths), initial=0))
    slots: dict[int, Slot] = {}
    for block, rows in enumerate(plan.lengths):
        if rows == 0:
            continue
        start, total = (plan.start + starts[block], plan.start + starts[-1]) if known else (None, None)
        header = Header(
            plan.store, plan.template, plan.schema, f"{plan.job}:{block}", rows or UNKNOWN, start, total
        )
        own_ids = ids[starts[block] : starts[block + 1]] if known and ids is not None else None
        target = master.with_name(plan.template.staged(plan.job, block))
        first = not slots and not plan.start
        slots[block] = Slot(block, header, target, master, path, own_ids, first, holds_ids=ids is None)
    return Job(slots, Finish(master, plan.store, path, plan.job), resumed)


def _continuing(old: Master, request: Request) -> Request:
    """An append's request in the terms of the store."""
    manifest = old.manifest
    if manifest.merged or manifest.store == SKERCH:
        kind = "a merged file" if manifest.merged else "a dataset of skerch's"
        raise ArgumentError(f"{old.path} is {kind}, which cannot grow; `h5dist convert` makes a store of it.")
    if not manifest.sealed:
        raise ArgumentError(
            f"The job that wrote {old.path} is unfinished; finish it first with mode='resume'."
        )
    check_partition_count(old.count + len(request.lengths))
    schema, kept = appended_schema(manifest.schema, request.schema, old.path), annex_of(old)
    for name, values in request.annex.statics.items():
        if name not in kept.statics or not same_values(values, kept.statics[name]):
            raise ArgumentError(
                f"{name!r} lacks the dimension {schema.dim!r} and differs from that in {old.path}."
            )
    ids = request.annex.ids
    if schema.ids and ids is not None:
        ids = exact_cast(ids, schema.ids.dtype, "ids")
    given = request.annex.attrs
    attrs = {
        owner: {**kept.attrs.get(owner, {}), **given.get(owner, {})} for owner in {**kept.attrs, **given}
    }
    return replace(request, schema=schema, annex=Annex(attrs, ids, kept.statics), extra=manifest.extra)


def _annex_difference(stored: Annex, request: Request) -> str | None:
    given = request.annex
    if given.ids is not None and stored.ids is not None and not same_values(stored.ids, given.ids):
        return "other IDs"
    for name, values in given.statics.items():
        if name not in stored.statics or not same_values(values, stored.statics[name]):
            return f"other values of {name!r}"
    return None


def _store_difference(old: Master, request: Request, annex: Annex) -> str | None:
    manifest, known = old.manifest, request.known
    if problem := difference(manifest.schema, request.schema):
        return problem
    if known is None and manifest.blocks != len(request.lengths):
        return f"another partitioning than the source's {len(request.lengths)} blocks of unknown length"
    if known is not None and sum(known) != manifest.rows:
        return f"another shape: {manifest.rows} rows, not {sum(known)}"
    if known is not None and known != (stored := [stop - start for start, stop in pairwise(manifest.bounds)]):
        return f"another partitioning: lengths {stored!s:.60}, not {known!s:.60}"
    return _annex_difference(annex, request)


def _warn_if_other(token: str, request: Request, path: Path) -> None:
    if token and token != request.token:
        warnings.warn(
            f"{path} was begun from a source with another Dask token. Its finished partitions are kept; "
            "if the data differs, use mode='w'.",
            stacklevel=6,
        )


def _resume(path: Path, old: Master | None, request: Request) -> Job | None:
    """The unfinished job that this request continues, or None where nothing has been begun."""
    base = None if old is None else old.manifest.revision
    waiting = [entry for entry in staging.plans(path) if entry[1].base == base]
    waiting.sort(key=lambda entry: entry[1].token != request.token)
    problem = None
    for plan_path, plan in waiting:
        if old is not None and plan.token != request.token == old.manifest.token:
            break  # The caller means the store itself, not the job that was to change it.
        annex = read_annex(plan_path, plan.store, plan.schema)
        problem = difference(plan.schema, request.schema, exact=not plan.appends)
        problem = problem or _annex_difference(annex, request)
        problem = problem or ("another partitioning" if plan.lengths != request.lengths else None)
        if problem is None:
            _warn_if_other(plan.token, request, path)
            return _staged(path, staging.adopt(plan_path, path), plan, annex.ids, resumed=True)
    if old is not None:
        annex = annex_of(old)
        if (problem := _store_difference(old, request, annex)) is None:
            _warn_if_other(old.manifest.token, request, path)
            if old.manifest.merged:
                return Job({}, Finish(path, old.manifest.store))
            return _in_place(old, replace(request, annex=annex), resumed=True)
    if problem:
        raise ArgumentError(f"Cannot resume {path}: it has {problem}. Give the same source, or use mode='w'.")
    return None
