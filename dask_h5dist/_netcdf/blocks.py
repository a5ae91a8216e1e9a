"""The blocks of a variable, and the two routes that `to_netcdf` has besides `Chunked`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._codecs.buffers import as_bytes
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._draft.file import Written
from dask_h5dist._draft.routes import Region, Route
from dask_h5dist._io import disk
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._model.chunking import fit_chunks
from dask_h5dist._model.dtypes import holds_bytes, varies_in_length
from dask_h5dist._model.selection import as_key
from dask_h5dist._netcdf.skeleton import Engine, store_of
from dask_h5dist._to_hdf5.graph import aligned_to_chunks
from dask_h5dist._to_hdf5.spills import Spill, checked_block, plain_cells, spill_block
from dask_h5dist._xarray.compat import netcdf_array

_BLOCK_BYTES = 16 << 20  # For values that are in memory.
_RUN_BYTES = 256 << 10  # Blocks are joined along trailing axes up to this size, to spare system calls.


@dataclass(frozen=True, slots=True, eq=False)
class Contiguous(Route):
    """The place of every cell is known beforehand, so tasks write straight into the file."""

    offset: int

    @property
    def unit(self) -> tuple[int, ...]:
        shape, itemsize = self.target.shape, self.target.dtype.itemsize
        return tuple(
            size if axis and itemsize * math.prod(shape[axis:]) <= _RUN_BYTES else 1
            for axis, size in enumerate(shape)
        )

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> None:
        values, shape = checked_block(self.target, region, blocks), self.target.shape
        last_cut = max((axis for axis, size in enumerate(shape) if len(region[axis]) != size), default=0)
        strides = [values.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        start = self.offset + sum(cells.start * stride for cells, stride in zip(region, strides, strict=True))
        with as_write_error(self.target.path), LocalWriter(file, self.target.path, existing=True) as writer:
            for index in np.ndindex(values.shape[:last_cut]):
                offset = start + sum(n * stride for n, stride in zip(index, strides, strict=False))
                writer.write([as_bytes(np.ascontiguousarray(values[index]))], offset, final=True)
            writer.sync(touch=False)


@dataclass(frozen=True, slots=True, eq=False)
class ThroughEngine(Route):
    """For what only the engine can write, such as text: tasks spill values, and one step assigns them."""

    group: str | None

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill:
        return spill_block(self.target, file.parent, region, blocks)


def assign_through_engine(engine: Engine, file: Path, blocks: Sequence[Written]) -> None:
    plain = [(route, spill) for route, spill in blocks if spill and isinstance(route, ThroughEngine)]
    if not plain:
        return
    with engine.open(file, "a") as root:
        for route, spill in plain:
            target = route.target
            array = netcdf_array(store_of(root, route.group), target.name)
            for entry, data in spill.read():
                cells = plain_cells(target, entry, data)
                if varies_in_length(target.dtype) and not holds_bytes(target.dtype):
                    cells = np.array([text.decode() for text in cells.flat], object).reshape(cells.shape)
                array[tuple(map(as_key, entry.region)) or ...] = cells
            disk.remove(spill.file)


def _cut(size: int, step: int) -> list[int]:
    return [min(step, size - start) for start in range(0, size, step)]


def block_sizes(values: Any, unit: tuple[int, ...]) -> Chunks:
    """Blocks of whole units, as near to the array's own as may be, and not much larger."""
    if is_lazy(values):
        own = values.chunks
    else:
        steps = fit_chunks(values.shape, values.itemsize, _BLOCK_BYTES)
        own = [_cut(size, step) for size, step in zip(values.shape, steps, strict=True)]
    sizes = [
        aligned_to_chunks(tuple(axis), range(length), step)
        for axis, length, step in zip(own, values.shape, unit, strict=True)
    ]
    # A unit that is longer than the blocks on one axis joins them there, so others are cut to make up for it.
    limit = math.prod(map(max, own)) * 5 // 4
    for axis, step in enumerate(unit):
        cells = math.prod(map(max, sizes))
        if cells > limit:
            longest = max(1, max(sizes[axis]) * limit // cells // step) * step
            sizes[axis] = tuple(part for size in sizes[axis] for part in _cut(size, longest))
    return tuple(sizes)
