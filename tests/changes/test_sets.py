"""Adding, replacing and removing variables, attributes and groups."""

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.changes.folders import assert_holds, files_of
from tests.faults.sources import Counted
from tests.support import assert_same

X = np.arange(12.0).reshape(4, 3)


@pytest.fixture
def ds():
    variables = {"tas": (("time", "lat"), X, {"units": "K"}), "pr": (("time", "lat"), -X)}
    return xr.Dataset(variables, {"time": [5, 6, 7, 8], "lat": [0.0, 10.0, 20.0]}, {"title": "run"})


@pytest.fixture
def s(tmp_path, ds):
    return h5d.store(ds, tmp_path / "s", partition_size=2)


def assert_opens_as(s, expected, group=None):
    xr.testing.assert_identical(h5d.open_dataset(s.path, group), expected)
    with xr.open_dataset(s.master, group=group, engine="h5netcdf") as plain:
        xr.testing.assert_identical(plain.drop_vars("flags", errors="ignore"), expected)


def test_variables_are_added_replaced_and_removed_without_touching_the_others(s, ds):
    before = files_of(s)
    new = xr.Dataset(
        {"mean": ds.tas.mean("time"), "pr": ds.pr.isel(lat=0, drop=True), "n": 4}, attrs={"by": "me"}
    )
    h5d.store(new, s.path, mode="a")
    expected = ds.assign(new).assign_attrs(by="me")
    assert_opens_as(s, expected)
    h5d.store(expected.assign_coords(time=ds.time + 10), s.path, mode="append")
    del s["mean"], s["pr"]
    expected = xr.concat([expected, expected.assign_coords(time=ds.time + 10)], "time", data_vars="minimal")
    assert_opens_as(s, expected.drop_vars(["mean", "pr"]))
    assert files_of(s).items() >= before.items() and len(files_of(s)) == 3


def test_a_deleted_coordinate_is_not_named_any_more(tmp_path, ds):
    s = h5d.store(ds.assign_coords(height=2.0, season=("time", list("abcd"))), tmp_path / "s")
    del s["season"]
    with h5py.File(s.master) as file:
        assert file["tas"].attrs["coordinates"] == "height"
    del s["height"]
    assert_opens_as(s, ds)


def test_bare_arrays_are_added(tmp_path):
    s = h5d.store(X, tmp_path / "s", ids=[1, 2, 3, 4], dim="train")
    h5d.store({"wide": np.ones((4, 5)), "flags": np.arange(4)}, s.path, mode="a")
    assert [v.dims for v in s.variables.values()] == [("train", "dim_0"), ("train", "wide_dim_0"), ("train",)]
    assert_holds(s, "flags", np.arange(4))
    assert s.flags().tolist() == ["OK"] * 4 and s.ids.tolist() == [1, 2, 3, 4]
    h5d.store({name: h5d.read(s.path, name) for name in s.variables}, s.path, ids=s.ids, mode="append")
    assert_holds(s, "data", np.vstack([X, X]))


def test_an_unlimited_dimension_names_the_rows_of_bare_arrays(tmp_path):
    s = h5d.store({"a": X}, tmp_path / "s", unlimited_dims="time")
    h5d.store({"a": X}, s.path, mode="append", unlimited_dims="time")
    h5d.store({"b": np.arange(8)}, s.path, mode="a", unlimited_dims="time")
    assert (s.dim, len(s), list(s.variables)) == ("time", 8, ["a", "b"])
    with pytest.raises(h5d.UnknownNameError, match="unlimited_dims"):
        h5d.store(X, tmp_path / "other", dim="train", unlimited_dims="time")


def test_a_bare_array_that_replaces_a_variable_keeps_its_dimensions(s):
    h5d.store({"tas": X + 1}, s.path, mode="a")
    h5d.store({"lat": np.array([1.0, 2.0, 3.0])}, s.path, mode="a")
    assert s.variables["tas"].dims == ("time", "lat") and h5d.load(s.path, "tas").chunks[0] == (2, 2)
    assert_holds(s, "tas", X + 1)
    assert_holds(s, "lat", np.array([1.0, 2.0, 3.0]))


