"""Writing a window of a store: one task per partition drafts it, and then the caller publishes them all.

Nothing is published until the graph has ended. So a value may be read from the window's own store, a refused
value changes nothing, and a task that Dask runs again never sees the result of its first run.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import List, Task, TaskRef

from dask_h5dist._dask.compat import block_keys, lazy_result, map_recipes, refuse_under_planning
from dask_h5dist._dask.load import reblock
from dask_h5dist._dask.run import run, run_each
from dask_h5dist._dask.table import bare, is_lazy
from dask_h5dist._io import disk
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Pick, Selection, as_key
from dask_h5dist._model.values import exact_cast
from dask_h5dist._store.regions import Draft, Edit, PartitionRef, prepare, publish, reapply
from dask_h5dist.errors import ArgumentError, SelectionError


@dataclass(frozen=True, slots=True, eq=False)
class _Order:
    partition: PartitionRef
    windows: dict[str, tuple[slice, ...]]
    folder: Path  # For the drafts. It is the caller's, so that they outlive a worker.
    lazy: tuple[str, ...]
    eager: dict[str, Array]


@dataclass(frozen=True, slots=True, eq=False)
class _Orders:
    orders: list[_Order]

    def __call__(self, position: tuple[int, ...]) -> _Order:
        return self.orders[position[0]]


def _prepare(order: _Order, *blocks: Any) -> Draft:
    values = dict(order.eager)
    for name, block in zip(order.lazy, blocks, strict=True):
        what = f"The value for {name!r}"
        values[name] = exact_cast(block, order.partition.header.schema.variables[name].dtype, what)
        expected = tuple(len(range(key.start, key.stop, key.step)) for key in order.windows[name])
        if values[name].shape != expected:
            raise ArgumentError(f"{what} has a block of shape {values[name].shape}; expected {expected}.")
    # A name for each try: a worker that was given up for dead may still be writing.
    return prepare(order.partition, Edit(order.windows, values), order.folder / new_id())


def _publish(drafts: list[Draft], scheduler: Any) -> None:
    moved = [replace(draft, file=temporary_name(draft.partition.path)) for draft in drafts]
    try:
        for draft, beside in zip(drafts, moved, strict=True):
            with as_write_error(draft.partition.path):
                disk.rename(draft.file, beside.file)
        if losers := [draft for draft in moved if not publish(draft)]:
            run_each(reapply, losers, "write", progress=False, scheduler=scheduler)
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


def write_window(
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
    lazy, orders, lengths = tuple(name for name, value in fitted.items() if is_lazy(value)), [], []
    folder = temporary_name(master.path)
    first, last = np.searchsorted(bounds, (rows.source[0], rows.source[-1]), "right") - 1
    for index in range(first, last + 1):
        inside = rows.clip(bounds[index], bounds[index + 1])
        if len(inside.source):
            partition = PartitionRef.of(master, index)
            windows: Any = {
                n: tuple(as_key(p.source) for p in (inside, *axes[1:])) for n, axes in picks.items()
            }
            eager = {name: value[as_key(inside.target)] for name, value in fitted.items() if name not in lazy}
            orders.append(_Order(partition, windows, folder, lazy, eager))
            lengths.append(len(inside.source))
    arrays = [reblock(fitted[name], (tuple(lengths), *fitted[name].shape[1:])) for name in lazy]
    chunks = ((1,) * len(orders), *[(1,)] * (max((array.ndim for array in arrays), default=1) - 1))
    name = f"h5dist-window-{new_id()}"
    prepared = map_recipes(_prepare, _Orders(orders), chunks, np.dtype(object), name, arrays)
    task = Task(f"gather-{name}", list, List(*map(TaskRef, block_keys(prepared))))
    graph = lazy_result(task.key, {task.key: task}, [prepared])
    try:
        with as_write_error(master.path):
            disk.make_scratch_folder(folder)
        _publish(run(graph, "write", progress=progress, scheduler=scheduler), scheduler)
    finally:
        disk.remove(folder)
