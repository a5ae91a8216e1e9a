"""The files that record staged jobs: finding, adopting and discarding them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dask_h5dist._hdf5.open import open_self_contained, unless_unreadable
from dask_h5dist._hdf5.records import read_record, write_record
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.storage import is_abandoned
from dask_h5dist._io.tempfiles import is_in_use, temporary_name, temporary_prefix
from dask_h5dist._io.visit import not_remembering
from dask_h5dist._model.manifest import FORMAT_VERSION, ROOT_GROUP
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.plan import Plan
from dask_h5dist._model.urls import is_url
from dask_h5dist._store.garbage import collect_garbage
from dask_h5dist._store.master import current_master
from dask_h5dist._store.metadata import StoreMetadata, read_metadata, write_metadata

# The jobs under way in this process, and those that have failed in it. The name of a plan only says which
# process owns it, and a job with neither state waits for its lazy result to be computed.
_running: list[str] = []
_failed: set[str] = set()


@contextmanager
def running(job: str) -> Iterator[None]:
    _running.append(job)
    _failed.discard(job)
    try:
        yield
    except BaseException:
        _failed.add(job)
        raise
    finally:
        _running.remove(job)


def is_live(path: Path, plan: Plan) -> bool:
    """Whether a job is running, in this process or in another on this machine."""
    return plan.job in _running or is_in_use(path)


def write_plan(master: Path, plan: Plan, metadata: StoreMetadata) -> Path:
    # With the job in its name, it keeps the job's files from being collected as garbage.
    path = temporary_name(master, "plan", plan.job)
    with storage.put(path) as writer, NewFile(writer) as file:
        write_metadata(file, {ROOT_GROUP: plan.schema}, {ROOT_GROUP: metadata})
        file.index.stamp = {"tag": plan.store, "indexed": True}
        write_record(file.h5[PRIVATE], "stamp", file.index.stamp, FORMAT_VERSION)
        write_record(file.h5[PRIVATE], "plan", plan.to_json(), FORMAT_VERSION)
    return path


@fetching
def read_plan(path: Path) -> Plan | None:
    with unless_unreadable(), open_self_contained(path) as file:
        return Plan.from_json(read_record(file[PRIVATE], "plan", path))
    return None


def plan_metadata(path: Path, plan: Plan) -> StoreMetadata:
    job_info = {"token": plan.token, "blocks": len(plan.lengths), "extra": plan.extra}
    return replace(read_metadata(path, plan.store, plan.schema), job_info=job_info)


def plans(master: Path) -> list[tuple[Path, Plan]]:
    """The unfinished jobs on a store, newest first."""
    found, prefix = [], temporary_prefix(master)
    for name in storage.list_folder(master.parent):
        if name.startswith(prefix) and name.endswith(".plan"):
            path = master.with_name(name)
            with suppress(FileNotFoundError):
                if plan := read_plan(path):
                    found.append((storage.modified(path), path, plan))
    return [(path, plan) for _, path, plan in sorted(found, key=lambda entry: -entry[0])]


def waiting_plans(path: Path, old: Master | None, group: str = ROOT_GROUP) -> list[tuple[Path, Plan]]:
    """The jobs on a group that can still be committed on top of this version, newest first."""
    return [(file, plan) for file, plan in plans(path) if plan.group == group and plan.applies_to(old)]


def adopt(path: Path, plan: Plan, master: Path) -> Path:
    """Take over the plan of a dead job, so that no other writer discards it while we finish it."""
    if not is_abandoned(path):
        return path
    mine = temporary_name(master, "plan", plan.job)
    if is_url(master):
        storage.copy(path, mine)
        storage.delete(path)
    else:
        with as_write_error(master):
            disk.rename(path, mine)
    return mine


def discard(path: Path, plan: Plan, master: Path) -> None:
    """Remove a plan and those of its staged files that the store does not use."""
    remove_plan(path, plan, master)
    collect_garbage(master)


def remove_plan(path: Path, plan: Plan, master: Path) -> None:
    """Remove a plan, and those of its unused files that no collection of garbage would find."""
    current = current_master(master)
    if current is None or current.manifest.merged or not plan.hidden:
        used = current.manifest.file_names() if current else []
        storage.delete_all(map(path.with_name, set(map(plan.file_name, range(plan.blocks))).difference(used)))
    _failed.discard(plan.job)
    storage.delete(path)


def discard_stale(
    master: Path, *, superseded: Callable[[Plan], bool] = lambda plan: False, keep: Path | None = None
) -> None:
    """Remove jobs that can no longer be committed, and those `superseded` that have died or failed."""
    for path, plan in plans(master):
        if path == keep or is_live(path, plan):
            continue
        with not_remembering():  # The master must be at least as new as the plan.
            current, is_over = current_master(master), plan.job in _failed or is_abandoned(path)
            if not plan.applies_to(current) or (is_over and superseded(plan)):
                discard(path, plan, master)


def is_committed(master: Path, job: str) -> bool:
    current = current_master(master)
    return current is not None and current.manifest.has_job(job)
