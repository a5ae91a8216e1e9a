"""Writing a region of a store: one task per partition writes a draft, and then the caller publishes them all.

Nothing is published until the graph has ended. So a value may be read from the region's own store, a refused
value changes nothing, and a task that Dask runs again never sees the result of its first run.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_h5dist._dask.compat import Position, refuse_under_planning
from dask_h5dist._dask.map_blocks import map_blocks_then
from dask_h5dist._dask.run import run_each
from dask_h5dist._dask.table import bare, is_lazy
from dask_h5dist._io import disk
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.scratch import scratch_folder
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Pick, Selection, as_key
from dask_h5dist._model.values import exact_cast
from dask_h5dist._store.regions import Draft, Edit, PartitionRef, prepare, publish, reapply
from dask_h5dist.errors import ArgumentError, SelectionError


class _PartitionRegion(NamedTuple):
    """The part of the region that lies in one partition."""

    partition: PartitionRef
    keys: dict[str, tuple[slice, ...]]  # By variable.


def _prepare(folder: Path, region: _PartitionRegion, blocks: dict[str, Any]) -> Draft:
    values = {}
    for name, block in blocks.items():
        what = f"The value for {name!r}"
        values[name] = exact_cast(block, region.partition.header.schema.variables[name].dtype, what)
        expected = tuple(len(range(key.start, key.stop, key.step)) for key in region.keys[name])
        if values[name].shape != expected:
            raise ArgumentError(f"{what} has a block of shape {values[name].shape}; expected {expected}.")
    # A name for each try: a worker that was given up for dead may still be writing.
    return prepare(region.partition, Edit(region.keys, values), folder / new_id())


def _publish_drafts(drafts: list[Draft], scheduler: Any) -> None:
    moved = [replace(draft, file=temporary_name(draft.partition.path)) for draft in drafts]
    try:
        for draft, beside in zip(drafts, moved, strict=True):
            with as_write_error(draft.partition.path):
                disk.rename(draft.file, beside.file)
        if conflicting := [draft for draft in moved if not publish(draft)]:
            run_each(reapply, conflicting, "write", progress=False, scheduler=scheduler)
    except Exception as error:
        if len(drafts) > 1:
            error.add_note("The window's other partitions may have been written.")
        raise
    finally:
        for draft in moved:
            disk.remove(draft.file)


def _fitted(value: Any, selection: Selection, dtype: Any, name: str) -> Any:
    """The value with one axis per axis of the variable, each running in the file's direction."""
    value = bare(value)
    value = value if is_lazy(value) else exact_cast(value, dtype, f"The value for {name!r}")
    shape, given = selection.shape, value.shape
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    trailing = zip(value.shape[::-1], shape[::-1], strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in trailing):
        raise ArgumentError(f"The value for {name!r} has shape {given}; the window has shape {shape}.")
    if value.shape != shape:
        if is_lazy(value):
            refuse_under_planning("broadcast a value to a window", "compute() the value first")
        value = (da if is_lazy(value) else np).broadcast_to(value, shape)
    steps = [index.step if isinstance(index, range) else 1 for index in selection.indices]
    key = tuple(
        None if gone else slice(None, None, 1 if step > 0 else -1)
        for gone, step in zip(selection.dropped, steps, strict=True)
    )
    return value if all(item == slice(None, None, 1) for item in key) else value[key]


def write_region(
    master: Master, key: Any, values: Mapping[str, Any], *, progress: bool | None, scheduler: Any
) -> None:
    picks, fitted = {}, {}
    for name, value in values.items():
        variable = master.manifest.schema.variables[master.variable_name(name)]
        selection = Selection.everything((master.manifest.rows, *variable.shape)).select(key)
        if not all(isinstance(index, range) for index in selection.indices):
            raise SelectionError(f"Cannot write to {key!r:.80}; expected integers and slices only.")
        value = _fitted(value, selection, variable.dtype, name)
        if all(map(len, selection.indices)):
            picks[name], fitted[name] = [Pick.of(index).packed() for index in selection.indices], value
    if not fitted:
        return
    rows, bounds = next(iter(picks.values()))[0], master.manifest.bounds
    if any(axes[0] != rows for axes in picks.values()):
        raise SelectionError(f"{key!r:.80} selects different rows of {list(picks)}; write them one by one.")
    regions: dict[Position, _PartitionRegion] = {}
    lengths: list[int] = []
    first, last = np.searchsorted(bounds, (rows.source[0], rows.source[-1]), "right") - 1
    for index in range(first, last + 1):
        inside = rows.clip(bounds[index], bounds[index + 1])
        if len(inside.source):
            keys: Any = {n: tuple(as_key(p.source) for p in (inside, *axes[1:])) for n, axes in picks.items()}
            regions[(len(lengths),)] = _PartitionRegion(PartitionRef.of(master, index), keys)
            lengths.append(len(inside.source))
    folder = temporary_name(master.path)  # For the drafts. It is the caller's, so that they outlive a worker.
    with scratch_folder(folder, master.path):
        map_blocks_then(
            "write",
            partial(_prepare, folder),
            partial(_publish_drafts, scheduler=scheduler),
            arrays=fitted,
            sizes=[lengths],
            destinations=regions,
            progress=progress,
            scheduler=scheduler,
        )
