"""Encodings in stores, against what xarray's own `to_netcdf` makes of them."""

import cftime
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import skip_before

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}


def values(rows=6, dtype="f4"):
    found = np.random.default_rng(0).normal(280, 10, (rows, 50)).astype(dtype)
    found[1, 2] = np.nan
    return xr.Dataset({"v": (("t", "x"), found)})


def stored_by_xarray(dataset, encoding):
    dataset.to_netcdf("theirs.nc", encoding=encoding)
    return xr.load_dataset("theirs.nc", decode_cf=False)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "encoding",
    [
        PACKED,
        {**PACKED, "scale_factor": np.float32(-0.01), "add_offset": np.float32(280)},
        {"dtype": "i1", "_Unsigned": "true", "scale_factor": 2.0, "_FillValue": -1},
        {"dtype": "i4", "_FillValue": -9},
        {"dtype": "f4", "missing_value": 1e20},
    ],
)
def test_numbers_are_those_of_xarray(encoding, lazy):
    source = values(dtype="f8" if "missing_value" in encoding else "f4")
    h5d.store(source.chunk(t=2) if lazy else source, "s", encoding={"v": encoding})
    np.testing.assert_array_equal(
        h5d.read("s", "v"), stored_by_xarray(source, {"v": encoding}).v, strict=True
    )
    theirs = xr.load_dataset("theirs.nc")
    for ours in (h5d.open_dataset("s"), xr.open_dataset("s", engine="h5dist")):
        xr.testing.assert_identical(ours, theirs)
        assert ours.v.dtype == theirs.v.dtype
        assert all(ours.v.encoding[key] == theirs.v.encoding[key] for key in encoding)
    xr.testing.assert_identical(xr.load_dataset(h5d.merge("s", "m.nc")).drop_vars("flags"), theirs)
    assert h5d.open_dataset("s", decode_cf=False).v.dtype == encoding["dtype"]


def test_encodings_are_ignored_unless_asked_for():
    source = values()
    source.v.encoding = PACKED
    assert h5d.store(source, "a").dtype == "f4"
    assert h5d.store(source, "b", encoding="keep").dtype == "i2"
    assert h5d.store(source, "c", encoding={"v": {"zlib": True}}).dtype == "f4"


@pytest.mark.parametrize("bad", [280 + 327.68, -1e9, np.inf, 280 - 327.68])
def test_what_the_packing_cannot_hold_raises(bad):
    source = values()
    store = h5d.store(source, "s", encoding={"v": PACKED})
    before, broken = store.version, source.copy(deep=True)
    broken.v[4, 4] = bad
    writes = [
        lambda data: h5d.store(data, "s", mode="w", encoding={"v": PACKED}),
        lambda data: h5d.store(data, "s", append_dim="t"),
        lambda data: h5d.store(data, "s", mode="append"),
        lambda data: h5d.store(data, "s", mode="a"),
        lambda data: h5d.store(data, "s", region={"t": slice(None)}),
        lambda data: store.__setitem__("v", data.v),
    ]
    for write in writes:
        for data in (broken, broken.chunk(t=2)):
            with pytest.raises(h5d.UnsupportedError, match="cannot hold"):
                write(data)
    assert store.version == before


@pytest.mark.parametrize("lazy", [False, True])
def test_to_netcdf_does_not_wrap_either(lazy, tmp_path):
    source = values() + 1000
    with pytest.raises(h5d.UnsupportedError, match="cannot hold"):
        h5d.to_netcdf(source.chunk(t=2) if lazy else source, "a.nc", encoding={"v": PACKED})
    assert not list(tmp_path.iterdir())


def test_gaps_need_a_fill_value():
    with pytest.raises(h5d.UnsupportedError, match="gaps"):
        h5d.store(values(), "s", encoding={"v": {"dtype": "i2", "scale_factor": 0.1}})


def test_later_values_get_the_encoding_of_the_store():
    source = values()
    store = h5d.store(source, "s", encoding={"v": PACKED})
    first = h5d.read("s", "v")
    source.v.encoding = {"dtype": "i1", "scale_factor": 5.0}
    h5d.store(source, "s", append_dim="t", encoding="keep")
    h5d.store(source.chunk(), "s", mode="append")
    h5d.store(h5d.open_dataset("s", decode_cf=False).isel(t=slice(6)), "s", mode="append")
    h5d.store(source.isel(t=[5, 4]), "s", region={"t": slice(0, 2)})
    store["v", 2] = source.v[3]
    np.testing.assert_array_equal(h5d.read("s", "v"), np.vstack([first[[5, 4, 3, 3, 4, 5]], *[first] * 3]))
    with pytest.raises(h5d.ArgumentError, match="packed"):
        store["v", 0] = source.v.values[0]


