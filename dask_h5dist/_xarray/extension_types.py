"""Variables of pandas' categorical and nullable types, which xarray's coders refuse, as NumPy's and back."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._model.dtypes import Array
from dask_h5dist._xarray.coder import Coder, split_gaps
from dask_h5dist.errors import UnsupportedError

_CODING_KEYS = ("dtype", "_FillValue", "missing_value", "scale_factor", "add_offset")


def is_extension_type(dtype: Any) -> bool:
    return isinstance(dtype, pd.CategoricalDtype) or hasattr(dtype, "numpy_dtype")


def unused_integer(present: Array, name: Hashable) -> Any:
    """The integer farthest from zero that does not occur."""
    limits, used = np.iinfo(present.dtype), set(np.unique(present).tolist())
    candidates = range(limits.min, limits.max + 1)
    for value in candidates if limits.min else reversed(candidates):
        if value not in used:
            return present.dtype.type(value)
    raise UnsupportedError(f"{name!r} leaves no value of {present.dtype} for its gaps; give it a wider type.")


def _as_numpy(variable: xr.Variable, name: Hashable, encoding: Mapping[str, Any]) -> xr.Variable:
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        times = pd.DatetimeIndex(variable.data).tz_convert(None).to_numpy()
        return xr.Variable(variable.dims, times, variable.attrs, variable.encoding)
    dense, gaps = split_gaps(pd.array(variable.data))
    values, attrs = dense[~gaps], dict(variable.attrs)
    if gaps.any():
        if values.dtype.kind not in "biu":
            fill = None  # NumPy makes NaN or NaT of it, and xarray an empty string.
        elif any(key in encoding or key in attrs for key in _CODING_KEYS):
            # The caller has said how gaps are coded, and xarray's coders know them as NaN.
            if values.astype(float).tolist() != values.tolist():
                raise UnsupportedError(
                    f"{name!r} has gaps, and integers too large to encode; drop its encoding."
                )
            values, fill = values.astype(float), np.nan
        else:
            values = values.astype("i1") if values.dtype.kind == "b" else values
            fill = attrs["_FillValue"] = unused_integer(values, name)
        filled = np.full(len(gaps), fill, values.dtype)
        filled[~gaps] = values
        values = filled
    return xr.Variable(variable.dims, values, attrs, variable.encoding)


def with_numpy_types(dataset: xr.Dataset, encoding: Mapping[Any, Any]) -> xr.Dataset:
    """Categories become their values, and times with a zone UTC.

    Integers stay exact, and get a `_FillValue` if they have gaps.
    """
    changed = {
        name: _as_numpy(variable, name, encoding.get(name, variable.encoding))
        for name, variable in dataset.variables.items()
        if is_extension_type(variable.dtype) or isinstance(variable.dtype, pd.DatetimeTZDtype)
    }
    if not changed:
        return dataset
    coords = {name: variable for name, variable in changed.items() if name in dataset.coords}
    data = {name: variable for name, variable in changed.items() if name not in coords}
    return dataset.assign_coords(coords).assign(data)


def describe_type(dtype: Any, what: str) -> dict[str, Any]:
    """A categorical or nullable type as JSON, from which `as_pandas` restores it."""
    is_categorical = isinstance(dtype, pd.CategoricalDtype)
    values = dtype.categories.to_numpy() if is_categorical else np.empty(0, dtype.numpy_dtype)
    is_text = values.dtype == object and all(type(value) is str for value in values)
    if not is_text and values.dtype.kind not in "biuf":
        raise UnsupportedError(
            f"{what} has the pandas dtype {dtype} of {getattr(dtype, 'categories', values).dtype}, which "
            "HDF5 cannot hold; convert it to numbers or strings with astype."
        )
    if not is_categorical:
        return {"dtype": str(dtype)}
    return {
        "dtype": str(dtype.categories.dtype),
        "categories": values.tolist(),
        "ordered": bool(dtype.ordered),
    }


def check_categories(values: Any, note: Mapping[str, Any], what: str) -> None:
    """An ordered type has no place for a new category."""
    if note.get("ordered") and (new := set(pd.Series(values).dropna()).difference(note["categories"])):
        raise UnsupportedError(
            f"{what} holds {new.pop()!r}, which is none of the store's ordered categories; replace the "
            "variable."
        )


def as_pandas(stored: Array, coder: Coder, note: Mapping[str, Any]) -> Any:
    """Values that were appended since may bring more categories, which come last."""
    gaps = coder.gaps(stored)
    present = pd.array(stored[~gaps].astype(bool) if coder.kind == "b" else stored[~gaps], note["dtype"])
    if "categories" in note:
        categories = pd.Index(note["categories"], dtype=note["dtype"])
        categories = categories.append(pd.Index(present).difference(categories))
        present = pd.Categorical(present, categories, note["ordered"])
    return present.take(np.where(gaps, -1, np.cumsum(~gaps) - 1), allow_fill=True)
