"""Finding what is left to do for a call to merge, which may have been made, and killed, before."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._hdf5.flags import FlagRuns
from dask_h5dist._io import storage
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._merge.ending import delete_store, has_all_partitions
from dask_h5dist._merge.finish import remove_leftovers
from dask_h5dist._merge.flags import PlacedRuns, check_flags, flags_of
from dask_h5dist._merge.index import checked_index
from dask_h5dist._merge.job import MergeJob, State, fingerprint
from dask_h5dist._merge.output import unlimited_paths
from dask_h5dist._merge.parts import Part, split_into_parts
from dask_h5dist._merge.verify import (
    Check,
    checks_of,
    comparisons_of,
    first_missing,
    holds_no_edits,
    is_made_from,
    merged_file,
)
from dask_h5dist._merge.write_block import (
    initial_fingerprint,
    refuse_tagged,
    resumable_work_dir,
    unblock_writes,
    work_of,
    writes_are_blocked,
)
from dask_h5dist._model.arguments import PathArg
from dask_h5dist._model.manifest import Merging, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Compressor
from dask_h5dist._model.urls import is_url, relative_name
from dask_h5dist._store.external_edits import check_additions_can_move
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.locate import absolute, find_master, new_location, open_master
from dask_h5dist._store.master import refuse_borrowed
from dask_h5dist._store.naming import own_files
from dask_h5dist._store.versions import at_version, kept_version
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError, ExistsError


@dataclass(frozen=True, slots=True)
class Cleanup:
    """What is left to do once the merged file is there: deleting partitions and leftovers."""

    out: Path
    source: Path  # Where the master is, or was.
    partitions: list[Path]

    def __call__(self) -> Path:
        storage.delete_all(self.partitions)
        remove_leftovers(self.out, self.source)
        return self.out


class ExistingOutput(NamedTuple):
    """A merged file from an earlier call. It may have been damaged since, so it is checked first."""

    checks: list[Check]
    cleanup: Callable[[], Path]


def _require_flag(result: Master, flag: str | None) -> None:
    for group in result.groups_within():
        check_flags(result.path / group.group_path, PlacedRuns(0, flags_of(group)), flag)


def _require_flag_of_output(job: MergeJob, master: Master, flag: str) -> None:
    if job.published:
        _require_flag(open_master(job.out), flag)
    elif (index := checked_index(job)) is None:
        _require_flag(open_master(job.file), flag)
    else:  # The file itself may not open, after a crash in the writing of its index.
        for group in master.groups_within():
            if group.schema.variables:
                flags = FlagRuns.in_index(index, group.full_name(group.schema.flags))
                check_flags(master.path / group.group_path, PlacedRuns(0, flags), flag)


def _codecs(master: Master) -> dict[str, str | None]:
    """By group."""
    groups = master.manifest.groups
    used = {path: group.schema.compression for path, group in groups.items() if not group.is_blank}
    return used or {master.group_path: master.schema.compression}


def _compressors(master: Master) -> dict[str, Compressor]:
    """Of the variables that have their own."""
    arrays = (
        (g.full_name(name), own) for g in master.groups_within() for name, own in g.schema.arrays.items()
    )
    return {path: variable.compressor for path, variable in arrays if variable.compressor}


def _output_codec(master: Master, compression: str | None) -> str | None:
    """The codec that "keep" stands for, unless groups or variables differ in theirs."""
    used = set(_codecs(master).values())
    return (
        used.pop() if compression == "keep" and len(used) == 1 and not _compressors(master) else compression
    )


def _is_as_asked(result: Master, store: Master, codec: str | None, unlimited: frozenset[str]) -> bool:
    if unlimited_paths(result, None) != unlimited:
        return False
    if codec == "keep":
        return _codecs(result) == _codecs(store) and _compressors(result) == _compressors(store)
    return set(_codecs(result).values()) == {codec} and not _compressors(result)


def _refuse_loss_of_versions(master: Master, version: Any) -> None:
    """For a merge that puts an end to the store."""
    if version is not None and kept_version(master, version) != master.manifest.version:
        raise ArgumentError(
            f"version={version!r} is not the newest of {master.path}, and a merge in place or with "
            "delete_partitions=True would lose the later ones. Merge it into another file and keep the "
            "partitions, or restore it first."
        )
    refuse_tagged(master)


def _source_of(result: Master, given: PathArg) -> Path | None:
    """The master that a merged file was made from, if `given` stands for it."""
    assert result.manifest.merged
    if is_url(result.path) or is_url(absolute(given)):
        source = new_location(given)[0]
        return (
            source if relative_name(source, result.path.parent) == result.manifest.merged["source"] else None
        )
    source = absolute(result.path.parent / result.manifest.merged["source"])
    names = (source, source.parent, source.with_name(result.manifest.template.text))
    return source if absolute(given) in names else None


def _resumed_job(
    master: Master, merging: Merging, require_flag: str | None, *, overwrite: bool
) -> MergeJob | None:
    """The deleting merge that a master records; None if it deleted nothing and cannot go on."""
    out, work = absolute(master.path.parent / merging["out"]), work_of(master, merging)
    job = MergeJob(
        id=merging["job"],
        master=master.path,
        state=State.of(master.manifest),
        resumed=True,
        out=out,
        work=work,
        compression=merging["compression"],
        unlimited=frozenset(merging.get("unlimited", ())),
        coarsens_times=merging.get("coarsens_times", False),
        deletes=True,
        overwrite=overwrite,
    )
    is_valid = initial_fingerprint(work) == fingerprint(master) or writes_are_blocked(work)
    if job.published or (storage.exists(job.file) and is_valid):
        if require_flag is not None:
            _require_flag_of_output(job, master, require_flag)
        return job
    if writes_are_blocked(work) or not has_all_partitions(master):
        raise DamagedError(f"{job.file}, which holds the rows merged so far, is missing; restore it.")
    return None


def check_output_path(out: Path, master: Master) -> None:
    manifest = master.manifest
    is_hidden = manifest.template.tag_in(out.name) or manifest.template.version_in(out.name)
    is_own = out.parent == master.path.parent and (is_hidden or out.name in manifest.file_names())
    if storage.is_folder(out) or is_own:
        raise ArgumentError(f"out={str(out)!r} is a folder or a partition; expected the name of a new file.")
    parent = None if is_url(out) else next(filter(storage.is_taken, out.parents))
    if parent and not storage.is_folder(parent):
        raise ArgumentError(f"out={str(out)!r} lies below {parent}, which is no folder; choose another path.")


def find_work(
    given: PathArg,
    out: PathArg | None,
    *,
    version: Any,
    require_flag: str | None,
    deletes: bool,
    compression: Any,
    unlimited_dims: Any,
    overwrite: bool,
) -> ExistingOutput | tuple[MergeJob, list[Part]]:
    """What remains to be done for this call."""
    codec = "keep" if compression == "keep" else parse_compression(compression)
    target = None if out is None else absolute(out)
    result = merged_file(target) if target else None
    master = find_master(given)
    if master is None and result and deletes and (source := _source_of(result, given)):
        _refuse_loss_of_versions(result, version)
        _require_flag(result, require_flag)
        return ExistingOutput(checks_of(result), Cleanup(result.path, source, []))
    master = master or open_master(given)
    target = target or master.path
    ends_store = deletes or target == master.path
    if ends_store:
        _refuse_loss_of_versions(master, version)
    elif version is not None:
        version = kept_version(master, version)
    master = finalize_commit(master)
    manifest, unlimited = master.manifest, unlimited_paths(at_version(master, version), unlimited_dims)
    if manifest.merged and target == master.path and _is_as_asked(master, master, codec, unlimited):
        _require_flag(master, require_flag)
        names = own_files(master, target, manifest.template) if deletes else []
        if names:
            refuse_borrowed(master)
        return ExistingOutput(
            checks_of(master), Cleanup(target, target, [target.with_name(name) for name in names])
        )
    if manifest.merged and deletes:
        raise ArgumentError(f"{master.path} is merged already, so delete_partitions has nothing to delete.")
    if deletes:
        refuse_borrowed(master)
    if merging := manifest.merging:
        if not merging["work"]:
            if not (
                deletes
                and result
                and result.manifest.merged
                and result.manifest.merged["job"] == merging["job"]
            ):
                raise ConflictError(
                    f"{master.path} has been merged into {merging['out']} with delete_partitions=True; "
                    "finish the merge with that call."
                )
            return ExistingOutput(checks_of(result), partial(delete_store, master.path, target))
        if merging["deletes"]:
            begun = absolute(master.path.parent / merging["out"])
            has_other_codec = compression != "keep" and codec != merging["compression"]
            has_other_dims = unlimited_dims is not None and unlimited != set(merging.get("unlimited", ()))
            if not deletes or begun != target or has_other_codec or has_other_dims:
                raise ConflictError(
                    f"A merge of {master.path} into {begun} with delete_partitions=True and "
                    f"compression={merging['compression']!r} has begun; finish the merge with that call."
                )
            if job := _resumed_job(master, merging, require_flag, overwrite=overwrite):
                return job, split_into_parts(master, job)
        if (unblocked := unblock_writes(master)) is None:
            raise ConflictError(f"Another call is merging {master.path}; let it finish the merge.")
        master = unblocked
    if target != master.path:
        check_output_path(target, master)
    if ends_store:  # Again, since finalizing may have found a later version.
        _refuse_loss_of_versions(master, version)
    master = at_version(master, version)
    codec = _output_codec(master, codec)
    if target != master.path:
        current = result is not None and is_made_from(result, master, fingerprint(master))
        if (
            result
            and current
            and not (overwrite or deletes)
            and _is_as_asked(result, master, codec, unlimited)
        ):
            _require_flag(result, require_flag)
            if missing := first_missing(result, master):
                raise ExistsError(
                    f"{target} exists, and differs from the store in {missing}; pass overwrite=True to "
                    "replace it, or choose another name."
                )
            return ExistingOutput(comparisons_of(result, master), Cleanup(target, master.path, []))
        if result and current and deletes and not overwrite:
            overwrite = holds_no_edits(result, master)
        if storage.is_taken(target) and not overwrite:
            raise ExistsError(f"{target} exists; pass overwrite=True to replace it, or choose another name.")
    check_additions_can_move(master)
    remove_abandoned(target.parent)
    job_id, is_remote = new_id(), is_url(target) or is_url(master.path)
    job = MergeJob(
        id=job_id,
        master=master.path,
        state=State.of(master.manifest),
        pinned=version is not None and not ends_store,
        out=target,
        work=resumable_work_dir(target, job_id) if deletes and not is_remote else temporary_name(target),
        compression=codec,
        unlimited=unlimited,
        require_flag=require_flag,
        deletes=deletes and not is_remote,
        deletes_afterwards=deletes and is_remote,
        overwrite=overwrite,
    )
    return job, split_into_parts(master, job)
