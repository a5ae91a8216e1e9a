"""The catalogue of a store or merged file."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from dask_h5dist._inputs.container import Container, FileContainer, StoreContainer
from dask_h5dist._inputs.flags import flags_of_group
from dask_h5dist._model.attributes import ROOT, same_attr
from dask_h5dist._model.encoding import CHUNK_KEYS, keys_of
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.source import from_front
from dask_h5dist._objects.attributes import decode_attrs
from dask_h5dist._read.view import View
from dask_h5dist._store.external_edits import needs_netcdf_view
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.cf import restored
from dask_h5dist._xarray.structure import Role, Structure, own_name
from dask_h5dist._xarray.times import decode_dates
from dask_h5dist.errors import UnknownNameError


def _has_other_time_units(master: Master) -> bool:
    """Whether another tool has changed the units or calendar that we gave to dates of a climate calendar."""
    structure = Structure.from_extra(master.extra) or Structure({})
    dated = [stored for stored, role in structure.roles.items() if "calendar" in (role.times or {})]
    attrs = read_all_attrs(master) if dated else {}
    return any(
        not same_attr(attrs.get(stored, {}).get(key), structure.added[stored][key])
        for stored in dated
        for key in ("units", "calendar")
    )


def _is_edited_for_netcdf(master: Master) -> bool:
    if master.is_pristine:
        return False
    return needs_netcdf_view(master) or any(map(_has_other_time_units, master.groups_within()))


def container_for_xarray(entry: Container) -> Container:
    """A merged file whose manifest no longer describes its contents opens as an ordinary netCDF file."""
    master = entry.master
    if master and master.manifest.merged and _is_edited_for_netcdf(master):
        return FileContainer(entry.path)
    return entry


def store_catalogue(master: Master, name: str | None, *, lead_first: bool, flags: bool) -> Catalogue:
    """The group that `name` leads into. If the name goes on, only those variables and their coordinates.

    Views have the axes of the files, so that nothing is transposed, unless the rows must be `lead_first`.
    """
    container, name = StoreContainer(master).locate(name or "")
    master = container.master
    schema = master.schema
    recorded = Structure.from_extra(master.extra)
    structure = recorded or Structure({})
    dims: dict[str, tuple[str, ...]] = {schema.dim: (schema.dim,)} if schema.ids else {}
    dims |= {
        stored: (schema.dim, *variable.dims) if lead_first else master.dims_of(stored)
        for stored, variable in schema.variables.items()
    }
    dims |= {stored: variable.dims for stored, variable in schema.statics.items()}
    attrs = {
        owner: _without_added(decode_attrs(found), structure.added.get(owner, {}))
        for owner, found in read_all_attrs(master).items()
    }
    entries, indexed = {}, set(structure.indexed)
    for stored in dict.fromkeys([*(stored for stored in structure.roles if stored in dims), *dims]):
        role = structure.roles.get(stored) or Role(coord=dims[stored] == (stored,))
        if role.coord and stored not in structure.roles:
            indexed.add(stored)
        times = role.times or {}
        view = View.of(container.source(stored, lead_first=lead_first))
        stored_axis = schema.variables[stored].axis if stored in schema.variables else 0
        axis = (stored_axis if lead_first else 0) if stored_axis else role.axis
        dtype = np.dtype(object) if "calendar" in times else view.dtype
        own_attrs, encoding = restored(attrs.get(stored, {}), structure.notes.get(stored, {}), dtype)
        note, variable = structure.notes.get(stored, {}), schema.arrays[stored]
        sizes = list(zip(dims[stored], view.shape, strict=True))
        encoding |= _given_encoding(note, variable, dict(from_front(sizes, axis) if axis else sizes))
        entries[own_name(stored)] = Entry(
            view,
            dims[stored],
            own_attrs,
            encoding | ({"calendar": times["calendar"]} if "calendar" in times else {}),
            coord=role.coord,
            axis=axis,
            note=note,
            added=structure.added.get(stored, {}),
            convert=partial(decode_dates, calendar=times) if "calendar" in times else None,
            zone=times.get("zone"),
        )
    catalogue = Catalogue(
        str(master.path),
        entries,
        schema.dim,
        attrs[ROOT],
        indexed=frozenset(indexed),
        levels=structure.levels,
        unlimited=frozenset(schema.unlimited),
        note=structure.notes.get(ROOT, {}),
        added=structure.added.get(ROOT, {}),
        array_name={} if structure.array is None else {structure.array: structure.name},
        flags=flags_of_group(master) if flags else None,
        name=name,
        groups=container.groups,
        is_store=True,
        names_axes=recorded is not None,
        is_dataset=recorded is not None and recorded.array is None,
    )
    return catalogue.about(_names_matching(catalogue, name)) if name else catalogue


def _given_encoding(
    note: Mapping[str, Any], variable: Variable, sizes_by_dim: Mapping[str, int]
) -> dict[str, Any]:
    """What a variable was given of chunks, codec and type."""
    given = {key: tuple(own) if isinstance(own, list) else own for key, own in note.get("given", {}).items()}
    if "enum_name" in given or ("encoded" in note and variable.dtype.kind in "iuf"):
        name = given.pop("enum_name", None)
        marks = dict(variable.dtype.metadata or {}, enum_name=name)
        if variable.dtype.kind in "iufc":
            given["dtype"] = np.dtype(variable.dtype.str, metadata=marks) if name else variable.dtype
    if given.pop("marks_nan", False) and variable.dtype.kind == "f":
        given["_FillValue"] = variable.dtype.type(np.nan)
    if sizes := next((given[key] for key in CHUNK_KEYS if key in given), None):
        given |= {"original_shape": tuple(sizes_by_dim.values()), "contiguous": False}
        given["preferred_chunks"] = dict(zip(sizes_by_dim, sizes, strict=False))
    return given | (keys_of(variable.compressor) if variable.compressor else {})


def _without_added(attrs: dict[str, Any], added: Mapping[str, str]) -> dict[str, Any]:
    """Leave out the attributes that we added for netCDF readers."""
    return {k: v for k, v in attrs.items() if not (isinstance(v, str) and added.get(k) == v)}


def _names_matching(catalogue: Catalogue, name: str) -> list[str]:
    path = name.strip("/")
    names = [own for own in catalogue.entries if own == path or own.startswith(f"{path}/")]
    names = names or [own for own, alias in catalogue.array_name.items() if alias == name]
    if not names:
        raise UnknownNameError(
            f"{catalogue.where} has no variable {name!r}; expected one of {list(catalogue.entries)}"
            f"{catalogue.hint_at_groups}."
        )
    return names
