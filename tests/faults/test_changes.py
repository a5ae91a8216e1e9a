"""Appending, overwriting, and sources of unknown length."""

import errno
import os
import shutil

import dask.array as da
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._model.compatibility import schema_mismatch
from dask_h5dist._model.design import Column, design_schema
from dask_h5dist._model.plan import SetPlan
from tests.faults.checks import assert_tidy
from tests.faults.protocols import Append, Overwrite
from tests.faults.sources import Counted
from tests.faults.steps import before_steps, names_in
from tests.support import assert_same

X = np.arange(321).reshape(107, 3)


def test_unknown_lengths_take_one_pass(tmp_path):
    counted, keep = Counted(X[:12], 4), np.array([1, 1, 0, 1, 0, 0, 0, 0, 1, 0, 1, 1], bool)
    s = h5d.store(counted.array[da.from_array(keep, chunks=4)], tmp_path / "s", ids=np.flatnonzero(keep))
    assert sorted(counted.blocks) == [0, 1, 2]
    assert [(p.start, p.stop) for p in s.partitions] == [(0, 3), (3, 6)]
    assert_same(h5d.read(s.path), X[:12][keep])
    assert_same(s.ids, np.flatnonzero(keep))


def test_no_rows_at_first(tmp_path):
    x = da.from_array(X[:8], chunks=((3, 0, 5), 3))
    s = h5d.store(x[x[:, 0] < 0], tmp_path / "s")
    assert h5d.read(s.path).shape == (0, 3)
    assert_same(h5d.read(h5d.merge(s.path, tmp_path / "m.h5")), X[:0])
    assert_same(h5d.read(h5d.store(x, s.path, mode="append").path), X[:8])


def test_append_grows_everything_or_nothing(tmp_path):
    s = h5d.store(X[:100], tmp_path / "s", ids=X[:100, 0], partition_size=50)
    old, before = [p.path.read_bytes() for p in s.partitions], names_in(tmp_path)
    lying = da.from_array(X[100:], chunks=(4, 3)).map_blocks(lambda block: block[:3], dtype=X.dtype)
    for source, ids, message in [
        (X[100:, :2], X[100:, 0], "another shape"),
        (X[100:], None, "IDs"),
        (X[100:] / 2, X[100:, 0], "would change"),
        (lying, X[100:, 0], "Block 0"),
    ]:
        with pytest.raises(h5d.H5DistError, match=message):
            h5d.store(source, s.path, ids=ids, mode="append")
        assert names_in(tmp_path) == before
    with pytest.raises(RuntimeError, match="stopped"):
        h5d.store(Counted(X[100:], 4, limit=1).array, s.path, ids=X[100:, 0], mode="append")
    assert (len(s), len(s.ids), len(s.flags())) == (100, 100, 100)
    h5d.store(X[100:], s.path, ids=X[100:, 0], flags="late", mode="append")
    assert_same(h5d.read(s.path), X)
    assert_same(s.ids, X[:, 0])
    assert s.flags().tolist() == ["OK"] * 100 + ["late"] * 7
    assert [p.path.read_bytes() for p in s.partitions[:2]] == old
    assert_tidy(s.path)


def test_first_append_can_be_repeated_after_a_failure(tmp_path):
    counted = Counted(X[:4], 2, limit=1)
    with pytest.raises(RuntimeError, match="stopped"):
        h5d.store(counted.array, tmp_path / "s", mode="append")
    counted.restart()
    for _ in range(2):
        h5d.store(counted.array, tmp_path / "s", mode="append")
    assert_same(h5d.read(tmp_path / "s"), np.vstack([X[:4]] * 2))


def test_append_does_not_take_an_interrupted_overwrite_for_itself(tmp_path):
    def interrupt(name, args):
        if name == "link" and args[1].parent.suffix == ".fence":  # It has been committed.
            raise KeyboardInterrupt

    s = h5d.store(-X[:2], tmp_path / "s")
    with before_steps(interrupt), pytest.raises(KeyboardInterrupt):
        h5d.store(X[:2], s.path, mode="w")
    h5d.store(X[:2], s.path, mode="append")
    assert_same(h5d.read(s.path), np.vstack([X[:2]] * 2))


