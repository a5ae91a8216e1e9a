"""Inputs that are more than paths: a `Store`, h5py's objects, and lists and patterns of names."""

import io
import os

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist.skerch import DistributedHDF5Tensor
from dask_h5dist.training import Samples, batches
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("in_tmp_path")
FRAMES = np.arange(36).reshape(6, 2, 3)
READERS = {
    "load": lambda *given: h5d.load(*given).compute(),
    "read": h5d.read,
    "open_dataarray": lambda *given: h5d.open_dataarray(*given).values,
    "open_dataset": lambda *given: h5d.open_dataset(*given).to_dataarray().values[0],
    "convert": lambda path, *name: h5d.read(h5d.convert(path, "copy", *name, mode="w")),
    "Samples": lambda *given: Samples(*given)[:],
}


@pytest.fixture(params=READERS)
def read(request):
    return READERS[request.param]


@pytest.fixture
def detector():
    """As an Eiger's master: a link for each file of frames."""
    with h5py.File("master.h5", "w") as master:
        master["entry/data/mask"] = np.ones((2, 3))
        for number, frames in zip((1, 2, 10), np.split(FRAMES, [3, 4]), strict=True):
            with h5py.File(f"part{number}.h5", "w") as file:
                file["frames"] = frames
            master[f"entry/data/data_{number}"] = h5py.ExternalLink(f"part{number}.h5", "frames")
    return "master.h5"


def test_a_store_brings_its_group_and_version(read):
    root = h5d.store(FRAMES, "run", partition_size=4)
    group = h5d.store(FRAMES + 1, "run", group="dark")
    root.tag("raw")
    group[0] = 0
    assert_same(read(group), np.concatenate([0 * FRAMES[:1], FRAMES[1:] + 1]))
    assert_same(read(h5d.Store("run", "raw", group="dark"), "data"), FRAMES + 1)
    assert_same(read(root, "data"), FRAMES)


def test_a_version_overrides_that_of_a_store():
    h5d.store(FRAMES, "run", group="dark").tag("raw")
    pinned, newest = h5d.Store("run", "raw", group="dark"), h5d.Store("run", group="dark")
    newest[:] = 0
    newest.tag("zeroed")
    assert_same(h5d.read(newest, version="raw"), FRAMES)
    assert_same(h5d.read(pinned, version="zeroed"), 0 * FRAMES)
    assert_same(h5d.read([pinned, newest]), np.concatenate([FRAMES, 0 * FRAMES]))
    assert_same(h5d.structured.open(pinned)["data"].compute(), FRAMES)
    assert_same(xr.open_dataset(pinned, engine="h5dist")["data"].values, FRAMES)
    assert_same(xr.open_datatree(pinned, engine="h5dist")["data"].values, FRAMES)
    assert sum(map(len, batches(pinned, 4))) == 6


def test_a_dataset_of_h5py_with_writes_that_are_not_flushed(read):
    with h5py.File("a.h5", "w") as file:
        file["data"], file["b/first"], file["b/second"] = -FRAMES, FRAMES[:2], FRAMES[2:]
        assert_same(read(file["b/first"]), FRAMES[:2])
        assert_same(read([file["b/first"], file["b/second"]]), FRAMES)
        assert_same(read(file, "b/second"), FRAMES[2:])
        with pytest.raises(h5d.ArgumentError, match="a dataset already"):
            read(file["b/first"], "data")


def test_an_object_that_no_path_leads_to_is_refused(detector):
    with h5py.File(detector) as file:
        linked, group = file["entry/data/data_2"], file["entry"]
        lazy = h5d.load(linked)
        with pytest.raises(h5d.ArgumentError, match="not a dataset"):
            h5d.load(group)
        with pytest.raises(h5d.ArgumentError, match="not a group"):
            h5d.structured.open(linked)
        linked.file.close()
    assert_same(lazy.compute(), FRAMES[3:4])
    with pytest.raises(h5d.ArgumentError, match="closed"):
        h5d.load(linked)
    with h5py.File("part1.h5", "r+") as file, h5py.File(io.BytesIO(), "w") as memory:
        unlinked = file.create_dataset("x", data=[1])
        del file["x"]
        file["x"] = [2]
        with pytest.raises(h5d.ArgumentError, match="no name"):
            h5d.load(unlinked)
        os.replace("part10.h5", "part1.h5")
        for dataset in (file["frames"], memory.create_dataset("x", data=[1])):
            with pytest.raises(h5d.ArgumentError, match="cannot be found on disk"):
                h5d.load(dataset)


def test_a_pattern_joins_in_natural_order(read, detector):
    assert_same(read(detector, "entry/data/data_*"), FRAMES)
    assert_same(read(detector, "/*/data/data_[12]"), FRAMES[:4])
    with pytest.raises(h5d.UnknownNameError, match="data_10"):
        read(detector, "entry/data/frames_*")
    os.unlink("part2.h5")
    with pytest.raises(h5d.DamagedError, match="part2"):
        read(detector, "entry/data/data_*")


def test_a_list_joins_in_its_order_file_by_file(detector):
    names, rows = ["entry/data/data_10", "entry/data/data_?"], [4, 5, 0, 1, 2, 3]
    assert_same(h5d.read([detector, detector], names), FRAMES[rows * 2])
    labelled = h5d.open_dataset(detector, names, ids=rows)
    assert_same(labelled["data"].sortby("sample").values, FRAMES)
    with pytest.raises(h5d.ArgumentError, match="as an array"):
        h5d.open_dataset(detector, names, ids="mask")
    with pytest.raises(h5d.ArgumentError, match=r"data/mask has shape"):
        h5d.load(detector, "entry/data/*")
    for given, name in [(detector, []), (detector, [1]), (h5d.store({"a": [1], "b": [2]}, "s"), ["a", "b"])]:
        with pytest.raises(h5d.ArgumentError, match="name="):
            h5d.load(given, name)


