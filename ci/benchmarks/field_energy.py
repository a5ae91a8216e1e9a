"""Time the field energy of six gzip datasets, four times the cluster's memory, against Dask over h5py."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import dask.array as da
import h5py
import numpy as np
import workloads
from dask.utils import format_bytes, parse_bytes
from distributed import Client, LocalCluster

from dask_h5dist import mapreduce, structured

TARGET = 2.5
NAMES = [f"fields/{field}/{axis}" for field in "EB" for axis in "xyz"]
ROW_BYTES, CHUNK_ROWS = 512 << 10, 2


def write(path: Path, rows: int) -> float:
    """An ordinary file in h5py's shuffle and gzip. Returns its energy."""
    period, energy = workloads.DISTINCT, 0.0
    with h5py.File(path, "w") as file:
        for seed, name in enumerate(NAMES):
            base = workloads.field(period, seed)
            shape, chunks = (rows, *base.shape[1:]), (CHUNK_ROWS, *base.shape[1:])
            dataset = file.create_dataset(
                name, shape, base.dtype, chunks=chunks, shuffle=True, compression="gzip"
            )
            dataset[:period] = base
            # The rows repeat, so each chunk need be compressed only once.
            for row in range(period, rows, CHUNK_ROWS):
                dataset.id.write_direct_chunk(
                    (row, 0, 0), dataset.id.read_direct_chunk((row % period, 0, 0))[1]
                )
            energy += np.square(base, dtype="f8").sum() * (rows // period)
    return float(energy)


def squares(block: Any) -> Any:
    """The arithmetic, which is the same on both sides."""
    return np.vecdot(block, block).sum(dtype="f8")


def ours(path: Path) -> float:
    fields = structured.open(path, "fields")
    return float(
        mapreduce.map_reduce(lambda b: sum(map(squares, b.leaves.values())), np.add, fields).compute()
    )


class Reopening:
    """An h5py dataset that can travel to a worker."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        with h5py.File(path) as file:
            self.shape, self.dtype, self.ndim = file[name].shape, file[name].dtype, file[name].ndim

    def __getitem__(self, key: Any) -> Any:
        with h5py.File(self.path) as file:
            return file[self.name][key]


def dask_over_h5py(path: Path) -> float:
    """In blocks of 16 MiB, since Dask's default of 128 MiB crowds such small workers."""
    arrays = [da.from_array(Reopening(path, name), (32, -1, -1), meta=np.ndarray) for name in NAMES]
    sums = [
        x.map_blocks(lambda b: squares(b).reshape(1, 1, 1), chunks=(1, 1, 1), meta=np.empty((0, 0, 0))).sum()
        for x in arrays
    ]
    return float(sum(sums).compute())


def spills(dask_worker: Any) -> int:
    return int(dask_worker.data.cumulative_metrics.get(("disk-write", "count"), 0))


def measure(
    energy: Callable[[Path], float], path: Path, expected: float, repeats: int, **cluster: Any
) -> tuple[float, int, int]:
    """The best time, and the restarts and spills of all runs, on a cluster of its own."""
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(silence_logs=50, **local, **cluster) as running, Client(running) as client:
        before, times = set(client.scheduler_info(n_workers=-1)["workers"]), []
        for _ in range(repeats):
            start = time.perf_counter()
            found = energy(path)
            times.append(time.perf_counter() - start)
            if not np.isclose(found, expected, rtol=1e-5):
                sys.exit(f"{energy.__name__} found {found}, not {expected}")
        spilled = client.run(spills)
        return min(times), len(before - set(spilled)), sum(spilled.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=parse_bytes, default="1GiB", help="the cluster's limit")
    parser.add_argument("--times", type=float, default=4, help="the data's size over that limit")
    parser.add_argument("--cores", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--folder", help="where to put the file")
    args = parser.parse_args()
    period_bytes = len(NAMES) * ROW_BYTES * workloads.DISTINCT
    periods = int(np.ceil(args.times * args.memory / period_bytes))
    passed = True
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        path = Path(folder) / "fields.h5"
        expected = write(path, periods * workloads.DISTINCT)
        print(f"{format_bytes(periods * period_bytes)} of fields, {format_bytes(args.memory)} of memory")
        # Threads suffer from h5py's lock and processes do not, so both are shown.
        for workers in sorted({1, args.cores}):
            threads = args.cores // workers
            cluster = {
                "n_workers": workers,
                "threads_per_worker": threads,
                "memory_limit": args.memory // workers,
            }
            print(f"{workers} worker(s) of {threads} thread(s)")
            results = [measure(f, path, expected, args.repeats, **cluster) for f in (ours, dask_over_h5py)]
            for label, (seconds, restarts, spilled) in zip(
                ("map_reduce", "Dask over h5py"), results, strict=True
            ):
                print(f"  {label:15} {seconds:7.2f} s  {restarts} restarts  {spilled} spills")
            ratio = results[1][0] / results[0][0]
            print(f"  {'ratio':15} {ratio:7.2f}    (target: at least {TARGET}, with no restarts or spills)")
            passed &= ratio >= TARGET and not any(results[0][1:])
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
