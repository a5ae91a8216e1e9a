"""Writing a region of a store: one task per partition writes a draft, and then the caller publishes them all.

Nothing is published until the graph has ended. So a value may be read from the region's own store, a refused
value changes nothing, and a task that Dask runs again never sees the result of its first run.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._dask.load import versions_read
from dask_h5dist._dask.map_blocks import Blocks, map_blocks_then
from dask_h5dist._dask.run import run, run_each
from dask_h5dist._dask.table import bare, is_lazy
from dask_h5dist._model.manifest import PartitionId, VariableSet
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Pick, Selection, as_key
from dask_h5dist._model.values import exact_cast
from dask_h5dist._store.changes import assigning
from dask_h5dist._store.edits import Edit, PartitionRef
from dask_h5dist._store.regions import Draft, Workspace, prepare, publish_drafts
from dask_h5dist._store.transaction import Transaction
from dask_h5dist.errors import ArgumentError, SelectionError


class RegionValue(NamedTuple):
    """What is to be written to one variable."""

    master: Master  # Its group.
    name: str
    picks: list[Pick]  # For each of its axes.
    value: Any

    @property
    def is_in_master(self) -> bool:
        return self.name not in self.master.group.set_of


class _PartitionRegion(NamedTuple):
    """The part of the region that lies in one partition."""

    partition: PartitionRef
    keys: dict[str, tuple[slice, ...]]  # By variable.


def _prepare(workspace: Workspace, region: _PartitionRegion, blocks: dict[str, Any]) -> Draft:
    values = {}
    for name, block in blocks.items():
        what = f"The value for {name!r}"
        values[name] = exact_cast(block, region.partition.header.schema.variables[name].dtype, what)
        expected = tuple(len(range(key.start, key.stop, key.step)) for key in region.keys[name])
        if values[name].shape != expected:
            raise ArgumentError(f"{what} has a block of shape {values[name].shape}; expected {expected}.")
    return prepare(workspace, region.partition, Edit(region.keys, values))


def _fitted(value: Any, selection: Selection, dtype: Any, name: str) -> Any:
    """The value with one axis per axis of the variable, each running in the file's direction."""
    value = bare(value)
    value = value if is_lazy(value) else exact_cast(value, dtype, f"The value for {name!r}")
    shape, given = selection.shape, value.shape
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0, ...]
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


def region_value(master: Master, name: str, key: Any, value: Any) -> RegionValue | None:
    """A value checked against its region of a variable; None if that has no cells."""
    variable, shape = master.array(name), master.shape_of(name)
    selection = Selection.everything(shape).select(key)
    if not all(isinstance(index, range) for index in selection.indices):
        raise SelectionError(f"Cannot write to {key!r:.80}; expected integers and slices only.")
    value = _fitted(value, selection, variable.dtype, name)
    picks = [Pick.of(index).packed() for index in selection.indices]
    return RegionValue(master, name, picks, value) if all(map(len, selection.indices)) else None


def _touched(pick: Pick, bounds: Sequence[int]) -> dict[int, Pick]:
    """The part of a pick in each span of the bounds that it touches, by the span's place."""
    first, last = np.searchsorted(bounds, (pick.source[0], pick.source[-1]), "right") - 1
    parts = {place: pick.clip(bounds[place], bounds[place + 1]) for place in range(first, last + 1)}
    return {place: part for place, part in parts.items() if len(part.source)}


def _blocks(variable_set: VariableSet, values: Sequence[RegionValue]) -> Blocks:
    master, grid = values[0].master, variable_set.grid
    variables = master.group.schema_of(variable_set).variables
    axes = {each.name: variables[each.name].grid_axes(grid.splits) for each in values}
    on_grid = [[each.picks[axis] for axis in axes[each.name]] for each in values]
    if any(picks != on_grid[0] for picks in on_grid):
        raise SelectionError(f"The key selects different rows of {list(axes)}; write them one by one.")
    edges = [grid.bounds, *grid.splits.values()]
    touched = [list(_touched(pick, bounds).items()) for pick, bounds in zip(on_grid[0], edges, strict=True)]
    regions = {}
    for position in itertools.product(*(range(len(parts)) for parts in touched)):
        places, inside = zip(*(parts[n] for parts, n in zip(touched, position, strict=True)), strict=True)
        number = int(np.ravel_multi_index(places, [len(bounds) - 1 for bounds in edges]))
        keys: dict[str, Any] = {}
        for each in values:
            cut = dict(zip(axes[each.name], inside, strict=True))
            keys[each.name] = tuple(
                as_key(cut.get(axis, pick).source) for axis, pick in enumerate(each.picks)
            )
        regions[position] = _PartitionRegion(PartitionRef.of(master, PartitionId(variable_set, number)), keys)
    sizes = [[len(part.source) for _, part in parts] for parts in touched]
    return Blocks({each.name: each.value for each in values}, sizes, regions, axes)


def _assign_static(transaction: Transaction, region: RegionValue, scheduler: Any) -> None:
    value = (
        run(region.value, "write", progress=False, scheduler=scheduler)
        if is_lazy(region.value)
        else region.value
    )
    values = exact_cast(value, region.master.array(region.name).dtype, f"The value for {region.name!r}")
    key: Any = tuple(as_key(pick.source) for pick in region.picks)
    transaction.add(assigning(region.master, region.name, key, values, is_shared=not transaction.explicit))


def _run(scheduler: Any, func: Callable[[Any], Draft], items: Sequence[Any]) -> list[Draft]:
    return run_each(func, items, "write", progress=False, scheduler=scheduler)


def plan_regions(transaction: Transaction, values: Sequence[RegionValue], scheduler: Any) -> list[Blocks]:
    """Add to a transaction what lies in the master, and return the rest.

    Each destination writes its draft.
    """
    by_set: dict[VariableSet, list[RegionValue]] = {}
    for each in values:
        if each.is_in_master:
            _assign_static(transaction, each, scheduler)
        else:
            by_set.setdefault(each.master.group.set_of[each.name], []).append(each)
    if by_set:
        transaction.make_room(versions_read(each.value for each in values))
    write = partial(_prepare, Workspace.of(transaction, values[0].master.manifest))
    return [_blocks(variable_set, own).bound_to(write) for variable_set, own in by_set.items()]


def publisher(transaction: Transaction, master: Master, scheduler: Any) -> Callable[[list[Draft]], None]:
    return partial(publish_drafts, transaction, master, run=partial(_run, scheduler))


def write_region(
    transaction: Transaction, values: Sequence[RegionValue], *, progress: bool | None, scheduler: Any
) -> None:
    grids = plan_regions(transaction, values, scheduler)
    publish = publisher(transaction, values[0].master, scheduler)
    map_blocks_then("write", operator.call, publish, grids, progress=progress, scheduler=scheduler)
