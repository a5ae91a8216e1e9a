"""What other tools have changed in, or added to, a master or a merged file.

A merged file belongs to its user. While its variables are as the manifest says, it is still a merged file,
and what was added goes with it when it is written anew. Otherwise it is an ordinary HDF5 file.
"""

import itertools
import posixpath
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import RESERVED, foreign_attrs
from dask_h5dist._hdf5.datasets import holds_type
from dask_h5dist._hdf5.links import links_below
from dask_h5dist._hdf5.netcdf import TIME_ATTRS, derived_attrs
from dask_h5dist._hdf5.open import H5PY_ERRORS, is_damage, open_self_contained
from dask_h5dist._hdf5.records import read_record
from dask_h5dist._model.attributes import ROOT, same_attr
from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.manifest import SKERCH, Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.schema import Schema
from dask_h5dist.errors import ArgumentError


def _stored_types(schema: Schema) -> dict[str, DType]:
    ids = {schema.dim: schema.ids} if schema.ids else {}
    return {name: v.dtype for name, v in {**schema.variables, **schema.statics, **ids}.items()}


def _noted_attrs(root: Any, path: Path) -> dict[str, set[str]]:
    """The names of the attributes that we were given, by owner."""
    notes = read_record(root[PRIVATE], "annex", path) if PRIVATE in root else None
    return {owner: {name for name, _ in kinds} for owner, kinds in (notes or {}).get("attrs", {}).items()}


def _exists(file: Any, name: str) -> bool:
    parts = name.split("/")
    paths = ("/".join(parts[: depth + 1]).encode() for depth in range(len(parts)))
    return all(file.id.links.exists(path) for path in paths)


def is_intact(file: Any, name: str, dtype: DType, shape: tuple[int, ...], path: Path) -> bool:
    """Whether a dataset of a merged file is still the one that we wrote, but for its values."""
    if not _exists(file, name) or not isinstance(dataset := file[name], h5py.Dataset):
        return False
    # One that was deleted and made again has lost its dimension scales.
    has_scales = not shape or "DIMENSION_LIST" in dataset.attrs or "CLASS" in dataset.attrs
    fits = dataset.shape == shape and holds_type(dataset.dtype, dtype)
    return has_scales and fits and _keeps_time_units(file, name, dtype, path)


def _keeps_time_units(file: Any, name: str, dtype: DType, path: Path) -> bool:
    """Whether the integers of a time type still count what the type says."""
    if dtype.kind not in "mM":
        return True
    found, given = file[name].attrs, _noted_attrs(file, path).get(name, set())
    if given.intersection(TIME_ATTRS):  # Then we wrote none of these.
        return True
    derived = derived_attrs(dtype)
    same = all(same_attr(found.get(key), derived.get(key)) for key in ("units", "calendar"))
    return same and not {"scale_factor", "add_offset"} & (set(found) - given)


def matches_manifest(file: Any, manifest: Manifest, path: Path) -> bool:
    """Whether a merged file still has every dataset that its manifest lists, with that shape and type."""
    schema, rows = manifest.schema, manifest.rows
    expected = {name: (v.dtype, (rows, *v.shape)) for name, v in schema.variables.items()}
    expected |= {name: (v.dtype, v.shape) for name, v in schema.statics.items()}
    expected[schema.flags] = (np.dtype("O"), (rows,))
    if schema.ids:
        expected[schema.dim] = (schema.ids.dtype, (rows,))
    for name, (dtype, shape) in expected.items():
        try:
            if not is_intact(file, name, dtype, shape, path):
                return False
        except H5PY_ERRORS as error:
            # Damage is no edit. It is reported when this dataset is read, and must not hide the others.
            if not is_damage(error):
                raise
    return True


def _attributes(root: Any, name: str) -> Iterator[Any]:
    """The low-level IDs of a node's attributes. Opening a virtual dataset would parse all its mappings."""
    for index in itertools.count():
        try:
            yield h5py.h5a.open(root.id, obj_name=(name or ".").encode(), index=index)
        except (KeyError, RuntimeError, OSError):  # h5py can count attributes only on an open node.
            return


def _owners(schema: Schema, noted: Collection[str]) -> tuple[list[str], set[str]]:
    """The datasets of ours that can have attributes, and the groups that we made."""
    datasets = [*_stored_types(schema), schema.flags]
    groups = {ROOT, *noted}.difference(datasets)
    for name in (*datasets, *noted):
        while name := posixpath.dirname(name):
            groups.add(name)
    return datasets, groups


def added_attrs(root: Any, schema: Schema, path: Path) -> dict[str, dict[str, Any]]:
    """The attributes that another tool has put on our datasets and groups, by owner."""
    noted, types, added = _noted_attrs(root, path), _stored_types(schema), {}
    for owner in itertools.chain(*_owners(schema, noted)):
        known = noted.get(owner, set())
        derived = derived_attrs(types[owner]) if owner in types else {}
        for attribute in _attributes(root, owner):
            name = attribute.name.decode(errors="surrogateescape")
            if name in known or RESERVED.fullmatch(name) or _has_value(attribute, derived.get(name)):
                continue
            found = foreign_attrs(root[owner or "."]).items()
            added[owner] = {n: v for n, v in found if n not in known and not same_attr(v, derived.get(n))}
            break
    return {owner: attrs for owner, attrs in added.items() if attrs}


