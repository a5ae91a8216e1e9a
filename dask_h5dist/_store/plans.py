"""The files that record staged jobs: finding, adopting and discarding them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_h5dist._hdf5.open import open_self_contained, unless_unreadable
from dask_h5dist._hdf5.records import read_record, write_record
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.tempfiles import is_abandoned, is_in_use, temporary_name, temporary_prefix
from dask_h5dist._model.manifest import Plan
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._store.master import current_master, revision_of
from dask_h5dist._store.metadata import StoreMetadata, write_metadata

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
    """Whether a job is running, in this process or in another on this machine."""
    return plan.job in _running or is_in_use(path)


def write_plan(master: Path, plan: Plan, metadata: StoreMetadata) -> Path:
    path = temporary_name(master, "plan")
    with storage.put(path) as writer, NewFile(writer) as file:
        write_metadata(file, plan.schema, metadata)
        write_record(file.h5[PRIVATE], "stamp", {"tag": plan.store})
        write_record(file.h5[PRIVATE], "plan", plan.to_json())
    return path


def read_plan(path: Path) -> Plan | None:
    with unless_unreadable(), open_self_contained(path) as file:
        return Plan.from_json(read_record(file[PRIVATE], "plan", path))
    return None


def plans(master: Path) -> list[tuple[Path, Plan]]:
    """The unfinished jobs on a store, newest first."""
    found, prefix = [], temporary_prefix(master)
    for name in storage.list_folder(master.parent):
        if name.startswith(prefix) and name.endswith(".plan"):
            path = master.with_name(name)
            with suppress(FileNotFoundError):
                if plan := read_plan(path):
                    found.append((disk.status(path).st_mtime_ns, path, plan))
    return [(path, plan) for _, path, plan in sorted(found, key=lambda entry: -entry[0])]


def waiting_plans(master: Path, base: str | None) -> list[tuple[Path, Plan]]:
    """The jobs that can still be committed on top of this revision, newest first."""
    return [(path, plan) for path, plan in plans(master) if plan.base == base]


def adopt(path: Path, master: Path) -> Path:
    """Take over the plan of a dead job, so that no other writer discards it while we finish it."""
    if not is_abandoned(path):
        return path
    mine = temporary_name(master, "plan")
    with as_write_error(master):
        disk.rename(path, mine)
    return mine


def discard(path: Path, plan: Plan, master: Path) -> None:
    """Remove a plan and those of its staged files that the store does not use."""
    current = current_master(master)
    used = set(current.manifest.files if current else ())
    for block in range(len(plan.lengths)):
        if (name := plan.template.staged(plan.job, block)) not in used:
            disk.remove(path.with_name(name))
    disk.remove(path)


def discard_stale(master: Path, *, superseded: bool = False, keep: Path | None = None) -> None:
    """Remove jobs that can no longer be committed, and with `superseded` all that nobody is running."""
    for path, plan in plans(master):
        if path == keep or is_live(path, plan):
            continue
        if plan.base != revision_of(master) or (superseded and is_abandoned(path)):
            discard(path, plan, master)


def is_committed(master: Path, job: str) -> bool:
    current = current_master(master)
    return current is not None and job in current.manifest.jobs
