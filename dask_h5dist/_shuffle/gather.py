"""The last pass: shuffled rows out of the scratch files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import numpy as np

from dask_h5dist._codecs.buffers import as_bytes
from dask_h5dist._codecs.decode import Decoder
from dask_h5dist._codecs.encode import Coded, encode_array
from dask_h5dist._codecs.pipeline import CodecError, Pipeline, same_coding
from dask_h5dist._model.dtypes import Array, from_stored, stored_dtype, to_stored
from dask_h5dist._shuffle.columns import OBJECT_OVERHEAD, Packed
from dask_h5dist._shuffle.scatter import Scratch
from dask_h5dist._shuffle.schedule import COPIES
from dask_h5dist.errors import DamagedError


class CorruptRowError(DamagedError):
    """Found in the last pass, whose tasks know a row's number but not its file."""

    place: tuple[int, int]  # Its column, and its row in the inputs.


class Buckets:
    """The rows of one group of outputs. It caches one read of each column, so read each in order."""

    def __init__(self, scratch: Scratch, group: int) -> None:
        split = scratch.schedule.split
        self.columns, self._scratch, self._first = scratch.columns, scratch, group * split
        self._starts = scratch.schedule.bucket_starts(np.arange(self._first, self._first + split + 1))
        self._loaded: dict[int, tuple[range, Packed]] = {}
        self._costs: dict[int, Array] = {}
        self._origins: tuple[range, list[tuple[int, Array]]] | None = None

    def _origins_of(self, rows: range) -> list[tuple[int, Array]]:
        """Each stretch of runs that has some of these rows, and where among them they go."""
        if self._origins is None or self._origins[0] != rows:
            passes = self._scratch.passes
            length = self._scratch.schedule.run_rows * passes.stretch_runs(passes.last)
            stretches = self._scratch.permutation.sources(rows) // length
            order = np.argsort(stretches, kind="stable")
            found, firsts = np.unique(stretches[order], return_index=True)
            self._origins = rows, list(zip(found.tolist(), np.split(order, firsts[1:]), strict=False))
        return self._origins[1]

    def _buckets_per_read(self, column: int, part: int) -> int:
        """How many buckets to read together from this one on.

        They are sized for several copies of raw rows. Chunks are held once and compressed, so more fit, and
        scratch reads are that much fewer.
        """
        kind, lengths = self.columns[column], np.diff(self._starts)
        if kind.form != "chunks" or len(lengths) == 1:
            return 1
        if column not in self._costs:
            sizes = self._scratch.sizes(column, range(self._first, self._first + len(lengths)))
            self._costs[column] = sizes.astype(float) + lengths * OBJECT_OVERHEAD
        room = (COPIES - 1) * kind.row_memory * int(lengths.max())
        return max(1, int(self._costs[column][part:].cumsum().searchsorted(room, "right")))

    def _load(self, column: int, part: int) -> tuple[range, Packed]:
        """Some buckets, this one among them, and their rows."""
        if column not in self._loaded or part not in self._loaded[column][0]:
            self._loaded.pop(column, None)
            parts = range(part, part + self._buckets_per_read(column, part))
            starts = self._starts[part : parts.stop + 1]
            rows, bounds = range(int(starts[0]), int(starts[-1])), starts - starts[0]
            packed = self.columns[column].empty(len(rows))
            for stretch, places in self._origins_of(rows):
                counts = np.diff(places.searchsorted(bounds)).tolist() if len(parts) > 1 else [len(places)]
                packed[places] = self._scratch.read(stretch, column, self._first + part, counts)
            self._loaded[column] = parts, packed
        return self._loaded[column]

    def spans(self, rows: range) -> Iterator[tuple[int, range]]:
        """The buckets that these rows lie in, and the rows in each."""
        first = int(self._starts.searchsorted(rows.start, "right")) - 1
        for part in range(first, int(self._starts.searchsorted(rows.stop))):
            start, stop = self._starts[part : part + 2].tolist()
            yield part, range(max(start, rows.start), min(stop, rows.stop))

    def _packed(self, column: int, part: int, rows: range) -> Packed:
        parts, packed = self._load(column, part)
        start = rows.start - int(self._starts[parts.start])
        return packed[start : start + len(rows)]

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
        """The rows of a column that is shuffled as chunks, a bucket at a time."""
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


class OutputFile(Protocol):
    """One output file. It travels in a task, so it holds nothing about the others."""

    def is_written(self) -> bool:
        """Whether this very job has published it. A file from an earlier attempt must also be valid."""

    def is_valid(self) -> bool:
        """Whether it is written and passes its checksums."""

    def write(self, buckets: Buckets, rows: range) -> None: ...


@dataclass(frozen=True, slots=True, eq=False)
class GatherTask:
    """A task of the last pass."""

    scratch: Scratch
    index: int
    targets: Sequence[tuple[int, OutputFile]]  # With the number of each.

    def __call__(self) -> None:
        buckets = Buckets(self.scratch, self.index)
        for number, target in self.targets:
            target.write(buckets, self.scratch.schedule.output(number))

    def pending(self) -> list[int]:
        return [number for number, target in self.targets if not target.is_valid()]
