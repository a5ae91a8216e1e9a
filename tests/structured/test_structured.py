import pickle

import dask
import dask.array as da
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist import structured
from dask_h5dist.structured import Structured
from tests.support import assert_same

ROWS = np.arange(12) % 5 == 0
PLANE = np.arange(72).reshape(12, 6) % 7 < 2
CELLS = np.arange(288).reshape(12, 6, 4) % 11 < 3


def assert_fields(s, expected):
    found = s.compute().leaves
    assert list(found) == list(expected)
    for path, values in expected.items():
        assert isinstance(found[path], np.ndarray)
        assert (s[path].ndim, s[path].dtype) == (np.ndim(values), values.dtype)
        assert_same(found[path], values)


@pytest.fixture(params=["file", "mixed", "numpy"])
def s(request, step, fields):
    if request.param == "file":
        return structured.open(step, "fields", chunks=(5, 4, 4))
    if request.param == "mixed":
        lazy = {"E/x": da.from_array(fields["E/x"], (5, 2, 3)), "E/y": da.from_array(fields["E/y"], 4)}
        return Structured(fields | lazy)
    return Structured(fields)


@pytest.mark.parametrize(
    "key",
    [3, np.s_[1:9:2, ::-1], np.s_[..., -1], (1, 2, 3), np.s_[None, 2:4], [7, 0, 7], [], ROWS, PLANE, CELLS],
    ids=lambda key: str(np.shape(key) if isinstance(key, np.ndarray) else key),
)
def test_indexing_commutes_with_choosing_fields(s, fields, key):
    assert_fields(s[key], {path: values[key] for path, values in fields.items()})
    assert s[key].shape == fields["rho"][key].shape
    assert_same(s.E[key].x, fields["E/x"][key])


@pytest.mark.parametrize(
    "mask", [ROWS, PLANE, CELLS, np.zeros(12, bool)], ids=["rows", "plane", "cells", "none"]
)
def test_lazy_masks_keep_numpy_order(s, fields, mask):
    assert_fields(s[da.from_array(mask, 3)], {path: values[mask] for path, values in fields.items()})


def test_masks_chain_and_mix_with_slices(s, fields):
    once = s[s.E.x > 0]
    keep = (fields["E/x"] > 0) & (fields["rho"] > 4)
    assert_fields(once[once.rho > 4], {path: values[keep] for path, values in fields.items()})
    assert once.compute_chunk_sizes().shape == ((fields["E/x"] > 0).sum(),)
    assert_fields(s[da.from_array(ROWS, 7), 1:3], {path: v[ROWS, 1:3] for path, v in fields.items()})


@pytest.mark.parametrize("key", [12, (0, 0, 0, 0), 1.5, True, ROWS[:5], da.from_array(ROWS[:1]), ["rho", 0]])
def test_bad_indices_are_refused(s, key):
    with pytest.raises(h5d.SelectionError):
        s[key]


def test_operators_and_ufuncs_apply_to_each_leaf(s, fields):
    weights = np.arange(4.0)
    for func in (
        lambda a: 2 * a - a**3,  # For squares, older NumPy rounds `**` and `power` differently.
        lambda a: np.maximum(-a, 1) > 1,
        lambda a: np.add(a, 1, dtype="f8"),
        lambda a: divmod(a, 3)[1],
        lambda a: weights * a,
        lambda a: a.astype("f8").max(axis=(0, -1)),
        lambda a: a.min(),
    ):
        assert_fields(func(s), {path: func(values) for path, values in fields.items()})
    assert_fields(da.from_array(weights) * s, {path: weights * values for path, values in fields.items()})
    assert_fields(s.E - s.E[["y", "x"]], {"x": fields["E/x"] * 0, "y": fields["E/y"] * 0})


def test_in_place_operators_leave_other_names_alone(s, fields):
    other = s
    other += 1
    assert_same(other.rho, fields["rho"] + 1)
    assert_same(s.rho, fields["rho"])
    with pytest.raises(h5d.UnsupportedError, match="assign"):
        s["rho"] = s.E.x
    with pytest.raises(h5d.UnsupportedError, match="assign"):
        s.E.x = s.rho
    with pytest.raises(h5d.UnsupportedError, match="out="):
        np.add(s, 1, out=s)
    with pytest.raises(h5d.UnsupportedError, match="neither"):
        bool(s == s)


