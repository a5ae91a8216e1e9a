"""What other tools have changed in, or added to, a master or a merged file.

A merged file belongs to its user. While its variables are as the manifest says, it is still a merged file,
and what was added goes with it when it is written anew. Otherwise it is an ordinary HDF5 file.
"""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import RESERVED, foreign_attrs, ordered_group
from dask_h5dist._hdf5.datasets import holds_type
from dask_h5dist._hdf5.handles import H5PY_ERRORS
from dask_h5dist._hdf5.links import links_below
from dask_h5dist._hdf5.netcdf import TIME_ATTRS, derived_attrs
from dask_h5dist._hdf5.open import is_damage, open_ordinary, open_self_contained
from dask_h5dist._hdf5.records import read_record
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._model.attributes import FILLS, PACKING, ROOT, agree_on, same_attr
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.tree import FileTree, TreeDataset, tree_of
from dask_h5dist.errors import ArgumentError

# CF attributes that change how a variable's numbers are read. So does `units`, if it counts from a date.
_CF_DECODING = {*PACKING, *FILLS, "_Unsigned", "calendar", "coordinates"}
_LABELS = "DIMENSION_LABELS"


def _our_attrs(root: Any, path: Path) -> dict[str, dict[str, str]]:
    """The attributes that we stored: the kind of each (see `kind_of`), by owner and name."""
    record = read_record(root[PRIVATE], "annex", path) if PRIVATE in root else None
    return {owner: dict(kinds) for owner, kinds in (record or {}).get("attrs", {}).items()}


def _exists(file: Any, name: str) -> bool:
    parts = name.split("/")
    paths = ("/".join(parts[: depth + 1]).encode() for depth in range(len(parts)))
    return all(file.id.links.exists(path) for path in paths)


def is_intact(file: Any, name: str, entry: TreeDataset, path: Path) -> bool:
    """Whether a dataset of a merged file is still the one that we wrote, but for its values."""
    if not _exists(file, name) or not isinstance(dataset := file[name], h5py.Dataset):
        return False
    # One that was deleted and made again has lost its dimension scales.
    has_scales = not entry.shape or "DIMENSION_LIST" in dataset.attrs or "CLASS" in dataset.attrs
    fits = dataset.shape == entry.shape and holds_type(dataset.dtype, entry.dtype)
    return has_scales and fits and _keeps_time_units(file, name, entry, path)


def _keeps_time_units(file: Any, name: str, entry: TreeDataset, path: Path) -> bool:
    """Whether the integers of a time type still count what the type says."""
    derived = derived_attrs(entry)
    if entry.dtype.kind not in "mM":
        return not entry.time_unit or agree_on("units", file[name].attrs, derived)
    found, given = file[name].attrs, _our_attrs(file, path).get(name, {}).keys()
    if given & set(TIME_ATTRS):  # The user gave these, so we derived none.
        return True
    same = all(same_attr(found.get(key), derived.get(key)) for key in ("units", "calendar"))
    return same and not {"scale_factor", "add_offset"} & (set(found) - given)


def matches_manifest(file: Any, manifest: Manifest, path: Path) -> bool:
    """Whether a merged file still has the datasets and dimensions that its manifest lists."""
    tree = tree_of(manifest)
    for name, dataset in tree.datasets.items():
        try:
            if not is_intact(file, name, dataset, path):
                return False
        except H5PY_ERRORS as error:
            # Damage is no edit. It is reported when this dataset is read, and must not hide the others.
            if not is_damage(error):
                raise
    return all(_exists(file, dim) for dim in tree.bare_dims)


def _attributes(root: Any, owner: str) -> Iterator[tuple[str, Any]]:
    """The names and low-level IDs of a node's attributes, without HDF5's and netCDF's bookkeeping.

    The node is not opened, since for a virtual dataset that would parse all its mappings.
    """
    for index in itertools.count():
        try:
            attribute = h5py.h5a.open(root.id, obj_name=(owner or ".").encode(), index=index)
        except (KeyError, RuntimeError, OSError):  # h5py can count attributes only on an open node.
            return
        if not RESERVED.fullmatch(name := attribute.name.decode(errors="surrogateescape")):
            yield name, attribute


