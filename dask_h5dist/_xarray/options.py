"""The options of `open_dataset` and of the engine, and what each does to a catalogue."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from dask_h5dist._inputs.flags import read_flags
from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.names import free_name
from dask_h5dist._model.selection import as_key, expand_key, parse_index
from dask_h5dist._model.source import Source
from dask_h5dist._read.view import View
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.conventions import PhonyNames
from dask_h5dist.errors import ArgumentError, UnknownNameError


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Options:
    """The arguments that say what to open.

    A new option is a field here, a step in `apply_options`, and a keyword of the same name in the public
    functions that offer it.
    """

    name: str | None = None
    dim: str | None = None
    ids: Any = None
    extra_dims: Any = None
    rows: Any = None
    roi: Any = ()
    flags: bool = False
    fields: bool | None = False
    drop_variables: frozenset[str] = frozenset()
    unwritten: str = "raise"
    fillvalue: Any = None
    version: str | None = None
    phony: PhonyNames | None = None  # If given, axes without a name get netCDF's names instead of ours.
    one_array: bool = False  # Whether to keep a single data variable.
    decoders: Mapping[str, Any] = field(default_factory=dict)  # xarray's options for decoding.

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], **more: Any) -> Self:
        """Pick the options out of a public function's `locals()`."""
        given = {name: arguments[name] for name in cls.__dataclass_fields__ if name in arguments} | more
        if not isinstance(given["dim"], str | None):
            raise ArgumentError(f"dim={given['dim']!r:.80}; expected a string.")
        if (drop := given.pop("drop_variables", None)) is not None:
            given["drop_variables"] = frozenset([drop] if isinstance(drop, str) else drop)
        return cls(**given)


def apply_options(catalogue: Catalogue, options: Options, ids: xr.Variable | None) -> Catalogue:
    """`ids` are the values that `options.ids` stands for."""
    unsplit = catalogue
    if options.fields or (options.fields is None and len(catalogue.data) == 1 and not catalogue.is_dataset):
        catalogue = split_records(catalogue)
    if ids is not None:
        catalogue = _with_ids(catalogue, ids)
    if options.flags:
        catalogue = _with_flags(catalogue)
    catalogue = _with_unwritten_policy(catalogue, options)
    catalogue = catalogue.selected(_row_key(unsplit, options) | _roi_keys(catalogue, options.roi))
    return _with_dim_names(catalogue, options).without(options.drop_variables)


