"""Moving spilled blocks into their dataset. Only encoded bytes move, so one process keeps up with a disk."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._codecs.buffers import as_bytes
from dask_h5dist._codecs.decode import Decoder
from dask_h5dist._codecs.encode import Coded
from dask_h5dist._hdf5.attrs import write_attrs
from dask_h5dist._hdf5.datasets import create_dataset
from dask_h5dist._hdf5.disk_space import require_disk_space
from dask_h5dist._hdf5.layout import describe_dataset
from dask_h5dist._hdf5.netcdf import describe_times
from dask_h5dist._hdf5.records import write_record
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._inputs.hdf5_file import DTYPE_RECORD
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import LocalId, as_write_error
from dask_h5dist._model.dtypes import dtype_to_json, varies_in_length
from dask_h5dist._model.selection import as_key
from dask_h5dist._to_hdf5.spills import Spill, SpillEntry, plain_cells
from dask_h5dist._to_hdf5.target import TargetDataset, check_vacant, existing_target, open_for_update
from dask_h5dist.errors import ConflictError

_INDEX_BYTES = 128  # A generous share of the chunk index, or of the heap's overhead for a string.


def _spill_to_json(spill: Spill) -> Any:
    entries = [
        entry._asdict() | {"region": [(cells.start, cells.stop, cells.step) for cells in entry.region]}
        for entry in spill.entries
    ]
    return {"file": spill.file.name, "entries": entries}


def _spill_from_json(folder: Path, record: Any) -> Spill:
    entries = [
        SpillEntry(**entry | {"region": tuple(range(*cells) for cells in entry["region"])})
        for entry in record["entries"]
    ]
    return Spill(folder / record["file"], entries)


@dataclass(frozen=True, slots=True)
class Journal:
    """What an assembling task records before it changes the file, so that a second run does the same."""

    folder: Path  # That of the spills.

    def first_spills(self, spills: Sequence[Spill]) -> list[Spill]:
        """The spills of the first run. Later ones may have been computed from the changed file."""
        path = self.folder / "spills.json"
        text = json.dumps([_spill_to_json(spill) for spill in spills], default=int)
        with suppress(ConflictError):
            storage.put_bytes(path, text.encode(), lambda: not storage.exists(path))
        return [_spill_from_json(self.folder, record) for record in json.loads(storage.read_bytes(path))]

    def note_dataset(self, file: LocalId | None, dataset: h5py.Dataset) -> None:
        """Record a new dataset before it gets its name, to tell it from another writer's afterwards."""
        disk.write_bytes(self._marker(file, dataset))

    def has_made(self, file: LocalId | None, node: Any) -> bool:
        return isinstance(node, h5py.Dataset) and storage.exists(self._marker(file, node))

    def _marker(self, file: LocalId | None, dataset: h5py.Dataset) -> Path:
        return self.folder / f"made-{file and file.inode}-{h5py.h5o.get_info(dataset.id).addr}"


def _write_spills(
    dataset: h5py.Dataset,
    target: TargetDataset,
    spills: Sequence[Spill],
    put: Callable[[tuple[int, ...], Coded], object],
) -> None:
    for spill in spills:
        for entry, data in spill.read():
            if entry.mask is None:
                dataset[tuple(map(as_key, entry.region))] = plain_cells(target, entry, data)
            else:
                put(tuple(cells.start for cells in entry.region), Coded([data], entry.mask))


def _space_needed(target: TargetDataset, spills: Sequence[Spill]) -> int:
    chunk_bytes = math.prod(target.chunks or ()) * target.dtype.itemsize
    total = 1 << 16
    for entry in (entry for spill in spills for entry in spill.entries):
        total += (entry.size if entry.mask is not None else max(entry.size, chunk_bytes)) + _INDEX_BYTES
        total += _INDEX_BYTES * math.prod(map(len, entry.region)) if varies_in_length(target.dtype) else 0
    return total


