"""Selection and alignment by ID."""

import tracemalloc

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.support import run_python

BIG = 2**63 + 1


def labelled(ids, dtype="u8"):
    """Each row holds its own position, counted from 1."""
    return xr.DataArray(np.arange(1, len(ids) + 1, dtype="i2"), {"train": np.array(ids, dtype)})


@pytest.mark.parametrize(
    ("ids", "rows"),
    [
        (12, [5, 6]),
        ([BIG, 12, 10, 12], [8, 5, 6, 1, 5, 6]),
        (np.array([9.0, 0.0]), [7, 3]),
        ([], []),
        (slice(9, 12), [1, 2, 5, 6, 7]),
        (slice(-5, 9.5), [3, 7]),
        (slice(BIG, None), [8]),
        (slice(BIG + 1, None), []),
    ],
)
def test_select(ids, rows, tmp_path):
    source = labelled([10, 11, 0, 999999, 12, 12, 9, BIG])
    found = h5d.open_dataarray(h5d.store(source, tmp_path / "a").path).h5dist.select_ids(ids)
    assert found.chunks and found.train.dtype == "u8" and found.values.tolist() == rows


@pytest.mark.parametrize("absent", [BIG - 1, float(BIG), -1, 0.5])
def test_a_near_miss_is_missing(absent):
    source = labelled([0, BIG, 2**64 - 1])
    with pytest.raises(h5d.UnknownNameError, match="No row has the train"):
        h5d.select_ids(source, [absent])
    assert not h5d.select_ids(source, [absent], missing="drop").size


def test_select_by_text_time_and_level():
    assert h5d.select_ids(
        labelled(["ab", "c", "ab"], "U2"), ["ab", "abc"], missing="drop"
    ).values.tolist() == [1, 3]
    times = labelled(["2020-01-02", "2020-01-01"], "M8[ns]")
    assert h5d.select_ids(times, ["2020-01-01", pd.Timestamp("2020-01-02")]).values.tolist() == [2, 1]
    shots = labelled([4, 5]).expand_dims(pulse=[0, 1], axis=1).stack(shot=["train", "pulse"])
    xr.testing.assert_identical(h5d.select_ids(shots, [5], dim="train"), shots[2:])


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.sampled_from([0, 1, 2, BIG, BIG + 1]), max_size=6), min_size=1, max_size=3),
    st.sampled_from(["inner", "outer", "left"]),
)
def test_joins_agree_with_sets_of_pairs(lists, join):
    rows = [{(i, ids[:n].count(i)): n + 1 for n, i in enumerate(ids)} for ids in lists]
    combine = set.intersection if join == "inner" else set.union
    pairs = list(rows[0]) if join == "left" else sorted(combine(*map(set, rows)))
    for found, own in zip(h5d.align_ids(*map(labelled, lists), join=join), rows, strict=True):
        assert list(zip(found.train.values.tolist(), found.entry.values.tolist(), strict=True)) == pairs
        assert (found.dtype, found.train.dtype) == ("i2", "u8")
        assert found.values.tolist() == [own.get(pair, 0) for pair in pairs]
        assert join == "inner" or found.present.values.tolist() == [pair in own for pair in pairs]


def test_broadcast_and_mixed_types():
    trains, pulses = labelled([4, -1, 1], "i8"), labelled([1, 1, 2, 4])
    a, b = h5d.align_ids(trains, pulses, join="inner", repeats="broadcast")
    assert (a.train.values.tolist(), (10 * a + b).values.tolist()) == ([1, 1, 4], [31, 32, 14])
    a, b = h5d.align_ids(trains, pulses, join="left", repeats="broadcast")
    assert (a.values.tolist(), b.values.tolist()) == ([1, 2, 3, 3], [4, 0, 1, 2])


def test_gaps_keep_types_and_laziness(run, tmp_path):
    ds = h5d.open_dataset(h5d.store(run, tmp_path / "a").path)
    other = labelled([12, 5, 10]).rename(train="trainId")
    found = h5d.align_ids(other, ds, join="left", fillvalue={"image": 7})[1]
    assert found.image.chunks and found.present.values.tolist() == [True, False, True]
    assert {n: found[n].dtype for n in run.variables} == {n: v.dtype for n, v in run.variables.items()}
    xr.testing.assert_identical(
        found.isel(trainId=[0, 2]).drop_vars(["entry", "present"]), run.isel(trainId=[3, 0])
    )
    gap = found.isel(trainId=1).compute()
    assert (gap.image == 7).all() and gap.spectrum.isnull().all() and gap.time.isnull() and gap.note == ""
    again = h5d.align_ids(found, other.assign_coords(trainId=[1, 5, 10]), join="outer")[0]
    assert again.present.values.tolist() == [False, False, True, True]
    empty = h5d.align_ids(other, ds.isel(trainId=[]), join="outer")[1]
    assert empty.image.chunks and empty.image.dtype == "u2" and not empty.compute().image.any()


