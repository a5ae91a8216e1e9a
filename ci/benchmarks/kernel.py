"""The default codec against the fastest peers, in memory-backed files and on disk, and what bounds it.

Arguments choose among the parts `threads`, `disk`, `processes`, `kinds`, `sizes` and `locks`.
"""

import contextlib
import os
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import dask.array as da
import h5py
import numpy as np
import workloads
from measure import MIB, at_least, at_most, clear, in_turns, local_client, table, targets, workspace
from peers import CHUNK_ROWS, PEERS, on_workers

import dask_h5dist as h5d
from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.encode import encode_array
from dask_h5dist._codecs.pipeline import pipeline_for
from dask_h5dist._io.local import LocalWriter

ROWS, BLOCK_ROWS, RUNS = 1024, 32, 7
CORES = len(os.sched_getaffinity(0))
MEMORY = "/dev/shm"
OURS, RIVALS = "h5dist gzip", ("TensorStore Blosc-LZ4", "zarrs Blosc-LZ4")
FLOORS = {"frames": (1.25, 1.25), "field": (1, 1), "noise": (1.25, 1.1)}  # Store, load.
KINDS = ("turbulence", "doubles", "packed")


def without_decoding(path, x):
    """The limit of loading: read every partition, fill a block of the result's size, and take its maximum."""

    def block(file):
        out, stored = np.empty(x.chunksize, x.dtype), np.zeros(MIB, "u1")
        with open(file, "rb", buffering=0) as stream:
            share = -(-os.fstat(stream.fileno()).st_size * MIB // out.nbytes)
            for chunk in out.reshape(-1).view("u1").reshape(-1, MIB):
                stream.readinto(stored[:share])
                chunk[:] = stored
        with np.errstate(all="ignore"):
            return out.max()

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(block, path.glob("*-*.h5")))


def race(x, expected, folder, client=None):
    """For storing and for loading, each library's MiB/s."""
    paths = {label: folder / str(number) for number, label in enumerate((OURS, *RIVALS))}

    def load(label):
        assert PEERS[label].load(paths[label], x).max().compute() == expected

    stores = {n: (partial(PEERS[n].store, x, path), partial(clear, path)) for n, path in paths.items()}
    loads = {n: (partial(load, n),) for n in paths}
    if not client:
        loads["limit"] = (partial(without_decoding, paths[OURS], x),)
    found = [in_turns(jobs, runs=RUNS, client=client) for jobs in (stores, loads)]
    for path in paths.values():
        clear(path)
    return [{label: x.nbytes / MIB / seconds for label, (seconds, _) in times.items()} for times in found]


def report(title, results, floors):
    rows, verdicts = [], []
    for name, (stores, loads) in results.items():
        ratios = [found[OURS] / max(found[rival] for rival in RIVALS) for found in (stores, loads)]
        speeds = [f"{stores[label]:,.0f} / {loads[label]:,.0f}" for label in (OURS, *RIVALS)]
        share = f"{loads[OURS] / loads['limit']:.0%}" if "limit" in loads else ""
        rows.append([name, *speeds, "{:.2f} / {:.2f}".format(*ratios), share])
        if name in floors:
            verdicts += map(at_least, (f"{name}: store", f"{name}: load + max"), ratios, floors[name])
    header = ["data", "ours", "TensorStore", "zarrs", "ours / the faster", "share of the limit of loading"]
    table(f"{title}: MiB/s of store / of load + max", header, rows)
    if verdicts:
        targets(f"{title}: targets against the faster peer", verdicts)


def on_threads(title, makers, place, floors):
    results = {}
    for name, make in makers.items():
        values = make(ROWS)
        x = da.from_array(values, chunks=(BLOCK_ROWS, -1, -1), name=False)
        with workspace(place) as folder:
            results[name] = race(x, values.max(), folder)
    report(title, results, floors)


def on_processes():
    results = {}
    with local_client() as client, workspace(MEMORY) as folder:
        for name, make in named(FLOORS).items():
            x = on_workers(make, ROWS, BLOCK_ROWS)
            results[name] = race(x, x.max().compute(), folder, client)
    report("Worker processes, tmpfs", results, dict.fromkeys(FLOORS, (1, 1)))


