"""`append_dim`, `region`, templates and trees."""

from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.testing import assert_identical

import dask_h5dist as h5d

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture
def ds():
    values = np.arange(8 * 4 * 3.0).reshape(8, 4, 3)
    return xr.Dataset(
        {"tas": (("time", "y", "x"), values, {"units": "K"}), "total": ("time", values.sum((1, 2)))},
        {"time": xr.date_range("2000-01-01", periods=8), "y": [1, 2, 3, 4], "area": (("y", "x"), values[0])},
        {"title": "run"},
    )


def hidden_work(path):
    return [file.name for file in path.iterdir() if file.suffix in (".plan", ".tmp")]


def template_of(ds):
    return ds.assign(tas=xr.zeros_like(ds.tas.chunk(time=4)))


def fill(ds, path, step, **options):
    return h5d.store(ds[["tas"]].isel(time=step).drop_vars("area"), path, region="auto", **options)


@pytest.mark.parametrize("place", ["new", "replacing", "group", "variable"])
def test_regions_fill_a_template_side_by_side(ds, place, tmp_path):
    options = {"group": "a/b"} if place == "group" else {}
    if place != "new":
        h5d.store(ds.drop_vars("tas") if place == "variable" else ds + 1, "s")
    mode = {"replacing": "w", "variable": "a"}.get(place, "w-")
    h5d.store(template_of(ds), "s", compute=False, mode=mode, **options)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: fill(ds, "s", [row], **options), [0, 1, 2, 3, 4, 5, 6]))
    with pytest.raises(h5d.UnwrittenError):
        h5d.open_dataset("s", options.get("group")).tas.compute()
    store = fill(ds, "s", [7], **options)
    assert_identical(h5d.open_dataset("s", options.get("group")), ds)
    assert store.verify() == [] and hidden_work(tmp_path / "s") == []
    store.partitions[-1].path.unlink()
    assert [problem.kind for problem in store.verify()] == ["damaged"]


def test_regions_from_worker_processes_share_chunks(ds, client, tmp_path):
    h5d.store(xr.zeros_like(ds), "s")
    jobs = [fill(ds, tmp_path / "s", [row], compute=False) for row in range(8)]
    assert not h5d.read("s", "tas").any()
    dask.compute(*jobs)
    assert_identical(h5d.open_dataset("s").tas, ds.tas)


@pytest.mark.parametrize("mode", ["w-", "w"])
def test_a_template_can_still_be_computed(ds, mode):
    if mode == "w":
        h5d.store(np.ones(3), "s")
    job = h5d.store(ds.chunk(time=4), "s", compute=False, mode=mode)
    fill(ds, "s", [5])
    job.compute()
    assert_identical(h5d.open_dataset("s"), ds)


def test_a_packed_template_shows_gaps_where_it_is_unwritten(ds):
    encoding = {"tas": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}}
    h5d.store(template_of(ds), "s", compute=False, encoding=encoding)
    fill(ds, "s", [1])
    np.testing.assert_array_equal(
        h5d.open_dataset("s", unwritten="allow").tas[:3, 0, 0], [np.nan, 12, np.nan]
    )
    found = h5d.open_dataset("s", unwritten="allow", fillvalue={"tas": 7}).tas[:3, 0, 0]
    assert found.values.tolist() == [7, 12, 7]


def test_a_lazy_append_is_a_template_only_for_its_own_rows(ds):
    h5d.store(ds.isel(time=slice(4)), "s")
    h5d.store(template_of(ds).isel(time=slice(4, None)), "s", append_dim="time", compute=False)
    assert len(fill(ds, "s", [0])) == 4
    fill(ds, "s", slice(4, None))
    assert_identical(h5d.open_dataset("s"), ds)


def test_regions_on_other_axes_bring_their_static_variables(ds):
    h5d.store(template_of(ds).assign_coords(area=ds.area * 0), "s", compute=False, partition_size={"y": 2})

    def write(row):
        h5d.store(ds[["tas"]].isel(y=[row]).transpose(), "s", region={"y": slice(row, row + 1)})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert_identical(h5d.open_dataset("s"), ds)


