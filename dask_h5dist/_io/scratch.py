"""The format of scratch files: segments of bytes, each after a header with its length and CRC-32."""

import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

from isal import isal_zlib

_HEADER = struct.Struct("<QI")


def _checksum(parts: Sequence[Any]) -> int:
    # It starts from 1, so that a header of zeros is not that of a sound, empty segment.
    crc = 1
    for part in parts:
        crc = isal_zlib.crc32(part, crc)
    return crc


def write_segment(file: BinaryIO, parts: Sequence[Any]) -> None:
    """Append one segment, given as buffers of bytes."""
    file.writelines([_HEADER.pack(sum(map(len, parts)), _checksum(parts)), *parts])


def read_segment(file: BinaryIO, size: int) -> bytes | None:
    """The next segment, which must have `size` bytes. None if it is damaged."""
    header, data = file.read(_HEADER.size), file.read(size)
    return data if header == _HEADER.pack(len(data), _checksum([data])) and len(data) == size else None
