"""`to_netcdf`, with xarray's own as the oracle."""

import io
import os
import pickle
import tracemalloc

import dask
import dask.array as da
import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._draft.file import Draft
from dask_h5dist._netcdf.blocks import block_sizes

CUBE = np.random.default_rng(0).normal(280, 10, (7, 9, 11))
DIMS = ("time", "y", "x")
ENGINES = ["netcdf4", "h5netcdf"]


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(path):
    """All that HDF5 shows of a file."""

    def describe(node):
        # On other nodes than scales, netCDF-C leaves a stray dimension ID or none, by the order of its calls.
        ignored = {"REFERENCE_LIST"} if "CLASS" in node.attrs else {"_Netcdf4Dimid"}
        attrs = {
            name: (node.attrs.get_id(name).dtype, repr(node.attrs[name]))
            for name in node.attrs
            if name not in ignored
        }
        if not isinstance(node, h5py.Dataset):
            return attrs, list(node) if isinstance(node, h5py.Group) else None
        plist = node.id.get_create_plist()
        filters = [plist.get_filter(n) for n in range(plist.get_nfilters())]
        values = np.asarray(node[()])
        values = values.tolist() if values.dtype.hasobject else values.tobytes()
        return (
            attrs,
            node.dtype,
            node.shape,
            node.maxshape,
            node.chunks,
            filters,
            repr(node.fillvalue),
            values,
        )

    with h5py.File(path) as file:
        names = ["/"]
        file.visit(names.append)
        return {name: describe(file[name]) for name in names}


def assert_like_xarray(source, **options):
    with dask.config.set(scheduler="sync"):
        source.to_netcdf("theirs.nc", **options)
    source.h5dist.to_netcdf("ours.nc", **options)
    assert contents("ours.nc") == contents("theirs.nc")
    assert sorted(os.listdir()) == ["ours.nc", "theirs.nc"]


def cube(**encoding):
    return xr.Variable(DIMS, da.from_array(CUBE, chunks=(4, 5, 11)), {"units": "K"}, encoding)


@pytest.mark.parametrize("engine", ENGINES)
def test_same_file(engine):
    days = xr.date_range("2000-01-01", periods=7, calendar="360_day", use_cftime=True)
    dataset = xr.Dataset(
        {
            "plain": cube(),
            "fixed": cube().isel(time=0).chunk(x=4),
            "packed": cube(dtype="i2", scale_factor=0.01, add_offset=280.0, _FillValue=-1, zlib=True),
            "checked": cube(zlib=True, complevel=1, shuffle=True, fletcher32=True, chunksizes=(2, 4, 5)),
            "small": cube(zlib=True, complevel=9, shuffle=True, fletcher32=True, chunksizes=(5, 9, 3)),
            "rounded": cube(least_significant_digit=1),
            "swapped": cube().astype(">f4"),
            "mask": cube() > 280,
            "scalar": cube().mean(),
            "x": ("y", da.arange(9, chunks=4)),
            "text": ("n", da.from_array(np.array(["é", "", "ab"]), 2)),
            "gaps": ("n", np.array(["a", None, "c"], object)),
            "chars": ("n", da.from_array(np.array([b"a\0b", b"", b"\0c"]), 2)),
            "dates": ("time", da.from_array(np.array(days), 4)),
            "empty": ("none", da.zeros(0)),
            "in_memory": (("a", "b"), np.arange(40_000.0).reshape(200, 200).T),
        },
        {"time": days, "height": 2.0},
        {"title": "all kinds"},
    )
    assert_like_xarray(dataset, engine=engine, unlimited_dims=["time"])


def test_only_scalars_only_coordinates_and_arrays():
    array = xr.DataArray(da.arange(3), {"x": [1, 2, 3]}, "x")
    for source in (xr.Dataset({"n": 1}), xr.Dataset(coords={"x": [1, 2]}), array, array.rename("x")):
        assert_like_xarray(source)


