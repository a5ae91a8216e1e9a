"""Every kind of input is stored as it is, or refused by name before anything is written."""

import array
import dataclasses
import os
from collections import deque

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist import mapreduce, objects
from dask_h5dist.structured import Structured
from tests.support import assert_same

BIG = 2**60 + 1
ONES = np.ones(2)
MASKED = np.ma.masked_array([1, -999], [0, 1])
FRAME = pd.DataFrame({"id": [BIG, 2, 3], "x": [0.5, 1.5, 2.5], "word": ["a", "b", "c"]})
LABELLED = xr.DataArray(np.arange(6).reshape(2, 3), {"t": [5, 6]}, ("t", "y"), attrs={"units": "K"})


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Quantity(np.ndarray):
    units = "km"


class Rounding:
    dtype = np.dtype("i8")

    def __array__(self, dtype=None, copy=None):
        return np.array([BIG, 1], float)


def doubled(value, wrap=list):
    for _ in range(40):
        value = wrap([value, value])
    return value


def cyclic():
    items = []
    items.append(items)
    return items


LOSSY = {
    "missing values": pd.array([BIG, None], "Int64"),
    "masked cells": [np.ma.masked, 1],
    "mix types": [BIG, 1.0],
    "no one integer type": [-1, 2**63 + 1],
    "units": ONES.view(Quantity),
    "gives NumPy float64": Rounding(),
    "order": pd.Categorical(["a", "b"], ordered=True),
    "period": pd.period_range("2020", periods=2),
    "DataTree": xr.DataTree.from_dict({"a": xr.Dataset({"v": LABELLED})}),
    "labels would be lost": [LABELLED, LABELLED],
    "contains itself": cyclic(),
    "many times over": doubled(1),
    "same containers": doubled(1, deque),
}


@pytest.mark.parametrize("reason", LOSSY)
def test_every_entry_point_refuses_a_loss(reason):
    value = LOSSY[reason]
    store = h5d.store(np.zeros(2, "i8"), "old")
    alone = {"tree": value} if reason == "DataTree" else value  # On its own, a tree becomes groups.
    for call in (
        lambda: h5d.store(alone, "new"),
        lambda: h5d.store({"a": ONES, "b": value}, "new"),
        lambda: h5d.store(ONES, "new", ids=value),
        lambda: h5d.store(alone, "old", mode="append"),
        lambda: h5d.to_hdf5(value, "new.h5"),
        lambda: store.write(0, value),
        lambda: store.__setitem__(slice(None), value),
    ):
        with pytest.raises(h5d.H5DistError, match=f"{reason}|ids has shape"):
            call()
    for call in (lambda: Structured({"a": value}), lambda: mapreduce.map(lambda _: value, ONES).compute()):
        with pytest.raises(h5d.H5DistError):
            call()
    assert os.listdir() == ["old"] and h5d.read("old").tolist() == [0, 0]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ([1, 2.5], np.array([1, 2.5])),
        (([1], (2,)), np.array([[1], [2]])),
        ([1, 2**63 + 1], np.array([1, 2**63 + 1], "u8")),
        (range(BIG, BIG + 2), np.array([BIG, BIG + 1])),
        (deque([1, 2]), np.array([1, 2])),
        (array.array("h", [1, 2]), np.array([1, 2], "i2")),
        (memoryview(b"ab"), np.array([97, 98], "u1")),
        ([np.ma.masked_array([1, 2])], np.array([[1, 2]])),
        (pd.Series([BIG, 2], dtype="Int64"), np.array([BIG, 2])),
        (pd.Index([1, 2]), np.array([1, 2])),
        (pd.DataFrame(np.eye(2)), np.eye(2)),
        (["a", "b"], np.array(["a", "b"])),
    ],
)
def test_plain_kinds(source, expected):
    assert h5d.store(source, "s").ids is None
    assert_same(h5d.read("s"), expected)


