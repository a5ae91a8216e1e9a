"""Values that are written to a region of a store, in the form in which it holds them."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dask_h5dist._format.attributes import FILLS, is_packed, looks_decoded, packing_problem
from dask_h5dist._format.compare import Description
from dask_h5dist._format.dtypes import Array
from dask_h5dist._format.master import Master
from dask_h5dist._format.selection import Selection
from dask_h5dist._graphs.view import View
from dask_h5dist._storage.annex import description_of
from dask_h5dist.errors import ArgumentError


def as_stored(master: Master, key: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """xarray values become arrays, placed by name. Other values are taken to be as the store holds them."""
    xarray, schema = sys.modules.get("xarray"), master.manifest.schema
    result, stored = dict(values), None
    for name, value in values.items():
        dtype = schema.variables[master.variable_name(name)].dtype
        if xarray and isinstance(value, xarray.DataArray | xarray.Variable):
            stored = stored or description_of(master)
            result[name] = _placed(master, stored, name, key, value)
        elif dtype.kind in "iu" and _holds_floats(value):
            stored = stored or description_of(master)
            if looks_decoded(attrs := stored.attrs_of(name), dtype, {}, np.dtype(float)):
                raise ArgumentError(f"{name!r} in {master.path} is {packing_problem(attrs)}.")
    return result


def _holds_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_floats, value))
    return isinstance(value, float) or getattr(getattr(value, "dtype", None), "kind", "") == "f"


def _labels(master: Master, dim: str, key: Any) -> Array | None:
    schema = master.manifest.schema
    if not (schema.ids if dim == schema.dim else dim in schema.statics):
        return None
    return View.of(master.source(dim), key).read()


def _placed(master: Master, stored: Description, name: str, key: Any, value: Any) -> Any:
    from dask_h5dist._xarray.placing import Destination, placed

    variable, own = stored.schema.variables[name], stored.attrs.get(name, {})
    destination = Destination(
        f"{name!r} in {master.path}",
        (stored.schema.dim, *variable.dims),
        variable.dtype,
        stored.attrs_of(name),
        partial(_labels, master),
        decodable=is_packed(own) or bool(own.keys() & set(FILLS)),
        zoned=stored.has_times(name),
    )
    return placed(
        value, destination, Selection.everything((master.manifest.rows, *variable.shape)).select(key)
    )