def test_a_coordinate_is_replaced_on_its_own(s, ds):
    lazy = h5d.load(s.path, "lat")
    coords = {"lat": [3.0, 2.0, 1.0], "time": [1, 2, 3, 4]}
    h5d.store(xr.Dataset(coords=coords), s.path, mode="a")
    assert_opens_as(s, ds.assign_coords(coords))
    assert_same(lazy.compute(), ds.lat.values)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda ds: {"new": np.arange(5)}, "4 rows, not 5"),
        (lambda ds: ds.tas.isel(time=[1, 0, 2, 3]).rename("new"), "other labels along 'time'"),
        (lambda ds: ds.tas.assign_coords(lat=[1, 2, 3]).rename("new"), "other labels along 'lat'"),
        (lambda ds: xr.DataArray([1, 2], dims="lat", name="new"), "'lat' with the length 3, not 2"),
        (lambda ds: ds.tas.isel(time=0).rename("new"), "drop=True"),
        (lambda ds: {"tas/x": np.arange(4)}, "'tas' names both"),
        (lambda ds: {"time": np.arange(4)}, "called 'time'"),
    ],
)
def test_an_addition_that_does_not_fit_changes_nothing(s, ds, source, message):
    before = sorted(s.path.iterdir()), s.version
    with pytest.raises(h5d.ArgumentError, match=message):
        h5d.store(source(ds), s.path, mode="a")
    assert (sorted(s.path.iterdir()), s.version) == before


@pytest.mark.parametrize("coords", [{"height": 10.0}, {"season": ("time", list("dcba"))}])
def test_new_data_does_not_relabel_the_old(tmp_path, ds, coords):
    ds = ds.assign_coords(height=2.0, season=("time", list("abcd")))
    s = h5d.store(ds, tmp_path / "s")
    with pytest.raises(h5d.ArgumentError, match="other values of the coordinate"):
        h5d.store(ds.tas.rename("wind").assign_coords(coords), s.path, mode="a")
    h5d.store(ds.tas.rename("wind"), s.path, mode="a")
    assert_opens_as(s, ds.assign(wind=ds.tas))


def test_marks_outlive_the_variables_that_had_them(s):
    s.set_flags(1, "bad")
    h5d.store({"new": np.arange(4)}, s.path, mode="a")
    del s["tas"], s["pr"]
    assert s.flags().tolist() == ["OK", "bad", "OK", "OK"]


def test_rows_without_variables_take_no_marks(s):
    del s["tas"], s["pr"]
    with pytest.raises(h5d.ArgumentError, match="no flags"):
        s.set_flags(1, "bad")


def test_an_interrupted_addition_is_resumed(s):
    source = Counted(X, 2, limit=1)
    with pytest.raises(RuntimeError, match="stopped"):
        h5d.store({"new": source.array}, s.path, mode="a")
    assert "new" not in s.variables
    s["tas", 0] = 1.0
    source.restart()
    for _ in range(2):
        h5d.store({"new": source.array}, s.path, mode="resume")
    assert len(source.blocks) == 1
    s.partitions[-1].path.unlink()
    h5d.store({"new": source.array}, s.path, mode="resume")
    assert_holds(s, "new", X)


def test_attributes_are_updated(s, ds):
    before = files_of(s)
    s.update_attrs({"history": ["made", "edited"]}, drop=["title"])
    s.update_attrs({"units": "degC"}, "tas")
    s.update_attrs({"axis": "T"}, "time")
    ds.tas.attrs["units"], ds.time.attrs["axis"], ds.attrs = "degC", "T", {"history": ["made", "edited"]}
    assert_opens_as(s, ds)
    assert files_of(s) == before
    with pytest.raises(h5d.UnknownNameError, match="nope"):
        s.update_attrs({}, "nope")


