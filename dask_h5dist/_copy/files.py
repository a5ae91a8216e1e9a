"""Copying one HDF5 file to another, as a draft that gets its name once it is whole."""

from pathlib import Path
from typing import Any

from dask.delayed import Delayed

from dask_h5dist._copy.coding import Coding
from dask_h5dist._copy.datasets import Job
from dask_h5dist._copy.routes import Original
from dask_h5dist._copy.skeleton import write_skeleton
from dask_h5dist._dask.map_blocks import Blocks
from dask_h5dist._draft.file import Block, new_draft
from dask_h5dist._draft.graph import write_and_publish
from dask_h5dist._hdf5.open import version_of
from dask_h5dist._io import storage
from dask_h5dist._model.urls import is_url


def copy_file(
    source: Path, target: Path, coding: Coding, *, overwrite: bool, inline: bool, **options: Any
) -> Path | Delayed:
    """The options are `compute`, `progress` and `scheduler`."""
    replaces = storage.version(target) if overwrite else None
    replaces_any = overwrite and options["compute"] and storage.real_path(source) != target
    with new_draft(target, "copy", replaces=replaces, replaces_any=replaces_any) as draft:
        local = draft.work / "original" if is_url(source) else source
        if is_url(source):  # All of it is needed, and HDF5 would ask for it in many small pieces.
            storage.copy(source, local)
        original = Original(local, version_of(str(local), lasting=True))
        job = Job(source=source, original=original, target=target, coding=coding, inline=inline)
        routes = write_skeleton(job, draft.file)
        tasks: dict[Any, Block] = {(number,): Block(route, ()) for number, route in enumerate(routes)}
        return write_and_publish(draft, [Blocks({}, [[1] * len(tasks)], tasks)], **options)
