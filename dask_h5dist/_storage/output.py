"""A new HDF5 file in which HDF5 writes the metadata and we write the chunks."""

import io
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeAlias

import h5py
import numpy as np

from dask_h5dist._codecs.encode import Coded
from dask_h5dist._storage.files import h5py_lock
from dask_h5dist._storage.publish import writing

# The 1.8 format checksums object headers. The 1.10 format also checksums the chunk index, but marks a
# file that is open for writing, so it suits only files that nobody is expected to edit.
EDITABLE = ("v108", "v110")
CHECKSUMMED = ("v110", "v110")

SmallChunk: TypeAlias = tuple[tuple[int, ...], bytes, int]  # Its origin, bytes and filter mask.

_MAX_PARTS = 512  # Below any system's limit on the buffers of one call.
_WRITEBACK_BYTES = 2 << 20


# HDF5 knows a file object by its repr, not its path. By HDF5's number of each open new file:
_paths: dict[Any, Path] = {}


def path_of(file: Any) -> Path:
    """Where an open h5py file lies, also if it is a `NewFile`'s."""
    return _paths.get(file.id.fileno) or Path(file.filename)


def write_all(descriptor: int, parts: Sequence[Any], offset: int) -> None:
    for first in range(0, len(parts), _MAX_PARTS):
        some = parts[first : first + _MAX_PARTS]
        done, size = os.pwritev(descriptor, some, offset), sum(map(len, some))
        if done < size:
            data = memoryview(b"".join(some))
            while done < size:
                done += os.pwrite(descriptor, data[done:], offset + done)
        offset += size


def start_writeback(descriptor: int, start: int, stop: int) -> None:
    """Send fresh bytes to the disk now, so that the final fsync has little left to wait for."""
    # On dirty pages this advice starts the write and evicts nothing.
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(descriptor, start, stop - start, os.POSIX_FADV_DONTNEED)


class _Sink(io.FileIO):
    """The file as HDF5 sees it.

    It keeps errors from HDF5, which ignores some failed writes and crashes after others. And it skips
    the placeholder bytes of a reserved chunk, noting where they would have gone.
    """

    error: OSError | None = None
    placeholder: tuple[int, int] | None = None  # Address and size.
    reserved_at: int | None = None

    def write(self, data: Any) -> int:
        size, position = len(data), self.tell()
        if self.placeholder and size == self.placeholder[1] and _address(data) == self.placeholder[0]:
            self.reserved_at = position
        elif self.error is None:
            try:
                write_all(self.fileno(), [memoryview(data)], position)
            except OSError as error:
                self.error = error
        self.seek(position + size)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).__array_interface__["data"][0])


class NewFile:
    """Context manager for a file being created. `h5` is its h5py file; `name` is what errors call it.

    With `existing` it starts from a private copy that is already at `path`.
    """

    def __init__(
        self,
        path: Path,
        name: Path | None = None,
        *,
        libver: tuple[str, str] = EDITABLE,
        existing: bool = False,
    ) -> None:
        self._name = name or path
        with writing(self._name):
            self._sink = _Sink(path, "r+" if existing else "x+")
        try:
            # netCDF can only add to files that track creation order.
            mode = "r+" if existing else "w"
            self.h5 = h5py.File(
                self._sink, mode, libver=libver, track_order=libver == EDITABLE, rdcc_nbytes=0
            )
        except BaseException:
            self._sink.close()
            raise
        self._zeros, self._zeros_at = memoryview(b""), 0
        self._sent = 0
        self._number = self.h5.id.fileno
        _paths[self._number] = path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        del _paths[self._number]
        try:
            self.h5.close()
        finally:
            with writing(self._name):
                self._sink.close()
                # Whatever else went wrong after a lost write is only its consequence.
                if self._sink.error and (error is None or isinstance(error, Exception)):
                    raise self._sink.error

    def reserve(self, dataset: Any, origin: tuple[int, ...], size: int, mask: int) -> int:
        """Enter a chunk into a dataset's index without writing it; return where its bytes belong."""
        if size > len(self._zeros):
            # These pages are never touched, so they take no memory.
            self._zeros = memoryview(mmap.mmap(-1, max(2 * size, 4 << 20)))
            self._zeros_at = _address(self._zeros)
        sink = self._sink
        sink.placeholder, sink.reserved_at = (self._zeros_at, size), None
        dataset.write_direct_chunk(origin, self._zeros[:size], mask)
        sink.placeholder = None
        if sink.reserved_at is None:  # This HDF5 copied the placeholder, and so wrote it.
            self.h5.flush()
            return int(dataset.get_chunk_info_by_coord(origin).byte_offset)
        return sink.reserved_at

    def write_chunk(self, dataset: Any, origin: tuple[int, ...], chunk: Coded) -> None:
        """Add a coded chunk to a dataset, given by its low-level ID. The bytes move outside h5py's lock."""
        size = chunk.size
        offset = self.reserve(dataset, origin, size, chunk.mask)
        with writing(self._name):
            write_all(self._sink.fileno(), chunk.parts, offset)
        self._send(offset + size)

    def write_small_chunks(self, dataset: Any, chunks: Sequence[SmallChunk]) -> None:
        """Add chunks that cost mostly calls: they share one turn of h5py's lock, and neighbours one write."""
        if not chunks:
            return
        with h5py_lock:
            offsets = [self.reserve(dataset, origin, len(data), mask) for origin, data, mask in chunks]
        parts = [data for _, data, _ in chunks]
        breaks = (n for n in range(1, len(parts)) if offsets[n] != offsets[n - 1] + len(parts[n - 1]))
        with writing(self._name):
            for low, high in pairwise([0, *breaks, len(parts)]):
                write_all(self._sink.fileno(), parts[low:high], offsets[low])
        self._send(offsets[-1] + len(parts[-1]))

    def _send(self, written: int) -> None:
        if written - self._sent >= _WRITEBACK_BYTES:
            # Whole pages only: writing to a page that is on its way out may have to wait.
            stop = written // _WRITEBACK_BYTES * _WRITEBACK_BYTES
            start_writeback(self._sink.fileno(), self._sent, stop)
            self._sent = stop
