"""Making the skeleton's datasets ready for their values, and choosing the route of each."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._codecs.encode import can_encode
from dask_h5dist._codecs.pipeline import LZF
from dask_h5dist._draft.routes import Chunked, Route
from dask_h5dist._hdf5.layout import describe_dataset
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._model.chunking import MAX_CHUNK_BYTES
from dask_h5dist._netcdf.blocks import Contiguous, ThroughEngine
from dask_h5dist._netcdf.skeleton import Pending
from dask_h5dist._to_hdf5.target import TargetDataset
from dask_h5dist._xarray.structure import NON_COORDINATE

_ROUNDING_ATTRS = ("least_significant_digit", "_Quantize")  # The engine rounds such variables as it writes.
_FILL_BYTES = 256 << 10  # HDF5 writes fill values in larger pieces than this, and metadata in smaller ones.


class _Allocator(LocalWriter):
    """HDF5 fills a contiguous dataset when it allocates it.

    Tasks will write every cell, so that is skipped.
    """

    _skips_fill = False

    def write(self, parts: Sequence[Any], offset: int, *, final: bool = False) -> None:
        if not (self._skips_fill and sum(map(len, parts)) > _FILL_BYTES):
            super().write(parts, offset, final=final)

    def allocate(self, dataset: h5py.Dataset) -> int:
        """The offset of the dataset's values."""
        if not dataset.id.get_storage_size():
            dataset.file.flush()
            self._skips_fill = True
            dataset[(0,) * dataset.ndim] = np.zeros((), dataset.dtype)
            self._skips_fill = False
        return int(dataset.id.get_offset())


def _takes_our_bytes(dataset: h5py.Dataset, values: Any) -> bool:
    """Whether the engine would store these values as they are, with filters that we have."""
    layout = describe_dataset(dataset.id)
    if layout.reason or not can_encode(layout.pipeline) or dataset.ndim != values.ndim:
        return False
    if layout.dtype.kind not in "iufc" or not np.can_cast(values.dtype, layout.dtype, "equiv"):
        return False
    if h5py.check_enum_dtype(dataset.dtype) or any(
        name.startswith(_ROUNDING_ATTRS) for name in dataset.attrs
    ):
        return False
    # HDF5 may keep the old filter mask of a chunk that is written again, and LZF sets masks.
    if any(step.id == LZF for step in layout.pipeline) and dataset.id.get_storage_size():
        return False
    sides = zip(dataset.shape, dataset.maxshape, values.shape, strict=True)
    fits = all(size == wanted or (limit is None and size < wanted) for size, limit, wanted in sides)
    return fits and layout.dtype.itemsize * int(np.prod(layout.chunks)) <= MAX_CHUNK_BYTES


def _route(root: h5py.File, allocator: _Allocator, pending: Pending) -> Route:
    values, group = pending.values, root.get(pending.group or "/", {})
    target = TargetDataset(
        path=allocator.name,
        name=pending.name,
        shape=values.shape,
        dtype=values.dtype,
        chunks=None,
        pipeline=(),
    )
    # It is under neither name if netCDF has normalized its Unicode.
    dataset = group.get(NON_COORDINATE + pending.name, group.get(pending.name))
    if dataset is None or not _takes_our_bytes(dataset, values):
        return ThroughEngine(target, pending.group)
    layout = describe_dataset(dataset.id)
    target = replace(target, name=dataset.name, dtype=layout.dtype, pipeline=layout.pipeline)
    if not layout.chunks:
        return Contiguous(target, allocator.allocate(dataset))
    dataset.resize(values.shape)
    grows = tuple(limit is None for limit in dataset.maxshape)
    return Chunked(target, layout.chunks, grows, np.array(dataset.fillvalue, layout.dtype))


def prepare_routes(file: Path, path: Path, variables: Sequence[Pending]) -> list[Route]:
    """`file` is the skeleton of what will be at `path`."""
    if not variables:
        return []
    with _Allocator(file, path, existing=True) as allocator, NewFile(allocator, existing=True) as opened:
        return [_route(opened.h5, allocator, pending) for pending in variables]
