"""h5py's global state: its lock, the files that are open in it, and which of them came through a fork.

All use of h5py's private API is in this module.

An inherited handle carries a copy of the parent's caches. Flushing it, which closing any other ID of the
same file also does, writes that copy over whatever the parent has written since.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py

# Private, but the only way to make several h5py calls one step for other threads.
from h5py._objects import phil as h5py_lock

from dask_h5dist._io import disk
from dask_h5dist._io.base import Blob
from dask_h5dist._io.system import at_fork
from dask_h5dist.errors import ConflictError

# What h5py raises on a file that makes no sense.
H5PY_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError, IndexError)
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.

# The IDs of files that an ancestor opened for writing, by HDF5's file number, which is never used twice.
_inherited: dict[Any, Any] = {}

__all__ = ["h5py_lock"]


def holds_h5py_lock() -> bool:
    """Whether this thread holds h5py's lock, as it does within a callback such as that of `visititems`."""
    return bool(h5py_lock._is_owned())


def _has_descriptor(file: Any) -> bool:
    """Whether a file is open with HDF5's default driver, the only one whose descriptor h5py shows."""
    return bool(file.get_access_plist().get_driver() == h5py.h5fd.SEC2)


def _writes_by_name(file: Any) -> bool:
    """Whether a file is open for writing with another driver that keeps it as one file under its name."""
    access = file.get_access_plist()
    # HDF5 reports a backing store for any image that it read from a file. Without one, a flush does nothing.
    is_backed = access.get_driver() == h5py.h5fd.CORE and access.get_fapl_core()[1]
    return is_writable(file) and (is_backed or access.get_driver() == h5py.h5fd.STDIO)


def _open_files() -> Iterator[Any]:
    """h5py's ID of each file on disk that the process has open. Call with h5py's lock held."""
    kinds = h5py.h5f.OBJ_FILE | h5py.h5f.OBJ_DATASET | h5py.h5f.OBJ_GROUP
    if not h5py.h5f.get_obj_count(types=kinds):
        return
    seen = set()
    for handle in h5py.h5f.get_obj_ids(types=kinds):
        with suppress(*H5PY_ERRORS):
            if handle.fileno in seen:
                continue
            seen.add(handle.fileno)
            file = h5py.h5i.get_file_id(handle)
            if _has_descriptor(file) or _writes_by_name(file):
                yield file


def _is_same_file(file: Any, wanted: Blob | str | Path) -> bool:
    with suppress(*H5PY_ERRORS):
        local_id = wanted.local_id if isinstance(wanted, Blob) else disk.local_id(wanted)
        held = file.get_vfd_handle() if _has_descriptor(file) else os.fsdecode(file.name)
        return disk.local_id(held) == local_id
    return False


def held_open(wanted: Blob | str | Path) -> Any:
    """h5py's ID of this file if the process has it open, else None. Call with h5py's lock held.

    Only the default driver counts: a name may have passed to another file, and so is too weak to read by.
    """
    return next(
        (file for file in _open_files() if _has_descriptor(file) and _is_same_file(file, wanted)), None
    )


def is_at_its_name(file: Any) -> bool:
    """Whether the name by which an open file was opened certainly still leads to it."""
    return _has_descriptor(file) and _is_same_file(file, os.fsdecode(file.name))


def _has_lost_its_name(file: Any) -> bool:
    """After a rename or a change of the working directory, a file known only by name might be any file."""
    return not _has_descriptor(file) and not disk.is_readable(os.fsdecode(file.name))


def flush_writers(wanted: Blob | str | Path) -> bool:
    """Flush each handle that writes to this file; return whether any does. Call with h5py's lock held."""
    found = False
    for file in filter(is_writable, _open_files()):
        is_wanted = _is_same_file(file, wanted)
        found |= is_wanted
        if not is_inherited(file) and (is_wanted or _has_lost_its_name(file)):
            h5py.h5f.flush(file)
    return found


def is_writable(file: Any) -> bool:
    return bool(file.get_intent() & h5py.h5f.ACC_RDWR)


def is_inherited(file: Any) -> bool:
    """Whether this is the ID of a file that was open for writing when the process was forked."""
    return bool(_inherited) and file.fileno in _inherited


def any_inherited() -> bool:
    """Whether any inherited file is open with the default driver."""
    return any(file.valid and _has_descriptor(file) for file in _inherited.values())


def refuse_inherited(file: Any) -> None:
    if is_inherited(file):
        raise ConflictError(
            f"{os.fsdecode(file.name)} was open for writing when this process was forked, and writing "
            "to it from here would damage it. Write in the parent, or close the file before forking."
        )


class _Borrowed(h5py.File):  # type: ignore[misc]
    def close(self) -> None:
        """Leave the ID open: it is the parent's."""


def share_handle(file: Any) -> Any:
    """An `h5py.File` of a file that the process has open. The caller may close it."""
    return _Borrowed(file) if is_inherited(file) else h5py.File(file.reopen())


def _flush_before_fork() -> None:
    """The child cannot flush, and must still find on disk what has been written so far."""
    with h5py_lock:
        for file in _open_files():
            if is_writable(file) and not is_inherited(file):
                with suppress(*H5PY_ERRORS):
                    h5py.h5f.flush(file)


def _note_fork() -> None:
    with h5py_lock:
        _inherited.update({file.fileno: file for file in _open_files() if is_writable(file)})


def _locks_on(file: Any) -> bytes:
    """Linux's lines on the locks of a file."""
    if _has_descriptor(file):
        return disk.read_system_file(f"/proc/self/fdinfo/{file.get_vfd_handle()}")
    inode = b":%d " % disk.local_id(os.fsdecode(file.name)).inode
    return b"\n".join(line for line in disk.read_system_file("/proc/locks").splitlines() if inode in line)


def _opened_by_ancestor(file: Any) -> bool:
    """Ask Linux who took HDF5's lock. Without a lock, assume an ancestor if this process was forked."""
    try:
        locks = _locks_on(file)
        flags = int(disk.read_system_file("/proc/self/stat").rpartition(b")")[2].split()[6])
    except OSError:
        return False
    if holder := re.search(rb"FLOCK +\w+ +WRITE +([0-9]+)", locks):
        return int(holder[1]) != os.getpid()
    return bool(flags & _FORKED_WITHOUT_EXEC)


def _note_fork_before_import() -> None:
    with h5py_lock:
        for file in _open_files():
            if is_writable(file) and _opened_by_ancestor(file):
                _inherited[file.fileno] = file


_note_fork_before_import()
at_fork(before=_flush_before_fork, after_in_child=_note_fork)
