"""The passes that write scratch files.

A scratch file holds a segment for each column and bucket: its rows that belong there, in their final order.
Where the rows vary in size, a segment begins with their sizes. In a file that another such pass will read, a
segment has several buckets, and a last column has the destination of each row.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
from dask_h5dist._shuffle.schedule import Passes, Schedule, ScratchFile
from dask_h5dist.errors import ConflictError, DamagedError

_SIZE = np.dtype("<u8")
_DESTINATIONS = ShuffleColumn("", np.dtype("<i8"), (), "values")


@dataclass(frozen=True, slots=True, eq=False)
class Scratch:
    """What every task of a shuffle knows."""

    folder: Path
    schedule: Schedule
    permutation: Permutation
    columns: Sequence[ShuffleColumn]
    passes: Passes

    def path(self, file: ScratchFile) -> str:
        return f"{self.folder}/{file.name}"

    def columns_in(self, step: int) -> Sequence[ShuffleColumn]:
        return self.columns if step == self.passes.last else [*self.columns, _DESTINATIONS]

    def _places(self, stretch: int, column: int, buckets: range) -> Iterator[tuple[ScratchFile, range]]:
        """The files of the last pass that have these buckets of a column, and their segments in each."""
        step = self.passes.last
        size = self.passes.band_buckets(step)
        for band in range(buckets.start // size, -(-buckets.stop // size)):
            segments = range(column * size, (column + 1) * size)
            low, high = (max(0, end - band * size) for end in (buckets.start, buckets.stop))
            yield ScratchFile(step, stretch, band), segments[low:high]

    def sizes(self, column: int, buckets: range) -> Array:
        """The bytes that all the stretches together have for each of these buckets."""
        total = np.zeros(len(buckets), _SIZE)
        for stretch in range(self.passes.stretches(self.passes.last)):
            parts = []
            for file, segments in self._places(stretch, column, buckets):
                with self.opened(file) as reader:
                    parts.append(reader.sizes(segments))
            total += np.concatenate(parts)
        return total

    def read(self, stretch: int, column: int, first: int, counts: Sequence[int]) -> Packed:
        """The rows that a stretch has for the buckets from `first` on, given how many are for each."""
        parts, rows = [], iter(counts)
        for file, segments in self._places(stretch, column, range(first, first + len(counts))):
            with self.opened(file) as reader:
                parts += [_split(data, self.columns[column], next(rows)) for data in reader.read(segments)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def is_valid(self, file: ScratchFile) -> bool:
        """Whether an earlier attempt has left this file complete and undamaged."""
        with suppress(FileNotFoundError, DamagedScratchError), ScratchReader(self.path(file)) as reader:
            reader.check()
            return reader.count == len(self.columns_in(file.step)) * self.passes.segments(file.step)
        return False

    @contextmanager
    def creating(self, file: ScratchFile) -> Iterator[Path]:
        """A temporary name, whose file becomes this one unless the block raises."""
        path = Path(self.path(file))
        temporary = temporary_name(path)
        try:
            yield temporary
            with as_write_error(path):
                disk.rename(temporary, path)
        finally:
            disk.remove(temporary)

    def write(
        self, file: ScratchFile, path: Path, destinations: Array, read: Callable[[int], Packed]
    ) -> None:
        """Sort rows by their destinations. `read` gives those of one column at a time."""
        passes, count = self.passes, self.passes.segments(file.step)
        buckets = (file.band * count + np.arange(count + 1)) * passes.segment_buckets(file.step)
        order = np.argsort(destinations)
        cuts = destinations[order].searchsorted(self.schedule.bucket_starts(buckets.clip(0, passes.buckets)))
        used = np.flatnonzero(np.diff(cuts))
        spans = list(zip(used.tolist(), cuts[used].tolist(), cuts[used + 1].tolist(), strict=True))
        with as_write_error(Path(self.path(file))), ScratchWriter(path) as writer:
            for number, column in enumerate(self.columns_in(file.step)):
                is_own = column is _DESTINATIONS
                packed = destinations.astype(column.dtype)[:, None].view(np.uint8) if is_own else read(number)
                for segment, start, stop in spans:
                    writer.skip_to(number * count + segment)
                    writer.append(_join(packed.take(order[start:stop], axis=0), column))
                writer.skip_to((number + 1) * count)
                del packed

    @contextmanager
    def opened(self, file: ScratchFile) -> Iterator[ScratchReader]:
        path = self.path(file)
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
        scratch, file = self.scratch, ScratchFile(0, self.index, 0)
        if scratch.is_valid(file):
            return
        rows = scratch.schedule.run(self.index)
        with scratch.creating(file) as path:
            scratch.write(
                file,
                path,
                scratch.permutation.destinations(rows),
                lambda column: read_packed(scratch.columns[column], self.sources[column], rows),
            )
            changed = [name for name, old in self.versions.items() if version_of(name, lasting=True) != old]
            if changed:
                raise ConflictError(f"{changed[0]} changed while it was being shuffled; run the call again.")


@dataclass(frozen=True, slots=True, eq=False)
class RelayTask:
    """A task of a pass in between. It joins one segment from each of a few files of the pass before."""

    scratch: Scratch
    file: ScratchFile

    def __call__(self) -> None:
        scratch = self.scratch
        if scratch.is_valid(self.file):
            return
        found = [np.frombuffer(data, _DESTINATIONS.dtype) for data in self._segments(len(scratch.columns))]
        ends = list(accumulate(map(len, found), initial=0))

        def read(number: int) -> Packed:
            column = scratch.columns[number]
            packed = column.empty(ends[-1])
            for data, (start, stop) in zip(self._segments(number), pairwise(ends), strict=True):
                packed[start:stop] = _split(data, column, stop - start)
            return packed

        with scratch.creating(self.file) as path:
            scratch.write(self.file, path, np.concatenate(found), read)

    def _segments(self, column: int) -> Iterator[memoryview]:
        passes, (step, stretch, band) = self.scratch.passes, self.file
        wider, segment = divmod(band, passes.fan)
        for earlier in range(passes.stretches(step - 1))[stretch * passes.fan :][: passes.fan]:
            with self.scratch.opened(ScratchFile(step - 1, earlier, wider)) as reader:
                data = reader.segment(column * passes.fan + segment)
            yield data
