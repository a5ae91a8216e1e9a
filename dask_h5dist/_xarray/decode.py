"""A catalogue as an xarray Dataset."""

import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.conventions import decode_cf_variables

from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._io import storage
from dask_h5dist._xarray.catalogue import Catalogue
from dask_h5dist._xarray.compat import versioned
from dask_h5dist._xarray.lazy import in_blocks, lazily_indexed, loaded
from dask_h5dist._xarray.structure import INDEX_ATTRS
from dask_h5dist.errors import ArgumentError, H5DistError, UnknownNameError


def dask_dataset(catalogue: Catalogue, chunks: Any, decode_cf: bool | None) -> xr.Dataset:
    """Indexes are read now, as are the small coordinates of a store; the rest are Dask arrays."""
    # There, `.values` of a lazy variable is an array of Dask arrays, and a list index fails.
    refuse_under_planning("serve xarray", "use xarray.open_dataset(path, engine='h5dist') without chunks")
    if isinstance(chunks, Mapping):
        if strangers := [dim for dim in chunks if dim not in catalogue.sizes]:
            raise UnknownNameError(f"chunks names {strangers}; expected some of {list(catalogue.sizes)}.")
    elif not isinstance(chunks, int | str | None):
        raise ArgumentError(f"chunks={chunks!r}; expected a size, 'auto', or a mapping of them by dimension.")
    eager = catalogue.indexed.union(*catalogue.levels.values())
    variables = {}
    for name, entry in catalogue.entries.items():
        small = entry.coord and catalogue.is_store and catalogue.dim not in entry.dims
        variables[name] = loaded(entry) if name in eager or small or entry.zone else in_blocks(entry, chunks)
    variables |= catalogue.labels
    attrs, listed = dict(catalogue.attrs), set[Any]()
    if catalogue.is_netcdf if decode_cf is None else decode_cf:
        variables, attrs, listed = _decoded_blocks(catalogue, variables, asked=decode_cf is not None)
    dataset = _assemble(catalogue, variables, attrs, listed)
    for name in catalogue.indexed:
        if name in dataset.coords and dataset[name].ndim == 1 and not dataset[name].dtype.names:
            dataset = _with_index(dataset, [name])
    return dataset


def _decoded_blocks(
    catalogue: Catalogue, variables: dict[str, xr.Variable], *, asked: bool
) -> tuple[Any, Any, set[Any]]:
    """CF decoding that nobody `asked` for must not keep a file from opening, so it does what it can."""
    for variable in variables.values():
        if variable.chunks is not None and variable.encoding.get("dtype") is str:
            del variable.encoding["dtype"]  # On seeing this, xarray computes the strings to find their width.
    common: dict[str, Any] = {"concat_characters": catalogue.is_netcdf}
    ids = variables.get(catalogue.dim or "")
    if (
        ids is not None
        and ids.dtype.kind in "iu"
        and not ids.attrs.keys() & {"scale_factor", "add_offset", "units"}
    ):
        common["mask_and_scale"] = {catalogue.dim: False}  # Masking would round the IDs to floats.
    problem = ""
    for decoders in ({}, {"decode_times": False}):
        copies = {name: variable.copy(deep=False) for name, variable in variables.items()}
        try:
            result = _decoded(copies, dict(catalogue.attrs), {**common, **decoders})
        except (ValueError, TypeError, OverflowError, AttributeError) as error:
            if isinstance(error, H5DistError):
                raise
            problem = str(error).partition(". ")[0]
            if asked:
                raise ArgumentError(
                    f"The CF attributes in {catalogue.where} do not apply: {problem}. Pass decode_cf=False."
                ) from error
        else:
            if problem:
                warnings.warn(f"The times in {catalogue.where} are left as numbers: {problem}.", stacklevel=4)
            return result
    warnings.warn(f"The CF attributes in {catalogue.where} are not applied: {problem}.", stacklevel=4)
    return variables, dict(catalogue.attrs), set()


