"""Which of a task's chunks a merge copies as they are, and how it re-encodes the others."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.deflate import LibraryDeflater, padded, with_room
from dask_h5dist._codecs.encode import Coded, encode_array
from dask_h5dist._codecs.levels import encode_at_level
from dask_h5dist._codecs.pipeline import codec_for, same_coding
from dask_h5dist._draft.routes import Region, tiles
from dask_h5dist._hdf5.layout import NO_CHUNKS, ChunkTable
from dask_h5dist._merge.parts import ChunkBox, Share, region_of
from dask_h5dist._model.chunking import fit_chunks
from dask_h5dist._model.dtypes import Array, to_stored
from dask_h5dist._model.schema import Compressor
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.source import Source
from dask_h5dist._read.pieces import OpenPiece
from dask_h5dist._read.reader import AllowUnwritten, read_source
from dask_h5dist._read.verify import chunk_numbers

_SLAB_BYTES = 16 << 20


class Split(NamedTuple):
    """A share's chunks: first those copied, then those re-encoded."""

    copied: ChunkTable  # As the partition numbers them, in C order.
    reencoded: list[ChunkBox]
    numbers: Array  # Of all of them in the output, in that order.


def spills(codec: str | None, level: int = 1, *, deletes: bool) -> bool:
    """Whether re-encoded chunks wait in scratch files, or are encoded twice to save the space."""
    return not deletes or level > 1 or not codec_for(codec).is_repeatable


def planned_size(compressor: Compressor, size: int, *, deletes: bool) -> int:
    """The space for a re-encoded chunk. Without the kernel, a second coding with gzip may need more."""
    may_differ = compressor.codec == "gzip" and not kernel.in_use
    return (
        with_room(size)
        if may_differ and not spills(compressor.codec, compressor.level, deletes=deletes)
        else size
    )


def _copyable(share: Share, opened: OpenPiece) -> tuple[ChunkBox, ChunkTable] | None:
    """The share's chunks that the file holds whole, coded as the output needs them."""
    dataset, layout, piece = share.dataset, opened.layout, opened.piece
    is_alike = layout.chunks == dataset.chunks and same_coding(layout.pipeline, dataset.pipeline)
    if layout.reason is not None or layout.contiguous is not None or not is_alike:
        return None
    box, inside = [], []
    for axis, (size, span) in enumerate(zip(dataset.chunks, share.box, strict=True)):
        origin = region_of(piece)[axis].start - piece.cells[axis].start  # Of the file's dataset in the array.
        end = origin + layout.shape[axis]
        stop = span.stop if end == dataset.shape[axis] else min(span.stop, end // size)
        if origin % size or stop <= span.start:
            return None
        box.append(range(span.start, stop))
        inside.append(range(span.start * size - origin, stop * size - origin))
    found, table = layout.locate(chunk_numbers(layout, inside))
    # Where a chunk is absent, the reader knows whether that is damage or a fill value.
    return (tuple(box), table) if found.all() else None


def split_share(share: Share, opened: OpenPiece) -> Split:
    if (copyable := _copyable(share, opened)) is None:
        return Split(NO_CHUNKS, [share.box], share.dataset.numbers_in(share.box))
    inner, table = copyable
    rest = [
        (*inner[:axis], range(inner[axis].stop, span.stop), *share.box[axis + 1 :])
        for axis, span in enumerate(share.box)
        if inner[axis].stop < span.stop
    ]
    return Split(table, rest, np.concatenate([share.dataset.numbers_in(box) for box in (inner, *rest)]))


def slabs(box: Region, item_bytes: int) -> Iterator[Region]:
    """A box in smaller ones of at most `_SLAB_BYTES`, or one item, that follow each other in C order."""
    return tiles(box, fit_chunks(tuple(map(len, box)), item_bytes, _SLAB_BYTES))


def read_box(source: Source, cells: tuple[range, ...], *, unwritten: bool) -> Array:
    filling = AllowUnwritten() if unwritten else None
    return read_source(source, Selection(cells, (False,) * len(cells)), filling=filling)


def reencode(share: Share, boxes: list[ChunkBox], *, by_library: bool = False) -> Iterator[Coded]:
    dataset = share.dataset
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    for box in boxes:
        source = share.source
        # A foreign partition may be one chunk, which every slab would decode anew.
        for slab in slabs(box, chunk_bytes) if share.pieces[0].is_ours else [box]:
            values = to_stored(read_box(source, dataset.cells_in(slab), unwritten=share.is_unwritten))
            if by_library:
                yield from encode_array(values, dataset.chunks, dataset.pipeline, LibraryDeflater())
            else:
                yield from encode_at_level(values, dataset.chunks, dataset.pipeline)


class Reencoder:
    """Encodes a share's chunks a second time, in order, at the sizes that the survey planned if it can."""

    def __init__(self, share: Share, boxes: list[ChunkBox]) -> None:
        self._may_pad = share.dataset.compressor.codec == "gzip" and share.dataset.compressor.level == 1
        self._usual = enumerate(reencode(share, boxes))
        self._by_library = enumerate(reencode(share, boxes, by_library=True))

    def chunk(self, place: int, size: int) -> Coded:
        if kernel.in_use or not self._may_pad:
            chunk = next(chunk for position, chunk in self._usual if position == place)
            if chunk.size == size or not self._may_pad:
                return chunk
        # The size was planned without the kernel, or by release 0.1, and so has room for ISA-L's coding.
        chunk = next(chunk for position, chunk in self._by_library if position == place)
        return Coded([padded(b"".join(chunk.parts), size)])
