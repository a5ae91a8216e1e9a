"""An xarray value on its way into a region of a stored array: placed by the names of its dimensions."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.attributes import (
    FILLS,
    MEANING,
    is_packed,
    looks_decoded,
    meaning_difference,
    packing_problem,
)
from dask_h5dist._model.compatibility import is_default_name
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.names import DEFAULT_DIM
from dask_h5dist._model.selection import Selection, as_key
from dask_h5dist._model.values import same_values
from dask_h5dist._xarray.cf import with_fills
from dask_h5dist._xarray.write import stored_values
from dask_h5dist.errors import ArgumentError


@dataclass(frozen=True, slots=True, eq=False)
class Destination:
    """The array that is written to."""

    what: str  # What errors call it.
    dims: tuple[str, ...]  # In stored order. An axis without a name has a default one, such as "dim_0".
    dtype: DType
    attrs: Mapping[str, Any]
    labels: Callable[[str, Any], Array | None]  # A dimension's coordinate at a key, if it has one.
    decodable: bool = True  # Whether readers apply `attrs`, as they do not those of a whole store.
    zoned: bool = False  # Whether its times are the UTC of times with a zone.


def placed(value: xr.DataArray | xr.Variable, destination: Destination, region: Selection) -> Any:
    """The value's array as it is to be stored, with the region's axes in the region's order."""
    variable = value.variable if isinstance(value, xr.DataArray) else value
    data, own = _encoded(variable, destination), tuple(map(str, variable.dims))
    wanted = tuple(destination.dims[axis] for axis in region.kept)
    unnamed = all(map(is_default_name, destination.dims)) or all(map(is_default_name, own))
    by_position = bool(own) and unnamed and not _names_axes(own, destination.dims)
    if by_position:
        return data
    # As in NumPy, a value may have axes of length 1 that the region lacks.
    spare = [axis for axis, dim in enumerate(own) if dim not in wanted and data.shape[axis] == 1]
    indexed = [axis for axis in spare if own[axis] in destination.dims]
    strangers = [axis for axis in spare if axis not in indexed]
    if spare := indexed + strangers[: max(0, len(own) - len(indexed) - len(wanted))]:
        data = data[tuple(0 if axis in spare else slice(None) for axis in range(len(own)))]
        own = tuple(dim for axis, dim in enumerate(own) if axis not in spare)
    axes = _axes(own, wanted, destination)
    if isinstance(value, xr.DataArray):
        _warn_of_labels(value, destination, region)
    if axes != sorted(axes):
        data = data.transpose(np.argsort(axes).tolist())
    if len(axes) == len(wanted):
        return data
    data = data[tuple(slice(None) if axis in axes else None for axis in range(len(wanted)))]
    if is_lazy(data):
        refuse_under_planning("broadcast a value to a window", "compute() the value first")
    shape = [data.shape[axis] if axis in axes else size for axis, size in enumerate(region.shape)]
    return np.broadcast_to(data, tuple(shape))


def _names_axes(own: tuple[str, ...], stored: tuple[str, ...]) -> bool:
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
        stranger = dim not in destination.dims and is_default_name(wanted[axis])
        if not (dim in named or is_default_name(dim) or stranger):
            raise problem
        axes.append(axis)
    return axes[::-1]


def _encoded(variable: xr.Variable, destination: Destination) -> Any:
    """The values as the destination holds them, unless they mean something else."""
    what, stored = destination.what, destination.attrs
    data, _, added = _stored_form(variable, what)
    given = {**variable.attrs, **added}
    if is_packed(stored) and not is_packed(given):
        decoded = destination.decodable or looks_decoded(stored, destination.dtype, given, data.dtype)
        if decoded:
            raise ArgumentError(f"{what} is {packing_problem(stored)}.")
    # Without its packing or calendar a number is another; without its unit it is only unlabelled.
    strict = is_packed(given) or bool(added)
    problem = (
        meaning_difference(stored, {**stored, **given})
        if strict
        else meaning_difference(stored, given, optional=MEANING)
    )
    zoned = isinstance(variable.dtype, pd.DatetimeTZDtype)
    if data.dtype.kind == "M" and variable.ndim and zoned != destination.zoned:
        problem = f"times {'without' if zoned else 'with'} a time zone"
    if problem:
        raise ArgumentError(f"Cannot write to {what}: it has {problem}. Convert the value to match.")
    fills = {key: given[key] for key in FILLS if key in given}
    if not stored.keys() & set(FILLS) and meaning_difference({}, fills):
        warnings.warn(f"{what} has no fill value, so cells with {fills} will read as data.", stacklevel=5)
    return with_fills(data, variable, stored, destination.dtype) if destination.decodable else data


def _stored_form(variable: xr.Variable, what: str) -> tuple[Any, dict[str, Any] | None, dict[str, str]]:
    if variable.dtype == object or isinstance(variable.dtype, pd.DatetimeTZDtype):
        return stored_values(variable, what)
    return variable.data, None, {}


def _warn_of_labels(value: xr.DataArray, destination: Destination, region: Selection) -> None:
    """Only a warning: a program may well move values to other rows on purpose."""
    for dim, index in zip(destination.dims, region.indices, strict=True):
        if dim not in value.coords or value[dim].dims not in ((), (dim,)):
            continue
        stored = destination.labels(dim, as_key(index))
        if stored is None:
            continue
        given = np.asarray(_stored_form(value[dim].variable, repr(dim))[0]).reshape(-1)
        # Numbers that count from some date cannot be compared with the times that they decode to.
        comparable = given.shape == stored.shape and (given.dtype.kind in "mM") == (stored.dtype.kind in "mM")
        if comparable and not same_values(given, stored):
            warnings.warn(
                f"The value for {destination.what} is labelled {dim}={given!s:.60}, but is written at "
                f"{dim}={stored!s:.60}. If that is intended, drop its labels with drop_vars({dim!r}).",
                stacklevel=5,
            )
