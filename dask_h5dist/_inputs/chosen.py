"""Inputs that are more than paths: open objects, and datasets that a list or pattern of names chooses."""

import fnmatch
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._hdf5.handles import h5py_lock, is_at_its_name
from dask_h5dist._hdf5.links import anchored, open_node
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._inputs.container import Arrays, Container, FileContainer, Tree, join_names
from dask_h5dist._inputs.hdf5_file import offered_names
from dask_h5dist._model.attributes import Attrs
from dask_h5dist._model.names import PRIVATE, natural_key
from dask_h5dist._model.source import Source
from dask_h5dist.errors import ArgumentError, UnknownNameError

_ALIAS = "data"
_WILDCARD = re.compile(r"[*?[]")


class ChosenDataset(FileContainer):
    """One dataset of an ordinary file. It also goes by "data", so that those of different names line up."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name.lstrip("/")

    @property
    def label(self) -> str:
        return f"{self.path}:/{self.name}"

    def only_array(self) -> str:
        return self.name

    def arrays(self) -> Arrays:
        return Arrays({_ALIAS: self.source(None).shape}, None)

    def tree(self, group: str, wanted: Sequence[str]) -> Tree:
        raise ArgumentError(f"{self.label} is a dataset, not a group; open it with h5d.load().")

    def attrs(self, owners: Collection[str]) -> Attrs:
        found = super().attrs([owner and self.name for owner in owners])
        return {owner: found[owner and self.name] for owner in owners}

    def source(self, name: str | None, *, lead_first: bool = False) -> Source:
        if name not in (None, _ALIAS, self.name):
            raise ArgumentError(f"{self.label} is a dataset already; leave out the name {name!r}.")
        return super().source(self.name)


def _place_of(node: Any) -> Path | ChosenDataset:
    """Tasks open files by their paths, so a path and a name must lead to this very object."""
    remedy = "give the file's path and the dataset's name"
    if not node:
        raise ArgumentError(f"{node!r} is closed; open it again, or {remedy}.")
    if not isinstance(node, h5py.Dataset | h5py.File):
        raise ArgumentError(f"{node!r} is not a dataset or a file; give one of those, or {remedy}.")
    with h5py_lock:
        file = node.file
        if not is_at_its_name(file.id):
            raise ArgumentError(
                f"{node!r} cannot be found on disk as {file.filename!r}: the file has moved, the working "
                f"directory has changed, or it is not open with h5py's default driver; {remedy}."
            )
        path = anchored(file.filename)
        if isinstance(node, h5py.File):
            return path
        if not node.name or file.get(node.name) != node:
            raise ArgumentError(f"{node!r} has no name in {path}; link it into a group first.")
        return ChosenDataset(path, os.fsdecode(node.name))


def as_containers(given: Any) -> Any:
    """What a user has given, with h5py's objects, and whatever offers `_h5dist_container()`, as inputs."""
    if isinstance(given, list | tuple):
        return [as_containers(item) for item in given]
    if isinstance(given, h5py.HLObject):
        return _place_of(given)
    return given._h5dist_container() if hasattr(type(given), "_h5dist_container") else given


def _members(path: Path, group: str) -> list[str]:
    with open_node(path, group) as target:
        if not isinstance(node := target.node, h5py.Group):
            raise UnknownNameError(f"{path} has no group {group!r}; it holds {offered_names(path)}.")
        return [os.fsdecode(name) for name in node if name != PRIVATE]


@fetching
def _names_matching(path: Path, pattern: str) -> list[str]:
    """A name that exists is no pattern. Links are not tried, so that a broken one raises when it is read."""
    if not _WILDCARD.search(pattern):
        return [pattern]
    with open_node(path, pattern) as target:
        if target.node is not None:
            return [pattern]
    names = [""]
    for part in filter(None, pattern.split("/")):
        names = [
            join_names(group, member)
            for group in names
            for member in (_members(path, group) if _WILDCARD.search(part) else [part])
            if member == part or fnmatch.fnmatchcase(member, part)
        ]
    if not names:
        raise UnknownNameError(f"{path} has no dataset {pattern!r}; expected one of {offered_names(path)}.")
    return sorted(names, key=natural_key)


def choose_datasets(inputs: Sequence[Container], name: Any) -> tuple[list[Container], str | None]:
    """The inputs and the one name to read in each. A list or pattern makes an input of each dataset."""
    if name is None:
        return list(inputs), None
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, list | tuple) or not names or not all(isinstance(each, str) for each in names):
        raise ArgumentError(
            f"name={name!r:.80}; expected the name of a variable or dataset, or a list of them."
        )
    if chosen := next((entry for entry in inputs if isinstance(entry, ChosenDataset)), None):
        raise ArgumentError(f"{chosen.label} is a dataset already; leave out name={name!r:.80}.")
    store = next((entry for entry in inputs if entry.master), None)
    if len(names) == 1 and (store or _names_matching(inputs[0].path, names[0]) == [names[0]]):
        return list(inputs), names[0]
    if store:
        raise ArgumentError(
            f"name={name!r:.80}, but the variables of the store {store.path} share their rows and are not "
            "joined; load them one by one, or use open_dataset()."
        )
    return [
        ChosenDataset(entry.path, found)
        for entry in inputs
        for each in names
        for found in _names_matching(entry.path, each)
    ], None
