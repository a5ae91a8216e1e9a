"""What an assembling task records before it changes the file, so that a second run makes the same change."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._io.local import replacing
from dask_h5dist._to_hdf5.spills import Entry, Spill
from dask_h5dist.errors import ConflictError


def _to_json(spill: Spill) -> Any:
    entries = [
        entry._asdict() | {"window": [(cells.start, cells.stop, cells.step) for cells in entry.window]}
        for entry in spill.entries
    ]
    return {"file": spill.file.name, "entries": entries}


def _from_json(folder: Path, record: Any) -> Spill:
    entries = [
        Entry(**entry | {"window": tuple(range(*cells) for cells in entry["window"])})
        for entry in record["entries"]
    ]
    return Spill(folder / record["file"], entries)


@dataclass(frozen=True, slots=True)
class Journal:
    folder: Path  # That of the spills.

    def first_spills(self, spills: Sequence[Spill]) -> list[Spill]:
        """The spills of the first run. Later ones may have been computed from the changed file."""
        path = self.folder / "spills.json"
        with suppress(ConflictError), replacing(path, lambda: not path.exists()) as temporary:
            temporary.write_text(json.dumps([_to_json(spill) for spill in spills], default=int))
        return [_from_json(self.folder, record) for record in json.loads(path.read_text())]

    def note_dataset(self, file: Path, dataset: Any) -> None:
        """Record a new dataset before it gets its name, to tell it from another writer's afterwards."""
        self._marker(file, dataset).touch()

    def has_made(self, file: Path, node: Any) -> bool:
        return isinstance(node, h5py.Dataset) and self._marker(file, node).exists()

    def _marker(self, file: Path, dataset: Any) -> Path:
        return self.folder / f"made-{os.stat(file).st_ino}-{h5py.h5o.get_info(dataset.id).addr}"
