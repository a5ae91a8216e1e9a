"""A block on its way into a dataset: whole chunks encoded, and the rest as it is, in a scratch file."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dask_h5dist._codecs.buffers import Bytes, as_bytes
from dask_h5dist._codecs.encode import Coded, encode_array
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._model.dtypes import Array, stored_dtype, to_stored, varies_in_length
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.selection import Pick, as_key
from dask_h5dist._model.values import encode_text, exact_cast
from dask_h5dist._to_hdf5.target import TargetDataset
from dask_h5dist.errors import ArgumentError, WriteError

# Cells of the dataset, their bytes, and whether those are an encoded chunk.
Segments: TypeAlias = Iterator[tuple[tuple[range, ...], Coded, bool]]


class SpillEntry(NamedTuple):
    """What one segment of the scratch file holds."""

    region: tuple[range, ...]
    size: int
    mask: int | None  # Of an encoded chunk; None for plain cells.


@dataclass(frozen=True, slots=True, eq=False)
class Spill:
    file: Path
    entries: list[SpillEntry]

    def read(self) -> Iterator[tuple[SpillEntry, Bytes]]:
        try:
            with ScratchReader(self.file) as file:
                if file.count != len(self.entries):
                    raise DamagedScratchError("it has another number of segments")
                for entry, data in zip(self.entries, file, strict=True):
                    yield entry, np.frombuffer(data, np.uint8)
        except DamagedScratchError as error:
            raise WriteError(
                f"The scratch file {self.file} does not read back; write the dataset again."
            ) from error


def _unencoded(target: TargetDataset, values: Array) -> Coded:
    if varies_in_length(target.dtype):
        return Coded([b"\0".join(encode_text(values, target.dtype, repr(target.name)).flat)])
    return Coded([as_bytes(np.ascontiguousarray(to_stored(values)))])


def plain_cells(target: TargetDataset, entry: SpillEntry, data: Bytes) -> Array:
    """The cells of an entry that is not an encoded chunk, as h5py takes them."""
    if varies_in_length(target.dtype):
        return np.array(data.tobytes().split(b"\0"), object).reshape([len(cells) for cells in entry.region])
    return data.view(stored_dtype(target.dtype)).reshape([len(cells) for cells in entry.region])


def _split_at_chunks(target: TargetDataset, region: tuple[range, ...], values: Array) -> Segments:
    if not values.size:
        return
    if not target.chunks or any(cells.step > 1 for cells in region):
        yield region, _unencoded(target, values), False
        return
    axes = [Pick.of(cells).by_chunk(size) for cells, size in zip(region, target.chunks, strict=True)]
    for cell in itertools.product(*axes):
        keys: Any = tuple(key for _, _, key in cell)
        cells = tuple(whole[key] for whole, key in zip(region, keys, strict=True))
        sides = zip(cells, target.chunks, target.shape, strict=True)
        # An existing dataset may grow, and then the padding of an edge chunk must be its fill value.
        if all(
            len(side) == size or (not target.exists and side.start % size == 0 and side.stop == end)
            for side, size, end in sides
        ):
            yield cells, next(encode_array(to_stored(values[keys]), target.chunks, target.pipeline)), True
        else:
            yield cells, _unencoded(target, values[keys]), False


def spill_block(
    target: TargetDataset, work: Path, region: tuple[range, ...], blocks: dict[str, Any]
) -> Spill:
    """Encode the one block in `blocks`, which goes to `region` of the dataset, into a file in `work`."""
    return write_spill(target, work, _split_at_chunks(target, region, checked_block(target, region, blocks)))


def checked_block(target: TargetDataset, region: tuple[range, ...], blocks: dict[str, Any]) -> Array:
    """The one block in `blocks`, in the dataset's type."""
    (block,) = blocks.values()
    what, shape = f"The block at {tuple(map(as_key, region))}", tuple(map(len, region))
    values = exact_cast(block, target.dtype, what)
    if values.shape != shape:
        raise ArgumentError(f"{what} has shape {values.shape}; expected {shape}.")
    return values


def write_spill(target: TargetDataset, work: Path, segments: Segments) -> Spill:
    # Its own name each time, so that a task that is run twice cannot spoil the other's file.
    path, entries = work / new_id(), []
    with as_write_error(target.path), ScratchWriter(path) as file:
        for cells, chunk, is_encoded in segments:
            file.append(*chunk.parts)
            entries.append(SpillEntry(cells, chunk.size, chunk.mask if is_encoded else None))
    return Spill(path, entries)
