"""A catalogue's entries as xarray variables: in memory, in Dask blocks, or lazily indexed."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize
from xarray.backends import BackendArray
from xarray.core import indexing

from dask_h5dist._format.dtypes import Array
from dask_h5dist._format.selection import Selection, as_key, outer
from dask_h5dist._graphs.load import as_dask, default_chunks
from dask_h5dist._graphs.parallel import read_view
from dask_h5dist._xarray.catalogue import Entry
from dask_h5dist._xarray.times import decode_zoned


def _variable(entry: Entry, data: Any, **encoding: Any) -> xr.Variable:
    dims = [entry.dims[axis] for axis in entry.order]
    return xr.Variable(dims, data, dict(entry.attrs), {**entry.encoding, **encoding})


def _ordered(entry: Entry, data: Any) -> Any:
    return data.transpose(entry.order) if entry.axis else data


def loaded(entry: Entry) -> xr.Variable:
    values = _ordered(entry, entry.pick(read_view(entry.view)))
    return _variable(entry, decode_zoned(values, entry.zone) if entry.zone and values.ndim == 1 else values)


def in_blocks(entry: Entry, chunks: Any) -> xr.Variable:
    """`chunks` is None, a size for every axis, or a mapping of sizes by dimension."""
    if isinstance(chunks, Mapping):
        chunks = {axis: chunks[dim] for axis, dim in enumerate(entry.view_dims) if dim in chunks}
    array = as_dask(entry.view, chunks if entry.view.shape else None)
    for name in entry.member:
        array = array[name]
    if entry.to_objects is not None:
        array = array.map_blocks(entry.to_objects, dtype=object, meta=np.empty((0,) * array.ndim, object))
    return _variable(entry, _ordered(entry, array))


class _Reader(BackendArray):
    """Reads just the cells that xarray asks for."""

    def __init__(self, entry: Entry, threads: int | None) -> None:
        self._entry, self._threads = replace(entry, attrs={}, encoding={}), threads
        self.shape, self.dtype = tuple(entry.shape[axis] for axis in entry.order), entry.dtype
        self._version = entry.view.source_token()  # Read by nothing, but part of every Dask token.

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        entry, threads, rank = self._entry, self._threads, len(self._entry.view.shape)
        if threads is None:  # Elsewhere than in the main thread, Dask is using the other cores.
            threads = -1 if threading.current_thread() is threading.main_thread() else 1
        stored = [key[entry.order.index(axis)] for axis in range(len(key))]
        chosen = Selection.everything(entry.shape).select(tuple(stored))
        keys = tuple(map(as_key, chosen.indices))
        values = entry.pick(read_view(entry.view.select(keys[:rank]), decomp_threads=threads))
        if keys[rank:]:
            values = values[outer((*[slice(None)] * rank, *keys[rank:]), values.shape)]
        kept = tuple(0 if chosen.dropped[axis] else slice(None) for axis in entry.order)
        result: Array = _ordered(entry, values)[(*kept, ...)]
        return result


def lazily_indexed(entry: Entry, threads: int | None) -> xr.Variable:
    source, encoding = entry.view.source, {}
    if source.bounds is not None and entry.view.shape:
        encoding["preferred_chunks"] = dict(zip(entry.view_dims, default_chunks(entry.view), strict=True))
    elif source.chunks and entry.encoding.get("chunksizes"):
        stored = (source.chunks[axis] for axis in entry.view.selection.kept)
        encoding["preferred_chunks"] = dict(zip(entry.view_dims, stored, strict=True))
    if entry.dtype.kind == "T":
        encoding["dtype"] = entry.dtype  # Otherwise CF decoding loads the strings and makes objects of them.
    return _variable(entry, indexing.LazilyIndexedArray(_Reader(entry, threads)), **encoding)


class Versioned(xr.Variable):
    """A lazy variable whose Dask keys change with its files.

    `xarray.open_dataset(chunks=...)` derives keys from the path and its modification time alone, and a
    cluster answers known keys from memory. A template has no such time, and that of a folder or a virtual
    dataset need not follow the data. `chunk` is the one step of that call in which a backend has a say.
    """

    __slots__ = ()

    def __new__(cls, dims: Any = None, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        # xarray builds results with type(self); those that no longer read a file are plain variables.
        if data is None or isinstance(data, indexing.ExplicitlyIndexed):
            return super().__new__(cls)
        return xr.Variable(dims, data, *args, **kwargs)

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("from_array_kwargs") or {}
        if options.get("name"):
            kwargs["from_array_kwargs"] = {**options, "name": f"{options['name']}-{tokenize(self._data)}"}
        return self.to_base_variable().chunk(*args, **kwargs)

    def load(self, **kwargs: Any) -> Any:
        super().load(**kwargs)
        self.__class__ = xr.Variable  # type: ignore[assignment]
        return self


def versioned(variable: xr.Variable) -> xr.Variable:
    if variable._in_memory:
        return variable
    return Versioned(variable.dims, variable._data, variable.attrs, variable.encoding, fastpath=True)
