"""The system calls that not every operating system has, each with what takes its place."""

import errno
import io
import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

try:
    import fcntl
    import resource
except ImportError:
    fcntl = resource = None  # type: ignore[assignment]

BINARY = getattr(os, "O_BINARY", 0)  # Without it, Windows translates the ends of lines.
_MAX_PARTS = 512  # Below any system's limit on the buffers of one call.
_MAX_BYTES = 0x7FFFF000  # What Linux moves in one call. macOS refuses a call for 2 GiB or more.


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def children_inherit_descriptors() -> bool:
    """Whether `subprocess` takes `pass_fds`, as it does wherever it starts a child by a fork."""
    return hasattr(os, "fork")


def open_file_limit() -> int:
    """How many files HDF5 can have open. It is not positive if there is no limit."""
    # That of Windows's C library is fixed.
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] if resource else 8192


def changed_at(status: os.stat_result) -> int:
    """When a file last changed, in nanoseconds. On Windows, `st_ctime` is when it was made."""
    return status.st_mtime_ns if sys.platform == "win32" else status.st_ctime_ns


def sync(descriptor: int) -> None:
    """Make an open file durable. On macOS, `fsync` leaves it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            # After any other error, a later `fsync` could succeed though the data is lost.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise
        else:
            return
    os.fsync(descriptor)


class Cursor:
    """Reads and writes at given offsets, from any threads.

    Without calls for that it moves the file's position, which the copies of a descriptor share. So they must
    also share one `Cursor`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.is_moved = not (hasattr(os, "preadv") and hasattr(os, "pwritev"))

    def read(self, descriptor: int, out: Any, offset: int) -> int:
        """The number of bytes read, which may be fewer than `out` takes."""
        if not self.is_moved:
            return os.preadv(descriptor, [memoryview(out).cast("B")[:_MAX_BYTES]], offset)
        with self._lock, io.FileIO(descriptor, closefd=False) as file:
            file.seek(offset)
            return file.readinto(out) or 0

    def write(self, descriptor: int, parts: Sequence[Any], offset: int) -> int:
        """Write all the parts, and return the offset after them."""
        for first in range(0, len(parts), _MAX_PARTS):
            some = parts[first : first + _MAX_PARTS]
            size = sum(map(len, some))
            done = 0 if self.is_moved or size > _MAX_BYTES else os.pwritev(descriptor, some, offset)
            if done < size:
                data = memoryview(b"".join(some))
                while done < size:
                    done += self._write_some(descriptor, data[done : done + _MAX_BYTES], offset + done)
            offset += size
        return offset

    def _write_some(self, descriptor: int, data: memoryview, offset: int) -> int:
        if not self.is_moved:
            return os.pwrite(descriptor, data, offset)
        with self._lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data)


class CursorStream(io.RawIOBase):
    """A file object with a position of its own, which other users of the descriptor do not move."""

    def __init__(self, cursor: Cursor, descriptor: int) -> None:
        self._cursor, self._descriptor, self._position = cursor, descriptor, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += os.fstat(self._descriptor).st_size
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, out: Any) -> int:
        count = self._cursor.read(self._descriptor, out, self._position)
        self._position += count
        return count
