"""Indexing every leaf alike, so that the fields keep the same cells."""

import math
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from dask_h5dist._dask import aligned
from dask_h5dist._dask.aligned import Shape, comparable, in_blocks, is_unknown
from dask_h5dist._dask.compat import BlockGrid, map_recipes, refuse_under_planning
from dask_h5dist._dask.load import block_view, index_loaded, view_of
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.values import plain_array
from dask_h5dist._read.view import View
from dask_h5dist.errors import H5DistError, SelectionError, UnsupportedError
from dask_h5dist.structured._tree import Leaves


def index_array(array: Any, key: tuple[Any, ...]) -> Any:
    """`array[key]`, as a narrow read where the array is still in its file."""
    if not is_lazy(array):
        return array[(*key, ...)]  # With the ellipsis a lone cell stays an array.
    if (narrow := index_loaded(array, key)) is not None:
        return narrow
    if any(isinstance(item, np.ndarray) for item in key):
        refuse_under_planning(
            "index with a list or a NumPy mask", "index what open() gives, before other work"
        )
    return array[key]


def _parse(item: Any, shape: Shape) -> Any:
    if isinstance(item, range) and item:
        # Its ends are checked before it is written out, since it may have any length.
        farthest = max(item[0], item[-1], key=abs)
        if all(abs(farthest) > size for size in shape):
            raise SelectionError(f"Index {farthest} is out of range for a structure of shape {shape}.")
    if isinstance(item, list | tuple | range | np.ndarray):
        try:
            item = (
                plain_array(item, "The index") if isinstance(item, np.ndarray) or item else np.empty(0, int)
            )
        except UnsupportedError as error:
            raise SelectionError(f"Cannot index a structure with {shown(item)}. {error}") from None
    if isinstance(item, np.ndarray) or is_lazy(item):
        is_valid = item.dtype.kind in "iu" or (item.dtype == bool and item.ndim > 0)
    else:
        is_valid = isinstance(item, NoneType | EllipsisType | slice | np.integer) or type(item) is int
    if not is_valid:
        raise SelectionError(
            f"Cannot index a structure with {shown(item)}; expected names, integers, slices or a mask."
        )
    return int(item) if isinstance(item, np.ndarray) and not item.ndim else item


def _is_mask(item: Any) -> bool:
    return bool(getattr(item, "dtype", None) == np.dtype(bool))


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is Ellipsis else item.ndim if _is_mask(item) else 1


def _without_ellipsis(key: Any, shape: Shape) -> tuple[Any, ...]:
    """An ellipsis stands for axes of the structure, not for those that a field has beyond them."""
    items = [_parse(item, shape) for item in (key if isinstance(key, tuple) else (key,))]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    spare = len(shape) - sum(map(_axes_taken, items))
    if spare < 0 or len(ellipses) > 1:
        raise SelectionError(
            f"The index {shown(key)} has too many entries for a structure of shape {shape}; "
            "to index the further axes of a field, select the field first."
        )
    if ellipses:
        items[ellipses[0] : ellipses[0] + 1] = [slice(None)] * spare
    return tuple(items)


def index_leaves(leaves: Leaves, shape: Shape, key: Any) -> Leaves:
    try:
        items = _without_ellipsis(key, shape)
        if any(map(is_lazy, [*items, *leaves.values()])):
            return _index_lazy(leaves, shape, items)
        return {path: index_array(leaf, items) for path, leaf in leaves.items()}
    except (IndexError, ValueError, TypeError, NotImplementedError) as error:
        if isinstance(error, H5DistError):
            raise
        planning = " (Dask's array.query-planning limits indexing)" if da.array_expr_enabled() else ""
        raise SelectionError(
            f"Cannot index a structure of shape {shape} with {shown(key)}{planning}: {error}"
        ) from error


def _index_lazy(leaves: Leaves, shape: Shape, items: tuple[Any, ...]) -> Leaves:
    ndim, arrays = len(shape), list(leaves.values())
    only_first_axis = all(isinstance(item, slice) and item == slice(None) for item in items[1:])
    if items and only_first_axis and _is_mask(items[0]) and (is_lazy(items[0]) or items[0].ndim > 1):
        return _masked(leaves, shape, items[0])
    if any(map(is_lazy, items)) or not all(map(is_lazy, arrays)):
        # Lengths that are unknown must be the same block by block, and NumPy orders axes unlike Dask.
        chunks = aligned.common_chunks(arrays, ndim, range(ndim))
        leaves = {path: in_blocks(leaf, chunks) for path, leaf in leaves.items()}
    return {path: index_array(leaf, items) for path, leaf in leaves.items()}


def _masked(leaves: Leaves, shape: Shape, mask: Any) -> Leaves:
    if comparable(mask.shape) != comparable(shape[: mask.ndim]):
        advice = " Call compute_chunk_sizes()." if is_unknown((*mask.shape, *shape)) else ""
        raise SelectionError(f"The mask has shape {mask.shape}; expected {shape[: mask.ndim]}.{advice}")
    aligned.check_unknown_blocks({**leaves, "the mask": mask}, len(shape))
    # Only slabs of whole rows give the cells in NumPy's order.
    chunks = aligned.common_chunks(list(leaves.values()), len(shape), [0, *range(mask.ndim, len(shape))])
    counts: tuple[Any, ...] = (math.nan,) * len(chunks[0])
    if not is_lazy(mask):
        counts = tuple(int(part.sum()) for part in np.split(mask, np.cumsum(chunks[0][:-1], dtype=int)))
    mask = in_blocks(mask, chunks[: mask.ndim])
    return {path: _mask_leaf(in_blocks(leaf, chunks), mask, counts) for path, leaf in leaves.items()}


def _mask_leaf(leaf: Any, mask: Any, counts: tuple[Any, ...]) -> Any:
    chunks = (counts, *leaf.chunks[mask.ndim :])
    if (view := view_of(leaf)) is not None and mask.ndim == 1:
        name = f"h5dist-mask-{tokenize(leaf.name, mask.name)}"
        return map_recipes(
            _read_rows, partial(block_view, view, BlockGrid(leaf.chunks)), chunks, leaf.dtype, name, [mask]
        )
    axes = tuple(range(leaf.ndim))
    return da.blockwise(
        _take_cells,
        (0, *axes[mask.ndim :]),
        leaf,
        axes,
        mask,
        axes[: mask.ndim],
        token="h5dist-mask",
        align_arrays=False,
        adjust_chunks={0: counts},
        dtype=leaf.dtype,
        meta=np.empty((0,) * len(chunks), leaf.dtype),
    )


def _read_rows(view: View, mask: Array) -> Array:
    """Chunks without a chosen row are never read."""
    return view.select(mask).read()


def _take_cells(block: Any, mask: Any) -> Any:
    while isinstance(mask, list):  # Dask wraps a block once for each axis that the output lacks.
        block, mask = block[0], mask[0]
    return block[mask]