def test_tree_on_a_cluster(client):
    tree = xr.DataTree.from_dict(
        {
            "/": xr.Dataset({"plain": cube()}, {"x": np.arange(11)}),
            "a/b": xr.Dataset({"v": cube(), "text": ("n", da.from_array(np.array(["a", "b"]), 1))}),
        }
    )
    assert_like_xarray(tree, encoding={"/a/b": {"v": {"zlib": True, "chunksizes": (3, 3, 3)}}})


@pytest.mark.parametrize("engine", ENGINES)
def test_adding_and_overwriting(engine):
    first = xr.Dataset({"a": cube(zlib=True), "b": cube()})
    assert_like_xarray(first, engine=engine)
    os.chmod("ours.nc", 0o640)
    assert_like_xarray(first.copy(data={"a": first.a.data * 2, "b": -first.b.data}), engine=engine, mode="a")
    assert_like_xarray(first, engine=engine, mode="a", group="g/h")
    assert os.stat("ours.nc").st_mode & 0o777 == 0o640


def test_a_group_inherits_an_unlimited_dimension():
    dataset = xr.Dataset({"v": (("time", "x"), np.arange(40_000.0).reshape(4, -1))})
    tree = xr.DataTree.from_dict({"/": dataset, "a": dataset})
    assert_like_xarray(tree, unlimited_dims={"/": ["time"]}, encoding={"/": {"v": {"zlib": True}}})


def test_large_contiguous_variable_beside_others():
    large = da.arange(600_000, chunks=250_000).reshape(600, 1000)
    assert_like_xarray(xr.Dataset({"a": (("p", "q"), large / 2), "b": (("q", "p"), large.T), "c": cube()}))


def test_a_grown_dimension_shows_fill_values():
    h5d.to_netcdf(xr.Dataset({"v": cube(chunksizes=(5, 9, 11))}), "a.nc", unlimited_dims="time")
    with netCDF4.Dataset("a.nc", "a") as file:
        file["v"][9] = 1
        assert file["v"][7:9].mask.all()


@pytest.mark.parametrize("codec", ["gzip", "zstd", "lzf"])
def test_compression_is_for_variables_that_name_none(codec):
    dataset = xr.Dataset(
        {"a": cube(zlib=False, contiguous=True), "b": cube(zlib=True, complevel=6), "c": cube(), "d": 1}
    ).assign(text=("n", ["a"]))
    h5d.to_netcdf(dataset, "a.nc", compression=codec, encoding={"c": {"zlib": False}})
    assert xr.load_dataset("a.nc", engine="h5netcdf" if codec == "lzf" else "netcdf4").identical(dataset)
    with h5py.File("a.nc") as file:
        properties = file["a"].id.get_create_plist()
        filters = tuple(properties.get_filter(n)[0] for n in range(properties.get_nfilters()))
        assert filters == {"gzip": (2, 1), "zstd": (32015,), "lzf": (2, 32000)}[codec]
        assert file["b"].compression_opts == 6 and file["c"].chunks is None


def test_high_levels_are_smaller():
    values = (280 + np.random.default_rng(0).normal(0, 0.001, (512, 256)).cumsum(0).cumsum(1)).round(2)
    array, sizes = xr.DataArray(values.astype("f4"), name="v"), []
    for level in (1, 4, 9):
        sizes.append(len(h5d.to_netcdf(array, encoding={"v": {"zlib": True, "complevel": level}})))
    assert sizes[0] > sizes[1] > sizes[2]


def test_categorical_and_nullable_types():
    columns = {
        "kind": pd.Categorical(["a", None, "b"]),
        "size": pd.Categorical([5, 7, 5]),
        "count": pd.array([2**60 + 1, None, -(2**63)], "Int64"),
        "share": pd.array([0.5, None, 1], "Float32"),
        "good": pd.array([True, None, False], "boolean"),
        "coded": pd.array([1, None, 2], "UInt8"),
    }
    dataset = pd.DataFrame(columns, pd.CategoricalIndex(["x", "y", "z"], name="row")).to_xarray()
    h5d.to_netcdf(dataset, "a.nc", encoding={"coded": {"dtype": "i2", "_FillValue": -9}})
    with netCDF4.Dataset("a.nc") as file:
        assert file["coded"].dtype == "i2" and file["share"].dtype == "f4"
        assert {name: variable[:].tolist() for name, variable in file.variables.items()} == {
            "row": ["x", "y", "z"],
            "kind": ["a", "", "b"],
            "size": [5, 7, 5],
            "count": [2**60 + 1, None, -(2**63)],
            "share": [0.5, None, 1],
            "good": [1, None, 0],
            "coded": [1, None, 2],
        }