def test_the_units_of_times_cannot_be_changed(tmp_path):
    s = h5d.store(np.arange(3).astype("M8[D]"), tmp_path / "s")
    with pytest.raises(h5d.ArgumentError, match="holds times"):
        s.update_attrs({"units": "hours since 2000-01-01"}, "data")


def test_what_another_tool_added_to_the_master_survives_commits(s):
    with h5py.File(s.master, "r+") as file:
        file["notes"], file.attrs["seen"] = [1, 2], "yes"
    s["tas", 0] = 0.0
    s.tag("first")
    del s["pr"]
    with h5py.File(s.master) as file:
        assert file["notes"][:].tolist() == [1, 2] and s.attrs["seen"] == "yes"
    with pytest.raises(h5d.ArgumentError, match=r"added .* by another tool"):
        h5d.store({"notes": np.arange(4)}, s.path, mode="a")


def test_groups_have_their_own_dimensions(s, ds):
    monthly = ds.isel(time=[0], lat=[0, 1]).assign_attrs(title="monthly")
    g = h5d.store(monthly, s.path, group="/ocean/monthly")
    h5d.store(monthly, s.path, group="ocean/monthly", mode="append")
    assert (len(s), len(g), s.groups, g.attrs) == (4, 2, ["ocean", "ocean/monthly"], {"title": "monthly"})
    assert_opens_as(s, ds)
    assert_opens_as(s, xr.concat([monthly] * 2, "time"), "ocean/monthly")
    s["ocean/monthly/tas", 1] = 7.0
    assert_same(g["tas", 1].compute(), np.full(2, 7.0))
    with pytest.raises(h5d.ExistsError, match="group"):
        h5d.store(X, s.path, group="ocean/monthly")
    with pytest.raises(h5d.ArgumentError, match="both a group and a variable"):
        h5d.store(X, s.path, group="tas/daily")
    h5d.store(X, s.path, group="ocean")
    g.partitions[0].path.unlink()
    assert [problem.kind for problem in s.verify()] == ["damaged"]
    h5d.store(X, s.path, group="ocean", mode="w")
    assert s.groups == ["ocean"] and s.verify() == []
    del s["ocean"]
    assert s.groups == [] and len(files_of(s)) == 2


@pytest.mark.parametrize("group_first", [True, False])
def test_names_that_we_make_up_give_way_to_groups(tmp_path, group_first):
    groups = ["entry/sample", "entry/flags"]
    for group in [*groups, "entry"] if group_first else ["entry", *groups]:
        h5d.store(X, tmp_path / "s", group=group)
    s = h5d.store(X, tmp_path / "s", group="entry", mode="append")
    assert_holds(s, "entry/sample/data", X)
    assert_holds(s, "entry/data", np.vstack([X, X]))
    assert s.dim == "sample_" and s.verify() == []


def test_a_coordinate_that_a_bare_array_replaces_stays_one(tmp_path, ds):
    s = h5d.store(ds.set_coords("pr"), tmp_path / "s")
    h5d.store({"pr": X}, s.path, mode="a")
    xr.testing.assert_identical(h5d.open_dataset(s.path), ds.assign_coords(pr=(ds.pr.dims, X)))


@pytest.mark.parametrize(
    "change",
    [
        lambda t, name: t.__setitem__((name, 0), 1.0),
        lambda t, name: t.update_attrs({"a": 1}, name),
        h5d.Transaction.__delitem__,
    ],
)
@pytest.mark.parametrize("name", ["tas", "lat"])
def test_a_change_to_a_variable_that_has_been_replaced_conflicts(s, change, name):
    values = h5d.read(s.path, name) + 1
    with pytest.raises(h5d.ConflictError), s.transaction() as t:
        change(t, name)
        h5d.store({name: values}, s.path, mode="a")
    assert_holds(s, name, values)