def test_patterns_leave_nothing_out_silently():
    with h5py.File("a.h5", "w") as file:
        file["x[1]"], file["x1"], file["scan1/y"], file["scan2/y"], file["scan2/z"] = [1], [2], [3], [4], [5]
        file["scan1/y"].attrs["units"], file["scan2/y"].attrs["units"] = "m", "mm"
    assert h5d.read("a.h5", "x[1]").tolist() == [1]
    with pytest.raises(h5d.UnknownNameError, match="scan1/z"):
        h5d.read("a.h5", "scan*/z")
    with pytest.warns(UserWarning, match="scan2/y has .*mm"):
        assert h5d.read("a.h5", "scan*/y").tolist() == [3, 4]
    for strict in (READERS["convert"], h5d.open_dataset):
        with pytest.raises(h5d.ArgumentError, match="units"):
            strict("a.h5", "scan*/y")


def test_each_level_of_a_pattern_takes_a_name_literally_and_needs_a_match():
    with h5py.File("a.h5", "w") as file:
        file["run[1]/x_1"], file["run[1]/x_2"], file["run1/x_1"], file["run2/y"] = [1], [2], [3], [4]
    assert h5d.read("a.h5", "run[1]/x_*").tolist() == [1, 2]
    with pytest.raises(h5d.UnknownNameError, match="no dataset 'run2/x_"):
        h5d.read("a.h5", "run?/x_*")


def test_a_dataset_of_a_master_is_the_variable_of_its_store(read):
    dates = np.arange(4).astype("M8[s]")
    with h5py.File(h5d.store({"when": dates, "x": np.arange(4)}, "run", partition_size=2).master) as file:
        assert_same(read(file["when"]), dates)
        with h5py.File(h5d.store({"when": dates, "x": np.arange(4, 8)}, "two").master) as more:
            assert_same(read([file["x"], more["x"]]), np.arange(8))
    index, parts, _ = DistributedHDF5Tensor.create("sketch_{}.h5", (4, 2), 2, "f4")
    for path in (index, parts[0]):
        with h5py.File(path) as file, pytest.raises(h5d.UnwrittenError):
            read(file["data"])
    data, flags, file = DistributedHDF5Tensor.load(parts[0])
    with file:
        data[:], flags[:] = 1, "OK"
        assert_same(read(data), np.ones((2, 2), "f4"))


def test_a_dataset_of_h5py_is_listed_alone():
    with h5py.File("a.h5", "w") as file, h5py.File(h5d.store({"a": [1], "b": [2]}, "s").master) as master:
        file["x"], file["y"] = [1], [2]
        assert [entry.name for entry in h5d.list_datasets([file["y"], master["b"]])] == ["y", "b"]
        with pytest.raises(h5d.ArgumentError, match="belongs to the store"):
            h5d.load([file["y"], master["b"]])


def test_samples_take_each_group_and_dataset_once():
    train, test = (h5d.store([n], "run", group=name) for n, name in enumerate(["train", "test"]))
    assert Samples([train, test])[:].tolist() == [0, 1]
    with h5py.File("a.h5", "w") as file, h5py.File(test.master) as master:
        data = file.create_dataset("data", data=[1])
        for given in ([train, test, train], [data, "a.h5"], ["a.h5", data], [test, master["test/data"]]):
            with pytest.raises(h5d.ArgumentError, match="twice"):
                Samples(given)


def test_from_array_reads_numpy_blocks_of_one_version(scheduler):
    s = h5d.store(FRAMES, "run", partition_size=4)
    before = da.from_array(s, chunks=(4, 1, 3))
    s[0] = 0
    after = da.from_array(s, chunks=(4, 1, 3))
    kinds = before.map_blocks(lambda block: np.full(block.shape, type(block) is np.ndarray), dtype=bool)
    old, new, is_numpy = da.compute(before[::-2, 1, [2, 0]], after, kinds.all(), scheduler=scheduler)
    assert_same(old, FRAMES[::-2, 1][:, [2, 0]])
    assert_same(new, np.asarray(s))
    assert is_numpy and not new[0].any()


def test_a_store_as_an_array_and_as_a_container():
    s = h5d.store(FRAMES, "run", partition_size=4)
    assert_same(np.ones(3) + s, FRAMES + 1.0)
    assert_same(da.from_array(s).compute(), FRAMES)
    assert s.ndim == 3 and 35 in s and 36 not in s
    with pytest.raises(TypeError):
        np.negative(FRAMES, out=s)
    h5d.store(xr.Dataset({"a": ("t", [1]), "b": ("y", [2, 3])}), "run", group="g/h", dim="t")
    names = ["data", "/data", "g", "g/h", "g/h/a", "g/h/b", "a", "g/a", "data/x", "dat", ""]
    assert [name for name in names if name in s] == names[:6]
    assert "a" in h5d.Store("run", group="g/h") and "data" not in h5d.Store("run", group="g/h")


def test_a_slice_of_everything_is_the_same_array():
    x = h5d.load(h5d.store(FRAMES, "run"))
    assert x[:] is x and x[...] is x and x[:, 0:2] is x
    assert_same(x[::-1].compute(), FRAMES[::-1])
    assert x[None].shape == (1, 6, 2, 3) and x[:1][0].shape == (2, 3)
