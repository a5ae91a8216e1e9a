"""Time loading gzip netCDF-4 files with xarray's engines "h5dist" and "h5netcdf"."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import workloads
import xarray as xr

TARGET = 2.5
ENGINES = ("h5netcdf", "h5dist")


def write(values: np.ndarray, path: Path) -> None:
    encoding = {"zlib": True, "complevel": 4, "shuffle": True, "chunksizes": (1, *values.shape[1:])}
    dataset = xr.Dataset({"v": (("time", "y", "x"), values)}, {"time": np.arange(len(values))})
    dataset.to_netcdf(path, engine="h5netcdf", encoding={"v": encoding})


def seconds(engine: str, path: Path, expected: np.ndarray) -> float:
    start = time.perf_counter()
    with xr.open_dataset(path, engine=engine) as dataset:
        values = dataset["v"].values
    elapsed = time.perf_counter() - start
    if not np.array_equal(values, expected):
        sys.exit(f"{engine} read other values than were written")
    return elapsed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512, help="of 512 KiB each")
    parser.add_argument("--repeats", type=int, default=5, help="the best one counts")
    parser.add_argument("--workloads", nargs="+", default=["frames", "field"])
    arguments, ratios = parser.parse_args(), []
    print(f"Open and load, file in the page cache (target: at least {TARGET}x)")
    for name in arguments.workloads:
        values = getattr(workloads, name)(arguments.rows)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / f"{name}.nc"
            write(values, path)
            runs = [[seconds(engine, path, values) for engine in ENGINES] for _ in range(arguments.repeats)]
        theirs, ours = values.nbytes / 1e6 / np.min(runs, axis=0)
        ratios.append(ours / theirs)
        print(f"{name:8} h5netcdf {theirs:6.0f} MB/s   h5dist {ours:6.0f} MB/s   ratio {ratios[-1]:.2f}")
    return 0 if min(ratios) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