def named(names):
    return {name: getattr(workloads, name) for name in names}


def real():
    """The real arrays, if the corpus of public files is at hand."""
    default = Path(__file__).parents[3] / "shared" / "corpus"
    corpus = Path(os.environ.get("H5DIST_CORPUS", default))
    return {name: partial(workloads.real, corpus, name) for name in workloads.REAL if corpus.is_dir()}


def zlib_speed(streams, size):
    return size / MIB / in_turns({0: (lambda: [zlib.decompress(stream) for stream in streams],)})[0][0]


def sizes():
    """Against the libraries, which code as version 0.1.0 did, and against zlib at level 4."""
    rows, verdicts = [], []
    for name, make in (named([*FLOORS, "mask", "tokens", *KINDS]) | real()).items():
        values, chunk_rows = (make(336), 42) if name == "tokens" else (make(16), CHUNK_ROWS)
        coding = values, (chunk_rows, *values.shape[1:]), pipeline_for("gzip", values.itemsize)
        ours = [b"".join(chunk.parts) for chunk in encode_array(*coding)]
        with mock.patch.object(kernel, "in_use", False):
            libraries = [b"".join(chunk.parts) for chunk in encode_array(*coding)]
        level_4 = [zlib.compress(zlib.decompress(stream), 4) for stream in ours]
        size, *others = (sum(map(len, streams)) for streams in (ours, libraries, level_4))
        speeds = [zlib_speed(streams, values.nbytes) for streams in (ours, libraries)]
        ratios = [f"{size / other:.2f}" for other in others]
        rows.append([name, f"{size / values.nbytes:.3f}", *ratios, f"{speeds[0] / speeds[1]:.2f}"])
        verdicts.append(at_most(f"{name}: size / ISA-L's", size / others[0], 1.02))
    table("Sizes", ["data", "size / raw", "/ ISA-L's", "/ gzip 4's", "zlib's speed on it / on ISA-L's"], rows)
    targets("Targets for sizes", verdicts)


def locked_share(job):
    """The share of one thread's processor time that is spent outside the calls that hold neither lock."""
    free = []

    def timed(function, is_free=lambda **options: True):
        def wrapper(*args, **options):
            start = time.thread_time()
            result = function(*args, **options)
            free.append((time.thread_time() - start) * is_free(**options))
            return result

        return wrapper

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (kernel.compiled, "read_chunks"),
            (kernel.compiled, "code_chunks"),
            (os, "fsync"),
        ):
            stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        # Chunks are written as final. HDF5's own writes are not, and hold its lock.
        write = timed(LocalWriter.write, lambda final=False: final)
        stack.enter_context(mock.patch.object(LocalWriter, "write", write))
        start = time.thread_time()
        job()
        return 100 * (1 - sum(free) / (time.thread_time() - start))


def locks():
    verdicts = []
    for name, make in named(FLOORS).items():
        values = make(ROWS)
        for rows in (BLOCK_ROWS, 8 * BLOCK_ROWS):
            x = da.from_array(values, chunks=(rows, -1, -1), name=False)
            with workspace(MEMORY) as folder:
                store = partial(h5d.store, x, scheduler="sync", progress=False)
                shares = {
                    "store": min(locked_share(partial(store, folder / path)) for path in "ab"),
                    "read": min(locked_share(partial(h5d.read, folder / p, decomp_threads=1)) for p in "ab"),
                }
                with h5py.File(h5d.Store(folder / "a").master) as file:
                    assert (file["data"][-1] == values[-1]).all()
            size = f"partitions of {rows // 2} MiB"
            verdicts += [at_most(f"{name}: {job}, {size}", share, 5) for job, share in shares.items()]
    targets("Percent of processor time that holds the GIL or h5py's lock", verdicts)


PARTS = {
    "threads": lambda: on_threads("Threads, tmpfs", named(FLOORS), MEMORY, FLOORS),
    "disk": lambda: on_threads("Threads, disk", named(FLOORS), None, {}),
    "processes": on_processes,
    "kinds": lambda: on_threads("Other data, threads, tmpfs", named(KINDS) | real(), MEMORY, {}),
    "sizes": sizes,
    "locks": locks,
}

if __name__ == "__main__":
    print(f"\n{h5d.gzip_coder()}")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
