"""An xarray object as the table that a store is made from."""

import math
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.indexes import PandasIndex, PandasMultiIndex

from dask_h5dist._dask.table import Table, is_lazy
from dask_h5dist._model.arguments import parse_names
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.design import default_partition_size
from dask_h5dist._model.names import DEFAULT_DIM, PRIVATE, check_name, free_name
from dask_h5dist._model.source import to_front
from dask_h5dist._model.values import plain_array, same_values
from dask_h5dist._model.warn import warn
from dask_h5dist._xarray.cf import for_netcdf, is_recoded, references
from dask_h5dist._xarray.coder_choice import first_cell
from dask_h5dist._xarray.compat import NONE_VAR_NAME, is_in_memory
from dask_h5dist._xarray.encoding import Encodings
from dask_h5dist._xarray.structure import (
    INDEX_ATTRS,
    NON_COORDINATE,
    Role,
    Structure,
    default_dimension,
    first_dimension,
    own_name,
)
from dask_h5dist._xarray.times import calendar_of, encode_dates, encode_zoned
from dask_h5dist.errors import ArgumentError, UnknownNameError, UnsupportedError


def xarray_table(
    source: xr.Dataset | xr.DataArray,
    *,
    ids: Any,
    dim: str | None,
    encodings: Encodings,
    may_lack_dim: bool = False,
) -> Table:
    """Variables with `dim` become columns, its coordinate the IDs, and the others static variables."""
    for label in source.dims:
        check_name(label, "A dimension", nested=False)
    unlimited = _unlimited_dims(source, encodings)
    if dim is None and ids is None and len(unlimited) == 1:
        dim = unlimited[0]
    if dim is None or not may_lack_dim or ids is not None:
        dim = _row_dimension(source, dim, ids)
    array, name = None, None
    if isinstance(source, xr.DataArray):
        array, name = array_names(source)
        # The encoding of a DataArray goes by its own name.
        encodings = replace(
            encodings,
            explicit={array if key == name else key: own for key, own in encodings.explicit.items()},
        )
        source = source.to_dataset(name=array)
    root_note = {"unnamed": True} if None in source.variables else {}
    root_note |= {"applied": True} if encodings.applies else {}
    source = with_named_variables(source)
    dataset = source if ids is None else _with_ids(source, ids, dim)
    indexed, levels = _indexes(dataset)
    variables, preferences = _stored_variables(dataset, dim, levels), {}
    encodings.check_names(dataset.variables)
    block = default_partition_size(sum(_row_bytes(v, dim) for v in variables.values() if dim in v.dims))
    columns, statics, dims, roles, notes = {}, {}, {}, {}, {}
    attrs: dict[str, dict[str, Any]] = {ROOT: dict(dataset.attrs)}
    added: dict[str, dict[str, str]] = {}
    if root_note:
        notes[ROOT] = root_note
    if encodings.applies and (
        spaced := [name for name in dataset.coords if " " in str(name) and name not in dataset.dims]
    ):
        warn(
            f"The coordinates {spaced} have a space in their names, so engines will take them for data.",
            xr.SerializationWarning,
        )
    for stored, variable in variables.items():
        own = own_name(stored)
        if variable.dims and own not in dataset.xindexes and not _is_loaded_or_lazy(variable):
            # A file opened without Dask may not fit in memory.
            lead = dim if dim in variable.dims else str(variable.dims[0])
            variable = variable.chunk(
                {lead: block if lead == dim else default_partition_size(_row_bytes(variable, lead))}
            )
        given, (variable, coding, wanted, varies_in_length) = (
            variable,
            encodings.encode(own, stored, variable, dataset, dim),
        )
        data, times, added[stored] = stored_values(variable, repr(own), varies_in_length=varies_in_length)
        if clash := added[stored].keys() & variable.attrs:
            raise ArgumentError(f"{own!r} holds dates and has the attribute {min(clash)!r}; remove that.")
        axis = variable.dims.index(dim) if dim in variable.dims else 0
        if dim in variable.dims:
            columns[stored] = (
                data.transpose([axis, *(n for n in range(data.ndim) if n != axis)]) if axis else data
            )
        else:
            statics[stored] = data
        dims[stored] = tuple(str(other) for other in variable.dims if other != dim)
        roles[stored] = Role(coord=own in dataset.coords, axis=axis, times=times)
        is_time = bool(times) or data.dtype.kind in "mM"
        attrs[stored], note = for_netcdf(variable, has_other_units=is_time or is_recoded(given, variable))
        added[stored] |= references(variable)
        if note or coding:
            notes[stored] = {**note, **coding}
        if any(part is not None for part in wanted):
            preferences[stored] = wanted._replace(chunks=wanted.chunks and to_front(wanted.chunks, axis))
    for stacked, names in levels.items():
        if dataset[stacked].attrs:
            attrs[names[0]][INDEX_ATTRS] = dict(dataset[stacked].attrs)
    for owner, text in _coordinate_lists(variables, roles, attrs).items():
        added.setdefault(owner, {})["coordinates"] = text
    added = {owner: own for owner, own in added.items() if own}
    structure = Structure(
        roles, indexed=indexed, levels=levels, added=added, array=array, name=name, notes=notes
    )
    labels = columns.pop(dim, None)
    attrs = {owner: {**given, **added.get(owner, {})} for owner, given in attrs.items()}
    axes = {name: roles[name].axis for name in columns}
    return Table(
        columns,
        labels,
        dim,
        statics=statics,
        dims=dims,
        axes=axes,
        attrs=attrs,
        extra=structure.to_extra(),
        preferences=preferences,
        unlimited=unlimited,
    )


