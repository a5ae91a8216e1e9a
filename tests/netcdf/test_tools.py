"""netCDF's own tools say the same of our file as of xarray's."""

import shutil
import subprocess

import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d

# Each prints its result, or writes it to out.nc.
COMMANDS = [
    "ncdump -s in.nc",
    "nccopy -d 0 -c time/1 in.nc out.nc",
    "ncra -h in.nc out.nc",
    "ncrcat -h in.nc in.nc out.nc",
    "cdo -s --no_history yearmean in.nc out.nc",
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    values = np.random.default_rng(0).normal(280, 10, (48, 4, 6))
    values[3, 1] = np.nan
    dims = ("time", "lat", "lon")
    dataset = xr.Dataset(
        {"tas": (dims, values, {"units": "K"}), "packed": (dims, values), "height": (dims[1:], values[0])},
        {
            "time": xr.date_range("2000-01-01", periods=48, freq="MS"),
            "lat": ("lat", np.linspace(-60, 60, 4), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(0.0, 360, 60), {"units": "degrees_east"}),
        },
    ).chunk(time=20)
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
    encoding = {
        "tas": {"zlib": True, "complevel": 1, "fletcher32": True, "chunksizes": (7, 4, 6)},
        "packed": {**packing, "zlib": True},
    }
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    h5d.to_netcdf(dataset, ours / "in.nc", encoding=encoding, unlimited_dims="time")
    dataset.to_netcdf(theirs / "in.nc", encoding=encoding, unlimited_dims="time")
    return ours, theirs


def result(command, folder):
    out = folder / "out.nc"
    out.unlink(missing_ok=True)
    printed = subprocess.run(command.split(), cwd=folder, check=True, capture_output=True, text=True).stdout
    return xr.load_dataset(out) if "out.nc" in command else xr.Dataset(attrs={"printed": printed})


@pytest.mark.parametrize("command", COMMANDS)
def test_same_result(command, folders):
    if not shutil.which(tool := command.split()[0]):
        pytest.skip(f"{tool} is not installed")
    ours, theirs = (result(command, folder) for folder in folders)
    xr.testing.assert_identical(ours, theirs)
    assert "yearmean" not in command or ours.sizes["time"] == 4
