"""Worker processes of a real cluster, killed in the middle of a job."""

import os
from contextlib import ExitStack
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import WorkerPlugin

import dask_h5dist as h5d
from tests.faults.checks import assert_tidy
from tests.faults.children import use_without_locks
from tests.faults.protocols import DeletingMerge, Resume
from tests.faults.steps import before_steps, die, names_in
from tests.support import assert_same, start_cluster


class Watch(WorkerPlugin):
    """Calls `hook(name, args)` before every file-system step of every worker, restarted ones too."""

    name = "watch"

    def __init__(self, hook):
        self.hook = hook

    def setup(self, worker):
        self.stack = ExitStack()
        self.stack.enter_context(before_steps(self.hook))

    def teardown(self, worker):
        self.stack.close()


@pytest.fixture(scope="module")
def own_client():
    """Not the shared cluster, whose workers other tests rely on."""
    with start_cluster() as client:
        yield client


@pytest.fixture
def watch(own_client):
    own_client.wait_for_workers(2, timeout=60)
    # By name, since a restarted worker is sent the configuration, and a client cannot be pickled.
    with own_client.as_current(), dask.config.set(scheduler="distributed"):
        yield lambda hook: own_client.register_plugin(Watch(hook))
    own_client.unregister_worker_plugin("watch")


def kill_once(fuse, step, ending):
    """A hook with which the first worker to come to such a step dies."""
    fuse.touch()

    def hook(name, args):
        if name == step and str(args[-1]).endswith(ending):
            try:
                os.unlink(fuse)
            except FileNotFoundError:
                return
            die()

    return hook


def test_worker_killed_during_store_and_merge(tmp_path, watch):
    protocol = Resume(6)
    watch(kill_once(tmp_path / "fuse", "link", "s_009-012.h5"))
    protocol.call(tmp_path)
    assert not (tmp_path / "fuse").exists()
    protocol.finished(tmp_path)
    protocol = DeletingMerge(6)
    watch(kill_once(tmp_path / "fuse", "unlink", "s_009-012.h5"))
    protocol.call(tmp_path)
    assert not (tmp_path / "fuse").exists()
    protocol.finished(tmp_path)


def test_overwrite_is_committed_by_no_worker(tmp_path, watch):
    s = h5d.store(np.arange(8), tmp_path / "s", partition_size=2, scheduler="sync")
    watch(kill_once(tmp_path / "fuse", "rename", "s_ALL.h5"))
    h5d.store(h5d.load(s.path) + 1, s.path, mode="w")
    assert (tmp_path / "fuse").exists()
    assert_same(h5d.read(s.path), np.arange(8) + 1)
    assert_tidy(s.path)


def test_worker_killed_after_a_lazy_to_hdf5_has_changed_the_file(tmp_path, watch):
    path = h5d.to_hdf5(np.arange(8), tmp_path / "a.h5", "x", chunks=4, scheduler="sync")
    kill = kill_once(tmp_path / "fuse", "fsync", "")
    watch(lambda name, args: name == "fsync" and os.path.samefile(args[0], path) and kill(name, args))
    h5d.to_hdf5(h5d.load(path, "x", chunks=4) + 1, path, "x", region=np.s_[:], compute=False).compute()
    assert not (tmp_path / "fuse").exists()
    assert_same(h5d.read(path, "x"), np.arange(8) + 1)
    assert names_in(tmp_path) == ["a.h5"]


def test_window_is_computed_by_workers_and_published_by_none(tmp_path, watch):
    """So no death of a worker can have `s[:] = s[:] + 1` read its own result."""
    s, client = h5d.store(np.arange(8), tmp_path / "s", partition_size=2, scheduler="sync"), os.getpid()
    watch(kill_once(tmp_path / "fuse", "rename", ".h5"))
    s[:] = s[:].map_blocks(lambda block: block + (os.getpid() != client), dtype=s.dtype)
    assert (tmp_path / "fuse").exists()
    assert_same(h5d.read(s.path), np.arange(8) + 1)


def disk_use(folder):
    sizes = {}
    for root, _, names in os.walk(folder):
        for name in names:
            try:
                status = os.stat(os.path.join(root, name))
            except FileNotFoundError:
                continue
            sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


@pytest.mark.parametrize("chunks", [2, 3], ids=["aligned", "straddling"])
def test_peak_disk_of_a_deleting_merge(tmp_path, watch, chunks):
    folder, log = tmp_path / "data", tmp_path / "log"
    x = np.random.default_rng(0).integers(0, 256, (128, 50_000), "u1")
    s = h5d.store(da.from_array(x, chunks=(4, -1)), folder / "s", chunks=chunks, scheduler="sync")
    size = disk_use(folder)

    def measure(name, args):
        # Use only falls when a file is unlinked, so its peak is just before.
        if name == "unlink" and Path(args[0]).suffix == ".h5":
            with open(log, "a") as file:
                print(disk_use(folder), file=file)

    watch(measure)
    h5d.merge(s.path, delete_partitions=True)
    samples = np.loadtxt(log)
    assert len(samples) >= 32
    assert samples.max() <= 1.25 * min(size, x.nbytes)
    assert_same(h5d.read(s.path), x)


def test_workers_need_no_locks(tmp_path, own_client):
    assert own_client.submit(use_without_locks, 37, tmp_path).result() == [9, 1, 2, 3, 0, 1]
