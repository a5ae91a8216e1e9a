"""`to_hdf5`."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

import h5py
import numpy as np
from dask.delayed import Delayed

from dask_h5dist._api.assigning import for_region
from dask_h5dist._dask.run import resolve_scheduler
from dask_h5dist._dask.table import checked_array, has_unknown_length
from dask_h5dist._hdf5.attrs import Encoded
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._model.arguments import Compression, PathArg, StorageOptions
from dask_h5dist._model.attributes import is_packed
from dask_h5dist._model.compatibility import Destination
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.names import DEFAULT_DIM
from dask_h5dist._model.urls import with_options
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._to_hdf5.assemble import Assembly
from dask_h5dist._to_hdf5.graph import fit_to_region, new_target, write_dataset
from dask_h5dist._to_hdf5.target import TargetDataset, check_new, existing_target, is_open_here, resolve
from dask_h5dist._xarray.conventions import Scales, netcdf_attrs
from dask_h5dist.errors import ArgumentError, UnsupportedError

_File: TypeAlias = PathArg | h5py.Group


class _Options(TypedDict, total=False):
    region: Any
    compression: Compression
    chunks: Any
    attrs: Mapping[str, Any] | None
    overwrite: bool
    progress: bool | None
    scheduler: Any
    storage_options: StorageOptions


@overload
def to_hdf5(
    source: Any, file: _File, name: str = ..., *, compute: Literal[True] = ..., **options: Unpack[_Options]
) -> Path: ...
@overload
def to_hdf5(
    source: Any, file: _File, name: str = ..., *, compute: Literal[False], **options: Unpack[_Options]
) -> Delayed: ...
@overload
def to_hdf5(
    source: Any, file: _File, name: str = ..., *, compute: bool, **options: Unpack[_Options]
) -> Path | Delayed: ...
def to_hdf5(
    source: Any,
    file: PathArg | h5py.Group,
    name: str = "data",
    *,
    region: Any = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    attrs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    storage_options: StorageOptions = None,
) -> Path | Delayed:
    """Write an array as one dataset of one HDF5 file, from any scheduler.

    The workers compress their blocks into scratch files beside `file`, and one last step moves the
    compressed bytes in. A new file appears whole or not at all. In an existing file a new dataset gets
    its name only once it is whole, and the rest is left alone.

    Parameters
    ----------
    source : array
        A Dask or NumPy array, with blocks of any shape.
    file : path or h5py.Group
        A file, which is created if need be, or a group that is open for writing.
    name : str
        The dataset. Missing groups above it are created.
    region : tuple of slices and integers, optional
        Write this window of an existing dataset, in that dataset's type, chunks and codec. This edits
        the file in place: **a crash during the last step can leave a mix of old and new values that
        nothing marks, or a file that HDF5 cannot open.** A store has no such risk.
    compression, chunks, compute, progress, scheduler
        As for `store`.
    attrs : mapping, optional
        Attributes of a new dataset: numbers, strings and flat sequences of them.
    overwrite : bool
        Whether a new dataset may replace one of the same name.
    storage_options : mapping or fsspec file system, optional
        As for `load`. In a bucket the file must be new, and its scratch files lie in the temporary folder.

    Returns
    -------
    pathlib.Path
        The file, or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Examples
    --------
    >>> _ = h5d.to_hdf5(da.zeros(6, chunks=2), "one.h5", "entry/x")
    >>> _ = h5d.to_hdf5(da.ones(2), "one.h5", "entry/x", region=np.s_[1:3])
    >>> h5d.read("one.h5")
    array([0., 1., 1., 0., 0., 0.])
    """
    file = with_options(file, storage_options)
    plain = encode_attrs(attrs)
    if strange := [key for key, value in plain.items() if isinstance(value, Encoded)]:
        raise UnsupportedError(f"attrs[{strange[0]!r}] cannot be an HDF5 attribute; a store can hold it.")
    if region is not None and (plain or chunks is not None or overwrite):
        raise ArgumentError("attrs, chunks and overwrite are for a new dataset; leave them out with region=.")
    if region is not None:
        source = as_in_dataset(file, name, region, source)
    resolve_scheduler(scheduler)
    path, name, group = resolve(file, name)
    array, dtype = checked_array(source, "The source", scheduler)
    if has_unknown_length(array):
        raise ArgumentError("The source's length is unknown; call compute_chunk_sizes(), or use store().")
    if (group is not None or is_open_here(path)) and not compute:
        raise ArgumentError(f"{path} is open in this process, where no task can reach it; use compute=True.")
    if region is None:
        check_new(path, name, group, overwrite)
        target = new_target(path, name, array, dtype, compression, chunks)
        cells = tuple(map(range, target.shape))
    else:
        target = existing_target(path, name, group)
        if target.dtype.kind == dtype.kind == "O":  # HDF5 takes both str and bytes.
            target = replace(target, dtype=dtype)
        array, cells = fit_to_region(array, target, region)
    assembly = Assembly(target, overwrite, plain)
    return write_dataset(
        assembly, array, cells, group, compute=compute, progress=progress, scheduler=scheduler
    )


def as_in_dataset(file: Any, name: str, region: Any, value: Any) -> Any:
    """`for_region` for a dataset of one HDF5 file or of an open group."""
    path, name, group = resolve(file, name)
    target = existing_target(path, name, group)
    with open_ordinary(path) if group is None else nullcontext(group) as root:
        describe = partial(_destination, root[name], target)
        return for_region(value, region, "The source", describe, to_integers=target.dtype.kind in "iu")


def _destination(dataset: h5py.Dataset, target: TargetDataset) -> Destination:
    scales = Scales(dataset.parent).of(dataset)
    labels = [axis.label for axis in dataset.dims] if "DIMENSION_LABELS" in dataset.attrs else []
    defaults = [DEFAULT_DIM, *(f"dim_{axis}" for axis in range(len(scales)))]
    dims = tuple(
        scale.name if scale else (labels and labels[axis]) or defaults[axis]
        for axis, scale in enumerate(scales)
    )
    coordinates = {scale.name: dataset.file[scale.path] for scale in scales if scale and not scale.bare}

    def numbers(dim: str, key: Any) -> Array | None:
        found = coordinates.get(dim)
        is_plain = found is not None and found.dtype.kind in "iuf" and not is_packed(found.attrs)
        return np.asarray(found)[key] if is_plain else None

    return Destination(
        what=f"{target.name!r} in {target.path}",
        dims=dims,
        shape=target.shape,
        dtype=target.dtype,
        attrs=netcdf_attrs(dataset),
        labels=numbers,
    )
