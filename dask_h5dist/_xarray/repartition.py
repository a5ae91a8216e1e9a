"""A stored group as the table that stores it again, with its rows along another dimension."""

import math
from dataclasses import replace
from typing import Any

from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.table import Table
from dask_h5dist._inputs.flags import flags_of_group, marks_in
from dask_h5dist._model.compatibility import XARRAY
from dask_h5dist._model.design import default_partition_size
from dask_h5dist._model.dtypes import memory_itemsize
from dask_h5dist._model.encoding import CHUNK_KEYS, Preferences
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import from_front, to_front
from dask_h5dist._read.view import View
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist._xarray.append import axis_order
from dask_h5dist._xarray.regions import stored_sizes
from dask_h5dist._xarray.structure import Role, Structure
from dask_h5dist.errors import ArgumentError


def is_cut_on_other_axes(master: Master) -> bool:
    return any(each.grid.splits for each in master.group.row_sets)


def _own_dims(master: Master, name: str, role: Role) -> tuple[str, ...]:
    """In the order that the variable has in a Dataset."""
    dims = master.dims_of(name)
    return dims if name in master.schema.statics or master.array(name).axis else from_front(dims, role.axis)


def table_along(master: Master, dim: str) -> Table:
    """Its values stay as they are stored. A grid keeps its blocks, and other partitions get about 32 MiB."""
    if master.group.row_sets and marks_in(flags_of_group(master)):
        raise ArgumentError(
            f"Cannot append to {master.path} along {dim!r}: its rows along {master.schema.dim!r} have "
            f"flags, which would be lost. Store it again with dim={dim!r}."
        )
    schema, sizes = master.schema, stored_sizes(master)
    structure = Structure.from_extra(master.extra) or Structure({})
    along = [name for name in schema.arrays if dim in master.dims_of(name)]
    row_bytes = sum(
        memory_itemsize(master.array(name).dtype) * math.prod(master.shape_of(name)) // max(1, sizes[dim])
        for name in along
    )
    columns, statics = dict[str, Any](), dict[str, Any]()
    dims, axes, roles, preferences = {}, {}, {}, {}
    for name in dict.fromkeys([*(name for name in structure.roles if name in schema.arrays), *schema.arrays]):
        stored, variable = master.dims_of(name), master.array(name)
        role = structure.roles.get(name) or Role(coord=stored == (name,))
        own, view = _own_dims(master, name, role), View.of(master.source(name))
        if own.count(dim) > 1:
            raise ArgumentError(f"Cannot append to {master.path} along {dim!r}: {name!r} has it twice.")
        axis = own.index(dim) if name in along else 0
        wanted = to_front(own, axis) if own else ()
        order = axis_order(stored, wanted)
        if name not in master.group.set_of:
            values = view.read()
        elif name in along and not is_cut_on_other_axes(master):
            values = as_dask(
                view, tuple(default_partition_size(row_bytes) if d == dim else -1 for d in stored)
            )
        else:
            values = as_dask(view)
        (columns if name in along else statics)[name] = values.transpose(order)
        dims[name], axes[name], roles[name] = wanted[name in along :], axis, replace(role, axis=axis)
        is_given = structure.notes.get(name, {}).get("given", {}).keys() & set(CHUNK_KEYS)
        chunks = tuple(variable.chunks[n] for n in order) if is_given else None
        width = variable.text_width if name in along else None  # Only a variable with rows can have one.
        preferences[name] = Preferences(chunks, variable.compressor, variable.fillvalue, width)
    return Table(
        columns,
        columns.pop(dim, None),
        dim,
        statics=statics,
        dims=dims,
        axes=axes,
        attrs=read_all_attrs(master),
        extra=replace(structure, roles=roles).to_extra() if XARRAY in master.extra else {},
        keeps_axes=XARRAY not in master.extra,
        preferences=preferences,
        unlimited=schema.unlimited,
    )