def _owners(tree: FileTree, noted: Collection[str]) -> tuple[list[str], set[str]]:
    """The datasets of ours that can have attributes, and the groups that we made."""
    datasets = list(tree.datasets)
    groups = {*tree.groups, *noted}.difference(datasets)
    for name in (*datasets, *noted):
        while name := posixpath.dirname(name):
            groups.add(name)
    return datasets, groups


def _is_netcdf_text(attribute: Any) -> bool:
    """Whether netCDF-C wrote this as characters. h5py pads its strings in another way."""
    kind = attribute.get_type()
    is_fixed_text = kind.get_class() == h5py.h5t.STRING and not kind.is_variable_str()
    return is_fixed_text and kind.get_strpad() == h5py.h5t.STR_NULLTERM


def _is_rewritten(attribute: Any, kind: str) -> bool:
    """Whether netCDF-C has replaced an attribute of ours. It writes a single value as an array of one."""
    is_sequence = kind.removeprefix("=").startswith(("array", "list", "tuple"))
    return _is_netcdf_text(attribute) or (attribute.shape == (1,) and not is_sequence)


def _text_as_str(attribute: Any, value: Any) -> Any:
    if _is_netcdf_text(attribute) and not attribute.shape:
        return "" if isinstance(value, h5py.Empty) else value.decode(errors="surrogateescape")
    return value[0] if attribute.shape == (1,) and isinstance(value[0], str) else value


def added_attrs(root: Any, tree: FileTree, path: Path) -> dict[str, dict[str, Any]]:
    """The attributes that another tool has added to our nodes, or netCDF-C has replaced, by owner."""
    ours = _our_attrs(root, path)
    added: dict[str, dict[str, Any]] = {}
    for owner in itertools.chain(*_owners(tree, ours)):
        kinds = ours.get(owner, {})
        derived = derived_attrs(tree.datasets[owner]) if owner in tree.datasets else {}
        candidates = {
            name: attribute
            for name, attribute in _attributes(root, owner)
            if (
                _is_rewritten(attribute, kinds[name])
                if name in kinds
                else not _has_value(attribute, derived.get(name))
            )
        }
        if not candidates:
            continue
        for name, stored in foreign_attrs(root[owner or "."]).items():
            if name in candidates:
                value = _text_as_str(candidates[name], stored)
                if name in kinds or not same_attr(value, derived.get(name)):
                    added.setdefault(owner, {})[name] = value
    return added


def _has_value(attribute: Any, value: Any) -> bool:
    if value is None or attribute.shape != ():
        return False
    found = np.empty((), attribute.dtype)
    attribute.read(found)
    return same_attr(found[()], value.encode() if isinstance(value, str) else value)


def added_nodes(root: Any, tree: FileTree, path: Path) -> list[str]:
    """The datasets, groups and links that another tool has put beside ours."""
    datasets, groups = _owners(tree, _our_attrs(root, path))
    ours = {*datasets, *groups}
    if PRIVATE in root:  # Otherwise skerch wrote the file, which has no dimensions.
        ours |= {PRIVATE, *tree.bare_dims}
    present = [group for group in sorted(groups) if not group or _exists(root, group)]
    members = [posixpath.join(group, name) for group in present for name in root[group or "."]]
    return [name for name in members if name not in ours]


@fetching
def additions_of(master: Master) -> list[str]:
    """As `added_nodes`, for a file that is not open."""
    if master.is_pristine:
        return []
    with open_self_contained(master.own_file) as file:
        return added_nodes(file, tree_of(master.manifest), master.path)


def _may_be_edited_merge(master: Master) -> bool:
    return master.manifest.merged is not None and not master.manifest.is_skerch and not master.is_pristine


@fetching
def is_edited(master: Master) -> bool:
    """Whether a merged file shows signs of an edit, so that the checksums of its strings may be stale."""
    if not _may_be_edited_merge(master):
        return False
    tree, path = tree_of(master.manifest), master.path
    with open_self_contained(path) as file:
        if added_nodes(file, tree, path) or added_attrs(file, tree, path).keys() - {ROOT}:
            return True
        return any(_is_netcdf_text(attribute) for _, attribute in _attributes(file, ROOT))


def _changes_decoding(owner: str, name: str, value: Any) -> bool:
    if owner == ROOT:
        return name == "coordinates"
    return name in _CF_DECODING or (name == "units" and " since " in str(value))