@pytest.mark.parametrize("mode", ["w", "a"])
def test_a_failure_leaves_the_old_file(mode):
    before = h5d.to_netcdf(xr.Dataset({"v": cube()}), "a.nc").read_bytes()
    broken = da.ones(4, chunks=2).map_blocks(lambda block: 1 / 0, dtype=float)
    with pytest.raises(ZeroDivisionError):
        h5d.to_netcdf(xr.Dataset({"v": cube() + 1, "w": ("n", broken)}), "a.nc", mode)
    assert (
        os.listdir() == ["a.nc"] and h5d.to_netcdf(xr.Dataset(), "b.nc").with_stem("a").read_bytes() == before
    )


def test_lazy_writes_share_work_and_never_lose_an_update():
    calls = []
    shared = da.ones(4, chunks=2).map_blocks(lambda block: calls.append(1) or block, meta=np.empty(0))
    dataset = xr.Dataset({"v": ("n", shared)})
    lazy = [h5d.to_netcdf(dataset, name, compression="gzip", compute=False) for name in ("a.nc", "b.nc")]
    late = h5d.to_netcdf(dataset, "a.nc", "a", group="g", compute=False)
    assert not calls and not os.path.exists("a.nc")
    assert all(xr.load_dataset(path).v.sum() == 4 for path in dask.compute(*lazy)) and len(calls) == 2
    with pytest.raises(h5d.ConflictError, match="changed"):
        late.compute()
    assert sorted(os.listdir()) == ["a.nc", "b.nc"]


def test_steps_may_run_twice(monkeypatch):
    def twice(step):
        return lambda *arguments: [step(*arguments), step(*arguments)][1]

    for name in ("write_block", "lay_out", "copy"):
        monkeypatch.setattr(Draft, name, twice(getattr(Draft, name)))
    assert_like_xarray(xr.Dataset({"a": cube(zlib=True), "b": cube(), "c": cube(least_significant_digit=1)}))


@pytest.mark.parametrize("encoding", [{}, {"zlib": True, "complevel": 1, "chunksizes": (1, 256, 256)}])
def test_a_task_holds_at_most_three_blocks(encoding):
    values = da.random.default_rng(0).random((64, 256, 256), chunks=(16, 256, 256))
    h5d.to_netcdf(xr.Dataset({"v": cube(zlib=True)}), "imports.nc")
    tracemalloc.start()
    try:
        h5d.to_netcdf(xr.Dataset({"v": (DIMS, values)}), "a.nc", encoding={"v": encoding}, scheduler="sync")
        assert tracemalloc.get_traced_memory()[1] <= 3 * values.blocks[0].nbytes
    finally:
        tracemalloc.stop()


def test_long_chunks_do_not_make_large_blocks():
    sizes = block_sizes(da.zeros((512, 512, 512), chunks=(32, 512, 512)), (171, 171, 171))
    assert np.prod([max(axis) for axis in sizes]) <= 1.25 * 32 * 512 * 512
    assert all(size % 171 == 0 for axis in sizes for size in axis[:-1])


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "r+"},
        {"engine": "scipy"},
        {"format": "NETCDF3_64BIT"},
        {"compression": "rar"},
        {"compression": "lzf", "engine": "netcdf4"},
        {"encoding": {"absent": {}}},
        {"encoding": {"v": {"unknown": 1}}},
        {"unlimited_dims": "absent"},
        {"group": 3},
    ],
    ids=str,
)
def test_bad_options_write_nothing(options):
    with pytest.raises(ValueError):
        h5d.to_netcdf(xr.Dataset({"v": cube()}), "a.nc", **options)
    assert not os.listdir()


