"""Merging grids, sets of variables, groups and versions."""

import os
import shutil
import subprocess

import dask
import dask.array as da
import h5netcdf
import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.support import assert_same, stored_chunks

X = np.random.default_rng(0).integers(0, 99, (8, 6, 7), "i2")


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("dim", ["z", "y"])
def test_chunks_of_a_grid_are_copied_raw(tmp_path, decodes, dim):
    source = xr.Dataset({"a": (("z", "y", "x"), X)})
    s = h5d.store(source, tmp_path / "s", dim=dim, partition_size={"z": 4, "y": 3, "x": 4})
    raw = [chunk for partition in s.partitions for chunk in stored_chunks(partition.path, "a")]
    decodes.clear()
    out = h5d.merge(s.path, tmp_path / "m.h5")
    assert not decodes
    assert sorted(stored_chunks(out, "a")) == sorted(raw) and len(raw) == 8
    with h5netcdf.File(out) as file:
        assert file["a"].dimensions == ("z", "y", "x")
        assert_same(file["a"][:], X)
    xr.testing.assert_identical(h5d.open_dataset(out).compute(), source)


def test_only_chunks_that_straddle_partitions_are_coded_again(tmp_path, monkeypatch):
    from dask_h5dist._merge import shares

    source = da.from_array(X, chunks=((5, 3), (2, 4), (7,)))
    s = h5d.store(source, tmp_path / "s", partition_size="blocks", chunks=(2, 2, 7))
    coded, encode = [], shares.encode_at_level
    monkeypatch.setattr(shares, "encode_at_level", lambda *args: coded.append(args[0].size) or encode(*args))
    assert_same(h5d.read(h5d.merge(s.path)), X)
    assert sum(coded) == X[4:].size


def cuts(length):
    edges = st.sets(st.integers(1, length - 1), max_size=2)
    return edges.map(lambda inner: tuple(np.diff([0, *sorted(inner), length]).tolist()))


@settings(max_examples=6)
@given(
    st.tuples(*map(cuts, X.shape)),
    st.tuples(*(st.integers(1, 5),) * 3),
    st.sampled_from("zyx"),
    st.sampled_from(["keep", "keep", "lzf", None]),
    st.booleans(),
)
def test_any_grid(tmp_path_factory, blocks, chunks, dim, compression, delete):
    folder, values = tmp_path_factory.mktemp("grid"), {"a": X, "text": X.astype(str).astype(object)}
    source = xr.Dataset({n: (("z", "y", "x"), da.from_array(v, chunks=blocks)) for n, v in values.items()})
    s = h5d.store(source, folder / "s", dim=dim, partition_size="blocks", chunks={"a": chunks})
    out = h5d.merge(s.path, folder / "m.h5", compression=compression, delete_partitions=delete)
    with h5py.File(out) as file:
        assert_same(file["a"][:], X)
        assert_same(file["text"].asstr()[:], values["text"])
    assert_same(h5d.read(out, "a"), X)
    assert h5d.read(out, "text").tolist() == values["text"].tolist()
    assert bool(os.listdir(s.path)) != delete


