"""`select_ids` and `align_ids`, which take rows, some of them absent, without changing any type."""

from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import is_dask_collection
from xarray.indexes import PandasMultiIndex

from dask_h5dist._dask.compat import meta_of, refuse_under_planning
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.arguments import some
from dask_h5dist._model.dtypes import Array, DType, blank
from dask_h5dist._model.values import parse_fillvalue
from dask_h5dist._xarray.matching import as_ids, entry_numbers, join_ids, rows_between, rows_of
from dask_h5dist._xarray.structure import first_dimension
from dask_h5dist._xarray.times import decode_zoned, in_utc
from dask_h5dist.errors import ArgumentError, UnknownNameError, UnsupportedError

Labelled = TypeVar("Labelled", xr.Dataset, xr.DataArray)

_VALUES = "_h5dist_values"  # A DataArray's name while it is treated as a Dataset.

_BLOCK_ROWS = 1 << 16


def row_index(rows: Array, source: Any) -> slice | Array:
    """Consecutive rows as a slice, which copies nothing and which Dask passes on to any reader."""
    if (np.diff(rows) != 1).any():
        if is_dask_collection(source):
            refuse_under_planning("take a list of rows", "call load() first")
        return rows
    return slice(int(rows[0]), int(rows[-1]) + 1) if len(rows) else slice(0)


def _in_short_blocks(source: Any, dim: Any) -> Any:
    """To take a list of rows from one block, Dask makes a Python list of all of that block's rows."""
    if source.sizes[dim] <= _BLOCK_ROWS:
        return source
    source = source.copy(deep=False)
    arrays = [source] if isinstance(source, xr.DataArray) else source.data_vars.values()
    for variable in (array.variable for array in (*arrays, *source.coords.values())):
        if len(variable.chunksizes.get(dim, ())) == 1:
            variable.data = variable.chunk({dim: _BLOCK_ROWS}).data
    return source


def _fill_value(dtype: DType, value: Any) -> Array:
    if (given := parse_fillvalue(value, dtype)) is not None:
        return given
    if dtype.kind in "fcmM":
        return np.array("NaT" if dtype.kind in "mM" else np.nan, dtype)
    return blank(dtype)


def _fill_gaps(block: Array, present: Array, fill: Array) -> Array:
    return np.where(present, block, fill).astype(block.dtype, copy=False)


def _take(variable: xr.Variable, dim: str, rows: Array, value: Any, name: Any) -> xr.Variable:
    present = rows >= 0
    if present.all():
        return variable.to_base_variable().isel({dim: row_index(rows, variable)})
    if not isinstance(variable.dtype, np.dtype):
        raise UnsupportedError(f"{name!r} has the pandas dtype {variable.dtype}; convert it with astype.")
    fill, axis = _fill_value(variable.dtype, value), variable.dims.index(dim)
    shape = tuple(len(rows) if own == dim else size for own, size in variable.sizes.items())
    data: Any
    if not present.any():
        lazy = variable.chunks is not None
        chunks = {axis: "auto" if not fill.dtype.hasobject else -1}
        data = da.broadcast_to(fill, shape).rechunk(chunks) if lazy else np.full(shape, fill, fill.dtype)
    else:
        # A gap first takes the row before it, so that no extra row is read.
        before = np.maximum.accumulate(np.where(present, np.arange(len(rows)), present.argmax()))
        data = variable.to_base_variable().isel({dim: row_index(rows[before], variable)}).data
        mask = present.reshape([-1 if other == axis else 1 for other in range(len(shape))])
        if is_lazy(data):
            blocks = da.from_array(mask, [sizes if n == axis else 1 for n, sizes in enumerate(data.chunks)])
            data = da.map_blocks(_fill_gaps, data, blocks, fill=fill, dtype=data.dtype, meta=meta_of(data))
        else:
            data = _fill_gaps(data, mask, fill)
    return xr.Variable(variable.dims, data, variable.attrs)


