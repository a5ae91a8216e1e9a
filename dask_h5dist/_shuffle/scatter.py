"""The first pass, and its scratch files.

A run's file holds a segment for each column and bucket: the run's rows that belong there, in their final
order. An index at its start has the offset, size and CRC-32 of each. Where sizes vary, a segment begins
with them. The files are not synced, since most never need to reach the disk; the checksums show if a
crash has spoilt one.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from isal import isal_zlib

from dask_h5dist._hdf5.open import flush_own_writes, is_exhaustion
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Blob, Version, as_write_error
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.source import Source
from dask_h5dist._shuffle.columns import Column, Packed, read_packed
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import Schedule
from dask_h5dist.errors import ConflictError, DamagedError

_ENTRY = struct.Struct("<QQQ")
_SIZE = np.dtype("<u8")


def version(path: str) -> Version:
    """Changes when a file does, even if its modification time is put back."""
    try:
        flush_own_writes(path)
        status = disk.status(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, slots=True, eq=False)
class Scratch:
    """What every task of a shuffle knows."""

    folder: Path
    schedule: Schedule
    permutation: Permutation
    columns: Sequence[Column]

    def path(self, run: int) -> str:
        return f"{self.folder}/{run}.run"

    @property
    def entries(self) -> int:
        return len(self.columns) * self.schedule.buckets

    def sizes(self, column: int, buckets: range) -> Array:
        """The bytes that all the runs together have for each of these buckets."""
        total = np.zeros(len(buckets), _SIZE)
        for run in range(self.schedule.runs):
            with self._opened(run) as blob:
                index = _read_index(blob, column * self.schedule.buckets + buckets.start, len(buckets))
            total += np.frombuffer(index, _SIZE)[1::3]
        return total

    def read(self, run: int, column: int, first: int, counts: Sequence[int]) -> Packed:
        """The rows that a run has for the buckets from `first` on, given how many are for each."""
        with self._opened(run) as blob:
            segments = _read_segments(blob, column * self.schedule.buckets + first, len(counts))
            parts = [_split(data, self.columns[column], n) for data, n in zip(segments, counts, strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @contextmanager
    def _opened(self, run: int) -> Iterator[Blob]:
        path = self.path(run)
        try:
            with storage.open_blob(path) as blob:
                yield blob
        except (OSError, ValueError) as error:
            if is_exhaustion(error):
                raise
            raise DamagedError(
                f"The scratch file {path} is missing or damaged. Every worker must see the same file "
                "system; run the same call again to make it anew."
            ) from error


def _checksum(data: Any, entry: int) -> int:
    # Started from the entry's number, so that neither zeros nor another segment pass.
    return isal_zlib.crc32(data, (entry + 1) & 0xFFFFFFFF)


def _read_index(blob: Blob, first: int, count: int) -> bytes:
    fields = blob.read(first * _ENTRY.size, count * _ENTRY.size)
    if len(fields) < count * _ENTRY.size:
        raise ValueError("its index is cut short")
    return fields


def _read_segments(blob: Blob, first: int, count: int) -> list[memoryview]:
    """Neighbours in the index are neighbours in the file, so one read serves. Unused ones are empty."""
    entries = list(_ENTRY.iter_unpack(_read_index(blob, first, count)))
    start = next((offset for offset, size, _ in entries if size), 0)
    ends = list(accumulate((size for _, size, _ in entries), initial=0))
    size = ends[-1]
    if start + size > blob.size:
        raise ValueError("it is cut short")
    data = np.empty(size, np.uint8).data
    blob.read_into(data, start)
    segments = [memoryview(data)[low:high] for low, high in pairwise(ends)]
    for entry, (fields, segment) in enumerate(zip(entries, segments, strict=True), first):
        if any(fields) and _checksum(segment, entry) != fields[2]:
            raise ValueError("a checksum is wrong")
    return segments


def _join(packed: Packed, column: Column) -> Any:
    if column.is_fixed:
        return packed.reshape(-1).data
    cells = packed.reshape(-1).tolist()
    return b"".join([np.fromiter(map(len, cells), _SIZE, len(cells)).tobytes(), *cells])


def _split(data: memoryview, column: Column, rows: int) -> Packed:
    if column.is_fixed:
        return np.frombuffer(data, np.uint8).reshape(rows, column.width)
    sizes = np.frombuffer(data, _SIZE, rows * column.width)
    spans = pairwise(accumulate(sizes.tolist(), initial=sizes.nbytes))
    cells = np.fromiter((data[start:stop] for start, stop in spans), object, len(sizes))
    return cells.reshape(rows, column.width)


@dataclass(frozen=True, slots=True, eq=False)
class Run:
    """A task of the first pass. It knows only the files that hold its rows."""

    scratch: Scratch
    index: int
    sources: Sequence[Source]  # One for each column.
    versions: Mapping[str, Version]

    def __call__(self) -> None:
        path = Path(self.scratch.path(self.index))
        if self._is_sound(path):
            return
        temporary = temporary_name(path)
        try:
            with as_write_error(path), disk.create_stream(temporary) as file:
                self._write(file)
            if changed := [name for name, known in self.versions.items() if version(name) != known]:
                raise ConflictError(f"{changed[0]} changed while it was being shuffled; run the call again.")
            with as_write_error(path):
                disk.rename(temporary, path)
        finally:
            disk.remove(temporary)

    def _write(self, file: BinaryIO) -> None:
        scratch, schedule = self.scratch, self.scratch.schedule
        rows = schedule.run(self.index)
        destinations = scratch.permutation.destinations(rows)
        order = np.argsort(destinations)
        cuts = destinations[order].searchsorted(schedule.bucket_starts(np.arange(schedule.buckets + 1)))
        buckets = np.flatnonzero(np.diff(cuts))
        shares = list(zip(buckets.tolist(), cuts[buckets].tolist(), cuts[buckets + 1].tolist(), strict=True))
        index: Array = np.zeros((scratch.entries, 3), _SIZE)
        offset = file.seek(index.nbytes)
        for number, (column, source) in enumerate(zip(scratch.columns, self.sources, strict=True)):
            packed = read_packed(column, source, rows)
            for bucket, start, stop in shares:
                data = _join(packed.take(order[start:stop], axis=0), column)
                entry = number * schedule.buckets + bucket
                index[entry] = offset, len(data), _checksum(data, entry)
                offset += file.write(data)
            del packed, data
        file.seek(0)
        file.write(index.data)

    def _is_sound(self, path: Path) -> bool:
        """Whether an earlier try has left this run whole."""
        with suppress(FileNotFoundError, ValueError), storage.open_blob(path) as blob:
            index = np.frombuffer(blob.read(0, self.scratch.entries * _ENTRY.size), _SIZE)
            used = np.flatnonzero(index.reshape(self.scratch.entries, 3).any(axis=1)).tolist()
            size = index.nbytes + sum(len(_read_segments(blob, entry, 1)[0]) for entry in used)
            return bool(used) and size == blob.size
        return False
