"""Variables of pandas' categorical and nullable types, which xarray's coders refuse, as NumPy's."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import UnsupportedError

_CODING_KEYS = ("dtype", "_FillValue", "missing_value", "scale_factor", "add_offset")


def _unused_value(present: Array, name: Hashable) -> Any:
    """The integer farthest from zero that does not occur."""
    limits, used = np.iinfo(present.dtype), set(np.unique(present).tolist())
    candidates = range(limits.min, limits.max + 1)
    for value in candidates if limits.min else reversed(candidates):
        if value not in used:
            return present.dtype.type(value)
    raise UnsupportedError(f"{name!r} leaves no value of {present.dtype} for its gaps; give it a wider type.")


def _as_numpy(variable: xr.Variable, name: Hashable, encoding: Mapping[str, Any]) -> xr.Variable:
    series = pd.Series(variable.to_index_variable().to_index())
    gaps, attrs = series.isna().to_numpy(), dict(variable.attrs)
    present = series.dropna()
    if isinstance(series.dtype, pd.CategoricalDtype):
        present = present.astype(series.dtype.categories.dtype)
    values = present.to_numpy()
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
            fill = attrs["_FillValue"] = _unused_value(values, name)
        filled = np.full(len(gaps), fill, values.dtype)
        filled[~gaps] = values
        values = filled
    return xr.Variable(variable.dims, values, attrs, variable.encoding)


def with_numpy_types(dataset: xr.Dataset, encoding: Mapping[Any, Any]) -> xr.Dataset:
    """Categories become their values. Integers stay exact, and get a `_FillValue` if they have gaps."""
    changed = {
        name: _as_numpy(variable, name, encoding.get(name, variable.encoding))
        for name, variable in dataset.variables.items()
        if isinstance(variable.dtype, pd.CategoricalDtype) or hasattr(variable.dtype, "numpy_dtype")
    }
    if not changed:
        return dataset
    coords = {name: variable for name, variable in changed.items() if name in dataset.coords}
    data = {name: variable for name, variable in changed.items() if name not in coords}
    return dataset.assign_coords(coords).assign(data)
