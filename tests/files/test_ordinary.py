import os
import pickle
import zlib
from concurrent.futures import ThreadPoolExecutor

import dask
import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.strategies import indices, select
from tests.support import assert_same, flip_byte, run_python

hdf5plugin = pytest.importorskip("hdf5plugin")

X = np.arange(600, dtype="i4").reshape(60, 10)
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True, "fletcher32": True},
    {"compression": "lzf", "shuffle": True},
    {"shuffle": True},
    {"fletcher32": True},
    hdf5plugin.Zstd(),
    hdf5plugin.LZ4(nbytes=64),
    hdf5plugin.Blosc(),
    hdf5plugin.Bitshuffle(),
    hdf5plugin.Bitshuffle(nelems=16, cname="zstd"),
    hdf5plugin.Bitshuffle(cname="none"),
    hdf5plugin.BZip2(),
]
DTYPES = ["u1", ">i2", "<f4", ">f8", "c8", "?", "S3", "u1,>i4", np.dtype("u1,f8", align=True)]


def write(path, values=X, name="data", **options):
    with h5py.File(path, "a") as file:
        file.create_dataset(name, data=values, **options)
    return path


@settings(max_examples=250)
@given(st.data())
@pytest.mark.slow
def test_differential(tmp_path_factory, data):
    draw, path = data.draw, tmp_path_factory.mktemp("f") / "f.h5"
    shape = tuple(draw(st.lists(st.integers(1, 12), min_size=1, max_size=3)))
    values = np.random.default_rng(0).integers(0, draw(st.sampled_from([3, 250])), shape)
    values, options = values.astype(draw(st.sampled_from(DTYPES))), {}
    if draw(st.integers(0, 5)):
        options = {"chunks": tuple(draw(st.integers(1, n) | st.just(n)) for n in shape)}
        options |= draw(st.sampled_from(FILTERS))
        options["maxshape"] = tuple(draw(st.sampled_from([n, n, None])) for n in shape)
    file_options = {"libver": draw(st.sampled_from(["earliest", "latest"]))}
    with h5py.File(path, "w", userblock_size=draw(st.sampled_from([0, 512])), **file_options) as file:
        fill = 7 if values.dtype.kind in "iuf" else None
        dataset = file.create_dataset("x", shape, values.dtype, fillvalue=fill, **options)
        written = draw(st.sampled_from([np.s_[:], np.s_[:], np.s_[1:4], np.s_[:0]]))
        dataset[written] = values[written]
    with h5py.File(path) as file:
        whole = file["x"][...]
    key = draw(st.tuples(*map(indices, shape)))
    assert_same(h5d.read(path), whole)
    assert_same(h5d.read(path, rows=key[0], roi=key[1:]), select(whole, key))
    assert_same(h5d.load(path, chunks=5)[key[:1]].compute(scheduler="sync"), select(whole, key[:1]))


@pytest.mark.parametrize("options", FILTERS[1:-1])
def test_known_filters_take_the_fast_path(tmp_path, decodes, options):
    values = np.random.default_rng(0).integers(0, 99, (6, 10_003)).astype("u2")
    assert_same(h5d.read(write(tmp_path / "f.h5", values, chunks=(1, 10_003), **options)), values)
    assert len(decodes) == 6


def test_skipped_filters_and_unusual_order(tmp_path, decodes):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((20, 10))
    properties.set_fletcher32()
    properties.set_deflate(1)
    properties.set_shuffle()
    with h5py.File(tmp_path / "f.h5", "w") as file:
        dataset = h5py.h5d.create(
            file.id, b"x", h5py.h5t.STD_I32LE, h5py.h5s.create_simple(X.shape), properties
        )
        h5py.Dataset(dataset)[:20] = X[:20]
        dataset.write_direct_chunk((20, 0), X[20:40].tobytes(), 0b111)
        dataset.write_direct_chunk((40, 0), zlib.compress(X[40:].tobytes()), 0b101)
    assert_same(h5d.read(tmp_path / "f.h5"), X)
    assert len(decodes) == 3


