import shutil
from contextlib import nullcontext
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def lose(store, *indices, versions=True):
    """Delete the master and these partitions, and the hidden files of `versions`, which format 1 lacks."""
    hidden = (
        [*store.master.parent.glob(".*.master"), *store.master.parent.glob(".*.part")] if versions else []
    )
    for path in [store.master, *hidden, *(store.partitions[index].path for index in indices)]:
        path.unlink()


def damage(store):
    return [(problem.start, problem.stop) for problem in store.verify()]


def test_a_sound_master_is_left_alone(run):
    before = run.master.read_bytes()
    assert h5d.repair("run").master.read_bytes() == before
    with pytest.raises(h5d.ExistsError, match="sound"):
        h5d.repair("run", rows=12)


@pytest.mark.parametrize(
    ("path", "versions"),
    [("moved", False), ("moved", True), ("moved/run_{}.h5", True), ("moved/run_ALL.h5", False)],
)
def test_everything_comes_back(run, values, path, versions):
    run.set_flags([5], "bad")
    h5d.store(values[:3], "run", ids=[7, 8, 9], mode="append")
    lose(run, versions=versions)
    Path("run").rename("moved")
    store = h5d.repair(path)
    assert_same(h5d.read(path), np.concatenate([values, values[:3]]))
    assert store.ids.tolist() == [*range(100, 110), 7, 8, 9]
    assert (store.attrs, store.dim, store.flags()[5], store.verify()) == ({"unit": "mm"}, "train", "bad", [])
    assert len(h5d.store(values[:1], path, ids=[1], mode="append")) == 14


@pytest.mark.parametrize("replaced", [False, True])
def test_an_xarray_object_comes_back(values, replaced):
    coords = {"t": np.arange(10), "x": ["a", "b", "c"], "late": ("t", np.arange(10) > 4)}
    array = xr.DataArray(values.T, coords, ("x", "t"), "signal", {"units": "V"})
    if replaced:
        h5d.store(values, "run")
    lose(h5d.store(array, "run", dim="t", partition_size=4, mode="w"))
    h5d.repair("run")
    xr.testing.assert_identical(h5d.open_dataarray("run").compute(), array)


@pytest.mark.parametrize(("lost", "rows"), [([1], [(4, 8)]), ([2], [(8, 10)]), ([1, 2], [(4, 8), (8, 10)])])
def test_lost_partitions_are_damage_until_resumed(run, values, lost, rows):
    lose(run, *lost)
    store = h5d.repair("run")
    assert (len(store), damage(store)) == (10, rows)
    with pytest.raises(h5d.DamagedError):
        h5d.read("run", unwritten="allow")
    h5d.store(values, "run", ids=np.arange(100, 110), dim="train", mode="resume")
    assert_same(h5d.read("run"), values)


