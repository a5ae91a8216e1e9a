"""Versions, tags, transactions, and the space that they take."""

import pickle

import dask.array as da
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.changes.folders import assert_holds, hidden_partitions
from tests.faults.sources import Counted
from tests.support import assert_same

X = np.arange(12).reshape(6, 2)


@pytest.fixture
def s(tmp_path):
    return h5d.store(X, tmp_path / "s", ids=np.arange(6), partition_size=2, attrs={"n": 1})


def test_a_lazy_array_reads_its_version_until_that_is_freed(s):
    old, ids = h5d.load(s.path), h5d.load(s.path, "sample")
    h5d.store(-X, s.path, ids=np.arange(6) + 10, partition_size=2, mode="w")
    assert_same(old.compute(), X)
    assert_same(ids.compute(), np.arange(6))
    s[0] = 0
    for array in (old, ids):
        with pytest.raises(h5d.StaleError, match="open the store again"):
            array.compute()
    assert issubclass(h5d.StaleError, h5d.DamagedError)


def test_appends_never_make_an_array_stale(s):
    old, ids, pinned = h5d.load(s.path), h5d.load(s.path, "sample"), h5d.Store(s.path, s.version)
    for _ in range(3):
        h5d.store(X, s.path, ids=np.arange(6), mode="append")
    s.vacuum()
    assert_same(pinned[:].compute(), X)
    assert_same(old.compute(), X)
    assert_same(ids.compute(), np.arange(6))


def test_a_lost_file_of_a_kept_version_is_damage(s):
    old = h5d.load(s.path)
    s[0] = 0
    hidden_partitions(s)[0].unlink()
    with pytest.raises(h5d.DamagedError, match=r"missing|swapped") as caught:
        old.compute()
    assert not isinstance(caught.value, h5d.StaleError)


def test_a_job_does_not_free_the_version_that_it_reads(s):
    old = h5d.load(s.path)
    for row in range(6):
        s[row] = old[row] * 2
    assert_holds(s, "data", X * 2)
    h5d.store(old, s.path, mode="w")
    assert_holds(s, "data", X)


def test_a_job_frees_old_versions_before_it_writes(s):
    seen = []

    def count(block):
        seen.append(len(list(s.path.glob("s_*-*.h5"))) + len(hidden_partitions(s)))
        return block

    for number in range(3):
        source = da.from_array(X + number, 2).map_blocks(count, meta=X[:0])
        h5d.store(source, s.path, mode="w")
        s[:] = source
    assert max(seen) <= 6 and len(hidden_partitions(s)) == 3
    s.vacuum()
    assert hidden_partitions(s) == [] and len(list(s.path.glob(".*"))) == 1


def test_failed_jobs_do_not_pile_up(s):
    for _ in range(3):
        with pytest.raises(RuntimeError, match="stopped"):
            h5d.store(Counted(X, 2, limit=2).array, s.path, mode="w")
        with pytest.raises(RuntimeError, match="stopped"):
            s[:] = Counted(X, 2, limit=2).array
        assert len(hidden_partitions(s)) == 2
    s.vacuum()
    assert hidden_partitions(s) == [] and not list(s.path.glob(".*.plan"))


def test_a_waiting_job_is_not_garbage(s):
    later = h5d.store(X, s.path, ids=np.arange(6), mode="append", compute=False)
    s[0] = 0
    s.update_attrs({"n": 2})
    s.vacuum()
    assert len(later.compute()) == 12 and s.attrs == {"n": 2} and h5d.read(s.path)[0].tolist() == [0, 0]


def test_an_append_conflicts_with_a_change_of_units(s):
    s.update_attrs({"units": "m"})
    later = h5d.store(X, s.path, ids=np.arange(6), mode="append", compute=False)
    s.update_attrs({"units": "km"})
    with pytest.raises(h5d.ConflictError):
        later.compute()
    assert len(s) == 6


def test_tags_pin_and_restore(s):
    first = s.version
    s.tag("raw")
    h5d.store({"other": X[:3]}, s.path, mode="w")
    for value in range(3):
        s[0] = value
    assert [entry.tags for entry in s.history()] == [(), (), ("raw",)]
    assert sorted(s.history(), key=lambda entry: entry.time, reverse=True) == s.history()
    pinned = pickle.loads(pickle.dumps(h5d.Store(s.path, "raw")))
    assert (pinned.version, pinned.attrs, pinned.ids.tolist(), pinned.verify()) == (
        first,
        {"n": 1},
        [*range(6)],
        [],
    )
    assert_same(h5d.open_dataarray(s.path, version=first).values, X)
    with pytest.raises(h5d.ArgumentError, match="read-only"):
        pinned[0] = 1
    with pytest.raises(h5d.ExistsError, match="untag it first"):
        s.tag("raw")
    s.restore("raw")
    assert_holds(s, "data", X)
    assert s.version != first and s.attrs == {"n": 1} and s.partitions[0].path.name == "s_00-02.h5"
    s.untag("raw")
    s.vacuum()
    s[0] = X[0]
    s.vacuum()
    with pytest.raises(h5d.StaleError):
        pinned[0].compute()
    with pytest.raises(h5d.StaleError):
        h5d.Store(s.path, first)
    with pytest.raises(h5d.UnknownNameError, match="no tag or version 'raw'"):
        h5d.load(s.path, version="raw")
    assert_holds(s, "data", X)


