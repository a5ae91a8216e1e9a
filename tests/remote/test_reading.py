"""Remote files give what the same files give on a disk."""

import itertools
import multiprocessing
import pickle
import zipfile
from contextlib import suppress

import dask.array as da
import fsspec
import h5py
import hdf5plugin
import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import dask_h5dist as h5d
from dask_h5dist._cli import main
from dask_h5dist.training import Samples, batches
from tests.remote.servers import Server
from tests.support import assert_same, flip_byte, run_python

VALUES = np.random.default_rng(0).integers(0, 1000, (300, 700)).astype("f4")
WORDS = np.array([f"word {n} " * (n % 40) for n in range(3000)], object)
LAYOUTS = {
    "contiguous": {},
    "chunked": {"chunks": (7, 100)},
    "gzip": {"chunks": (1, 100), "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": (10, 700), "compression": "lzf"},
    "growing": {"chunks": (1, 100), "compression": "gzip", "maxshape": (None, 700)},
    "growing twice": {"chunks": (1, 100), "compression": "gzip", "maxshape": (None, None)},
    "scaleoffset": {"chunks": (4, 700), "scaleoffset": 1},
    "blosc": {"chunks": (4, 350), **hdf5plugin.Blosc2()},
}


def climate(variables=3, steps=12):
    random = np.random.default_rng(1)
    data = {
        f"v{n}": (("time", "lat", "lon"), random.random((steps, 60, 90), "f4"), {"units": "K"})
        for n in range(variables)
    }
    coords = {"time": xr.date_range("2000", periods=steps), "lat": np.arange(60.0), "lon": np.arange(90.0)}
    return xr.Dataset(data, coords, {"title": "a run"})


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_every_layout_of_an_ordinary_file(tmp_path, web, libver):
    with h5py.File(tmp_path / "a.h5", "w", libver=libver, userblock_size=512) as file:
        for name, options in LAYOUTS.items():
            file.create_dataset(name, data=VALUES, **options)
        file["words"], file["scalar"] = WORDS, 5
        file.create_dataset("sparse", (300, 700), "i2", chunks=(10, 10), fillvalue=7)[20:30] = 1
    with h5py.File(tmp_path / "a.h5") as file:
        for name, dataset in list(file.items()):
            assert_same(h5d.read(f"{web.url}/a.h5", name), dataset[...])
            if dataset.ndim == 2:
                found = h5d.load(f"{web.url}/a.h5", name)[[250, 3], 5:600:7].compute()
                assert_same(found, dataset[()][[250, 3], 5:600:7])
    found, expected = (h5d.list_datasets(path) for path in (f"{web.url}/a.h5", tmp_path / "a.h5"))
    assert [(e.name, e.shape, e.reader) for e in found] == [(e.name, e.shape, e.reader) for e in expected]


def test_a_store_and_its_merged_file(tmp_path, web, scheduler):
    source = {"x": da.from_array(VALUES, (40, -1)), "text": WORDS[:300]}
    h5d.store(source, tmp_path / "run", ids=np.arange(300) * 2, attrs={"unit": "mm"})
    h5d.merge(tmp_path / "run", tmp_path / "run.h5")
    for name in ("run", "run/", "run/run_ALL.h5", "run/run_{}.h5", "run.h5"):
        assert_same(h5d.read(f"{web.url}/{name}", "x", rows=slice(35, 45)), VALUES[35:45])
    for name in ("run", "run.h5"):
        found = h5d.open_dataset(f"{web.url}/{name}").compute(scheduler=scheduler)
        xr.testing.assert_identical(found, h5d.open_dataset(tmp_path / name).compute())


def test_a_handle_on_a_web_server_reads_and_refuses_to_write(tmp_path, web):
    local = h5d.store(VALUES, tmp_path / "run", partition_size=100)
    local.tag("first")
    local[0] = 0
    s = pickle.loads(pickle.dumps(h5d.Store(f"{web.url}/run")))
    assert (s.path, s.history(), s.verify(), len(s.status().done)) == (
        f"{web.url}/run",
        local.history(),
        [],
        3,
    )
    assert_same(h5d.read(s.path, version="first"), VALUES)
    for write in (
        lambda: s.write(0, VALUES[:100]),
        lambda: s.tag("x"),
        lambda: h5d.store(VALUES, f"{web.url}/new"),
    ):
        with pytest.raises(h5d.ArgumentError, match="can only be read"):
            write()


