"""What a store holds besides its partitions: attributes, IDs and small static variables.

The master has this metadata for every group, and a plan for its own. The first partition has a copy of the
root's, for rebuilding a lost master.
"""

import io
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._hdf5.attrs import foreign_attrs, ordered_group, read_attrs, write_attrs
from dask_h5dist._hdf5.datasets import write_array
from dask_h5dist._hdf5.index import FileIndex, read_index, refuse_zeroed_index
from dask_h5dist._hdf5.netcdf import mark_gaps
from dask_h5dist._hdf5.open import open_from_blob, translate_damage
from dask_h5dist._hdf5.records import read_record, read_stamp, write_record
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import storage
from dask_h5dist._model.attributes import ROOT, Attrs
from dask_h5dist._model.compatibility import Description
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master, lone_source
from dask_h5dist._model.names import PRIVATE, Template
from dask_h5dist._model.schema import GZIP, Schema, Variable
from dask_h5dist._model.times import CALENDAR_UNITS, divided
from dask_h5dist._model.tree import tree_of
from dask_h5dist._read.reader import read_source
from dask_h5dist._read.verify import check_structures
from dask_h5dist._store.external_edits import added_attrs

IN_PARTITION = f"{PRIVATE}/annex/"
_ATTRS_SECTION = "attrs"  # In the index: the attributes once more, as a small HDF5 file under its checksum.


@dataclass(frozen=True, slots=True, eq=False)
class StoreMetadata:
    """Of one group."""

    attrs: Attrs = field(default_factory=dict)  # By owner: ROOT or a dataset.
    ids: Array | None = None
    statics: Mapping[str, Array] = field(default_factory=dict)  # Those that lie in no partition.
    # The group's `token`, `blocks` and `extra`, which the partitions' headers do not repeat.
    job_info: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Snapshot:
    """All that a master says of one version."""

    manifest: Manifest
    metadata: Mapping[str, StoreMetadata]  # By group.


def empty_store(store: str, template: Template) -> Snapshot:
    """What the first change to a store applies to. The commit gives it its version and lineage."""
    return Snapshot(
        Manifest(store=store, template=template, groups={}, sealed=True, lineage="", version=""), {}
    )


def _path_of(group: str, name: str) -> str:
    return posixpath.join(group, name).rstrip("/")


def _write_attrs(root: Any, attrs: Attrs, **notes: Any) -> None:
    private, kinds = ordered_group(root, PRIVATE), {}
    for owner, own in attrs.items():
        node = root[owner] if owner != ROOT and owner in root else ordered_group(root, owner)
        kinds[owner] = write_attrs(node, own, private)
    write_record(private, "annex", {"attrs": kinds, **notes})


def _attrs_image(attrs: Attrs) -> bytes:
    buffer = io.BytesIO()
    if attrs:
        with h5py.File(buffer, "w", libver=("v108", "v110")) as image:
            _write_attrs(image["/"], attrs)
    return buffer.getvalue()


def write_metadata(
    file: NewFile,
    schemas: Mapping[str, Schema],
    metadata: Mapping[str, StoreMetadata],
    prefix: str = "",
    unlimited_axes: Callable[[str], Collection[int]] = lambda name: (),
) -> None:
    """Write it, by group, after the variables.

    If the file lacks those, empty groups carry their attributes.
    """
    root = ordered_group(file.h5["/"], prefix)
    arrays: dict[str, tuple[Array, Variable]] = {}
    attrs: dict[str, Mapping[str, Any]] = {}
    for group, schema in schemas.items():
        own = metadata[group]
        ordered_group(root, group)
        arrays |= {_path_of(group, n): (values, schema.statics[n]) for n, values in own.statics.items()}
        if schema.ids and own.ids is not None:
            arrays[_path_of(group, schema.dim)] = (own.ids, schema.ids)
        attrs |= {_path_of(group, owner): given for owner, given in own.attrs.items() if given}
    for name, (values, variable) in arrays.items():
        chunks = tuple(min(size, max(1, n)) for size, n in zip(variable.chunks, values.shape, strict=True))
        stored, compressor = divided(values, variable.step), variable.compressor or GZIP
        write_array(
            file, prefix + name, stored, variable.dtype, chunks, compressor, unlimited=unlimited_axes(name)
        )
    top = metadata[ROOT]
    _write_attrs(root, attrs, ids=None if top.ids is None else len(top.ids), statics=list(top.statics))
    for name, (values, variable) in arrays.items():
        if values.dtype.kind in "fmM" and (values != values).any():
            mark_gaps(root[name], variable.dtype)
    if prefix:
        write_record(root[PRIVATE], "origin", dict(top.job_info))
    else:
        file.index.sections[_ATTRS_SECTION] = _attrs_image(attrs)


