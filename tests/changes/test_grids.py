"""Partitions on any axes."""

import tracemalloc

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.changes.folders import assert_holds, files_of
from tests.faults.sources import Counted
from tests.support import assert_same, flip_byte, stored_chunks

X = np.arange(6 * 7 * 4).reshape(6, 7, 4)
BLOCKS = ((2, 1, 3), (3, 4), (4,))


@pytest.mark.parametrize(
    "size", ["blocks", ((2, 1, 3), (3, 4), -1), {"sample": (2, 1, 3), "dim_0": [3, 4]}, {"dim_0": (3, 4)}]
)
def test_each_partition_is_one_box(tmp_path, size):
    s = h5d.store(da.from_array(X, BLOCKS), tmp_path / "s", partition_size=size)
    assert h5d.load(s.path).chunks == BLOCKS
    assert_holds(s, "data", X)
    assert [p.index for p in s.partitions] == list(range(6)) and s.verify() == []
    for partition in s.partitions:
        assert partition.region[0] == slice(partition.start, partition.stop)
        with h5py.File(partition.path) as file:
            assert_same(file["data"][:], X[partition.region])
    assert_same(h5d.read(s.path, rows=[5, 0], roi=np.s_[::-2, 1]), X[[5, 0], ::-2, 1])


def test_a_grid_on_a_cluster(tmp_path, client):
    s = h5d.store(da.from_array(X, BLOCKS), tmp_path / "s", partition_size="blocks")
    s[1:4, 2:5] = -s[1:4, 2:5]
    expected = X.copy()
    expected[1:4, 2:5] *= -1
    assert_same(h5d.load(s.path).compute(), expected)


def test_variables_keep_their_axis_order(tmp_path):
    ds = xr.Dataset(
        {
            "a": (("y", "t", "x"), da.from_array(X, BLOCKS)),
            "b": (("t", "y"), X[..., 0].T),
            "c": ("t", X[0, :, 0]),
        },
        coords={"t": np.arange(7) * 2},
    )
    s = h5d.store(ds, tmp_path / "s", dim="t", partition_size="blocks")
    assert s.variables["a"].dims == ("y", "t", "x") and len(s) == 7
    assert_holds(s, "a", X)
    more = ds.assign_coords(t=ds.t + 100).transpose("x", "t", "y")
    h5d.store(more, s.path, mode="append")
    xr.testing.assert_identical(h5d.open_dataset(s.path), xr.concat([ds, more], "t"))
    s["a", 0, 6:8] = 0
    s.set_flags(3, "bad")
    expected = np.concatenate([X, X], axis=1)
    expected[0, 6:8] = 0
    assert_holds(s, "a", expected)
    assert_same(h5d.read(s.path, "a", rows=s.flags() == "OK", roi=1), np.delete(expected, 3, 1)[1])
    assert s.status().flags == {"OK": 13, "bad": 1} and s.flags()[3] == "bad"
    s.set_flags(3, "initialized")
    assert_same(h5d.load(s.path, "a", unwritten="drop").compute(), np.delete(expected, 3, 1))


def test_bare_arrays_are_appended_in_the_stored_order(tmp_path):
    square = X[:4, :4, 0]
    s = h5d.store(xr.DataArray(square, dims=("y", "t")), tmp_path / "s", dim="t", partition_size=(2, 2))
    h5d.store(-square, s.path, mode="append")
    assert_holds(s, "data", np.hstack([square, -square]))


def test_the_chunks_of_a_bare_array_are_in_the_stored_order(tmp_path):
    plane = np.zeros((6, 8))
    s = h5d.store(xr.DataArray(plane, dims=("y", "t")), tmp_path / "s", dim="t", partition_size={"t": 8})
    h5d.store(plane, s.path, mode="a", encoding={"data": {"chunks": (-1, 2)}})
    assert s.variables["data"].chunks == (6, 2)


def test_blocks_of_unknown_length(tmp_path):
    keep = da.from_array(np.array([1, 0, 0, 1, 1, 0], bool), BLOCKS[:1])
    x, ids = da.from_array(X, BLOCKS)[keep], da.arange(6, chunks=BLOCKS[:1])[keep]
    s = h5d.store(x, tmp_path / "s", ids=ids, partition_size="blocks")
    s.partitions[3].path.unlink()
    h5d.store(x, s.path, ids=ids, partition_size="blocks", mode="resume")
    assert_holds(s, "data", X[[0, 3, 4]])
    assert s.ids.tolist() == [0, 3, 4] and len(s.partitions) == 4


