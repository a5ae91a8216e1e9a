"""From `partition_size` and the blocks of a source to the sets of variables that a job writes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from dask.utils import format_bytes

from dask_h5dist._dask.table import Table, has_unknown_length, is_large, is_lazy
from dask_h5dist._model.arguments import as_integer
from dask_h5dist._model.chunking import fit_chunks
from dask_h5dist._model.design import PARTITION_BYTES, Column, default_partition_size, even_lengths
from dask_h5dist._model.grid import bounds_of
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.plan import SetPlan
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError

BLOCKS = "blocks"
# Joining blocks is worth a warning where a partition is both this large and this many times a block.
_LARGE_PARTITION_BYTES, _MANY_BLOCKS = 128 << 20, 8

_Dims: TypeAlias = Mapping[str, tuple[str, ...]]  # By variable, without the rows.
_Lengths: TypeAlias = list[int | None]


def is_grid(partition_size: Any) -> bool:
    """Whether partitions may be cut on any axes, and variables keep the order of theirs."""
    if isinstance(partition_size, str) and partition_size != BLOCKS:
        raise ArgumentError(
            f"partition_size={shown(partition_size)}; expected an integer, {BLOCKS!r}, a tuple or a mapping."
        )
    return isinstance(partition_size, str | tuple | list | Mapping)


def _parse_sizes(given: Any, dim: str, length: float) -> list[int]:
    """The lengths of the partitions on one dimension."""
    if math.isnan(length):
        raise ArgumentError("partition_size needs a source of known length; call compute_chunk_sizes().")
    if given is None or as_integer(given) == -1:
        return [int(length)]
    if not isinstance(given, tuple | list):
        return even_lengths(int(length), given)
    sizes = [as_integer(size) or 0 for size in given]
    if min(sizes, default=1) < 1 or sum(sizes) != length:
        raise ArgumentError(
            f"partition_size has {shown(given)} for {dim!r}; expected positive sizes that add up to {length}."
        )
    return sizes


def _by_dimension(table: Table, dims: _Dims, sizes: Sequence[Any]) -> dict[str, Any]:
    """A tuple speaks of the axes of every variable that has as many, in the variable's own order."""
    named: dict[str, Any] = {}
    for name in table.columns:
        axis, own = table.axes.get(name, 0), dims[name]
        if len(own) + 1 != len(sizes):
            continue
        for dim, size in zip((*own[:axis], str(table.dim), *own[axis:]), sizes, strict=True):
            if named.setdefault(dim, size) != size:
                raise ArgumentError(
                    f"partition_size={shown(sizes)} gives {dim!r} two sizes, since the variables have it on "
                    "different axes; pass a mapping by dimension."
                )
    if not named:
        counts = " or ".join(map(str, sorted({array.ndim for array in table.columns.values()}))) or "none"
        raise ArgumentError(f"partition_size={shown(sizes)} has {len(sizes)} sizes; expected {counts}.")
    return named


def _given_cuts(table: Table, dims: _Dims, partition_size: Any) -> dict[str, list[int]]:
    if isinstance(partition_size, str):
        return {}
    lengths = {str(table.dim): array.shape[0] for array in table.columns.values()}
    for name, array in {**table.columns, **table.statics}.items():
        lengths |= dict(zip(dims[name], array.shape[array.ndim - len(dims[name]) :], strict=True))
    named = (
        partition_size if isinstance(partition_size, Mapping) else _by_dimension(table, dims, partition_size)
    )
    if unknown := [dim for dim in named if dim not in lengths]:
        raise ArgumentError(
            f"partition_size names {unknown}; expected some of the dimensions {list(lengths)}."
        )
    return {dim: _parse_sizes(size, dim, lengths[dim]) for dim, size in named.items()}


def _blocks(array: Any, axis: int) -> _Lengths:
    return [None if math.isnan(size) else int(size) for size in array.chunks[axis]]


def _splits(dims: tuple[str, ...], cuts: Mapping[str, Any]) -> dict[str, list[int]]:
    """A dimension that a variable has twice stays whole, since a box has one span on each."""
    bounds = {dim: bounds_of(cuts[dim]) for dim in dims if dim in cuts and dims.count(dim) == 1}
    return {dim: bounds[dim] for dim in dims if len(bounds.get(dim, ())) > 2}


def _bytes_per_cell(array: Any) -> int:
    return Column(array.dtype, ()).itemsize


