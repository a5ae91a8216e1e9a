import itertools
import os
import shutil

import dask.array as da
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.support import assert_same, stored_chunks

X = np.random.default_rng(0).integers(0, 99, (197, 30))


def test_chunks_are_copied_raw_and_everything_is_kept(tmp_path, decodes):
    s = h5d.store(X, tmp_path / "s", partition_size=4, chunks=2, ids=X[:, 0], dim="train", attrs={"a": 1})
    s.set_flags([3, 100], "é")
    raw = [chunk for partition in s.partitions for chunk in stored_chunks(partition.path)]
    decodes.clear()
    out = h5d.merge(s.path, tmp_path / "m.h5")
    assert len(decodes) == 1  # The IDs.
    shutil.rmtree(s.path)
    assert stored_chunks(out) == raw
    assert os.listdir(tmp_path) == ["m.h5"]
    with h5py.File(out) as file:
        assert_same(file["data"][:], X)
        assert_same(file["train"][:], X[:, 0])
        assert np.flatnonzero(file["flags"].asstr()[:] == "é").tolist() == [3, 100]
        assert file.attrs["a"] == 1
    assert np.flatnonzero(h5d.Store(out).flags() == "é").tolist() == [3, 100]


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=6),
    st.tuples(st.integers(1, 12), st.sampled_from([7, 30])),
    st.sampled_from(["keep", "lzf", None]),
    st.booleans(),
    st.booleans(),
)
def test_any_layout(tmp_path_factory, lengths, chunks, compression, delete, in_place):
    folder, values = tmp_path_factory.mktemp("merge"), X[: sum(lengths)]
    source = {"a": da.from_array(values, chunks=(tuple(lengths), 30)), "b": values[:, 0].astype("U3")}
    s = h5d.store(source, folder / "s", chunks={"a": chunks})
    options = {"out": None if in_place else folder / "m.h5", "compression": compression}
    out = h5d.merge(s.path, delete_partitions=delete, **options)
    with h5py.File(out) as file:
        assert_same(file["a"][:], values)
    assert_same(h5d.read(out, "b"), source["b"])
    assert h5d.load(out, "a").chunks[0] == tuple(lengths)
    assert len(os.listdir(folder / "s")) == (int(in_place) if delete else len(lengths) + 1)
    before = out.stat().st_ino
    assert h5d.merge(folder / "s", delete_partitions=delete, **options) == out
    assert out.stat().st_ino == before


def test_flags_are_checked(tmp_path):
    s = h5d.create(tmp_path / "s", (4,), "f4", partition_size=2)
    s.write(0, [1, 2])
    with pytest.raises(h5d.UnwrittenError, match="row 2"):
        h5d.merge(s.path, tmp_path / "m.h5")
    s.write(1, [3, 4], flags=["OK", "bad"])
    with pytest.raises(h5d.FlagError, match="row 3 has the flag 'bad'"):
        h5d.merge(s.path, require_flag="OK", delete_partitions=True)
    assert (os.listdir(tmp_path), len(os.listdir(s.path))) == (["s"], 3)
    h5d.merge(s.path)
    with pytest.raises(h5d.FlagError):
        h5d.merge(s.path, require_flag="OK")


def test_output_is_not_replaced_unasked(tmp_path):
    s, out = h5d.store(X, tmp_path / "s", partition_size=100), tmp_path / "m.h5"
    h5d.merge(s.path, out)
    s[0] = 0
    with pytest.raises(FileExistsError, match="overwrite"):
        h5d.merge(s.path, out)
    assert not h5d.read(h5d.merge(s.path, out, overwrite=True), rows=0).any()
    with pytest.raises(h5d.ArgumentError, match="partition"):
        h5d.merge(s.path, s.partitions[0].path, overwrite=True)


def test_lazy_merge_touches_nothing(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=50)
    before = sorted(tmp_path.rglob("*"))
    lazy = h5d.merge(s.path, tmp_path / "m.h5", delete_partitions=True, compute=False)
    assert sorted(tmp_path.rglob("*")) == before
    assert sum("copy" in str(key) for key in lazy.dask) == 4
    assert lazy.compute() == lazy.compute()
    assert_same(h5d.read(tmp_path / "m.h5"), X)


def test_merged_file_can_be_recoded_and_its_partitions_freed_later(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=50, chunks=7)
    h5d.merge(s.path)
    h5d.merge(s.path, delete_partitions=True)
    assert os.listdir(s.path) == ["s_ALL.h5"]
    assert stored_chunks(h5d.merge(s.path, tmp_path / "copy.h5")) == stored_chunks(s.master)
    assert_same(h5d.read(h5d.merge(s.path, compression="zstd")), X)
    assert s.compression == "zstd"


def test_deleting_merge_needs_no_repeatable_codec(tmp_path, monkeypatch):
    from dask_h5dist._codecs import deflate, kernel

    monkeypatch.setattr(kernel, "in_use", False)
    s = h5d.store(X, tmp_path / "s", partition_size=50, chunks=7)
    growth, original = itertools.cycle([20, 31, 27]), deflate.LibraryDeflater.__call__

    def erratic(self, data, planes):
        stream = b"".join(original(self, data, planes))
        return [deflate.padded(stream, len(stream) + next(growth))]

    monkeypatch.setattr(deflate.LibraryDeflater, "__call__", erratic)
    with h5py.File(h5d.merge(s.path, delete_partitions=True)) as file:
        assert_same(file["data"][:], X)