@pytest.mark.parametrize("mode", ["w-", "w"])
def test_resume_writes_only_the_missing_boxes(tmp_path, mode):
    if mode == "w":
        h5d.store(X[:1], tmp_path / "s")
    source = Counted(X, 2, limit=2)
    with pytest.raises(RuntimeError, match="stopped"):
        h5d.store(source.array, tmp_path / "s", partition_size=(2, 4, 4), mode=mode)
    source.restart()
    s = h5d.store(source.array, tmp_path / "s", partition_size=(2, 4, 4), mode="resume")
    assert len(source.blocks) < 3
    assert_holds(s, "data", X)
    flip_byte(s.partitions[3].path)
    assert [(problem.kind, problem.index) for problem in s.verify()] == [("damaged", 3)]
    source.restart()
    h5d.store(source.array, s.path, mode="resume")
    assert source.blocks == [1] and s.verify() == []


def test_independent_writers_fill_a_grid(tmp_path):
    s = h5d.create(tmp_path / "s", X.shape, X.dtype, partition_size=(3, 4, 2), fillvalue=-1)
    version, (*others, last) = s.version, s.pending()
    for partition in others:
        h5d.Store(s.path).write(partition.index, X[partition.region])
    assert s.flags().tolist() == ["OK"] * 3 + ["initialized"] * 3 and s.pending() == [last]
    with pytest.raises(h5d.UnwrittenError, match="row 3"):
        h5d.read(s.path)
    assert_same(h5d.read(s.path, unwritten="drop"), X[:3])
    assert_same(h5d.read(s.path, roi=np.s_[:4]), X[:, :4])
    s[3:, 4:, 2] = X[3:, 4:, 2]
    assert (h5d.read(s.path, unwritten="allow")[3:, 4:, 3] == -1).all() and s.pending() == [last]
    s[3:, 4:, 3] = X[3:, 4:, 3]
    assert_holds(s, "data", X)
    assert s.version == version


def test_a_region_codes_only_the_chunks_that_it_touches(tmp_path, decodes):
    s = h5d.store(X, tmp_path / "s", partition_size=(6, 4, 4), chunks=(2, 2, 4))
    before, chunks = files_of(s), stored_chunks(s.partitions[0].path)
    s[0:3, 0:2] = 0
    assert len(decodes) == 1  # The other chunk is covered whole.
    after = files_of(s)
    assert [name for name in before if before[name] != after[name]] == [s.partitions[0].path.name]
    assert [a == b for a, b in zip(chunks, stored_chunks(s.partitions[0].path), strict=True)].count(
        False
    ) == 2


def test_a_region_does_not_copy_damage(tmp_path):
    s = h5d.store(X, tmp_path / "s", chunks=2)
    flip_byte(s.partitions[0].path, chunk=2)
    with pytest.raises(h5d.DamagedError):
        s[0] = 0
    s[4:] = X[4:]
    assert_holds(s, "data", X)


@pytest.mark.parametrize("blocks", [(64, 256, 256), (10, 500, 300), (1, 1000, 1000), (96, 96, 96)])
def test_chunks_divide_the_grid(tmp_path, blocks):
    h5d.store(
        da.zeros((192, 1000, 1000), chunks=blocks), tmp_path / "s", partition_size="blocks", compute=False
    )
    chunks = h5d.Store(tmp_path / "s").variables["data"].chunks
    assert all(block % chunk == 0 for block, chunk in zip(blocks, chunks, strict=True))
    assert 1 << 18 <= np.prod(chunks) * 8 <= 1 << 22


def test_a_task_holds_at_most_three_blocks(tmp_path):
    x = da.random.default_rng(0).random((64, 256, 256), chunks=(64, 64, 128))
    tracemalloc.start()
    try:
        h5d.store(x, tmp_path / "s", partition_size="blocks")
        assert tracemalloc.get_traced_memory()[1] < 3 * x.blocks[0, 0, 0].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ("block", "'blocks'"),
        ((2, 2), "has 2 sizes; expected 3"),
        ({"y": 2}, "names \\['y'\\]"),
        ((2, (3, 3), 4), "add up to 7"),
        ((0, 1, 1), "at least 1"),
    ],
)
def test_bad_grids_are_refused(tmp_path, size, message):
    with pytest.raises(h5d.ArgumentError, match=message):
        h5d.store(X, tmp_path / "s", partition_size=size)
    assert not (tmp_path / "s").exists()
