"""We edit a merged file's indexes of chunks to put them first, so HDF5 must take them as its own."""

import h5py
import numpy as np

import dask_h5dist as h5d
from tests.support import assert_same


def test_the_index_comes_before_the_chunks_and_hdf5_can_change_it(tmp_path):
    values = np.random.default_rng(0).integers(0, 99, (5000, 6))
    h5d.store({"x": values, "y": (y := -values)}, tmp_path / "s", partition_size=1000, chunks=(1, 3))
    path = h5d.merge(tmp_path / "s", tmp_path / "a.h5", unlimited_dims=["sample", "dim_0"])
    with h5py.File(path, "r+") as file:
        first = min(file[name].id.get_chunk_info(0).byte_offset for name in "xy")
        assert path.read_bytes().rindex(b"TREE") < first
        file["x"][::7] = values[::7] = 10**12
        file["x"].resize((3001, 9))
        file["x"][:, 6:] = 1
        file["x"].resize((3001, 7))
    with h5py.File(path) as file:
        assert_same(file["x"][()], np.column_stack([values[:3001], np.ones(3001, int)]))
        assert_same(file["y"][()], y)
