"""The reader's input: an array described as a list of pieces of HDF5 datasets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.selection import Index, Pick
from dask_h5dist._model.urls import is_url

_T = TypeVar("_T")


def to_front(items: Sequence[_T], axis: int) -> tuple[_T, ...]:
    """An item for each axis, with that of one axis moved to the front."""
    return (items[axis], *items[:axis], *items[axis + 1 :])


def from_front(items: Sequence[_T], axis: int) -> tuple[_T, ...]:
    """The reverse of `to_front`."""
    return (*items[1 : axis + 1], items[0], *items[axis + 1 :])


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
    lead_axis: int = 0  # The axis of the dataset that its flags run along.
    lead_first: bool = False  # Whether the array has that axis first, and the others in their order.
    version: str | None = None  # The version of the store that it was opened on.
    editable: bool = False  # Whether other tools are meant to write into its files, as after `create`.
    grows: bool = False  # Whether the dataset may have gained rows since, as IDs do.
    step: int = 1  # The factor from the integers in a merged file to the times that they are.
    fills_file: bool = False  # Whether its partitions hold little else.


class Box(NamedTuple):
    """A mapping of other than whole rows, in a grid or a virtual dataset.

    The sides differ only in axes of length 1.
    """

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
    fallback: str = ""  # Another name that the file may have by now, if there is one.
    pinned: object = None  # The version of a remote file that it was opened on.

    @property
    def is_ours(self) -> bool:
        """Whether this package wrote the file, so that it has a tag and checksums."""
        return bool(self.tag)

    @property
    def has_row_flags(self) -> bool:
        """Whether its flags, if it has any, go by row. A file in a virtual dataset's box has one for all."""
        return self.box is None or self.spec.master is not None

    @property
    def cells(self) -> tuple[Any, ...]:
        """The cells of the dataset that it takes: a range for each axis, except in a virtual dataset."""
        if self.box is None:
            rows = range(self.offset, self.offset + self.stop - self.start)
            return (rows, *map(range, self.shape[1:])) if self.shape else ()
        return self.in_dataset_order(self.box.mapped)

    def in_dataset_order(self, items: tuple[_T, ...]) -> tuple[_T, ...]:
        """An item for each axis of the dataset, from one for each axis of the array."""
        axis = self.spec.lead_axis if self.spec.lead_first else 0
        return from_front(items, axis) if axis else items

    @property
    def rows(self) -> range:
        """The positions in the array that its flags belong to."""
        if self.box is None and self.spec.lead_axis:  # A file of ours that is read on its own.
            return range(self.shape[self.spec.lead_axis])
        if self.box is None or not self.has_row_flags:
            return range(self.start, self.stop)
        return cast(range, self.in_dataset_order(self.box.region)[self.spec.lead_axis])


class Source:
    """An array made of pieces. Row pieces are in order and disjoint; boxes overlap only with `overlaps`.

    `gaps` lists the start, stop and fill value of row ranges that the pieces may not cover.
    `chunks` is the stored chunk shape. A store's partitions have `bounds` on axis 0, and `other_bounds` on
    the rest. These guide the choice of blocks.
    """

    __slots__ = (
        "_corners",
        "_starts",
        "_stops",
        "bounds",
        "boxed",
        "chunks",
        "dtype",
        "gaps",
        "other_bounds",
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
        other_bounds: Sequence[Sequence[int]] | None = None,
    ) -> None:
        self.shape, self.dtype, self.pieces = shape, dtype, pieces
        self.gaps, self.chunks, self.bounds = gaps, chunks, bounds
        self.other_bounds, self._corners = other_bounds, cast(Array | None, None)
        self.boxed, self.overlaps = any(piece.box for piece in pieces), overlaps
        self._starts = np.array([piece.start for piece in pieces], np.int64)
        self._stops = np.array([piece.stop for piece in pieces], np.int64)

    @property
    def is_remote(self) -> bool:
        return any(is_url(piece.path) for piece in self.pieces)

    @property
    def row_axis(self) -> int:
        """Where the array has its rows.

        Only a store's variable in its own axis order has them past axis 0.
        """
        return next((0 if piece.spec.lead_first else piece.spec.lead_axis for piece in self.pieces), 0)

    def _overlap_elsewhere(self, others: Sequence[Index]) -> Array:
        """Which pieces lie within the span of these positions, on every axis after the first."""
        if self._corners is None:
            whole = [range(size) for size in self.shape[1:]]
            regions = [piece.box.region[1:] if piece.box else whole for piece in self.pieces]
            spans = [[(cells[0], cells[-1]) if len(cells) else (0, -1) for cells in r] for r in regions]
            self._corners = np.array(spans, np.int64).reshape(len(regions), len(whole), 2)
        picked = [Pick.of(index).source for index in others]
        wanted = np.array([(cells[0], cells[-1]) if len(cells) else (0, -1) for cells in picked]).reshape(
            -1, 2
        )
        near = (self._corners[..., 0] <= wanted[:, 1]) & (self._corners[..., 1] >= wanted[:, 0])
        return np.asarray(near.all(1))

    def touching(self, rows: Pick, others: Sequence[Index] | None = None) -> Iterator[Piece]:
        """The pieces that hold any of these rows, less those far from the positions on the `others` axes."""
        wanted = rows.source
        if not len(wanted):
            return
        first, last = wanted[0], wanted[-1]
        if self.boxed:
            overlap = (self._starts <= last) & (self._stops > first)
            prunes = others and len(self.pieces) > 1
            near = np.flatnonzero(overlap & self._overlap_elsewhere(others or ()) if prunes else overlap)
        else:
            near = np.arange(
                self._stops.searchsorted(first, "right"), self._starts.searchsorted(last, "right")
            )
        is_exact = len(near) == 1 or not isinstance(wanted, range)
        if len(near) > 1 and not isinstance(wanted, range):
            near = near[wanted.searchsorted(self._starts[near]) < wanted.searchsorted(self._stops[near])]
        for position in near.tolist():
            piece = self.pieces[position]
            if is_exact or len(rows.clip(piece.start, piece.stop).source):
                yield piece

    def with_pieces(self, pieces: Sequence[Piece]) -> "Source":
        layout = {
            name: getattr(self, name) for name in ("gaps", "overlaps", "chunks", "bounds", "other_bounds")
        }
        return Source(self.shape, self.dtype, pieces, **layout)

    def narrowed(self, rows: Index, others: Sequence[Index] | None = None) -> "Source":
        """The same array with only the pieces that these rows need, small enough to travel with a task."""
        pieces = list(self.touching(Pick.of(rows), others))
        return Source(
            self.shape, self.dtype, pieces, gaps=self.gaps, overlaps=self.overlaps, chunks=self.chunks
        )
