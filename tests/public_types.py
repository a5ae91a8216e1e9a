"""The return types that users see. Never run: mypy checks this file."""

from typing import assert_type

import xarray as xr
from dask.delayed import Delayed

import dask_h5dist as h5d


def return_types(dataset: xr.Dataset, compute: bool) -> None:
    assert_type(h5d.store(dataset, "run", mode="w"), h5d.Store)
    assert_type(h5d.store(dataset, "run", compute=False), Delayed)
    assert_type(h5d.store(dataset, "run", compute=compute), h5d.Store | Delayed)
    assert_type(h5d.create("run", 4, "f4", partition_size=2).verify(), list[h5d.Problem])
    assert_type(h5d.open_dataset("run"), xr.Dataset)
    assert_type(h5d.select_ids(h5d.open_dataarray("run"), [1]), xr.DataArray)
    h5d.store(dataset, "run", mode="r")  # type: ignore[call-overload]