@pytest.mark.parametrize("lost", [[0], [0, 1], [2, 3], [1, 2, 3], [4]])
def test_a_partition_restored_after_the_repair_is_accepted(values, lost):
    h5d.store(values, "run", partition_size=4)
    store = h5d.store(values[:6], "run", partition_size=3, mode="append")
    shutil.copytree("run", "backup")
    lose(store, *lost)
    with pytest.warns(UserWarning, match="first partition") if 0 in lost else nullcontext():
        assert [partition.index for partition in h5d.repair("run").status().damaged] == lost
    shutil.copytree("backup", "run", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*ALL*"))
    assert_same(h5d.read("run"), np.concatenate([values, values[:6]]))


def test_lost_ids_are_not_made_up(run):
    lose(run, 0)
    with pytest.warns(UserWarning) as caught:
        store = h5d.repair("run")
    assert "IDs of 4 rows" in str(caught[0].message) and "no attributes" in str(caught[1].message)
    assert store.ids is None and damage(store) == [(0, 4)]
    lose(store)
    with pytest.raises(h5d.ArgumentError, match="ids differ"):
        h5d.repair("run", ids=np.arange(10))
    with pytest.warns(UserWarning, match="no attributes"):
        assert h5d.repair("run", ids=np.arange(100, 110)).ids[0] == 100


def test_a_source_of_unknown_length_is_never_cut_short():
    x = da.arange(12, chunks=4)
    lose(h5d.store(x[x % 3 > 0], "run", ids=(x * 10)[x % 3 > 0]))
    store = h5d.repair("run")
    assert store.ids.tolist() == [10, 20, 40, 50, 70, 80, 100, 110]
    lose(store, 2)
    with pytest.raises(h5d.DamagedError, match="unknown length"):
        h5d.repair("run")
    with pytest.raises(h5d.ArgumentError, match="at least 5"):
        h5d.repair("run", rows=4)
    with pytest.warns(UserWarning, match="IDs"):
        assert damage(h5d.repair("run", rows=8)) == [(5, 8)]


def test_a_cut_last_append_is_damage(values):
    h5d.store(values, "run")
    store = h5d.store(values[:2], "run", mode="append")
    store.partitions[-1].path.write_bytes(b"")
    Path("run/run_2019-2020.h5").write_text("mine")
    lose(store)
    assert damage(h5d.repair("run")) == [(10, 12)]


def test_strangers_are_not_adopted(run, values):
    other = h5d.store(np.zeros((14, 3), "f4"), "other/run_{}.h5", partition_size=4)
    shutil.copy(other.partitions[1].path, "run")
    lose(run)
    with pytest.warns(UserWarning, match="run_004-008.h5"):
        store = h5d.repair("run")
    assert (len(store), damage(store)) == (10, [(4, 8)])
    lose(store)
    shutil.copy(other.partitions[3].path, "run")
    with pytest.raises(h5d.DamagedError, match="mixes"):
        h5d.repair("run")


def test_an_uncommitted_append_is_not_adopted(values):
    store = h5d.store(values, "run", partition_size=4)
    more = da.from_array(values, 5)
    lazy = h5d.store(more, "run", mode="append", compute=False)
    graph = dict(lazy.dask)
    dask.get(graph, next(key for key in graph if key[0].startswith("h5dist-store") and key[1] == 0))
    lose(store, versions=False)
    with pytest.warns(UserWarning, match=r"\.part"):
        h5d.repair("run")
    assert_same(h5d.read("run"), values)


@pytest.mark.parametrize("kept", [0, 8])
def test_an_unreadable_master_is_kept_aside(run, values, kept):
    master = run.master
    master.write_bytes(broken := master.read_bytes()[:kept])
    with pytest.warns(UserWarning, match="kept as"):
        assert h5d.repair("run").ids[-1] == 109
    assert [path.read_bytes() for path in Path("run").glob(".*damaged*")] == [broken]
    assert_same(h5d.read("run"), values)


def test_a_damaged_master_still_tells_of_a_lost_append(values):
    h5d.store(values, "run")
    store = h5d.store(values[:2], "run", mode="append")
    store.partitions[-1].path.unlink()
    store.master.write_bytes(bytes(64) + store.master.read_bytes()[64:])
    with pytest.warns(UserWarning, match="kept as"):
        assert damage(h5d.repair("run")) == [(10, 12)]


def test_unwritten_rows_stay_unwritten():
    store = h5d.create("run", (4, 2), "i2", partition_size=2, ids=[5, 6, 7, 8], fillvalue=-1)
    store.write(0, np.ones((2, 2), "i2"))
    lose(store)
    assert [partition.index for partition in h5d.repair("run").status().pending] == [1]
    assert h5d.read("run", roi=0, unwritten="allow").tolist() == [1, 1, -1, -1]


def test_a_merged_file_without_partitions_is_not_touched(run):
    merged = h5d.merge("run", delete_partitions=True)
    merged.write_bytes(broken := bytes(64) + merged.read_bytes()[64:])
    with pytest.raises(h5d.DamagedError, match="merged file"):
        h5d.repair(merged)
    assert merged.read_bytes() == broken


def test_a_master_whose_own_group_is_corrupt_is_rebuilt_and_another_file_is_not(run):
    master = run.master
    with h5py.File(master) as file:
        header = h5py.h5o.get_info(file["_h5dist"].id).addr
    raw = bytearray(master.read_bytes())
    raw[header + 12] ^= 0x55
    master.write_bytes(raw)
    with pytest.warns(UserWarning, match="kept as"):
        assert h5d.repair("run").verify() == []
    with h5py.File(master, "w") as file:
        file["mine"] = 1
    with pytest.raises(h5d.ExistsError, match="no master"):
        h5d.repair("run")


@pytest.mark.parametrize("lost", [[1], [2], [3], [4], [2, 3], [1, 2, 3]])
def test_a_repaired_store_is_resumed_after_appends(lost):
    values, ids = np.arange(48.0).reshape(16, 3), np.arange(100, 116)
    h5d.store(values[:10], "run", ids=ids[:10], partition_size=4)
    store = h5d.store(values[10:], "run", ids=ids[10:], partition_size=3, mode="append")
    names = sorted(Path("run").glob("*.h5"))
    lose(store, *lost)
    assert [partition.index for partition in h5d.repair("run", ids=ids).status().damaged] == lost
    for part in (np.s_[:10], np.s_[10:]):  # Neither source alone is the store's.
        with pytest.raises(h5d.ArgumentError, match="another shape"):
            h5d.store(values[part], "run", ids=ids[part], mode="resume")
    store = h5d.store(da.from_array(values, ((4, 4, 2, 3, 3), 3)), "run", ids=ids, mode="resume")
    assert (store.verify(), sorted(Path("run").glob("*.h5"))) == ([], names)
    lose(h5d.store(values[:1], "run", ids=[7], mode="append"))
    assert h5d.repair("run").ids.tolist() == [*ids, 7]
    assert_same(h5d.read("run"), np.concatenate([values, values[:1]]))


def test_a_cut_partition_does_not_show_where_a_source_of_unknown_length_ended():
    x = da.arange(12, chunks=4)
    store = h5d.store(x[x % 3 > 0], "run")
    store.partitions[2].path.write_bytes(b"")
    lose(store)
    store = h5d.repair("run")
    assert damage(store) == [(5, 8)]
    store.partitions[1].path.write_bytes(b"")
    lose(store, 2)
    with pytest.raises(h5d.DamagedError, match="unknown length"):
        h5d.repair("run")
