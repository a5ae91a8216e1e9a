"""The slow path: h5py reads what the fast path does not fully understand."""

import functools
import importlib
import io
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.layout import describe_dataset, read_pipeline, recorded_filter_name
from dask_h5dist._hdf5.open import open_by_path, open_from_blob
from dask_h5dist._hdf5.remote import RemoteFile, fetching, needs_disk_error, stored_spans
from dask_h5dist._model.dtypes import Array, allocate, ragged_base
from dask_h5dist._model.selection import Key, Pick, as_array, as_key, as_slice, outer
from dask_h5dist._read.pieces import OpenPiece
from dask_h5dist._read.virtual import check_sources
from dask_h5dist.errors import FormatError

_BAND = 1024  # Listed positions this close together are read with what lies between them.
_BAND_BYTES = 4 << 20


def missing_filters(dataset: Any) -> list[str]:
    """The filters of a dataset (a low-level ID) that HDF5 lacks, even after importing `hdf5plugin`."""
    properties = dataset.get_create_plist()
    numbers = [step.id for step in read_pipeline(properties)]
    if not all(map(h5py.h5z.filter_avail, numbers)):
        with suppress(ImportError):
            importlib.import_module("hdf5plugin")
    return [f"{n} ({recorded_filter_name(properties, n)})" for n in numbers if not h5py.h5z.filter_avail(n)]


@contextmanager
def _open_dataset(opened: OpenPiece, picks: tuple[Pick, ...]) -> Iterator[Any]:
    piece = opened.piece
    if opened.layout.by_path and opened.blob.is_remote:
        kind = (
            "an intricate virtual dataset"
            if "virtual" in f"{opened.layout.reason}"
            else "in external storage"
        )
        raise needs_disk_error(piece.spec.dataset, piece.path, kind)
    with open_by_path(piece.path) if opened.layout.by_path else open_from_blob(opened.blob) as file:
        name = piece.spec.dataset.encode(errors="surrogateescape")
        dataset = h5py.h5d.open(file.id, name)
        if dataset.get_create_plist().get_external_count():
            dataset = _with_external_storage(file, name, dataset, os.path.dirname(piece.path))
        elif dataset.get_create_plist().get_layout() == h5py.h5d.VIRTUAL:
            check_sources(Path(piece.path), h5py.Dataset(dataset), piece.spec.needs)
        if describe_dataset(dataset).shape != opened.layout.shape:
            raise ValueError(f"{piece.spec.dataset!r} no longer has shape {piece.shape}")
        if isinstance(file, RemoteFile):
            file.stream.want(_picked_spans(dataset, opened.layout.chunks, picks), is_data=True)
        missing = missing_filters(dataset)
        try:
            yield h5py.Dataset(dataset)
        except OSError as error:
            if not missing:
                raise
            raise FormatError(
                f"{piece.spec.dataset!r} in {piece.path} needs the HDF5 filter {missing[0]}. Install "
                "hdf5plugin, the extra dask-h5dist[hdf5plugin], wherever the file is read."
            ) from error


def _picked_spans(dataset: Any, chunks: tuple[int, ...], picks: tuple[Pick, ...]) -> list[tuple[int, int]]:
    """The stored bytes that hold the picked cells."""
    if not dataset.shape:
        return stored_spans(dataset)
    origins = [
        set((as_array(p.source) // size * size).tolist()) for p, size in zip(picks, chunks, strict=False)
    ]
    rows = range(int(picks[0].source[0]), int(picks[0].source[-1]) + 1)
    return stored_spans(dataset, rows, lambda origin: all(map(set.__contains__, origins, origin)))


def _with_external_storage(file: Any, name: bytes, dataset: Any, folder: str) -> Any:
    """Look for raw files beside the HDF5 file, where HDF5 would look in the working directory."""
    if dataset.get_access_plist().get_efile_prefix():
        return dataset  # The user has chosen a place through HDF5_EXTFILE_PREFIX.
    dataset.close()
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_efile_prefix(os.fsencode(folder))
    try:
        return h5py.h5d.open(file.id, name, dapl=access)
    except KeyError:  # The caller holds it open, and HDF5 allows one prefix at a time.
        return h5py.h5d.open(file.id, name)


def _bands(pick: Pick, size: int) -> list[tuple[slice, Key, Key]]:
    """Slices for h5py, each with the key to apply to what it returns, and the key in the result."""
    if isinstance(pick.source, range):
        return [(as_slice(pick.source), slice(None), as_key(pick.target))]
    bands: list[tuple[slice, Key, Key]] = []
    for number, inside, target in pick.by_chunk(size):
        cells = np.arange(inside.start, inside.stop) if isinstance(inside, slice) else inside
        first = number * size + int(cells[0])
        bands.append((slice(first, number * size + int(cells[-1]) + 1), cells - cells[0], target))
    return bands


@functools.cache
def _mislabels_byte_order() -> bool:
    """Whether h5py hands out ragged cells of the other byte order unconverted, as if they were native."""
    other = np.dtype("i2").newbyteorder()
    with h5py.File(io.BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (1,), h5py.vlen_dtype(other))
        dataset[0] = np.array([1, 2], other)
        return bool(dataset[0][0] != 1)


def _mend_byte_order(cells: Array) -> None:
    if (base := ragged_base(cells.dtype)) is not None and not base.isnative:
        for place, cell in np.ndenumerate(cells):
            cells[place] = cell.view(base) if _mislabels_byte_order() else cell.astype(base)


@fetching
def read_with_h5py(opened: OpenPiece, picks: tuple[Pick, ...]) -> Array:
    """The picked cells as h5py gives them, densely packed."""
    shape = opened.piece.shape
    with _open_dataset(opened, picks) as dataset:
        dtype, rank = dataset.dtype.base, len(dataset.shape)
        out = allocate(tuple(len(pick.source) for pick in picks), dtype)
        axes = []
        for axis, pick in enumerate(picks):
            step_bytes = dtype.itemsize * int(np.prod(shape[axis + 1 :]))
            stored = dataset.chunks[axis] if dataset.chunks and axis < rank else 1
            size = stored * max(1, min(_BAND, _BAND_BYTES // step_bytes) // stored)
            # Between the picks, a remote file would have to be fetched.
            axes.append(_bands(pick.packed(), stored if opened.blob.is_remote and dataset.chunks else size))
        for parts in itertools.product(*axes):
            slices, inside, target = zip(*parts, strict=True) if parts else ((), (), ())
            # The axes of an array type belong to the type, so h5py cannot slice them.
            cells = dataset[slices[:rank] or ...][(..., *slices[rank:])]
            out[outer(target, out.shape)] = cells[outer(inside, cells.shape)]
    _mend_byte_order(out)
    return out
