"""Turn the `file_or_group` of a public function into an open group."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import h5py

from dask_h5dist._hdf5.handles import refuse_inherited
from dask_h5dist._hdf5.open import plain_file, version_of
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._model.urls import require_local
from dask_h5dist._objects import toplevel
from dask_h5dist._objects.nodes import where
from dask_h5dist._store.locate import is_hdf5
from dask_h5dist.errors import ArgumentError, DamagedError, ExistsError, FormatError, NotFoundError

FileOrGroup: TypeAlias = "str | os.PathLike[str] | h5py.Group"


def _as_path(target: Any) -> Path:
    if not isinstance(target, str | os.PathLike):
        raise ArgumentError(f"Expected a path or an h5py group, not a {type(target).__name__}.")
    require_local(target, "an object file")
    # Resolved, so that a dump replaces the file behind a symbolic link and not the link.
    return storage.real_path(Path(target).expanduser())


def _require_open(group: h5py.Group, *, writable: bool) -> None:
    if not group:
        raise ArgumentError("The group's file is closed. Use the group inside its `with` block.")
    if writable and group.file.mode == "r":
        raise ArgumentError(f"{where(group)} is open for reading only. Open the file with mode 'r+'.")
    if writable:
        refuse_inherited(group.file.id)


def _open(path: Path, *, writable: bool) -> h5py.File:
    # h5py's lock is not kept while the file is in use: a Dask graph run meanwhile would wait forever.
    if not storage.is_file(path):
        raise NotFoundError(f"There is no file at {path}. Create it with objects.dump.")
    version_of(str(path))  # Flushes this process's open handles, so that the signature is on disk.
    if not is_hdf5(path):
        raise FormatError(f"{path} is not an HDF5 file.")
    if writable:
        with as_write_error(path):
            return plain_file(path, writable=True)
    try:
        return plain_file(path)
    except OSError as error:
        raise DamagedError(f"{path} cannot be opened: {error}. Restore it from a copy.") from error


@contextlib.contextmanager
def for_reading(target: FileOrGroup) -> Iterator[h5py.Group]:
    if isinstance(target, h5py.Group):
        _require_open(target, writable=False)
        yield target
        return
    with _open(_as_path(target), writable=False) as file:
        yield file


@contextlib.contextmanager
def for_editing(target: FileOrGroup) -> Iterator[h5py.Group]:
    with contextlib.ExitStack() as stack:
        group = target
        if not isinstance(group, h5py.Group):
            group = stack.enter_context(_open(_as_path(target), writable=True))
        _require_open(group, writable=True)
        with as_write_error(Path(group.file.filename)):
            yield group


def _require_replaceable(path: Path) -> None:
    """A checkpoint may replace the previous one, but a mistyped path should not cost any other file."""
    if not storage.exists(path) or not storage.size(path):
        return
    with contextlib.suppress(FormatError, DamagedError), _open(path, writable=False) as file:
        if toplevel.is_whole_object(file):
            return
    raise ExistsError(
        f"{path} holds something other than one dumped object. Pass overwrite=True to replace it."
    )


@contextlib.contextmanager
def for_dumping(target: FileOrGroup, *, overwrite: bool) -> Iterator[h5py.Group]:
    """Yield the group itself, or the root of a new file that replaces the path if the block succeeds."""
    if isinstance(target, h5py.Group):
        with for_editing(target) as group:
            yield group
        return
    path = _as_path(target)
    if storage.is_folder(path):
        raise ArgumentError(f"{path} is a folder. Give the path of a file.")
    if not overwrite:
        _require_replaceable(path)
    disk.make_folder(path.parent)
    with storage.put(path) as writer, NewFile(writer) as file:
        yield file.h5