def _has_value(attribute: Any, value: Any) -> bool:
    if value is None or attribute.shape != ():
        return False
    found = np.empty((), attribute.dtype)
    attribute.read(found)
    return same_attr(found[()], value.encode() if isinstance(value, str) else value)


def added_nodes(root: Any, schema: Schema, path: Path) -> list[str]:
    """The datasets, groups and links that another tool has put beside ours."""
    datasets, groups = _owners(schema, _noted_attrs(root, path))
    ours = {*datasets, *groups}
    if PRIVATE in root:  # Otherwise skerch wrote the file, which has no dimensions.
        variables = [*schema.variables.values(), *schema.statics.values()]
        ours |= {PRIVATE, schema.dim, *(dim for variable in variables for dim in variable.dims)}
    present = [group for group in sorted(groups) if not group or _exists(root, group)]
    members = [posixpath.join(group, name) for group in present for name in root[group or "."]]
    return [name for name in members if name not in ours]


def additions_of(master: Master) -> list[str]:
    """As `added_nodes`, for a file that is not open."""
    with open_self_contained(master.path) as file:
        return added_nodes(file, master.manifest.schema, master.path)


def _is_netcdf_text(attribute: Any) -> bool:
    """Whether netCDF-C wrote this text. h5py pads its strings in another way."""
    kind = attribute.get_type()
    is_fixed_text = kind.get_class() == h5py.h5t.STRING and not kind.is_variable_str()
    is_own = RESERVED.fullmatch(attribute.name.decode(errors="replace"))
    return is_fixed_text and kind.get_strpad() == h5py.h5t.STR_NULLTERM and not is_own


def is_edited(master: Master) -> bool:
    """Whether a merged file holds more than its manifest can show, which has room for global attributes."""
    schema, path = master.manifest.schema, master.path
    if not master.manifest.merged or master.manifest.store == SKERCH:
        return False
    with open_self_contained(path) as file:
        if added_nodes(file, schema, path) or added_attrs(file, schema, path).keys() - {ROOT}:
            return True
        owners = {ROOT, *_noted_attrs(file, path)}
        return any(_is_netcdf_text(attribute) for owner in owners for attribute in _attributes(file, owner))


def _holds_references(node: Any) -> bool:
    kinds = [node.attrs.get_id(name).get_type() for name in node.attrs]
    if isinstance(node, h5py.Dataset):
        kinds.append(node.id.get_type())
    return any(kind.detect_class(h5py.h5t.REFERENCE) for kind in kinds)


def _is_own_node(file: Any, name: str) -> bool:
    return isinstance(file.get(name, getlink=True), h5py.HardLink)


def _refuse_unmovable(file: Any, schema: Schema, path: Path, added: list[str]) -> None:
    """A reference is an address in the old file, so it would point at something else in a new one."""
    dims = {schema.dim, *(dim for variable in schema.variables.values() for dim in variable.dims)}
    for name in added:
        nodes = [file[name]] if _is_own_node(file, name) else []
        if nodes and isinstance(group := nodes[0], h5py.Group):
            nodes += [
                group[below] for below, kind in links_below(group).items() if kind == h5py.h5l.TYPE_HARD
            ]
        if name in dims or any(map(_holds_references, nodes)):
            raise ArgumentError(
                f"{name!r} was added to {path} by another tool. It has dimensions or references, which "
                "cannot move to a new file, and it would be lost. Move it to a file of its own first; "
                "to recompress a merged file with it, use nccopy or h5repack."
            )
    for owner in itertools.chain(*_owners(schema, _noted_attrs(file, path))):
        for attribute in _attributes(file, owner):
            name = attribute.name.decode(errors="replace")
            if not RESERVED.fullmatch(name) and attribute.get_type().detect_class(h5py.h5t.REFERENCE):
                raise ArgumentError(
                    f"The attribute {name!r} of '/{owner}' in {path} holds references, which cannot move "
                    "to a new file, and it would be lost. Remove it first."
                )


def check_additions_can_move(master: Master) -> None:
    """Refuse, before anything is written, a job that would have to drop what another tool has added."""
    schema, path = master.manifest.schema, master.path
    with open_self_contained(path) as file:
        _refuse_unmovable(file, schema, path, added_nodes(file, schema, path))


def copy_additions(path: Path, schema: Schema, target: Any) -> None:
    """Copy the nodes that were added to the file at `path` into its successor. Attributes go by the annex."""
    with open_self_contained(path) as file:
        if added := added_nodes(file, schema, path):
            _refuse_unmovable(file, schema, path, added)
        for name in added:
            if _is_own_node(file, name):
                file.copy(name, target, name)
            else:
                target[name] = file.get(name, getlink=True)