def test_bad_checksum_and_oversized_chunk(tmp_path):
    flip_byte(write(tmp_path / "a.h5", chunks=(20, 10), fletcher32=True), chunk=1)
    with h5py.File(write(tmp_path / "b.h5", chunks=(20, 10), compression="gzip"), "r+") as file:
        file["data"].id.write_direct_chunk((20, 0), zlib.compress(bytes(10**7)))
    for name in ("a.h5", "b.h5"):
        assert_same(h5d.read(tmp_path / name, rows=slice(20)), X[:20])
        with pytest.raises(h5d.DamagedError, match=name):
            h5d.read(tmp_path / name)


def test_many_chunks_on_many_threads_are_listed_once(tmp_path, monkeypatch):
    from dask_h5dist._hdf5 import layout
    from dask_h5dist._io import local

    values = np.arange(30_000 * 16).reshape(30_000, 16)
    path = write(tmp_path / "f.h5", values, chunks=(1, 16), compression="gzip", shuffle=True)
    listings, original = [], layout._list_chunks
    monkeypatch.setattr(layout, "_list_chunks", lambda *args: listings.append(1) or original(*args))
    monkeypatch.setattr(local, "_is_past_tick", lambda status: True)
    assert_same(h5d.load(path, chunks=(1000, -1)).compute(num_workers=8), values)
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda threads: h5d.read(path, decomp_threads=threads), (1, 8)):
            assert_same(found, values)
    assert len(listings) == 1


def test_blocks_are_multiples_of_stored_chunks(tmp_path, decodes):
    values = np.zeros((1000, 10))
    path = write(tmp_path / "f.h5", values, chunks=(37, 10), compression="gzip")
    with dask.config.set({"array.chunk-size": "10kB"}):
        x = h5d.load(path)
    assert set(x.chunks[0][:-1]) == {111}
    assert_same(x.compute(), values)
    assert len(decodes) == 28


def test_lists_globs_and_folders(tmp_path):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    write(folder / "part10.h5", X[25:].astype(">i4"), compression="lzf")
    write(folder / "part2.h5", X[5:25])
    write(folder / "part3.h5", X[:0])
    write(folder / "part1", X[:5], compression="gzip")
    (folder / "notes.txt").write_text("hello")
    for given_path in (folder, folder / "part*"):
        assert_same(h5d.load(given_path).compute(), X)
    assert_same(h5d.read([folder / "part2.h5", folder / "part1"], rows=[20, 0]), X[[0, 5]])
    write(folder / "part11.h5", X[:, :3])
    with pytest.raises(h5d.ArgumentError, match=r"part11\.h5 has shape"):
        h5d.load(folder)
    with pytest.raises(h5d.FormatError, match=r"notes\.txt is not an HDF5"):
        h5d.load([folder / "part1", folder / "notes.txt"])
    with pytest.raises(FileNotFoundError, match="nothing"):
        h5d.load(folder / "nothing*")


def test_a_store_and_its_partitions_are_not_read_twice(tmp_path):
    s = h5d.store(X.astype("M8[s]"), tmp_path / "s", partition_size=30)
    with pytest.raises(h5d.ArgumentError, match="repeat"):
        h5d.load(s.path / "*.h5")
    assert_same(h5d.read([s.partitions[1].path, s.partitions[0].path]), np.roll(X, 30, 0).astype("M8[s]"))
    assert len(h5d.load([s.path, s.path])) == 120


def test_names_and_links(tmp_path, monkeypatch):
    path = write(write(tmp_path / "f.h5", name="a/x"), X + 1, name="b")
    with h5py.File(tmp_path / "links.h5", "w") as file:
        file["far"] = h5py.ExternalLink("f.h5", "/a")
        file["soft"], file["loop"] = h5py.SoftLink("far/x"), h5py.SoftLink("/loop")
    assert_same(h5d.read(tmp_path / "links.h5", "soft"), X)
    with pytest.raises(h5d.ArgumentError, match=r"\['a/x', 'b'\]"):
        h5d.load(path)
    for name in ("c", "a", "b/c"):
        with pytest.raises(KeyError, match=rf"no dataset '{name}'.*a/x"):
            h5d.load(path, name)
    with pytest.raises(h5d.DamagedError, match="circle"):
        h5d.load(tmp_path / "links.h5", "loop")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(path.rename(tmp_path / "elsewhere" / "f.h5").parent)
    with pytest.raises(h5d.DamagedError, match=r"f\.h5.*missing"):
        h5d.load(tmp_path / "links.h5", "soft")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_file_that_the_caller_holds_open(tmp_path, libver):
    with h5py.File(tmp_path / "f.h5", "w", libver=libver) as file:
        dataset = file.create_dataset("x", data=X, chunks=(7, 10), compression="gzip")
        names = set()
        for n in range(3):
            dataset[0] = n
            names.add(h5d.load(tmp_path / "f.h5").name)
            assert_same(h5d.load(tmp_path / "f.h5").compute(), dataset[...])
        assert len(names) == 3
    with h5py.File(tmp_path / "f.h5") as file:
        assert_same(h5d.read(tmp_path / "f.h5"), file["x"][...])
        assert_same(file["x"][1], X[1])


