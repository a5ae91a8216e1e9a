"""Copying one HDF5 file to another, as a draft that gets its name once it is whole."""

from pathlib import Path
from typing import Any

from dask.delayed import Delayed

from dask_h5dist._copy.coding import Coding
from dask_h5dist._copy.datasets import Job
from dask_h5dist._copy.routes import Original
from dask_h5dist._copy.skeleton import write_skeleton
from dask_h5dist._dask.map_blocks import Blocks
from dask_h5dist._hdf5.open import version_of
from dask_h5dist._io import copying, disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.urls import is_url
from dask_h5dist._netcdf.draft import Block, Draft
from dask_h5dist._netcdf.graph import write_and_publish


def work_folder(target: Path) -> Path:
    """The name of a hidden folder on the way to `target`, whose parent now exists."""
    storage.make_folder(target.parent)
    return temporary_name(disk.temporary_folder() / "h5dist" if is_url(target) else target)


def copy_file(
    source: Path, target: Path, coding: Coding, *, overwrite: bool, inline: bool, **options: Any
) -> Path | Delayed:
    """The options are `compute`, `progress` and `scheduler`."""
    draft = Draft(
        path=target,
        work=work_folder(target),
        replaces=storage.version(target) if overwrite else None,
        replaces_any=overwrite and options["compute"] and storage.real_path(source) != target,
        caller="copy",
    )
    try:
        with as_write_error(target):
            if draft.replaces is not None and not is_url(target):
                copying.require_writable(target)
            disk.make_scratch_folder(draft.work)
        local = draft.work / "original" if is_url(source) else source
        if is_url(source):  # All of it is needed, and HDF5 would ask for it in many small pieces.
            storage.copy(source, local)
        original = Original(local, version_of(str(local), lasting=True))
        job = Job(source=source, original=original, target=target, coding=coding, inline=inline)
        routes = write_skeleton(job, draft.file)
        tasks: dict[Any, Block] = {(number,): Block(route, ()) for number, route in enumerate(routes)}
        return write_and_publish(draft, [Blocks({}, [[1] * len(tasks)], tasks)], **options)
    except BaseException:
        disk.remove(draft.work)
        raise