def _field_paths(dtype: DType, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if dtype.base.names is None:
        yield path
    for name in dtype.base.names or ():
        yield from _field_paths(dtype.base[name], (*path, name))


def split_records(catalogue: Catalogue) -> Catalogue:
    """Make a variable of each field of a record."""
    entries, attrs, alone = {}, dict(catalogue.attrs), len(catalogue.data) == 1
    taken = {*catalogue.entries, *catalogue.sizes}
    for name, entry in catalogue.entries.items():
        if entry.coord or entry.dtype.names is None:
            entries[name] = entry
            continue
        if alone:
            attrs |= entry.attrs
            taken.discard(name)
        for member in _field_paths(entry.dtype):
            own = free_name("/".join(member if alone else (name, *member)), taken)
            own_entry = replace(entry, member=member, attrs={} if alone else entry.attrs, encoding={})
            inner = [free_name(f"{own}_dim_{axis}", taken) for axis in range(own_entry.empty.ndim - 1)]
            entries[own] = replace(own_entry, dims=(*entry.dims, *inner))
            taken |= {own, *inner}
    return replace(catalogue, entries=entries, attrs=attrs)


def _row_dim(catalogue: Catalogue, option: str) -> tuple[str, int]:
    if catalogue.dim is None or catalogue.dim not in catalogue.sizes:
        raise ArgumentError(f"What is opened of {catalogue.where} has no rows for {option} to apply to.")
    return catalogue.dim, catalogue.sizes[catalogue.dim]


def _with_ids(catalogue: Catalogue, ids: xr.Variable) -> Catalogue:
    dim, rows = _row_dim(catalogue, "ids")
    if len(ids) != rows:
        raise ArgumentError(f"ids has {len(ids)} items; {catalogue.where} has {rows} rows.")
    labels = {dim: xr.Variable(dim, ids.data, ids.attrs)}
    return replace(catalogue.without(frozenset([dim])), labels=labels, indexed=catalogue.indexed | {dim})


def flagged_sources(catalogue: Catalogue) -> list[Source]:
    """Of the variables whose files have flags for the rows on axis 0, one for each set of files."""
    sources = (
        entry.view.source for entry in catalogue.entries.values() if entry.dims[:1] == (catalogue.dim,)
    )
    by_files = {tuple((piece.path, piece.spec.flags) for piece in each.pieces): each for each in sources}
    return [source for files, source in by_files.items() if any(flags for _, flags in files)]


def _with_flags(catalogue: Catalogue) -> Catalogue:
    dim, rows = _row_dim(catalogue, "flags")
    if rows and catalogue.flags is None:
        raise ArgumentError(f"{catalogue.where} has no flag for each row; open it without flags=True.")
    flags = read_flags(catalogue.flags) if catalogue.flags else np.array([], str)
    name = free_name("flags", {*catalogue.entries, *catalogue.sizes})
    return replace(catalogue, labels={**catalogue.labels, name: xr.Variable(dim, flags)})


def _stored_fill(entry: Entry, fill: Any) -> Any:
    return fill if fill is None or entry.coder is None else entry.coder.encode(np.asarray(fill))


def _with_unwritten_policy(catalogue: Catalogue, options: Options) -> Catalogue:
    fills = options.fillvalue
    if not isinstance(fills, Mapping):
        fills = {name: fills for name, entry in catalogue.data.items() if catalogue.dim in entry.dims}
    elif unknown := fills.keys() - catalogue.entries.keys():
        raise UnknownNameError(
            f"fillvalue names {sorted(unknown)}; expected some of {list(catalogue.entries)}."
        )
    # "drop" is applied once for all variables, by `_row_key`.
    unwritten = "raise" if options.unwritten == "drop" else options.unwritten
    entries = {
        name: replace(
            entry, view=View.of(entry.view.source, None, (), unwritten, _stored_fill(entry, fills.get(name)))
        )
        for name, entry in catalogue.entries.items()
    }
    return replace(catalogue, entries=entries)


def _index_key(key: Any, size: int, axis: int) -> Any:
    index, drops = parse_index(key, size, axis)
    return int(index[0]) if drops else as_key(index)


def _row_key(catalogue: Catalogue, options: Options) -> dict[str, Any]:
    if options.unwritten == "drop" and (sources := flagged_sources(catalogue)):
        key = options.rows
        for source in sources:
            selection = View.of(source, key, unwritten="drop").selection
            key = int(selection.indices[0][0]) if selection.dropped[0] else as_key(selection.indices[0])
        return {str(catalogue.dim): key}
    if options.rows is None or options.rows is Ellipsis:
        return {}
    dim, rows = _row_dim(catalogue, "rows")
    return {dim: _index_key(options.rows, rows, 0)}


def _other_dims(catalogue: Catalogue) -> list[str]:
    """What positions in `roi` and `extra_dims` stand for: the other axes of the variable that has most."""
    entries = list((catalogue.data or catalogue.entries).values())
    entries = [entry for entry in entries if catalogue.dim in entry.dims] or entries
    main = max(entries, key=lambda entry: len(entry.view_dims), default=None)
    return [dim for dim in main.view_dims if dim != catalogue.dim] if main else []


def _roi_keys(catalogue: Catalogue, roi: Any) -> dict[str, Any]:
    dims, sizes = _other_dims(catalogue), catalogue.sizes
    if isinstance(roi, Mapping):
        indexable = {dim for entry in catalogue.entries.values() for dim in entry.view_dims} - {catalogue.dim}
        known = [dim for dim in sizes if dim in indexable]
        if unknown := [dim for dim in roi if dim not in known]:
            raise UnknownNameError(f"roi names {unknown}; expected some of {known}.")
    else:
        roi = dict(zip(dims, expand_key(() if roi is None else roi, len(dims)), strict=True))
    return {dim: _index_key(key, sizes[dim], 1 + axis) for axis, (dim, key) in enumerate(roi.items())}


def _with_dim_names(catalogue: Catalogue, options: Options) -> Catalogue:
    extra, dims, sizes = options.extra_dims, _other_dims(catalogue), catalogue.sizes
    if extra is None:
        # Made-up names such as dim_1 are numbered again, for the axes that roi has left.
        made_up = not catalogue.names_axes and all(re.fullmatch(r"dim_\d+", dim) for dim in dims)
        alone = len(catalogue.data) == 1 and not catalogue.entries.keys() & dims
        renumber = made_up and alone and not _is_empty(options.roi)
        names = {dim: f"dim_{axis}" for axis, dim in enumerate(dims)} if renumber else {}
    elif isinstance(extra, Mapping):
        if unknown := [dim for dim in extra if dim not in sizes]:
            raise UnknownNameError(f"extra_dims renames {unknown}; expected some of {list(sizes)}.")
        names = dict(extra)
    else:
        extra = list(extra) if isinstance(extra, Iterable) and not isinstance(extra, str) else [extra]
        if len(extra) != len(dims):
            raise ArgumentError(f"extra_dims={extra!r}; expected a name for each of the axes {dims}.")
        names = dict(zip(dims, extra, strict=True))
    if options.dim is not None and catalogue.dim is not None:
        names[catalogue.dim] = options.dim
    final = [names.get(dim, dim) for dim in sizes]
    if not all(isinstance(dim, str) and dim for dim in final) or len(set(final)) < len(final):
        raise ArgumentError(f"The dimensions would be {final}; expected a different string for each.")
    for old, new in names.items():
        variable = None if new in names else catalogue.entries.get(new)
        if variable is None:
            continue
        is_ids = isinstance(options.ids, str) and options.ids.rpartition("/")[2] == new
        if variable.dims != (old,) or (not is_ids and old in {*catalogue.entries, *catalogue.labels}):
            raise ArgumentError(f"{catalogue.where} has a variable {new!r}; choose another name for {old!r}.")
        # A variable that lies along the dimension and takes its name is its coordinate.
        entries = {**catalogue.entries, new: replace(variable, coord=True)}
        catalogue = replace(catalogue, entries=entries, indexed=catalogue.indexed | {old})
        catalogue = catalogue.without(frozenset([new] if is_ids else []))
    return catalogue.renamed(names)


def _is_empty(roi: Any) -> bool:
    return roi is None or (isinstance(roi, tuple | Mapping) and not roi)
