"""Dimensions of ordinary files whose datasets are damaged, deleted or too short."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import spoil_header


@pytest.fixture(params=["earliest", "latest"])
def path(request, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver=request.param) as file:
        scale = file.create_dataset("axes/t", data=np.arange(4), maxshape=(None,))
        scale.make_scale()
        for name, length in (("short/v", 4), ("long/v", 6)):
            file.create_dataset(name, data=np.ones(length)).dims[0].attach_scale(scale)
    return tmp_path / "a.h5"


@pytest.mark.parametrize("name", ["axes", "axes/t", "long/v"])
def test_damage_in_another_group(path, name):
    assert h5d.open_dataset(path, "short").sizes == {"t": 6}
    spoil_header(path, name)
    with pytest.raises(h5d.DamagedError, match=r"a\.h5"):
        h5d.open_dataset(path, "short")


def test_deleted_datasets_are_no_damage(path):
    with h5py.File(path, "r+") as file:
        del file["long/v"]
    assert h5d.open_dataset(path, "short").sizes == {"t": 4}
    with h5py.File(path, "r+") as file:
        del file["axes/t"]
    with pytest.warns(UserWarning, match="lost its dimension scale"):
        assert h5d.open_dataset(path, "short")["v"].shape == (4,)


@pytest.mark.parametrize("fill", [None, "NA"])
def test_text_that_is_shorter_than_its_dimension(tmp_path, fill):
    with netCDF4.Dataset(path := tmp_path / "a.nc", "w") as file:
        file.createDimension("t", None)
        file.createVariable("t", "i4", ("t",))[:] = range(3)
        file.createVariable("v", str, ("t",), fill_value=fill)[0] = "a"
    found = xr.load_dataset(path, engine="h5dist", mask_and_scale=False)["v"]
    assert found.values.tolist() == ["a", fill or "", fill or ""]
