"""What is stored comes back identical."""

import subprocess
import sys

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import skip_before


def assert_exact(found, expected):
    xr.testing.assert_identical(found.compute(), expected)
    a, b = (x.to_dataset(name="values") if isinstance(x, xr.DataArray) else x for x in (found, expected))
    assert {n: (v.dims, v.dtype) for n, v in a.variables.items()} == {
        n: (v.dims, v.dtype) for n, v in b.variables.items()
    }
    assert list(a.data_vars) == list(b.data_vars)
    assert {n: type(i) for n, i in a.xindexes.items()} == {n: type(i) for n, i in b.xindexes.items()}


def test_two_trips_and_a_merge(run, tmp_path):
    run.h5dist.store(tmp_path / "a")
    first = h5d.open_dataset(tmp_path / "a")
    h5d.store(first, tmp_path / "b")
    merged = h5d.merge(tmp_path / "b", tmp_path / "b.h5")
    for found in (first, h5d.open_dataset(tmp_path / "b"), h5d.open_dataset(merged)):
        assert all(variable.chunks is not None for variable in found.data_vars.values())
        assert found.image.chunks[0] == found.spectrum.chunks[1] == (2, 2, 2)
        assert_exact(found, run)
    assert_exact(xr.open_dataset(merged, engine="h5dist").load(), run)
    assert_exact(h5d.open_dataarray(merged, "spectrum"), run.spectrum)
    assert h5d.Store(merged).ids.tolist() == run.trainId.values.tolist()


def stacked():
    array = xr.DataArray(
        np.arange(12).reshape(3, 2, 2),
        {"train": [7, 2**63 + 1, 5], "pulse": ["p", "q"]},
        ("train", "pulse", "x"),
    )
    array = array.assign_coords(train=np.array([7, 2**63 + 1, 5], "u8")).stack(shot=["train", "pulse"])
    array.shot.attrs["note"], array.train.attrs["unit"] = "both", "train"
    return array


DAYS = [cftime.Datetime360Day(1, 2, day, microsecond=day) for day in (28, 29, 30)]
ROWS = np.arange(3.0)
CASES = {
    "unnamed": lambda: xr.DataArray(np.ones((3, 2)), attrs={"units": "m"}),
    "numbered": lambda: xr.DataArray(ROWS, name=4),
    "named like a path": lambda: xr.DataArray(ROWS, name="SA1/XGM.energy"),
    "named like its coordinate": lambda: xr.DataArray(ROWS, {"t": ROWS, "data": ("t", ROWS)}, "t", name="t"),
    "string IDs": lambda: xr.DataArray(ROWS, {"name": ["b", "a", "b"]}),
    "time IDs": lambda: xr.DataArray(ROWS, {"t": pd.date_range("2000", periods=3)}),
    "zoned IDs": lambda: xr.DataArray(ROWS, {"t": pd.date_range("2000", periods=3, tz="Europe/Berlin")}),
    "climate calendar": lambda: xr.Dataset(
        {"v": ("t", ROWS), "end": ("t", DAYS)}, {"t": DAYS, "t0": DAYS[0]}
    ),
    "MultiIndex on the rows": lambda: stacked().T,
    "MultiIndex on another axis": stacked,
    "a second index": lambda: xr.DataArray(ROWS, {"k": ("t", [5, 6, 7])}, "t").set_xindex("k"),
    "a variable called flags": lambda: xr.Dataset({"flags": ("t", [1, 2, 3])}),
    "a namesake of a dimension": lambda: xr.Dataset({"x": (("t", "x"), np.ones((3, 2))), "t": ("x", [1, 2])}),
    "paths": lambda: xr.Dataset({"a/b": ("t", ROWS, {"k": 1}), "a/c": ("x", [1])}, {"d/e": ("t", ROWS)}),
    "records": lambda: xr.Dataset({"r": ("t", np.array([(1, 2.0)] * 3, "i2,f4"))}),
    "bytes": lambda: xr.Dataset(
        {"s": ("t", np.array([b"a", b"b", b"c"])), "o": ("t", np.array([b"x"] * 3, object))}
    ),
    "from pandas": lambda: pd.DataFrame({"s": ["a", "b"]}, pd.Index(["u", "v"], name="k")).to_xarray(),
    "no rows": lambda: xr.Dataset({"v": (("t", "x"), np.ones((0, 2)))}, {"t": np.array([], "u8")}),
}


@pytest.mark.parametrize("case", CASES)
def test_unusual_objects(case, tmp_path):
    source = CASES[case]()
    is_array = isinstance(source, xr.DataArray)
    reopen = h5d.open_dataarray if is_array else h5d.open_dataset
    source.h5dist.store(tmp_path / "a", partition_size=2)
    assert_exact(reopen(tmp_path / "a"), source)
    h5d.store(reopen(tmp_path / "a"), tmp_path / "b")
    assert_exact(reopen(h5d.merge(tmp_path / "b", tmp_path / "b.h5")), source)
    if is_array:
        xr.testing.assert_equal(xr.open_dataarray(tmp_path / "a", engine="h5dist"), source)
    else:
        assert_exact(xr.open_dataset(tmp_path / "a", engine="h5dist"), source)