def take_rows(dataset: xr.Dataset, dim: str, rows: Array, fills: Mapping[Any, Any], ids: Any) -> xr.Dataset:
    """These rows, with a fill value where the row is -1.

    The coordinate `ids` is left out, and other indexes along `dim` become plain coordinates.
    """
    along = {name: variable for name, variable in dataset.variables.items() if dim in variable.dims}
    stacked = isinstance(dataset.xindexes.get(dim), PandasMultiIndex)
    taken = {
        name: _take(variable, dim, rows, fills.get(name), name)
        for name, variable in along.items()
        if name != ids and not (stacked and name == dim)
    }
    coords = xr.Coordinates({name: v for name, v in taken.items() if name in dataset.coords}, indexes={})
    result = dataset.drop_vars(along).assign_coords(coords)
    data = {name: taken.get(name, dataset.variables[name]) for name in dataset.data_vars}
    return result.drop_vars(list(result.data_vars)).assign(data)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name}={value!r}; expected one of {choices}.")


def _ids_of(source: Any, name: Any, what: str) -> tuple[Any, str, Array]:
    """The name of the coordinate that holds the IDs, its dimension, and its values."""
    if not isinstance(source, xr.Dataset | xr.DataArray):
        raise ArgumentError(f"{what} is a {type(source).__name__}; expected a Dataset or DataArray.")
    name = first_dimension(source) if name is None else name
    names = [own for own, coord in source.coords.items() if coord.ndim == 1]
    if name not in names:
        raise UnknownNameError(f"{what} has no IDs called {name!r}; pass one of {names} as dim.")
    index = source.xindexes.get(name)
    if isinstance(index, PandasMultiIndex) and name == index.dim:
        raise ArgumentError(
            f"{name!r} is a MultiIndex; pass one of its levels {list(index.index.names)} as dim."
        )
    coord = source.coords[name]
    return name, str(coord.dims[0]), in_utc(coord.data, zone) if (zone := _zone(coord)) else coord.values


def _zone(coord: xr.DataArray) -> Any:
    return getattr(coord.dtype, "tz", None)


def select_ids(
    source: Labelled, ids: Any, *, dim: str | None = None, missing: Literal["raise", "drop"] = "raise"
) -> Labelled:
    """Take every row that has one of these IDs, also where IDs repeat or are out of order.

    A lazy object stays lazy, and computing it reads only the partitions concerned.

    Parameters
    ----------
    source : xarray.Dataset or xarray.DataArray
    ids : scalar, sequence or slice
        For a sequence, the rows come in its order, with all rows of one ID together. A slice is a range
        of values that includes both ends, and keeps the order of the source. The dimension always remains.
    dim : str, optional
        The dimension, or another coordinate along one, such as a level of a MultiIndex. By default the first.
    missing : {"raise", "drop"}
        What to do about an ID that no row has.

    Returns
    -------
    xarray.Dataset or xarray.DataArray

    Examples
    --------
    >>> _ = h5d.store(np.arange(5), "run", ids=[12, 10, 12, 2**63 + 1, 9])
    >>> x = h5d.open_dataarray("run")
    >>> h5d.select_ids(x, [2**63 + 1, 12]).values
    array([3, 0, 2])
    >>> h5d.select_ids(x, slice(9, 10)).values
    array([1, 4])
    """
    _check_choice("missing", missing, ("raise", "drop"))
    name, axis, own = _ids_of(source, dim, "The source")
    zone = _zone(source[name])
    if isinstance(ids, slice):
        return source.isel({axis: row_index(rows_between(own, ids, zone), source)})
    rows, absent = rows_of(own, as_ids(sorted(ids) if isinstance(ids, set | frozenset) else ids, own, zone))
    if len(absent) and missing == "raise":
        shown = some(absent, 10)
        raise UnknownNameError(f"No row has the {name} {shown}; pass missing='drop' to take those there are.")
    index = row_index(rows, source)
    return (source if isinstance(index, slice) else _in_short_blocks(source, axis)).isel({axis: index})


