"""Files of format 1 open whole in every release."""

import shutil

import pytest

import dask_h5dist as h5d
from tests.format_1 import contents
from tests.support import assert_same


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(contents.FILES, tmp_path / "files")


@pytest.mark.parametrize("name", ["store", "merged.h5"])
def test_store_and_merged_file(files, name):
    s = h5d.Store(files / name)
    assert (list(s.variables), s.dim, s.attrs) == (list(contents.COLUMNS), "trainId", contents.ATTRS)
    assert (s.flags().tolist(), s.verify()) == (contents.FLAGS, [])
    assert_same(s.ids, contents.IDS)
    for variable, values in contents.COLUMNS.items():
        assert_same(h5d.read(files / name, variable), values)
        assert s[variable].chunks[0] == (3, 2)


def test_store_can_be_repaired_and_extended(files):
    (files / "store" / "store_ALL.h5").unlink()
    h5d.repair(files / "store")
    s = h5d.store(contents.COLUMNS, files / "store", ids=contents.IDS, dim="trainId", mode="append")
    assert (len(s), s.attrs) == (10, contents.ATTRS)
    assert_same(h5d.read(h5d.merge(s.path), "image", rows=slice(5)), contents.COLUMNS["image"])


def test_dataset(files):
    assert h5d.open_dataset(files / "dataset").identical(contents.DATASET)


def test_unfinished_store(files):
    s = h5d.Store(files / "unfinished")
    assert h5d.read(s.path, unwritten="allow").tolist() == [[1, 2], [3, -1], [-1, -1], [-1, -1]]
    s[1, 1] = 4
    assert h5d.read(s.path, unwritten="drop").tolist() == [[1, 2], [3, 4]]


def test_object_file(files):
    found = h5d.objects.load(files / "object.h5")
    assert list(found["plain"].items()) == list(contents.OBJECT.items())
    assert_same(found["array"], contents.FIELD)
    assert_same(found["lazy"].compute(), contents.FIELD)
