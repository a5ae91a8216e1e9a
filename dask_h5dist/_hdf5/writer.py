"""A new HDF5 file in which HDF5 writes the metadata and we write the chunks."""

import mmap
import os
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import h5py
import numpy as np

from dask_h5dist._codecs.buffers import address
from dask_h5dist._codecs.encode import Coded
from dask_h5dist._hdf5.handles import h5py_lock
from dask_h5dist._hdf5.index import FileIndex
from dask_h5dist._hdf5.open import access_through
from dask_h5dist._hdf5.relocate import LEAF_START
from dask_h5dist._io.base import Writer, as_write_error

# The 1.8 format checksums object headers. The 1.10 format also checksums the chunk index, but marks a
# file that is open for writing, so it suits only files that nobody is expected to edit.
EDITABLE = ("v108", "v110")
CHECKSUMMED = ("v110", "v110")

TRACKED = h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED

_LIBVERS = {"v108": h5py.h5f.LIBVER_V18, "v110": h5py.h5f.LIBVER_V110, "latest": h5py.h5f.LIBVER_LATEST}


class _Sink:
    """The file as HDF5 sees it.

    It hides write errors from HDF5, which ignores some of them and crashes after others. And it skips
    the placeholder bytes of a reserved chunk, noting where they would have gone. It keeps its own position,
    since each system call would release the GIL.
    """

    error: OSError | None = None
    placeholder: tuple[int, int] | None = None  # Address and size.
    reserved_at: int | None = None
    leaves: dict[int, int] | None = None

    def __init__(self, writer: Writer) -> None:
        self._writer, self._position = writer, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> None:
        self._position = offset + (self._writer.size() if whence == os.SEEK_END else 0)

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        return self._writer.read_into(buffer, self._position)

    def write(self, data: Any) -> None:
        if self.placeholder and self.placeholder == (address(np.frombuffer(data, np.uint8)), len(data)):
            self.reserved_at = self._position
        elif self.error is None:
            if self.leaves is not None and memoryview(data)[: len(LEAF_START)].tobytes() == LEAF_START:
                self.leaves[self._position] = len(data)
            try:
                self._writer.write([memoryview(data)], self._position)
            except OSError as error:
                self.error = error

    def truncate(self, size: int) -> None:
        try:
            self._writer.truncate(size)
        except OSError as error:
            self.error = self.error or error

    def flush(self) -> None:
        """There is no buffer to flush."""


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
    """Context manager for the HDF5 file that a writer is to hold. `h5` is its h5py file.

    With `existing`, the writer has been given the bytes of a file to start from. `index` collects where the
    datasets lie; it is appended to the file if it has been given a stamp.
    """

    def __init__(self, writer: Writer, *, libver: tuple[str, str] = EDITABLE, existing: bool = False) -> None:
        self._writer, self._sink = writer, _Sink(writer)
        self.h5 = _open(writer.path, self._sink, libver, existing=existing)
        self._zeros, self._zeros_at = memoryview(b""), 0
        self.index = FileIndex()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self.h5.close()
        finally:
            # Whatever else went wrong after a lost write is only its consequence.
            if self._sink.error and (error is None or isinstance(error, Exception)):
                with as_write_error(self._writer.name):
                    raise self._sink.error
        if error is None and self.index.stamp and self._sink.leaves is None:
            with as_write_error(self._writer.name):
                self.index.append_to(self._writer)

    def note_leaves(self) -> dict[int, int]:
        """For `move_chunks`. The result fills as HDF5 writes, and the caller appends the index."""
        self._sink.leaves = {}
        return self._sink.leaves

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

    def write_chunks(self, dataset: Any, chunks: Sequence[tuple[tuple[int, ...], Coded]]) -> list[int]:
        """Add coded chunks, each with its origin, to a dataset given by its low-level ID.

        They are reserved under h5py's lock and written outside it, adjacent ones in one write. Their offsets
        are returned.
        """
        if not chunks:
            return []
        sizes = [chunk.size for _, chunk in chunks]
        with h5py_lock:
            offsets = [
                self.reserve(dataset, origin, size, chunk.mask)
                for (origin, chunk), size in zip(chunks, sizes, strict=True)
            ]
        breaks = (n for n in range(1, len(chunks)) if offsets[n] != offsets[n - 1] + sizes[n - 1])
        with as_write_error(self._writer.name):
            for low, high in pairwise([0, *breaks, len(chunks)]):
                parts = [part for _, chunk in chunks[low:high] for part in chunk.parts]
                self._writer.write(parts, offsets[low], final=True)
        return offsets