def test_append_dim_packs_for_a_store_of_packed_numbers():
    raw = stored_by_xarray(values(), {"v": PACKED})
    h5d.store(raw, "s")
    h5d.store(values(), "s", append_dim="t")
    h5d.store(values(), "s", region={"t": slice(6)})
    xr.testing.assert_identical(h5d.open_dataset("s"), xr.concat([raw, raw], "t"))


def test_valid_limits_follow_the_packing():
    source = values()
    source.v.attrs["valid_range"] = np.array([-30000, 30000], "i2")
    source.v.encoding = PACKED
    for name, encoding in {
        "same": "keep",
        "other": {"v": {**PACKED, "add_offset": 0.0, "scale_factor": 0.02}},
    }.items():
        h5d.store(source, name, encoding=encoding)
        with netCDF4.Dataset(h5d.merge(name, f"{name}.nc")) as file:
            assert ("valid_range" in file["v"].ncattrs()) == (name == "same")
        assert h5d.open_dataset(name).v.valid_range.tolist() == [-30000, 30000]


@pytest.mark.parametrize("unit", ["s", "ns"])
@pytest.mark.parametrize(
    "encoding",
    [
        {"units": "hours since 1900-01-01", "calendar": "standard", "dtype": "i4", "_FillValue": -1},
        {"units": "days since 1850-01-01", "dtype": "f8"},
        {"units": "hours since 1-1-1 00:00:0.0", "calendar": "standard", "dtype": "f8"},
    ],
)
@pytest.mark.filterwarnings("ignore:Ambiguous reference date")
def test_times(encoding, unit):
    times = xr.date_range("2000-01-01", periods=6, freq="6h", unit=unit)
    source = xr.Dataset({"when": ("t", times), "span": ("t", times - times[0])}, {"t": times})
    wanted = {"t": encoding, "when": encoding, "span": {"units": "minutes", "dtype": "i4"}}
    h5d.store(source.chunk(t=2), "s", encoding=wanted)
    theirs = stored_by_xarray(source, wanted)
    for name in wanted:
        np.testing.assert_array_equal(h5d.read("s", name), theirs[name], strict=True)
    ours = h5d.open_dataset("s")
    xr.testing.assert_identical(ours, source)
    assert ours.when.dtype == times.dtype and ours.when.encoding["units"] == encoding["units"]


def test_times_that_the_units_cannot_hold_raise():
    def step(text):
        return xr.Dataset({"v": ("t", [1.0])}, {"t": [np.datetime64(text, "ns")]})

    h5d.store(step("2000-01-01"), "s", encoding={"t": {"units": "days since 2000-01-01", "dtype": "i2"}})
    for text in ("2000-01-01T06", "2100-01-01"):
        with pytest.raises(h5d.UnsupportedError, match="cannot hold"):
            h5d.store(step(text), "s", append_dim="t")
    h5d.store(step("2000-01-01"), "free", encoding="keep")
    h5d.store(step("2000-01-01T06"), "free", append_dim="t")
    assert h5d.open_dataset("free").t.dt.hour.values.tolist() == [0, 6]


@pytest.mark.parametrize("encoding", [None, "keep"])
def test_a_climate_calendar_with_lazy_bounds(encoding):
    edges = xr.date_range("2000-01-01", periods=7, calendar="360_day", use_cftime=True)
    source = xr.Dataset({"bounds": (("t", "b"), np.stack([edges[:-1], edges[1:]], 1))}, {"t": edges[:-1]})
    source.t.attrs["bounds"] = "bounds"
    h5d.store(source.isel(t=slice(4)).chunk(t=2), "s", encoding=encoding)
    h5d.store(source.isel(t=slice(4, None)).chunk(), "s", append_dim="t")
    xr.testing.assert_identical(h5d.open_dataset("s").compute(), source)
    with netCDF4.Dataset(h5d.merge("s", "m.nc")) as file:
        assert file["t"].units == file["bounds"].units and file["t"].units.startswith("days")
    xr.testing.assert_identical(h5d.open_dataset("m.nc").compute(), source)
    other = source.isel(t=[0]).assign_coords(t=[cftime.DatetimeNoLeap(2001, 1, 1)])
    with pytest.raises(h5d.H5DistError, match="calendar"):
        h5d.store(other, "s", append_dim="t")


