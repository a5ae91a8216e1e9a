import os
import signal
import subprocess
import sys
import time

import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import dask_h5dist as h5d
from dask_h5dist._io import storage
from dask_h5dist._io import tempfiles as leftovers
from tests.faults.checks import assert_tidy
from tests.faults.children import killed_before, killed_while_writing
from tests.faults.protocols import Overwrite, Resume
from tests.faults.sources import Counted
from tests.faults.steps import names_in
from tests.support import assert_same, flip_byte

X = np.arange(60).reshape(20, 3)


def stopped(path, source, **options):
    with pytest.raises(RuntimeError, match="stopped"):
        h5d.store(source, path, **options)


def test_only_missing_partitions_are_computed(tmp_path):
    counted = Counted(X, 2, limit=6)
    stopped(tmp_path / "s", counted.array + 1, mode="resume")
    pending = [partition.index for partition in h5d.Store(tmp_path / "s").pending()]
    assert len(pending) == 4
    counted.restart()
    s = h5d.store(counted.array + 1, tmp_path / "s", mode="resume")
    assert sorted(counted.blocks) == pending
    assert_same(h5d.read(s.path), X + 1)


def test_damaged_partitions_are_computed_again(tmp_path):
    counted = Counted(X, 4)
    s = h5d.store(counted.array, tmp_path / "s")
    s.partitions[0].path.unlink()
    flip_byte(s.partitions[2].path)
    os.truncate(s.partitions[3].path, 100)
    counted.restart()
    h5d.store(counted.array, s.path, mode="resume")
    assert sorted(counted.blocks) == [0, 2, 3]
    assert_same(h5d.read(s.path), X)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (X[:, :2], {}, "another shape"),
        (X[:10], {"ids": X[:10, 0]}, "another shape"),
        (X.astype("i4"), {}, "another dtype"),
        (X, {"partition_size": 5}, "another partitioning"),
        (X, {"ids": X[:, 1]}, "other IDs"),
        (X, {"ids": None}, "IDs"),
        ({"other": X}, {}, "variables"),
    ],
)
def test_other_inputs_are_refused(tmp_path, source, options, message):
    stopped(tmp_path / "s", Counted(X, 10, limit=1).array, ids=X[:, 0])
    before = names_in(tmp_path)
    with pytest.raises(h5d.ArgumentError, match=message):
        h5d.store(source, tmp_path / "s", mode="resume", **{"ids": X[:, 0], **options})
    assert names_in(tmp_path) == before


def test_another_token_only_warns(tmp_path):
    stopped(tmp_path / "s", Counted(X, 10, limit=1).array)
    with pytest.warns(UserWarning, match="another Dask token"):
        h5d.store(da.from_array(X, chunks=(10, 3)), tmp_path / "s", mode="resume")
    assert_same(h5d.read(tmp_path / "s"), X)


@pytest.mark.parametrize(("mode", "expected"), [("w", X), ("append", np.vstack([-X, X]))])
def test_staged_jobs_keep_their_finished_partitions(tmp_path, mode, expected):
    s, counted = h5d.store(-X, tmp_path / "s"), Counted(X, 5, limit=3)
    stopped(s.path, counted.array, mode=mode)
    assert_same(h5d.read(s.path), -X)
    counted.restart()
    h5d.store(counted.array, s.path, mode="resume")
    assert len(counted.blocks) == 1
    assert_same(h5d.read(s.path), expected)
    assert_tidy(s.path)


def test_corrupt_ids_of_a_staged_partition_are_computed_again(tmp_path):
    counted = Counted(X, 10, limit=1)
    kept = counted.array[counted.array[:, 0] != 3]
    stopped(tmp_path / "s", kept, ids=kept[:, 0])
    flip_byte(next(tmp_path.glob("s/*.part")), "sample")
    counted.restart()
    assert_same(h5d.store(kept, tmp_path / "s", ids=kept[:, 0], mode="resume").ids, np.delete(X[:, 0], 1))


def test_leftovers_go_but_never_those_of_a_live_writer(tmp_path, forker, monkeypatch):
    protocol, folder = Resume(), tmp_path / "s"
    assert forker.run(killed_before, "link", "s_03-06.h5", protocol, tmp_path)[0] == -signal.SIGKILL
    assert list(folder.rglob("*.tmp"))
    live, stranger = leftovers.temporary_name(folder / "a"), folder / ".notes.tmp"
    with monkeypatch.context() as patch:
        patch.setattr(leftovers, "this_machine", lambda: "0" * 8)
        remote, forgotten = leftovers.temporary_name(folder / "b"), leftovers.temporary_name(folder / "c")
    for path in (live, stranger, remote, forgotten):
        path.touch()
    os.utime(forgotten, (0, time.time() - 8 * 24 * 3600))
    protocol.call(tmp_path)
    assert set(folder.rglob(".*")) == {live, stranger, remote}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_killed_writer_that_nobody_waits_for_is_dead(tmp_path, monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: child.pid)
            path = leftovers.temporary_name(tmp_path / "a")
        assert not storage.is_abandoned(path)
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert storage.is_abandoned(path)