def test_stores_of_format_1(request):
    folder = request.config.rootpath / "tests" / "format_1" / "files"
    masters = sorted(folder.glob("*/*_ALL.h5"))
    with Server(folder) as web:
        for master in masters:
            found, expected = h5d.Store(f"{web.url}/{master.parent.name}/{master.name}"), h5d.Store(master)
            assert (found.flags().tolist(), list(found.attrs)) == (
                expected.flags().tolist(),
                list(expected.attrs),
            )
            for name in expected.variables:
                assert_same(*(h5d.read(s.master, name, unwritten="allow") for s in (found, expected)))
    assert masters


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
def test_netcdf(tmp_path, web, engine):
    tree = xr.DataTree.from_dict({"/": climate(), "ocean": xr.Dataset({"name": ("station", ["a", "bc"])})})
    tree.to_netcdf(tmp_path / "a.nc", engine=engine, unlimited_dims={"/": ["time"]})
    expected = xr.open_datatree(tmp_path / "a.nc", engine=engine).load()
    xr.testing.assert_identical(xr.open_datatree(f"{web.url}/a.nc", engine="h5dist", chunks={}), expected)
    xr.testing.assert_identical(h5d.open_dataset(f"{web.url}/a.nc"), expected.to_dataset())
    assert xr.open_dataset(f"{web.url}/a.nc", engine="h5dist").v0.encoding["source"] == f"{web.url}/a.nc"


def test_lists_training_and_the_command(tmp_path, web):
    for number in range(3):
        with h5py.File(tmp_path / f"{number} é%.h5", "w") as file:
            file["data"] = VALUES[100 * number : 100 * number + 100]
    urls = [f"{web.url}/{number}%20%C3%A9%25.h5" for number in range(3)]
    assert_same(h5d.load([urls[0], (tmp_path / "1 é%.h5").as_uri(), urls[2]]).compute(), VALUES)
    assert_same(Samples(urls)[[299, 0]], VALUES[[299, 0]])
    assert_same(*(np.concatenate(list(batches(path, 50))) for path in (urls, tmp_path)))
    h5d.shuffle(urls, tmp_path / "out" / "mixed")
    assert_same(h5d.read(tmp_path / "out" / "mixed"), VALUES[h5d.permutation(300)])
    result = CliRunner().invoke(main, ["info", urls[0]])
    assert result.exit_code == 0 and "float32" in result.output
    with pytest.raises(h5d.ArgumentError, match="takes no glob"):
        h5d.load(f"{web.url}/*.h5")


def test_globs_and_folders_in_a_bucket(tmp_path, bucket):
    for number in (2, 10, 1):
        with h5py.File(tmp_path / f"scan{number}.h5", "w") as file:
            file["data"] = [number]
        bucket.put(f"in[1]/scan{number}.h5", (tmp_path / f"scan{number}.h5").read_bytes())
    for pattern in ("in[1]/scan*.h5", "in[1]", "**/*.h5"):
        assert h5d.read(bucket.text(pattern), storage_options=bucket.options).tolist() == [1, 2, 10]
    assert Samples(bucket.text(), storage_options=bucket.options)[:].tolist() == [1, 2, 10]


def test_s3_is_found_through_the_usual_variables(bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", bucket.options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", bucket.options["secret"])
    h5d.store(VALUES, bucket.text("run"), partition_size=100)
    for command in (["info"], ["verify"], ["status"], ["log"], ["vacuum"], ["merge"]):
        result = CliRunner().invoke(main, [*command, bucket.text("run")])
        assert result.exit_code == 0, result.output
    assert_same(h5d.read(bucket.text("run")), VALUES)


