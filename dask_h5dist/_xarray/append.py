"""Appending or resuming with an xarray object: its axes are matched to the store's by name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import xarray as xr

from dask_h5dist._dask.table import Table
from dask_h5dist._model.compatibility import Description
from dask_h5dist._model.manifest import Manifest, Plan
from dask_h5dist._model.master import Master
from dask_h5dist._store.locate import destination
from dask_h5dist._store.metadata import description_of
from dask_h5dist._store.plans import plans
from dask_h5dist._xarray.cf import with_fills, without_repeated_limits
from dask_h5dist._xarray.structure import Structure, own_name
from dask_h5dist._xarray.write import xarray_table
from dask_h5dist.errors import ArgumentError


def continued(path: Any, mode: str) -> tuple[Path, Master | None, list[Manifest | Plan]]:
    """The master's path, the store there, and what the write may continue: waiting plans, then the store."""
    location, _, master = destination(path)
    revision = None if master is None else master.manifest.revision
    waiting = [plan for _, plan in plans(location) if plan.base == revision] if mode == "resume" else []
    return location, master, [*waiting, *([master.manifest] if master else [])]


def continuing_table(
    source: xr.Dataset | xr.DataArray, path: Any, mode: str, *, ids: Any, dim: str | None
) -> Table:
    """The table of an object, laid out as the store or unfinished job at `path` is."""
    location, master, targets = continued(path, mode)
    problem = None
    for target in targets:
        own = target.schema.dim
        table = xarray_table(source, ids=ids, dim=own if dim is None and own in source.dims else dim)
        problem = _structure_mismatch(table, target)
        if problem is None:
            extends = target.appends if isinstance(target, Plan) else True
            table = _laid_out_as(table, target)
            return _encoded_as(table, source, description_of(master)) if master and extends else table
    if problem:
        raise ArgumentError(
            f"Cannot {'append to' if mode == 'append' else mode} {location}: it has {problem}. "
            "Make the source match it, or choose another path."
        )
    return xarray_table(source, ids=ids, dim=dim)


def _stored_dims(target: Manifest | Plan) -> dict[str, tuple[str, ...]]:
    return {name: v.dims for name, v in {**target.schema.variables, **target.schema.statics}.items()}


def _structure_mismatch(table: Table, target: Manifest | Plan) -> str | None:
    """The first way in which the structures disagree, to follow the words "it has"."""
    stored, given = Structure.from_extra(target.extra), Structure.from_extra(table.extra)
    assert given is not None
    if stored is None:
        return None
    if table.dim != target.schema.dim:
        return f"its rows along {target.schema.dim!r}, not {table.dim!r}"
    if set(stored.roles) != set(given.roles):
        return (
            f"the variables {sorted(map(own_name, stored.roles))}, not {sorted(map(own_name, given.roles))}"
        )
    if stored.levels != given.levels:
        return f"the MultiIndex levels {stored.levels}, not {given.levels}"
    for name, dims in _stored_dims(target).items():
        rowwise = name in target.schema.variables
        if sorted(dims) != sorted(table.dims[name]) or rowwise != (name in table.columns):
            old = (table.dim,) * rowwise + dims
            new = (table.dim,) * (name in table.columns) + table.dims[name]
            return f"{own_name(name)!r} with the dimensions {old}, not {new}"
    for name, role in stored.roles.items():
        if role.coord != given.roles[name].coord:
            return f"{own_name(name)!r} as a {'coordinate' if role.coord else 'data variable'}"
        if role.times != given.roles[name].times and _has_values(table, name):
            return f"the times of {own_name(name)!r} in {role.times}, not {given.roles[name].times}"
    return None


def _has_values(table: Table, name: str) -> bool:
    return bool({**table.columns, **table.statics}.get(name, table.ids).size)


def _encoded_as(table: Table, source: xr.Dataset | xr.DataArray, stored: Description) -> Table:
    """The table with gaps marked as in the store, and without limits that the store has in its own form."""
    given, kept = (Structure.from_extra(extra) or Structure({}) for extra in (table.extra, stored.extra))
    columns = dict(table.columns)
    for name in columns.keys() & stored.schema.variables.keys():
        array = source if name == given.array else source[own_name(name)]
        dtype = stored.schema.variables[name].dtype
        columns[name] = with_fills(columns[name], array.variable, stored.attrs.get(name, {}), dtype)
    new, old = given.notes, kept.notes
    attrs = {
        name: without_repeated_limits(own, new.get(name, {}), stored.attrs.get(name, {}), old.get(name, {}))
        for name, own in table.attrs.items()
    }
    return replace(table, columns=columns, attrs=attrs)


def _laid_out_as(table: Table, target: Manifest | Plan) -> Table:
    given = Structure.from_extra(table.extra)
    assert given is not None
    # The store records which attributes were added for netCDF, so those added to the source are dropped.
    attrs = {
        owner: {key: value for key, value in attrs.items() if key not in given.added.get(owner, ())}
        for owner, attrs in table.attrs.items()
    }
    # Only a store of plain arrays can have other names by now, and its axes match by position.
    dims = dict(table.dims)
    dims |= {
        name: own
        for name, own in _stored_dims(target).items()
        if name in dims and sorted(own) == sorted(dims[name])
    }

    def transposed(arrays: Mapping[str, Any], row_axes: int) -> dict[str, Any]:
        result = dict(arrays)
        for name, array in arrays.items():
            if table.dims[name] != dims[name]:
                order = [row_axes + axis for axis in _axis_order(table.dims[name], dims[name])]
                result[name] = array.transpose([*range(row_axes), *order])
        return result

    columns, statics = transposed(table.columns, 1), transposed(table.statics, 0)
    return replace(table, columns=columns, statics=statics, dims=dims, attrs=attrs)


def _axis_order(given: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    """The axis of `given` for each name in `wanted`. Repeated names keep their order."""
    axes = {name: iter([axis for axis, other in enumerate(given) if other == name]) for name in given}
    return [next(axes[name]) for name in wanted]
