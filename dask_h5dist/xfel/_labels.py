"""The values of a key as users get them: strings decoded, axes labelled."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.selection import Selection, as_array
from dask_h5dist.errors import ArgumentError
from dask_h5dist.xfel._files import text

if TYPE_CHECKING:
    import xarray

TRAIN_DIM = "trainId"


def holds_strings(dtype: DType) -> bool:
    return dtype.kind == "O" and h5py.check_string_dtype(dtype) is not None


def decoded(values: Array) -> Array:
    return np.array([text(value) for value in values.flat], object).reshape(values.shape)


def name_axes(
    selection: Selection,
    extra_dims: Sequence[str] | None,
    extra_coords: Mapping[str, Any] | bool | None,
) -> tuple[list[str], dict[str, Any]]:
    """The dimensions of a result, and its coordinates other than the train IDs.

    Named axes are numbered by their positions in the whole entry, so a region of interest shows in them.
    """
    every, kept = range(1, len(selection.indices)), selection.kept[1:]
    given = isinstance(extra_coords, Mapping)
    numbered = not given and (extra_dims is not None or bool(extra_coords))
    if extra_dims is None:
        names = [f"dim_{n}" for n in range(len(every if numbered else kept))]
    elif isinstance(extra_dims, Iterable):
        names = [extra_dims] if isinstance(extra_dims, str) else list(extra_dims)
    else:
        names = [extra_dims]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"extra_dims={extra_dims!r}; expected a list of names.")
    if len(names) not in (len(every), len(kept)) or len({TRAIN_DIM, *names}) <= len(names):
        raise ArgumentError(
            f"extra_dims={extra_dims!r}; expected {len(kept)} different names, for the axes after "
            f"{TRAIN_DIM} in the shape {selection.shape}."
        )
    by_axis = dict(zip(every if len(names) == len(every) else kept, names, strict=True))
    coords = dict(extra_coords) if isinstance(extra_coords, Mapping) else {}
    if numbered:
        for axis, name in by_axis.items():
            positions = as_array(selection.indices[axis])
            coords[name] = positions[0] if selection.dropped[axis] else positions
    return [TRAIN_DIM, *(by_axis[axis] for axis in kept)], coords


def _fields(values: Any, dims: list[str], prefix: str = "") -> dict[str, tuple[list[str], Any]]:
    found: dict[str, tuple[list[str], Any]] = {}
    for field in values.dtype.names:
        column, name = values[field], prefix + field
        axes = dims + [f"{name}_dim_{n}" for n in range(column.ndim - len(dims))]
        found.update(_fields(column, axes, f"{name}/") if column.dtype.names else {name: (axes, column)})
    return found


def labelled(
    values: Any, dims: list[str], coords: dict[str, Any], name: str, units: str | None
) -> "xarray.DataArray | xarray.Dataset":
    """A DataArray, or for records a Dataset of their fields."""
    import xarray  # Slow to import, and plain arrays do not need it.

    attrs = {"units": units} if units else {}
    if values.dtype.names:
        return xarray.Dataset(_fields(values, dims), coords=coords, attrs=attrs)
    return xarray.DataArray(values, dims=dims, coords=coords, name=name, attrs=attrs)
