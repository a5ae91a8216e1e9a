"""What small partitions, many variables and many changes cost."""

import os
import statistics
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest import mock

import dask.array as da
import numpy as np
from measure import MIB, at_least, at_most, clear, in_turns, table, targets, timed, workspace

import dask_h5dist as h5d
from dask_h5dist._merge import graph

PARTITIONS = 2_000
# The calls that ask a file system's metadata server for something, besides opening a file.
METADATA_CALLS = (
    "stat",
    "lstat",
    "link",
    "unlink",
    "rename",
    "replace",
    "mkdir",
    "rmdir",
    "listdir",
    "utime",
)

_counting = []
sys.addaudithook(lambda event, args: event == "open" and _counting and _counting[-1].update(["open"]))


def calls_in(job):
    counts = Counter()

    def counted(name, original, *args, **options):
        counts[name] += 1
        return original(*args, **options)

    with ExitStack() as stack:
        for name in METADATA_CALLS:
            stack.enter_context(mock.patch.object(os, name, partial(counted, name, getattr(os, name))))
        _counting.append(counts)
        stack.callback(_counting.pop)
        job()
    return counts


def small_blocks(count):
    values = np.random.default_rng(0).integers(0, 100, (4 * count, 256)).astype("f8")
    return da.from_array(values, (4, 256))


def against_zarr(folder):
    x, ours, theirs = small_blocks(PARTITIONS), folder / "small", folder / "small.zarr"
    stores = {
        "ours": (partial(h5d.store, x, ours), partial(clear, ours)),
        "zarr": (partial(x.to_zarr, theirs), partial(clear, theirs)),
    }
    loads = {
        "ours": (lambda: h5d.load(ours).max().compute(),),
        "zarr": (lambda: da.from_zarr(theirs).max().compute(),),
    }
    store, load = (in_turns(jobs, runs=3) for jobs in (stores, loads))
    return [
        at_least("first load of 2,000 partitions of 8 KiB / Zarr", load["zarr"][0] / load["ours"][0], 1.2),
        at_least("store of the same / Zarr", store["zarr"][0] / store["ours"][0], 1),
    ]


def metadata_calls(folder):
    """The difference between two sizes leaves out what a job costs once."""
    counts = {}
    for count in (100, 200):
        x, path = small_blocks(count), folder / f"calls-{count}"
        jobs = {
            "store": partial(h5d.store, x, path),
            "overwrite": partial(h5d.store, x, path, mode="w"),
            "row": partial(h5d.read, path, rows=0),
        }
        counts[count] = {name: calls_in(job).total() for name, job in jobs.items()}
    each = {name: (counts[200][name] - counts[100][name]) / 100 for name in counts[100]}
    return [
        at_most("metadata calls a partition: store", each["store"], 8),
        at_most("metadata calls a partition: overwrite", each["overwrite"], 16),
        at_most("metadata calls a partition: open and read one row", each["row"], 0),
    ]


def many_variables(folder):
    jobs = {}
    for count in (100, 1000):
        path, merged = folder / f"variables-{count}", folder / f"variables-{count}.h5"
        h5d.store({f"v{number}": np.arange(40.0) for number in range(count)}, path, partition_size=10)
        jobs["compute", count] = (lambda path=path: h5d.open_dataset(path).compute(),)
        jobs["merge", count] = (partial(h5d.merge, path, merged), partial(clear, merged))
    found = in_turns(jobs, runs=3)
    return [
        at_most(f"1,000 variables / 100: {job}", found[job, 1000][0] / found[job, 100][0], 12)
        for job in ("compute", "merge")
    ]


def many_appends(folder):
    """The 1,000th append meets a store of 1,000 partitions, so that is what we append to."""
    row, seconds = np.ones((1, 256)), {}
    for count in (1, 1000):
        path = folder / f"appends-{count}"
        h5d.store(np.ones((count, 256)), path, ids=np.arange(count), partition_size=1)
        append, times = partial(h5d.store, row, path, ids=[0], mode="append"), []
        for _ in range(9):
            start = time.perf_counter()
            append()
            times.append(time.perf_counter() - start)
        seconds[count] = statistics.median(times)
    table("Milliseconds for an append", ["first", "1,000th"], [[f"{1000 * s:.0f}" for s in seconds.values()]])
    return [at_most("the 1,000th append / the first", seconds[1000] / seconds[1], 3)]


def one_mark(folder):
    s, found = h5d.store(da.zeros(10_000_000, chunks=1_000_000, dtype="u1"), folder / "marks"), {}
    for name in ("unmarked", "marked"):
        found[name] = timed(partial(h5d.read, h5d.merge(s.path, folder / f"{name}.h5"), rows=5))
        s.set_flags(3, "saturated")
    rows = [
        [name, f"{1000 * seconds:.1f}", f"{memory / MIB:.0f}"] for name, (seconds, memory) in found.items()
    ]
    table("One row of a merged file of 10 million", ["flags", "ms", "MiB"], rows)
    return [at_most("one row with a mark / without", found["marked"][0] / found["unmarked"][0], 1.5)]


def grid_memory(folder):
    x = da.random.default_rng(0).random((256, 512, 512), chunks=(256, 64, 64))
    path, block = folder / "volume", x.blocks[0, 0, 0].nbytes
    _, memory = timed(partial(h5d.store, x, path, partition_size="blocks", scheduler="sync"), runs=1)
    return [at_most("blocks of memory to store 512 MiB in blocks of 8 MiB", memory / block, 3)]


def million_chunks(folder):
    s = h5d.store(da.zeros(1_000_000, chunks=10_000, dtype="u1"), folder / "chunks", chunks=1)
    spent, lay_out = [], graph.lay_out

    def measured(*arguments):
        spent.extend(timed(partial(lay_out, *arguments), runs=1))

    with mock.patch.object(graph, "lay_out", measured):
        h5d.merge(s.path, folder / "chunks.h5")
    table("Laying out a million chunks", ["seconds", "MiB"], [[f"{spent[0]:.1f}", f"{spent[1] / MIB:.0f}"]])
    return []


def main():
    with workspace() as folder:
        parts = (
            against_zarr,
            metadata_calls,
            many_variables,
            many_appends,
            one_mark,
            grid_memory,
            million_chunks,
        )
        targets("Targets for changes and small things", [row for part in parts for row in part(folder)])


if __name__ == "__main__":
    main()
