"""The datasets below a group, in a store or any HDF5 file, with their attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._hdf5.links import locate_node
from dask_h5dist._hdf5.netcdf import is_bare
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._inputs.concat import concatenate, source_of
from dask_h5dist._inputs.discover import list_inputs, path_of
from dask_h5dist._inputs.meaning import refuse_mixed_meanings
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.source import Source
from dask_h5dist._store.external_edits import is_edited
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist.errors import ArgumentError, UnknownNameError


@dataclass(frozen=True, slots=True, eq=False)
class Group:
    """Names are relative to the group, whose own attributes have the owner ""."""

    sources: dict[str, Source]
    attrs: dict[str, dict[str, Any]]
    extra: dict[str, Any]  # What an adaptor noted in the store.


def _clean(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def _join(group: str, name: str) -> str:
    return f"{group}/{name}".strip("/")


def _is_within(name: str, group: str) -> bool:
    return not group or name == group or name.startswith(f"{group}/")


def _storable(value: Any) -> Any:
    """An attribute without a value, as netCDF writes for an empty string, becomes an empty array."""
    return np.empty(0, value.dtype) if isinstance(value, h5py.Empty) else value


@dataclass(slots=True)
class _Walk:
    """A tour of an ordinary file. It follows links, as h5py's indexing would."""

    path: Path
    group: str
    shapes: dict[str, Any] = field(default_factory=dict)
    scales: dict[str, bool] = field(default_factory=dict)  # Whether each holds values.
    attrs: dict[str, dict[str, Any]] = field(default_factory=dict)

    def visit(self, name: str, above: frozenset[Any] = frozenset(), *, descend: bool = True) -> None:
        home, inner = locate_node(self.path, _join(self.group, name))
        with open_ordinary(home) as file:
            node = file.get(inner.encode(errors="surrogateescape"))
            if not isinstance(node, h5py.Dataset | h5py.Group):
                return  # A named type, or a soft link to nothing.
            identity = (home, h5py.h5o.get_info(node.id).addr)
            if identity in above:
                return
            self.attrs[name] = {key: _storable(value) for key, value in foreign_attrs(node).items()}
            if isinstance(node, h5py.Dataset):
                self.shapes[name] = node.shape
                if node.is_scale:
                    self.scales[name] = not is_bare(node)
                return
            members = [m if isinstance(m, str) else m.decode(errors="surrogateescape") for m in node]
        for member in members if descend else ():
            if member != PRIVATE:
                self.visit(_join(name, member), above | {identity})

    def fields(self, wanted: Sequence[str]) -> list[str]:
        """A dimension scale is a field only if it is named, or is shaped like the data."""
        data = {shape for name, shape in self.shapes.items() if name not in self.scales}
        return [
            name
            for name, shape in self.shapes.items()
            if name in wanted or (self.scales.get(name, True) and (not data or shape in data))
        ]


def _in_file(path: Path, group: str, wanted: Sequence[str]) -> tuple[list[str], dict[str, dict[str, Any]]]:
    walk = _Walk(path, group)
    for name in wanted:
        parts = name.split("/") if name else []
        for depth in range(len(parts)):
            walk.visit("/".join(parts[:depth]), descend=False)
        walk.visit(name)
    return walk.fields(wanted), walk.attrs


def _in_store(
    master: Master, group: str, wanted: Sequence[str]
) -> tuple[list[str], dict[str, dict[str, Any]]]:
    schema = master.manifest.schema
    # These are no part of the tree that was stored, so they come only when named.
    beside = [*schema.statics, *([schema.dim] if schema.ids else [])]
    names = []
    for full in (_join(group, name) for name in wanted):
        names += [full] if full in beside else [name for name in schema.variables if _is_within(name, full)]
    if master.manifest.merged and (not names or is_edited(master)):
        return _in_file(master.path, group, wanted)
    owners = read_all_attrs(master)
    attrs = {owner[len(group) :].lstrip("/"): a for owner, a in owners.items() if _is_within(owner, group)}
    return [name[len(group) :].lstrip("/") for name in dict.fromkeys(names)], attrs


def _fields(
    entry: Path | Master, group: str, wanted: Sequence[str]
) -> tuple[list[str], dict[str, dict[str, Any]]]:
    return _in_store(entry, group, wanted) if isinstance(entry, Master) else _in_file(entry, group, wanted)


def open_group(given: Any, group: str, names: Sequence[str] | None) -> Group:
    """Every array below a group, or only those at and below `names`. Several files are joined on axis 0."""
    inputs, group = list_inputs(given), _clean(group)
    labels = [path_of(entry) for entry in inputs]
    wanted = [""] if names is None else [_clean(name) for name in names]
    found, attrs = _fields(inputs[0], group, wanted)
    if "" in found:
        raise ArgumentError(f"{group!r} in {labels[0]} is a dataset, not a group; open it with h5d.load().")
    for name in wanted:
        if not any(_is_within(leaf, name) for leaf in found):
            raise UnknownNameError(
                f"{labels[0]} has no dataset at or below '/{_join(group, name)}'; "
                "h5d.list_datasets() shows what it holds."
            )
    for entry, label in zip(inputs[1:], labels[1:], strict=True):
        if odd := sorted(set(found).symmetric_difference(_fields(entry, group, wanted)[0])):
            raise ArgumentError(
                f"{labels[0]} cannot be joined with {label}: only one of them has {odd!s:.400}. "
                "Choose the fields that all have with names=[...]."
            )
    sources = {
        name: concatenate([source_of(entry, _join(group, name)) for entry in inputs], labels)
        for name in found
    }
    refuse_mixed_meanings(inputs, [_join(group, name) for name in found])
    extra = dict(inputs[0].manifest.extra) if isinstance(inputs[0], Master) else {}
    return Group(sources, attrs, extra)
