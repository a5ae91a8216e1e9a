"""How the values of one task reach a draft."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from dask_h5dist._codecs.encode import Coded
from dask_h5dist._codecs.levels import encode_at_level
from dask_h5dist._model.dtypes import Array
from dask_h5dist._to_hdf5.spills import Spill, checked_block, write_spill
from dask_h5dist._to_hdf5.target import TargetDataset

Region: TypeAlias = tuple[range, ...]


def tiles(region: Region, sizes: Sequence[int]) -> Iterator[Region]:
    axes = (
        [cells[start : start + size] for start in range(0, len(cells), size)]
        for cells, size in zip(region, sizes, strict=True)
    )
    return itertools.product(*axes)


@dataclass(frozen=True, slots=True, eq=False)
class Route(ABC):
    """How the blocks of one dataset reach the file."""

    target: TargetDataset

    @property
    def unit(self) -> tuple[int, ...]:
        """The shape of what must not be cut between tasks."""
        return (1,) * len(self.target.shape)

    @abstractmethod
    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill | None:
        """Write a block into the file, or spill it beside the file."""


@dataclass(frozen=True, slots=True, eq=False)
class Chunked(Route):
    """Tasks code whole chunks, which get their places once all sizes are known."""

    chunks: tuple[int, ...]
    grows: tuple[bool, ...]  # For each axis, whether it may.
    fill: Array  # One cell, in the target's type.

    @property
    def unit(self) -> tuple[int, ...]:
        return self.chunks

    def _padded(self, values: Array) -> Array:
        """What an edge chunk shows once its axis has grown must be the fill value. Coding pads with zeros."""
        sides = zip(values.shape, self.chunks, self.grows, strict=True)
        shape = tuple(size + -size % chunk * grows for size, chunk, grows in sides)
        if shape == values.shape or not any(self.fill.tobytes()):
            return values
        padded = np.full(shape, self.fill).view(values.dtype)
        padded[tuple(map(slice, values.shape))] = values
        return padded

    def encode(self, region: Region, values: Array) -> Iterator[tuple[Region, Coded]]:
        """The chunks of a region, each with its cells."""
        chunks = encode_at_level(self._padded(values), self.chunks, self.target.pipeline)
        return zip(tiles(region, self.chunks), chunks, strict=True)

    def spill(self, file: Path, chunks: Iterable[tuple[Region, Coded]]) -> Spill:
        return write_spill(self.target, file.parent, ((cells, chunk, True) for cells, chunk in chunks))

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill:
        return self.spill(file, self.encode(region, checked_block(self.target, region, blocks)))