@fetching
def needs_netcdf_view(master: Master) -> bool:
    """Whether a merged file has gained nodes, or attributes that change how its numbers are decoded."""
    if not _may_be_edited_merge(master):
        return False
    tree, path = tree_of(master.manifest), master.path
    with open_self_contained(path) as file:
        return bool(added_nodes(file, tree, path)) or any(
            _changes_decoding(owner, name, value)
            for owner, attrs in added_attrs(file, tree, path).items()
            for name, value in attrs.items()
        )


@fetching
def flags_dataset(path: Path) -> str | None:
    """The name of our flags in an edited merged file or a copy of one. None if that is not certain."""
    with open_ordinary(path) as file:
        if not _exists(file, PRIVATE):
            return None
        names = [name for name in file if re.fullmatch("flags_*", name)]
        texts = [name for name in names if getattr(file.get(name), "dtype", None) == np.dtype(object)]
    return texts[0] if len(texts) == 1 else None


def _holds_references(node: Any) -> bool:
    kinds = [node.attrs.get_id(name).get_type() for name in node.attrs]
    if isinstance(node, h5py.Dataset):
        kinds.append(node.id.get_type())
    return any(kind.detect_class(h5py.h5t.REFERENCE) for kind in kinds)


def _is_own_node(file: Any, name: str) -> bool:
    return isinstance(file.get(name, getlink=True), h5py.HardLink)


def _refuse_unmovable(file: Any, tree: FileTree, path: Path, added: list[str]) -> None:
    """A reference is an address in the old file, so it would point at something else in a new one."""
    dims = {dim for dataset in tree.datasets.values() for dim in dataset.dims}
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
    for owner in itertools.chain(*_owners(tree, _our_attrs(file, path)), tree.bare_dims):
        for name, attribute in _attributes(file, owner):
            if attribute.get_type().detect_class(h5py.h5t.REFERENCE):
                raise ArgumentError(
                    f"The attribute {name!r} of '/{owner}' in {path} holds references, which cannot move "
                    "to a new file, and it would be lost. Remove it first."
                )


@fetching
def check_additions_can_move(master: Master) -> None:
    """Refuse, before anything is written, a job that would have to drop what another tool has added."""
    if master.is_pristine:
        return
    tree, path = tree_of(master.manifest), master.own_file
    with open_self_contained(path) as file:
        _refuse_unmovable(file, tree, path, added_nodes(file, tree, path))


def _copy_dimension_notes(file: Any, tree: FileTree, target: Any, wanted: Collection[str]) -> bool:
    """Copy the labels of axes and the attributes of bare dimensions, which the metadata has no place for."""
    bare = tree.bare_dims.intersection(wanted)
    notes = {dim: foreign_attrs(file[dim]) for dim in bare if any(_attributes(file, dim))}
    for name in (*tree.datasets, *bare):
        is_there = name in wanted and _exists(file, name)
        if is_there and h5py.h5a.exists(file.id, _LABELS.encode(), obj_name=name.encode()):
            notes.setdefault(name, {})[_LABELS] = file[name].attrs[_LABELS]
    for name, attrs in notes.items():
        # In a master without virtual datasets, empty groups stand in for them.
        node = target[name] if _exists(target, name) else ordered_group(target, name)
        node.attrs.update(attrs)
    return bool(notes)


def copy_additions(old: Master, target: Any, successor: Manifest) -> bool:
    """Copy what was added to a file into its successor, but for what `added_attrs` finds.

    False if nothing was.
    """
    if old.is_pristine:
        return False
    tree, new, path = tree_of(old.manifest), tree_of(successor), old.own_file
    with open_self_contained(path) as file:
        if added := added_nodes(file, tree, path):
            _refuse_unmovable(file, tree, path, added)
        has_notes = _copy_dimension_notes(file, tree, target, {*new.datasets, *new.bare_dims})
        for name in added:
            if _exists(target, name):
                raise ArgumentError(
                    f"{name!r} was added to {path} by another tool, and would be lost; choose another name."
                )
            if _is_own_node(file, name):
                file.copy(name, target, name)
            else:
                target[name] = file.get(name, getlink=True)
    return has_notes or bool(added)
