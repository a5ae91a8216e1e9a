"""Where a dataset's bytes lie and how they are coded, or why only h5py can read it."""

import math
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import h5py
import numpy as np

from dask_h5dist._codecs.decode import can_decode
from dask_h5dist._codecs.pipeline import CODECS, Filter, Pipeline
from dask_h5dist._hdf5.datasets import CHUNK_CRCS, file_dtype
from dask_h5dist._hdf5.index import FileIndex
from dask_h5dist._model.chunking import chunk_grid, fit_chunks
from dask_h5dist._model.dtypes import Array, DType, padded_dtype

# Older HDF5 lists chunk offsets without the user block. The offset of contiguous data always counts it.
_OFFSETS_OMIT_USER_BLOCK = h5py.version.hdf5_version_tuple < (1, 14, 4)


@dataclass(slots=True, eq=False)
class ChunkTable:
    """Stored chunks of a dataset, as one int64 array per field. Indexing it selects chunks."""

    numbers: Array  # Positions in the grid of chunks, in C order.
    offsets: Array  # In the file, in bytes.
    sizes: Array  # As stored, in bytes.
    masks: Array  # Bit k is set where filter k was skipped.

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, key: slice | Array) -> "ChunkTable":
        return ChunkTable(self.numbers[key], self.offsets[key], self.sizes[key], self.masks[key])


NO_CHUNKS = ChunkTable(*np.empty((4, 0), np.int64))


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    shape: tuple[int, ...]  # As h5py reads it: with the axes of an array type, and (0,) for a null space.
    dtype: DType
    chunks: tuple[int, ...] = ()
    pipeline: Pipeline = ()
    reason: str | None = None  # Why h5py must read it; None on the fast path.
    by_path: bool = False  # Whether it refers to other files.
    contiguous: int | None = None  # The byte offset of contiguous data, whose `chunks` are our own.
    table: ChunkTable = NO_CHUNKS  # Sorted by number.
    crcs: Array | None = None  # By chunk number, where the writer recorded them.
    fill: Array | None = None  # What h5py reads where no chunk is stored.
    strings: int | None = None  # The byte offset of contiguous strings, if the file's index gives it.

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    def locate(self, numbers: Array) -> tuple[Array, ChunkTable]:
        """A mask of which of these chunks are stored, and the table of those that are."""
        if self.contiguous is not None:
            cells = np.unravel_index(numbers, chunk_grid(self.shape, self.chunks))
            first = np.ravel_multi_index(
                [n * size for n, size in zip(cells, self.chunks, strict=True)], self.shape
            )
            offsets = self.contiguous + first * self.dtype.itemsize
            sizes, masks = np.full_like(numbers, self.chunk_bytes), np.zeros_like(numbers)
            return np.ones(len(numbers), bool), ChunkTable(numbers, offsets, sizes, masks)
        if not self.table:
            return np.zeros(len(numbers), bool), NO_CHUNKS
        if len(self.table) == math.prod(chunk_grid(self.shape, self.chunks)):
            return np.ones(len(numbers), bool), self.table[numbers]
        places = np.minimum(self.table.numbers.searchsorted(numbers), len(self.table) - 1)
        found = self.table.numbers[places] == numbers
        return found, self.table[places[found]]


def indexed_layout(index: FileIndex, name: str, dtype: DType) -> Layout | None:
    """The layout that a file's index gives a dataset of this type. None if it does not list it."""
    entry = index.datasets.get(name, {})
    if "strings" in entry:
        return Layout(tuple(entry["shape"]), file_dtype(dtype), reason="strings", strings=entry["strings"])
    if "chunks" not in entry:
        return None
    found = index.chunk_table(name)
    columns = (found[column].astype(np.int64) for column in ("offset", "size", "mask"))
    return Layout(
        tuple(entry["shape"]),
        file_dtype(padded_dtype(dtype, entry.get("text_width"))),
        chunks=tuple(entry["chunks"]),
        pipeline=tuple(Filter(number, tuple(values)) for number, values in entry["filters"]),
        table=ChunkTable(np.arange(len(found)), *columns),
        crcs=found["crc"],
    )


def read_pipeline(properties: Any) -> Pipeline:
    steps = (properties.get_filter(position) for position in range(properties.get_nfilters()))
    return tuple(Filter(step[0], tuple(step[2])) for step in steps)


def same_in_memory(kind: Any, dtype: DType) -> bool:
    """Whether HDF5 would hand over the stored bytes of this type unconverted."""
    return not dtype.hasobject and bool(kind == h5py.h5t.py_create(dtype, logical=True))


def describe_dataset(dataset: Any, properties: Any = None) -> Layout:
    """A layout without its chunk table, from a low-level ID and, if at hand, its creation property list."""
    kind, properties = dataset.get_type(), properties or dataset.get_create_plist()
    dtype, layout_class, shape = kind.dtype, properties.get_layout(), dataset.shape
    chunks = properties.get_chunk() if layout_class == h5py.h5d.CHUNKED else ()
    pipeline = read_pipeline(properties)
    by_path = layout_class == h5py.h5d.VIRTUAL or properties.get_external_count() > 0
    if by_path:
        reason = "virtual dataset" if layout_class == h5py.h5d.VIRTUAL else "external storage"
    elif not shape:
        reason = "scalar" if shape == () else "null dataspace"
    elif layout_class == h5py.h5d.COMPACT:
        reason = "compact storage"
    elif dtype.hasobject:
        reason = "variable-length values or references"
    elif dtype.subdtype or not same_in_memory(kind, dtype):
        reason = "its stored type differs from NumPy's"
    elif unknown := [step.id for step in pipeline if not can_decode(step)]:
        reason = f"filter {unknown[0]} ({recorded_filter_name(properties, unknown[0])})"
    else:
        reason = None
    shape = (0,) if shape is None else (*shape, *dtype.shape)
    return Layout(shape, dtype.base, chunks=chunks, pipeline=pipeline, reason=reason, by_path=by_path)


