"""Peak memory in blocks per running task, as the array doubles."""

from functools import partial

import dask
import dask.array as da
import workloads
from measure import at_most, clear, targets, timed, workspace

import dask_h5dist as h5d

BLOCK = workloads.frames(64)
TASKS = 2


def measure(blocks, folder):
    x = da.map_blocks(lambda: BLOCK + 1, chunks=((len(BLOCK),) * blocks, *BLOCK.shape[1:]), meta=BLOCK[:0])
    path, out = folder / "x", folder / "x.h5"
    jobs = {
        "store": (partial(h5d.store, x, path), partial(clear, path)),
        "load + max": (lambda: h5d.load(path).max().compute(),),
        "merge": (partial(h5d.merge, path, out), partial(clear, out)),
        "merge to zstd": (partial(h5d.merge, path, out, compression="zstd"), partial(clear, out)),
    }
    for name, job in jobs.items():
        per_task = timed(*job, runs=1)[1] / BLOCK.nbytes / TASKS
        yield at_most(f"{name}, {blocks} blocks of 32 MiB", per_task, 3)


def main():
    with workspace() as folder, dask.config.set(num_workers=TASKS):
        h5d.merge(h5d.store(BLOCK[:1], folder / "imports").path)
        targets(
            "Peak memory, in blocks per running task", [row for n in (16, 32) for row in measure(n, folder)]
        )


if __name__ == "__main__":
    main()
