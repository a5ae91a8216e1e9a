"""Sources whose parts carry labels, such as DataFrames and dicts of DataArrays, as one xarray Dataset."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from dask_h5dist._dask.table import bare, is_lazy
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.foreign_arrays import is_numbered, refusal
from dask_h5dist._model.names import DEFAULT_DIM
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.values import plain_array, same_values
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError, H5DistError, UnknownNameError


def frame_columns(frame: pd.DataFrame, what: str) -> dict[str, Any]:
    """A Series for each column, without the attributes that pandas hands down from the frame."""
    if frame.columns.has_duplicates or not all(isinstance(name, str) for name in frame.columns):
        raise refusal(
            frame,
            what,
            f"with the columns {shown(list(frame.columns))}; each becomes a variable, so give them "
            "distinct strings as names, for example with rename(columns=str)",
        )
    return {name: pd.Series(column.array, frame.index, copy=False) for name, column in frame.items()}


def indexed_by(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """The frame with the column that ``ids=`` names as its index. Labels that it had become columns."""
    if name not in frame.columns:
        raise UnknownNameError(f"ids={name!r} is no column; expected one of {shown(list(frame.columns))}.")
    return frame.reset_index(drop=_is_anonymous(frame.index)).set_index(name)


def _is_anonymous(index: pd.Index) -> bool:
    """Whether an index may be no more than the row numbers that a filter has left."""
    return index.name is None and index.dtype.kind in "iu"


def row_labels(
    columns: Mapping[str, Any], ids: Any, stored: Schema | None, *, is_frame: bool
) -> pd.Index | None:
    """The index that the pandas objects among the columns share, if it is to give the IDs.

    `stored` is the schema of the store that is continued, and `is_frame` tells if the source is a DataFrame.
    """
    indexes = {name: c.index for name, c in columns.items() if isinstance(c, pd.Series | pd.DataFrame)}
    if not indexes:
        return None
    (first, index), *others = indexes.items()
    for name, other in others:
        if not index.equals(other):
            raise ArgumentError(
                f"{first!r} and {name!r} have different indexes, so their rows do not belong together; "
                "align them, or pass their to_numpy() values to match them by position."
            )
    if ids is not None:
        if _is_anonymous(index) or same_values(plain_array(ids, "ids"), plain_array(index, "The index")):
            return None
        raise ArgumentError(
            "The source's index has labels, which ids would replace; leave ids out, or call reset_index()."
        )
    if not _is_anonymous(index):
        return index
    if stored is not None:
        return index if stored.ids else None
    if is_numbered(index):
        return None
    if is_frame:
        return index
    warn(f"The unnamed index of {first!r} is left out. To keep it as the IDs, name it with rename_axis().")
    return None


def has_zone(value: Any) -> bool:
    return isinstance(getattr(value, "dtype", None), pd.DatetimeTZDtype)


def _data(value: Any, what: str) -> Any:
    """The values in a form that xarray takes unchanged. A Dataset can keep a time zone."""
    value = bare(value)
    if has_zone(value):
        return pd.DatetimeIndex(value)
    return value if is_lazy(value) else plain_array(value, what)


def _index_coords(index: pd.Index, dim: str) -> xr.Coordinates:
    if isinstance(index, pd.MultiIndex):
        return xr.Coordinates.from_pandas_multiindex(index, dim)
    return xr.Coordinates({dim: (dim, _data(index, "The index"))})


def _without_conflicting_scalars(arrays: Mapping[str, xr.DataArray]) -> dict[str, xr.DataArray]:
    """Slices such as ``a.sel(x=1)`` and ``a.sel(x=2)`` fit together, but a Dataset has only one `x`."""
    coords = defaultdict(list)
    for array in arrays.values():
        for key, coord in array.coords.items():
            coords[key].append(coord.variable)
    scalars = {key: found for key, found in coords.items() if not any(coord.ndim for coord in found)}
    dropped = [key for key, found in scalars.items() if not all(map(found[0].identical, found))]
    if dropped:
        warn(f"The scalar coordinates {dropped} differ between the arrays, and are left out.")
    return {name: array.drop_vars(dropped, errors="ignore") for name, array in arrays.items()}


def _check_coords(arrays: Mapping[str, xr.DataArray]) -> None:
    """xarray would resolve a conflict by dropping one side or joining the labels."""
    seen = {name: (name, array.variable) for name, array in arrays.items()}
    for name, array in arrays.items():
        for key, coord in array.coords.items():
            owner, known = seen.setdefault(str(key), (name, coord.variable))
            if not known.identical(coord.variable):
                raise ArgumentError(
                    f"{owner!r} and {name!r} disagree on the values or attributes of {key!r}; "
                    "align them with h5d.align_ids() or xarray.align(), or rename it in one."
                )


def joint_dataset(
    columns: Mapping[str, Any],
    attrs: Mapping[str, Mapping[str, Any]],
    labelled: Mapping[str, Any],
    index: pd.Index | None,
    dim: str | None,
    stored_dim: str | None,
) -> tuple[xr.Dataset, str | None]:
    """The columns as a Dataset, and its row dimension, which is axis 0 of those that are not `labelled`.

    If all are labelled and no `dim` is given, it is None: the choice is then made as for any Dataset.
    """
    named = [str(name) for array in labelled.values() for name in array.dims]
    if dim is None and index is not None and index.name is not None:
        dim = str(index.name)
    if dim is None and len(labelled) < len(columns):
        dim = named[0] if named and stored_dim not in named else stored_dim or DEFAULT_DIM
    arrays = {}
    try:
        coords = None if index is None or dim is None else _index_coords(index, dim)
        for name, value in columns.items():
            if name in labelled:
                arrays[name] = value if isinstance(value, xr.DataArray) else xr.DataArray(value)
                continue
            data = _data(value, repr(name))
            if not data.ndim:
                raise ArgumentError(f"{name!r} has no axes; expected an array whose axis 0 is the rows.")
            others = [f"{name.replace('/', '_')}_dim_{axis}" for axis in range(data.ndim - 1)]
            arrays[name] = xr.DataArray(xr.Variable([dim, *others], data, attrs.get(name)), coords)
        arrays = _without_conflicting_scalars(arrays)
        _check_coords(arrays)
        xr.align(*arrays.values(), join="exact", copy=False)
        return xr.Dataset(arrays, attrs=attrs.get(ROOT)), dim
    except ValueError as error:
        if isinstance(error, H5DistError):
            raise
        raise ArgumentError(
            f"The variables {shown(list(columns))} do not make one Dataset: {error}"
        ) from error


def stacked_dims(dataset: xr.Dataset) -> list[Any]:
    """The dimensions that have a MultiIndex."""
    indexes = dataset.indexes
    return [dim for dim in dataset.dims if isinstance(indexes.get(dim), pd.MultiIndex)]
