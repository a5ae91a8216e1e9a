"""Large members: written by the parallel writer, and read through the one reader when they are computed."""

import os
from dataclasses import dataclass
from typing import Any

import dask.array as da
import h5py
import numpy as np

from dask_h5dist._dask.compat import meta_of
from dask_h5dist._dask.load import FileArray, as_dask
from dask_h5dist._hdf5.handles import any_inherited
from dask_h5dist._hdf5.open import open_self_contained
from dask_h5dist._io import disk, storage
from dask_h5dist._model.dtypes import Array, stored_dtype
from dask_h5dist._model.selection import Selection, as_key
from dask_h5dist._model.source import DatasetSpec, Piece, Source
from dask_h5dist._objects import datasets, toplevel
from dask_h5dist._objects.arrays import NumPyBacked
from dask_h5dist._objects.nodes import dump_state, unsupported
from dask_h5dist._read.pieces import as_damaged_error
from dask_h5dist._read.view import View
from dask_h5dist._to_hdf5.api import to_hdf5
from dask_h5dist.errors import DamagedError


def _path_of(file: h5py.File) -> str | None:
    """The path by which a task can reopen this file. None if it is in memory, or was moved or replaced."""
    path = os.path.abspath(file.filename)
    # A forked process opens files with this driver, which has no descriptor to compare.
    if file.driver == "stdio" and file.mode == "r" and any_inherited():
        return path if storage.is_file(path) else None
    if file.driver != "sec2":
        return None
    try:
        return path if disk.local_id(path) == disk.local_id(file.id.get_vfd_handle()) else None
    except OSError:
        return None


@dataclass(frozen=True, slots=True, eq=False)
class _MemberView(View):
    """A view that raises if its object was overwritten, even by one of the same shape and dtype."""

    dump_id: str | None = None

    def read(self, out: Array | None = None, threads: int = 1) -> Array:
        values = View.read(self, out, threads)
        for piece in self.source.pieces:
            if not self._is_same_dump(piece):
                raise DamagedError(
                    f"{piece.spec.dataset!r} of {piece.path} was replaced after it was loaded. Load it again."
                )
        return values

    def _is_same_dump(self, piece: Piece) -> bool:
        with as_damaged_error(piece), open_self_contained(piece.path) as file:
            return toplevel.dump_id(file[piece.spec.dataset]) == self.dump_id


def open_lazily(dataset: h5py.Dataset) -> Any:
    """Return the selected rows of a dataset as a Dask array."""
    path = _path_of(dataset.file)
    if path is None or not dataset.shape or not dataset.size:
        return da.from_array(datasets.read_in_memory(dataset), chunks="auto" if dataset.size else -1)
    datasets.require_complete(dataset)
    rows = datasets.selected_rows(dataset)
    piece = Piece(path, DatasetSpec(dataset.name, dataset.dtype), dataset.shape, 0, len(dataset))
    source = Source(dataset.shape, dataset.dtype, [piece], chunks=dataset.chunks)
    selection = Selection.parse(dataset.shape, None if rows is None else as_key(rows))
    view = _MemberView(source, selection, dump_id=toplevel.dump_id(dataset))
    array = as_dask(view, source_token=f"{view.source_token()} {view.dump_id}")
    dtype = datasets.dtype_of(dataset)
    if array.dtype == dtype and datasets.DTYPE not in dataset.attrs:
        return array
    return array.map_blocks(datasets.from_disk_dtype, dtype, meta=np.empty((0,) * array.ndim, dtype))


class DaskArray(NumPyBacked):
    name = "dask"

    def applies(self, value: Any) -> bool:
        return type(value) in (da.Array, FileArray) and not dump_state().is_attribute

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        if type(meta_of(value)) is not np.ndarray and value.ndim:
            raise unsupported(
                f"its blocks are of type {type(meta_of(value)).__name__}. Map them to NumPy arrays."
            )
        if any(np.isnan(length) for length in value.shape):
            raise unsupported("its shape is unknown. Call compute_chunk_sizes() on it first.")
        datasets.require_storable(value.dtype)
        if dump_state().is_observable:
            datasets.write_array_node(group, name, value)
        elif not value.ndim or not value.size:
            datasets.write_array_node(group, name, np.asarray(value))
        else:
            to_hdf5(_in_stored_form(value), group, name)
            datasets.record_dtype(group[name], value.dtype)

    def read(self, node: h5py.Dataset) -> Any:
        return open_lazily(node)


def _in_stored_form(array: Any) -> Any:
    if array.dtype.kind in "biufcS":
        return array
    meta = np.empty((0,) * array.ndim, stored_dtype(array.dtype))
    return array.map_blocks(_encode_block, array.dtype, meta=meta)


def _encode_block(block: Any, dtype: np.dtype[Any]) -> Any:
    # Bytes are reinterpreted next, so a block in another unit of time would pass unnoticed.
    is_narrower_text = block.dtype.kind == dtype.kind == "U" and block.itemsize < dtype.itemsize
    if block.dtype != dtype and not is_narrower_text:
        raise unsupported(f"a block has dtype {block.dtype}, but the Dask array declares {dtype}.")
    return datasets.to_disk_dtype(block.astype(dtype, copy=False))
