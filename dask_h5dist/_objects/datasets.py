"""Arrays as datasets: their layout, their exact dtype, and reading all or some of their rows."""

import json
import math
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dask_h5dist._model import dtypes
from dask_h5dist._model.chunking import TARGET_BYTES, fit_chunks
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._objects import nodes
from dask_h5dist._objects.nodes import dump_state, load_state, unsupported, where
from dask_h5dist.errors import DamagedError, UnsupportedError

DTYPE = "h5dist_dtype"

# Only chunks can carry a checksum, and their index takes more room than data below this size.
_CHECKSUM_FROM_BYTES = 4096
# Every append rewrites the last chunk of a column, so those are smaller.
_COLUMN_CHUNK_BYTES = 2**16
_SLAB_BYTES = 2**26


def create_with_checksums(group: h5py.Group, name: str, array: Array) -> h5py.Dataset:
    """Store an array whose dtype HDF5 has, with checksums unless it is tiny."""
    if array.ndim == 0 or array.nbytes < _CHECKSUM_FROM_BYTES:
        return group.create_dataset(name, data=array)
    chunks = fit_chunks(array.shape, array.itemsize)
    # Without a chunk cache a full disk raises here, and not unseen when the dataset is closed.
    return group.create_dataset(name, data=array, chunks=chunks, fletcher32=True, rdcc_nbytes=0)


def create_column(group: h5py.Group, name: str, dtype: DType, row_shape: tuple[int, ...]) -> h5py.Dataset:
    """Create an observable without rows."""
    stored = dtypes.stored_dtype(dtype)
    row_bytes = math.prod(row_shape) * stored.itemsize
    limit = TARGET_BYTES if row_bytes > _COLUMN_CHUNK_BYTES else _COLUMN_CHUNK_BYTES
    dataset = group.create_dataset(
        name,
        shape=(0, *row_shape),
        dtype=stored,
        # A chunk may exceed an empty axis only if that axis is unlimited.
        maxshape=(None, *(length or None for length in row_shape)),
        chunks=fit_chunks((limit, *row_shape), stored.itemsize, limit),
        fletcher32=True,
        rdcc_nbytes=0,
    )
    dataset.attrs[nodes.OBSERVABLE] = True
    record_dtype(dataset, dtype)
    return dataset


