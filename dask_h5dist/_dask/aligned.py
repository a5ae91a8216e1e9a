"""Arrays that share their leading axes, cut into the same blocks.

The shared axes are the *frame*. Whatever axes an array has beyond them are whole in every block.
"""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import dask.array as da
import numpy as np

from dask_h5dist._dask.block_sizes import block_shape, usual_block_bytes
from dask_h5dist._dask.compat import Chunks, Position, map_recipes
from dask_h5dist._dask.load import reblock, view_of
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array, DType, memory_itemsize
from dask_h5dist.errors import ArgumentError

Shape: TypeAlias = tuple[Any, ...]  # An unknown length is NaN.


def is_unknown(shape: Iterable[Any]) -> bool:
    return any(map(math.isnan, shape))


def comparable(shape: Shape) -> Shape:
    """A shape that equals another with the same unknown lengths."""
    return tuple(None if math.isnan(size) else size for size in shape)


def parse_axes(axes: Any, ndim: int, what: str) -> tuple[int, ...]:
    """One axis or several, counted from the front and in order."""
    try:
        given = list(axes) if np.iterable(axes) else [axes]
        numbers = [operator.index(axis) for axis in given if not isinstance(axis, bool)]
    except TypeError:
        given, numbers = [axes], []
    found = {axis % ndim for axis in numbers if -ndim <= axis < ndim}
    if len(found) < len(given):
        raise ArgumentError(f"{what}={axes!r}; expected an axis, or several distinct ones, out of {ndim}.")
    return tuple(sorted(found))


def parse_distaxes(distaxes: Any, ndim: int) -> tuple[int, ...]:
    is_all = isinstance(distaxes, str) and distaxes == "all"
    return tuple(range(ndim)) if is_all else parse_axes(distaxes, ndim, "distaxes")


def cell_bytes(array: Any, ndim: int) -> int:
    """What an array holds for each cell of a frame of `ndim` axes."""
    itemsize = memory_itemsize(array.dtype)
    return int(itemsize * math.prod(array.shape[ndim:]))


def stored_grain(arrays: Iterable[Any], ndim: int) -> tuple[int, ...]:
    """The block shape whose multiples decode no stored chunk twice, as far as the arrays agree on one."""
    grain = [1] * ndim
    for array in arrays:
        view = view_of(array)
        if view is not None and view.source.chunks:
            stored = [view.source.chunks[axis] for axis in view.selection.kept]
            grain = list(map(max, grain, stored))
    return tuple(grain)


