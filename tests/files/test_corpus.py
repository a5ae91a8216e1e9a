import os

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same

pytest.importorskip("hdf5plugin")

LARGE = 100_000_000


def datasets(corpus, monkeypatch):
    for path in sorted(corpus.rglob("*")):
        if path.is_file() and h5py.is_hdf5(path):
            found = []
            monkeypatch.chdir(path.parent)  # Where h5py looks for external storage.
            with h5py.File(path) as file:
                file.visit(found.append)
                values = {}
                for name in [name for name in found if isinstance(file[name], h5py.Dataset)]:
                    dataset = file[name]
                    rows = slice(-1000, None) if dataset.shape and dataset.nbytes > LARGE else None
                    if dataset.shape is None:
                        values[name] = rows, np.empty(0, dataset.dtype)
                    else:
                        values[name] = rows, dataset[rows or ...]
            os.chdir("/")
            for name, (rows, expected) in values.items():
                yield path, name, rows, expected


def comparable(values):
    if values.dtype.hasobject:
        if h5py.check_ref_dtype(values.dtype):
            return [(type(item), bool(item)) for item in values.flat]
        return repr(values.tolist())
    return np.ascontiguousarray(values).tobytes() if not values.dtype.names else repr(values.tolist())


def test_every_dataset_equals_h5py(corpus, monkeypatch):
    count = 0
    for path, name, rows, expected in datasets(corpus, monkeypatch):
        for found in (
            h5d.read(path, name, rows=rows),
            h5d.load(path, name, rows=rows).compute(scheduler="sync"),
        ):
            found = np.asarray(found)
            assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (path, name)
            assert comparable(found) == comparable(expected), (path, name)
        count += 1
    assert count > 800


def test_numeric_datasets_round_trip(corpus, tmp_path, monkeypatch):
    by_file = {}
    for path, name, _, values in datasets(corpus, monkeypatch):
        if values.dtype.kind in "biufc" and values.ndim:
            by_file.setdefault((path, len(values)), {})[name.replace("/", "|") + "."] = values
    for n, ((_, rows), source) in enumerate(by_file.items()):
        s = h5d.store(source, tmp_path / str(n), partition_size=rows // 2 + 1)
        with h5py.File(h5d.merge(s.path, tmp_path / f"{n}.h5")) as file:
            for name, values in source.items():
                assert_same(s[name].compute(scheduler="sync"), values)
                assert_same(file[name][...], values)
    assert len(by_file) > 50
