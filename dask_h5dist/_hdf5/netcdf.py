"""What makes a master or merged file valid netCDF-4: dimension scales, time units and fill values."""

import posixpath
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.datasets import create_dataset
from dask_h5dist._model.attributes import FILLS
from dask_h5dist._model.times import CF_UNITS, EPOCH, NOT_A_TIME, own_unit
from dask_h5dist._model.tree import FileTree, TreeDataset

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
TIME_ATTRS = ("units", "calendar", "dtype")
_REFERENCE_LIST = "REFERENCE_LIST"  # On a dimension scale: the datasets and axes that it is attached to.
_REFERENCE_ENTRY = np.dtype([("dataset", h5py.ref_dtype), ("dimension", np.uint32)], align=True)
_BARE_CHUNK = 1024


def is_scale(dataset: Any) -> bool:
    return bool(dataset.shape) and bool(h5py.h5ds.is_scale(dataset.id))


def is_bare(dataset: Any) -> bool:
    """Whether a dataset only marks a dimension, and holds no values."""
    name = dataset.attrs.get("NAME") if is_scale(dataset) else None
    return isinstance(name, bytes) and name.startswith(BARE_DIMENSION.encode())


def _time_attrs(dtype: np.dtype[Any], time_unit: str | None = None) -> dict[str, str]:
    """What the integers of a time type count, in CF's terms, where CF has a word for it."""
    if dtype.kind not in "mM":  # Dates of a climate calendar have their calendar from the user's attributes.
        return {"units": f"{CF_UNITS[time_unit]} since {EPOCH}"} if time_unit else {}
    if (own := own_unit(dtype)) is None:
        return {}
    word = CF_UNITS[time_unit or own]
    if dtype.kind == "M":
        return {"units": f"{word} since {EPOCH}", "calendar": "proleptic_gregorian"}
    return {"units": word, "dtype": f"timedelta64[{own if own.endswith('s') else 's'}]"}


def _gap_attrs(dtype: np.dtype[Any]) -> dict[str, Any]:
    if dtype.kind == "f" and dtype.itemsize in (4, 8):
        return {"_FillValue": dtype.type(np.nan)}
    return {"_FillValue": np.int64(NOT_A_TIME)} if dtype.kind in "mM" else {}


def derived_attrs(entry: TreeDataset) -> dict[str, Any]:
    """The attributes that we may give a dataset for the sake of netCDF readers."""
    attrs = _time_attrs(entry.dtype, entry.time_unit) | _gap_attrs(entry.dtype)
    if entry.dtype.kind == "b":
        attrs["dtype"] = "bool"
    if entry.coordinate:
        attrs["coordinates"] = entry.coordinate
    return attrs


def describe_times(dataset: Any, dtype: np.dtype[Any]) -> None:
    """Give a dataset of times its units, unless it has some of its own."""
    if (attrs := _time_attrs(dtype)) and not any(name in dataset.attrs for name in TIME_ATTRS):
        dataset.attrs.update(attrs)


def mark_gaps(dataset: Any, dtype: np.dtype[Any]) -> None:
    """Have netCDF readers mask NaN and NaT, unless the dataset has a fill value of its own."""
    if not any(name in dataset.attrs for name in FILLS):
        dataset.attrs.update(_gap_attrs(dtype))


def _bare_scale(file: Any, name: str, size: int, is_unlimited: bool) -> Any:
    growth: dict[str, Any] = {"chunks": (_BARE_CHUNK,), "unlimited": [0]} if is_unlimited else {}
    return create_dataset(file, name, (size,), np.dtype(">f4"), **growth)


def name_dimensions(file: Any, tree: FileTree) -> None:
    """Attach a scale to every axis of every dataset."""
    for name, entry in tree.datasets.items():
        if entry.coordinate:
            # xarray takes for a coordinate whatever any variable lists, so the user's are left as they are.
            file[name].attrs["coordinates"] = entry.coordinate
        if entry.time_unit:
            file[name].attrs.update(_time_attrs(entry.dtype, entry.time_unit))
        if entry.dtype.kind not in "bfmM":
            continue
        dataset = file[name]
        describe_times(dataset, entry.dtype)
        if entry.in_partitions:
            mark_gaps(dataset, entry.dtype)
        if entry.dtype.kind == "b" and "dtype" not in dataset.attrs:
            dataset.attrs["dtype"] = "bool"  # netCDF reads HDF5's booleans as int8; xarray heeds this.
    scales: dict[str, Any] = {}
    users: dict[str, list[tuple[Any, int]]] = {}
    for name, entry in tree.datasets.items():
        dataset = h5py.h5d.open(file.id, name.encode())
        for axis, (dim, size) in enumerate(zip(entry.dims, entry.shape, strict=True)):
            if dim not in scales:
                bare = dim in tree.bare_dims
                scales[dim] = _bare_scale(file, dim, size, dim in tree.unlimited) if bare else file[dim].id
                label = f"{BARE_DIMENSION}{size:10d}" if bare else posixpath.basename(dim)
                h5py.h5ds.set_scale(scales[dim], label.encode())
            if dim != name:
                h5py.h5ds.attach_scale(dataset, scales[dim], axis)
                # HDF5 would rewrite this list for each dataset, so we write it once, at the end.
                h5py.h5a.delete(scales[dim], _REFERENCE_LIST.encode())
                users.setdefault(dim, []).append((h5py.h5r.create(dataset, b".", h5py.h5r.OBJECT), axis))
    for dim, entries in users.items():
        h5py.Dataset(scales[dim]).attrs.create(_REFERENCE_LIST, np.array(entries, _REFERENCE_ENTRY))
