"""Reading and writing Zarr, which is an optional dependency."""

import posixpath
import warnings
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask.delayed import Delayed

from dask_h5dist._copy.coding import Coding
from dask_h5dist._copy.routes import TASK_BYTES
from dask_h5dist._copy.trees import Groups, variables_in
from dask_h5dist._dask.block_sizes import block_shape
from dask_h5dist._dask.run import run_once, run_then
from dask_h5dist._draft.file import work_folder
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._model.chunking import fit_chunks
from dask_h5dist._model.dtypes import memory_itemsize
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import (
    ArgumentError,
    ConflictError,
    ExistsError,
    FormatError,
    H5DistError,
    NotFoundError,
    UnsupportedError,
)

_MARKERS = ("zarr.json", ".zgroup", ".zarray")


def _zarr() -> Any:
    if find_spec("zarr") is None:
        raise ImportError("Copying to or from Zarr needs zarr; install the extra dask-h5dist[zarr].")
    import zarr

    return zarr


def is_zarr_folder(path: Path) -> bool:
    return any(storage.is_file(path / name) for name in _MARKERS)


def _names_axes(array: Any) -> bool:
    if array.metadata.zarr_format == 2:
        return "_ARRAY_DIMENSIONS" in array.attrs
    names = array.metadata.dimension_names or ()
    return len(names) == array.ndim and all(names)


def _plain_variable(array: Any, phony: dict[tuple[int, int], str]) -> xr.Variable:
    """As in netCDF, axes of one length share a dimension, unless they belong to one array."""
    keys = [(size, array.shape[:axis].count(size)) for axis, size in enumerate(array.shape)]
    dims = [phony.setdefault(key, f"phony_dim_{len(phony)}") for key in keys]
    blocks = block_shape(array.shape, array.chunks, memory_itemsize(array.dtype), TASK_BYTES)
    values = da.from_array(array, tuple(blocks), name=False) if array.ndim and array.size else array[...]
    return xr.Variable(dims, values, dict(array.attrs), {"chunks": array.chunks})


def groups_of_zarr(path: Path) -> Groups:
    """Numbers stay as they are stored. A lone array becomes the variable "data"."""
    zarr = _zarr()
    place: Any = path
    if is_url(url := place):
        options = {key: value for key, value in url.remote.options.items() if not key.startswith("_")}
        place = zarr.storage.FsspecStore.from_url(url[:], storage_options=options, read_only=True)
    try:
        root = zarr.open(place, mode="r")
    except FileNotFoundError:
        raise NotFoundError(f"No Zarr array or group is at {path}; check the path.") from None
    phony: dict[tuple[int, int], str] = {}
    if isinstance(root, zarr.Array):
        return {"/": xr.Dataset({"data": _plain_variable(root, phony)})}
    # Consolidated metadata goes stale when arrays are added or grow. But a web server lists no folders.
    is_listed = not str(path).startswith(("http:", "https:"))
    if not is_listed and root.metadata.consolidated_metadata is None and not root.members():
        raise FormatError(
            f"{path} has no consolidated metadata, and its server lists no members, so its arrays cannot be "
            "found. Download it, or run zarr.consolidate_metadata where it lies."
        )
    groups, pending = {}, [("/", root)]
    for name, found in pending:
        group = zarr.open_group(place, path=name, mode="r", use_consolidated=False) if is_listed else found
        pending += [(posixpath.join(name, own), child) for own, child in sorted(group.groups())]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Failed to open Zarr store with consolidated")
            # xarray knows how it has spelt fill values in each format of Zarr.
            opened = xr.backends.ZarrStore.open_group(
                place, mode="r", group=name, consolidated=False if is_listed else None
            )
        variables = {
            own: opened.open_store_variable(own) if _names_axes(array) else _plain_variable(array, phony)
            for own, array in sorted(group.arrays())
        }
        for variable in variables.values():
            if variable.dtype.kind in "mM" and pd.isna(variable.attrs.get("_FillValue", 0)):
                del variable.attrs["_FillValue"]  # NaT marks gaps by itself, and no attribute can hold it.
        groups[name] = xr.Dataset(variables, attrs=opened.get_attrs())
    return groups


