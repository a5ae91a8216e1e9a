"""The one format of scratch files: numbered segments of bytes, each with a checksum.

The segments lie end to end. An index with the start, stop and CRC-32 of each follows them, and then a footer
with their count. The file is not synced, since most never need to reach the disk: the checksums show whether
a crash has spoilt one.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal import isal_zlib

from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error

_ENTRY = struct.Struct("<QQQ")  # Start, stop, CRC-32.
_FOOTER = struct.Struct("<Q8s")  # The count of segments, and _MAGIC.
_MAGIC = b"segments"


class DamagedScratchError(ValueError):
    """A scratch file does not read back. The caller makes it anew, or tells the user what to repeat."""


@contextmanager
def scratch_folder(folder: Path, output: Path) -> Iterator[None]:
    """A folder for one call. No task makes it, or one that outlived the call would make it again."""
    try:
        with as_write_error(output):
            disk.make_scratch_folder(folder)
        yield
    finally:
        disk.remove(folder)


def _checksum(number: int, *parts: Any) -> int:
    # It starts from the segment's number plus one, so that neither zeros nor another segment pass.
    crc = number + 1
    for part in parts:
        crc = isal_zlib.crc32(part, crc)
    return crc


class ScratchWriter:
    """Context manager for a new scratch file, which is written in place and is complete on a clean exit."""

    def __init__(self, path: Path) -> None:
        self._file = disk.create_stream(path)
        self._count = 0
        self._written: list[tuple[int, int, int]] = []  # Number, size and CRC-32 of each appended segment.

    def append(self, *parts: Any) -> None:
        """Write the next segment, given as buffers of bytes."""
        size = sum(map(self._file.write, parts))
        self._written.append((self._count, size, _checksum(self._count, *parts)))
        self._count += 1

    def skip_to(self, number: int) -> None:
        """Leave segments empty until the next has this number. It costs no time for each."""
        assert number >= self._count
        self._count = number

    def _write_index(self) -> None:
        numbers, sizes, crcs = np.array(self._written, np.int64).reshape(-1, 3).T
        all_sizes, all_crcs = np.zeros(self._count, np.int64), np.arange(1, self._count + 1)
        all_sizes[numbers], all_crcs[numbers] = sizes, crcs
        stops = all_sizes.cumsum()
        index = np.column_stack([stops - all_sizes, stops, all_crcs]).astype("<u8")
        self._file.writelines([index.tobytes(), _FOOTER.pack(self._count, _MAGIC)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        with self._file:
            if error_type is None:
                self._write_index()


class ScratchReader:
    """Context manager for reading a scratch file. Iterating gives its segments one by one.

    It raises `FileNotFoundError` for an absent file, and `DamagedScratchError` for what does not read back.
    """

    def __init__(self, path: str | Path) -> None:
        self._blob = storage.open_blob(path)
        try:
            end = self._blob.size - _FOOTER.size
            count, magic = _FOOTER.unpack(self._blob.read(end)) if end >= 0 else (0, None)
            self.count: int = count
            self._data_size = end - self.count * _ENTRY.size
            if magic != _MAGIC or self._data_size < 0:
                raise DamagedScratchError("it has no index")
        except BaseException:
            self._blob.close()
            raise

    def sizes(self, numbers: range) -> np.ndarray[Any, Any]:
        """The bytes in each of these neighbouring segments. Unlike their contents, this is not checked."""
        starts, stops, _ = np.frombuffer(self._index(numbers), "<u8").reshape(-1, 3).T
        return np.asarray(stops - starts)

    def read(self, numbers: range) -> list[memoryview]:
        """Neighbouring segments, with one read for all their bytes."""
        entries = list(_ENTRY.iter_unpack(self._index(numbers)))
        return self._segments(numbers.start, entries) if entries else []

    def segment(self, number: int) -> memoryview:
        return self.read(range(number, number + 1))[0]

    def __iter__(self) -> Iterator[memoryview]:
        for number, entry in enumerate(_ENTRY.iter_unpack(self._index(range(self.count)))):
            yield from self._segments(number, [entry])

    def check(self) -> None:
        """Read the whole file, with memory for one segment."""
        starts, stops, crcs = np.frombuffer(self._index(range(self.count)), "<u8").reshape(-1, 3).T
        is_empty = (starts == stops) & (crcs == np.arange(1, self.count + 1))
        if starts[:1].any() or (starts[1:] != stops[:-1]).any() or (stops[-1:] != self._data_size).any():
            raise DamagedScratchError("its index is wrong")
        for number in np.flatnonzero(~is_empty).tolist():
            self.segment(number)

    def _index(self, numbers: range) -> bytes:
        if numbers.stop > self.count:
            raise DamagedScratchError("it has too few segments")
        return self._blob.read(self._data_size + numbers.start * _ENTRY.size, len(numbers) * _ENTRY.size)

    def _segments(self, first: int, entries: list[tuple[int, ...]]) -> list[memoryview]:
        offset, end = entries[0][0], entries[-1][1]
        if not offset <= end <= self._data_size:
            raise DamagedScratchError("its index is wrong")
        data, segments = np.empty(end - offset, np.uint8).data, []
        self._blob.read_into(data, offset)
        for number, (start, stop, crc) in enumerate(entries, first):
            segment = data[start - offset : stop - offset]
            if len(segment) != stop - start or _checksum(number, segment) != crc:
                raise DamagedScratchError("a checksum is wrong")
            segments.append(segment)
        return segments

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._blob.close()
