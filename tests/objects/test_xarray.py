import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist import objects
from dask_h5dist.errors import UnsupportedError
from tests.objects.checks import round_trip

DATASET = xr.Dataset(
    {
        "v": (("time", "site"), np.arange(6.0).reshape(3, 2), {"units": "K", "fit": {"range": (0, None)}}),
        "n": 3,
    },
    {"time": np.arange(3).astype("M8[s]"), "site": ["b", "a"], "height": ("site", [2, 1]), "name": "x"},
    {"seed": 10**30},
)
CASES = {
    "dataset": DATASET,
    "array": DATASET["v"],
    "coordinate": DATASET["site"],
    "unnamed": xr.DataArray(1.5),
    "variable": DATASET["v"].variable,
    "stacked": DATASET.stack(cell=["time", "site"]),
    "other indexes": DATASET.drop_indexes("time").set_xindex("height"),
    "pandas text": xr.DataArray([1, 2], {"k": pd.Index(["a", "b"])}),
    "objects": xr.DataArray(np.array(["a", None], object)),
    "empty": xr.Dataset(),
    "tree": xr.DataTree.from_dict({"/": DATASET, "a/b": xr.Dataset({"w": ("site", [1, 2])})}, name="top"),
}


@pytest.mark.parametrize("case", CASES)
def test_xarray_objects_come_back_identical(case, path):
    value = CASES[case]
    loaded = round_trip(value, path)
    xr.testing.assert_identical(loaded, value)
    if not isinstance(value, xr.Variable):
        assert list(loaded.coords) == list(value.coords)
        assert set(loaded.xindexes) == set(value.xindexes)


def test_dtypes_and_packing_survive(path):
    dataset = DATASET.copy(deep=True)
    dataset["v"].encoding = {"dtype": np.dtype("i2"), "scale_factor": 0.1, "source": "old.nc"}
    loaded = round_trip([dataset, dataset["v"]], path)
    assert {name: item.dtype for name, item in loaded[0].variables.items()} == {
        name: item.dtype for name, item in dataset.variables.items()
    }
    assert loaded[0]["v"].encoding == loaded[1].encoding == {"dtype": np.dtype("i2"), "scale_factor": 0.1}


def test_a_variable_that_the_engine_has_not_read_yet(path, tmp_path):
    stored = h5d.store(xr.Dataset({"v": ("x", [1.5, 2.5])}), tmp_path / "store")
    variable = xr.open_dataset(stored.path, engine="h5dist")["v"].variable
    xr.testing.assert_identical(round_trip(variable, path), xr.Variable("x", [1.5, 2.5]))


def test_unsupported_parts_are_named(path):
    with pytest.raises(UnsupportedError, match=r"obj\['v'\]\.attrs\['f'\]"):
        objects.dump(DATASET.assign(v=DATASET["v"].assign_attrs(f=print)), path)
    with pytest.raises(UnsupportedError, match="Categorical"):
        objects.dump(xr.Dataset({"c": ("x", pd.Categorical(["a"]))}), path)


def test_an_encoding_may_give_its_dtype_as_a_type(path):
    assert round_trip(xr.Variable("x", [1.0], encoding={"dtype": np.int16}), path).encoding == {"dtype": "i2"}
