"""Views as Dask arrays."""

import math
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from dask_h5dist._format.dtypes import Array, memory_itemsize
from dask_h5dist._format.selection import Index, Selection
from dask_h5dist._graphs.blocks import Chunks, map_recipes
from dask_h5dist._graphs.view import View
from dask_h5dist.errors import ArgumentError, SelectionError


def _cut(index: Index, bounds: Any) -> tuple[int, ...]:
    """Block sizes for positions on an axis whose stored blocks start at `bounds`."""
    if len(index) < 2:
        return (len(index),)
    edges = np.asarray(bounds, np.int64)
    backwards = index[0] > index[-1]
    ascending = index[::-1] if backwards else index
    if isinstance(ascending, range):
        below = np.clip(-((ascending.start - edges) // ascending.step), 0, len(ascending))
    elif (ascending[1:] >= ascending[:-1]).all():
        below = ascending.searchsorted(edges)
    else:
        return _even(len(index), int(np.diff(edges).max()))
    sizes = np.diff(below)
    sizes = sizes[sizes > 0]
    if not isinstance(index, range):  # Repeats must not make a block of any size.
        longest = int(np.diff(edges).max())
        sizes = np.array([part for size in sizes.tolist() for part in _even(size, longest)])
    return tuple((sizes[::-1] if backwards else sizes).tolist())


def _even(length: int, size: int) -> tuple[int, ...]:
    return (size,) * (length // size) + ((length % size,) if length % size else ())


def block_shape(
    shape: tuple[int, ...], stored: tuple[int, ...] | None, itemsize: int, limit: int
) -> list[int]:
    """Whole multiples of the stored chunks within `limit` bytes, filling the last axes first."""
    block = [max(1, min(size, n)) for size, n in zip(stored or (1,) * len(shape), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        times = max(1, limit // (itemsize * math.prod(block)))
        block[axis] = max(1, min(block[axis] * times, shape[axis]))
    return block


def default_chunks(view: View) -> Chunks:
    """A store's partitions; otherwise multiples of the stored chunks near Dask's configured size."""
    source, selection = view.source, view.selection
    if source.bounds is not None:
        edges = [source.bounds, *((0, size) for size in source.shape[1:])]
    else:
        itemsize = memory_itemsize(source.dtype)
        limit = parse_bytes(dask.config.get("array.chunk-size"))
        block = block_shape(source.shape, source.chunks, itemsize, limit)
        edges = [[*range(0, size, step), size] for size, step in zip(source.shape, block, strict=True)]
        if len(source.pieces) > 1 and not source.boxed:
            edges[0] = _edges_by_piece(view, block[0])
    return tuple(_cut(selection.indices[axis], edges[axis]) for axis in selection.kept)


def _edges_by_piece(view: View, step: int) -> list[int]:
    """Each file has its own grid of chunks, so blocks start anew with each."""
    starts = sorted({0, *(piece.start for piece in view.source.pieces), view.source.shape[0]})
    return [edge for start, stop in pairwise(starts) for edge in range(start, stop, step)] + starts[-1:]


def _parse_chunks(view: View, chunks: Any) -> Chunks:
    default = default_chunks(view)
    if chunks is None:
        return default
    stored = view.source.chunks
    previous = stored and tuple(stored[axis] for axis in view.selection.kept)
    if isinstance(chunks, dict):
        chunks = tuple(chunks.get(axis, chunks.get(axis - len(default), d)) for axis, d in enumerate(default))
    try:
        dtype = np.dtype(f"V{memory_itemsize(view.dtype)}")
        parsed: Chunks = normalize_chunks(chunks, view.shape, dtype=dtype, previous_chunks=previous)
        if any(size < 0 for sizes in parsed for size in sizes) or tuple(map(sum, parsed)) != view.shape:
            raise ValueError("sizes must be positive")
    except (ValueError, TypeError, ZeroDivisionError, AssertionError) as error:
        raise ArgumentError(
            f"chunks={chunks!r} does not suit an array of shape {view.shape}: {error}"
        ) from error
    return parsed


class _Blocks:
    """The view of each block."""

    def __init__(self, view: View, chunks: Chunks) -> None:
        self._view = view
        self._edges = [list(accumulate(sizes, initial=0)) for sizes in chunks]

    def __call__(self, position: tuple[int, ...]) -> View:
        key = tuple(slice(edges[n], edges[n + 1]) for edges, n in zip(self._edges, position, strict=True))
        return self._view.select(key).narrowed()


def _read_block(view: View) -> Array:
    return view.read()


def as_dask(view: View, chunks: Any = None, *, source_token: str | None = None) -> Any:
    """A lazy array of a view, one task per block."""
    parsed, source_token = _parse_chunks(view, chunks), source_token or view.source_token()
    name = f"h5dist-load-{view.token(f'{source_token} {parsed}')}"
    array = map_recipes(_read_block, _Blocks(view, parsed), parsed, view.dtype, name)
    if not da.array_expr_enabled():
        array = FileArray(array.dask, array.name, array.chunks, meta=array._meta)
    array.__dict__["_h5dist"] = (array.name, view, source_token)
    return array


def _origin(array: Any) -> tuple[View, str] | None:
    """The view that a loaded array stands for, and the token of its source."""
    name, view, source_token = getattr(array, "__dict__", {}).get("_h5dist", (None, None, None))
    # Assigning to items of a Dask array changes it in place, and its name with it.
    return (view, source_token) if name is not None and name == array.name else None


def view_of(array: Any) -> View | None:
    """The view behind an array that is still just as it was loaded, else None."""
    origin = _origin(array)
    return origin and origin[0]


def reblock(array: Any, chunks: Any) -> Any:
    """Like `rechunk`, but a loaded array is read in the new blocks instead of being read whole and cut."""
    origin = _origin(array)
    if origin is None:
        return array.rechunk(chunks)
    if isinstance(chunks, dict):  # The axes that it leaves out keep the blocks that they have now.
        chunks = tuple(chunks.get(axis, sizes) for axis, sizes in enumerate(array.chunks))
    return as_dask(origin[0], chunks, source_token=origin[1])


def _is_simple(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice | np.integer) or type(item) is int


def index_loaded(array: Any, key: Any) -> Any | None:
    """`array[key]` as a narrower read, or None where Dask must do the indexing."""
    origin = _origin(array)
    keys = key if isinstance(key, tuple) else (key,)
    listed = [item for item in keys if not _is_simple(item)]
    if (
        origin is None
        or len(listed) > 1
        or not all(isinstance(item, list | range | np.ndarray) for item in listed)
    ):
        return None
    view, source_token = origin
    plain = tuple(item for item in keys if item is not None)
    try:
        within = Selection.everything(array.shape).select(plain)
    except SelectionError:
        return None  # Dask either knows this kind of index, or has its own error for it.
    chunks = tuple(_cut(within.indices[axis], [0, *accumulate(array.chunks[axis])]) for axis in within.kept)
    result = as_dask(view.select(plain).narrowed(), chunks, source_token=source_token)
    if len(plain) == len(keys):
        return result
    spaced = (item if item is None or item is Ellipsis else slice(None) for item in keys if not _drops(item))
    return da.Array.__getitem__(result, tuple(spaced))


def _drops(item: Any) -> bool:
    return isinstance(item, int | np.integer) or (isinstance(item, np.ndarray) and not item.ndim)


class _EqualToBase(type):
    """xarray computes arrays together only if the set of their types has one member."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is da.Array

    def __hash__(cls) -> int:
        return hash(da.Array)


class FileArray(da.Array, metaclass=_EqualToBase):  # type: ignore[misc]
    """A Dask array whose indexing narrows what is read from the files.

    Dask's own optimiser reads whole blocks for lists, negative steps and chained slices.
    """

    def __getitem__(self, key: Any) -> Any:
        result = index_loaded(self, key)
        return super().__getitem__(key) if result is None else result
