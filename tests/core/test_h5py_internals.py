"""What we rely on in h5py and HDF5 beyond their documented behaviour."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._hdf5 import handles, writer

X = np.random.default_rng(0).normal(size=(12, 5000))


def test_private_h5py_use_is_in_one_module():
    private = re.compile(r"h5py\._[a-z]|from h5py import _|\bphil\b|_is_owned")
    modules = Path(h5d.__file__).parent.rglob("*.py")
    assert [path for path in modules if private.search(path.read_text())] == [Path(handles.__file__)]


def test_h5py_still_holds_the_lock_that_we_take(tmp_path):
    assert hasattr(handles.h5py_lock, "_is_owned"), "h5py's lock has changed; adapt _hdf5/handles.py"
    with h5py.File(tmp_path / "f.h5", "w") as file:
        file["x"] = 1
        held = file.visit(lambda name: handles.holds_h5py_lock())
    assert held, "h5py no longer holds `phil` during its calls; adapt _hdf5/handles.py"
    assert not handles.holds_h5py_lock()
    with ThreadPoolExecutor(1) as pool, handles.h5py_lock, handles.h5py_lock:
        assert not pool.submit(handles.holds_h5py_lock).result()


@pytest.fixture
def fallbacks(monkeypatch):
    """For each chunk that is reserved, whether HDF5 wrote the placeholder."""
    taken, reserve = [], writer.NewFile.reserve

    def noting(file, *args):
        offset = reserve(file, *args)
        taken.append(file._sink.reserved_at is None)
        return offset

    monkeypatch.setattr(writer.NewFile, "reserve", noting)
    return taken


def store_and_merge(folder, compression):
    store = h5d.store(X, folder / "s", partition_size=4, chunks=2, compression=compression)
    merged = h5d.merge(store.path, folder / "merged.h5")
    assert store.verify() == []
    for path in (store.master, folder / "merged.h5"):
        with h5py.File(path) as file:
            assert (file["data"][:] == X).all()
    assert (h5d.read(merged) == X).all()


@pytest.mark.parametrize("compression", ["gzip", None])
def test_reserving_a_chunk_writes_no_placeholder(tmp_path, fallbacks, compression):
    store_and_merge(tmp_path, compression)
    assert fallbacks
    assert not any(fallbacks), "HDF5 now copies the buffer of a direct write, so each chunk is written twice"


@pytest.mark.parametrize("compression", ["gzip", None])
def test_files_are_right_if_hdf5_copies_the_placeholder(tmp_path, monkeypatch, fallbacks, compression):
    write = writer._Sink.write
    monkeypatch.setattr(writer._Sink, "write", lambda sink, data: write(sink, bytes(data)))
    store_and_merge(tmp_path, compression)
    assert fallbacks and all(fallbacks)
