"""`merge`."""

from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, overload

from dask.delayed import Delayed

from dask_h5dist._dask.run import resolve_scheduler, working_on
from dask_h5dist._io import storage
from dask_h5dist._merge.graph import check_then_finish, run_merge
from dask_h5dist._merge.start import ExistingOutput, find_work
from dask_h5dist._model.arguments import Compression, NewMode, PathArg, StorageOptions, may_overwrite
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.urls import both_with_options, is_url
from dask_h5dist._store.locate import absolute
from dask_h5dist.errors import ArgumentError, ExistsError


class _MergeOptions(TypedDict, total=False):
    version: str | None
    require_flag: str | None
    delete_partitions: bool
    compression: Compression | Literal["keep"]
    overwrite: bool
    mode: NewMode
    plain: bool
    unlimited_dims: Any
    progress: bool | None
    scheduler: Any
    storage_options: StorageOptions


@overload
def merge(
    path: PathArg,
    out: PathArg | None = None,
    *,
    compute: Literal[True] = True,
    **options: Unpack[_MergeOptions],
) -> Path: ...
@overload
def merge(
    path: PathArg, out: PathArg | None = None, *, compute: Literal[False], **options: Unpack[_MergeOptions]
) -> Delayed: ...
@overload
def merge(
    path: PathArg, out: PathArg | None = None, *, compute: bool, **options: Unpack[_MergeOptions]
) -> Path | Delayed: ...
def merge(
    path: PathArg,
    out: PathArg | None = None,
    *,
    version: str | None = None,
    require_flag: str | None = None,
    delete_partitions: bool = False,
    compression: Compression | Literal["keep"] = "keep",
    overwrite: bool = False,
    mode: NewMode = "w-",
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    plain: bool = False,
    unlimited_dims: Any = None,
    storage_options: StorageOptions = None,
) -> Path | Delayed:
    """Merge a store into one HDF5 file, with one copying task per partition.

    Compressed chunks are checked and copied as they are, unless they straddle partitions. All groups, IDs,
    flags and attributes are kept; unwritten rows are refused. If the merge is killed, the same call
    finishes it, and after success it returns the file.

    A merged file has one version. A merge in place or with `delete_partitions` frees the store's older
    versions, and is refused if the store has tags.

    Parameters
    ----------
    path : path
        The store, ours or skerch's.
    out : path, optional
        The file to make. By default the master itself becomes the merged file.
    version : str, optional
        The version or tag to merge, by default the newest. With it, commits during the merge are no
        conflict. An older one needs `out`, and keeps the partitions.
    require_flag : str, optional
        Refuse the merge unless every row has this flag. "initialized" merges a store of numbers that is
        wholly unwritten, and the rows stay so.
    delete_partitions : bool
        Delete each partition as soon as its copy is durable and checked, and at last the master.
    compression : {"keep", "gzip", "zstd", "lzf", "lz4", "bitshuffle", None}
        Another codec than the store's has every chunk coded again.
    overwrite : bool
        Whether `out` may replace another file.
    mode : {"w-", "w"}
        "w" is the same as ``overwrite=True``.
    compute, progress, scheduler
        As for `store`.
    plain : bool
        Write the file that `to_netcdf` would: with the source's variables and order of axes, and with no
        flags or anything else of ours. It codes every chunk again, needs `out`, and keeps the partitions.
    unlimited_dims : str, iterable of str, or mapping of them by group, optional
        The dimensions that netCDF's tools may extend. By default those that the store was given.
    storage_options : mapping or fsspec file system, optional
        As for `load`. They apply to `path` and to `out`, each of which may be on a disk or in a bucket.

    Returns
    -------
    pathlib.Path
        The merged file, or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Examples
    --------
    >>> import h5py
    >>> _ = h5d.store(da.arange(6, chunks=2), "run")
    >>> with h5py.File(h5d.merge("run", "run.h5")) as file:
    ...     file["data"][:]
    array([0, 1, 2, 3, 4, 5])
    """
    path, out = both_with_options(path, out, storage_options)
    if require_flag is not None and not isinstance(require_flag, str):
        raise ArgumentError(f"require_flag={shown(require_flag)}; expected a string.")
    if (
        out is not None
        and not is_url(absolute(out))
        and (file := next(filter(storage.is_file, absolute(out).parents), None))
    ):
        raise ExistsError(f"{file} is a file, so nothing can be made below it; choose another out.")
    resolve_scheduler(scheduler)
    wanted: dict[str, Any] = {
        "version": version,
        "require_flag": require_flag,
        "deletes": bool(delete_partitions),
        "compression": compression,
        "unlimited_dims": unlimited_dims,
        "overwrite": may_overwrite(mode, overwrite),
    }
    if plain:
        from dask_h5dist._merge.plain import merge_plain

        return merge_plain(path, out, compute=compute, progress=progress, scheduler=scheduler, **wanted)
    work = find_work(path, out, **wanted)
    with working_on(path, out):
        if isinstance(work, ExistingOutput):
            return check_then_finish(work, compute=compute, progress=progress, scheduler=scheduler)
        return run_merge(*work, compute=compute, progress=progress, scheduler=scheduler)
