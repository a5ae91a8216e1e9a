import builtins
import io
import os
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.strategies import indices, select
from tests.support import assert_same, run_python

X = np.arange(23 * 7 * 5, dtype="i4").reshape(23, 7, 5)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("load")
    source = da.from_array(X, chunks=((6, 4, 1, 12), 7, 5))
    h5d.store(source, folder / "split", chunks=(3, 2, 5))
    h5d.store(source, folder / "rows", chunks=2, compression=None)
    return [folder / "split", folder / "rows", h5d.merge(folder / "split", folder / "m.h5")]


@settings(max_examples=150)
@given(st.integers(0, 2), st.tuples(*map(indices, X.shape)))
def test_selections_equal_numpy(paths, which, key):
    expected = select(X, key)
    assert_same(h5d.read(paths[which], rows=key[0], roi=key[1:]), expected)
    lazy = h5d.load(paths[which], rows=key[0], roi=key[1:])
    assert lazy.shape == expected.shape
    assert_same(lazy.compute(scheduler="sync"), expected)


@settings(max_examples=100)
@given(st.data())
def test_chained_indexing_equals_dask(paths, data):
    ours, theirs = h5d.load(paths[0]), X
    for _ in range(2):
        key = [data.draw(indices(n, lists=axis == 0)) for axis, n in enumerate(theirs.shape)]
        ours, theirs = ours[tuple(key)], select(theirs, key)
    assert_same(ours.compute(scheduler="sync"), theirs)


@pytest.mark.parametrize("key", [np.s_[None, 3, ..., None], np.s_[..., 1], np.s_[[3, 1], None], X > 700])
def test_other_indices(paths, key):
    assert_same(h5d.load(paths[0])[key].compute(), X[key])


def test_it_is_an_ordinary_dask_array(paths):
    x, plain = h5d.load(paths[0]), da.from_array(X)
    assert_same((plain + x - np.maximum(x, plain) + (plain > x)).compute(), X)
    assert_same(np.concatenate([plain, x]).compute(), np.concatenate([X, X]))
    x[0] = -1
    assert x[0].max() == -1
    with pytest.raises(IndexError):
        h5d.load(paths[0])[99]


def test_blocks(paths):
    assert h5d.load(paths[0]).chunks == h5d.load(paths[2]).chunks == ((6, 4, 1, 12), (7,), (5,))
    assert h5d.load(paths[0], rows=slice(5, 12)).chunks[0] == (1, 4, 1, 1)
    assert h5d.load(paths[0], chunks={1: 4}).chunks == ((6, 4, 1, 12), (4, 3), (5,))
    assert_same(h5d.load(paths[0], chunks=(5, 4, 2)).compute(), X)


@pytest.mark.parametrize(
    ("take", "count"),
    [
        (lambda path: h5d.load(path)[12, :2], 1),
        (lambda path: h5d.load(path)[[22, 0], 6], 2),
        (lambda path: h5d.load(path)[11:][::-1][:2, :1], 1),
        (lambda path: h5d.load(path, rows=np.arange(23) == 7, roi=np.s_[1:3]), 2),
        (lambda path: h5d.Store(path)[0], 4),
    ],
)
def test_only_touched_chunks_are_decoded(paths, decodes, take, count):
    take(paths[0]).compute()
    assert len(decodes) == count


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rows": [23]}, IndexError, "23"),
        ({"rows": [1.5]}, IndexError, "1.5"),
        ({"rows": [True]}, IndexError, "1 items; expected 23"),
        ({"roi": (0, 0, 0)}, IndexError, "too many"),
        ({"name": "nope"}, KeyError, "nope.*data"),
        ({"unwritten": "skip"}, ValueError, "skip"),
        ({"unwritten": "allow", "fillvalue": np.nan}, ValueError, "nan"),
        ({"chunks": (1, 2)}, ValueError, r"\(1, 2\)"),
    ],
)
def test_bad_arguments(paths, options, error, message):
    with pytest.raises(error, match=message) as caught:
        h5d.load(paths[0], **options)
    assert isinstance(caught.value, h5d.H5DistError)


def test_names_follow_the_data(tmp_path, client):
    s = h5d.store(np.zeros(4), tmp_path / "s", partition_size=2)
    names, old = {h5d.load(s.path).name, h5d.load(s.path).name}, h5d.load(s.path).persist()
    assert old.sum().compute() == 0
    s.write(1, [1, 1])
    assert len(names) == 1
    assert (h5d.load(s.path) - old).sum().compute() == 2


@pytest.mark.slow
def test_cost_does_not_grow_with_the_store(tmp_path, monkeypatch):
    def task_size(path):
        (lazy,) = dask.optimize(h5d.load(path))
        return max(len(pickle.dumps(task)) for task in dict(lazy.dask).values())

    h5d.store(da.arange(20, chunks=1), tmp_path / "a")
    s = h5d.store(da.arange(1300, chunks=1), tmp_path / "b")
    assert task_size(s.path) < task_size(tmp_path / "a") + 40
    opened = []
    for module, name in ((os, "open"), (io, "FileIO"), (builtins, "open")):
        original = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda p, *a, _f=original, **k: opened.append(str(p)) or _f(p, *a, **k)
        )
    x = h5d.load(s.path)
    assert [name for name in opened if name.endswith(".h5")] == [str(s.master)]
    assert x[1234].compute() == 1234
    assert [name for name in opened if name.endswith(".h5")][1:] == [str(s.partitions[1234].path)]


@pytest.mark.slow
def test_few_descriptors(tmp_path):
    code = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    x = np.arange(300 * 1024).reshape(300, -1)
    h5d.store(x, "s", partition_size=1)
    for found in (h5d.read("s", decomp_threads=8), h5d.load("s").compute(), h5d.read(h5d.merge("s"))):
        assert (found == x).all()
    """
    run_python(code, cwd=tmp_path)


def test_importing_is_light():
    code = "import sys, dask_h5dist; print([m for m in ('dask', 'h5py') if m in sys.modules])"
    assert run_python("os.execv(sys.executable, [sys.executable, '-c', sys.argv[1]])", code).stdout == "[]\n"


@pytest.mark.parametrize("chunks", [(3, 2, 5), (3, 7, 5), (23, 2, 2)])
@pytest.mark.parametrize("partition_size", [None, 4])
def test_loaded_blocks_can_be_stored_again(paths, tmp_path, chunks, partition_size):
    x = h5d.load(paths[0], chunks=chunks)[1:]
    copy = h5d.store(x, tmp_path / "s", partition_size=partition_size)[:]
    assert_same(copy.compute(), X[1:])
    assert copy.chunks[0] == ((4, 4, 4, 4, 4, 2) if partition_size else x.chunks[0])


def test_xarray_computes_it_with_other_dask_arrays(paths):
    xr, dims = pytest.importorskip("xarray"), ("a", "b", "c")
    ds = xr.Dataset({"ours": (dims, h5d.load(paths[0])), "plain": (dims, da.from_array(X))})
    assert_same(ds.compute().ours.values, X)
    assert_same(xr.apply_ufunc(np.add, ds.plain, ds.ours, dask="parallelized").values, 2 * X)
    assert ds.persist().ours.equals(ds.plain)


def test_joined_stores_keep_their_own_fill_values(tmp_path):
    for name, fill in (("a", 7), ("b", 9)):
        h5d.create(tmp_path / name, (4,), "i4", partition_size=2, fillvalue=fill)[0] = 1
    joined = h5d.read([tmp_path / "a", tmp_path / "b"], unwritten="allow")
    assert joined.tolist() == [1, 7, 7, 7, 1, 9, 9, 9]
