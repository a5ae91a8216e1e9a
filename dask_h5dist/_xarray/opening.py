"""From a path and the caller's options to a catalogue."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._format.dtypes import Array, DType
from dask_h5dist._format.master import Master
from dask_h5dist._format.names import free_name
from dask_h5dist._format.selection import as_key, expand_key, parse_index
from dask_h5dist._format.values import plain_array
from dask_h5dist._graphs.view import View
from dask_h5dist._storage.inputs import list_inputs
from dask_h5dist._storage.reader import piece_flags
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.conventions import PhonyNames
from dask_h5dist._xarray.joining import joined
from dask_h5dist._xarray.ordinary import file_catalogue
from dask_h5dist._xarray.stores import DecodeAttrs, store_catalogue
from dask_h5dist.errors import ArgumentError, UnknownNameError


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Options:
    """The arguments of `open_dataset`."""

    decode_attrs: DecodeAttrs
    name: str | None = None
    dim: str | None = None
    ids: Any = None
    extra_dims: Any = None
    rows: Any = None
    roi: Any = ()
    flags: bool = False
    fields: bool | None = False
    drop_variables: str | Iterable[str] | None = None
    unwritten: str = "raise"
    fillvalue: Any = None
    phony: PhonyNames | None = None
    one_array: bool = False  # Whether to keep a single data variable.


def open_catalogue(path: Any, options: Options) -> Catalogue:
    for what, value in (("name", options.name), ("dim", options.dim)):
        if value is not None and not isinstance(value, str):
            raise ArgumentError(f"{what}={value!r:.80}; expected a string.")
    drop = options.drop_variables
    dropped = frozenset([drop] if isinstance(drop, str) else () if drop is None else drop)
    ids = _given_ids(path, options)
    catalogue = _describe(path, options, dropped, None if ids is None else len(ids))
    if options.one_array:
        catalogue = _one_array(catalogue, options)
    whole = catalogue
    if options.fields or (options.fields is None and len(catalogue.data) == 1 and not catalogue.is_dataset):
        catalogue = _split_records(catalogue)
    if ids is not None:
        catalogue = _with_ids(catalogue, ids)
    if options.flags:
        catalogue = _with_flags(catalogue)
    catalogue = _allowing(catalogue, options)
    catalogue = catalogue.selected(_row_key(whole, options) | _roi_keys(catalogue, options.roi))
    return _renamed(catalogue, options).without(dropped)


def _describe(path: Any, options: Options, dropped: frozenset[str], rows: int | None) -> Catalogue:
    inputs, catalogues = list_inputs(path), []
    for item in inputs:
        if isinstance(item, Master):
            catalogue = store_catalogue(item, options.name, options.decode_attrs).without(dropped)
        else:
            phony, hint = (options.phony, rows) if len(inputs) == 1 else (None, None)
            catalogue = file_catalogue(item, options.name, dropped, phony, hint)
            if catalogue.is_netcdf and options.dim in catalogue.sizes:
                catalogue = replace(catalogue, dim=options.dim)
        catalogues.append(catalogue)
    return joined(catalogues)


def _given_ids(path: Any, options: Options) -> xr.Variable | None:
    ids, attrs = options.ids, {}
    if ids is None:
        return None
    if isinstance(ids, str):
        entry = _id_entry(path, options)
        entry = replace(entry, view=View.of(entry.view.source, unwritten=_reading(options.unwritten)))
        ids, attrs = entry.pick(entry.view.read()), dict(entry.attrs)
    values = plain_array(ids, "ids")
    if values.ndim != 1:
        raise ArgumentError(f"ids has shape {values.shape}; expected one ID per row.")
    return xr.Variable("ids", values, attrs)


def _id_entry(path: Any, options: Options) -> Entry:
    """`ids` names a dataset by its path, a dataset beside those being opened, or a field of a record."""
    name, base = options.ids, (options.name or "").strip("/")
    for place in dict.fromkeys([name, f"{base}/{name}", f"{base.rpartition('/')[0]}/{name}"]):
        try:
            found = _describe(path, replace(options, name=place), frozenset(), None)
        except UnknownNameError:
            continue
        own = place.strip("/") if found.is_store else next(iter(found.array_name), None)
        if own in found.entries:
            return found.entries[own]
    entries = _split_records(_describe(path, options, frozenset(), None)).entries
    if name not in entries:
        raise UnknownNameError(f"ids={name!r} names no dataset or field in {path}; see `h5dist info`.")
    return entries[name]


def _one_array(catalogue: Catalogue, options: Options) -> Catalogue:
    asked = (options.name or "").strip("/")
    names = [asked] if catalogue.is_store and asked in catalogue.entries else list(catalogue.array_name)
    names = [name for name in names if name in catalogue.entries] or list(catalogue.data)
    if len(names) > 1 and isinstance(options.ids, str):
        names = [name for name in names if name != options.ids.strip("/")]
    if len(names) != 1:
        raise ArgumentError(
            f"{catalogue.where} holds the variables {names}; choose one by its name, or use open_dataset."
        )
    alias = catalogue.array_name.get(names[0], names[0])
    return replace(catalogue.about(names), array_name={names[0]: alias})


def _leaves(dtype: DType, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    if dtype.base.names is None:
        yield path
    for name in dtype.base.names or ():
        yield from _leaves(dtype.base[name], (*path, name))


def _split_records(catalogue: Catalogue) -> Catalogue:
    entries, attrs, alone = {}, dict(catalogue.attrs), len(catalogue.data) == 1
    taken = {*catalogue.entries, *catalogue.sizes}
    for name, entry in catalogue.entries.items():
        if entry.coord or entry.dtype.names is None:
            entries[name] = entry
            continue
        if alone:
            attrs |= entry.attrs
            taken.discard(name)
        for member in _leaves(entry.dtype):
            own = free_name("/".join(member if alone else (name, *member)), taken)
            field = replace(entry, member=member, attrs={} if alone else entry.attrs, encoding={})
            inner = [free_name(f"{own}_dim_{axis}", taken) for axis in range(field.empty.ndim - 1)]
            entries[own] = replace(field, dims=(*entry.dims, *inner))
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


def _flagged(catalogue: Catalogue) -> Entry | None:
    """A variable whose files have flags for its rows."""
    for entry in catalogue.entries.values():
        source = entry.view.source
        if (
            entry.dims[:1] == (catalogue.dim,)
            and source.pieces
            and all(p.contract.flags for p in source.pieces)
        ):
            return entry
    return None


def _with_flags(catalogue: Catalogue) -> Catalogue:
    dim, rows = _row_dim(catalogue, "flags")
    entry = _flagged(catalogue)
    parts: list[Any] = [piece_flags(piece) for piece in entry.view.source.pieces] if entry else []
    flags: Array = np.concatenate([np.array([], str), *parts])
    if len(flags) != rows:
        raise ArgumentError(f"{catalogue.where} has no flag for each row; open it without flags=True.")
    name = free_name("flags", {*catalogue.entries, *catalogue.sizes})
    return replace(catalogue, labels={**catalogue.labels, name: xr.Variable(dim, flags)})


def _reading(unwritten: str) -> str:
    """Rows are dropped once for all variables, so what is read before that must let them pass."""
    return "allow" if unwritten == "drop" else unwritten


def _allowing(catalogue: Catalogue, options: Options) -> Catalogue:
    fills = options.fillvalue
    if not isinstance(fills, Mapping):
        fills = {name: fills for name, entry in catalogue.data.items() if catalogue.dim in entry.dims}
    elif strangers := fills.keys() - catalogue.entries.keys():
        raise UnknownNameError(
            f"fillvalue names {sorted(strangers)}; expected some of {list(catalogue.entries)}."
        )
    unwritten = "raise" if options.unwritten == "drop" else options.unwritten
    entries = {
        name: replace(entry, view=View.of(entry.view.source, None, (), unwritten, fills.get(name)))
        for name, entry in catalogue.entries.items()
    }
    return replace(catalogue, entries=entries)


def _key(key: Any, size: int, axis: int) -> Any:
    index, drops = parse_index(key, size, axis)
    return int(index[0]) if drops else as_key(index)


def _row_key(catalogue: Catalogue, options: Options) -> dict[str, Any]:
    if options.unwritten == "drop" and (entry := _flagged(catalogue)):
        selection = View.of(entry.view.source, options.rows, unwritten="drop").selection
        index = selection.indices[0]
        return {entry.dims[0]: int(index[0]) if selection.dropped[0] else as_key(index)}
    if options.rows is None or options.rows is Ellipsis:
        return {}
    dim, rows = _row_dim(catalogue, "rows")
    return {dim: _key(options.rows, rows, 0)}


def _other_dims(catalogue: Catalogue) -> list[str]:
    """What positions in `roi` and `extra_dims` stand for: the other axes of the variable that has most."""
    entries = list((catalogue.data or catalogue.entries).values())
    entries = [entry for entry in entries if catalogue.dim in entry.dims] or entries
    main = max(entries, key=lambda entry: len(entry.view_dims), default=None)
    return [dim for dim in main.view_dims if dim != catalogue.dim] if main else []


def _roi_keys(catalogue: Catalogue, roi: Any) -> dict[str, Any]:
    dims, sizes = _other_dims(catalogue), catalogue.sizes
    if isinstance(roi, Mapping):
        known = [
            d
            for d in sizes
            if d != catalogue.dim and any(d in e.view_dims for e in catalogue.entries.values())
        ]
        if strangers := [dim for dim in roi if dim not in known]:
            raise UnknownNameError(f"roi names {strangers}; expected some of {known}.")
    else:
        roi = dict(zip(dims, expand_key(() if roi is None else roi, len(dims)), strict=True))
    return {dim: _key(key, sizes[dim], 1 + axis) for axis, (dim, key) in enumerate(roi.items())}


def _renamed(catalogue: Catalogue, options: Options) -> Catalogue:
    extra, dims, sizes = options.extra_dims, _other_dims(catalogue), catalogue.sizes
    if extra is None:
        # Our own names count the axes that roi has left.
        ours = len(catalogue.data) == 1 and not catalogue.is_dataset and not catalogue.entries.keys() & dims
        ours = ours and all(re.fullmatch(r"dim_\d+", dim) for dim in dims) and not _is_empty(options.roi)
        names = {dim: f"dim_{axis}" for axis, dim in enumerate(dims)} if ours else {}
    elif isinstance(extra, Mapping):
        if strangers := [dim for dim in extra if dim not in sizes]:
            raise UnknownNameError(f"extra_dims renames {strangers}; expected some of {list(sizes)}.")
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
        namesake = None if new in names else catalogue.entries.get(new)
        if namesake is None:
            continue
        is_ids = isinstance(options.ids, str) and options.ids.rpartition("/")[2] == new
        if namesake.dims != (old,) or (not is_ids and old in {*catalogue.entries, *catalogue.labels}):
            raise ArgumentError(f"{catalogue.where} has a variable {new!r}; choose another name for {old!r}.")
        # A variable that lies along the dimension and takes its name is its coordinate.
        entries = {**catalogue.entries, new: replace(namesake, coord=True)}
        catalogue = replace(catalogue, entries=entries, indexed=catalogue.indexed | {old})
        catalogue = catalogue.without(frozenset([new] if is_ids else []))
    return catalogue.renamed(names)


def _is_empty(roi: Any) -> bool:
    return roi is None or (isinstance(roi, tuple | Mapping) and not roi)
