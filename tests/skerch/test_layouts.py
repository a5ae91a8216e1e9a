"""skerch's interface on stores that have a grid, or versions."""

import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist.skerch import DistributedHDF5Tensor as Tensor


def test_a_grid_is_read_with_the_flags_of_all_its_boxes(tmp_path):
    store = h5d.create(tmp_path / "grid", (4, 4), "i4", partition_size=(2, 2))
    data, flags, _ = Tensor.load(store.master)
    data[:, 2:], data[:3, :2] = 2, 1
    assert (data[2].tolist(), flags[::-1].tolist()) == ([1, 1, 2, 2], [b"initialized", b"OK", b"OK", b"OK"])


def test_writes_to_complete_parts_show_at_once(tmp_path):
    data, flags, _ = Tensor.load(h5d.store(np.zeros(4, int), tmp_path / "rows", partition_size=2).master)
    data[1], data[2], flags[0] = 1, 2, "bad"
    assert (data[:].tolist(), flags[0]) == ([0, 1, 2, 0], b"bad")


def test_what_skerch_has_no_layout_for_is_refused(tmp_path):
    array = xr.DataArray(np.ones((2, 2)), dims=("x", "time"))
    with pytest.raises(h5d.FormatError, match="axis 0"):
        Tensor.load(h5d.store(array, tmp_path / "own", dim="time", partition_size=(1, 1)).master)
    with pytest.raises(h5d.ArgumentError, match="partition_size"):
        Tensor.create(str(tmp_path / "a_{}.h5"), (4, 4), (2, 2), "f4")
