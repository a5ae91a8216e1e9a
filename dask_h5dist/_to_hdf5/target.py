"""The dataset that `to_hdf5` writes, checked before any work is done."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._codecs.encode import can_encode
from dask_h5dist._codecs.pipeline import Pipeline
from dask_h5dist._hdf5.handles import h5py_lock, held_open, is_writable, refuse_inherited
from dask_h5dist._hdf5.layout import describe_dataset, same_in_memory
from dask_h5dist._hdf5.links import locate_node, node_at
from dask_h5dist._hdf5.open import open_ordinary, plain_file
from dask_h5dist._hdf5.records import read_stamp
from dask_h5dist._inputs.hdf5_file import spec_of
from dask_h5dist._io import storage
from dask_h5dist._model.dtypes import OBJECT_BYTES, DType, varies_in_length
from dask_h5dist._model.names import check_name
from dask_h5dist._model.times import coarser_type
from dask_h5dist._model.urls import is_url
from dask_h5dist._store.locate import absolute, is_hdf5
from dask_h5dist.errors import (
    ArgumentError,
    ConflictError,
    ExistsError,
    FormatError,
    NotFoundError,
    UnknownNameError,
)

_LOCK_TIMEOUT_SECONDS = 30  # How long to wait for another process to close the file.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class TargetDataset:
    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: DType
    chunks: tuple[int, ...] | None  # None where h5py must do the encoding.
    pipeline: Pipeline
    exists: bool = False


def resolve(file: Any, name: str) -> tuple[Path, str, h5py.Group | None]:
    """The path, the dataset's absolute name, and the caller's h5py group if one was given."""
    check_name(name.removeprefix("/") if isinstance(name, str) else name, "The dataset")
    if not isinstance(file, h5py.Group):
        return absolute(file), "/" + name.lstrip("/"), None
    if not file or file.file.mode != "r+":
        raise ArgumentError(f"{file!r} is closed or read-only; expected a group that is open for writing.")
    refuse_inherited(file.file.id)
    return absolute(file.file.filename), name, file


def is_open_here(path: Path) -> bool:
    """Whether this process has the file open in h5py, so that no other may write to it."""
    with h5py_lock:
        held = held_open(path)
        if held is None:
            return False
        if not is_writable(held):
            raise ArgumentError(f"{path} is open read-only in this process; close it first.")
        refuse_inherited(held)
        return True


def _refuse_remote(path: Path) -> None:
    if is_url(path):
        raise ExistsError(
            f"{path} exists, and a remote file cannot be edited; write a new file, or use a store."
        )


@contextmanager
def open_for_update(path: Path, group: h5py.Group | None) -> Iterator[h5py.Group]:
    """The caller's group, or the root of the file with HDF5's own lock against other writers."""
    if group is not None:
        yield group
        return
    _refuse_remote(path)
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        try:
            file = plain_file(path, writable=True)
            break
        except BlockingIOError:  # Perhaps another of our tasks, adding another dataset.
            if time.monotonic() > deadline:
                raise ConflictError(
                    f"Another process keeps {path} open; close it there, and write again."
                ) from None
            time.sleep(0.05)
    with file:
        yield file


@contextmanager
def inspecting(path: Path, group: h5py.Group | None) -> Iterator[h5py.Group]:
    """The caller's group, or the root of a file that may be added to."""
    if group is not None:
        yield group
        return
    _refuse_remote(path)
    if storage.is_folder(path) or not is_hdf5(path):
        raise FormatError(f"{path} exists and is not an HDF5 file, so it is left alone; choose another path.")
    with open_ordinary(path) as file:
        stamp = read_stamp(file, path)
        if stamp and not stamp.get("merged"):
            raise ArgumentError(f"{path} belongs to a store; write to it through Store, or merge it first.")
        yield file


def check_vacant(root: h5py.Group, path: Path, name: str, overwrite: bool) -> None:
    """Raise unless a dataset may be linked at `name`."""
    parts = [part for part in name.split("/") if part]
    node = root["/"] if name.startswith("/") else root
    for depth, part in enumerate(parts, 1):
        link = node.get(part, getlink=True)
        if link is None:
            return
        node = None if isinstance(link, h5py.ExternalLink) else node.get(part)
        if depth < len(parts) and not isinstance(node, h5py.Group):
            raise ExistsError(f"{part!r} in {path} is not a group of that file, so {name!r} cannot be made.")
    if not (overwrite and isinstance(node, h5py.Dataset)):
        raise ExistsError(
            f"{name!r} exists in {path}; choose another name, write a window with region=, "
            "or replace a dataset with overwrite=True."
        )
    if read_stamp(root.file, path):
        raise ExistsError(f"{name!r} is part of the merged file {path}; write into it with region=.")


def check_new(path: Path, name: str, group: h5py.Group | None, overwrite: bool) -> None:
    if group is not None or storage.is_taken(path):
        with inspecting(path, group) as root:
            check_vacant(root, path, name, overwrite)


def existing_target(path: Path, name: str, group: h5py.Group | None) -> TargetDataset:
    """A dataset of which a region is to be written."""
    if group is None and not storage.exists(path):
        raise NotFoundError(f"{path} does not exist; region= writes into an existing dataset.")
    with inspecting(path, group) as root:
        home, inner = locate_node(path, name) if group is None else (path, name)
        if home != path:
            raise ArgumentError(f"{name!r} in {path} is a link to another file; write to that file.")
        dataset = node_at(root, inner) if group is None else root.get(name)
        if not isinstance(dataset, h5py.Dataset):
            raise UnknownNameError(f"{path} has no dataset {name!r}; leave out region= to create it.")
        layout, merged = describe_dataset(dataset.id), read_stamp(root.file, path)
        spec = spec_of(root.file, dataset, path, dataset.name)
        dtype = coarser_type(spec.dtype, spec.step)
        if dtype.kind == "O" and h5py.check_string_dtype(dataset.dtype) and not merged:
            dtype = OBJECT_BYTES if dataset.dtype.metadata["vlen"] is bytes else np.dtype("O")
        elif layout.by_path or dataset.dtype.hasobject or dataset.dtype.subdtype or dataset.shape is None:
            raise ArgumentError(f"region= cannot write to {name!r} in {path}: {layout.reason}.")
        elif varies_in_length(dtype) and dataset.dtype.kind == "S":
            raise ArgumentError(f"region= cannot write to {name!r} in {path}: it has a text_width.")
        elif not same_in_memory(kind := dataset.id.get_type(), dataset.dtype):
            if dtype.kind != "S" or dtype.itemsize < 2:
                raise ArgumentError(
                    f"region= cannot write to {name!r} in {path}: HDF5 might alter the values."
                )
            if kind.get_strpad() == h5py.h5t.STR_NULLTERM:  # The last byte is not for text.
                dtype = np.dtype(f"S{dtype.itemsize - 1}")
        direct = layout.reason is None and can_encode(layout.pipeline) and not varies_in_length(dtype)
        return TargetDataset(
            path=path,
            name=name,
            shape=layout.shape,
            dtype=dtype,
            chunks=layout.chunks if direct else None,
            pipeline=layout.pipeline,
            exists=True,
        )
