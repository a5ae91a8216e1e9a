"""Ragged arrays, from `store` to `batches`."""

import tracemalloc
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist.training import Samples, batches


def ragged(lengths, base="i4", dtype=object):
    cells = (np.arange(1, length + 1).astype(base) for length in np.ravel(lengths))
    return np.fromiter(cells, object).view(dtype).reshape(np.shape(lengths))


TOKENS = ragged([3, 0, 1, 2000, 2, 2, 5])


def assert_cells(found, expected):
    assert found.shape == expected.shape
    assert [(c.dtype, c.tolist()) for c in found.flat] == [(c.dtype, c.tolist()) for c in expected.flat]


def assert_holds(path, expected, name="data"):
    """For our reader, and for h5py."""
    s = h5d.Store(path)
    found = h5d.read(path, name)
    assert_cells(found, expected)
    assert h5py.check_vlen_dtype(found.dtype) == expected.flat[0].dtype
    with h5py.File(s.master) as file:
        assert_cells(file[name][:], expected)
    assert s.verify(scheduler="sync") == []


@pytest.mark.parametrize(
    ("base", "lengths"),
    [
        ("u1", [3, 0, 1]),
        ("i8", [2, 2, 2]),
        ("f2", [[1, 1], [0, 4], [2, 2]]),
        ("c8", [1, 1, 1]),
        ("?", [0, 0, 2]),
    ],
)
def test_round_trip(base, lengths):
    values = ragged(lengths, base)
    s = h5d.store(values, "s", partition_size=2)
    assert_holds("s", values)
    assert_cells(s[::-1].compute(), values[::-1])
    assert_holds(h5d.merge("s", delete_partitions=True, scheduler="sync"), values)


def test_the_type_is_declared_or_found():
    declared = ragged([2, 0, 1], "i8", h5py.vlen_dtype(">u2"))
    lazy = da.from_array(declared, 2)
    for name, source in {
        "eager": declared,
        "memory": lazy,
        "lazy": lazy[::1].map_blocks(np.copy, meta=declared[:0]),
    }.items():
        assert_holds(h5d.store(source, name).path, ragged([2, 0, 1], "u2"))
    mixed = ragged([0, 2, 1], "i2")
    mixed[0], mixed[2] = np.array([]), mixed[2].astype("i4")
    assert_holds(h5d.store(mixed, "mixed").path, ragged([0, 2, 1]))
    assert_holds(h5d.store(h5d.load("mixed")[::-1], "again").path, ragged([1, 2, 0]))


@pytest.mark.parametrize(
    "cell",
    ["text", None, 3, np.ones((2, 2), "i4"), np.array(["a"]), np.ma.masked_equal([1], 1), np.array([0.5])],
)
def test_other_cells_are_refused_before_any_file(cell):
    values = ragged([1, 1], "i8")
    values[0][0], values[1] = 2**62 + 1, cell
    with pytest.raises(h5d.UnsupportedError):
        h5d.store(values, "s")
    assert not Path("s").exists()


def test_other_uses_are_refused():
    for call in (
        lambda: h5d.store(np.arange(7), "s", ids=TOKENS),
        lambda: h5d.store({"x": TOKENS, "one": TOKENS[0, ...]}, "s"),
        lambda: h5d.create("s", (4,), h5py.vlen_dtype("i4"), partition_size=2, fillvalue=1),
        lambda: h5d.to_hdf5(TOKENS, "s", "data"),
        lambda: h5d.merge(h5d.store(TOKENS, "in").path, "s", plain=True),
        lambda: h5d.to_netcdf(xr.DataArray(TOKENS), "s"),
        lambda: h5d.to_netcdf(h5d.open_dataset("in", chunks={}), "s"),
        lambda: h5d.to_netcdf(h5d.open_dataset("in", chunks=None), "s"),
    ):
        with pytest.raises(h5d.UnsupportedError, match="ragged"):
            call()
    assert not Path("s").exists()
    with pytest.raises(h5d.UnsupportedError, match="vlen_dtype"):
        h5d.store(da.from_array(TOKENS, 4).map_blocks(np.copy, dtype=object), "s")