def test_a_store_is_left_alone():
    store = h5d.store(np.arange(3), "run")
    with pytest.raises(h5d.ExistsError):
        h5d.to_netcdf(xr.Dataset(), "run")
    with pytest.raises(h5d.ArgumentError, match="belongs to a store"):
        h5d.to_netcdf(xr.Dataset(), store.partitions[0].path, "a")


def test_file_objects_and_bytes():
    dataset, stream = xr.Dataset({"v": cube(zlib=True)}), io.BytesIO()
    h5d.to_netcdf(dataset, stream)
    h5d.to_netcdf(dataset, stream, "a", group="g")
    for source in (stream, stream.getvalue()):
        with xr.open_datatree(source, engine="h5dist") as tree:
            assert tree.to_dataset().identical(dataset) and tree["g"].to_dataset().identical(dataset)
    with pytest.raises(h5d.ArgumentError, match="rows= needs a path"):
        xr.open_dataset(stream, engine="h5dist", rows=[0])


@pytest.mark.parametrize("phony_dims", ["sort", "access"])
def test_phony_dims(phony_dims):
    with h5py.File("a.h5", "w") as file:
        for size, name in enumerate(["v", "a/v", "a/c/v", "b/v"], 1):
            file[name] = np.zeros((size, size))
    options = {"group": "b", "phony_dims": phony_dims}
    ours, theirs = (xr.load_dataset("a.h5", engine=engine, **options) for engine in ("h5dist", "h5netcdf"))
    assert ours.identical(theirs)
    assert "b" in pickle.loads(pickle.dumps(xr.open_datatree("a.h5", engine="h5dist", phony_dims=phony_dims)))


def test_engine_follows_netcdf_in_details():
    kind = np.dtype("u1", metadata={"enum": {"clear": 0, "grey": 1}, "enum_name": "cover"})
    time = ("time", [0], {"units": "days since 2000-01-01", "bounds": "edges"})
    source = xr.Dataset({None: 1, "edges": (("time", "n"), [[0, 1]]), "sky": ("n", [0, 1])}, {"time": time})
    source.to_netcdf("a.nc", encoding={"sky": {"dtype": kind}})
    ours, theirs = (xr.load_dataset("a.nc", engine=e, drop_variables="time") for e in ("h5dist", "h5netcdf"))
    assert ours.identical(theirs) and ours.sky.encoding["dtype"].metadata == kind.metadata
    for opener in (xr.open_dataset, xr.open_datatree):
        with pytest.raises(OSError, match="group not found") as caught:
            opener("a.nc", engine="h5dist", group="absent")
        assert isinstance(caught.value, h5d.UnknownNameError)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ({"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}, {}, "is packed in the file"),
        ({"dtype": "i2", "_FillValue": -1}, {}, "would change as int16"),
        ({"_FillValue": -1.0}, {"_FillValue": -2.0}, "another _FillValue"),
    ],
)
def test_overwriting_refuses_what_would_read_back_as_other_values(engine, old, new, message):
    first, later = (xr.Dataset({"v": ("t", values)}) for values in ([1.0, 2.0], [3.0, np.nan]))
    h5d.to_netcdf(first, "a.nc", engine=engine, encoding={"v": old})
    for source in (later, later.chunk(t=1)):
        with pytest.raises(h5d.H5DistError, match=message):
            h5d.to_netcdf(source, "a.nc", "a", engine=engine, encoding={"v": new})
    assert xr.load_dataset("a.nc").identical(first)
    h5d.to_netcdf(later.chunk(t=1), "a.nc", "a", engine=engine, encoding={"v": old})
    assert xr.load_dataset("a.nc").identical(later)


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_overwriting_matches_axes_by_name(engine):
    ds = xr.Dataset({"v": (("y", "x"), np.arange(4.0).reshape(2, 2))})
    h5d.to_netcdf(ds * 0, "a.nc", engine=engine)
    h5d.to_netcdf(ds.transpose().chunk(x=1), "a.nc", "a", engine=engine)
    assert xr.load_dataset("a.nc").identical(ds)
