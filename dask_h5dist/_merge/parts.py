"""The output's chunks, and which task writes each: that of the partition which holds its first cell."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dask_h5dist._codecs.pipeline import Pipeline, pipeline_for
from dask_h5dist._hdf5.datasets import is_chunked
from dask_h5dist._merge.job import MergeJob
from dask_h5dist._merge.output import output_of
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.grid import Grid
from dask_h5dist._model.manifest import VariableSet
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Compressor
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.values import UNWRITTEN

ChunkBox = tuple[range, ...]  # Places in a dataset's grid of chunks, on each axis.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ChunkedDataset:
    """A dataset of the output whose chunks the tasks write."""

    shape: tuple[int, ...]
    dtype: DType
    chunks: tuple[int, ...]
    compressor: Compressor
    first: int  # The number of its first chunk among all of the output's. The rest follow in C order.

    @property
    def pipeline(self) -> Pipeline:
        return pipeline_for(self.compressor, self.dtype.itemsize)

    @property
    def numbers(self) -> slice:
        return slice(self.first, self.first + math.prod(chunk_grid(self.shape, self.chunks)))

    def numbers_in(self, box: ChunkBox) -> Array:
        places = np.ix_(*(np.arange(span.start, span.stop) for span in box))
        return self.first + np.ravel_multi_index(places, chunk_grid(self.shape, self.chunks)).reshape(-1)

    def cells_in(self, box: ChunkBox) -> tuple[range, ...]:
        axes = zip(box, self.chunks, self.shape, strict=True)
        return tuple(range(span.start * size, min(span.stop * size, end)) for span, size, end in axes)


class Share(NamedTuple):
    """A task's chunks of one dataset."""

    dataset: ChunkedDataset
    box: ChunkBox
    pieces: list[Piece]  # Its own, then those of the partitions that its last chunks reach into.
    is_unwritten: bool = False  # Whether the job has asked for unwritten rows.

    @property
    def source(self) -> Source:
        return Source(self.dataset.shape, self.dataset.dtype, self.pieces)


class Deletable(NamedTuple):
    """A partition that may be deleted once these parts are copied."""

    path: str
    readers: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Part:
    """The work of one task."""

    index: int
    group: str
    piece: Piece  # Any one of its partition's, through which the flags are read.
    has_rows: bool  # Otherwise it holds static variables.
    shares: list[Share] = field(default_factory=list)
    deletable: list[Deletable] = field(default_factory=list)


def partitioned(master: Master) -> Iterator[tuple[Master, str]]:
    """The group and name of each variable that lies in partitions, in the order of the merged file."""
    for group in master.groups_within():
        names = (*group.schema.variables, *group.schema.statics)
        yield from ((group, name) for name in names if name in group.group.set_of)


def chunked_datasets(output: Master) -> dict[str, ChunkedDataset]:
    """By path. The layout itself writes the rest: strings, and times whose unit it chooses."""
    found, first = {}, 0
    for group, name in partitioned(output):
        variable, shape = group.variable(name), group.shape_of(name)
        if is_chunked(shape, variable.dtype) and not variable.time_unit:
            found[group.full_name(name)] = dataset = ChunkedDataset(
                shape=shape,
                dtype=variable.dtype,
                chunks=variable.chunks,
                compressor=group.schema.compressor_of(variable),
                first=first,
            )
            first = dataset.numbers.stop
    return found


def chunk_count(datasets: Mapping[str, ChunkedDataset]) -> int:
    return max((dataset.numbers.stop for dataset in datasets.values()), default=0)


def region_of(piece: Piece) -> tuple[range, ...]:
    """The cells of the array that a piece of a store holds."""
    return piece.box.region if piece.box else (piece.rows, *piece.cells[1:])  # type: ignore[return-value]


def _reached(grid: Grid, cells: Sequence[range]) -> list[int]:
    """The numbers of the partitions that hold these cells, given for each dimension that the grid cuts."""
    numbers = [0]
    for bounds, span in zip((grid.bounds, *grid.splits.values()), cells, strict=True):
        places = range(bisect_left(bounds, span.start + 1) - 1, bisect_left(bounds, span.stop))
        numbers = [n * (len(bounds) - 1) + place for n, place in itertools.product(numbers, places)]
    return numbers


def _add_shares(
    group: Master, name: str, dataset: ChunkedDataset, parts: list[Part], readers: list[set[int]]
) -> None:
    """`parts` and `readers` have an entry for each partition of the variable's set."""
    variable_set, pieces = group.group.set_of[name], group.pieces(name)
    grid, dims = variable_set.grid, group.dims_of(name)
    axes = [group.variable(name).axis, *map(dims.index, grid.splits)]
    for part, piece in zip(parts, pieces, strict=True):
        spans = zip(region_of(piece), dataset.chunks, strict=True)
        box = tuple(range(-(-cells.start // size), -(-cells.stop // size)) for cells, size in spans)
        if all(box):
            cells = dataset.cells_in(box)
            reached = _reached(grid, [cells[axis] for axis in axes])
            part.shares.append(Share(dataset, box, [pieces[number] for number in reached]))
            for number in reached:
                readers[number].add(part.index)


def _empty_parts(group: Master, variable_set: VariableSet, first: int) -> list[Part]:
    has_rows = variable_set.dim == group.schema.dim
    return [
        Part(index=index, group=group.group_path, piece=piece, has_rows=has_rows)
        for index, piece in enumerate(group.pieces(variable_set.variables[0]), first)
    ]


def split_into_parts(master: Master, job: MergeJob) -> list[Part]:
    """A part for each partition. Variables that a set no longer lists have no share in any."""
    parts: list[Part] = []
    spans: dict[VariableSet, slice] = {}
    for group in master.groups_within():
        for variable_set in group.group.sets:
            spans[variable_set] = slice(len(parts), len(parts) + variable_set.grid.count)
            parts += _empty_parts(group, variable_set, len(parts))
    datasets, readers = chunked_datasets(output_of(master, job)), [{part.index} for part in parts]
    for group, name in partitioned(master):
        if dataset := datasets.get(group.full_name(name)):
            span = spans[group.group.set_of[name]]
            _add_shares(group, name, dataset, parts[span], readers[span])
    if job.require_flag == UNWRITTEN:
        for part in parts:
            part.shares[:] = [share._replace(is_unwritten=True) for share in part.shares]
    if job.deletes:
        for part, needed_by in zip(parts, readers, strict=True):
            deletable = Deletable(part.piece.path, tuple(needed_by))
            for reader in needed_by:
                parts[reader].deletable.append(deletable)
    return parts
