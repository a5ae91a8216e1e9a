"""Single files in a bucket: merged ones, and those of `to_netcdf` and `to_hdf5`."""

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from tests.remote.servers import s3_error
from tests.remote.test_reading import climate
from tests.support import assert_same, flip_byte

MIB = 1 << 20
LARGE = np.random.default_rng(0).integers(0, 256, (26, MIB // 2), "u1")  # It does not compress.
SMALL = np.arange(600).reshape(60, 10)


def assert_merged(path, values):
    with h5py.File(path) as file:
        assert_same(file["data"][()], values)
    assert h5d.Store(path).verify() == []


def test_the_server_copies_the_chunks(bucket, proxy, tmp_path, scheduler):
    source = {
        "data": da.from_array(LARGE, (12, -1)),
        "small": np.arange(26),
        "text": np.array(["é"] * 26, object),
    }
    h5d.store(source, bucket.url("run"), chunks={"data": 1}, ids=np.arange(26))
    out = h5d.merge(bucket.url("run", proxy), bucket.url("a.h5", proxy), scheduler=scheduler)
    assert sum("x-amz-copy-source" in map(str.lower, call.headers) for call in proxy.calls) == 2
    assert proxy.take()[1] < 3 * MIB
    assert out == bucket.text("a.h5") and h5d.Store(out).verify() == []
    assert_merged(bucket.download("a.h5", tmp_path / "a.h5"), LARGE)
    xr.testing.assert_identical(h5d.open_dataset(tmp_path / "a.h5"), h5d.open_dataset(bucket.url("run")))


@pytest.mark.parametrize(
    ("values", "rows", "options"),
    [
        (SMALL, 7, {}),
        (LARGE, 3, {}),
        (LARGE, 13, {"compression": "lzf", "compute": False}),
        (SMALL[:0], 1, {}),
    ],
)
def test_chunks_that_pass_through_the_tasks(bucket, tmp_path, values, rows, options):
    h5d.store(values, tmp_path / "run", partition_size=rows, chunks=2)
    result = h5d.merge(tmp_path / "run", bucket.text("a.h5"), storage_options=bucket.options, **options)
    assert (result.compute() if options else result) == bucket.text("a.h5")
    assert_merged(bucket.download("a.h5", tmp_path / "a.h5"), values)
    assert h5d.merge(tmp_path / "run", bucket.url("a.h5"), compression=options.get("compression", "keep"))


@pytest.mark.parametrize(("source", "target"), [("s3", "s3"), ("s3", "disk"), ("disk", "s3"), ("s3", None)])
def test_a_merge_that_deletes(bucket, tmp_path, source, target):
    places = {"s3": bucket.url(), "disk": tmp_path, None: None}
    s = h5d.store(SMALL + 1, places[source] / "run", partition_size=20)
    s[:] = SMALL
    for _ in range(2):
        out = h5d.merge(s.path, target and places[target] / "a.h5", delete_partitions=True)
        assert_same(h5d.read(out), SMALL)
    assert bucket.names("run") + list(tmp_path.glob("run/*")) == ([] if target else ["run_ALL.h5"])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_write_during_the_merge_is_kept(bucket, proxy, in_place):
    s = h5d.store(SMALL, bucket.url("run"), partition_size=20)

    def is_completion(call):
        return call.method == "POST" and "uploadId" in call.path

    proxy.spoil(lambda usual: (s.write(0, -SMALL[20:40]), usual())[1], 1, is_completion)
    with pytest.raises(h5d.ConflictError, match="during the merge"):
        h5d.merge(
            bucket.url("run", proxy), None if in_place else bucket.url("a.h5", proxy), delete_partitions=True
        )
    assert_same(s[0].compute(), -SMALL[20])
    assert s.verify() == bucket.uploads() == []


def test_a_failed_merge_leaves_no_upload(bucket, proxy, tmp_path):
    s = h5d.store(SMALL, tmp_path / "run", partition_size=20)
    proxy.spoil(lambda usual: s3_error(500, "InternalError"), 100, lambda call: "partNumber" in call.path)
    with pytest.raises(h5d.RemoteError):
        h5d.merge(s.path, bucket.url("a.h5", proxy))
    flip_byte(s.partitions[1].path)
    with pytest.raises(h5d.DamagedError):
        h5d.merge(s.path, bucket.url("a.h5"))
    assert bucket.uploads() == bucket.names() == []


def test_another_file_is_not_replaced(bucket):
    h5d.store(SMALL, bucket.url("run"))
    bucket.put("a.h5", b"precious")
    for call in (lambda url: h5d.merge(bucket.url("run"), url), lambda url: h5d.to_hdf5(SMALL, url)):
        with pytest.raises(h5d.ExistsError):
            call(bucket.url("a.h5"))
    assert bucket.get("a.h5") == b"precious"


def test_to_netcdf_and_to_hdf5(bucket, tmp_path, scheduler):
    source, options = climate().chunk(time=4), {"storage_options": bucket.options, "scheduler": scheduler}
    h5d.to_netcdf(source[["v0"]], bucket.text("a.nc"), compression="gzip", **options)
    h5d.to_netcdf(source[["v1", "v2"]], bucket.text("a.nc"), "a", **options)
    xr.testing.assert_identical(xr.load_dataset(bucket.download("a.nc", tmp_path / "a.nc")), source)
    h5d.to_hdf5(da.from_array(SMALL, 20), bucket.text("a.h5"), **options)
    with h5py.File(bucket.download("a.h5", tmp_path / "a.h5")) as file:
        assert_same(file["data"][()], SMALL)
    assert bucket.names() == ["a.h5", "a.nc"]


def test_a_plain_merge_and_convert(bucket, tmp_path):
    climate().to_netcdf(tmp_path / "a.nc")
    bucket.upload(tmp_path / "a.nc")
    h5d.convert(bucket.text("a.nc"), bucket.text("v0"), "v0", storage_options=bucket.options)
    assert_same(h5d.read(bucket.url("v0")), climate().v0.values)
    h5d.merge(h5d.store(climate(), bucket.url("run")).path, bucket.url("b.nc"), plain=True)
    xr.testing.assert_identical(xr.load_dataset(bucket.download("b.nc", tmp_path / "b.nc")), climate())


@pytest.mark.parametrize("rival", ["tag", "write"])
def test_a_merge_in_place_loses_neither_a_tag_nor_a_write_in_place(bucket, proxy, rival):
    h5d.store(da.from_array(SMALL, (20, -1)), bucket.url("run"), compute=False)
    s = h5d.Store(bucket.url("run"))
    s[:] = SMALL
    if rival == "tag":
        h5d.store(da.from_array(SMALL, (20, -1)), s.path, mode="resume")
        action, step = (lambda: s.tag("kept")), "uploads"
    else:
        action, step = (lambda: s.write(0, -SMALL[:20])), "uploadId"
    proxy.spoil(
        lambda usual: (action(), usual())[1], 1, lambda call: call.method == "POST" and step in call.path
    )
    with pytest.raises((h5d.ConflictError, h5d.ArgumentError)):
        h5d.merge(bucket.url("run", proxy))
    assert not s.merged
    assert s.history()[0].tags == ("kept",) if rival == "tag" else s[1, 0].compute() == -10


def test_a_lazy_merge_that_fails_leaves_no_upload(bucket):
    h5d.create(bucket.url("run"), 4, "i8", partition_size=2)
    with pytest.raises(h5d.UnwrittenError):
        h5d.merge(bucket.url("run"), bucket.url("a.h5"), compute=False).compute()
    assert bucket.uploads() == []
