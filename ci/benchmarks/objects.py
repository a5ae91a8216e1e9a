"""Time dumping and loading a list of integers, against plain h5py with one dataset per item."""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py

from dask_h5dist import objects

TARGET = 0.1


def packed(items: list[int], path: Path) -> list[int]:
    objects.dump(items, path)
    return objects.load(path)


def dataset_per_item(items: list[int], path: Path) -> list[int]:
    with h5py.File(path, "w") as file:
        for index, item in enumerate(items):
            file[str(index)] = item
    with h5py.File(path) as file:
        return [int(file[str(index)][()]) for index in range(len(file))]


def seconds(round_trip: Callable[[list[int], Path], list[int]], items: list[int]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        loaded = round_trip(items, Path(folder) / "list.h5")
        elapsed = time.perf_counter() - start
    if loaded != items:
        sys.exit(f"{round_trip.__name__} changed the list")
    return elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    items = list(range(parser.parse_args().items))
    ours, baseline = seconds(packed, items), seconds(dataset_per_item, items)
    print(f"{len(items):,} integers, dump and load")
    print(f"dask_h5dist.objects   {ours:8.3f} s")
    print(f"one dataset per item  {baseline:8.3f} s")
    print(f"ratio                 {ours / baseline:8.4f} (target: under {TARGET})")
    return 0 if ours < TARGET * baseline else 1


if __name__ == "__main__":
    sys.exit(main())
