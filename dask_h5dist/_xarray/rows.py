"""The options that concern the rows: IDs, flags, selection, and what is unwritten."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.names import free_name
from dask_h5dist._model.selection import as_key, parse_index
from dask_h5dist._read.reader import piece_flags
from dask_h5dist._read.view import View
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.options import Options
from dask_h5dist.errors import ArgumentError, UnknownNameError


def _row_dim(catalogue: Catalogue, option: str) -> tuple[str, int]:
    if catalogue.dim is None or catalogue.dim not in catalogue.sizes:
        raise ArgumentError(f"What is opened of {catalogue.where} has no rows for {option} to apply to.")
    return catalogue.dim, catalogue.sizes[catalogue.dim]


def with_ids(catalogue: Catalogue, ids: xr.Variable) -> Catalogue:
    dim, rows = _row_dim(catalogue, "ids")
    if len(ids) != rows:
        raise ArgumentError(f"ids has {len(ids)} items; {catalogue.where} has {rows} rows.")
    labels = {dim: xr.Variable(dim, ids.data, ids.attrs)}
    return replace(catalogue.without(frozenset([dim])), labels=labels, indexed=catalogue.indexed | {dim})


def _flagged(catalogue: Catalogue) -> Entry | None:
    """A variable whose files have flags for its rows."""
    for entry in catalogue.entries.values():
        source = entry.view.source
        if entry.dims[:1] == (catalogue.dim,) and source.pieces and all(p.spec.flags for p in source.pieces):
            return entry
    return None


def with_flags(catalogue: Catalogue) -> Catalogue:
    dim, rows = _row_dim(catalogue, "flags")
    entry = _flagged(catalogue)
    parts: list[Any] = [piece_flags(piece) for piece in entry.view.source.pieces] if entry else []
    flags: Array = np.concatenate([np.array([], str), *parts])
    if len(flags) != rows:
        raise ArgumentError(f"{catalogue.where} has no flag for each row; open it without flags=True.")
    name = free_name("flags", {*catalogue.entries, *catalogue.sizes})
    return replace(catalogue, labels={**catalogue.labels, name: xr.Variable(dim, flags)})


def reading(unwritten: str) -> str:
    """Rows are dropped once for all variables, so what is read before that must let them pass."""
    return "allow" if unwritten == "drop" else unwritten


def allowing(catalogue: Catalogue, options: Options) -> Catalogue:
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


def index_key(key: Any, size: int, axis: int) -> Any:
    index, drops = parse_index(key, size, axis)
    return int(index[0]) if drops else as_key(index)


def row_key(catalogue: Catalogue, options: Options) -> dict[str, Any]:
    if options.unwritten == "drop" and (entry := _flagged(catalogue)):
        selection = View.of(entry.view.source, options.rows, unwritten="drop").selection
        index = selection.indices[0]
        return {entry.dims[0]: int(index[0]) if selection.dropped[0] else as_key(index)}
    if options.rows is None or options.rows is Ellipsis:
        return {}
    dim, rows = _row_dim(catalogue, "rows")
    return {dim: index_key(options.rows, rows, 0)}