@pytest.mark.parametrize("linked", [False, True])
def test_store_can_be_overwritten_with_a_function_of_itself(tmp_path, linked):
    s = h5d.store(X, tmp_path / "s", partition_size=60)
    path = tmp_path / "link" if linked else s.path
    if linked:
        path.symlink_to(s.path)
    stale = h5d.load(s.path)
    h5d.store(h5d.load(s.path)[::-1] + 1, path, mode="w")
    assert_same(h5d.read(s.path), X[::-1] + 1)
    assert_same(stale.compute(), X)
    s.vacuum()
    with pytest.raises(h5d.DamagedError, match="open it again"):
        stale.compute()
    assert h5d.merge(path, s.master) == s.master
    h5d.store(h5d.load(path) - 1, path, mode="w")
    assert_same(h5d.read(s.path), X[::-1])
    assert_tidy(s.path)


def test_other_files_are_never_deleted(tmp_path):
    s = h5d.store(X[:4], tmp_path / "s", partition_size=2)
    neighbour = h5d.store(X[:4], s.path / "t_{}.h5")
    for name in ("notes.txt", "s_00-03.h5", ".hidden"):
        (s.path / name).write_text("mine")
    with pytest.raises(h5d.ExistsError, match="in the way"):
        h5d.store(X[:3], s.path, mode="w")
    h5d.store(X[:5], s.path, mode="w")
    s.vacuum()
    assert [name for name in names_in(s.path) if name != f".s_{s.version}.h5.master"] == [
        *(".hidden", "notes.txt", "s_00-03.h5", "s_00-05.h5", "s_ALL.h5", "t_00-04.h5", "t_ALL.h5")
    ]
    assert_same(h5d.read(neighbour.master), X[:4])


def test_files_derived_from_a_store_do_not_own_its_partitions(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=60)
    merged, copy = h5d.merge(s.path, s.path / "m.h5"), shutil.copy(s.master, s.path / "backup.h5")
    for path in (merged, copy):
        with pytest.raises(h5d.ExistsError):
            h5d.store(X[:3], path, mode="w")
    with pytest.raises(h5d.ExistsError, match="belong to"):
        h5d.merge(copy, delete_partitions=True)
    h5d.merge(merged, compression="lzf")
    h5d.merge(merged, delete_partitions=True)
    assert_same(h5d.read(s.path), X)


@pytest.mark.parametrize("mode", ["w-", "w"])
def test_job_that_was_outrun_leaves_the_newer_store_alone(tmp_path, mode):
    if mode == "w":
        h5d.store(X[:1], tmp_path / "s")
    lazy = h5d.store(X, tmp_path / "s", partition_size=60, mode=mode, compute=False)
    h5d.store(-X, tmp_path / "s", mode="w")
    with pytest.raises(h5d.ConflictError):
        lazy.compute()
    assert_same(h5d.read(tmp_path / "s"), -X)
    assert_tidy(tmp_path / "s")


def test_lazy_append_destroys_nothing_and_counts_once(tmp_path):
    s = h5d.store(X[:2], tmp_path / "s")
    lazy = h5d.store(X[2:4], s.path, mode="append", compute=False)
    assert len(s) == 2
    assert len(lazy.compute()) == len(lazy.compute()) == 4


@pytest.mark.parametrize("kind", [Overwrite, Append])
def test_file_system_without_hard_links(tmp_path, monkeypatch, kind):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    protocol = kind()
    protocol.prepare(tmp_path)
    protocol.call(tmp_path)
    s = h5d.Store(tmp_path / "s")
    s[-1] = protocol.result[-1]
    assert protocol.inspect(tmp_path)
    s.vacuum()
    files = {s.master, s.path / f".s_{s.version}.h5.master", *(partition.path for partition in s.partitions)}
    assert set(s.path.iterdir()) == files


def test_axes_in_another_order_are_a_difference():
    def schema(*dims):
        sets = [SetPlan(dim="t", variables=["a"], lengths=[None])]
        return design_schema({"a": Column(X.dtype, (2, 2), dims)}, sets=sets, dim="t", compression=None)

    assert schema_mismatch(schema("x", "y"), schema("x", "y")) is None
    assert "another order" in schema_mismatch(schema("x", "y"), schema("y", "x"))