def test_attributes_are_never_interpreted(tmp_path):
    attrs = {"scale_factor": 2, "_FillValue": 1, "units": "days since 2000-01-01", "coordinates": "w"}
    source = xr.Dataset({"v": ("t", [0, 1, 2], attrs), "w": ("t", ROWS)}, {"c": ("t", ROWS)})
    h5d.store(source, tmp_path / "a")
    assert_exact(h5d.open_dataset(tmp_path / "a"), source)


def test_a_coordinate_without_index_gets_none(tmp_path):
    source = xr.DataArray(ROWS, {"t": [4, 5, 6]}).drop_indexes("t")
    assert not h5d.open_dataarray(h5d.store(source, tmp_path / "a").path).xindexes


def test_another_dimension_and_ids(run, tmp_path):
    assert h5d.store(run, tmp_path / "x", dim="x").ids.tolist() == ["left", "mid", "right"]
    assert_exact(h5d.open_dataset(tmp_path / "x"), run)
    bare = run.drop_vars("trainId")
    h5d.store(bare, tmp_path / "given", ids=[1, 2, 3, 4, 5, 2**63 + 1])
    assert h5d.open_dataset(tmp_path / "given").trainId.values.tolist() == [1, 2, 3, 4, 5, 2**63 + 1]
    assert (h5d.store(bare, tmp_path / "named", ids="delay").ids == run.delay.values).all()


def test_a_file_opened_without_dask_is_not_loaded(run, tmp_path, decodes):
    h5d.store(run.image.drop_vars(["time", "delay"]), tmp_path / "a")
    source = xr.open_dataarray(tmp_path / "a", engine="h5dist")
    job = h5d.store(source, tmp_path / "b", compute=False)
    assert not source.variable._in_memory
    assert 2 * 9 * 2 not in decodes
    xr.testing.assert_identical(h5d.open_dataarray(job.compute().path), source)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (xr.DataArray(1), {"dim": "t"}, "no dimension to partition"),
        (xr.DataArray(ROWS), {"dim": "t"}, "no dimension 't'"),
        (xr.DataArray(ROWS, name=(1, 2)), {}, "rename it"),
        (xr.DataArray(ROWS, {"t": ROWS}), {"ids": [7, 8, 9]}, "own labels"),
        (xr.DataArray(ROWS), {"ids": [7, 8]}, "has 3 rows"),
        (xr.DataArray(ROWS), {"ids": "k"}, "no variable along"),
        (xr.Dataset({1: ("t", ROWS)}), {}, "expected a string"),
        (xr.Dataset({"v": ("t", ROWS), "o": ("t", [None, 1, "a"])}), {}, "'o' holds None"),
        (xr.Dataset({"v": ("t", pd.cut([1, 2, 3], 2))}), {}, "'v' has the pandas dtype"),
        (xr.Dataset({"v": ("t", [DAYS[0], cftime.DatetimeNoLeap(1, 1, 1)])}), {}, "one calendar"),
    ],
)
def test_refusals_write_nothing(source, options, message, tmp_path):
    with pytest.raises(h5d.H5DistError, match=message):
        h5d.store(source, tmp_path / "a", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_other_engines_open_a_merged_dataset(engine, run, tmp_path):
    skip_before("xarray", "2026.9", "cannot decode the durations that it writes")
    merged = h5d.merge(h5d.store(run, tmp_path / "a").path, tmp_path / "a.h5")
    options = {"auto_complex": True} if engine == "netcdf4" else {}
    with xr.open_dataset(merged, engine=engine, **options) as found:
        assert found["flags"].values.tolist() == ["OK"] * 6
        xr.testing.assert_equal(found.drop_vars("flags"), run.transpose("trainId", ...))
        assert (found.good.dtype, found.image.attrs["units"], found.title) == (bool, "ADU", "run")


@pytest.mark.parametrize("order", ["dask_h5dist, xarray", "xarray, dask_h5dist"])
def test_the_accessor_in_either_order_of_imports(order):
    code = f"""if True:
        import {order}
        assert xarray.DataArray([1]).h5dist.store and xarray.Dataset().h5dist.store
    """
    assert subprocess.run([sys.executable, "-W", "error", "-c", code]).returncode == 0


def test_loading_the_engine_registers_the_accessor():
    code = "import xarray as xr; xr.backends.list_engines()['h5dist']; xr.Dataset().h5dist.store"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0 and "h5dist" not in result.stderr
