"""The order of an epoch: blocks of neighbouring rows, their sequence, and each rank's share of it."""

from collections.abc import Collection
from itertools import pairwise

import numpy as np

from dask_h5dist._model.design import Column
from dask_h5dist._model.dtypes import Array, ragged_base
from dask_h5dist._model.selection import Index, as_array
from dask_h5dist._model.source import Source
from dask_h5dist._read.reader import read_rows
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import even_bound

_BLOCK_BYTES = 1 << 20
_MIXED_BLOCKS = 32  # The fewest blocks that a span, or a rank's share, is drawn from.
_PROBED_ROWS = 32
_ARRAY_BYTES = 128  # What NumPy needs around the items of an array.


def _row_bytes(source: Source) -> int:
    return Column(source.dtype, source.shape[1:]).row_bytes


def buffered_bytes(source: Source, chosen: Index) -> int:
    """The memory that a row takes. That of a store's ragged array is judged by a few rows."""
    if ragged_base(source.dtype) is None or not len(chosen) or not all(p.spec.encoded for p in source.pieces):
        return _row_bytes(source)
    cells = read_rows(source, chosen[:: -(-len(chosen) // _PROBED_ROWS)])
    return sum(_ARRAY_BYTES + cell.nbytes for cell in cells.flat) // len(cells)


def _block_rows(chunk_rows: int, row_bytes: int, mixed_rows: int) -> int:
    """Blocks are whole chunks, unless that would mix too little."""
    size = max(1, min(max(chunk_rows, _BLOCK_BYTES // row_bytes), mixed_rows // _MIXED_BLOCKS))
    return size - size % chunk_rows if size > chunk_rows else size


def _subdivided(bounds: Array, size: int) -> Array:
    """Rising bounds, with a further one after every `size` rows of each stretch."""
    counts = -(-np.diff(bounds) // size)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.append(np.repeat(bounds[:-1], counts) + within * size, bounds[-1])


def _count_below(chosen: Index, bounds: Array) -> Array:
    """How many of the chosen rows lie before each bound."""
    if isinstance(chosen, range):
        return np.asarray(np.clip(-((chosen.start - bounds) // chosen.step), 0, len(chosen)))
    return np.asarray(chosen.searchsorted(bounds))


def block_bounds(sources: Collection[Source], chosen: Index, mixed_rows: int) -> Array:
    """Counted in chosen rows. No block reaches across files."""
    largest = max(sources, key=_row_bytes)
    length = largest.shape[0]
    bounds = np.unique([0, length, *(piece.start for piece in largest.pieces)])
    chunk_rows = largest.chunks[0] if largest.chunks else 1
    size = _block_rows(chunk_rows, max(1, _row_bytes(largest)), mixed_rows)
    if not np.array_equal(_count_below(chosen, bounds), bounds):
        # The chunks are where they are, whichever of their rows are left out.
        step = max(size, chunk_rows)
        if len(chosen) * step < length:  # Most blocks would be empty.
            rows = as_array(chosen)
            within = rows - bounds[bounds.searchsorted(rows, "right") - 1]
            bounds = np.concatenate([bounds, rows - within % step])
        else:
            bounds = _subdivided(bounds, step)
    return _subdivided(np.unique(_count_below(chosen, bounds)), size)


def share(rows: int, rank: int, world_size: int, *, equal: bool) -> range:
    """A rank's stretch of the sequence."""
    start, stop = (int(even_bound(n, rows, world_size)) for n in (rank, rank + 1))
    return range(start, start + rows // world_size if equal else stop)


class Epoch:
    """The order in which the ranks meet all rows in one epoch.

    Blocks of neighbouring rows are put in a random order, and each rank takes an equal share of that
    sequence. The share is cut into spans the size of the buffer, each of which is read whole and shuffled in
    memory. Any span can be worked out without those before it, which makes a restart exact and cheap.
    """

    def __init__(self, bounds: Array, seed: int, epoch: int) -> None:
        self._seed, count = (seed, epoch), len(bounds) - 1
        order = Permutation(count, self._seed).sources(range(count))
        self._firsts = bounds[order]  # Where each block of the sequence lies among the chosen rows.
        self._starts = np.concatenate([[0], np.cumsum(np.diff(bounds)[order])])

    def blocks(self, span: range) -> list[range]:
        """The places among the chosen rows that make up a stretch of the sequence."""
        low = int(self._starts.searchsorted(span.start, "right")) - 1
        high = int(self._starts.searchsorted(span.stop))
        places = self._starts[low : high + 1].tolist()
        return [
            range(first + max(span.start - start, 0), first + min(span.stop, stop) - start)
            for first, (start, stop) in zip(self._firsts[low:high].tolist(), pairwise(places), strict=True)
        ]

    def order(self, span: range) -> Array:
        """The order in which the rows of a span are handed out."""
        return Permutation(len(span), (*self._seed, span.start)).sources(range(len(span)))
