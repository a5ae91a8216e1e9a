import errno
import itertools
import os

import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._io import storage
from dask_h5dist._io.base import Kind
from dask_h5dist._io.local import LocalStorage
from tests.faults.steps import before_storage_calls
from tests.storage.contract import StorageContract
from tests.support import assert_same


class TestLocalStorage(StorageContract):
    @pytest.fixture
    def backend(self):
        return LocalStorage()

    @pytest.fixture
    def root(self, tmp_path):
        return tmp_path

    @pytest.fixture
    def make_folder(self):
        return lambda folder: folder.mkdir(parents=True, exist_ok=True)

    def test_links_are_resolved_but_not_walked(self, backend, tree):
        (tree / "other/link").symlink_to("../sub/deep")
        assert backend.real_path(tree / "other/link/../c.h5") == tree / "sub/c.h5"
        assert list(backend.walk(str(tree / "other"))) == [(str(tree / "other"), ["link"], ["e.h5"])]

    def test_the_lasting_version_is_what_shuffles_on_disk_have_digested(self, backend, tree):
        status = (tree / "a.h5").stat()
        expected = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        assert repr(backend.lasting_version(tree / "a.h5")) == repr(expected)

    def test_links_and_pipes(self, backend, root):
        (root / "file").touch()
        (root / "link").symlink_to("file")
        (root / "broken").symlink_to("nothing")
        os.mkfifo(root / "pipe")
        kinds = [backend.kind(root / name) for name in ("link", "broken", "pipe", "file/below")]
        assert kinds == [Kind.FILE, Kind.BROKEN_LINK, Kind.OTHER, Kind.ABSENT]
        assert storage.is_taken(root / "broken") and not storage.exists(root / "broken")


@pytest.mark.parametrize("mode", ["append", "w"])
def test_an_error_at_any_storage_call_leaves_the_old_rows_or_the_new(tmp_path, mode):
    old, new = np.arange(4), np.arange(10, 14)
    changed = np.concatenate([old, new]) if mode == "append" else new
    for failing in itertools.count():
        path, calls = tmp_path / str(failing), itertools.count()
        h5d.store(old, path, partition_size=4, scheduler="sync")

        def fail(name, args, failing=failing, calls=calls):
            if name in ("put", "delete", "list") and next(calls) == failing:
                raise OSError(errno.EIO, "Input/output error")

        try:
            with before_storage_calls(fail):
                h5d.store(new, path, mode=mode, partition_size=4, scheduler="sync")
        except OSError:
            assert h5d.read(path).tolist() in (old.tolist(), changed.tolist())
        else:
            assert_same(h5d.read(path), changed)
        if next(calls) <= failing:
            break
    assert failing > 3
