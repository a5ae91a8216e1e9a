"""Append rows to the observables of an object: all of them or none."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from dask_h5dist._format.chunking import TARGET_BYTES
from dask_h5dist._format.values import exact_cast, plain_array
from dask_h5dist._objects import datasets, dtypes, members, strategies, tensors
from dask_h5dist._objects.nodes import (
    COMMITTED,
    LEGACY_STRATEGY,
    MAX_DEPTH,
    STRATEGY,
    child,
    text_attribute,
    where,
)
from dask_h5dist._objects.roots import copy_attribute, move, scratch_group
from dask_h5dist._objects.selecting import column_of, has_rows, is_observable
from dask_h5dist._objects.walk import (
    Writing,
    check_versions,
    explaining_damage,
    mark,
    strategy_of,
    using,
    write_node,
)
from dask_h5dist._storage.room import require_room
from dask_h5dist.errors import ArgumentError, UnsupportedError


@dataclasses.dataclass(frozen=True)
class _Column:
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


def _from_list(rows: Any, dataset: "h5py.Dataset | None", what: str) -> Any:
    """Python numbers have no width, so they take the column's if that changes none of them."""
    array = plain_array(rows, what)
    if dataset is None:
        return array
    dtype = datasets.dtype_of(dataset)
    if array.shape == (0,):
        return np.empty((0, *dataset.shape[1:]), dtype)
    same_kind = array.dtype.kind.replace("u", "i") == dtype.kind.replace("u", "i")
    return exact_cast(array, dtype, what) if same_kind else array


def _with_rows(column: _Column, rows: Any) -> _Column:
    """Check the rows that were given for a column."""
    dataset, what = column.dataset, f"The rows for {column.label!r}"
    if tensors.is_tensor(rows):
        rows, narrow = tensors.to_numpy(rows)
        column = dataclasses.replace(column, strategy="torch", torch_dtype=narrow)
    elif getattr(strategies.for_value(rows), "name", None) == "dask":
        column = dataclasses.replace(column, strategy="dask")
    else:
        rows = _from_list(rows, dataset, what) if isinstance(rows, list | tuple) else plain_array(rows, what)
    if not rows.shape or any(np.isnan(length) for length in rows.shape):
        raise ArgumentError(
            f"{what} have shape {rows.shape}. Give an array of known shape, even for one row."
        )
    if not dtypes.is_storable(rows.dtype):
        raise UnsupportedError(f"{what} have dtype {rows.dtype}. Convert them to one of fixed size.")
    if dataset is not None:
        _check_fit(dataset, rows, column.torch_dtype, what)
    return dataclasses.replace(column, rows=rows)


def _check_fit(dataset: h5py.Dataset, rows: Any, torch_dtype: str | None, what: str) -> None:
    if rows.shape[1:] != dataset.shape[1:]:
        raise ArgumentError(
            f"{what} have shape {rows.shape}, but each row of the column has shape {dataset.shape[1:]}. "
            "Rows are never broadcast; stack them along a first axis."
        )
    dtype, narrow = datasets.dtype_of(dataset), text_attribute(dataset, tensors.TORCH_DTYPE)
    # The width of a string array is an accident of its longest item.
    is_shorter_text = rows.dtype.kind == dtype.kind in "SU" and rows.dtype.itemsize <= dtype.itemsize
    if torch_dtype != narrow or not (np.can_cast(rows.dtype, dtype, "equiv") or is_shorter_text):
        raise UnsupportedError(
            f"{what} have dtype {torch_dtype or rows.dtype}, but the column has {narrow or dtype}. "
            "Rows are never cast; convert them yourself."
        )


def _new_path(group: h5py.Group, key: Any, position: int) -> str:
    if type(key) is not str:
        raise ArgumentError(f"A new column of {where(group)} needs a string as its name, not {key!r}.")
    path = members.path_of(key, position, attributes=members.holds_attributes(group))
    # Only a group with a list of keys can have members whose node is not named after them.
    is_unnamed = STRATEGY not in group.attrs and not members.is_plain_name(path.rpartition("/")[2])
    if is_unnamed or path in group:
        raise ArgumentError(f"{key!r} cannot name a new column of {where(group)}. Choose another name.")
    return path


