"""The accessor ``.h5dist`` of Datasets, DataArrays and DataTrees.

Importing the package registers it. The methods import what they need, so that this loads only xarray.
"""

from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from dask.delayed import Delayed

    from dask_h5dist._api.handle import Store
    from dask_h5dist._model.arguments import PathArg


@xr.register_datatree_accessor("h5dist")
class TreeAccessor:
    """The functions of this package as methods of a DataTree.

    Examples
    --------
    >>> import xarray as xr
    >>> tree = xr.DataTree.from_dict({"ocean": xr.Dataset({"depth": ("x", [10, 20])})})
    >>> tree.h5dist.to_netcdf("tree.nc").name
    'tree.nc'
    """

    def __init__(self, source: Any) -> None:
        self._source = source

    def store(self, path: "PathArg", **options: Any) -> "Store | Delayed":
        """Write the object as a store. See `dask_h5dist.store` for the options."""
        from dask_h5dist._api.write import store

        return store(self._source, path, **options)

    def to_netcdf(self, path: Any = None, mode: str = "w", **options: Any) -> Any:
        """Write the object as a netCDF-4 file. See `dask_h5dist.to_netcdf` for the options."""
        from dask_h5dist import to_netcdf

        return to_netcdf(self._source, path, mode, **options)


@xr.register_dataset_accessor("h5dist")
@xr.register_dataarray_accessor("h5dist")
class Accessor(TreeAccessor):
    """The functions of this package as methods of a Dataset or DataArray.

    Examples
    --------
    >>> import xarray as xr
    >>> ds = xr.Dataset({"energy": ("trainId", [9.1, 9.2, 9.3])}, {"trainId": [7, 7, 8]})
    >>> ds.h5dist.store("run").ids
    array([7, 7, 8])
    >>> ds.h5dist.select_ids([7]).energy.values
    array([9.1, 9.2])
    """

    def select_ids(self, ids: Any, **options: Any) -> xr.Dataset | xr.DataArray:
        """Take all rows that have these IDs. See `dask_h5dist.select_ids` for the options."""
        from dask_h5dist._xarray.align import select_ids

        selected: xr.Dataset | xr.DataArray = select_ids(self._source, ids, **options)
        return selected
