"""The reader's input: an array described as a list of pieces of HDF5 datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.selection import Index, Pick


@dataclass(frozen=True, slots=True, eq=False)
class DatasetSpec:
    """What the pieces of one dataset have in common."""

    dataset: str
    dtype: DType  # As the user sees it.
    encoded: bool = False  # Stored in our form: times as integers, strings as UTF-8.
    flags: str | None = None  # The dataset of flags beside it, if any.
    master: str | None = None  # The store it belongs to, if any.
    sealed: bool = True  # Whether an absent file is lost, rather than unwritten.
    # Other files from which HDF5 itself reads the dataset, each with its version when it was checked.
    needs: tuple[tuple[str, object], ...] = ()
    fill: Array | None = None  # The value of unwritten cells, if it belongs to a store.


class Box(NamedTuple):
    """A virtual dataset's mapping of other than whole rows. The sides differ only in axes of length 1."""

    region: tuple[Index, ...]  # Cells of the array, ascending.
    mapped: tuple[Index, ...]  # The cells of the dataset that they map to, ascending.


class Piece(NamedTuple):
    """Rows `start:stop` of an array, found from row `offset` on in a dataset of a file."""

    path: str
    spec: DatasetSpec
    shape: tuple[int, ...]  # The expected shape of the whole dataset.
    start: int
    stop: int
    offset: int = 0
    tag: str = ""  # The tag that the file's stamp must have.
    box: Box | None = None

    @property
    def is_ours(self) -> bool:
        """Whether this package wrote the file, so that it has a tag and checksums."""
        return bool(self.tag)


class Source:
    """An array made of pieces. Row pieces are in order and disjoint; boxes overlap only with `overlaps`.

    `gaps` lists the start, stop and fill value of row ranges that the pieces may not cover.
    `chunks` is the stored chunk shape and `bounds` are a store's partitions; they guide the choice of blocks.
    """

    __slots__ = (
        "_starts",
        "_stops",
        "bounds",
        "boxed",
        "chunks",
        "dtype",
        "gaps",
        "overlaps",
        "pieces",
        "shape",
    )

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: DType,
        pieces: Sequence[Piece],
        *,
        gaps: Sequence[tuple[int, int, Array]] = (),
        overlaps: bool = False,
        chunks: tuple[int, ...] | None = None,
        bounds: Sequence[int] | None = None,
    ) -> None:
        self.shape, self.dtype, self.pieces = shape, dtype, pieces
        self.gaps, self.chunks, self.bounds = gaps, chunks, bounds
        self.boxed, self.overlaps = any(piece.box for piece in pieces), overlaps
        self._starts = np.array([piece.start for piece in pieces], np.int64)
        self._stops = np.array([piece.stop for piece in pieces], np.int64)

    def touching(self, rows: Pick) -> Iterator[Piece]:
        """The pieces that hold any of these rows."""
        wanted = rows.source
        if not len(wanted):
            return
        first, last = wanted[0], wanted[-1]
        if self.boxed:
            near = np.flatnonzero((self._starts <= last) & (self._stops > first))
        else:
            near = np.arange(
                self._stops.searchsorted(first, "right"), self._starts.searchsorted(last, "right")
            )
        if len(near) > 1 and not isinstance(wanted, range):
            near = near[wanted.searchsorted(self._starts[near]) < wanted.searchsorted(self._stops[near])]
        for position in near.tolist():
            piece = self.pieces[position]
            if len(near) == 1 or len(rows.clip(piece.start, piece.stop).source):
                yield piece

    def narrowed(self, rows: Index) -> "Source":
        """The same array with only the pieces that these rows need, small enough to travel with a task."""
        pieces = list(self.touching(Pick.of(rows)))
        return Source(
            self.shape, self.dtype, pieces, gaps=self.gaps, overlaps=self.overlaps, chunks=self.chunks
        )
