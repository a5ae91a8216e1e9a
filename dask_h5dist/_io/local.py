"""The back end for a local or mounted file system."""

import copy
import errno
import glob
import io
import os
import stat
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self, cast

from dask_h5dist._io import disk, system
from dask_h5dist._io.base import (
    Blob,
    Condition,
    Expect,
    Kind,
    LocalId,
    Storage,
    Version,
    Walk,
    Writer,
    as_write_error,
    lost_race_error,
)
from dask_h5dist._io.claims import install, install_new
from dask_h5dist._io.tempfiles import temporary_name

_WRITEBACK_BYTES = 2 << 20
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _is_past_tick(status: os.stat_result) -> bool:
    """Whether a further change would move the file's times, which tick coarsely."""
    changed = system.changed_at(status)
    return time.time_ns() - changed > (20_000_000 if changed % 1_000_000_000 else 2_000_000_000)


class LocalBlob(Blob):
    def __init__(self, path: str | Path) -> None:
        self._descriptor, self._cursor = os.open(path, os.O_RDONLY | system.BINARY), system.Cursor()
        self._status = status = os.fstat(self._descriptor)
        self.size, self.version = status.st_size, _version(status)
        self.local_id = LocalId(status.st_dev, status.st_ino)

    @property
    def descriptor(self) -> int:
        return self._descriptor

    @property
    def cache_key(self) -> Hashable | None:
        status = self._status
        return (status.st_dev, status.st_ctime_ns, self.version) if _is_past_tick(status) else None

    def read_into(self, out: Any, offset: int) -> None:
        view, done = memoryview(out), 0
        while done < len(view):
            count = self._cursor.read(self._descriptor, view[done:], offset + done)
            if not count:
                raise OSError(f"it ends at byte {offset + done}, within the data")
            done += count

    def stream(self) -> BinaryIO:
        if self._cursor.is_moved:
            return cast(BinaryIO, system.CursorStream(self._cursor, self._descriptor))
        return io.FileIO(self._descriptor, closefd=False)

    def duplicate(self) -> Self:
        other = copy.copy(self)
        other._descriptor = os.dup(self._descriptor)
        return other

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


class LocalWriter(Writer):
    """Context manager that writes a file in place: a new one, or with `existing` an old one."""

    def __init__(self, path: Path, name: Path | None = None, *, existing: bool = False) -> None:
        self.name, self.path = name or path, path
        with as_write_error(self.name):
            self._file = io.FileIO(path, "r+" if existing else "x+")
        self._descriptor, self._cursor = self._file.fileno(), system.Cursor()
        self._flushed = self._end = 0  # Writeback has not begun for the final bytes between these.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        # After an interrupt HDF5 may still flush through us, when the descriptor belongs to another file.
        self._descriptor = -1
        with as_write_error(self.name):
            self._file.close()

    @property
    def local_id(self) -> LocalId:
        return disk.local_id(self._descriptor)

    def write(self, parts: Sequence[Any], offset: int, *, final: bool = False) -> None:
        stop = self._cursor.write(self._descriptor, parts, offset)
        if final:
            self._start_writeback(offset, stop)

    def _start_writeback(self, start: int, stop: int) -> None:
        """Start writing new bytes to the disk, so that the final fsync has little left to wait for."""
        if not self._flushed <= start <= self._end + _WRITEBACK_BYTES:
            self._flushed = start
        self._end = stop
        # Whole pages only: writing to a page under writeback may block.
        if (edge := stop // _WRITEBACK_BYTES * _WRITEBACK_BYTES) > self._flushed:
            self._advise_unneeded(self._flushed, edge - self._flushed)
            self._flushed = edge

    def _advise_unneeded(self, offset: int, size: int) -> None:
        """This starts the write of dirty pages, and evicts clean ones. The size 0 means all."""
        if hasattr(os, "posix_fadvise"):
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_DONTNEED)

    def read_into(self, out: Any, offset: int) -> int:
        return self._cursor.read(self._descriptor, out, offset)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def truncate(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)

    def sync(self, *, touch: bool = True) -> None:
        """Make the file durable, with `touch` under a modification time that no earlier version had."""
        with as_write_error(self.name):
            if touch:
                disk.touch(self._descriptor if disk.TOUCHES_OPEN_FILES else self.path)
            system.sync(self._descriptor)

    def drop_cache(self) -> None:
        """Make the next reads of a synced file come from the disk."""
        # All of the file: the kernel keeps any unit of its cache that a range covers only in part.
        self._advise_unneeded(0, 0)


class LocalStorage(Storage):
    def open(self, path: str | Path, expect: Expect | None = None, pinned: Version | None = None) -> Blob:
        return LocalBlob(path)

    def version(self, path: str | Path) -> Version | None:
        try:
            return _version(os.stat(path))
        except OSError:
            return None

    def kind(self, path: str | Path) -> Kind:
        try:
            mode = os.lstat(path).st_mode
        except OSError as error:
            if error.errno not in _NOT_THERE:
                raise
            return Kind.ABSENT
        if stat.S_ISLNK(mode):
            try:
                mode = os.stat(path).st_mode
            except OSError:
                return Kind.BROKEN_LINK
        return Kind.FILE if stat.S_ISREG(mode) else Kind.FOLDER if stat.S_ISDIR(mode) else Kind.OTHER

    def modified(self, path: str | Path) -> float:
        return os.lstat(path).st_mtime

    def mark_changed(self, path: Path) -> None:
        with suppress(OSError):
            disk.touch(path)

    def make_folder(self, folder: Path) -> None:
        disk.make_folder(folder)

    def make_workspace(self, path: Path) -> None:
        disk.make_scratch_folder(path)

    def remove_workspace(self, path: Path) -> None:
        disk.remove(path)

    @contextmanager
    def put(self, path: Path, only_if: Condition | None = None) -> Iterator[Writer]:
        temporary = temporary_name(path)
        try:
            with LocalWriter(temporary, path) as writer:
                yield writer
                writer.sync()
            if not install(temporary, path, only_if):
                raise lost_race_error(path)
        except BaseException:
            disk.remove(temporary)
            raise

    @contextmanager
    def create(self, path: Path, only_if: Condition | None = None) -> Iterator[Writer]:
        temporary = temporary_name(path)
        try:
            with LocalWriter(temporary, path) as writer:
                yield writer
                writer.sync(touch=False)
            if only_if and not only_if():
                raise lost_race_error(path)
            if not install_new(temporary, path):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        finally:
            disk.remove(temporary)

    def sync_names(self, folder: Path) -> None:
        with as_write_error(folder):
            disk.sync(folder)

    def delete(self, path: str | Path) -> None:
        with as_write_error(Path(path)), suppress(FileNotFoundError):
            os.unlink(path)

    def list(self, folder: str | Path) -> list[str]:
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def real_path(self, path: str | Path) -> Path:
        return Path(os.path.realpath(path))

    def glob(self, pattern: str) -> Sequence[str]:
        return glob.glob(pattern, recursive=True)

    def walk(self, folder: str) -> Walk:
        return os.walk(folder)

    def is_readable(self, path: str | Path) -> bool:
        return disk.is_readable(path)

    def lasting_version(self, path: str | Path) -> Version | None:
        try:
            status = os.stat(path)
        except FileNotFoundError:
            return None
        return *_version(status), status.st_ctime_ns
