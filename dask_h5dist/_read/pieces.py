"""Opening a piece: a descriptor, the layout of that very file, and proof that it is the right file."""

import os
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import h5py

from dask_h5dist._codecs.pipeline import LZF, CodecError
from dask_h5dist._hdf5 import open as files
from dask_h5dist._hdf5.datasets import holds_type
from dask_h5dist._hdf5.flags import read_flags, unwritten_rows
from dask_h5dist._hdf5.layout import Layout, read_layout
from dask_h5dist._hdf5.records import read_stamp, stamp_of
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.source import Piece
from dask_h5dist.errors import DamagedError

_CACHE_BYTES = 64 << 20


@dataclass(frozen=True, slots=True, eq=False)
class Contents:
    """What the metadata of one version of a file says about one of its datasets."""

    layout: Layout
    tag: str
    flags: Array | None
    unwritten: Array | None
    partial: bool  # Whether it records which cells of its unwritten rows hold something.
    empty: bool  # Whether the dataset has no storage at all.

    @property
    def weight(self) -> int:
        flags = self.flags.nbytes if self.flags is not None and self.flags.strides != (0,) else 0
        return 2048 + self.layout.table.nbytes + flags


class _Cache:
    """Recent contents, so that the blocks of one large file do not each list all its chunks.

    It holds no handles, and its keys change with the file.
    """

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Any, Contents] = OrderedDict()
        self._weight = 0

    def get(self, key: Any) -> Contents | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Any, contents: Contents) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = contents
                self._weight += contents.weight
            while self._weight > _CACHE_BYTES and len(self._entries) > 1:
                self._weight -= self._entries.popitem(last=False)[1].weight


cache = _Cache()


def _has_settled(status: os.stat_result) -> bool:
    """Whether a further change would move the file's times, which tick coarsely."""
    tick = 20_000_000 if status.st_ctime_ns % 1_000_000_000 else 2_000_000_000
    return time.time_ns() - status.st_ctime_ns > tick


def _contents(descriptor: int, piece: Piece) -> Contents:
    spec, status = piece.spec, os.fstat(descriptor)
    in_flux = files.flush_own_writes(status)
    key = (status.st_dev, status.st_ctime_ns, files.signature(status), spec.dataset, spec.flags)
    if not in_flux and (known := cache.get(key)):
        return known
    lasting = not in_flux and _has_settled(status)
    with files.h5py_lock:
        # Another thread may have listed the same chunks while this one waited for the lock.
        contents = (cache.get(key) if lasting else None) or _read_contents(descriptor, piece)
        if lasting and not contents.layout.by_path:
            cache.put(key, contents)
    return contents


def _read_contents(descriptor: int, piece: Piece) -> Contents:
    spec = piece.spec
    with files.open_descriptor(descriptor) as file:
        stamp = read_stamp(file, piece.path)
        tag = stamp.get("tag", "")
        _check_tag(piece, tag)
        dataset = h5py.h5d.open(file.id, spec.dataset.encode(errors="surrogateescape"))
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5py.h5d.VIRTUAL:
            # Even its shape may depend on other files, which HDF5 must not look for through a descriptor.
            layout = Layout(piece.shape, spec.dtype, reason="virtual dataset", by_path=True)
        else:
            layout = read_layout(dataset, properties, ours=bool(tag))
        empty = not (layout.table.size or layout.by_path or dataset.get_storage_size())
        flags = None if spec.flags is None else read_flags(file, spec.flags, stamp)
    unwritten = None if flags is None else unwritten_rows(flags)
    return Contents(layout, tag, flags, unwritten, bool(stamp.get("partial")), empty)


def _check_tag(piece: Piece, tag: str) -> None:
    if piece.tag and tag != piece.tag:
        raise ValueError("it is not the file that the manifest lists: it has been swapped or replaced")


def _fits(found: DType, piece: Piece) -> bool:
    expected = piece.spec.dtype
    return holds_type(found, expected) if piece.spec.encoded else bool(found == expected)


