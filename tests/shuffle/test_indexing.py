"""Indexing a loaded array with rows in a random order."""

import dask
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same

X = np.arange(400 * 6, dtype=">i4").reshape(400, 6)
ORDER = h5d.permutation(400)


@pytest.mark.parametrize("partition_size", [10, 100, (100, 3)])
def test_each_chunk_is_decoded_once(decodes, partition_size):
    x = h5d.store(X, "s", partition_size=partition_size, chunks=(5, 3))[:]
    for mixed, rows in [(x[ORDER], ORDER), (h5d.load("s", rows=np.tile(ORDER, 2)), np.tile(ORDER, 2))]:
        decodes.clear()
        assert_same(mixed.compute(scheduler="sync"), X[rows])
        assert len(decodes) == 160 and mixed.chunksize == x.chunksize


def test_further_indexing_still_narrows_the_read(decodes):
    x = h5d.store(X, "s", partition_size=100, chunks=5)[:]
    assert_same(x[ORDER][:2, 1].compute(), X[ORDER[:2], 1])
    assert len(decodes) == 2


def test_more_than_fits_goes_in_waves(decodes):
    x = h5d.store(X, "s", partition_size=20, chunks=20)[:]
    with dask.config.set({"array.chunk-size": 9 * X[:20].nbytes // 16}):
        mixed = x[ORDER]
    assert_same(h5d.store(mixed, "out", compression=None, scheduler="sync")[:].compute(), X[ORDER])
    assert 20 < len(decodes) - 20 <= 3 * 20


def test_other_axes_and_types():
    with h5py.File("in.h5", "w") as file:
        file["wide"] = X.T
        file["text"] = text = np.array([b"%d" % n for n in range(400)], h5py.string_dtype())
        file["records"] = records = np.array(
            [*zip(range(400), range(400), strict=True)], np.dtype("u2,>f8", align=True)
        )
    assert_same(h5d.load("in.h5", "wide", chunks=(2, 150))[1:, ORDER].compute(), X.T[1:, ORDER])
    assert_same(h5d.load("in.h5", "wide", chunks=(2, 150))[3, ORDER].compute(), X.T[3, ORDER])
    both = h5d.load("in.h5", "wide", rows=[4, 0, 5, 1], roi=ORDER, chunks=(2, 150))
    assert_same(both.compute(), X.T[[4, 0, 5, 1]][:, ORDER])
    for name, values in {"text": text, "records": records}.items():
        assert_same(h5d.load("in.h5", name, chunks=150)[ORDER].compute(), values[ORDER])


def test_a_store_can_be_replaced_by_its_permutation():
    s = h5d.store(X, "s", partition_size=100)
    h5d.store(s[:][ORDER], "s", mode="w")
    assert_same(h5d.read("s"), X[ORDER])


def test_long_strings_of_numpys_own_type():
    text = np.array([f"{n} " * 200 for n in range(400)], "T")
    x = h5d.store(text, "s", partition_size=100)[:]
    assert_same(x[ORDER].compute(), text[ORDER])
