"""A file that is written in any order before it is uploaded."""

import io
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from dask_h5dist._io.base import Writer

_MEMORY_BYTES = 256 << 20


class Spool(Writer):
    """Context manager. It is in memory, or once it is large, in a temporary file that has no name."""

    def __init__(self, name: Path) -> None:
        self.name = self.path = name
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._file.close()

    def write(self, parts: Sequence[Any], offset: int, *, final: bool = False) -> None:
        if offset > _MEMORY_BYTES:
            self._file.rollover()
        self._file.seek(offset)
        for part in parts:
            self._file.write(part)

    def read_into(self, out: Any, offset: int) -> int:
        self._file.seek(offset)
        return self._file.readinto(out)

    def read(self, offset: int, size: int) -> bytes:
        """Threads may call this side by side."""
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def size(self) -> int:
        return self._file.seek(0, io.SEEK_END)

    def truncate(self, size: int) -> None:
        if size > self.size():  # In memory, truncating does not lengthen.
            self.write([b"\0"], size - 1)
        self._file.truncate(size)