def with_named_variables(dataset: xr.Dataset) -> xr.Dataset:
    """A variable that is called None gets the name that it has in xarray's files."""
    return dataset.rename_vars({None: NONE_VAR_NAME}) if None in dataset.variables else dataset


def _unlimited_dims(source: xr.Dataset | xr.DataArray, encodings: Encodings) -> tuple[str, ...]:
    if encodings.unlimited is None:
        own = source.encoding.get("unlimited_dims") if encodings.applies else None
        names = parse_names(own or (), "unlimited_dims")
        if unknown := [dim for dim in names if dim not in source.dims]:
            warn(
                f"Unlimited dimension(s) {unknown} declared in 'dataset.encoding' are gone, and are ignored."
            )
        return tuple(str(dim) for dim in source.dims if dim in names)
    if unknown := [dim for dim in encodings.unlimited if dim not in source.dims]:
        raise UnknownNameError(
            f"Unlimited dimension(s) {unknown} declared in 'unlimited_dims-kwarg'; expected some of "
            f"{list(source.dims)}."
        )
    return encodings.unlimited


def _row_dimension(source: xr.Dataset | xr.DataArray, dim: Any, ids: Any) -> str:
    if not source.dims and dim is None and ids is None:
        names = [*source.coords, source.name] if isinstance(source, xr.DataArray) else source.variables
        return free_name(DEFAULT_DIM, set(map(str, names)))
    if not source.dims:
        raise ArgumentError("The source has no dimension to partition along; add one with expand_dims().")
    if dim is not None and dim not in list(source.dims):
        raise UnknownNameError(f"The source has no dimension {dim!r}; expected one of {list(source.dims)}.")
    if dim is not None:
        return str(dim)
    first = first_dimension(source)
    if isinstance(ids, str):
        labels_first = ids in source.coords or ids in getattr(source, "data_vars", ())
        labels_first = labels_first and source[ids].dims == (first,)
    else:
        labels_first = isinstance(ids, Sized) and len(ids) == source.sizes[first]
    return str(first if labels_first else default_dimension(source))


def array_names(array: xr.DataArray) -> tuple[str, Any]:
    """The variable that will hold a DataArray's values, and its name as JSON."""
    name = array.name.item() if isinstance(array.name, np.generic) else array.name
    if not isinstance(name, str | int | float | None):
        raise ArgumentError(f"The DataArray is called {name!r}; rename it to a string, a number or None.")
    taken = {str(other) for other in (*array.coords, *array.dims)}
    usable = isinstance(name, str) and name not in {*taken, "", ".", "..", PRIVATE} and "/" not in name
    return str(name) if usable else free_name("data", taken), name


def _with_ids(dataset: xr.Dataset, ids: Any, dim: str) -> xr.Dataset:
    if isinstance(ids, str):
        if ids not in dataset.variables or dataset[ids].dims != (dim,):
            names = [name for name, variable in dataset.variables.items() if variable.dims == (dim,)]
            raise UnknownNameError(f"ids={ids!r} is no variable along {dim!r}; expected one of {names}.")
        ids = dataset[ids].variable
    values = plain_array(ids, "ids")
    if values.shape != (dataset.sizes[dim],):
        raise ArgumentError(f"ids has shape {values.shape}; the source has {dataset.sizes[dim]} rows.")
    if dim not in dataset.variables:
        return dataset.assign_coords({dim: values})
    if not same_values(values, dataset[dim].values):
        raise ArgumentError(
            f"The source has its own labels {dim!r}, which ids would replace; leave ids out, or drop them."
        )
    return dataset