@pytest.mark.parametrize(
    "frame",
    [
        FRAME.set_index("id"),
        FRAME.set_index(["word", "id"]),
        FRAME.assign(sample=1)[1:],
        FRAME.set_index(pd.date_range("2020", periods=3, tz="Europe/Paris", name="day")),
    ],
)
def test_a_frame_keeps_its_columns_and_index(frame):
    h5d.store(frame, "s")
    h5d.store(frame, "s", mode="append")
    found = h5d.open_dataset("s").load()
    assert list(found) == list(frame)
    assert found.indexes[next(iter(found.dims))].tolist() == 2 * frame.index.tolist()
    assert all(found[name].values.tolist() == 2 * frame[name].tolist() for name in frame)


def test_the_ids_of_a_frame():
    h5d.store(FRAME[:2], "counted")
    assert h5d.store(FRAME[2:], "counted", mode="append").ids is None
    h5d.store(FRAME[1:], "filtered")
    assert h5d.store(FRAME[:1], "filtered", mode="append").ids.tolist() == [1, 2, 0]
    assert h5d.store(FRAME, "named", ids="id").ids.tolist() == [BIG, 2, 3]
    with pytest.raises(h5d.ArgumentError, match="reset_index"):
        h5d.store(FRAME.set_index("word"), "replaced", ids=[7, 8, 9])
    with pytest.raises(h5d.UnsupportedError, match="convert"):
        h5d.store(h5d.store(ONES, "labelled", ids=[7, 8]), "copy")


def test_a_mapping_of_labelled_arrays_is_a_dataset():
    arrays = {"a": LABELLED, "b": LABELLED.T}
    h5d.store(arrays, "s")
    xr.testing.assert_identical(h5d.open_dataset("s").load(), xr.Dataset(arrays))


def test_a_mapping_is_partitioned_as_a_dataset_is():
    data = xr.DataArray(da.ones((40, 3), chunks=(10, 3)), dims=("time", "lat"))
    assert h5d.store({"levels": xr.DataArray(ONES, dims="level"), "v": data}, "s").dim == "time"


def test_slices_at_different_labels_fit_together():
    with pytest.warns(UserWarning, match="scalar coordinates"):
        assert list(h5d.store({"a": LABELLED[0], "b": LABELLED[1]}, "s").variables) == ["a", "b"]


def test_leftover_row_numbers_do_not_stop_an_append():
    with pytest.warns(UserWarning, match="unnamed index"):
        h5d.store(FRAME.x[::-1], "s")
    h5d.store(FRAME.x[1:], "s", mode="append")
    assert h5d.store(ONES, "s", mode="append").ids is None
    assert h5d.read("s").tolist() == [2.5, 1.5, 0.5, 1.5, 2.5, 1, 1]


def test_labels_that_disagree_are_not_matched_by_position():
    shuffled = LABELLED[::-1]
    square = LABELLED[:, :2]
    for call in (
        lambda: h5d.store({"a": LABELLED, "b": shuffled}, "s"),
        lambda: h5d.store({"a": FRAME.x, "b": FRAME.x[::-1]}, "s"),
        lambda: Structured({"a": LABELLED, "b": shuffled}),
        lambda: mapreduce.map(np.add, square, square.T),
    ):
        with pytest.raises(h5d.ArgumentError, match="align"):
            call()


def test_one_dataset_says_that_it_keeps_no_labels():
    with pytest.warns(UserWarning, match="only the values"):
        h5d.to_hdf5(LABELLED, "a.h5")
    assert_same(h5d.read("a.h5"), LABELLED)