def test_sets_groups_and_static_variables(tmp_path):
    large = np.arange(1 << 20).reshape(64, -1) % 7
    root = {"a": ("t", X[:, 0, 0]), "gone": ("t", X[:, 0, 1]), "b": ("t", X[:, 0, 2])}
    root |= {"large": (("u", "v"), da.from_array(large, chunks=(32, -1))), "scalar": ((), 1.5)}
    s = h5d.store(xr.Dataset(root), tmp_path / "s", dim="t", partition_size=4)
    h5d.store(xr.Dataset({"b": ("t", np.ones(8))}), s.path, mode="a", partition_size=3)
    h5d.store(
        {"c": X[:5]}, s.path, mode="a", group="g/h", partition_size=2, compression="lzf", attrs={"k": 1}
    )
    h5d.store({"none": X[:0]}, s.path, mode="a", group="empty")
    h5d.Store(s.path, group="g/h").set_flags(3, "bad")
    del s["gone"]
    expected = h5d.open_dataset(s.path).compute()
    first = h5d.merge(s.path, tmp_path / "m.h5")
    assert h5d.merge(s.path, first) == first
    second = h5d.merge(first, tmp_path / "again.h5")
    for out in (second, h5d.merge(s.path, delete_partitions=True)):
        with h5py.File(out) as file:
            assert "gone" not in file and not file["large"].is_virtual
            assert_same(file["b"][:], np.ones(8))
            assert_same(file["large"][:], large)
            assert_same(file["g/h/c"][:], X[:5])
            assert (file["scalar"][()], file["empty/none"].shape) == (1.5, (0, 6, 7))
            assert (file["a"].compression, file["g/h/c"].compression) == ("gzip", "lzf")
            assert (file["g/h"].attrs["k"], file["g/h/flags"][3]) == (1, b"bad")
        xr.testing.assert_identical(h5d.open_dataset(out).compute(), expected)
        assert h5d.Store(out).verify() == []
    assert os.listdir(s.path) == ["s_ALL.h5"]


@pytest.mark.parametrize(
    "source", [np.float32(2), X[:0], X[:, :0], {}], ids=["scalar", "rows", "cells", "all"]
)
def test_stores_without_chunks(tmp_path, source):
    out = h5d.merge(h5d.store(source, tmp_path / "s").path, tmp_path / "m.h5", delete_partitions=True)
    assert h5d.Store(out).verify() == []
    if not isinstance(source, dict):
        with h5py.File(out) as file:
            assert_same(file["data"][()], source)
        assert_same(h5d.read(out), source)


def test_flags_of_all_partitions_of_a_row_are_combined(tmp_path):
    s = h5d.create(tmp_path / "s", (4, 4), "i2", partition_size=(4, 2))
    s.write(0, X[:4, :2, 0], flags=["OK", "first", "first", "OK"])
    with pytest.raises(h5d.UnwrittenError, match="row 0"):
        h5d.merge(s.path)
    s.write(1, X[:4, 2:4, 0], flags=["OK", "OK", "second", "second"])
    h5d.store({"more": np.arange(4)}, s.path, mode="a", partition_size=3)
    expected = s.flags().tolist()
    with pytest.raises(h5d.FlagError, match="row 0 has the flag 'OK'"):
        h5d.merge(s.path, require_flag="first")
    out = h5d.merge(s.path, tmp_path / "m.h5")
    assert h5d.Store(out).flags().tolist() == expected == ["OK", "first", "first", "second"]
    if shutil.which("h5dump"):
        text = subprocess.run(
            ["h5dump", "-d", "flags", out], check=True, capture_output=True, text=True
        ).stdout
        assert '"OK", "first", "first", "second"' in text


@pytest.fixture
def changed(tmp_path):
    """A store whose first version has the tag "old"."""
    s = h5d.store(X, tmp_path / "s", partition_size=4, attrs={"n": 1})
    s.tag("old")
    s[0] = -1
    s.update_attrs({"n": 2})
    return s


def test_an_older_version_is_merged_whatever_is_committed_meanwhile(changed, tmp_path):
    pinned = h5d.merge(changed.path, tmp_path / "new.h5", version=changed.version, compute=False)
    expected = h5d.read(changed.path)
    changed[1] = -2
    assert_same(h5d.read(pinned.compute()), expected)
    for _ in range(2):
        merged = h5d.Store(h5d.merge(changed.path, tmp_path / "m.h5", version="old"))
    assert_same(merged[:], X)
    assert merged.attrs == {"n": 1} and [entry.tags for entry in merged.history()] == [()]
    with pytest.raises(h5d.ExistsError):
        h5d.merge(changed.path, tmp_path / "m.h5")


