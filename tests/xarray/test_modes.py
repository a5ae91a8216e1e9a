"""Replacing, resuming and appending with xarray objects."""

import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d


def test_replace_with_what_was_opened(run, tmp_path):
    h5d.store(run, tmp_path / "a")
    h5d.open_dataset(tmp_path / "a").isel(x=[2, 0]).h5dist.store(tmp_path / "a", mode="w")
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a"), run.isel(x=[2, 0]))


@pytest.mark.parametrize("mode", ["append", "resume"])
def test_these_modes_also_begin_a_store(mode, run, tmp_path):
    h5d.store(run, tmp_path / "a", mode=mode)
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a"), run)


@pytest.mark.filterwarnings("ignore:.*another Dask token")
def test_resume_matches_axes_by_name(run, tmp_path):
    h5d.store(run, tmp_path / "a").partitions[1].path.unlink()
    h5d.store(run.transpose("trainId", "x", "y", "z"), tmp_path / "a", mode="resume")
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a"), run)


def test_resume_a_replacement_of_another_structure(run, tmp_path):
    h5d.store(run.dark, tmp_path / "a")
    h5d.store(run, tmp_path / "a", mode="w", compute=False)
    h5d.store(run, tmp_path / "a", mode="resume")
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a"), run)


def test_append_matches_axes_by_name(run, tmp_path):
    h5d.store(run.isel(trainId=slice(2)), tmp_path / "a")
    h5d.store(run.isel(trainId=slice(2, 4)), tmp_path / "a", mode="append")
    later = run.isel(trainId=slice(4, None)).transpose("x", "y", "trainId", "z")
    h5d.store(later[list(reversed(list(later.variables)))], tmp_path / "a", mode="append")
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a"), run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds.rename(y="row"), "with the dimensions"),
        (lambda ds: ds.rename(trainId="shot"), "rows along 'trainId'"),
        (lambda ds: ds.drop_vars("x"), "the variables"),
        (lambda ds: ds.set_coords("good"), "'good' as a data variable"),
        (lambda ds: ds.isel(x=[2, 1, 0]), "differs from that in"),
        (lambda ds: ds.assign(image=ds.image.assign_attrs(units="keV")), "units='ADU', not 'keV'"),
    ],
)
def test_append_refuses_another_structure(change, message, run, tmp_path):
    h5d.store(run, tmp_path / "a")
    before = sorted((tmp_path / "a").iterdir())
    with pytest.raises(h5d.ArgumentError, match=message):
        h5d.store(change(run), tmp_path / "a", mode="append")
    assert sorted((tmp_path / "a").iterdir()) == before


def test_append_to_a_store_of_plain_arrays(tmp_path):
    h5d.store(np.zeros((1, 2)), tmp_path / "a", ids=[4])
    h5d.store(xr.DataArray(np.ones((1, 2)), {"t": [5]}, ("t", "x")), tmp_path / "a", mode="append")
    assert h5d.open_dataarray(tmp_path / "a").sel(sample=[5, 4]).values.tolist() == [[1, 1], [0, 0]]