def filter_name(properties: Any, number: int) -> str:
    """The name of a filter in listings."""
    return CODECS[number].name if number in CODECS else recorded_filter_name(properties, number)


def recorded_filter_name(properties: Any, number: int) -> str:
    # h5py 3.14's `get_filter_by_id` fails on a filter with many parameters.
    steps = map(properties.get_filter, range(properties.get_nfilters()))
    name = next(step[3] for step in steps if step[0] == number).decode(errors="replace")
    return str(name.split(";")[0] or "unnamed")


def read_layout(dataset: Any, properties: Any, *, ours: bool) -> Layout:
    """The whole layout of a dataset, listing its chunks once."""
    layout = describe_dataset(dataset, properties)
    if layout.reason or not all(layout.shape):
        return layout
    if not layout.chunks:
        chunks = fit_chunks(layout.shape, layout.dtype.itemsize)
        if dataset.get_storage_size():
            return replace(layout, chunks=chunks, contiguous=dataset.get_offset())
        return replace(layout, chunks=chunks, fill=_cell(dataset, (0,) * len(chunks)))
    grid = chunk_grid(layout.shape, layout.chunks)
    if math.prod(grid) >= 1 << 62:
        return replace(layout, reason="too many chunks to number")
    table = _list_chunks(dataset, layout, grid, ours)
    if isinstance(table, str):
        return replace(layout, reason=table)
    fill = crcs = None
    if len(table) < math.prod(grid):
        gaps = np.flatnonzero(table.numbers != np.arange(len(table)))
        cell = np.unravel_index(gaps[0] if len(gaps) else len(table), grid)
        fill = _cell(dataset, tuple(int(n) * size for n, size in zip(cell, layout.chunks, strict=True)))
    if ours and h5py.h5a.exists(dataset, CHUNK_CRCS.encode()):
        attribute = h5py.h5a.open(dataset, CHUNK_CRCS.encode())
        if attribute.shape == (math.prod(grid),):
            crcs = np.empty(attribute.shape, np.uint32)
            attribute.read(crcs)
    return replace(layout, table=table, fill=fill, crcs=crcs)


def trusted_chunks(dataset: Any, layout: Layout) -> ChunkTable | None:
    """The stored chunks of a dataset of any type and filters. None if HDF5's list may be wrong."""
    grid = chunk_grid(layout.shape, layout.chunks)
    table = _list_chunks(dataset, layout, grid, ours=False) if math.prod(grid) < 1 << 62 else None
    return table if isinstance(table, ChunkTable) else None


def _cell(dataset: Any, position: tuple[int, ...]) -> Array:
    """One cell as h5py reads it, which takes both the fill value and the fill time into account."""
    cell: Array = h5py.Dataset(dataset)[tuple(slice(n, n + 1) for n in position)]
    return cell.reshape(())


def _may_be_misplaced(dataset: Any, layout: Layout, places: Array, grid: tuple[int, ...]) -> bool:
    """Whether HDF5 may have listed the chunks at wrong places in the grid.

    The index of a dataset with one unlimited axis may be an extensible array, whatever the version of the
    file, and h5py cannot tell us. That index puts the unlimited axis first. HDF5 forgets so in listing it,
    and gives every chunk the place 0 on all the axes before that one.
    """
    limits = dataset.get_space().get_simple_extent_dims(True)
    if limits.count(h5py.h5s.UNLIMITED) != 1:
        return False
    axis = limits.index(h5py.h5s.UNLIMITED)
    same_order = all(limit <= size for limit, size in zip(limits[:axis], layout.chunks, strict=False))
    if same_order or places[:, :axis].any():
        return False
    # Wrong places are spread out along the unlimited axis, so they never fill the grid exactly.
    return len(places) != math.prod(grid) or bool((places >= grid).any())


def _list_chunks(dataset: Any, layout: Layout, grid: tuple[int, ...], ours: bool) -> ChunkTable | str:
    """The table of chunks, or the reason not to trust one."""
    # Flat, since keeping h5py's records would set off the garbage collector again and again.
    fields: list[Any] = []
    dataset.chunk_iter(fields.extend)
    if not fields:
        return NO_CHUNKS
    masks, offsets, sizes = (np.array(fields[column::4], np.int64) for column in (1, 2, 3))
    cells = np.fromiter(chain.from_iterable(fields[::4]), np.int64).reshape(len(sizes), -1)
    places = cells // layout.chunks
    if _may_be_misplaced(dataset, layout, places, grid):
        return "an extensible chunk index along an inner axis"
    if (places >= grid).any():
        return "chunks outside the dataset"
    table = ChunkTable(
        np.asarray(np.ravel_multi_index(tuple(places.T), grid), np.int64), offsets, sizes, masks
    )
    if _OFFSETS_OMIT_USER_BLOCK:
        table.offsets += h5py.h5i.get_file_id(dataset).get_create_plist().get_userblock()
    if layout.pipeline and not ours:
        # h5py cannot tell us whether edge chunks skip the filters, so we go by their size.
        # HDF5 ignores the mask of such a chunk, and may leave an old one in the index.
        skips_all = (1 << len(layout.pipeline)) - 1
        at_edge = (cells + layout.chunks > layout.shape).any(axis=1)
        if (at_edge & (table.sizes == layout.chunk_bytes) & (table.masks != skips_all)).any():
            return "edge chunks that may be unfiltered"
    table = table[np.argsort(table.numbers)]
    return "chunks listed twice" if (table.numbers[1:] == table.numbers[:-1]).any() else table
