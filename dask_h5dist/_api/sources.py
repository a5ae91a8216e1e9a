"""From anything that `store` accepts to a table."""

import sys
from dataclasses import replace
from typing import Any

from dask_h5dist._graphs.table import Table, as_table


def table_of(
    source: Any, *, ids: Any, dim: str | None, flags: Any, path: Any = None, mode: str = "w-"
) -> Table:
    """A type of a higher layer takes part by offering a method `_h5dist_table()`.

    An xarray object that is to extend or finish the store at `path` is matched to that store's structure.
    """
    xarray = sys.modules.get("xarray")
    if xarray and isinstance(source, xarray.Dataset | xarray.DataArray):
        from dask_h5dist._xarray.continuing import continuing_table
        from dask_h5dist._xarray.encode import xarray_table

        if mode in ("append", "resume"):
            table = continuing_table(source, path, mode, ids=ids, dim=dim)
        else:
            table = xarray_table(source, ids=ids, dim=dim)
    else:
        table = source._h5dist_table() if hasattr(type(source), "_h5dist_table") else as_table(source)
        table = replace(table, ids=table.ids if ids is None else ids, dim=table.dim if dim is None else dim)
    return table if flags is None else replace(table, flags=flags)
