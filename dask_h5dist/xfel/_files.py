"""What one file of a run says about itself: its trains, its sources and their indexes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._hdf5.links import node_at, open_node
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._hdf5.walk import walk
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import DamagedError, FormatError

CONTROL, INSTRUMENT = "CONTROL", "INSTRUMENT"
AUXILIARY = ("REDUCTION", "ERRATA")

_TRAIN_IDS = "INDEX/trainId"
_SOURCE_LISTS = ("METADATA/dataSources/dataSourceId", "METADATA/dataSourceId")
_AGGREGATOR = re.compile(r"-R\d+-(\w+)-S\d+\.h5$")


class Listing(NamedTuple):
    """A source as one file lists it."""

    section: str
    groups: frozenset[str]  # Each has its own index. That of a control source is called "".
    canonical: str  # Another name than the source's own if that is a legacy name.
    stored: str  # Its name within the file.


@dataclass(frozen=True, eq=False, kw_only=True)
class RunFile:
    """`slots`, `train_ids` and `valid` have an entry for each slot of the index that is not padding."""

    path: Path
    version: str
    slots: Array
    train_ids: Array
    valid: Array
    sources: dict[str, Listing]
    is_overview: bool

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, which would make a pickle grow and a Dask token change."""
        return {entry.name: getattr(self, entry.name) for entry in fields(self)}

    @cached_property
    def indexes(self) -> dict[tuple[str, str], Any]:
        """Those that have been read, by source and group."""
        return {}

    @cached_property
    def placements(self) -> dict[str, Any]:
        """The rows that were last found, by the name of the index."""
        return {}

    @property
    def length(self) -> int:
        """The slots up to the last train, which every index of the file must have."""
        return int(self.slots[-1]) + 1 if len(self.slots) else 0

    @cached_property
    def lowest(self) -> int:
        return int(self.train_ids.min()) if len(self.train_ids) else 0

    @cached_property
    def highest(self) -> int:
        return int(self.train_ids.max(initial=0))

    @property
    def holes(self) -> Array:
        """The slots between trains that have no ID."""
        return np.setdiff1d(np.arange(self.length), self.slots, assume_unique=True)


@dataclass(frozen=True, slots=True, eq=False)
class SourceIndex:
    """The ID, first row and number of rows of every slot up to the last train, holes included."""

    name: str
    train_ids: Array
    first: Array
    count: Array


def text(value: Any) -> str:
    """A string from any of the forms that one takes in these files."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def has_layout(file: Any) -> bool:
    return _TRAIN_IDS in file and any(name in file for name in _SOURCE_LISTS)


def infer_valid(train_ids: Array) -> Array:
    """For files without flags: where the IDs fail to rise, the side with fewer out of order is suspect."""
    valid = np.ones(len(train_ids), bool)
    for cut in (np.flatnonzero(train_ids[1:] <= train_ids[:-1]) + 1).tolist():
        too_high = np.flatnonzero(train_ids[:cut] >= train_ids[cut])
        too_low = cut + np.flatnonzero(train_ids[cut:] <= train_ids[cut - 1])
        valid[too_high if len(too_high) < len(too_low) else too_low] = False
    return valid


def _column(group: Any, name: str, length: int, path: Path) -> Array:
    values: Array = group[name][:length].astype(np.int64)
    if values.shape != (length,):
        raise DamagedError(
            f"{group[name].name} in {path} has shape {group[name].shape}, but the file's trains need "
            f"{length} entries. Restore the file."
        )
    return values


def _listed_ids(file: Any) -> Iterator[str]:
    lists = [next(file[name] for name in _SOURCE_LISTS if name in file)]
    if (auxiliary := node_at(file, "METADATA/auxiliarySources")) is not None:
        lists += [auxiliary[name] for name in auxiliary]
    return (text(entry) for dataset in lists for entry in dataset[:] if entry)


def _sources(file: Any, path: Path) -> dict[str, Listing]:
    found: dict[str, Listing] = {}
    for entry in _listed_ids(file):
        section, _, name = entry.partition("/")
        if section == "Karabo_TimerServer":  # Format 1.1 lists its clock, which has no data.
            continue
        if section not in (CONTROL, INSTRUMENT, *AUXILIARY):
            raise FormatError(f"{path} lists the source {entry!r}, whose kind {section!r} is not known.")
        name, _, group = (name, "", "") if section == CONTROL else name.rpartition("/")
        stored = name
        if section in AUXILIARY:  # Every aggregator has its own, under one and the same name.
            match = _AGGREGATOR.search(path.name)
            name = f"{match[1] if match else path.stem}@{name}"
        if name not in found:
            link: Any = file.get(f"{section}/{name}", getlink=True) if section == INSTRUMENT else None
            canonical = link.path.removeprefix(f"/{section}/") if isinstance(link, h5py.SoftLink) else name
            found[name] = Listing(section, frozenset(), canonical, stored)
        if found[name].section == section:
            found[name] = found[name]._replace(groups=found[name].groups | {group})
    return found


def read_run_file(path: Path) -> RunFile:
    with open_ordinary(path) as file:
        if not has_layout(file):
            raise FormatError(
                f"{path} is not a European XFEL file: it lacks {_TRAIN_IDS} or the list of sources. "
                "Other HDF5 files open with `load`."
            )
        stamp = node_at(file, "METADATA/dataFormatVersion")
        version = "0.5" if stamp is None else text(stamp[()])
        padded = file[_TRAIN_IDS][:].astype(np.uint64)
        slots = np.flatnonzero(padded)
        train_ids = padded[slots]
        if version == "0.5" or "INDEX/flag" not in file or not len(slots):
            valid = infer_valid(train_ids)
        else:
            flags = _column(file, "INDEX/flag", int(slots[-1]) + 1, path)[slots]
            valid = flags == 0 if version == "1.1" else flags != 0
        return RunFile(
            path=path,
            version=version,
            slots=slots,
            train_ids=train_ids,
            valid=valid,
            sources=_sources(file, path),
            is_overview=".source_files" in file,
        )


@contextmanager
def open_or_none(path: Path, name: str) -> Iterator[Any]:
    """A group or dataset, or None. Links never lead to a namesake in the working directory."""
    with open_node(path, name) as target:
        yield None if target.name == "/" else target.node


def read_index_at(path: Path, name: str, length: int) -> SourceIndex:
    with open_ordinary(path) as file:
        train_ids = _column(file, _TRAIN_IDS, length, path).view(np.uint64)
    with open_or_none(path, name) as group:
        if not isinstance(group, h5py.Group):
            raise DamagedError(f"{path} lists a source but lacks its index {name}. Restore the file.")
        first = _column(group, "first", length, path)
        if "count" in group:
            return SourceIndex(name, train_ids, first, _column(group, "count", length, path))
        last, status = (_column(group, column, length, path) for column in ("last", "status"))
        return SourceIndex(name, train_ids, first, np.where(status != 0, last - first + 1, 0))


def read_index(file: RunFile, source: str, group: str) -> SourceIndex:
    index = read_index_at(file.path, f"INDEX/{file.sources[source].stored}/{group}".rstrip("/"), file.length)
    if not np.array_equal(index.train_ids[file.slots], file.train_ids):
        raise DamagedError(f"The trains of {file.path} have changed since it was opened. Open the run again.")
    return index


def datasets_below(path: Path, name: str) -> list[str]:
    """The paths of the datasets in a group, relative to it. Corrected files link to some of theirs."""
    # A link into a lost file is still listed, so that asking for it tells what is lost.
    nodes = walk(path, name, every_path=True, names_only=True)
    return [node.name for node in nodes if node.is_dataset or node.error]
