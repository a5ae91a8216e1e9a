"""Merged files as netCDF: units of time, unlimited dimensions, and plain merges."""

import shutil
import subprocess

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import skip_before

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def ds():
    edges = xr.date_range("2000-01-01", periods=49, freq="MS", unit="ns")
    values = np.random.default_rng(0).normal(280, 10, (48, 4, 6))
    return xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), values, {"units": "K"}),
            "time_bnds": (("time", "nv"), np.stack([edges[:-1], edges[1:]], 1)),
        },
        {
            "time": ("time", edges[:-1] + np.timedelta64(36, "h"), {"bounds": "time_bnds"}),
            "lat": ("lat", np.linspace(-60, 60, 4), {"units": "degrees_north"}),
            "lon": ("lon", np.arange(0.0, 360, 60), {"units": "degrees_east"}),
        },
    ).chunk(time=20)


@pytest.mark.parametrize("deletes", [False, True])
def test_times_get_the_coarsest_exact_units(ds, deletes):
    ds["span"] = ("time", np.array([*range(47), "NaT"], "m8[m]").astype("m8[ms]"))
    ds["fine"] = ("time", np.arange(48).astype("M8[ns]"))
    ds["made"] = np.datetime64("2020-02-02", "s")
    h5d.store(ds, "s")
    path = h5d.merge("s", "m.nc", delete_partitions=deletes)
    with netCDF4.Dataset(path) as file:
        units = [file[name].units.split()[0] for name in ("time", "time_bnds", "span", "fine", "made")]
        assert units == ["hours", "hours", "minutes", "nanoseconds", "days"]
    skip_before("xarray", "2026.9", "cannot decode the durations that it writes")
    xr.testing.assert_equal(xr.load_dataset(path).drop_vars("flags"), ds)
    for edited in (False, True):
        if edited:
            with h5py.File(path, "r+") as file:
                file.attrs["note"] = "edited"
        for name in ("time", "time_bnds", "span", "fine", "made"):
            np.testing.assert_array_equal(h5d.read(path, name), ds[name], strict=True)
    assert h5d.Store(path).verify() == []
    for copy in (h5d.convert(path, "again").path, h5d.merge(path, "other.nc", compression="lzf")):
        xr.testing.assert_equal(h5d.open_dataset(copy), ds)


def test_a_merged_file_of_times_is_shuffled_and_written_to():
    times = np.arange(8).astype("M8[D]").astype("M8[ns]").reshape(4, 2)
    h5d.store(times, "s", chunks=1)
    path = h5d.merge("s", "m.h5")
    h5d.shuffle(path, "mixed", layout="store")
    np.testing.assert_array_equal(np.sort(h5d.read("mixed"), axis=0), times)
    h5d.to_hdf5(times[:1], path, "data", region=np.s_[3:])
    np.testing.assert_array_equal(h5d.read(path), times[[0, 1, 2, 0]], strict=True)
    with pytest.raises(h5d.UnsupportedError, match="would change"):
        h5d.to_hdf5(times[:1] + 1, path, "data", region=np.s_[3:])


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize(
    "command",
    [
        "cdo -s yearmean -selname,tas IN out.nc",
        "ncrcat IN IN out.nc",
        "nccopy IN out.nc",
        "ncks -d time,3 IN out.nc",
    ],
)
def test_tools_find_what_they_find_in_the_file_of_xarray(ds, command, plain):
    if not shutil.which(command.split()[0]):
        pytest.skip("The tool is not installed.")
    h5d.store(ds, "s")
    h5d.merge("s", "ours.nc", unlimited_dims="time", plain=plain)
    ds.compute().to_netcdf(
        "theirs.nc", unlimited_dims="time", encoding={"time": {"units": "hours since 2000-01-01"}}
    )
    results = []
    for name in ("ours.nc", "theirs.nc"):
        subprocess.run(
            command.replace("IN", name).replace("out", f"out-{name}").split(), check=True, capture_output=True
        )
        results.append(xr.load_dataset(f"out-{name}.nc").drop_vars("flags", errors="ignore"))
    xr.testing.assert_equal(*results)


@pytest.mark.parametrize("ids", [None, [1, 2, 3], ["a", "b", "c"]])
def test_netcdf_extends_an_unlimited_dimension(ids):
    source = xr.Dataset({"v": (("t", "x"), np.ones((3, 2))), "name": ("t", list("abc")), "s": ("x", [1, 2])})
    h5d.store(source, "s", ids=ids, dim="t", unlimited_dims=["t", "x"], partition_size=2)
    path = h5d.merge("s", "m.nc")
    assert h5d.Store(path).verify() == [] and h5d.read(path, "name").tolist() == list("abc")
    assert h5d.merge("s", "m.nc") == path
    with pytest.raises(h5d.ExistsError):
        h5d.merge("s", "m.nc", unlimited_dims=[])
    with netCDF4.Dataset(path, "a") as file:
        file.note = "edited"
    assert h5d.read(path, "name").tolist() == list("abc")
    with netCDF4.Dataset(path, "a") as file:
        assert all(dim.isunlimited() for dim in file.dimensions.values())
        file["v"][3], file["name"][3] = 2, "d"
    assert h5d.read(path, "v")[:, 0].tolist() == [1, 1, 1, 2]
    assert xr.load_dataset(path)["name"].values.tolist() == list("abcd")
    with pytest.raises(h5d.UnknownNameError, match="unlimited_dims"):
        h5d.merge("s", "other.nc", unlimited_dims="y")


