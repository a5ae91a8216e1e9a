"""Opening a piece: read the layout of its dataset, and check that the file is the expected one."""

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import partial

import h5py

from dask_h5dist._codecs.pipeline import LZF
from dask_h5dist._hdf5.datasets import holds_type
from dask_h5dist._hdf5.flags import read_flags, unwritten_rows
from dask_h5dist._hdf5.handles import h5py_lock
from dask_h5dist._hdf5.layout import Layout, read_layout
from dask_h5dist._hdf5.open import flush_own_writes, open_from_blob, translate_damage
from dask_h5dist._hdf5.records import read_stamp, stamp_of
from dask_h5dist._io import storage
from dask_h5dist._io.base import Blob
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.source import Piece

_CACHE_BYTES = 64 << 20


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Contents:
    """What the metadata of one version of a file says about one of its datasets."""

    layout: Layout
    tag: str
    flags: Array | None
    unwritten: Array | None
    partial: bool  # Whether it records which cells of its unwritten rows hold something.
    empty: bool  # Whether the dataset has no storage at all.

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        flags = self.flags.nbytes if self.flags is not None and self.flags.strides != (0,) else 0
        return 2048 + 4 * self.layout.table.numbers.nbytes + flags


class _Cache:
    """An LRU cache of `Contents`, so that the blocks of one large file do not each list all its chunks.

    It holds no handles, and its keys change with the file.
    """

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, Contents] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable) -> Contents | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: Hashable, contents: Contents) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = contents
                self._nbytes += contents.nbytes
            while self._nbytes > _CACHE_BYTES and len(self._entries) > 1:
                self._nbytes -= self._entries.popitem(last=False)[1].nbytes


cache = _Cache()


def _contents(blob: Blob, piece: Piece) -> Contents:
    file_key = None if flush_own_writes(blob) else blob.cache_key
    key = (file_key, piece.spec.dataset, piece.spec.flags)
    if known := cache.get(key):
        return known
    with h5py_lock:
        # Another thread may have listed the same chunks while this one waited for the lock.
        contents = cache.get(key) or _read_contents(blob, piece)
        if file_key is not None and not contents.layout.by_path:
            cache.put(key, contents)
    return contents


def _read_contents(blob: Blob, piece: Piece) -> Contents:
    spec = piece.spec
    with open_from_blob(blob) as file:
        stamp = read_stamp(file, piece.path)
        tag = stamp.get("tag", "")
        _check_tag(piece, tag)
        dataset = h5py.h5d.open(file.id, spec.dataset.encode(errors="surrogateescape"))
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5py.h5d.VIRTUAL:
            # Even its shape may depend on other files, which HDF5 must not look for through a blob.
            layout = Layout(piece.shape, spec.dtype, reason="virtual dataset", by_path=True)
        else:
            layout = read_layout(dataset, properties, ours=bool(tag))
        empty = not (layout.table or layout.by_path or dataset.get_storage_size())
        flags = None if spec.flags is None else read_flags(file, spec.flags, stamp)
    unwritten = None if flags is None else unwritten_rows(flags)
    is_partial = bool(stamp.get("partial"))
    return Contents(layout=layout, tag=tag, flags=flags, unwritten=unwritten, partial=is_partial, empty=empty)


def _check_tag(piece: Piece, tag: str) -> None:
    if piece.is_ours and tag != piece.tag:
        raise ValueError("it is not the file that the manifest lists: it has been swapped or replaced")


def _check(piece: Piece, contents: Contents) -> None:
    layout = contents.layout
    _check_tag(piece, contents.tag)
    if layout.shape != piece.shape:
        raise ValueError(f"{piece.spec.dataset!r} has shape {layout.shape}, not {piece.shape}")
    dtype = piece.spec.dtype
    if not (holds_type(layout.dtype, dtype) if piece.spec.encoded else layout.dtype == dtype):
        raise ValueError(f"{piece.spec.dataset!r} has dtype {layout.dtype}, not {dtype}")
    if contents.flags is not None and not piece.box and len(contents.flags) != piece.shape[0]:
        raise ValueError(f"it has {len(contents.flags)} flags for {piece.shape[0]} rows")
    if piece.is_ours and (layout.by_path or (layout.reason or "").startswith("chunks")):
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
    if stamp.get("merged") or not storage.exists(master):
        return "If the store was merged, finish the merge and open the merged file; otherwise restore it."
    return (
        "Restore the file, or write its rows again with store(..., mode='resume'). "
        "If the store was replaced on purpose, open it again."
    )


def _damage_message(piece: Piece, error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        problem = "is missing"
    elif isinstance(error, PermissionError):
        problem = "cannot be read: permission denied"
    else:
        problem = f"is damaged: {error.args[0] if isinstance(error, KeyError) else error}"
    return f"{piece.path} (rows {piece.start}:{piece.stop}) {problem}. {_remedy(piece)}"


def as_damaged_error(piece: Piece) -> AbstractContextManager[None]:
    """Turn errors in reading a piece into a `DamagedError` with its file, rows and remedy."""
    return translate_damage(partial(_damage_message, piece))


@dataclass(frozen=True, slots=True, eq=False)
class OpenPiece:
    piece: Piece
    blob: Blob
    contents: Contents

    @property
    def layout(self) -> Layout:
        return self.contents.layout

    def sibling(self, dataset: str, shape: tuple[int, ...], dtype: DType) -> "OpenPiece":
        """Another dataset of the same open file."""
        spec = replace(self.piece.spec, dataset=dataset, dtype=dtype, flags=None)
        return _opened(self.blob, self.piece._replace(spec=spec, shape=shape))


def _opened(blob: Blob, piece: Piece) -> OpenPiece:
    with as_damaged_error(piece):
        contents = _contents(blob, piece)
        _check(piece, contents)
    return OpenPiece(piece, blob, contents)


@contextmanager
def open_piece(piece: Piece) -> Iterator[OpenPiece | None]:
    """Open and check a piece. Yields None for a partition that has not been written yet."""
    with as_damaged_error(piece):
        try:
            blob = storage.open_blob(piece.path)
        except FileNotFoundError:
            if piece.spec.sealed or not _still_unsealed(piece):
                raise
            blob = None
    if blob is None:
        yield None
        return
    with blob:
        yield _opened(blob, piece)


def _still_unsealed(piece: Piece) -> bool:
    """Whether an absent partition is unwritten. The job may have finished since the manifest was read."""
    stamp = stamp_of(piece.spec.master or "")
    # A file that is there by now was written after we looked.
    return stamp.get("sealed") is False or storage.exists(piece.path)
