"""Refusing values that xarray's coders would wrap around, in packing them or casting them to integers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.attributes import PACKING
from dask_h5dist._model.dtypes import Array
from dask_h5dist._xarray.coder import Coder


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