def fit(chunks: Chunks, grain: Shape, axes: Collection[int], cell: int, limit: int) -> Chunks:
    """Cut blocks on `axes`, the first ones first, until they hold at most `limit` bytes or cannot shrink."""
    largest = tuple(max(sizes) for sizes in chunks)
    if cell * math.prod(largest) <= limit:
        return chunks
    unit = [min(grain[axis], size) if axis in axes else size for axis, size in enumerate(largest)]
    for axis in sorted(axes):
        room = max(1, limit // (cell * math.prod(unit) // unit[axis]))
        unit[axis] = math.ceil(unit[axis] / math.ceil(unit[axis] / room))
    steps = block_shape(largest, tuple(unit), cell, limit)
    return tuple(
        tuple(min(step, size - start) for size in sizes for start in range(0, size, step))
        for sizes, step in zip(chunks, steps, strict=True)
    )


def common_chunks(
    arrays: Sequence[Any], ndim: int, axes: Collection[int], limit: int | None = None
) -> Chunks:
    """Blocks for the frame, split on `axes` only. Following the largest array moves the least data."""
    shape = arrays[0].shape[:ndim]
    cell = sum(cell_bytes(array, ndim) for array in arrays)
    lazy = [array for array in arrays if is_lazy(array)]
    leader = max(lazy, key=partial(cell_bytes, ndim=ndim), default=None)
    own = tuple((size,) for size in shape) if leader is None else leader.chunks[:ndim]
    if is_unknown(shape):
        if any(len(own[a]) > 1 and math.isnan(shape[a]) for a in range(ndim) if a not in axes):
            raise ArgumentError(
                f"Blocks of unknown length cannot be joined in shape {shape}; call compute_chunk_sizes()."
            )
        return tuple(own[a] if a in axes or len(own[a]) == 1 else (shape[a],) for a in range(ndim))
    # Blocks that we make up, by joining or from NumPy arrays, should not fill all the room there is.
    room = usual_block_bytes()
    if leader is not None:
        room = max(room, len(arrays) * math.prod(map(max, leader.chunks)) * cell_bytes(leader, leader.ndim))
    chunks = tuple(own[axis] if axis in axes else (size,) for axis, size in enumerate(shape))
    return fit(chunks, stored_grain(arrays, ndim), axes, cell, min(room, limit or room))


def in_blocks(array: Any, chunks: Chunks) -> Any:
    """A Dask array with these blocks on the frame. One that is still in its file is read in them."""
    wanted = (*chunks, *((size,) for size in array.shape[len(chunks) :]))
    if not is_lazy(array):
        # A random name, since hashing the data takes longer than most work on it.
        return da.from_array(array, chunks=wanted, name=False)
    if list(map(comparable, wanted)) == list(map(comparable, array.chunks)):
        return array
    if not is_unknown(array.shape):
        return reblock(array, wanted)
    return array.rechunk({axis: sizes for axis, sizes in enumerate(wanted) if not is_unknown(sizes)})


def check_unknown_blocks(arrays: Mapping[str, Any], ndim: int) -> None:
    """Arrays of unknown length can only be matched block by block."""
    counts = {
        name: [count for count, size in zip(a.numblocks, a.shape[:ndim], strict=False) if math.isnan(size)]
        for name, a in arrays.items()
        if is_unknown(a.shape[:ndim])
    }
    if len(set(map(tuple, counts.values()))) > 1 or any(is_unknown(a.shape[ndim:]) for a in arrays.values()):
        raise ArgumentError(
            f"{list(arrays)} cannot be matched, since their lengths are unknown; select them all with one "
            "mask on a structure, or call compute_chunk_sizes()."
        )


def _shape_at(chunks: Chunks, position: Position) -> Array:
    return np.array([sizes[n] for sizes, n in zip(chunks, position, strict=False)], float)


def each_block(func: Callable[..., Any], arrays: Sequence[Any], chunks: Chunks, name: str) -> Any:
    """One task for each block of the frame, which reads the arrays and gives `func(shape, *blocks)`.

    `shape` is what the block should have. The results may be anything; `extract` makes arrays of them.
    """
    rank = max(array.ndim for array in arrays)
    grid = (*((1,) * len(sizes) for sizes in chunks), *[(1,)] * (rank - len(chunks)))
    blocks = [in_blocks(array, chunks) for array in arrays]
    return map_recipes(func, partial(_shape_at, chunks), grid, np.dtype(object), name, blocks)


def _item(key: str, results: Any) -> Any:
    while isinstance(results, list):  # Dask wraps a block once for each axis that the output lacks.
        results = results[0]
    return results[key]


def extract(results: Any, key: str, chunks: Chunks, beyond: Shape, dtype: DType) -> Any:
    """The array of `result[key]` over `each_block`. Its shape past the frame is `beyond`."""
    frame = tuple(range(len(chunks)))
    added = {results.ndim + axis: size for axis, size in enumerate(beyond)}
    return da.blockwise(
        partial(_item, key),
        (*frame, *added),
        results,
        tuple(range(results.ndim)),
        token="h5dist-result",
        align_arrays=False,
        new_axes=added,
        adjust_chunks=dict(zip(frame, chunks, strict=True)),
        dtype=dtype,
        meta=np.empty((0,) * (len(frame) + len(added)), dtype),
    )
