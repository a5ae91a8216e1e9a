"""From the bytes of an HDF5 chunk to its cells. No step may produce more than the chunk's declared size."""

import struct
from collections.abc import Callable
from typing import Any

import imagecodecs

from dask_h5dist._codecs import pipeline as ids
from dask_h5dist._codecs.buffers import Bytes, scratch
from dask_h5dist._codecs.byteshuffle import unshuffle
from dask_h5dist._codecs.pipeline import CodecError, Filter, Pipeline

_Values = tuple[int, ...]
_BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD = 2, 3


def _fletcher32(data: Bytes) -> Bytes:
    body, stored = data[:-4], data[-4:].tobytes()
    found = struct.pack("<I", imagecodecs.h5checksum_fletcher32(body))
    # HDF5 before 1.6.3 swapped the bytes of each half, and the library still accepts that.
    if stored != found and stored != bytes(found[k] for k in (1, 0, 3, 2)):
        raise CodecError("its Fletcher-32 checksum is wrong")
    return body


def _blosc(data: Bytes, values: _Values, out: Bytes) -> Any:
    # Blosc trusts the length in its header and would read past the buffer.
    if struct.unpack_from("<I", data.data, 12)[0] > len(data):
        raise CodecError("it is shorter than its Blosc header says")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def _lz4(data: Bytes, values: _Values, out: Bytes) -> Any:
    size, block = struct.unpack_from(">QI", data.data)
    if size > len(out) or (size and not block):
        raise CodecError(f"its header declares {size} bytes in blocks of {block}")
    _blocks(data, out[:size], block, imagecodecs.lz4_decode, may_be_stored=True)
    return out[:size]


def _blocks(data: Bytes, out: Bytes, block: int, decode: Any, *, may_be_stored: bool) -> int:
    """Fill `out` from the length-prefixed blocks after a 12-byte header; return where they end."""
    at, memory = 12, data.data
    for start in range(0, len(out), block):
        target = out[start : start + block]
        (length,) = struct.unpack_from(">I", memory, at)
        source = data[at + 4 : at + 4 + length]
        at += 4 + length
        if may_be_stored and length == len(target):
            target[:] = source
        elif len(decode(source, out=target)) != len(target):
            raise CodecError("one of its blocks is short")
    return at


def _bitshuffle(data: Bytes, values: _Values, out: Bytes) -> Any:
    itemsize, block, codec = (*values, 0, 0)[2:5]
    if codec:
        size, block_bytes = struct.unpack_from(">QI", data.data)
        if size > len(out) or not block_bytes or block_bytes % (8 * itemsize):
            raise CodecError(f"its header declares {size} bytes in blocks of {block_bytes}")
        block, planes = block_bytes // itemsize, scratch("bits", size)
        whole = size - size % (8 * itemsize)  # The last few items are neither shuffled nor compressed.
        decode = imagecodecs.lz4_decode if codec == _BITSHUFFLE_LZ4 else imagecodecs.zstd_decode
        at = _blocks(data, planes[:whole], block_bytes, decode, may_be_stored=False)
        planes[whole:] = data[at : at + size - whole]
        data = planes
    out = out[: len(data)]
    imagecodecs.bitshuffle_decode(data.data, itemsize=itemsize, blocksize=block, out=out.data)
    return out


_DECODERS: dict[int, Callable[[Bytes, _Values, Bytes], Any]] = {
    ids.DEFLATE: lambda data, values, out: imagecodecs.deflate_decode(data, out=out),
    ids.SHUFFLE: lambda data, values, out: unshuffle(data, values[0], out),
    ids.ZSTD: lambda data, values, out: imagecodecs.zstd_decode(data, out=out),
    ids.LZF: lambda data, values, out: imagecodecs.lzf_decode(data, out=out),
    ids.LZ4: _lz4,
    ids.BLOSC: _blosc,
    ids.BITSHUFFLE: _bitshuffle,
}


def can_decode(step: Filter) -> bool:
    if step.id == ids.SHUFFLE:
        return len(step.values) == 1 and step.values[0] > 0
    if step.id == ids.BITSHUFFLE:
        known = (0, _BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD)
        return len(step.values) >= 3 and step.values[2] > 0 and (*step.values, 0, 0)[4] in known
    return step.id == ids.FLETCHER32 or step.id in _DECODERS


def input_padding(pipeline: Pipeline) -> int:
    """How many bytes past the end of a chunk that skips no filter had best be decoded with it.

    libdeflate ignores them. But it takes the last 25 bytes of its input in a slow loop, and where the top
    plane is constant those would stand for 25 KB.
    """
    return 32 if pipeline and pipeline[-1].id == ids.DEFLATE else 0


class Decoder:
    """Decodes chunks of `size` bytes, in the thread that made it."""

    def __init__(self, pipeline: Pipeline, size: int) -> None:
        self._pipeline, self._size = pipeline, size
        self._plans: dict[int, list[tuple[Any, _Values, Bytes | None]]] = {}

    def _plan(self, mask: int) -> list[tuple[Any, _Values, Bytes | None]]:
        steps = [step for position, step in enumerate(self._pipeline) if not mask >> position & 1]
        plan: list[tuple[Any, _Values, Bytes | None]] = []
        room, buffers = self._size, 0
        for position, step in enumerate(steps):
            if step.id == ids.FLETCHER32:
                plan.append((None, (), None))
                room += 4
                continue
            buffers += position > 0
            target = scratch(f"stage{buffers % 2}", room) if position else None
            plan.append((_DECODERS[step.id], step.values, target))
            if step.id != ids.SHUFFLE:
                room += room // 8 + 1024  # A codec can enlarge what a later one is given.
        return plan[::-1]

    def __call__(self, data: Bytes, mask: int, out: Bytes) -> None:
        plan = self._plans.get(mask)
        if plan is None:
            plan = self._plans[mask] = self._plan(mask)
        landed = False
        try:
            for decode, values, target in plan:
                if decode is None:
                    data = _fletcher32(data)
                else:
                    landed = target is None
                    data = decode(data, values, out if target is None else target)
        except (RuntimeError, ValueError, OverflowError, struct.error) as error:
            raise CodecError(f"it does not decode ({error})") from error
        if len(data) != self._size:
            raise CodecError(f"it decodes to {len(data)} bytes, not {self._size}")
        if not landed:
            out[:] = data
