import pickle
import shutil

import dask
import dask.array as da
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same, run_python

X = np.arange(800.0).reshape(100, 8)


@pytest.fixture
def spawned(scheduler):
    """Dask's default way to start processes, which `scheduler` replaces with a quicker one."""
    with dask.config.set({"multiprocessing.context": "spawn"}):
        yield


def test_main_job_on_every_scheduler(tmp_path, scheduler, spawned, capfd):
    options = {"scheduler": scheduler, "progress": True}
    s = h5d.store(da.from_array(X, chunks=(10, 8)), tmp_path / "run", ids=np.arange(100) * 2, **options)
    assert "100%" in capfd.readouterr().err
    assert [p.path.name for p in s.partitions[:2]] == ["run_0000-0010.h5", "run_0010-0020.h5"]
    assert len(list(s.path.iterdir())) == 11
    assert_same(h5d.load(s.path).compute(scheduler=scheduler), X)
    merged = h5d.merge(s.path, tmp_path / "run.h5", **options)
    assert "100%" in capfd.readouterr().err
    for path in (s.master, merged):
        with h5py.File(path) as file:
            assert_same(file["data"][:], X)
            assert_same(file["sample"][:], np.arange(100) * 2)
            assert set(file["flags"].asstr()[:]) == {"OK"}


RECORD = np.dtype(
    [("t", "M8[ms]"), ("name", "U3"), ("in", [("d", ">m8[s]"), ("u", ">U2", (2,))]), ("x", "f4")]
)
TYPED = {
    **{
        order + code: np.arange(14).astype(order + code)
        for code in ("i2", "i8", "u4", "u8", "f2", "f4", "f8", "c8", "c16")
        for order in "<>"
    },
    **{code: np.arange(14).astype(code) for code in ("i1", "u1", "?", "g", "G", "S5", "U4", ">U4")},
    **{code: np.array([*range(13), "NaT"], code) for code in ("M8[ns]", ">M8[D]", "M8[M]", "m8[10us]")},
    "nul-bytes": np.array([b"a\0b", b"\xff"] * 7),
    "unicode": np.array(["ünï€😀", ""] * 7),
    "object": np.array(["ünï", "", "x" * 5000, "b"] * 3 + ["c", "d"], object),
    "object-bytes": np.array([b"\xff", b""] * 7, object),
    "variable-width": np.array(["é", "long" * 9] * 7, "T"),
    "record": np.array([(n, "é😀ü", ("NaT", ["€", "ab"]), n) for n in range(14)], RECORD),
    "aligned": np.array([(n, n) for n in range(14)], np.dtype("u1,f8", align=True)),
    "looks-complex": np.array([(n, -n) for n in range(14)], [("r", "f4"), ("i", "f4")]),
}


@pytest.mark.parametrize("name", TYPED)
def test_types_come_back(tmp_path, name):
    values = TYPED[name].reshape(7, 2)
    s = h5d.store(da.from_array(values, chunks=(3, 2)), tmp_path / "s", ids=values[:, 0], chunks=2)
    for path in (s.path, h5d.merge(s.path, tmp_path / "m.h5")):
        assert_same(h5d.read(path), values)
        assert_same(h5d.load(path).compute(), values)
        assert_same(h5d.read(path, rows=[5, 0], roi=1), values[[5, 0], 1])
        assert_same(h5d.Store(path).ids, values[:, 0])
        assert h5d.Store(path).verify() == []


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        np.array(["a", {}], object),
        np.array(["a", b"b"], object),
        np.ma.masked_equal([1, 2], 2),
        np.zeros(2, [("a", "O")]),
        np.zeros(2, "V4"),
        np.zeros(2, [(f"f{n}", "f4") for n in range(2000)]),
        np.array(["a", None], np.dtypes.StringDType(na_object=None)),
    ],
)
def test_other_types_are_refused_before_any_file(tmp_path, values, lazy):
    with pytest.raises(h5d.UnsupportedError):
        h5d.store(da.from_array(values, chunks=1) if lazy else values, tmp_path / "s")
    assert not list(tmp_path.iterdir())


def test_text_is_never_cut(tmp_path):
    with pytest.raises(h5d.UnsupportedError, match="NUL"):
        h5d.store(np.array(["a\0b"]), tmp_path / "a")
    lying = da.from_delayed(dask.delayed(np.array)(["longer"]), (1,), "U2")
    with pytest.raises(h5d.UnsupportedError, match="longer"):
        h5d.store(lying, tmp_path / "b")