def test_the_engine_honours_decode_options():
    times = xr.date_range("2000-01-01", periods=6, unit="ns")
    source = values().assign(span=("t", times - times[0])).assign_coords(t=times, height=2.0)
    h5d.store(source, "s", encoding={"v": PACKED})

    def opened(**options):
        return xr.open_dataset("s", engine="h5dist", **options)

    assert (
        opened(mask_and_scale=False).v.dtype == "i2" and opened(mask_and_scale={"v": False}).v.dtype == "i2"
    )
    assert opened(decode_timedelta=False).span.units == "nanoseconds"
    assert opened(decode_times=xr.coders.CFDatetimeCoder(use_cftime=True)).t.item(1).day == 2
    assert "height" in opened(decode_coords=False).data_vars
    skip_before("xarray", "2026.9", "cannot decode the durations that it writes")
    xr.testing.assert_identical(xr.decode_cf(opened(decode_cf=False)), opened())


def test_chunks_and_codecs_by_variable():
    smooth = np.round(np.cumsum(np.random.default_rng(0).normal(size=(8, 5000)), 1), 1)
    encoding = {
        "fast": {},
        "small": {"zlib": True, "complevel": 9, "shuffle": False, "chunksizes": (2, 2500)},
        "zstd": {"compression": "zstd", "complevel": 3},
        "raw": {"zlib": False},
    }
    source = xr.Dataset(dict.fromkeys(encoding, (("t", "x"), smooth))).chunk(t=3)
    store = h5d.store(source, "s", encoding=encoding)
    h5d.store(source, "s", append_dim="t")
    store["small", 1, :5] = 0.0
    expected = h5d.open_dataset("s").load()
    assert expected.small.encoding.items() >= encoding["small"].items()
    with h5py.File(h5d.merge("s", "m.h5", delete_partitions=True)) as file:
        small = file["small"]
        assert (small.compression_opts, small.shuffle, small.chunks) == (9, False, (2, 2500))
        assert file["fast"].compression_opts == 1 and "32015" in file["zstd"]._filters
        sizes = {name: file[name].id.get_storage_size() for name in encoding}
        assert sizes["small"] < 0.8 * sizes["fast"] and sizes["raw"] > small.nbytes
        for name in encoding:
            np.testing.assert_array_equal(file[name], expected[name])
    with h5py.File(h5d.merge("m.h5", compression="gzip")) as file:
        assert {file[name].compression_opts for name in encoding} == {1}


def test_arrays_without_labels_take_chunks_and_codec():
    h5d.store(np.ones((4, 6)), "s", encoding={"data": {"chunks": (1, 3), "compression": "lzf"}})
    with h5py.File(h5d.merge("s", "m.h5")) as file:
        assert (file["data"].chunks, file["data"].compression) == ((1, 3), "lzf")
    with pytest.raises(h5d.ArgumentError, match="scale_factor"):
        h5d.store(np.ones(3), "b", encoding={"data": {"scale_factor": 2}})


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("yes", "expected 'keep'"),
        ({"w": {}}, "names"),
        ({"v": {"level": 1}}, "unexpected encoding"),
        ({"v": {"chunksizes": (1,)}}, "2 positive sizes"),
        ({"v": {"zlib": True, "complevel": 10}}, "from 1 to 9"),
        ({"v": {"compression": "szip"}}, "szip"),
        ({"v": {**PACKED, "_FillValue": 1e20}}, "cannot hold"),
        ({"v": {**PACKED, "scale_factor": 0}}, "expected a number"),
        ({"v": {"dtype": "word"}}, "type of numbers"),
    ],
)
def test_bad_encodings_write_nothing(encoding, message, tmp_path):
    with pytest.raises(h5d.H5DistError, match=message):
        h5d.store(values(), "s", encoding=encoding)
    assert not list(tmp_path.iterdir())


PANDAS = {
    "categories": pd.Categorical(["b", None, "", "b"], ["b", "unused", ""], ordered=True),
    "numbers": pd.Categorical([3, 1, None, 3]),
    "counts": pd.array([2**62 + 1, None, -(2**63), 0], "Int64"),
    "whole": pd.array([1, 2, 3, 4], "UInt8"),
    "answers": pd.array([True, None, False, True], "boolean"),
    "reals": pd.array([0.5, None, 2, 3], "Float32"),
}


