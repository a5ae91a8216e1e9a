"""The reader's entry point, `read_source`: a selection of a source, piece by piece, into an array."""

import math
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TypeAlias

import numpy as np

from dask_h5dist._hdf5.datasets import text_crcs, text_crcs_name
from dask_h5dist._hdf5.handles import holds_h5py_lock
from dask_h5dist._hdf5.heap import read_strings
from dask_h5dist._io import storage
from dask_h5dist._io.base import Blob
from dask_h5dist._io.visit import sharing_answers, side_by_side, until_unchanged
from dask_h5dist._model.dtypes import (
    Array,
    allocate,
    blank,
    from_stored,
    memory_itemsize,
    ragged_base,
    varies_in_length,
)
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.selection import Index, Pick, Selection, as_array, as_key, outer, scatter
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.times import multiplied
from dask_h5dist._model.urls import is_url
from dask_h5dist._model.values import decode_text, encode_text
from dask_h5dist._read.chunks import Batch, ChunkReader
from dask_h5dist._read.fallback import read_with_h5py
from dask_h5dist._read.pieces import OpenPiece, as_damaged_error, find_piece
from dask_h5dist.errors import UnwrittenError

_Step: TypeAlias = Callable[[], None]
_Picks: TypeAlias = tuple[Pick, ...]

_SLAB_BYTES = 4 << 20
REMOTE_THREADS = 32  # They mostly wait. Each holds the bytes of one request.
_STRING_BAND = 1 << 15  # Cells of strings that are read together.


@dataclass(frozen=True, slots=True, eq=False)
class AllowUnwritten:
    """Permission to read unwritten rows. `value` goes where nothing is stored; None is the dataset's own."""

    value: Array | None = None


def stored_cells_name(name: str) -> str:
    """The dataset that says which cells of a partly written partition hold something."""
    return f"{PRIVATE}/stored/{name.lstrip('/')}"


def read_source(
    source: Source,
    selection: Selection | None = None,
    *,
    out: Array | None = None,
    filling: AllowUnwritten | None = None,
    threads: int = 1,
) -> Array:
    """Read a selection, by default everything. Unwritten rows raise unless `filling` is given."""
    selection = selection or Selection.everything(source.shape)
    out = allocate(selection.shape, source.dtype) if out is None else out
    if not out.size:
        return out
    picks = tuple(Pick.of(index) for index in selection.indices)
    for start, stop, fill in source.gaps:
        selection.with_axes(out)[as_key(picks[0].clip(start, stop).target)] = fill
    # Overlapping boxes must be read in order. And within a callback of h5py's, as in `visititems`, this
    # thread holds the lock that the others would wait for.
    if source.overlaps or holds_h5py_lock():
        threads = 1
    elif source.is_remote:
        threads = REMOTE_THREADS
    elif out.nbytes < 1 << 20:
        threads = 1
    result = selection.with_axes(out)

    def read() -> None:
        with closing(_steps(source, picks, result, filling, is_shared=threads > 1)) as steps:
            _run(steps, threads)

    until_unchanged(read)  # Of a store, the same cells may be in a file's successor.
    return out


def read_rows(source: Source, rows: Index, out: Array | None = None) -> Array:
    rest = Selection.everything(source.shape)
    return read_source(source, Selection((rows, *rest.indices[1:]), rest.dropped), out=out)


def _run(steps: Iterator[_Step], threads: int) -> None:
    """Run steps as they are made, so that files are open only while they are being read."""
    lock, errors = threading.Lock(), list[BaseException]()
    # Threads of our own, not a shared pool, whose threads a forked child would lack.
    extra_threads: list[threading.Thread] = []

    def work() -> None:
        try:
            while not errors:
                with lock:
                    if (step := next(steps, None)) is None:
                        return
                    if len(extra_threads) + 1 < threads:  # One for each step, so that few steps start few.
                        thread = threading.Thread(target=sharing_answers(work), name="h5dist-read")
                        thread.start()
                        extra_threads.append(thread)
                step()
        except BaseException as error:
            errors.append(error)

    work()
    for thread in extra_threads:  # A thread adds to the list only before it ends.
        thread.join()
    if errors:
        raise errors[0]