def test_masked_array_without_masked_cells(tmp_path):
    assert_same(h5d.store(np.ma.array([1, 2], mask=False), tmp_path / "s")[:], np.array([1, 2]))


@pytest.mark.parametrize("compression", ["gzip", "zstd", "lzf", None])
def test_codecs_are_standard(tmp_path, compression):
    pytest.importorskip("hdf5plugin")
    noise = np.random.default_rng(0).standard_normal((5, 300, 400), "f4")
    source = {"noise": noise, "random": noise.view("u1")[..., ::4], "flat": np.ones((5, 3), "i2")}
    s = h5d.store(source, tmp_path / "s", compression=compression, partition_size=2)
    for path in (s.master, h5d.merge(s.path, tmp_path / "m.h5")):
        with h5py.File(path) as file:
            for name, values in source.items():
                assert_same(file[name][:], values)
                assert_same(h5d.read(path, name), values)


@pytest.mark.parametrize("chunks", [((3, 0, 5), (4,)), ((1, 7), (1, 3)), ((0, 8, 0), (2, 2))])
def test_uneven_empty_and_split_blocks(tmp_path, chunks):
    values = np.arange(32).reshape(8, 4)
    s = h5d.store(da.from_array(values, chunks=chunks), tmp_path / "s")
    assert h5d.load(s.path).chunks == (tuple(filter(None, chunks[0])), (4,))
    assert_same(h5d.read(h5d.merge(s.path)), values)


@pytest.mark.parametrize("shape", [(0,), (0, 3), (4, 0)])
def test_empty_arrays(tmp_path, shape):
    s = h5d.store(da.zeros(shape), tmp_path / "s", ids=np.arange(shape[0]))
    assert h5d.load(s.path).compute().shape == h5d.read(h5d.merge(s.path)).shape == shape
    assert len(s.flags()) == len(s.ids) == shape[0]


def test_wrong_block_is_named(tmp_path):
    x = da.ones((6, 2), chunks=(2, 2)).map_blocks(lambda b, block_id: b[: 1 + (block_id[0] != 1)], meta=X[:0])
    with pytest.raises(h5d.ArgumentError, match=r"Block 1 .*\(1, 2\).*\(2, 2\)"):
        h5d.store(x, tmp_path / "s")


def test_shared_upstream_runs_once_and_flags_is_a_fine_name(tmp_path):
    calls = []
    x = da.from_array(X, chunks=(25, 8)).map_blocks(lambda b: calls.append(1) or b, meta=X[:0])
    s = h5d.store({"flags": x + 1, "g": {"sum": x.sum(1)}, "n": X[:, 0]}, tmp_path / "s")
    assert len(calls) == 4
    assert list(s.variables) == ["flags", "g/sum", "n"]
    for path in (s.path, h5d.merge(s.path, tmp_path / "m.h5")):
        assert_same(h5d.read(path, "flags"), X + 1)
        assert_same(h5d.read(path, "g/sum"), X.sum(1))
        assert set(h5d.Store(path).flags()) == {"OK"}
    with pytest.raises(h5d.ArgumentError, match="g/sum"):
        h5d.load(s.path)


def test_lazy_stores_share_work_and_fuse(tmp_path):
    calls = []
    x = da.ones(8, chunks=2).map_blocks(lambda b: calls.append(1) or b, meta=np.empty(0))
    lazy = [h5d.store(x + n, tmp_path / str(n), compute=False) for n in range(2)]
    assert not calls
    assert [float(s[0]) for s in dask.compute(*lazy)] == [1, 2]
    assert len(calls) == 4
    (copy,) = dask.optimize(h5d.store(h5d.load(tmp_path / "0") + 1, tmp_path / "copy", compute=False))
    assert len(copy.dask) == 4 + 1


def test_attributes_keep_their_types(tmp_path):
    attrs = {"s": "é", "i": 3, "big": 2**63 + 1, "f": 0.5, "t": True, "b": b"x", "c": 1j, "n": np.float32(2)}
    attrs |= {"list": [1, 2], "words": ("a", "é"), "long": "x" * 100_000, "array": np.arange(9e4)}
    s = h5d.store(X, tmp_path / "s", attrs=attrs)
    for found in (s.attrs, h5d.Store(h5d.merge(s.path)).attrs):
        assert [(name, type(v)) for name, v in found.items()] == [
            (name, type(v)) for name, v in attrs.items()
        ]
        np.testing.assert_equal(found, attrs)


