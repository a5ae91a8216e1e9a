"""`to_netcdf`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias, TypedDict, Unpack, overload

import xarray as xr
from dask.delayed import Delayed

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.run import resolve_scheduler
from dask_h5dist._draft.file import new_draft
from dask_h5dist._io import copying, disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.scratch import scratch_folder
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.arguments import Compression, PathArg, StorageOptions
from dask_h5dist._model.urls import is_url, with_options
from dask_h5dist._netcdf.blocks import assign_through_engine
from dask_h5dist._netcdf.graph import fill_and_publish
from dask_h5dist._netcdf.skeleton import Engine, Group, write_skeleton
from dask_h5dist._netcdf.sources import groups_of
from dask_h5dist._store.locate import absolute
from dask_h5dist._to_hdf5.target import inspecting
from dask_h5dist._xarray.compat import check_for_netcdf
from dask_h5dist.errors import ArgumentError, ExistsError

_Source: TypeAlias = xr.Dataset | xr.DataArray | xr.DataTree
NETCDF_CODECS = ("gzip", "zstd", "lzf")
_MODULES = {"netcdf4": "netCDF4", "h5netcdf": "h5netcdf"}


class _Options(TypedDict, total=False):
    group: str | None
    encoding: Mapping[Any, Any] | None
    unlimited_dims: Any
    auto_complex: bool | None
    invalid_netcdf: bool
    compression: Compression
    engine: str | None
    format: str | None
    write_inherited_coords: bool
    progress: bool | None
    scheduler: Any
    storage_options: StorageOptions


@overload
def to_netcdf(
    obj: _Source, path: PathArg, mode: str = ..., *, compute: Literal[True] = ..., **options: Unpack[_Options]
) -> Path: ...
@overload
def to_netcdf(
    obj: _Source, path: PathArg, mode: str = ..., *, compute: Literal[False], **options: Unpack[_Options]
) -> Delayed: ...
@overload
def to_netcdf(
    obj: _Source,
    path: PathArg | IO[bytes] | None = ...,
    mode: str = ...,
    *,
    compute: bool = ...,
    **options: Unpack[_Options],
) -> Any: ...
def to_netcdf(
    obj: xr.Dataset | xr.DataArray | xr.DataTree,
    path: PathArg | IO[bytes] | None = None,
    mode: str = "w",
    *,
    group: str | None = None,
    encoding: Mapping[Any, Any] | None = None,
    unlimited_dims: Any = None,
    auto_complex: bool | None = None,
    invalid_netcdf: bool = False,
    compression: Compression = None,
    engine: str | None = None,
    format: str | None = None,
    write_inherited_coords: bool = False,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    storage_options: StorageOptions = None,
) -> Path | Delayed | memoryview | None:
    """Write the netCDF-4 file that xarray's ``to_netcdf`` writes, compressing on all cores and workers.

    The file is built under a hidden name beside `path`, and appears whole or not at all.

    Parameters
    ----------
    obj : xarray.Dataset, xarray.DataArray or xarray.DataTree
        Its variables may be in memory or in Dask arrays.
    path : path or file object, optional
        Every worker must see this folder. Without a path, the file's bytes are returned.
    mode : {"w", "a"}
        Replace the file, or add to it and overwrite variables of the same names. ``"a"`` works on a copy
        of the file, so a failure leaves the original as it was.
    group, encoding, unlimited_dims, auto_complex, invalid_netcdf, write_inherited_coords
        As in xarray. For a tree, `encoding` and `unlimited_dims` are mappings by the path of a group.
    compression : {"gzip", "zstd", "lzf"}, optional
        The codec, at level 1, of variables whose encoding names none. Only gzip can be
        read by every netCDF program.
    engine : {"netcdf4", "h5netcdf"}, optional
        Whose conventions the file follows. As in xarray, the default is the first that is installed.
    format : {"NETCDF4", "NETCDF4_CLASSIC"}, optional
        As in xarray.
    compute, progress, scheduler
        As for `store`.
    storage_options : mapping or fsspec file system, optional
        As for `load`. A file for a bucket is built in the temporary folder, which every worker must see.

    Returns
    -------
    pathlib.Path
        The file, or with ``compute=False`` a ``dask.delayed`` value that gives it. Without a path, a
        ``memoryview``; for a file object, None.

    Examples
    --------
    >>> import xarray as xr
    >>> ds = xr.Dataset({"tas": ("time", da.arange(6.0, chunks=2))})
    >>> path = h5d.to_netcdf(ds, "tas.nc", compression="gzip", unlimited_dims="time")
    >>> xr.load_dataset(path).tas.values
    array([0., 1., 2., 3., 4., 5.])
    """
    path = with_options(path, storage_options)
    if mode not in ("w", "a"):
        raise ArgumentError(f"mode={mode!r}; expected 'w' or 'a'.")
    if format is not None and format.upper() not in ("NETCDF4", "NETCDF4_CLASSIC"):
        raise ArgumentError(
            f"format={format!r}; expected 'NETCDF4' or 'NETCDF4_CLASSIC'. xarray writes the others."
        )
    resolve_scheduler(scheduler)
    codec = parse_compression(compression)
    groups = groups_of(obj, group, encoding, unlimited_dims, write_inherited_coords)
    chosen = engine_for(
        groups, engine, codec, format=format, invalid_netcdf=invalid_netcdf, auto_complex=auto_complex
    )
    write = partial(
        write_groups, groups, chosen, codec, mode, compute=compute, progress=progress, scheduler=scheduler
    )
    if isinstance(path, str | bytes | PathLike):
        return write(absolute(path))
    if path is not None and not hasattr(path, "write"):
        raise ArgumentError(f"path={path!r}; expected a path, a file object or None.")
    if not compute:
        raise NotImplementedError("to_netcdf() with compute=False is not yet implemented without a path.")
    return _write_to_stream(write, path, mode)


def engine_for(
    groups: Sequence[Group],
    engine: str | None,
    codec: str | None,
    *,
    format: str | None = None,
    invalid_netcdf: bool = False,
    auto_complex: bool | None = None,
) -> Engine:
    """Raises what xarray raises for what the engine cannot hold."""
    if codec is not None and codec not in NETCDF_CODECS:
        raise ArgumentError(f"netCDF has no {codec!r}; choose a compression from {NETCDF_CODECS}, or None.")
    name = _engine_name(engine, invalid_netcdf, codec)
    for each in groups:
        check_for_netcdf(each.dataset, name, invalid_netcdf)
    return Engine(
        name=name,
        format=format,
        invalid_netcdf=invalid_netcdf,
        auto_complex=auto_complex if name == "netcdf4" else None,  # h5netcdf always takes complex numbers.
    )


def _engine_name(engine: str | None, invalid_netcdf: bool, codec: str | None) -> str:
    preferred = xr.get_options().get("netcdf_engine_order", ())  # Older releases lack the option.
    order = [name for name in preferred if name in _MODULES] or list(_MODULES)
    if engine is not None and engine not in _MODULES:
        raise ArgumentError(f"engine={engine!r}; expected 'netcdf4' or 'h5netcdf'.")
    needed = {"h5netcdf"} if invalid_netcdf or codec == "lzf" else set()
    needed |= {"netcdf4"} if codec == "zstd" else set()
    needed |= {engine} if engine else set()
    if len(needed) > 1:
        raise ArgumentError(
            "These options need different engines: invalid_netcdf and 'lzf' h5netcdf, and 'zstd' netcdf4."
        )
    candidates = list(needed) or order
    for name in candidates:
        if find_spec(_MODULES[name]):
            return name
    raise ImportError(f"to_netcdf needs {' or '.join(_MODULES[name] for name in candidates)}; install it.")


def _copy_for_adding(path: Path, copy: Path) -> None:
    if is_url(path):
        storage.copy(path, copy)
    with inspecting(copy if is_url(path) else path, None):
        if not is_url(path):
            copying.copy_file(path, copy)


def write_groups(
    groups: Sequence[Group], engine: Engine, compression: str | None, mode: str, path: Path, **options: Any
) -> Path | Delayed:
    """The options are `compute`, `progress` and `scheduler`.

    Mode "w-" keeps a file that appears meanwhile.
    """
    if storage.exists(path) and not storage.is_file(path):
        raise ExistsError(f"{path} exists and is not a file; choose another path.")
    replaces = None if mode == "w-" else storage.version(path)
    adds, assign = mode == "a" and replaces is not None, partial(assign_through_engine, engine)
    replaces_any = mode == "w" and options["compute"]
    with new_draft(path, "to_netcdf", replaces=replaces, replaces_any=replaces_any, assign=assign) as draft:
        if adds:
            with as_write_error(path):
                _copy_for_adding(path, draft.file)
        variables = write_skeleton(draft.file, "a" if adds else "w", engine, groups, compression)
        return fill_and_publish(draft, variables, **options)


def _write_to_stream(
    write: Callable[[Path], object], stream: IO[bytes] | None, mode: str
) -> memoryview | None:
    """Tasks cannot share a file object, so they write a temporary file."""
    folder = temporary_name(disk.temporary_folder() / "h5dist")
    file = folder / "file"
    with scratch_folder(folder, folder):
        if stream is not None and mode == "a" and stream.seek(0, 2):
            stream.seek(0)
            copying.copy_from_stream(stream, file)
        write(file)
        if stream is None:
            return memoryview(storage.read_bytes(file))
        if stream.seekable():
            stream.seek(0)
            stream.truncate()
        copying.copy_to_stream(file, stream)
    return None