def _opened_pieces(source: Source, picks: _Picks) -> Iterator[tuple[Piece, _Picks, _Picks, OpenPiece | None]]:
    """Those that hold picked cells, with what `_localize` gives. Remote ones are opened many at a time."""

    def open_one(entry: tuple[Piece, _Picks, _Picks]) -> OpenPiece | None:
        piece, local, _ = entry
        if not is_url(piece.path):
            return find_piece(piece)
        return find_piece(
            piece, 10 * math.prod(len(pick.source) for pick in local) >= 9 * math.prod(piece.shape)
        )

    pieces = source.touching(picks[0], [pick.source for pick in picks[1:]]) if picks else source.pieces
    localized = ((piece, *_localize(piece, picks)) for piece in pieces)
    wanted = (entry for entry in localized if all(len(pick.source) for pick in entry[1]))
    # Only a local blob has to be closed, which one that is opened ahead might never be.
    at_once = REMOTE_THREADS if all(is_url(p.path) for p in source.pieces) and not holds_h5py_lock() else 1
    if at_once == 1:
        yield from ((*entry, open_one(entry)) for entry in wanted)
    while entries := list(islice(wanted, at_once)):
        found = side_by_side(open_one, entries) if len(entries) > 1 else [open_one(entries[0])]
        yield from ((*entry, opened) for entry, opened in zip(entries, found, strict=True))


def _steps(
    source: Source, picks: _Picks, result: Array, allowed: AllowUnwritten | None, *, is_shared: bool
) -> Generator[_Step, None, None]:
    """Do the work, but for the steps that other threads can take, if it `is_shared`."""
    for piece, local, inner, opened in _opened_pieces(source, picks):
        out = result
        if piece.spec.lead_first:
            local = inner = piece.in_dataset_order(local)
            out = np.moveaxis(result, 0, piece.spec.lead_axis)
        filling = AllowUnwritten(piece.spec.fill) if allowed and allowed.value is None else allowed
        with opened.blob if opened else nullcontext():
            if filling is None:
                refuse_unwritten(piece, opened, inner)
            if opened is None:
                assert filling is not None
                scatter(out, local, blank(out.dtype) if filling.value is None else filling.value)
            elif (
                inner is local and opened.layout.reason is None and not (filling and opened.contents.partial)
            ):
                with as_damaged_error(piece):
                    for batch in ChunkReader(opened, out).batches(local, filling.value if filling else None):
                        if is_shared:
                            yield partial(_run_batch, piece, batch, opened.blob.duplicate())
                        else:
                            batch(opened.blob)
            elif inner is local:
                for slab in _slabs(opened, local):
                    scatter(out, slab, read_opened(opened, slab, filling))
            else:
                distinct = [np.unique(as_array(pick.source), return_inverse=True) for pick in local]
                values = read_opened(opened, inner, filling).reshape([len(cells) for cells, _ in distinct])
                scatter(out, local, values[np.ix_(*(repeats for _, repeats in distinct))])