@pytest.mark.parametrize("name", PANDAS)
def test_pandas_types_come_back(name):
    source = xr.Dataset({"v": ("t", PANDAS[name])})
    h5d.store(source, "s")
    h5d.store(source, "s", append_dim="t")
    h5d.store(source.isel(t=[1]), "s", region={"t": slice(1)})
    expected = PANDAS[name].take([1, 1, 2, 3, 0, 1, 2, 3])
    for found in (h5d.open_dataset("s"), xr.open_dataset(h5d.merge("s", "m.nc"), engine="h5dist")):
        pd.testing.assert_series_equal(pd.Series(found.v.data), pd.Series(expected))
    assert h5d.merge("s", "plain.nc", plain=True).exists()


def test_categories_may_grow_unless_they_are_ordered():
    new = xr.Dataset({"v": ("t", pd.Categorical(["a"]))})
    h5d.store(xr.Dataset({"v": ("t", pd.Categorical(["z"]))}), "s")
    h5d.store(new, "s", append_dim="t")
    assert list(h5d.open_dataset("s").v.data.categories) == ["z", "a"]
    h5d.store(xr.Dataset({"v": ("t", PANDAS["categories"])}), "ordered")
    with pytest.raises(h5d.UnsupportedError, match="ordered"):
        h5d.store(new, "ordered", append_dim="t")


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "cells", [["a", np.nan, "c"], [np.nan, "", "NA"], [b"a\0b", np.nan, b"c"], [b"a", b"", b"c"]]
)
def test_text_with_gaps_or_nuls(cells, lazy):
    source = xr.Dataset({"v": ("t", np.array(cells, object))})
    h5d.store(source.chunk(t=2) if lazy else source, "s")
    h5d.store(source, "s", append_dim="t")
    xr.testing.assert_identical(h5d.open_dataset("s").compute(), xr.concat([source, source], "t"))


def test_gaps_that_come_too_late_become_empty_with_a_warning():
    h5d.store(xr.Dataset({"v": ("t", np.array(["a"], object))}), "s")
    late = da.ones(1).map_blocks(lambda _: np.array([None], object), dtype=object)
    with pytest.warns(UserWarning, match="empty text"):
        h5d.store(xr.Dataset({"v": ("t", late)}), "s", append_dim="t")
    assert h5d.read("s", "v").tolist() == ["a", ""]


def dated(*times):
    return xr.Dataset({"v": ("t", np.array(times))})


@pytest.mark.parametrize(
    ("first", "calendar", "fits", "misfit"),
    [
        (np.datetime64("2001-01-01", "ns"), "proleptic_gregorian", (2002, 1, 1), (2901, 1, 1)),
        (np.datetime64("2001-01-01", "ns"), "360_day", (2002, 1, 1), (2002, 2, 30)),
        (cftime.DatetimeGregorian(1500, 1, 1), "standard", (1582, 10, 15), (1500, 3, 5)),
    ],
)
def test_appended_dates_read_back_as_the_same_days(first, calendar, fits, misfit):
    h5d.store(dated(first), "s", encoding={"v": {"units": "days since 2000-01-01", "calendar": calendar}})
    own = "proleptic_gregorian" if calendar == "standard" else calendar
    h5d.store(dated(cftime.datetime(*fits, calendar=own)), "s", append_dim="t")
    with pytest.raises(h5d.UnsupportedError):
        h5d.store(dated(cftime.datetime(*misfit, calendar=own)), "s", append_dim="t")
    found = h5d.open_dataset("s").v.load()
    assert len(found) == 2 and (found.dt.year[1], found.dt.month[1], found.dt.day[1]) == fits


@pytest.mark.parametrize("write", [h5d.store, h5d.to_netcdf])
def test_both_writers_take_the_same_forms_of_encoding(write):
    ds = xr.Dataset({"v": ("t", [1.0])})
    write(ds, "pairs", encoding={"v": [("dtype", "f4")]})
    assert h5d.read("pairs", "v").dtype == "f4"
    for source, encoding in ((ds, "v"), (ds, {"v": 5}), (xr.DataTree(ds), {"/": {"v": 5}})):
        with pytest.raises(h5d.ArgumentError, match="castable"):
            write(source, "bad", encoding=encoding)


@pytest.mark.parametrize(
    ("first", "encoding", "later"),
    [
        ([1.0], {"v": {"dtype": "i2", "_FillValue": 0}}, [0.2]),
        (pd.array([1], "Int8"), None, np.int8([-128])),
        (pd.array([True], "boolean"), None, [5]),
    ],
)
def test_no_value_turns_into_a_gap_or_a_boolean(first, encoding, later):
    h5d.store(xr.Dataset({"v": ("t", first)}), "s", encoding=encoding)
    with pytest.raises(h5d.UnsupportedError, match=f"holds {later[0]}"):
        h5d.store(xr.Dataset({"v": ("t", later)}), "s", append_dim="t")


