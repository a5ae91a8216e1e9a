"""Repair of stores with grids, sets, groups and versions."""

import os
import shutil
import warnings
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import assert_same, flip_byte

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = np.arange(24.0).reshape(4, 6)


def repair(path="run", **options):
    """The store, and the text of all warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return h5d.repair(path, **options), "\n".join(str(warning.message) for warning in caught)


def keep_only_partitions():
    for path in [*Path("run").glob(".*"), *Path("run").glob("*ALL*")]:
        path.unlink()


def copy_of(version):
    return Path(f"run/.run_{version}.h5.master")


def contents(path="run"):
    """Every array and the IDs of every group."""
    found = {}
    for group in ["", *h5d.Store(path).groups]:
        store = h5d.Store(path, group=group)
        found[group] = None if store.ids is None else store.ids.tolist()
        found |= {(group, name): store[name].compute(scheduler="sync").tolist() for name in store.variables}
    return found


@pytest.fixture
def grid():
    return h5d.store(X, "run", ids=[5, 6, 7, 8], attrs={"unit": "mm"}, partition_size=(2, 3))


@pytest.fixture
def mixed(grid):
    grid.tag("raw")
    grid[0, 0] = -1
    h5d.store({"energy": X[:, 0]}, "run", mode="a")
    h5d.store(X[0], "run", group="a/b", ids=list("uvwxyz"), attrs={"note": "inner"}, partition_size=4)
    grid.update_attrs({"unit": "m"})
    return grid


def test_the_copy_brings_everything_back(mixed):
    before, history = contents(), mixed.history()
    mixed.master.unlink()
    store = h5d.repair("run")
    assert (contents(), store.history(), store.verify()) == (before, history, [])
    assert (store.attrs, h5d.Store("run", group="a/b").attrs) == ({"unit": "m"}, {"note": "inner"})
    store.vacuum()
    assert_same(h5d.read("run", version="raw"), X)


def test_sets_and_groups_come_back_from_the_partitions(mixed):
    before = contents()
    keep_only_partitions()
    store, said = repair()
    assert (contents(), store.verify()) == (before, [])
    assert "group 'a/b'" in said and "attributes of ['energy']" in said and "deleted variable" in said
    h5d.store({"data": X, "energy": X[:, 0]}, "run", ids=[1, 2, 3, 4], mode="append")
    assert_same(h5d.read("run", "data", rows=slice(4, None)), X)


def test_a_dataset_on_a_grid_comes_back_from_the_partitions():
    large = da.zeros((2, 300_000), chunks=(1, 300_000)) + 2
    source = xr.Dataset(
        {
            "t": (("lat", "time"), da.from_array(X[:2], (1, 3)), {"units": "K"}),
            "large": (("lat", "z"), large),
        },
        {"time": np.arange(6), "lat": [1.5, 2.5]},
    )
    h5d.store(source, "run", dim="time", partition_size="blocks")
    keep_only_partitions()
    assert "Lost" not in repair()[1]
    xr.testing.assert_identical(h5d.open_dataset("run"), source)


def test_a_replaced_variable_is_not_taken_from_its_old_set():
    h5d.store({"a": X, "b": X}, "run")
    h5d.store({"a": -X}, "run", mode="a")
    keep_only_partitions()
    repair()
    assert_same(h5d.read("run", "a"), -X)
    h5d.store({"b": -X, "c": X}, "run", mode="a")
    h5d.store({"c": -X, "d": X}, "run", mode="a")
    keep_only_partitions()
    with pytest.raises(h5d.DamagedError, match=r"both hold \['c'\]"):
        h5d.repair("run")


@pytest.mark.parametrize("lost", [[1], [1, 3], [2, 3]])
def test_lost_boxes_are_damage_until_they_are_restored(grid, lost):
    files = {grid.partitions[index].path: grid.partitions[index].path.read_bytes() for index in lost}
    keep_only_partitions()
    for path in files:
        path.unlink()
    assert [partition.index for partition in h5d.repair("run").status().damaged] == lost
    for path, data in files.items():
        path.write_bytes(data)
    assert_same(h5d.read("run"), X)


def test_an_older_partition_never_stands_in_for_a_lost_one(grid):
    grid[0, 3] = -1
    for path in [grid.partitions[1].path, grid.master, *Path("run").glob(".*.master")]:
        path.unlink()
    store, said = repair()
    assert [partition.index for partition in store.status().damaged] == [1]
    assert "-1.h5.part" in said and "delete these files" in said


@pytest.mark.parametrize("change", ["region", "append", "overwrite"])
def test_a_stale_copy_is_not_taken_and_its_tag_stays(grid, change):
    grid.tag("raw")
    if change == "region":
        grid[1:3, 0] = -1
    else:
        h5d.store(-X, "run", ids=[1, 2, 3, 4], mode="w" if change == "overwrite" else change)
    before = contents()
    copy_of(grid.version).unlink()
    grid.master.unlink()
    store, said = repair()
    assert contents() == before and "out of date" in said
    assert store.attrs == ({} if change == "overwrite" else {"unit": "mm"})
    store.vacuum()
    assert_same(h5d.read("run", version="raw"), X)


def test_the_copy_of_another_store_is_not_taken(grid):
    copy = copy_of(grid.version)
    data = copy.read_bytes()
    shutil.rmtree("run")
    h5d.store(-X, "run").master.unlink()
    copy.write_bytes(data)
    store, said = repair()
    assert_same(h5d.read("run"), -X)
    assert (store.ids, store.attrs, len(store.history())) == (None, {}, 1) and copy.name in said


def test_lost_versions_leave_the_history(grid):
    grid.tag("raw")
    grid.update_attrs({"unit": "m"})
    copy_of(grid.history()[1].version).unlink()
    grid.master.unlink()
    store, said = repair()
    assert (store.attrs, len(store.history())) == ({"unit": "m"}, 1) and "tags ['raw']" in said


def test_a_damaged_newest_copy_is_not_passed_over_silently(grid):
    grid.update_attrs({"unit": "m"})
    copy_of(grid.version).write_bytes(b"")
    grid.master.unlink()
    store, said = repair()
    assert store.attrs == {"unit": "mm"} and "may be a later one" in said


def test_ids_that_no_partition_has_come_back():
    h5d.store(np.arange(2), "run", ids=[10, 11])
    x = da.arange(4, chunks=2)
    h5d.store(x[x > 0], "run", ids=[20, 21, 22], mode="append").master.unlink()
    assert h5d.repair("run").ids.tolist() == [10, 11, 20, 21, 22]


def states_during(change, monkeypatch):
    """Copies of the folder "run" without its master, as a crash before each change of a name leaves it."""
    states = {}

    def recording(call):
        def record(*args, **options):
            files = [path for path in Path("run").iterdir() if path.name != "run_ALL.h5"]
            key = frozenset(
                (p.name, p.stat().st_ino) for p in files if p.suffix in (".h5", ".part", ".master")
            )
            if key not in states:
                states[key] = {path.name: path.read_bytes() if path.is_file() else b"" for path in files}
            return call(*args, **options)

        return record

    with monkeypatch.context() as patch:
        for name in ("replace", "link", "unlink"):
            patch.setattr(os, name, recording(getattr(os, name)))
        change()
    for number, files in enumerate(states.values()):
        (folder := Path(f"crash{number}")).mkdir()
        for name, data in files.items():
            if not name.endswith((".claims", ".fence")):
                (folder / name).write_bytes(data)
        yield folder


CHANGES = {
    "region": lambda: h5d.Store("run").__setitem__(np.s_[1:3], -1),
    "overwrite": lambda: h5d.store(-X[:3], "run", partition_size=2, mode="w", scheduler="sync"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_crash_in_a_commit_leaves_one_whole_version(change, monkeypatch):
    h5d.store(X, "run", partition_size=2)
    old = contents()
    for folder in states_during(CHANGES[change], monkeypatch):
        (store, said), new = repair(folder), contents()
        assert contents(folder) in (old, new)
        if list(folder.glob(".*.part")) and contents(folder) == old:
            assert "Run any such job again" in said
        with h5py.File(store.master) as file:
            assert file["data"][()].tolist() == contents(folder)["", "data"]


@pytest.mark.parametrize("damage", ["heap", "ids"])
def test_a_damaged_master_is_written_anew(grid, damage):
    grid.update_attrs({"unit": "a text in the heap"})
    history, raw = grid.history(), grid.master.read_bytes()
    if damage == "ids":
        flip_byte(grid.master, "sample")
    else:  # HDF5 would loop for ever on this.
        start = raw.index(b"GCOL") + 16
        grid.master.write_bytes(raw[:start] + bytes(512) + raw[start + 512 :])
    assert grid.verify()
    with pytest.warns(UserWarning, match="kept as"):
        store = h5d.repair("run")
    assert (store.verify(), store.history(), store.ids.tolist()) == ([], history, [5, 6, 7, 8])
    with h5py.File(store.master) as file:
        assert file.attrs["unit"] == "a text in the heap"


def test_what_another_tool_added_comes_back_with_the_copy(grid):
    with h5py.File(grid.master, "r+") as file:
        file["mine"] = [1, 2]
    grid.tag("raw")
    grid.master.unlink()
    with h5py.File(h5d.repair("run").master) as file:
        assert file["mine"][()].tolist() == [1, 2]
