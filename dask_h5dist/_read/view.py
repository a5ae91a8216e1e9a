"""A selection of a source that has not been read yet."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, get_args

import numpy as np

from dask_h5dist._hdf5.flags import unwritten_rows
from dask_h5dist._hdf5.open import versions_of
from dask_h5dist._model.arguments import Unwritten
from dask_h5dist._model.dtypes import Array, DType, dtype_to_json
from dask_h5dist._model.manifest import digest
from dask_h5dist._model.selection import Pick, Selection, as_array, as_key
from dask_h5dist._model.source import Piece, Source, from_front, to_front
from dask_h5dist._model.urls import Url, is_url
from dask_h5dist._model.values import UNWRITTEN, parse_fillvalue
from dask_h5dist._read.flags import flags_of_pieces, row_flags
from dask_h5dist._read.pieces import pinned
from dask_h5dist._read.reader import AllowUnwritten, read_source
from dask_h5dist.errors import ArgumentError, SelectionError

_UNWRITTEN = get_args(Unwritten)


@dataclass(frozen=True, slots=True, eq=False)
class View:
    source: Source
    selection: Selection
    filling: AllowUnwritten | None = None

    @classmethod
    def of(
        cls, source: Source, rows: Any = None, roi: Any = (), unwritten: str = "raise", fillvalue: Any = None
    ) -> Self:
        """From the arguments of `load` and `read`."""
        if unwritten not in _UNWRITTEN:
            raise ArgumentError(f"unwritten={unwritten!r}; expected one of {_UNWRITTEN}.")
        fill, axis = parse_fillvalue(fillvalue, source.dtype), source.row_axis
        selection = Selection.parse(to_front(source.shape, axis) if axis else source.shape, rows, roi)
        if unwritten == "drop" and source.shape:
            selection = _without_unwritten(source, selection)
        if axis:
            selection = Selection(from_front(selection.indices, axis), from_front(selection.dropped, axis))
        return cls(pinned(source), selection, AllowUnwritten(fill) if unwritten == "allow" else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.selection.shape

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    def select(self, key: Any) -> Self:
        """Index each axis on its own."""
        return replace(self, selection=self.selection.select(key))

    def narrowed(self) -> Self:
        """The same view, without the pieces that it does not touch."""
        indices = self.selection.indices
        return replace(self, source=self.source.narrowed(indices[0], indices[1:])) if indices else self

    def read(self, out: Array | None = None, threads: int = 1) -> Array:
        return read_source(self.source, self.selection, out=out, filling=self.filling, threads=threads)

    def _watched(self, piece: Piece) -> str | None:
        """The file whose version changes with a piece's values.

        A partition of ours has a new tag once it changes, or else its writer touches the master. A bucket
        has no touching, but there only the partitions of the stores named here change in place.
        """
        spec = piece.spec
        in_place = spec.editable or (is_url(piece.path) and (self.filling or not spec.sealed))
        return spec.master if spec.version and not in_place else piece.path

    def source_token(self, versions_of: Callable[[tuple[str, ...]], object] = versions_of) -> str:
        """Changes whenever the data may have. It looks at the size and time of files, but opens none."""
        source, pieces = self.source, self.source.pieces
        needs = {id(piece.spec.needs): piece.spec.needs for piece in pieces}.values()
        watched = map(self._watched, pieces)
        versions = versions_of(
            tuple(dict.fromkeys([*filter(None, watched), *(p for some in needs for p, _ in some)]))
        )
        gaps = [(start, stop, _fill_token(fill)) for start, stop, fill in source.gaps]
        fills = self.filling and [
            _fill_token(self.filling.value),
            *(_fill_token(p.spec.fill) for p in pieces),
        ]
        places = [_piece_token(piece) for piece in pieces]
        return digest(source.shape, dtype_to_json(self.dtype), places, versions, gaps, fills)

    def token(self, source_token: str) -> str:
        return digest(
            source_token, [_index_token(index) for index in self.selection.indices], self.selection.dropped
        )


def _piece_token(piece: Piece) -> object:
    """Which cells a piece takes, and where it puts them."""
    box = piece.box and [[_index_token(index) for index in side] for side in piece.box]
    rows = (piece.start, piece.stop, piece.offset)
    path = (piece.path, piece.path.remote.place) if isinstance(piece.path, Url) else piece.path
    return path, piece.tag, piece.spec.dataset, piece.spec.lead_first, piece.shape, rows, box


def _fill_token(fill: Array | None) -> object:
    """A fill value in full. NumPy's own text for it is rounded, and a record's padding is arbitrary."""
    if fill is None:
        return None
    if fill.dtype.names:
        return [_fill_token(fill[name]) for name in fill.dtype.names]
    return fill.tolist()


def _index_token(index: range | Array) -> object:
    if isinstance(index, range):
        return index
    return hashlib.sha1(index.tobytes(), usedforsecurity=False).hexdigest()


def _is_written(source: Source, index: range | Array) -> Array:
    flags: Array | None
    if source.row_axis:
        flags = row_flags(source.pieces, range(source.shape[source.row_axis]))
        return np.asarray(flags[as_array(index)] != UNWRITTEN)
    rows, keep = Pick.of(index), np.ones(len(index), bool)
    pieces = list(source.touching(rows))
    for piece, flags in zip(pieces, flags_of_pieces(pieces), strict=True):
        if flags is not None and (unwritten := unwritten_rows(flags)) is not None:
            is_whole = piece.box is None or tuple(map(len, piece.box.region[1:])) == source.shape[1:]
            if not (is_whole or piece.has_row_flags):
                raise ArgumentError(
                    f"{piece.path} is unwritten and is not whole rows; use unwritten='allow'."
                )
            inside = rows.clip(piece.start, piece.stop)
            keep[as_key(inside.target)] &= ~unwritten[as_key(inside.source)]
    return keep


def _without_unwritten(source: Source, selection: Selection) -> Selection:
    """The selection has the rows on its first axis."""
    index = selection.indices[0]
    keep = _is_written(source, index)
    if keep.all():
        return selection
    if selection.dropped[0]:
        raise SelectionError(
            f"Row {index[0]} is unwritten, and dropping it leaves nothing; pass a list of rows."
        )
    return Selection((as_array(index)[keep], *selection.indices[1:]), selection.dropped)