def slabs(array: Any, length: int) -> Iterator[Array]:
    """Yield the first rows of a dataset or of a NumPy or Dask array, holding few in memory at a time."""
    if hasattr(array, "blocks"):
        yield from (np.asarray(array.blocks[index]) for index in range(array.numblocks[0]))
        return
    step = max(_SLAB_BYTES // max(math.prod(array.shape[1:]) * array.dtype.itemsize, 1), 1)
    for start in range(0, length, step):
        yield array[start : min(start + step, length)]


def append_stored(column: h5py.Dataset, rows: Array) -> None:
    """Append rows that are already in the column's stored form."""
    start = len(column)
    column.resize(start + len(rows), axis=0)
    if rows.size:
        # h5py reads a record with the fields r and i as complex, and would not convert between the two.
        column[start:] = rows.view(column.dtype)


def append(column: h5py.Dataset, rows: Any) -> None:
    """Append a NumPy or Dask array whose dtype and row shape have been checked against the column."""
    dtype = dtype_of(column)
    for slab in slabs(rows, len(rows)):
        if slab.dtype != rows.dtype or slab.shape[1:] != rows.shape[1:] or np.ma.isMaskedArray(slab):
            raise unsupported(
                f"a block of the array for {column.name!r} is not of its declared dtype and shape."
            )
        append_stored(column, to_disk_dtype(slab.astype(dtype, copy=False)))


def record_dtype(dataset: h5py.Dataset, dtype: DType) -> None:
    if dtype.kind not in "biufcS":
        dataset.attrs[DTYPE] = dtype_to_text(dtype)


def dtype_of(dataset: h5py.Dataset) -> DType:
    """The dtype of the array that a dataset stands for."""
    text = nodes.text_attribute(dataset, DTYPE)
    if text is not None:
        return dtype_from_text(text)
    dtype: DType = dataset.dtype
    return np.dtype(dtype.str) if dtype.kind == "S" else dtype


def require_storable(dtype: DType) -> None:
    if not is_storable(dtype):
        raise unsupported(f"no HDF5 dataset can hold the dtype {dtype}. Convert it to one of fixed size.")


def write_array_node(group: h5py.Group, name: str, array: Any) -> h5py.Dataset:
    """Store a NumPy array, as a column that can grow if it was declared an observable."""
    require_storable(array.dtype)
    if array.ndim > 32:
        raise unsupported(f"it has {array.ndim} axes, and HDF5 allows 32.")
    if not dump_state().is_observable:
        dataset = create_with_checksums(group, name, to_disk_dtype(array))
        record_dtype(dataset, array.dtype)
        return dataset
    if array.ndim == 0:
        raise unsupported("an observable needs an axis of rows.")
    dataset = create_column(group, name, array.dtype, array.shape[1:])
    append(dataset, array)
    return dataset


def row_count(dataset: h5py.Dataset) -> int:
    """The number of rows, without those of an append that was interrupted."""
    return int(dataset.attrs.get(nodes.COMMITTED, len(dataset)))


def selected_rows(dataset: h5py.Dataset) -> range | NDArray[np.intp] | None:
    """The rows that the current load wants of a dataset. None means all of them."""
    state = load_state()
    if state.rows and dataset.name in state.rows:
        return state.rows[dataset.name]
    return range(row_count(dataset)) if nodes.COMMITTED in dataset.attrs else None


def _read_rows(dataset: h5py.Dataset, rows: range | NDArray[np.intp]) -> Array:
    """Read rows in any order, touching only the chunks that hold them."""
    if not len(rows) or not dataset.size:
        return np.empty((len(rows), *dataset.shape[1:]), dataset.dtype)
    if isinstance(rows, range) and rows.step > 0:
        return np.asarray(dataset[rows.start : rows.stop : rows.step])
    wanted, order = np.unique(rows, return_inverse=True)
    # h5py takes quadratic time for a list of rows, so rows that share a chunk are read as one slice.
    row_bytes = dataset.dtype.itemsize * math.prod(dataset.shape[1:])
    span = dataset.chunks[0] if dataset.chunks else max(_COLUMN_CHUNK_BYTES // row_bytes, 1)
    found = np.empty((len(wanted), *dataset.shape[1:]), dataset.dtype)
    done = 0
    for run in np.split(wanted, np.flatnonzero(np.diff(wanted // span)) + 1):
        found[done : done + len(run)] = dataset[run[0] : run[-1] + 1][run - run[0]]
        done += len(run)
    return found[order]


def require_complete(dataset: h5py.Dataset) -> None:
    """Refuse data that lies elsewhere or lacks a chunk, which HDF5 would read as zeros."""
    nodes.require_own_data(dataset)
    if dataset.chunks is None or nodes.COMMITTED in dataset.attrs or not nodes.is_marked(dataset):
        return
    expected = math.prod(
        -(-length // chunk) for length, chunk in zip(dataset.shape, dataset.chunks, strict=True)
    )
    if dataset.id.get_num_chunks() < expected:
        raise DamagedError(
            f"{where(dataset)} has rows that were never written. Restore the file from a copy."
        )


def read_in_memory(dataset: h5py.Dataset) -> Array:
    """Read the selected rows into memory."""
    require_complete(dataset)
    rows = selected_rows(dataset)
    stored: Array = dataset[...] if rows is None else _read_rows(dataset, rows)
    return stored if stored.dtype.hasobject else from_disk_dtype(stored, dtype_of(dataset))


def read_array_node(dataset: h5py.Dataset) -> Any:
    """Read the selected rows as a NumPy array or, under `lazy`, as a Dask array."""
    state = load_state()
    if state.lazy and state.open_lazily and dataset.shape is not None and not dataset.dtype.hasobject:
        return state.open_lazily(dataset)
    return read_in_memory(dataset)


def dtype_to_text(dtype: DType) -> str | None:
    """Describe a dtype as JSON. None means that it would not come back the same."""
    try:
        text = json.dumps(dtypes.dtype_to_json(dtype))
        return text if dtype_from_text(text) == dtype else None
    except (TypeError, ValueError):
        return None


def dtype_from_text(text: str) -> DType:
    return dtypes.dtype_from_json(json.loads(text))


def is_storable(dtype: DType) -> bool:
    """Whether arrays of this dtype fit in one dataset."""
    if dtype.hasobject or not dtype.itemsize:
        return False
    if dtype == np.dtype(f"V{dtype.itemsize}"):
        return True
    try:
        dtypes.check_dtype(dtype, "The array")
    except UnsupportedError:
        return False
    return True


def to_disk_dtype(array: Array) -> Array:
    """Convert to the dtype on disk: as in a store, except that text keeps a fixed width."""
    if array.dtype.kind != "U":
        return dtypes.to_stored(array)
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    stored = dtypes.stored_dtype(array.dtype)
    encoded = np.asarray(np.strings.encode(native, "utf-8", "surrogatepass"), stored)
    return encoded.reshape(array.shape).view(stored)


def from_disk_dtype(stored: Array, dtype: DType) -> Array:
    if stored.dtype.itemsize != dtype.itemsize:
        raise ValueError(f"data of type {stored.dtype} is described as {dtype}")
    if dtype.kind != "U":
        return dtypes.from_stored(stored, dtype)
    return np.asarray(np.strings.decode(stored, "utf-8", "surrogatepass")).astype(dtype).reshape(stored.shape)