def _slabs(opened: OpenPiece, picks: _Picks) -> Iterator[_Picks]:
    """The picks in bands of whole chunks, so that a copy on the way to the result stays small."""
    if not picks:
        yield picks
        return
    layout, rows = opened.layout, picks[0]
    row_bytes = memory_itemsize(layout.dtype) * math.prod(len(pick.source) for pick in picks[1:])
    stored, count = layout.chunks[0] if layout.chunks else 1, max(1, _SLAB_BYTES // row_bytes)
    while len(rows.source):
        stop = (int(rows.source[min(count, len(rows.source)) - 1]) // stored + 1) * stored
        yield rows.clip(0, stop), *picks[1:]
        rows = rows.clip(stop, layout.shape[0], stop)


def _run_batch(piece: Piece, batch: Batch, blob: Blob) -> None:
    with blob, as_damaged_error(piece):
        batch(blob)


def _localize(piece: Piece, picks: _Picks) -> tuple[_Picks, _Picks]:
    """The picks within a piece, by the array's axes and by the dataset's: one object if these agree."""
    if piece.box is None:
        local = (picks[0].clip(piece.start, piece.stop, piece.offset), *picks[1:]) if picks else ()
        return local, local
    region, mapped = piece.box
    if list(map(len, region)) == list(map(len, mapped)):
        local = tuple(map(Pick.through, picks, region, mapped))
        return local, local
    long_sides = iter([index for index in mapped if len(index) > 1])
    local = tuple(
        pick.through(index, next(long_sides) if len(index) > 1 else range(1))
        for pick, index in zip(picks, region, strict=True)
    )
    wanted = iter([pick.source for pick, index in zip(local, region, strict=True) if len(index) > 1])
    cells = [next(wanted) if len(index) > 1 else index for index in mapped]
    return local, tuple(Pick.of(index if isinstance(index, range) else np.unique(index)) for index in cells)


def refuse_unwritten(piece: Piece, opened: OpenPiece | None, picks: _Picks) -> None:
    """Raise if any picked row of the dataset is unwritten."""
    if opened is not None and opened.contents.unwritten is None:
        return
    where = "its rows are"
    if piece.has_row_flags:
        axis = piece.spec.lead_axis
        rows = as_array(picks[axis].source)
        if opened is not None:
            rows = rows[opened.contents.unwritten[rows]]  # type: ignore[index]
        if not len(rows):
            return
        where = f"row {rows[0] - piece.cells[axis].start + piece.rows.start} is"
    raise UnwrittenError(
        f"{piece.path} (rows {piece.rows.start}:{piece.rows.stop}): {where} unwritten. Finish the job, for "
        "example with store(..., mode='resume'), or read with unwritten='allow' or 'drop'."
    )


def read_opened(
    opened: OpenPiece, picks: _Picks | None = None, filling: AllowUnwritten | None = None
) -> Array:
    """Picked cells of one opened dataset, by default all, densely packed. Flags are not enforced."""
    piece, spec = opened.piece, opened.piece.spec
    picks = tuple(pick.packed() for pick in picks or [Pick.of(range(size)) for size in piece.shape])
    values = allocate(tuple(len(pick.source) for pick in picks), spec.dtype)
    if not values.size:
        return values
    fill = filling.value if filling else None
    with as_damaged_error(piece):
        if opened.layout.reason is None:
            batches = ChunkReader(opened, values).batches(picks, fill)
            storage.for_each(lambda batch: batch(opened.blob), batches, piece.path)
        elif spec.encoded and varies_in_length(opened.layout.dtype):
            values = _read_text(opened, picks, fill)
        else:
            values = read_with_h5py(opened, picks)
            values = multiplied(from_stored(values, spec.dtype), spec.step) if spec.encoded else values
    if fill is not None and opened.contents.partial and opened.contents.unwritten is not None:
        values[~stored_cells(opened, picks)] = fill
    return values


def stored_cells(opened: OpenPiece, picks: _Picks) -> Array:
    """Which picked cells hold something that was written."""
    piece, unwritten = opened.piece, opened.contents.unwritten
    shape = tuple(len(pick.source) for pick in picks)
    if unwritten is None:
        return np.ones(shape, bool)
    if opened.contents.partial and not opened.contents.empty:
        name = stored_cells_name(piece.spec.dataset)
        cells = read_opened(opened.sibling(name, piece.shape, np.dtype(bool)), picks)
    else:
        cells = np.full(shape, not opened.contents.empty)
    axis = piece.spec.lead_axis
    np.moveaxis(cells, axis, 0)[~unwritten[as_key(picks[axis].source)]] = True
    return cells


def _read_string_rows(opened: OpenPiece, offset: int, rows: Pick) -> Array:
    shape = opened.layout.shape
    width = math.prod(shape[1:])
    raw, band = np.empty((len(rows.source), width), object), max(1, _STRING_BAND // width)
    for number, inside, target in rows.by_chunk(band):
        cells = as_array(range(band)[inside]) if isinstance(inside, slice) else inside
        strings = read_strings(opened.blob, offset, number * band + cells, width)
        raw[target] = np.fromiter(strings, object, len(strings)).reshape(-1, width)
    return raw.reshape((len(raw), *shape[1:]) if shape else ())


def _read_text(opened: OpenPiece, picks: _Picks, fill: Array | None) -> Array:
    piece, dtype = opened.piece, opened.piece.spec.dtype
    if piece.is_ours and opened.contents.empty:
        if opened.contents.unwritten is None or not opened.contents.unwritten.all():
            raise ValueError(f"the strings of {piece.spec.dataset!r} are absent")
        return np.full([len(pick.source) for pick in picks], blank(dtype) if fill is None else fill, dtype)
    # Checksums are by row, so whole rows are read.
    if opened.layout.strings is None:
        raw = read_with_h5py(opened, (*picks[:1], *(Pick.of(range(size)) for size in piece.shape[1:])))
        if ragged_base(dtype) is not None:
            raw = encode_text(raw, dtype, repr(piece.spec.dataset))
    else:
        raw = _read_string_rows(opened, opened.layout.strings, picks[0] if picks else Pick.of(range(1)))
    if piece.is_ours and not opened.contents.is_edited:
        rows = opened.layout.shape[:1] or (1,)
        crcs = opened.sibling(text_crcs_name(piece.spec.dataset), rows, np.dtype("u4"))
        if (read_opened(crcs, picks[:1]) != text_crcs(raw)).any():
            raise ValueError(f"the checksum of a string in {piece.spec.dataset!r} is wrong")
    if picks:
        raw = raw[outer((slice(None), *(as_key(pick.source) for pick in picks[1:])), raw.shape)]
    return decode_text(raw, dtype)
