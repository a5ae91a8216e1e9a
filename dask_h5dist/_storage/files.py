"""Opening HDF5 files for reading, without taking file locks or clashing with the caller's handles."""

import errno
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeAlias

import h5py

# Private, but the only way to make several h5py calls one step for other threads.
from h5py._objects import phil as h5py_lock

from dask_h5dist._codecs.buffers import Bytes
from dask_h5dist.errors import DamagedError, H5DistError

Signature: TypeAlias = tuple[int, int, int]

# What h5py raises on a file that makes no sense.
H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, IndexError)
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, 524)  # The last is Linux's ENOTSUPP.

__all__ = ["h5py_lock"]


def is_exhaustion(error: BaseException) -> bool:
    """Whether the process ran out of something, which says nothing about the file."""
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def is_damage(error: BaseException) -> bool:
    """Whether an error in reading speaks against the file, and is not already one of ours."""
    return not (isinstance(error, H5DistError) or is_exhaustion(error))


@contextmanager
def unless_unreadable() -> Iterator[None]:
    """Leave the block if its file is absent, damaged or of a newer format."""
    try:
        yield
    except H5PY_ERRORS as error:
        if is_exhaustion(error):
            raise


def signature(status: os.stat_result) -> Signature:
    """What changes when a file is replaced or rewritten, and is the same from every machine."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def signature_of(path: str | Path) -> Signature | None:
    try:
        return signature(os.stat(path))
    except OSError:
        return None


def read_exactly(descriptor: int, out: Bytes, offset: int) -> None:
    done = os.preadv(descriptor, [out.data], offset)
    while done < len(out):
        count = os.preadv(descriptor, [out[done:].data], offset + done)
        if not count:
            raise OSError(f"it ends at byte {offset + done}, within the data")
        done += count


def held_open(status: os.stat_result) -> Any:
    """h5py's ID of this file if the process has it open, else None. Call with h5py's lock held."""
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
    if not h5py.h5f.get_obj_count(types=kinds):
        return None
    seen = set()
    for handle in h5py.h5f.get_obj_ids(types=kinds):
        with suppress(*H5PY_ERRORS):
            if handle.fileno in seen:
                continue
            seen.add(handle.fileno)
            file = h5py.h5i.get_file_id(handle)
            plain = file.get_access_plist().get_driver() == h5py.h5fd.SEC2
            if plain and os.path.samestat(os.fstat(file.get_vfd_handle()), status):
                return file
    return None


def flush_own_writes(status: os.stat_result) -> bool:
    """Put what this process has written through h5py into the file. True if it is open for writing."""
    with h5py_lock:
        file = held_open(status)
        if file is None or not file.get_intent() & h5py.h5f.ACC_RDWR:
            return False
        h5py.h5f.flush(file)
        return True


def access_through(stream: Any) -> Any:
    """A file access list for a Python file object. It costs far less than `h5py.File`'s own preparations."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_fileobj_driver(h5py.h5fd.fileobj_driver, stream)
    return access


@contextmanager
def open_descriptor(descriptor: int) -> Iterator[Any]:
    """The file behind a descriptor, even if its name has since been given to another.

    HDF5 cannot follow references to other files this way: use `open_by_path` for virtual datasets,
    external storage and external links.
    """
    with h5py_lock, io.FileIO(descriptor, closefd=False) as raw:
        try:
            file = h5py.File(h5py.h5f.open(b"descriptor", h5py.h5f.ACC_RDONLY, fapl=access_through(raw)))
        except OSError as error:
            # Newer files are marked while open for writing, and then only that handle can read them.
            held = held_open(os.fstat(descriptor))
            if held is None and "open for write" in str(error):
                raise OSError(
                    "another process has it open for writing (wait for it), or was killed while it had "
                    "(run `h5clear -s` on it)"
                ) from error
            if held is None:
                raise
            file = h5py.File(held.reopen())
        with closing(file):
            yield file


@contextmanager
def open_own(path: str | Path) -> Iterator[Any]:
    """A file of which only self-contained parts will be read."""
    with io.FileIO(path) as raw:
        flush_own_writes(os.fstat(raw.fileno()))
        with open_descriptor(raw.fileno()) as file:
            yield file


def plain_file(path: str | Path, *, writable: bool = False) -> Any:
    """A file as h5py opens it by its path. A writer takes HDF5's lock, where the file system has locks."""
    with h5py_lock:
        # HDF5 refuses to open one file under two locking settings.
        if (held := held_open(os.stat(path))) is not None:
            return h5py.File(held.reopen())
        if not writable:
            return h5py.File(path, "r", locking=False)
        try:
            # A chunk cache would put off a write until the dataset is dropped, where errors are ignored.
            return h5py.File(path, "r+", rdcc_nbytes=0)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return h5py.File(path, "r+", rdcc_nbytes=0, locking=False)


@contextmanager
def open_by_path(path: str | Path) -> Iterator[Any]:
    """A file in which HDF5 may follow references to others."""
    with h5py_lock, closing(plain_file(path)) as file:
        yield file


@contextmanager
def open_ordinary(path: Path) -> Iterator[Any]:
    """Open a file to look at its structure; whatever goes wrong names it."""
    try:
        with open_by_path(path) as file:
            yield file
    except H5PY_ERRORS as error:
        if not is_damage(error):
            raise
        raise DamagedError(f"{path} cannot be read as HDF5: {error}. Restore the file.") from error


def versions_of(paths: Iterable[str | Path]) -> tuple[tuple[str, object], ...]:
    return tuple((path, version_of(path)) for path in dict.fromkeys(map(str, paths)))


def version_of(path: str) -> object:
    """Like a signature, but it also shows what this process has written and HDF5 still holds back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    # A file open for writing can change twice within one tick of its clock.
    return os.urandom(8) if flush_own_writes(status) else signature(status)