def test_a_merged_file_of_other_attributes_is_no_result(changed, tmp_path):
    out = h5d.merge(changed.path, tmp_path / "m.h5")
    changed.update_attrs({}, drop=["n"])
    with pytest.raises(h5d.ExistsError):
        h5d.merge(changed.path, out)


@pytest.mark.parametrize(("out", "delete"), [(None, False), (None, True), ("m.h5", True)])
def test_a_merge_that_ends_a_store_loses_no_tag_and_leaves_no_version(changed, tmp_path, out, delete):
    options = {"out": out and tmp_path / out, "delete_partitions": delete}
    other = h5d.store(X, changed.path / "other_{}.h5")
    other[0] = 0
    before, expected = contents(tmp_path), h5d.read(changed.master)
    with pytest.raises(h5d.ArgumentError, match="has the tags"):
        h5d.merge(changed.master, **options)
    with pytest.raises(h5d.ArgumentError, match="not the newest"):
        h5d.merge(changed.master, version="old", **options)
    assert contents(tmp_path) == before
    changed.untag("old")
    assert_same(h5d.read(h5d.merge(changed.master, version=changed.version, **options)), expected)
    hidden = {path for path in before if path.name.startswith(".other")}
    assert set(changed.path.glob(".*")) == hidden and hidden


def test_merged_copies_leave_the_versions_of_the_store(changed):
    changed.untag("old")
    hidden = set(changed.path.glob(".*"))
    h5d.merge(h5d.merge(changed.master, changed.path / "m.h5"), compression="lzf")
    h5d.merge(shutil.copy(changed.master, changed.path / "copy.h5"))
    assert hidden <= set(changed.path.glob(".*"))


def test_a_merged_file_is_read_without_hdf5(tmp_path, monkeypatch):
    source = {"a": X, "text": X[:, 0].astype(str).astype(object)}
    s = h5d.store(source, tmp_path / "s", partition_size=(4, 3), ids=np.arange(8))
    s.set_flags(2, "bad")
    out = h5d.merge(s.path, tmp_path / "m.h5")
    monkeypatch.setattr(h5py.h5f, "open", lambda *args, **options: pytest.fail("HDF5 opened a file"))
    assert_same(h5d.read(out, "a"), X)
    assert h5d.read(out, "text").tolist() == source["text"].tolist()
    assert h5d.Store(out).flags()[2] == "bad"


def test_damage_to_a_merged_file_is_never_a_wrong_value(tmp_path):
    source = {"a": X, "text": X[:, 0, 0].astype(str).astype(object)}
    s = h5d.store(source, tmp_path / "s", partition_size=3, compression=None, attrs={"unit": "metre"})
    s.set_flags(2, "bad")
    out = h5d.merge(s.path, tmp_path / "m.h5")

    def everything(path):
        m = h5d.Store(path)
        return [*(h5d.read(path, name).tolist() for name in source), m.flags().tolist(), m.attrs]

    expected, raw = everything(s.path), out.read_bytes()
    flips = [(at, bytes([raw[at] ^ 4])) for at in range(0, len(raw), 701)]
    for at, damage in [*flips, *((at, bytes(512)) for at in range(0, len(raw), 512))]:
        out.write_bytes((raw[:at] + damage + raw[at + len(damage) :])[: len(raw)])
        try:
            assert everything(out) == expected
        except h5d.H5DistError:
            continue


@pytest.mark.parametrize("compression", ["gzip", None])
def test_a_region_written_into_a_merged_grid_shows(tmp_path, compression):
    s = h5d.store(X, tmp_path / "s", partition_size=(4, 3, 7), compression=compression)
    out, expected = h5d.merge(s.path, tmp_path / "m.h5"), X.copy()
    assert_same(h5d.read(out), X)
    expected[2:5] = -X[2:5]
    h5d.to_hdf5(da.from_array(-X[2:5]), out, "data", region=(slice(2, 5),))
    assert_same(h5d.read(out), expected)
    assert h5d.Store(out).verify() == []
