"""Copying one part's chunks into the laid-out file, in parallel with the other tasks."""

import math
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
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._merge.addresses import read_addresses
from dask_h5dist._merge.index import COPIED
from dask_h5dist._merge.job import MergeJob, conflict_with_writer
from dask_h5dist._merge.parts import Part
from dask_h5dist._merge.shares import Reencoder, spills, split_share
from dask_h5dist._model.dtypes import Array
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.verify import checked_chunks
from dask_h5dist.errors import ConflictError, H5DistError, WriteError


class _PlacedChunk(NamedTuple):
    number: int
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


def _placed_chunks(job: MergeJob, part: Part, stack: ExitStack) -> Iterator[_PlacedChunk]:
    """Every chunk of the part, with its place in the output."""
    spill = stack.enter_context(closing(_spilled(job, part)))
    for share in part.shares:
        with open_piece(share.pieces[0], is_read_whole=True) as opened:
            if opened is None:
                raise conflict_with_writer(job)
            copied, reencoded, numbers = split_share(share, opened)
            addresses = read_addresses(job.addresses, numbers)
            for own_number, data, mask in checked_chunks(opened, copied):
                place = int(copied.numbers.searchsorted(own_number))
                offset, size = addresses[place].item()
                yield _PlacedChunk(numbers[place], offset, size, Coded([data], mask))
        compressor, reencoder = share.dataset.compressor, Reencoder(share, reencoded)
        for place in range(len(copied), len(numbers)):
            offset, size = addresses[place].item()
            spilled = (
                next(spill, None) if spills(compressor.codec, compressor.level, deletes=job.deletes) else None
            )
            if spilled is not None and len(spilled) == size:
                chunk = Coded([spilled])
            else:  # A chunk that was not spilled, or does not read back, is re-encoded from the partition.
                chunk = reencoder.chunk(place - len(copied), size)
            yield _PlacedChunk(numbers[place], offset, size, chunk)


def _read_back(job: MergeJob, writer: LocalWriter, written: Array) -> None:
    """Check the disk's copy of synced chunks."""
    writer.drop_cache()
    addresses = read_addresses(job.addresses, written["number"])
    for address, crc in zip(addresses, written["crc"], strict=True):
        offset, size = address.item()
        data = scratch("stored", size)
        if writer.read_into(data, offset) != size or Coded([data]).crc != crc:
            raise WriteError(
                f"What was written to {job.file} does not read back; check the disk and merge again."
            )


def _transfer(job: MergeJob, part: Part) -> Array:
    written = np.empty(sum(math.prod(map(len, share.box)) for share in part.shares), COPIED)
    with ExitStack() as stack:
        writer = stack.enter_context(LocalWriter(job.file, job.out, existing=True))
        chunks = zip(range(len(written)), _placed_chunks(job, part, stack), strict=True)
        for place, (number, offset, size, chunk) in chunks:
            if chunk.size != size:
                raise _encoded_differently(job) if job.deletes else conflict_with_writer(job)
            writer.write(chunk.parts, offset, final=True)
            written[place] = (number, chunk.crc)
        if len(written):
            writer.sync()
            if job.deletes:
                _read_back(job, writer, written)
    return written


def _encoded_differently(job: MergeJob) -> ConflictError:
    return ConflictError(
        f"A chunk of {job.master} came to another size than planned, and its partition was kept. Finish the "
        "merge with the version that began it, and with the compiled kernel if that was in use."
    )


def copy(job: MergeJob, part: Part, _laid_out: object) -> Array:
    """Copy a part, durably, and return what is `COPIED`.

    A merge that deletes also leaves a marker, and deletes the partitions that no task needs now.
    """
    if not storage.exists(job.file) and job.published:
        return np.empty(0, COPIED)
    with as_write_error(job.out):
        if not job.deletes:
            return _transfer(job, part)
        try:
            _copy_and_delete(job, part)
        except OSError:
            if not job.published:  # Otherwise another run of the same merge has finished it.
                raise
        with suppress(FileNotFoundError, DamagedScratchError), ScratchReader(job.marker(part.index)) as file:
            return np.frombuffer(file.segment(0), COPIED)
    return np.empty(0, COPIED)


def _copy_and_delete(job: MergeJob, part: Part) -> None:
    marker = job.marker(part.index)
    if not storage.exists(marker):
        try:
            written = _transfer(job, part)
        except H5DistError:
            # Otherwise another run of this task was quicker, and deleted the partition.
            if not storage.exists(marker):
                raise
        else:
            with suppress(FileExistsError), ScratchWriter(marker) as file:
                file.append(written.tobytes())
    free = [path for path, readers in part.deletable if all(storage.exists(job.marker(n)) for n in readers)]
    disk.sync(job.work)  # Only now, so that the markers of the other tasks are durable too.
    for path in (*free, str(job.spill(part.index))):
        storage.delete(path)
