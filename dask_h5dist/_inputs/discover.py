"""From whatever path a user reads to the pieces of one array."""

import glob
import os
from typing import Any

from dask_h5dist._hdf5.links import anchored
from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._inputs.container import Container, FileContainer, StoreContainer
from dask_h5dist._inputs.folders import (
    check_matched_masters,
    check_only_store,
    files_in_folder,
    refuse_partitions,
    report_skipped,
)
from dask_h5dist._inputs.meaning import warn_of_mixed_meanings
from dask_h5dist._io import disk, storage
from dask_h5dist._model.names import natural_key
from dask_h5dist._model.source import Source
from dask_h5dist._store.locate import absolute, edited_master, find_master
from dask_h5dist.errors import ArgumentError, NotFoundError


def list_inputs(given: Any) -> list[Container]:
    """The stores and ordinary files that a path, glob, folder or list stands for, in order."""
    if isinstance(given, list | tuple):
        if not given:
            raise ArgumentError("The list of files is empty; expected at least one path.")
        return _refuse_repeats([entry for item in given for entry in list_inputs(item)])
    path = absolute(given)
    if master := find_master(given):
        if storage.is_folder(path):
            check_only_store(path, master)
        return [StoreContainer(master)]
    if edited := edited_master(given):
        return [FileContainer(edited)]
    if storage.is_file(path):
        return [FileContainer(anchored(os.path.expanduser(os.fsdecode(given)).rstrip("/")))]
    # A name that exists is always taken literally.
    pattern = None if storage.is_folder(path) else as_pattern(os.path.expanduser(os.fsdecode(given)))
    names = files_in_folder(path) if pattern is None else disk.glob(pattern)
    if not names:
        raise NotFoundError(f"No store or HDF5 file is at {path}; check the path.")
    found: list[Container] = []
    skipped = []
    for name in sorted(names, key=natural_key):
        if not storage.exists(name):
            raise NotFoundError(f"{name} is a link to a file that is missing; restore it or remove the link.")
        if master := find_master(name):
            found.append(StoreContainer(master))
            if storage.is_folder(name):
                check_only_store(absolute(name), master)
        elif storage.is_file(name):
            found.append(FileContainer(anchored(name)))
        elif edited := edited_master(name):
            found.append(FileContainer(edited))
        else:
            skipped.append(name)
    if not found:
        raise NotFoundError(f"{path} matches only folders, and none of them is a store.")
    refuse_partitions(_refuse_repeats(found), path)
    if pattern is not None:
        check_matched_masters(pattern, found)
        report_skipped(skipped, names, path)
    return found


def as_pattern(text: str) -> str:
    """Escape the leading folders that exist, whose names may contain brackets."""
    head = os.path.dirname(text)
    while head and not storage.is_folder(head):
        head = os.path.dirname(head)
    return glob.escape(head) + text[len(head) :]


def _refuse_repeats(inputs: list[Container]) -> list[Container]:
    paths = {entry.path if entry.master else disk.real_path(entry.path) for entry in inputs}
    for entry in inputs:
        if (master := entry.master) and len(inputs) > 1:
            for name in master.manifest.files:
                if name and (path := master.path.with_name(name)) in paths and path != master.path:
                    raise ArgumentError(
                        f"Both {master.path} and its partition {name} are among the inputs, which would "
                        "repeat its rows; give the store alone."
                    )
    return inputs


def check_dataset_name(name: Any) -> None:
    if name is not None and not isinstance(name, str):
        raise ArgumentError(f"name={name!r}; expected the name of a variable or dataset.")


def open_source(given: Any, name: str | None = None) -> Source:
    """One array from anything that `load` accepts."""
    check_dataset_name(name)
    inputs = list_inputs(given)
    sources = [inputs[0].source(name)]
    if name is None and len(inputs) > 1 and inputs[0].master is None and not sources[0].gaps:
        # A file that holds some other dataset alone is a misfit, not more of the same.
        name = next(
            (piece.spec.dataset for piece in sources[0].pieces if piece.path == str(inputs[0].path)), None
        )
    sources += [entry.source(name) for entry in inputs[1:]]
    source = concatenate(sources, [entry.path for entry in inputs])
    warn_of_mixed_meanings(inputs, [name])
    return source
