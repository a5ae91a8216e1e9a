"""The graphs of a map or a reduction: a task for each block, and a tree that combines partial results."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from dask_h5dist._dask.aligned import Shape, each_block, extract, in_blocks, parse_axes
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist.errors import ArgumentError, UnsupportedError
from dask_h5dist.mapreduce._calls import SINGLE_ARRAY, BlockFunction, ResultSpec, Specs, result_specs
from dask_h5dist.mapreduce._inputs import Inputs
from dask_h5dist.structured import Structured
from dask_h5dist.structured._tree import check_lengths_known

_FAN_IN = 8


def _partials(nested: Any) -> Iterator[Array]:
    if isinstance(nested, list):
        for item in nested:
            yield from _partials(item)
    elif not isinstance(nested, EmptyPartial):
        yield nested


@dataclass(frozen=True, slots=True)
class EmptyPartial:
    """The partial result of an empty block. It is skipped, since not every operation has an identity."""

    shape: tuple[int, ...]


def _first(nested: Any) -> Any:
    return _first(nested[0]) if isinstance(nested, list) else nested


# No parameter is called `dtype`, since Dask would pass that keyword itself.
def _combine(op: Any, out_dtype: DType, nested: Any, computing_meta: bool = False, **_: Any) -> Any:
    if computing_meta:
        return np.empty(0, out_dtype)  # Dask's planner reshapes this to the axes that it needs.
    parts = list(_partials(nested))
    while len(parts) > 1:  # In pairs, so that rounding errors grow with the logarithm of their number.
        pairs = [np.asarray(op(a, b)) for a, b in zip(parts[::2], parts[1::2], strict=False)]
        keeps_dtype = out_dtype.hasobject or np.can_cast(pairs[0].dtype, out_dtype)
        if pairs[0].shape != parts[0].shape or not keeps_dtype:
            raise ArgumentError(
                f"op turned two partial results of shape {parts[0].shape} and dtype {out_dtype} into "
                f"{pairs[0].shape} and {pairs[0].dtype}; it must keep both."
            )
        parts = [*(pair.astype(out_dtype, copy=False) for pair in pairs), *parts[2 * len(pairs) :]]
    return parts[0] if parts else _first(nested)


def _finish(op: Any, out_dtype: DType, nested: Any, **_: Any) -> Any:
    result = _combine(op, out_dtype, nested)
    if isinstance(result, EmptyPartial):
        result = _reduce_empty(op, out_dtype, result.shape)
    # A single number is returned as a scalar, as by Dask's own sums.
    return result if out_dtype.hasobject else result[()]


def _reduce_empty(op: Any, out_dtype: DType, shape: tuple[int, ...]) -> Array:
    if not math.prod(shape):
        return np.empty(shape, out_dtype)
    if getattr(op, "identity", None) is None:
        raise ArgumentError(
            f"The arrays are empty, and {getattr(op, '__name__', op)} of nothing has no value."
        )
    return np.asarray(op.reduce(np.empty((0, *shape), out_dtype), axis=0), out_dtype)


def identity(block: Any, **_: Any) -> Any:
    return block


def _combine_partials(
    results: Any, path: str, chunks: Chunks, axes: tuple[int, ...], spec: ResultSpec, op: Any
) -> Any:
    """Combine the partial results over `axes` of the frame. They lack those axes from the start."""
    ones = tuple((1,) * len(sizes) if axis in axes else sizes for axis, sizes in enumerate(chunks))
    parts = extract(results, path, ones, spec.trailing_shape, spec.dtype)
    meta, finish = np.empty((0,) * (parts.ndim - len(axes)), spec.dtype), partial(_finish, op, spec.dtype)
    if not axes:
        return parts.map_blocks(finish, dtype=spec.dtype, meta=meta)
    return da.reduction(
        parts,
        identity,
        finish,
        combine=partial(_combine, op, spec.dtype),
        axis=axes,
        # `meta` gives the result its type. Older Dask sums an empty array of this one, and dates have no sum.
        dtype=np.int64 if spec.dtype.kind == "M" else spec.dtype,
        split_every=_FAN_IN,
        concatenate=False,
        name="h5dist-reduce",
        meta=meta,
    )


def _map_blocks(task: Callable[..., Any], label: str, inputs: Inputs, chunks: Chunks) -> Any:
    arrays = [in_blocks(array, chunks) for array in inputs.arrays]
    token = tokenize(task, chunks, [array.name for array in arrays])
    return each_block(task, arrays, chunks, f"h5dist-{label}-{token}")


def _array_or_structure(arrays: dict[str, Any], ndim: int) -> Any:
    """One array, or a structure. It has `ndim` axes unless its fields agree on more."""
    if SINGLE_ARRAY in arrays:
        return arrays[SINGLE_ARRAY]
    rests = {array.shape[ndim:] for array in arrays.values()}
    return Structured._of(arrays, ndim + (len(rests.pop()) if len(rests) == 1 else 0))


def _map_block(call: BlockFunction, specs: Specs, expected: Array, *blocks: Any) -> dict[str, Array]:
    shape = call.block_shape(expected, blocks)
    if not math.prod(shape):
        return {path: np.empty((*shape, *spec.trailing_shape), spec.dtype) for path, spec in specs.items()}
    return call.check_results(call(blocks), specs, shape)


def map_graph(call: BlockFunction, inputs: Inputs, meta: Any) -> Any:
    check_lengths_known(inputs.arrays, "join mapped blocks")
    chunks = inputs.blocks()
    specs = result_specs(call, inputs, chunks, meta, keeps_frame=True)
    results = _map_blocks(partial(_map_block, call, specs), "map", inputs, chunks)
    arrays = {
        path: extract(results, path, chunks, spec.trailing_shape, spec.dtype) for path, spec in specs.items()
    }
    return _array_or_structure(arrays, len(chunks))


def _check_ufunc(op: Any) -> None:
    if not isinstance(op, np.ufunc) or (op.nin, op.nout, op.signature) != (2, 1, None):
        raise ArgumentError(
            f"op is {op!r:.80}; expected a ufunc of two arguments, such as np.add or np.maximum."
        )


def _reduced_dtype(op: Any, given: DType, dtype: Any, path: str) -> DType:
    try:
        found: DType = op.reduce(np.zeros(1, given), dtype=dtype, keepdims=True).dtype
    except (TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{op.__name__} cannot reduce {f'{path!r}, of ' if path else ''}dtype {given}: {error}"
        ) from error
    return found


def _is_reorderable(op: Any, dtype: DType) -> bool:
    """Whether the order of the operands is free. NumPy reduces over two axes at once only then."""
    try:
        op.reduce(np.zeros((1, 1), dtype), axis=(0, 1))
    except (TypeError, ValueError):
        return False
    return True


def _without(shape: Shape, axes: tuple[int, ...] | None, start: int = 0) -> Shape:
    return () if axes is None else tuple(size for axis, size in enumerate(shape, start) if axis not in axes)


@dataclass(frozen=True, slots=True, eq=False)
class _ReduceBlock:
    call: BlockFunction
    specs: Specs
    op: Any
    axes: tuple[int, ...] | None
    dtype: Any

    def __call__(self, expected: Array, *blocks: Any) -> dict[str, Any]:
        shape = self.call.block_shape(expected, blocks)
        if not math.prod(shape):
            shapes = {path: (*shape, *spec.trailing_shape) for path, spec in self.specs.items()}
            return {path: EmptyPartial(_without(full, self.axes)) for path, full in shapes.items()}
        results = self.call.check_results(self.call(blocks), self.specs, None if self.axes is None else shape)
        return {path: self._reduce(values) for path, values in results.items()}

    def _reduce(self, values: Array) -> Any:
        shape = _without(values.shape, self.axes)
        if not values.size:
            return EmptyPartial(shape)
        values = values if values.ndim or self.axes is not None else values[None]
        return np.asarray(self.op.reduce(values, self.axes, self.dtype, keepdims=True)).reshape(shape)


def reduce_graph(
    call: BlockFunction, inputs: Inputs, meta: Any, op: Any, axis: Any, dtype: Any = None
) -> Any:
    _check_ufunc(op)
    chunks = inputs.blocks()
    ndim = len(chunks)
    specs = result_specs(call, inputs, chunks, meta, keeps_frame=axis is not None)
    dtypes = {path: _reduced_dtype(op, spec.dtype, dtype, path) for path, spec in specs.items()}
    rank = min(len(spec.trailing_shape) for spec in specs.values()) + ndim
    axes = None if axis is None else parse_axes(axis, rank, "axis")
    split = tuple(n for n in range(ndim) if axes is None or n in axes)
    if not all(_is_reorderable(op, each) for each in dtypes.values()):
        if (max(array.ndim for array in inputs.arrays) if axes is None else len(axes)) > 1:
            raise ArgumentError(
                f"The result of {op.__name__} depends on the order; give it one axis to reduce."
            )
        inputs = replace(inputs, axes=tuple(n for n in inputs.axes if n not in split))
        chunks = inputs.blocks(f", since {op.__name__} depends on the order and needs its axis whole")
    results = _map_blocks(_ReduceBlock(call, specs, op, axes, dtype), "partial", inputs, chunks)
    arrays = {}
    for path, spec in specs.items():
        reduced = ResultSpec(dtypes[path], _without(spec.trailing_shape, axes, ndim))
        arrays[path] = _combine_partials(results, path, chunks, split, reduced, op)
    return _array_or_structure(arrays, ndim - len(split))


def _accumulate_block(
    call: BlockFunction,
    specs: Specs,
    dtypes: Mapping[str, DType],
    expected: Array,
    *blocks: Any,
) -> dict[str, Any]:
    if not math.prod(call.block_shape(expected, blocks)):
        return {path: EmptyPartial(spec.trailing_shape) for path, spec in specs.items()}
    results = call.check_results(call(blocks), specs, ())
    # A copy, since a view would keep its whole block in memory.
    return {path: part.astype(dtypes[path]) for path, part in results.items()}


def accumulate_graph(call: BlockFunction, inputs: Inputs, meta: Any, op: Any) -> Any:
    if isinstance(op, np.ufunc) or not callable(op):
        _check_ufunc(op)
    chunks = inputs.blocks()
    specs = result_specs(call, inputs, chunks, meta, keeps_frame=False)
    dtypes = {path: spec.dtype for path, spec in specs.items()}
    if isinstance(op, np.ufunc):
        # As in NumPy's own reductions, sums of small integers and of booleans are widened.
        dtypes = {path: _reduced_dtype(op, each, None, path) for path, each in dtypes.items()}
        if not all(_is_reorderable(op, each) for each in dtypes.values()):
            raise ArgumentError(
                f"The result of {op.__name__} would depend on how the arrays are cut; "
                "expected an op whose order is free, such as np.add or np.maximum."
            )
    results = _map_blocks(partial(_accumulate_block, call, specs, dtypes), "partial", inputs, chunks)
    every = tuple(range(len(chunks)))
    arrays = {
        p: _combine_partials(results, p, chunks, every, ResultSpec(dtypes[p], spec.trailing_shape), op)
        for p, spec in specs.items()
    }
    return _array_or_structure(arrays, 0)
