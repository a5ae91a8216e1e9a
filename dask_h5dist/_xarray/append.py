"""Appending or resuming with an xarray object: its axes are matched to the store's by name."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._dask.table import Table
from dask_h5dist._model.compatibility import Description
from dask_h5dist._model.manifest import Group
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import free_name
from dask_h5dist._model.plan import Plan
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.values import same_values
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.locate import Target, destination, group_in
from dask_h5dist._store.metadata import description_of
from dask_h5dist._store.plans import waiting_plans
from dask_h5dist._xarray.cf import with_fills, without_repeated_limits
from dask_h5dist._xarray.encoding import Encodings
from dask_h5dist._xarray.structure import Structure, own_name
from dask_h5dist._xarray.write import xarray_table
from dask_h5dist.errors import ArgumentError


def continued(target: Target, mode: str) -> tuple[Path, Master | None, list[Group | Plan]]:
    """The master's path, the group there, and what the write may continue: waiting plans, then that group."""
    location, _, root = destination(target.given)
    master = group_in(root, target.group)
    waiting = [plan for _, plan in waiting_plans(location, root, target.group)] if mode == "resume" else []
    has_source = master and (mode == "resume" or master.group.has_rows)
    return location, master, [*waiting, *([master.group] if master and has_source else [])]


def _check_coordinates(table: Table, master: Master) -> None:
    """Coordinates that come along with new data must not relabel the data that stays.

    Those of dimensions are compared with the store's at the commit.
    """
    roles = (Structure.from_extra(table.extra) or Structure({})).roles
    known = (Structure.from_extra(master.extra) or Structure({})).roles
    arrays, stored = {**table.columns, **table.statics}, {**master.schema.variables, **master.schema.statics}
    stays = any(name not in arrays and not (name in known and known[name].coord) for name in stored)
    if not stays or all(role.coord for role in roles.values()):
        return
    for name in (name for name in arrays if name in stored and roles[name].coord):
        dims, wanted, source = table.dims[name], stored[name].dims, master.source(name, lead_first=True)
        if dims == (name,):
            continue
        rows = int(name in table.columns)
        is_same = sorted(dims) == sorted(wanted) and rows == (name in master.schema.variables)
        if is_same:
            order = [*range(rows), *(rows + axis for axis in axis_order(dims, wanted))]
            is_same = same_values(np.asarray(arrays[name]).transpose(order), read_source(source))
        if not is_same:
            raise ArgumentError(
                f"Cannot add to {master.path}: it has other values of the coordinate {own_name(name)!r}. "
                "Drop or rename that in the source, or replace it on its own first."
            )


def adding_table(
    source: xr.Dataset | xr.DataArray, master: Master, *, ids: Any, dim: str | None, encodings: Encodings
) -> Table:
    """The table of an object whose variables are to join those of a group. Its rows run along the group's."""
    schema, table_of = (
        master.schema,
        partial(xarray_table, encodings=encodings.keeping(description_of(master))),
    )
    dims = {d for name in (*schema.variables, *schema.statics) for d in master.dims_of(name)}
    if picked := [name for name, coord in source.coords.items() if name in dims and not coord.dims]:
        raise ArgumentError(
            f"Cannot add to {master.path}: it has the dimension {picked[0]!r}, which is a scalar coordinate "
            "in the source; select with drop=True."
        )
    if master.group.has_rows and dim in (None, schema.dim):
        table = table_of(source, ids=ids, dim=schema.dim, may_lack_dim=True)
    else:
        table = table_of(source, ids=ids, dim=dim)
        if dim is None and any(table.dim in variable.dims for variable in schema.statics.values()):
            unused = free_name(schema.dim, set(map(str, source.dims)))
            table = table_of(source, ids=ids, dim=unused, may_lack_dim=True)
    _check_coordinates(table, master)
    return table


def refuse_new_encodings(given: Collection[Any], schema: Schema, where: object) -> None:
    if known := [name for name in given if name in map(own_name, schema.arrays)]:
        raise ArgumentError(
            f"The variable {known[0]!r} already exists in {where}, but encoding was provided for it. "
            "Appends and regions use the store's; leave it out."
        )


