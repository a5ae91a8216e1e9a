"""Plane-wise deflate: one ordinary zlib stream in which each byte plane is coded as suits it.

The compiled kernel does this if it is in use (`c/deflate.c`). The rest of this file does it with ISA-L.

The low bytes of floats are noise. Storing them spares the writer the attempt and the reader the Huffman
decoding. The low bytes of detector counts shrink, but have no repeats to find, and a short window codes
them nearly twice as fast. Those of rounded values repeat from afar, and a closer search for such repeats
costs 2% and makes them a tenth quicker to read. A sample of each plane decides, and one that misleads
can cost up to a tenth in size.
"""

import struct
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import imagecodecs
from isal import isal_zlib

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.buffers import Bytes, scratch


class _Coding(NamedTuple):
    level: int
    window: int  # In bits.


_STORED, _NEAR, _FAR, _THOROUGH = _Coding(0, 0), _Coding(1, 9), _Coding(1, 15), _Coding(2, 15)

_MEMORY_LEVEL = 9
_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x01\x00\x00\xff\xff"
_EMPTY_STORED = b"\x00\x00\x00\xff\xff"
_EMPTY_FIXED_AND_STORED = b"\x02" + _EMPTY_STORED  # Ten bits and three, so six bytes in all.
_STORED_BYTES = 0xFFFF
_MIN_PLANE = 48 << 10  # Below this the probes cost too large a share.
_SAMPLE = 36 << 10  # A little over deflate's reach, so that distant repeats show.
_PROBE_EVERY = 16  # Chunks.


def _deflate(data: Any, coding: _Coding) -> bytes:
    return isal_zlib.compress(data, coding.level, -coding.window)


def _samples_shrink(plane: Bytes) -> bool:
    samples = plane[: len(plane) // 8 * 8].reshape(8, -1)[:, :256].tobytes()
    return len(_deflate(samples, _FAR)) < 0.99 * len(samples)


def _probe(plane: Bytes) -> _Coding:
    sample = plane[(len(plane) - _SAMPLE) // 2 :][:_SAMPLE]
    far = len(_deflate(sample, _FAR))
    if far >= 0.99 * _SAMPLE:
        return _FAR if _samples_shrink(plane) else _STORED
    # A sample that compresses this well says little about the rest, and such planes are quick anyway.
    if far <= _SAMPLE // 3:
        return _FAR
    near = len(_deflate(sample, _NEAR))
    return _NEAR if near <= far else _THOROUGH if near > 1.03 * far else _FAR


# From bytes and their number of byte planes to the parts of a zlib stream.
Deflater: TypeAlias = Callable[[Bytes, int], list[Any]]


def inflate(stream: Bytes, out: Bytes) -> Any:
    if not kernel.in_use:
        return imagecodecs.deflate_decode(stream, out=out)
    size, _ = kernel.compiled.inflate(stream, out, kernel.memory)
    return out[:size]


def _steady(data: Bytes, planes: int) -> Bytes:
    """Unshuffled bytes may be the caller's array, so they are copied.

    Each coder reads them more than once. If they changed meanwhile it would write a broken stream, and the
    kernel might write outside its buffer.
    """
    if planes > 1:
        return data
    copy = scratch("steady", len(data))
    copy[:] = data
    return copy


def _deflate_in_kernel(data: Bytes, planes: int) -> list[Any]:
    data = _steady(data, planes)
    out = scratch("coded", kernel.compiled.room(len(data)))
    return [out[: kernel.compiled.deflate(data, planes, out, kernel.memory)]]


def new_deflater(chunk_bytes: int) -> Deflater:
    """A coder for the chunks of one array."""
    return (
        _deflate_in_kernel if kernel.in_use and chunk_bytes <= kernel.MAX_CHUNK_BYTES else LibraryDeflater()
    )


class LibraryDeflater:
    """Codes the chunks of one array in turn, reusing the choice of coding for each plane for some chunks."""

    def __init__(self) -> None:
        self._codings: list[_Coding] = []
        self._count = 0

    def _choose(self, planes: Bytes) -> list[_Coding]:
        if self._count % _PROBE_EVERY == 0 or len(self._codings) != len(planes):
            self._codings = list(map(_probe, planes))
            if _THOROUGH in self._codings:  # One run for both kinds saves starting another.
                self._codings = [_THOROUGH if coding == _FAR else coding for coding in self._codings]
        elif _STORED in self._codings:
            # Storing a plane that would shrink is the one costly mistake, so that is checked every time.
            self._codings = [
                _FAR if coding == _STORED and _samples_shrink(plane) else coding
                for coding, plane in zip(self._codings, planes, strict=True)
            ]
        self._count += 1
        return self._codings

    def __call__(self, data: Bytes, planes: int) -> list[Any]:
        """The parts of a zlib stream. Stored parts are views of `data` or of scratch memory."""
        data = _steady(data, planes)
        size = len(data) // planes
        if size < _MIN_PLANE or len(data) % planes:
            return [isal_zlib.compress(data.data, _FAR.level)]
        # libdeflate's Adler-32 takes half the time of ISA-L's.
        checksum = struct.pack(">I", imagecodecs.deflate_adler32(data))
        parts: list[Any] = [_HEADER]
        start = 0
        for coding, run in groupby(self._choose(data.reshape(planes, size))):
            span = data[start : start + size * len(list(run))]
            start += len(span)
            if coding == _STORED:
                for at in range(0, len(span), _STORED_BYTES):
                    block = span[at : at + _STORED_BYTES]
                    parts += [struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block]
            elif start == len(data):
                return [*parts, _deflate(span.data, coding), checksum]
            else:
                # A full flush ends on a byte boundary without marking the last block.
                stream = isal_zlib.compressobj(
                    coding.level, isal_zlib.DEFLATED, -coding.window, _MEMORY_LEVEL
                )
                parts += [stream.compress(span.data), stream.flush(isal_zlib.Z_FULL_FLUSH)]
        return [*parts, _LAST_BLOCK + checksum]


def with_room(size: int) -> int:
    """A size to which `padded` can bring another coding of the same bytes.

    ISA-L's output varies a little with the thread and the processor that make it.
    """
    return size + size // 200 + 64


def padded(stream: bytes, size: int) -> bytes:
    """A zlib stream grown to `size` by empty blocks; unchanged if that would take under 20 bytes."""
    if size - len(stream) < 20:
        return stream
    fives, rest = divmod(size - len(stream), 5)
    blocks = _EMPTY_STORED * (fives - rest) + _EMPTY_FIXED_AND_STORED * rest
    return stream[:2] + blocks + stream[2:]
