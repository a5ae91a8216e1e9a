"""Whether rows fit a column as they are: nothing is cast, rounded, unmasked or broadcast."""

from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.values import exact_cast, leaves_of, plain_array
from dask_h5dist._objects import datasets, strategies, tensors
from dask_h5dist._objects.nodes import text_attribute
from dask_h5dist.errors import ArgumentError, UnsupportedError


class NewRows(NamedTuple):
    """A NumPy or Dask array, and the attributes to give a column that is created from it."""

    array: Any
    strategy: str = "numpy"
    torch_dtype: str | None = None


def _keeps_value(item: Any, stacked: Array, what: str) -> bool:
    """Whether an item of a list keeps its value and type in `stacked`, the array made of that list."""
    if stacked.dtype.kind in "OSU":
        return stacked.dtype.kind != "S" or np.asarray(item).dtype.kind == "S"
    if hasattr(item, "dtype"):
        return bool(np.can_cast(plain_array(item, what).dtype, stacked.dtype, "equiv"))
    if isinstance(item, bool):
        return stacked.dtype.kind == "b"
    if not isinstance(item, int):
        return True
    return bool(stacked.dtype.type(item).item() == item)


def _from_list(rows: Any, dataset: "h5py.Dataset | None", what: str) -> Array:
    """Stack a list. Python numbers take the column's dtype, provided that the cast is exact."""
    array, leaves = plain_array(rows, what), list(leaves_of(rows))
    for item in leaves:
        if not _keeps_value(item, array, what):
            raise UnsupportedError(
                f"{what} mix types, so {item!r:.60} would be cast to {array.dtype}. Give them all one type."
            )
    if dataset is None or any(hasattr(item, "dtype") for item in leaves):
        return array
    dtype = datasets.dtype_of(dataset)
    if array.shape == (0,):
        return np.empty((0, *dataset.shape[1:]), dtype)
    same_kind = array.dtype.kind.replace("u", "i") == dtype.kind.replace("u", "i")
    return exact_cast(array, dtype, what) if same_kind and dtype.kind in "iufc" else array


def _check_fit(dataset: h5py.Dataset, rows: NewRows, what: str) -> None:
    shape, given = rows.array.shape, rows.array.dtype
    if shape[1:] != dataset.shape[1:]:
        raise ArgumentError(
            f"{what} have shape {shape}, but each row of the column has shape {dataset.shape[1:]}. "
            "Rows are never broadcast; stack them along a first axis."
        )
    dtype, torch_dtype = datasets.dtype_of(dataset), text_attribute(dataset, tensors.TORCH_DTYPE)
    # A string array is only as wide as its longest item, so a narrower one fits.
    is_text = given.kind == dtype.kind in "SU"
    if is_text and given.itemsize > dtype.itemsize:
        raise UnsupportedError(
            f"{what} have dtype {given}, but the column has the fixed width {dtype}. "
            "Begin a column of text with an array whose dtype is wide enough for every row."
        )
    if rows.torch_dtype != torch_dtype or not (is_text or np.can_cast(given, dtype, "equiv")):
        raise UnsupportedError(
            f"{what} have dtype {rows.torch_dtype or given}, but the column has {torch_dtype or dtype}. "
            "Rows are never cast; convert them yourself."
        )


def checked_rows(given: Any, dataset: "h5py.Dataset | None", what: str) -> NewRows:
    """The rows that were given for a column, which is None if it does not exist yet."""
    if tensors.is_tensor(given):
        array, torch_dtype = tensors.to_numpy(given)
        rows = NewRows(array, "torch", torch_dtype)
    elif getattr(strategies.for_value(given), "name", None) == "dask":
        rows = NewRows(given, "dask")
    elif isinstance(given, list | tuple):
        rows = NewRows(_from_list(given, dataset, what))
    else:
        rows = NewRows(plain_array(given, what))
    shape, dtype = rows.array.shape, rows.array.dtype
    if not shape or any(np.isnan(length) for length in shape):
        raise ArgumentError(f"{what} have shape {shape}. Give an array of known shape, even for one row.")
    if not datasets.is_storable(dtype):
        raise UnsupportedError(f"{what} have dtype {dtype}. Convert them to one of fixed size.")
    if dataset is not None:
        _check_fit(dataset, rows, what)
    return rows