def test_a_group_can_come_before_the_root(tmp_path):
    h5d.store(X, tmp_path / "s", group="g")
    s = h5d.store(X[:1], tmp_path / "s")
    assert_holds(s, "data", X[:1])
    assert_holds(s, "g/data", X)


def test_a_large_variable_without_rows_is_written_by_block(tmp_path, ds):
    depth = da.arange(800 * 800.0, chunks=-1).reshape(800, 800).rechunk((400, 400))
    ds = ds.assign(depth=(("y", "x"), depth))
    s = h5d.store(ds, tmp_path / "s", dim="time")
    assert s.master.stat().st_size < 100_000 and len(s.partitions) == 1 and len(files_of(s)) == 5
    assert h5d.open_dataset(s.path).depth.chunks == depth.chunks
    assert_opens_as(s, ds)
    with pytest.raises(h5d.ArgumentError, match="other values of 'depth'"), pytest.warns(match="token"):
        h5d.store(ds.assign(depth=ds.depth + 1), s.path, dim="time", mode="resume")
    h5d.store(ds, s.path, mode="append")
    with pytest.raises(h5d.ArgumentError, match="'depth' lacks the dimension 'time' and differs"):
        h5d.store(ds.assign(depth=ds.depth + 1), s.path, mode="append")
    s["depth", 399:401, 0] = -1.0
    s["lat", 0] = -5.0
    assert h5d.read(s.path, "depth")[398:402, 0].tolist() == [398 * 800, -1, -1, 401 * 800]
    assert h5d.read(s.path, "lat").tolist() == [-5, 10, 20]


@pytest.mark.parametrize(
    "source",
    [xr.Dataset(attrs={"a": 1}), xr.Dataset({"n": 1.5, "s": "text"}), xr.Dataset(coords={"t": [1, 2]})],
)
def test_stores_without_row_variables(tmp_path, source, ds):
    s = h5d.store(source, tmp_path / "s")
    assert_opens_as(s, source)
    assert s.verify() == [] and s.partitions == () and "Store" in s._repr_html_()
    h5d.store(ds, s.path, mode="a")
    assert_opens_as(s, xr.merge([source, ds], combine_attrs="no_conflicts"))


def test_scalars(tmp_path):
    s = h5d.store(da.ones(4).sum(), tmp_path / "s")
    assert s.shape == () and h5d.read(s.path) == 4
    s = h5d.store({"x": X, "gain": np.float32(2)}, tmp_path / "t")
    assert_holds(s, "gain", np.float32(2))
    assert len(h5d.store({}, tmp_path / "empty")) == 0
    assert len(h5d.store(X, tmp_path / "empty", mode="append")) == 4


def test_a_path_that_is_given_twice_is_refused_in_a_region(tmp_path):
    s = h5d.store({"a/b": X}, tmp_path / "nested")
    twice = {"a": {"b": X + 1}, "a/b": X + 2}
    with pytest.raises(h5d.ArgumentError, match="same path"):
        s[:] = twice
    with pytest.raises(h5d.ArgumentError, match="same path"):
        h5d.store(twice, s.path, mode="r+")
    assert_same(h5d.read(s), X)


def test_the_only_variable_of_a_group_is_assigned_as_it_is_read(s):
    h5d.store(X, s.path, group="g", mode="a")
    s["g"] = s["g"].compute() + 1
    assert_same(h5d.read(s.path, "g"), X + 1)


def test_a_static_variable_takes_the_sign_of_a_zero(s, ds):
    h5d.store(ds.assign(offset=0.0), s.path, mode="a")
    h5d.store(xr.Dataset({"offset": -0.0}), s.path, mode="r+")
    assert np.signbit(h5d.read(s.path, "offset"))


def test_a_handle_contains_its_ids_and_opens_in_xarray(s, ds):
    assert "time" in s
    xr.testing.assert_identical(xr.load_dataset(s), ds)
