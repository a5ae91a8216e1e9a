"""`store` and `create`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypedDict, Unpack, overload

import dask.array as da
import numpy as np
from dask.delayed import Delayed

from dask_h5dist._api.handle import Store
from dask_h5dist._api.options import StoreOptions
from dask_h5dist._api.shared import parse_shape
from dask_h5dist._api.writing import write_source
from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.request import request_for
from dask_h5dist._dask.start import lay_out_placeholders
from dask_h5dist._dask.table import Table, checked
from dask_h5dist._model.arguments import (
    Compression,
    Encoding,
    NewMode,
    PartitionSize,
    PathArg,
    Region,
    StorageOptions,
    StoreMode,
    may_overwrite,
    with_overwrite,
)
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.dtypes import check_dtype
from dask_h5dist._model.names import parse_group
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.urls import with_options
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._store.locate import Target
from dask_h5dist._store.start import start_job
from dask_h5dist.errors import ArgumentError


class _StoreKeywords(TypedDict, total=False):
    ids: Any
    dim: str | None
    attrs: Mapping[str, Any] | None
    partition_size: PartitionSize | None
    compression: Compression
    chunks: Any
    mode: StoreMode
    overwrite: bool
    group: str | None
    progress: bool | None
    scheduler: Any
    flags: Any
    append_dim: str | None
    region: Region | None
    encoding: Encoding | None
    unlimited_dims: Any
    auto_complex: bool | None
    storage_options: StorageOptions


@overload
def store(
    source: Any, path: PathArg, *, compute: Literal[True] = True, **options: Unpack[_StoreKeywords]
) -> Store: ...
@overload
def store(
    source: Any, path: PathArg, *, compute: Literal[False], **options: Unpack[_StoreKeywords]
) -> Delayed: ...
@overload
def store(
    source: Any, path: PathArg, *, compute: bool, **options: Unpack[_StoreKeywords]
) -> Store | Delayed: ...
def store(
    source: Any,
    path: PathArg,
    *,
    ids: Any = None,
    dim: str | None = None,
    attrs: Mapping[str, Any] | None = None,
    partition_size: PartitionSize | None = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    mode: StoreMode = "w-",
    overwrite: bool = False,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    flags: Any = None,
    group: str | None = None,
    append_dim: str | None = None,
    region: Region | None = None,
    encoding: Encoding | None = None,
    unlimited_dims: Any = None,
    auto_complex: bool | None = None,
    storage_options: StorageOptions = None,
) -> Store | Delayed:
    """Write an array as HDF5 partitions, one per Dask block, side by side.

    Parameters
    ----------
    source : array, mapping of arrays, DataFrame, or xarray object
        Dask or NumPy arrays with the same number of rows. Blocks may be uneven, of unknown length, or
        split on other axes. Scalars are fine too.
        The nodes of a DataTree become groups, in one commit. A lone array becomes the variable "data". A
        DataFrame gives a variable per column, and its index gives the IDs. Whatever would lose a mask, a
        label or a digit is refused.
    path : path
        A folder, or a template such as ``"dir/name_{}.h5"``, on a disk that every worker sees or in a
        bucket, as ``"s3://bucket/name"``.
    ids : array or str, optional
        A label for each row, or the name of the column of a DataFrame or Dataset that holds them. IDs may
        repeat, skip and be out of order.
    dim : str, optional
        The name of axis 0: by default "sample", or the first dimension of an xarray object.
    attrs : mapping, optional
        Attributes of the store.
    partition_size : int, "blocks", tuple or mapping, optional
        Rows per partition. By default those of the Dask blocks, or about 32 MiB of a NumPy source.
        The other forms cut any axes, and keep each variable's own order of them: "blocks" makes one partition
        per Dask block, a tuple has a size for each axis, and a mapping for some dimensions. A size may be -1
        for the whole axis, or a tuple of lengths.
    compression : {"gzip", "zstd", "lzf", "lz4", "bitshuffle", None}
        Every HDF5 reader has gzip. A group has one codec, which "a", "append" and "resume" keep.
    chunks : int, tuple, or mapping of them by variable, optional
        HDF5 chunks, as in h5py; an integer counts whole rows. By default about 1 MiB.
    mode : {"w-", "w", "a", "a-", "r+", "resume", "append"}
        "w-" refuses an existing store or group. "w" replaces it, with the groups below it, once the new one
        is whole. "a" adds or replaces variables, and leaves the others as they are. "resume" computes only
        pending or damaged partitions. "append" adds all the rows or none. "r+" only changes the values of
        stored variables. The default is "a" with `append_dim`, and "r+" with `region`.
    overwrite : bool
        True is the same as ``mode="w"``.
    compute : bool
        With False, record the job and return a lazy Dask collection that does it. Nothing is destroyed.
        For an xarray object the job is also a template: regions can fill it, without its being computed.
    progress : bool, optional
        Whether to show a bar; by default on a terminal and in a notebook.
    scheduler : optional
        Passed to Dask: "sync", "threads", "processes" or a client.
    flags : str or array of str, optional
        The flag of every row, if not "OK".
    group : str, optional
        The group to write, such as "ocean/monthly". Each has its own dimensions, lengths and attributes.
    append_dim : str, optional
        Append along this dimension, as xarray's ``to_zarr`` does. Variables without it are added, and those
        that are stored already are overwritten in mode "a" and kept in mode "a-".
    region : mapping of slices by dimension, or "auto", optional
        Write into this part of the stored variables. "auto", for all dimensions or for one, finds it by the
        source's labels. Regions may share chunks and partitions, and be written side by side.
    encoding : "keep" or mapping, optional
        "keep" applies each variable's ``.encoding``: packing, fill values, units of time, chunks and codec. A
        mapping by variable, or in a tree first by group, does so too, and replaces the encodings that it
        names. A value that its encoding cannot hold raises. Stored variables keep their encodings.
        Text is compressed only with the key "text_width": the most bytes that a string may ever have, or
        "auto" for those of the longest in the source.
    unlimited_dims : str or iterable of str, optional
        Dimensions that are unlimited in a merged file. A single one is also the default for `dim`.
    auto_complex : bool, optional
        It has no effect, since a store always takes complex numbers. It lets `to_netcdf`'s options serve
        here.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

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
    >>> list(h5d.store({"total": s[:].sum(axis=(1, 2))}, "run", mode="a").variables)
    ['data', 'total']
    >>> len(h5d.store(da.ones((4, 6), chunks=(2, 3)), "run", group="map", partition_size="blocks").partitions)
    4
    """
    path, mode = with_options(path, storage_options), with_overwrite(mode, overwrite)
    options, target = StoreOptions.from_arguments(locals()), Target(path, parse_group(group))
    result: Store | Delayed = write_source(source, target, options, partial(Store, group=target.group))
    return result


def create(
    path: PathArg,
    shape: int | Sequence[int] | Mapping[str, Sequence[int]],
    dtype: Any,
    *,
    partition_size: PartitionSize,
    ids: Any = None,
    dim: str | None = None,
    attrs: Mapping[str, Any] | None = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    fillvalue: Any = None,
    mode: NewMode = "w-",
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> Store:
    """Lay out an empty store for independent writers to fill.

    By default an existing store is refused, unless it is this same layout, left unfinished by a kill.

    Parameters
    ----------
    path, ids, dim, attrs, compression, chunks
        As for `store`.
    shape : tuple of int, or mapping of them by variable
    dtype : dtype, or mapping of them by variable
    partition_size : int, tuple or mapping
        Rows per partition, or as for `store` the sizes of a grid.
    fillvalue : scalar, or mapping of them by variable, optional
        What unwritten cells read as with ``unwritten="allow"``; by default zero.
    mode : {"w-", "w"}
        "w" replaces an existing store, once the new one is laid out.
    overwrite : bool
        True is the same as ``mode="w"``.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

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
    path, mode = with_options(path, storage_options), "w" if may_overwrite(mode, overwrite) else "w-"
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
        if not templates[name].ndim:
            raise ArgumentError(f"{name!r} has no axes; expected a shape whose axis 0 is the rows.")
    if not templates or partition_size is None or isinstance(partition_size, str):
        problem = f"partition_size={partition_size!r}" if templates else "shape names no variable"
        raise ArgumentError(f"{problem}; expected shapes, and an integer, tuple or mapping that cuts them.")
    request = request_for(
        *checked(Table(templates, ids, dim, attrs={ROOT: encode_attrs(attrs)}), "sync"),
        token="",
        partition_size=partition_size,
        compression=parse_compression(compression),
        chunks=chunks,
        fillvalue=fillvalue,
    )
    job = start_job(path, mode, replace(request, placeholders=True))
    # Every partition gets its file now, so a missing file always means damage.
    lay_out_placeholders(list(job.slots.values()))
    return Store(job.finish({}))
