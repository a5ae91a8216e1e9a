"""Which files of a folder are inputs, and the checks that discovery leaves out no data silently."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._hdf5.open import unless_unreadable
from dask_h5dist._inputs.container import Container, StoreContainer
from dask_h5dist._io import storage
from dask_h5dist._model.arguments import some
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import MASTER_SUFFIX, Template
from dask_h5dist._model.urls import as_path, escape_glob, is_url, join_path, split_path
from dask_h5dist._model.warn import warn
from dask_h5dist._store.locate import find_master, is_hdf5
from dask_h5dist.errors import DamagedError

# Shards are renamed into place one by one. Meanwhile this text file makes any reader of `*.h5` fail.
UNFINISHED = "UNFINISHED-shuffle.h5"
SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4", ".nxs", ".nx5", ".mat", ".cxi", ".h5ad")
_BACKUP_SUFFIXES = ("~", ".bak", ".old", ".orig", ".part", ".tmp")
_NAMED_FOR_ROWS = re.compile(r"(.*)(?<![0-9])[0-9]+-[0-9]+(.*)")


def _is_input(path: Path) -> bool:
    """A file that only has the suffix of an HDF5 file counts, so that its damage shows."""
    if path.name.startswith(".") or path.name.endswith(_BACKUP_SUFFIXES):
        return False
    return (path.suffix.lower() in SUFFIXES and not storage.is_folder(path)) or (
        storage.is_file(path) and is_hdf5(path)
    )


def files_in_folder(folder: Path) -> list[str]:
    """The HDF5 files of a folder."""
    return [str(folder / name) for name in storage.list_folder(folder) if _is_input(folder / name)]


def _is_partition(entry: Container) -> bool:
    if entry.master is None:
        return "template" in stamp_of(entry.path)
    manifest = entry.master.manifest
    # A part of skerch's looks like its merged file, but is named for its rows.
    named = re.findall("([0-9]+)-([0-9]+)", entry.path.name) if manifest.is_skerch else []
    return any(len(a) == len(b) and int(b) - int(a) == entry.master.rows for a, b in named)


def _master_for(path: str) -> str | None:
    """Where the master would be, if the file is named like a partition."""
    folder, name = split_path(path)
    match = _NAMED_FOR_ROWS.fullmatch(name)
    return join_path(folder, f"{match[1]}ALL{match[2]}") if match else None


def refuse_partitions(found: Sequence[Container], path: Path) -> None:
    """Only the master knows which partitions there should be."""
    # One file of each series of names is opened, rather than all.
    series = {_master_for(str(entry.path)): entry for entry in found}
    if any(map(_is_partition, (found[0], *series.values()))):
        raise DamagedError(
            f"{path} gives partitions without their master, so lost rows would go unnoticed. Open the store "
            "itself, rebuild a lost master with `h5dist repair`, or pass the files as a list."
        )


def _refuse_orphans(paths: Iterable[str], found: Sequence[Container]) -> None:
    """Raise if any of these files is a partition whose master is lost, and not of a store in `found`."""
    owned = {
        join_path(entry.path.parent, entry.master.manifest.template.master) for entry in found if entry.master
    }
    listed = {
        entry.path.with_name(name)
        for entry in found
        if entry.master
        for name in entry.master.manifest.file_names()
        if name
    }

    def is_there(master: str) -> bool:
        return storage.exists(master) or str(storage.real_path(master)) in owned

    others = (path for path in paths if not path.endswith(_BACKUP_SUFFIXES) and as_path(path) not in listed)
    for master, path in {_master_for(path): path for path in others}.items():
        if master is not None and not is_there(master) and _is_orphan(path, is_there):
            raise DamagedError(
                f"{path} is a partition of a store whose master is lost, so its rows would be left out. "
                "Rebuild the master with `h5dist repair`, or name the other stores in a list."
            )


def _is_orphan(path: str, is_there: Callable[[str], bool]) -> bool:
    """The name of a partition of a grid, or of a further set, does not tell its master's; its stamp does."""
    with unless_unreadable():
        if master := find_master(path):
            return _is_partition(StoreContainer(master))
        if template := stamp_of(path).get("template"):
            own = Template(template)
            is_renamed = not own.is_usual_name(os.path.basename(path))
            return is_renamed or not is_there(join_path(split_path(path)[0], own.master))
    return False


def check_only_store(folder: Path, master: Master) -> None:
    """A folder stands for its only store. Raise if that is so because another has lost its master."""
    if master.path.name != folder.name + MASTER_SUFFIX:
        _refuse_orphans(storage.glob(join_path(escape_glob(folder), "*-*")), [StoreContainer(master)])


def check_matched_masters(pattern: str, found: Sequence[Container]) -> None:
    """A glob for masters, such as `*_ALL.h5`, cannot match one that is lost; look for its partitions."""
    folder, name = split_path(pattern)
    before, is_for_masters, after = name.rpartition("ALL")
    if is_for_masters:
        patterns = (join_path(folder, f"{before}{first}[0-9]*-*[0-9]{after}") for first in ("", "s"))
        _refuse_orphans([path for each in patterns for path in storage.glob(each)], found)


def warn_of_unfinished_store(folder: str | Path) -> None:
    """For a folder without a master. A store of unknown length has only a hidden plan until it is done."""
    if storage.glob(join_path(escape_glob(folder), ".*.h5dist-*.plan")):
        warn(f"The store in {folder} is unfinished, and is left out; finish its job.")


def _holds_data(folder: str, matched: Collection[str]) -> bool:
    """Whether an HDF5 file lies at or below a folder, other than at or below the paths in `matched`."""
    for parent, folders, names in storage.walk(folder):
        folders[:] = [n for n in folders if not n.startswith(".") and join_path(parent, n) not in matched]
        paths = [path for name in names if (path := join_path(parent, name)) not in matched]
        _refuse_orphans(paths, [])
        if not any("ALL" in name and not name.startswith(".") for name in names):
            warn_of_unfinished_store(parent)
        if any(storage.is_readable(path) and _is_input(as_path(path)) for path in paths):
            return True
    return False


def _absolute_text(path: str) -> str:
    return path if is_url(path) else os.path.abspath(path)


def report_skipped(folders: Iterable[str], matched: Iterable[str], where: Path) -> None:
    """Of folders that are left out, raise for a store without a master, and warn of any other with data."""
    known = set(map(_absolute_text, matched))
    if skipped := [folder for folder in folders if _holds_data(_absolute_text(folder), known)]:
        warn(
            f"Reading {where} leaves out folders that hold HDF5 files: {some(skipped)}. "
            "To take them too, name them in a list."
        )