def backend_dataset(
    catalogue: Catalogue, threads: int | None, decoders: Mapping[str, Any], path: Any
) -> xr.Dataset:
    """Lazily indexed variables, with CF decoding. xarray itself indexes the coordinates of dimensions."""
    eager = {name for levels in catalogue.levels.values() for name in levels}
    variables = {
        name: loaded(entry) if name in eager or entry.zone else lazily_indexed(entry, threads)
        for name, entry in catalogue.entries.items()
    }
    variables, attrs, listed = _decoded({**variables, **catalogue.labels}, dict(catalogue.attrs), decoders)
    files = {piece.path for entry in catalogue.entries.values() for piece in entry.view.source.pieces}
    is_file = isinstance(path, str | os.PathLike) and storage.is_file(os.fspath(path))
    if not is_file or files - {catalogue.where}:
        variables = {name: versioned(variable) for name, variable in variables.items()}
    dataset = _assemble(catalogue, variables, attrs, listed)
    for name in catalogue.indexed:
        if name in dataset.coords and dataset[name].ndim == 1 and name not in dataset.dims:
            dataset = _with_index(dataset, [name])
    dataset.encoding["unlimited_dims"] = set(catalogue.unlimited)
    return dataset


def _decoded(
    variables: dict[str, xr.Variable], attrs: dict[str, Any], decoders: Mapping[str, Any]
) -> tuple[Any, Any, set[Any]]:
    """Variables, attributes, and the names that CF lists as coordinates."""
    # xarray's decoders cannot ask a pandas type what kind it is, and have nothing to do for one.
    zoned = {name: v for name, v in variables.items() if hasattr(v.dtype, "tz")}
    plain: Any = {name: v for name, v in variables.items() if name not in zoned}
    decoded, rest, listed = decode_cf_variables(plain, attrs, **decoders)
    return {name: zoned[name] if name in zoned else decoded[name] for name in variables}, rest, listed


def _assemble(
    catalogue: Catalogue, variables: Mapping[str, xr.Variable], attrs: dict[str, Any], listed: set[Any]
) -> xr.Dataset:
    names = {*listed, *catalogue.labels, *(name for name, entry in catalogue.entries.items() if entry.coord)}
    index_attrs = {name: v.attrs.pop(INDEX_ATTRS) for name, v in variables.items() if INDEX_ATTRS in v.attrs}
    coords = {name: v for name, v in variables.items() if name in names or v.dims == (name,)}
    data = {name: v for name, v in variables.items() if name not in coords}
    dataset = xr.Dataset(data, _unindexed(coords), attrs)
    for dim, levels in catalogue.levels.items():
        if all(level in coords and coords[level].dims == (dim,) for level in levels):
            dataset = _with_index(dataset, levels)
            dataset[dim].attrs.update(index_attrs.get(levels[0], {}))
    return dataset


def _unindexed(coords: Mapping[str, xr.Variable]) -> xr.Coordinates:
    return xr.Coordinates(coords, indexes={})


def _with_index(dataset: xr.Dataset, names: list[str]) -> xr.Dataset:
    for name in names:
        variable = dataset.variables[name]
        if isinstance(variable.dtype, np.dtype) and not variable.dtype.isnative:
            native = variable.astype(variable.dtype.newbyteorder())  # pandas can look up no other values.
            dataset = dataset.assign_coords(_unindexed({name: native}))
    kind = xr.indexes.PandasIndex if len(names) == 1 and names[0] in dataset.dims else None
    indexed = dataset.set_xindex(names, kind)
    for name in names:
        indexed[name].attrs.update(dataset[name].attrs)
    return indexed


def split_by_group(dataset: xr.Dataset, base: str) -> dict[str, xr.Dataset]:
    """Variables whose names are paths, sorted into the groups below `base`."""
    nested = [str(name) for name in dataset.variables if "/" in str(name)]
    groups: dict[str, dict[str, xr.Variable]] = {}
    for name in nested:
        path, _, own = name.removeprefix(f"{base}/").rpartition("/")
        groups.setdefault(path, {})[own] = dataset.variables[name]
    top = dataset.drop_vars(nested).assign(groups.pop("", {}))
    return {"": top, **{path: xr.Dataset(variables) for path, variables in groups.items()}}
