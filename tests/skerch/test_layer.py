"""Our side of the interface, which needs no skerch."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist.skerch import DistributedHDF5Tensor as Tensor
from dask_h5dist.skerch import create_hdf5_layout_lop
from tests.support import assert_same


def test_an_index_is_indexed_like_h5py(values):
    index, parts, _ = Tensor.create("d/100%_{}.h5", values.shape, 4, "f4")
    data, flags, file = Tensor.load(index)
    with pytest.raises(h5d.UnwrittenError):
        data[0]
    data[:] = values
    flags[3:5], flags[-1] = "late", b"last"
    assert (data.shape, data.dtype, len(flags), file["data"].ndim) == ((10, 3), "f4", 10, 2)
    with h5py.File(index) as plain:
        for key in (..., 3, -1, np.s_[2:9:3], [1, 7], np.s_[4:4]):
            assert_same(data[key], plain["data"][key])
            assert np.array_equal(flags[key], plain["flags"][key])
        assert_same(data[..., 1], values[:, 1])
    assert list(flags)[3] == b"late"
    with Tensor.load(parts[0])[2] as part:  # The open index locks nobody out.
        part["data"][0] = -1
    assert data[0, 0] == -1
    with pytest.raises(h5d.ArgumentError, match="filemode='r'"):
        Tensor.load(index, "r")[0][0] = 1


def test_nothing_is_wiped(values):
    index = h5d.store(values, "d/x_{}.h5", partition_size=4).master
    Path("mine.h5").write_text("mine")
    for call, error in [
        (lambda: Tensor.create("d/x_{}.h5", (10, 3), 4, "f4"), h5d.ExistsError),
        (lambda: Tensor.create("d/y.h5", (10, 3), 4, "f4"), h5d.ArgumentError),
        (lambda: Tensor.load(index, "w"), h5d.ArgumentError),
        (lambda: Tensor.load("d/y.h5"), h5d.NotFoundError),
        (lambda: Tensor.merge(index, "mine.h5"), h5d.ExistsError),
        (lambda: Tensor.merge(index, check_success_flag="done"), h5d.FlagError),
        (lambda: create_hdf5_layout_lop("d", (2, 3), "f4", 1, 2, 2, ro_fmt="x_{}.h5"), h5d.ExistsError),
        (lambda: create_hdf5_layout_lop("d", (2, 3), "f4", 1, 2, -1), h5d.ArgumentError),
    ]:
        with pytest.raises(error):
            call()
    assert len(os.listdir("d")) == 4 and Path("mine.h5").read_text() == "mine"
    assert_same(h5d.read(index), values)


def test_a_deleting_merge_leaves_no_index_and_can_be_repeated(values):
    index = h5d.store(values, "d/x_{}.h5", partition_size=4).master
    for _ in range(2):
        assert Tensor.merge(index, "out.h5", 4, delete_subfiles_while_merging=True) == "out.h5"
    assert os.listdir("d") == []
    with h5py.File("out.h5") as file:
        assert file["data"].compression == "gzip"
        assert_same(file["data"], values)


def test_the_layout_of_an_operator():
    layouts = create_hdf5_layout_lop("op", (5, 7), "f8", 2, 3, 4, 6)
    assert [h5d.Store(index).shape for index, _, _ in layouts] == [(3, 7), (4, 5), (6, 6)]
    assert layouts[2][1] == ["op/inner_00-02.h5", "op/inner_02-04.h5", "op/inner_04-06.h5"]


def stacked(measurements, *, last):
    """The layout of releases up to 0.11: a file per measurement, stacked on a new axis."""
    count, row = len(measurements), measurements.shape[1:]
    data = h5py.VirtualLayout((*row, count) if last else (count, *row), measurements.dtype)
    flags = h5py.VirtualLayout((count,), h5py.string_dtype())
    for number, measurement in enumerate(measurements):
        name = f"old_{number:010}.h5"
        with h5py.File(f"d/{name}", "w") as file:
            file.create_dataset("data", data=measurement, chunks=row, compression="lzf")
            file.create_dataset("flags", data=["good"], dtype=h5py.string_dtype(), compression="lzf")
        data[(..., number) if last else number] = h5py.VirtualSource(name, "data", row)
        flags[number] = h5py.VirtualSource(name, "flags", (1,))
    with h5py.File("d/old_ALL.h5", "w") as file:
        file.create_virtual_dataset("data", data)
        file.create_virtual_dataset("flags", flags)
    return np.moveaxis(measurements, 0, -1) if last else measurements


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("shape", [(4, 3), (3, 3), (1, 3), (3, 2, 4)])
def test_the_layout_of_old_releases(last, shape):
    expected = stacked(np.arange(np.prod(shape), dtype="f4").reshape(shape), last=last)
    assert_same(h5d.load("d/old_ALL.h5").compute(), expected)
    data, flags, _ = Tensor.load("d/old_ALL.h5")
    assert_same(data[:], expected)
    assert flags[:].tolist() == [b"good"] * shape[0]
    assert_same(h5d.convert("d/old_ALL.h5", "new")[:].compute(), expected)
    _, flags, file = Tensor.load("d/old_0000000000.h5")
    flags[0] = "initialized"
    file.close()
    with pytest.raises(h5d.UnwrittenError):
        h5d.read("d/old_ALL.h5")
    os.unlink("d/old_0000000000.h5")
    with pytest.raises(h5d.DamagedError, match="missing"):
        h5d.read("d/old_ALL.h5", unwritten="allow")


def test_an_interrupted_create_is_finished_by_the_same_call(monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr("dask_h5dist._store.slots.PartitionWriter.lay_out", fail)
        Tensor.create("d/x_{}.h5", (4, 3), 2, "f4")
    with pytest.raises(h5d.ExistsError):
        Tensor.create("d/x_{}.h5", (6, 3), 2, "f4")
    index, parts, _ = Tensor.create("d/x_{}.h5", (4, 3), 2, "f4")
    assert all(map(os.path.exists, parts))
    with pytest.raises(h5d.ExistsError, match="never wiped"):
        Tensor.create("d/x_{}.h5", (4, 3), 2, "f4")
    assert len(h5d.Store(index).pending()) == 2


def test_an_index_lists_its_datasets(values):
    file = Tensor.load(h5d.store(values, "d/x_{}.h5").master)[2]
    assert list(file) == list(file.keys()) == ["data", "flags"]
    assert "data" in file and "other" not in file


def test_files_list_only_what_those_of_skerch_hold(values):
    index = h5d.store(values, "d/x_{}.h5", partition_size=4, attrs={"seed": 3}).master
    file = Tensor.load(index)[2]
    assert [(name, data.is_virtual) for name, data in file.items()] == [("data", True), ("flags", True)]
    assert [len(data) for data in file.values()] == [10, 10]
    assert (len(file), dict(file.attrs), file.get("x"), file.get("data").ndim) == (2, {"seed": 3}, None, 2)
    for path in ("d/x_000-004.h5", Tensor.merge(index, "out.h5")):
        with Tensor.load(path)[2] as file:
            visited = {}
            file.visititems(visited.__setitem__)
            assert sorted(file) == sorted(visited) == ["data", "flags"] and len(file) == 2
            assert isinstance(file, h5py.File) and not any(data.is_virtual for data in file.values())
        assert not file


@pytest.mark.parametrize("deletes", [False, True])
def test_rows_that_nobody_has_flagged_are_merged_on_request_and_stay_unwritten(values, deletes):
    index, parts, _ = Tensor.create("d/x_{}.h5", values.shape, 4, "f4")
    with Tensor.load(parts[1])[2] as file:
        file["data"][:] = values[4:8]
    with pytest.raises(h5d.UnwrittenError):
        Tensor.merge(index, "out.h5")
    for _ in range(2):
        Tensor.merge(index, "out.h5", "lzf", "initialized", deletes)
    with h5py.File("out.h5") as file:
        assert_same(file["data"], np.concatenate([0 * values[:4], values[4:8], 0 * values[8:]]))
        assert set(file["flags"]) == {b"initialized"}
    with pytest.raises(h5d.UnwrittenError):
        h5d.read("out.h5")
    h5d.create("half", 4, "f4", partition_size=2).write(0, [1, 2])
    with pytest.raises(h5d.FlagError):
        Tensor.merge("half", check_success_flag="initialized")
