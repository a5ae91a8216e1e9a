"""The second pass: shuffled rows out of the scratch files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from dask_h5dist._codecs.buffers import as_bytes
from dask_h5dist._codecs.decode import Decoder
from dask_h5dist._codecs.encode import Coded, encode_array
from dask_h5dist._codecs.pipeline import CodecError, Pipeline, same_coding
from dask_h5dist._format.dtypes import Array, from_stored, stored_dtype, to_stored
from dask_h5dist._storage.shuffling.columns import Packed
from dask_h5dist._storage.shuffling.runs import Scratch
from dask_h5dist.errors import DamagedError


class CorruptRowError(DamagedError):
    """Found in the second pass, whose tasks know a row's number but not its file."""

    place: tuple[int, int]  # Its column, and its row in the inputs.


class Buckets:
    """The rows of one group of outputs. It keeps one bucket of each column, so read each in order."""

    def __init__(self, scratch: Scratch, group: int) -> None:
        split = scratch.schedule.split
        self.columns, self._scratch, self._first = scratch.columns, scratch, group * split
        self._starts = scratch.schedule.bucket_starts(np.arange(self._first, self._first + split + 1))
        self._held: dict[int, tuple[int, Packed]] = {}
        self._origins: tuple[int, list[tuple[int, Array]]] = (-1, [])

    def _places(self, part: int) -> list[tuple[int, Array]]:
        """Each run that has rows for a bucket, and where in the bucket they go."""
        if self._origins[0] != part:
            rows = range(*self._starts[part : part + 2].tolist())
            runs = self._scratch.permutation.sources(rows) // self._scratch.schedule.run_rows
            order = np.argsort(runs, kind="stable")
            found, firsts = np.unique(runs[order], return_index=True)
            self._origins = part, list(zip(found.tolist(), np.split(order, firsts[1:]), strict=False))
        return self._origins[1]

    def _bucket(self, column: int, part: int) -> Packed:
        if self._held.get(column, (-1,))[0] != part:
            self._held.pop(column, None)
            packed = self.columns[column].empty(int(self._starts[part + 1] - self._starts[part]))
            for run, places in self._places(part):
                packed[places] = self._scratch.read(run, column, self._first + part, len(places))
            self._held[column] = part, packed
        return self._held[column][1]

    def spans(self, rows: range) -> Iterator[tuple[int, range]]:
        """The buckets that these rows lie in, and the rows in each."""
        first = int(self._starts.searchsorted(rows.start, "right")) - 1
        for part in range(first, int(self._starts.searchsorted(rows.stop))):
            start, stop = self._starts[part : part + 2].tolist()
            yield part, range(max(start, rows.start), min(stop, rows.stop))

    def _packed(self, column: int, part: int, rows: range) -> Packed:
        start = rows.start - int(self._starts[part])
        return self._bucket(column, part)[start : start + len(rows)]

    def values(self, column: int, rows: range) -> Array:
        spans, kind = list(self.spans(rows)), self.columns[column]
        if kind.form == "chunks":
            return self._decoded(column, rows)
        if len(spans) == 1:
            return kind.unpack(self._packed(column, *spans[0]))
        packed = kind.empty(len(rows))
        for part, span in spans:
            packed[span.start - rows.start : span.stop - rows.start] = self._packed(column, part, span)
        return kind.unpack(packed)

    def row_chunks(self, column: int, rows: range) -> Iterator[list[memoryview]]:
        """The rows of a column that travels as chunks, a bucket at a time."""
        for part, span in self.spans(rows):
            yield self._packed(column, part, span)[:, 0].tolist()

    def _decoded(self, column: int, rows: range) -> Array:
        kind = self.columns[column]
        stored = np.empty((len(rows), *kind.shape), stored_dtype(kind.dtype))
        cells = as_bytes(stored).reshape(len(rows), -1)
        decode = Decoder(kind.pipeline, cells.shape[1])
        for row, chunk, out in zip(
            rows, chain.from_iterable(self.row_chunks(column, rows)), cells, strict=True
        ):
            try:
                decode(np.frombuffer(chunk, np.uint8), 0, out)
            except CodecError as error:
                origin = int(self._scratch.permutation.sources(range(row, row + 1))[0])
                damage = CorruptRowError(
                    f"Row {origin} of {kind.name!r} in the inputs is corrupt: {error}. Restore its file."
                )
                damage.place = column, origin
                raise damage from error
        return from_stored(stored, kind.dtype)

    def coded(self, column: int, rows: range, chunks: tuple[int, ...], pipeline: Pipeline) -> Iterator[Coded]:
        """The chunks of a dataset of these rows, in C order."""
        kind = self.columns[column]
        if kind.form == "chunks" and chunks == (1, *kind.shape) and same_coding(kind.pipeline, pipeline):
            yield from (Coded([chunk]) for chunk in chain.from_iterable(self.row_chunks(column, rows)))
        else:
            for start in range(0, len(rows), chunks[0]):
                band = rows[start : start + chunks[0]]
                yield from encode_array(to_stored(self.values(column, band)), chunks, pipeline)


class Target(Protocol):
    """One output file. Its size does not depend on the number of them."""

    def is_written(self) -> bool:
        """Whether this very job has published it."""

    def is_sound(self) -> bool:
        """Whether it is written, and can be kept."""

    def write(self, buckets: Buckets, rows: range) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """A task of the second pass."""

    scratch: Scratch
    index: int
    targets: Sequence[tuple[int, Target]]  # With the number of each.

    def __call__(self) -> None:
        buckets = Buckets(self.scratch, self.index)
        for number, target in self.targets:
            target.write(buckets, self.scratch.schedule.output(number))

    def pending(self) -> list[int]:
        return [number for number, target in self.targets if not target.is_sound()]