def test_inputs_are_left_closed_and_unchanged(tmp_path, client):
    path = write(tmp_path / "f.h5", chunks=(7, 10), **hdf5plugin.BZip2())
    before = path.read_bytes(), path.stat().st_mtime_ns, len(os.listdir("/dev/fd"))
    x = pickle.loads(pickle.dumps(h5d.load(path, chunks=20)))
    assert x.sum().compute() == h5d.read(path).sum() == X.sum()
    with pytest.raises(ZeroDivisionError):
        x.map_blocks(lambda block: 1 // 0, meta=X[:0]).compute()
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before[:2]
    assert not [n for n in os.listdir("/dev/fd") if os.path.realpath(f"/dev/fd/{n}") == str(path)]
    with h5py.File(path, "r+") as file:
        file["data"][0] = -1
    assert h5d.load(path).min().compute() == -1


def test_without_the_plugin_package(tmp_path, monkeypatch):
    monkeypatch.delenv("HDF5_PLUGIN_PATH", raising=False)  # Importing netCDF4 points it at its own plugins.
    write(write(tmp_path / "f.h5", name="blosc", **hdf5plugin.Blosc()), name="bz", **hdf5plugin.BZip2())
    code = """
    sys.modules["hdf5plugin"] = None
    print(h5d.read("f.h5", "blosc").sum())
    h5d.read("f.h5", "bz")
    """
    result = run_python(code, cwd=tmp_path, check=False)
    assert result.stdout.split() == [str(X.sum())]
    assert "filter 307" in result.stderr
    assert "dask-h5dist[hdf5plugin]" in result.stderr


def test_out(tmp_path):
    path = write(tmp_path / "f.h5", chunks=(7, 10), compression="gzip")
    for out in (np.empty_like(X), np.empty((10, 60), "i8").T, np.empty((120, 10), ">f8")[::-2]):
        assert h5d.read(path, out=out) is out
        assert (out == X).all()
    for out in (np.empty((60, 9), "i4"), np.empty(X.shape, "i2"), np.empty(X.shape, "f4"), X.tolist()):
        with pytest.raises(h5d.ArgumentError, match="out"):
            h5d.read(path, out=out)
    with pytest.raises(h5d.ArgumentError, match="read_procs=0"):
        h5d.read(path, read_procs=0)


def test_processes(tmp_path, decodes):
    path = write(tmp_path / "f.h5", chunks=(10, 10), compression="gzip")
    shared = h5d.allocate_shared((2, 60, 10), "i4")
    assert_same(h5d.read(path, out=shared[1, ::-1], read_procs=3), X)
    assert len(decodes) == 2  # The others' shares never came here.
    assert not shared[0].any()
    out = np.empty(10, "i8")
    assert h5d.read(path, rows=5, out=out, read_procs=2).tolist() == X[5].tolist()
    assert_same(h5d.read(path, read_procs=-1), X)
    assert h5d.read(write(tmp_path / "s.h5", [b"a", b"b"]), read_procs=2).tolist() == [b"a", b"b"]
    flip_byte(path, chunk=5)
    with pytest.raises(h5d.DamagedError, match="chunk 5"):
        h5d.read(path, read_procs=2)


def test_after_fork(tmp_path):
    write(tmp_path / "f.h5", np.ones((64, 10_000)), chunks=(1, 10_000), compression="gzip")
    code = """
    import threading
    h5d.read("f.h5")
    threading.Thread(target=lambda: [h5d.read("f.h5") for _ in range(40)]).start()
    for _ in range(8):
        if not (pid := os.fork()):
            os._exit(int(h5d.read("f.h5").sum() != 640_000))
        assert os.waitpid(pid, 0)[1] == 0
    """
    run_python(code, cwd=tmp_path)


def test_reading_within_a_callback_of_h5py(tmp_path):
    path, sums = write(tmp_path / "f.h5", np.ones((64, 10_000)), chunks=(1, 10_000), compression="gzip"), []
    with h5py.File(path) as file:
        file.visit(lambda name: sums.append(h5d.read(path, name, decomp_threads=4).sum()))
    assert sums == [640_000]


def test_backups_and_bare_partitions_are_not_joined(tmp_path):
    for name in ("a1.h5", "a1.h5.bak", "a2.h5", "a2.h5~"):
        write(tmp_path / name)
    assert len(h5d.load(tmp_path)) == 120
    with pytest.raises(h5d.DamagedError, match="without their master"):
        h5d.load(h5d.store(X, tmp_path / "s", partition_size=20).path / "s_0*.h5")


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (h5py.enum_dtype({"A": 0, "B": 1}), h5py.enum_dtype({"A": 1, "B": 0})),
        (h5py.string_dtype(), h5py.vlen_dtype("i4")),
    ],
)
def test_types_that_only_look_alike_are_not_joined(tmp_path, a, b):
    paths = [write(tmp_path / f"{n}.h5", None, shape=(2,), dtype=dtype) for n, dtype in enumerate((a, b))]
    with pytest.raises(h5d.ArgumentError, match="cannot be joined"):
        h5d.load(paths)


