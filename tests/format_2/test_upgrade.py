"""A store of format 1 takes every kind of change, and the first one leaves its other partitions alone."""

import shutil

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.format_1.contents import ATTRS, COLUMNS, DATASET, FILES, FLAGS, IDS
from tests.support import assert_same


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(FILES, tmp_path / "files")


def write_region(s):
    s["image", 4] = 7
    image = COLUMNS["image"].copy()
    image[4] = 7
    return {**COLUMNS, "image": image}


def append(s):
    h5d.store(COLUMNS, s.path, ids=IDS, mode="append")
    return {name: np.concatenate([values] * 2, dtype=values.dtype) for name, values in COLUMNS.items()}


def add(s):
    h5d.store({"total": np.arange(5)}, s.path, mode="a")
    return {**COLUMNS, "total": np.arange(5)}


def add_group(s):
    h5d.store(np.arange(9), s.path, group="other")
    return {**COLUMNS, "other/data": np.arange(9)}


def tag(s):
    s.tag("raw")
    return COLUMNS


def state_of(path):
    return path.stat().st_ino, path.read_bytes()


@pytest.mark.parametrize("change", [write_region, append, add, add_group, tag])
def test_first_change(files, change):
    s = h5d.Store(files / "store")
    old, untouched = s.version, s.partitions[: 1 if change is write_region else 2]
    before = [state_of(partition.path) for partition in untouched]
    for name, values in change(s).items():
        assert_same(h5d.read(s.path, name), values)
    assert [state_of(partition.path) for partition in untouched] == before
    assert (s.attrs, s.flags()[:5].tolist(), s.verify()) == (ATTRS, FLAGS, [])
    assert_same(s.ids[:5], IDS)
    assert_same(h5d.read(s.path, "image", version=old), COLUMNS["image"])
    with h5py.File(s.master) as file:
        assert file["_h5dist"].attrs["manifest"].startswith(b"2 ")
        assert_same(file["image"][:], h5d.read(s.path, "image"))


def test_tagged_version_survives_an_overwrite(files):
    s = h5d.Store(files / "dataset")
    s.tag("raw")
    h5d.store(np.arange(3), s.path, mode="w")
    s.vacuum()
    s.restore("raw")
    assert h5d.open_dataset(s.path).identical(DATASET)


def test_unfinished_store_is_filled_after_a_tag(files):
    s = h5d.Store(files / "unfinished")
    s.tag("begun")
    s[1:] = 5
    assert h5d.read(s.path).tolist() == [[1, 2], [5, 5], [5, 5], [5, 5]]
    assert h5d.read(s.path, version="begun", unwritten="allow")[1:3].tolist() == [[3, -1], [-1, -1]]