def _plan(group: Any, given: Mapping[Any, Any], depth: int = 0) -> Iterator[_Column]:
    """Yield the columns that were given, and the other observables of their groups."""
    if not members.has_members(group) or depth > MAX_DEPTH:
        raise ArgumentError(
            f"{where(group)} is no dict or object with a node per member, so it has no columns."
        )
    check_versions(group, strategy_of(group))
    paths = members.listing(group)
    for key, path in paths.items():
        if key not in given and is_observable(node := column_of(child(group, path))):
            yield _Column(group, key, path, node)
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
            datasets.require_sound(node)
        else:
            raise ArgumentError(f"{where(node)} is not an array with rows, so it cannot be extended.")
        yield _with_rows(_Column(group, key, paths[key], node), rows)


def _check_alignment(group: h5py.Group, columns: list[_Column]) -> None:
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


def _put(undo: contextlib.ExitStack, scratch: h5py.Group, name: str, group: h5py.Group, path: str) -> None:
    """Move a finished node from `scratch` into its place, setting aside what was there."""
    if "/" in path and members.PRIVATE not in group:
        undo.callback(group.pop, members.PRIVATE, None)
    parent, target = members.parent_for(group, path)
    if target in parent:
        move(undo, parent, target, scratch, f"{name}.old")
    move(undo, scratch, name, parent, target)


def _make_growable(column: _Column, scratch: h5py.Group, name: str) -> h5py.Dataset:
    """Create a new column, or a copy that can grow of an array that cannot."""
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
            copy_attribute(old, dataset, attribute)
        strategy = text_attribute(old, STRATEGY) or text_attribute(old, LEGACY_STRATEGY) or "numpy"
    mark(dataset, strategies.named(strategy) or strategy_of(dataset))
    return dataset


def _list_new_keys(undo: contextlib.ExitStack, scratch: h5py.Group, columns: list[_Column]) -> None:
    new = [column for column in columns if column.dataset is None and STRATEGY in column.group.attrs]
    for number, group in enumerate(dict.fromkeys(column.group for column in new)):
        keys = [*members.listing(group), *(column.key for column in new if column.group == group)]
        write_node(scratch, f"keys{number}", keys, Writing())
        _put(undo, scratch, f"keys{number}", group, members.KEYS)


def _roll_back(dataset: h5py.Dataset, length: int) -> None:
    dataset.resize(length, axis=0)
    dataset.attrs.pop(COMMITTED, None)


def _append_in_place(undo: contextlib.ExitStack, group: h5py.Group, growing: list[tuple[Any, Any]]) -> None:
    """Append under a note of the old length, which readers obey if this process dies before removing it."""
    for dataset, _ in growing:
        length = datasets.row_count(dataset)
        undo.callback(_roll_back, dataset, length)
        dataset.resize(length, axis=0)
        if COMMITTED not in dataset.attrs:
            dataset.attrs[COMMITTED] = length
    group.file.flush()
    for dataset, rows in growing:
        datasets.append(dataset, rows)
    group.file.flush()


def _apply(group: h5py.Group, columns: list[_Column]) -> None:
    growing = [(column.dataset, column.rows) for column in columns if column.can_grow and len(column.rows)]
    aside = [column for column in columns if not column.can_grow]
    with (
        scratch_group(group) if aside else contextlib.nullcontext() as scratch,
        contextlib.ExitStack() as undo,
    ):
        for number, column in enumerate(aside):
            datasets.append(_make_growable(column, scratch, str(number)), column.rows)
        _append_in_place(undo, group, growing)
        for number, column in enumerate(aside):
            _put(undo, scratch, str(number), column.group, column.path)
        _list_new_keys(undo, scratch, aside)
        for dataset, _ in growing:
            del dataset.attrs[COMMITTED]
        group.file.flush()
        undo.pop_all()


def extend_group(group: h5py.Group, given: Mapping[Any, Any]) -> None:
    """Check all rows, then append them."""
    with using(Writing(place=f"the rows for {where(group)}")):
        with explaining_damage(group):
            columns = list(_plan(group, given))
        _check_alignment(group, columns)
        if any(column.dataset is None or len(column.rows) for column in columns):
            require_room(group.file, sum(column.growth for column in columns))
            _apply(group, columns)