def _by_size(table: Table) -> list[str]:
    """The lazy columns first, and of those the largest. Following it moves the least data between blocks."""

    def rank(name: str) -> tuple[bool, int]:
        array = table.columns[name]
        return not is_lazy(array), -math.prod(array.shape[1:]) * array.dtype.itemsize

    return sorted(table.columns, key=rank)


def _default_rows(arrays: Sequence[Any], begun: Callable[[int], list[int] | None]) -> _Lengths:
    """`arrays` begins with the one whose blocks are to be followed, if any has blocks."""
    if is_lazy(arrays[0]):
        return [None] * arrays[0].numblocks[0] if has_unknown_length(arrays[0]) else _blocks(arrays[0], 0)
    rows, row_bytes = len(arrays[0]), sum(Column(a.dtype, a.shape[1:]).row_bytes for a in arrays)
    return list(begun(rows) or even_lengths(rows, default_partition_size(row_bytes)))


def _static_cut(
    array: Any, dims: tuple[str, ...], given: Mapping[str, list[int]]
) -> tuple[_Lengths, dict[str, Any]]:
    if is_lazy(array):
        own: list[Any] = [_blocks(array, axis) for axis in range(array.ndim)]
    else:
        sizes = fit_chunks(array.shape, _bytes_per_cell(array), PARTITION_BYTES)
        own = list(map(even_lengths, array.shape, sizes))
    cuts = {**dict(zip(dims[1:], own[1:], strict=True)), **given}
    return list(given.get(dims[0], own[0])), _splits(dims[1:], cuts)


def plan_sets(
    table: Table,
    dims: _Dims,
    partition_size: Any,
    begun: Callable[[int], list[int] | None] = lambda rows: None,
) -> list[SetPlan]:
    """Variables that are cut alike share a set. `begun` gives the lengths that a resumed job has chosen."""
    dim, order = str(table.dim), _by_size(table)
    given = _given_cuts(table, dims, partition_size) if is_grid(partition_size) else {}
    if order and partition_size is not None and not is_grid(partition_size):
        if has_unknown_length(table.columns[order[0]]):
            raise ArgumentError("partition_size needs a source of known length; call compute_chunk_sizes().")
        given = {dim: even_lengths(len(table.columns[order[0]]), partition_size)}
    by_blocks = isinstance(partition_size, str)
    # Under "blocks" the lazy arrays each go their own way.
    followers = [table.columns[name] for name in order if not (by_blocks and is_lazy(table.columns[name]))]
    rows: _Lengths = [*given[dim]] if dim in given else _default_rows(followers, begun) if followers else []
    cuts = {}
    for name in order:
        array = table.columns[name]
        if by_blocks and is_lazy(array):
            own = {other: _blocks(array, axis) for axis, other in enumerate(dims[name], 1)}
            cuts[name] = dim, _default_rows([array], begun), _splits(dims[name], own)
        else:
            cuts[name] = dim, rows, _splits(dims[name], given)
    for name, array in table.statics.items():
        if is_large(table, name):
            cuts[name] = dims[name][0], *_static_cut(array, dims[name], given)
    keys = {
        name: (lead, tuple(lengths), repr(sorted(splits.items())))
        for name, (lead, lengths, splits) in cuts.items()
    }
    sets = {
        keys[name]: SetPlan(dim=lead, variables=[], lengths=lengths, splits=splits)
        for name, (lead, lengths, splits) in cuts.items()
    }
    for name in (*table.columns, *table.statics):
        if name in keys:
            sets[keys[name]].variables.append(name)
    return list(sets.values())


def warn_of_large_partitions(table: Table, sets: Sequence[SetPlan]) -> None:
    """A task holds a whole partition, so blocks that were sized to fit in memory no longer do."""
    for set_plan in sets:
        rows = max(filter(None, set_plan.lengths), default=0)
        for name in set_plan.variables:
            array = table.columns.get(name)
            if array is None or set_plan.splits or not is_lazy(array) or math.prod(array.numblocks[1:]) == 1:
                continue
            block = math.prod(map(max, array.chunks)) * array.dtype.itemsize
            partition = rows * math.prod(array.shape[1:]) * array.dtype.itemsize
            if partition > _LARGE_PARTITION_BYTES and partition >= _MANY_BLOCKS * block:
                warn(
                    f"The blocks of {name!r} are split on other axes than the rows, and are joined into "
                    f"partitions of {format_bytes(partition)}, {partition // block} times a block. One task "
                    f'must hold each. For one partition per block, pass partition_size="{BLOCKS}". Or '
                    "rechunk to fewer rows per block, or for an xarray object choose another dim=."
                )
                return
