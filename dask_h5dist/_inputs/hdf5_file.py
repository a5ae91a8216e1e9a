"""Datasets in files that something else wrote."""

from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._hdf5.datasets import holds_type
from dask_h5dist._hdf5.flags import has_flags
from dask_h5dist._hdf5.layout import describe_dataset
from dask_h5dist._hdf5.links import open_node, raw_files
from dask_h5dist._hdf5.open import open_ordinary, versions_of
from dask_h5dist._hdf5.records import is_netcdf_copy, read_record, read_stamp
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._hdf5.walk import walk
from dask_h5dist._model.dtypes import dtype_from_json, varies_in_length
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.source import DatasetSpec, Piece, Source
from dask_h5dist._model.tree import tree_of
from dask_h5dist._read.virtual import virtual_source
from dask_h5dist._store.external_edits import is_edited, is_intact, matches_manifest
from dask_h5dist.errors import ArgumentError, UnknownNameError

DTYPE_RECORD = "_h5dist_dtype"  # On a lone dataset of ours whose type HDF5 cannot express.

_LISTED = 30


def _listing(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more (see `h5dist info`)" if len(names) > _LISTED else ""
    return f"{names[:_LISTED]}{more}"


def offered_names(path: Path) -> str:
    """The hint for a wrong name."""
    return _listing([node.name for node in walk(path) if node.kind != "group"])


def own_datasets(path: Path) -> list[str]:
    """Every dataset in the file itself, once each."""
    return [node.name for node in walk(path, follow_links=False) if node.is_dataset and not node.is_alias]


def _main_datasets(file: Any, path: Path) -> list[str]:
    """The datasets that a file is about: not its flags, nor the dimensions and coordinates of netCDF."""
    stamp = read_stamp(file, path)
    if stamp and not stamp.get("merged"):
        return list(stamp.get("schema", {}).get("variables", ())) or own_datasets(path)
    if has_flags(file):
        return ["data"]
    nodes = [node for node in walk(path) if not node.is_alias and node.kind not in ("group", "dangling link")]
    data = [node for node in nodes if node.kind not in ("scale", "dimension")]
    names = [node.name for node in data or nodes]
    if len(names) == 2 and "flags" in names and file.id.links.exists(PRIVATE.encode()):
        names.remove("flags")  # It was once a merged file.
    return names


@fetching
def only_dataset(path: Path) -> str:
    with open_ordinary(path) as file:
        names = _main_datasets(file, path)
    if len(names) != 1:
        held = f"the datasets {_listing(names)}; choose one by its name" if names else "no dataset"
        raise ArgumentError(f"{path} holds {held}.")
    return names[0]


def _merged_spec(file: Any, path: Path, name: str) -> DatasetSpec | None:
    """For a variable of a merged file, unless another tool has made it something else."""
    manifest = Manifest.from_json(read_record(file[PRIVATE], "manifest", path))
    master, stored = Master(path, manifest).locate(name)
    schema, entries = master.schema, tree_of(manifest).datasets
    variable, flags = schema.variables.get(stored), master.full_name(schema.flags)
    if variable is None or not is_intact(file, name.lstrip("/"), entries[master.full_name(stored)], path):
        return None
    # Without flags it is not checked as a file of ours, whose strings must match their checksums.
    is_ours = is_intact(file, flags, entries[flags], path)
    if is_ours and varies_in_length(variable.dtype):
        is_ours = matches_manifest(file, manifest, path) and not is_edited(master)
    # Integers that are dates go with the units that the file gives them.
    step = variable.step if variable.dtype.kind in "mM" else 1
    return DatasetSpec(
        name,
        variable.dtype,
        encoded=True,
        flags=flags if is_ours else None,
        lead_axis=variable.axis,
        step=step,
    )


def spec_of(file: Any, dataset: Any, path: Path, name: str) -> DatasetSpec:
    """How to read a dataset: as h5py does, unless it is a variable of ours or has our note of its type."""
    stamp = read_stamp(file, path)
    if stamp.get("merged") and (spec := _merged_spec(file, path, name)):
        return spec
    schema = stamp.get("schema", {})
    if variable := schema.get("variables", {}).get(name.lstrip("/")):
        dtype, axis = dtype_from_json(variable["dtype"]), variable.get("axis", 0)
        return DatasetSpec(name, dtype, encoded=True, flags=schema["flags"], lead_axis=axis)
    noted = None if is_netcdf_copy(file) else read_record(dataset, DTYPE_RECORD, path)
    if noted and holds_type(dataset.dtype, dtype := dtype_from_json(noted)):
        return DatasetSpec(name, dtype, encoded=True)
    return DatasetSpec(name, dataset.dtype.base, needs=versions_of(raw_files(path, dataset.id)))


@fetching
def ordinary_source(path: Path, name: str | None) -> Source:
    name = only_dataset(path) if name is None else name
    with open_node(path, name) as target:
        (home, inner, file), dataset = target, target.node
        if not isinstance(dataset, h5py.Dataset):
            raise UnknownNameError(f"{path} has no dataset {name!r}; expected one of {offered_names(path)}.")
        if dataset.is_virtual:
            return virtual_source(home, inner, file)
        layout = describe_dataset(dataset.id)
        spec, shape = spec_of(file, dataset, home, inner), layout.shape
        tag = read_stamp(file, home).get("tag", "") if spec.flags else ""
    piece = Piece(str(home), spec, shape, 0, shape[0] if shape else 1, tag=tag)
    return Source(
        shape,
        spec.dtype,
        [piece],
        chunks=(*layout.chunks, *shape[len(layout.chunks) :]) if layout.chunks else None,
    )
