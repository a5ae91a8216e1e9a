"""What a store holds besides its rows: attributes, IDs and static variables.

The master has this metadata at its root. The first partition has a copy, for rebuilding a lost master.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.attrs import foreign_attrs, ordered_group, read_attrs, write_attrs
from dask_h5dist._hdf5.datasets import write_array
from dask_h5dist._hdf5.netcdf import mark_gaps
from dask_h5dist._hdf5.open import open_self_contained, translate_damage
from dask_h5dist._hdf5.records import read_record, write_record
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._model.attributes import ROOT as ROOT
from dask_h5dist._model.compatibility import Description
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master, lone_source
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.schema import Schema
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.external_edits import added_attrs

IN_PARTITION = f"{PRIVATE}/annex/"


@dataclass(frozen=True, slots=True, eq=False)
class StoreMetadata:
    attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By owner: ROOT or a dataset.
    ids: Array | None = None
    statics: Mapping[str, Array] = field(default_factory=dict)
    # The manifest's `token`, `blocks` and `extra`, which the partitions' headers do not repeat.
    job_info: Mapping[str, Any] = field(default_factory=dict)


def write_metadata(file: NewFile, schema: Schema, metadata: StoreMetadata, prefix: str = "") -> None:
    """Write it after the variables, if the file has them; empty groups otherwise carry their attributes."""
    root = ordered_group(file.h5["/"], prefix)
    private = ordered_group(root, PRIVATE)
    arrays = {name: (metadata.statics[name], variable) for name, variable in schema.statics.items()}
    if schema.ids and metadata.ids is not None:
        arrays[schema.dim] = (metadata.ids, schema.ids)
    for name, (values, variable) in arrays.items():
        chunks = tuple(min(size, max(1, n)) for size, n in zip(variable.chunks, values.shape, strict=True))
        # Always gzip, so that a reader without the store's codec can still open the file.
        write_array(file, prefix + name, values, variable.dtype, chunks, "gzip")
    kinds = {}
    for owner, attrs in metadata.attrs.items():
        if attrs:
            node = root[owner] if owner != ROOT and owner in root else ordered_group(root, owner)
            kinds[owner] = write_attrs(node, attrs, private)
    for name, (values, variable) in arrays.items():
        if values.dtype.kind in "fmM" and (values != values).any():
            mark_gaps(root[name], variable.dtype)
    write_record(
        private, "annex", {"attrs": kinds, "ids": None if metadata.ids is None else len(metadata.ids)}
    )
    if prefix:
        write_record(private, "origin", dict(metadata.job_info))


@contextmanager
def _opened(path: Path, prefix: str) -> Iterator[Any]:
    with (
        translate_damage(
            lambda cause: f"The attributes in {path} cannot be read: {cause}. Restore the file."
        ),
        open_self_contained(path) as file,
    ):
        yield file[prefix or "/"]


def _read_attrs_and_id_count(
    path: Path, schema: Schema, prefix: str
) -> tuple[dict[str, dict[str, Any]], int | None]:
    with _opened(path, prefix) as root:
        if PRIVATE not in root:  # A dataset of skerch's.
            return {ROOT: foreign_attrs(root)}, None
        private = root[PRIVATE]
        notes = read_record(private, "annex", path)
        attrs = {
            owner: read_attrs(root[owner or "."], kinds, private) for owner, kinds in notes["attrs"].items()
        }
        attrs.setdefault(ROOT, {})
        for owner, added in added_attrs(root, schema, path).items():
            attrs.setdefault(owner, {}).update(added)
        return attrs, notes["ids"]


def _read_job_info(path: Path, prefix: str) -> dict[str, Any]:
    with _opened(path, prefix) as root:
        if PRIVATE not in root:
            return {}
        if plan := read_record(root[PRIVATE], "plan", path):
            return {"token": plan["token"], "blocks": len(plan["lengths"]), "extra": plan["extra"]}
        if manifest := read_record(root[PRIVATE], "manifest", path):
            return {name: manifest[name] for name in ("token", "blocks", "extra")}
        return read_record(root[PRIVATE], "origin", path) or {}


def read_all_attrs(master: Master) -> dict[str, dict[str, Any]]:
    """The attributes in a master or merged file, by owner."""
    return _read_attrs_and_id_count(master.path, master.manifest.schema, "")[0]


def description_of(master: Master) -> Description:
    return Description(master.manifest.schema, read_all_attrs(master), master.manifest.extra)


def _read_contents(path: Path, tag: str, schema: Schema, prefix: str) -> StoreMetadata:
    attrs, id_count = _read_attrs_and_id_count(path, schema, prefix)
    ids = None
    if schema.ids and id_count is not None:
        ids = read_source(lone_source(path, tag, prefix + schema.dim, schema.ids, (id_count,)))
    statics = {
        name: read_source(lone_source(path, tag, prefix + name, variable, variable.shape))
        for name, variable in schema.statics.items()
    }
    return StoreMetadata(attrs, ids, statics)


def read_metadata(path: Path, tag: str, schema: Schema, prefix: str = "") -> StoreMetadata:
    """The metadata of a master or a plan, or with `IN_PARTITION` the first partition's copy."""
    return replace(_read_contents(path, tag, schema, prefix), job_info=_read_job_info(path, prefix))


def metadata_of(master: Master) -> StoreMetadata:
    """Without `job_info`: the caller has the manifest already."""
    return _read_contents(master.path, master.manifest.store, master.manifest.schema, "")
