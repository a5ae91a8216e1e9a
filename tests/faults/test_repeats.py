"""Jobs that are interrupted, and tasks that run a second time: each change is made once or not at all."""

import itertools
import signal
import threading
import time
from contextlib import suppress

import dask.array as da
import distributed
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.faults.steps import at_step, before_steps, names_in
from tests.support import assert_same

X = np.arange(8)
CHANGES = {"region": {"region": np.s_[:]}, "overwrite": {"overwrite": True}, "dataset": {}, "file": {}}


def interrupt():
    raise KeyboardInterrupt


def interrupt_at_sync(number):
    counter = itertools.count()
    return before_steps(lambda name, _: name == "fsync" and next(counter) == number and interrupt())


def compute_afresh(lazy, client):
    """Compute, and wait until the cluster has lost the result, as it does when a worker dies."""
    result = lazy.compute()
    while client.run_on_scheduler(lambda dask_scheduler: lazy.key in dask_scheduler.tasks):
        time.sleep(0.01)
    return result


def lazy_increment(folder, change):
    source = h5d.to_hdf5(X, folder / "a.h5", "x", chunks=4, scheduler="sync")
    path, name = folder / "b.h5" if change == "file" else source, "y" if change == "dataset" else "x"
    array = h5d.load(source, "x", chunks=4) + 1
    return h5d.to_hdf5(array, path, name, compute=False, **CHANGES[change]), name


@pytest.mark.parametrize("change", CHANGES)
def test_lazy_to_hdf5_run_again_by_a_cluster(tmp_path, client, change):
    lazy, name = lazy_increment(tmp_path, change)
    for _ in range(2):
        assert_same(h5d.read(compute_afresh(lazy, client), name), X + 1)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("change", CHANGES)
def test_lazy_to_hdf5_run_again_after_any_sync(tmp_path, change):
    for step in range(5):
        lazy, name = lazy_increment(tmp_path / str(step), change)
        try:
            with interrupt_at_sync(step):
                path = lazy.compute()
        except KeyboardInterrupt:
            path = lazy.compute()
        assert_same(h5d.read(path, name), X + 1)


@pytest.mark.parametrize("mode", ["w-", "w", "append"])
def test_lazy_store_run_again(tmp_path, mode):
    if mode != "w-":
        h5d.store(-X, tmp_path / "s")
    lazy = h5d.store(da.from_array(X, 4), tmp_path / "s", mode=mode, compute=False)
    lazy.compute()
    before = names_in(tmp_path)
    assert_same(h5d.read(lazy.compute().path), np.r_[-X, X] if mode == "append" else X)
    assert names_in(tmp_path) == before


@pytest.mark.parametrize("layout", ["store", "shards"])
@pytest.mark.parametrize("replaces", [False, True])
def test_lazy_shuffle_run_again_by_a_cluster(tmp_path, client, layout, replaces):
    s = h5d.store(X, tmp_path / "s", partition_size=4)
    if replaces:
        h5d.shuffle(s.path, tmp_path / "out", seed=0, layout=layout)
    lazy = h5d.shuffle(s.path, tmp_path / "out", seed=1, layout=layout, overwrite=True, compute=False)
    compute_afresh(lazy, client)
    before = names_in(tmp_path)
    lazy.compute()
    assert names_in(tmp_path) == before
    assert_same(np.sort(h5d.read(tmp_path / "out", "data")), X)


def test_append_interrupted_at_any_step_is_made_once_by_the_same_call(tmp_path):
    for step in range(100):
        s = h5d.store(-X, tmp_path / str(step))
        with suppress(KeyboardInterrupt), at_step(step, interrupt, fsync=False):
            h5d.store(X, s.path, mode="append")
            break
        assert_same(h5d.read(h5d.store(X, s.path, mode="append").path), np.r_[-X, X])


def _held(block):
    distributed.Event("begun").set()
    distributed.Event("interrupted").wait(60)
    return block


CALLS = {
    "append": lambda x, s, **options: h5d.store(x, s.path, mode="append", **options),
    "overwrite": lambda x, s, **options: h5d.store(x, s.path, mode="w", **options),
    "window": lambda x, s, **_: s.__setitem__(slice(None), x),
    "to_hdf5": lambda x, s, **options: h5d.to_hdf5(x, s.path.parent / "a.h5", "x", **options),
}


@pytest.mark.parametrize(("call", "progress"), [*((call, True) for call in CALLS), ("append", False)])
def test_ctrl_c_on_a_cluster_commits_nothing(tmp_path, client, call, progress):
    s = h5d.store(-X, tmp_path / "s", scheduler="sync")
    begun, interrupted = (distributed.Event(name, client) for name in ("begun", "interrupted"))
    begun.clear()
    interrupted.clear()
    main = threading.get_ident()
    threading.Thread(target=lambda: begun.wait(60) and signal.pthread_kill(main, signal.SIGINT)).start()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    try:
        with pytest.raises(KeyboardInterrupt) as kept:  # As an interactive Python keeps the traceback.
            CALLS[call](da.from_array(X).map_blocks(_held, meta=X), s, progress=progress)
    finally:
        signal.signal(signal.SIGINT, handler)
    interrupted.set()
    while any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()):
        time.sleep(0.01)
    keys = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.tasks))
    assert not [key for key in keys if "h5dist" in str(key)], kept
    assert_same(h5d.read(s.path), -X)
    assert [path.name for path in tmp_path.iterdir()] == ["s"]
