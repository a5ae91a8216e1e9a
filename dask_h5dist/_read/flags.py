"""Reading the flags of rows."""

from collections.abc import Iterable, Sequence

import numpy as np

from dask_h5dist._hdf5.flags import FlagRuns, same_flag
from dask_h5dist._io.visit import side_by_side
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import as_slice
from dask_h5dist._model.source import Piece
from dask_h5dist._model.urls import is_url
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._read.pieces import open_piece


def piece_flags(piece: Piece) -> Array | None:
    """The flags of a piece's rows, or None if its file has none."""
    if piece.spec.flags is None:
        return None
    with open_piece(piece) as opened:
        if opened is None:
            return same_flag(UNWRITTEN, len(piece.rows))
        assert opened.contents.flags is not None
        if not piece.has_row_flags:
            return same_flag(str(opened.contents.flags[:1][0]), len(piece.rows))
        return opened.contents.flags[as_slice(piece.cells[piece.spec.lead_axis])]


def flags_of_pieces(pieces: Sequence[Piece]) -> Iterable[Array | None]:
    """`piece_flags` of each: of remote ones side by side, and of local ones as they are needed."""
    return (
        side_by_side(piece_flags, pieces) if pieces and is_url(pieces[0].path) else map(piece_flags, pieces)
    )


def row_flags(pieces: Iterable[Piece], rows: range) -> Array:
    """The flags of rows, which may each lie in several pieces.

    Unwritten counts before a mark, and that before OK.
    """
    words = {WRITTEN: 0}
    numbers = np.zeros(len(rows), np.uint32)
    wanted = [
        piece for piece in pieces if max(rows.start, piece.rows.start) < min(rows.stop, piece.rows.stop)
    ]
    for piece, flags in zip(wanted, flags_of_pieces(wanted), strict=True):
        if flags is None:
            continue
        start, stop = max(rows.start, piece.rows.start), min(rows.stop, piece.rows.stop)
        runs = FlagRuns.of(flags[start - piece.rows.start : stop - piece.rows.start])
        if runs.words == [WRITTEN]:
            continue
        known = np.array([words.setdefault(word, len(words)) for word in runs.words], np.uint32)
        own = np.repeat(known[runs.runs["word"]], np.diff(runs.runs["stop"], prepend=0))
        part = numbers[start - rows.start : stop - rows.start]
        np.copyto(part, own, where=(part == 0) | (own == words.get(UNWRITTEN, len(words))))
    used = [WRITTEN] if len(rows) else []
    found: Array = np.array(list(words) if len(words) > 1 else used, str)[numbers]
    return found
