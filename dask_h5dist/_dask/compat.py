"""Building blocks of our graphs, made of Dask's less public API."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.array.optimization import optimize
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArrayBlockwiseDep

from dask_h5dist._model.dtypes import DType
from dask_h5dist.errors import UnsupportedError

Chunks = tuple[tuple[int, ...], ...]
Recipes = Callable[[tuple[int, ...]], Any]


class _PerBlock(ArrayBlockwiseDep):  # type: ignore[misc]
    """An argument that differs by block, and is made only for the blocks that survive culling."""

    def __init__(self, chunks: Chunks, recipes: Recipes, name: str) -> None:
        super().__init__(chunks)
        self._recipes, self._name = recipes, name

    def __getitem__(self, position: tuple[int, ...]) -> Any:
        return self._recipes(position)

    def __dask_tokenize__(self) -> str:
        return self._name


class _Unwrapping:
    def __init__(self, func: Callable[..., Any]) -> None:
        self._func = func

    def __call__(self, recipe: Any, *blocks: Any) -> Any:
        return self._func(recipe.flat[0], *blocks)


def map_recipes(
    func: Callable[..., Any],
    recipes: Recipes,
    chunks: Chunks,
    dtype: DType,
    name: str,
    arrays: Sequence[Any] = (),
) -> Any:
    """A Dask array whose block at `position` is `func(recipes(position), *blocks of arrays)`.

    Each task carries its own recipe alone, and fuses with the elementwise work around it. The arrays'
    blocks are matched on their leading axes. A recipe must not be a tuple or list, which Dask would walk.
    """
    axes = tuple(range(len(chunks)))
    if da.array_expr_enabled():
        # The planner takes an expression with a fixed name as unchanged, and would not lower its inputs.
        arrays = [array.optimize() for array in arrays]
    others = [item for array in arrays for item in (array, axes[: array.ndim])]
    if axes and not da.array_expr_enabled():
        first = _PerBlock(chunks, recipes, name)
    else:
        grid = np.empty(tuple(map(len, chunks)), object)
        for position in np.ndindex(grid.shape):
            grid[position] = recipes(position)
        func, first = _Unwrapping(func), da.from_array(grid, chunks=1, name=f"recipes-{name}")
    return da.blockwise(
        func,
        axes,
        first,
        axes,
        *others,
        name=name,
        align_arrays=False,
        adjust_chunks=dict(zip(axes, chunks, strict=True)),
        dtype=dtype,
        meta=np.empty((0,) * len(axes), dtype),
    )


def block_keys(array: Any) -> list[Any]:
    """The keys of an array that is split on axis 0 only."""
    keys = array.__dask_keys__()
    for _ in range(array.ndim - 1):
        keys = [row[0] for row in keys]
    return list(keys)


class _AfterArrays(Delayed):  # type: ignore[misc]
    """Optimised as arrays are, so that reading, arithmetic and writing fuse, and shared work runs once."""

    __slots__ = ()
    __dask_optimize__ = staticmethod(optimize)


def lazy_result(key: str, tasks: Mapping[Any, Any], arrays: Sequence[Any] = ()) -> Any:
    """The task `key` as a Dask collection. `tasks` may refer to the blocks of `arrays`."""
    if arrays and not da.array_expr_enabled():
        return _AfterArrays(key, HighLevelGraph.from_collections(key, tasks, dependencies=arrays))
    graph = dict(tasks)
    for array in arrays:
        graph.update(array.__dask_graph__())
    return Delayed(key, graph)


def refuse_under_planning(what: str, remedy: str) -> None:
    """For what Dask's planner lacks. Its own errors there are bare, or come only when computing."""
    if da.array_expr_enabled():
        raise UnsupportedError(f"Dask cannot {what} with array.query-planning on; turn it off, or {remedy}.")


class Grid:
    """Where the blocks of an array lie."""

    def __init__(self, chunks: Chunks) -> None:
        self._edges = [list(accumulate(sizes, initial=0)) for sizes in chunks]

    def key(self, position: tuple[int, ...]) -> tuple[slice, ...]:
        return tuple(slice(*edges[n : n + 2]) for edges, n in zip(self._edges, position, strict=True))
