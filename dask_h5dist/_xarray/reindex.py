"""Taking rows of an xarray object where some are absent, without changing any type."""

from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import is_dask_collection

from dask_h5dist._dask.compat import meta_of, refuse_under_planning
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array, DType, blank
from dask_h5dist._model.values import parse_fillvalue
from dask_h5dist.errors import UnsupportedError


def row_index(rows: Array, source: Any) -> slice | Array:
    """Consecutive rows as a slice, which copies nothing and which Dask passes on to any reader."""
    if (np.diff(rows) != 1).any():
        if is_dask_collection(source):
            refuse_under_planning("take a list of rows", "call load() first")
        return rows
    return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0)


def _fill_value(dtype: DType, value: Any) -> Array:
    if (given := parse_fillvalue(value, dtype)) is not None:
        return given
    if dtype.kind in "fcmM":
        return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)
    return blank(dtype)


def _fill_gaps(block: Array, present: Array, fill: Array) -> Array:
    return np.where(present, block, fill).astype(block.dtype, copy=False)


def _take(variable: xr.Variable, dim: str, rows: Array, value: Any, name: Any) -> xr.Variable:
    present = rows >= 0
    if present.all():
        return variable.to_base_variable().isel({dim: row_index(rows, variable)})
    if not isinstance(variable.dtype, np.dtype):
        raise UnsupportedError(f"{name!r} has the pandas dtype {variable.dtype}; convert it with astype.")
    fill, axis = _fill_value(variable.dtype, value), variable.dims.index(dim)
    shape = tuple(len(rows) if own == dim else size for own, size in variable.sizes.items())
    data: Any
    if not present.any():
        lazy = variable.chunks is not None
        chunks = {axis: "auto" if not fill.dtype.hasobject else -1}
        data = da.broadcast_to(fill, shape).rechunk(chunks) if lazy else np.full(shape, fill, fill.dtype)
    else:
        # A gap first takes the row before it, so that no extra row is read.
        before = np.maximum.accumulate(np.where(present, np.arange(len(rows)), present.argmax()))
        data = variable.to_base_variable().isel({dim: row_index(rows[before], variable)}).data
        mask = present.reshape([-1 if other == axis else 1 for other in range(len(shape))])
        if is_lazy(data):
            blocks = da.from_array(mask, [sizes if n == axis else 1 for n, sizes in enumerate(data.chunks)])
            data = da.map_blocks(_fill_gaps, data, blocks, fill=fill, dtype=data.dtype, meta=meta_of(data))
        else:
            data = _fill_gaps(data, mask, fill)
    return xr.Variable(variable.dims, data, variable.attrs)


def take_rows(dataset: xr.Dataset, dim: str, rows: Array, fills: Mapping[Any, Any], ids: Any) -> xr.Dataset:
    """These rows, with a fill value where the row is -1.

    The coordinate `ids` is left out, and other indexes along `dim` become plain coordinates.
    """
    along = {name: variable for name, variable in dataset.variables.items() if dim in variable.dims}
    stacked = isinstance(dataset.xindexes.get(dim), xr.indexes.PandasMultiIndex)
    taken = {
        name: _take(variable, dim, rows, fills.get(name), name)
        for name, variable in along.items()
        if name != ids and not (stacked and name == dim)
    }
    coords = xr.Coordinates({name: v for name, v in taken.items() if name in dataset.coords}, indexes={})
    result = dataset.drop_vars(along).assign_coords(coords)
    data = {name: taken.get(name, dataset.variables[name]) for name in dataset.data_vars}
    return result.drop_vars(list(result.data_vars)).assign(data)