def test_r_plus_changes_values_and_labels_and_nothing_else(ds):
    store = h5d.store(ds, "s")
    new = (ds + 1).assign_coords(time=ds.time + np.timedelta64(1, "h"), y=ds.y * 2)
    h5d.store(new.assign_attrs(title="other"), "s", mode="r+")
    assert_identical(
        h5d.open_dataset("s"), new.assign(tas=new.tas.assign_attrs(units="K")).assign_attrs(ds.attrs)
    )
    assert len(store.history()) == 2


def test_arrays_without_labels():
    h5d.store(np.zeros((2, 2)), "s", append_dim="t")
    h5d.store(np.ones((2, 2)), "s", append_dim="t")
    h5d.store(np.full((2, 1), 5.0), "s", region={"t": slice(1, 3), "dim_0": slice(1, 2)})
    assert h5d.read("s").tolist() == [[0, 0], [0, 5], [1, 5], [1, 1]]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (lambda ds: ds.total.isel(time=[0, 2]), {"region": "auto"}, "contiguous"),
        (lambda ds: ds.tas.isel(x=[0]), {"region": "auto"}, "no labels"),
        (lambda ds: ds.tas.assign_attrs(units="C"), {"mode": "r+"}, "units"),
        (lambda ds: ds.total, {"region": {"time": slice(4, 12)}}, "different dimension sizes"),
        (lambda ds: ds.total.rename("new"), {"region": "auto"}, "non-pre-existing"),
        (lambda ds: ds.total, {"region": "auto", "group": "absent"}, "template"),
        (lambda ds: ds.total, {"region": "auto", "encoding": {"total": {}}}, "encoding was provided"),
        (lambda ds: ds.total, {"region": "auto", "encoding": {"typo": {}}}, "encoding names"),
        (lambda ds: ds, {"append_dim": "time", "encoding": {"typo": {}}}, "encoding names"),
        (lambda ds: ds.isel(time=[0]), {"mode": "a"}, "append_dim"),
        (lambda ds: ds.drop_vars("total"), {"append_dim": "time"}, "the variables"),
        (lambda ds: ds.assign(new=ds.total), {"append_dim": "time"}, "the variables"),
        (lambda ds: ds.isel(x=[0]), {"append_dim": "time"}, "different dimension sizes"),
        (lambda ds: ds.drop_vars("area"), {"append_dim": "y"}, "the variables"),
        (lambda ds: ds, {"append_dim": "time", "mode": "resume"}, "cannot set append_dim"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*written again")
def test_refusals_change_nothing(ds, source, options, message):
    store = h5d.store(ds, "s")
    before = sorted(store.path.iterdir()), store.version
    with pytest.raises(h5d.H5DistError, match=message):
        h5d.store(source(ds), "s", **options)
    assert (sorted(store.path.iterdir()), store.version) == before


def test_an_append_brings_other_variables_in_the_same_commit(ds):
    store = h5d.store(ds, "s")
    store.keep(5)
    later = ds.assign_coords(y=ds.y + 1).assign(mask=("x", [1, 0, 1]))
    with pytest.warns(UserWarning, match=r"changes \['y'\]"):
        h5d.store(later, "s", append_dim="time")
    h5d.store(later.assign(mask=later["mask"] * 0), "s", append_dim="time", mode="a-")
    h5d.store(later[["tas", "total"]].drop_vars("area"), "s", append_dim="time")
    assert_identical(h5d.open_dataset("s"), xr.concat([later] * 4, "time", data_vars="minimal"))
    assert len(store.history()) == 4


@pytest.mark.parametrize("compute", [True, False])
@pytest.mark.parametrize("partition_size", [3, {"time": 4, "x": 2}])
def test_an_append_along_another_dimension_turns_the_rows(ds, partition_size, compute, scheduler):
    encoding = {"tas": {"dtype": "i2", "scale_factor": 0.5}, "time": {"units": "days since 1999-01-01"}}
    h5d.store(ds, "s", partition_size=partition_size, encoding=encoding)
    h5d.store(np.arange(3), "s", group="child")
    with pytest.warns(UserWarning, match="written again"):
        job = h5d.store(ds.chunk(), "s", append_dim="y", compute=compute, scheduler=scheduler)
    if not compute:
        assert_identical(h5d.open_dataset("s"), ds)
        job.compute(scheduler=scheduler)
        job.compute(scheduler="sync")
    store = h5d.store(ds, "s", append_dim="y")
    assert_identical(h5d.open_dataset("s"), xr.concat([ds] * 3, "y", data_vars="minimal"))
    assert (store.dim, store.variables["tas"].dtype, store.groups) == ("y", "i2", ["child"])
    assert store.verify() == [] and hidden_work(store.path) == []


@pytest.mark.filterwarnings("ignore:.*written again")
def test_turning_the_rows_loses_neither_marks_nor_another_write(ds):
    store = h5d.store(ds, "s")
    job = h5d.store(ds, "s", append_dim="y", compute=False)
    store.tag("read by the job")
    store["total", 0] = -1.0
    with pytest.raises(h5d.ConflictError):
        job.compute()
    store.set_flags(0, "bad")
    with pytest.raises(h5d.ArgumentError, match="flags"):
        h5d.store(ds, "s", append_dim="y")
    assert store["total", 0].compute() == -1


def test_in_a_transaction(ds):
    store = h5d.store(xr.zeros_like(ds.isel(time=slice(4))), "s")
    with store.transaction() as t:
        t.store(ds.isel(time=slice(4, None)), append_dim="time")
        with pytest.raises(h5d.ArgumentError):
            t.store(ds.drop_vars("total").assign(new=1), append_dim="time")
        t.store(ds.isel(time=slice(5)), region="auto")
        assert len(store) == 4
    assert_identical(h5d.open_dataset("s"), ds)


@pytest.fixture
def tree(ds):
    return xr.DataTree.from_dict(
        {
            "/": xr.Dataset(coords={"time": ds.time}, attrs={"project": "p"}),
            "/air": ds.chunk(time=4),
            "/air/empty": None,
            "/sea/deep": xr.Dataset({"salt": (("time", "depth"), np.ones((8, 2)))}, {"depth": [5, 50]}),
            "/notes": xr.Dataset({"text": ("n", ["a", "b"]), "scalar": 1}),
        }
    )


def opened(path="s", **options):
    return xr.open_datatree(path, engine="h5dist", **options)


@pytest.mark.parametrize("compute", [True, False])
def test_a_tree_comes_back_identical(tree, scheduler, compute, tmp_path):
    result = tree.h5dist.store(tmp_path / "s", scheduler=scheduler, compute=compute)
    store = result if compute else result.compute(scheduler=scheduler)
    assert_identical(opened(), tree)
    assert len(store.history()) == 1 and hidden_work(store.path) == []


def test_modes_and_options_of_a_tree(tree):
    encoding = {"/air": {"tas": {"dtype": "f4"}}}
    store = h5d.store(tree, "s", encoding=encoding, partition_size={"time": 2}, unlimited_dims="time")
    assert opened()["air"].tas.dtype == "f4" and opened()["air"].encoding["unlimited_dims"] == {"time"}
    assert len(h5d.Store("s", group="sea/deep").partitions) == 4
    with pytest.raises(h5d.ExistsError):
        h5d.store(tree, "s")
    h5d.store(tree["sea"], "s", group="air", mode="w")
    assert sorted(store.groups) == ["air", "air/deep", "notes", "sea", "sea/deep"]
    h5d.store(tree.isel(time=slice(5)), "s", mode="w")
    h5d.store(tree.isel(time=slice(5, None)), "s", append_dim="time")
    assert_identical(opened(), tree)
    assert_identical(xr.open_datatree(h5d.merge("s", "plain.nc", plain=True)), tree)


@pytest.mark.parametrize("exists", [False, True])
def test_a_tree_as_a_template(tree, exists):
    tree = tree.drop_nodes("notes")
    if exists:
        h5d.store(tree, "s")
    zeros = tree.map_over_datasets(
        lambda node: node.assign(xr.zeros_like(node.chunk(time=4) if node else node))
    )
    h5d.store(zeros, "s", compute=False, mode="w")
    for step in (slice(3), slice(3, None)):
        h5d.store(tree.isel(time=step), "s", region="auto")
    assert_identical(opened(), tree)


def test_a_tree_that_fails_leaves_nothing(tree, tmp_path):
    tree["sea/deep"]["broken"] = (
        tree["sea/deep"].salt.chunk().map_blocks(lambda _: 1 / 0, template=tree["sea/deep"].salt.chunk())
    )
    with pytest.raises(ZeroDivisionError):
        h5d.store(tree, "s")
    assert not list((tmp_path / "s").iterdir())


def test_an_append_computes_other_variables_once_to_compare_them(ds):
    h5d.store(ds, "s")
    calls = []
    area = ds.area.variable.chunk().data
    counted = area.map_blocks(lambda block: calls.append(1) or block, meta=area._meta)
    h5d.store(ds.assign_coords(area=(ds.area.dims, counted)).assign(new=1), "s", append_dim="time")
    assert calls == [1] and h5d.open_dataset("s").new == 1


def test_an_append_does_not_pass_over_another_multiindex(ds):
    ds = ds[["tas"]].drop_vars("area").stack(cell=["y", "x"])
    h5d.store(ds, "s")
    later = ds.isel(cell=[2, 1, 0, *range(3, 12)])
    with pytest.warns(UserWarning, match=r"changes \[.*'x'"):
        h5d.store(later, "s", append_dim="time")
    assert_identical(h5d.open_dataset("s").isel(time=slice(8, None)), later)


@pytest.mark.parametrize("kind", ["zoned", "categorical", "stacked"])
def test_a_region_finds_labels_of_pandas(kind):
    labels = {
        "zoned": {"t": pd.date_range("2000", periods=4, freq="h", tz="Europe/Berlin")},
        "categorical": {"t": pd.CategoricalIndex(list("dcba"))},
        "stacked": xr.Coordinates.from_pandas_multiindex(
            pd.MultiIndex.from_product([[2, 1], ["x", "y"]], names=["a", "b"]), "t"
        ),
    }
    ds = xr.Dataset({"v": ("t", [1, 2, 3, 4])}, labels[kind])
    h5d.store(ds, "s")
    h5d.store(ds.isel(t=[1, 2]) * 10, "s", region="auto")
    assert h5d.read("s", "v").tolist() == [1, 20, 30, 4]
    with pytest.raises(h5d.ArgumentError, match="contiguous"):
        h5d.store(ds.isel(t=[3, 2, 1, 0]), "s", region="auto")


def test_an_append_warns_of_changing_labels_that_a_group_inherits():
    child = xr.Dataset({"v": (("t", "x"), [[1, 2]])})
    tree = xr.DataTree.from_dict({"/": xr.Dataset({"floor": ("x", [5, 5])}, {"x": [1, 2]}), "a": child})
    h5d.store(tree, "s")
    with pytest.warns(UserWarning, match=r"changes \['x'\]"):
        h5d.store(tree.isel(x=[1, 0]), "s", append_dim="t")
    assert opened().x.values.tolist() == [2, 1] and opened().floor.values.tolist() == [5, 5]


@pytest.mark.parametrize("lacks_a_group", ["source", "store"])
def test_an_append_never_leaves_a_tree_that_cannot_be_opened(tree, lacks_a_group):
    first, later = (
        tree.drop_nodes("sea") if which == lacks_a_group else tree for which in ("store", "source")
    )
    h5d.store(first, "s")
    with pytest.raises(h5d.ArgumentError, match="'/sea/deep' would have length 8"):
        h5d.store(later, "s", append_dim="time")
    assert_identical(opened(), first)
