"""A forked child inherits its parent's open h5py files, and must never write to them."""

import os
import subprocess
import sys
import traceback
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist import objects
from dask_h5dist.training import Samples
from tests.support import assert_same

X, TRUTH = np.arange(100.0), np.random.default_rng(0).random(1000)


def beside_a_writer(folder, libver, child, driver=None):
    """Run `child(path, file)` in a fork, after the parent has written more. It must change no byte."""
    path = Path(folder, "a.h5")
    with h5py.File(path, "w", libver=libver) as file, h5py.File(path.with_name("v.h5"), "w") as other:
        layout = h5py.VirtualLayout(X.shape, X.dtype)
        layout[::2] = h5py.VirtualSource(file.create_dataset("x", data=X, chunks=(10,)))[::2]
        other.create_virtual_dataset("x", layout)
    with h5py.File(path, "a", libver=libver, driver=driver) as file:
        out = file.create_dataset("out", TRUTH.shape, "f8", chunks=(100,))
        out[:50] = TRUTH[:50]
        objects.dump({"x": X}, file.create_group("object"))
        wait, go = os.pipe()
        if (process := os.fork()) == 0:
            try:
                os.read(wait, 1)
                child(path, file)
            except BaseException:
                os.write(2, traceback.format_exc().encode())
                os._exit(1)
            os._exit(0)
        out[50:] = TRUTH[50:]
        file.flush()
        before = path.read_bytes()
        os.write(go, b"1")
        assert os.waitpid(process, 0)[1] == 0
        assert path.read_bytes() == before
    assert_same(h5d.read(path, "out"), TRUTH)


def _read(path, file):
    for _ in range(2):
        assert Samples(path, "x")[3] == 3
        assert_same(h5d.read(path, "x"), X)
        assert_same(h5d.load(path, "x").compute(), X)
        assert_same(h5d.read(path.with_name("v.h5"), "x")[::2], X[::2])
        assert_same(objects.load(file["object"], lazy=True)["x"].compute(), X)


def _write(path, file):
    for target in (path, file):
        with pytest.raises(h5d.ConflictError, match="forked"):
            h5d.to_hdf5(X, target, "new")
    with pytest.raises(h5d.ConflictError, match="forked"):
        objects.dump(1, file["object"])
    assert_same(h5d.read(h5d.to_hdf5(X, path.with_name("own.h5"), "x"), "x"), X)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("child", [_read, _write])
def test_child_leaves_the_file_alone(tmp_path, forker, libver, child):
    forker.value(beside_a_writer, tmp_path, libver, child)


_LATE_IMPORT = """
import os, sys, h5py, numpy as np
with h5py.File("a.h5", "w") as file:
    file["x"] = np.arange(3)
with h5py.File("a.h5", "a", driver=sys.argv[1]) as file:
    out = file.create_dataset("out", (100,), int, chunks=(100,))
    out[:5] = 1
    wait, go = os.pipe()
    if (child := os.fork()) == 0:
        os.read(wait, 1)
        import dask_h5dist
        os._exit(dask_h5dist.read("a.h5", "x").tolist() != [0, 1, 2])
    out[5:] = 1
    file.flush()
    os.write(go, b"1")
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("driver", ["sec2", "stdio"])
def test_package_first_imported_in_the_child(tmp_path, driver):
    subprocess.run([sys.executable, "-c", _LATE_IMPORT, driver], cwd=tmp_path, check=True, timeout=150)
    assert_same(h5d.read(tmp_path / "a.h5", "out"), np.ones(100, int))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_predictions_written_beside_a_data_loader(tmp_path):
    data = pytest.importorskip("torch.utils.data")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = X
        out = file.create_dataset("out", X.shape, "f8", chunks=X.shape)
        out[:] = -1
        options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        for n, batch in enumerate(data.DataLoader(Samples(file.filename, "x"), 10, **options)):
            out[10 * n : 10 * n + 10] = 2 * batch.numpy()
            file.flush()
    assert_same(h5d.read(tmp_path / "a.h5", "out"), 2 * X)


def _read_what_was_unflushed(path, file):
    found = h5d.read(path, "x"), h5d.read(path, "out")[:50]
    assert_same(np.concatenate(found), np.concatenate([X, TRUTH[:50]]))


@pytest.mark.parametrize("driver", ["stdio", "core"])
def test_a_child_flushes_no_handle_of_another_driver(tmp_path, forker, driver):
    forker.value(beside_a_writer, tmp_path, None, _read_what_was_unflushed, driver)
