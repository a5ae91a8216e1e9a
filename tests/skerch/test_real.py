"""Both directions against the skerch package itself."""

import inspect
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist.skerch import DistributedHDF5Tensor as Ours
from tests.support import assert_same

real = pytest.importorskip("skerch.hdf5", exc_type=ImportError)
Theirs = real.DistributedHDF5Tensor
EITHER = [pytest.param(Ours, id="ours"), pytest.param(Theirs, id="theirs")]


def filled(maker, values, writer=Theirs, template="d/x_{}.h5"):
    index, parts, rows = maker.create(template, values.shape, 4, values.dtype)
    for part, (start, stop) in zip(parts, rows, strict=True):
        data, flags, file = writer.load(part)
        data[:], flags[:] = values[start:stop], "done"
        file.close()
    return index, parts


def assert_loads(reader, path, values, flag=b"done"):
    data, flags, file = reader.load(path, "r")
    with file:
        assert_same(data[:], values)
        assert flags[:].tolist() == [flag] * len(values)


def test_signatures_constants_and_names_are_the_same():
    def parameters(function):
        return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]

    for name in (name for name in vars(Theirs) if not name.startswith("_")):
        ours, theirs = getattr(Ours, name), getattr(Theirs, name)
        assert parameters(ours) == parameters(theirs) if callable(theirs) else ours == theirs
    assert parameters(h5d.skerch.create_hdf5_layout_lop) == parameters(real.create_hdf5_layout_lop)
    for rows, size in [(0, 1), (9, 3), (10, 4), (100, 200)]:
        assert list(Ours.iter_partition_idxs(rows, size)) == list(Theirs.iter_partition_idxs(rows, size))
        assert Ours.get_idxs_format(rows) == Theirs.get_idxs_format(rows)
    made = Ours.create("d/{}", (10, 2), 4, "f4")
    assert made == Theirs.create("d/{}", (10, 2), 4, "f4")


@pytest.mark.parametrize("maker", EITHER)
@pytest.mark.parametrize("writer", EITHER)
@pytest.mark.parametrize("merger", EITHER)
def test_any_step_can_be_either_librarys(values, maker, writer, merger):
    values = values * np.complex64(1 + 2j)
    index, parts = filled(maker, values, writer)
    assert h5d.Store(index).verify() == []
    for reader in (Ours, Theirs):
        assert_loads(reader, index, values)
    assert merger.merge(index, check_success_flag="done", delete_subfiles_while_merging=True) == index
    assert not any(map(os.path.exists, parts))
    for reader in (Ours, Theirs):
        assert_loads(reader, index, values)
    assert_same(h5d.load(index).compute(), values)
    with pytest.raises(ValueError, match="virtual"):
        merger.merge(index)


@pytest.mark.parametrize("compression", ["gzip", "lzf", None])
def test_skerch_loads_and_merges_a_store(values, compression):
    store = h5d.store(values, "run", partition_size=4, ids=np.arange(10), compression=compression)
    assert_loads(Theirs, store.master, values, b"OK")
    Theirs.merge(store.master, "merged.h5", check_success_flag="OK")
    assert_same(h5d.read("merged.h5"), values)


def test_a_store_fills_skerchs_dataset(values):
    index, _, _ = Theirs.create("d/x_{}.h5", values.shape, 4, "f4")
    store = h5d.Store("d")
    assert len(store.pending()) == 3
    store.write(0, values[:4])
    store[4:7] = values[4:7]
    with pytest.raises(h5d.UnwrittenError, match="row 7"):
        h5d.read(index)
    assert_same(h5d.read(index, unwritten="drop"), values[:7])
    h5d.store(values, "d/x_{}.h5", mode="resume")
    assert_loads(Theirs, index, values, b"OK")
    assert_loads(Theirs, Theirs.merge(index, "merged.h5", check_success_flag="OK"), values, b"OK")


@pytest.mark.parametrize("maker", EITHER)
def test_rows_written_one_at_a_time(values, maker):
    index, parts, _ = maker.create("d/x_{}.h5", values.shape, 4, "f4")
    data, flags, file = Theirs.load(parts[1])
    data[2], flags[2] = values[6], "OK"
    file.close()
    assert h5d.Store(index).status().flags == {"initialized": 9, "OK": 1}
    assert_same(h5d.read(index, unwritten="drop"), values[6:7])


@pytest.mark.parametrize("maker", EITHER)
@pytest.mark.parametrize("fault", ["lost", "cut", "reshaped"])
def test_a_damaged_part_is_never_zeros(values, maker, fault):
    index, parts = filled(maker, values)
    shutil.copy(parts[1], ".")  # HDF5 would take this namesake.
    if fault == "lost":
        os.unlink(parts[1])
    elif fault == "cut":
        os.truncate(parts[1], 1000)
    else:
        shutil.copy(parts[2], parts[1])
    data, _, _ = Ours.load(index)
    assert_same(data[:4], values[:4])
    with pytest.raises(h5d.DamagedError, match="rows 4:8"):
        data[5]
    assert [problem.index for problem in h5d.Store(index).verify()] == [1]
    with pytest.raises(ValueError, match="rows 4:8"):
        Ours.merge(index, delete_subfiles_while_merging=True)
    assert_same(h5d.read(index, rows=[0, 9]), values[[0, 9]])


def test_what_a_failed_merge_of_skerchs_leaves_is_refused(values):
    index, parts = filled(Theirs, values)
    os.truncate(parts[2], 100)
    with pytest.raises(OSError, match="truncated"):
        Theirs.merge(index)
    with h5py.File(index) as file:
        assert len(file["data"]) == 8
    with pytest.raises(h5d.DamagedError, match="8 of its 10 rows"):
        h5d.load(index)


def test_convert_keeps_the_flags(values):
    index, parts = filled(Theirs, values)
    assert h5d.convert(index, "run").flags().tolist() == ["done"] * 10
    assert_same(h5d.read("run"), values)
    Path(index).unlink()
    with pytest.raises(h5d.NotFoundError, match="convert"):
        h5d.repair("d")
    assert h5d.convert(parts, "again").flags().tolist() == ["done"] * 10
    assert_same(h5d.read("again"), values)
