"""Timing, memory and reporting that the benchmarks share."""

import contextlib
import ctypes
import itertools
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

MIB = 1 << 20
RUNS = 5
PATIENCE = 10  # Seconds after which a slow job is not repeated further.


@contextlib.contextmanager
def workspace(place=None):
    """A scratch folder, by default among the temporary files. Set TMPDIR to measure another disk."""
    with tempfile.TemporaryDirectory(prefix="h5dist-benchmark-", dir=place) as folder:
        yield Path(folder)


def files_of(path):
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def size_of(path):
    return sum(file.stat().st_size for file in files_of(path))


def clear(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()


def evict(path):
    """Drop files from the page cache."""
    os.sync()
    for file in files_of(path):
        with open(file, "rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def forget_indexes():
    """Make our reader list chunks again, as it must in a new process."""
    if cache := sys.modules.get("dask_h5dist._io.cache"):
        cache.parsed.reset()


def _status(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def reset_peak():
    """Start a new record of this process's peak memory; return what it uses now."""

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status("VmRSS")


def peak():
    return _status("VmHWM")


def in_turns(jobs, *, runs=RUNS, patience=PATIENCE, client=None):
    """For each named job, its median seconds and how far its first run raised the memory of all processes.

    A job is a function, then any to call before it. Jobs take turns, since a shared machine's speed drifts.
    """

    def everywhere(func):
        return [func(), *(client.run(func).values() if client else ())]

    times, memory = {name: [] for name in jobs}, {}
    for turn, (name, (job, *preparations)) in itertools.product(range(runs), jobs.items()):
        if sum(times[name]) >= patience:
            continue
        for prepare in preparations:
            prepare()
        everywhere(forget_indexes)
        base = 0 if turn else sum(everywhere(reset_peak))
        start = time.perf_counter()
        job()
        times[name].append(time.perf_counter() - start)
        if not turn:
            memory[name] = sum(everywhere(peak)) - base
    return {name: (statistics.median(times[name]), memory[name]) for name in jobs}


def timed(*job, **options):
    """`in_turns` for a single job."""
    return in_turns({None: job}, **options)[None]


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def at_least(what, found, target):
    return what, f"{found:.2f}", f"at least {target}", "met" if found >= target else "MISSED"


def at_most(what, found, target):
    return what, f"{found:.2f}", f"at most {target}", "met" if found <= target else "MISSED"


def targets(title, rows):
    table(title, ["ratio", "measured", "target", ""], rows)


@contextlib.contextmanager
def local_client(**options):
    """One single-threaded worker process per core."""
    from distributed import Client, LocalCluster

    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # So that workers can import these modules.
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    workers = {"n_workers": len(os.sched_getaffinity(0)), "threads_per_worker": 1, "silence_logs": 40}
    with LocalCluster(**loopback, **workers, **options) as cluster, Client(cluster) as client:
        yield client
