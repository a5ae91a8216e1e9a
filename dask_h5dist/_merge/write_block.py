"""Blocking writes to a store before its partitions are deleted or its master replaced, and unblocking them.

The work folder holds a file with the fingerprint of the partitions as the merge first saw them. Blocking
renames that file, and giving the merge up deletes it. Only one of the two can succeed, so a folder that may
hold the only copy of some rows is never removed, whatever runs at the same time.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.tempfiles import is_temporary
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, fingerprint, source_of
from dask_h5dist._model.manifest import Merging
from dask_h5dist._model.master import Master
from dask_h5dist._store.fences import stop_writers_in_place
from dask_h5dist._store.master import amend_master, publish_master, retry_on_new_revision
from dask_h5dist._store.metadata import snapshot_of
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError

FINGERPRINT_FILE, _BLOCKED_FILE = "fingerprint", "frozen"


def resumable_work_dir(out: Path, job: str) -> Path:
    """The work folder of a merge that deletes. It is not hidden, and not removed as a temporary file."""
    stem = os.fsencode(out.name)[:200].decode(errors="ignore")
    return out.with_name(f"{stem}.{job}.merging")


def resumable_work_dirs(out: Path) -> list[Path]:
    """The work folders of all merges into `out` that delete."""
    found = (
        re.fullmatch(r".*\.([0-9a-f]{16})\.merging", name, re.DOTALL)
        for name in storage.list_folder(out.parent)
    )
    return [work for match in found if match and (work := resumable_work_dir(out, match[1])).name == match[0]]


def work_of(master: Master, merging: Merging) -> Path:
    """The work folder that a master names. We will remove it, so the name must be one of ours."""
    work, out = (storage.real_path(master.path.parent / name) for name in (merging["work"], merging["out"]))
    if not (work == resumable_work_dir(out, merging["job"]) if merging["deletes"] else is_temporary(work)):
        raise DamagedError(
            f"{master.path} names {work} as the folder of a merge, which it is not; restore it."
        )
    return work


def initial_fingerprint(work: Path) -> str | None:
    """The fingerprint of the partitions when the merge began; None if it has been given up."""
    for name in (FINGERPRINT_FILE, _BLOCKED_FILE):
        with suppress(FileNotFoundError):
            return storage.read_bytes(work / name).decode()
    return None


def writes_are_blocked(work: Path) -> bool:
    return storage.exists(work / _BLOCKED_FILE)


def give_up(work: Path, *, deletes: bool) -> bool:
    """Stop a merge for good and remove its folder. False if it may have deleted a partition already."""
    storage.delete(work / FINGERPRINT_FILE)
    if deletes and writes_are_blocked(work):
        return False
    storage.remove_workspace(work)
    return True


def republish(master: Master, **changes: Any) -> Master:
    snapshot = replace(snapshot_of(master), manifest=master.manifest.revised(**changes))
    return publish_master(master.path, snapshot, master)


def refuse_tagged(master: Master) -> None:
    """For a merge that puts an end to the store, and so to its other versions."""
    if tags := list(master.manifest.version_tags):
        raise ArgumentError(
            f"{master.path} has the tags {tags!s:.200}, which a merge in place or with "
            "delete_partitions=True would lose. Merge it into another file and keep the partitions, or "
            "untag it first."
        )


def _record_merge(job: MergeJob, master: Master) -> Master:
    if master.manifest.merging:  # `source_of` has found it to be this job's.
        return master
    refuse_tagged(master)
    merging = Merging(
        job=job.id,
        out=os.path.relpath(job.out, master.path.parent),
        work=os.path.relpath(job.work, master.path.parent),
        compression=job.compression,
        deletes=job.deletes,
        unlimited=sorted(job.unlimited),
        coarsens_times=job.coarsens_times,
    )
    # Sealed, or a deleted partition would pass for an unwritten one. Only one that deletes needs a master
    # without virtual datasets.
    return (republish if job.deletes else amend_master)(master, merging=merging, sealed=True)


def block_writes(job: MergeJob) -> None:
    """Block writes to the store, and prove that no writer has changed it since the merge began."""
    master = retry_on_new_revision(
        partial(_record_merge, job), source_of(job), lambda _: source_of(job), ConflictError
    )
    if not writes_are_blocked(job.work):
        with as_write_error(job.master):
            stop_writers_in_place(master)
        if fingerprint(master) == initial_fingerprint(job.work):
            with as_write_error(job.out), suppress(FileNotFoundError):
                disk.rename(job.work / FINGERPRINT_FILE, job.work / _BLOCKED_FILE)
        if not writes_are_blocked(job.work) and unblock_writes(master):
            raise conflict_with_writer(job)
    with as_write_error(job.out):
        disk.sync(job.work)


def unblock_writes(master: Master) -> Master | None:
    """Give up a store's merge and allow writes again. None if that is too late."""
    manifest = master.manifest
    assert manifest.merging
    # The output goes first, so that a task still at work cannot publish it over later writes.
    if not give_up(work_of(master, manifest.merging), deletes=manifest.merging["deletes"]):
        return None
    return republish(master, merging=None)
