"""Values keep their meaning through appends, joins and windows."""

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._to_hdf5.api import as_in_dataset
from dask_h5dist._xarray.structure import Structure

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cube():
    return xr.DataArray(np.arange(8.0).reshape(2, 2, 2), dims=("t", "y", "x"), name="v", attrs={"units": "m"})


def decoded(path="s"):
    return xr.load_dataset(path, engine="h5dist")


def packed(dtype="i2"):
    values = ("t", np.array([10, 20], dtype), {"scale_factor": 0.1})
    return h5d.store(xr.Dataset({"v": values}), "s")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"units": "m"}, {"units": "km"}),
        ({"unitSI": 1.0}, {"unitSI": 1e3}),
        ({"calendar": "noleap"}, {"calendar": "360_day"}),
        ({"_FillValue": -1}, {"_FillValue": -2}),
        ({}, {"scale_factor": 2}),
    ],
)
def test_other_meanings_are_not_mixed(old, new):
    h5d.store(np.ones(2), "s", attrs=old)
    h5d.store(np.ones(2), "k", attrs=new)
    for mix in (
        lambda: h5d.store(np.ones(2), "s", attrs=new, mode="append"),
        lambda: h5d.store(xr.DataArray(np.ones(2), dims="sample", attrs=new), "s", mode="append"),
        lambda: h5d.convert("k", "s", mode="append"),
        lambda: h5d.convert(["s", "k"], "both"),
        lambda: h5d.open_dataarray(["s", "k"]),
    ):
        with pytest.raises(h5d.ArgumentError, match=next(iter(new))):
            mix()
    assert h5d.Store("s").attrs == old and len(h5d.read("s")) == 2


def test_other_spellings_of_one_meaning_are_kept():
    attrs = {"scale_factor": 0.1, "calendar": "noleap"}
    for name, own in (("a.h5", attrs), ("b.h5", {"scale_factor": [0.1], "calendar": np.bytes_("365_day")})):
        with h5py.File(name, "w") as file:
            file.create_dataset("v", data=[1, 2]).attrs.update(own)
    h5d.convert("?.h5", "s")
    h5d.shuffle("?.h5", "shuffled")
    assert h5d.open_dataarray("s").attrs == h5d.open_dataset("shuffled").v.attrs == attrs


@pytest.mark.parametrize("mode", ["append", "w"])
def test_a_waiting_job_is_not_resumed_in_other_units(cube, mode):
    h5d.store(cube, "s")
    h5d.store((cube.chunk(t=1) + 1).assign_attrs(cube.attrs), "s", mode=mode, compute=False)
    with pytest.raises(h5d.ArgumentError, match="units='m', not 'km'"):
        h5d.store((cube.chunk(t=1) / 1000).assign_attrs(units="km"), "s", mode="resume")


def test_an_append_may_leave_out_or_repeat_what_is_stored():
    h5d.store(np.ones(2), "s", ids=[1, 2], dim="train", attrs={"units": "m", "title": "a"})
    h5d.store(np.ones(1), "s", ids=[3], mode="append")
    store = h5d.store(np.ones(1), "s", ids=[4], attrs={"units": "m", "title": "b"}, mode="append")
    assert (store.dim, store.attrs) == ("train", {"units": "m", "title": "b"})
    with pytest.raises(h5d.ArgumentError, match="'train', not 'pulse'"):
        h5d.store(np.ones(1), "s", ids=[5], dim="pulse", mode="append")


@pytest.mark.parametrize("key", ["valid_max", "flag_values"])
def test_relabelling_earlier_rows_warns(cube, key):
    h5d.store(cube.assign_attrs({key: 9}), "s")
    h5d.store(cube.assign_attrs({key: 9.0}), "s", mode="append")
    with pytest.warns(UserWarning, match=f"{key}.*earlier rows"):
        h5d.store(cube.assign_attrs({key: 1}), "s", mode="append")


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_decoded_values_are_kept_out_of_a_packed_store(dtype):
    store, values = packed(dtype), decoded()
    for write in (
        lambda: h5d.store(values, "s", mode="append"),
        lambda: h5d.store(values.drop_encoding().chunk(), "s", mode="append"),
        lambda: store.__setitem__(("v", slice(None)), values.v),
        lambda: store.__setitem__(slice(None), values),
        lambda: store.write(0, values),
    ):
        with pytest.raises(h5d.ArgumentError, match="packed"):
            write()
    raw = xr.load_dataset("s", engine="h5dist", mask_and_scale=False)
    store["v", ::-1] = raw.v
    h5d.store(raw, "s", mode="append")
    np.testing.assert_allclose(decoded().v, [2, 1, 1, 2])


