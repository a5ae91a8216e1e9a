"""The end of a merge: checking and publishing the result, or giving it up."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Upload, as_write_error
from dask_h5dist._io.claims import install
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.tempfiles import this_machine
from dask_h5dist._merge.ending import delete_store, has_all_partitions
from dask_h5dist._merge.index import complete_index
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, fingerprint, has_moved_on, source_of
from dask_h5dist._merge.output import output_of
from dask_h5dist._merge.parts import chunked_datasets
from dask_h5dist._merge.upload import Sent, complete
from dask_h5dist._merge.verify import (
    Check,
    checks_of,
    first_missing,
    holds_no_edits,
    is_made_from,
    merged_file,
)
from dask_h5dist._merge.write_block import (
    block_writes,
    give_up,
    initial_fingerprint,
    resumable_work_dir,
    resumable_work_dirs,
    unblock_writes,
)
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._store.garbage import collect_garbage
from dask_h5dist._store.locate import find_master, open_master
from dask_h5dist._store.plans import discard_stale
from dask_h5dist.errors import ConflictError, DamagedError, ExistsError, H5DistError

RunChecks: TypeAlias = Callable[[Sequence[Check]], object]


def remove_leftovers(out: Path, master: Path) -> None:
    """Remove what earlier tries left beside a finished output and its store."""
    job_id = stamp_of(out).get("merged")
    for work in resumable_work_dirs(out):
        if job_id and work == resumable_work_dir(out, job_id):
            storage.remove_workspace(work)
        else:  # It may belong to another store, and hold the only copy of its rows.
            give_up(work, deletes=True)
    storage.abort_uploads(out.parent, lambda name: name == out.name)
    if out == master or not storage.exists(master):
        discard_stale(master)
    if out == master:
        collect_garbage(out)
    for folder in {out.parent, master.parent}:
        remove_abandoned(folder)


class Copied(NamedTuple):
    """What a copy task reports."""

    crcs: Array
    mount: object  # Through which it wrote; see `mount_of`.


def mount_of(job: MergeJob) -> object:
    """Equal for two processes only if they share one cache of the output's file system."""
    return this_machine(), disk.local_id(job.out.parent).device


def _run_here(checks: Sequence[Check]) -> None:
    for check in checks:
        check()


def _check_output(job: MergeJob, master: Master, copied: Sequence[Copied], run_checks: RunChecks) -> None:
    count = sum(each.grid.count for each in master.manifest.sets)
    if job.deletes and not all(storage.exists(job.marker(index)) for index in range(count)):
        raise conflict_with_writer(job)
    complete_index(job, chunked_datasets(output_of(master, job)), [each.crcs for each in copied])
    if not job.deletes:
        if job.in_place and not master.manifest.merged:
            block_writes(job)
        elif fingerprint(master) != initial_fingerprint(job.work):
            source_of(job)  # It may have a better explanation.
            raise conflict_with_writer(job)
    output = open_master(job.file)
    if (job.deletes or job.in_place) and (missing := first_missing(output, source_of(job))):
        raise ConflictError(
            f"Another tool has added or changed {missing} in {job.master} since the merge began, and it "
            "would be lost. Undo that and merge again; then make the change in the merged file."
        )
    # What an earlier call copied has not been read back by this one. And a network file system may lose
    # ranges that different machines have written to one file.
    if job.resumed or {each.mount for each in copied} - {mount_of(job)}:
        try:
            run_checks(checks_of(output))
        except DamagedError as error:
            if not job.resumed:
                error.add_note("The file system has lost writes from another machine; merge on one machine.")
            raise


def _may_replace_output(job: MergeJob) -> bool:
    if job.in_place or job.overwrite:
        return True
    # The call that began the job found an earlier merge of this store there. It may have been edited since.
    earlier = merged_file(job.out) if job.resumed else None
    if earlier is None:
        return False
    output = open_master(job.file)
    return is_made_from(earlier, output, initial_fingerprint(job.work)) and holds_no_edits(earlier, output)


def _publish_output(job: MergeJob, copied: Sequence[Copied], run_checks: RunChecks) -> None:
    _check_output(job, source_of(job), copied, run_checks)
    with as_write_error(job.out):
        if job.deletes:  # Or a power loss could bring partitions back without their master.
            disk.sync(job.master.parent)
        disk.touch(job.file)
        disk.sync(job.file)
    if storage.is_taken(job.out) and not _may_replace_output(job):
        raise ExistsError(f"{job.out} appeared during the merge; move it, or pass overwrite=True.")
    install(job.file, job.out)


def finish_merge(job: MergeJob, copied: Sequence[Copied], run_checks: RunChecks = _run_here) -> Path:
    """Check the output, give it its name, and remove what is no longer needed."""
    try:
        if not job.published:
            _publish_output(job, copied, run_checks)
    except H5DistError as error:
        is_given_up = not storage.exists(job.work)  # By another call, which took this one for dead.
        if not job.published:  # Otherwise another run of the same merge was quicker.
            if is_given_up:
                raise conflict_with_writer(job) from error
            raise
    with as_write_error(job.out):
        disk.sync(job.out.parent)  # The run that renamed it may have been killed before it could.
    disk.remove(job.work)
    if job.deletes and not job.in_place and stamp_of(job.master).get("merging"):
        collect_garbage(job.master, is_ending=True)
        with as_write_error(job.master):
            storage.delete(job.master)
            disk.sync(job.master.parent)
    return _tidy(job, run_checks)


def _tidy(job: MergeJob, run_checks: RunChecks) -> Path:
    if job.deletes_afterwards:
        run_checks(checks_of(open_master(job.out)))
        delete_store(job.master, job.out)
    remove_leftovers(job.out, job.master)
    return job.out


def finish_upload(
    job: MergeJob, begun: tuple[Upload, str], sent: Sequence[Sent], run_checks: RunChecks = _run_here
) -> Path:
    """As `finish_merge`, for an output in a bucket."""
    if not job.published:
        try:
            complete(job, begun, sent)
        except BaseException:
            storage.backend_of(job.out).abort_upload(begun[0])
            raise
    return _tidy(job, run_checks)


def has_conflict(job: MergeJob) -> bool:
    """Whether another writer has committed since the merge began, which explains missing files."""
    with suppress(H5DistError):
        return has_moved_on(job, open_master(job.master).manifest) and not job.published
    return False


def abandon(job: MergeJob) -> None:
    """After a failure, remove the work and unblock writes, unless a partition may have been deleted."""
    with suppress(H5DistError):
        if job.published or not give_up(job.work, deletes=job.deletes):
            return
        master = find_master(job.master)
        merging = master and master.manifest.merging
        # If partitions were deleted and the work folder is lost, the master must keep its record of that.
        if master and merging and merging["job"] == job.id and has_all_partitions(master):
            unblock_writes(master)
