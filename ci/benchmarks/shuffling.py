"""Shuffling and iterating `tokens` in Model Zoo's shards, against h5py."""

import os
import time
from functools import partial

import h5py
import numpy as np
import workloads
from measure import MIB, at_least, at_most, clear, table, targets, timed, workspace

import dask_h5dist as h5d
from dask_h5dist.training import Samples, batches

FILES, ROWS = 8, 1024  # 192 MiB in all.
LIMIT = 48 * MIB  # Per task.
BATCH = 64


def write_shards(folder, files):
    """As Model Zoo does. Later files repeat the first ones, which makes no difference to a shuffle."""
    folder.mkdir()
    for index in range(files):
        path = folder / f"part-{index}.h5"
        if index >= FILES:
            path.write_bytes((folder / f"part-{index % FILES}.h5").read_bytes())
            continue
        data = workloads.tokens(ROWS, seed=index)
        with h5py.File(path, "w") as file:
            file.attrs["n_examples"] = ROWS
            file.create_dataset("data", data=data, chunks=(1, *data.shape[1:]), compression="gzip")
    return sorted(folder.iterdir())


def read_whole(paths):
    for path in paths:
        with h5py.File(path) as file:
            file["data"][:]


def read_singly(paths):
    """Per-sample random reads at their best: every file is opened once."""
    files = [h5py.File(path) for path in paths]
    datasets = [file["data"] for file in files]
    order = np.random.default_rng(0).permutation(FILES * ROWS)
    for batch in order.reshape(-1, BATCH).tolist():
        np.stack([datasets[row // ROWS][row % ROWS] for row in batch])
    for file in files:
        file.close()


def read_samples(folder):
    samples = Samples(folder)
    for batch in np.random.default_rng(0).permutation(len(samples)).reshape(-1, BATCH).tolist():
        np.stack(samples.__getitems__(batch))


def read_batches(folder, **options):
    for _ in batches(folder, BATCH, **options):
        pass


def with_cpu(job, before=lambda: None):
    """Median seconds, the least CPU seconds, and the rise in memory."""
    used = []

    def counted():
        start = time.process_time()
        job()
        used.append(time.process_time() - start)

    seconds, memory = timed(counted, before)
    return seconds, min(used), memory


def speed(folder):
    source, out = folder / "in", folder / "out"
    paths = write_shards(source, FILES)
    shuffle = partial(h5d.shuffle, source, out, partitions=FILES, progress=False)
    results = {
        "h5py, whole files": with_cpu(partial(read_whole, paths)),
        "shuffle to shards": with_cpu(partial(shuffle, layout="shards"), partial(clear, out)),
        "shuffle to a store": with_cpu(partial(shuffle, layout="store"), partial(clear, out)),
        "h5py, random samples": with_cpu(partial(read_singly, paths)),
        "Samples, random batches": with_cpu(partial(read_samples, source)),
        "batches": with_cpu(partial(read_batches, source)),
        "batches, one thread": with_cpu(partial(read_batches, source, threads=1)),
    }
    rows = [
        [name, f"{seconds:.3f}", f"{cpu:.3f}", f"{FILES * ROWS / seconds:,.0f}"]
        for name, (seconds, cpu, _) in results.items()
    ]
    table(
        "192 MiB of tokens, one row per gzip chunk", ["job", "seconds", "CPU seconds", "rows a second"], rows
    )
    seconds = {name: result[0] for name, result in results.items()}
    return [
        *(
            at_most(f"{name} / h5py reading the input", seconds[name] / seconds["h5py, whole files"], 1)
            for name in ("shuffle to shards", "shuffle to a store")
        ),
        at_least(
            "batches / h5py random samples, rows a second",
            seconds["h5py, random samples"] / seconds["batches"],
            2,
        ),
        at_least(
            "Samples / h5py random samples, rows a second",
            seconds["h5py, random samples"] / seconds["Samples, random batches"],
            1.5,
        ),
    ]


def growth(folder):
    """Into two outputs, so that each is larger than the limit too."""
    threads, rows, ratios, out = len(os.sched_getaffinity(0)), [], [], folder / "out"
    sizes = {times: times * LIMIT // (24 * MIB) for times in (10, 40)}
    for times, files in sizes.items():
        write_shards(folder / f"in-{times}", files)
    for layout, options in {"shards": {}, "store": {"compression": "zstd"}}.items():
        found = {}
        for times in sizes:
            job = partial(h5d.shuffle, folder / f"in-{times}", out, partitions=2, layout=layout, **options)
            found[times] = timed(
                partial(job, memory_limit=LIMIT, progress=False), partial(clear, out), runs=3
            )
            rows.append(
                [layout, times, times * LIMIT // MIB, f"{found[times][0]:.2f}", found[times][1] // MIB]
            )
        most = max(memory for _, memory in found.values())
        ratios += [
            at_most(f"{layout}: memory per task / limit", most / threads / LIMIT, 1),
            at_most(f"{layout}: time for 4 times the data", found[40][0] / found[10][0], 4.8),
        ]
    table(
        f"A limit of {LIMIT // MIB} MiB on {threads} threads; the store is zstd, so every row is coded anew",
        ["layout", "data / limit", "MiB of data", "seconds", "MiB of memory"],
        rows,
    )
    return ratios


def main():
    with workspace() as folder:
        ratios = speed(folder)
    with workspace() as folder:
        ratios += growth(folder)
    targets("Targets for shuffling", ratios)


if __name__ == "__main__":
    main()