def test_fsspec(tmp_path):
    climate().to_netcdf(tmp_path / "a.nc")
    h5d.store(VALUES, tmp_path / "run", partition_size=100)
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for path in [tmp_path / "a.nc", *(tmp_path / "run").iterdir()]:
            archive.write(path, path.relative_to(tmp_path))
    memory = fsspec.filesystem("memory")
    memory.pipe(f"/{tmp_path.name}/a.nc", (tmp_path / "a.nc").read_bytes())
    archive = fsspec.filesystem("zip", fo=str(tmp_path / "all.zip"))
    assert_same(h5d.read("run", storage_options=archive), VALUES)
    assert_same(h5d.read("zip://run", storage_options={"fo": str(tmp_path / "all.zip")}), VALUES)
    assert_same(h5d.read(f"memory://{tmp_path.name}/*.nc", "v1"), climate().v1.values)
    for file in (memory.open(f"/{tmp_path.name}/a.nc"), fsspec.open(str(tmp_path / "a.nc"))):
        xr.testing.assert_identical(h5d.open_dataset(file), climate())
    xr.testing.assert_identical(
        xr.open_dataset(memory.open(f"/{tmp_path.name}/a.nc"), engine="h5dist"), climate()
    )
    with pytest.raises(h5d.ArgumentError, match="nowhere"):
        h5d.load("nowhere://a.h5")


def _sum_of(samples, results):
    results.put(float(samples[:].sum(dtype="f8")))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("place", ["web", "bucket"])
def test_after_a_fork(tmp_path, request, place):
    h5d.store(VALUES, tmp_path / "run", partition_size=100)
    server = request.getfixturevalue(place)
    if place == "bucket":
        server.upload(tmp_path / "run")
    samples = Samples(server.url("run") if place == "bucket" else f"{server.url}/run")
    expected, context = float(samples[:].sum(dtype="f8")), multiprocessing.get_context("fork")
    results = context.Queue()
    children = [context.Process(target=_sum_of, args=(samples, results)) for _ in range(2)]
    for child in children:
        child.start()
    assert [results.get(timeout=60) for _ in children] == [expected] * 2 == [VALUES.sum(dtype="f8")] * 2
    for child in children:
        child.join()


def test_links_and_virtual_sources_lie_beside_the_remote_file(tmp_path, web):
    (tmp_path / "served").mkdir()
    layout = h5py.VirtualLayout((4, 3), "i8")
    for number in range(4):
        for folder, values in ((tmp_path / "served", number), (tmp_path, -1)):
            with h5py.File(folder / f"part{number}.h5", "w") as file:
                file["data"] = np.full((1, 3), values)
        layout[number] = h5py.VirtualSource(str(tmp_path / f"part{number}.h5"), "data", (1, 3))
    (tmp_path / "raw").write_bytes(bytes(8))
    with h5py.File(tmp_path / "served" / "master.h5", "w") as file:
        file.create_virtual_dataset("virtual", layout)
        file["absolute"] = h5py.ExternalLink(str(tmp_path / "part1.h5"), "data")
        file["other host"] = h5py.ExternalLink("http://127.0.0.1:1/part1.h5", "data")
        file.create_dataset("raw", (1,), "i8", external=[(str(tmp_path / "raw"), 0, 8)])
        growing = h5py.VirtualLayout((1, 3), "i8", maxshape=(None, 3))
        part = h5py.VirtualSource("part1.h5", "data", (1, 3), maxshape=(None, 3))
        growing[: h5py.h5s.UNLIMITED] = part[: h5py.h5s.UNLIMITED]
        file.create_virtual_dataset("growing", growing)
    url = f"{web.url}/served/master.h5"
    assert h5d.read(url, "virtual")[:, 0].tolist() == [0, 1, 2, 3]
    assert h5d.read(url, "absolute").tolist() == [[1, 1, 1]]
    with pytest.raises(h5d.DamagedError, match="is missing"):
        h5d.read(url, "other host")
    for name in ("raw", "growing"):
        with pytest.raises(h5d.FormatError, match="only from a disk"):
            h5d.read(url, name)
    assert {entry.name: entry.reader for entry in h5d.list_datasets(url)}["growing"] == "none"
    (tmp_path / "served" / "part2.h5").unlink()
    with pytest.raises(h5d.DamagedError, match=r"served/part2\.h5"):
        h5d.read(url, "virtual")


def test_loss_and_damage_are_never_fill_values(tmp_path, web):
    s = h5d.store(VALUES, tmp_path / "run", partition_size=100)
    s.partitions[0].path.unlink()
    flip_byte(s.partitions[1].path)
    for row, problem in ((0, "is missing"), (100, "is damaged")):
        with pytest.raises(h5d.DamagedError, match=problem):
            h5d.read(f"{web.url}/run", rows=[row], unwritten="allow")
    with pytest.raises(h5d.NotFoundError, match="absent"):
        h5d.load(f"{web.url}/absent.h5")


