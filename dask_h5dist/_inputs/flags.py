"""The flags of an input's rows, as a source that can be joined and narrowed like any other."""

import numpy as np

from dask_h5dist._inputs.concat import has_rows_first
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Box, Piece, Source
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._read.flags import flags_of_pieces, row_flags
from dask_h5dist._read.verify import count_flags
from dask_h5dist.errors import ArgumentError, UnwrittenError

_WORDS = np.dtype(str)


def _boxed(piece: Piece) -> Piece:
    """Only boxes may overlap, as the partitions of different sets do."""
    if piece.box:
        return piece
    return piece._replace(box=Box((piece.rows, *piece.cells[1:]), piece.cells))


def flags_of_group(master: Master) -> Source:
    """A row lies in a partition of every set of variables, and the flags of all of them count."""
    sets = master.group.row_sets
    pieces = [piece for each in sets for piece in master.pieces(each.variables[0], lead_first=True)]
    if len(sets) > 1:
        return Source((master.rows,), _WORDS, [_boxed(piece) for piece in pieces], overlaps=True)
    return Source((master.rows,), _WORDS, pieces)


def is_whole_rows(piece: Piece, source: Source) -> bool:
    """Whether a piece's flags are those of positions on axis 0 of the array."""
    is_whole = piece.box is None or tuple(map(len, piece.box.region[1:])) == source.shape[1:]
    return has_rows_first(piece) and (piece.has_row_flags or is_whole)


def flags_of_array(source: Source) -> Source:
    """The flags that an array's own files have for axis 0. Marks along another axis are refused."""
    pieces = [piece for piece in source.pieces if piece.spec.flags]
    for piece in pieces:
        if not has_rows_first(piece) and (row_flags([piece], piece.rows) != WRITTEN).any():
            raise ArgumentError(
                f"The flags in {piece.path} run along axis {piece.spec.lead_axis} of {piece.spec.dataset!r}, "
                "so they cannot go with axis 0; take the store itself, or store(load(...), ...)."
            )
    pieces = [piece for piece in pieces if is_whole_rows(piece, source)]
    return Source(source.shape[:1], _WORDS, pieces, overlaps=source.overlaps)


def marks_in(flags: Source) -> set[str]:
    """The words that rows have other than OK. Unwritten rows are refused."""
    words: set[str] = set()
    for piece, found in zip(flags.pieces, flags_of_pieces(flags.pieces), strict=True):
        if found is not None and len(found):
            words.update(count_flags(found))
        if UNWRITTEN in words:
            raise UnwrittenError(
                f"{piece.path} (rows {piece.start}:{piece.stop}) has unwritten rows. Finish the job, for "
                "example with store(..., mode='resume'), or leave them out with "
                "store(load(path, unwritten='drop'), ...)."
            )
    return words - {WRITTEN}


def read_flags(flags: Source, rows: range | None = None) -> Array:
    """The flags of a range of rows, by default all."""
    return row_flags(flags.pieces, range(flags.shape[0]) if rows is None else rows)
