"""From arrays to the bytes of HDF5 chunks."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from isal import isal_zlib

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.buffers import Bytes, as_bytes, has_gaps, held_scratch, scratch
from dask_h5dist._codecs.decode import can_decode
from dask_h5dist._codecs.deflate import Deflater, new_deflater
from dask_h5dist._codecs.pipeline import CODECS, SHUFFLE, Pipeline, suits_kernel

_MIN_BATCH_BYTES, _MAX_BATCH_BYTES = 256 << 10, 2 << 20  # Of coded chunks.
_BATCH_CHUNKS = 512
_BATCH_INPUT = 64 << 20  # An interrupt must wait for the batch.


class Coded(NamedTuple):
    """One chunk as a file holds it. The parts may be scratch memory: use them before coding the next."""

    parts: list[Any]
    mask: int = 0  # Bit k is set where filter k was skipped.
    known_crc: int | None = None
    outlasts_next: bool = False  # Whether the parts stay valid while the next chunk is coded.

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    @property
    def crc(self) -> int:
        if self.known_crc is not None:
            return self.known_crc
        value = 0
        for part in self.parts:
            value = isal_zlib.crc32(part, value)
        return value


def can_encode(pipeline: Pipeline) -> bool:
    is_each_once = len({step.id for step in pipeline}) == len(pipeline)
    return is_each_once and all(can_decode(step) and CODECS[step.id].encode for step in pipeline)


def encode(data: Bytes, pipeline: Pipeline, deflater: Deflater | None = None) -> Coded:
    """Run one chunk through a pipeline. The chunks of one array may share a `deflater`."""
    parts: list[Any] = [data]
    mask, planes, deflater = 0, 1, deflater or new_deflater(len(data))
    for position, step in enumerate(pipeline):
        data = np.frombuffer(parts[0] if len(parts) == 1 else b"".join(parts), np.uint8)
        if step.id == SHUFFLE:
            planes = step.values[0]
        encode_step = CODECS[step.id].encode
        assert encode_step is not None
        if (coded := encode_step(data, step.values, planes, deflater)) is None:
            mask |= 1 << position
        else:
            parts = coded
    return Coded(parts, mask)


def chunk_origins(shape: tuple[int, ...], chunks: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The first cell of every chunk, in C order."""
    return itertools.product(*(range(0, size, step) for size, step in zip(shape, chunks, strict=True)))


def _chunk_bytes(array: np.ndarray[Any, Any], chunks: tuple[int, ...]) -> Iterator[Bytes]:
    size, done = math.prod(chunks) * array.itemsize, 0
    is_gapless = not has_gaps(array.dtype)
    if is_gapless and array.flags.c_contiguous and chunks[1:] == array.shape[1:]:
        done = len(array) // chunks[0] * chunks[0]
        yield from as_bytes(array[:done]).reshape(-1, size)
    rest = array[done:]
    for origin in chunk_origins(rest.shape, chunks):
        part = rest[tuple(slice(start, start + step) for start, step in zip(origin, chunks, strict=True))]
        if is_gapless and part.shape == chunks and part.flags.c_contiguous:
            yield as_bytes(part)
        else:
            data = scratch("padded", size)
            if part.shape != chunks or not is_gapless:
                data[:] = 0
            data.view(array.dtype).reshape(chunks)[tuple(map(slice, part.shape))] = part
            yield data


def _encode_in_kernel(
    array: np.ndarray[Any, Any], chunks: tuple[int, ...], *, has_shuffle: bool
) -> Iterator[Coded]:
    axes = tuple(
        (size, step, range(size), range(size)) for size, step in zip(array.shape, chunks, strict=True)
    )
    count = math.prod(-(-size // step) for size, step, _, _ in axes)
    chunk_bytes, first = math.prod(chunks) * array.itemsize, 0
    most = min(_BATCH_CHUNKS, max(1, _BATCH_INPUT // chunk_bytes))
    # A few chunks make a batch, and more if they are small.
    wanted = min(max(4 * chunk_bytes, _MIN_BATCH_BYTES), _MAX_BATCH_BYTES)
    capacity = min(wanted, (count - 1) * chunk_bytes) + kernel.compiled.room(chunk_bytes)
    with held_scratch("batch", capacity) as out:
        while first < count:
            table = np.empty((min(count - first, most), 2), np.int64)
            done = kernel.compiled.code_chunks(array, axes, has_shuffle, first, table, out, kernel.memory)
            first, start, memory = first + done, 0, out.data
            for number, (size, crc) in enumerate(table[:done].tolist(), 1):
                yield Coded([memory[start : start + size]], 0, crc, outlasts_next=number < done)
                start += size


def encode_array(
    array: np.ndarray[Any, Any], chunks: tuple[int, ...], pipeline: Pipeline, deflater: Deflater | None = None
) -> Iterator[Coded]:
    """Code every chunk of an array, in the order of `chunk_origins`. Edge chunks are padded with zeros."""
    chunk_bytes = math.prod(chunks) * array.itemsize
    # The gaps in records may hold other fields, which `_chunk_bytes` leaves behind.
    can_gather = not has_gaps(array.dtype)
    if deflater is None and can_gather and suits_kernel(pipeline, array.itemsize, chunk_bytes):
        return _encode_in_kernel(array, chunks, has_shuffle=len(pipeline) > 1)
    deflater = deflater or new_deflater(chunk_bytes)
    return (encode(data, pipeline, deflater) for data in _chunk_bytes(array, chunks))
