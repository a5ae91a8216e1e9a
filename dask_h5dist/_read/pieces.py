"""Opening a piece: read the layout of its dataset, and check that the file is the expected one."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import h5py

from dask_h5dist._codecs.pipeline import LZF
from dask_h5dist._hdf5.datasets import holds_type, is_compact
from dask_h5dist._hdf5.flags import FlagRuns, read_flags
from dask_h5dist._hdf5.handles import H5PY_ERRORS, h5py_lock
from dask_h5dist._hdf5.index import FileIndex, read_index, refuse_zeroed_index, stamp_of
from dask_h5dist._hdf5.layout import Layout, indexed_layout, read_layout
from dask_h5dist._hdf5.open import flush_own_writes, is_damage, open_from_blob, translate_damage
from dask_h5dist._hdf5.records import read_stamp
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._io import storage
from dask_h5dist._io.base import Blob, Expect
from dask_h5dist._io.cache import parsed
from dask_h5dist._io.remote.ranges import replaced_error
from dask_h5dist._io.visit import afresh
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import StaleError


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Contents:
    """What the metadata of one version of a file says about one of its datasets."""

    layout: Layout
    tag: str
    flags: FlagRuns | None
    unwritten: Array | None
    partial: bool  # Whether it records which cells of its unwritten rows hold something.
    empty: bool  # Whether the dataset has no storage at all.
    index: FileIndex | None = None
    is_edited: bool = False  # Whether the file had an index, which another tool's edit has cut off.

    @property
    def nbytes(self) -> int:
        """About how much memory it takes."""
        flags = 0 if self.flags is None else self.flags.runs.nbytes
        return 2048 + 4 * self.layout.table.numbers.nbytes + flags


def _indexed_contents(blob: Blob, piece: Piece, index: FileIndex) -> Contents:
    spec, tag = piece.spec, index.stamp["tag"]
    _check_tag(piece, tag)
    name = spec.dataset.lstrip("/")
    key = f"{name} {spec.flags}"
    if key not in index.memo:
        layout = indexed_layout(index, name, spec.dtype)
        empty = False
        if layout is None:  # It has no chunks: it is a scalar, is empty, or lies in a placeholder.
            # Only a small scalar lies wholly under HDF5's own checksums.
            if piece.shape or not is_compact(spec.dtype):
                index.check(blob)
            with open_from_blob(blob) as file:
                dataset = h5py.h5d.open(file.id, name.encode())
                layout, empty = read_layout(dataset, None, ours=True), not dataset.get_storage_size()
        flags = None if spec.flags is None else FlagRuns.in_index(index, spec.flags)
        index.memo[key] = Contents(
            layout=layout,
            tag=tag,
            flags=flags,
            unwritten=None if flags is None else flags.unwritten,
            partial=bool(index.stamp.get("partial")),
            empty=empty,
        )
    contents: Contents = index.memo[key]
    return replace(contents, index=index)


def _contents(blob: Blob, piece: Piece) -> Contents:
    """A local file has nothing to fetch, and a read of a few rows would notice the preparations."""
    return (fetching(_find_contents) if blob.is_remote else _find_contents)(blob, piece)


def _find_contents(blob: Blob, piece: Piece) -> Contents:
    if piece.spec.encoded and (index := read_index(blob, piece.path)):
        return _indexed_contents(blob, piece, index)
    file_key = None if flush_own_writes(blob) else blob.cache_key
    key = (file_key, piece.spec.dataset, piece.spec.flags)
    contents: Contents | None = parsed.get(key)
    if contents is not None:
        return contents
    with h5py_lock:
        # Another thread may have listed the same chunks while this one waited for the lock.
        contents = parsed.get(key) or _read_contents(blob, piece)
        if file_key is not None and not contents.layout.by_path:
            parsed.put(key, contents, contents.nbytes)
    return contents


def _read_contents(blob: Blob, piece: Piece) -> Contents:
    spec = piece.spec
    with open_from_blob(blob) as file:
        stamp = read_stamp(file, piece.path)
        tag = stamp.get("tag", "")
        _check_tag(piece, tag)
        # Only a dataset that is read as another tool's gets here with its file's index whole.
        index = read_index(blob, piece.path) if stamp.get("indexed") else None
        if index is None:
            refuse_zeroed_index(blob, stamp)
        elif spec.dtype.hasobject:
            index.check(blob)
        dataset = h5py.h5d.open(file.id, spec.dataset.encode(errors="surrogateescape"))
        properties = dataset.get_create_plist()
        if properties.get_layout() == h5py.h5d.VIRTUAL:
            # Even its shape may depend on other files, which HDF5 must not look for through a blob.
            layout = Layout(piece.shape, spec.dtype, reason="virtual dataset", by_path=True)
        else:
            layout = read_layout(dataset, properties, ours=bool(tag))
        empty = not (layout.table or layout.by_path or dataset.get_storage_size())
        flags = None if spec.flags is None else FlagRuns.of(read_flags(file, spec.flags, stamp))
    return Contents(
        layout=layout,
        tag=tag,
        flags=flags,
        unwritten=None if flags is None else flags.unwritten,
        partial=bool(stamp.get("partial")),
        empty=empty,
        is_edited=bool(stamp.get("indexed")) and index is None,
    )


def _check_tag(piece: Piece, tag: str) -> None:
    if piece.is_ours and tag != piece.tag:
        raise ValueError("it is not the file that the manifest lists: it has been swapped or replaced")


def _check(piece: Piece, contents: Contents) -> None:
    layout = contents.layout
    _check_tag(piece, contents.tag)
    has_grown = piece.spec.grows and len(layout.shape) == 1 and layout.shape > piece.shape
    if layout.shape != piece.shape and not has_grown:
        raise ValueError(f"{piece.spec.dataset!r} has shape {layout.shape}, not {piece.shape}")
    dtype = piece.spec.dtype
    if not (holds_type(layout.dtype, dtype) if piece.spec.encoded else layout.dtype == dtype):
        raise ValueError(f"{piece.spec.dataset!r} has dtype {layout.dtype}, not {dtype}")
    if contents.flags is not None and piece.has_row_flags:
        rows = piece.shape[piece.spec.lead_axis]
        if len(contents.flags) != rows:
            raise ValueError(f"it has {len(contents.flags)} flags for {rows} rows")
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
    return f"{piece.path} (rows {piece.rows.start}:{piece.rows.stop}) {problem}. {_remedy(piece)}"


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
        spec = replace(self.piece.spec, dataset=dataset, dtype=dtype, flags=None, grows=False, step=1)
        return _opened(self.blob, self.piece._replace(spec=spec, shape=shape))


def _opened(blob: Blob, piece: Piece) -> OpenPiece:
    with as_damaged_error(piece):
        contents = _contents(blob, piece)
        _check(piece, contents)
    return OpenPiece(piece, blob, contents)


def pinned(source: Source) -> Source:
    """The same, but it reads each remote file only as that is now. A store's version does that for it."""
    remote = (p for p in source.pieces if is_url(p.path) and not (p.pinned or p.spec.version))
    loose = {p.path for p in remote if p.spec.master in (None, p.path)}
    if not loose:
        return source
    versions = dict(zip(loose, storage.for_each(storage.version, loose, min(loose)), strict=True))
    return source.with_pieces([p._replace(pinned=versions.get(p.path, p.pinned)) for p in source.pieces])


