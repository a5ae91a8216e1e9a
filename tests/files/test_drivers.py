"""Files that the caller is writing through h5py, with each of its drivers."""

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d

NAMED = ["stdio", "core"]


def zeros_in(file, chunks=(2,)):
    dataset = file.create_dataset("x", data=np.zeros(4), chunks=chunks, maxshape=chunks and (None,))
    file.flush()
    return dataset


@pytest.mark.parametrize("chunks", [None, (2,)])
@pytest.mark.parametrize("driver", ["sec2", *NAMED])
def test_unflushed_writes_are_read(tmp_path, driver, chunks):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", driver=driver) as file:
        dataset, names = zeros_in(file, chunks), set()
        for value in (7, 8):
            dataset[:] = value
            assert h5d.read(path, "x").tolist() == [value] * 4
            names.add(h5d.load(path, "x").name)
        assert len(names) == 2
        file["y"] = [1, 2]
        assert h5d.read(path, "y").tolist() == [1, 2]


@pytest.mark.parametrize("driver", NAMED)
def test_the_source_of_a_virtual_dataset(tmp_path, driver):
    with h5py.File(tmp_path / "a.h5", "w", driver=driver) as file:
        dataset, layout = zeros_in(file, None), h5py.VirtualLayout((4,), "f8")
        layout[::2] = h5py.VirtualSource(dataset)[::2]
        with h5py.File(tmp_path / "v.h5", "w") as other:
            other.create_virtual_dataset("x", layout)
        dataset[:] = 7
        assert h5d.read(tmp_path / "v.h5")[::2].tolist() == [7, 7]


@pytest.mark.parametrize("driver", NAMED)
def test_a_relative_name_from_another_working_directory(tmp_path, monkeypatch, driver):
    monkeypatch.chdir(tmp_path)
    with h5py.File("a.h5", "w", driver=driver) as file:
        dataset = zeros_in(file)
        dataset[:] = 7
        monkeypatch.chdir(tmp_path.parent)
        assert h5d.read(tmp_path / "a.h5").tolist() == [7] * 4


@pytest.mark.parametrize("driver", NAMED)
def test_a_file_that_is_marked_as_open_is_refused(tmp_path, driver):
    with h5py.File(tmp_path / "a.h5", "w", driver=driver, libver="latest") as file:
        zeros_in(file)[:] = 7
        with pytest.raises(h5d.DamagedError, match="this process has it open for writing with the driver"):
            h5d.read(tmp_path / "a.h5")


def test_a_namesake_in_memory_is_not_the_file(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        zeros_in(file)
    with h5py.File(path, "r+", driver="core", backing_store=False) as file:
        file["x"][:] = 7
        assert h5d.read(path).tolist() == [0] * 4
    with h5py.File(path, "w", driver="core", backing_store=False):
        assert h5d.load(path).name == h5d.load(path).name
