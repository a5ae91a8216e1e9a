"""An edit of one partition: from its file and some new values or flags, the contents of its successor."""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from dask_h5dist._codecs.encode import Coded, can_encode
from dask_h5dist._codecs.levels import encode_at_level
from dask_h5dist._hdf5.flags import same_flag
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.dtypes import Array, allocate, to_stored, varies_in_length
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import PartitionId
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Index, Pick, as_key
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.urls import as_path
from dask_h5dist._model.values import UNWRITTEN, WRITTEN, pad_text
from dask_h5dist._read.pieces import OpenPiece, open_piece
from dask_h5dist._read.reader import AllowUnwritten, read_opened, stored_cells
from dask_h5dist._read.verify import checked_chunks
from dask_h5dist._store.job import holds_metadata
from dask_h5dist._store.metadata import StoreMetadata, metadata_of
from dask_h5dist._store.partition import PartitionData, Precoded
from dask_h5dist.errors import DamagedError, UnwrittenError

_BATCH_BYTES = 4 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """New values for regions of variables, or new flags for rows, counted within the partition."""

    regions: Mapping[str, tuple[slice, ...]] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    rows: Array | slice | None = None
    flags: Array | None = None


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PartitionRef:
    """One partition of one revision of a store, small enough to travel with a task."""

    master: Path
    revision: str
    group: str
    set_id: str
    number: int
    header: Header
    pieces: list[Piece]
    ids: Source | None
    metadata: StoreMetadata | None  # If the partition has the copy of it.

    @classmethod
    def of(cls, master: Master, partition: PartitionId) -> Self:
        header = master.header(partition)
        return cls(
            master=master.path,
            revision=master.revision,
            group=master.group_path,
            set_id=partition.set.id,
            number=partition.number,
            header=header,
            pieces=master.partition_pieces(partition),
            ids=master.source(master.schema.dim) if header.schema.ids else None,
            metadata=metadata_of(master) if holds_metadata(master, partition) else None,
        )

    @property
    def path(self) -> Path:
        return as_path(self.pieces[0].path)


def flag_edits(master: Master, rows: Index, words: Array) -> list[tuple[PartitionRef, Edit]]:
    """The edits that give these rows a flag each, in every partition that holds a part of them."""
    pick, edits = Pick.of(rows), []
    for each in master.group.row_sets:
        bounds, per_slab = each.grid.bounds, each.grid.per_slab
        for slab in np.unique(np.searchsorted(bounds, pick.source, "right") - 1).tolist():
            inside = pick.clip(bounds[slab], bounds[slab + 1])
            edit = Edit(rows=as_key(inside.source), flags=words[as_key(inside.target)])
            numbers = range(slab * per_slab, (slab + 1) * per_slab)
            edits += [(PartitionRef.of(master, PartitionId(each, number)), edit) for number in numbers]
    return edits


def _covers(edit: Edit, piece: Piece, *, but_rows: bool = False) -> bool:
    """Whether the edit's region spans the piece on every axis, or on all `but_rows`."""
    region = edit.regions.get(piece.spec.dataset)
    sizes = enumerate(zip(region or (), piece.shape, strict=False))
    ignored = piece.spec.lead_axis if but_rows else None
    return region is not None and all(len(range(n)[key]) == n for axis, (key, n) in sizes if axis != ignored)


def region_picks(region: tuple[slice, ...], shape: tuple[int, ...]) -> tuple[Pick, ...]:
    return tuple(Pick.of(range(size)[key]) for key, size in zip(region, shape, strict=True))


def _keeps_chunks(opened: OpenPiece) -> bool:
    """Whether the chunks that an edit does not touch can be checked, and copied as they are."""
    layout = opened.layout
    if layout.reason is not None or layout.crcs is None or not can_encode(layout.pipeline):
        return False
    return len(layout.table) == math.prod(chunk_grid(layout.shape, layout.chunks))


def _patched_chunk(opened: OpenPiece, parts: tuple[Any, ...], values: Array) -> Coded:
    """`parts` has, for each axis, the chunk's place in the grid and the keys in it and in the values."""
    layout, (places, inside, target) = opened.layout, zip(*parts, strict=True)
    spans = zip(places, layout.chunks, layout.shape, strict=True)
    cells = [range(place * size, min((place + 1) * size, end)) for place, size, end in spans]
    block = values[target]
    if block.shape != tuple(map(len, cells)):
        block = read_opened(opened, tuple(map(Pick.of, cells)), AllowUnwritten(opened.piece.spec.fill))
        block[inside] = values[target]
    if varies_in_length((spec := opened.piece.spec).dtype):
        block = pad_text(block, spec.dtype, layout.dtype.itemsize, f"The value for {spec.dataset!r}")
    return next(encode_at_level(to_stored(block), layout.chunks, layout.pipeline))


