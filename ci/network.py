"""Race writers across two FUSE mounts of one SeaweedFS on 127.0.0.1, which stand for two nodes.

    python ci/network.py WEED [--rounds 5] [--cache-seconds 60] [--only NAME ...]

`ci/network` installs the program WEED and runs this. Each node is a process with a mount and a host name of
its own. Results are read through a new mount, which has nothing cached. It fails if a race in `PROMISED`
does.
"""

import argparse
import itertools
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from seaweed import HOST, running, server

import dask_h5dist as h5d

WRITES = 4  # By each node in a round.
SETTLE_SECONDS = 1  # For a mount to hear of what the other has done.


@contextmanager
def mount(weed, filer, folder, cache_seconds):
    (point := folder / "mount").mkdir(parents=True)
    command = [weed, "mount", f"-filer={filer}", f"-dir={point}", f"-cacheDir={folder}"]
    command += [f"-localSocket={folder}/mount.sock", f"-cacheMetaTtlSec={cache_seconds}"]
    with running(command, folder / "mount.log", lambda: os.path.ismount(point)):
        try:
            yield point
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)  # Without fusermount, `weed` cannot.


def become_node(name):
    socket.gethostname = lambda: name  # So that neither node can tell whether the other's writers live.
    dask.config.set(scheduler="sync")


def outcome(call, *args, **options):
    try:
        call(*args, **options)
    except h5d.ConflictError:
        return "refused"
    except (h5d.H5DistError, OSError) as error:
        if "is a merged file" in str(error):
            return "refused"
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        return type(error).__name__
    return "accepted"


def value_of(node, turn):
    return 1 + node * WRITES + turn


def append(path, node, turn):
    h5d.store(np.full((1, 2), value_of(node, turn)), path, mode="append")


def write_own_partition(path, node, turn):
    h5d.Store(path)[node * WRITES + turn, 0] = value_of(node, turn)


def write_shared_partition(path, node, turn):
    h5d.Store(path)[turn, node] = value_of(node, turn)


def merge_or_write(path, node, turn):
    if node:
        write_own_partition(path, node, turn)
    else:
        h5d.merge(path, delete_partitions=True)


def complete(path):
    h5d.store(np.zeros((2 * WRITES, 2), int), path, partition_size=WRITES)


def unfinished(path):
    h5d.create(path, (2 * WRITES, 2), int, partition_size=WRITES, fillvalue=0)


# Each has how the store is made, what a node does in its turn, and whether the nodes work at the same time.
RACES = {
    "appends in turn": (complete, append, False),
    "regions in turn": (complete, write_shared_partition, False),
    "own unfinished partitions": (unfinished, write_own_partition, True),
    "shared unfinished partition": (unfinished, write_shared_partition, True),
    "appends": (complete, append, True),
    "regions, own partitions": (complete, write_own_partition, True),
    "regions, shared partition": (complete, write_shared_partition, True),
    "merge and regions": (complete, merge_or_write, True),
}


def work(call, path, node, start):
    """The outcome of each value that a node tries to write."""
    time.sleep(max(0, start - time.time()))
    if call is merge_or_write and not node:
        return {"merge": outcome(call, path, node, 0)}
    return {value_of(node, turn): outcome(call, path, node, turn) for turn in range(WRITES)}


def race(name, folder, nodes, mounts):
    make, call, at_once = RACES[name]
    nodes[0].submit(make, mounts[0] / folder).result()
    time.sleep(SETTLE_SECONDS)
    futures, start = [], time.time() + 0.1
    for number, node in enumerate(nodes):
        futures.append(node.submit(work, call, mounts[number] / folder, number, start))
        if not at_once:
            futures[-1].result()
            time.sleep(SETTLE_SECONDS)
    return futures[0].result() | futures[1].result()


def verdict(path, outcomes):
    found = set(h5d.read(path, unwritten="allow").ravel().tolist()) - {0}
    if not found <= outcomes.keys():
        return "WRONG VALUE"
    if {value for value, result in outcomes.items() if result == "accepted"} - found - {"merge"}:
        return "LOST WRITE"
    return "whole"


