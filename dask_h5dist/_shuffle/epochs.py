"""The order in which one rank meets its rows in one epoch.

Blocks of neighbouring rows are put in a random order, and each rank takes an equal share of that sequence.
The share is cut into spans the size of the buffer, each of which is read whole and shuffled in memory. Any
span can be worked out without those before it, which makes a restart exact and cheap.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import even_bound

_BLOCK_BYTES = 1 << 20
_MIXED_BLOCKS = 32  # The fewest blocks that a span, or a rank's share, is drawn from.


def block_bounds(files: Sequence[int], chunk_rows: int, row_bytes: int, mixed_rows: int) -> Array:
    """Blocks of whole chunks within the files, whose bounds are given, unless that would mix too little."""
    size = max(1, min(max(chunk_rows, _BLOCK_BYTES // row_bytes), mixed_rows // _MIXED_BLOCKS))
    if size > chunk_rows:
        size -= size % chunk_rows
    return np.concatenate([*(np.arange(start, stop, size) for start, stop in pairwise(files)), files[-1:]])


def share(rows: int, rank: int, world_size: int, *, equal: bool) -> range:
    """A rank's stretch of the sequence."""
    start, stop = (int(even_bound(n, rows, world_size)) for n in (rank, rank + 1))
    return range(start, start + rows // world_size if equal else stop)


class Epoch:
    """The sequence of all rows, in blocks."""

    def __init__(self, bounds: Array, seed: int, epoch: int) -> None:
        self._seed, count = (seed, epoch), len(bounds) - 1
        order = Permutation(count, self._seed).sources(range(count))
        self._firsts = bounds[order]
        self._origins_of = np.concatenate([[0], np.cumsum(np.diff(bounds)[order])])

    def blocks(self, span: range) -> list[range]:
        """The rows of the data that make up a stretch of the sequence."""
        low = int(self._origins_of.searchsorted(span.start, "right")) - 1
        high = int(self._origins_of.searchsorted(span.stop))
        places = self._origins_of[low : high + 1].tolist()
        return [
            range(first + max(span.start - start, 0), first + min(span.stop, stop) - start)
            for first, (start, stop) in zip(self._firsts[low:high].tolist(), pairwise(places), strict=True)
        ]

    def order(self, span: range) -> Array:
        """The order in which the rows of a span are handed out."""
        return Permutation(len(span), (*self._seed, span.start)).sources(range(len(span)))
