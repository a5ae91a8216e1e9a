"""The passes between the first and the last, which keep the scratch reads of a large shuffle few."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dask_h5dist as h5d
from dask_h5dist._io.scratch import ScratchReader
from dask_h5dist._shuffle import schedule
from dask_h5dist._shuffle.schedule import COPIES, Passes, Schedule
from tests.shuffle.folders import hidden, write_file
from tests.support import assert_same

OPTIONS = {"partitions": 2, "memory_limit": 6000, "scheduler": "sync"}


@pytest.fixture
def small_fan(monkeypatch):
    """So that 40 rows take several passes."""
    monkeypatch.setattr(schedule, "_FEW_READS", 3)


def test_four_times_the_data_takes_far_fewer_than_sixteen_times_the_reads(monkeypatch):
    reads, original, counts = [], ScratchReader.read, []
    monkeypatch.setattr(ScratchReader, "read", lambda *args: reads.append(1) or original(*args))
    for rows in (30_000, 120_000):
        h5d.store(np.arange(rows), f"in{rows}")
        reads.clear()
        out = h5d.shuffle(f"in{rows}", f"out{rows}", memory_limit=96_000, scheduler="sync")
        counts.append(len(reads))
        assert_same(h5d.read(out), h5d.permutation(rows))
    assert counts[0] == 30**2 and counts[1] < 5 * counts[0]


@given(
    st.integers(1, 100_000), st.integers(1, 10**6), st.integers(1, 2000), st.sampled_from([32, 4096, 1 << 20])
)
def test_reads_are_few_or_large(runs, run_rows, outputs, row_bytes):
    rows = runs * run_rows
    plan = Schedule.fitting(rows, 1, min(outputs, rows), row_bytes, COPIES * row_bytes * run_rows)
    passes = Passes.fitting(plan, row_bytes)
    reads = min(rows, passes.stretches(passes.last) * plan.buckets)
    assert reads <= max(33 * max(plan.runs, plan.buckets), 3 * rows * row_bytes >> 16)
    for step in range(1, passes.last + 1):
        share = passes.stretch_runs(step) * min(passes.band_buckets(step), plan.buckets) / plan.buckets
        assert share < 2  # Of a run, and a task has room for three.


def test_every_kind_of_column(zoo, layout, small_fan):
    lazy = h5d.shuffle("in", "out", layout=layout, compute=False, **OPTIONS)
    assert sum("barrier" in key for key in lazy.dask if isinstance(key, str)) > 2
    out = lazy.compute(scheduler="sync")
    for name, values in zoo.items():
        assert_same(h5d.read(out, name), values[h5d.permutation(40)])


def test_compressed_buckets_are_read_together_across_files(small_fan):
    values = np.repeat(np.arange(120, dtype="i4"), 1000).reshape(120, -1)
    write_file(Path("in.h5"), data=values)
    out = h5d.shuffle("in.h5", "out", layout="shards", memory_limit=130_000, scheduler="sync")
    assert_same(h5d.read(out, "data"), values[h5d.permutation(120)])


def test_a_repeat_keeps_sound_files_and_remakes_the_others(zoo, small_fan):
    def scatter():
        lazy = h5d.shuffle("in", "out", compute=False, **OPTIONS)
        for key in sorted(key for key in lazy.dask if "scatter" in key[0]):
            lazy.dask[key](dict.fromkeys(lazy.dask[key].dependencies))
        return {path: path.stat().st_ino for path in Path("out").rglob("*.run")}

    before = scatter()
    cut = next(path for path in before if path.name == "1-0-1.run")
    os.truncate(cut, cut.stat().st_size - 1)
    after = scatter()
    assert [path for path in before if before[path] != after[path]] == [cut]
    assert_same(h5d.read(h5d.shuffle("in", "out", **OPTIONS), "row"), h5d.permutation(40))


def test_peers_share_every_pass(zoo, small_fan):
    def work(me):
        return h5d.shuffle("in", "out", layout="shards", num_parallel=2, worker_id=me, timeout=60, **OPTIONS)

    with ThreadPoolExecutor(2) as pool:
        out, _ = pool.map(work, range(2))
    assert_same(h5d.read(out, "data"), zoo["data"][h5d.permutation(40)])
    assert not hidden(out)
