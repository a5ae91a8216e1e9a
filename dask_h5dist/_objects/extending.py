"""Append rows to the observables of an object: all of them or none."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import h5py

from dask_h5dist._hdf5.disk_space import require_disk_space
from dask_h5dist._model.chunking import TARGET_BYTES
from dask_h5dist._objects import datasets, members, nodes, strategies, tensors, toplevel
from dask_h5dist._objects.check_rows import checked_rows
from dask_h5dist._objects.nodes import DumpState, child, strategy_name, use_state, where
from dask_h5dist._objects.read import check_versions, report_damage, strategy_of
from dask_h5dist._objects.selecting import column_of, has_rows, is_observable
from dask_h5dist._objects.write import mark, write_node
from dask_h5dist.errors import ArgumentError


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ColumnAppend:
    """One column and the checked rows to append to it."""

    group: h5py.Group
    key: Any
    path: str
    dataset: Any  # None for a column that does not exist yet.
    rows: Any = ()
    strategy: str = "numpy"
    torch_dtype: str | None = None

    @property
    def label(self) -> str:
        return f"{self.group.name.rstrip('/')}/{self.path}"

    @property
    def length(self) -> int:
        return 0 if self.dataset is None else datasets.row_count(self.dataset)

    @property
    def can_grow(self) -> bool:
        return self.dataset is not None and is_observable(self.dataset)

    @property
    def growth(self) -> int:
        """An upper estimate of the bytes this adds to the file, with a last chunk and HDF5's bookkeeping."""
        if self.can_grow and not len(self.rows):
            return 0
        like = self.rows if self.dataset is None else self.dataset
        count = len(self.rows) + (0 if self.can_grow else self.length)
        size: int = count * math.prod(like.shape[1:]) * like.dtype.itemsize
        return size + size // 16 + 2 * TARGET_BYTES


def _new_path(group: h5py.Group, key: Any, position: int) -> str:
    if type(key) is not str:
        raise ArgumentError(f"A new column of {where(group)} needs a string as its name, not {key!r}.")
    path = members.member_path(key, position, attributes=members.holds_attributes(group))
    # Only a group with a list of keys can have members whose node is not named after them.
    is_unnamed = nodes.STRATEGY not in group.attrs and not members.is_plain_name(path.rpartition("/")[2])
    if is_unnamed or path in group:
        raise ArgumentError(f"{key!r} cannot name a new column of {where(group)}. Choose another name.")
    return path


def _plan(group: Any, given: Mapping[Any, Any], depth: int = 0) -> Iterator[_ColumnAppend]:
    """Yield the columns that were given, and the other observables of their groups."""
    if members.is_packed_dict(toplevel.value_node(group)):
        raise ArgumentError(
            f"{where(group)} is a large dict that was packed into one dataset, so it has no columns. "
            "Dump it with an empty array for each of them."
        )
    if not members.has_members(group) or depth > nodes.MAX_DEPTH:
        raise ArgumentError(
            f"{where(group)} is no dict or object with a node per member, so it has no columns."
        )
    check_versions(group, strategy_of(group))
    paths = members.member_paths(group)
    for key, path in paths.items():
        if key in given:
            continue
        if is_observable(node := column_of(child(group, path))):
            yield _ColumnAppend(group=group, key=key, path=path, dataset=node)
        elif nodes.JOINED in node.attrs:
            yield from _plan(node, {}, depth + 1)
    for key, rows in given.items():
        node = column_of(child(group, paths[key])) if key in paths else None
        if isinstance(rows, Mapping):
            if node is None:
                raise ArgumentError(f"{where(group)} has no member {key!r}. Dump an empty dict there first.")
            yield from _plan(node, rows, depth + 1)
            continue
        if node is None:
            paths[key] = _new_path(group, key, len(paths))
        elif has_rows(node):
            check_versions(node, strategy_of(node))
            datasets.require_complete(node)
        else:
            raise ArgumentError(f"{where(node)} is not an array with rows, so it cannot be extended.")
        column = _ColumnAppend(group=group, key=key, path=paths[key], dataset=node)
        new = checked_rows(rows, node, f"The rows for {column.label!r}")
        yield dataclasses.replace(column, rows=new.array, strategy=new.strategy, torch_dtype=new.torch_dtype)


def _check_alignment(group: h5py.Group, columns: list[_ColumnAppend]) -> None:
    before = {column.label: column.length for column in columns if column.dataset is not None}
    if len(set(before.values())) > 1:
        raise ArgumentError(
            f"The columns of {where(group)} differ in length: {before}. Their rows do not belong together, "
            "so keep them in separate groups."
        )
    after = {column.label: column.length + len(column.rows) for column in columns}
    if len(set(after.values())) > 1:
        raise ArgumentError(
            f"The columns of {where(group)} would end up with different lengths: {after}. Give every "
            "observable the same number of rows, and a new one also values for the rows already there."
        )


