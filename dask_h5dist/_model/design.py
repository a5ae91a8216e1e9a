"""From the arrays of a source to the schema of its store."""

import math
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dask_h5dist._model.arguments import parse_count
from dask_h5dist._model.chunking import (
    TARGET_BYTES,
    choose_chunks,
    choose_grid_chunks,
    fit_chunks,
    parse_chunks,
)
from dask_h5dist._model.dtypes import DType, varies_in_length
from dask_h5dist._model.encoding import Preferences
from dask_h5dist._model.grid import bounds_of
from dask_h5dist._model.manifest import Group, check_partition_count
from dask_h5dist._model.names import DEFAULT_DIM, check_name, free_name
from dask_h5dist._model.plan import SetPlan
from dask_h5dist._model.schema import Schema, Variable
from dask_h5dist._model.source import to_front
from dask_h5dist._model.values import parse_fillvalue
from dask_h5dist.errors import ArgumentError

PARTITION_BYTES = 32 << 20
_STRING_BYTES = 32  # A guess, for sizing only.


class Column(NamedTuple):
    """The type and shape of one array of a source, before chunks are chosen for it."""

    dtype: DType
    shape: tuple[int, ...]  # Without the rows, unless static.
    dims: tuple[str, ...] | None = None
    axis: int = 0  # Where the rows are to be in the files.

    @property
    def itemsize(self) -> int:
        return _STRING_BYTES if varies_in_length(self.dtype) else self.dtype.itemsize

    @property
    def row_bytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


