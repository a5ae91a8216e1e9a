"""The graph of every write of arrays: a task for each block, and then one step that finishes the job."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar, cast

import dask.array as da
import numpy as np

from dask_h5dist._dask.compat import BlockGrid, Position, block_keys, map_recipes
from dask_h5dist._dask.load import reblock
from dask_h5dist._dask.run import run_then
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import new_id

_Written = TypeVar("_Written")
BlockSizes = Sequence[Sequence[int | None]]  # For each axis of a grid. None stands for an unknown length.


@dataclass(frozen=True, slots=True, eq=False)
class _Recipe:
    """All that one task carries."""

    destination: Any
    in_memory: dict[str, Array]  # Its blocks of the NumPy arrays.


def _write_block(
    write: Callable[..., Any], lazy_names: tuple[str, ...], recipe: _Recipe, *blocks: Any
) -> Any:
    return write(recipe.destination, {**recipe.in_memory, **dict(zip(lazy_names, blocks, strict=True))})


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """Dask or NumPy arrays that are cut on one grid, and the destination of each block that is wanted."""

    arrays: Mapping[str, Any]
    sizes: BlockSizes
    destinations: Mapping[Position, Any]
    # The axis of an array that each axis of the grid cuts, if not its leading ones. It may lack the later
    # axes.
    axes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def bound_to(self, write: Callable[..., Any]) -> Self:
        """With destinations that call `write` themselves, so that one graph can mix kinds of blocks."""
        return replace(self, destinations={at: partial(write, own) for at, own in self.destinations.items()})

    def cut_axes(self, name: str) -> tuple[int, ...]:
        return self.axes.get(name, tuple(range(min(len(self.sizes), self.arrays[name].ndim))))


def _reblocked(array: da.Array, sizes: BlockSizes, axes: tuple[int, ...]) -> da.Array:
    chunks: dict[int, Any] = {
        axis: -1 for axis, n in enumerate(array.numblocks) if n > 1 and axis not in axes
    }
    for axis, wanted in zip(axes, sizes, strict=False):
        if None not in wanted and tuple(array.chunks[axis]) != tuple(wanted):
            chunks[axis] = tuple(wanted)
    return reblock(array, chunks) if chunks else array


def _cut(array: Array, key: tuple[slice, ...], axes: tuple[int, ...]) -> Array:
    by_axis = dict(zip(axes, key, strict=False))
    whole_key: Any = (*(by_axis.get(axis, slice(None)) for axis in range(array.ndim)), ...)
    return cast(Array, array[whole_key])


def _grid_axes(ndim: int, axes: tuple[int, ...], grid_ndim: int) -> tuple[int, ...]:
    """The axis of the tasks' array for each axis of an input. Those that are not cut follow the grid's."""
    trailing = itertools.count(grid_ndim)
    return tuple(axes.index(axis) if axis in axes else next(trailing) for axis in range(ndim))


def _tasks(label: str, write: Callable[..., Any], blocks: Blocks) -> tuple[da.Array, list[Any]]:
    """An array with a task for each block, and the keys of those that have a destination."""
    arrays, sizes = blocks.arrays, blocks.sizes
    axes = {name: blocks.cut_axes(name) for name in arrays}
    lazy = {name: _reblocked(array, sizes, axes[name]) for name, array in arrays.items() if is_lazy(array)}
    trailing = max((array.ndim - len(axes[name]) for name, array in lazy.items()), default=0)
    grid, recipes = BlockGrid(tuple(tuple(size or 0 for size in axis) for axis in sizes)), {}
    for position, destination in blocks.destinations.items():
        key = grid.key(position)
        in_memory = {name: _cut(array, key, axes[name]) for name, array in arrays.items() if name not in lazy}
        recipes[position + (0,) * trailing] = _Recipe(destination, in_memory)
    results = map_recipes(
        partial(_write_block, write, tuple(lazy)),
        recipes.get,
        tuple((1,) * len(axis) for axis in sizes) + ((1,),) * trailing,
        np.dtype(object),
        f"h5dist-{label}-{new_id()}",
        list(lazy.values()),
        [_grid_axes(array.ndim, axes[name], len(sizes)) for name, array in lazy.items()],
    )
    keys = dict(zip(np.ndindex(results.numblocks), block_keys(results), strict=True))
    return results, [keys[position] for position in recipes]


def map_blocks_then(
    label: str,
    write: Callable[[Any, dict[str, Any]], _Written],
    finish: Callable[[list[_Written]], Any],
    grids: Sequence[Blocks],
    *,
    compute: bool = True,
    progress: bool | None,
    scheduler: Any,
) -> Any:
    """Call `write(destination, blocks by name)` in a task for each destination, then `finish(results)`.

    Blocks without a destination are not computed. `run_then` says where `finish` runs, and what is returned.
    """
    parts = [_tasks(label, write, blocks) for blocks in grids if blocks.destinations]
    keys, arrays = [key for _, own in parts for key in own], [array for array, _ in parts]
    return run_then(
        label, finish, keys, arrays=arrays, compute=compute, progress=progress, scheduler=scheduler
    )