def header(path):
    def attrs(node):
        return {key: repr(node.getncattr(key)) for key in node.ncattrs()}

    with netCDF4.Dataset(path) as file:
        variables = {name: (v.dimensions, v.dtype, attrs(v)) for name, v in file.variables.items()}
        return attrs(file), {n: (len(d), d.isunlimited()) for n, d in file.dimensions.items()}, variables


@pytest.mark.parametrize("encoding", [None, "keep"])
def test_a_plain_merge_is_the_file_of_to_netcdf(ds, encoding, scheduler):
    ds = ds.transpose("lat", ...).assign(
        good=ds.tas.isel(lat=0, lon=0, drop=True) > 280, mode=("time", [b"ab"] * 48), name="x"
    )
    ds = ds.assign_coords(height=2.0).drop_vars("time_bnds").assign_attrs(title="run")
    del ds.time.attrs["bounds"]
    if encoding:
        ds.tas.encoding = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
        ds.lat.encoding = {"_FillValue": None}
        ds.time.encoding = {"units": "days since 1850-01-01", "calendar": "standard", "dtype": "f8"}
        ds.encoding["unlimited_dims"] = {"time"}
    h5d.store(ds, "s", dim="time", encoding=encoding)
    h5d.merge("s", "ours.nc", plain=True, scheduler=scheduler)
    ds.compute().to_netcdf("theirs.nc")
    assert header("ours.nc") == header("theirs.nc")
    xr.testing.assert_identical(
        *(xr.load_dataset(name, decode_cf=False) for name in ("ours.nc", "theirs.nc"))
    )
    with h5py.File("ours.nc") as file:
        assert file["tas"].compression == "gzip" and not any(
            "h5dist" in name for name in (*file, *file.attrs)
        )


def test_a_plain_merge_of_arrays():
    store = h5d.store({"a": np.ones((2, 3)), "inner/b": np.arange(2)}, "s", ids=[5, 6])
    store.set_flags(1, "bad")
    with pytest.warns(UserWarning, match="bad"):
        tree = xr.open_datatree(h5d.merge("s", "m.nc", plain=True, compression=None))
    assert tree["inner"].b.sel(sample=6) == 1 and not tree.a.encoding["zlib"]
    h5d.store(xr.DataArray([1, 2], dims="t"), "array")
    xr.testing.assert_identical(
        xr.load_dataarray(h5d.merge("array", "a.nc", plain=True)), xr.DataArray([1, 2], dims="t")
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, h5d.ArgumentError),
        ({"out": "new.nc", "delete_partitions": True}, h5d.ArgumentError),
        ({"out": "taken.nc"}, h5d.ExistsError),
        ({"out": "new.nc"}, h5d.UnwrittenError),
    ],
)
def test_refusals_of_a_plain_merge(options, error, tmp_path):
    h5d.create("s", (4,), "f4", partition_size=2)
    (tmp_path / "taken.nc").write_text("mine")
    with pytest.raises(error):
        h5d.merge("s", plain=True, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["s", "taken.nc"]


def test_a_plain_merge_does_not_pack_what_the_store_holds_unpacked():
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -32768}
    first = xr.Variable("t", [1.0, 2.3456], {"valid_range": np.int16([0, 30000])}, packing)
    h5d.store(xr.Dataset({"v": first}), "s")
    h5d.store(xr.Dataset({"v": ("t", [1000.0])}), "s", append_dim="t")
    found = xr.load_dataset(h5d.merge("s", "m.nc", plain=True)).v
    assert found.values.tolist() == [1, 2.3456, 1000] and found.valid_range.tolist() == [0, 300]


def test_times_with_a_zone_are_written_in_utc():
    times = xr.date_range("2000-01-01T01", periods=2, freq="h", tz="Europe/Berlin")
    ds = xr.Dataset({"v": ("t", times)}, {"t": times})
    h5d.store(ds, "s")
    for path in (h5d.merge("s", "m.nc", plain=True), h5d.to_netcdf(ds, "a.nc")):
        found = xr.load_dataset(path)
        assert found.t.dt.hour.values.tolist() == found.v.dt.hour.values.tolist() == [0, 1]


@pytest.mark.parametrize("chunks", [None, {}])
@pytest.mark.parametrize("fill", [None, 255])
def test_an_enum_survives_a_store_and_a_plain_merge(chunks, fill):
    members = {"clear": 0, "cloudy": 1, "missing": 255}
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("t", 3)
        file.createVariable("v", file.createEnumType("u1", "sky", members), "t", fill_value=fill)[:] = [
            0,
            1,
            255,
        ]
    with xr.open_dataset("a.nc", chunks=chunks) as ds:
        h5d.store(ds if chunks == {} else ds.load(), "s", encoding="keep")
    with netCDF4.Dataset(h5d.merge("s", "m.nc", plain=True)) as file:
        assert (file["v"].datatype.name, file["v"].datatype.enum_dict) == ("sky", members)
        assert file["v"][:].data.tolist() == [0, 1, 255]


def test_a_plain_merge_of_times_with_bounds_that_only_share_the_name_of_a_dimension():
    times = np.array([["2000-01-01", "2000-01-02"]] * 2, "M8[ns]")
    ds = xr.Dataset(
        {"edges": (("run", "time"), times)}, {"time": (("run", "time"), times, {"bounds": "edges"})}
    )
    h5d.store(ds, "s")
    xr.testing.assert_identical(xr.load_dataset(h5d.merge("s", "m.nc", plain=True)), ds)
