"""docs/format.md suffices to write a reader."""

import ast
import os
import shutil
import struct
import sys
import zlib
from pathlib import Path

import dask.array as da
import h5py
import imagecodecs
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._io import disk
from tests.format_1 import contents
from tests.format_2 import reader
from tests.support import assert_same, flip_byte

CUBE = np.arange(5 * 7 * 4, dtype=">i4").reshape(5, 7, 4)
IDS = np.arange(5, dtype="u8") + 2**63
COLUMNS = {
    "cube": CUBE,
    "noise": np.random.default_rng(0).integers(0, 256, (5, 300), "u1"),  # LZF cannot shrink it.
    "flags": np.arange(5) > 2,
    "log/time": np.array(["2020", "NaT", "1969", "2030", "2001"], "M8[ms]"),
    "log/note": np.array([["", "é"], ["a" * 5000, "b"], ["c", ""], ["d", "e"], ["f", "g"]], object),
    "record": np.array([(n, [n, 1j]) for n in range(5)], [("wait", "m8[s]"), ("z", "c8", 2)]),
}


@pytest.fixture
def no_hdf5(monkeypatch):
    """The reader must get by with the index."""
    monkeypatch.setattr(reader, "h5py", None)


def test_reader_is_short_and_stands_alone():
    text = Path(reader.__file__).read_text()
    nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", node.names[0].name) for node in nodes}
    assert modules - sys.stdlib_module_names == {"h5py", "numpy"}
    assert len(text.splitlines()) < 150


@pytest.mark.parametrize("compression", ["gzip", None, "lzf", "zstd"])
def test_rows(tmp_path, no_hdf5, monkeypatch, compression):
    monkeypatch.setitem(reader.FILTERS, 32000, lambda data, _: imagecodecs.lzf_decode(data, out=4096))
    monkeypatch.setitem(reader.FILTERS, 32015, lambda data, _: imagecodecs.zstd_decode(data))
    options = {"partition_size": 3, "chunks": {"cube": (2, 3, 4)}, "flags": ["OK", "bad", "bad", "OK", "OK"]}
    s = h5d.store(COLUMNS, tmp_path / "s", ids=IDS, compression=compression, **options)
    for name, values in {**COLUMNS, "sample": IDS}.items():
        assert_same(reader.Store(s.master).read(name), values)
    assert reader.File(s.partitions[0].path).flags("flags_") == ["OK", "bad", "bad"]


def test_grids_sets_and_groups(tmp_path, no_hdf5):
    large = np.arange(3 * 180_000.0).reshape(3, -1)
    ocean = xr.Dataset(
        {"t": (("y", "time", "x"), da.from_array(CUBE, ((1, 4), 4, 3))), "depth": (("z", "w"), large)},
        {"time": np.arange(7), "y": list("abcde"), "title": "é"},
    )
    ocean["depth"] = ocean.depth.chunk(z=2, w=100_000)
    s = h5d.store(CUBE, tmp_path / "s", partition_size=(2, (3, 4), -1))
    h5d.store(CUBE[:1], s.path, mode="append")
    h5d.store({"count": np.arange(6)}, s.path, mode="a")
    h5d.store(ocean, s.path, group="sea/north", dim="time", partition_size="blocks")
    found = reader.Store(s.master)
    assert [len(group["sets"]) for group in found.manifest["groups"].values()] == [2, 0, 2]
    assert_same(found.read("data"), np.concatenate([CUBE, CUBE[:1]], dtype=CUBE.dtype))
    assert_same(found.read("count"), np.arange(6))
    for each in (found, reader.Store(h5d.merge(s.path, tmp_path / "merged.h5"))):
        for name, variable in ocean.variables.items():
            assert np.array_equal(each.read(name, "sea/north"), variable.values)


def test_merged_file(tmp_path, no_hdf5):
    merged = h5d.merge(h5d.store(COLUMNS, tmp_path / "s", ids=IDS, partition_size=3).path)
    for name, values in {**COLUMNS, "sample": IDS}.items():
        assert_same(reader.Store(merged).read(name), values)


def test_ragged_arrays(tmp_path, no_hdf5):
    cells = np.fromiter((np.arange(n % 5, dtype="u2") for n in range(10)), object).reshape(5, 2)
    s = h5d.store(cells, tmp_path / "s", partition_size=3)
    for master in (s.master, h5d.merge(s.path, tmp_path / "merged.h5")):
        for found, cell in zip(reader.Store(master).read("data").flat, cells.flat, strict=True):
            assert_same(found, cell)


