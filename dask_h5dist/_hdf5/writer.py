"""A new HDF5 file in which HDF5 writes the metadata and we write the chunks."""

import io
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import h5py
import numpy as np

from dask_h5dist._codecs.buffers import address
from dask_h5dist._codecs.encode import Coded
from dask_h5dist._hdf5.open import access_through, h5py_lock
from dask_h5dist._io.local import as_write_error

# The 1.8 format checksums object headers. The 1.10 format also checksums the chunk index, but marks a
# file that is open for writing, so it suits only files that nobody is expected to edit.
EDITABLE = ("v108", "v110")
CHECKSUMMED = ("v110", "v110")

TRACKED = h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED

_MAX_PARTS = 512  # Below any system's limit on the buffers of one call.
_WRITEBACK_BYTES = 2 << 20
_LIBVERS = {"v108": h5py.h5f.LIBVER_V18, "v110": h5py.h5f.LIBVER_V110}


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


def drop_cached(descriptor: int) -> None:
    """Make the next reads of a synced file come from the disk."""
    # All of the file: the kernel keeps any page, or larger unit of its cache, that a range covers in part.
    start_writeback(descriptor, 0, 0)


class Writeback:
    """Follows the writes to a file, and starts those that are behind it on their way to the disk."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._sent, self._end = descriptor, 0, 0

    def wrote(self, start: int, stop: int) -> None:
        if not self._sent <= start <= self._end + _WRITEBACK_BYTES:
            self._sent = start
        self._end = stop
        # Whole pages only: writing to a page that is on its way out may have to wait.
        if (edge := stop // _WRITEBACK_BYTES * _WRITEBACK_BYTES) > self._sent:
            start_writeback(self._descriptor, self._sent, edge)
            self._sent = edge


class _Sink:
    """The file as HDF5 sees it.

    It keeps errors from HDF5, which ignores some failed writes and crashes after others. And it skips
    the placeholder bytes of a reserved chunk, noting where they would have gone. It keeps its own position,
    since each system call would hand the interpreter to another thread.
    """

    error: OSError | None = None
    placeholder: tuple[int, int] | None = None  # Address and size.
    reserved_at: int | None = None

    def __init__(self, path: Path, mode: str) -> None:
        self._file = io.FileIO(path, mode)
        self.descriptor, self._position = self._file.fileno(), 0

    def close(self) -> None:
        # After an interrupt HDF5 may hold on to us, and flush when the number stands for another file.
        self.descriptor = -1
        self._file.close()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset if whence == os.SEEK_SET else os.lseek(self.descriptor, offset, whence)

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        return os.preadv(self.descriptor, [buffer], self._position)

    def write(self, data: Any) -> None:
        start, size = self.placeholder or (0, -1)
        if len(data) == size and address(np.frombuffer(data, np.uint8)) == start:
            self.reserved_at = self._position
        elif self.error is None:
            try:
                write_all(self.descriptor, [memoryview(data)], self._position)
            except OSError as error:
                self.error = error

    def truncate(self, size: int) -> None:
        try:
            os.ftruncate(self.descriptor, size)
        except OSError as error:
            self.error = self.error or error

    def flush(self) -> None:
        """Nothing is held back."""


def _open(path: Path, sink: _Sink, libver: tuple[str, str], *, existing: bool) -> Any:
    access = access_through(sink)
    access.set_libver_bounds(*(_LIBVERS[bound] for bound in libver))
    access.set_cache(0, 1, 0, 0.75)  # With a chunk cache, HDF5 would write where it ignores errors.
    if existing:
        return h5py.File(h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDWR, fapl=access))
    creation = h5py.h5p.create(h5py.h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    if libver == EDITABLE:  # netCDF can only add to files that track creation order.
        creation.set_link_creation_order(TRACKED)
        creation.set_attr_creation_order(TRACKED)
    return h5py.File(h5py.h5f.create(os.fsencode(path), h5py.h5f.ACC_TRUNC, fcpl=creation, fapl=access))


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
        with as_write_error(self._name):
            self._sink = _Sink(path, "r+" if existing else "x+")
        self._writeback = Writeback(self._sink.descriptor)
        try:
            self.h5 = _open(path, self._sink, libver, existing=existing)
        except BaseException:
            self._sink.close()
            raise
        self._zeros, self._zeros_at = memoryview(b""), 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self.h5.close()
        finally:
            with as_write_error(self._name):
                self._sink.close()
                # Whatever else went wrong after a lost write is only its consequence.
                if self._sink.error and (error is None or isinstance(error, Exception)):
                    raise self._sink.error

    def reserve(self, dataset: Any, origin: tuple[int, ...], size: int, mask: int) -> int:
        """Enter a chunk into a dataset's index without writing it; return where its bytes belong."""
        if size > len(self._zeros):
            # These pages are never touched, so they take no memory.
            self._zeros = memoryview(mmap.mmap(-1, max(2 * size, 4 << 20)))
            self._zeros_at = address(np.asarray(self._zeros))
        sink = self._sink
        sink.placeholder, sink.reserved_at = (self._zeros_at, size), None
        dataset.write_direct_chunk(origin, self._zeros[:size], mask)
        sink.placeholder = None
        if sink.reserved_at is None:  # This HDF5 copied the placeholder, and so wrote it.
            self.h5.flush()
            return int(dataset.get_chunk_info_by_coord(origin).byte_offset)
        return sink.reserved_at

    def write_chunks(self, dataset: Any, chunks: Sequence[tuple[tuple[int, ...], Coded]]) -> None:
        """Add coded chunks, each with its origin, to a dataset given by its low-level ID.

        They share one turn of h5py's lock, and their bytes move outside it, neighbours in one write.
        """
        if not chunks:
            return
        sizes = [chunk.size for _, chunk in chunks]
        with h5py_lock:
            offsets = [
                self.reserve(dataset, origin, size, chunk.mask)
                for (origin, chunk), size in zip(chunks, sizes, strict=True)
            ]
        breaks = (n for n in range(1, len(chunks)) if offsets[n] != offsets[n - 1] + sizes[n - 1])
        with as_write_error(self._name):
            for low, high in pairwise([0, *breaks, len(chunks)]):
                parts = [part for _, chunk in chunks[low:high] for part in chunk.parts]
                write_all(self._sink.descriptor, parts, offsets[low])
                self._writeback.wrote(offsets[low], offsets[high - 1] + sizes[high - 1])
