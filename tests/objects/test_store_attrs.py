import collections
import dataclasses
import pickle
import types

import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist import objects
from dask_h5dist._objects import classes
from tests.objects.checks import assert_same, round_trip
from tests.objects.test_values import VALUES


@dataclasses.dataclass
class Config:
    beta: float


def test_any_value_survives_storing_and_merging(tmp_path):
    attrs = {"plain": 1, "none": None, "CLASS": "reserved", "": 0, "matrix": np.eye(40), **VALUES}
    store = h5d.store(np.arange(4), tmp_path / "run", attrs=attrs)
    merged = h5d.merge(tmp_path / "run", tmp_path / "run.h5")
    assert_same(store.attrs.copy(), attrs)
    assert_same(h5d.Store(merged).attrs.copy(), attrs)
    assert not objects.is_object(store.master)
    assert not objects.is_object(merged)


@pytest.mark.filterwarnings("ignore:WARNING.*skipping")  # netCDF4 passes over records in the private group.
def test_store_with_object_attrs_is_still_netcdf(tmp_path):
    store = h5d.store(np.arange(4), tmp_path / "run", attrs=VALUES)
    for engine in ("h5netcdf", "netcdf4"):
        with xr.open_dataset(store.master, engine=engine) as dataset:
            assert dataset["data"].values.tolist() == [0, 1, 2, 3]


def test_class_must_be_registered_to_read(tmp_path):
    store = h5d.store(np.arange(4), tmp_path / "run", attrs={"config": objects.register(Config)(0.5)})
    assert store.attrs == {"config": Config(0.5)}
    del classes._registered[Config]
    with pytest.raises(h5d.UnsupportedError, match=r"attrs\['config'\].*not registered"):
        dict(h5d.Store(tmp_path / "run").attrs)
    assert h5d.read(tmp_path / "run").tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("value", [print, da.ones(2)], ids=["function", "dask"])
def test_unsupported_value_is_refused_before_writing(tmp_path, value):
    with pytest.raises(h5d.UnsupportedError, match=r"attrs\['config'\]\['x'\]"):
        h5d.store(np.arange(4), tmp_path / "run", attrs={"config": {"x": value}})
    assert list(tmp_path.iterdir()) == []


def test_any_mapping_is_kept_as_a_dict(tmp_path):
    attrs = {"config": types.MappingProxyType({"counts": collections.Counter("aab")})}
    assert_same(
        h5d.store(np.arange(4), tmp_path / "run", attrs=attrs).attrs.copy(),
        {"config": {"counts": {"a": 2, "b": 1}}},
    )


def test_attrs_are_dumped_and_pickled_as_a_dict(tmp_path):
    attrs = h5d.store(np.arange(4), tmp_path / "run", attrs={"a": 1}).attrs
    assert_same(round_trip(attrs, tmp_path / "one.h5"), {"a": 1})
    assert_same(round_trip([attrs] * 200, tmp_path / "many.h5"), [{"a": 1}] * 200)
    assert_same(pickle.loads(pickle.dumps(attrs)), {"a": 1})


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("__setitem__", ("a", 2)),
        ("__delitem__", ("a",)),
        ("__ior__", ({"b": 2},)),
        ("update", ({"b": 2},)),
        ("setdefault", ("b", 2)),
        ("pop", ("a",)),
        ("popitem", ()),
        ("clear", ()),
    ],
)
def test_changing_the_copy_of_attrs_warns(tmp_path, method, arguments):
    store = h5d.store(np.arange(4), tmp_path / "run", attrs={"a": 1})
    with pytest.warns(UserWarning, match="not stored"):
        getattr(store.attrs, method)(*arguments)
    assert store.attrs == {"a": 1}
