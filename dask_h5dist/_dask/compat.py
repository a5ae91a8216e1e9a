"""All that the package uses of Dask's private or undocumented API.

`tests/core/test_dask_internals.py` has a test for each use, which fails when Dask changes it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import dask.array as da
import numpy as np
from dask.array.optimization import optimize
from dask.core import flatten
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.layers import ArrayBlockwiseDep

from dask_h5dist._model.dtypes import DType
from dask_h5dist.errors import UnsupportedError

Chunks = tuple[tuple[int, ...], ...]
Position = tuple[int, ...]  # Of a block in its array.
Recipes = Callable[[Position], Any]  # Gives the argument that tells a block's task what to do.


def meta_of(array: da.Array) -> Any:
    """An empty array of the type of this array's blocks."""
    return array._meta


def is_from_memory(array: da.Array) -> bool:
    """Whether the graph is one layer of ready tasks, as for `da.from_array` of a NumPy array."""
    if da.array_expr_enabled():
        return False
    layers = list(getattr(array.dask, "layers", {}).values())
    return len(layers) == 1 and isinstance(layers[0], MaterializedLayer)


def layer_names(array: da.Array) -> list[Any]:
    """The names of the arrays that this one is made from. Query planning hides them."""
    return [] if da.array_expr_enabled() else list(getattr(array.dask, "layers", ()))


def elemwise(*args: Any, **options: Any) -> da.Array:
    return (da.elemwise if da.array_expr_enabled() else da.core.elemwise)(*args, **options)


def optimize_arrays(graph: Any, keys: Any, **options: Any) -> Any:
    """`__dask_optimize__` for a collection that is made of arrays."""
    return graph if da.array_expr_enabled() else optimize(graph, keys, **options)


class _EqualToArray(type):
    """xarray computes arrays together only if the set of their types has one member."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is da.Array

    def __hash__(cls) -> int:
        return hash(da.Array)


class ArraySubclass(da.Array, metaclass=_EqualToArray):  # type: ignore[misc]
    """The base of a subclass of Dask's array that xarray takes for `da.Array` itself."""

    @classmethod
    def _adopt(cls, array: da.Array) -> da.Array:
        """The same array as an instance of this class. Query planning allows none, and leaves it as it is."""
        return (
            array if da.array_expr_enabled() else cls(array.dask, array.name, array.chunks, meta=array._meta)
        )


class _PerBlock(ArrayBlockwiseDep):  # type: ignore[misc]
    """An argument that differs by block, and is made only for the blocks that survive culling."""

    def __init__(self, chunks: Chunks, recipes: Recipes, name: str) -> None:
        super().__init__(chunks)
        self._recipes, self._name = recipes, name

    def __getitem__(self, position: Position) -> Any:
        return self._recipes(position)

    def __dask_tokenize__(self) -> str:
        return self._name


def _call_with_recipe(func: Callable[..., Any], recipe_block: Any, *blocks: Any) -> Any:
    return func(recipe_block.flat[0], *blocks)


def map_recipes(
    func: Callable[..., Any],
    recipes: Recipes,
    chunks: Chunks,
    dtype: DType,
    name: str,
    arrays: Sequence[da.Array] = (),
    array_axes: Sequence[tuple[int, ...]] | None = None,
) -> da.Array:
    """A Dask array whose block at `position` is `func(recipes(position), *blocks of arrays)`.

    Each task carries its own recipe alone, and fuses with the elementwise work around it. The arrays'
    blocks are matched on their leading axes, or on `array_axes`. A recipe must not be a tuple or list, which
    Dask would walk.
    """
    axes = tuple(range(len(chunks)))
    if da.array_expr_enabled():
        # The planner takes an expression with a fixed name as unchanged, and would not lower its inputs.
        arrays = [array.optimize() for array in arrays]
    matched = array_axes or [axes[: array.ndim] for array in arrays]
    others = [item for pair in zip(arrays, matched, strict=True) for item in pair]
    if axes and not da.array_expr_enabled():
        first = _PerBlock(chunks, recipes, name)
    else:
        grid = np.empty(tuple(map(len, chunks)), object)
        for position in np.ndindex(grid.shape):
            grid[position] = recipes(position)
        func, first = partial(_call_with_recipe, func), da.from_array(grid, chunks=1, name=f"recipes-{name}")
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


def block_keys(array: da.Array) -> list[Any]:
    """The keys of all blocks, in C order."""
    return list(flatten(array.__dask_keys__()))


class _OptimizedAsArray(Delayed):  # type: ignore[misc]
    """Optimised as arrays are, so that reading, arithmetic and writing fuse, and shared work runs once."""

    __slots__ = ()
    __dask_optimize__ = staticmethod(optimize)


def lazy_result(key: str, tasks: Mapping[Any, Any], arrays: Sequence[da.Array] = ()) -> Delayed:
    """The task `key` as a Dask collection. `tasks` may refer to the blocks of `arrays`."""
    if arrays and not da.array_expr_enabled():
        return _OptimizedAsArray(key, HighLevelGraph.from_collections(key, tasks, dependencies=arrays))
    graph = dict(tasks)
    for array in arrays:
        graph.update(array.__dask_graph__())
    return Delayed(key, graph)


def refuse_under_planning(what: str, remedy: str) -> None:
    """For what Dask's planner lacks. Its own errors there are bare, or come only when computing."""
    if da.array_expr_enabled():
        raise UnsupportedError(f"Dask cannot {what} with array.query-planning on; turn it off, or {remedy}.")


class BlockGrid:
    """Where the blocks of an array lie."""

    def __init__(self, chunks: Chunks) -> None:
        self._edges = [list(accumulate(sizes, initial=0)) for sizes in chunks]

    def key(self, position: Position) -> tuple[slice, ...]:
        return tuple(slice(*edges[n : n + 2]) for edges, n in zip(self._edges, position, strict=True))