@contextmanager
def cluster_on(mounts, folder):
    """A client with a worker for each mount. Each has a mount namespace, and sees its own at one path."""
    local = {"host": HOST, "protocol": "tcp://", "dashboard_address": f"{HOST}:0", "silence_logs": 50}
    with LocalCluster(n_workers=0, **local) as cluster, Client(cluster) as client, ExitStack() as stack:
        for count, point in enumerate(mounts, 1):
            command = [
                "unshare",
                "--mount",
                "sh",
                "-c",
                'mount --bind "$1" "$2" && shift 2 && exec "$@"',
                "sh",
            ]
            command += [point, mounts[0], sys.executable, "-m", "distributed.cli.dask_worker"]
            command += [cluster.scheduler_address, "--host", HOST, "--dashboard-address", f"{HOST}:0"]
            command += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--local-directory", folder]
            log = folder / f"worker-{count}.log"
            stack.enter_context(running(command, log, lambda count=count: len(client.nthreads()) == count))
        yield


X = np.random.default_rng(0).integers(1, 1000, (32, 500))

# One call whose tasks run on both nodes, and the rows that it makes of a store of X.
JOBS = {
    "cluster: overwrite": (lambda path: h5d.store(da.from_array(-X, (4, -1)), path, mode="w"), -X),
    "cluster: append": (
        lambda path: h5d.store(da.from_array(-X, (4, -1)), path, mode="append"),
        np.vstack([X, -X]),
    ),
    "cluster: region": (lambda path: h5d.Store(path).__setitem__(..., da.from_array(-X, (4, -1))), -X),
    "cluster: merge": (h5d.merge, X),
    "cluster: deleting merge": (partial(h5d.merge, delete_partitions=True), X),
}

# The others need a coherent file system, and show what happens without one.
PROMISED = {"appends in turn", "regions in turn", "own unfinished partitions"}
PROMISED |= {"cluster: overwrite", "cluster: append", "cluster: region"}


def run_job(name, path):
    """The outcomes of storing X, and then of the job."""
    stored = outcome(h5d.store, da.from_array(X, (4, -1)), path)
    time.sleep(SETTLE_SECONDS)
    return {"store": stored, "job": outcome(JOBS[name][0], path)}


def job_verdict(name, path, outcomes):
    allowed = [JOBS[name][1]] if outcomes["job"] == "accepted" else [JOBS[name][1], X]
    found = h5d.read(path)
    return "whole" if any(np.array_equal(found, values) for values in allowed) else "WRONG VALUE"


def report(name, rounds, point):
    """Print what became of the rounds, and return whether all are whole."""
    verdicts = Counter()
    for folder, outcomes in rounds.items():
        try:
            verdicts[(partial(job_verdict, name) if name in JOBS else verdict)(point / folder, outcomes)] += 1
        except h5d.H5DistError as error:
            verdicts[f"UNREADABLE ({type(error).__name__})"] += 1
    calls = Counter(result for outcomes in rounds.values() for result in outcomes.values())
    print(f"{name}: rounds {dict(verdicts)}, calls {dict(calls)}", flush=True)
    return set(verdicts) == {"whole"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("weed")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache-seconds", type=int, default=60)
    parser.add_argument("--only", nargs="+", choices=[*RACES, *JOBS], default=[*RACES, *JOBS])
    options = parser.parse_args()
    results = {name: {} for name in options.only}

    def rounds_of(names):
        chosen = itertools.product([name for name in names if name in results], range(options.rounds))
        return [(name, f"s{options.only.index(name)}-{number}") for name, number in chosen]

    with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
        root, context = Path(temporary), multiprocessing.get_context("spawn")
        filer, _ = stack.enter_context(server(options.weed, root))

        def new_mount(name):
            return stack.enter_context(mount(options.weed, filer, root / name, options.cache_seconds))

        mounts = [new_mount(name) for name in "ab"]
        nodes = [stack.enter_context(ProcessPoolExecutor(1, context, become_node, (name,))) for name in "ab"]
        for node in nodes:
            node.submit(int).result()
        for name, folder in rounds_of(RACES):
            results[name][folder] = race(name, folder, nodes, mounts)
        with cluster_on(mounts, root):
            for name, folder in rounds_of(JOBS):
                results[name][folder] = run_job(name, mounts[0] / folder)
        fresh = new_mount("fresh")
        broken = {name for name, rounds in results.items() if not report(name, rounds, fresh)}
    return int(bool(broken & PROMISED))


if __name__ == "__main__":
    sys.exit(main())