def test_ids_stay_exact(tmp_path):
    ids = [10, 11, 0, 999999, 12, 12, 9, 2**63 + 1]
    assert h5d.store(np.arange(8), tmp_path / "s", ids=ids, partition_size=3).ids.tolist() == ids


@pytest.mark.parametrize("name", ["50%b é [x]", "a{}b_{}.h5", "plain_{}", "x_ALL.h5"])
def test_odd_names_and_moving(tmp_path, name, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name.count("{}") > 1:
        with pytest.raises(h5d.ArgumentError, match="exactly one"):
            h5d.store(X, f"d/{name}")
        return
    master = h5d.store(X, f"d/{name}", partition_size=30).master.relative_to(tmp_path / "d")
    lazy = h5d.load(f"d/{name}")
    shutil.copytree("d", "copy")
    monkeypatch.chdir("/")
    assert_same(lazy.compute(), X)
    moved = (tmp_path / "copy" / master).parent.rename(tmp_path / "moved")
    assert_same(h5d.read(moved), X)
    with h5py.File(moved / master.name) as file:
        assert_same(file["data"][:], X)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (X, {"compression": "snappy"}, "snappy"),
        (X, {"mode": "x"}, "mode='x'"),
        (X, {"ids": [1, 2]}, "'ids': 2"),
        (X, {"partition_size": 0}, "partition_size=0"),
        (X, {"chunks": (1, 2, 3)}, r"\(1, 2, 3\)"),
        (X, {"dim": "data"}, "'data'"),
        (X, {"scheduler": "nope"}, "nope"),
        (X, {"attrs": 5}, "attrs is 5"),
        ({"a": X, "b": X[1:]}, {}, "99"),
        ({"a": X, "a/b": X}, {}, "'a'"),
        ({"_h5dist": X}, {}, "reserved"),
        ({}, {"flags": "OK"}, "no variable"),
        (np.float64(1), {"ids": [1]}, "no axes"),
        (da.zeros(2_000_000, chunks=-1), {"partition_size": 1}, "1,000,000"),
    ],
)
def test_bad_arguments(tmp_path, source, options, message):
    with pytest.raises(h5d.ArgumentError, match=message):
        h5d.store(source, tmp_path / "s", **options)
    assert not list(tmp_path.iterdir())


def test_nothing_is_replaced_unasked(tmp_path):
    h5d.store(X, tmp_path / "s")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "t").mkdir()
    (tmp_path / "t" / "t_0000-0100.h5").write_text("mine")
    for name, mode in (("s", "w-"), ("file", "w"), ("t", "w")):
        with pytest.raises(FileExistsError):
            h5d.store(X + 1, tmp_path / name, mode=mode)
    assert_same(h5d.read(tmp_path / "s"), X)
    assert (tmp_path / "file").read_text() == (tmp_path / "t" / "t_0000-0100.h5").read_text() == "mine"


def test_chunks_are_a_megabyte_whatever_the_partition(tmp_path):
    for n, shape in enumerate([(10_000, 512, 512), (2, 40_000, 40_000), (2_500_000_000,)]):
        h5d.store(da.zeros(shape, dtype="u2", chunks=-1), tmp_path / str(n), compute=False)
        assert 2**19 <= 2 * np.prod(h5d.Store(tmp_path / str(n)).variables["data"].chunks) <= 2**21


@pytest.mark.parametrize("engine", ["h5netcdf", "netcdf4"])
def test_master_and_merged_file_are_netcdf(tmp_path, engine):
    xr = pytest.importorskip("xarray")
    times = np.datetime64("2020-01-01", "ns") + np.arange(100).astype("m8[h]")
    ids = np.array([f"é{n}" for n in range(100)])
    source = {"x": X, "t": times, "y": X[:, :3]}
    s = h5d.store(source, tmp_path / "s", ids=ids, dim="shot", attrs={"a": "b"}, partition_size=30)
    for path in (s.master, h5d.merge(s.path, tmp_path / "m.h5")):
        with xr.open_dataset(path, engine=engine) as ds:
            assert (ds.x.dims, ds.y.dims, ds.attrs) == (("shot", "dim_0"), ("shot", "y_dim_0"), {"a": "b"})
            assert_same(ds.x.sel(shot="é7").values, X[7])
            assert_same(ds.t.values, times)