def test_job_of_another_machine_is_kept_while_it_may_succeed(tmp_path, monkeypatch):
    s = h5d.store(X, tmp_path / "s")
    with monkeypatch.context() as patch:
        patch.setattr(leftovers, "this_machine", lambda: "0" * 8)
        counted = Counted(-X, 5, limit=1)
        lazy = h5d.store(counted.array, s.path, mode="w", compute=False)
    (plan,) = s.path.glob(".*.plan")
    os.utime(plan, (0, 0))  # It began long ago, and every partition that it writes is a sign of life.
    with pytest.raises(RuntimeError, match="stopped"):
        lazy.compute()
    stopped(s.path, Counted(X, 5, limit=0).array, mode="append")
    assert plan.exists()
    h5d.store(X, s.path, mode="append")
    assert_tidy(s.path)


def test_overwrite_killed_before_its_commit_is_resumed_by_another_process(tmp_path, forker):
    protocol = Overwrite()
    protocol.prepare(tmp_path)
    assert forker.run(killed_before, "rename", "s_ALL.h5", protocol, tmp_path)[0] == -signal.SIGKILL
    staged = {path.stat().st_mtime_ns for path in tmp_path.glob("s/*.part")}
    s = protocol.store(tmp_path, protocol.result, protocol.result_ids, mode="resume")
    assert {partition.path.stat().st_mtime_ns for partition in s.partitions} == staged
    protocol.finished(tmp_path)


def test_kill_within_a_block(tmp_path, forker):
    protocol = Resume()
    assert forker.run(killed_while_writing, 2, protocol, tmp_path)[0] == -signal.SIGKILL
    assert protocol.inspect(tmp_path) == protocol.size
    protocol.again(tmp_path)
    protocol.finished(tmp_path)


def interrupted(path, source, **options):
    def interrupt(*_):
        raise KeyboardInterrupt

    with Callback(pretask=interrupt), pytest.raises(KeyboardInterrupt):
        h5d.store(source, path, **options)


@pytest.mark.parametrize("kind", [np.asarray, da.from_array])
@pytest.mark.parametrize("mode", ["w", "append"])
def test_another_sources_job_is_not_adopted(tmp_path, kind, mode):
    s = h5d.store(kind(X), tmp_path / "s", mode="resume")
    h5d.store(kind(X + 1), s.path, mode="append")
    interrupted(s.path, kind(X + 2), mode=mode)
    with pytest.raises(h5d.ArgumentError, match="unfinished"):
        h5d.store(kind(X), s.path, mode="resume")
    assert_same(h5d.read(s.path), np.vstack([X, X + 1]))
    h5d.store(kind(X + 2), s.path, mode="resume")
    assert_same(h5d.read(s.path), X + 2 if mode == "w" else np.vstack([X, X + 1, X + 2]))


@pytest.mark.parametrize("size", [None, 7])
@pytest.mark.parametrize(("mode", "expected"), [("w", X), ("append", np.vstack([-X, X]))])
def test_array_in_memory_finishes_its_waiting_job(tmp_path, mode, expected, size):
    s = h5d.store(-X, tmp_path / "s", partition_size=5)
    interrupted(s.path, X, mode=mode, partition_size=size)
    assert_same(h5d.read(h5d.store(X, s.path, mode="resume").path), expected)


def test_waiting_job_with_other_blocks_is_not_passed_over(tmp_path):
    s = h5d.store(-X, tmp_path / "s", partition_size=5)
    interrupted(s.path, da.from_array(X, (10, 3)), mode="w")
    with pytest.raises(h5d.ArgumentError, match="unfinished write has another partitioning"):
        h5d.store(da.from_array(X, (5, 3)), s.path, mode="resume")


def test_append_that_alone_fits_is_resumed_under_another_token(tmp_path):
    s = h5d.store(-X[:3], tmp_path / "s")
    stopped(s.path, Counted(X, 5, limit=2).array, mode="append")
    again = Counted(X, 5)
    with pytest.warns(UserWarning, match="another Dask token"):
        h5d.store(again.array, s.path, mode="resume")
    assert len(again.blocks) == 2
    assert_same(h5d.read(s.path), np.vstack([-X[:3], X]))
