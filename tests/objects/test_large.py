import io

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr
from distributed import Client

from dask_h5dist import objects
from dask_h5dist.errors import DamagedError, UnsupportedError
from tests.objects.checks import assert_same, round_trip, snapshot

DATA = np.arange(6000.0).reshape(60, 100)
ARRAYS = {
    "numbers": DATA,
    "big-endian": DATA.astype(">i4"),
    "flags": DATA > 9,
    "times": np.arange(4).astype("M8[ms]"),
    "text": np.array(["é😀", "", "abc"]),
    "bytes": np.array([b"a", b"bc"]),
    "records": np.ones(3, [("t", "m8[s]"), ("name", "U2")]),
    "scalar": np.array(2.0),
    "empty": DATA[:0],
}


def never_compute(*args, **kwargs):
    raise AssertionError("loading computed a graph")


@pytest.mark.parametrize("case", ARRAYS)
def test_dask_arrays_and_lazy_loads(case, path):
    array = ARRAYS[case]
    objects.dump({"dask": da.from_array(array, chunks=25), "inner": [{"numpy": array}]}, path)
    with dask.config.set(scheduler=never_compute):
        eager, lazy = objects.load(path), objects.load(path, lazy=True)
    assert_same(eager["inner"][0]["numpy"], array)
    for loaded in (eager["dask"], lazy["dask"], lazy["inner"][0]["numpy"]):
        assert isinstance(loaded, da.Array)
        assert loaded.dtype == array.dtype
        assert_same(np.asarray(loaded), array)


def test_dask_member_is_compressed_standard_hdf5_and_outlives_its_handle(path):
    with h5py.File(path, "w") as file:
        objects.dump({"a%b": da.from_array(DATA, chunks=25)}, file.create_group("run"))
        assert file["run/a%b"].compression == "gzip"
        np.testing.assert_array_equal(file["run/a%b"], DATA)
        lazy = objects.load(file["run"])["a%b"]
    np.testing.assert_array_equal(lazy, DATA)


def test_loading_reads_no_data(path):
    objects.dump({"x": DATA}, path)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(0).byte_offset
    with open(path, "r+b") as raw:
        raw.seek(offset + 8)
        raw.write(b"damage")
    lazy = objects.load(path, lazy=True)["x"]
    with pytest.raises(DamagedError):
        lazy.compute()


def test_lazy_array_never_reads_a_later_dump(path):
    lazy = round_trip({"x": DATA}, path, lazy=True)["x"]
    objects.dump({"x": lazy + 1}, path)
    np.testing.assert_array_equal(objects.load(path)["x"], DATA + 1)
    with pytest.raises(DamagedError):
        lazy.compute()
    objects.dump({"x": -DATA}, path)
    with pytest.raises(DamagedError, match="replaced after it was loaded"):
        lazy[3].compute()


@pytest.mark.parametrize("observables", [(), ("x",)])
def test_dask_member_can_be_extended_and_selected(group, observables):
    objects.dump({"x": da.from_array(DATA[:50], chunks=25)}, group, observables=observables)
    objects.extend(group, {"x": DATA[50:]})
    for rows in ([59, 0, 0], slice(None, None, -7), []):
        loaded = objects.load(group, rows=rows)["x"]
        assert isinstance(loaded, da.Array)
        assert_same(loaded.compute(), DATA[rows])


def test_failing_graph_leaves_nothing(group):
    def fail(block):
        raise ZeroDivisionError

    before = snapshot(group)
    with pytest.raises(ZeroDivisionError):
        objects.dump({"a": 1, "x": da.ones(4, chunks=2).map_blocks(fail, meta=np.ones(0))}, group)
    assert snapshot(group) == before


def test_unsuitable_dask_arrays(path):
    array = da.arange(4, chunks=2)
    for bad, reason in ((array[array > 1], "shape is unknown"), (da.ma.masked_less(array, 1), "MaskedArray")):
        with pytest.raises(UnsupportedError, match=rf"obj\['x'\].*{reason}"):
            objects.dump({"x": bad}, path)


def test_file_in_memory():
    with h5py.File(io.BytesIO(), "w") as file:
        objects.dump(da.from_array(DATA, chunks=25), file)
        lazy = objects.load(file)
    np.testing.assert_array_equal(lazy, DATA)


def test_xarray_stays_lazy(path):
    array = xr.DataArray(DATA, {"t": np.arange(60)}, ["t", "x"])
    objects.dump([array.chunk(t=25), array], path)
    with dask.config.set(scheduler=never_compute):
        loaded = objects.load(path, lazy=True)
    for item in loaded:
        assert isinstance(item.data, da.Array)
        xr.testing.assert_identical(item.compute(), array)


def test_distributed_scheduler(path):
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    with Client(n_workers=1, threads_per_worker=2, processes=False, **options):
        loaded = round_trip({"x": da.from_array(DATA, chunks=25), "t": da.arange(3).astype("m8[s]")}, path)
        np.testing.assert_array_equal(loaded["x"], DATA)
        assert_same(loaded["t"].compute(), np.arange(3).astype("m8[s]"))