def align_ids(
    *sources: xr.Dataset | xr.DataArray,
    join: Literal["inner", "outer", "left"],
    dim: str | None = None,
    repeats: Literal["pair", "broadcast"] = "pair",
    fillvalue: Any = None,
    entry: str = "entry",
    present: str = "present",
) -> tuple[Any, ...]:
    """Give xarray objects the same rows, matched by ID and never by position.

    Rows that share an ID are told apart by their *entry*: 0 for the first, 1 for the next. Data stays lazy,
    and every variable keeps its type.

    Parameters
    ----------
    *sources : xarray.Dataset or xarray.DataArray
    join : {"inner", "outer", "left"}
        Keep the pairs of ID and entry that all sources have, or that any has, sorted by ID; or those of the
        first source, in its order.
    dim : str, optional
        As for `select_ids`. Every source must have it.
    repeats : {"pair", "broadcast"}
        With "broadcast", a source that has an ID once gives that row for all entries of the ID, as a value
        per train does for each of its pulses.
    fillvalue : scalar, or mapping of them by variable, optional
        What gaps hold. By default NaN or NaT where the type has one, and otherwise zero or "".
    entry : str
        The name of the new coordinate that numbers the entries.
    present : str
        The name of the new coordinate that is False in a source's gaps. An inner join has none.

    Returns
    -------
    tuple of xarray.Dataset or xarray.DataArray

    Examples
    --------
    >>> import xarray as xr
    >>> a = xr.DataArray([10, 20, 40], {"train": [1, 2, 4]})
    >>> b = xr.DataArray([5, 6, 7, 8, 9], {"train": [1, 1, 2, 3, 4]})
    >>> a, b = h5d.align_ids(a, b, join="outer", fillvalue=-1)
    >>> a.train.values, a.entry.values
    (array([1, 1, 2, 3, 4]), array([0, 1, 0, 0, 0]))
    >>> a.values, a.present.values
    (array([10, -1, 20, -1, 40]), array([ True, False,  True, False,  True]))
    """
    _check_choice("join", join, ("inner", "outer", "left"))
    _check_choice("repeats", repeats, ("pair", "broadcast"))
    if not sources:
        raise ArgumentError("There is nothing to align; pass Datasets or DataArrays.")
    name = _ids_of(sources[0], dim, "Source 0")[0]
    found = [_ids_of(source, name, f"Source {number}") for number, source in enumerate(sources)]
    zones = [_zone(source[name]) for source in sources]
    if any(zones) and not all(zones):
        raise UnsupportedError(f"Only some sources have a time zone for {name!r}; give all one, or none.")
    joint = join_ids([ids for _, _, ids in found], join, broadcast=repeats == "broadcast")
    joint_ids = decode_zoned(joint.ids, zones[0]) if zones[0] else joint.ids
    if isinstance(fillvalue, Mapping):
        known = {own for s in sources for own in (*s.coords, *(s if isinstance(s, xr.Dataset) else [s.name]))}
        if unknown := [own for own in fillvalue if own not in known]:
            raise UnknownNameError(f"fillvalue names {unknown}, which no source has.")
    results: list[Any] = []
    for source, (_, axis, ids), rows in zip(sources, found, joint.rows, strict=True):
        is_array = isinstance(source, xr.DataArray)
        dataset = source.to_dataset(name=_VALUES) if isinstance(source, xr.DataArray) else source
        has_present = _is_already_aligned(dataset, axis, ids, entry, present)
        if isinstance(fillvalue, Mapping):
            fills = {**fillvalue, _VALUES: fillvalue.get(source.name) if is_array else None}
        else:
            fills = dict.fromkeys(dataset.data_vars, fillvalue)
        result = take_rows(dataset, axis, rows, fills, name)
        # The sources must agree on the dimension and its labels, or xarray would align them again.
        own = {
            name: xr.Variable(axis, joint_ids, dataset[name].attrs),
            entry: xr.Variable(axis, joint.entries),
        }
        if join != "inner" and not has_present:
            own[present] = xr.Variable(axis, rows >= 0)
        result = result.assign_coords(own)
        if axis != name:
            result = result.swap_dims({axis: name})
        results.append(result[_VALUES] if is_array else result)
        if is_array:
            results[-1].name = source.name
    return tuple(results)


def _is_already_aligned(dataset: xr.Dataset, axis: str, ids: Array, entry: str, present: str) -> bool:
    """Whether an earlier alignment left the `present` coordinate. Other uses of its names are refused."""

    def is_ours(name: str) -> bool:
        if name not in dataset.coords or dataset[name].dims != (axis,):
            return False
        values = dataset[name].values
        return bool(values.dtype == bool) if name == present else np.array_equal(values, entry_numbers(ids))

    for option, name in (("entry", entry), ("present", present)):
        if entry == present or ((name in dataset.variables or name in dataset.dims) and not is_ours(name)):
            raise ArgumentError(f"The name {name!r} is in use; pass another as {option}.")
    return present in dataset.coords