@pytest.mark.skipif(not shutil.which("h5dump"), reason="no h5dump")
def test_h5dump_reads_every_file(tmp_path):
    import subprocess

    noise = np.random.default_rng(0).standard_normal((4, 100_000), "f4")
    s = h5d.store(noise, tmp_path / "s", partition_size=2)
    files = {s.master: noise, h5d.merge(s.path, tmp_path / "m.h5"): noise, s.partitions[1].path: noise[2:]}
    for path, expected in files.items():
        subprocess.run(["h5dump", "-A", path], check=True, capture_output=True)
        subprocess.run(["h5dump", "-d", "data", "-b", "LE", "-o", tmp_path / "raw", path], check=True)
        assert (tmp_path / "raw").read_bytes() == expected.tobytes()


def test_store_and_array_pickle(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=30)
    (tmp_path / "p").write_bytes(pickle.dumps((s, s[5:])))
    code = "import pickle; s, x = pickle.load(open(sys.argv[1], 'rb')); print(len(s), x.sum().compute())"
    assert run_python(code, tmp_path / "p").stdout.split() == ["100", str(X[5:].sum())]


@pytest.mark.slow
def test_many_rounds_on_one_thread(tmp_path):
    h5d.store(np.zeros(4), tmp_path / "0", partition_size=2)
    with dask.config.set(num_workers=1):
        for n in range(100):
            h5d.merge(h5d.store(h5d.load(tmp_path / str(n)) + 1, tmp_path / str(n + 1)).path)
    assert h5d.read(tmp_path / "100").tolist() == [100] * 4


@pytest.mark.slow
def test_query_planning(tmp_path):
    code = """
    os.environ["DASK_ARRAY__QUERY_PLANNING"] = "True"
    os.execv(sys.executable, [sys.executable, "-c", sys.argv[1]])
    """
    inner = """
import dask.array as da, numpy as np, dask_h5dist as h5d
assert da.array_expr_enabled()
x = np.arange(60.).reshape(10, 6)
source = {"a": da.from_array(x, chunks=(3, 4)) + 1, "b": da.arange(10, chunks=4)}
s = h5d.store(source, "s", ids=np.arange(10))
s.partitions[1].path.unlink()
h5d.store(source, "s", ids=np.arange(10), mode="resume")
assert (h5d.read(h5d.to_hdf5(source["a"], "one.h5")) == x + 1).all()
assert (s["a", [7, 1]].compute() == x[[7, 1]] + 1).all()
s["a", 2:5] = da.from_array(x[2:5], chunks=2) + 1
assert h5d.read(h5d.to_hdf5(source["b"].sum(), "sum.h5")) == 45
s.write(0, {"a": source["a"][:3], "b": source["b"][:3]})
import pytest
with pytest.raises(h5d.UnsupportedError, match="query-planning"):
    s["a", 2:5] = source["a"][0]
with pytest.raises(h5d.UnsupportedError, match="query-planning"):
    s["a", source["b"] > 4]
h5d.store(h5d.load("s", "a") - 1, "s", mode="w")
assert (h5d.load(h5d.merge("s"))[2:, 1].compute() == x[2:, 1]).all()
"""
    run_python(code, inner, cwd=tmp_path)


def test_long_names_and_deep_records_are_refused(tmp_path):
    for length in (200, 300):
        with pytest.raises(h5d.ArgumentError, match="shorter"):
            h5d.store(np.arange(2), tmp_path / ("n" * length))
    nested = [np.dtype("u1")]
    for _ in range(400):
        nested.append(np.dtype([("a", nested[-1])]))
    for depth in (33, 400):
        with pytest.raises(h5d.UnsupportedError, match="nested over 32"):
            h5d.store(np.zeros(2, nested[depth]), tmp_path / "s")
    assert not list(tmp_path.iterdir())
    assert h5d.read(h5d.store(np.zeros(2, nested[32]), tmp_path / "s").path).dtype == nested[32]


def test_the_repr_of_a_status_is_short_and_names_what_needs_work(tmp_path):
    s = h5d.create(tmp_path / "run", 12, "i4", partition_size=1)
    s.write(0, [1])
    s.partitions[11].path.unlink()
    assert repr(s.status()) == (
        "<Status: 1 done, 10 pending (1, 2, 3, 4, 5, 6, 7, 8 and 2 more), 1 damaged (11); "
        "rows by flag: 'OK' 1, 'initialized' 10>"
    )
