"""What a program pickled with version 0.1.0 loads and works in every later release."""

import json
import pickle

import numpy as np
import pytest

from tests.format_1 import contents
from tests.format_1.pickles.objects import CAMERA, FILES, load, make
from tests.support import assert_same
from tests.surface import exports

HOMES = json.loads((FILES / "classes.json").read_text())


def test_classes_are_found_where_pickles_look_for_them():
    public = dict(exports())
    for path, (module, name) in HOMES.items():
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is public[path]


@pytest.mark.parametrize("name", ["Partition", "VariableInfo", "Status", "DatasetInfo"])
def test_records_equal_new_ones(name):
    assert load(name) == make()[name]


def test_problem():
    problem = load("Problem")
    assert (problem.kind, problem.path.name, problem.index) == ("unwritten", "unfinished_00-02.h5", 0)
    assert "unwritten" in str(problem)


def test_store_and_samples():
    image, samples = contents.COLUMNS["image"], load("Samples")
    assert_same(load("Store")["image"].compute(scheduler="sync"), image)
    assert (len(samples), samples.names) == (5, ("image",))
    np.testing.assert_array_equal(samples[[4, 0]], image[[4, 0]])


def test_structured():
    array = load("Structured")
    assert (array.shape, array["a"].tolist(), array["b"]["c"].shape) == ((3,), [0, 1, 2], (3, 2))


def test_xfel():
    key = load("KeyData")
    for found in (key, load("SourceData")["data.frames"], load("Run")[CAMERA, "data.frames"]):
        assert (found.ndarray().tolist(), list(found.train_ids)) == ([0, 1, 2], [10, 11, 12])
    for choice in ("by_id", "by_index"):
        assert key.select_trains(load(choice)).ndarray().tolist() == [1, 2]
