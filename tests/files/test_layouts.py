"""Finding, listing, joining and converting stores with grids, sets of variables, groups and versions."""

import h5py
import numpy as np
import pytest
from xarray.testing import assert_identical

import dask_h5dist as h5d
from tests.layouts import (
    FLAGS,
    group_dataset,
    large_static,
    regions,
    root_dataset,
    store_grid,
    store_half_written,
)


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return store_grid(tmp_path_factory.mktemp("layouts") / "grid", groups=True)


def test_listing(grid):
    shapes = {entry.name: entry.shape for entry in h5d.list_datasets(grid.path)}
    assert (shapes["scale"], shapes["sea/monthly/salt"], shapes["sea/monthly/month"]) == ((), (3, 4), (3,))


def test_joins_are_on_the_rows_or_refused(grid):
    salt = group_dataset().salt.values
    joined = h5d.load([grid.path] * 2, "sea/monthly")
    assert joined.chunks == ((2, 1, 2, 1), (2, 2))
    np.testing.assert_array_equal(joined[1:, 1:], np.concatenate([salt, salt])[1:, 1:])
    with pytest.raises(h5d.ArgumentError, match="rows on axis 1"):
        h5d.load([grid.path] * 2, "tas")


def test_partitions_are_never_taken_for_loose_files(tmp_path):
    h5d.store(np.arange(2), tmp_path / "a_{}.h5")
    assert len(h5d.read(tmp_path)) == 2
    lost = h5d.store(np.ones((2, 4)), tmp_path / "b_{}.h5", group="g", partition_size=(1, 2)).master
    assert h5d.read(str(tmp_path / "b*_ALL.h5"), "g").shape == (2, 4)
    lost.unlink()
    for given in ("", "*_ALL.h5", "b_*.h5"):
        with pytest.raises(h5d.DamagedError, match="master"):
            h5d.load(str(tmp_path / given))


def test_a_grid_in_a_folder_of_another_name_is_whole(tmp_path):
    h5d.store(np.ones((2, 4)), tmp_path / "a_{}.h5", partition_size=(1, 2))
    assert h5d.read(tmp_path).shape == (2, 4)


def test_structured_has_the_rows_first(grid):
    root = h5d.structured.open(grid.path, names=["tas", "energy"]).compute()
    np.testing.assert_array_equal(root["tas"], root_dataset().tas.T)
    sea = h5d.structured.open(grid.path, "sea")
    assert sea["monthly"]["salt"].chunks == ((2, 1), (2, 2))
    assert sea["monthly"].attrs == {"n": 1}


@pytest.mark.parametrize("merged", [False, True])
def test_convert_keeps_grids_flags_and_groups(grid, tmp_path, merged):
    source = h5d.merge(grid.path, tmp_path / "merged.h5") if merged else grid.path
    copy = h5d.convert(source, tmp_path / "copy", compression="lzf")
    assert (regions(copy), copy.flags().tolist()) == (regions(grid), FLAGS)
    np.testing.assert_array_equal(copy["tas"], root_dataset().tas)
    assert_identical(h5d.open_dataset(copy.path), root_dataset())
    assert_identical(h5d.open_dataset(copy.path, "sea/monthly"), group_dataset())
    with pytest.raises(h5d.ExistsError):
        h5d.convert(source, copy.path)


def test_convert_joins_appends_and_replaces_groups(grid, tmp_path):
    copy = h5d.convert([grid.path] * 2, tmp_path / "copy", partition_size=12)
    h5d.convert(grid.path, copy.path, mode="append")
    h5d.convert(copy.path, copy.path, mode="w", partition_size=18)
    np.testing.assert_array_equal(copy["tas"], np.tile(root_dataset().tas, 3))
    assert (copy.flags().tolist(), len(h5d.read(copy.path, "sea/monthly"))) == (FLAGS * 3, 9)


def test_convert_appends_below_an_empty_group(grid, tmp_path):
    for mode in ("w-", "append"):
        h5d.convert(grid.path, tmp_path / "sea", "sea", mode=mode)
    assert len(h5d.read(tmp_path / "sea", "monthly")) == 6


def test_a_failed_convert_leaves_no_part_of_the_groups(grid, tmp_path):
    with pytest.raises(h5d.ArgumentError, match="sea/monthly"):
        h5d.convert(grid.path, tmp_path / "copy", compute=False)
    with pytest.raises(h5d.ArgumentError, match="chunks"):
        h5d.convert(grid.path, tmp_path / "copy", chunks={"tas": 1})
    assert list((tmp_path / "copy").iterdir()) == []
    assert len(h5d.convert(grid.path, tmp_path / "copy")) == 6


def test_convert_one_group_with_another_grid(grid, tmp_path):
    copy = h5d.convert(grid.path, tmp_path / "copy", "sea/monthly", partition_size={"depth": 1}, group="g")
    assert copy["salt"].chunks == ((2, 1), (1, 1, 1, 1))
    assert_identical(h5d.open_dataset(tmp_path / "copy", "g"), group_dataset())


def test_convert_adds_a_dataset_and_takes_a_version(tmp_path):
    store = h5d.store(np.arange(3), tmp_path / "run", dim="train")
    store.tag("first")
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("entry/energy", data=[4, 5, 6]).attrs["units"] = "eV"
    h5d.convert(tmp_path / "scan.h5", store.path, mode="a")
    found = h5d.open_dataset(store.path)
    assert (list(found), found.energy.dims, found.energy.units) == (["data", "energy"], ("train",), "eV")
    assert list(h5d.convert(store.path, tmp_path / "old", version="first").variables) == ["data"]


def test_unwritten_rows_of_any_set_are_never_missed(tmp_path):
    path = store_half_written(tmp_path / "half").path
    with pytest.raises(h5d.ArgumentError, match=r"Store\.flags"):
        h5d.read(path, "flags")
    with pytest.raises(h5d.UnwrittenError):
        h5d.convert(path, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()


def test_convert_reads_large_static_variables_in_tasks(tmp_path, decodes):
    job = h5d.convert(h5d.store(large_static(), tmp_path / "mesh").path, tmp_path / "copy", compute=False)
    assert decodes == []
    found = h5d.open_dataset(job.compute().path)
    assert found.mesh.data.numblocks == (2, 2)
    assert_identical(found, large_static())
