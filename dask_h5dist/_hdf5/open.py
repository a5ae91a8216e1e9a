"""Opening HDF5 files for reading, without taking file locks or clashing with the caller's handles."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._codecs.pipeline import CodecError
from dask_h5dist._hdf5.handles import (
    H5PY_ERRORS,
    any_inherited,
    flush_writers,
    h5py_lock,
    held_open,
    is_inherited,
    refuse_inherited,
    share_handle,
)
from dask_h5dist._hdf5.remote import RemoteFile, SparseStream
from dask_h5dist._io import storage
from dask_h5dist._io.base import Blob, Version
from dask_h5dist._io.visit import ReplacedError, end_pass_if_missed, remembering
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import DamagedError, H5DistError, RemoteError

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, 524)  # The last is Linux's ENOTSUPP.


def is_exhaustion(error: BaseException) -> bool:
    """Whether the process ran out of descriptors or memory, which says nothing about the file."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def says_nothing_of_file(error: BaseException) -> bool:
    """Whether the fault is the process's or the network's. It must never pass for absence or damage."""
    return isinstance(error, RemoteError) or is_exhaustion(error)


def is_damage(error: BaseException) -> bool:
    """Whether an error in reading means that the file is damaged, and is not already one of ours."""
    return not (isinstance(error, H5DistError) or is_exhaustion(error))


@contextmanager
def translate_damage(message: Callable[[Exception], str]) -> Iterator[None]:
    """Re-raise as `DamagedError`, with `message(error)`, any error of h5py or a codec that means damage."""
    try:
        yield
    except (CodecError, *H5PY_ERRORS) as error:
        if not is_damage(error):
            raise
        raise DamagedError(message(error)) from error


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Leave the `with` block silently if its file is absent, damaged or of a newer format."""
    try:
        yield
    except H5PY_ERRORS as error:
        if says_nothing_of_file(error) or isinstance(error, ReplacedError):
            raise


def flush_own_writes(wanted: Blob | str | Path) -> bool:
    """Flush the file if this process has it open for writing in h5py; return whether it has."""
    if wanted.is_remote if isinstance(wanted, Blob) else is_url(wanted):
        return False
    with h5py_lock:
        return flush_writers(wanted)


def _refuse_other_driver(wanted: Blob | str | Path, error: OSError) -> None:
    """Explain an error that comes of the caller's own handle, when that is one that we cannot share."""
    if "open for write" in str(error) and flush_writers(wanted):
        raise OSError(
            "this process has it open for writing with the driver 'stdio' or 'core' (close it, or open it "
            "with the default driver)"
        ) from error


def access_through(stream: Any) -> Any:
    """A file access list for a Python file object. It costs far less than `h5py.File`'s own preparations."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stream)
    return access


@contextmanager
def _open_remote(blob: Blob, name: str) -> Iterator[Any]:
    with h5py_lock:
        stream = SparseStream(blob)
        try:
            opened = h5py.h5f.open(os.fsencode(name), h5py.h5f.ACC_RDONLY, fapl=access_through(stream))
            with closing(RemoteFile(opened)) as file:
                file.stream = stream
                yield file
        except Exception:
            end_pass_if_missed()
            raise
        end_pass_if_missed()


def open_from_blob(blob: Blob) -> AbstractContextManager[Any]:
    """The file behind a blob, even if its name has since been given to another.

    HDF5 cannot follow references to other files this way: use `open_by_path` for virtual datasets,
    external storage and external links.
    """
    return _open_remote(blob, "blob") if blob.is_remote else _open_local(blob)


@contextmanager
def _open_local(blob: Blob) -> Iterator[Any]:
    with h5py_lock, blob.stream() as raw:
        try:
            file = h5py.File(h5py.h5f.open(b"blob", h5py.h5f.ACC_RDONLY, fapl=access_through(raw)))
        except OSError as error:
            # Newer files are marked while open for writing, and then only that handle can read them.
            held = held_open(blob)
            if held is None and "open for write" in str(error):
                _refuse_other_driver(blob, error)
                raise OSError(
                    "another process has it open for writing (wait for it), or was killed while it had "
                    "(run `h5clear -s` on it)"
                ) from error
            if held is None:
                raise
            file = share_handle(held)
        with closing(file):
            yield file


@contextmanager
def open_self_contained(path: str | Path) -> Iterator[Any]:
    """Open a file to read only what lies in it: no virtual datasets, external storage or external links."""
    with storage.open_blob(path) as blob:
        flush_own_writes(blob)
        with open_from_blob(blob) as file:
            yield file


def _open_for_reading(path: str | Path, inherited: Any) -> Any:
    # HDF5 shares the caches of a file only within one driver, and follows references with the same driver.
    driver = "stdio" if any_inherited() else None
    try:
        return h5py.File(path, "r", driver=driver, locking=False)
    except OSError as error:
        if inherited is None:
            _refuse_other_driver(path, error)
            raise
        # Newer files are marked while open for writing, and refuse other openers.
        return share_handle(inherited)


def plain_file(path: str | Path, *, writable: bool = False) -> Any:
    """A file as h5py opens it by its path. A writer takes HDF5's lock, where the file system has locks."""
    with h5py_lock:
        held = held_open(path)
        if held is not None and writable:
            refuse_inherited(held)
        # HDF5 refuses to open one file under two locking settings.
        if held is not None and not is_inherited(held):
            return share_handle(held)
        if not writable:
            flush_writers(path)
            return _open_for_reading(path, held)
        try:
            # A chunk cache would put off a write until the dataset is dropped, where errors are ignored.
            return h5py.File(path, "r+", rdcc_nbytes=0)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return h5py.File(path, "r+", rdcc_nbytes=0, locking=False)


@contextmanager
def open_by_path(path: str | Path) -> Iterator[Any]:
    """A file in which HDF5 may follow references to others, unless it is remote. Then it must never try."""
    if is_url(path):
        with _open_remote(storage.open_blob(path), str(path)) as file:
            yield file
    else:
        with h5py_lock, closing(plain_file(path)) as file:
            yield file


@contextmanager
def open_ordinary(path: Path) -> Iterator[Any]:
    """Open any HDF5 file to look at its structure. Errors become a `DamagedError` that names it."""
    with (
        translate_damage(lambda error: f"{path} cannot be read as HDF5: {error}. Restore the file."),
        open_by_path(path) as file,
    ):
        yield file


def versions_of(paths: Iterable[str | Path]) -> tuple[tuple[str, object], ...]:
    distinct = list(dict.fromkeys(map(str, paths)))
    return tuple(zip(distinct, storage.for_each(version_of, distinct, distinct and distinct[0]), strict=True))


@remembering()
def version_of(path: str, *, lasting: bool = False) -> Version | None:
    """A file's version, or None if it is absent. Only compare it.

    By default it is new at each call while this process has the file open for writing, since the file can
    then change twice within one tick of its clock. A `lasting` version is for a later process to compare:
    it is never random, and it changes with the file even if the modification time is put back.
    """
    is_being_written = flush_own_writes(path)
    if lasting:
        return storage.lasting_version(path)
    return os.urandom(8) if is_being_written or not storage.shows_changes(path) else storage.version(path)