@pytest.mark.parametrize("lazy", [False, True])
def test_gaps_that_an_attribute_marks_are_not_packed_as_numbers(lazy):
    ds = xr.Dataset({"v": ("t", [30.0, -999.0], {"_FillValue": -999.0})})
    ds = ds.chunk() if lazy else ds
    h5d.store(ds, "s", encoding={"v": {"dtype": "i2", "scale_factor": 10.0}})
    h5d.store(ds, "s", append_dim="t")
    h5d.store(ds, "s", region={"t": slice(1, 3)})
    np.testing.assert_array_equal(h5d.open_dataset("s").v, [30, 30, np.nan, np.nan])


@pytest.mark.parametrize("attrs", [{"units": "m"}, {"units": "days since 2000-01-01", "calendar": "360_day"}])
def test_numbers_that_replace_encoded_times_keep_their_meaning(attrs):
    times = xr.Dataset({"v": ("t", np.array(["2000-01-01"], "M8[ns]"))})
    h5d.store(times, "s", encoding={"v": {"units": "days since 2000-01-01"}})
    numbers = xr.Dataset({"v": ("t", [45], attrs)})
    with pytest.raises(h5d.ArgumentError, match=r"units|calendar"):
        h5d.store(numbers, "s", append_dim="t")
    h5d.store(numbers, "s", mode="a")
    xr.testing.assert_identical(h5d.open_dataset("s"), numbers)


def test_a_missing_value_comes_back_so_that_xarray_can_write_it():
    ds = xr.Dataset({"v": ("t", [1.0, np.nan])})
    h5d.store(ds, "s", encoding={"v": {"missing_value": -9.0}})
    h5d.open_dataset("s").to_netcdf("a.nc")
    assert xr.load_dataset("a.nc", mask_and_scale=False).v.values.tolist() == [1, -9]


def ordered(*categories):
    return pd.Categorical(categories, categories, ordered=True)


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        (np.array(["2000-01-02"], "M8[s]"), np.array(["2000-01-02T00:00:00.25"], "M8[ms]"), "another type"),
        (pd.array([True, None], "boolean"), pd.array([5, None], "Int8"), "another type"),
        (ordered("low", "high"), ordered("low", "middle", "high"), "another order of categories"),
        (ordered("low", "high"), ordered("high", "low"), "another order of categories"),
        (ordered("low", "middle", "high"), ordered("low", "high"), None),
    ],
)
def test_a_join_never_decodes_values_as_a_type_that_changes_them(first, second, problem):
    encoding = (
        {"v": {"units": "seconds since 2000-01-01", "dtype": "f8"}} if first.dtype.kind == "M" else None
    )
    for path, own in (("a", first), ("b", second)):
        h5d.store(xr.Dataset({"v": ("t", own)}), path, encoding=encoding)
    assert list(h5d.open_dataset(["a", "a"]).v.values[:1]) == list(first[:1])
    if problem:
        with pytest.raises(h5d.ArgumentError, match=f"cannot be joined .* 'v' with {problem}"):
            h5d.open_dataset(["a", "b"])
        for join in (h5d.convert, h5d.shuffle):
            with pytest.raises(h5d.ArgumentError, match=f"'v' with {problem}"):
                join(["a", "b"], "c")
        with pytest.raises(h5d.ArgumentError, match=f"'v' with {problem}"):
            h5d.convert("b", "a", mode="append")
    else:
        for joined in (["a", "b"], h5d.convert(["a", "b"], "c")):
            found = h5d.open_dataset(joined).v.data
            assert (list(found), found.dtype) == ([*first, *second], first.dtype)


@pytest.mark.parametrize("name", [None, "tas"])
def test_convert_keeps_what_decodes_a_variable_and_forgets_its_old_chunks(name):
    dataset = xr.Dataset(
        {"tas": ("time", np.arange(6) / 2 + 280), "rain": (("time", "x"), np.ones((6, 2)))},
        {"time": xr.date_range("2000", periods=6, tz="Europe/Berlin")},
    )
    packing = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1, "chunksizes": (2,)}
    h5d.store(dataset, "a", encoding={"tas": packing}, unlimited_dims=["time", "x"], dim="time")
    found = h5d.open_dataset(h5d.convert("a", "b", name, chunks={"tas": 3}))
    xr.testing.assert_identical(found, dataset[[name]] if name else dataset)
    assert found.encoding["unlimited_dims"] == ({"time"} if name else {"time", "x"})
    assert found.tas.encoding.get("chunksizes", (3,)) == h5d.Store("b").variables["tas"].chunks == (3,)
