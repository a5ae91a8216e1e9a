"""Plane-wise deflate: one ordinary zlib stream in which each byte plane is coded as suits it.

The low bytes of floats are noise. Storing them spares the writer the attempt and the reader the Huffman
decoding. The low bytes of detector counts shrink, but have no repeats to find, and a short window codes
them nearly twice as fast. The file does not grow either way.
"""

import struct
from itertools import groupby
from typing import Any

from isal import isal_zlib

from dask_h5dist._codecs.buffers import Bytes

# How a plane is coded: the bits of its window.
_STORED, _NEAR, _FAR = 0, 9, 15

_LEVEL, _MEMORY_LEVEL = 1, 9
_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x01\x00\x00\xff\xff"
_EMPTY_STORED = b"\x00\x00\x00\xff\xff"
_EMPTY_FIXED_AND_STORED = b"\x02" + _EMPTY_STORED  # Ten bits and three, so six bytes in all.
_STORED_BYTES = 0xFFFF
_MIN_PLANE = 48 << 10  # Below this the probes cost too large a share.
_SAMPLE = 36 << 10  # A little over deflate's reach, so that distant repeats show.
_PROBE_EVERY = 16  # Chunks.


def _size(sample: Any, window: int) -> int:
    return len(isal_zlib.compress(sample, _LEVEL, -window))


def _shrinks_in_spots(plane: Bytes) -> bool:
    spots = plane[: len(plane) // 8 * 8].reshape(8, -1)[:, :256].tobytes()
    return _size(spots, _FAR) < 0.99 * len(spots)


def _probe(plane: Bytes) -> int:
    sample = plane[(len(plane) - _SAMPLE) // 2 :][:_SAMPLE]
    far = _size(sample, _FAR)
    if far >= 0.99 * _SAMPLE:
        return _FAR if _shrinks_in_spots(plane) else _STORED
    # A sample that all but vanishes says little about the rest, and such planes are quick anyway.
    return _NEAR if far > _SAMPLE // 3 and _size(sample, _NEAR) <= far else _FAR


class Deflater:
    """Codes the chunks of one array in turn, keeping what it has learnt of their planes for a while."""

    def __init__(self) -> None:
        self._windows: list[int] = []
        self._count = 0

    def _choose(self, planes: Bytes) -> list[int]:
        if self._count % _PROBE_EVERY == 0 or len(self._windows) != len(planes):
            self._windows = list(map(_probe, planes))
        else:
            # Storing a plane that would shrink is the one costly mistake, so that is checked every time.
            self._windows = [
                _FAR if window == _STORED and _shrinks_in_spots(plane) else window
                for window, plane in zip(self._windows, planes, strict=True)
            ]
        self._count += 1
        return self._windows

    def __call__(self, data: Bytes, planes: int) -> list[Any]:
        """The parts of a zlib stream. Stored parts are views of `data`."""
        size = len(data) // planes
        plain = size < _MIN_PLANE or len(data) % planes
        if plain or set(windows := self._choose(data.reshape(planes, size))) == {_FAR}:
            return [isal_zlib.compress(data.data, _LEVEL)]
        parts: list[Any] = [_HEADER]
        start = 0
        for window, run in groupby(windows):
            stretch = data[start : start + size * len(list(run))]
            start += len(stretch)
            if window != _STORED:
                # A full flush ends on a byte boundary without marking the last block.
                stream = isal_zlib.compressobj(_LEVEL, isal_zlib.DEFLATED, -window, _MEMORY_LEVEL)
                parts += [stream.compress(stretch.data), stream.flush(isal_zlib.Z_FULL_FLUSH)]
                continue
            for at in range(0, len(stretch), _STORED_BYTES):
                block = stretch[at : at + _STORED_BYTES]
                parts += [struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block]
        return [*parts, _LAST_BLOCK + struct.pack(">I", isal_zlib.adler32(data.data))]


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