def test_bare_floats_are_not_taken_for_packed_integers():
    store = packed()
    with pytest.raises(h5d.ArgumentError, match="packed"):
        store["v", 0] = 3.0
    with pytest.raises(h5d.ArgumentError, match="packed"):
        h5d.store({"v": np.ones(2)}, "s", mode="append")
    store["v", 0] = 30
    np.testing.assert_allclose(decoded().v, [3, 2])


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_masked_cells_get_the_stored_fill_value(dtype):
    store = h5d.store(xr.Dataset({"v": ("t", np.array([1, -9], dtype), {"_FillValue": -9})}), "s")
    values = decoded()
    store["v", :] = values.v[::-1]
    h5d.store(values.chunk(), "s", mode="append")
    assert h5d.read("s").tolist() == [-9, 1, 1, -9]


def test_nan_that_was_never_a_fill_value_stays_nan():
    store = h5d.store(xr.Dataset({"v": ("t", [1, np.nan], {"_FillValue": -9.0})}), "s")
    store["v", :] = value = xr.DataArray([np.nan, 2], dims="t", name="v")
    h5d.store(value.to_dataset(), "s", mode="append")
    np.testing.assert_array_equal(h5d.open_dataset("s").v, [np.nan, 2, np.nan, 2])


@pytest.mark.parametrize("lazy", [False, True])
def test_values_are_placed_by_name(cube, lazy):
    store = h5d.store(cube * 0, "s")
    value = cube.chunk() if lazy else cube
    store[:] = value.transpose("x", "t", "y")
    np.testing.assert_array_equal(h5d.read("s"), cube)
    store.write(0, -value.transpose("t", "x", "y"))
    np.testing.assert_array_equal(h5d.read("s"), -cube)
    store[0] = value[1].T
    store[1] = value[0, :, 0]  # Along y, though NumPy would lay it along x.
    assert h5d.read("s").tolist() == [[[4, 5], [6, 7]], [[0, 0], [2, 2]]]


def test_a_store_takes_back_what_it_gave(cube):
    store = h5d.store(cube, "s", dim="x")
    store[:] = h5d.open_dataarray("s").compute()
    assert h5d.open_dataarray("s").identical(cube)


def test_values_that_do_not_fit_a_window(cube):
    store = h5d.store(cube.assign_coords(t=[5, 6]), "s")
    with pytest.raises(h5d.ArgumentError, match="dimensions"):
        store[:] = cube.rename(x="z")
    with pytest.raises(h5d.ArgumentError, match="units"):
        store[:] = cube.assign_attrs(units="km")
    with pytest.warns(UserWarning, match="labelled t="):
        store[:] = cube.assign_coords(t=[6, 5])


def test_floats_of_any_library_are_not_taken_for_packed_integers():
    store = h5d.store(xr.Dataset({"v": (("t", "x"), np.ones((1, 2), "i2"), {"scale_factor": 0.1})}), "s")
    for value in (pd.DataFrame([[1.0, 2.0]]), memoryview(np.ones(2))):
        with pytest.raises(h5d.ArgumentError, match="packed"):
            store[:] = value


def test_what_a_netcdf_variable_knows_is_checked(cube):
    netcdf = pytest.importorskip("netCDF4")
    stores = {"packed": packed("f4"), "order": h5d.store(cube, "cube")}
    unpacked = ("n", np.ones(2, "f4"), {"scale_factor": 0.1})
    xr.Dataset({"packed": unpacked, "order": cube.T}).to_netcdf("a.nc", engine="netcdf4")
    with netcdf.Dataset("a.nc") as file:
        for (problem, store), path in zip(stores.items(), ("s", "cube"), strict=True):
            with pytest.raises(h5d.ArgumentError, match=problem):
                h5d.store({"v": file[problem]}, path, mode="append")
            with pytest.raises(h5d.ArgumentError, match=problem):
                store[:] = file[problem]
    with h5py.File("a.nc") as file, pytest.raises(h5d.ArgumentError, match="order"):
        stores["order"][:] = file["order"]


