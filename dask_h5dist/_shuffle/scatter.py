"""The first pass, and its scratch files.

A run's scratch file holds a segment for each column and bucket: the run's rows that belong there, in their
final order. Where the rows vary in size, a segment begins with their sizes.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._hdf5.open import is_exhaustion, version_of
from dask_h5dist._io import disk
from dask_h5dist._io.base import Version, as_write_error
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.source import Source
from dask_h5dist._shuffle.columns import Packed, ShuffleColumn, read_packed
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import Schedule
from dask_h5dist.errors import ConflictError, DamagedError

_SIZE = np.dtype("<u8")


@dataclass(frozen=True, slots=True, eq=False)
class Scratch:
    """What every task of a shuffle knows."""

    folder: Path
    schedule: Schedule
    permutation: Permutation
    columns: Sequence[ShuffleColumn]

    def path(self, run: int) -> str:
        return f"{self.folder}/{run}.run"

    def segments(self, column: int, buckets: range) -> range:
        """The numbers of the segments that hold these buckets of a column."""
        first = column * self.schedule.buckets
        return range(first + buckets.start, first + buckets.stop)

    def sizes(self, column: int, buckets: range) -> Array:
        """The bytes that all the runs together have for each of these buckets."""
        total = np.zeros(len(buckets), _SIZE)
        for run in range(self.schedule.runs):
            with self._opened(run) as reader:
                total += reader.sizes(self.segments(column, buckets))
        return total

    def read(self, run: int, column: int, first: int, counts: Sequence[int]) -> Packed:
        """The rows that a run has for the buckets from `first` on, given how many are for each."""
        with self._opened(run) as reader:
            segments = reader.read(self.segments(column, range(first, first + len(counts))))
            parts = [_split(data, self.columns[column], n) for data, n in zip(segments, counts, strict=True)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @contextmanager
    def _opened(self, run: int) -> Iterator[ScratchReader]:
        path = self.path(run)
        try:
            with ScratchReader(path) as reader:
                yield reader
        except (OSError, ValueError) as error:
            if is_exhaustion(error):
                raise
            raise DamagedError(
                f"The scratch file {path} is missing or damaged. Every worker must see the same file "
                "system; run the same call again to make it anew."
            ) from error


def _join(packed: Packed, column: ShuffleColumn) -> Any:
    if column.is_fixed:
        return packed.reshape(-1).data
    cells = packed.reshape(-1).tolist()
    return b"".join([np.fromiter(map(len, cells), _SIZE, len(cells)).tobytes(), *cells])


def _split(data: memoryview, column: ShuffleColumn, rows: int) -> Packed:
    if column.is_fixed:
        return np.frombuffer(data, np.uint8).reshape(rows, column.width)
    sizes = np.frombuffer(data, _SIZE, rows * column.width)
    spans = pairwise(accumulate(sizes.tolist(), initial=sizes.nbytes))
    cells = np.fromiter((data[start:stop] for start, stop in spans), object, len(sizes))
    return cells.reshape(rows, column.width)


@dataclass(frozen=True, slots=True, eq=False)
class ScatterTask:
    """A task of the first pass. It knows only the files that hold its rows."""

    scratch: Scratch
    index: int
    sources: Sequence[Source]  # One for each column.
    versions: Mapping[str, Version]

    def __call__(self) -> None:
        path = Path(self.scratch.path(self.index))
        if self._is_valid(path):
            return
        temporary = temporary_name(path)
        try:
            with as_write_error(path), ScratchWriter(temporary) as writer:
                self._write(writer)
            changed = [name for name, old in self.versions.items() if version_of(name, lasting=True) != old]
            if changed:
                raise ConflictError(f"{changed[0]} changed while it was being shuffled; run the call again.")
            with as_write_error(path):
                disk.rename(temporary, path)
        finally:
            disk.remove(temporary)

    def _write(self, writer: ScratchWriter) -> None:
        scratch, schedule = self.scratch, self.scratch.schedule
        rows = schedule.run(self.index)
        destinations = scratch.permutation.destinations(rows)
        order = np.argsort(destinations)
        cuts = destinations[order].searchsorted(schedule.bucket_starts(np.arange(schedule.buckets + 1)))
        buckets = np.flatnonzero(np.diff(cuts))
        spans = list(zip(buckets.tolist(), cuts[buckets].tolist(), cuts[buckets + 1].tolist(), strict=True))
        for number, (column, source) in enumerate(zip(scratch.columns, self.sources, strict=True)):
            packed = read_packed(column, source, rows)
            segments = scratch.segments(number, range(schedule.buckets))
            for bucket, start, stop in spans:
                writer.skip_to(segments[bucket])
                writer.append(_join(packed.take(order[start:stop], axis=0), column))
            writer.skip_to(segments.stop)
            del packed

    def _is_valid(self, path: Path) -> bool:
        """Whether an earlier attempt has left this run complete and undamaged."""
        with suppress(FileNotFoundError, DamagedScratchError), ScratchReader(path) as reader:
            reader.check()
            return reader.count == len(self.scratch.columns) * self.scratch.schedule.buckets
        return False