def _storage_of(target: TargetDataset) -> tuple[object, ...]:
    return target.shape, target.dtype, target.chunks, target.pipeline


@dataclass(frozen=True, slots=True, eq=False)
class Assembly:
    """The last step of `to_hdf5`. Call it with the spills of all blocks."""

    target: TargetDataset
    overwrite: bool
    attrs: Mapping[str, Any]
    journal: Journal | None = None  # Where this step is a task, which Dask may run again.

    def __call__(self, spills: Sequence[Spill], group: h5py.Group | None = None) -> Path:
        path = self.target.path
        with as_write_error(path):
            if self.journal:
                spills = self.journal.first_spills(spills)
            if group is not None or storage.is_taken(path) or not self._new_file(spills):
                self._update_file(spills, group)
        return path

    def _create(self, root: h5py.Group, name: str | None) -> h5py.Dataset:
        target, dtype = self.target, self.target.dtype
        dataset = h5py.Dataset(
            create_dataset(root, name, target.shape, dtype, target.chunks or (), target.pipeline)
        )
        write_attrs(dataset, self.attrs, None)
        describe_times(dataset, dtype)
        if varies_in_length(dtype) or dataset.dtype != dtype:
            write_record(dataset, DTYPE_RECORD, dtype_to_json(dtype))
        return dataset

    def _new_file(self, spills: Sequence[Spill]) -> bool:
        """False if another writer has made the file meanwhile."""
        path = self.target.path
        try:
            with (
                storage.put(path, lambda: not storage.is_taken(path)) as writer,
                NewFile(writer) as file,
            ):
                dataset = self._create(file.h5, self.target.name)
                _write_spills(
                    dataset, self.target, spills, lambda *chunk: file.write_chunks(dataset.id, [chunk])
                )
                if self.journal:
                    self.journal.note_dataset(writer.local_id, dataset)
        except ConflictError:
            return False
        return True

    def _update_file(self, spills: Sequence[Spill], group: h5py.Group | None) -> None:
        target = self.target
        with open_for_update(target.path, group) as root:
            if self.journal and self.journal.has_made(disk.local_id(target.path), root.get(target.name)):
                disk.sync(target.path)
                return
            require_disk_space(root.file, _space_needed(target, spills))
            if target.exists:
                now = existing_target(target.path, target.name, root)
                if _storage_of(now) != _storage_of(target):
                    raise ConflictError(
                        f"{target.name!r} in {target.path} changed during the write; repeat it."
                    )
                dataset = root[target.name]
            else:
                check_vacant(root, target.path, target.name, self.overwrite)
                dataset = self._create(root, None)  # Nameless until it is whole.
            _write_spills(dataset, target, spills, partial(_put_chunk, dataset))
            if not target.exists:
                root.file.flush()
                if self.journal:
                    self.journal.note_dataset(disk.local_id(target.path), dataset)
                if self.overwrite and target.name in root:
                    del root[target.name]
                root[target.name] = dataset
            root.file.flush()
        if storage.is_file(target.path):
            disk.touch(target.path)
            disk.sync(target.path)


def _put_chunk(dataset: h5py.Dataset, origin: tuple[int, ...], chunk: Coded) -> None:
    if not chunk.mask:
        dataset.id.write_direct_chunk(origin, chunk.parts[0])
        return
    # HDF5 forgets the mask of a chunk written directly if that handle reads it, or if its size is unchanged.
    layout = describe_dataset(dataset.id)
    cells = np.empty(layout.chunks, layout.dtype)
    Decoder(layout.pipeline, cells.nbytes)(chunk.parts[0], chunk.mask, as_bytes(cells))
    region = tuple(
        slice(start, min(start + n, end))
        for start, n, end in zip(origin, cells.shape, layout.shape, strict=True)
    )
    dataset[region] = cells[tuple(slice(key.stop - key.start) for key in region)]
