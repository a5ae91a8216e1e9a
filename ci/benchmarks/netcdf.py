"""Time `to_netcdf` against xarray's `to_netcdf` and `to_zarr`, and measure its memory."""

import argparse
import os
import warnings
from functools import partial

import dask.array as da
import numpy as np
import workloads
import xarray as xr
from measure import at_least, at_most, clear, in_turns, local_client, size_of, table, targets, workspace

import dask_h5dist as h5d

OVER_XARRAY = {"frames": 10, "field": 5}
OVER_ZARR = 1.2
BLOCKS_PER_TASK = 3


def make_block(name, rows):
    """The data is made once in each process, and kept where every copy of this function finds it."""
    made = vars(workloads).setdefault("made", {})
    if (name, rows) not in made:
        made[name, rows] = getattr(workloads, name)(rows)
    return made[name, rows].copy()


def source(name, blocks, rows):
    block = make_block(name, rows)
    chunks = ((rows,) * blocks, *block.shape[1:])
    values = da.map_blocks(partial(make_block, name, rows), chunks=chunks, meta=block[:0])
    values.max().compute()  # So that no timed run makes the data.
    return xr.Dataset({"v": (("time", "y", "x"), values)}, {"time": np.arange(len(values))})


def compare(name, folder, arguments, client):
    """The rows of the table of speeds, and those of the targets."""
    dataset, level = source(name, arguments.blocks, arguments.rows), {"zlib": True, "complevel": 1}
    chunks = (2, *dataset.v.shape[1:])
    encoding = {"v": {**level, "shuffle": True, "chunksizes": chunks}}
    writers = {
        "h5dist": partial(h5d.to_netcdf, dataset, encoding=encoding),
        "xarray": partial(dataset.to_netcdf, encoding=encoding),
        "to_zarr": partial(dataset.to_zarr, encoding={"v": {"chunks": chunks}}),
        "h5dist, netCDF's chunks": partial(h5d.to_netcdf, dataset, encoding={"v": level}),
        "h5dist, uncompressed": partial(h5d.to_netcdf, dataset),
        "xarray, uncompressed": dataset.to_netcdf,
    }
    paths = {label: folder / f"{name}-{number}" for number, label in enumerate(writers)}
    jobs = {key: (partial(write, paths[key]), partial(clear, paths[key])) for key, write in writers.items()}
    writers["h5dist"](paths["h5dist"])  # Imports would otherwise count as the memory of tasks.
    results = in_turns(jobs, runs=arguments.runs, client=client)
    with xr.open_dataset(paths["h5dist"], engine="h5netcdf") as written:
        assert np.array_equal(written.v[-arguments.rows :], make_block(name, arguments.rows))
    speeds = [
        (
            name,
            label,
            f"{dataset.v.nbytes / 1e6 / seconds:.0f}",
            f"{dataset.v.nbytes / size_of(paths[label]):.2f}",
        )
        for label, (seconds, _) in results.items()
    ]
    for path in paths.values():
        clear(path)
    seconds, memory = results["h5dist"]
    per_task = memory / len(os.sched_getaffinity(0)) / (dataset.v.nbytes / arguments.blocks)
    return speeds, [
        at_least(f"{name}, to xarray's to_netcdf", results["xarray"][0] / seconds, OVER_XARRAY[name]),
        at_least(f"{name}, to to_zarr", results["to_zarr"][0] / seconds, OVER_ZARR),
        at_most(f"{name}, blocks of memory a task", per_task, BLOCKS_PER_TASK),
    ]


def report(where, folder, arguments, client=None):
    speeds, ratios = zip(*(compare(name, folder, arguments, client) for name in OVER_XARRAY), strict=True)
    table(where, ["data", "writer", "MB/s", "compression ratio"], [row for rows in speeds for row in rows])
    targets(f"{where}: targets", [row for rows in ratios for row in rows])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=16)
    parser.add_argument("--rows", type=int, default=64, help="of a block, 512 KiB each; an even number")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Consolidated metadata")
    with workspace() as folder:
        report("Threads", folder, arguments)
        with local_client() as client:
            report("Cluster", folder, arguments, client)


if __name__ == "__main__":
    main()
