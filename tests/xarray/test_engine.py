"""`engine="h5dist"`."""

import inspect
import os
import pickle

import h5netcdf
import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._xarray.backend import H5DistBackend
from dask_h5dist._xarray.options import Options
from tests.support import skip_before


@pytest.fixture(scope="module")
def netcdf(tmp_path_factory):
    path = tmp_path_factory.mktemp("netcdf") / "all.nc"
    with netCDF4.Dataset(path, "w") as file:
        for name, size in (("time", None), ("x", 3), ("letter", 4), ("station", 2), ("more", None)):
            file.createDimension(name, size)
        file.setncatts({"title": "tëst", "empty": "", "one": [1], "words": ["a", "bc"], "letter": "x"})
        time = file.createVariable("time", "f8", ("time",))
        time[:3], time.units, time.calendar = [0, 1, 2], "days since 2000-01-01", "standard"
        packed = file.createVariable(
            "packed", "i2", ("time", "x"), zlib=True, fill_value=-1, chunksizes=(2, 2)
        )
        packed[:3] = [[1, 2, -1]] * 3
        packed.setncatts({"scale_factor": 0.5, "add_offset": 1.0, "coordinates": "height"})
        file.createVariable("short", "f4", ("time",), fill_value=-9)[:1] = 5
        file.createVariable("ragged", "i4", ("x", "more"))[:, :2] = 7
        file.createVariable("longer", "i4", ("more",))[:4] = 1
        file.createVariable("never", "u1", ("time", "x"))
        file.createVariable("height", ">f4", ("x",), endian="big")[:] = [1, 2, 3]
        file.createVariable("x", "i4", ("station",))[:] = [8, 9]
        file.createVariable("station", "S1", ("station", "letter"))[:] = [list("abcd"), list("efgh")]
        file.createVariable("text", str, ("x",))[:] = np.array(["a", "", "über"], object)
        file.createVariable("scalar", "f8")[...] = 2.5
        file.createVariable("cloud", file.createEnumType("u1", "sky", {"no": 0, "yes": 1}), ("x",))[:] = 1
        inner = file.createGroup("a/b")
        inner.createDimension("y", 2)
        inner.createVariable("v", "f4", ("x", "y"))[:] = np.arange(6).reshape(3, 2)
    return path


def assert_like_h5netcdf(path, **options):
    with xr.open_dataset(path, engine="h5netcdf", phony_dims="access", **options) as expected:
        found = xr.open_dataset(path, engine="h5dist", **options)
        assert list(found.variables) == list(expected.variables)
        for name, variable in expected.variables.items():
            assert (found[name].dtype, found[name].chunks) == (variable.dtype, variable.chunks)
            encoding = dict(variable.encoding)
            if "shuffle" in encoding:
                encoding.setdefault("zlib", False)  # Older xarray leaves out a false one.
            for key in ("dtype", "chunksizes", "preferred_chunks", "zlib", "complevel", "shuffle", "units"):
                assert found[name].encoding.get(key) == encoding.get(key)
        xr.testing.assert_identical(found, expected)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"decode_cf": False},
        {"chunks": {}},
        {"group": "a/b"},
        {"drop_variables": "packed", "decode_times": False},
    ],
    ids=str,
)
def test_netcdf_as_h5netcdf_reads_it(options, netcdf):
    assert_like_h5netcdf(netcdf, **options)


def test_groups(netcdf, tmp_path):
    with h5py.File(tmp_path / "plain.h5", "w") as file:
        file["square"], file["g/row"], file["g/h/cube"], file["k/row"] = (
            np.eye(2),
            [1, 2, 3],
            np.ones((2, 3, 2)),
            [1],
        )
    for path, group in ((netcdf, None), (netcdf, "a"), (tmp_path / "plain.h5", None)):
        if group:
            skip_before("xarray", "2026.9", "cannot open a group as a tree with h5netcdf")
        with xr.open_datatree(path, engine="h5netcdf", phony_dims="access", group=group) as expected:
            xr.testing.assert_identical(xr.open_datatree(path, engine="h5dist", group=group), expected)
    h5d.store({"top": np.arange(2), "a": {"b": np.ones(2)}}, tmp_path / "store", ids=[5, 6])
    assert float(xr.open_datatree(tmp_path / "store", engine="h5dist")["a/b"].sel(sample=6)) == 1


