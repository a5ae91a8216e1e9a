"""Views as Dask arrays."""

import math
import re
from collections.abc import Iterable
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import dask
import dask.array as da
import dask.system
import dask.threaded
import numpy as np

from dask_h5dist._dask.block_sizes import cut, default_chunks, parse_blocks, usual_block_bytes
from dask_h5dist._dask.compat import ArraySubclass, BlockGrid, Chunks, Position, layer_names, map_recipes
from dask_h5dist._dask.run import resolve_scheduler
from dask_h5dist._hdf5.references import allow_pickling_references
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.selection import Selection
from dask_h5dist._read.reader import REMOTE_THREADS
from dask_h5dist._read.view import View
from dask_h5dist.errors import SelectionError

_PREFIX = "h5dist-load-"
_NAME_WITH_VERSION = re.compile(_PREFIX + "[0-9a-f]{32}([0-9a-f]{16})")
_WAVE_BLOCKS = 16  # Rows are reordered in memory in waves of this many times Dask's `array.chunk-size`.
_OBJECT_BYTES = 4096  # A cautious guess at a string or a ragged cell, which may be a whole document.
_WAVE_READS = 16  # Each read of a wave is split among as many tasks, so their number is kept small.


def versions_read(arrays: Iterable[Any]) -> frozenset[str]:
    """The versions of stores that these arrays would read, as far as their graphs show."""
    names = (name for array in arrays if isinstance(array, da.Array) for name in layer_names(array))
    return frozenset(match[1] for name in names if (match := _NAME_WITH_VERSION.match(str(name))))


def block_view(view: View, grid: BlockGrid, position: Position) -> View:
    return view.select(grid.key(position)).narrowed()


def _read_block(view: View) -> Array:
    if view.dtype.hasobject:
        allow_pickling_references()
    return view.read()


def _scattered_axis(view: View, chunks: Chunks) -> int | None:
    """An axis whose positions are in such an order that its blocks would decode the same chunks."""
    for axis, (kept, sizes) in enumerate(zip(view.selection.kept, chunks, strict=True)):
        index = view.selection.indices[kept]
        if isinstance(index, range) or len(sizes) < 2:
            continue
        steps = np.diff(index)
        if (steps >= 0).all() or (steps <= 0).all():
            continue
        # Without chunks, all that lies between two near positions is read.
        stored = index // (view.source.chunks[kept] if view.source.chunks else view.source.shape[kept])
        by_block = np.split(stored, list(accumulate(sizes[:-1])))
        if sum(len(np.unique(own)) for own in by_block) > len(np.unique(stored)):
            return axis
    return None


def _joined(sizes: tuple[int, ...], count: int) -> list[tuple[int, ...]]:
    return [sizes[low : low + count] for low in range(0, len(sizes), count)]


