"""Store and load against the peers, and against the bare codec. Given a path, it draws the chart."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import NamedTuple

import dask.array as da
import imagecodecs
import numpy as np
import workloads
from isal import isal_zlib
from measure import (
    MIB,
    at_least,
    at_most,
    clear,
    evict,
    in_turns,
    local_client,
    size_of,
    table,
    targets,
    timed,
    workspace,
)
from peers import CHUNK_ROWS, PEERS, on_workers

WORKLOADS = ("frames", "field", "noise")
ROWS, BLOCK_ROWS = 1024, 32
TOTAL = ROWS // 2  # MiB.
CORES = len(os.sched_getaffinity(0))
TURNS = 21
OURS = "h5dist gzip"


class Result(NamedTuple):
    store: float  # MiB/s.
    warm: float
    cold: float
    size: float  # MiB.
    store_memory: float
    load_memory: float


def measure(peers, x, expected, folder, client=None):
    paths = {label: folder / str(number) for number, label in enumerate(peers)}

    def store(label):
        peers[label].store(x, paths[label])

    def load(label):
        assert peers[label].load(paths[label], x).max().compute() == expected

    def turns(job, *before, **options):
        jobs = {n: (partial(job, n), *(partial(step, paths[n]) for step in before)) for n in peers}
        return in_turns(jobs, client=client, **options)

    stores = turns(store, clear)
    os.sync()
    warm, cold = turns(load), turns(load, evict, runs=3)
    results = {}
    for label, path in paths.items():
        speeds = (TOTAL / found[label][0] for found in (stores, warm, cold))
        results[label] = Result(*speeds, size_of(path) / MIB, stores[label][1] / MIB, warm[label][1] / MIB)
        clear(path)
    return results


def against_codec(values, x, path):
    """Our speed over that of a codec alone, on all cores and on bytes that are shuffled already.

    *Bare* is plain ISA-L at level 1, and libdeflate on its output. They take turns with us. Each ratio comes
    with the codec's MiB/s.
    """
    planes = values.itemsize
    chunks = values.reshape(ROWS // CHUNK_ROWS, -1).view("u1").reshape(ROWS // CHUNK_ROWS, -1, planes)
    shuffled = [np.ascontiguousarray(chunk.T).reshape(-1) for chunk in chunks]
    plain = [isal_zlib.compress(chunk, 1) for chunk in shuffled]

    def deflate(core):
        for chunk in shuffled[core::CORES]:
            isal_zlib.compress(chunk, 1)

    def inflate(core):
        out = np.empty_like(shuffled[0])
        for chunk in plain[core::CORES]:
            imagecodecs.deflate_decode(chunk, out=out)

    def on_all_cores(codec):
        return timed(lambda: list(pool.map(codec, range(CORES))), runs=1)[0]

    def turns(label, bare, *ours):
        times = [(on_all_cores(bare), timed(*ours, runs=1)[0]) for _ in range(TURNS)]
        return {label: (median(codec / own for codec, own in times), TOTAL / median(t[0] for t in times))}

    def load():
        PEERS[OURS].load(path, x).max().compute()

    with ThreadPoolExecutor(CORES) as pool:
        store = partial(PEERS[OURS].store, x, path)
        ratios = turns("store / bare deflate", deflate, store, partial(clear, path))
        ratios |= turns("load / bare inflate", inflate, load)
    clear(path)
    return ratios


def report(title, results):
    header = [
        "data",
        "library",
        "store MiB/s",
        "load + max, warm",
        "cold",
        "file MiB",
        "memory MiB: store",
        "load",
    ]
    table(title, header, [[*key, *(f"{value:,.0f}" for value in result)] for key, result in results.items()])


def judge(results, limits):
    rows = []
    for name in WORKLOADS:
        ours, plain, zarr = (results[name, peer] for peer in (OURS, "Dask + h5py", "Zarr defaults"))
        rows += [
            at_least(f"{name}: store / Dask + h5py", ours.store / plain.store, 10),
            at_most(f"{name}: size / Dask + h5py", ours.size / plain.size, 1.15),
            at_least(
                f"{name}: store / Zarr defaults", ours.store / zarr.store, 1.5 if name == "frames" else 1.2
            ),
            at_least(f"{name}: load / Dask + h5py", ours.warm / plain.warm, 3),
            at_least(f"{name}: load / Zarr defaults", ours.warm / zarr.warm, 1.2),
        ]
        for label, (ratio, speed) in limits.get(name, {}).items():
            rows.append(at_least(f"{name}: {label} ({speed:,.0f} MiB/s)", ratio, 0.75))
    targets("Targets for gzip, on threads", rows)


def draw(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 6.2), layout="constrained")
    columns = {
        "store": "store, MiB/s",
        "warm": "load + max, MiB/s",
        "size": "file size, MiB (less is better)",
    }
    colours = ["#1f6f8b" if peer.startswith("h5dist") else "#b8bec4" for peer in PEERS]
    for name, row in zip(WORKLOADS, figure.subplots(3, 3, sharey=True, sharex="col"), strict=True):
        for (field, label), axes in zip(columns.items(), row, strict=True):
            bars = axes.barh(
                list(PEERS), [getattr(results[name, peer], field) for peer in PEERS], color=colours
            )
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
            axes.set_title(f"{name}: {label}", loc="left", fontsize=10)
            axes.set(xticks=[], xmargin=0.18, ylim=(len(PEERS) - 0.4, -0.6))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"{TOTAL} MiB on {CORES} threads, warm cache", fontsize=11)
    figure.savefig(path, dpi=100)


def main(chart=None):
    threads, cluster, limits = {}, {}, {}
    with workspace() as folder:
        for name in WORKLOADS:
            values = getattr(workloads, name)(ROWS)
            x = da.from_array(values, chunks=(BLOCK_ROWS, -1, -1), name=False)
            found = measure(PEERS, x, values.max(), folder)
            threads |= {(name, label): result for label, result in found.items()}
            if name != "noise":
                limits[name] = against_codec(values, x, folder / "x")
        report("On threads", threads)
        judge(threads, limits)
        with local_client() as client:
            for name in WORKLOADS:
                x = on_workers(getattr(workloads, name), ROWS, BLOCK_ROWS)
                peers = {label: peer for label, peer in PEERS.items() if peer.on_cluster}
                found = measure(peers, x, x.max().compute(), folder, client)
                cluster |= {(name, label): result for label, result in found.items()}
        report("On a cluster of processes", cluster)
    if chart:
        draw(threads, chart)


if __name__ == "__main__":
    main(*sys.argv[1:])