def continuing_table(
    source: xr.Dataset | xr.DataArray,
    path: Target,
    mode: str,
    *,
    ids: Any,
    dim: str | None,
    encodings: Encodings,
    needs_statics: bool = True,
) -> Table:
    """The table of an object, laid out as the store or unfinished job at `path` is."""
    location, master, targets = continued(path, mode)
    problem = None
    for target in targets:
        own = target.schema.dim
        is_rowless = not target.schema.variables and not target.schema.ids
        takes_own = dim is None and (own in source.dims or is_rowless)
        extends = target.appends if isinstance(target, Plan) else True
        stored = description_of(master) if master and extends else None
        if stored and mode == "append":
            refuse_new_encodings(encodings.explicit, stored.schema, location)
        table = xarray_table(
            source,
            ids=ids,
            dim=own if takes_own else dim,
            encodings=encodings.keeping(stored),
            may_lack_dim=is_rowless,
        )
        problem = _structure_mismatch(table, target, needs_statics=needs_statics)
        if problem is None:
            table = _laid_out_as(table, target)
            return _encoded_as(table, source, stored) if stored else table
    # The source may be that of a finished mode="a".
    if problem and master and mode == "resume" and len(master.group.jobs) > 1 and len(targets) == 1:
        return adding_table(source, master, ids=ids, dim=dim, encodings=encodings)
    if problem:
        raise ArgumentError(
            f"Cannot {'append to' if mode == 'append' else mode} {location}: it has {problem}. "
            "Make the source match it, or choose another path."
        )
    return xarray_table(source, ids=ids, dim=dim, encodings=encodings)


def _stored_dims(target: Group | Plan) -> dict[str, tuple[str, ...]]:
    return {name: v.dims for name, v in {**target.schema.variables, **target.schema.statics}.items()}


def _structure_mismatch(table: Table, target: Group | Plan, *, needs_statics: bool) -> str | None:
    """The first way in which the structures disagree, to follow the words "it has"."""
    stored, given = Structure.from_extra(target.extra), Structure.from_extra(table.extra)
    assert given is not None
    if stored is None:
        return None
    if table.dim != target.schema.dim:
        return f"its rows along {target.schema.dim!r}, not {table.dim!r}"
    schema = target.schema
    # Bare arrays that were added to the store have no role.
    known = {*stored.roles, *schema.variables, *schema.statics, *([schema.dim] if schema.ids else [])}
    absent = set() if needs_statics else schema.statics.keys() - given.roles.keys()
    known -= absent
    if known != set(given.roles):
        return f"the variables {sorted(map(own_name, known))}, not {sorted(map(own_name, given.roles))}"
    if {dim: own for dim, own in stored.levels.items() if not absent.issuperset(own)} != given.levels:
        return f"the MultiIndex levels {stored.levels}, not {given.levels}"
    for name, dims in _stored_dims(target).items():
        if name in absent:
            continue
        rowwise = name in target.schema.variables
        if sorted(dims) != sorted(table.dims[name]) or rowwise != (name in table.columns):
            old = (table.dim,) * rowwise + dims
            new = (table.dim,) * (name in table.columns) + table.dims[name]
            return f"{own_name(name)!r} with the dimensions {old}, not {new}"
    for name, role in stored.roles.items():
        if name in absent:
            continue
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
        if "encoded" in kept.notes.get(name, {}):
            continue
        array = source if name == given.array else source[own_name(name)]
        dtype = stored.schema.variables[name].dtype
        columns[name] = with_fills(columns[name], array.variable, stored.attrs.get(name, {}), dtype)
    new, old = given.notes, kept.notes
    attrs = {
        name: without_repeated_limits(own, new.get(name, {}), stored.attrs.get(name, {}), old.get(name, {}))
        for name, own in table.attrs.items()
    }
    return replace(table, columns=columns, attrs=attrs)


def _laid_out_as(table: Table, target: Group | Plan) -> Table:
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
                order = [row_axes + axis for axis in axis_order(table.dims[name], dims[name])]
                result[name] = array.transpose([*range(row_axes), *order])
        return result

    columns, statics = transposed(table.columns, 1), transposed(table.statics, 0)
    preferences = {name: own for name, own in table.preferences.items() if table.dims[name] == dims[name]}
    return replace(table, columns=columns, statics=statics, dims=dims, attrs=attrs, preferences=preferences)


def axis_order(given: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    """The axis of `given` for each name in `wanted`. Repeated names keep their order."""
    axes = {name: iter([axis for axis, other in enumerate(given) if other == name]) for name in given}
    return [next(axes[name]) for name in wanted]
