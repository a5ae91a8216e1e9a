"""From the arrays of a source to the schema of its store."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask_h5dist._model.arguments import parse_count
from dask_h5dist._model.chunking import TARGET_BYTES, choose_chunks, fit_chunks, parse_chunks
from dask_h5dist._model.dtypes import DType, is_text
from dask_h5dist._model.manifest import check_partition_count
from dask_h5dist._model.names import check_name, free_name
from dask_h5dist._model.schema import Schema, Variable
from dask_h5dist._model.values import parse_fillvalue
from dask_h5dist.errors import ArgumentError

_PARTITION_BYTES = 32 << 20
_STRING_BYTES = 32  # A guess, for sizing only.


class Column(NamedTuple):
    """The type and shape of one array of a source, before chunks are chosen for it."""

    dtype: DType
    shape: tuple[int, ...]  # Without axis 0, unless static.
    dims: tuple[str, ...] | None = None

    @property
    def itemsize(self) -> int:
        return _STRING_BYTES if is_text(self.dtype) else self.dtype.itemsize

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
    return 1 << (max(1, _PARTITION_BYTES // max(1, row_bytes)).bit_length() - 1)


def _dimension_names(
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


def design_schema(
    columns: Mapping[str, Column],
    *,
    bounds: Sequence[int] | None,
    dim: str,
    compression: str | None,
    chunks: Any = None,
    ids: DType | None = None,
    statics: Mapping[str, Column] | None = None,
    fillvalue: Any = None,
) -> Schema:
    """`chunks` and `fillvalue` apply to every variable, or are mappings by name."""
    statics = statics or {}
    _check_tree([*columns, *statics], dim)
    dims = _dimension_names(columns, statics, dim)
    for option, given in (("chunks", chunks), ("fillvalue", fillvalue)):
        if isinstance(given, Mapping) and (unknown := set(given) - set(columns)):
            raise ArgumentError(f"{option} names {sorted(unknown)}; expected some of {list(columns)}.")
    variables = {}
    for name, column in columns.items():
        wanted = chunks.get(name) if isinstance(chunks, Mapping) else chunks
        if wanted is None or wanted is True:
            shape = choose_chunks(column.shape, column.itemsize, bounds)
        else:
            shape = parse_chunks(wanted, column.shape, column.itemsize, name)
        fill = parse_fillvalue(
            fillvalue.get(name) if isinstance(fillvalue, Mapping) else fillvalue, column.dtype
        )
        variables[name] = Variable(column.dtype, column.shape, dims[name], shape, fill)
    taken = {
        dim,
        *(name.split("/")[0] for name in dims),
        *(label for labels in dims.values() for label in labels),
    }
    return Schema(
        variables,
        dim,
        compression,
        free_name("flags", taken),
        None if ids is None else Variable(ids, (), (), (max(1, TARGET_BYTES // Column(ids, ()).itemsize),)),
        {
            name: Variable(c.dtype, c.shape, dims[name], fit_chunks(c.shape, c.itemsize))
            for name, c in statics.items()
        },
        auto_chunks=chunks is None or chunks is True,
    )
