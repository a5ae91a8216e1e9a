import errno
import os
import shutil
import signal

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._store.master import amend_master, read_master
from tests.faults.children import killed_before
from tests.faults.protocols import DeletingMerge, DeletingMergeInPlace
from tests.faults.sources import Counted
from tests.faults.steps import before_steps, names_in
from tests.support import assert_same, flip_byte, stored_chunks


def kill_before_publishing(forker, protocol, folder):
    """Leave a merge that has deleted every partition."""
    code, _ = forker.run(killed_before, "replace", protocol.target(folder).name, protocol, folder)
    assert code == -signal.SIGKILL
    assert names_in(folder / "s") == ["s_ALL.h5"]


def test_fifty_partitions_become_one_plain_file(tmp_path):
    x = np.random.default_rng(0).integers(0, 999, (197, 4000), "i4")
    s = h5d.store(x, tmp_path / "s", partition_size=4, chunks=2, ids=x[:, 0], attrs={"run": 7})
    s.set_flags(5, "bad")
    raw = [chunk for partition in s.partitions for chunk in stored_chunks(partition.path)]
    size = sum(partition.path.stat().st_size for partition in s.partitions)
    out = h5d.merge(s.path, tmp_path / "m.h5", delete_partitions=True)
    assert names_in(tmp_path) == ["m.h5", "s"]
    assert stored_chunks(out) == raw
    assert 0.8 * size < out.stat().st_size < size
    with h5py.File(out) as file:
        assert_same(file["data"][:], x)
        assert_same(file["sample"][:], x[:, 0])
        assert (file.attrs["run"], file["flags"][5], file["flags"][6]) == (7, b"bad", b"OK")


def test_damage_stops_a_merge_before_anything_is_deleted(tmp_path):
    protocol = DeletingMerge()
    protocol.prepare(tmp_path)
    flip_byte(tmp_path / "s" / "s_03-06.h5")
    before = names_in(tmp_path)
    with pytest.raises(h5d.DamagedError, match="rows 3:6"):
        protocol.call(tmp_path)
    assert names_in(tmp_path) == before


def test_wrong_layout_stops_a_merge_before_anything_is_deleted(tmp_path, monkeypatch):
    s, reserve = h5d.store(np.arange(4), tmp_path / "s", partition_size=2), NewFile.reserve
    monkeypatch.setattr(NewFile, "reserve", lambda *args: reserve(*args) + 1)
    with pytest.raises(h5d.WriteError, match="does not read back"):
        h5d.merge(s.path, delete_partitions=True)
    assert_same(h5d.read(s.path), np.arange(4))


def test_partitions_are_kept_if_the_merged_file_has_come_to_harm(tmp_path):
    s = h5d.store(np.arange(40), tmp_path / "s", partition_size=20)
    flip_byte(h5d.merge(s.path))
    with pytest.raises(h5d.DamagedError):
        h5d.merge(s.path, delete_partitions=True)
    assert len(os.listdir(s.path)) == 3


def test_deleted_partitions_never_read_as_unwritten(tmp_path, forker):
    protocol = DeletingMerge()
    with pytest.raises(RuntimeError, match="stopped"):
        h5d.store(Counted(protocol.x, 3, limit=0).array, tmp_path / "s", ids=protocol.ids)
    s = h5d.Store(tmp_path / "s")
    s[:] = protocol.x
    early = h5d.load(s.path, unwritten="allow")
    kill_before_publishing(forker, protocol, tmp_path)
    for read in (early.compute, lambda: h5d.read(s.path, unwritten="drop"), s.flags):
        with pytest.raises(h5d.DamagedError, match="finish the merge"):
            read()
    with h5py.File(s.master) as file:
        assert "data" not in file


def test_unfinished_deleting_merge_admits_only_the_same_call(tmp_path, forker):
    protocol, path = DeletingMerge(), tmp_path / "s"
    protocol.prepare(tmp_path)
    kill_before_publishing(forker, protocol, tmp_path)
    for call in (
        lambda: h5d.merge(path, tmp_path / "m.h5"),
        lambda: h5d.merge(path, delete_partitions=True),
        lambda: h5d.store(protocol.x, path, mode="w"),
        lambda: h5d.Store(path).write(0, protocol.x[:3]),
    ):
        with pytest.raises(h5d.ConflictError, match="finish the merge"):
            call()
    (tmp_path / "m.h5").write_text("mine")
    with pytest.raises(h5d.ExistsError):
        protocol.call(tmp_path)
    assert (tmp_path / "m.h5").read_text() == "mine"
    (tmp_path / "m.h5").unlink()
    assert protocol.call(tmp_path) == protocol.call(tmp_path) == tmp_path / "m.h5"
    protocol.finished(tmp_path)


def test_rows_merged_so_far_survive_another_merge_to_the_same_name(tmp_path, forker):
    protocol = DeletingMerge()
    protocol.prepare(tmp_path)
    shutil.copytree(tmp_path / "s", tmp_path / "copy")
    kill_before_publishing(forker, protocol, tmp_path)
    h5d.merge(tmp_path / "copy", tmp_path / "m.h5").unlink()
    assert_same(h5d.read(protocol.call(tmp_path)), protocol.x)


def test_lost_work_folder_is_named(tmp_path, forker):
    protocol = DeletingMerge()
    protocol.prepare(tmp_path)
    kill_before_publishing(forker, protocol, tmp_path)
    (work,) = tmp_path.glob("*.merging")
    work.rename(tmp_path / "aside")
    with pytest.raises(h5d.DamagedError, match="restore it"):
        protocol.call(tmp_path)
    (tmp_path / "aside").rename(work)
    protocol.call(tmp_path)
    protocol.finished(tmp_path)


def test_master_cannot_have_another_folder_removed(tmp_path):
    s = h5d.store(np.arange(2), tmp_path / "s")
    (tmp_path / "mine").mkdir()
    merging = {"job": "0" * 16, "out": "s_ALL.h5", "work": "../mine", "compression": None, "deletes": False}
    amend_master(read_master(s.master), merging=merging)
    with pytest.raises(h5d.DamagedError, match="mine"):
        h5d.merge(s.path)
    assert (tmp_path / "mine").is_dir()


def test_disk_that_fills_at_any_fsync(tmp_path):
    protocol, left = DeletingMergeInPlace(), 0

    def full(name, _):
        nonlocal left
        left -= name == "fsync"
        if name == "fsync" and left < 0:
            raise OSError(errno.ENOSPC, "No space left on device")

    for allowed in range(99):
        folder, left = tmp_path / str(allowed), allowed
        protocol.prepare(folder)
        try:
            with before_steps(full):
                protocol.call(folder)
            break
        except h5d.WriteError as error:
            assert error.errno == errno.ENOSPC and str(folder) in str(error)
        protocol.inspect(folder)
        protocol.call(folder)
        protocol.finished(folder)
    assert 8 < allowed < 98
