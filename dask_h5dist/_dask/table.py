"""A source as named, checked columns: what adaptors hand to the store graph."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import dask.array as da
import numpy as np

from dask_h5dist._dask.compat import is_from_memory, meta_of
from dask_h5dist._dask.run import run
from dask_h5dist._model.dtypes import Array, DType, check_dtype, declared_dtype, ragged_base, varies_in_length
from dask_h5dist._model.encoding import Preferences
from dask_h5dist._model.foreign_arrays import (
    check_mapping,
    check_mask,
    check_room,
    declared_shape,
    has_labels,
    is_a,
    is_xarray,
    refusal,
)
from dask_h5dist._model.names import DEFAULT_DIM, MAX_NAME_DEPTH, check_name
from dask_h5dist._model.nesting import Survey, shown
from dask_h5dist._model.values import (
    check_width,
    encode_text,
    longest_text,
    parse_flags,
    plain_array,
    text_dtype,
)
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError, UnsupportedError

_MASTER_BYTES = 4 << 20  # A static variable up to this size lies in the master.
_MAX_AXES = 32  # HDF5's limit.


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """Everything a store is made from. Arrays may be Dask's or NumPy's."""

    columns: Mapping[str, Any]  # Row-aligned on axis 0.
    ids: Any = None
    dim: str | None = None
    _: KW_ONLY
    flags: Any = None  # A word per row; by default all are written.
    statics: Mapping[str, Any] = field(default_factory=dict)  # Without the row axis.
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Axis names, but for the row axis.
    axes: Mapping[str, int] = field(default_factory=dict)  # Where the source had the row axis, if not first.
    keeps_axes: bool = False  # Whether the files have the rows there even without a grid.
    attrs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By owner; ROOT is the store.
    extra: Mapping[str, Any] = field(default_factory=dict)  # JSON for the adaptor to read back.
    preferences: Mapping[str, Preferences] = field(default_factory=dict)  # By array; the IDs go by `dim`.
    unlimited: tuple[str, ...] = ()


def is_lazy(array: Any) -> bool:
    return isinstance(array, da.Array)


def bare(array: Any) -> Any:
    """The data of an xarray variable, as lazy as it is; any other value itself."""
    return array.data if is_xarray(array) else array


def has_unknown_length(array: Any) -> bool:
    return is_lazy(array) and array.ndim > 0 and bool(np.isnan(array.shape[0]))


def is_large(table: Table, name: str) -> bool:
    """Whether a static variable gets partitions. The labels of a dimension never do."""
    array = bare(table.statics[name])
    is_array = is_lazy(array) or isinstance(array, np.ndarray)
    return is_array and array.ndim > 0 and array.nbytes > _MASTER_BYTES and table.dims.get(name) != (name,)


def _as_dicts(tree: Mapping[Any, Any], prefix: str, copies: dict[Any, Any]) -> dict[str, Any]:
    """Nested mappings as dicts. Each is read once, however many others hold it."""
    identity = tree if is_a(tree, "h5py.Group") else id(tree)  # h5py makes a new object for every link.
    if identity in copies:
        return copies[identity][1]  # type: ignore[no-any-return]
    what = f"The mapping at {prefix!r:.80}" if prefix else "The mapping"
    if prefix.count("/") >= MAX_NAME_DEPTH:
        raise ArgumentError(f"{what} nests over {MAX_NAME_DEPTH} deep.")
    check_mapping(tree, what)
    if prefix and is_a(tree, "xarray.Dataset"):
        _check_nested_dataset(tree, what)
    copy = {}
    for name, value in tree.items():
        if not isinstance(name, str):
            raise ArgumentError(f"A variable is called {shown(name)}; expected a string.")
        is_branch = isinstance(value, Mapping) and len(value) > 0
        copy[name] = _as_dicts(value, f"{prefix}{name}/", copies) if is_branch else value
    copies[identity] = tree, copy  # With the mapping itself, so that its identity is not reused.
    return copy


def _check_nested_dataset(dataset: Any, what: str) -> None:
    attached = {name for array in dataset.values() for name in array.coords}
    if dataset.attrs or attached != set(dataset.coords):
        raise refusal(dataset, what, "whose own attributes or coordinates would be lost; store it on its own")


def _paths(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict) and value:
            yield from _paths(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def flatten(tree: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, named by their paths."""
    dicts = _as_dicts(tree, "", {})
    Survey(dicts, lambda node: node.values() if isinstance(node, dict) else None).check("The mapping")
    return _paths(dicts, "")


