"""Jobs that change a store all at once: overwriting, appending, and sources of unknown length.

A plan file records the job. Its partitions are written under staged names, and one rename of the master
commits them. Settling then gives them their usual names by hard links and removes the files of a replaced
store. The master names existing files at every step, so a kill at any point leaves a valid store.
"""

import errno
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from dask_h5dist._format.dtypes import Array
from dask_h5dist._format.manifest import Manifest, Plan, check_partition_count
from dask_h5dist._format.master import Master, lone_source
from dask_h5dist._format.names import PRIVATE, Template
from dask_h5dist._storage.annex import Annex, annex_of, read_annex, write_annex
from dask_h5dist._storage.files import H5PY_ERRORS, is_exhaustion, open_own
from dask_h5dist._storage.leftovers import (
    is_abandoned,
    is_in_use,
    remove,
    sweep,
    temporary_name,
    temporary_prefix,
)
from dask_h5dist._storage.master import (
    amend_master,
    building_on,
    outrun,
    publish_master,
    read_master,
    revision_of,
)
from dask_h5dist._storage.output import NewFile
from dask_h5dist._storage.publish import evict_claims, install, replacing, sync, writing
from dask_h5dist._storage.reader import read_source
from dask_h5dist._storage.records import read_record, stamp_of, write_record
from dask_h5dist.errors import ArgumentError, ConflictError, ExistsError

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)

# The jobs under way in this process. The name of a plan only says which process owns it, not which thread.
_running: list[str] = []


@contextmanager
def running(job: str) -> Iterator[None]:
    _running.append(job)
    try:
        yield
    finally:
        _running.remove(job)


def is_live(path: Path, plan: Plan) -> bool:
    """Whether we can see that somebody is still at work on a job."""
    return plan.job in _running or is_in_use(path)


def write_plan(master: Path, plan: Plan, annex: Annex) -> Path:
    path = temporary_name(master, "plan")
    with replacing(path) as temporary, NewFile(temporary, master) as file:
        write_annex(file, plan.schema, annex)
        write_record(file.h5[PRIVATE], "stamp", {"tag": plan.store})
        write_record(file.h5[PRIVATE], "plan", plan.to_json())
    return path


def read_plan(path: Path) -> Plan | None:
    try:
        with open_own(path) as file:
            return Plan.from_json(read_record(file[PRIVATE], "plan", path))
    except H5PY_ERRORS as error:
        if is_exhaustion(error):
            raise
        return None


def plans(master: Path) -> list[tuple[Path, Plan]]:
    """The unfinished jobs on a store, newest first."""
    found, prefix = [], temporary_prefix(master)
    with suppress(FileNotFoundError):
        for name in os.listdir(master.parent):
            if name.startswith(prefix) and name.endswith(".plan"):
                path = master.with_name(name)
                with suppress(FileNotFoundError):
                    if plan := read_plan(path):
                        found.append((path.stat().st_mtime_ns, path, plan))
    return [(path, plan) for _, path, plan in sorted(found, key=lambda entry: -entry[0])]


def adopt(path: Path, master: Path) -> Path:
    """Take over the plan of a dead job, so that nobody clears it away while we finish it."""
    if not is_abandoned(path):
        return path
    mine = temporary_name(master, "plan")
    with writing(master):
        os.rename(path, mine)
    return mine


def discard(path: Path, plan: Plan, master: Path) -> None:
    """Remove a plan and those of its staged files that the store does not use."""
    current = read_master(master) if master.exists() else None
    used = set(current.manifest.files if current else ())
    for block in range(len(plan.lengths)):
        if (name := plan.template.staged(plan.job, block)) not in used:
            remove(path.with_name(name))
    remove(path)


def discard_stale(master: Path, *, superseded: bool = False, keep: Path | None = None) -> None:
    """Remove jobs that can no longer be committed, and with `superseded` all that nobody is running."""
    for path, plan in plans(master):
        if path == keep or is_live(path, plan):
            continue
        if plan.base != revision_of(master) or (superseded and is_abandoned(path)):
            discard(path, plan, master)


def is_committed(master: Path, job: str) -> bool:
    current = read_master(master) if master.exists() else None
    return current is not None and job in current.manifest.jobs


def merged_in_place(master: Master) -> bool:
    merged = master.manifest.merged
    return merged is not None and merged["source"] == master.path.name


def own_files(master: Master | None, path: Path, template: Template) -> list[str]:
    """The partitions that replacing the store at `path` may delete."""
    if master and not master.manifest.merged:
        return master.manifest.files
    if master and not merged_in_place(master):
        return []  # Those it lists are still the store's that it was made from.
    if master:
        # Its partitions may be gone, and their names in other use.
        pairs = zip(master.manifest.files, master.manifest.tags, strict=True)
        return [name for name, tag in pairs if tag and stamp_of(path.with_name(name)).get("tag") == tag]
    names = (
        [name for name in os.listdir(path.parent) if template.rows_of(name)] if path.parent.is_dir() else []
    )
    return [name for name in names if stamp_of(path.with_name(name)).get("template") == template.text]


def usual_names(template: Template, bounds: list[int]) -> list[str]:
    return [template.partition(start, stop, bounds[-1]) for start, stop in pairwise(bounds)]


def check_names_free(path: Path, names: list[str], own: list[str]) -> None:
    present = set(os.listdir(path.parent)) - set(own) if path.parent.is_dir() else set()
    if taken := present.intersection(names):
        raise ExistsError(
            f"{path.with_name(min(taken))} is in the way and is not part of the store; "
            "move it, or choose another path."
        )


