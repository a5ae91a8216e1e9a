"""The tasks of a map or a reduction, one for each block."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from dask.base import tokenize

from dask_h5dist._dask.aligned import Shape, each_block, extract, in_blocks, parse_axes
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist.errors import ArgumentError, UnsupportedError
from dask_h5dist.mapreduce._calls import LONE, Call, Form, result_forms
from dask_h5dist.mapreduce._combining import Nothing, combined
from dask_h5dist.mapreduce._inputs import Inputs
from dask_h5dist.structured import Structured
from dask_h5dist.structured._tree import check_lengths_known


def _run(task: Callable[..., Any], label: str, inputs: Inputs, chunks: Chunks) -> Any:
    arrays = [in_blocks(array, chunks) for array in inputs.arrays]
    return each_block(
        task, arrays, chunks, f"h5dist-{label}-{tokenize(task, chunks, [a.name for a in arrays])}"
    )


def _gathered(arrays: dict[str, Any], ndim: int) -> Any:
    """One array, or a structure. It has `ndim` axes unless its fields agree on more."""
    if LONE in arrays:
        return arrays[LONE]
    rests = {array.shape[ndim:] for array in arrays.values()}
    return Structured._of(arrays, ndim + (len(rests.pop()) if len(rests) == 1 else 0))


def _map_block(call: Call, forms: Mapping[str, Form], expected: Array, *blocks: Any) -> dict[str, Array]:
    shape = call.block_shape(expected, blocks)
    if not math.prod(shape):
        return {path: np.empty((*shape, *form.beyond), form.dtype) for path, form in forms.items()}
    return call.conform(call(blocks), forms, shape)


def mapped(call: Call, inputs: Inputs, meta: Any) -> Any:
    check_lengths_known(inputs.arrays, "join mapped blocks")
    chunks = inputs.blocks()
    forms = result_forms(call, inputs, chunks, meta, keeps_frame=True)
    results = _run(partial(_map_block, call, forms), "map", inputs, chunks)
    arrays = {path: extract(results, path, chunks, form.beyond, form.dtype) for path, form in forms.items()}
    return _gathered(arrays, len(chunks))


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
    call: Call
    forms: Mapping[str, Form]
    op: Any
    axes: tuple[int, ...] | None
    dtype: Any

    def __call__(self, expected: Array, *blocks: Any) -> dict[str, Any]:
        shape = self.call.block_shape(expected, blocks)
        if not math.prod(shape):
            return {p: Nothing(_without((*shape, *f.beyond), self.axes)) for p, f in self.forms.items()}
        results = self.call.conform(self.call(blocks), self.forms, None if self.axes is None else shape)
        return {path: self._reduce(values) for path, values in results.items()}

    def _reduce(self, values: Array) -> Any:
        shape = _without(values.shape, self.axes)
        if not values.size:
            return Nothing(shape)
        values = values if values.ndim or self.axes is not None else values[None]
        return np.asarray(self.op.reduce(values, self.axes, self.dtype, keepdims=True)).reshape(shape)


def reduced(call: Call, inputs: Inputs, meta: Any, op: Any, axis: Any, dtype: Any = None) -> Any:
    _check_ufunc(op)
    chunks = inputs.blocks()
    ndim = len(chunks)
    forms = result_forms(call, inputs, chunks, meta, keeps_frame=axis is not None)
    kinds = {path: _reduced_dtype(op, form.dtype, dtype, path) for path, form in forms.items()}
    rank = min(len(form.beyond) for form in forms.values()) + ndim
    axes = None if axis is None else parse_axes(axis, rank, "axis")
    split = tuple(n for n in range(ndim) if axes is None or n in axes)
    if not all(_is_reorderable(op, kind) for kind in kinds.values()):
        if (max(array.ndim for array in inputs.arrays) if axes is None else len(axes)) > 1:
            raise ArgumentError(
                f"The result of {op.__name__} depends on the order; give it one axis to reduce."
            )
        inputs = replace(inputs, axes=tuple(n for n in inputs.axes if n not in split))
        chunks = inputs.blocks(f", since {op.__name__} depends on the order and needs its axis whole")
    results = _run(_ReduceBlock(call, forms, op, axes, dtype), "partial", inputs, chunks)
    arrays = {
        path: combined(results, path, chunks, split, Form(kinds[path], _without(form.beyond, axes, ndim)), op)
        for path, form in forms.items()
    }
    return _gathered(arrays, ndim - len(split))


def _accumulate_block(
    call: Call, forms: Mapping[str, Form], kinds: Mapping[str, DType], expected: Array, *blocks: Any
) -> dict[str, Any]:
    if not math.prod(call.block_shape(expected, blocks)):
        return {path: Nothing(form.beyond) for path, form in forms.items()}
    # A copy, since a view would keep its whole block in memory.
    return {path: part.astype(kinds[path]) for path, part in call.conform(call(blocks), forms, ()).items()}


def accumulated(call: Call, inputs: Inputs, meta: Any, op: Any) -> Any:
    if isinstance(op, np.ufunc) or not callable(op):
        _check_ufunc(op)
    chunks = inputs.blocks()
    forms = result_forms(call, inputs, chunks, meta, keeps_frame=False)
    kinds = {path: form.dtype for path, form in forms.items()}
    if isinstance(op, np.ufunc):
        # As in NumPy's own reductions, sums of small integers and of booleans are widened.
        kinds = {path: _reduced_dtype(op, kind, None, path) for path, kind in kinds.items()}
        if not all(_is_reorderable(op, kind) for kind in kinds.values()):
            raise ArgumentError(
                f"The result of {op.__name__} would depend on how the arrays are cut; "
                "expected an op whose order is free, such as np.add or np.maximum."
            )
    results = _run(partial(_accumulate_block, call, forms, kinds), "partial", inputs, chunks)
    every = tuple(range(len(chunks)))
    arrays = {
        p: combined(results, p, chunks, every, Form(kinds[p], form.beyond), op) for p, form in forms.items()
    }
    return _gathered(arrays, 0)
