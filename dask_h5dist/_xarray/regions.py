"""Where an xarray object goes in the variables that a store has: `region=`, and the modes "a" and "r+"."""

import posixpath
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._model.master import Master
from dask_h5dist._xarray.from_store import store_catalogue
from dask_h5dist._xarray.labels import stacked_dims
from dask_h5dist._xarray.lazy import loaded
from dask_h5dist._xarray.store_decoding import with_decoding
from dask_h5dist._xarray.structure import Structure, own_name
from dask_h5dist._xarray.write import array_names, with_named_variables
from dask_h5dist.errors import ArgumentError, UnknownNameError


def as_dataset(source: xr.Dataset | xr.DataArray, master: Master) -> xr.Dataset:
    """A DataArray without a name stands for the group's only data variable."""
    if isinstance(source, xr.Dataset):
        return with_named_variables(source)
    roles = (Structure.from_extra(master.extra) or Structure({})).roles
    arrays = (*master.schema.variables, *master.schema.statics)
    data = [name for name in arrays if not (name in roles and roles[name].coord)]
    return source.to_dataset(
        name=data[0] if source.name is None and len(data) == 1 else array_names(source)[0]
    )


def stored_names(master: Master) -> dict[Any, str]:
    """The name in the store of each of a group's arrays, by its name in a Dataset."""
    return {own_name(name): name for name in master.schema.arrays}


def stored_sizes(master: Master) -> dict[str, int]:
    arrays = master.schema.arrays
    return {
        dim: n for name in arrays for dim, n in zip(master.dims_of(name), master.shape_of(name), strict=True)
    }


def own_variables(dataset: xr.Dataset) -> dict[Any, xr.Variable]:
    """Those that a store has an array for. A MultiIndex has only its levels."""
    stacked = stacked_dims(dataset)
    return {name: own for name, own in dataset.variables.items() if name not in stacked}


def stored_labels(master: Master, dim: str) -> pd.Index | None:
    """The decoded coordinate of a dimension. As in a tree, a group inherits those of the groups above it."""
    while dim not in master.schema.arrays or master.dims_of(dim) != (dim,):
        if levels := (Structure.from_extra(master.extra) or Structure({})).levels.get(dim):
            return pd.MultiIndex.from_arrays([_decoded_labels(master, level) for level in levels])
        if not master.group_path:
            return None
        master = master.at(posixpath.dirname(master.group_path))
    return _decoded_labels(master, dim)


def _decoded_labels(master: Master, name: str) -> pd.Index:
    catalogue = store_catalogue(master, name, lead_first=False, flags=False)
    entry = with_decoding(catalogue, {}).entries[name]
    labels = loaded(entry)
    if not isinstance(labels.dtype, np.dtype):  # xarray's decoders fail on pandas' types.
        return pd.Index(labels.data)
    return pd.Index(xr.decode_cf(xr.Dataset({"labels": labels})).variables["labels"].data)


def _found_region(dataset: xr.Dataset, master: Master, dim: str) -> slice:
    """The positions of the source's labels among the store's."""
    size, stored = stored_sizes(master).get(dim), stored_labels(master, dim)
    if stored is None or dim not in dataset.coords or not dataset.sizes[dim]:
        if size not in (None, dataset.sizes[dim]) and dataset.sizes[dim]:
            raise ArgumentError(
                f"region='auto' cannot place {dataset.sizes[dim]} of the {size} positions along {dim!r}, "
                f"since the source or {master.path} has no labels there; give a slice."
            )
        return slice(0, dataset.sizes[dim])
    index, given = stored, dataset.variables[dim].to_index()
    if index.equals(given):
        return slice(0, len(index))
    places, missing = index.get_indexer_non_unique(given)
    if len(missing):
        raise UnknownNameError(
            f"{master.path} has no label {given[missing[0]]!r} along {dim!r}. A region adds none; see "
            "append_dim."
        )
    if len(places) != len(given) or (np.diff(places) != 1).any():
        raise ArgumentError(
            f"The source's labels along {dim!r} are not one contiguous run of those in {master.path}, or "
            "repeat there; sort the source, write it in parts, or give a slice."
        )
    return slice(int(places[0]), int(places[-1]) + 1)


def resolve_region(dataset: xr.Dataset, master: Master, region: Any) -> dict[str, slice]:
    """`region=` with a slice for each dimension."""
    region = dict.fromkeys(dataset.dims, "auto") if isinstance(region, str) else region or {}
    if unknown := [dim for dim in region if dim not in dataset.dims]:
        raise ArgumentError(
            f"region names {unknown}, so all keys in ``region`` are not in Dataset dimensions "
            f"{list(dataset.dims)}."
        )
    return {
        dim: key if isinstance(key, slice) else _found_region(dataset, master, dim)
        for dim, key in region.items()
    }


def check_fit(
    name: Any, variable: xr.Variable, master: Master, stored: str, region: Mapping[str, slice]
) -> None:
    """Refuse a variable that has other dimensions than the region of its namesake in the store."""
    dims, shape = master.dims_of(stored), master.shape_of(stored)
    remedy = "Pass append_dim to append, or a fitting region; to replace the variable, delete it first."
    if sorted(dims) != sorted(map(str, variable.dims)):
        raise ArgumentError(
            f"variable {name!r} already exists with different dimension names in {master.path}: {dims}, not "
            f"{variable.dims}. {remedy}"
        )
    sizes = {
        dim: len(range(size)[region.get(dim, slice(None))]) for dim, size in zip(dims, shape, strict=True)
    }
    if sizes != dict(variable.sizes):
        raise ArgumentError(
            f"variable {name!r} already exists with different dimension sizes in {master.path}: {sizes}, not "
            f"{dict(variable.sizes)}. Unable to update size for existing dimensions. {remedy}"
        )


def region_variables(
    dataset: xr.Dataset, master: Master, region: Mapping[str, slice] | None
) -> dict[str, xr.DataArray]:
    """What is to be written, by stored name. As in xarray, a region leaves the indexes as they are."""
    names = stored_names(master)
    variables = {
        n: v for n, v in own_variables(dataset).items() if region is None or n not in dataset.xindexes
    }
    if apart := [name for name, own in variables.items() if region and not region.keys() & set(own.dims)]:
        raise ArgumentError(
            "With a region, all variables in the dataset to write must have at least one dimension in common "
            f"with it, since other regions would write them too; use drop_vars({apart})."
        )
    if new := [name for name in variables if name not in names]:
        raise ArgumentError(
            f"Cannot write to {master.path}: the dataset contains non-pre-existing variables {new}. Add them "
            "with mode='a' and no region."
        )
    for name, variable in variables.items():
        check_fit(name, variable, master, names[name], region or {})
    # Without a region the labels are written too, so they need not be the store's.
    # Nor has a MultiIndex an array to compare them with.
    labelled = dataset.reset_index(stacked_dims(dataset))
    return {names[n]: xr.DataArray(v) if region is None else labelled[n] for n, v in variables.items()}