def write_snapshot(file: NewFile, snapshot: Snapshot) -> None:
    schemas = {path: group.schema for path, group in snapshot.manifest.groups.items()}
    write_metadata(file, schemas, snapshot.metadata, unlimited_axes=tree_of(snapshot.manifest).unlimited_axes)


def _as_damage(path: Path) -> Any:
    return translate_damage(
        lambda cause: f"The attributes in {path} cannot be read: {cause}. Restore the file."
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """A file whose heap of strings, which HDF5 does not check, has been checked as far as it can be."""
    with _as_damage(path), storage.open_blob(path) as blob:
        if index := read_index(blob, path):
            check_structures(blob, index)
        with open_from_blob(blob) as file:
            if index is None:
                refuse_zeroed_index(blob, read_stamp(file, path))
            yield file


def _read_attrs(root: Any, path: Path, wanted: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
    private = root[PRIVATE]
    noted = read_record(private, "annex", path)["attrs"]
    return {
        owner: read_attrs(root[owner or "."], kinds, private)
        for owner, kinds in noted.items()
        if wanted(owner)
    }


def _indexed_attrs(index: FileIndex, path: Path, wanted: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
    if not (image := index.sections[_ATTRS_SECTION]):
        return {}
    with _as_damage(path), h5py.File(io.BytesIO(image), "r") as file:
        return _read_attrs(file, path, wanted)


@fetching
def _attrs_by_path(master: Master, wanted: Callable[[str], bool]) -> dict[str, dict[str, Any]]:
    path = master.own_file
    if master.index is not None:
        return _indexed_attrs(master.index, path, wanted)
    with _opened(path) as file:
        if PRIVATE not in file:  # A dataset of skerch's.
            return {ROOT: foreign_attrs(file)}
        attrs, tree = _read_attrs(file, path, wanted), tree_of(master.manifest)
        for owner, added in added_attrs(file, tree, path).items():
            if wanted(owner):
                attrs.setdefault(owner, {}).update(added)
        for owner, entry in tree.datasets.items():
            if entry.time_unit and entry.dtype.kind == "i" and owner in attrs:
                attrs[owner]["units"] = CALENDAR_UNITS  # The reader turns the file's units back into these.
        return attrs


def read_all_attrs(master: Master) -> dict[str, dict[str, Any]]:
    """The attributes of a group of a master or merged file, and of its variables, by owner."""
    holder = master.manifest.group_holding
    found = _attrs_by_path(master, lambda owner: holder(owner)[0] == master.group_path)
    return {ROOT: {}} | {holder(owner)[1]: own for owner, own in found.items()}


def description_of(master: Master) -> Description:
    return Description(master.schema, read_all_attrs(master), master.extra)


def metadata_of(master: Master) -> StoreMetadata:
    schema, group = master.schema, master.group
    return StoreMetadata(
        read_all_attrs(master),
        read_source(master.source(schema.dim)) if schema.ids else None,
        {name: read_source(master.source(name)) for name in schema.statics if name not in group.set_of},
        {"token": group.token, "blocks": group.blocks, "extra": group.extra},
    )


class _MetadataByGroup(Mapping[str, StoreMetadata]):
    """Read when it is first asked for, so that a damaged master can still be overwritten."""

    def __init__(self, master: Master) -> None:
        self._master, self._known = master, dict[str, StoreMetadata]()

    def __getitem__(self, group: str) -> StoreMetadata:
        if group not in self._known:
            self._known[group] = metadata_of(self._master.at(group))
        return self._known[group]

    def __iter__(self) -> Iterator[str]:
        return iter(self._master.manifest.groups)

    def __len__(self) -> int:
        return len(self._master.manifest.groups)


def snapshot_of(master: Master) -> Snapshot:
    return Snapshot(master.manifest, _MetadataByGroup(master))


@fetching
def read_metadata(path: Path, tag: str, schema: Schema, prefix: str = "") -> StoreMetadata:
    """The metadata of a plan, or with `IN_PARTITION` the first partition's copy."""
    with _opened(path) as file:
        root = file[prefix or "/"]
        attrs, notes = _read_attrs(root, path, lambda owner: True), read_record(root[PRIVATE], "annex", path)
        job_info = read_record(root[PRIVATE], "origin", path) or {}

    def read(name: str, variable: Variable, shape: tuple[int, ...]) -> Array:
        return read_source(lone_source(path, tag, prefix + name, variable, shape))

    statics = {name: schema.statics[name] for name in notes.get("statics", schema.statics)}
    return StoreMetadata(
        {ROOT: {}} | attrs,
        read(schema.dim, schema.ids, (notes["ids"],)) if schema.ids and notes["ids"] is not None else None,
        {name: read(name, variable, variable.shape) for name, variable in statics.items()},
        job_info,
    )