def _patched_chunks(opened: OpenPiece, edit: Edit) -> Iterator[Coded]:
    """Every chunk in C order. Only those that the edit touches are coded again."""
    layout, name, touched = opened.layout, opened.piece.spec.dataset, {}
    if name in edit.regions:
        grid, picks = chunk_grid(layout.shape, layout.chunks), region_picks(edit.regions[name], layout.shape)
        for parts in itertools.product(*map(Pick.by_chunk, picks, layout.chunks)):
            touched[int(np.ravel_multi_index([part[0] for part in parts], grid))] = parts
    count, step = len(layout.table), max(1, _BATCH_BYTES // layout.chunk_bytes)
    for low in range(0, count, step):
        batch = range(low, min(low + step, count))
        table = layout.table[np.array([number for number in batch if number not in touched], np.int64)]
        stored = checked_chunks(opened, table) if len(table) else ()
        kept = {number: Coded([data.tobytes()], mask) for number, data, mask in stored}
        for number in batch:
            yield (
                kept[number] if number in kept else _patched_chunk(opened, touched[number], edit.values[name])
            )


def _column(piece: Piece, opened: OpenPiece | None, edit: Edit, fill: Array) -> Array | Precoded:
    name = piece.spec.dataset
    if _covers(edit, piece):
        return edit.values[name]
    if opened is not None and _keeps_chunks(opened):
        return Precoded(_patched_chunks(opened, edit), opened.layout.pipeline, opened.layout.chunks)
    if opened is None:
        values = allocate(piece.shape, piece.spec.dtype)
        values[...] = fill
    else:
        values = read_opened(opened, filling=AllowUnwritten(fill))
    if name in edit.regions:
        values[edit.regions[name]] = edit.values[name]
    return values


def _rows_where(partition: PartitionRef, stored: Mapping[str, Array], *, whole: bool) -> Array:
    """The rows in which all cells hold something, or without `whole`, any."""
    test, variables = np.all if whole else np.any, partition.header.schema.variables
    by_variable = [
        test(np.moveaxis(cells, variables[name].axis, 0), axis=tuple(range(1, cells.ndim)))
        for name, cells in stored.items()
    ]
    rows: Array = test(by_variable, axis=0)
    return rows


def _flags_after_writing(
    partition: PartitionRef, edit: Edit, flags: Array, stored: Mapping[str, Array]
) -> Array:
    """Record the edit's cells in `stored`, and flag the rows that it completes."""
    complete, rewritten = _rows_where(partition, stored, whole=True), np.ones(len(flags), bool)
    for piece in partition.pieces:
        touched = np.zeros(len(flags), bool)
        if region := edit.regions.get(piece.spec.dataset):
            stored[piece.spec.dataset][region] = True
            touched[region[piece.spec.lead_axis]] = _covers(edit, piece, but_rows=True)
        rewritten &= touched
    finished = rewritten | (_rows_where(partition, stored, whole=True) & ~complete)
    return np.where(finished & (flags == UNWRITTEN), WRITTEN, flags)


def _refuse_empty(partition: PartitionRef, rows: Array) -> None:
    if rows.any() and any(all(piece.shape) for piece in partition.pieces):
        row = partition.pieces[0].rows.start + int(np.argmax(rows))
        raise UnwrittenError(
            f"Row {row} of {partition.master} holds no data, and a flag would hide that; write it first."
        )


@dataclass(frozen=True, slots=True, eq=False)
class Edited:
    data: PartitionData
    was_unfinished: bool  # Whether the partition had unwritten rows before.


@contextmanager
def edited(partition: PartitionRef, edit: Edit) -> Iterator[Edited]:
    """The contents of a partition after an edit.

    Its chunks are read from the old file while they are written.
    """
    with ExitStack() as stack:
        opened, is_damaged = dict[str, OpenPiece | None](), False
        for piece in partition.pieces:
            try:
                opened[piece.spec.dataset] = stack.enter_context(open_piece(piece))
            except DamagedError:
                if not _covers(edit, piece):
                    raise
                opened[piece.spec.dataset], is_damaged = None, True
        found = next((each.contents.flags for each in opened.values() if each), None)
        flags = same_flag(UNWRITTEN, partition.header.rows) if found is None else found[:]
        is_unfinished = found.unwritten is not None if found else not is_damaged
        variables = partition.header.schema.variables
        columns = {
            name: _column(piece, opened[name], edit, variables[name].fill)
            for name, piece in zip(opened, partition.pieces, strict=True)
        }
        flags, stored = _flags_and_cells(partition, edit, flags, opened)
        yield Edited(PartitionData(columns, flags, stored=stored), is_unfinished)


def _flags_and_cells(
    partition: PartitionRef, edit: Edit, flags: Array, opened: Mapping[str, OpenPiece | None]
) -> tuple[Array, dict[str, Array]]:
    """The new flags, and if some are UNWRITTEN, which cells of each variable hold something."""
    is_whole = all(_covers(edit, piece) for piece in partition.pieces)
    if is_whole and edit.flags is not None:
        return edit.flags, {}
    stored = {piece.spec.dataset: np.broadcast_to(True, piece.shape) for piece in partition.pieces}
    if is_whole:
        return np.where(flags == UNWRITTEN, WRITTEN, flags), {}
    was_unwritten = bool((flags == UNWRITTEN).any())
    if was_unwritten:
        for piece in partition.pieces:
            own, picks = opened[piece.spec.dataset], tuple(Pick.of(range(size)) for size in piece.shape)
            stored[piece.spec.dataset] = stored_cells(own, picks) if own else np.zeros(piece.shape, bool)
        flags = _flags_after_writing(partition, edit, flags, stored)
    if edit.flags is not None:
        flags = flags.astype(np.promote_types(flags.dtype, edit.flags.dtype))
        flags[edit.rows] = edit.flags
        if was_unwritten:
            _refuse_empty(partition, (flags != UNWRITTEN) & ~_rows_where(partition, stored, whole=False))
    return flags, stored if (flags == UNWRITTEN).any() else {}
