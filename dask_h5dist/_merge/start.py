"""Finding what is left to do for a call to merge, which may have been made, and killed, before."""

from pathlib import Path
from typing import Any, NamedTuple

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._io import storage
from dask_h5dist._io.tempfiles import remove_abandoned, temporary_name
from dask_h5dist._merge.finish import tidy
from dask_h5dist._merge.job import MergeJob, Part, fingerprint, output_schema, split
from dask_h5dist._merge.plan import check_flags
from dask_h5dist._merge.verify import (
    Check,
    checks_of,
    comparisons_of,
    holds_no_edits,
    is_made_from,
    lacking,
    merged_file,
)
from dask_h5dist._merge.write_block import (
    initial_fingerprint,
    resumable_work_dir,
    unblock_writes,
    work_of,
    writes_are_blocked,
)
from dask_h5dist._model.manifest import Merging, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._read.reader import piece_flags
from dask_h5dist._store.external_edits import check_additions_can_move
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.locate import absolute, find_master, open_master
from dask_h5dist._store.master import refuse_borrowed
from dask_h5dist._store.naming import own_files
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError, ExistsError


class Done(NamedTuple):
    """The merged file is there already; at most some partitions remain to be deleted."""

    out: Path
    source: Path  # Where the master is, or was.
    leftovers: list[Path]

    def __call__(self) -> Path:
        for path in self.leftovers:
            storage.delete(path)
        tidy(self.out, self.source)
        return self.out


class Existing(NamedTuple):
    """A merged file from an earlier call. It may have come to harm since, so `done` follows its checks."""

    checks: list[Check]
    done: Done


def _require(result: Master, flag: str | None) -> None:
    for piece in result.pieces(result.manifest.schema.first):
        if (flags := piece_flags(piece)) is not None:
            check_flags(piece.path, piece.start, flags, flag)


def _source_of(result: Master, given: Any) -> Path | None:
    """The master that a merged file was made from, if `given` stands for it."""
    assert result.manifest.merged
    source = absolute(result.path.parent / result.manifest.merged["source"])
    names = (source, source.parent, source.with_name(result.manifest.template.text))
    return source if absolute(given) in names else None


def _begun(master: Master, merging: Merging, require_flag: str | None, *, overwrite: bool) -> MergeJob | None:
    """The deleting merge that a master records; None if it deleted nothing and cannot go on."""
    out, work = absolute(master.path.parent / merging["out"]), work_of(master, merging)
    seen = initial_fingerprint(work)
    schema, rows = output_schema(master, merging["compression"]), master.manifest.rows
    job = MergeJob(
        merging["job"], master.path, "", out, work, schema, rows, None, True, overwrite, resumed=True
    )
    published = job.published
    if published or (storage.exists(job.file) and (seen == fingerprint(master) or writes_are_blocked(work))):
        if require_flag is not None:
            _require(open_master(out if published else job.file), require_flag)
        return job
    if writes_are_blocked(work) or not all(
        storage.exists(master.partition_path(index)) for index in range(master.count)
    ):
        raise DamagedError(f"{job.file}, which holds the rows merged so far, is missing; restore it.")
    return None


def find_work(
    given: Any, out: Any, *, require_flag: str | None, deletes: bool, compression: Any, overwrite: bool
) -> Existing | tuple[MergeJob, list[Part]]:
    """What remains to be done for this call."""
    codec = None if compression == "keep" else parse_compression(compression)
    target = None if out is None else absolute(out)
    result = merged_file(target) if target else None
    master = find_master(given)
    if master is None and result and deletes and (source := _source_of(result, given)):
        _require(result, require_flag)
        return Existing(checks_of(result), Done(result.path, source, []))
    master = finalize_commit(master or open_master(given))
    manifest, target = master.manifest, target or master.path
    codec = manifest.schema.compression if compression == "keep" else codec
    if manifest.merged and target == master.path and codec == manifest.schema.compression:
        _require(master, require_flag)
        names = own_files(master, target, manifest.template) if deletes else []
        if names:
            refuse_borrowed(master)
        return Existing(checks_of(master), Done(target, target, [target.with_name(name) for name in names]))
    if manifest.merged and deletes:
        raise ArgumentError(f"{master.path} is merged already, so delete_partitions has nothing to delete.")
    if deletes:
        refuse_borrowed(master)
    if merging := manifest.merging:
        if merging["deletes"]:
            begun = absolute(master.path.parent / merging["out"])
            if not deletes or begun != target or (compression != "keep" and codec != merging["compression"]):
                raise ConflictError(
                    f"A merge of {master.path} into {begun} with delete_partitions=True and "
                    f"compression={merging['compression']!r} has begun; finish the merge with that call."
                )
            if job := _begun(master, merging, require_flag, overwrite=overwrite):
                return job, split(master, job)
        if (unblocked := unblock_writes(master)) is None:
            raise ConflictError(f"Another call is merging {master.path}; let it finish the merge.")
        master, manifest = unblocked, unblocked.manifest
    if target != master.path:
        if storage.is_folder(target) or (
            target.parent == master.path.parent and target.name in manifest.files
        ):
            raise ArgumentError(
                f"out={str(target)!r} is a folder or a partition; expected the name of a new file."
            )
        blocker = next(parent for parent in target.parents if storage.is_taken(parent))
        if not storage.is_folder(blocker):
            raise ArgumentError(
                f"out={str(target)!r} lies below {blocker}, which is no folder; choose another path."
            )
        current = result is not None and is_made_from(result, fingerprint(master))
        if result and current and not (overwrite or deletes) and result.manifest.schema.compression == codec:
            _require(result, require_flag)
            if lacked := lacking(result, master):
                raise ExistsError(
                    f"{target} exists, and differs from the store in {lacked}; pass overwrite=True to "
                    "replace it, or choose another name."
                )
            return Existing(comparisons_of(result, master), Done(target, master.path, []))
        if result and current and deletes and not overwrite:
            overwrite = holds_no_edits(result, master)
        if storage.is_taken(target) and not overwrite:
            raise ExistsError(f"{target} exists; pass overwrite=True to replace it, or choose another name.")
    check_additions_can_move(master)
    remove_abandoned(target.parent)
    job_id, schema, rows = new_id(), output_schema(master, codec), manifest.rows
    work = resumable_work_dir(target, job_id) if deletes else temporary_name(target)
    job = MergeJob(
        job_id, master.path, manifest.revision, target, work, schema, rows, require_flag, deletes, overwrite
    )
    return job, split(master, job)
