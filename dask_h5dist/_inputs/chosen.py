"""Inputs that are more than paths: open objects, and datasets that a list or pattern of names chooses."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._hdf5.handles import h5py_lock, is_at_its_name
from dask_h5dist._hdf5.links import anchored
from dask_h5dist._inputs.container import Arrays, Container, FileContainer, StoreContainer, Tree
from dask_h5dist._inputs.patterns import names_matching
from dask_h5dist._model.attributes import Attrs
from dask_h5dist._model.source import Source
from dask_h5dist._store.locate import find_master
from dask_h5dist.errors import ArgumentError

_ALIAS = "data"


class ChosenDataset(FileContainer):
    """One dataset of a file. It also goes by "data", so that those of different names line up.

    If the file is a master, a merged file or one of skerch's, only its `store` knows which rows are written
    and what their type is.
    """

    def __init__(self, path: Path, name: str, store: StoreContainer | None = None) -> None:
        self.path, self.name, self.store = path, name.lstrip("/"), store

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
        if self.store:
            return self.store.source(self.name, lead_first=lead_first)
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
        if not (name := node.name) or file.get(name) != node:
            raise ArgumentError(f"{node!r} has no name in {path}; link it into a group first.")
    master = find_master(path)
    return ChosenDataset(path, os.fsdecode(name), StoreContainer(master) if master else None)


def as_containers(given: Any) -> Any:
    """What a user has given, with h5py's objects, and whatever offers `_h5dist_container()`, as inputs."""
    if isinstance(given, list | tuple):
        return [as_containers(item) for item in given]
    if isinstance(given, h5py.HLObject):
        return _place_of(given)
    return given._h5dist_container() if hasattr(type(given), "_h5dist_container") else given


def _through_stores(inputs: Sequence[Container]) -> tuple[list[Container], str | None]:
    """h5py's dataset of a store stands for the store and the dataset's name."""
    own = [(entry.store, entry.name) for entry in inputs if isinstance(entry, ChosenDataset) and entry.store]
    if not own:
        return list(inputs), None
    store, name = own[0]
    if len(own) < len(inputs) or any(other != name for _, other in own):
        raise ArgumentError(
            f"{name!r} belongs to the store {store.path}, and is joined only with the dataset of that name "
            "in other stores; give the paths and the name, or load the datasets one by one."
        )
    return [store for store, _ in own], name


def choose_datasets(inputs: Sequence[Container], name: Any) -> tuple[list[Container], str | None]:
    """The inputs and the one name to read in each. A list or pattern makes an input of each dataset."""
    if name is None:
        return _through_stores(inputs)
    names = [name] if isinstance(name, str) else name
    if not isinstance(names, list | tuple) or not names or not all(isinstance(each, str) for each in names):
        raise ArgumentError(
            f"name={name!r:.80}; expected the name of a variable or dataset, or a list of them."
        )
    if chosen := next((entry for entry in inputs if isinstance(entry, ChosenDataset)), None):
        raise ArgumentError(f"{chosen.label} is a dataset already; leave out name={name!r:.80}.")
    store = next((entry for entry in inputs if entry.master), None)
    if len(names) == 1 and (store or names_matching(inputs[0].path, names[0]) == [names[0]]):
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
        for found in names_matching(entry.path, each)
    ], None
