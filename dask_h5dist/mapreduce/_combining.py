"""The tree that combines the partial results of blocks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dask_h5dist._dask.aligned import extract
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist.errors import ArgumentError
from dask_h5dist.mapreduce._calls import ResultSpec

_FAN_IN = 8


def _partials(nested: Any) -> Iterator[Array]:
    if isinstance(nested, list):
        for item in nested:
            yield from _partials(item)
    elif not isinstance(nested, EmptyPartial):
        yield nested


@dataclass(frozen=True, slots=True)
class EmptyPartial:
    """The partial result of an empty block. Not every operation has an identity to stand for it."""

    shape: tuple[int, ...]


def _first(nested: Any) -> Any:
    return _first(nested[0]) if isinstance(nested, list) else nested


def _combine(op: Any, dtype: DType, nested: Any, computing_meta: bool = False, **_: Any) -> Any:
    if computing_meta:
        return np.empty(0, dtype)  # Dask's planner reshapes this to the axes that it needs.
    parts = list(_partials(nested))
    while len(parts) > 1:  # In pairs, so that rounding errors grow with the logarithm of their number.
        pairs = [np.asarray(op(a, b)) for a, b in zip(parts[::2], parts[1::2], strict=False)]
        if pairs[0].shape != parts[0].shape or not (dtype.hasobject or np.can_cast(pairs[0].dtype, dtype)):
            raise ArgumentError(
                f"op turned two partial results of shape {parts[0].shape} and dtype {dtype} into "
                f"{pairs[0].shape} and {pairs[0].dtype}; it must keep both."
            )
        parts = [*(pair.astype(dtype, copy=False) for pair in pairs), *parts[2 * len(pairs) :]]
    return parts[0] if parts else _first(nested)


def _finish(op: Any, dtype: DType, nested: Any, **_: Any) -> Any:
    result = _combine(op, dtype, nested)
    if isinstance(result, EmptyPartial):
        result = _reduce_empty(op, dtype, result.shape)
    return result if dtype.hasobject else result[()]  # A lone number is a scalar, as from Dask's own sums.


def _reduce_empty(op: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    if getattr(op, "identity", None) is None:
        raise ArgumentError(
            f"The arrays are empty, and {getattr(op, '__name__', op)} of nothing has no value."
        )
    return np.asarray(op.reduce(np.empty((0, *shape), dtype), axis=0), dtype)


def _unchanged(block: Any, **_: Any) -> Any:
    return block


def combine_partials(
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
        _unchanged,
        finish,
        combine=partial(_combine, op, spec.dtype),
        axis=axes,
        dtype=spec.dtype,
        split_every=_FAN_IN,
        concatenate=False,
        name="h5dist-reduce",
        meta=meta,
    )
