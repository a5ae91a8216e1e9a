"""The stores and files that hold training data, in an order that the file system has no say in."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dask_h5dist._inputs.container import Container, StoreContainer
from dask_h5dist._inputs.discover import as_pattern, list_inputs
from dask_h5dist._inputs.folders import (
    check_matched_masters,
    check_only_store,
    files_in_folder,
    refuse_partitions,
    report_skipped,
    warn_of_begun_store,
)
from dask_h5dist._io import disk, storage
from dask_h5dist._model.names import natural_key
from dask_h5dist._shuffle.marks import UNFINISHED, holds_nested_output
from dask_h5dist._store.locate import absolute, find_master
from dask_h5dist.errors import ArgumentError, NotFoundError, UnwrittenError


@dataclass(slots=True)
class Listing:
    entries: list[Container] = field(default_factory=list)
    roots: list[Path] = field(default_factory=list)  # The folders that were searched.
    skipped: list[Path] = field(default_factory=list)  # Folders with an earlier shuffle of these inputs.


class _Search:
    def __init__(self, output: Path | None) -> None:
        self.listing, self._output = Listing(), output
        # Each with the path that led to it, which links do not change, to sort by.
        self.found: list[tuple[Path, Container]] = []
        self._seen: set[Path] = set()

    def add(self, given: Any) -> None:
        real = absolute(given)
        # Not normalised: ".." after a link does not lead where the text suggests.
        path = Path(os.path.expanduser(os.fsdecode(given))).absolute()
        if storage.is_folder(real):
            self.listing.roots.append(real)
            self._walk(real, path)
        elif storage.exists(real) or find_master(real):
            self.found += [(path, entry) for entry in list_inputs(given)]
        elif path.name == "**":  # Folders are searched recursively anyway.
            self.add(path.parent)
        else:
            self._match(path)

    def _walk(self, folder: Path, shown: Path) -> None:
        if folder in self._seen:  # Reached again through a link.
            return
        self._seen.add(folder)
        names = sorted(
            (name for name in storage.list_folder(folder) if not name.startswith(".")), key=natural_key
        )
        if UNFINISHED in names:
            raise UnwrittenError(f"The shuffle into {folder} is unfinished; run the same call again.")
        if master := find_master(folder):
            self.found.append((shown, StoreContainer(master)))
            check_only_store(folder, master)
            inside = [str(folder / name) for name in names if storage.is_folder(folder / name)]
            report_skipped([path for path in inside if not holds_nested_output(Path(path))], [], folder)
            return
        warn_of_begun_store(folder)
        self._take([shown / os.path.basename(name) for name in files_in_folder(folder)], folder)
        for name in (name for name in names if storage.is_folder(folder / name)):
            below = absolute(folder / name)
            if not holds_nested_output(below):
                self._walk(below, shown / name)
            elif below != self._output:
                self.listing.skipped.append(below)

    def _match(self, pattern: Path) -> None:
        head = next(folder for folder in pattern.parents if storage.is_folder(folder))
        self.listing.roots.append(absolute(head))
        names = disk.glob(str(pattern.relative_to(head)), head)
        paths = [head / name for name in sorted(names, key=natural_key)]
        if (output := self._output) and storage.is_folder(output) and holds_nested_output(output):
            paths = [path for path in paths if output not in (absolute(path), absolute(path.parent))]
        self._take([path for path in paths if not storage.is_folder(path)], pattern)
        for path in filter(storage.is_folder, paths):
            self._walk(absolute(path), path)
        check_matched_masters(as_pattern(str(pattern)), [entry for _, entry in self.found])

    def _take(self, files: list[Path], where: Path) -> None:
        found = []
        for path in sorted(files, key=lambda path: natural_key(str(path))):
            if not storage.exists(path):
                raise NotFoundError(f"{path} is a link to a file that is missing; restore it or remove it.")
            found += [(path, entry) for entry in list_inputs(path)]
        if entries := [entry for _, entry in found]:
            _refuse_repeats(entries)
            refuse_partitions(entries, where)
        self.found += found


def _refuse_repeats(entries: list[Container]) -> None:
    seen: set[Path] = set()
    for entry in entries:
        names = entry.master.manifest.files if entry.master and len(entries) > 1 else ()
        paths = {absolute(entry.path), *(entry.path.with_name(name) for name in names if name)}
        if again := seen.intersection(paths):
            raise ArgumentError(
                f"{min(again)} is among the inputs twice, by itself, through a link or as part of a store, "
                "which would repeat its rows; give it once."
            )
        seen |= paths


def find_inputs(given: Any, output: Path | None = None) -> Listing:
    """Search folders recursively, and put all that is found in the natural order of its paths.

    A list is sorted too, since it has often come from the file system. `output` is the folder that
    the caller is about to write to.
    """
    items = list(given) if isinstance(given, list | tuple | set | frozenset) else [given]
    if not items:
        raise ArgumentError("The list of files is empty; expected at least one path.")
    search = _Search(output)
    for item in items:
        before = len(search.found)
        search.add(item)
        if len(search.found) == before:
            others = " that is not among the other inputs" if before else ""
            raise NotFoundError(f"No store or HDF5 file{others} is at {absolute(item)}; check the path.")
    listing = search.listing
    listing.entries = [entry for _, entry in sorted(search.found, key=lambda pair: natural_key(str(pair[0])))]
    _refuse_repeats(listing.entries)
    return listing
