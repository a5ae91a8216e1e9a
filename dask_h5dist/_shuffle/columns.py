"""The form in which the rows of a dataset are shuffled, and reading them into it."""

import math
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, TypeAlias

import numpy as np

from dask_h5dist._codecs.encode import can_encode, encode_array
from dask_h5dist._codecs.pipeline import LZF, SHUFFLE, Pipeline, same_coding
from dask_h5dist._inputs.flags import read_flags
from dask_h5dist._model.dtypes import Array, DType, holds_bytes, ragged_base, to_stored, varies_in_length
from dask_h5dist._model.selection import Pick
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._read.chunks import stored_runs
from dask_h5dist._read.pieces import OpenPiece, open_piece
from dask_h5dist._read.reader import read_rows, refuse_unwritten
from dask_h5dist._read.verify import checked_chunks

# A row of bytes for each row; or, where sizes vary, a row of objects that each hold bytes.
Packed: TypeAlias = Array

OBJECT_OVERHEAD = 256  # What Python needs around each chunk or string, on the way in and out.


@dataclass(frozen=True, slots=True, eq=False)
class ShuffleColumn:
    name: str
    dtype: DType
    shape: tuple[int, ...]  # Of one row.
    # The values as they are in memory, each string or ragged array by itself, each row as a finished
    # chunk, or the flags of a store as bytes of a fixed width.
    form: Literal["values", "cells", "chunks", "flags"]
    pipeline: Pipeline = ()  # Of its chunks.

    @property
    def is_fixed(self) -> bool:
        return self.form in ("values", "flags")

    @property
    def width(self) -> int:
        """The bytes or objects in a packed row."""
        if self.form == "chunks":
            return 1
        return math.prod(self.shape) * (self.dtype.itemsize if self.is_fixed else 1)

    @property
    def row_memory(self) -> int:
        """The memory that a row takes, but for the contents of its cells."""
        size = math.prod(self.shape) * self.dtype.itemsize
        return size if self.is_fixed else size + self.width * OBJECT_OVERHEAD

    def empty(self, rows: int) -> Packed:
        return np.empty((rows, self.width), np.uint8 if self.is_fixed else object)

    def unpack(self, packed: Packed) -> Array:
        """The values of packed rows that are not chunks."""
        shape = (len(packed), *self.shape)
        if self.is_fixed:
            return packed.reshape(-1).view(self.dtype).reshape(shape)
        values, base = np.empty(packed.size, object), ragged_base(self.dtype)
        for position, cell in enumerate(packed.flat):
            if base is not None:
                values[position] = np.frombuffer(cell, base)
            else:
                values[position] = bytes(cell) if holds_bytes(self.dtype) else str(cell, "utf-8")
        return values.astype(self.dtype, copy=False).reshape(shape)


def plain_column(name: str, source: Source) -> ShuffleColumn:
    return ShuffleColumn(
        name, source.dtype, source.shape[1:], "cells" if source.dtype.kind in "OT" else "values"
    )


def can_be_chunks(column: ShuffleColumn) -> bool:
    return column.form == "values" and not varies_in_length(column.dtype) and column.width > 0


def _has_row_chunks(opened: OpenPiece, column: ShuffleColumn) -> bool:
    layout = opened.layout
    return (
        layout.reason is None
        and layout.contiguous is None
        and layout.chunks == (1, *column.shape)
        and layout.shape[1:] == column.shape
        and opened.piece.spec.dtype == column.dtype
        and opened.piece.spec.step == 1
    )


def row_pipeline(column: ShuffleColumn, source: Source) -> Pipeline:
    """The pipeline of the first input, if that has one row per chunk and other inputs can be coded alike."""
    if source.boxed or not source.pieces or not can_be_chunks(column):
        return ()
    with open_piece(source.pieces[0]) as opened:
        pipeline = opened.layout.pipeline if opened and _has_row_chunks(opened, column) else ()
    # A chunk that LZF cannot shrink needs a filter mask, which the scratch files do not keep.
    odd = (s.id == LZF or (s.id == SHUFFLE and s.values != (column.dtype.itemsize,)) for s in pipeline)
    return pipeline if can_encode(pipeline) and not any(odd) else ()


def _copy_chunks(piece: Piece, rows: range, column: ShuffleColumn, out: Array) -> Array:
    """Put into `out` those of the rows that a piece holds as usable chunks; return their places there."""
    pick = Pick.of(rows).clip(piece.start, piece.stop, piece.offset)
    with open_piece(piece) as opened:
        refuse_unwritten(piece, opened, (pick,))
        assert opened is not None
        layout, shift = opened.layout, piece.start - piece.offset - rows.start
        if not _has_row_chunks(opened, column) or not same_coding(layout.pipeline, column.pipeline):
            return np.empty(0, np.int64)
        table = layout.locate(np.arange(pick.source[0], pick.source[-1] + 1))[1]
        table = table[table.masks == 0]  # The others skip a filter.
        unchecked = chain.from_iterable(stored_runs(opened, table))
        for number, data, _ in unchecked if layout.crcs is None else checked_chunks(opened, table):
            out[number + shift] = data.tobytes()
    places: Array = table.numbers + shift
    return places


def _read_chunks(column: ShuffleColumn, source: Source, rows: range) -> Packed:
    packed, missing = column.empty(len(rows)), np.ones(len(rows), bool)
    chunks = packed[:, 0]
    if not source.boxed:
        for piece in source.touching(Pick.of(rows)):
            missing[_copy_chunks(piece, rows, column, chunks)] = False
    edges = np.flatnonzero(np.diff(missing, prepend=False, append=False)).reshape(-1, 2)
    for start, stop in edges.tolist():
        values = to_stored(read_rows(source, rows[start:stop]))
        for place, coded in enumerate(encode_array(values, (1, *column.shape), column.pipeline), start):
            chunks[place] = b"".join(coded.parts)
    return packed


def _read_flags(column: ShuffleColumn, source: Source, rows: range) -> Array:
    return np.strings.encode(read_flags(source, rows), "utf-8").astype(column.dtype)


def _cell_bytes(cell: Any) -> bytes:
    return cell if isinstance(cell, bytes) else cell.encode() if isinstance(cell, str) else cell.tobytes()


def read_packed(column: ShuffleColumn, source: Source, rows: range) -> Packed:
    if column.form == "chunks":
        return _read_chunks(column, source, rows)
    values = _read_flags(column, source, rows) if column.form == "flags" else read_rows(source, rows)
    if column.is_fixed:
        # As bytes, since NumPy does not copy the padding of records.
        return values.reshape(-1).view(np.uint8).reshape(len(rows), column.width)
    packed = column.empty(len(rows))
    packed.reshape(-1)[:] = [_cell_bytes(cell) for cell in values.flat]
    return packed
