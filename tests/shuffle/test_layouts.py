"""Shuffling and sampling stores with grids, sets of variables, groups and versions."""

import pickle

import h5py
import numpy as np
import pytest
import xarray as xr
from xarray.testing import assert_identical

import dask_h5dist as h5d
from dask_h5dist.training import Samples, batches
from tests.layouts import FLAGS, group_dataset, large_static, root_dataset, store_grid, store_half_written

ORDER = h5d.permutation(6)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return store_grid(tmp_path_factory.mktemp("layouts") / "grid", groups=True).path


def test_to_a_store(grid, tmp_path):
    with pytest.warns(UserWarning, match="groups.*sea/monthly"):
        out = h5d.shuffle(grid, tmp_path / "out", partitions=2)
    expected = root_dataset().assign_coords(flags=("time", FLAGS)).isel(time=ORDER)
    assert_identical(h5d.open_dataset(out, flags=True), expected)


def test_to_shards(grid, tmp_path):
    out = h5d.shuffle(grid, tmp_path / "out", layout="shards", partitions=1, variables=["tas", "energy"])
    with h5py.File(out / "data-00000.h5") as file:
        np.testing.assert_array_equal(file["tas"], root_dataset().tas.T[ORDER])
        assert file["flags"][:].astype(str).tolist() == [FLAGS[row] for row in ORDER]


@pytest.mark.parametrize("times", [{}, {"calendar": "noleap"}, {"tz": "Europe/Berlin"}], ids=str)
def test_chosen_variables_keep_their_encoding_and_times(times, tmp_path):
    if "calendar" in times:
        pytest.importorskip("cftime")
    dataset = xr.Dataset(
        {"tas": ("time", np.arange(6) / 2 + 280), "rain": ("time", np.ones(6))},
        {"time": xr.date_range("2000", periods=6, **times), "station": ("time", np.arange(6))},
    )
    packing = {"dtype": "int16", "scale_factor": 0.5, "add_offset": 280.0, "_FillValue": -1}
    path = h5d.store(dataset, tmp_path / "in", encoding={"tas": packing}).path
    out = h5d.shuffle(path, tmp_path / "out", variables="tas")
    assert_identical(h5d.open_dataset(out), dataset.drop_vars(["rain", "station"]).isel(time=ORDER))
    with h5py.File(h5d.Store(out).master) as file:
        assert "station" not in file["tas"].attrs.get("coordinates", "")


def _squares(dims=("time", "x", "y"), **times):
    values = np.arange(8).reshape(2, 2, 2)
    return xr.Dataset(
        {"v": (dims, values), "n": ("time", [1, 2])}, {"time": xr.date_range("2000", periods=2, **times)}
    )


def test_stores_with_other_axes_or_times_are_refused(tmp_path):
    plain = h5d.store(_squares(), tmp_path / "a").path
    turned = h5d.store(_squares(("time", "y", "x")), tmp_path / "b").path
    zoned = h5d.store(_squares(tz="Asia/Tokyo"), tmp_path / "c").path
    for other, problem in ((turned, "axes in another order"), (zoned, "with a time zone")):
        with pytest.raises(h5d.ArgumentError, match=problem):
            h5d.shuffle([plain, other], tmp_path / "out")
    assert not (tmp_path / "out").exists()
    out = h5d.shuffle([plain, turned], tmp_path / "out", variables="n")
    assert h5d.read(out).tolist() == np.array([1, 2, 1, 2])[h5d.permutation(4)].tolist()


def test_a_group_becomes_the_root(grid, tmp_path):
    out = h5d.shuffle(grid, tmp_path / "out", variables="sea/monthly", partitions=1)
    assert_identical(h5d.open_dataset(out), group_dataset().isel(month=h5d.permutation(3)))
    with pytest.raises(h5d.ArgumentError, match="one group"):
        h5d.shuffle(grid, tmp_path / "mixed", variables=["energy", "sea/monthly/salt"])


def test_unwritten_rows_of_any_set_are_refused(tmp_path):
    with pytest.raises(h5d.UnwrittenError):
        h5d.shuffle(store_half_written(tmp_path / "half").path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_large_static_variables_keep_their_partitions(tmp_path):
    path = h5d.store(large_static(), tmp_path / "mesh").path
    out = h5d.shuffle(path, tmp_path / "out")
    min(out.glob("out_s1_*.h5")).unlink()
    found = h5d.open_dataset(h5d.shuffle(path, out))
    assert found.mesh.data.numblocks == (2, 2)
    assert_identical(found, large_static())


def test_replacing_the_output_keeps_one_older_version(tmp_path):
    path = h5d.store(np.arange(6), tmp_path / "in").path
    for seed in range(3):
        out = h5d.shuffle(path, tmp_path / "out", seed=seed, partitions=2, overwrite=True)
    assert (len(list(out.glob("out_*-*.h5"))), len(list(out.glob(".*.part")))) == (2, 2)


def test_samples_have_the_rows_first(grid):
    tas, salt = root_dataset().tas.values.T, group_dataset().salt.values
    with pytest.warns(UserWarning, match="sea/monthly"):
        samples = Samples(grid)
    np.testing.assert_array_equal(samples[[4, 1]]["tas"], tas[[4, 1]])
    for batch in batches(samples, 4):
        np.testing.assert_array_equal(batch["tas"], tas[batch["energy"] // 10])
    np.testing.assert_array_equal(Samples(grid, "sea/monthly")[2], salt[2])
    assert list(Samples(grid, ["sea/monthly"])[2]) == ["salt"]
    assert Samples(grid, ["sea/monthly/month"])[1] == {"sea/monthly/month": 8}


def test_samples_stay_with_their_version(tmp_path):
    store = h5d.store(np.zeros(4, int), tmp_path / "set", partition_size=2)
    store.tag("first")
    samples = pickle.loads(pickle.dumps(Samples(store.path)))
    store[1:3] = 1
    assert samples[:].tolist() == Samples(store.path, version="first")[:].tolist() == [0, 0, 0, 0]
    store.untag("first")
    store.vacuum()
    with pytest.raises(h5d.StaleError):
        list(batches(samples, 2))
