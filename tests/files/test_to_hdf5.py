import os

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.core.test_store import TYPED
from tests.support import assert_same, run_python

X = np.random.default_rng(0).integers(0, 2**31, (23, 11), "i4")


def test_new_file_and_added_dataset_on_every_scheduler(tmp_path, scheduler):
    path = h5d.to_hdf5(da.from_array(X, chunks=(10, 6)), tmp_path / "f.h5", scheduler=scheduler)
    with h5py.File(path, "r+") as file:
        file.attrs["mine"] = 1
    h5d.to_hdf5(h5d.load(path) // 2, path, "a/b", attrs={"unit": "m"}, chunks=(4, 4), scheduler=scheduler)
    with h5py.File(path) as file:
        assert_same(file["data"][:], X)
        assert_same(file["a/b"][:], X // 2)
        assert (file["a/b"].chunks, file["a/b"].compression) == ((4, 4), "gzip")
        assert (dict(file.attrs), dict(file["a/b"].attrs)) == ({"mine": 1}, {"unit": "m"})
    assert os.listdir(tmp_path) == ["f.h5"]


def test_types_and_shapes(tmp_path):
    arrays = {**TYPED, "scalar": np.array(2.5), "word": np.array("é"), "empty": np.zeros((0, 3))}
    for n, values in enumerate(arrays.values()):
        h5d.to_hdf5(da.from_array(values, chunks=5) if n % 2 else values, tmp_path / "f.h5", str(n))
        assert_same(h5d.read(tmp_path / "f.h5", str(n)), values)


OPTIONS = [{}, {"chunks": (4, 5)}, {"chunks": (4, 11), "compression": "lzf"}, {"scaleoffset": 0}]
OPTIONS += [{"chunks": (3, 4), "compression": "gzip", "shuffle": True, "fletcher32": True}]


@settings(max_examples=60)
@given(st.sampled_from(OPTIONS), st.data(), st.booleans())
def test_regions_equal_numpy(tmp_path_factory, options, data, noisy):
    def side(n):
        return st.integers(0, n - 1) | st.builds(
            slice, st.integers(0, 5), st.integers(4, n), st.sampled_from([1, 1, 2])
        )

    path, region = tmp_path_factory.mktemp("r") / "f.h5", data.draw(st.tuples(*map(side, X.shape)))
    expected, new = (X % 2, X // 2) if noisy else (X // 2, X % 2)
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=expected, **options)
    expected[region] = new[region]
    h5d.to_hdf5(da.from_array(new, chunks=(7, 6))[region], path, region=region, scheduler="sync")
    with h5py.File(path) as file:
        assert_same(file["data"][:], expected)


def test_region_may_read_its_own_dataset_and_merged_files(tmp_path):
    times = X.astype("M8[s]")
    path = h5d.merge(h5d.store(times, tmp_path / "s", partition_size=6, chunks=3).path)
    h5d.to_hdf5(h5d.load(path)[:-1], path, region=np.s_[1:])
    assert_same(h5d.read(path), np.concatenate([times[:1], times[:-1]]))


def test_open_file_and_group(tmp_path, client):
    with h5py.File(tmp_path / "f.h5", "w") as file:
        h5d.to_hdf5(da.from_array(X, chunks=9), file.create_group("g"), "x", compression="lzf")
        h5d.to_hdf5(da.from_array(X, chunks=9), tmp_path / "f.h5", "y")
        assert_same(file["g/x"][:], X)
        assert_same(file["y"][:], X)
    with h5py.File(tmp_path / "f.h5"), pytest.raises(h5d.ArgumentError, match="read-only"):
        h5d.to_hdf5(X, tmp_path / "f.h5")


def test_refusals_change_nothing(tmp_path):
    path = h5d.to_hdf5(X, tmp_path / "f.h5")
    (tmp_path / "text").write_text("mine")
    master = h5d.store(X, tmp_path / "s").master
    before = {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()}
    failing = da.from_array(X, chunks=9).map_blocks(lambda block: 1 // 0, meta=X[:0])
    for error, arguments, options in [
        (FileExistsError, (X, path), {}),
        (FileExistsError, (X, path, "data/x"), {}),
        (h5d.FormatError, (X, tmp_path / "text"), {}),
        (h5d.ArgumentError, (X, master, "more"), {}),
        (h5d.ArgumentError, (X, path), {"region": np.s_[1:]}),
        (h5d.UnsupportedError, (da.from_array(X + 0.5), path), {"region": ...}),
        (KeyError, (X, path, "other"), {"region": ...}),
        (ZeroDivisionError, (failing, path), {"overwrite": True}),
        (ZeroDivisionError, (failing, tmp_path / "new.h5"), {}),
    ]:
        with pytest.raises(error):
            h5d.to_hdf5(*arguments, **options)
    assert {p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file()} == before
    assert_same(h5d.read(h5d.to_hdf5(X[:2], path, overwrite=True, compute=False).compute()), X[:2])


def test_full_disk(tmp_path):
    code = """
    import resource
    x = da.random.default_rng(0).random((40, 10_000), chunks=(2, -1))
    h5d.to_hdf5(x[:1], "old.h5")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    for name in ("old.h5", "new.h5"):
        try:
            h5d.to_hdf5(x, name, "big")
        except h5d.WriteError as error:
            print(name in str(error))
    print(os.listdir(), h5d.read("old.h5").shape)
    """
    assert run_python(code, cwd=tmp_path).stdout == "True\nTrue\n['old.h5'] (1, 10000)\n"


def test_scratch_of_a_dump_lies_beside_its_file(tmp_path):
    seen = []
    x = da.ones(4, chunks=2).map_blocks(
        lambda block: seen.extend(tmp_path.glob("é/.*/*")) or block, meta=X[0, :0] * 1.0
    )
    (tmp_path / "é").mkdir()
    with dask.config.set(scheduler="sync"):
        h5d.objects.dump({"x": x}, tmp_path / "é" / "o.h5")
    assert seen


def test_several_lazy_writes_to_one_file(tmp_path, scheduler):
    x, path = da.from_array(X, chunks=9), tmp_path / "f.h5"
    dask.compute(*(h5d.to_hdf5(x // n, path, str(n), compute=False) for n in (1, 2, 3)), scheduler=scheduler)
    for n in (1, 2, 3):
        assert_same(h5d.read(path, str(n)), X // n)


def test_regions_keep_fill_values_and_text(tmp_path):
    path, terminated = tmp_path / "f.h5", h5py.h5t.C_S1.copy()
    terminated.set_size(3)
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (6,), "f8", chunks=(4,), maxshape=(None,), fillvalue=-1)
        file["words"] = ["é", "b"]
        h5py.h5d.create(file.id, b"c", terminated, h5py.h5s.create_simple((1,)))
    h5d.to_hdf5(np.ones(6), path, "x", region=...)
    h5d.to_hdf5(h5d.load(path, "words")[::-1], path, "words", region=...)
    h5d.to_hdf5(np.array([b"ab"]), path, "c", region=...)
    with pytest.raises(h5d.UnsupportedError, match="abc"):
        h5d.to_hdf5(np.array([b"abc"]), path, "c", region=...)
    with h5py.File(path, "r+") as file:
        file["x"].resize((8,))
        assert file["x"][5:].tolist() == [1, -1, -1]
        assert (file["words"].asstr()[:].tolist(), file["c"][0]) == (["b", "é"], b"ab")
