"""Values that are written to a region of a store or dataset, in the form in which it holds them."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._model.attributes import FILLS, is_packed, looks_decoded, packing_problem
from dask_h5dist._model.compatibility import Description
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import DEFAULT_DIM, check_name
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.values import plain_array
from dask_h5dist._read.view import View
from dask_h5dist._store.metadata import description_of
from dask_h5dist._to_hdf5.target import Target, existing_target, resolve
from dask_h5dist.errors import ArgumentError


def as_stored(master: Master, key: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """xarray values become arrays, placed by name. Other values are taken to be as the store holds them."""
    result, stored = dict(values), None
    for name, value in values.items():
        dtype = master.manifest.schema.variables[master.variable_name(name)].dtype
        if _is_labelled(value):
            stored = stored or description_of(master)
            result[name] = _placed(master, stored, name, key, value)
        elif dtype.kind in "iu" and _holds_floats(value):
            stored = stored or description_of(master)
            _refuse_floats(stored.attrs_of(name), dtype, f"{name!r} in {master.path}")
    return result


def as_in_dataset(file: Any, name: str, region: Any, value: Any) -> Any:
    """As `as_stored`, for a dataset of one HDF5 file or of an open group."""
    if not (_is_labelled(value) or _holds_floats(value)):
        return value
    check_name(name.removeprefix("/") if isinstance(name, str) else name, "The dataset")
    path, name, group = resolve(file, name)
    target = existing_target(path, name, group)
    with open_ordinary(path) if group is None else nullcontext(group) as root:
        if _is_labelled(value):
            return _placed_in_dataset(root[name], target, region, value)
        _refuse_floats(foreign_attrs(root[name]), target.dtype, f"{name!r} in {path}")
    return value


def _is_labelled(value: Any) -> bool:
    return is_a(value, "xarray.DataArray", "xarray.Variable")


def _refuse_floats(attrs: Mapping[str, Any], dtype: DType, what: str) -> None:
    if looks_decoded(attrs, dtype, {}, np.dtype(float)):
        raise ArgumentError(f"{what} is {packing_problem(attrs)}.")


def _holds_floats(value: Any) -> bool:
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


def _placed_in_dataset(dataset: h5py.Dataset, target: Target, region: Any, value: Any) -> Any:
    from dask_h5dist._xarray.conventions import Scales, netcdf_attrs
    from dask_h5dist._xarray.placing import Destination, placed

    scales = Scales(dataset.parent).of(dataset)
    labels = [axis.label for axis in dataset.dims] if "DIMENSION_LABELS" in dataset.attrs else []
    defaults = [DEFAULT_DIM, *(f"dim_{axis}" for axis in range(len(scales)))]
    dims = tuple(
        scale.name if scale else (labels and labels[axis]) or defaults[axis]
        for axis, scale in enumerate(scales)
    )
    coordinates = {scale.name: dataset.file[scale.path] for scale in scales if scale and not scale.bare}

    def numbers(dim: str, key: Any) -> Array | None:
        found = coordinates.get(dim)
        is_plain = found is not None and found.dtype.kind in "iuf" and not is_packed(found.attrs)
        return np.asarray(found)[key] if is_plain else None

    what = f"{target.name!r} in {target.path}"
    destination = Destination(what, dims, target.dtype, netcdf_attrs(dataset), numbers)
    return placed(value, destination, Selection.everything(target.shape).select(region))
