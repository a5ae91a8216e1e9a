"""A catalogue's entries as xarray variables: in memory, in Dask blocks, or lazily indexed."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask.base import tokenize

from dask_h5dist._dask.block_sizes import default_chunks
from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.parallel import read_view
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import Selection, as_key, expand_key, outer
from dask_h5dist._xarray.catalogue import Entry
from dask_h5dist._xarray.compat import lazy_data
from dask_h5dist._xarray.times import decode_zoned


def _variable(entry: Entry, data: Any, **encoding: Any) -> xr.Variable:
    dims = [entry.dims[axis] for axis in entry.order]
    return xr.Variable(dims, data, dict(entry.attrs), {**entry.encoding, **encoding})


def loaded(entry: Entry) -> xr.Variable:
    values = entry.pick(read_view(entry.view)).transpose(entry.order)
    if entry.to_pandas:
        typed = entry.to_pandas(values.reshape(-1))
        return _variable(entry, typed if values.ndim else np.asarray(typed.astype(object)[0]))
    return _variable(entry, decode_zoned(values, entry.zone) if entry.zone and values.ndim == 1 else values)


class _EntryArray:
    """An entry as an array that reads just the cells asked for. Each axis is indexed on its own."""

    def __init__(self, entry: Entry, threads: int | None, version: str) -> None:
        self._entry, self._threads = replace(entry, attrs={}, encoding={}), threads
        self.shape, self.dtype = tuple(entry.shape[axis] for axis in entry.order), entry.dtype
        self.ndim = len(self.shape)
        self._version = version  # Part of what Dask hashes, so that keys change with the files.

    def __getitem__(self, key: Any) -> Array:
        entry, threads, rank = self._entry, self._threads, len(self._entry.view.shape)
        if threads is None:  # Outside the main thread this is a Dask task, and the other cores are busy.
            threads = -1 if threading.current_thread() is threading.main_thread() else 1
        key = expand_key(key, self.ndim)
        stored = tuple(key[entry.order.index(axis)] for axis in range(self.ndim))
        chosen = Selection.everything(entry.shape).select(stored)
        keys = tuple(map(as_key, chosen.indices))
        values = entry.pick(read_view(entry.view.select(keys[:rank]), decomp_threads=threads))
        if keys[rank:]:
            values = values[outer((*[slice(None)] * rank, *keys[rank:]), values.shape)]
        kept = tuple(0 if chosen.dropped[axis] else slice(None) for axis in entry.order)
        return values.transpose(entry.order)[(*kept, ...)]


def in_blocks(entry: Entry, source_token: str, chunks: Any) -> xr.Variable:
    """`chunks` is None, a size for every axis, or a mapping of sizes by dimension."""
    if isinstance(chunks, Mapping):
        chunks = {axis: chunks[dim] for axis, dim in enumerate(entry.view_dims) if dim in chunks}
    rank = len(entry.view.shape)
    stored = as_dask(entry.view, chunks if rank else None, source_token=source_token)
    if entry.is_as_stored:
        return _variable(entry, stored)
    # Transposing or converting `stored` would read whole blocks; `from_array` passes slices on to the reader.
    array = _EntryArray(entry, 1, stored.name)
    sizes = (*stored.chunks, *((size,) for size in entry.shape[rank:]))
    sizes = tuple(sizes[axis] for axis in entry.order)
    # The name of `stored` tells a job that writes this array back which version it must not free.
    name = f"{stored.name}-as-{tokenize(entry.order, entry.member, entry.convert, entry.coder)}"
    meta = np.empty((0,) * array.ndim, array.dtype)
    return _variable(entry, da.from_array(array, sizes, name=name, meta=meta))


def lazily_indexed(entry: Entry, source_token: str, threads: int | None) -> xr.Variable:
    source = entry.view.source
    encoding: dict[str, Any] = {}
    if source.bounds is not None and entry.view.shape:
        encoding["preferred_chunks"] = dict(zip(entry.view_dims, default_chunks(entry.view), strict=True))
        encoding["preferred_chunks"] |= entry.encoding.get("preferred_chunks", {})
    elif source.chunks and entry.encoding.get("chunksizes"):
        stored = [source.chunks[axis] for axis in entry.view.selection.kept]
        encoding["preferred_chunks"] = dict(zip(entry.view_dims, stored, strict=True))
    if entry.dtype.kind == "T":
        encoding["dtype"] = entry.dtype  # Otherwise CF decoding loads the strings and makes objects of them.
    array = _EntryArray(entry, threads, entry.view.token(source_token))
    return _variable(entry, lazy_data(array), **encoding)
