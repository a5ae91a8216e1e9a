"""What `_xarray/compat.py` relies on in xarray's private API."""

import inspect
import os

import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._xarray import compat, decode

MOVED = "xarray's private API has changed; adapt dask_h5dist/_xarray/compat.py."


def test_lazy_indexing():
    variable = xr.Variable("x", compat.lazy_data(np.arange(4)))[1:]
    assert not compat.is_in_memory(variable), MOVED
    assert isinstance(compat.versioned(variable), compat.Versioned), MOVED
    assert variable.load().values.tolist() == [1, 2, 3] and compat.is_in_memory(variable), MOVED


def test_cf_decoding():
    decoders = {"concat_characters", "decode_coords", "decode_timedelta", "decode_times", "mask_and_scale"}
    assert {*decoders, "use_cftime"} <= inspect.signature(compat.decode_cf_variables).parameters.keys(), MOVED
    variables = {"a": xr.Variable("x", [1], {"coordinates": "b"}), "b": xr.Variable("x", [2])}
    assert compat.decode_cf_variables(variables, {"title": "t"})[1:] == ({"title": "t"}, {"b"}), MOVED


def test_versioned_works_and_is_still_needed(tmp_path, monkeypatch):
    store = h5d.store(np.zeros(2), tmp_path / "run")

    def keys_follow_an_edit():
        keys = set()
        for value in (1, 2):
            store[:] = value
            os.utime(store.path, (0, 0))
            keys.add(xr.open_dataarray(store.path, engine="h5dist", chunks={}).data.name)
        return len(keys) == 2

    assert keys_follow_an_edit(), MOVED
    monkeypatch.setattr(decode, "versioned", lambda variable: variable)
    assert not keys_follow_an_edit(), "xarray's Dask keys now follow a backend's data; delete Versioned."


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_a_variable_can_be_defined_before_its_values(engine, tmp_path):
    dataset, path = xr.Dataset({"a": ("x", [1.0, 2.0])}, attrs={"title": "t"}), str(tmp_path / "a.nc")
    compat.check_for_netcdf(dataset, engine, False)
    unlimited = compat.unlimited_dims_of(dataset, "x")
    store = compat.open_netcdf_store(path, "w", engine, format=None, invalid_netcdf=False, auto_complex=None)
    ((name, variable),) = compat.define_group(store, dataset, {"a": {"dtype": "f4"}}, unlimited)
    compat.define_variable(store, name, variable, strict=True, unlimited_dims=unlimited)
    compat.netcdf_array(store, name)[...] = variable.values
    store.close()
    found = xr.load_dataset(path)
    assert found.identical(dataset) and found.a.dtype == "f4", MOVED
    assert found.encoding["unlimited_dims"] == {"x"}, MOVED


def test_the_engine_decodes_durations_whose_encoding_has_a_type(tmp_path):
    source = xr.Dataset({"span": ("t", np.array([1, 90, "NaT"], "m8[s]"))})
    found = xr.load_dataset(h5d.to_netcdf(source, tmp_path / "a.nc"), engine="h5dist")
    np.testing.assert_array_equal(found.span.values, source.span.values, strict=True)


def test_packing():
    packing = {"scale_factor": 0.5, "add_offset": 10.0}
    assert compat.scaled(np.array([10.25, 12.0]), packing).tolist() == [0.5, 4], MOVED
    found = compat.unpacked(np.array([4, -1], "i2"), {**packing, "_FillValue": -1})
    np.testing.assert_array_equal(found, [12, np.nan], MOVED)


@pytest.mark.parametrize(
    ("times", "units"),
    [
        (np.array(["2000-01-03", "2000-01-03T12"], "M8[s]"), "days since 2000-01-01"),
        (np.array([48, 60], "m8[h]").astype("m8[s]"), "days"),
    ],
)
def test_times(times, units):
    calendar, whole = "proleptic_gregorian", np.dtype("i8")
    assert compat.exact_time_counts(times[:1], units, calendar, whole).tolist() == [2], MOVED
    with pytest.raises(ValueError, match="faithfully"):
        compat.exact_time_counts(times, units, calendar, whole)
    with pytest.warns(UserWarning):
        counts, finer = compat.time_counts(times, units, calendar, whole)
    assert counts.tolist() == [48, 60] and finer.startswith("hours"), MOVED
    np.testing.assert_array_equal(compat.counted_times(counts, finer, calendar, "s"), times, MOVED)
