"""The accessor ``.h5dist`` of Datasets and DataArrays. The package imports this, so it imports nothing."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Accessor:
    """The functions of this package as methods of an xarray object.

    Examples
    --------
    >>> import xarray as xr
    >>> ds = xr.Dataset({"energy": ("trainId", [9.1, 9.2, 9.3])}, {"trainId": [7, 7, 8]})
    >>> ds.h5dist.store("run").ids
    array([7, 7, 8])
    >>> ds.h5dist.select_ids([7]).energy.values
    array([9.1, 9.2])
    """

    def __init__(self, source: Any) -> None:
        self._source = source

    def store(self, path: Any, **options: Any) -> Any:
        """Write the object as a store. See `dask_h5dist.store` for the options."""
        from dask_h5dist._api.write import store

        return store(self._source, path, **options)

    def select_ids(self, ids: Any, **options: Any) -> Any:
        """Take all rows that have these IDs. See `dask_h5dist.select_ids` for the options."""
        from dask_h5dist._xarray.align import select_ids

        return select_ids(self._source, ids, **options)


def _register(xarray: ModuleType) -> None:
    if not hasattr(xarray.Dataset, "h5dist"):
        xarray.register_dataset_accessor("h5dist")(Accessor)
        xarray.register_dataarray_accessor("h5dist")(Accessor)


class _Loader:
    """Stands in for xarray's loader until the module has been run."""

    def __init__(self, loader: Any, finder: Any) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register(module)
        # A new list, since another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self._finder]


class _Finder:
    """Waits for xarray to be imported. It finds nothing itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "xarray":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    """Register the accessor now if xarray has been imported, and otherwise as soon as it is."""
    if sys.modules.get("xarray") is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _register(importlib.import_module("xarray"))  # This waits if another thread is still importing it.
