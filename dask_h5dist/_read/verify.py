"""Checking a partition without keeping its data."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from dask_h5dist._codecs.buffers import Bytes, scratch
from dask_h5dist._codecs.decode import Decoder
from dask_h5dist._hdf5.flags import uniform_flag
from dask_h5dist._hdf5.index import FileIndex, is_whole
from dask_h5dist._hdf5.layout import ChunkTable, Layout
from dask_h5dist._io.base import Blob
from dask_h5dist._io.visit import ReplacedError, until_unchanged
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import Pick
from dask_h5dist._model.source import Piece
from dask_h5dist._model.values import UNWRITTEN
from dask_h5dist._read.chunks import crc_matches, stored_runs
from dask_h5dist._read.flags import piece_flags
from dask_h5dist._read.pieces import OpenPiece, as_damaged_error, open_piece
from dask_h5dist._read.reader import read_opened
from dask_h5dist.errors import DamagedError

Depth = Literal["metadata", "checksums", "values"]

_SLAB_BYTES = 16 << 20


@dataclass(frozen=True, slots=True)
class Finding:
    """The state of one partition."""

    flags: dict[str, int]  # Rows by flag; empty if they cannot be read.
    damage: tuple[str, ...]

    @property
    def unwritten(self) -> int:
        return self.flags.get(UNWRITTEN, 0)

    @property
    def done(self) -> bool:
        return not self.damage and not self.unwritten


def count_flags(flags: Array) -> dict[str, int]:
    word = uniform_flag(flags)
    return dict(Counter(flags.tolist())) if word is None else {word: len(flags)}


def chunk_numbers(layout: Layout, cells: Sequence[range]) -> Array:
    """The numbers of the chunks that hold a box of cells of a dataset, ascending."""
    spans = [
        np.arange(r.start // size, -(-r.stop // size)) for r, size in zip(cells, layout.chunks, strict=True)
    ]
    numbers: Array = np.ravel_multi_index(np.ix_(*spans), chunk_grid(layout.shape, layout.chunks)).reshape(-1)
    return numbers


def check_structures(blob: Blob, index: FileIndex) -> None:
    """Raise if a file is damaged outside its chunks.

    Its index is read again, since it may have been cached.
    """
    index.check(blob)
    if not is_whole(blob, index):
        raise ValueError("the index at its end is cut or corrupt")


def checked_chunks(opened: OpenPiece, table: ChunkTable) -> Iterator[tuple[int, Bytes, int]]:
    """Number, stored bytes and mask of these chunks, in file order, each verified."""
    layout = opened.layout
    for run in stored_runs(opened, table):
        with as_damaged_error(opened.piece):
            for number, data, mask in run:
                # A CRC that differs may only mean that another tool rewrote the chunk, so decoding decides.
                if not crc_matches(opened, number, data):
                    size = layout.chunk_bytes
                    Decoder(layout.pipeline, size)(data, mask, scratch("cells", size))
        yield from run


def check_piece(piece: Piece, depth: Depth) -> None:
    """Raise `DamagedError` if the piece has damage that shows at this depth."""
    with open_piece(piece, is_read_whole=depth != "metadata") as opened:
        if opened is None or depth == "metadata" or not all(piece.shape):
            return
        layout, cells = opened.layout, piece.cells
        if not cells:
            read_opened(opened)
            return
        if depth == "checksums" and layout.crcs is not None:
            found, table = layout.locate(chunk_numbers(layout, cells))
            if found.all():
                for _ in checked_chunks(opened, table):
                    pass
                return
        stored = layout.chunks[0] if layout.chunks else 1
        band_bytes = stored * math.prod(map(len, cells[1:])) * layout.dtype.itemsize
        step = stored * max(1, _SLAB_BYTES // band_bytes)
        for low in range(0, len(cells[0]), step):
            read_opened(opened, tuple(map(Pick.of, (cells[0][low : low + step], *cells[1:]))))


def _check_partition_file(piece: Piece) -> None:
    with open_piece(piece) as opened, as_damaged_error(piece):
        if opened and opened.contents.index:
            check_structures(opened.blob, opened.contents.index)


def examine(pieces: Sequence[Piece], depth: Depth) -> Finding:
    """Check one partition's piece of every variable."""
    return until_unchanged(partial(_examine, pieces, depth))


def _examine(pieces: Sequence[Piece], depth: Depth) -> Finding:
    flags: dict[str, int] = {}
    damage: dict[str, None] = {}
    for piece in pieces:
        try:
            if piece is pieces[0] and (words := piece_flags(piece)) is not None:
                flags = count_flags(words)
                # A merged file is checked once, and not for each partition.
                if piece.path != piece.spec.master:
                    _check_partition_file(piece)
                if depth == "metadata":
                    continue
            check_piece(piece, depth)
        except ReplacedError:
            raise
        except DamagedError as error:
            damage[str(error)] = None
    return Finding(flags, tuple(damage))
