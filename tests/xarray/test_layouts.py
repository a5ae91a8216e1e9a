"""Grids, sets of variables, groups and versions as xarray objects."""

import os

import numpy as np
import pytest
import xarray as xr
from xarray.testing import assert_identical

import dask_h5dist as h5d
from tests.layouts import FLAGS, group_dataset, large_static, root_dataset, store_grid, store_half_written


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    return store_grid(tmp_path_factory.mktemp("layouts") / "grid", groups=True).path


@pytest.fixture(scope="module", params=["store", "merged"])
def path(request, grid):
    if request.param == "store":
        return grid
    h5d.merge(grid, grid.with_name("merged.h5"))
    return grid.with_name("merged.h5")


def engine(path, **options):
    return xr.open_dataset(path, engine="h5dist", **options)


def test_one_block_per_partition_in_the_stored_order(path):
    for found in (h5d.open_dataset(path), engine(path, chunks={})):
        assert_identical(found, root_dataset())
        assert (found.tas.chunks, found.energy.chunks) == (((3, 3), (2, 2, 2)), ((4, 2),))
        assert found.tas.data.blocks[0, 0].compute().flags.c_contiguous


@pytest.mark.parametrize(("rows", "unwritten"), [([5, 2], "raise"), (2, "raise"), (slice(1, 5, 2), "drop")])
def test_selections_go_by_dimension(path, rows, unwritten):
    expected = root_dataset().assign_coords(flags=("time", FLAGS)).isel(time=rows, lat=slice(2, 5))
    options = {"rows": rows, "roi": np.s_[2:5], "flags": True, "unwritten": unwritten}
    assert_identical(h5d.open_dataset(path, **options), expected)


def test_groups_by_name(path):
    expected = group_dataset()
    assert_identical(h5d.open_dataset(path, "/sea/monthly"), expected)
    assert_identical(engine(path, group="sea/monthly"), expected)
    assert_identical(h5d.open_dataarray(path, "sea/monthly"), expected.salt)
    assert_identical(h5d.open_dataarray(path, "sea/monthly/month"), expected.month)
    found = h5d.open_dataarray(path, "sea/monthly/salt", ids="month", dim="m", flags=True)
    assert (found.m.values.tolist(), found.flags.values.tolist()) == ([7, 8, 9], ["OK"] * 3)
    with pytest.raises(h5d.UnknownNameError, match="sea/monthly"):
        h5d.open_dataset(path, "monthly")


def test_trees(path):
    expected = xr.DataTree.from_dict({"/": root_dataset(), "/sea/monthly": group_dataset()})
    assert_identical(xr.open_datatree(path, engine="h5dist"), expected)
    groups = xr.open_groups(path, engine="h5dist", group="sea", rows=[2], flags=True)
    assert (list(groups), groups["monthly"].month.values.tolist()) == ([".", "monthly"], [9])


def test_joins_go_along_the_rows_whatever_the_layout(grid, tmp_path):
    later = root_dataset().assign_coords(time=np.arange(6))
    h5d.store(later, tmp_path / "rows", dim="time")
    expected = xr.concat([root_dataset(), later, root_dataset()], "time", data_vars="minimal")
    expected = expected.assign_coords(flags=("time", FLAGS + ["OK"] * 6 + FLAGS))
    assert_identical(h5d.open_dataset([grid, tmp_path / "rows", grid], flags=True), expected)


def test_unwritten_rows_of_any_set_count(tmp_path):
    path = store_half_written(tmp_path / "half").path
    flags = h5d.open_dataset(path, "energy", flags=True).flags
    assert flags.values.tolist() == ["OK", "initialized", "OK", "OK"]
    found = h5d.open_dataset(path, unwritten="drop", rows=[3, 1, 0])
    assert (found.energy.values.tolist(), found.data.values.tolist()) == ([3, 0], [[1, 1, 2, 2]] * 2)


def test_changes_and_versions(tmp_path):
    store, expected = store_grid(tmp_path / "grid"), root_dataset()
    store.tag("first")
    added = (expected.tas.T + 1).to_dataset(name="warm")
    h5d.store(added, store.path, mode="a", partition_size="blocks")
    h5d.store(group_dataset(), store.path, group="sea")
    del store["energy"]
    store.update_attrs({"units": "degC"}, "tas")
    changed = expected.drop_vars("energy").assign(added).assign(tas=expected.tas.assign_attrs(units="degC"))
    assert_identical(h5d.open_dataset(store.path), changed)
    assert_identical(h5d.open_dataset(store.path, version="first"), expected)
    assert_identical(xr.open_datatree(store.path, engine="h5dist", version="first"), xr.DataTree(expected))


def test_large_static_variables_stay_lazy(tmp_path, decodes):
    path = h5d.store(large_static(), tmp_path / "mesh").path
    found = h5d.open_dataset(path)
    assert (found.mesh.chunks, decodes) == (((1, 1), (135_000, 135_000)), [])
    assert_identical(found, large_static())
    assert h5d.open_dataset([path, path]).sizes["time"] == 8


@pytest.mark.parametrize("source", [xr.Dataset(), xr.Dataset({"k": 1.5}), root_dataset().isel(time=slice(0))])
def test_scalars_and_empty_stores(tmp_path, source):
    h5d.store(source, tmp_path / "a", dim="time" if source.dims else None, partition_size="blocks")
    assert_identical(engine(tmp_path / "a"), source)
    assert_identical(h5d.open_dataset(h5d.convert(tmp_path / "a", tmp_path / "b").path), source)


def test_stats_do_not_grow_with_variables_or_partitions(tmp_path, monkeypatch):
    counts, stat = [], os.stat

    def counting(path, **options):
        counts[-1] += str(path).startswith(str(tmp_path))  # Imports and other threads call it too.
        return stat(path, **options)

    for size in (2, 8):
        path = h5d.store(
            {f"v{n}": np.arange(size) for n in range(size)}, tmp_path / f"s{size}", partition_size=1
        ).path
        counts.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(os, "stat", counting)
            h5d.open_dataset(path, rows=[0]), engine(path)
    assert counts[0] == counts[1] > 0


def test_ids_select_rows_on_any_axis(grid):
    found = h5d.select_ids(h5d.open_dataset(grid), [104, 101], dim="time")
    assert_identical(found, root_dataset().sel(time=[104, 101]))
    left, right = h5d.align_ids(h5d.open_dataarray(grid, "tas"), found.energy, join="inner", dim="time")
    assert_identical(left, root_dataset().tas.sel(time=right.time))
