"""A Dataset, DataArray or DataTree as the groups of a file."""

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._model.dtypes import ragged_base
from dask_h5dist._model.encoding import parse_encodings
from dask_h5dist._netcdf.packing import with_checked_packing
from dask_h5dist._netcdf.skeleton import Group
from dask_h5dist._xarray import compat
from dask_h5dist._xarray.extension_types import with_numpy_types
from dask_h5dist.errors import ArgumentError, UnknownNameError, UnsupportedError


def as_dataset(array: xr.DataArray) -> xr.Dataset:
    """Under the names by which `xarray.open_dataarray` restores it."""
    if array.name is None:
        return array.to_dataset(name=compat.DATAARRAY_VARIABLE)
    if array.name in array.coords or array.name in array.dims:
        return array.to_dataset(name=compat.DATAARRAY_VARIABLE).assign_attrs(
            {compat.DATAARRAY_NAME: array.name}
        )
    return array.to_dataset()


def _is_ragged(variable: xr.Variable) -> bool:
    if variable.dtype == object and variable.size and variable.chunks is None:
        first = variable[(slice(1),) * variable.ndim].values.flat[0]
        return isinstance(first, np.ndarray) and first.ndim > 0
    return isinstance(variable.dtype, np.dtype) and ragged_base(variable.dtype) is not None


def _group(
    path: str | None, dataset: xr.Dataset, encoding: Mapping[Any, Any] | None, unlimited: Any
) -> Group:
    encoding = parse_encodings(encoding or {})
    if unknown := [name for name in encoding if name not in dataset.variables]:
        raise UnknownNameError(f"encoding names {unknown}; expected some of {list(dataset.variables)}.")
    if ragged := [name for name, variable in dataset.variables.items() if _is_ragged(variable)]:
        raise UnsupportedError(
            f"{ragged[0]!r} is ragged; write it with h5d.store(), and merge that for one file."
        )
    return Group(
        path, with_checked_packing(with_numpy_types(dataset, encoding), encoding), encoding, unlimited
    )


def groups_of(
    source: Any, group: str | None, encoding: Any, unlimited_dims: Any, write_inherited_coords: bool
) -> list[Group]:
    if not isinstance(group, str | None):
        raise ArgumentError(f"group={group!r}; the group must be a string or None.")
    if isinstance(source, xr.DataArray):
        source = as_dataset(source)
    if isinstance(source, xr.Dataset):
        return [_group(group, source, encoding, compat.unlimited_dims_of(source, unlimited_dims))]
    if not isinstance(source, xr.DataTree):
        raise UnsupportedError(
            f"to_netcdf takes a Dataset, DataArray or DataTree, not a {type(source).__name__}; see to_hdf5."
        )
    encoding, unlimited_dims = encoding or {}, unlimited_dims or {}
    for what, by_group in (("encoding", encoding), ("unlimited_dims", unlimited_dims)):
        if unknown := [path for path in by_group if path not in source.groups]:
            raise UnknownNameError(
                f"unexpected {what} group names {unknown}; expected some of {source.groups}."
            )
    groups = []
    for node in source.subtree:
        is_top = node is source
        dataset = node.to_dataset(inherit=write_inherited_coords or is_top)
        path = group if is_top else posixpath.join(group or "/", node.path.lstrip("/"))
        unlimited = unlimited_dims.get(node.path)
        unlimited = [unlimited] if isinstance(unlimited, str) else unlimited
        own = _group(path, dataset, encoding.get(node.path), unlimited)
        groups.append(own._replace(has_children=not node.is_leaf))
    return groups
