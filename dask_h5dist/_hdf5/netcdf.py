"""What makes a master or merged file valid netCDF-4: dimension scales, time units and fill values."""

import posixpath
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.datasets import create_dataset
from dask_h5dist._model.attributes import FILLS
from dask_h5dist._model.tree import FileTree

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
TIME_ATTRS = ("units", "calendar", "dtype")
_REFERENCE_LIST = "REFERENCE_LIST"  # On a dimension scale: the datasets and axes that it is attached to.
_REFERENCE_ENTRY = np.dtype([("dataset", h5py.ref_dtype), ("dimension", np.uint32)], align=True)
_CF_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


def is_scale(dataset: Any) -> bool:
    return bool(dataset.shape) and bool(h5py.h5ds.is_scale(dataset.id))


def is_bare(dataset: Any) -> bool:
    """Whether a dataset only marks a dimension, and holds no values."""
    name = dataset.attrs.get("NAME") if is_scale(dataset) else None
    return isinstance(name, bytes) and name.startswith(BARE_DIMENSION.encode())


def _time_attrs(dtype: np.dtype[Any]) -> dict[str, str]:
    """What the integers of a time type count, in CF's terms, where CF has a word for it."""
    unit, count = np.datetime_data(dtype) if dtype.kind in "mM" else ("", 0)
    if count != 1 or unit not in _CF_UNITS:
        return {}
    if dtype.kind == "M":
        return {"units": f"{_CF_UNITS[unit]} since 1970-01-01", "calendar": "proleptic_gregorian"}
    return {"units": _CF_UNITS[unit], "dtype": f"timedelta64[{unit if unit.endswith('s') else 's'}]"}


def _gap_attrs(dtype: np.dtype[Any]) -> dict[str, Any]:
    if dtype.kind == "f" and dtype.itemsize in (4, 8):
        return {"_FillValue": dtype.type(np.nan)}
    return {"_FillValue": np.int64(np.iinfo(np.int64).min)} if dtype.kind in "mM" else {}


def derived_attrs(dtype: np.dtype[Any]) -> dict[str, Any]:
    """The attributes that we may give a dataset of this type for the sake of netCDF readers."""
    return _time_attrs(dtype) | _gap_attrs(dtype) | ({"dtype": "bool"} if dtype.kind == "b" else {})


def describe_times(dataset: Any, dtype: np.dtype[Any]) -> None:
    """Give a dataset of times its units, unless it has some of its own."""
    if (attrs := _time_attrs(dtype)) and not any(name in dataset.attrs for name in TIME_ATTRS):
        dataset.attrs.update(attrs)


def mark_gaps(dataset: Any, dtype: np.dtype[Any]) -> None:
    """Have netCDF readers mask NaN and NaT, unless the dataset has a fill value of its own."""
    if not any(name in dataset.attrs for name in FILLS):
        dataset.attrs.update(_gap_attrs(dtype))


def name_dimensions(file: Any, tree: FileTree) -> None:
    """Attach a scale to every axis of every dataset."""
    for name, entry in tree.datasets.items():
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
                scales[dim] = create_dataset(file, dim, (size,), np.dtype(">f4")) if bare else file[dim].id
                label = f"{BARE_DIMENSION}{size:10d}" if bare else posixpath.basename(dim)
                h5py.h5ds.set_scale(scales[dim], label.encode())
            if dim != name:
                h5py.h5ds.attach_scale(dataset, scales[dim], axis)
                # HDF5 would rewrite this list for each dataset, so we write it once, at the end.
                h5py.h5a.delete(scales[dim], _REFERENCE_LIST.encode())
                users.setdefault(dim, []).append((h5py.h5r.create(dataset, b".", h5py.h5r.OBJECT), axis))
    for dim, entries in users.items():
        h5py.Dataset(scales[dim]).attrs.create(_REFERENCE_LIST, np.array(entries, _REFERENCE_ENTRY))