@pytest.mark.filterwarnings("ignore")
def test_the_corpus(corpus):
    paths = sorted(corpus.glob("*/*.nc*"))
    assert paths
    for path in paths:
        assert_like_h5netcdf(path, decode_times="coads" not in path.name)  # Its times start in the year 0.


def test_indexing_decodes_only_what_is_asked_for(tmp_path, decodes):
    values = np.arange(8 * 6, dtype="i2").reshape(8, 6)
    with h5netcdf.File(tmp_path / "a.nc", "w") as file:
        file.dimensions = {"t": 8, "x": 6}
        variable = file.create_variable("v", ("t", "x"), data=values, chunks=(2, 2), compression="gzip")
        variable.attrs["scale_factor"] = 2.0
    found = pickle.loads(pickle.dumps(xr.open_dataarray(tmp_path / "a.nc", engine="h5dist")))
    assert not decodes
    assert (found[::-1][[0, 7], [5, 0, 5]].values == 2 * values[np.ix_([7, 0], [5, 0, 5])]).all()
    assert len(decodes) == 4


def test_indexing_a_transposed_variable(run, tmp_path):
    source = run.image.transpose("y", "trainId", "x").compute()
    h5d.store(source, tmp_path / "a", dim="trainId", partition_size=4)
    found = xr.open_dataarray(tmp_path / "a", engine="h5dist", cache=False)
    points = xr.DataArray([2, 0], dims="point")
    for key in ((1,), (slice(None), 4), ([2, 0], [5, 1], -1), (points, points), (0, 0, 0), (slice(0),)):
        xr.testing.assert_identical(found[key], source[key])
    assert type((found + 1).variable) is type(found.load().variable) is xr.Variable
    assert xr.open_dataarray(tmp_path / "a", engine="h5dist", chunks={}).chunks == ((3,), (4, 2), (3,))


@pytest.mark.parametrize("name", ["run", "run/run_ALL.h5", "run/run_{}.h5"])
def test_a_rewritten_store_never_yields_old_values(name, tmp_path):
    if "{}" in name:
        skip_before("xarray", "2026.9", "takes chunks= only for a path that exists")

    def current():
        for path in (store.master, store.master.parent):
            os.utime(path, (0, 0))  # As on a file system whose clock is too coarse to show the change.
        return xr.open_dataarray(tmp_path / name, engine="h5dist", chunks={})

    store = h5d.store(np.zeros(4), tmp_path / "run", partition_size=2)
    old = current().persist()
    assert current().data.name == old.data.name
    store[2:] = 1
    edited = current().persist()
    assert (edited - old).values.tolist() == [0, 0, 1, 1]
    h5d.store(np.full(4, 5.0), tmp_path / "run", partition_size=2, mode="w")
    assert (current() - edited).values.tolist() == [5, 5, 4, 4]


@pytest.mark.parametrize("function", [h5d.open_dataset, h5d.open_dataarray, H5DistBackend.open_dataset])
def test_no_option_is_ignored(function):
    """`Options.from_arguments` picks arguments by name, so each is a field or is used by the function."""
    body = inspect.getsource(function).rpartition('"""')[2]
    unused = {name for name in inspect.signature(function).parameters if name not in body}
    assert unused - {"self"} <= Options.__dataclass_fields__.keys()


def test_on_a_cluster(client, run, tmp_path):
    run.h5dist.store(tmp_path / "a")
    for found in (
        h5d.open_dataset(tmp_path / "a"),
        xr.open_dataset(tmp_path / "a", engine="h5dist", chunks={}),
    ):
        xr.testing.assert_identical(found.compute(), run.compute(scheduler="sync"))


def test_the_folder_of_a_store_needs_no_engine(run, tmp_path):
    h5d.store(run, tmp_path / "run")
    xr.testing.assert_identical(xr.open_dataset(f"{tmp_path}/run/"), run)
    renamed = (tmp_path / "run").rename(tmp_path / "run.zarr")
    xr.testing.assert_identical(xr.open_datatree(renamed).to_dataset(), run)
    os.truncate(renamed / "run_ALL.h5", 100)
    with pytest.raises(h5d.DamagedError):
        xr.open_dataset(renamed)


def test_nothing_else_is_claimed(netcdf, tmp_path):
    (tmp_path / "empty").mkdir()
    with h5py.File(tmp_path / "scans_ALL.h5", "w") as file:
        file["data"] = [1]
    others = [tmp_path, tmp_path / "empty", tmp_path / "absent", netcdf, "", "x" * 5000, b"\x89HDF\0", 3]
    assert not any(map(H5DistBackend().guess_can_open, others))
