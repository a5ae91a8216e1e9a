"""`store` and `create`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, Literal, TypedDict, Unpack, overload

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dask_h5dist._api.handle import Store
from dask_h5dist._api.shared import parse_shape
from dask_h5dist._api.sources import table_of
from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.run import run_each
from dask_h5dist._dask.store import store_table
from dask_h5dist._dask.table import Table, checked
from dask_h5dist._model.arguments import Compression, Mode, PathArg
from dask_h5dist._model.design import Column, design_schema, even_lengths
from dask_h5dist._model.dtypes import check_dtype
from dask_h5dist._model.nesting import shown
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._store.job import Request
from dask_h5dist._store.metadata import ROOT, StoreMetadata
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.start import start_job
from dask_h5dist.errors import ArgumentError


class _StoreOptions(TypedDict, total=False):
    ids: Any
    dim: str | None
    attrs: Mapping[str, Any] | None
    partition_size: int | None
    compression: Compression
    chunks: Any
    mode: Mode
    progress: bool | None
    scheduler: Any
    flags: Any


@overload
def store(
    source: Any, path: PathArg, *, compute: Literal[True] = True, **options: Unpack[_StoreOptions]
) -> Store: ...
@overload
def store(
    source: Any, path: PathArg, *, compute: Literal[False], **options: Unpack[_StoreOptions]
) -> Delayed: ...
@overload
def store(
    source: Any, path: PathArg, *, compute: bool, **options: Unpack[_StoreOptions]
) -> Store | Delayed: ...
def store(
    source: Any,
    path: PathArg,
    *,
    ids: Any = None,
    dim: str | None = None,
    attrs: Mapping[str, Any] | None = None,
    partition_size: int | None = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    mode: Mode = "w-",
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    flags: Any = None,
) -> Store | Delayed:
    """Write an array as HDF5 partitions, one per Dask block, side by side.

    Parameters
    ----------
    source : array, mapping of arrays, DataFrame, or xarray object
        Dask or NumPy arrays with the same number of rows. Blocks may be uneven, of unknown length, or
        split on other axes. A lone array becomes the variable "data". A DataFrame gives a variable per
        column, and its index gives the IDs. Whatever would lose a mask, a label or a digit is refused.
    path : path
        A folder, or a template such as ``"dir/name_{}.h5"``. Every worker must see it.
    ids : array or str, optional
        A label for each row, or the name of the column of a DataFrame or Dataset that holds them. IDs may
        repeat, skip and be out of order.
    dim : str, optional
        The name of axis 0: by default "sample", or the first dimension of an xarray object.
    attrs : mapping, optional
        Attributes of the store.
    partition_size : int, optional
        Rows per partition. By default the Dask blocks, or about 32 MiB of a NumPy source.
    compression : {"gzip", "zstd", "lzf", None}
        Every HDF5 reader has gzip. An append or resume keeps the store's codec.
    chunks : int, tuple, or mapping of them by variable, optional
        HDF5 chunks, as in h5py; an integer counts whole rows. By default about 1 MiB.
    mode : {"w-", "w", "resume", "append"}
        "w-" refuses an existing store. "w" replaces it once the new one is whole. "resume" computes only
        pending or damaged partitions. "append" adds all the rows or none.
    compute : bool
        With False, record the job and return a lazy Dask collection that does it. Nothing is destroyed.
    progress : bool, optional
        Whether to show a bar; by default on a terminal and in a notebook.
    scheduler : optional
        Passed to Dask: "sync", "threads", "processes" or a client.
    flags : str or array of str, optional
        The flag of every row, if not "OK".

    Returns
    -------
    Store
        Or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Examples
    --------
    >>> frames = da.ones((8, 4, 4), chunks=(2, 4, 4), dtype="u2")
    >>> s = h5d.store(frames, "run", ids=np.arange(100, 108), dim="trainId")
    >>> [partition.path.name for partition in s.partitions[:2]]
    ['run_00-02.h5', 'run_02-04.h5']
    >>> len(h5d.store(frames[:3], "run", ids=[108, 109, 110], mode="append"))
    11
    """
    table = table_of(source, ids=ids, dim=dim, flags=flags, path=path, mode=mode)
    owners = {**table.attrs, ROOT: {**table.attrs.get(ROOT, {}), **encode_attrs(attrs)}}
    table = replace(
        table, attrs={name: encode_attrs(a, f"{name}.attrs".lstrip(".")) for name, a in owners.items()}
    )
    return store_table(
        table,
        path,
        then=Store,
        partition_size=partition_size,
        compression=compression,
        chunks=chunks,
        mode=mode,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )


def create(
    path: PathArg,
    shape: int | Sequence[int] | Mapping[str, Sequence[int]],
    dtype: Any,
    *,
    partition_size: int,
    ids: Any = None,
    dim: str | None = None,
    attrs: Mapping[str, Any] | None = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    fillvalue: Any = None,
) -> Store:
    """Lay out an empty store for independent writers to fill.

    An existing store is refused, unless it is this same layout, left unfinished by a kill.

    Parameters
    ----------
    path, ids, dim, attrs, compression, chunks
        As for `store`.
    shape : tuple of int, or mapping of them by variable
    dtype : dtype, or mapping of them by variable
    partition_size : int
        Rows per partition.
    fillvalue : scalar, or mapping of them by variable, optional
        What unwritten cells read as with ``unwritten="allow"``; by default zero.

    Returns
    -------
    Store

    Examples
    --------
    >>> s = h5d.create("run", (4, 2), "f4", partition_size=2, fillvalue=np.nan)
    >>> h5d.Store("run").write(0, np.ones((2, 2), "f4"))
    >>> h5d.read("run", roi=0, unwritten="allow")
    array([ 1.,  1., nan, nan], dtype=float32)
    """
    templates = {}
    for name, sizes in (shape if isinstance(shape, Mapping) else {"data": shape}).items():
        try:
            kind = np.dtype(
                dtype[name] if isinstance(shape, Mapping) and isinstance(dtype, Mapping) else dtype
            )
        except (TypeError, KeyError, ValueError):
            raise ArgumentError(f"dtype={shown(dtype)} gives no NumPy type for {name!r}.") from None
        check_dtype(kind, repr(name))
        if kind.subdtype or not kind.itemsize:
            raise ArgumentError(f"dtype={shown(dtype)}; expected a type with a size and no shape of its own.")
        templates[name] = da.empty(parse_shape(sizes), dtype=kind, chunks=-1)
    table, dtypes = checked(Table(templates, ids, dim), "sync")
    assert table.dim is not None
    lengths = even_lengths(len(next(iter(templates.values()))), partition_size)
    schema = design_schema(
        {name: Column(dtypes[name], array.shape[1:]) for name, array in templates.items()},
        bounds=list(accumulate(lengths, initial=0)),
        dim=table.dim,
        compression=parse_compression(compression),
        chunks=chunks,
        ids=None if ids is None else dtypes[table.dim],
        fillvalue=fillvalue,
    )
    metadata = StoreMetadata({ROOT: encode_attrs(attrs)}, table.ids)
    job = start_job(path, "w-", Request(schema, list(lengths), metadata, "", {}, placeholders=True))
    # Every partition gets its file now, so a missing file always means damage.
    run_each(PartitionWriter.lay_out, list(job.slots.values()), "create", progress=False, scheduler="threads")
    return Store(job.finish({}))
