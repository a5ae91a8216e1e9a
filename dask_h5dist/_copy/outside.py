"""The other files that a file names. The copy keeps those names, so they must lead somewhere from it, too."""

import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py

from dask_h5dist._copy.hierarchy import Link, text_of
from dask_h5dist._hdf5.links import referenced_file
from dask_h5dist._io import storage
from dask_h5dist._model.arguments import some
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError


def _is_lost(name: str, source: Path, target: Path, prefix_variable: str) -> bool:
    """Whether a file that the original finds is not found from the copy, or is replaced by it."""
    before, after = (referenced_file(path, name, prefix_variable) for path in (source, target))
    if not storage.is_file(before):
        return False
    if storage.real_path(after) == target:
        return storage.real_path(before) != storage.real_path(source)
    return not storage.is_file(after)


def _series(pattern: str, source: Path) -> Iterator[str]:
    """The files that a virtual dataset's name for its source stands for. "%b" counts until one is absent."""
    for number in itertools.count() if "%b" in pattern.replace("%%", "") else [0]:
        name = "%".join(part.replace("%b", str(number)) for part in pattern.split("%%"))
        if not storage.is_file(referenced_file(source, name, "HDF5_VDS_PREFIX")):
            return
        yield name


def check_values_are_found(name: str, properties: Any, source: Path, target: Path) -> None:
    """For a virtual dataset or external storage. HDF5 would give fill values in place of a lost source."""
    if properties.get_layout() == h5py.h5d.VIRTUAL:
        patterns = {properties.get_virtual_filename(n) for n in range(properties.get_virtual_count())} - {"."}
        files = [file for pattern in sorted(patterns) for file in _series(pattern, source)]
        variable = "HDF5_VDS_PREFIX"
    else:
        files = [os.fsdecode(properties.get_external(n)[0]) for n in range(properties.get_external_count())]
        variable = "HDF5_EXTFILE_PREFIX"
    if lost := [file for file in files if _is_lost(file, source, target, variable)]:
        raise ArgumentError(
            f"{name!r} in {source} has its values in {some(lost, 3)}, which {target} would not find. Copy "
            "those files first, or pass inline=True to put the values into the copy."
        )


def check_external_links(links: Iterable[Link], source: Path, target: Path) -> None:
    """Refuse to replace a file that they lead to, and warn of those that lead nowhere from the copy."""
    files = {link.path: os.fsdecode(link.value[0]) for link in links if link.kind == h5py.h5l.TYPE_EXTERNAL}
    linked = {
        storage.real_path(referenced_file(source, file, "HDF5_EXT_PREFIX")) for file in set(files.values())
    }
    if target in linked - {storage.real_path(source)} and storage.is_file(target):
        raise ArgumentError(
            f"{source} links to data in {target}, which its copy would replace; choose another path."
        )
    lost = {file for file in set(files.values()) if _is_lost(file, source, target, "HDF5_EXT_PREFIX")}
    if lost:
        names = [text_of(path) for path, file in files.items() if file in lost]
        warn(f"The external links {some(names, 5)} of {target} need {some(sorted(lost), 5)} beside it.")
