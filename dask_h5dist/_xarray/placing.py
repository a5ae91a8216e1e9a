"""An xarray value for a region of a stored array, placed by the names of its dimensions."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.compatibility import Annotations, Description, Destination, is_default_name
from dask_h5dist._model.names import DEFAULT_DIM
from dask_h5dist._model.selection import Selection, as_key
from dask_h5dist._xarray.cf import with_fills
from dask_h5dist._xarray.encoding import as_stored, coder_of, encoded_with
from dask_h5dist._xarray.write import stored_values
from dask_h5dist.errors import ArgumentError, UnsupportedError


def in_stored_encoding(
    value: xr.DataArray | xr.Variable, stored: Description, name: str, what: str, *, any_packing: bool
) -> xr.DataArray | xr.Variable:
    """A value for one of a store's arrays.

    Its labels are encoded too, so that they compare with the store's.
    """
    if not isinstance(value, xr.DataArray):
        return as_stored(stored, name, value, what, any_packing=any_packing)
    labels = {}
    for key, coord in value.coords.items():
        labels[key] = coord.variable.to_base_variable()
        if coord.dims in ((), (key,)) and (coder := coder_of(stored, str(key), what, any_packing=True)):
            with suppress(UnsupportedError):
                labels[key] = encoded_with(coder, labels[key])
    variable = as_stored(stored, name, value.variable, what, any_packing=any_packing)
    encoded = xr.DataArray(variable, xr.Coordinates(labels, indexes={}))
    encoded.encoding = variable.encoding
    return encoded


def placed(value: xr.DataArray | xr.Variable, destination: Destination, region: Selection) -> Any:
    """The value's array as it is to be stored, with the region's axes in the region's order."""
    variable = value.variable if isinstance(value, xr.DataArray) else value
    data, own = _encoded(variable, destination), tuple(map(str, variable.dims))
    wanted = tuple(destination.dims[axis] for axis in region.kept)
    unnamed = all(map(is_default_name, destination.dims)) or all(map(is_default_name, own))
    by_position = bool(own) and unnamed and not _has_stored_names(own, destination.dims)
    if by_position:
        return data
    # As in NumPy, a value may have axes of length 1 that the region lacks.
    spare = [axis for axis, dim in enumerate(own) if dim not in wanted and data.shape[axis] == 1]
    indexed = [axis for axis in spare if own[axis] in destination.dims]
    unknown = [axis for axis in spare if axis not in indexed]
    if spare := indexed + unknown[: max(0, len(own) - len(indexed) - len(wanted))]:
        data = data[tuple(0 if axis in spare else slice(None) for axis in range(len(own)))]
        own = tuple(dim for axis, dim in enumerate(own) if axis not in spare)
    axes = _axes(own, wanted, destination)
    for dim, index in zip(destination.dims, region.indices, strict=True):
        if isinstance(value, xr.DataArray) and dim in value.coords and value[dim].dims in ((), (dim,)):
            labels = np.asarray(_stored_form(value[dim].variable, repr(dim))[0]).reshape(-1)
            destination.warn_of_labels(dim, as_key(index), labels, f"drop its labels with drop_vars({dim!r})")
    if axes != sorted(axes):
        data = data.transpose(np.argsort(axes).tolist())
    if len(axes) == len(wanted):
        return data
    data = data[tuple(slice(None) if axis in axes else None for axis in range(len(wanted)))]
    if is_lazy(data):
        refuse_under_planning("broadcast a value to a window", "compute() the value first")
    shape = [data.shape[axis] if axis in axes else size for axis, size in enumerate(region.shape)]
    return np.broadcast_to(data, tuple(shape))


def _has_stored_names(own: tuple[str, ...], stored: tuple[str, ...]) -> bool:
    """Whether default names are the store's own, as they are in what was read from it."""
    return set(own) <= set(stored) and (DEFAULT_DIM in own or len(own) == len(stored))


def _axes(own: tuple[str, ...], wanted: tuple[str, ...], destination: Destination) -> list[int]:
    """The region's axis for each of the value's. Where a name is only a default, position decides."""
    if own == wanted[len(wanted) - len(own) :]:
        return list(range(len(wanted) - len(own), len(wanted)))
    problem = ArgumentError(
        f"The value for {destination.what} has the dimensions {own}; the region has {wanted}. "
        "Rename them, or pass the value's .data to place it by position."
    )
    trusted = set(own) <= set(wanted)
    named = {dim for dim in own if dim in wanted and (trusted or not is_default_name(dim))}
    if len(own) > len(wanted) or any(own.count(dim) > 1 or wanted.count(dim) > 1 for dim in named):
        raise problem
    free = [axis for axis, dim in enumerate(wanted) if dim not in named]
    axes = []
    for dim in reversed(own):  # From the last axis, as NumPy broadcasts.
        axis = wanted.index(dim) if dim in named else free.pop()
        is_renamed = dim not in destination.dims and is_default_name(wanted[axis])
        if not (dim in named or is_default_name(dim) or is_renamed):
            raise problem
        axes.append(axis)
    return axes[::-1]


def _encoded(variable: xr.Variable, destination: Destination) -> Any:
    """The values as the destination holds them, unless they mean something else."""
    data, added = _stored_form(variable, destination.what)
    annotations = Annotations(attrs={**variable.attrs, **added}, is_decoded=True)
    destination.check_meaning(annotations, data.dtype, encoded=bool(added))
    zoned = isinstance(variable.dtype, pd.DatetimeTZDtype)
    if data.dtype.kind == "M" and variable.ndim and zoned != destination.zoned:
        raise destination.refusal(f"times {'without' if zoned else 'with'} a time zone")
    return with_fills(data, variable, destination.attrs, destination.dtype) if destination.decodable else data


def _stored_form(variable: xr.Variable, what: str) -> tuple[Any, dict[str, str]]:
    """The array to store, and the attributes that say what its numbers count."""
    if variable.dtype == object or isinstance(variable.dtype, pd.DatetimeTZDtype):
        data, _, added = stored_values(variable, what)
        return data, added
    return variable.data, {}