def _wave(view: View, chunks: Chunks, axis: int, source_token: str) -> Any:
    """A view that is read in the order of its files, and then put into its own."""
    if len(chunks[axis]) == 1:
        return as_dask(view, chunks, source_token=source_token)
    index, before = view.selection.indices[view.selection.kept[axis]], (slice(None),) * axis
    _, firsts, places = np.unique(index, return_index=True, return_inverse=True)
    ordered = view.select((*before, firsts))
    sizes = default_chunks(ordered)[axis]
    reads = tuple(map(sum, _joined(sizes, -(-len(sizes) // _WAVE_READS))))
    read = as_dask(ordered, (*chunks[:axis], reads, *chunks[axis + 1 :]), source_token=source_token)
    return da.Array.__getitem__(read, (*before, places)).rechunk(chunks, method="tasks")


def _reordered(view: View, chunks: Chunks, axis: int, source_token: str) -> Any:
    """Each wave decodes a chunk once. One wave for all would need memory for all."""
    others = math.prod(view.shape) // view.shape[axis]
    itemsize = max(view.dtype.itemsize, _OBJECT_BYTES if view.dtype.hasobject else 0)
    block_bytes = max(1, itemsize * others * max(chunks[axis]))
    groups = _joined(chunks[axis], max(1, _WAVE_BLOCKS * usual_block_bytes() // block_bytes))
    waves = []
    for sizes, span in zip(groups, pairwise(accumulate(map(sum, groups), initial=0)), strict=True):
        part = view.select((*(slice(None),) * axis, slice(*span)))
        waves.append(_wave(part, (*chunks[:axis], sizes, *chunks[axis + 1 :]), axis, source_token))
    return da.concatenate(waves, axis)


def _in_own_type(dtype: DType, _recipe: str, block: Array) -> Array:
    """Joining blocks changes their byte order, and drops the marks of h5py's types."""
    block = block.astype(dtype, copy=False)
    # An instance of StringDType owns the long strings of its array, so a view with another reads wild memory.
    return block if dtype.kind == "T" else block.view(dtype)


def as_dask(view: View, chunks: Any = None, *, source_token: str | None = None) -> Any:
    """A lazy array of a view: one task per block, unless its blocks would share many chunks."""
    parsed, source_token = parse_blocks(view, chunks), source_token or view.source_token()
    version = next((piece.spec.version for piece in view.source.pieces), None) or ""
    name = f"{_PREFIX}{view.token(f'{source_token} {parsed}')}{version}"
    axis = None if da.array_expr_enabled() or not all(view.shape) else _scattered_axis(view, parsed)
    if axis is None:
        array = map_recipes(
            _read_block, partial(block_view, view, BlockGrid(parsed)), parsed, view.dtype, name
        )
    else:
        mixed = _reordered(view, parsed, axis, source_token)
        array = map_recipes(partial(_in_own_type, view.dtype), str, parsed, view.dtype, name, [mixed])
    array = FileArray._adopt(array)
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


def _is_basic_index(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice | np.integer) or type(item) is int


def index_loaded(array: Any, key: Any) -> Any | None:
    """`array[key]` as a narrower read, or None where Dask must do the indexing."""
    origin = _origin(array)
    keys = key if isinstance(key, tuple) else (key,)
    listed = [item for item in keys if not _is_basic_index(item)]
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
        if any(isinstance(item, list | range) for item in listed):
            raise  # Dask would write out a range of any length before it refused it.
        return None  # Dask either knows this kind of index, or has its own error for it.
    is_all = all(
        isinstance(i, range) and i == range(n) for i, n in zip(within.indices, array.shape, strict=True)
    )
    if is_all and within.shape == array.shape and len(plain) == len(keys) and not listed:
        return array  # As in Dask.
    chunks = tuple(cut(within.indices[axis], [0, *accumulate(array.chunks[axis])]) for axis in within.kept)
    result = as_dask(view.select(plain).narrowed(), chunks, source_token=source_token)
    if len(plain) == len(keys):
        return result
    spaced = (
        item if item is None or item is Ellipsis else slice(None) for item in keys if not _drops_axis(item)
    )
    return da.Array.__getitem__(result, tuple(spaced))


def _drops_axis(item: Any) -> bool:
    return isinstance(item, int | np.integer) or (isinstance(item, np.ndarray) and not item.ndim)


class FileArray(ArraySubclass):
    """A Dask array whose indexing narrows what is read from the files.

    Dask's own optimiser reads whole blocks for lists, negative steps and chained slices.
    """

    def compute(self, **options: Any) -> Any:
        """Remote blocks mostly wait, and the result holds them all anyway, so many are read at once."""
        view, is_chosen = view_of(self), any(dask.config.get(key, None) for key in ("pool", "num_workers"))
        is_remote = view is not None and view.source.is_remote
        if is_remote and not is_chosen and resolve_scheduler(options.get("scheduler")) is dask.threaded.get:
            options = {"num_workers": max(REMOTE_THREADS, dask.system.CPU_COUNT), **options}
        return super().compute(**options)

    def __getitem__(self, key: Any) -> Any:
        result = index_loaded(self, key)
        return super().__getitem__(key) if result is None else result
