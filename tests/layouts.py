"""A small store that has all that a layout can: a grid, own axis orders, several sets, and groups."""

import dask.array as da
import numpy as np
import xarray as xr

import dask_h5dist as h5d

FLAGS = ["OK", "OK", "hot", "OK", "OK", "bad"]


def root_dataset():
    # Square, so that the wrong axis gives no error by luck.
    tas = da.arange(36.0, chunks=36).reshape(6, 6).rechunk((3, 2))
    return xr.Dataset(
        {
            "tas": (("lat", "time"), tas, {"units": "K"}),
            "energy": ("time", da.arange(6, chunks=4) * 10),
            "weight": ("lat", np.arange(6) / 2),
            "scale": 2.5,
        },
        {"time": np.arange(100, 106), "lat": np.arange(6) * 15},
        {"title": "run"},
    )


def group_dataset():
    salt = da.arange(12, chunks=12).reshape(3, 4).rechunk(2)
    return xr.Dataset({"salt": (("month", "depth"), salt, {"units": "psu"})}, {"month": [7, 8, 9]}, {"n": 1})


def store_grid(path, *, groups=False):
    h5d.store(root_dataset(), path, dim="time", partition_size="blocks", flags=FLAGS)
    if groups:
        h5d.store(group_dataset(), path, group="sea/monthly", partition_size="blocks")
    return h5d.Store(path)


def store_half_written(path):
    """Row 1 lacks a box of "data", and "energy", which is in the first set, is complete."""
    h5d.create(path, {"energy": (4,), "data": (4, 4)}, "i4", partition_size={"sample": 2, "dim_0": 2})
    store = h5d.Store(path)
    store["energy", :] = np.arange(4)
    store["data", :, :2], store["data", 0, 2:], store["data", 2:, 2:] = 1, 2, 2
    return store


def large_static():
    """A coordinate that is too large for the master, in four blocks."""
    return xr.Dataset(
        {"v": (("time", "y"), da.ones((4, 2), chunks=2))},
        {"mesh": (("y", "x"), da.arange(2, chunks=1)[:, None] + da.zeros((2, 270_000), chunks=(1, 135_000)))},
    )


def regions(store):
    return sorted((partition.variables, str(partition.region)) for partition in store.partitions)