def test_align_on_a_level():
    shots = labelled([4, 5]).expand_dims(pulse=[7, 8], axis=1).stack(shot=["train", "pulse"])
    a, b = h5d.align_ids(shots, labelled([5, 6]), join="inner", dim="train", repeats="broadcast")
    assert ((10 * a + b).values.tolist(), a.pulse.values.tolist(), a.dims) == ([21, 21], [7, 8], ("train",))


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (xr.DataArray([1], dims="train"), {}, "Source 1 has no IDs"),
        (np.arange(2), {}, "expected a Dataset"),
        (labelled(["a"], "U1"), {}, "cannot be compared"),
        (labelled([1]), {"join": "exact"}, "expected one of"),
        (labelled([1]), {"fillvalue": np.nan}, "would change as int16"),
        (labelled([1]), {"fillvalue": {"q": 1}}, "no source has"),
        (labelled([1]).assign_coords(entry=("train", [9])), {}, "pass another as entry"),
    ],
)
def test_align_refusals(other, options, message):
    with pytest.raises(h5d.H5DistError, match=message):
        h5d.align_ids(labelled([1, 2]), other, **{"join": "outer", **options})


def test_a_list_of_ids_decodes_only_its_chunks(tmp_path, decodes):
    h5d.store(np.arange(8), tmp_path / "a", ids=np.arange(8) + 10, partition_size=8, chunks=(1,))
    array = h5d.open_dataarray(tmp_path / "a")
    decodes.clear()
    assert h5d.select_ids(array, [16, 11]).values.tolist() == [6, 1]
    assert array.sel(sample=[12, 17]).values.tolist() == [2, 7]
    assert len(decodes) == 4


def test_ids_with_a_time_zone():
    days = pd.date_range("2020-01-01", periods=3, tz="Europe/Paris")
    source = xr.DataArray([1, 2, 3], {"day": days})
    for ids in (days[1], [days[1].tz_convert("UTC")], "2020-01-02", source.day[1], slice(days[1], days[1])):
        assert h5d.select_ids(source, ids).values.tolist() == [2]
    other = xr.DataArray([7], {"day": days[1:2].tz_convert("Asia/Tokyo")})
    a, b = h5d.align_ids(source, other, join="outer")
    assert a.indexes["day"].equals(days) and a.day.dtype == b.day.dtype == days.dtype
    assert (a + b).values.tolist() == [1, 9, 3]
    with pytest.raises(h5d.UnsupportedError, match="time zone"):
        h5d.align_ids(source, xr.DataArray([1], {"day": days[:1].tz_convert(None)}), join="inner")
    with pytest.raises(h5d.ArgumentError, match="expected times"):
        h5d.select_ids(source, "noon at last")


def test_ids_by_name_are_the_nearest(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["train"], file["motor/train"], file["motor/x"] = [1, 2], [8, 9], [0.5, 1.5]
    for name in ("motor", "motor/x"):
        for ids, expected in (("train", [8, 9]), ("/train", [1, 2]), ("motor/train", [8, 9])):
            assert h5d.open_dataset(tmp_path / "a.h5", name, ids=ids).sample.values.tolist() == expected


@pytest.mark.slow
def test_with_query_planning(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_ARRAY__QUERY_PLANNING", "True")
    code = """
        import pytest, xarray as xr
        lazy = xr.DataArray(da.ones((2, 3), chunks=1), {"t": [5, 6, 7]}, ("x", "t"))
        lazy.h5dist.store("run", dim="t")
        assert h5d.select_ids(xr.open_dataarray("run", engine="h5dist"), [7, 5], dim="t").values.sum() == 4
        for refused in (lambda: h5d.open_dataset("run"), lambda: h5d.select_ids(lazy, [7, 5], dim="t")):
            with pytest.raises(h5d.UnsupportedError, match="query-planning"):
                refused()
    """
    run_python(code, cwd=tmp_path)


@pytest.mark.parametrize("ids", [[1_999_999, 7], np.array([1_999_999.0, 7.0]), slice(6.5, 7)])
def test_selecting_a_few_takes_less_memory_than_the_ids(ids):
    train = np.arange(2_000_000, dtype="u8")
    train[1_500_000] = 7
    source = xr.DataArray(np.arange(len(train)), {"train": train})
    tracemalloc.start()
    try:
        found = h5d.select_ids(source, ids)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.values.tolist() == [1_999_999, 7, 1_500_000][isinstance(ids, slice) :]
    assert peak < train.nbytes / 2


@pytest.mark.parametrize("as_dataset", [False, True])
def test_selecting_a_few_from_one_long_block_takes_little_memory(as_dataset):
    train = np.arange(2_000_000)
    lazy = da.arange(len(train), chunks=-1)
    source = xr.DataArray(lazy, {"train": train, "twice": ("train", 2 * lazy)}, "train", "x", {"units": "m"})
    source = source.to_dataset() if as_dataset else source
    tracemalloc.start()
    try:
        found = h5d.select_ids(source, [1_999_997, 5])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # A Python list of the rows would take over four times the IDs. Dask 2025.5 makes one array of them.
    assert peak < 1.5 * train.nbytes
    assert source.chunksizes["train"] == source.twice.chunks[0] == (len(train),)
    xr.testing.assert_identical(found.compute(), source.compute().isel(train=[1_999_997, 5]))


def test_gaps_among_the_ids_can_be_selected():
    assert h5d.select_ids(labelled([1, np.nan, 2], "f8"), [2, np.nan]).values.tolist() == [3, 2]
    assert h5d.select_ids(labelled(["NaT", "2020"], "M8[s]"), ["NaT"]).values.tolist() == [1]
