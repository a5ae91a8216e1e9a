"""Merge against skerch's merge, and against copying the same bytes."""

import subprocess
from functools import partial

import dask.array as da
import workloads
from measure import at_least, at_most, clear, table, targets, timed, workspace
from peers import PEERS, DistributedHDF5Tensor

import dask_h5dist as h5d


def cat_and_sync(paths, out):
    with open(out, "wb") as file:
        subprocess.run(["cat", *paths], stdout=file, check=True)
    subprocess.run(["sync", out], check=True)


def main():
    seconds, ratios = [], []
    for name in ("frames", "field", "noise"):
        with workspace() as folder:
            x, out = (
                da.from_array(getattr(workloads, name)(1024), chunks=(32, -1, -1), name=False),
                folder / "out.h5",
            )
            store = h5d.store(x, folder / "ours")
            PEERS["skerch"].store(x, folder / "skerch")
            jobs = (
                partial(h5d.merge, store.path, out),
                partial(cat_and_sync, [partition.path for partition in store.partitions], out),
                partial(DistributedHDF5Tensor.merge, str(folder / "skerch" / "x_ALL.h5"), str(out)),
            )
            ours, cat, skerch = (timed(job, partial(clear, out), runs=7)[0] for job in jobs)
        seconds.append([name, f"{ours:.2f}", f"{cat:.2f}", f"{skerch:.2f}"])
        ratios += [
            at_least(f"{name}: speed / skerch", skerch / ours, 15),
            at_most(f"{name}: time / cat + sync", ours / cat, 2),
        ]
    table("Merging 512 MiB in 32 partitions, seconds", ["data", "h5dist", "cat + sync", "skerch"], seconds)
    targets("Targets for merge", ratios)


if __name__ == "__main__":
    main()
