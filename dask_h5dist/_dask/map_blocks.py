"""The graph of every write of arrays: a task for each block, and then one step that finishes the job."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from dask_h5dist._dask.compat import Grid, Position, block_keys, map_recipes
from dask_h5dist._dask.load import reblock
from dask_h5dist._dask.run import run_then
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import new_id

_Destination = TypeVar("_Destination")
_Written = TypeVar("_Written")
BlockSizes = Sequence[Sequence[int | None]]  # For each leading axis. None stands for an unknown length.


@dataclass(frozen=True, slots=True, eq=False)
class _Recipe:
    """All that one task carries."""

    destination: Any
    in_memory: dict[str, Array]  # Its blocks of the NumPy arrays.


def _write_block(
    write: Callable[..., Any], lazy_names: tuple[str, ...], recipe: _Recipe, *blocks: Any
) -> Any:
    return write(recipe.destination, {**recipe.in_memory, **dict(zip(lazy_names, blocks, strict=True))})


def _reblocked(array: da.Array, sizes: BlockSizes) -> da.Array:
    chunks: dict[int, Any] = {axis: -1 for axis in range(len(sizes), array.ndim) if array.numblocks[axis] > 1}
    for axis, wanted in enumerate(sizes):
        if None not in wanted and tuple(array.chunks[axis]) != tuple(wanted):
            chunks[axis] = tuple(wanted)
    return reblock(array, chunks) if chunks else array


def map_blocks_then(
    label: str,
    write: Callable[[_Destination, dict[str, Any]], _Written],
    finish: Callable[[list[_Written]], Any],
    *,
    arrays: Mapping[str, Any],
    sizes: BlockSizes,
    destinations: Mapping[Position, _Destination],
    compute: bool = True,
    progress: bool | None,
    scheduler: Any,
) -> Any:
    """Call `write(destination, blocks by name)` in a task for each destination, then `finish(results)`.

    The Dask or NumPy `arrays` are cut into blocks of `sizes` on their leading axes only.
    Blocks without a destination are not computed. `run_then` says where `finish` runs, and what is returned.
    """
    if not destinations:
        return run_then(label, finish, [], compute=compute, progress=progress, scheduler=scheduler)
    lazy = {name: _reblocked(array, sizes) for name, array in arrays.items() if is_lazy(array)}
    trailing = max((array.ndim - len(sizes) for array in lazy.values()), default=0)
    grid, recipes = Grid(tuple(tuple(size or 0 for size in axis) for axis in sizes)), {}
    for position, destination in destinations.items():
        key = (*grid.key(position), ...)
        in_memory = {name: array[key] for name, array in arrays.items() if name not in lazy}
        recipes[position + (0,) * trailing] = _Recipe(destination, in_memory)
    results = map_recipes(
        partial(_write_block, write, tuple(lazy)),
        recipes.get,
        tuple((1,) * len(axis) for axis in sizes) + ((1,),) * trailing,
        np.dtype(object),
        f"h5dist-{label}-{new_id()}",
        list(lazy.values()),
    )
    keys = dict(zip(np.ndindex(results.numblocks), block_keys(results), strict=True))
    wanted = [keys[position] for position in recipes]
    return run_then(
        label, finish, wanted, arrays=[results], compute=compute, progress=progress, scheduler=scheduler
    )