def _check(piece: Piece, contents: Contents) -> None:
    layout = contents.layout
    _check_tag(piece, contents.tag)
    if layout.shape != piece.shape:
        raise ValueError(f"{piece.spec.dataset!r} has shape {layout.shape}, not {piece.shape}")
    if not _fits(layout.dtype, piece):
        raise ValueError(f"{piece.spec.dataset!r} has dtype {layout.dtype}, not {piece.spec.dtype}")
    if contents.flags is not None and not piece.box and len(contents.flags) != piece.shape[0]:
        raise ValueError(f"it has {len(contents.flags)} flags for {piece.shape[0]} rows")
    if piece.tag and (layout.by_path or (layout.reason or "").startswith("chunks")):
        raise ValueError(f"it has {layout.reason}")


def skippable_filters(layout: Layout) -> int:
    """The filter mask that a chunk in one of our files may have; any other bit is damage."""
    return sum(1 << position for position, step in enumerate(layout.pipeline) if step.id == LZF)


def _remedy(piece: Piece) -> str:
    master = piece.spec.master
    if master is None:
        return "Restore the file, or if it was changed on purpose, open it again."
    stamp = stamp_of(master)
    if piece.path == master:
        return "Restore the file, or if it was replaced on purpose, open it again."
    if stamp.get("merging"):
        return f"A merge into {stamp['merging']} has begun: run the same call again to finish the merge."
    if stamp.get("merged") or not os.path.exists(master):
        return "If the store was merged, finish the merge and open the merged file; otherwise restore it."
    return (
        "Restore the file, or write its rows again with store(..., mode='resume'). "
        "If the store was replaced on purpose, open it again."
    )


@contextmanager
def as_damaged_error(piece: Piece) -> Iterator[None]:
    """Turn whatever goes wrong in reading a piece into an error with its file, rows and remedy."""
    try:
        yield
    except (CodecError, *files.H5PY_ERRORS) as error:
        if not files.is_damage(error):
            raise
        if isinstance(error, FileNotFoundError):
            problem = "is missing"
        elif isinstance(error, PermissionError):
            problem = "cannot be read: permission denied"
        else:
            problem = f"is damaged: {error.args[0] if isinstance(error, KeyError) else error}"
        raise DamagedError(
            f"{piece.path} (rows {piece.start}:{piece.stop}) {problem}. {_remedy(piece)}"
        ) from error


@dataclass(frozen=True, slots=True, eq=False)
class OpenPiece:
    piece: Piece
    descriptor: int
    contents: Contents

    @property
    def layout(self) -> Layout:
        return self.contents.layout

    def sibling(self, dataset: str, shape: tuple[int, ...], dtype: DType) -> "OpenPiece":
        """Another dataset of the very same file."""
        spec = replace(self.piece.spec, dataset=dataset, dtype=dtype, flags=None)
        return _opened(self.descriptor, self.piece._replace(spec=spec, shape=shape))


def _opened(descriptor: int, piece: Piece) -> OpenPiece:
    with as_damaged_error(piece):
        contents = _contents(descriptor, piece)
        _check(piece, contents)
    return OpenPiece(piece, descriptor, contents)


@contextmanager
def open_piece(piece: Piece) -> Iterator[OpenPiece | None]:
    """Open and check a piece. Yields None for a partition that has not been written yet."""
    with as_damaged_error(piece):
        try:
            descriptor = os.open(piece.path, os.O_RDONLY)
        except FileNotFoundError:
            if piece.spec.sealed or not _still_unsealed(piece):
                raise
            descriptor = None
    if descriptor is None:
        yield None
        return
    try:
        yield _opened(descriptor, piece)
    finally:
        os.close(descriptor)


def _still_unsealed(piece: Piece) -> bool:
    """The job may have finished, and the file been lost or merged away, since the manifest was read."""
    stamp = stamp_of(piece.spec.master or "")
    # A file that is there by now was written after we looked.
    return stamp.get("sealed") is False or os.path.exists(piece.path)
