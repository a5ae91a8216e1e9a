from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import assert_same


def plain(path, values, **attrs):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan/counts", data=values, compression="gzip").attrs.update(attrs)
        file.attrs.update(site="here", name=path)


@pytest.mark.parametrize("merged", [False, True])
def test_a_store_keeps_everything(h5dist, values, merged):
    coords = {"t": np.arange(10).astype("M8[s]"), "x": ["a", "b", "c"], "late": ("t", np.arange(10) > 4)}
    variables = {"v": (("x", "t"), values.T, {"units": "V"}), "note": ("t", list("abcdefghij")), "gain": 2.5}
    dataset = xr.Dataset(variables, coords, {"setup": {"depth": 1}})
    h5d.store(dataset, "run", dim="t", partition_size=4).set_flags([3], "saturated")
    h5dist("convert", h5d.merge("run", "run.h5") if merged else "run", "new", "--compression", "zstd")
    xr.testing.assert_identical(h5d.open_dataset("new").compute(), dataset)
    store = h5d.Store("new")
    assert (store.compression, len(store.partitions), store.flags()[3]) == ("zstd", 3, "saturated")
    one = h5d.convert("run", "one", "v")
    assert list(one.variables) == ["v"] and h5d.read("one", "x").tolist() == ["a", "b", "c"]
    assert_same(one.ids, store.ids)


def test_stores_are_joined_and_repartitioned(run, values):
    h5d.store(values[:2], "more", ids=[1, 2], dim="train", flags="late", attrs={"unit": "mm"})
    store = h5d.convert(["run", "more"], "run", partition_size=6, mode="w")
    assert_same(h5d.read("run"), np.concatenate([values, values[:2]]))
    assert (store.ids[-3:].tolist(), store.flags()[-3:].tolist()) == ([109, 1, 2], ["OK", "late", "late"])
    assert (len(store.partitions), store.attrs) == (2, {"unit": "mm"})
    h5d.store(values, "bare")
    with pytest.raises(h5d.ArgumentError, match="no IDs"):
        h5d.convert(["run", "bare"], "new")


def test_files_are_joined_in_natural_order(h5dist, values):
    plain("s10.h5", values[:3], units="mm")
    plain("s2.h5", values, units="mm")
    result = h5dist("convert", "s*.h5", "new")
    assert result.stderr.startswith("Warning: ") and "left out: 'name'." in result.stderr
    assert_same(h5d.read("new"), np.concatenate([values, values[:3]]))
    with h5py.File(h5d.Store("new").master) as file:
        assert (file.attrs["site"], file["data"].attrs["units"]) == ("here", "mm")


def test_strings_stay_as_h5py_reads_them():
    plain("text.h5", np.array(["é", "b"], h5py.string_dtype()), empty=h5py.Empty("f4"))
    with pytest.warns(UserWarning, match="'empty' is left out"):
        h5d.convert("text.h5", "new")
    assert h5d.read("new").tolist() == ["é".encode(), b"b"]


@pytest.mark.filterwarnings("error::UserWarning")
def test_what_cannot_be_converted_is_refused_before_writing(values):
    plain("a.h5", values, scale_factor=1.0)
    plain("b.h5", values, scale_factor=2.0)
    with h5py.File("odd.h5", "w") as file:
        file["one"] = 1
        file.create_dataset("links", (2,), h5py.ref_dtype)
    h5d.create("empty", (4,), "f4", partition_size=2)
    for source, name, error, words in [
        (["a.h5", "b.h5"], None, h5d.ArgumentError, "scale_factor"),
        (["a.h5", "b.h5"], "absent", h5d.UnknownNameError, "absent"),
        ("odd.h5", "one", h5d.ArgumentError, "scalar"),
        ("odd.h5", "links", h5d.UnsupportedError, "'links' in"),
        ("odd.h5", None, h5d.ArgumentError, "choose one"),
        ("empty", None, h5d.UnwrittenError, "rows 0:2"),
    ]:
        with pytest.raises(error, match=words):
            h5d.convert(source, "new", name)
    assert not Path("new").exists()


@pytest.mark.parametrize("attrs", [{"scale_factor": 2.0}, {}, {"scale_factor": 1.0, "_Unsigned": "true"}])
def test_an_append_cannot_change_what_the_values_mean(values, attrs):
    plain("a.h5", values, scale_factor=1.0, _FillValue=np.nan)
    plain("b.h5", values, _FillValue=np.nan, **attrs)
    for _ in range(2):
        h5d.convert("a.h5", "new", mode="append")
    with pytest.raises(h5d.ArgumentError, match=r"Cannot append.*(scale_factor|_Unsigned)"):
        h5d.convert("b.h5", "new", mode="append")
    assert_same(h5d.read("new"), np.concatenate([values, values]))


def test_an_append_cannot_change_what_the_ids_mean():
    for unit in ("s", "ms"):
        h5d.store(xr.Dataset({"v": ("t", [1.0, 2.0])}, {"t": ("t", [0, 1], {"units": unit})}), unit)
    with pytest.raises(h5d.ArgumentError, match="'t' with units='s', not 'ms'"):
        h5d.convert("ms", "s", mode="append")


def test_ids_are_neither_mixed_nor_dropped_silently(run, values):
    h5d.store(values, "other", ids=np.arange(10), dim="pulse")
    with pytest.raises(h5d.ArgumentError, match="IDs called 'pulse', not 'train'"):
        h5d.convert(["run", "other"], "new")
    with h5py.File("a.h5", "w") as file:
        file["data"] = values
        file.attrs["unit"] = "mm"
    with pytest.warns(UserWarning, match="IDs of .* are left out"):
        assert h5d.convert(["run", "a.h5"], "new").ids is None


def test_times_with_and_without_a_zone_are_not_mixed():
    for path, zone in (("zoned", "Asia/Tokyo"), ("local", None)):
        h5d.store(
            xr.Dataset({"v": ("t", [1.0, 2.0])}, {"t": pd.date_range("2020", periods=2, tz=zone)}), path
        )
    with pytest.raises(h5d.ArgumentError, match="'t' without a time zone"):
        h5d.convert(["zoned", "local"], "new")
    with pytest.raises(h5d.ArgumentError, match="'t' with a time zone"):
        h5d.convert("local", "zoned", mode="append")
    assert len(h5d.convert(["zoned", "zoned"], "new")) == 4


def test_convert_and_create_take_overwrite(h5dist, run, values):
    plain("a.h5", -values)
    assert "only one" in h5dist("convert", "a.h5", "run", "--overwrite", "--mode", "append", code=1).stderr
    h5dist("convert", "a.h5", "run", "--overwrite")
    assert_same(h5d.read("run"), -values)
    h5dist("create", "run", "--shape", 4, "--dtype", "i4", "--partition-size", 2, "--overwrite")
    assert h5d.Store("run").shape == (4,)
