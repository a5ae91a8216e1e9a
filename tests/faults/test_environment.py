"""File systems that are full, have no locks or refuse things."""

import errno
import os
import re
import stat

import h5py
import pytest

import dask_h5dist as h5d
from tests.faults.children import use_without_locks, with_size_limit
from tests.faults.protocols import Append, DeletingMerge, Merge, MergeInPlace, Overwrite, Resume, Window
from tests.support import assert_same, run_python


@pytest.mark.parametrize("kind", [Resume, Window, Overwrite, Append, Merge, MergeInPlace, DeletingMerge])
def test_file_size_limit(tmp_path, forker, kind):
    protocol = kind(2, 3, 8000)
    protocol.prepare(tmp_path)
    error = forker.value(with_size_limit, 25_000, protocol, tmp_path)
    assert isinstance(error, h5d.WriteError) and error.errno == errno.EFBIG
    assert "File too large" in str(error) and re.search(
        rf"{re.escape(str(tmp_path))}/s/\.?s_|m\.h5", str(error)
    )
    assert protocol.inspect(tmp_path) == 0
    protocol.again(tmp_path)
    protocol.finished(tmp_path)


@pytest.mark.parametrize("number", [37, 524])
def test_locks_are_never_needed(tmp_path, forker, number):
    assert forker.value(use_without_locks, number, tmp_path) == [9, 1, 2, 3, 0, 1]


def test_files_that_the_caller_holds_open(tmp_path):
    protocol = Window()
    protocol.prepare(tmp_path)
    s = h5d.Store(tmp_path / "s")
    for partition in s.partitions:
        partition.path.chmod(0o444)
    with h5py.File(s.master, "r+"), h5py.File(s.partitions[0].path) as old:
        assert_same(h5d.read(s.path), protocol.x)
        protocol.call(tmp_path)
        assert_same(h5d.read(h5d.merge(s.path, tmp_path / "m.h5")), protocol.result)
        assert_same(old["data"][:], protocol.x[:3])


def test_folders_without_fsync(tmp_path, monkeypatch):
    def fsync(descriptor, original=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        original(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    protocol = DeletingMerge()
    protocol.prepare(tmp_path)
    protocol.call(tmp_path)
    protocol.finished(tmp_path)


def test_an_interrupted_write_never_reaches_a_later_file(tmp_path):
    code = """
        import gc, h5py
        from unittest import mock
        try:
            with mock.patch.object(h5py.File, "close", side_effect=KeyboardInterrupt):
                h5d.create("run", (4, 3), "f8", partition_size=2)
        except KeyboardInterrupt as error:
            kept = error  # As a notebook keeps it, and with it HDF5's open file.
        with open("notes.txt", "wb", buffering=0) as notes:
            notes.write(b"U" * 100_000)
            del kept
            gc.collect()
    """
    run_python(code, cwd=tmp_path)
    assert (tmp_path / "notes.txt").read_bytes() == b"U" * 100_000