def test_operands_must_match(s):
    with pytest.raises(h5d.ArgumentError, match="rho"):
        s + s[["E"]]
    with pytest.raises(h5d.ArgumentError, match="broadcast"):
        s + s[:5]


def test_description_and_conversions(s, fields):
    assert (s.shape, len(s), s.nbytes) == ((12, 6, 4), 12, 288 * 14)
    assert s.dtype == np.dtype([("E", [("x", "f8"), ("y", "f4")]), ("rho", "i2")])
    assert "E/y  float32" in repr(s) and "E" in dir(s) and "E/x" in s and "E/" * 2 not in s
    records = np.asarray(s)
    assert records.dtype == s.dtype
    assert_same(records["E"]["y"], fields["E/y"])
    dataset = s.to_xarray(["z", "y", "x"])
    assert dataset["E/x"].dims == ("z", "y", "x")
    assert_same(dataset["rho"], fields["rho"])
    assert_fields(pickle.loads(pickle.dumps(s)), fields)
    with pytest.raises(h5d.UnknownNameError, match="E/x"):
        s["E/z"]
    assert not hasattr(s, "B")


def test_further_axes_belong_to_the_field():
    images = np.arange(27.0).reshape(3, 3, 3)
    s = Structured({"id": np.arange(3), "image": da.from_array(images, 2)})
    assert s.shape == (3,) and s.dtype["image"].shape == (3, 3)
    assert_same((s * np.array([1, 0, 2])).image, images * np.array([1, 0, 2])[:, None, None])
    assert_same(s[..., 1].image, images[1])
    assert_same(np.asarray(s)["image"], images)
    assert_same(s.sum(axis=-1).image, images.sum(axis=0))
    assert s.to_xarray("train")["image"].shape == (3, 3, 3)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        (
            {"a": np.ones((4, 3)), "g": {"b": np.ones((4, 2))}},
            r"\(4, 3\) for 'a'; \(4, 2\) for 'g/b'.*ndim=1",
        ),
        ({"id": np.ones(3), "image": da.ones((4, 2))}, "'id'.*'image'"),
        ({"a": np.ones(3), "b": 1.0}, "'a'.*'b'"),
        ({}, "no fields"),
        ({"a": [1], "a/b": [1]}, "a field and a group"),
        ({"a": {"b": [1]}, "a/b": [1]}, "two fields"),
        ({"a": None}, "NoneType"),
        ({"a": np.ma.masked_all(2)}, "mask"),
        ({1: [1]}, "string"),
        (np.ones(3), "mapping"),
    ],
)
def test_bad_trees_are_refused(tree, message):
    with pytest.raises(h5d.H5DistError, match=message):
        Structured(tree)


def test_unknown_lengths_are_checked_when_they_are_known():
    x = da.arange(8, chunks=4)
    s = Structured({"a": x[x > 1], "b": x[x > 2]})
    for finish in (s.compute, s.to_records().compute):
        with pytest.raises(h5d.ArgumentError, match="differ in shape"):
            finish()


def test_fields_may_be_named_like_attributes():
    s = Structured({"dask": da.ones(2), "expr": da.ones(2), "shape": da.zeros(2)})
    assert s.shape == (2,)
    assert_same(s.compute()["shape"], np.zeros(2))


def check_collection(step, fields):
    s = structured.open(step, "fields", chunks=5).assign({"eager": fields["rho"]})
    expected = fields | {"eager": fields["rho"]}
    both, total = dask.compute(s, s.rho.sum())
    assert not dask.is_dask_collection(both) and total == fields["rho"].sum()
    assert_fields(both, expected)
    assert_fields(dask.optimize(s)[0], expected)
    assert dask.delayed(lambda given: given.E.x.shape)(s).compute() == (12, 6, 4)
    kept = s.persist()
    assert_fields(kept, expected)
    step.unlink()
    assert_fields(kept[2:], {path: values[2:] for path, values in expected.items()})
    assert kept.attrs == both.attrs == {"time": 1.5}
    assert len(kept.rho.dask) == kept.rho.npartitions


def test_it_is_a_dask_collection(step, fields):
    check_collection(step, fields)


def test_it_is_a_dask_collection_on_a_cluster(step, fields, client):
    assert_fields(client.compute(structured.open(step, "fields")).result(), fields)
    check_collection(step, fields)
