"""Several inputs as one array: nothing is left out, and nothing of another meaning is mixed in, silently."""

import os
import warnings

import dask.array as da
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist import structured
from dask_h5dist.training import Samples
from tests.support import assert_same

PLAIN_READERS = [h5d.read, h5d.load, Samples]


@pytest.fixture(autouse=True)
def _in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files_with(*attrs):
    for number, own in enumerate(attrs):
        with h5py.File(f"f{number}.h5", "w") as file:
            file.create_dataset("g/x", data=np.full(2, number)).attrs.update(own)
    return "f*.h5"


@pytest.mark.parametrize(
    "attrs",
    [
        ({"units": "m"}, {"units": "km"}),
        ({}, {"units": "m"}, {"units": "km"}),
        ({}, {"scale_factor": 0.1}),
        ({"add_offset": 5}, {}),
        ({"_FillValue": -1}, {"_FillValue": -2}),
        ({"unitSI": 1.0}, {"unitSI": 1e3}),
    ],
)
def test_inputs_of_another_meaning(attrs):
    pattern, (key,) = files_with(*attrs), {key for own in attrs for key in own}
    for reader in PLAIN_READERS:
        with pytest.warns(UserWarning, match=f"f{len(attrs) - 1}.h5 has {key}="):
            assert len(reader(pattern)) == 2 * len(attrs)
    with pytest.raises(h5d.ArgumentError, match=key):
        structured.open(pattern)
    with pytest.raises(h5d.ArgumentError, match=key):
        h5d.shuffle(pattern, "out")
    assert not os.path.exists("out")


def test_other_ways_to_write_the_same_meaning():
    pattern = files_with(
        {"units": "m", "scale_factor": 1.0, "_FillValue": np.nan, "history": "a"},
        {"units": np.bytes_("m"), "add_offset": [0], "history": "b"},
    )
    with warnings.catch_warnings(action="error"):
        for reader in (*PLAIN_READERS, structured.open):
            assert len(reader(pattern)) == 4


def test_units_that_only_some_inputs_state_are_not_refused():
    with pytest.warns(UserWarning, match="units=None, not 'm'"):
        assert len(structured.open(files_with({"units": "m"}, {}))) == 4


def test_meaning_in_stores_and_behind_links():
    files_with({"units": "km"})
    with h5py.File("link.h5", "w") as file:
        file["data"] = h5py.ExternalLink("f0.h5", "g/x")
    h5d.store(np.arange(2), "a", attrs={"units": "m"})
    h5d.store(np.arange(2), "b", attrs={"units": "km"})
    for inputs in (["a", "b"], ["a", "link.h5"]):
        with pytest.warns(UserWarning, match="units='km', not 'm'"):
            h5d.read(inputs)
        with pytest.raises(h5d.ArgumentError, match="units"):
            h5d.shuffle(inputs, "out")


def test_a_store_without_its_master_is_not_left_out():
    for number, name in enumerate("abc"):
        h5d.store(np.full(2, number), f"runs/{name}")
        h5d.store(np.full(2, number), f"flat/{name}_{{}}.h5")
    patterns = ["runs/*", "runs/*/", "runs/*/*_ALL.h5", "runs/**/*_ALL.h5", "flat/*_ALL.h5"]
    for pattern in patterns:
        assert_same(h5d.read(pattern), np.repeat(range(3), 2))
    os.unlink("runs/b/b_ALL.h5")
    os.unlink("flat/b_ALL.h5")
    for pattern in patterns:
        for reader in (*PLAIN_READERS, h5d.open_dataset, lambda path: h5d.shuffle(path, "out")):
            with pytest.raises(h5d.DamagedError, match="master"):
                reader(pattern)
    os.unlink("flat/c_ALL.h5")
    with pytest.raises(h5d.DamagedError, match="master"):
        h5d.read("flat")


def test_a_glob_tells_of_skipped_folders_only_if_they_hold_data():
    h5d.store(np.arange(2), "runs/a")
    os.mkdir("runs/logs")
    with open("runs/logs/1-2.txt", "w") as file:
        file.write("text")
    with warnings.catch_warnings(action="error"):
        assert len(h5d.read("runs/*")) == 2
    h5py.File("runs/logs/more.h5", "w").close()
    with pytest.warns(UserWarning, match="leaves out folders.*logs"):
        assert len(h5d.read("runs/*")) == 2


def test_a_store_that_has_no_master_yet_is_not_left_out_silently():
    h5d.store(np.arange(2), "runs/a")
    values = da.arange(4, chunks=2)
    h5d.store(values[values > 0], "runs/b", compute=False)
    for reader in PLAIN_READERS:
        with pytest.warns(UserWarning, match="runs/b is unfinished"):
            assert len(reader("runs/*")) == 2