def test_h5py_datasets_and_groups():
    with h5py.File("a.h5", "w") as file:
        file["g/a"] = [1, 2]
        file["g/a"].attrs.update(scale_factor=0.5, nothing=h5py.Empty("f4"))
        with pytest.warns(UserWarning, match="'nothing'"):
            h5d.store(file["g"], "s")
        assert h5d.open_dataset("s").a.attrs == {"scale_factor": 0.5}
        with pytest.raises(h5d.UnsupportedError, match="scale_factor"):
            h5d.to_hdf5(file["g/a"], "b.h5")
        file["g"].attrs["title"] = "T"
        with pytest.raises(h5d.UnsupportedError, match=r"h5py\.Group"):
            h5d.store(file, "t")


def test_zarr_arrays_and_groups():
    zarr = pytest.importorskip("zarr")
    xr.Dataset({"v": ("t", [1.0, np.nan], {"units": "K"})}).to_zarr("z", consolidated=False)
    h5d.store(zarr.open("z")["v"], "s")
    assert_same(h5d.read("s"), [1.0, np.nan])
    assert h5d.open_dataarray("s").attrs["units"] == "K"
    with pytest.raises(h5d.UnsupportedError, match=r"zarr\.Group"):
        h5d.store(zarr.open("z"), "t")


def test_masks_that_a_lazy_array_does_not_declare():
    lazy = da.ones(2, dtype=int).map_blocks(lambda _: MASKED, meta=np.empty(0, int))
    for result in (Structured({"a": lazy}), mapreduce.reduce(lazy, np.add)):
        with pytest.raises(h5d.UnsupportedError, match="masked"):
            result.compute()


@objects.register
@dataclasses.dataclass
class Pair:
    _items: object


def test_absurd_sizes_are_refused_before_any_work():
    store, endless = h5d.store(ONES, "old"), range(10**15)
    lazy = da.arange(10**15, chunks=10**13)
    tree = doubled(ONES, lambda pair: dict(zip("ab", pair, strict=True)))
    for call in (
        lambda: h5d.store(ONES, "new", ids=lazy),
        lambda: h5d.store(LABELLED, "new", ids=lazy),
        lambda: h5d.store(ONES, "new", flags=endless),
        lambda: h5d.store(endless, "new"),
        lambda: h5d.store(tree, "new"),
        lambda: h5d.store(ONES, "new", attrs={"a": cyclic()}),
        lambda: h5d.store(ONES, "new", attrs={"a": doubled([1, "a"])}),
        lambda: objects.dump(doubled(1, Pair), "new.h5"),
        lambda: h5d.read("old", rows=endless),
        lambda: store[endless],
        lambda: Structured({"a": ONES})[endless],
        lambda: h5d.merge("old", "old/old_ALL.h5/new.h5"),
    ):
        with pytest.raises(h5d.H5DistError):
            call()
    assert os.listdir() == ["old"]


@pytest.mark.parametrize("rows", [range(0), range(1, 4), range(4, -1, -2), range(-2, 2), range(-1, -6, -1)])
def test_a_range_selects_its_items(rows):
    h5d.store(np.arange(5), "s")
    assert h5d.read("s", rows=rows).tolist() == [row % 5 for row in rows]


def test_references_pass_between_processes(client):
    with h5py.File("a.h5", "w") as file:
        target = file.create_dataset("target", data=[1, 2, 3])
        file.create_dataset("whole", data=[target.ref], dtype=h5py.ref_dtype)
        file.create_dataset("part", data=[target.regionref[1:]], dtype=h5py.regionref_dtype)
    whole, part = (h5d.load("a.h5", name).compute()[0] for name in ("whole", "part"))
    with h5py.File("a.h5") as file:
        assert file[whole][part].tolist() == [2, 3]


def test_object_trees_track_creation_order():
    """netCDF-C opens a file for writing only if all of its groups do."""
    objects.dump({"a": Pair([MASKED, np.array([None, {}])])}, "a.h5")
    with h5py.File("a.h5") as file:
        names = []
        file.visit(names.append)
        lists = [file[name].id.get_create_plist() for name in names if isinstance(file[name], h5py.Group)]
        assert all(each.get_link_creation_order() and each.get_attr_creation_order() for each in lists)
