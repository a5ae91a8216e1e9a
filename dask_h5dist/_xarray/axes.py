"""The options that concern the other axes, and the names of all."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dask_h5dist._model.selection import expand_key
from dask_h5dist._xarray.catalogue import Catalogue
from dask_h5dist._xarray.options import Options
from dask_h5dist._xarray.rows import index_key
from dask_h5dist.errors import ArgumentError, UnknownNameError


def _other_dims(catalogue: Catalogue) -> list[str]:
    """What positions in `roi` and `extra_dims` stand for: the other axes of the variable that has most."""
    entries = list((catalogue.data or catalogue.entries).values())
    entries = [entry for entry in entries if catalogue.dim in entry.dims] or entries
    main = max(entries, key=lambda entry: len(entry.view_dims), default=None)
    return [dim for dim in main.view_dims if dim != catalogue.dim] if main else []


def roi_keys(catalogue: Catalogue, roi: Any) -> dict[str, Any]:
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
    return {dim: index_key(key, sizes[dim], 1 + axis) for axis, (dim, key) in enumerate(roi.items())}


def renamed(catalogue: Catalogue, options: Options) -> Catalogue:
    extra, dims, sizes = options.extra_dims, _other_dims(catalogue), catalogue.sizes
    if extra is None:
        # Our own names count the axes that roi has left.
        ours = len(catalogue.data) == 1 and not catalogue.names_axes and not catalogue.entries.keys() & dims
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
