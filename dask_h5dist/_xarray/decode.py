"""A catalogue as an xarray Dataset.

`_build` makes every Dataset. `open_dataset` and the engine differ in how variables are lazy and decoded.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from xarray.indexes import PandasIndex

from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._hdf5.open import versions_of
from dask_h5dist._io import storage
from dask_h5dist._model.attributes import PACKING
from dask_h5dist._model.urls import is_url
from dask_h5dist._model.warn import warn
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.compat import (
    NONE_VAR_NAME,
    as_engines_give,
    decode_cf_variables,
    for_decoding,
    versioned,
)
from dask_h5dist._xarray.lazy import in_blocks, lazily_indexed, loaded
from dask_h5dist._xarray.structure import INDEX_ATTRS
from dask_h5dist.errors import ArgumentError, H5DistError, UnknownNameError


class _Decoded(NamedTuple):
    variables: dict[str, xr.Variable]
    attrs: dict[str, Any]
    cf_coords: frozenset[Any] = frozenset()  # The names in CF's `coordinates` attributes.


def _build(
    catalogue: Catalogue,
    eager: frozenset[str],
    lazy: Callable[[Entry, str], xr.Variable],
    decode: Callable[[dict[str, xr.Variable], dict[str, Any]], _Decoded],
) -> xr.Dataset:
    """The variables in `eager` are read now, as are the levels of a MultiIndex and pandas' types."""
    eager = eager.union(*catalogue.levels.values())
    versions = cache(versions_of)  # The variables of a store all look at one file, its master.
    stored = {
        name: loaded(e) if name in eager or e.zone or e.to_pandas else lazy(e, e.view.source_token(versions))
        for name, e in catalogue.entries.items()
    }
    variables, attrs, cf_coords = decode({**stored, **catalogue.labels}, dict(catalogue.attrs))
    names = {*cf_coords, *catalogue.labels, *(name for name, e in catalogue.entries.items() if e.coord)}
    index_attrs = {name: v.attrs.pop(INDEX_ATTRS) for name, v in variables.items() if INDEX_ATTRS in v.attrs}
    coords = {name: v for name, v in variables.items() if name in names or v.dims == (name,)}
    data = {name: v for name, v in variables.items() if name not in coords}
    dataset = xr.Dataset(data, xr.Coordinates(coords, indexes={}), attrs)
    for dim, levels in catalogue.levels.items():
        if all(level in coords and coords[level].dims == (dim,) for level in levels):
            dataset = _with_index(dataset, levels)
            dataset[dim].attrs.update(index_attrs.get(levels[0], {}))
    for name in catalogue.indexed:
        if name in dataset.coords and dataset[name].ndim == 1 and not dataset[name].dtype.names:
            dataset = _with_index(dataset, [name])
    has_unnamed = catalogue.note.get("unnamed") and NONE_VAR_NAME in dataset.variables
    return dataset.rename_vars({NONE_VAR_NAME: None}) if has_unnamed else dataset


def dask_dataset(catalogue: Catalogue, chunks: Any, decode_cf: bool | None) -> xr.Dataset:
    """Indexes are read now, as are the small coordinates of a store; the rest are Dask arrays."""
    # Under query planning, `.values` of a lazy variable is an array of Dask arrays, and a list index fails.
    refuse_under_planning("serve xarray", "use xarray.open_dataset(path, engine='h5dist') without chunks")
    if isinstance(chunks, Mapping):
        if unknown := [dim for dim in chunks if dim not in catalogue.sizes]:
            raise UnknownNameError(f"chunks names {unknown}; expected some of {list(catalogue.sizes)}.")
    elif not isinstance(chunks, int | str | None):
        raise ArgumentError(f"chunks={chunks!r}; expected a size, 'auto', or a mapping of them by dimension.")
    small = [
        n
        for n, e in catalogue.entries.items()
        if catalogue.is_store and e.coord and catalogue.dim not in e.dims and e.view.source.bounds is None
    ]
    applies_cf = catalogue.is_netcdf if decode_cf is None else decode_cf
    decode = partial(_decode_blocks, catalogue, strict=decode_cf is not None) if applies_cf else _Decoded
    dataset = _build(catalogue, catalogue.indexed.union(small), partial(in_blocks, chunks=chunks), decode)
    if catalogue.is_store and catalogue.unlimited:
        dataset.encoding["unlimited_dims"] = set(catalogue.unlimited)
    return dataset