def test_regions_and_appends():
    s = h5d.create("s", (6,), h5py.vlen_dtype("i4"), partition_size=3)
    s[0] = [1, 2, 3]
    s[2:4] = [np.array([1]), [1, 2]]
    assert_cells(h5d.read("s", unwritten="allow"), ragged([3, 0, 1, 2, 0, 0]))
    s[1] = ragged([1])
    s[4:] = np.array([1, 2])
    s[:2] = da.from_array(ragged([4, 0]), 1)
    h5d.store(ragged([2, 1], "i8"), "s", mode="append")
    for value in ([2**40], "text", ragged([1, 1, 1])):
        with pytest.raises((h5d.UnsupportedError, h5d.ArgumentError)):
            s[:2] = value
    for rows in (np.arange(2), np.array(["a"]), np.array(["a"], object), ragged([1], "f8") / 2):
        with pytest.raises((h5d.UnsupportedError, h5d.ArgumentError)):
            h5d.store(rows, "s", mode="append")
    assert_holds("s", ragged([4, 0, 1, 2, 2, 2, 2, 1]))


def test_damage_is_noticed_and_a_resume_mends_it():
    s = h5d.store(TOKENS, "s", partition_size=4)
    path = s.partitions[0].path
    path.write_bytes(path.read_bytes().replace(np.int32([1500, 1501]).tobytes(), bytes(8)))
    with pytest.raises(h5d.DamagedError, match="checksum"):
        h5d.read("s")
    assert s.verify(scheduler="sync")
    h5d.store(TOKENS, "s", mode="resume")
    assert_holds("s", TOKENS)


def test_files_that_h5py_wrote_or_edited():
    with h5py.File("in.h5", "w") as file:
        file["data"] = TOKENS.view(h5py.vlen_dtype("i4"))
    assert_holds(h5d.convert("in.h5", "s").path, TOKENS)
    with h5py.File(h5d.Store("s").partitions[0].path, "r+") as file:
        file["data"][1] = [1, 2]
    assert_cells(h5d.read(["s", "in.h5"], rows=[1, 8, 7]), ragged([2, 0, 3]))


def test_the_other_byte_order(layout):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", (1,), h5py.vlen_dtype(">i4"))[0] = np.array([1, 2], ">i4")
    assert np.array([1, 2], ">i4").tobytes() in Path("in.h5").read_bytes()
    for path in ("in.h5", h5d.convert("in.h5", "s").path, h5d.shuffle("in.h5", "out", layout=layout)):
        assert h5d.read(path)[0].tolist() == [1, 2]


def test_in_xarray():
    dataset = xr.Dataset({"tokens": ("doc", TOKENS), "table": ("k", TOKENS[:2])})
    h5d.store(dataset, "s", dim="doc")
    h5d.store(h5d.open_dataset("s"), "s", append_dim="doc")
    found = h5d.open_dataset(h5d.merge("s", scheduler="sync"))
    assert_cells(found.tokens.values, np.tile(TOKENS, 2))
    assert_cells(found.table.values, TOKENS[:2])


def test_shuffled_and_sampled(layout):
    h5d.store({"tokens": TOKENS, "row": np.arange(7)}, "s", partition_size=3)
    out, order = h5d.shuffle("s", "out", layout=layout, partitions=2), h5d.permutation(7)
    assert_cells(h5d.read(out, "tokens"), TOKENS[order])
    sample = Samples(out)[2]["tokens"]
    assert sample.tolist() == TOKENS[order[2]].tolist() and sample.flags.writeable
    for batch in batches(out, 3, rows=slice(1, None)):
        assert_cells(batch["tokens"], TOKENS[batch["row"]])


def test_the_buffer_counts_the_items():
    h5d.store(ragged([2500] * 500), "s")
    tracemalloc.start()
    try:
        rows = sum(map(len, batches("s", 4, buffer_size=200_000, threads=1)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 500 and peak < 2_000_000  # Of 5 MB.


def test_labelled_numbers_are_not_taken_for_one_cell():
    s = h5d.store(xr.Dataset({"data": ("doc", TOKENS)}), "s", dim="doc")
    numbers = xr.Dataset({"data": ("doc", [5, 6])})
    with pytest.raises(h5d.UnsupportedError, match="ragged"):
        h5d.store(numbers, "s", region={"doc": slice(2)})
    with pytest.raises(h5d.UnsupportedError, match="ragged"):
        s[:2] = numbers["data"]
    assert_holds("s", TOKENS)