def test_restore_names_what_it_leaves_out(s):
    with h5py.File(s.master, "r+") as file:
        file["notes"] = [1, 2]
    s.tag("noted")
    h5d.store(X, s.path, mode="w")
    with pytest.warns(match=r"'notes'.* not restored"):
        s.restore("noted")


def test_a_resume_that_began_before_a_tag_leaves_that_version_alone(tmp_path):
    s = h5d.create(tmp_path / "s", (4,), "i8", partition_size=2)
    later = h5d.store(np.arange(4), s.path, mode="resume", compute=False)
    s.tag("empty")
    with pytest.raises(h5d.ConflictError):
        later.compute()
    assert len(h5d.Store(s.path, "empty").pending()) == 2


def test_keep(s):
    s.keep(3)
    for value in range(4):
        s[:] = value
    s.vacuum()
    assert [h5d.read(s.path, version=entry.version).max() for entry in s.history()] == [3, 2, 1]


def test_a_tagged_version_keeps_its_unwritten_rows(tmp_path):
    s = h5d.create(tmp_path / "s", (4,), "i8", partition_size=2)
    s.tag("empty")
    s.write(0, [1, 2])
    with pytest.raises(h5d.ArgumentError, match="tagged"):
        h5d.store(np.arange(4), s.path, mode="resume")
    assert h5d.Store(s.path, "empty").status().flags == {"initialized": 4} and len(s.pending()) == 1


def test_a_transaction_is_one_commit(s):
    first = s.version
    with s.transaction("all at once") as t:
        t[1:3] = 0
        t.store(X[:2], ids=[6, 7], mode="append")
        t[5:7] = -1
        t.store({"sum": t[:].sum(axis=1)}, mode="a")
        t.store(X, group="g")
        t.set_flags(7, "bad")
        t.update_attrs({"n": 2})
        assert (s.version, len(s), len(t), t.attrs) == (first, 6, 8, {"n": 2})
    expected = np.vstack([X, X[:2]])
    expected[1:3], expected[5:7] = 0, -1
    assert_holds(s, "data", expected)
    assert_holds(s, "sum", expected.sum(axis=1))
    assert [entry.message for entry in s.history()] == ["all at once", "create"] and s.flags()[7] == "bad"
    assert len(hidden_partitions(s)) == 3
    with pytest.raises(h5d.ArgumentError, match="has ended"):
        t["data", 0] = 1


def test_an_array_that_outlives_its_draft_is_stale(s):
    with s.transaction() as t:
        t[0] = 7
        draft = t[:]
        t[0] = 8
    with pytest.raises(h5d.StaleError):
        draft.compute()


def test_a_transaction_that_raises_leaves_nothing(s):
    before = sorted(s.path.iterdir())
    with pytest.raises(KeyboardInterrupt), s.transaction() as t:
        t[:] = 0
        t.store({"more": X}, mode="a")
        raise KeyboardInterrupt
    assert sorted(s.path.iterdir()) == before
    assert_holds(s, "data", X)


def test_a_write_that_fails_in_a_transaction_leaves_none_of_its_variables(tmp_path):
    s = h5d.store({"rows": X, "scalar": 1}, tmp_path / "s")
    with s.transaction() as t:
        with pytest.raises(h5d.UnsupportedError):
            t[...] = {"scalar": 7, "rows": da.full(X.shape, 0.5)}
        t["rows", 0] = -1
    assert h5d.read(s.path, "scalar") == 1
    assert_holds(s, "rows", np.vstack([[-1, -1], X[1:]]))


def test_writers_of_different_partitions_both_succeed(s):
    with s.transaction() as t:
        t[0] = -1
        t.store({"a": X}, mode="a")
        s["data", 5] = -2
        h5d.store({"b": np.ones((6, 5))}, s.path, mode="a")
        s.vacuum()
    assert h5d.read(s.path, "data")[:, 0].tolist() == [-1, 2, 4, 6, 8, -2]
    assert list(s.variables) == ["data", "b", "a"] and s.verify() == []


@pytest.mark.parametrize("complete", [True, False])
def test_a_transaction_on_a_changed_partition_conflicts(tmp_path, complete):
    s = h5d.create(tmp_path / "s", (4,), "i8", partition_size=2)
    if complete:
        s[:] = 0
    with pytest.raises(h5d.ConflictError), s.transaction() as t:
        t[0], t[3] = 1, 1
        s[1] = 2
    assert h5d.read(s.path, unwritten="allow").tolist() == [0, 2, 0, 0]


def test_a_copy_of_the_master_takes_no_commit(s):
    copy = s.master.with_name("copy.h5")
    copy.write_bytes(s.master.read_bytes())
    with pytest.raises(h5d.ExistsError, match="belong to"):
        h5d.Store(copy)[0] = 0
    s.tag("first")
    h5d.store(-X, s.path, partition_size=2, mode="w")
    with pytest.raises(h5d.ExistsError, match="belong to"):
        h5d.store(X, copy, mode="w")
    assert_holds(s, "data", -X)
    assert_same(h5d.read(s.path, version="first"), X)
