"""Labels and names of dimensions, where stores are joined or copied in part."""

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d

pytestmark = [pytest.mark.usefixtures("in_tmp_path"), pytest.mark.filterwarnings("error::UserWarning")]

JOINS = {
    "convert": lambda: h5d.convert(["a", "b"], "c"),
    "shuffle": lambda: h5d.shuffle(["a", "b"], "c"),
    "append": lambda: h5d.convert("b", "a", mode="append"),
}


def store_two(first, second):
    for path, dims in ("a", first), ("b", second):
        h5d.store(xr.Dataset({"v": (tuple(dims), np.ones((2,) * len(dims)))}), path)


def stacked():
    return xr.Dataset({"v": (("l", "m"), [[1, 2], [3, 4]])}, {"l": [5, 6], "m": [7, 8]}).stack(t=["l", "m"])


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(("first", "second"), [("tx", "xt"), ("txy", "tyz")])
def test_a_join_refuses_a_dimension_on_another_axis(join, first, second):
    store_two(first, second)
    with pytest.raises(h5d.ArgumentError, match="'v' with its axes in another order"):
        JOINS[join]()


@pytest.mark.parametrize("join", JOINS)
def test_a_join_warns_of_other_names_of_dimensions(join):
    store_two("tx", "ty")
    with pytest.warns(UserWarning, match=r"'v' has the dimensions \('t', 'y'\)"):
        assert h5d.open_dataset(JOINS[join]()).sizes == {"t": 4, "x": 2}


@pytest.mark.parametrize("join", JOINS)
def test_unnamed_axes_join_any(join):
    store_two("tx", ["sample", "dim_0"])
    assert h5d.open_dataset(JOINS[join]()).sizes == {"t": 4, "x": 2}


def test_a_list_warns_that_the_first_says_what_flags_mean():
    for path, meanings in ("a", "good bad"), ("b", "bad good"):
        h5d.store(xr.Dataset({"v": ("t", [0, 1], {"flag_meanings": meanings})}), path)
    with pytest.warns(UserWarning, match="'flag_meanings' of 'v'"):
        assert h5d.open_dataset(["a", "b"]).v.flag_meanings == "good bad"


def test_an_append_keeps_the_stores_own_list_of_coordinates():
    plain = xr.Dataset({"v": ("t", [1]), "w": ("t", [2])})
    h5d.store(plain, "a")
    h5d.store(plain.set_coords("w"), "b")
    xr.testing.assert_identical(h5d.open_dataset(JOINS["append"]()), plain.isel(t=[0, 0]))


def test_one_variable_without_its_multiindex():
    h5d.store(stacked(), "a")
    with pytest.warns(UserWarning, match="coordinates l, m label"):
        h5d.convert("a", "b", "v")
    with pytest.warns(UserWarning, match="label what is shuffled: l, m"):
        h5d.shuffle("a", "c", variables="v")
    found = h5d.open_dataset(h5d.shuffle("a", "d", variables=["v", "l", "m"]))
    xr.testing.assert_identical(found, stacked().isel(t=h5d.permutation(4, seed=0)))


def test_a_group_without_the_coordinates_that_it_inherits():
    leaf = xr.Dataset({"v": ("t", [1, 2])})
    tree = xr.DataTree.from_dict({"top": xr.Dataset(coords={"t": [5, 6]}), "top/leaf": leaf})
    h5d.store(tree, "a")
    with pytest.warns(UserWarning, match="coordinates /top/t label"):
        h5d.convert("a", "b", "top/leaf")
    with pytest.warns(UserWarning, match="label what is shuffled: /top/t"):
        h5d.shuffle("a", "c", variables="top/leaf")
    h5d.convert("a", "d", "top")
    assert xr.open_datatree("d")["leaf"].t.values.tolist() == [5, 6]


def test_times_without_their_zone():
    h5d.store(xr.Dataset({"v": ("t", [1])}, {"t": pd.date_range("2000", periods=1, tz="Asia/Tokyo")}), "a")
    with pytest.warns(UserWarning, match="time zone of 't'"):
        assert h5d.read(h5d.convert("a", "b", "t"))[0] == np.datetime64("1999-12-31T15")
    with pytest.warns(UserWarning, match="time zones .* 't'"):
        h5d.shuffle("a", "c", layout="shards")


@pytest.mark.parametrize("text", ["a", ""])
def test_a_plain_merge_keeps_the_gaps_of_categories(text):
    h5d.store(xr.Dataset({"v": ("t", pd.Categorical([text, None, "b"]))}), "a")
    found = xr.load_dataset(h5d.merge("a", "a.nc", plain=True)).v
    assert found.isnull().values.tolist() == [False, True, False] and found[0] == text


def test_a_shuffle_does_not_read_a_files_numbers_as_booleans():
    h5d.store(xr.Dataset({"v": ("t", pd.array([True, None], "boolean"))}), "a")
    with h5py.File("b.h5", "w") as file:
        file["v"] = np.array([5, 6], "i1")
        file["v"].attrs["_FillValue"] = np.int8(-128)
    with pytest.raises(h5d.ArgumentError, match="plain numbers would be read as"):
        h5d.shuffle(["a", "b.h5"], "c")


def test_a_read_warns_of_other_dimensions():
    store_two("tyx", "txy")
    with pytest.warns(UserWarning, match="joined by position"):
        assert h5d.read(["a", "b"]).shape == (4, 2, 2)


def test_zarr_gets_the_levels_of_a_multiindex_and_zoned_times_in_utc():
    pytest.importorskip("zarr")
    times = pd.date_range("2000", periods=4, tz="Europe/Berlin")
    h5d.store(stacked().assign_coords(when=("t", times)), "a")
    with pytest.warns(UserWarning, match="in UTC"):
        found = xr.open_zarr(h5d.copy("a", "a.zarr"), consolidated=False)
    assert (found.l.values.tolist(), found.m.values.tolist()) == ([5, 5, 6, 6], [7, 8, 7, 8])
    assert (found.when.values == times.tz_convert(None).values).all()