def by_path(leaves: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Both ``{"a": {"b": x}}`` and ``{"a/b": y}`` give the path "a/b", and neither may hide the other."""
    found: dict[str, Any] = {}
    for name, value in leaves:
        if name in found:
            raise ArgumentError(f"Two variables have the same path, {name!r}; rename one.")
        found[name] = value
    return found


def check_ids_length(ids: Any, lengths: Collection[int]) -> None:
    """Refuse IDs whose length is none of these, before they are computed or read."""
    shape = declared_shape(ids)
    if shape is not None and len(shape) != 1:
        raise ArgumentError(f"ids has shape {shape}; expected one ID per row.")
    if shape is not None and lengths and shape[0] not in lengths:
        raise ArgumentError(
            f"The lengths differ: ids has shape {shape}, and the source has "
            f"{' or '.join(map(str, sorted(set(lengths))))} rows; expected one ID per row."
        )


def _masked_cells(block: Any) -> Array:
    found = np.ascontiguousarray(np.ma.getmaskarray(block)).view(bool).any()
    return np.full((1,) * block.ndim, found)


def _checked_lazy(array: Any, what: str, scheduler: Any) -> tuple[Any, DType]:
    if not isinstance(meta_of(array), np.ndarray | np.generic):
        raise UnsupportedError(
            f"{what} has blocks of type {type(meta_of(array)).__name__}; expected NumPy arrays."
        )
    if np.isnan(array.shape[1:]).any():
        raise ArgumentError(
            f"{what} has shape {array.shape}, unknown past axis 0; call compute_chunk_sizes()."
        )
    check_dtype(array.dtype, what)
    if isinstance(meta_of(array), np.ma.MaskedArray):
        # Worth an extra pass: otherwise the refusal could come days into the job.
        ones = tuple((1,) * count for count in array.numblocks)
        found = array.map_blocks(_masked_cells, chunks=ones, meta=np.empty((0,) * array.ndim, bool)).any()
        if run(found, "check", progress=False, scheduler=scheduler):
            check_mask(True, what)
    if array.dtype.kind == "O" and is_from_memory(array):
        values = array.compute(scheduler="sync")
        # Joining the blocks drops the type that a ragged array declares.
        is_declared = array.ndim and ragged_base(array.dtype) is not None
        return array, _checked_eager(values.view(array.dtype) if is_declared else values, what)[1]
    return array, declared_dtype(array.dtype)


def _checked_eager(array: Any, what: str) -> tuple[Array, DType]:
    values = plain_array(array, what)
    check_dtype(values.dtype, what)
    dtype = text_dtype(values)
    if varies_in_length(dtype):
        encode_text(values, dtype, what)
    return values, dtype


def checked_array(array: Any, what: str, scheduler: Any = None) -> tuple[Any, DType]:
    """A Dask or NumPy array that can be stored, and the type to store it as."""
    if has_labels(array):
        warn(
            f"{what} is a {type(array).__name__}, of which one dataset keeps only the values. "
            "h5d.store() keeps its labels and attributes; pass the bare array to do without them."
        )
    array, dtype = _checked_values(array, what, scheduler)
    if ragged_base(dtype) is not None:
        raise UnsupportedError(f"{what} is ragged; write it with h5d.store(), and merge that for one file.")
    return array, dtype


def _checked_values(array: Any, what: str, scheduler: Any) -> tuple[Any, DType]:
    array = bare(array)
    array, dtype = _checked_lazy(array, what, scheduler) if is_lazy(array) else _checked_eager(array, what)
    if array.ndim > _MAX_AXES:
        raise UnsupportedError(f"{what} has {array.ndim} axes; HDF5 holds at most {_MAX_AXES}.")
    if not array.ndim and ragged_base(dtype) is not None:
        raise UnsupportedError(f"{what} is one cell of a ragged array; pass the array that it holds.")
    return array, dtype


def checked(table: Table, scheduler: Any) -> tuple[Table, dict[str, DType]]:
    """The table with real arrays of equal length, and the type of each. The IDs go by the name of `dim`."""
    if not table.columns and table.flags is not None:
        raise ArgumentError("The source has no variable with rows, so it can have no flags.")
    dim = check_name(DEFAULT_DIM if table.dim is None else table.dim, "dim", nested=False)
    dtypes: dict[str, DType] = {}

    def check(name: str, array: Any, what: str, *, eager: bool) -> Any:
        if name in dtypes:
            raise ArgumentError(f"{name!r} names two things, of the variables and dim; rename one.")
        if eager and is_lazy(array):
            check_room(array, what)
            array = run(array, "prepare", progress=False, scheduler=scheduler)
        array, dtypes[name] = _checked_values(array, what, scheduler)
        return array

    columns = {
        n: check(check_name(n, "A variable"), a, repr(n), eager=False) for n, a in table.columns.items()
    }
    statics = {
        n: check(check_name(n, "A variable"), a, repr(n), eager=not is_large(table, n))
        for n, a in table.statics.items()
    }
    scalars = [name for name, array in columns.items() if not array.ndim]
    if len(scalars) < len(columns) or (table.ids is None and table.flags is None):
        for name in scalars:
            del dtypes[name]
            statics[name] = check(name, columns.pop(name), repr(name), eager=True)
    aligned = {repr(name): array for name, array in columns.items()}
    ids, flags = bare(table.ids), table.flags
    if ids is not None:
        check_ids_length(ids, [len(a) for a in columns.values() if a.ndim and not has_unknown_length(a)])
        ids = aligned["ids"] = check(dim, ids, "ids", eager=not (columns and has_unknown_length(ids)))
        if ids.ndim != 1:
            raise ArgumentError(f"ids has shape {ids.shape}; expected one ID per row.")
        if ragged_base(dtypes[dim]) is not None:
            raise UnsupportedError("ids is ragged; expected one number, time or string per row.")
    elif dim in dtypes:
        raise ArgumentError(
            f"A variable is called {dim!r}, like axis 0; pass it as ids, or choose another dim."
        )
    if is_lazy(flags):
        if flags.ndim > 1:
            raise ArgumentError(f"flags has shape {flags.shape}; expected one string for each row.")
        aligned["flags"] = flags
    rows = _common_length(aligned) if aligned else 0
    if flags is not None and not is_lazy(flags):
        if rows is None:
            raise ArgumentError("The source's length is unknown, so its flags must be a Dask array like it.")
        flags = parse_flags(flags, rows)
    table = replace(table, columns=columns, statics=statics, ids=ids, dim=dim, flags=flags)
    preferences = {
        name: own._replace(text_width=_text_width(table, name, dtypes[name], scheduler))
        if own.text_width
        else own
        for name, own in table.preferences.items()
    }
    return replace(table, preferences=preferences), dtypes


def _longest_in_block(dtype: DType, what: str, block: Array) -> Array:
    return np.full((1,) * block.ndim, longest_text(block, dtype, what))


def _text_width(table: Table, name: str, dtype: DType, scheduler: Any) -> int:
    """The width that a variable's encoding asks for. "auto" costs a lazy array an extra pass."""
    array, width, what = table.columns.get(name), table.preferences[name].text_width, repr(name)
    if array is None or not varies_in_length(dtype) or ragged_base(dtype) is not None:
        raise ArgumentError(
            f"{what} has a text_width, which is only for a variable of strings that has rows."
        )
    if not is_lazy(array):
        longest = longest_text(array, dtype, what)
    elif isinstance(width, int):
        return width
    else:
        ones, meta = tuple((1,) * count for count in array.numblocks), np.empty((0,) * array.ndim, int)
        lengths = array.map_blocks(partial(_longest_in_block, dtype, what), chunks=ones, meta=meta)
        longest = int(run(lengths.max(), "check", progress=False, scheduler=scheduler))
    width = width if isinstance(width, int) else max(1, longest)
    check_width(longest, width, what)
    return width


def _common_length(aligned: Mapping[str, Any]) -> int | None:
    for what, array in aligned.items():
        if not array.ndim:
            raise ArgumentError(f"{what} has no axes; expected an array whose axis 0 is the rows.")
    unknown = {what: array.numblocks[0] for what, array in aligned.items() if has_unknown_length(array)}
    if not unknown:
        lengths = {what: len(array) for what, array in aligned.items()}
        if len(set(lengths.values())) > 1:
            raise ArgumentError(f"The lengths differ: {lengths}; expected the same number of rows in each.")
        return int(next(iter(lengths.values())))
    # IDs held in memory can wait until the rows have been counted.
    known = [what for what in aligned if what not in unknown and what != "ids"]
    if known or len(set(unknown.values())) > 1:
        raise ArgumentError(
            f"The rows of {list(aligned)} cannot be matched: the length of {list(unknown)} is unknown; "
            "select them all with the same mask, or call compute_chunk_sizes()."
        )
    return None