@pytest.mark.parametrize("is_merged", [False, True])
def test_an_array_reads_only_the_version_that_it_was_opened_on(tmp_path, web, is_merged):
    def write(values):
        if is_merged:
            h5d.merge(h5d.store(values, tmp_path / "s", mode="w").path, tmp_path / "a.h5", overwrite=True)
        else:
            with h5py.File(tmp_path / "a.h5", "w") as file:
                file["data"] = values

    write(VALUES)
    old = h5d.load(f"{web.url}/a.h5")
    write(VALUES + 1)
    new = h5d.load(f"{web.url}/a.h5")
    with pytest.raises(h5d.StaleError, match="open it again"):
        old.compute()
    assert old.name != new.name
    assert_same(new.compute(), VALUES + 1)


def test_the_corpus(corpus):
    paths = [path for path in sorted(corpus.rglob("*")) if path.is_file() and h5py.is_hdf5(path)]
    with Server(corpus) as web:
        for path in paths[::5]:
            url = f"{web.url}/{path.relative_to(corpus)}"
            for entry in h5d.list_datasets(path)[:4]:
                if entry.reader != "none" and entry.dtype.kind in "iufS" and np.prod(entry.shape) < 1e6:
                    try:
                        assert_same(h5d.read(url, entry.name), h5d.read(path, entry.name))
                    except h5d.FormatError as error:
                        assert "only from a disk" in str(error)


def test_urls_that_differ_only_in_their_query_are_other_arrays(tmp_path, web):
    for name in "ab":
        with h5py.File(tmp_path / name, "w") as file:
            file["data"] = [ord(name)]

    def by_query(call, usual):
        call.path = call.path[-1]
        reply = usual()
        reply.headers["ETag"] = '"1"'
        return reply

    web.fault = by_query
    assert (h5d.load(f"{web.url}/get.h5?b") - h5d.load(f"{web.url}/get.h5?a")).compute() == [1]


def test_an_archive_that_is_replaced_and_a_link_out_of_a_bucket(tmp_path):
    for value in (1, 2):
        with h5py.File(tmp_path / "a.h5", "w") as file:
            file["data"], file["link"] = [value], h5py.ExternalLink("../other/b.h5", "data")
        with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
            archive.write(tmp_path / "a.h5", "own/a.h5")
            archive.write(tmp_path / "a.h5", "other/b.h5")
        files = fsspec.filesystem("zip", fo=str(tmp_path / "all.zip"))
        s = h5d.convert("own/a.h5", str(tmp_path / "run"), "data", mode="w", storage_options=files)
        assert h5d.read(s.path).tolist() == [value]
    with pytest.raises(h5d.DamagedError, match=r"own/b\.h5"):
        h5d.read("own/a.h5", "link", storage_options=files)


def test_from_a_web_server_to_a_bucket(tmp_path, web, bucket):
    h5d.store(VALUES, tmp_path / "run")
    s = h5d.convert(f"{web.url}/run", bucket.text("run"), storage_options=bucket.options)
    assert_same(s[:].compute(), VALUES)
    assert bucket.options["key"] not in repr([call.headers for call in web.calls])


def test_reading_within_a_callback_of_h5py(tmp_path, web):
    """There the caller holds h5py's lock, so no thread may be waited for."""
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["data"] = [7]
    code = f"""
        import h5py
        with h5py.File(sys.argv[1]) as file:
            print(file.visititems(lambda *node: h5d.read(["{web.url}/a.h5"] * 4).sum()))
    """
    assert run_python(code, tmp_path / "a.h5").stdout == "28\n"


def test_convert_takes_attributes_and_values_from_one_version(tmp_path, web):
    def write(version):
        with h5py.File(tmp_path / "new", "w") as file:
            file["data"] = VALUES + version
            file["data"].attrs["version"] = version
        (tmp_path / "new").replace(tmp_path / "a.h5")

    for step in itertools.count():
        write(0)
        calls = itertools.count()
        left = web.spoil(lambda usual: (write(1), usual())[1], 1, lambda _, n=calls, at=step: next(n) == at)
        with suppress(h5d.StaleError):
            h5d.convert(f"{web.url}/a.h5?{step}", tmp_path / f"s{step}")
            found = h5d.open_dataarray(tmp_path / f"s{step}")
            assert_same(found.values, VALUES + int(found.attrs["version"]))
        if left:
            break
    assert step > 1