def _compressors(coding: Coding) -> dict[str, Any]:
    codecs, level = _zarr().codecs, coding.level or 1
    if coding.keeps_codec:
        return {}
    makers = {
        "gzip": partial(codecs.GzipCodec, level=level),
        "zstd": partial(codecs.ZstdCodec, level=level),
        "lz4": partial(codecs.BloscCodec, cname="lz4", shuffle="shuffle"),
        "bitshuffle": partial(codecs.BloscCodec, cname="lz4", shuffle="bitshuffle"),
    }
    if coding.compression is not None and coding.compression not in makers:
        raise ArgumentError(f"Zarr has no {coding.compression!r}; expected one of {list(makers)} or None.")
    return {"compressors": [makers[coding.compression]()] if coding.compression else None}


def check_zarr_target(target: Path, coding: Coding, overwrite: bool) -> None:
    _compressors(coding)
    if is_url(target):
        raise ArgumentError(
            f"{target} is remote, where Zarr cannot appear whole; copy to a disk, and upload."
        )
    if storage.is_taken(target) and not is_zarr_folder(target):
        raise ExistsError(f"{target} exists and is not Zarr, so it is never replaced; choose another path.")
    if storage.is_taken(target) and not overwrite:
        raise ExistsError(f"{target} exists; pass overwrite=True to replace it, or choose another name.")


def _install(work: Path, target: Path, overwrite: bool) -> None:
    with warnings.catch_warnings(), as_write_error(target):
        warnings.filterwarnings("ignore", "Consolidated metadata")  # xarray warns if it is absent.
        _zarr().consolidate_metadata(work / "new")
        is_taken = storage.is_taken(target)
        if is_taken and not (overwrite and is_zarr_folder(target)):
            raise ConflictError(f"Another writer made {target} first; this copy was not kept.")
        try:
            if is_taken:
                disk.rename(target, work / "old")  # No folder can be renamed onto another.
            disk.rename(work / "new", target)
        except BaseException:
            with suppress(OSError):  # Or the old one would be removed with the work folder.
                disk.rename(work / "old", target)
            raise
        disk.sync(target.parent)


def _publish(work: Path, target: Path, overwrite: bool, _written: object) -> Path:
    run_once(work.name, partial(_install, work, target, overwrite))
    disk.remove(work)
    storage.remove_abandoned(target.parent)
    return target


def write_zarr(
    groups: Groups, target: Path, coding: Coding, *, overwrite: bool, **options: Any
) -> Path | Delayed:
    """The options are `compute`, `progress` and `scheduler`."""
    compressors = _compressors(coding)
    for name, variable in variables_in(groups):
        if variable.dtype.kind == "V" or (variable.dtype.metadata or {}).keys() & {"ref"}:
            raise UnsupportedError(
                f"{name!r} holds records or references, for which Zarr has no standard type."
            )
        if variable.dtype.kind == "U":  # Zarr 3 specifies only text of variable length.
            variable.encoding["dtype"] = np.dtypes.StringDType()
        if variable.dtype.kind in "OTU" and "_FillValue" in variable.attrs:
            # xarray cannot spell a fill value for text, and reads this attribute alike.
            variable.attrs.setdefault("missing_value", variable.attrs.pop("_FillValue"))
        chunks = variable.encoding.pop("chunksizes", None)
        chunks = chunks or fit_chunks(variable.shape, memory_itemsize(variable.dtype))
        variable.encoding |= {"chunks": chunks, **compressors} if chunks else compressors
    work = work_folder(target)
    try:
        with as_write_error(target):
            disk.make_scratch_folder(work)
        try:
            writes = [
                group.to_zarr(work / "new", group=name, mode="a", compute=False, consolidated=False)
                for name, group in groups.items()
            ]
        except (TypeError, ValueError) as error:
            if isinstance(error, H5DistError):
                raise
            raise UnsupportedError(f"{target} cannot hold all that is copied: {error}") from error
        finish = partial(_publish, work, target, overwrite)
        result: Path | Delayed = run_then("copy", finish, [w.key for w in writes], arrays=writes, **options)
        return result
    except BaseException:
        disk.remove(work)
        raise