def _find(piece: Piece, is_read_whole: bool) -> OpenPiece:
    """Open the file that has the piece's tag. A writer may be moving it between its two names meanwhile."""
    errors, expect = [], Expect.INDEX if piece.spec.encoded else Expect.HDF5
    if is_read_whole and piece.spec.fills_file:
        expect = Expect.ALL
    for path in (piece.path, piece.fallback) * 2 if piece.fallback else (piece.path,):
        try:
            blob = storage.open_blob(path, expect, piece.pinned)
            try:
                if piece.pinned not in (None, blob.version):
                    raise replaced_error(path)
                contents = _contents(blob, piece)
                _check(piece, contents)
            except BaseException:
                blob.close()
                raise
            return OpenPiece(piece, blob, contents)
        except H5PY_ERRORS as error:
            if not is_damage(error):
                raise
            errors.append(error)
    raise next((error for error in errors if not isinstance(error, FileNotFoundError)), errors[0])


def _refuse_if_freed(piece: Piece, cause: Exception) -> None:
    spec = piece.spec
    stamp = stamp_of(spec.master) if spec.master and spec.version and is_damage(cause) else {}
    is_open = "revision" in stamp and not stamp["merged"] and not stamp["merging"]
    if is_open and spec.version not in stamp.get("versions", [stamp["revision"]]):
        raise StaleError(
            f"{piece.path} (rows {piece.rows.start}:{piece.rows.stop}) belongs to a version of {spec.master} "
            "that has since been freed; open the store again. To keep a version, tag it; you can then open "
            "it again at any time."
        ) from cause


def find_piece(piece: Piece, is_read_whole: bool = False) -> OpenPiece | None:
    """Open and check a piece, whose blob the caller closes. None for a partition that is not written yet."""
    with as_damaged_error(piece):
        try:
            return _find(piece, is_read_whole)
        except H5PY_ERRORS as error:
            with afresh():
                _refuse_if_freed(piece, error)
                if (
                    piece.spec.sealed
                    or not isinstance(error, FileNotFoundError)
                    or not _still_unsealed(piece)
                ):
                    raise
    return None


@contextmanager
def open_piece(piece: Piece, is_read_whole: bool = False) -> Iterator[OpenPiece | None]:
    """`find_piece`, as a context manager."""
    opened = find_piece(piece, is_read_whole)
    with opened.blob if opened else nullcontext():
        yield opened


def _still_unsealed(piece: Piece) -> bool:
    """Whether an absent partition is unwritten. The job may have finished since the manifest was read."""
    stamp = stamp_of(piece.spec.master or "")
    # A file that is there by now was written after we looked.
    return stamp.get("sealed") is False or storage.exists(piece.path)
