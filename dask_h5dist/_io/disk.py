"""What only a mounted file system can do. Code that calls this module works on no other back end."""

import errno
import os
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from dask_h5dist._io import system
from dask_h5dist._io.base import LocalId, as_write_error

TOUCHES_OPEN_FILES = os.utime in os.supports_fd


def is_readable(path: str | Path) -> bool:
    return os.access(path, os.R_OK)


def local_id(file: str | Path | int) -> LocalId:
    """Of a path or a descriptor."""
    found = os.stat(file)
    return LocalId(found.st_dev, found.st_ino)


def read_system_file(path: str | Path) -> bytes:
    """A file of the kernel's, such as those in /proc, which claim to have no size."""
    return Path(path).read_bytes()


def write_bytes(path: Path, data: bytes = b"") -> None:
    """Write a scratch file in place, neither atomically nor durably."""
    path.write_bytes(data)


def create_stream(path: Path) -> BinaryIO:
    """A new scratch file, to be written in place."""
    return open(path, "xb", buffering=1 << 18)


def temporary_folder() -> Path:
    return Path(tempfile.gettempdir())


def rename(source: Path, target: Path) -> None:
    """Atomically, and replacing any file of that name."""
    os.replace(source, target)


def link(source: Path, target: Path) -> bool:
    """Give a file a second name. False where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EINVAL):
            raise
        return False
    return True


def remove(path: Path) -> None:
    """Remove a temporary file or folder, if it is there and we can."""
    try:
        os.unlink(path)
    except (IsADirectoryError, PermissionError):
        shutil.rmtree(path, ignore_errors=True)
    except OSError:
        pass


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, durable."""
    # Windows opens no folder, and syncs only a file that is open for writing.
    opens_folders = hasattr(os, "O_DIRECTORY")
    if not opens_folders and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDONLY if opens_folders else os.O_RDWR)
    try:
        system.sync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no fsync for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise
    finally:
        os.close(descriptor)


def make_scratch_folder(folder: Path) -> None:
    """Create a folder, if it is not there, in a parent that must be."""
    folder.mkdir(exist_ok=True)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        with as_write_error(folder):
            folder.mkdir(exist_ok=True)
            sync(folder.parent)


def touch(file: Path | int) -> None:
    """Give a file a new modification time, finer than the kernel's tick where we may."""
    now = time.time_ns()
    try:
        os.utime(file, ns=(now, now))
    except PermissionError:
        with suppress(PermissionError):
            os.utime(file)


def _free_bytes(descriptor: int, path: str) -> int | None:
    if hasattr(os, "fstatvfs"):
        volume = os.fstatvfs(descriptor)
        return volume.f_bfree * volume.f_frsize if volume.f_blocks else None
    try:
        return shutil.disk_usage(os.path.dirname(os.path.abspath(path))).free
    except (OSError, AttributeError):  # The name is outdated, or Python cannot ask this system.
        return None


def require_space(descriptor: int, path: str, size: int) -> None:
    """Raise `OSError` unless an open file, which nobody may write meanwhile, can grow by `size` bytes."""
    if (free := _free_bytes(descriptor, path)) is not None and size > free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    # Only an actual allocation meets quotas and limits on the size of a file.
    if hasattr(os, "posix_fallocate"):
        end = os.fstat(descriptor).st_size
        try:
            os.posix_fallocate(descriptor, end, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
        finally:
            os.ftruncate(descriptor, end)
