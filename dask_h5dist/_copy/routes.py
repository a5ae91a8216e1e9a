"""The tasks of a copy between files: moving stored bytes as they are, or coding values again."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._codecs.buffers import scratch
from dask_h5dist._codecs.encode import Coded
from dask_h5dist._copy.cells import read_cells
from dask_h5dist._copy.coding import Shape
from dask_h5dist._dask.block_sizes import block_shape
from dask_h5dist._draft.routes import Chunked, Region, Route, tiles
from dask_h5dist._hdf5.open import open_ordinary, translate_damage, version_of
from dask_h5dist._io import storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import Selection, as_key
from dask_h5dist._model.source import Source
from dask_h5dist._read.fallback import missing_filters
from dask_h5dist._read.reader import read_source
from dask_h5dist._to_hdf5.spills import Spill
from dask_h5dist.errors import ConflictError

TASK_BYTES = 32 << 20
_BLOCK_BYTES = 8 << 20  # What a task holds at a time, if the chunks allow it.
_MAX_BLOCK_BYTES = 256 << 20  # Beyond this, chunks are rather decoded more than once.


class Original(NamedTuple):
    """The file that is copied, on a disk."""

    path: Path
    version: object

    def check_unchanged(self) -> None:
        if version_of(str(self.path), lasting=True) != self.version:
            raise ConflictError(f"{self.path} changed while it was being copied; copy it again.")


def merged_spans(spans: Array) -> Iterator[tuple[int, int, int]]:
    """Rows of old offset, new offset and size, joined where they follow each other and cut where long."""
    old, new, sizes = spans.T
    follows = (old[1:] == (old + sizes)[:-1]) & (new[1:] == (new + sizes)[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    runs = zip(
        old[firsts].tolist(), new[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist(), strict=True
    )
    for start, place, size in runs:
        for done in range(0, size, _BLOCK_BYTES):
            yield start + done, place + done, min(_BLOCK_BYTES, size - done)


@dataclass(frozen=True, slots=True, eq=False)
class Moved(Route):
    """Stored bytes of any datasets, whose places in the copy are reserved already."""

    original: Original
    spans: Array  # Rows of old offset, new offset and size.

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> None:
        self.original.check_unchanged()  # Or a file that has been replaced would be called damaged.
        source, target = self.original.path, self.target.path
        with (
            translate_damage(lambda error: f"{source} cannot be read: {error}. Restore the file."),
            storage.open_blob(source) as blob,
            LocalWriter(file, target, existing=True) as writer,
        ):
            for start, place, size in self.spans.tolist():
                blob.read_into(data := scratch("stored", size), start)
                with as_write_error(target):
                    writer.write([data], place, final=True)
            writer.sync(touch=False)
        self.original.check_unchanged()


@dataclass(frozen=True, slots=True, eq=False)
class Recoded(Chunked):
    """Regions of whole chunks of one dataset. Its `fill` is one opaque cell."""

    original: Original
    name: bytes
    source: Source | None  # None where only HDF5 can give the cells unconverted.
    regions: Sequence[Region] = ()

    def read(self, region: Region) -> Array:
        if self.source is not None:
            selection = Selection.everything(self.source.shape).select(tuple(map(as_key, region)))
            return read_source(self.source, selection)
        with open_ordinary(self.original.path) as file:
            dataset = h5py.h5d.open(file.id, self.name)
            missing_filters(dataset)  # It loads the plugins into this process.
            return read_cells(dataset, region)

    def coded(self, read: Callable[[Region], Array]) -> Iterator[tuple[Region, Coded]]:
        for region in self.regions:
            yield from self.encode(region, read(region))

    def write(self, file: Path, region: Region, blocks: dict[str, Any]) -> Spill:
        self.original.check_unchanged()
        spill = self.spill(file, self.coded(self.read))
        self.original.check_unchanged()
        return spill


def block_for(shape: Shape, old: Shape, new: Shape, itemsize: int, limit: int) -> list[int]:
    """Whole new chunks, and enough of them to cover an old one or to come near `limit` bytes."""
    counts = [-(-min(before, size) // after) for size, before, after in zip(shape, old, new, strict=True)]
    while max(counts, default=1) > 1 and math.prod(counts) * math.prod(new) * itemsize > _MAX_BLOCK_BYTES:
        axis = counts.index(max(counts))
        counts[axis] = -(-counts[axis] // 2)
    return block_shape(shape, tuple(map(int.__mul__, counts, new)), itemsize, limit)


def regions_to_copy(
    shape: Shape, old: Shape, new: Shape, itemsize: int, stored: Array | None
) -> list[Region]:
    """Regions of whole new chunks with all values. `stored` has the old chunks' origins, if any is absent."""
    ones = (1,) * len(shape)
    old, new = old or ones, new or ones
    block = block_for(shape, old, new, itemsize, _BLOCK_BYTES)
    if stored is None:
        return list(tiles(tuple(map(range, shape)), block))

    def box(origin: Iterable[int], sizes: Sequence[int]) -> Region:
        return tuple(range(a, min(a + n, end)) for a, n, end in zip(origin, sizes, shape, strict=True))

    wanted: dict[Shape, set[Shape]] = {}  # The origins of new chunks, by that of their block.
    for cells in (box(origin, old) for origin in stored.tolist()):
        starts = (range(side.start // n * n, side.stop, n) for side, n in zip(cells, new, strict=True))
        for origin in itertools.product(*starts):
            corner = tuple(start // n * n for start, n in zip(origin, block, strict=True))
            wanted.setdefault(corner, set()).add(origin)
    regions = []
    for corner, origins in wanted.items():
        whole = box(corner, block)
        is_full = len(origins) == math.prod(-(-len(side) // n) for side, n in zip(whole, new, strict=True))
        regions += [whole] if is_full else [box(origin, new) for origin in sorted(origins)]
    return regions
