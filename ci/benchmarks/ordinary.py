"""`read` against h5py, on files that h5py wrote with one row a chunk, or in chunks of 4 KiB."""

from functools import partial

import h5py
import workloads
from measure import MIB, at_least, in_turns, table, targets, workspace

import dask_h5dist as h5d

GZIP = {"compression": "gzip", "shuffle": True}
CASES = {  # Workload, rows, filters, target.
    "frames": ("frames", 1024, GZIP, 3),
    "mask": ("mask", 1024, GZIP, 5),
    "tokens": ("tokens", 8192, {"compression": "gzip"}, 2.5),
    "uncompressed": ("frames", 1024, {}, 1),
    "frames in 4 KiB": ("frames", 256, {**GZIP, "chunks": (1, 4, 512)}, 4),
    "field in 4 KiB tiles": ("field", 256, {**GZIP, "chunks": (1, 32, 32)}, 4),
}


def with_h5py(path):
    with h5py.File(path) as file:
        return file["data"][...]


def main():
    speeds, ratios = [], []
    for label, (name, rows, filters, target) in CASES.items():
        with workspace() as folder:
            values, path = getattr(workloads, name)(rows), folder / "x.h5"
            with h5py.File(path, "w") as file:
                file.create_dataset("data", data=values, **{"chunks": (1, *values.shape[1:]), **filters})
            assert (h5d.read(path) == values).all()
            jobs = {reader: (partial(reader, path),) for reader in (h5d.read, with_h5py)}
            (ours, memory), (theirs, _) = in_turns(jobs).values()
        size = values.nbytes / MIB
        speeds.append([label, f"{size / ours:,.0f}", f"{size / theirs:,.0f}", f"{memory / MIB - size:.0f}"])
        ratios.append(at_least(f"{label}: read / h5py", theirs / ours, target))
    table("Reading ordinary files", ["data", "read, MiB/s", "h5py", "MiB beyond the result"], speeds)
    targets("Targets for read", ratios)


if __name__ == "__main__":
    main()
