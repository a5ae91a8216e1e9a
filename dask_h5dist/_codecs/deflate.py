"""Plane-wise deflate: one ordinary zlib stream in which byte planes that do not compress are stored.

The low bytes of floats are noise. Storing them spares the writer the attempt and the reader the
Huffman decoding, and the file does not grow.
"""

import struct
from itertools import groupby
from typing import Any

from isal import isal_zlib

from dask_h5dist._codecs.buffers import Bytes

_LEVEL = 1
_HEADER = b"\x78\x01"
_LAST_BLOCK = b"\x01\x00\x00\xff\xff"
_STORED_BYTES = 0xFFFF
_MIN_PLANE = 48 << 10  # Below this the probes cost too large a share.
_WINDOW = 36 << 10  # A little over deflate's reach, so that distant repeats show.


def _shrinks(sample: Any) -> bool:
    return len(isal_zlib.compress(sample, _LEVEL, -15)) < 0.99 * len(sample)


def _compressible(plane: Bytes) -> bool:
    spots = plane[: len(plane) // 8 * 8].reshape(8, -1)[:, :256]
    middle = (len(plane) - _WINDOW) // 2
    return _shrinks(spots.tobytes()) or _shrinks(plane[middle : middle + _WINDOW])


def deflate(data: Bytes, planes: int) -> list[Any]:
    """The parts of a zlib stream. Stored parts are views of `data`."""
    size = len(data) // planes
    if size < _MIN_PLANE or len(data) % planes:
        return [isal_zlib.compress(data.data, _LEVEL)]
    verdicts = [_compressible(plane) for plane in data.reshape(planes, size)]
    if all(verdicts):
        return [isal_zlib.compress(data.data, _LEVEL)]
    parts: list[Any] = [_HEADER]
    start = 0
    for compressible, run in groupby(verdicts):
        stretch = data[start : start + size * len(list(run))]
        start += len(stretch)
        if compressible:
            # A full flush ends on a byte boundary without marking the last block.
            stream = isal_zlib.compressobj(_LEVEL, isal_zlib.DEFLATED, -15)
            parts += [stream.compress(stretch.data), stream.flush(isal_zlib.Z_FULL_FLUSH)]
            continue
        for at in range(0, len(stretch), _STORED_BYTES):
            block = stretch[at : at + _STORED_BYTES]
            parts += [struct.pack("<BHH", 0, len(block), len(block) ^ 0xFFFF), block]
    return [*parts, _LAST_BLOCK + struct.pack(">I", isal_zlib.adler32(data.data))]