def even_lengths(rows: int, partition_size: Any) -> list[int]:
    size = parse_count(partition_size, "partition_size", 1)
    check_partition_count(-(-rows // size))
    return [min(size, rows - start) for start in range(0, rows, size)]


def default_partition_size(row_bytes: int) -> int:
    """Rows for about 32 MiB. It is the same on every machine, so that any of them can resume the job."""
    # A power of two has divisors of every size, so chunks of any variable can divide it.
    return 1 << (max(1, PARTITION_BYTES // max(1, row_bytes)).bit_length() - 1)


def dimension_names(
    columns: Mapping[str, Column], statics: Mapping[str, Column], dim: str
) -> dict[str, tuple[str, ...]]:
    every = {**columns, **statics}
    nodes = {name.split("/")[0] for name in every}
    sizes: dict[str, int] = {}
    for name, column in every.items():
        if column.dims is not None and len(column.dims) != len(column.shape):
            raise ArgumentError(f"{name!r} has the dimensions {column.dims}, for axes of {column.shape}.")
        for label, size in zip(column.dims or (), column.shape, strict=False):
            check_name(label, f"A dimension of {name!r}", nested=False)
            is_scale = label in statics and statics[label].dims == (label,)
            if label == dim or (label in nodes and not is_scale) or sizes.setdefault(label, size) != size:
                raise ArgumentError(
                    f"The dimension {label!r} of {name!r} clashes with another name or length."
                )
    named = {}
    for name, column in every.items():
        labels = []
        if column.dims is not None:
            named[name] = tuple(column.dims)
            continue
        for axis, size in enumerate(column.shape):
            label = f"dim_{axis}"
            if label in nodes or label == dim or sizes.setdefault(label, size) != size:
                label = free_name(f"{name.replace('/', '_')}_{label}", {*nodes, *sizes, dim})
                sizes[label] = size
            labels.append(label)
        named[name] = tuple(labels)
    return named


def _check_tree(names: Sequence[str], dim: str) -> None:
    groups = {"/".join(name.split("/")[:depth]) for name in names for depth in range(1, name.count("/") + 1)}
    if clash := groups.intersection([*names, dim]):
        raise ArgumentError(
            f"{min(clash)!r} names both a group of variables and a variable or dim; rename one."
        )


def check_schema(schema: Schema) -> None:
    """Refuse names and dimensions that cannot be in one HDF5 group together."""
    columns, statics = (
        {name: Column(v.dtype, v.shape, v.dims) for name, v in own.items()}
        for own in (schema.variables, schema.statics)
    )
    if schema.dim in columns or schema.dim in statics:
        raise ArgumentError(
            f"A variable is called {schema.dim!r}, like the dimension of the rows; rename it."
        )
    _check_tree([*columns, *statics], schema.dim)
    dimension_names(columns, statics, schema.dim)


def names_in(schema: Schema) -> set[str]:
    """The names that a schema takes in its own HDF5 group, but for that of the flags."""
    every = {**schema.variables, **schema.statics}
    return {schema.dim, *(name.split("/")[0] for name in every), *(d for v in every.values() for d in v.dims)}


def _beside(group: Group, path: str, children: set[str]) -> Group:
    """A group in which the names that we made up give way to those of the groups below it."""
    schema = group.schema
    taken = names_in(schema) | children
    is_made_up = not group.has_rows or (
        schema.dim.rstrip("_") == DEFAULT_DIM and not (schema.ids or group.extra)
    )
    dim = free_name(schema.dim, taken) if is_made_up and schema.dim in children else schema.dim
    flags = free_name(schema.flags, taken | {dim})
    if (dim, flags) != (schema.dim, schema.flags):
        sets = [replace(each, dim=dim) if each.dim == schema.dim else each for each in group.sets]
        group = replace(group, schema=replace(schema, dim=dim, flags=flags), sets=sets)
    if clash := children & names_in(group.schema):
        name = min(clash)
        remedy = "choose another dim= or group=" if name == dim else "rename one"
        raise ArgumentError(
            f"{posixpath.join(path, name)!r} would name both a group and a variable, a dimension or the "
            f"start of a variable's name in the group above it; {remedy}."
        )
    return group


def fit_groups(groups: Mapping[str, Group]) -> dict[str, Group]:
    """The groups of a store, once none has the name of something else in its parent.

    Raises if that cannot be.
    """
    children: dict[str, set[str]] = {}
    for parent, name in map(posixpath.split, filter(None, groups)):
        children.setdefault(parent, set()).add(name)
    return {
        path: _beside(group, path, children[path]) if path in children else group
        for path, group in groups.items()
    }


def _row_chunks(name: str, variable: Variable, itemsize: int, own: SetPlan, wanted: Any) -> tuple[int, ...]:
    if wanted is not None and wanted is not True:
        is_whole = isinstance(wanted, Sequence) and len(wanted) == len(variable.shape) + 1
        rows, *others = parse_chunks(
            to_front(wanted, variable.axis) if is_whole else wanted, variable.shape, itemsize, name
        )
        return variable.with_lead(rows, others)
    bounds = None if own.known is None else bounds_of(own.known)
    if not own.splits and not variable.axis:
        return choose_chunks(variable.shape, itemsize, bounds)
    edges = [own.splits.get(dim, [0, size]) for dim, size in zip(variable.dims, variable.shape, strict=True)]
    return choose_grid_chunks(
        variable.with_lead(bounds if bounds and bounds[-1] else [0, TARGET_BYTES], edges), itemsize
    )


def _static_chunks(column: Column, dims: tuple[str, ...], own: SetPlan | None) -> tuple[int, ...]:
    if own is None:
        return fit_chunks(column.shape, column.itemsize)
    others = [own.splits.get(dim, [0, size]) for dim, size in zip(dims[1:], column.shape[1:], strict=True)]
    return choose_grid_chunks([bounds_of(own.known or []), *others], column.itemsize)


def _as_preferred(variable: Variable, wanted: Preferences, name: str, *, has_rows: bool) -> Variable:
    """Chunks are cut to the array, but not to the rows, which may grow."""
    fill = wanted.fill if variable.fillvalue is None and wanted.fill is not None else variable.fillvalue
    fits = fill is None or fill.dtype == variable.dtype
    variable = replace(variable, compressor=wanted.compressor, fillvalue=fill if fits else None)
    if not wanted.chunks:
        return variable
    rows, others = wanted.chunks[:has_rows], wanted.chunks[has_rows:]
    others = tuple(min(size, max(1, length)) for size, length in zip(others, variable.shape, strict=True))
    parse_chunks((*(rows or (1,)), *others), variable.shape, Column(variable.file_dtype, ()).itemsize, name)
    return replace(variable, chunks=variable.with_lead(rows[0], others) if rows else others)


def design_schema(
    columns: Mapping[str, Column],
    *,
    sets: Sequence[SetPlan],
    dim: str,
    compression: str | None,
    chunks: Any = None,
    ids: DType | None = None,
    statics: Mapping[str, Column] | None = None,
    fillvalue: Any = None,
    preferences: Mapping[str, Preferences] | None = None,
) -> Schema:
    """`chunks` and `fillvalue` apply to every variable that has rows, or are mappings by name.

    They go before the `preferences`.
    """
    statics = statics or {}
    _check_tree([*columns, *statics], dim)
    dims = dimension_names(columns, statics, dim)
    set_of = {name: set_plan for set_plan in sets for name in set_plan.variables}
    for option, given in (("chunks", chunks), ("fillvalue", fillvalue)):
        if isinstance(given, Mapping) and (unknown := set(given) - set(columns)):
            raise ArgumentError(f"{option} names {sorted(unknown)}; expected some of {list(columns)}.")
    variables = {}
    for name, column in columns.items():
        wanted, fill = (
            given.get(name) if isinstance(given, Mapping) else given for given in (chunks, fillvalue)
        )
        width = (preferences or {}).get(name, Preferences()).text_width
        assert not isinstance(width, str)
        fill = parse_fillvalue(fill, column.dtype)
        variable = Variable(column.dtype, column.shape, dims[name], (), fill, column.axis, text_width=width)
        variables[name] = replace(
            variable, chunks=_row_chunks(name, variable, width or column.itemsize, set_of[name], wanted)
        )
    schema = Schema(
        variables,
        dim,
        compression,
        ids=None
        if ids is None
        else Variable(ids, (), (), (max(1, TARGET_BYTES // Column(ids, ()).itemsize),)),
        statics={
            name: Variable(c.dtype, c.shape, dims[name], _static_chunks(c, dims[name], set_of.get(name)))
            for name, c in statics.items()
        },
        auto_chunks=chunks is None or chunks is True,
    )
    preferred = {}
    for name, own in (preferences or {}).items():
        is_decided = name in columns and (
            name in chunks if isinstance(chunks, Mapping) else chunks is not None
        )
        own = own._replace(chunks=None) if is_decided else own
        preferred[name] = _as_preferred(schema.arrays[name], own, name, has_rows=name not in statics)
        if own.chunks and name in columns:
            schema = replace(schema, auto_chunks=False)
    return replace(schema.with_arrays(preferred), flags=free_name("flags", names_in(schema)))