def _gather_ids(master: Path, plan: Plan, annex: Annex, lengths: Mapping[int, int]) -> Array | None:
    variable = plan.schema.ids
    if variable is None:
        return None
    if annex.ids is None:  # They were as lazy as the data, so only the partitions have them.
        parts = [np.empty(0, variable.dtype)]
        for block, rows in lengths.items():
            path, tag = master.with_name(plan.template.staged(plan.job, block)), f"{plan.job}:{block}"
            parts.append(read_source(lone_source(path, tag, plan.schema.dim, variable, (rows,))))
        return np.concatenate(parts, dtype=variable.dtype)
    if len(annex.ids) != sum(lengths.values()):
        raise ArgumentError(f"ids has {len(annex.ids)} items; the source has {sum(lengths.values())} rows.")
    return annex.ids


def commit(master: Path, plan_path: Path, job: str, counts: Mapping[int, int]) -> None:
    """Make a staged job the store. `counts` has the rows of each block whose length the plan lacks."""
    current = read_master(master) if master.exists() else None
    plan = read_plan(plan_path)
    if not (current and job in current.manifest.jobs):
        if plan is None:
            raise outrun(master)
        try:
            if plan.base != (current and current.manifest.revision):
                raise outrun(master)
            with building_on(master, plan.base):
                current = _switch(master, plan_path, plan, current, counts)
        except ConflictError:
            if revision_of(master) != plan.base:
                discard(plan_path, plan, master)
            raise
    settle(current)
    discard_stale(master, keep=plan_path)
    sweep(master.parent)
    if plan:  # Last of all: while it is there, the same call again knows that its rows are in.
        discard(plan_path, plan, master)


def _switch(path: Path, plan_path: Path, plan: Plan, old: Master | None, counts: Mapping[int, int]) -> Master:
    every = ((block, counts[block] if rows is None else rows) for block, rows in enumerate(plan.lengths))
    lengths = {block: rows for block, rows in every if rows}
    annex = read_annex(plan_path, plan.store, plan.schema)
    annex = replace(annex, ids=_gather_ids(path, plan, annex, lengths))
    bounds = list(accumulate(lengths.values(), initial=plan.start))
    files = [plan.template.staged(plan.job, block) for block in lengths]
    tags, jobs = [f"{plan.job}:{block}" for block in lengths], [plan.job]
    retired = [] if plan.appends else own_files(old, path, plan.template)
    check_names_free(path, usual_names(plan.template, bounds), retired)
    if lost := set(files).difference(os.listdir(path.parent)):
        raise ConflictError(f"{path.with_name(min(lost))} is gone; finish the job with mode='resume'.")
    if plan.appends and old:
        kept = old.manifest
        bounds, files, tags = kept.bounds + bounds[1:], kept.files + files, kept.tags + tags
        jobs = kept.jobs + jobs
        check_partition_count(len(files))
        if plan.schema.ids and annex.ids is not None:
            ids = [read_source(old.source(plan.schema.dim)), annex.ids]
            annex = replace(annex, ids=np.concatenate(ids, dtype=plan.schema.ids.dtype))
    manifest = Manifest(
        plan.store,
        plan.template,
        plan.schema,
        bounds,
        files,
        tags,
        sealed=True,
        jobs=jobs,
        token=plan.token,
        blocks=0 if plan.appends else len(plan.lengths),
        extra=plan.extra,
        retired=retired,
    )
    return publish_master(path, manifest, annex, plan.base)


def _link(master: Master, staged: str, name: str) -> bool:
    """Give a staged file its usual name too. False where the file system has no hard links."""
    path, revision = master.path, master.manifest.revision
    temporary = temporary_name(path.with_name(name))
    try:
        with writing(path.with_name(name)):
            try:
                os.link(path.with_name(staged), temporary)
            except OSError as error:
                if error.errno == errno.ENOENT and revision_of(path) != revision:
                    raise ConflictError(f"Another writer changed the store {path}.") from error
                # A staged file that is simply lost keeps its name, and shows as damage.
                if error.errno in (*_NO_HARD_LINKS, errno.ENOENT):
                    return False
                raise
        if not install(temporary, path.with_name(name), lambda: revision_of(path) == revision):
            raise ConflictError(f"Another writer changed the store {path}.")
    finally:
        remove(temporary)
    return True


def settle(master: Master) -> Master:
    """Finish what follows a commit. Anybody may do it, any number of times."""
    while master.manifest.retired is not None:
        try:
            master = _settle(master)
        except ConflictError:
            latest = read_master(master.path)
            if latest is None or latest.manifest.revision == master.manifest.revision:
                raise
            master = latest
    return master


def _settle(master: Master) -> Master:
    manifest, path = master.manifest, master.path
    files = list(manifest.files)
    for index, name in enumerate(usual_names(manifest.template, manifest.bounds)):
        if files[index].endswith(".part") and _link(master, files[index], name):
            files[index] = name
    if revision_of(path) != manifest.revision:
        raise ConflictError(f"Another writer changed the store {path}.")
    for name in set(manifest.retired or ()).difference(files):
        evict_claims(path.with_name(name))  # Or a late writer could bring the file back.
        remove(path.with_name(name))
    if files == manifest.files:
        return amend_master(master, retired=None)
    settled = publish_master(
        path, manifest.revised(files=files, retired=None), annex_of(master), manifest.revision
    )
    for name in set(manifest.files).difference(files):
        remove(path.with_name(name))
    sync(path.parent)
    return settled
