"""Refusing values that xarray would change: in packing them, or in writing them over a file's variable."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.attributes import PACKING, agree_on, fill_values, is_packed
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.values import exact_cast
from dask_h5dist._xarray.coder import Coder
from dask_h5dist.errors import ArgumentError


def _checked(block: Array, coder: Coder) -> Array:
    """Packing keeps the order of values, so the extremes decide."""
    if block.size:
        extremes = np.array([np.fmin.reduce(block, axis=None), np.fmax.reduce(block, axis=None)])
        coder.encode(extremes[extremes == extremes])
    return block


def _coder(name: Any, variable: xr.Variable, encoding: Mapping[str, Any]) -> Coder | None:
    """Without fill values, which are xarray's to apply."""
    dtype = np.dtype(encoding.get("dtype") or variable.dtype) if variable.dtype.kind in "iuf" else None
    attrs = {key: encoding[key] for key in (*PACKING, "_Unsigned") if encoding.get(key) is not None}
    if dtype is None or dtype.kind not in "iu" or (dtype == variable.dtype and not attrs):
        return None
    return Coder(repr(name), "<f8", dtype, attrs)


def with_checked_packing(dataset: xr.Dataset, encoding: Mapping[Any, Any]) -> xr.Dataset:
    """Values in memory are checked now, and lazy ones as they are computed."""
    checked = dataset.copy(deep=False)
    for name, variable in checked.variables.items():
        if (coder := _coder(name, variable, encoding.get(name, variable.encoding))) is None:
            continue
        data: Any = variable.data
        if is_lazy(data):
            variable.data = data.map_blocks(_checked, coder, dtype=data.dtype)
        else:
            _checked(np.asarray(data), coder)
    return checked


def _fitting(block: Array, name: str, dtype: DType, lost_fills: list[Any]) -> Array:
    if np.isin(block, lost_fills).any():
        raise ArgumentError(
            f"{name!r} marks its gaps with {lost_fills[0]}, and the file's variable keeps another "
            "_FillValue. Give it the encoding that it has in the file."
        )
    if dtype.kind in "iu" or (dtype.kind == "f" and block.dtype.kind != "f"):  # Only floats may round.
        exact_cast(block, dtype, f"{name!r}, which overwrites a variable of the file,")
    return block


def checked_for_overwriting(
    name: str, variable: xr.Variable, dims: tuple[str, ...], dtype: Any, attrs: Mapping[str, Any]
) -> Any:
    """The values of an encoded variable, for one of the file that has these `dims`, `dtype` and `attrs`.

    That keeps its axes, type and `_FillValue`, and the attributes that the new one lacks.
    """
    is_turned = variable.dims != dims and sorted(map(str, variable.dims)) == sorted(dims)
    data: Any = (variable.transpose(*dims) if is_turned else variable).data
    if variable.dtype.kind not in "iuf" or not isinstance(dtype, np.dtype):
        return data
    if is_packed(kept := {key: attrs[key] for key in PACKING if key in attrs and key not in variable.attrs}):
        raise ArgumentError(
            f"{name!r} is packed in the file, which would apply its {' and '.join(kept)} to the new values. "
            "Give it the encoding that it has in the file."
        )
    is_marked = agree_on("_FillValue", variable.attrs, attrs)
    own = [] if is_marked else fill_values({"_FillValue": variable.attrs.get("_FillValue")})
    marked = fill_values({"missing_value": variable.attrs.get("missing_value")})
    check = partial(_fitting, name=name, dtype=dtype, lost_fills=[fill for fill in own if fill not in marked])
    return data.map_blocks(check, dtype=data.dtype) if is_lazy(data) else check(np.asarray(data))
