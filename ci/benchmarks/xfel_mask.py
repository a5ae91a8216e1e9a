"""Read the compressed mask of a detector module, here and with EXtra-data. The target is 3x."""

from functools import partial

import extra_data
import h5py
import numpy as np
import workloads
from extra_data.tests.mockdata import write_file
from extra_data.tests.mockdata.detectors import AGIPDModule
from measure import MIB, evict, in_turns, local_client, table, workspace

from dask_h5dist import xfel

DEVICE = "SPB_DET_AGIPD1M-1/DET/0CH0"
SOURCE, KEY = f"{DEVICE}:xtdf", "image.mask"
FRAMES_PER_TRAIN, FILES, TRAINS = 32, 2, 32  # A train is 8 MiB.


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


def measure(label, jobs, folder, size, client=None):
    warm = in_turns({name: (job,) for name, job in jobs.items()}, client=client)
    cold = in_turns({name: (job, partial(evict, folder)) for name, job in jobs.items()}, client=client)
    for name, (seconds, memory) in warm.items():
        values = size / seconds, size / cold[name][0], memory
        yield [label, name, *(f"{value / MIB:,.0f}" for value in values)]


def compare(folder):
    keys = {
        "h5dist": xfel.open_run(folder)[SOURCE, KEY],
        "EXtra-data": extra_data.RunDirectory(folder, parallelize=False)[SOURCE, KEY],
    }
    np.testing.assert_array_equal(*(key.ndarray() for key in keys.values()))
    size = keys["h5dist"].nbytes
    yield from measure("`ndarray()`", {name: key.ndarray for name, key in keys.items()}, folder, size)
    with local_client() as client:
        jobs = {name: key.dask_array().max().compute for name, key in keys.items()}
        for job in jobs.values():
            job()  # Workers import a library with their first task.
        yield from measure("`dask_array().max()` on processes", jobs, folder, size, client)


def main():
    rows = []
    for shuffle in (False, True):
        with workspace() as folder:
            write_run(folder, TRAINS, shuffle)
            rows += [["shuffle + gzip" if shuffle else "gzip", *row] for row in compare(folder)]
    header = ["mask", "job", "library", "warm MiB/s", "cold", "memory MiB"]
    table(f"{FILES * TRAINS * 8} MiB in {FILES} files", header, rows)


if __name__ == "__main__":
    main()