def test_every_kind_of_value_is_checked_for_its_meaning():
    store = h5d.store(np.zeros(2), "s", ids=[7, 8], attrs={"unit": "m", "missing_value": -1})
    series = pd.Series([1.0, 2.0])
    series.attrs["unit"] = "km"
    with h5py.File("a.h5", "w") as file:
        file.create_dataset("v", data=[1, 2]).attrs["unit"] = "km"
        for value in (series, file["v"], h5d.store(np.ones(2), "k", attrs=series.attrs)):
            with pytest.raises(h5d.ArgumentError, match="unit='m', not 'km'"):
                store[:] = value
    with pytest.raises(h5d.ArgumentError, match="fill value -1, not -9"):
        store[:] = xr.DataArray([-9, 1], attrs={"_FillValue": -9})
    with pytest.warns(UserWarning, match="labelled"):
        store[:] = pd.Series([1.0, 2.0], [8, 7])
    store[:] = h5d.store(np.array([3.0, 4.0]), "other", ids=[7, 8], attrs={"title": "a"})
    assert h5d.read("s").tolist() == [3, 4]


def test_unnamed_axes_match_by_position(cube):
    store = h5d.store(np.zeros((2, 2, 2)), "s")
    store[:] = cube.T
    np.testing.assert_array_equal(h5d.read("s"), cube.T)


def test_a_region_of_a_file_is_placed_by_name(cube):
    xr.zeros_like(cube).assign_coords(x=[1, 2]).to_netcdf("a.nc", engine="h5netcdf")
    np.testing.assert_array_equal(
        h5d.read(h5d.to_hdf5(cube.T.chunk(), "a.nc", "v", region=np.s_[:]), "v"), cube
    )
    with pytest.raises(h5d.ArgumentError, match="units"):
        as_in_dataset("a.nc", "v", np.s_[:], cube.assign_attrs(units="km"))
    with pytest.warns(UserWarning, match="labelled x="):
        as_in_dataset("a.nc", "v", np.s_[:], cube.assign_coords(x=[2, 1]))
    with h5py.File("b.h5", "w") as file:
        file["v"], file["packed"] = np.zeros((2, 2)), np.zeros(2, "i2")
        file["packed"].attrs["scale_factor"] = 0.1
        np.testing.assert_array_equal(as_in_dataset(file, "v", np.s_[:], cube[0].T), cube[0].T)
        file["v"].dims[0].label, file["v"].dims[1].label = "y", "x"
        np.testing.assert_array_equal(as_in_dataset(file, "v", np.s_[:], cube[0].T), cube[0])
    for value in (np.ones(2), xr.DataArray([1, 2])):
        with pytest.raises(h5d.ArgumentError, match="packed"):
            as_in_dataset("b.h5", "packed", np.s_[:], value)


@pytest.mark.parametrize(
    ("first", "data", "expected"),
    [
        (("lat", "b"), da.ones((8, 3, 4), chunks=(2, 3, 4)), "time"),
        (("lat", "b"), da.ones((8, 3, 4), chunks=(8, 3, 2)), "lon"),
        (("lat", "b"), da.ones((8, 3, 4), chunks=(2, 1, 4)), "lat"),
        (("other", "b"), np.ones((8, 3, 4)), "time"),
        (("lat", "b"), da.ones((2, 3, 1), chunks=1), "lat"),
    ],
)
def test_default_dimension(first, data, expected):
    source = xr.Dataset({"a_bnds": (first, np.ones((3, 2))), "tas": (("time", "lat", "lon"), data)})
    assert h5d.store(source, "s").dim == expected
    assert h5d.open_dataset("s").identical(source)


def test_the_structure_keeps_unknown_fields():
    known = Structure.from_extra({"xarray": {"roles": {"v": {}}}})
    extra = known.to_extra()
    extra["xarray"]["later"], extra["xarray"]["roles"]["v"]["later"] = [1], 2
    assert Structure.from_extra(extra) == known
    assert Structure.from_extra(extra).to_extra() == extra


def test_reading_the_attributes_does_not_warn():
    attrs = h5d.store(np.ones(2), "s", attrs={"a": 1}).attrs
    assert (attrs.pop("absent", None), attrs.setdefault("a", 2)) == (None, 1)