def test_slow_path_reads_in_slabs(tmp_path):
    import tracemalloc

    values = np.arange(12_000_000, dtype="i4").reshape(-1, 1000)
    path, out = write(tmp_path / "f.h5", values, chunks=(70, 1000), scaleoffset=0), np.empty_like(values)
    tracemalloc.start()
    h5d.read(path, rows=slice(None, None, -1), out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert (out[::-1] == values).all()


def test_files_that_resemble_skerchs(tmp_path):
    for name in ("x_00-05.h5", "x_10-15.h5"):
        write(tmp_path / name, X[:5], chunks=(5, 10))
        write(tmp_path / name, [b"OK"] * 5, "flags", chunks=(5,))
    with pytest.raises(h5d.DamagedError, match="without their master"):
        h5d.load(tmp_path)
    path = write(tmp_path / "growing.h5", X[:5], chunks=(5, 10), maxshape=(100, 10))
    assert_same(h5d.read(write(path, [b"a"] * 5, "flags", chunks=(5,), maxshape=(100,))), X[:5])


def test_a_damaged_attribute_is_not_passed_over(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=X).attrs["units"] = "days since 2000-01-01"
    path.write_bytes(path.read_bytes().replace(b"GCOL", b"XCOL"))
    with pytest.raises(h5d.DamagedError, match=r"a\.h5"):
        h5d.open_dataset(path)
    with pytest.raises(h5d.DamagedError, match=r"a\.h5"):
        h5d.convert(path, tmp_path / "store")
    with h5py.File(path) as file, pytest.raises(OSError, match="heap"):
        h5d.store(file["data"], tmp_path / "store")
    assert_same(h5d.read(path), X)


def test_attributes_of_types_that_numpy_lacks_are_left_out(tmp_path):
    wide, opaque = h5py.h5t.STD_I64LE.copy(), h5py.h5t.create(h5py.h5t.OPAQUE, 4)
    wide.set_size(16)
    opaque.set_tag(b"tag")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("data", data=X)
        data.attrs["units"] = "m"
        for number, kind in enumerate([wide, h5py.h5t.UNIX_D32LE, h5py.h5t.vlen_create(opaque)]):
            h5py.h5a.create(data.id, b"odd%d" % number, kind, h5py.h5s.create_simple((2,)))
    assert h5d.open_dataarray(tmp_path / "a.h5").attrs == {"units": "m"}
