"""The first steps of a merge: make the work folder, check the flags and measure every chunk."""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.scratch import ScratchWriter
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._merge.flags import PlacedRuns, check_flags, runs_of
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, fingerprint, source_of
from dask_h5dist._merge.parts import Part
from dask_h5dist._merge.shares import planned_size, reencode, spills, split_share
from dask_h5dist._merge.write_block import FINGERPRINT_FILE, initial_fingerprint
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.verify import check_piece

_MEASURED = np.dtype([("number", "<i8"), ("size", "<u4"), ("mask", "<u4")])


class PartSurvey(NamedTuple):
    chunks: Array  # The `number` in the output, `size` and filter `mask` of each.
    group: str
    flags: PlacedRuns | None  # None for static variables.


def is_planned(job: MergeJob) -> bool:
    return storage.exists(job.laid_out) or job.published


def begin(job: MergeJob) -> str | None:
    """Make the work folder; return the fingerprint of the partitions before anything reads them.

    Like `survey`, it returns None if the output has been laid out already.
    """
    if is_planned(job):
        return None
    # A step that is run again must not forget what the first run saw.
    if (initial := initial_fingerprint(job.work)) is None:
        if job.resumed:
            raise conflict_with_writer(job)
        initial, draft = fingerprint(source_of(job)), temporary_name(job.work / FINGERPRINT_FILE)
        disk.make_folder(job.work)
        with as_write_error(job.out):
            disk.write_bytes(draft, initial.encode())
            disk.rename(draft, job.work / FINGERPRINT_FILE)
    return initial


def checked_runs(job: MergeJob, part: Part) -> PlacedRuns:
    flags = runs_of(part.piece)
    # Any other flag may come from another partition of the same rows, so the layout checks that.
    is_own = part.has_rows and job.require_flag in (WRITTEN, UNWRITTEN)
    check_flags(part.piece.path, flags, job.require_flag if is_own else None)
    return flags


def survey(job: MergeJob, part: Part, _begun: object) -> PartSurvey | None:
    """Check a partition's flags and measure its chunks, encoding those that cannot be copied."""
    if is_planned(job):
        return None
    flags = checked_runs(job, part)
    tables, draft = [np.empty(0, _MEASURED)], temporary_name(job.spill(part.index))
    with as_write_error(job.out), ExitStack() as stack:
        spill = None
        for share in part.shares:
            with open_piece(share.pieces[0]) as opened:
                if opened is None:
                    raise conflict_with_writer(job)
                copied, reencoded, numbers = split_share(share, opened)
            if job.deletes and copied:
                # Damage must show while all partitions are still there.
                check_piece(share.pieces[0], "checksums")
            tables.append(table := np.empty(len(numbers), _MEASURED))
            table["number"] = numbers
            table["size"][: len(copied)], table["mask"][: len(copied)] = copied.sizes, copied.masks
            compressor = share.dataset.compressor
            for place, chunk in enumerate(reencode(share, reencoded), len(copied)):
                size = planned_size(compressor, chunk.size, deletes=job.deletes)
                table[place] = (numbers[place], size, chunk.mask)
                if spills(compressor.codec, compressor.level, deletes=job.deletes):
                    spill = spill or stack.enter_context(ScratchWriter(draft))
                    spill.append(*chunk.parts)
        if spill:
            stack.close()
            if job.deletes:  # Such a merge is resumed, not begun again.
                disk.sync(draft)
            disk.rename(draft, job.spill(part.index))
    return PartSurvey(np.concatenate(tables), part.group, flags if part.has_rows else None)
