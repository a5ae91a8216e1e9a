"""Text with a `text_width`, which lies in compressed chunks."""

import shutil
import subprocess
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist.training import Samples
from tests.support import assert_same, flip_byte

TEXT = np.array(["", "été", "a cat " * 50, "x", "b", "日本語", " z "], object)


def width(value, **others):
    return {"encoding": {"data": {"text_width": value, **others}}}


def assert_holds(path, expected, size):
    """For our reader, and for h5py."""
    s = h5d.Store(path)
    assert_same(h5d.read(path), expected)
    with h5py.File(s.master) as file:
        assert file["data"].dtype == f"S{size}"
        is_bytes = isinstance(expected.flat[0], bytes)
        assert (file["data"] if is_bytes else file["data"].asstr())[:].tolist() == expected.tolist()
    assert s.verify(scheduler="sync") == []


@pytest.mark.parametrize(
    ("values", "compression"),
    [
        (TEXT, "gzip"),
        (TEXT.astype(str), "zstd"),
        (TEXT.astype("T"), "lzf"),
        (np.array([cell.encode() for cell in TEXT], object), None),
        (np.stack([TEXT, TEXT[::-1]], 1), "gzip"),
    ],
)
def test_round_trip(values, compression):
    s = h5d.store(values, "s", partition_size=3, chunks=2, compression=compression, **width("auto"))
    assert_holds("s", values, 300)
    assert_same(s[[5, 1, 5]].compute(), values[[5, 1, 5]])
    assert_same(h5d.read(s.partitions[0].path), values[:3])
    assert_holds(h5d.merge("s", compression="gzip", delete_partitions=True, scheduler="sync"), values, 300)


def test_it_is_as_small_as_compressed_text():
    rng = np.random.default_rng(0)
    words = np.array([f"w{n}" for n in range(50)])
    text = np.array([" ".join(rng.choice(words, rng.integers(5, 100))) for _ in range(2000)], object)
    (partition,) = h5d.store(text, "s", **width(500)).partitions
    assert partition.path.stat().st_size < 0.5 * sum(map(len, text))


def test_lazy_text_is_measured_or_checked():
    lazy = da.from_array(TEXT, 3).map_blocks(np.copy, dtype=object)
    assert_holds(h5d.store(lazy, "auto", **width("auto")).path, TEXT, 300)
    with pytest.raises(h5d.UnsupportedError, match="300 bytes"):
        h5d.store(lazy, "narrow", **width(299))


def test_regions_and_appends_keep_the_width():
    s = h5d.store(TEXT, "s", partition_size=4, chunks=2, **width(400))
    s[1] = "é" * 200
    h5d.store(TEXT[:2], "s", mode="append")
    for rows in (slice(1), slice(4)):
        with pytest.raises(h5d.UnsupportedError, match="text_width is 400"):
            s[rows] = "é" * 201
    with pytest.raises(h5d.UnsupportedError, match="text_width is 400"):
        h5d.store(np.array(["x" * 401], object), "s", mode="append")
    assert_holds("s", np.array(["", "é" * 200, *TEXT[2:], *TEXT[:2]], object), 400)


@pytest.mark.parametrize(
    ("values", "size"),
    [
        (TEXT, 299),
        (TEXT, 0),
        (TEXT, "long"),
        (TEXT, 1.5),
        (TEXT, 2**31),
        (np.arange(3), 8),
        (np.array(["a\0"], object), 8),
    ],
)
def test_refusals_come_before_any_file(values, size):
    with pytest.raises((h5d.ArgumentError, h5d.UnsupportedError), match=r"text_width|NUL"):
        h5d.store(values, "s", **width(size))
    assert not Path("s").exists()


def test_damage_is_noticed_and_edits_are_read():
    s = h5d.store(TEXT, "s", partition_size=4, **width("auto"))
    with h5py.File(s.partitions[1].path, "r+") as file:
        file["data"][0] = "ü".encode()
    assert h5d.read("s", rows=4) == "ü"
    flip_byte(s.partitions[0].path)
    with pytest.raises(h5d.DamagedError):
        h5d.read("s")
    assert len(s.verify(scheduler="sync")) == 1


def test_in_xarray_and_its_templates():
    dataset = xr.Dataset({"data": (("k", "doc"), np.stack([TEXT, TEXT[::-1]]))})
    h5d.store(dataset.chunk(doc=4), "s", dim="doc", compute=False, partition_size="blocks", **width(300))
    h5d.store(dataset.isel(doc=slice(2)), "s", region={"doc": slice(2)})
    assert h5d.read("s", unwritten="allow")[0].tolist() == [*TEXT[:2], *[""] * 5]
    h5d.store(dataset.isel(doc=slice(2, 7)), "s", region={"doc": slice(2, 7)})
    assert_holds("s", dataset.data.values, 300)
    xr.testing.assert_identical(h5d.open_dataset(h5d.merge("s", unlimited_dims="doc")).compute(), dataset)


def test_a_shuffle_keeps_it(layout):
    h5d.store(TEXT, "in/a", **width(300))
    h5d.store(TEXT[:2], "in/b", **width("auto"))
    out, expected = h5d.shuffle("in", "out", layout=layout), np.append(TEXT, TEXT[:2])[h5d.permutation(9)]
    assert list(Samples(out)) == expected.tolist()
    if layout == "store":
        assert_holds(out, expected, 300)


@pytest.mark.skipif(not shutil.which("h5dump"), reason="needs h5dump")
def test_h5dump_reads_it():
    master = h5d.store(TEXT[3:5], "s", **width(2)).master
    assert '"x\\000", "b\\000"' in subprocess.check_output(["h5dump", "-d", "data", master], text=True)


def test_convert_keeps_it():
    h5d.store(TEXT[:2], "a", **width("auto"))
    merged = h5d.merge(h5d.store(TEXT, "b", **width(300)).path, "b.h5")
    assert_holds(h5d.convert(["a", merged], "both").path, np.append(TEXT[:2], TEXT), 300)
    h5d.store(TEXT * 2, "unpadded")
    assert_same(h5d.read(h5d.convert(["a", "unpadded"], "mixed").path), np.append(TEXT[:2], TEXT * 2))


def test_an_append_along_another_dimension_keeps_it():
    dataset = xr.Dataset({"data": (("doc", "k"), TEXT[:, None])})
    h5d.store(dataset, "s", dim="doc", **width(300))
    with pytest.warns(UserWarning, match="written again"):
        h5d.store(dataset, "s", append_dim="k")
    assert_holds("s", np.stack([TEXT, TEXT]), 300)  # The new rows lie on axis 0.


def test_a_region_of_a_merged_file_is_refused():
    merged = h5d.merge(h5d.store(TEXT, "s", **width(300)).path, "m.h5")
    before = Path(merged).read_bytes()
    with pytest.raises(h5d.ArgumentError, match="text_width"):
        h5d.to_hdf5(TEXT[:1], merged, "data", region=(slice(1),))
    assert Path(merged).read_bytes() == before
