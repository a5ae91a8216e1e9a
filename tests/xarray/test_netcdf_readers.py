"""Other netCDF readers see in our files what they saw in the source."""

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def merged(source, name="s"):
    """The merged file of a source that both the store and that file give back identical."""
    h5d.store(source, name)
    path = h5d.merge(name, f"{name}.nc")
    for place in (name, path):
        xr.testing.assert_identical(h5d.open_dataset(place).compute(), source.compute())
    return path


def masked(path, name="v"):
    with netCDF4.Dataset(path) as file:
        return file[name][:]


def assert_same_cells(found, expected):
    assert np.ma.getmaskarray(found).tolist() == np.ma.getmaskarray(expected).tolist()
    np.testing.assert_allclose(found.compressed(), expected.compressed(), rtol=1e-6)


def write_packed(attrs, dtype="i2", values=(-300, -200, 0, 200, 300, -1)):
    with netCDF4.Dataset("in.nc", "w") as file:
        file.createDimension("t", len(values))
        variable = file.createVariable("v", dtype, "t", fill_value=-1)
        variable.set_auto_maskandscale(False)
        variable.setncatts(attrs)
        variable[:] = values


@pytest.mark.parametrize(
    "attrs",
    [
        {"scale_factor": 0.01, "add_offset": 273.15, "valid_range": np.array([-200, 200], "i2")},
        {"scale_factor": np.float32(0.1), "valid_min": np.int16(-200), "valid_max": np.int16(200)},
        {"scale_factor": -0.5, "valid_max": np.int16(200)},
        {"_Unsigned": "true", "valid_range": np.array([0, -250], "i2")},
        {"valid_max": np.int16(200)},
    ],
)
def test_valid_limits_mask_the_same_cells(attrs):
    write_packed(attrs)
    path = merged(xr.load_dataset("in.nc", engine="netcdf4"))
    assert_same_cells(masked(path), masked("in.nc"))
    h5d.store(h5d.open_dataset("s"), "again")
    h5d.store(h5d.open_dataset("s"), "again", mode="append")
    h5d.convert("again", "converted")
    assert_same_cells(masked(h5d.merge("converted", "c.nc"))[6:], masked("in.nc"))


def test_limits_whose_packing_is_lost_mask_nothing():
    write_packed({"add_offset": 1000.0, "valid_max": np.int16(400)})
    source = xr.load_dataset("in.nc", engine="netcdf4").drop_encoding()
    assert_same_cells(masked(merged(source)), masked("in.nc"))
    h5d.store(xr.load_dataset("in.nc", engine="netcdf4"), "s", mode="append")
    assert h5d.open_dataset("s").v.attrs == source.v.attrs


@pytest.mark.parametrize(
    ("dtype", "key", "fill"),
    [
        ("i2", "_FillValue", -9999),
        ("u1", "_FillValue", 255.0),
        ("f4", "_FillValue", 1e20),
        ("f8", "_FillValue", -1),
        ("f4", "missing_value", -99.9),
    ],
)
def test_fill_values_have_the_type_of_their_variable(dtype, key, fill):
    values = np.array([1, fill], dtype)
    path = merged(xr.Dataset({"v": ("t", values, {key: fill}), "static": ("x", values, {key: fill})}))
    for name in ("v", "static"):
        assert masked(path, name).mask.tolist() == [False, True]
        with h5py.File(path) as file:
            assert file[name].attrs[key].dtype == dtype
    assert type(h5d.open_dataset(path).v.attrs[key]) is type(fill)
    h5d.to_hdf5(values, "one.h5", attrs={key: fill})
    with h5py.File("one.h5") as file:
        assert file["data"].attrs[key].dtype == dtype


def test_a_fill_value_that_no_cell_can_equal_is_left_out():
    with h5py.File(merged(xr.Dataset({"v": ("t", np.ones(2, "u1"), {"_FillValue": -9999})}))) as file:
        assert "_FillValue" not in file["v"].attrs


def test_gaps_are_marked():
    gaps = {"v": np.array([1, np.nan], "f4"), "when": np.array(["2020", "NaT"], "M8[s]")}
    source = xr.Dataset({n: ("t", v) for n, v in gaps.items()} | {"static": ("x", gaps["v"])})
    path = merged(source)
    for name in source:
        assert masked(path, name).mask.tolist() == [False, True]
    for engine in ("netcdf4", "h5dist"):
        xr.testing.assert_equal(xr.load_dataset(path, engine=engine).reset_coords()[list(source)], source)
    unmasked = xr.load_dataset(path, engine="netcdf4", mask_and_scale=False)
    h5d.store(unmasked.drop_vars("flags"), "s", mode="append")
    xr.testing.assert_equal(xr.load_dataset("s", engine="h5dist").isel(t=[2, 3]), source)


def test_references_to_other_variables_survive_decoding():
    variables = {
        "v": (("t", "y"), np.ones((2, 2)), {"grid_mapping": "crs", "cell_measures": "area: area"}),
        "crs": 0,
        "area": ("y", [1.0, 2]),
        "edges": (("y", "b"), [[0.0, 1], [1, 2]]),
    }
    xr.Dataset(variables, {"y": ("y", [0.5, 1.5], {"bounds": "edges"})}).to_netcdf("in.nc")
    path = merged(xr.load_dataset("in.nc", engine="netcdf4", decode_coords="all"))
    h5d.store(h5d.open_dataset("s"), "again")
    for place in (path, h5d.merge("again", "again.nc")):
        for decode in (True, "all"):
            found, expected = (xr.load_dataset(p, decode_coords=decode) for p in (place, "in.nc"))
            xr.testing.assert_identical(found.drop_vars("flags"), expected)