def _move_into_place(
    undo: contextlib.ExitStack, scratch: h5py.Group, name: str, group: h5py.Group, path: str
) -> None:
    """Move a finished node from `scratch` into its place, and what was there into `scratch`."""
    if "/" in path and members.PRIVATE not in group:
        undo.callback(group.pop, members.PRIVATE, None)
    parent, target = members.parent_for(group, path)
    if target in parent:
        toplevel.move(undo, parent, target, scratch, f"{name}.old")
    toplevel.move(undo, scratch, name, parent, target)


def _make_growable(column: _ColumnAppend, scratch: h5py.Group, name: str) -> h5py.Dataset:
    """Create a new column, or a resizable copy of an array of fixed size."""
    old = column.dataset
    if old is None:
        dataset = datasets.create_column(scratch, name, column.rows.dtype, column.rows.shape[1:])
        if column.torch_dtype is not None:
            dataset.attrs[tensors.TORCH_DTYPE] = column.torch_dtype
        strategy = column.strategy
    else:
        dataset = datasets.create_column(scratch, name, datasets.dtype_of(old), old.shape[1:])
        for slab in datasets.slabs(old, column.length):
            datasets.append_stored(dataset, slab)
        for attribute in old.attrs:
            toplevel.copy_attribute(old, dataset, attribute)
        strategy = strategy_name(old) or "numpy"
    mark(dataset, strategies.named(strategy) or strategy_of(dataset))
    return dataset


def _list_new_keys(undo: contextlib.ExitStack, scratch: h5py.Group, columns: list[_ColumnAppend]) -> None:
    new = [column for column in columns if column.dataset is None and nodes.STRATEGY in column.group.attrs]
    for number, group in enumerate(dict.fromkeys(column.group for column in new)):
        keys = [*members.member_paths(group), *(column.key for column in new if column.group == group)]
        write_node(scratch, f"keys{number}", keys, DumpState())
        _move_into_place(undo, scratch, f"keys{number}", group, members.KEYS)


def _mark_joined(undo: contextlib.ExitStack, columns: list[_ColumnAppend]) -> None:
    """Mark nested groups that were extended with an ancestor, so that later appends must include them."""
    holders = {column.group.name.rstrip("/") + "/": column.group for column in columns}
    for group in holders.values():
        while any(f"{group.name}/".startswith(name) and group != top for name, top in holders.items()):
            if nodes.JOINED not in group.attrs:
                group.attrs[nodes.JOINED] = True
                undo.callback(group.attrs.__delitem__, nodes.JOINED)
            group = group.parent


def _roll_back(dataset: h5py.Dataset, length: int) -> None:
    dataset.resize(length, axis=0)
    dataset.attrs.pop(nodes.COMMITTED, None)


def _append_in_place(undo: contextlib.ExitStack, group: h5py.Group, growing: list[tuple[Any, Any]]) -> None:
    """Record the committed length, then append. After a crash, readers ignore the rows beyond it."""
    for dataset, _ in growing:
        length = datasets.row_count(dataset)
        undo.callback(_roll_back, dataset, length)
        dataset.resize(length, axis=0)
        if nodes.COMMITTED not in dataset.attrs:
            dataset.attrs[nodes.COMMITTED] = length
    group.file.flush()
    for dataset, rows in growing:
        datasets.append(dataset, rows)
    group.file.flush()


def _apply(group: h5py.Group, columns: list[_ColumnAppend]) -> None:
    growing = [(column.dataset, column.rows) for column in columns if column.can_grow and len(column.rows)]
    staged = [column for column in columns if not column.can_grow]
    with (
        toplevel.scratch_group(group) if staged else contextlib.nullcontext() as scratch,
        contextlib.ExitStack() as undo,
    ):
        for number, column in enumerate(staged):
            datasets.append(_make_growable(column, scratch, str(number)), column.rows)
        _append_in_place(undo, group, growing)
        for number, column in enumerate(staged):
            _move_into_place(undo, scratch, str(number), column.group, column.path)
        _list_new_keys(undo, scratch, staged)
        _mark_joined(undo, columns)
        for dataset, _ in growing:
            del dataset.attrs[nodes.COMMITTED]
        group.file.flush()
        undo.pop_all()


def extend_group(group: h5py.Group, given: Mapping[Any, Any]) -> None:
    """Check all rows, then append them."""
    if nodes.JOINED in group.attrs:
        raise ArgumentError(
            f"The columns of {where(group)} share their rows with those of a group above it. "
            "Extend that one, and give this member's rows as a mapping."
        )
    with use_state(DumpState(place=f"the rows for {where(group)}")):
        with report_damage(group):
            columns = list(_plan(group, given))
        _check_alignment(group, columns)
        if any(column.dataset is None or len(column.rows) for column in columns):
            require_disk_space(group.file, sum(column.growth for column in columns))
            _apply(group, columns)
