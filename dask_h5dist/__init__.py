"""Dask arrays and xarray objects in standard HDF5, written by many workers at once.

Examples
--------
>>> import dask_h5dist as h5d
>>> _ = h5d.store(da.arange(6, chunks=2), "run")
>>> int(h5d.load(h5d.merge("run", "run.h5")).sum())
15
"""

import importlib
from typing import TYPE_CHECKING, Any

from dask_h5dist._api import accessor as _accessor  # noqa: F401 (registers `.h5dist`)
from dask_h5dist.errors import (
    AccessError,
    ArgumentError,
    ConflictError,
    DamagedError,
    ExistsError,
    FlagError,
    FormatError,
    H5DistError,
    NotFoundError,
    PeerTimeoutError,
    RemoteError,
    SelectionError,
    StaleError,
    UnknownNameError,
    UnsupportedError,
    UnwrittenError,
    WriteError,
)

if TYPE_CHECKING:
    from dask_h5dist._api.convert import convert
    from dask_h5dist._api.handle import Store
    from dask_h5dist._api.listing import DatasetInfo, list_datasets
    from dask_h5dist._api.read import load, read
    from dask_h5dist._api.records import Partition, Problem, Status, VariableInfo, VersionInfo
    from dask_h5dist._api.repair import repair
    from dask_h5dist._api.shared import allocate_shared
    from dask_h5dist._api.transaction import Transaction
    from dask_h5dist._api.write import create, store
    from dask_h5dist._codecs.kernel import gzip_coder
    from dask_h5dist._copy.api import copy
    from dask_h5dist._merge.api import merge
    from dask_h5dist._netcdf.api import to_netcdf
    from dask_h5dist._shuffle.api import permutation, shuffle
    from dask_h5dist._to_hdf5.api import to_hdf5
    from dask_h5dist._xarray.align import align_ids, select_ids
    from dask_h5dist._xarray.api import open_dataarray, open_dataset

__version__ = "0.2.0"

# Names are imported on first use. xarray imports this package whenever it opens any file, and so do
# `h5dist --help` and the processes of `read`; none of them should have to load Dask.
_NAMES_BY_MODULE = {
    "_api.convert": ("convert",),
    "_api.handle": ("Store",),
    "_api.listing": ("DatasetInfo", "list_datasets"),
    "_api.read": ("load", "read"),
    "_api.records": ("Partition", "Problem", "Status", "VariableInfo", "VersionInfo"),
    "_api.repair": ("repair",),
    "_api.shared": ("allocate_shared",),
    "_api.transaction": ("Transaction",),
    "_api.write": ("create", "store"),
    "_codecs.kernel": ("gzip_coder",),
    "_copy.api": ("copy",),
    "_merge.api": ("merge",),
    "_netcdf.api": ("to_netcdf",),
    "_shuffle.api": ("permutation", "shuffle"),
    "_to_hdf5.api": ("to_hdf5",),
    "_xarray.align": ("align_ids", "select_ids"),
    "_xarray.api": ("open_dataarray", "open_dataset"),
}
_SUBMODULES = ("mapreduce", "objects", "skerch", "structured", "training", "xfel")

__all__ = [
    "AccessError",
    "ArgumentError",
    "ConflictError",
    "DamagedError",
    "DatasetInfo",
    "ExistsError",
    "FlagError",
    "FormatError",
    "H5DistError",
    "NotFoundError",
    "Partition",
    "PeerTimeoutError",
    "Problem",
    "RemoteError",
    "SelectionError",
    "StaleError",
    "Status",
    "Store",
    "Transaction",
    "UnknownNameError",
    "UnsupportedError",
    "UnwrittenError",
    "VariableInfo",
    "VersionInfo",
    "WriteError",
    "align_ids",
    "allocate_shared",
    "convert",
    "copy",
    "create",
    "gzip_coder",
    "list_datasets",
    "load",
    "merge",
    "open_dataarray",
    "open_dataset",
    "permutation",
    "read",
    "repair",
    "select_ids",
    "shuffle",
    "store",
    "to_hdf5",
    "to_netcdf",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _NAMES_BY_MODULE.items():
            if name in names:
                value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, "__version__"})
