"""The task of a block. There are three ways into the file, by how the engine has defined the variable."""

import itertools
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dask_h5dist._codecs.buffers import as_bytes
from dask_h5dist._codecs.levels import encode_at_level
from dask_h5dist._dask.compat import Chunks
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._model.chunking import fit_chunks
from dask_h5dist._model.dtypes import Array
from dask_h5dist._to_hdf5.graph import aligned_to_chunks
from dask_h5dist._to_hdf5.spills import Spill, checked_block, spill_block, write_spill
from dask_h5dist._to_hdf5.target import TargetDataset

Region: TypeAlias = tuple[range, ...]

_BLOCK_BYTES = 16 << 20  # For values that are in memory.
_RUN_BYTES = 256 << 10  # Blocks are joined along trailing axes up to this size, to spare system calls.


@dataclass(frozen=True, slots=True, eq=False)
class Route(ABC):
    """How the blocks of one variable reach the file."""

    target: TargetDataset

    @property
    @abstractmethod
    def unit(self) -> tuple[int, ...]:
        """The shape of what must not be cut between tasks."""

    @abstractmethod
    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill | None:
        """Write a block into the file, or spill it beside the file."""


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
class Chunked(Route):
    """Tasks code whole chunks, which get their places once all sizes are known."""

    chunks: tuple[int, ...]
    unlimited: tuple[bool, ...]
    fill: Any

    @property
    def unit(self) -> tuple[int, ...]:
        return self.chunks

    def _padded(self, values: Array) -> Array:
        """An unlimited dimension may grow, and what an edge chunk then shows must be the fill value."""
        sides = zip(values.shape, self.chunks, self.unlimited, strict=True)
        widths = [(0, -size % chunk if grows else 0) for size, chunk, grows in sides]
        return np.pad(values, widths, constant_values=self.fill) if np.any(widths) else values

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill:
        values = self._padded(checked_block(self.target, region, blocks))
        axes = [
            [cells[start : start + size] for start in range(0, len(cells), size)]
            for cells, size in zip(region, self.chunks, strict=True)
        ]
        coded = zip(
            itertools.product(*axes), encode_at_level(values, self.chunks, self.target.pipeline), strict=True
        )
        return write_spill(self.target, file.parent, ((cells, chunk, True) for cells, chunk in coded))


@dataclass(frozen=True, slots=True, eq=False)
class ThroughEngine(Route):
    """For what only the engine can write, such as text: tasks spill values, and one step assigns them."""

    group: str | None

    @property
    def unit(self) -> tuple[int, ...]:
        return (1,) * len(self.target.shape)

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill:
        return spill_block(self.target, file.parent, region, blocks)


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
