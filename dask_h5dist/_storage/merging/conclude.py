"""The two ends of a merge: finding what is left to do, and checking and publishing the result."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._format.manifest import new_id
from dask_h5dist._format.master import Master
from dask_h5dist._storage.leftovers import remove, sweep, temporary_name
from dask_h5dist._storage.locate import absolute, find_master, open_master
from dask_h5dist._storage.master import read_master, revision_of
from dask_h5dist._storage.merging.job import MergeJob, Part, fingerprint, output_schema, split
from dask_h5dist._storage.merging.plan import changed, check_flags, freeze, thaw
from dask_h5dist._storage.publish import install, make_durable, sync, writing
from dask_h5dist._storage.reader import piece_flags
from dask_h5dist._storage.records import stamp_of
from dask_h5dist._storage.staging import own_files, settle
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError, ExistsError, H5DistError

_WORK_SUFFIX = ".merging"


class Done(NamedTuple):
    """The merged file is there already; at most some partitions remain to be deleted."""

    out: Path
    leftovers: list[Path]

    def __call__(self) -> Path:
        for path in self.leftovers:
            with writing(path), suppress(FileNotFoundError):
                os.unlink(path)
        _tidy(self.out, stamp_of(self.out).get("tag", ""))
        return self.out


def _tidy(out: Path, store: str) -> None:
    """Remove what earlier tries left beside a finished output."""
    sweep(out.parent)
    for name in os.listdir(out.parent):
        if name.startswith(f"{out.name[:150]}.{store}-") and name.endswith(_WORK_SUFFIX):
            remove(out.with_name(name))


def _merged_file(out: Path) -> Master | None:
    with suppress(H5DistError):
        if out.is_file() and (master := read_master(out)) and master.manifest.merged:
            return master
    return None


def _done(result: Master, require_flag: str | None, leftovers: list[Path]) -> Done:
    for piece in result.pieces(next(iter(result.manifest.schema.variables))):
        if (flags := piece_flags(piece)) is not None:
            check_flags(piece.path, piece.start, flags, require_flag)
    return Done(result.path, leftovers)


def _came_from(result: Master, given: Any) -> bool:
    assert result.manifest.merged
    source, path = absolute(result.path.parent / result.manifest.merged["source"]), absolute(given)
    return path in (source, source.parent, source.with_name(result.manifest.template.text))


def find_work(
    given: Any, out: Any, *, require_flag: str | None, deletes: bool, compression: Any, overwrite: bool
) -> Done | tuple[MergeJob, list[Part]]:
    """What remains to be done for this call, which may have been made, and killed, before."""
    codec = None if compression == "keep" else parse_compression(compression)
    target = None if out is None else absolute(out)
    result = target and _merged_file(target)
    master = find_master(given)
    if master is None and result and deletes and _came_from(result, given):
        return _done(result, require_flag, [])
    master = settle(master or open_master(given))
    manifest, target = master.manifest, target or master.path
    codec = manifest.schema.compression if compression == "keep" else codec
    if manifest.merged and target == master.path and codec == manifest.schema.compression:
        names = (
            own_files(master, master.path, manifest.template)
            if deletes and _came_from(master, target)
            else []
        )
        return _done(master, require_flag, [target.with_name(name) for name in names])
    if manifest.merged and deletes:
        raise ArgumentError(f"{master.path} is merged already, so delete_partitions has nothing to delete.")
    job_id, work = new_id(), temporary_name(target)
    if merging := manifest.merging:
        begun, folder = (absolute(master.path.parent / merging[key]) for key in ("out", "work"))  # type: ignore[literal-required]
        if merging["deletes"]:
            if (begun, True) != (target, deletes) or (
                compression != "keep" and codec != merging["compression"]
            ):
                raise ConflictError(
                    f"A merge of {master.path} into {begun} with delete_partitions=True and "
                    f"compression={merging['compression']!r} has begun; finish the merge with that call."
                )
            published = stamp_of(target).get("merged") == merging["job"]
            if published or (folder / "frozen").exists():
                schema = output_schema(master, merging["compression"])
                job = MergeJob(
                    merging["job"], master.path, "", target, folder, schema, manifest.rows, None, True, True
                )
                if require_flag is not None:
                    _done(open_master(target if published else job.file), require_flag, [])
                return job, split(master, job)
            if not all(master.partition_path(index).exists() for index in range(master.count)):
                raise DamagedError(f"{folder}, which holds the rows merged so far, is missing; restore it.")
        master = thaw(master)  # Nothing has been deleted yet, so the merge starts afresh.
        manifest = master.manifest
    if target != master.path:
        if target.is_dir() or (target.parent == master.path.parent and target.name in manifest.files):
            raise ArgumentError(
                f"out={str(target)!r} is a folder or a partition; expected the name of a new file."
            )
        current = (
            result and result.manifest.merged and result.manifest.merged["fingerprint"] == fingerprint(master)
        )
        if (
            result
            and current
            and not overwrite
            and not deletes
            and result.manifest.schema.compression == codec
        ):
            return _done(result, require_flag, [])
        overwrite = overwrite or bool(current and deletes)
        if os.path.lexists(target) and not overwrite:
            raise ExistsError(f"{target} exists; pass overwrite=True to replace it, or choose another name.")
    if deletes:
        # It will hold the only copy of some rows, so it is neither hidden nor swept away.
        work = target.with_name(f"{target.name[:150]}.{manifest.store}-{job_id}{_WORK_SUFFIX}")
    sweep(target.parent)
    schema = output_schema(master, codec)
    job = MergeJob(
        job_id,
        master.path,
        manifest.revision,
        target,
        work,
        schema,
        manifest.rows,
        require_flag,
        deletes,
        overwrite,
    )
    return job, split(master, job)


def _check(job: MergeJob, master: Master, copied: Sequence[int]) -> None:
    """A range that nobody filled could read as zeros, so every byte must be accounted for."""
    if job.deletes:
        complete = all(job.marker(index).exists() for index in range(master.count))
    else:
        complete = sum(copied) == np.fromfile(job.table, np.int64)[1::2].sum()
    if not complete:
        raise changed(job)
    if not job.deletes:
        if job.in_place and not master.manifest.merged:
            freeze(job, master)
        elif (
            revision_of(job.master) != job.revision
            or fingerprint(master) != (job.work / "fingerprint").read_text()
        ):
            raise changed(job)
    open_master(job.file)


def conclude(job: MergeJob, copied: Sequence[int], _laid_out: object) -> Path:
    """Check the output, give it its name, and remove what is no longer needed."""
    if stamp_of(job.out).get("merged") != job.id:
        _check(job, open_master(job.master), copied)
        if not (job.in_place or job.overwrite) and os.path.lexists(job.out):
            raise ExistsError(f"{job.out} appeared during the merge; pass overwrite=True to replace it.")
        with writing(job.out):
            make_durable(job.file)
        install(job.file, job.out)
    remove(job.work)
    if job.deletes and not job.in_place and stamp_of(job.master).get("merging"):
        with writing(job.master):
            os.unlink(job.master)
            sync(job.master.parent)
    _tidy(job.out, stamp_of(job.out)["tag"])
    sweep(job.master.parent)
    return job.out


def abandon(job: MergeJob) -> None:
    """After a failure, remove the work folder, unless it may hold the only copy of some rows."""
    if not (job.deletes and (job.work / "frozen").exists()):
        with suppress(H5DistError):
            master = find_master(job.master)
            if master and master.manifest.merging and master.manifest.merging["job"] == job.id:
                if job.deletes:
                    return  # A task may still be at it; the same call again sorts it out.
                thaw(master)
            remove(job.work)
