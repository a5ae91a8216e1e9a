"""`open_run` and `Run`, which also reports what is irregular in the indexes of its files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any, Self, overload

import h5py
import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import ArgumentError, DamagedError, SelectionError, UnknownNameError
from dask_h5dist.xfel._files import (
    AUXILIARY,
    CONTROL,
    INSTRUMENT,
    RunFile,
    datasets_below,
    open_or_none,
    read_index,
)
from dask_h5dist.xfel._finding import read_files, sequence_of
from dask_h5dist.xfel._key import KeyData
from dask_h5dist.xfel._placing import outside
from dask_h5dist.xfel._source import SourceData, suggestion
from dask_h5dist.xfel._trains import Trains


def _train_problems(file: RunFile) -> Iterator[tuple[int, str]]:
    ids = file.train_ids
    yield from ((slot, "the train ID is 0, so its rows are left out") for slot in file.holes.tolist())
    repeated = np.ones(len(ids), bool)
    repeated[np.unique(ids, return_index=True)[1]] = False
    for at in np.flatnonzero(repeated):
        yield int(file.slots[at]), f"train {ids[at]} is repeated"
    for at in np.flatnonzero(ids[1:] < ids[:-1]) + 1:
        yield int(file.slots[at]), f"train {ids[at]} comes after {ids[at - 1]}"
    for at in np.flatnonzero(~file.valid):
        yield int(file.slots[at]), f"train {ids[at]} is suspect"


def _index_problems(file: RunFile, source: str, group: str) -> Iterator[tuple[int, str]]:
    index = read_index(file, source, group)
    first, count = index.first, index.count
    top = f"{file.sources[source].section}/{file.sources[source].stored}/{group}".rstrip("/")
    used = np.flatnonzero(count)
    for slot, step in zip(used[1:], first[used[1:]] - (first + count)[used[:-1]], strict=True):
        if step:
            relation = "leave a gap after" if step > 0 else "start before the end of"
            yield int(slot), f"its rows of {top} {relation} those of the train before"
    for name in datasets_below(file.path, top):
        with open_or_none(file.path, f"{top}/{name}") as node:
            length = node.shape[0] if isinstance(node, h5py.Dataset) and node.shape else 0
        for slot in np.flatnonzero(outside(first, count, length))[:1]:
            yield int(slot), f"its rows lie outside {top}/{name}, which has {length}"


def absent_sequences(files: Sequence[RunFile]) -> Iterator[str]:
    """The paths of the sequence files between those that were opened."""
    for (stem, low), (other, high) in pairwise(sorted(sequence_of(file.path) for file in files)):
        if stem == other:
            yield from (f"{stem}-S{number:05}.h5" for number in range(low + 1, high))


def problems(files: Sequence[RunFile]) -> Iterator[str]:
    yield from (f"{path}: this sequence file is not among those opened" for path in absent_sequences(files))
    for file in files:
        found = list(_train_problems(file))
        for source, listing in file.sources.items():
            if listing.canonical != source:  # A legacy name.
                continue
            for group in sorted(listing.groups):
                try:
                    found += _index_problems(file, source, group)
                except DamagedError as error:
                    yield str(error)
        yield from (f"{file.path}, slot {slot}: {problem}" for slot, problem in sorted(found))


def _union(train_ids: Iterable[Array]) -> Array:
    return np.unique(np.concatenate([np.empty(0, np.uint64), *train_ids]))


def _files_by_source(files: Sequence[RunFile]) -> dict[str, list[RunFile]]:
    found: dict[str, list[RunFile]] = {}
    for file in files:
        for source in file.sources:
            found.setdefault(source, []).append(file)
    for source, holders in found.items():
        # Corrected files use the name of the raw source as a legacy name. Opened together, raw data keeps it.
        real = [file for file in holders if file.sources[source].canonical == source]
        if 0 < len(real) < len(holders):
            taken = _union(file.train_ids for file in real)
            found[source] = real + [
                file for file in holders if file not in real and not np.isin(file.train_ids, taken).any()
            ]
    return dict(sorted(found.items()))


class Run(Trains):
    """The files of a run, joined by train ID. `open_run` makes one.

    ``run[source, key]`` gives a `KeyData`, ``run[source]`` a `SourceData`, and any other index chooses
    trains. It holds no open file and can be pickled.

    Attributes
    ----------
    files : list of pathlib.Path
    skipped : dict
        For each file that was skipped as unreadable, the reason.
    inc_suspect_trains : bool

    Examples
    --------
    >>> from extra_data.tests.make_examples import make_fxe_da_file
    >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
    >>> run = h5d.xfel.open_run(".")
    >>> sorted(run.control_sources)[-1]
    'SPB_XTD9_XGM/DOOCS/MAIN'
    >>> run.summary()["trains"]
    {'count': 400, 'first': 10000, 'last': 10399, 'suspect': 0}
    >>> run.validate()
    []
    """

    def __init__(self, files: Sequence[RunFile], skipped: dict[Path, str], inc_suspect_trains: bool) -> None:
        self.files, self.skipped = [file.path for file in files], skipped
        self.inc_suspect_trains = inc_suspect_trains
        self._files, self._sources = files, _files_by_source(files)
        self._trains = _union(file.train_ids[file.valid | inc_suspect_trains] for file in files)

    def __repr__(self) -> str:
        sources = len(self.all_sources) - len(self.legacy_sources)
        return f"<Run of {len(self.files)} files with {sources} sources for {len(self._trains)} trains>"

    def _in_sections(self, *sections: str) -> frozenset[str]:
        return frozenset(s for s, files in self._sources.items() if files[0].sources[s].section in sections)

    @property
    def control_sources(self) -> frozenset[str]:
        """The sources of slow data, with at most one row for each train."""
        return self._in_sections(CONTROL)

    @property
    def instrument_sources(self) -> frozenset[str]:
        """The sources of fast data, with any number of rows for each train. Legacy names are among them."""
        return self._in_sections(INSTRUMENT)

    @property
    def all_sources(self) -> frozenset[str]:
        """The control and instrument sources."""
        return self._in_sections(CONTROL, INSTRUMENT)

    @property
    def auxiliary_sources(self) -> frozenset[str]:
        """The sources that record data reduction and errata, named ``aggregator@source``."""
        return self._in_sections(*AUXILIARY)

    @property
    def legacy_sources(self) -> dict[str, str]:
        """For each legacy name, the source that it stands for."""
        names = {source: files[0].sources[source].canonical for source, files in self._sources.items()}
        return {source: canonical for source, canonical in names.items() if source != canonical}

    def _source(self, source: str) -> SourceData:
        if source not in self._sources:
            hint = suggestion(source, self._sources, "run.all_sources")
            raise UnknownNameError(f"The run in {self.files[0].parent} has no source {source!r}. {hint}")
        return SourceData(source, self._sources[source], self._trains, self.inc_suspect_trains)

    def __contains__(self, item: object) -> bool:
        if isinstance(item, tuple) and len(item) == 2:
            return item[0] in self and item[1] in self._source(item[0])
        return isinstance(item, str) and item in self._sources

    @overload
    def __getitem__(self, item: str) -> SourceData: ...
    @overload
    def __getitem__(self, item: tuple[str, str]) -> KeyData: ...
    @overload
    def __getitem__(self, item: Any) -> Any: ...
    def __getitem__(self, item: Any) -> KeyData | SourceData | Self:
        if isinstance(item, str):
            return self._source(item)
        if not isinstance(item, tuple):
            return self.select_trains(item)
        if len(item) != 2 or not all(isinstance(name, str) for name in item):
            raise SelectionError(f"Cannot index a run with {item!r:.80}; expected run[source, key].")
        source: str = item[0]
        key: str = item[1]
        return self._source(source)[key]

    def keys_for_source(self, source: str) -> set[str]:
        """The keys of a source."""
        return self._source(source).keys()

    def get_run_value(self, source: str, key: str) -> Any:
        """What a key of a control source was at the start of the run."""
        return self._source(source).run_value(key)

    def validate(self) -> list[str]:
        """Every irregularity in the indexes of the files, each with its file and slot.

        These are train IDs that are zero, repeated, out of order or suspect; rows that leave gaps, overlap
        or lie outside their dataset; and absent sequence files. No data is read.
        """
        return [*self.skipped.values(), *problems(self._files)]

    def summary(self) -> dict[str, Any]:
        """What the run holds, in types that JSON has.

        Returns
        -------
        dict
            "files" and "format_versions" are lists. "trains" has "count", "first", "last" and "suspect".
            "sources" gives the "section" and the "keys" of each source, once. "legacy_sources" and
            "skipped" are as the attributes of those names. "absent_files" lists the sequence files that
            belong between those opened.
        """
        trains, legacy = self.train_ids, self.legacy_sources
        suspects = _union(file.train_ids[~file.valid] for file in self._files if self.inc_suspect_trains)
        sources = [self._source(name) for name in self._sources if name not in legacy]
        return {
            "files": [str(path) for path in self.files],
            "format_versions": sorted({file.version for file in self._files}),
            "trains": {
                "count": len(trains),
                "first": trains[0] if trains else None,
                "last": trains[-1] if trains else None,
                "suspect": int(np.isin(self._trains, suspects).sum()),
            },
            "sources": {s.source: {"section": s.section, "keys": sorted(s.keys())} for s in sources},
            "legacy_sources": legacy,
            "skipped": {str(path): reason for path, reason in self.skipped.items()},
            "absent_files": [
                path for path in absent_sequences(self._files) if Path(path) not in self.skipped
            ],
        }

    def info(self) -> str:
        """The trains and sources, as text to print."""
        summary = self.summary()
        trains = summary["trains"]
        span = f", {trains['first']} to {trains['last']}" if trains["count"] else ""
        lines = [
            f"files: {len(self.files)}, format {' and '.join(summary['format_versions'])}",
            f"trains: {trains['count']}{span}"
            + (f", {trains['suspect']} suspect" if trains["suspect"] else ""),
        ]
        lists = {
            f"{section.lower()} sources": [
                f"{name} ({len(source['keys'])} keys)"
                for name, source in summary["sources"].items()
                if source["section"] == section
            ]
            for section in (INSTRUMENT, CONTROL, *AUXILIARY)
        }
        lists["legacy names"] = [f"{old} -> {new}" for old, new in summary["legacy_sources"].items()]
        lists["skipped files"] = list(summary["skipped"])
        lists["absent sequence files"] = summary["absent_files"]
        for title, entries in lists.items():
            if entries:
                lines += [f"{title}: {len(entries)}", *(f"  {entry}" for entry in entries)]
        return "\n".join(lines)


def open_run(
    path: str | PathLike[str] | Iterable[str | PathLike[str]],
    inc_suspect_trains: bool = True,
    *,
    include: str = "*",
    skip_unreadable: bool = False,
) -> Run:
    """Open European XFEL data. Only train IDs and lists of sources are read, and nothing is written.

    Parameters
    ----------
    path : path or list of paths
        The folder of a run, a file, a glob, or a list of these.
    inc_suspect_trains : bool
        Whether to keep trains whose ID did not come from the time server. Old files have no such flag;
        there, IDs that break the ascending order are suspect.
    include : str
        A pattern for the names of the files to use, such as ``"*AGIPD*"``.
    skip_unreadable : bool
        Whether to go on, with a warning, without files that cannot be opened. `Run.skipped` lists them.

    Returns
    -------
    Run

    Examples
    --------
    >>> from extra_data.tests.make_examples import make_remi_run
    >>> make_remi_run(".")
    >>> h5d.xfel.open_run(".")
    <Run of 1 files with 2 sources for 100 trains>
    """
    files, skipped = read_files(path, include, skip_unreadable)
    if files[0].is_overview and not inc_suspect_trains:
        raise ArgumentError(
            f"{files[0].path} is an overview, which does not know each file's suspect trains. "
            "For inc_suspect_trains=False, open the folder of the run."
        )
    return Run(files, skipped, bool(inc_suspect_trains))
