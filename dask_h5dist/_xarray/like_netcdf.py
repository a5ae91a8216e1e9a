"""Where the engine follows xarray's netCDF engines in details that `open_dataset` has no need of."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.links import open_node, own_children
from dask_h5dist._hdf5.remote import explore, fetching
from dask_h5dist._model.urls import as_path
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.conventions import PhonyNames, Scales, netcdf_attrs
from dask_h5dist._xarray.from_file import group_paths
from dask_h5dist.errors import ArgumentError, UnknownNameError


class GroupNotFoundError(UnknownNameError, OSError):
    """xarray's own engines raise `OSError` for an absent group."""


@fetching
def require_group(path: Path, group: str | None) -> None:
    """Raise unless the file has a group or dataset of this name."""
    with open_node(path, group or "/") as target:
        if target.node is not None:
            return
    others = [f"/{name}" for name in group_paths(path, "")]
    raise GroupNotFoundError(
        f"{path} has no dataset or group {group!r}; group not found among {others[:30]}."
    )


@fetching
def phony_names(path: Path | None, phony_dims: str | None) -> PhonyNames:
    """With "sort", the names are numbered through the whole file, whichever group is opened."""
    if phony_dims not in (None, "access", "sort"):
        raise ArgumentError(f"phony_dims={phony_dims!r}; expected 'sort' or 'access'.")
    names = PhonyNames()
    if phony_dims == "sort" and path is not None:
        with open_node(path, "/") as root:
            _name_axes_below(root.file, root.node, names, set())
    return names


def _name_axes_below(file: Any, group: h5py.Group, names: PhonyNames, seen: set[Any]) -> None:
    explore(file, group)
    seen.add(group.id)
    names.by_length(group, Scales(group))
    for child in own_children(group, h5py.Group).values():
        if child.id not in seen:
            _name_axes_below(file, child, names, seen)


def _with_enum_name(entry: Entry, group: h5py.Group) -> Entry:
    labels, dtype = h5py.check_enum_dtype(entry.view.dtype), entry.view.dtype
    for name, kind in own_children(group, h5py.Datatype).items():
        if kind.dtype == dtype and h5py.check_enum_dtype(kind.dtype) == labels:
            named = np.dtype(dtype.str, metadata={"enum": labels, "enum_name": name})
            return replace(entry, encoding={**entry.encoding, "dtype": named})
    return entry if group.name == "/" else _with_enum_name(entry, group.parent)


@fetching
def with_netcdf_details(catalogue: Catalogue, group: str | None, dropped: frozenset[str]) -> Catalogue:
    """Enums get their names, and the bounds of a dropped time its units."""
    entries = dict(catalogue.entries)
    enums = [name for name, entry in entries.items() if h5py.check_enum_dtype(entry.view.dtype)]
    if catalogue.is_store or not catalogue.is_netcdf or not (enums or dropped):
        return catalogue
    with open_node(as_path(catalogue.where), group or "/") as target:
        node = target.node if isinstance(target.node, h5py.Group) else target.node.parent
        entries |= {name: _with_enum_name(entries[name], node) for name in enums}
        for name, dataset in own_children(node, h5py.Dataset).items():
            attrs = netcdf_attrs(dataset) if name in dropped and "bounds" in dataset.attrs else {}
            bounds = str(attrs.get("bounds"))
            if bounds in entries and "since" in str(attrs.get("units")):
                inherited: dict[str, Any] = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
                entries[bounds] = replace(entries[bounds], attrs={**inherited, **entries[bounds].attrs})
    return replace(catalogue, entries=entries)
