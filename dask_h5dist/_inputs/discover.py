"""Input discovery: from the paths, folders, globs and lists that a user gives to stores and files."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.links import anchored
from dask_h5dist._inputs.chosen import ChosenDataset, as_containers
from dask_h5dist._inputs.container import Container, FileContainer, StoreContainer
from dask_h5dist._inputs.folders import (
    UNFINISHED,
    check_matched_masters,
    check_only_store,
    files_in_folder,
    refuse_partitions,
    report_skipped,
    warn_of_unfinished_store,
)
from dask_h5dist._io import storage
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.manifest import ROOT_GROUP
from dask_h5dist._model.names import natural_key
from dask_h5dist._model.urls import as_path, escape_glob, is_url, join_path, split_path, with_options
from dask_h5dist._store.locate import absolute, edited_master, find_master, foresee_inputs, open_master
from dask_h5dist._store.versions import at_version
from dask_h5dist.errors import ArgumentError, NotFoundError, UnwrittenError


@dataclass(slots=True, kw_only=True)
class Inputs:
    containers: list[Container] = field(default_factory=list)
    roots: list[Path] = field(default_factory=list)  # The folders that were searched recursively.
    excluded: list[Path] = field(default_factory=list)  # The folders that `exclude` kept the search out of.


def _first_folder(pattern: str) -> str:
    """The leading folders of a glob, as far as they exist."""
    head = split_path(pattern)[0]
    while head and head != split_path(head)[0] and not storage.is_folder(head):
        head = split_path(head)[0]
    return head


def _escaped(pattern: str) -> str:
    """A name that exists is taken literally, even if it contains brackets."""
    head = _first_folder(pattern)
    return escape_glob(head) + pattern[len(head) :]


def match_glob(pattern: str) -> list[str]:
    """The paths that a glob matches, in natural order."""
    return sorted(storage.glob(_escaped(pattern)), key=natural_key)


def _container_at(name: str) -> Container | None:
    """The store or file that a path or template names."""
    if master := find_master(name):
        if master.path.parent == as_path(name) if is_url(name) else storage.is_folder(name):
            check_only_store(absolute(name), master)
        return StoreContainer(master)
    if storage.is_file(name := name if is_url(name) else name.rstrip("/")):
        return FileContainer(anchored(name))
    return FileContainer(edited) if name and (edited := edited_master(name)) else None


@dataclass(slots=True, kw_only=True)
class _Search:
    recursive: bool
    allow_repeats: bool
    exclude: Callable[[Path], bool]
    ignore: Path | None
    inputs: Inputs = field(default_factory=Inputs)
    # Each with the path that led to it, which links do not change, to sort by.
    found: list[tuple[str, Container]] = field(default_factory=list)
    _entered: set[Path] = field(default_factory=set)

    def add(self, given: Any) -> None:
        if isinstance(given, list | tuple):
            if not given:
                raise ArgumentError("The list of files is empty; expected at least one path.")
            foresee_inputs([as_path(item) for item in given if is_url(item)])
            for item in given:
                self.add(item)
            return
        if isinstance(given, Container):
            self.found.append((given.label, given))
            return
        real, before = absolute(given), len(self.found)
        name = os.path.expanduser(os.fsdecode(given))
        if self.recursive and not is_url(name):
            # Not normalised: ".." after a link does not lead where the text suggests.
            name = str(Path(name).absolute())
        if self.recursive and storage.is_folder(real):
            self.inputs.roots.append(real)
            self._add_tree(real, name)
        elif container := _container_at(name):
            self.found.append((name, container))
        elif storage.is_folder(real):
            self._add_each(files_in_folder(real), real)
        elif self.recursive and os.path.basename(name) == "**":
            self.add(split_path(name)[0])
        elif self.recursive:
            self._add_trees_matching(name)
        else:
            self._add_matching(name, real)
        if len(self.found) == before:
            others = " that is not among the other inputs" if before and self.recursive else ""
            raise NotFoundError(f"No store or HDF5 file{others} is at {real}; check the path.")

    def _add_each(self, names: Iterable[str], where: Path) -> list[str]:
        """Add the stores and files that a folder or glob gives. Return the names that are neither."""
        found, others, names = [], [], sorted(names, key=natural_key)
        foresee_inputs([as_path(name) for name in names])
        for name in names:
            if not is_url(name) and not storage.exists(name):
                raise NotFoundError(
                    f"{name} is a link to a file that is missing; restore it or remove the link."
                )
            if container := _container_at(name):
                found.append(container)
                self.found.append((name, container))
            else:
                others.append(name)
        if found:
            self.check_repeats(found)
            refuse_partitions(found, where)
        return others

    def _add_matching(self, pattern: str, where: Path) -> None:
        if not (names := match_glob(pattern)):
            return
        folders = self._add_each(names, where)
        if len(folders) == len(names):
            raise NotFoundError(f"{where} matches only folders, and none of them is a store.")
        check_matched_masters(_escaped(pattern), [container for _, container in self.found])
        report_skipped(folders, names, where)

    def _add_trees_matching(self, pattern: str) -> None:
        self.inputs.roots.append(absolute(_first_folder(pattern)))
        names = match_glob(pattern)
        if self.ignore:
            names = [n for n in names if self.ignore not in (absolute(n), absolute(split_path(n)[0]))]
        self._add_each([name for name in names if not storage.is_folder(name)], as_path(pattern))
        for name in filter(storage.is_folder, names):
            self._add_tree(absolute(name), name)
        check_matched_masters(_escaped(pattern), [container for _, container in self.found])

    def _add_tree(self, folder: Path, shown: str) -> None:
        if folder in self._entered:  # Reached again through a link.
            return
        self._entered.add(folder)
        names = sorted((n for n in storage.list_folder(folder) if not n.startswith(".")), key=natural_key)
        if UNFINISHED in names:
            raise UnwrittenError(f"The shuffle into {folder} is unfinished; run the same call again.")
        subfolders = [folder / name for name in names if storage.is_folder(folder / name)]
        if master := find_master(folder):
            self.found.append((shown, StoreContainer(master)))
            check_only_store(folder, master)
            report_skipped([str(path) for path in subfolders if not self.exclude(path)], [], folder)
            return
        warn_of_unfinished_store(folder)
        self._add_each([join_path(shown, os.path.basename(n)) for n in files_in_folder(folder)], folder)
        for path in subfolders:
            if self.exclude(real := absolute(path)):
                self.inputs.excluded.append(real)
            else:
                self._add_tree(real, join_path(shown, path.name))

    def check_repeats(self, containers: list[Container]) -> None:
        if len(containers) > 1:
            (_refuse_own_partitions if self.allow_repeats else _refuse_repeats)(containers)


def _partition_paths(container: Container) -> list[Path]:
    names = container.master.manifest.file_names() if container.master else ()
    return [container.path.with_name(name) for name in names if name and name != container.path.name]


def _refuse_own_partitions(containers: list[Container]) -> None:
    paths = {storage.real_path(container.path) for container in containers}
    for container in containers:
        if repeated := [path for path in _partition_paths(container) if path in paths]:
            raise ArgumentError(
                f"Both {container.path} and its partition {repeated[0].name} are among the inputs, which "
                "would repeat its rows; give the store alone."
            )


def _refuse_repeats(containers: list[Container]) -> None:
    """Other datasets of a file, and other groups of a store, repeat nothing."""
    seen: dict[Path, set[str | None]] = {}  # What is taken of each file. None stands for all.
    for container in containers:
        paths = {storage.real_path(container.path), *_partition_paths(container)}
        part = container.master.group_path if container.master else None
        if isinstance(container, ChosenDataset):
            store = container.store
            part = store.locate(container.name)[0].master.group_path if store else container.name
        if again := [p for p in paths if p in seen and (part is None or seen[p] & {part, None})]:
            raise ArgumentError(
                f"{min(again)} is among the inputs twice, by itself, through a link or as part of a store, "
                "which would repeat its rows; give it once."
            )
        for path in paths:
            seen.setdefault(path, set()).add(part)


@remembering()
def find_inputs(
    given: Any,
    *,
    recursive: bool = False,
    sort: bool = False,
    allow_repeats: bool = True,
    exclude: Callable[[Path], bool] = lambda folder: False,
    ignore: Path | None = None,
) -> Inputs:
    """The stores and ordinary files that a path, glob, folder or list stands for.

    Folders and globs give theirs in natural order; with `sort`, a list does too. A store is always refused
    together with one of its partitions, and without `allow_repeats` so is any input that comes twice.
    A `recursive` search does not enter the subfolders for which `exclude` is true, and its globs match
    neither the folder `ignore` nor what is in it.
    """
    search = _Search(recursive=recursive, allow_repeats=allow_repeats, exclude=exclude, ignore=ignore)
    search.add(with_options(given, None))
    if sort:
        search.found.sort(key=lambda pair: natural_key(pair[0]))
    search.inputs.containers = [container for _, container in search.found]
    search.check_repeats(search.inputs.containers)
    return search.inputs


def list_inputs(given: Any, version: Any = None) -> list[Container]:
    """The inputs as `load` finds them."""
    return at_versions(find_inputs(as_containers(given)).containers, version)


def at_versions(inputs: list[Container], version: Any) -> list[Container]:
    """Each store at a version or tag. With None, the inputs as they are."""
    return inputs if version is None else [_pinned(entry, version) for entry in inputs]


def _pinned(entry: Container, version: Any) -> Container:
    if entry.master is None:
        raise ArgumentError(
            f"{entry.path} is not a store, so it has no version {version!r:.80}; leave version out."
        )
    newest = open_master(entry.path) if entry.is_pinned else entry.master
    return StoreContainer(at_version(newest.at(ROOT_GROUP), version).at(entry.master.group_path))
