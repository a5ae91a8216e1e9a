"""Copying one partition's share into the laid-out file, beside the other tasks."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dask_h5dist._codecs.buffers import scratch
from dask_h5dist._codecs.deflate import padded
from dask_h5dist._codecs.encode import Coded, encode
from dask_h5dist._codecs.pipeline import pipeline_for
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader
from dask_h5dist._merge.addresses import read_addresses
from dask_h5dist._merge.job import MergeJob, Part, changed
from dask_h5dist._merge.shares import recode, share_of
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.verify import checked_chunks
from dask_h5dist.errors import ConflictError, H5DistError, WriteError


class _Placed(NamedTuple):
    offset: int
    size: int
    chunk: Coded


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


def _share(job: MergeJob, part: Part, stack: ExitStack) -> Iterator[_Placed]:
    """Every chunk of the part, with its place in the output."""
    chunked, spill = job.chunked(), stack.enter_context(closing(_spilled(job, part)))
    for piece in part.pieces:
        name = piece.spec.dataset
        if name not in chunked:
            continue
        first, per_band = chunked[name]
        with open_piece(piece) as opened:
            if opened is None:
                raise changed(job)
            share = share_of(job, opened)
            copied = len(share.copied)
            count = copied + -(-len(share.recoded) // job.schema.variables[name].chunks[0]) * per_band
            places = read_addresses(job.table, first + share.first_band * per_band, count).tolist()
            for number, data, mask in checked_chunks(opened, share.copied):
                offset, size = places[number - share.copied.numbers[0]]
                yield _Placed(offset, size, Coded([data], mask))
        # A chunk that was not spilled, or does not read back, is coded again from the partition.
        fresh = enumerate(recode(job, part, name, share.recoded))
        for position, (offset, size) in enumerate(places[copied:]):
            if (spilled := next(spill, None)) is not None and len(spilled) == size:
                yield _Placed(offset, size, Coded([spilled]))
                continue
            chunk = next(chunk for number, chunk in fresh if number == position)
            yield _Placed(offset, size, Coded([padded(b"".join(chunk.parts), size)]) if job.pads else chunk)


def _read_back(job: MergeJob, writer: LocalWriter, written: list[tuple[int, int, int]]) -> None:
    """Check the disk's copy of synced chunks, each given by offset, size and CRC."""
    writer.drop_cache()
    for offset, size, crc in written:
        data = scratch("stored", size)
        if writer.read_into(data, offset) != size or Coded([data]).crc != crc:
            raise WriteError(
                f"What was written to {job.file} does not read back; check the disk and merge again."
            )


def _transfer(job: MergeJob, part: Part) -> int:
    written: list[tuple[int, int, int]] = []
    with ExitStack() as stack:
        writer = stack.enter_context(LocalWriter(job.file, job.out, existing=True))
        for offset, size, chunk in _share(job, part, stack):
            if chunk.size != size:
                raise changed(job) if not job.deletes else _coded_differently(job)
            writer.write(chunk.parts, offset, final=True)
            written.append((offset, size, chunk.crc if job.deletes else 0))
        if written:
            writer.sync()
            if job.deletes:
                _read_back(job, writer, written)
    return sum(size for _, size, _ in written)


def _coded_differently(job: MergeJob) -> ConflictError:
    return ConflictError(
        f"A chunk of {job.master} came to another size than planned, and its partition was kept. Finish the "
        "merge with the processors and library versions that began it."
    )


def copy(job: MergeJob, part: Part, _laid_out: object) -> int:
    """Copy a part, durably, and return its bytes.

    A merge that deletes leaves a marker instead, and frees the partitions that nobody needs any more.
    """
    if not storage.exists(job.file) and job.published:
        return 0
    with as_write_error(job.out):
        if not job.deletes:
            return _transfer(job, part)
        try:
            _move(job, part)
        except OSError:
            if not job.published:  # Otherwise another run of the same merge has finished it.
                raise
    return 0


def _move(job: MergeJob, part: Part) -> None:
    marker = job.marker(part.index)
    if not storage.exists(marker):
        try:
            _transfer(job, part)
        except H5DistError:
            if not storage.exists(
                marker
            ):  # Otherwise another run of this task was quicker, and freed the source.
                raise
        disk.write_bytes(marker)
    free = [path for path, readers in part.releases if all(storage.exists(job.marker(n)) for n in readers)]
    disk.sync(job.work)  # Only now, so that the markers of the other tasks are durable too.
    for path in (*free, str(job.spill(part.index))):
        storage.delete(path)
