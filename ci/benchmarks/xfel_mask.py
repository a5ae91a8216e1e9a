"""Read the compressed mask of a detector module, here and with EXtra-data. The target is 3x."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import dask.system
import extra_data
import h5py
import numpy as np
import workloads
from extra_data.tests.mockdata import write_file
from extra_data.tests.mockdata.detectors import AGIPDModule

from dask_h5dist import xfel

DEVICE = "SPB_DET_AGIPD1M-1/DET/0CH0"
SOURCE, KEY = f"{DEVICE}:xtdf", "image.mask"
FRAMES_PER_TRAIN, FILES = 32, 2


def write_run(folder, trains, shuffle):
    """Sequence files as the calibration pipeline writes them: gzip level 1, a frame in each chunk."""
    frames = workloads.mask(trains * FRAMES_PER_TRAIN // 2).reshape(-1, 512, 128)
    name = f"INSTRUMENT/{SOURCE}/image/mask"
    for number in range(FILES):
        path = folder / f"CORR-R0001-AGIPD00-S{number:05}.h5"
        module = AGIPDModule(DEVICE, frames_per_train=FRAMES_PER_TRAIN, raw=False)
        write_file(path, [module], trains, 10000 + number * trains, format_version="1.2")
        with h5py.File(path, "r+") as file:
            del file[name]
            options = {"compression": "gzip", "compression_opts": 1, "shuffle": shuffle}
            file.create_dataset(name, data=frames, chunks=(1, 512, 128), **options)


def compare(folder, repeats):
    ours, theirs = xfel.open_run(folder), extra_data.RunDirectory(folder, parallelize=False)
    readers = {
        "EXtra-data": lambda: theirs[SOURCE, KEY].ndarray(),
        "dask_h5dist": lambda: ours[SOURCE, KEY].ndarray(),
        "dask_h5dist, 1 thread": lambda: ours[SOURCE, KEY].ndarray(decomp_threads=1),
    }
    np.testing.assert_array_equal(readers["dask_h5dist"](), readers["EXtra-data"]())
    seconds = {name: [] for name in readers}
    for _ in range(repeats):  # In turns, so that a busy moment hurts all alike.
        for name, read in readers.items():
            start = time.perf_counter()
            read()
            seconds[name].append(time.perf_counter() - start)
    baseline, size = statistics.median(seconds["EXtra-data"]), ours[SOURCE, KEY].nbytes
    for name, times in seconds.items():
        median = statistics.median(times)
        print(f"  {name:22} {size / median / 1e6:6.0f} MB/s {baseline / median:5.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trains", type=int, default=32, help="in each of two files; a train is 8 MiB")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write the run; by default the temporary folder")
    options = parser.parse_args()
    print(f"{FILES * options.trains * 8} MiB, {dask.system.cpu_count()} cores, files in the page cache")
    for shuffle in (False, True):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            write_run(Path(folder), options.trains, shuffle)
            print("shuffle + gzip" if shuffle else "gzip")
            compare(folder, options.repeats)


if __name__ == "__main__":
    main()
