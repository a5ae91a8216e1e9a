"""LZ4 and bitshuffle, against the plugins that detector software reads them with."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same, run_python

pytestmark = pytest.mark.usefixtures("in_tmp_path")
CODECS = {"lz4": hdf5plugin.LZ4_ID, "bitshuffle": hdf5plugin.BSHUF_ID}
COUNTS = np.random.default_rng(0).poisson(2, (12, 5003)).astype("u2")


def read_with_plugin(path, codec, name="data"):
    with h5py.File(path) as file:
        assert file[name].id.get_create_plist().get_filter_by_id(CODECS[codec])
        return file[name][...]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("dtype", ["u1", ">i4", "S3", "S100"])
def test_the_plugins_read_what_we_write(codec, dtype):
    noise = np.random.default_rng(0).integers(1, 256, 5003 * np.dtype(dtype).itemsize, "u1").view(dtype)
    values = np.stack([COUNTS[0].astype(dtype), noise]).astype(dtype)
    for cells in (7, 4096, 5003):
        part = values[:, : 3 * cells]
        path = h5d.to_hdf5(part, f"{cells}.h5", compression=codec, chunks=(1, cells))
        assert read_with_plugin(path, codec).tobytes() == h5d.read(path).tobytes() == part.tobytes()


@pytest.mark.parametrize("codec", CODECS)
def test_stores_merges_and_shuffles(codec):
    s = h5d.store(COUNTS, "run", compression=codec, partition_size=5)
    s[3] = COUNTS[3]
    assert sum(part.path.stat().st_size for part in s.partitions) < 0.7 * COUNTS.nbytes
    assert_same(read_with_plugin(s.partitions[0].path, codec), COUNTS[:5])
    assert_same(read_with_plugin(h5d.merge("run", "run.h5"), codec), COUNTS)
    assert not s.verify() and not h5d.Store("run.h5").verify()
    h5d.shuffle("run", "mixed", partitions=2, layout="store")
    assert sorted(map(bytes, h5d.read("mixed"))) == sorted(map(bytes, COUNTS))
    with pytest.raises(h5d.ArgumentError, match="netCDF has no"):
        h5d.merge("run", "run.nc", plain=True)


def test_writing_needs_no_plugin():
    np.save("counts.npy", COUNTS)
    run_python("""
        import h5py
        for codec in ("lz4", "bitshuffle"):
            h5d.copy(h5d.to_hdf5(np.load("counts.npy"), f"{codec}.h5", compression=codec), f"{codec}-2.h5")
        assert not h5py.h5z.filter_avail(32004) and not h5py.h5z.filter_avail(32008)
    """)
    for codec in CODECS:
        assert_same(read_with_plugin(f"{codec}.h5", codec), COUNTS)
        assert_same(read_with_plugin(f"{codec}-2.h5", codec), COUNTS)


@pytest.mark.parametrize(
    "filters",
    [hdf5plugin.LZ4(nbytes=1000), *(hdf5plugin.Bitshuffle(64, name) for name in ("lz4", "zstd", "none"))],
)
def test_a_region_keeps_to_the_parameters_of_its_dataset(filters):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("data", COUNTS.shape, "u2", chunks=(3, 5003), **filters)
    with h5py.File(h5d.to_hdf5(COUNTS, "in.h5", region=np.s_[:])) as file:
        assert_same(file["data"][...], COUNTS)