def backend_dataset(
    catalogue: Catalogue, threads: int | None, decoders: Mapping[str, Any], path: Any
) -> xr.Dataset:
    """Lazily indexed variables, with CF decoding. xarray itself indexes the coordinates of dimensions."""
    files = {piece.path for entry in catalogue.entries.values() for piece in entry.view.source.pieces}
    is_file = isinstance(path, str | os.PathLike) and not is_url(path) and storage.is_file(os.fspath(path))

    def decode(variables: dict[str, xr.Variable], attrs: dict[str, Any]) -> _Decoded:
        decoded = _decode_cf(variables, attrs, decoders)
        if is_file and files <= {catalogue.where}:  # Then xarray's own Dask keys follow the data.
            return decoded
        return decoded._replace(variables={name: versioned(v) for name, v in decoded.variables.items()})

    catalogue = replace(catalogue, indexed=catalogue.indexed.difference(catalogue.sizes))
    dataset = _build(catalogue, frozenset(), partial(lazily_indexed, threads=threads), decode)
    dataset = as_engines_give(dataset, catalogue.entries)
    dataset.encoding["unlimited_dims"] = set(catalogue.unlimited)
    return dataset


def _decode_blocks(
    catalogue: Catalogue, variables: dict[str, xr.Variable], attrs: dict[str, Any], *, strict: bool
) -> _Decoded:
    """Apply CF's attributes. Unless `strict`, those that fail are skipped with a warning."""
    for variable in variables.values():
        if variable.chunks is not None and variable.encoding.get("dtype") is str:
            del variable.encoding["dtype"]  # On seeing this, xarray computes the strings to find their width.
    common: dict[str, Any] = {"concat_characters": catalogue.is_netcdf}
    ids = variables.get(catalogue.dim) if catalogue.dim else None
    if ids is not None and ids.dtype.kind in "iu" and not ids.attrs.keys() & {*PACKING, "units"}:
        common["mask_and_scale"] = {catalogue.dim: False}  # Masking would round the IDs to floats.
    problem = None
    for decoders in ({}, {"decode_times": False}):
        copies = {name: variable.copy(deep=False) for name, variable in variables.items()}
        try:
            result = _decode_cf(copies, dict(attrs), {**common, **decoders})
        except (ValueError, TypeError, OverflowError, AttributeError) as error:
            if isinstance(error, H5DistError):
                raise
            problem = str(error).partition(". ")[0]
            if strict:
                raise ArgumentError(
                    f"The CF attributes in {catalogue.where} do not apply: {problem}. Pass decode_cf=False."
                ) from error
        else:
            if problem is not None:
                warn(f"The times in {catalogue.where} are left as numbers: {problem}.")
            return result
    warn(f"The CF attributes in {catalogue.where} are not applied: {problem}.")
    return _Decoded(variables, attrs)


def _decode_cf(
    variables: dict[str, xr.Variable], attrs: dict[str, Any], decoders: Mapping[str, Any]
) -> _Decoded:
    # xarray's decoders cannot ask a pandas type what kind it is, and have nothing to do for one.
    of_pandas = {name: v for name, v in variables.items() if not isinstance(v.dtype, np.dtype)}
    plain: Any = {name: for_decoding(v) for name, v in variables.items() if name not in of_pandas}
    decoded, other_attrs, cf_coords = decode_cf_variables(plain, attrs, **decoders)
    return _Decoded(
        {name: of_pandas[name] if name in of_pandas else decoded[name] for name in variables},
        dict(other_attrs),
        frozenset(cf_coords),
    )


def _with_index(dataset: xr.Dataset, names: list[str]) -> xr.Dataset:
    for name in names:
        variable = dataset.variables[name]
        if isinstance(variable.dtype, np.dtype) and not variable.dtype.isnative:
            native = variable.astype(variable.dtype.newbyteorder())  # pandas can look up no other values.
            dataset = dataset.assign_coords(xr.Coordinates({name: native}, indexes={}))
    kind = PandasIndex if len(names) == 1 and names[0] in dataset.dims else None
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
