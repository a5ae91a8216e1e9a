"""Values that are written to a region of a store or dataset, in the form in which it holds them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dask_h5dist._model.attributes import FILLS, is_packed, looks_decoded, packing_problem
from dask_h5dist._model.compatibility import Description
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.values import plain_array
from dask_h5dist._read.view import View
from dask_h5dist._store.metadata import description_of
from dask_h5dist.errors import ArgumentError


def as_stored(master: Master, key: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """xarray values become arrays, placed by name. Other values are taken to be as the store holds them."""
    result, stored = dict(values), None
    for name, value in values.items():
        dtype = master.manifest.schema.variables[master.variable_name(name)].dtype
        if is_labelled(value):
            stored = stored or description_of(master)
            result[name] = _placed(master, stored, name, key, value)
        elif dtype.kind in "iu" and holds_floats(value):
            stored = stored or description_of(master)
            refuse_floats(stored.attrs_of(name), dtype, f"{name!r} in {master.path}")
    return result


def is_labelled(value: Any) -> bool:
    return is_a(value, "xarray.DataArray", "xarray.Variable")


def refuse_floats(attrs: Mapping[str, Any], dtype: DType, what: str) -> None:
    if looks_decoded(attrs, dtype, {}, np.dtype(float)):
        raise ArgumentError(f"{what} is {packing_problem(attrs)}.")


def holds_floats(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return plain_array(value, "The value").dtype.kind == "f" and len(value) > 0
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
