"""Calling the user's function on one block, and checking what it gives."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from dask.base import is_dask_collection
from dask.utils import funcname

from dask_h5dist._dask.aligned import Shape
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._dask.table import flatten
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.values import plain_array
from dask_h5dist.errors import ArgumentError, H5DistError, UnsupportedError
from dask_h5dist.mapreduce._inputs import Arguments, Inputs
from dask_h5dist.structured import Structured
from dask_h5dist.structured._tree import check_paths

SINGLE_ARRAY = ""  # The path of a result that is one array.


class ResultSpec(NamedTuple):
    """The dtype of a result, and its shape after the axes that the inputs share."""

    dtype: DType
    trailing_shape: Shape


Specs = Mapping[str, ResultSpec]  # By the path of each result.


def _read_only(block: Any) -> Array:
    view: Array = plain_array(block, "A block").view()
    view.flags.writeable = False
    return view


def _by_path(result: Any) -> dict[str, Any]:
    if not isinstance(result, Mapping | Structured):
        return {SINGLE_ARRAY: result}
    pairs = []
    for path, value in flatten(result if isinstance(result, Mapping) else result.leaves):
        is_tree = isinstance(value, Structured)
        pairs += [(f"{path}/{inner}", a) for inner, a in value.leaves.items()] if is_tree else [(path, value)]
    check_paths([path for path, _ in pairs])
    return dict(pairs)


@dataclass(frozen=True, slots=True, eq=False)
class BlockFunction:
    """The user's function with its keyword arguments, as every task of one operation calls it."""

    func: Callable[..., Any]
    options: Mapping[str, Any]
    arguments: Arguments
    bytes_per_cell: int
    limit: int

    @classmethod
    def of(cls, func: Any, options: Mapping[str, Any], inputs: Inputs) -> Self:
        if not callable(func):
            raise ArgumentError(f"func is {func!r:.80}; expected a function of blocks.")
        if lazy := [name for name, value in options.items() if is_dask_collection(value)]:
            raise ArgumentError(
                f"The keyword arguments {lazy} are lazy, and every task would compute them anew; "
                "compute them first, or pass them among the arrays."
            )
        return cls(func, options, inputs.arguments, inputs.bytes_per_cell, inputs.limit)

    @property
    def name(self) -> str:
        return str(funcname(self.func))

    def block_shape(self, expected: Array, blocks: Sequence[Any]) -> tuple[int, ...]:
        """The shape of the blocks' shared axes. Lengths unknown to the graph are checked here."""
        shapes = [np.shape(block)[: len(expected)] for block in blocks]
        if len(set(shapes)) > 1:
            raise ArgumentError(
                f"The arrays differ in length: their blocks have the shapes {shapes}. "
                "Select them all with one mask on a structure."
            )
        if (size := self.bytes_per_cell * math.prod(shapes[0])) > self.limit:
            raise ArgumentError(
                f"A block whose length was unknown takes {size:,} bytes, and memory_limit comes to "
                f"{self.limit:,}; call compute_chunk_sizes() first, so that it can be cut."
            )
        return tuple(shapes[0])

    def __call__(self, blocks: Sequence[Any]) -> dict[str, Array]:
        try:
            result = self.func(*self.arguments.regroup(map(_read_only, blocks)), **self.options)
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            # Other tasks may share the blocks, so a function that writes to them gets copies.
            result = self.func(*self.arguments.regroup(map(np.array, blocks)), **self.options)
        results = _by_path(result)
        for value in results.values():
            if value is None or isinstance(value, tuple | np.ma.MaskedArray) or is_dask_collection(value):
                raise UnsupportedError(
                    f"{self.name} returned {'None' if value is None else f'a {type(value).__name__}'}; "
                    "expected a NumPy array or a dictionary of them. Changes to its arguments are not kept."
                )
        return {path: plain_array(value, f"The result of {self.name}") for path, value in results.items()}

    def check_results(
        self, results: Mapping[str, Array], specs: Specs, frame: Shape | None
    ) -> dict[str, Array]:
        """The results in the types that the graph promises. With `frame` None, any shape will do."""
        if set(results) != set(specs):
            raise ArgumentError(f"{self.name} returned the fields {list(results)}; expected {list(specs)}.")
        for path, (dtype, trailing_shape) in specs.items():
            found, what = results[path], f"{self.name} returned {f'{path!r} with ' if path else ''}"
            if frame is not None and found.shape != (*frame, *trailing_shape):
                raise ArgumentError(
                    f"{what}shape {found.shape}; expected {(*frame, *trailing_shape)}. Apart from the axes "
                    "of the block that it keeps, the shape of a result must not depend on the block."
                )
            if not np.can_cast(found.dtype, dtype):
                raise ArgumentError(
                    f"{what}dtype {found.dtype}, which does not fit the expected {dtype}; pass meta=."
                )
        return {path: results[path].astype(spec.dtype, copy=False) for path, spec in specs.items()}


def _from_meta(meta: Any, frame: int) -> Specs:
    specs = {}
    for path, example in _by_path(meta).items():
        try:
            if isinstance(example, np.ndarray | np.generic):
                specs[path] = ResultSpec(example.dtype, example.shape[frame:])
            else:
                specs[path] = ResultSpec(np.dtype(example), ())
        except (TypeError, ValueError):
            raise ArgumentError(
                f"meta={meta!r:.80}; expected a dtype, an array like a result, or a dictionary of them."
            ) from None
    return specs


def _sample_shape(inputs: Inputs, chunks: Chunks) -> tuple[int, ...]:
    """Like a block, but only two cells long where blocks may have any length."""
    shape = []
    for axis, sizes in enumerate(chunks):
        size = 2 if math.isnan(sizes[0]) else max(sizes)
        free = axis in inputs.axes and (axis == 0 or len(sizes) > 1)
        shape.append(min(max(size, 1), 2) if free else size)
    return tuple(shape)


def result_specs(
    call: BlockFunction, inputs: Inputs, chunks: Chunks, meta: Any, *, keeps_frame: bool
) -> Specs:
    """What the function returns, from `meta` or else from a trial on a few ones."""
    ndim = len(chunks)
    if meta is not None:
        return _from_meta(meta, ndim if keeps_frame else 0)
    shape = _sample_shape(inputs, chunks)
    samples = [
        (np.zeros if array.dtype.kind in "VM" else np.ones)((*shape, *array.shape[ndim:]), array.dtype)
        for array in inputs.arrays
    ]
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            results = call(samples)
    except H5DistError:
        raise
    except Exception as error:
        raise ArgumentError(
            f"{call.name} was tried on ones of shape {shape} to learn what it returns, and raised "
            f"{error!r}. If it needs real data, describe its result with meta=, for example meta='f8'."
        ) from error
    for result in results.values():
        if keeps_frame and result.shape[:ndim] != shape:
            raise ArgumentError(
                f"{call.name} turned a block of shape {shape} into {result.shape}, but must keep the "
                "axes that are split. Name those with distaxes=, or use accumulate() for a fixed shape."
            )
    return {path: ResultSpec(a.dtype, a.shape[ndim if keeps_frame else 0 :]) for path, a in results.items()}
