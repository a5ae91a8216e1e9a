"""Stores in a bucket."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from operator import setitem

import dask
import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._io import storage
from tests.changes.machine import SEEDS, Machine
from tests.remote.servers import Reply
from tests.remote.test_reading import climate
from tests.support import assert_same

VALUES = np.arange(48).reshape(12, 4)

pytestmark = pytest.mark.timeout(900)  # The server is slow on a contested key.


def is_commit(call):
    return call.method == "PUT" and call.path.endswith("_ALL.h5")


class BucketMachine(Machine):
    def __init__(self, bucket, folder, seed):
        self.folder = folder
        super().__init__(bucket.url("s"), seed)

    def on_disk(self, master):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        for path in self.files() if master == self.s.master else [master]:
            (self.folder / path.name).write_bytes(storage.read_bytes(path))
        return self.folder / master.name

    def check_names(self):
        """A bucket does not rename."""


@pytest.mark.filterwarnings("ignore:.*master")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_store_follows_the_model(bucket, tmp_path, seed):
    machine = BucketMachine(bucket, tmp_path / "copy", seed)
    for _ in range(20):
        machine.step()
    assert machine.s.verify() == []


def test_store_on_every_scheduler(bucket, scheduler, tmp_path):
    options = {"storage_options": bucket.options, "scheduler": scheduler}
    source = da.from_array(VALUES, (4, 2))
    s = h5d.store(source, bucket.text("run"), partition_size="blocks", **options)
    assert (s.path, len(s.partitions)) == (bucket.text("run"), 6)
    h5d.store(source, bucket.text("run"), mode="append", compute=False, **options).compute(
        scheduler=scheduler
    )
    with h5py.File(bucket.download("run", tmp_path / "run") / "run_ALL.h5") as file:
        assert_same(file["data"][()], np.concatenate([VALUES] * 2))
    assert_same(s[:].compute(scheduler=scheduler), np.concatenate([VALUES] * 2))


def test_resume_writes_only_what_is_missing(bucket):
    seen = []

    def block(values, fails):
        seen.append(int(values[0, 0]))
        if fails and values[0, 0] == 16:
            raise RuntimeError
        return values

    def source(fails):
        return da.from_array(VALUES, (4, -1)).map_blocks(block, fails, meta=VALUES[:0], name="source")

    with pytest.raises(RuntimeError):
        h5d.store(source(True), bucket.url("run"), scheduler="sync")
    pending = [4 * partition.start for partition in h5d.Store(bucket.url("run")).pending()]
    with pytest.raises(h5d.UnwrittenError):
        h5d.read(bucket.url("run"))
    seen.clear()
    assert_same(h5d.store(source(False), bucket.url("run"), mode="resume")[:].compute(), VALUES)
    assert sorted(seen) == pending


def test_a_template_is_filled_by_regions(bucket):
    source = climate(2).chunk(time=4)
    h5d.store(source, bucket.url("run"), compute=False)
    for start in (8, 0, 4):
        part = source.isel(time=slice(start, start + 4)).drop_vars(["lat", "lon"])
        h5d.store(part, bucket.url("run"), region="auto")
    xr.testing.assert_identical(xr.open_dataset(bucket.url("run"), engine="h5dist"), source)


def test_a_store_moves_between_a_disk_and_a_bucket(bucket, tmp_path):
    h5d.store(VALUES, tmp_path / "run", partition_size=4).tag("first")
    bucket.upload(tmp_path / "run")
    s = h5d.Store(bucket.url("run"))
    s[0] = -1
    s.tag("second")
    s[4] = -2
    copy = h5d.Store(bucket.download("run", tmp_path / "down"))
    for each in (s, copy):
        each[8] = -3
        each.vacuum()
        assert h5d.read(each.master)[::4, 0].tolist() == [-1, -2, -3]
        assert h5d.read(each.master, version="second")[::4, 0].tolist() == [-1, 16, 32]
        each.restore("first")
        each.untag("first")
        each.untag("second")
        each.vacuum()
        assert_same(each[:].compute(), VALUES)
    expected = ["run_000-004.h5", "run_004-008.h5", "run_008-012.h5", "run_ALL.h5"]
    for names in (bucket.names("run"), sorted(path.name for path in (tmp_path / "down").iterdir())):
        assert [name for name in names if not name.endswith(".master")] == expected


def test_repair_and_verify(bucket):
    s = h5d.store(VALUES, bucket.url("run"), partition_size=4, attrs={"unit": "mm"})
    bucket.put("run/run_ALL.h5", b"spoilt")
    with pytest.warns(UserWarning, match="kept as"):
        assert h5d.repair(bucket.text("run"), storage_options=bucket.options).attrs == {"unit": "mm"}
    bucket.delete("run/run_004-008.h5")
    assert [(problem.kind, problem.start) for problem in s.verify()] == [("damaged", 4)]


def test_independent_writers_do_not_touch_the_master(bucket, proxy):
    s = h5d.create(bucket.url("run", proxy), (12, 4), "i8", partition_size=4)
    before = h5d.load(s.path, unwritten="allow").name
    proxy.take()
    with dask.config.set(scheduler="sync"), ThreadPoolExecutor(6) as pool:
        list(
            pool.map(
                lambda row: setitem(h5d.Store(s.path), slice(row, row + 2), VALUES[row : row + 2]),
                range(0, 12, 2),
            )
        )
    assert not any(map(is_commit, proxy.calls))
    assert_same(h5d.read(s.path), VALUES)
    assert h5d.load(s.path, unwritten="allow").name != before
    assert len(bucket.names("run")) == 4


def test_a_server_that_ignores_conditions_is_refused(bucket, proxy):
    proxy.fault = lambda call, usual: Reply(200) if call.headers.get("If-None-Match") == "*" else usual()
    with pytest.raises(h5d.UnsupportedError, match="conditional writes"):
        h5d.store(VALUES, bucket.url("run", proxy))
    assert bucket.names() == []


def test_a_bucket_that_is_not_there(bucket):
    with pytest.raises(h5d.NotFoundError, match="no bucket"):
        h5d.load("s3://absent/run", storage_options=bucket.options)


CHANGES = {
    "append": (
        lambda path: h5d.store(VALUES[:2], path, mode="append"),
        lambda x: np.concatenate([x, VALUES[:2]]),
    ),
    "region": (lambda path: setitem(h5d.Store(path), 1, VALUES[0]), lambda x: x[[0, 0, *range(2, len(x))]]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("rivals", [0, 3])
def test_a_commit_whose_answer_is_lost(bucket, proxy, change, rivals):
    s = h5d.store(VALUES, bucket.url("run"), partition_size=4)
    s.keep(9)

    def lose(usual):
        usual()
        for number in range(rivals):
            s.update_attrs({"rival": number})

    left = proxy.spoil(lose, 1, is_commit)
    CHANGES[change][0](bucket.url("run", proxy))
    assert_same(h5d.read(s.path), CHANGES[change][1](VALUES))
    assert not left and len(s.history()) == 2 + rivals


def test_every_answer_to_a_write_may_be_lost_once(bucket, proxy):
    seen = set()

    def lose_first(call, usual):
        reply, key = usual(), (call.method, call.path, call.headers.get("x-amz-meta-h5dist-write"))
        is_new = call.method != "GET" and key not in seen
        seen.add(key)
        return None if is_new else reply

    proxy.fault = lose_first
    s = h5d.store(VALUES, bucket.url("run", proxy), partition_size=4)
    for change, _ in CHANGES.values():
        change(s.path)
    expected = CHANGES["region"][1](CHANGES["append"][1](VALUES))
    assert_same(h5d.read(h5d.merge(s.path, bucket.url("a.h5", proxy))), expected)
    assert not bucket.uploads()
