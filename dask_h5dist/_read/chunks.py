"""The fast path: from chunks in a file straight into the destination, without h5py."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from isal import isal_zlib

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.buffers import Bytes, as_bytes, has_gaps, scratch
from dask_h5dist._codecs.decode import Decoder, input_padding
from dask_h5dist._codecs.pipeline import FLETCHER32, CodecError, suits_kernel
from dask_h5dist._hdf5.layout import ChunkTable, Layout
from dask_h5dist._io.base import Blob
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.dtypes import Array, from_stored, stored_as_is
from dask_h5dist._model.selection import Index, Key, Pick, as_array, outer
from dask_h5dist._model.times import multiplied
from dask_h5dist._read.pieces import OpenPiece, as_damaged_error, skippable_filters

# Where a chunk goes: a byte offset in the destination, or keys in the chunk and in the destination.
Place: TypeAlias = int | tuple[tuple[Key, ...], tuple[Key, ...]]
# Reading some neighbouring chunks, given the open file.
Batch: TypeAlias = Callable[[Blob], None]

_BATCH_DECODED = 4 << 20
_MAX_GAP = 32 << 10
_KERNEL_BATCHES = 16  # Of a large read, so that threads share it evenly.
_MAX_KERNEL_BATCH = 16 << 20


def _neighbours(table: ChunkTable, most: int, blob: Blob) -> Iterator[tuple[int, int]]:
    """Split a table that is sorted by offset into runs of at most `most` chunks, each for one read."""
    starts, stops = table.offsets, table.offsets + table.sizes
    gaps = starts[1:] - stops[:-1]
    breaks = (np.flatnonzero((gaps > _MAX_GAP) | (gaps < 0)) + 1).tolist()
    for low, end in itertools.pairwise([0, *breaks, len(starts)]):
        while low < end:
            fitting = int(stops[low:end].searchsorted(starts[low] + blob.request_bytes, "right"))
            high = low + max(1, min(fitting, most))
            yield low, high
            low = high


def _check_entries(opened: OpenPiece, table: ChunkTable) -> None:
    """For a table that is sorted by offset."""
    sizes, layout = table.sizes.tolist(), opened.layout  # NumPy takes longer for the few of a random read.
    if max(sizes) > 2 * layout.chunk_bytes + (1 << 16) or min(sizes) < 1 or table.offsets[0] < 0:
        raise CodecError("its index lists a chunk of an impossible size or place")
    if opened.piece.is_ours and (table.masks & ~skippable_filters(layout)).any():
        raise CodecError("its index says that a chunk skips a filter")


def _corrupt(opened: OpenPiece, number: int, problem: object) -> CodecError:
    return CodecError(f"chunk {number} of {opened.piece.spec.dataset!r} is corrupt: {problem}")


def _touched_chunks(layout: Layout, picks: tuple[Pick, ...]) -> Array:
    """The numbers of the chunks that hold picked cells, ascending."""
    numbers: Array | None = None
    for (source, _), size, length in zip(picks, layout.chunks, layout.shape, strict=True):
        places: Array
        if size >= length:
            continue
        if isinstance(source, range) and source.step <= size:
            places = np.arange(source[0] // size, source[-1] // size + 1)
        else:
            places = as_array(source) // size
            if np.count_nonzero(is_new := places[1:] != places[:-1]) < len(is_new):
                places = places[np.concatenate(([True], is_new))]
        numbers = places if numbers is None else np.add.outer(numbers * -(-length // size), places)
    return np.asarray(0 if numbers is None else numbers, np.int64).reshape(-1)


def _for_kernel(index: Index) -> Index:
    return index if isinstance(index, range) else np.ascontiguousarray(index, np.int64)


def _read_stored(
    opened: OpenPiece, blob: Blob, table: ChunkTable, padding: int = 0
) -> Iterator[tuple[int, Bytes, int]]:
    """Read a run of neighbouring chunks at once; yield each one's number, stored bytes and filter mask.

    The bytes of a chunk that skips no filter are followed by `padding` more.
    """
    numbers, offsets = table.numbers.tolist(), table.offsets.tolist()
    sizes, masks = table.sizes.tolist(), table.masks.tolist()
    layout, first = opened.layout, offsets[0]
    _check_entries(opened, table)
    end = offsets[-1] + sizes[-1] - first
    buffer = scratch("stored", end + padding)
    buffer[end:] = 0
    blob.read_into(buffer[:end], first)
    # Fletcher-32 does not tell zeros from 0xFF, or from no data at all. A file with an index is unedited, so
    # its CRCs must match. In format 1 another tool may have rewritten a chunk, so only zeros are suspect.
    check_crc = layout.crcs is not None and layout.pipeline[-1:] == ((FLETCHER32, ()),)
    is_indexed = opened.contents.index is not None
    for number, offset, size, mask in zip(numbers, offsets, sizes, masks, strict=True):
        data = buffer[offset - first : offset - first + size + (0 if mask else padding)]
        if check_crc and (is_indexed or not data[-4:].any()) and not crc_matches(opened, number, data):
            problem = "is corrupt: its checksum is wrong" if data.any() else "has been zeroed"
            raise CodecError(f"chunk {number} of {opened.piece.spec.dataset!r} {problem}")
        yield number, data, mask


def stored_runs(opened: OpenPiece, table: ChunkTable) -> Iterator[list[tuple[int, Bytes, int]]]:
    """These chunks as `_read_stored` gives them, in file order. Each run is valid until the next is read."""
    table = table[np.argsort(table.offsets)]
    for low, high in _neighbours(table, len(table), opened.blob):
        with as_damaged_error(opened.piece):
            run = list(_read_stored(opened, opened.blob, table[low:high]))
        yield run


def crc_matches(opened: OpenPiece, number: int, data: Bytes) -> bool:
    crcs = opened.layout.crcs
    return crcs is not None and isal_zlib.crc32(data.data) == crcs[number]


class ChunkReader:
    """Reads a selection of one opened dataset into `out`."""

    def __init__(self, opened: OpenPiece, out: Array) -> None:
        self._opened, self._layout, self._out = opened, opened.layout, out
        spec = opened.piece.spec
        self._as_is = stored_as_is(spec.dtype) and spec.step == 1
        # The gaps in the records of `out` may hold other fields, so those are assigned field by field.
        self._direct = self._as_is and out.dtype == spec.dtype and not has_gaps(out.dtype)

    @property
    def _flat(self) -> Bytes | None:
        return as_bytes(self._out) if self._direct and self._out.flags.c_contiguous else None

    def batches(self, picks: tuple[Pick, ...], fill: Array | None) -> Iterator[Batch]:
        """Split the read into independent batches. `fill`, if given, replaces the dataset's fill value."""
        layout = self._layout
        if self._direct and suits_kernel(layout.pipeline, self._out.itemsize, layout.chunk_bytes):
            return self._kernel_batches(picks, fill)
        return self._python_batches(picks, fill)

    def _kernel_batches(self, picks: tuple[Pick, ...], fill: Array | None) -> Iterator[Batch]:
        layout = self._layout
        found, table = layout.locate(_touched_chunks(layout, picks))
        if len(table) < len(found):
            numbers, places = self._places(picks)
            self._fill_absent(numbers, places, layout.locate(numbers)[0], fill)
        if not table:
            return
        table = table[table.offsets.argsort(kind="stable")]
        _check_entries(self._opened, table)
        axes = tuple(
            (length, size, _for_kernel(pick.source), _for_kernel(pick.target))
            for length, size, pick in zip(layout.shape, layout.chunks, picks, strict=True)
        )
        if (blob := self._opened.blob).is_remote:  # A batch is one request.
            for low, high in _neighbours(table, len(table), blob):
                yield partial(self._decode_in_kernel, table[low:high], axes)
            return
        batch_bytes = min(max(self._out.nbytes // _KERNEL_BATCHES, _BATCH_DECODED), _MAX_KERNEL_BATCH)
        most = max(1, batch_bytes // layout.chunk_bytes)
        for low in range(0, len(table), most):
            yield partial(
                self._decode_in_kernel, table if len(table) <= most else table[low : low + most], axes
            )

    def _decode_in_kernel(self, table: ChunkTable, axes: Any, blob: Blob) -> None:
        file: int | Bytes | None = blob.descriptor
        offsets, has_shuffle = table.offsets, len(self._layout.pipeline) > 1
        if file is None:
            file = scratch("fetched", int(offsets[-1] + table.sizes[-1] - offsets[0]))
            blob.read_into(file, int(offsets[0]))
            offsets = offsets - offsets[0]
        columns = (table.numbers, offsets, table.sizes, table.masks)
        done, problem = kernel.compiled.read_chunks(
            file, columns, self._out, axes, has_shuffle, partial(scratch, "stored")
        )
        if problem:
            raise _corrupt(self._opened, table.numbers[done], problem)

    def _python_batches(self, picks: tuple[Pick, ...], fill: Array | None) -> Iterator[Batch]:
        layout = self._layout
        numbers, places = self._places(picks)
        found, table = layout.locate(numbers)
        if not found.all():
            self._fill_absent(numbers, places, found, fill)
            places = list(itertools.compress(places, found))
        order = np.argsort(table.offsets, kind="stable")
        table, places = table[order], [places[n] for n in order.tolist()]
        blob, most = self._opened.blob, max(1, _BATCH_DECODED // layout.chunk_bytes)
        if layout.pipeline or blob.is_remote:
            read = self._decode if layout.pipeline else self._copy
            for low, high in _neighbours(table, len(table) if blob.is_remote else most, blob):
                yield partial(read, table[low:high], places[low:high])
        else:
            for low in range(0, len(places), most):
                yield partial(self._copy, table[low : low + most], places[low : low + most])

    def _places(self, picks: tuple[Pick, ...]) -> tuple[Array, list[Place]]:
        layout = self._layout
        rows, whole = self._whole_chunks(picks)
        places: list[Place] = list(whole)
        numbers = list(rows)
        heads = [picks[0]]
        if rows:
            low, high = rows.start * layout.chunks[0], rows.stop * layout.chunks[0]
            heads = [picks[0].clip(0, low), picks[0].clip(high, layout.shape[0], high)]
        axes = [[part for head in heads for part in head.by_chunk(layout.chunks[0])]]
        if axes[0]:
            axes += [pick.by_chunk(size) for pick, size in zip(picks[1:], layout.chunks[1:], strict=True)]
            grid = chunk_grid(layout.shape, layout.chunks)
            strides = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
            for parts in itertools.product(*axes):
                cell, inside, target = zip(*parts, strict=True)
                numbers.append(sum(map(int.__mul__, cell, strides)))
                places.append((inside, target))
        return np.array(numbers, np.int64), places

    def _whole_chunks(self, picks: tuple[Pick, ...]) -> tuple[range, range]:
        """The chunks that are each one contiguous range of the destination, and their byte offsets there."""
        layout, (source, target) = self._layout, picks[0]
        if (
            self._flat is None
            or not layout.chunks[1:] == layout.shape[1:] == self._out.shape[1:]
            or not all(isinstance(index, range) and index.step == 1 for pick in picks for index in pick)
            or tuple(len(pick.source) for pick in picks[1:]) != layout.shape[1:]
        ):
            return range(0), range(0)
        size, step = layout.chunks[0], layout.chunk_bytes
        rows = range(-(-int(source[0]) // size), (int(source[-1]) + 1) // size)
        first = int(target[0] + rows.start * size - source[0]) * (step // size)
        return rows, range(first, first + len(rows) * step, step)

    def _fill_absent(self, numbers: Array, places: list[Place], found: Array, fill: Array | None) -> None:
        opened, layout = self._opened, self._layout
        if opened.piece.is_ours:
            axis, unwritten = opened.piece.spec.lead_axis, opened.contents.unwritten
            size, grid = layout.chunks[axis], chunk_grid(layout.shape, layout.chunks)
            for band in np.unique(np.unravel_index(numbers[~found], grid)[axis]).tolist():
                if unwritten is None or not unwritten[band * size : (band + 1) * size].all():
                    raise CodecError(f"a chunk of {opened.piece.spec.dataset!r} is absent")
        if fill is None:
            assert layout.fill is not None
            fill = from_stored(layout.fill, opened.piece.spec.dtype)
        for place in itertools.compress(places, ~found):
            if isinstance(place, int):
                self._byte_range(place).view(self._out.dtype)[:] = fill
            else:
                self._out[outer(place[1], self._out.shape)] = fill

    def _byte_range(self, offset: int, chunks: int = 1) -> Bytes:
        assert self._flat is not None
        return self._flat[offset : offset + chunks * self._layout.chunk_bytes]

    def _whole_view(self, inside: tuple[Key, ...], target: tuple[Key, ...]) -> Bytes | None:
        """The destination of a chunk, if it takes all of the chunk as it is."""
        if self._direct and all(isinstance(key, slice) for key in (*inside, *target)):
            view = self._out[target]
            if view.shape == self._layout.chunks and view.flags.c_contiguous:
                return as_bytes(view)
        return None

    def _put(self, data: Bytes, inside: tuple[Key, ...], target: tuple[Key, ...]) -> None:
        layout, spec = self._layout, self._opened.piece.spec
        cells = data.view(spec.dtype if self._as_is else layout.dtype).reshape(layout.chunks)
        cells = cells[outer(inside, layout.chunks)]
        if not self._as_is:
            cells = multiplied(from_stored(cells, spec.dtype), spec.step)
        self._out[outer(target, self._out.shape)] = cells

    def _decode(self, table: ChunkTable, places: list[Place], blob: Blob) -> None:
        size = self._layout.chunk_bytes
        decode, flat = Decoder(self._layout.pipeline, size), self._flat
        stored = _read_stored(self._opened, blob, table, input_padding(self._layout.pipeline))
        for (number, data, mask), place in zip(stored, places, strict=True):
            try:
                if isinstance(place, int):
                    decode(data, mask, flat[place : place + size])  # type: ignore[index]
                elif (view := self._whole_view(*place)) is not None:
                    decode(data, mask, view)
                else:
                    cells = scratch("cells", size)
                    decode(data, mask, cells)
                    self._put(cells, *place)
            except CodecError as error:
                raise _corrupt(self._opened, number, error) from error

    def _wanted_bytes(self, place: Place) -> tuple[int, int]:
        """Of an unfiltered chunk, from the first cell wanted to the last. The rest may not even exist."""
        layout = self._layout
        if isinstance(place, int):
            return 0, layout.chunk_bytes
        ends = [(key.start, key.stop - 1) if isinstance(key, slice) else key[[0, -1]] for key in place[0]]
        low, high = np.ravel_multi_index(tuple(np.array(ends)), layout.chunks) * layout.dtype.itemsize
        return int(low), int(high) + layout.dtype.itemsize

    def _copy(self, table: ChunkTable, places: list[Place], blob: Blob) -> None:
        layout = self._layout
        size, offsets = layout.chunk_bytes, table.offsets.tolist()
        if (table.sizes != size).any():
            raise CodecError("its index lists an unfiltered chunk of the wrong size")
        if blob.is_remote:
            spans = (self._wanted_bytes(place) for place in places)
            blob.fetch(
                ((at + low, at + high) for at, (low, high) in zip(offsets, spans, strict=True)), is_data=True
            )
        position = 0
        while position < len(places):
            place, offset, count = places[position], offsets[position], 1
            if isinstance(place, int):
                for later in range(position + 1, len(places)):
                    ahead: Any = places[later]
                    if (
                        not isinstance(ahead, int)
                        or not ahead - place == offsets[later] - offset == count * size
                    ):
                        break
                    count += 1
                blob.read_into(self._byte_range(place, count), offset)
            else:
                (low, high), cells = self._wanted_bytes(place), scratch("cells", size)
                blob.read_into(cells[low:high], offset + low)
                self._put(cells, *place)
            position += count
