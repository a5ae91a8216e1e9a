"""Finding a key's dataset with one visit to its file. For most keys, such visits are all the cost."""

import functools
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._hdf5.handles import H5PY_ERRORS, any_inherited, h5py_lock, held_open
from dask_h5dist._inputs.hdf5_file import DTYPE_RECORD, ordinary_source
from dask_h5dist._io.base import Version
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.source import DatasetSpec, Piece, Source
from dask_h5dist.xfel._files import open_or_none
from dask_h5dist.xfel._stamps import settled_version

_SMALL_BYTES = 32 << 10  # Reading this much takes less time than opening the file again.


class Found(NamedTuple):
    name: str
    version: Version  # Of the file, just before the visit.
    data: Source | None  # The whole dataset with its padding, if the file has it.
    values: Array | None = None  # Those of a small dataset, in that version.


@functools.cache
def _access(*, is_held: bool) -> Any:
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    access.set_file_locking(False, False)
    if is_held:  # With the same driver HDF5 would answer from that handle's caches, which may be stale.
        access.set_fapl_stdio()
    return access


def _plain(file: Any, path: Path, name: str, version: Version) -> Found | None:
    try:
        dataset = h5py.h5d.open(file, name.encode(errors="surrogateescape"))
    except (KeyError, ValueError):
        return None
    properties = dataset.get_create_plist()
    layout = properties.get_layout()
    # HDF5 may have followed a link to a namesake in the working directory.
    if dataset.fileno != file.fileno or layout == h5py.h5d.VIRTUAL or properties.get_external_count():
        return None
    shape, dtype = dataset.shape, dataset.dtype
    if not shape or dtype.kind not in "biuf" or h5py.h5a.exists(dataset, DTYPE_RECORD.encode()):
        return None
    values = None
    if 0 < math.prod(shape) * dtype.itemsize <= _SMALL_BYTES and not properties.get_nfilters():
        dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.zeros(shape, dtype))
    piece = Piece(str(path), DatasetSpec(name, dtype), shape, 0, shape[0])
    chunks = properties.get_chunk() if layout == h5py.h5d.CHUNKED else None
    return Found(name, version, Source(shape, dtype, [piece], chunks=chunks), values)


def find_plain(path: Path, names: Iterable[str]) -> Found | None:
    """The first of these that is an array of numbers in the file itself, as nearly every key is.

    An `h5py.File` would cost more than all the rest. Errors are left to the usual way, which explains them.
    """
    version = settled_version(path)
    with h5py_lock, suppress(*H5PY_ERRORS):
        if not any_inherited():
            access = _access(is_held=held_open(path) is not None)
            file = h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, access)
            try:
                return next(filter(None, (_plain(file, path, name, version) for name in names)), None)
            finally:
                del file  # This closes it, and must happen under the lock.
    return None


def find_dataset(path: Path, name: str) -> Found:
    if found := find_plain(path, [name]):
        return found
    version = settled_version(path)
    with open_or_none(path, name) as node:
        present = isinstance(node, h5py.Dataset) and bool(node.shape)
    return Found(name, version, ordinary_source(path, name) if present else None)