def test_padded_strings(tmp_path, no_hdf5):
    text, options = COLUMNS["log/note"], {"encoding": {"data": {"text_width": "auto"}}, "chunks": 2}
    s = h5d.store(text, tmp_path / "s", partition_size=3, **options)
    for master in (s.master, h5d.merge(s.path, tmp_path / "merged.h5")):
        assert_same(reader.Store(master).read("data"), text)


def test_checksum_of_the_structures(tmp_path, no_hdf5):
    data = bytearray(h5d.store(CUBE, tmp_path / "s", chunks=2).partitions[0].path.read_bytes())
    file = reader.File(tmp_path / "s" / "s_00-05.h5")
    index = reader.record(file.data[-28 - int.from_bytes(data[-20:-12], "little") : -28])
    del data[index["size"] :]
    for offset, size, _, _ in sorted(struct.iter_unpack("<QIII", file.sections["chunks/data"]), reverse=True):
        del data[offset : offset + size]
    assert zlib.crc32(data) == index["crc32"]


def test_tagged_version(tmp_path, no_hdf5):
    s = h5d.store(CUBE, tmp_path / "s", ids=IDS, partition_size=3)
    s.tag("raw")
    s[:2] = 0
    freed = s.version
    h5d.store(CUBE[:2] > 9, s.path, ids=[1, 2], mode="w")
    s.vacuum()
    assert_same(reader.Store(s.master).read("data"), CUBE[:2] > 9)
    assert_same(reader.Store(s.master, "raw").read("data"), CUBE)
    assert_same(reader.Store(s.master, "raw").read("sample"), IDS)
    with pytest.raises(AssertionError, match="freed"):
        reader.Store(s.master, freed)


@pytest.mark.parametrize("links", range(4))
def test_commit_that_is_not_finalized(tmp_path, no_hdf5, monkeypatch, links):
    s = h5d.store(CUBE, tmp_path / "s", partition_size=3)
    old, link, allowed = s.version, disk.link, [links]

    def link_or_stop(source, target):
        if reader.Store(s.master).manifest["retired"] is not None:
            allowed[0] -= 1
            if allowed[0] < 0:
                raise KeyboardInterrupt
        return link(source, target)

    monkeypatch.setattr(disk, "link", link_or_stop)
    with pytest.raises(KeyboardInterrupt):
        s[:] = -CUBE
    assert len(reader.Store(s.master).manifest["unnamed"]) == 2
    assert reader.Store(s.master).read("data").tolist() == (-CUBE).tolist()
    assert_same(reader.Store(s.master, old).read("data"), CUBE)


def test_what_needs_hdf5(tmp_path):
    s = h5d.store({"a": np.arange(4), "gain": 2.5}, tmp_path / "s", partition_size=2)
    with h5py.File(s.partitions[1].path, "r+") as file:
        file["a"][0] = 9
    assert reader.Store(s.master).read("a").tolist() == [0, 1, 9, 3]
    assert reader.Store(s.master).read("gain") == 2.5


def test_format_1_as_an_older_version(tmp_path):
    s = h5d.Store(shutil.copytree(contents.FILES / "store", tmp_path / "store"))
    old = s.version
    s["image", 0] = 0
    for name in ("image", "log/time", "log/note"):
        assert_same(reader.Store(s.master, old).read(name), contents.COLUMNS[name])
    assert reader.Store(s.master).read("image")[:2, 0, 1].tolist() == [0, 13]


def test_unwritten_and_damaged_partitions_are_noticed(tmp_path):
    s = h5d.create(tmp_path / "s", (4,), "i4", partition_size=2)
    for rows in (slice(2), 2):  # That leaves a placeholder, and then half a partition.
        s[rows] = 1
        with pytest.raises(AssertionError, match="unwritten"):
            reader.Store(s.master).read("data")
    flip_byte(s.partitions[0].path)
    with pytest.raises(AssertionError, match="chunk is damaged"):
        reader.Store(s.master).read("data")
    os.truncate(s.partitions[0].path, s.partitions[0].path.stat().st_size - 1)
    with pytest.raises(AssertionError, match="index is damaged"):
        reader.Store(s.master).read("data")
    shutil.copy(s.partitions[1].path, s.partitions[0].path)
    with pytest.raises(AssertionError, match="lost"):
        reader.Store(s.master).read("data")
