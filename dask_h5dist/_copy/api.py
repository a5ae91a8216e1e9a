"""`copy`."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, get_args, overload

from dask.delayed import Delayed

from dask_h5dist._api.convert import convert
from dask_h5dist._api.handle import Store
from dask_h5dist._api.write import store
from dask_h5dist._copy import trees
from dask_h5dist._copy.coding import AUTO, Coding
from dask_h5dist._copy.files import copy_file
from dask_h5dist._copy.zarr_folders import check_zarr_target, groups_of_zarr, is_zarr_folder, write_zarr
from dask_h5dist._dask.run import resolve_scheduler, working_on
from dask_h5dist._draft.file import work_folder
from dask_h5dist._hdf5.links import anchored
from dask_h5dist._io import storage
from dask_h5dist._io.scratch import scratch_folder
from dask_h5dist._merge.api import merge
from dask_h5dist._merge.start import check_output_path
from dask_h5dist._model.arguments import Compression, NewMode, PathArg, StorageOptions, may_overwrite
from dask_h5dist._model.master import Master
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.urls import is_url, with_options
from dask_h5dist._netcdf.api import NETCDF_CODECS, engine_for, write_groups
from dask_h5dist._netcdf.skeleton import Group
from dask_h5dist._store.locate import absolute, destination, edited_master, find_master
from dask_h5dist.errors import ArgumentError, ExistsError, NotFoundError

Format: TypeAlias = Literal["hdf5", "store", "zarr"]


class _Options(TypedDict, total=False):
    compression: Compression | Literal["keep"]
    level: int | None
    chunks: Any
    overwrite: bool
    mode: NewMode
    format: Format | None
    inline: bool
    plain: bool
    progress: bool | None
    scheduler: Any
    storage_options: StorageOptions


@overload
def copy(
    source: PathArg, target: PathArg, *, compute: Literal[True] = True, **options: Unpack[_Options]
) -> Path: ...
@overload
def copy(
    source: PathArg, target: PathArg, *, compute: Literal[False], **options: Unpack[_Options]
) -> Delayed: ...
@overload
def copy(
    source: PathArg, target: PathArg, *, compute: bool, **options: Unpack[_Options]
) -> Path | Delayed: ...
def copy(
    source: PathArg,
    target: PathArg,
    *,
    compression: Compression | Literal["keep"] = "keep",
    level: int | None = None,
    chunks: Any = None,
    overwrite: bool = False,
    mode: NewMode = "w-",
    format: Format | None = None,
    inline: bool = False,
    plain: bool = False,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    storage_options: StorageOptions = None,
) -> Path | Delayed:
    """Copy a whole hierarchy on all cores, as ``h5repack`` does, or between HDF5, stores and Zarr.

    From file to file it keeps groups, attributes, links, named types, references, dimension scales, the order
    of creation and the user block. Chunks that need not change are moved as they are. A store or Zarr holds
    what xarray's Datasets do, and a warning names the rest. A file or Zarr appears whole or not at all.

    Parameters
    ----------
    source : path
        An HDF5 file, a store, or Zarr, which needs the extra ``zarr``.
    target : path
        Zarr if it ends in ``.zarr`` or is Zarr now, a store if it has no suffix or is a template or another
        folder, and else a file.
    compression : {"keep", "gzip", "zstd", "lzf", "lz4", "bitshuffle", None}
        The codec of every array. To or from Zarr, and from a file to a store, "keep" is the target's default.
    level : int, optional
        For gzip from 1 to 9, and for zstd to 22. The default, 1, is by far the fastest. Not for a store.
    chunks : int, tuple, "auto", or mapping of them by the path of an array, optional
        New chunks: a number of whole rows, a shape for the arrays that have as many axes, or about 1 MiB.
        They are cut down to each array's size.
    overwrite : bool
        Whether to replace what is at `target`, which may be the source file itself.
    mode : {"w-", "w"}
        "w" is the same as ``overwrite=True``.
    format : {"hdf5", "store", "zarr"}, optional
        That of the target, if its name does not tell.
    inline : bool
        From file to file, put the values of virtual datasets and external storage into the copy. Otherwise it
        names the same files, and is refused if it would not find them.
    plain : bool
        From a store to a file, as for `merge`: the netCDF file that xarray would write, without flags.
    compute, progress, scheduler
        As for `store`.
    storage_options : mapping or fsspec file system, optional
        As for `load`. They apply to `source` and to `target`.

    Returns
    -------
    pathlib.Path
        The target, or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Examples
    --------
    >>> import h5py
    >>> with h5py.File("scan.h5", "w") as file:
    ...     file["entry/frames"] = np.ones((8, 64, 64), "u2")
    ...     file["latest"] = h5py.SoftLink("/entry")
    >>> with h5py.File(h5d.copy("scan.h5", "small.h5", compression="gzip", chunks=1)) as file:
    ...     file["latest/frames"].compression, file["latest/frames"].chunks
    ('gzip', (1, 64, 64))
    """
    source, target = with_options(source, storage_options), with_options(target, storage_options)
    coding, path = Coding.parse(compression, level, chunks), absolute(target)
    overwrite = may_overwrite(mode, overwrite)
    resolve_scheduler(scheduler)
    after = _format_of(path, format)
    before, origin, master = _find(source, merged_as_file=after == "hdf5" and not plain)
    if inline and (before, after) != ("hdf5", "hdf5"):
        raise ArgumentError("inline=True is for a copy from file to file; all others take the values anyway.")
    if plain and (before, after) != ("store", "hdf5"):
        raise ArgumentError("plain=True is for a copy from a store to a file; leave it out.")
    _check_source_survives(origin, path, after, master)
    _check_target(path, after, coding, overwrite)
    options = {"overwrite": overwrite, "compute": compute, "progress": progress, "scheduler": scheduler}
    with working_on(origin, path):
        if (before, after) == ("hdf5", "hdf5"):
            return copy_file(origin, path, coding, inline=inline, **options)
        if master and after == "hdf5":
            return _store_to_file(master, path, coding, plain, options)
        if master and after == "store":
            return _store_to_store(master, path, coding, **options)
        if master:
            groups = trees.groups_of_store(master)
        else:
            groups = groups_of_zarr(origin) if before == "zarr" else trees.groups_of_file(origin)
        groups = trees.with_chunks(groups if after == "zarr" else trees.with_words(groups), coding)
        if after == "zarr":
            return write_zarr(trees.with_json_attrs(groups), path, coding, **options)
        if after == "store":
            return _groups_to_store(trees.as_tree(groups, origin), path, coding, **options)
        return _groups_to_file(trees.for_netcdf(groups), path, coding, options)


def _find(source: Any, *, merged_as_file: bool) -> tuple[Format, Path, Master | None]:
    """Copied as a file, a merged one keeps whatever its user has added to it."""
    path = absolute(source)
    if path.suffix == ".zarr" if is_url(path) else is_zarr_folder(path):
        return "zarr", path, None
    master = find_master(path)
    if master and not (master.manifest.merged and merged_as_file):
        return "store", master.path, master
    if storage.is_file(path):
        # HDF5 looks for other files beside the name that it was given, also if that is a link.
        return "hdf5", path if is_url(path) else anchored(os.path.expanduser(os.fsdecode(source))), None
    if merged := master.path if master else edited_master(path):
        return "hdf5", merged, None
    if path.suffix == ".zarr":
        return "zarr", path, None  # Zarr has the last word on what it can open.
    raise NotFoundError(f"No HDF5 file, store or Zarr is at {path}; check the path.")


def _format_of(target: Path, given: Any) -> Format:
    if given is not None and given not in get_args(Format):
        raise ArgumentError(f"format={shown(given)}; expected one of {get_args(Format)}.")
    is_zarr = not is_url(target) and is_zarr_folder(target)
    if is_zarr and given == "store":  # The store would lie among Zarr's files, where no copy finds it.
        raise ExistsError(f"{target} is Zarr, which a store cannot replace; choose another path.")
    if given is None and (is_zarr or target.suffix == ".zarr"):
        return "zarr"
    is_bare = not target.suffix and not storage.is_file(target)
    is_store = is_bare or "{}" in target.name or storage.is_folder(target)
    return given or ("store" if is_store else "hdf5")


def _check_source_survives(source: Path, target: Path, format: Format, master: Master | None) -> None:
    """A target of many files is replaced as a whole, so it must not hold the source as one of its parts."""
    source = storage.real_path(source)
    is_part = format == "zarr" and target in source.parents and is_zarr_folder(target)
    if format == "store" and not master and (found := destination(target)[2]):
        is_part = source.parent == found.path.parent and source.name in found.manifest.file_names()
    if is_part:
        raise ArgumentError(
            f"{source} is part of {target}, and would be deleted with it; choose another path."
        )


def _check_target(target: Path, format: Format, coding: Coding, overwrite: bool) -> None:
    if format == "zarr":
        return check_zarr_target(target, coding, overwrite)
    if format == "store":
        if coding.level is not None:
            raise ArgumentError("A store is copied at level 1; store(..., encoding=) sets other levels.")
        is_taken = destination(target)[2] is not None
    elif (is_taken := storage.is_taken(target)) and not storage.is_file(target):
        raise ExistsError(f"{target} exists and is not a file; choose another path.")
    if is_taken and not overwrite:
        raise ExistsError(f"{target} exists; pass overwrite=True to replace it, or choose another name.")
    return None


def _by_way_of_file(
    write: Callable[..., object], target: Path, coding: Coding, options: dict[str, Any]
) -> Path | Delayed:
    """For a coding that `write` lacks: it makes a scratch file, and that is copied."""
    if not options["compute"]:
        raise ArgumentError("This copy takes two passes, so it cannot be lazy; leave out compute=False.")
    with scratch_folder(work := work_folder(target), target):
        write(work / "first.h5", **options)
        return copy_file(work / "first.h5", target, coding, inline=False, **options)


def _store_to_file(
    master: Master, target: Path, coding: Coding, plain: bool, options: dict[str, Any]
) -> Path | Delayed:
    if target.parent == master.path.parent and target.name in (
        master.path.name,
        *master.manifest.file_names(),
    ):
        raise ArgumentError(f"{target} is part of the store that is copied; choose another path.")
    check_output_path(target, master)  # In two passes `merge` never sees the target.
    write = partial(merge, master.path, plain=plain)
    own = {group.schema.compression for group in master.groups_within()}
    is_foreign = plain and not {*NETCDF_CODECS, None} >= (own if coding.keeps_codec else {coding.compression})
    if coding.level is None and coding.chunks is None and not is_foreign:
        result: Path | Delayed = write(target, compression=coding.codec_or("keep"), **options)
        return result
    if is_foreign and coding.keeps_codec:
        coding = Coding(master.schema.compression, None, coding.chunks)
    return _by_way_of_file(
        partial(write, compression="gzip" if is_foreign else "keep"), target, coding, options
    )


def _path_of(target: Path, stored: Store | Delayed) -> Path | Delayed:
    return target if isinstance(stored, Store) else stored.path


def _store_to_store(master: Master, target: Path, coding: Coding, *, overwrite: bool, **options: Any) -> Any:
    if (found := destination(target)[2]) and found.path == master.path:
        raise ArgumentError(f"{target} is the store that is copied; convert(..., mode='w') rewrites it.")
    chunks = None if coding.chunks == AUTO else coding.chunks
    if isinstance(chunks, dict):
        chunks = {name.lstrip("/"): rule for name, rule in chunks.items() if rule != AUTO}
    codecs = [group.schema.compression for group in master.groups_within() if group.group.sets]
    options |= {"compression": coding.codec_or([*codecs, "gzip"][0]), "mode": "w" if overwrite else "w-"}
    return _path_of(target, convert(master.path, target, chunks=chunks, **options))


def _groups_to_store(tree: Any, target: Path, coding: Coding, *, overwrite: bool, **options: Any) -> Any:
    options |= {
        "compression": coding.codec_or("gzip"),
        "mode": "w" if overwrite else "w-",
        "encoding": "keep",
        "partition_size": "blocks",  # Only then does each variable keep the order of its axes.
    }
    return _path_of(target, store(tree, target, **options))


def _groups_to_file(groups: trees.Groups, target: Path, coding: Coding, options: dict[str, Any]) -> Any:
    is_direct = coding.level is None and coding.codec_or("gzip") in (*NETCDF_CODECS, None)
    codec = coding.codec_or("gzip") if is_direct else "gzip"
    parts = [
        Group(
            name.strip("/") or None,
            group,
            {},
            (),
            any(other.startswith(name) for other in groups.keys() - {name}),
        )
        for name, group in groups.items()
    ]
    has_complex = any(variable.dtype.kind == "c" for _, variable in trees.variables_in(groups))
    engine = engine_for(parts, None, codec, auto_complex=has_complex or None)

    def write(path: Path, *, overwrite: bool, **running: Any) -> Path | Delayed:
        with warnings.catch_warnings():
            # Zarr spells out the native byte order.
            warnings.filterwarnings("ignore", "endian-ness of dtype")
            return write_groups(parts, engine, codec, "w" if overwrite else "w-", path, **running)

    if is_direct:
        return write(target, **options)
    return _by_way_of_file(write, target, Coding(coding.compression, coding.level, None), options)
