import warnings

import dask.array as da
import pytest
import xarray as xr

import dask_h5dist as h5d

COLUMNS = da.zeros((10_000, 10_000), chunks=(-1, 100))


@pytest.mark.parametrize("source", [COLUMNS, {"x": COLUMNS}, xr.DataArray(COLUMNS, name="x")])
def test_partition_far_larger_than_a_block_warns(tmp_path, source):
    options = {"dim": "dim_0"} if isinstance(source, xr.DataArray) else {}
    with pytest.warns(UserWarning, match="100 times a block.*partition_size=") as seen:
        h5d.store(source, tmp_path / "s", compute=False, **options)
    assert seen[0].filename == __file__


@pytest.mark.parametrize(
    ("source", "size"), [(COLUMNS[:100], None), (COLUMNS, 1000), (COLUMNS.rechunk((-1, 5000)), None)]
)
def test_small_partitions_and_few_blocks_do_not_warn(tmp_path, source, size):
    with warnings.catch_warnings(action="error"):
        h5d.store(source, tmp_path / "s", partition_size=size, compute=False)
