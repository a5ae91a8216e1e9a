"""The accessor ``.h5dist`` of Datasets and DataArrays.

Importing the package registers it. The methods import what they need, so that this loads only xarray.
"""

from typing import TYPE_CHECKING, Any

import xarray as xr

if TYPE_CHECKING:
    from dask.delayed import Delayed

    from dask_h5dist._api.handle import Store
    from dask_h5dist._model.arguments import PathArg


@xr.register_dataset_accessor("h5dist")
@xr.register_dataarray_accessor("h5dist")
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

    def store(self, path: "PathArg", **options: Any) -> "Store | Delayed":
        """Write the object as a store. See `dask_h5dist.store` for the options."""
        from dask_h5dist._api.write import store

        return store(self._source, path, **options)

    def select_ids(self, ids: Any, **options: Any) -> xr.Dataset | xr.DataArray:
        """Take all rows that have these IDs. See `dask_h5dist.select_ids` for the options."""
        from dask_h5dist._xarray.align import select_ids

        selected: xr.Dataset | xr.DataArray = select_ids(self._source, ids, **options)
        return selected
