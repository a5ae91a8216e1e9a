import errno
import itertools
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
from tests.faults.steps import before_steps, die, names_in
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
    assert sum(len(data) for _, data in raw) < out.stat().st_size < size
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


@pytest.mark.parametrize("delete", [False, True])
def test_keeping_and_freeing_versions_is_no_conflict_but_a_commit_is(tmp_path, delete):
    s = h5d.store(np.arange(4), tmp_path / "s", partition_size=2)
    s[0] = 9
    lazy = h5d.merge(s.path, delete_partitions=delete, compute=False)
    s.update_attrs({"late": 1})
    with pytest.raises(h5d.ConflictError):
        lazy.compute(scheduler="sync")
    lazy = h5d.merge(s.path, delete_partitions=delete, compute=False)
    s.tag("late")
    with pytest.raises(h5d.ArgumentError, match="tags"):
        lazy.compute(scheduler="sync")
    s.untag("late")
    counts = iter([2, 3])

    def rival(name, args):
        # Just before the master that blocks writes is swapped in.
        if name == "mkdir" and str(args[0]).endswith(".claims") and (count := next(counts, None)):
            s.vacuum()
            s.keep(count)

    with before_steps(rival):
        h5d.merge(s.path, delete_partitions=delete, scheduler="sync")
    assert next(counts, None) is None
    assert (h5d.read(s.path).tolist(), s.attrs) == ([9, 1, 2, 3], {"late": 1})


GRID = np.random.default_rng(0).integers(1, 999, (5, 6))


def merge_grid(folder):
    options = {"delete_partitions": True, "require_flag": "OK", "scheduler": "sync"}
    return h5d.merge(folder / "s", folder / "m.h5", **options)


def store_grid(folder):
    """With an older version, and chunks that straddle up to four partitions."""
    s = h5d.store(GRID - 1, folder / "s", partition_size=(3, 3), chunks=(2, 2), compression=None)
    s[:] = GRID


def assert_grid_merged(folder):
    with h5py.File(merge_grid(folder)) as file:
        assert_same(file["data"][:], GRID)
    assert_same(h5d.read(folder / "m.h5"), GRID)
    assert read_master(folder / "m.h5").index
    assert names_in(folder) == ["m.h5", "s"]


def killed_merging_grid(folder, removals):
    """Die before this many files have been removed."""
    left = itertools.count(removals, -1)
    with before_steps(lambda name, _: name == "unlink" and not next(left) and die()):
        merge_grid(folder)


def test_deleting_merge_of_a_grid_is_killed_before_every_third_removal(tmp_path, forker):
    store_grid(tmp_path / "before")
    for removals in itertools.count(0, 3):
        folder = shutil.copytree(tmp_path / "before", tmp_path / str(removals))
        code, outcome = forker.run(killed_merging_grid, folder, removals)
        assert code in (0, -signal.SIGKILL), outcome
        assert_grid_merged(folder)
        if not code:
            break
    assert removals > 12


def stop_before_publishing(folder, monkeypatch):
    store_grid(folder)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("dask_h5dist._merge.finish.install", lambda *args: 1 / 0)
        merge_grid(folder)
    (file,) = folder.glob("*.merging/laid-out/merged")
    return file


def test_a_torn_index_and_empty_markers_are_mended(tmp_path, monkeypatch):
    file = stop_before_publishing(tmp_path, monkeypatch)
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    for marker in tmp_path.glob("*.merging/copied-*"):
        marker.write_bytes(b"")
    assert_grid_merged(tmp_path)


def test_a_chunk_that_was_zeroed_while_the_merge_waited_is_found(tmp_path, monkeypatch):
    file = stop_before_publishing(tmp_path, monkeypatch)
    with h5py.File(file) as opened:
        chunk = opened["data"].id.get_chunk_info(1)
    with file.open("r+b") as raw:
        raw.seek(chunk.byte_offset)
        raw.write(bytes(chunk.size))
    with pytest.raises(h5d.DamagedError, match="zeroed"):
        merge_grid(tmp_path)