def _indexes(dataset: xr.Dataset) -> tuple[list[str], dict[str, list[str]]]:
    indexed, levels = [], {}
    for index, coords in dataset.xindexes.group_by_index():
        if isinstance(index, PandasMultiIndex):
            levels[str(index.dim)] = [str(name) for name in coords if name != index.dim]
        else:
            plain = isinstance(index, PandasIndex)
            indexed += [str(name) for name, coord in coords.items() if plain or coord.dims == (name,)]
    return indexed, levels


def _stored_variables(dataset: xr.Dataset, dim: str, levels: Mapping[str, Any]) -> dict[str, xr.Variable]:
    variables = {}
    for key, variable in dataset.variables.items():
        name = check_name(key, "A variable")
        if name.startswith(NON_COORDINATE):
            raise ArgumentError(f"netCDF reserves the name {name!r}; rename the variable.")
        if variable.dims.count(dim) > 1:
            raise ArgumentError(f"{name!r} has the dimension {dim!r} twice; rename one of its axes.")
        if name not in levels:
            namesake = name in dataset.dims and variable.dims != (name,)
            variables[NON_COORDINATE + name if namesake else name] = variable
    return variables


def _row_bytes(variable: xr.Variable, dim: str) -> int:
    cells = math.prod(size for name, size in zip(variable.dims, variable.shape, strict=True) if name != dim)
    return cells * int(getattr(variable.dtype, "itemsize", 8))


def _is_loaded_or_lazy(variable: xr.Variable) -> bool:
    """Whether taking a variable's data reads no file."""
    return variable.chunks is not None or is_in_memory(variable) or not isinstance(variable.dtype, np.dtype)


def stored_values(
    variable: xr.Variable, what: str, *, varies_in_length: bool = False
) -> tuple[Any, dict[str, Any] | None, dict[str, str]]:
    """The array to store, how to get times back from it, and attributes that it needs."""
    data: Any = variable.data
    if isinstance(variable.dtype, pd.DatetimeTZDtype):
        return *encode_zoned(data, what), {}
    if isinstance(variable.dtype, pd.StringDtype):
        data = np.asarray(data, object)
    elif not isinstance(variable.dtype, np.dtype):
        raise UnsupportedError(
            f"{what} has the pandas dtype {variable.dtype}, which HDF5 cannot hold; "
            "convert it to numbers or strings with astype."
        )
    elif not is_lazy(data) and not isinstance(data, np.ndarray | np.generic):
        raise UnsupportedError(f"{what} holds a {type(data).__name__}; expected a NumPy or Dask array.")
    first = None if varies_in_length else first_cell(variable)
    if isinstance(first, tuple):
        raise UnsupportedError(
            f"{what} holds tuples, as a MultiIndex leaves after one of its entries is picked; drop it with "
            "drop_vars."
        )
    if calendar := calendar_of(first):
        counts, attrs = encode_dates(data, calendar, what)
        return counts, calendar, attrs
    return data, None, {}


def _coordinate_lists(
    variables: Mapping[str, xr.Variable], roles: Mapping[str, Role], attrs: Mapping[str, Mapping[str, Any]]
) -> dict[str, str]:
    """CF's attribute `coordinates` by owner, from which netCDF readers tell coordinates from data."""
    coords = {
        own_name(name): set(variable.dims)
        for name, variable in variables.items()
        if roles[name].coord and variable.dims != (name,) and name.split() == [name]
    }
    # Bounds and grid mappings are coordinates only to a reader that asks for them to be.
    texts = [text for variable in variables.values() for text in references(variable).values()]
    referred = {word.rstrip(":") for text in texts for word in text.split()}
    lists = {}
    for name, variable in variables.items():
        if "coordinates" in attrs[name]:
            continue
        fitting = [coord for coord, dims in coords.items() if dims <= set(variable.dims)]
        if isinstance(own := variable.encoding.get("coordinates"), str):
            lists[name] = [coord for coord in own.split() if coord in variables and roles[coord].coord]
        elif not roles[name].coord:
            lists[name] = [coord for coord in fitting if coord not in referred]
    if "coordinates" not in attrs[ROOT]:
        listed = {coord for names in lists.values() for coord in names}
        lists[ROOT] = [coord for coord in coords if coord not in listed | referred]
    return {owner: " ".join(names) for owner, names in lists.items() if names}
