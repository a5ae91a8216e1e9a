"""What an assembling task records before it changes the file, so that a second run makes the same change."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import LocalId
from dask_h5dist._to_hdf5.spills import Spill, SpillEntry
from dask_h5dist.errors import ConflictError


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
