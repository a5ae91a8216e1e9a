"""How many requests follow each other, opening included. The benchmark counts the same on larger files."""

import time

import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.remote.test_reading import climate
from tests.support import assert_same

VALUES = np.random.default_rng(0).integers(0, 1000, (2000, 1024)).astype("f4")
MIB = 1 << 20
QUIET_SECONDS = 0.4

pytestmark = pytest.mark.slow


@pytest.fixture
def counted(web):
    """It answers once no request has come for a while, so that a slow client seems to need no more trips."""
    last = [0.0]

    def wait_for_the_rest(call, usual):
        last[0] = time.monotonic()
        while time.monotonic() < last[0] + QUIET_SECONDS:
            time.sleep(0.01)
        return usual()

    web.fault = wait_for_the_rest
    return web


def write(kind, folder):
    if kind in ("run", "merged.h5"):
        h5d.store(VALUES, folder / "run", partition_size=125, chunks=1)
        h5d.merge(folder / "run", folder / "merged.h5")
        return sum(path.stat().st_size for path in (folder / "run").iterdir())
    limit = {"growing.h5": (None, 1024), "growing twice.h5": (None, None)}.get(kind)
    with h5py.File(folder / kind, "w", libver="latest" if limit else None) as file:
        file.create_dataset(
            "data", data=VALUES, chunks=(1, 1024), compression=1, shuffle=True, maxshape=limit
        )
    return (folder / kind).stat().st_size


@pytest.mark.parametrize(
    ("kind", "most"),
    [("run", 3), ("merged.h5", 3), ("plain.h5", 5), ("growing.h5", 5), ("growing twice.h5", 5)],
)
def test_one_row_and_the_whole_array(tmp_path, counted, kind, most):
    stored = write(kind, tmp_path)
    assert_same(h5d.load(f"{counted.url}/{kind}?first")[1234].compute(), VALUES[1234])
    trips, size = counted.take()
    assert trips <= most and size < MIB
    assert_same(
        h5d.load(f"{counted.url}/{kind}?second").compute(), VALUES
    )  # Another URL, so nothing is known.
    trips, size = counted.take()
    assert trips <= most + 1 and size < 1.15 * stored


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_opening_twenty_variables(tmp_path, counted, engine):
    source = climate(20)
    source.to_netcdf(tmp_path / "a.nc", engine=engine, encoding={name: {"zlib": True} for name in source})
    found = h5d.open_dataset(f"{counted.url}/a.nc")
    trips, size = counted.take()
    assert trips <= 6 and size < 2 * MIB
    assert found.time.equals(source.time) and list(found) == list(source)


def test_an_opened_variable_takes_one_round_trip(tmp_path, counted):
    noise = np.random.default_rng(0).random((8, 20_000))
    source = xr.Dataset({f"v{n}": ("x", row) for n, row in enumerate(noise)}, {"x": np.arange(20_000)})
    encoding = {name: {"zlib": True} for name in source}
    source.to_netcdf(tmp_path / "a.nc", engine="netcdf4", encoding=encoding)
    found = h5d.open_dataset(f"{counted.url}/a.nc")
    counted.take()
    for name in source:
        assert found[name].equals(source[name])
        assert counted.take()[0] <= 1
