"""Copying one part's chunks into the laid-out file, in parallel with the other tasks."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dask_h5dist._codecs.buffers import scratch
from dask_h5dist._codecs.encode import Coded, encode
from dask_h5dist._codecs.pipeline import pipeline_for
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader
from dask_h5dist._merge.addresses import read_addresses
from dask_h5dist._merge.job import MergeJob, Part, conflict_with_writer
from dask_h5dist._merge.shares import chunks_of, reencode
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.verify import checked_chunks
from dask_h5dist.errors import ConflictError, H5DistError, WriteError


class _PlacedChunk(NamedTuple):
    offset: int
    size: int
    chunk: Coded


class _WrittenChunk(NamedTuple):
    offset: int
    size: int
    crc: int


def _spilled_by_release_0_1(path: Path) -> Iterator[bytes | None]:
    """Only merges to LZF left such a file for a later call. Each chunk follows its length, and has no CRC."""
    with storage.open_blob(path) as blob:
        offset = 0
        while offset < blob.size:
            data = blob.read(offset + 8, int.from_bytes(blob.read(offset, 8), "big"))
            offset += 8 + len(data)
            # The chunk ends in its Fletcher-32, which would also accept zeros.
            checksummed = encode(np.frombuffer(data[:-4], np.uint8), pipeline_for(None, 1))
            yield data if any(data) and b"".join(checksummed.parts) == data else None


def _spilled(job: MergeJob, part: Part) -> Generator[bytes | memoryview | None]:
    """The part's chunks that were encoded during the survey, in order. None stands for a damaged one."""
    if storage.exists(job.unchecked_spill(part.index)):
        yield from _spilled_by_release_0_1(job.unchecked_spill(part.index))
        return
    with suppress(FileNotFoundError, DamagedScratchError), ScratchReader(job.spill(part.index)) as file:
        for number in range(file.count):
            try:
                yield file.segment(number)
            except DamagedScratchError:
                yield None


def _placed_chunks(job: MergeJob, part: Part, stack: ExitStack) -> Iterator[_PlacedChunk]:
    """Every chunk of the part, with its place in the output."""
    chunked, spill = job.chunked(), stack.enter_context(closing(_spilled(job, part)))
    for piece in part.pieces:
        name = piece.spec.dataset
        if name not in chunked:
            continue
        first, per_band = chunked[name]
        with open_piece(piece) as opened:
            if opened is None:
                raise conflict_with_writer(job)
            own = chunks_of(job, opened)
            copied = len(own.copied)
            count = copied + -(-len(own.reencoded) // job.schema.variables[name].chunks[0]) * per_band
            places = read_addresses(job.addresses, first + own.first_band * per_band, count).tolist()
            for number, data, mask in checked_chunks(opened, own.copied):
                offset, size = places[number - own.copied.numbers[0]]
                yield _PlacedChunk(offset, size, Coded([data], mask))
        # A chunk that was not spilled, or does not read back, is re-encoded from the partition.
        fresh = enumerate(reencode(job, part, name, own.reencoded))
        for position, (offset, size) in enumerate(places[copied:]):
            if (spilled := next(spill, None)) is not None and len(spilled) == size:
                yield _PlacedChunk(offset, size, Coded([spilled]))
                continue
            chunk = next(chunk for number, chunk in fresh if number == position)
            if job.padding:
                chunk = Coded([job.padding.pad(b"".join(chunk.parts), size)])
            yield _PlacedChunk(offset, size, chunk)


def _read_back(job: MergeJob, writer: LocalWriter, written: list[_WrittenChunk]) -> None:
    """Check the disk's copy of synced chunks."""
    writer.drop_cache()
    for offset, size, crc in written:
        data = scratch("stored", size)
        if writer.read_into(data, offset) != size or Coded([data]).crc != crc:
            raise WriteError(
                f"What was written to {job.file} does not read back; check the disk and merge again."
            )


def _transfer(job: MergeJob, part: Part) -> int:
    total, to_check = 0, []
    with ExitStack() as stack:
        writer = stack.enter_context(LocalWriter(job.file, job.out, existing=True))
        for offset, size, chunk in _placed_chunks(job, part, stack):
            if chunk.size != size:
                raise _encoded_differently(job) if job.deletes else conflict_with_writer(job)
            writer.write(chunk.parts, offset, final=True)
            total += size
            if job.deletes:
                to_check.append(_WrittenChunk(offset, size, chunk.crc))
        if total:
            writer.sync()
        if to_check:
            _read_back(job, writer, to_check)
    return total


def _encoded_differently(job: MergeJob) -> ConflictError:
    return ConflictError(
        f"A chunk of {job.master} came to another size than planned, and its partition was kept. Finish the "
        "merge with the processors and library versions that began it."
    )


def copy(job: MergeJob, part: Part, _laid_out: object) -> int:
    """Copy a part, durably, and return its bytes.

    A merge that deletes leaves a marker instead, and deletes the partitions that no task needs now.
    """
    if not storage.exists(job.file) and job.published:
        return 0
    with as_write_error(job.out):
        if not job.deletes:
            return _transfer(job, part)
        try:
            _copy_and_delete(job, part)
        except OSError:
            if not job.published:  # Otherwise another run of the same merge has finished it.
                raise
    return 0


def _copy_and_delete(job: MergeJob, part: Part) -> None:
    marker = job.marker(part.index)
    if not storage.exists(marker):
        try:
            _transfer(job, part)
        except H5DistError:
            # Otherwise another run of this task was quicker, and deleted the partition.
            if not storage.exists(marker):
                raise
        disk.write_bytes(marker)
    free = [path for path, readers in part.deletable if all(storage.exists(job.marker(n)) for n in readers)]
    disk.sync(job.work)  # Only now, so that the markers of the other tasks are durable too.
    for path in (*free, str(job.spill(part.index))):
        storage.delete(path)
