"""The public functions."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, overload

import dask.array as da

from dask_h5dist._dask.aligned import parse_axes
from dask_h5dist._dask.memory import limit_in_bytes
from dask_h5dist.errors import ArgumentError
from dask_h5dist.mapreduce._calls import BlockFunction
from dask_h5dist.mapreduce._inputs import Inputs
from dask_h5dist.mapreduce._tasks import accumulate_graph, identity, map_graph, reduce_graph
from dask_h5dist.structured import Structured
from dask_h5dist.structured._indexing import index_array
from dask_h5dist.structured._tree import as_leaf, noting_field

Axes: TypeAlias = int | Sequence[int]
MemoryLimit: TypeAlias = int | float | str
LazyResult: TypeAlias = "da.Array | Structured"


@overload
def map(func: Callable[..., Any], array: Any, /, *arrays: Any, **kwargs: Any) -> LazyResult: ...
@overload
def map(func: Callable[..., Any], /, **kwargs: Any) -> Callable[..., LazyResult]: ...
@overload
def map(func: None = None, /, **kwargs: Any) -> Callable[[Callable[..., Any]], Callable[..., LazyResult]]: ...


def map(
    func: Callable[..., Any] | None = None,
    /,
    *arrays: Any,
    memory_limit: MemoryLimit = 0.25,
    distaxes: Axes | str = "all",
    meta: Any = None,
    **kwargs: Any,
) -> Any:
    """Apply a function to matching blocks of arrays, lazily. Without arrays it is a decorator.

    Parameters
    ----------
    func : callable
        It gets a block of each array, as a NumPy array or a structure of them. It returns an array or a
        dictionary of arrays, which start with the block's axes up to the last of the `distaxes`.
    *arrays : Dask arrays, NumPy arrays or structures
        Of one shape. Their blocks need not match.
    memory_limit : int, str or float
        The most that the blocks of one call may take together: a size such as "2GB", or a fraction of the
        least memory that a worker thread has. Arrays that are still in their files are read in such pieces.
    distaxes : int, sequence of int, or "all"
        The axes that may be split; `func` gets the others whole. Past the last one named, the arrays may
        differ in shape.
    meta : dtype, array, or dictionary of them, optional
        What `func` returns. By default it is called once on a few ones to find out.
    **kwargs
        Passed to `func`.

    Returns
    -------
    dask.array.Array or Structured

    Examples
    --------
    >>> from dask_h5dist import mapreduce
    >>> mapreduce.map(np.hypot, da.full(3, 3.0, chunks=2), np.full(3, 4.0)).compute()
    array([5., 5., 5.])
    >>> @mapreduce.map(distaxes=0)
    ... def brightness(frames, gain):
    ...     return gain * frames.sum(axis=(1, 2))
    >>> brightness(da.ones((2, 4, 4), chunks=2), gain=2).compute()
    array([32., 32.])
    """
    settings = {"memory_limit": memory_limit, "distaxes": distaxes, "meta": meta, **kwargs}
    if arrays:
        inputs = Inputs.parse(arrays, distaxes, memory_limit)
        return map_graph(BlockFunction.of(func, kwargs, inputs), inputs, meta)
    if func is None:
        return functools.partial(map, **settings)
    if not callable(func):
        raise ArgumentError(f"func is {func!r:.80}; expected a function of blocks, and then the arrays.")

    @functools.wraps(func)
    def over_blocks(first: Any, /, *others: Any, **overrides: Any) -> Any:
        return map(func, first, *others, **{**settings, **overrides})

    return over_blocks


def reduce(
    array: Any, op: Any, axis: Axes | None = None, *, dtype: Any = None, memory_limit: MemoryLimit = 0.25
) -> LazyResult:
    """Reduce an array with a ufunc, lazily and as a tree. A structure is reduced field by field.

    Parameters
    ----------
    array : Dask array, NumPy array or structure
    op : numpy.ufunc
        Any of two arguments. One that depends on the order, such as ``np.subtract``, gets its axis whole.
    axis : int or sequence of int, optional
        By default all.
    dtype : dtype, optional
        The type to work in, as for ``op.reduce``.
    memory_limit : int, str or float
        As for `map`.

    Returns
    -------
    dask.array.Array or Structured

    Examples
    --------
    >>> h5d.mapreduce.reduce(da.arange(6, chunks=2).reshape(2, 3), np.maximum, axis=1).compute()
    array([2, 5])
    """
    if isinstance(array, Structured):
        axes = None if axis is None else parse_axes(axis, array.ndim, "axis")
        limit, leaves = limit_in_bytes(memory_limit), {}
        for path, leaf in array.leaves.items():
            with noting_field(path):
                leaves[path] = reduce(leaf, op, axes, dtype=dtype, memory_limit=limit)
        return Structured._of(leaves, 0 if axes is None else array.ndim - len(axes))
    array = as_leaf(array, "The array")
    inputs = Inputs.parse([array], "all", memory_limit)
    return reduce_graph(BlockFunction.of(identity, {}, inputs), inputs, array.dtype, op, axis, dtype)


def map_reduce(
    func: Callable[..., Any],
    op: Any,
    /,
    *arrays: Any,
    axis: Axes | None = None,
    memory_limit: MemoryLimit = 0.25,
    distaxes: Axes | str = "all",
    meta: Any = None,
    **kwargs: Any,
) -> LazyResult:
    """`map` and then `reduce`, with each block read, mapped and reduced in one task.

    Parameters
    ----------
    func, *arrays, memory_limit, distaxes, meta, **kwargs
        As for `map`. Without `axis`, the result of `func` may have any shape.
    op, axis
        As for `reduce`.

    Returns
    -------
    dask.array.Array or Structured

    Examples
    --------
    >>> E = h5d.structured.Structured({"x": da.ones((4, 2), chunks=2), "y": da.full((4, 2), 2.0)})
    >>> h5d.mapreduce.map_reduce(lambda e: e.x**2 + e.y**2, np.add, E, axis=0).compute()
    array([20., 20.])
    """
    inputs = Inputs.parse(arrays, distaxes, memory_limit)
    return reduce_graph(BlockFunction.of(func, kwargs, inputs), inputs, meta, op, axis)


def accumulate(
    func: Callable[..., Any],
    op: Callable[[Any, Any], Any],
    /,
    *arrays: Any,
    memory_limit: MemoryLimit = 0.25,
    distaxes: Axes | str = "all",
    meta: Any = None,
    **kwargs: Any,
) -> LazyResult:
    """Turn each block into a partial result of fixed shape, such as a histogram, and combine those.

    Parameters
    ----------
    func : callable
        It gets a block of each array, never an empty one. It returns an array or a dictionary of arrays,
        of the same shape for every block.
    op : callable
        It combines two partial results into a new one, in whichever order: ``np.add``, for example.
    *arrays, memory_limit, distaxes, meta, **kwargs
        As for `map`. An array given as `meta` has the shape of a partial result.

    Returns
    -------
    dask.array.Array or Structured

    Examples
    --------
    >>> h5d.mapreduce.accumulate(np.bincount, np.add, da.arange(10, chunks=3) % 4, minlength=4).compute()
    array([3, 3, 2, 2])
    """
    inputs = Inputs.parse(arrays, distaxes, memory_limit)
    return accumulate_graph(BlockFunction.of(func, kwargs, inputs), inputs, meta, op)


def fragments(
    *arrays: Any, offset: bool = False, memory_limit: MemoryLimit = 0.25, distaxes: Axes | str = "all"
) -> Iterator[tuple[Any, ...]]:
    """Cut arrays into matching slabs that together fit in memory. Nothing is read until one is computed.

    Parameters
    ----------
    *arrays, memory_limit, distaxes
        As for `map`. Axis 0 is cut first, at multiples of the stored chunks.
    offset : bool
        Whether to add the index of the slab's first cell.

    Yields
    ------
    tuple
        A slab of each array, of the array's own kind, and then the offset if it was asked for.

    Examples
    --------
    >>> for slab, start in h5d.mapreduce.fragments(da.zeros((5, 10)), offset=True, memory_limit=240):
    ...     print(slab.shape, start)
    (3, 10) (0, 0)
    (2, 10) (3, 0)
    """
    inputs = Inputs.parse(arrays, distaxes, memory_limit)
    spans = [
        [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        for sizes in inputs.slabs()
    ]

    def cut(key: tuple[slice, ...]) -> tuple[Any, ...]:
        slabs = inputs.arguments.regroup([index_array(array, key) for array in inputs.arrays])
        return (*slabs, tuple(span.start for span in key)) if offset else tuple(slabs)

    return (cut(key) for key in itertools.product(*spans))
