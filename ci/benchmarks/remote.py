"""Round trips to a web server, and speed on S3 at 30 ms. Run it as `ci/s3 ci/benchmark remote`."""

import itertools
import multiprocessing
import os
import sys
import time
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import fsspec
import h5py
import icechunk
import numpy as np
import obstore
import workloads
import xarray as xr
import zarr
from measure import MIB, at_least, at_most, in_turns, size_of, table, targets, workspace

import dask_h5dist as h5d

sys.path.append(str(Path(__file__).parents[2]))
from tests.remote.buckets import KEY, NAME, SECRET, options_for
from tests.remote.servers import Server

LATENCY = 0.03
COUNTING_LATENCY = 0.3  # Far longer than it takes to send the requests of one round trip.
ROWS, BLOCKS = 512, 16
fresh = itertools.count()


def count(server, job):
    server.take()
    job()
    return server.take()


def twenty_variables(path):
    values = workloads.field(16)
    coords = {"time": np.arange(16), "y": np.arange(512), "x": np.arange(256)}
    source = xr.Dataset({f"v{n}": (tuple(coords), values + n, {"units": "K"}) for n in range(20)}, coords)
    source.to_netcdf(path, encoding={name: {"zlib": True, "complevel": 1} for name in source})


def round_trips(folder):
    values = workloads.field(125).reshape(2000, 8192)
    h5d.store(values, folder / "store", partition_size=125, chunks=1)
    h5d.merge(folder / "store", folder / "merged.h5")
    with h5py.File(folder / "ordinary.h5", "w") as file:
        file.create_dataset("data", data=values, chunks=(1, 8192), compression="gzip", shuffle=True)
    twenty_variables(folder / "twenty.nc")
    rows = []
    with Server(folder, COUNTING_LATENCY) as server:

        def url(name):  # With a query of its own, nothing is known of the file.
            return f"{server.url}/{name}?{next(fresh)}"

        for name, most in (("store", 3), ("merged.h5", 3), ("ordinary.h5", 5)):
            trips, size = count(server, lambda name=name: h5d.load(url(name))[1234].compute())
            rows += [at_most(f"{name}, one row: round trips", trips, most), at_most("MiB", size / MIB, 1)]
            trips, size = count(server, lambda name=name: h5d.load(url(name)).compute())
            rows.append(at_most(f"{name}, all: round trips", trips, most + 1))
            rows.append(at_most("bytes / stored", size / size_of(folder / name), 1.15))
        trips, size = count(server, lambda: h5d.open_dataset(url("twenty.nc")))
        rows += [at_most("opening 20 variables: round trips", trips, 6), at_most("MiB", size / MIB, 2)]
    targets("Round trips and bytes, opening included", rows)


def _serve(source, urls):
    with Server(source, LATENCY) as server:
        urls.put(server.url)
        time.sleep(3600)


@contextmanager
def delayed(source):
    """The URL of a server in a process of its own, which so does not take our GIL."""
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=_serve, args=(source, urls := context.Queue()))
    process.start()
    try:
        yield urls.get()
    finally:
        process.kill()


def _write_zarr(x, store):
    layout = {"chunks": (2, *x.shape[1:]), "shards": x.chunksize}
    da.store(x, zarr.create_array(store, name="x", shape=x.shape, dtype=x.dtype, **layout), lock=False)


def _read_zarr(store, like):
    return da.from_array(zarr.open_array(store, path="x", mode="r"), like.chunks, name=False)


def libraries(endpoint):
    """For each, a function that stores an array under a name, and one that loads it lazily."""
    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
    ours = {"storage_options": options_for(endpoint)}

    def objects(name):
        client = {"allow_http": True}
        bucket = obstore.store.S3Store(NAME, prefix=name, endpoint=endpoint, client_options=client, **keys)
        return zarr.storage.ObjectStore(bucket)

    def repository(name):
        return icechunk.s3_storage(
            bucket=NAME, prefix=name, endpoint_url=endpoint, allow_http=True, force_path_style=True, **keys
        )

    def commit(x, name):
        session = icechunk.Repository.create(repository(name)).writable_session("main")
        _write_zarr(x, session.store)
        session.commit("store")

    def checkout(name, like):
        return _read_zarr(icechunk.Repository.open(repository(name)).readonly_session("main").store, like)

    return {
        "h5dist": (
            lambda x, name: h5d.store(x, f"s3://{NAME}/{name}", **ours),
            lambda name, like: h5d.load(f"s3://{NAME}/{name}", **ours),
        ),
        "Zarr": (
            lambda x, name: _write_zarr(x, objects(name)),
            lambda name, like: _read_zarr(objects(name), like),
        ),
        "Icechunk": (commit, checkout),
    }


def race(label, x, found, threads):
    names = {}

    def store(library):
        names[library] = f"{library}-{os.getpid()}-{next(fresh)}"
        found[library][0](x, names[library])

    def load(library):
        assert found[library][1](names[library], x).max().compute() == expected

    expected = x.max().compute()
    with dask.config.set(num_workers=threads):
        times = [in_turns({name: (partial(job, name),) for name in found}, runs=3) for job in (store, load)]
    cells = [" / ".join(f"{x.nbytes / MIB / job[name][0]:.0f}" for job in times) for name in found]
    ratios = [
        at_least(
            f"{label}, {threads or 'default'} threads: {verb} / {peer}", job[peer][0] / job["h5dist"][0], 1
        )
        for verb, job in zip(("store", "load + max"), times, strict=True)
        for peer in list(found)[1:]
    ]
    return [label, threads or "default", *cells], ratios


def on_s3(endpoint):
    speeds, ratios = [], []
    with delayed(endpoint) as url:
        found = libraries(url)
        for label, threads in itertools.product(("frames", "field"), (None, 8)):
            x = da.from_array(getattr(workloads, label)(ROWS), (ROWS // BLOCKS, -1, -1), name=False)
            row, own = race(label, x, found, threads)
            speeds.append(row)
            ratios += own
    table("S3 at 30 ms: MiB/s of store / of load + max", ["data", "threads", *found], speeds)
    return ratios


def ordinary(folder):
    with h5py.File(folder / "frames.h5", "w") as file:
        file.create_dataset(
            "data", data=workloads.frames(256), chunks=(1, 512, 512), compression=1, shuffle=True
        )

    def theirs(url):
        with fsspec.open(url) as file:
            return xr.load_dataset(file, engine="h5netcdf", phony_dims="access")

    ratios = []
    with delayed(folder) as url:
        for name in ("frames.h5", "twenty.nc"):
            readers = (lambda url: h5d.open_dataset(url).load(), theirs)
            jobs = {
                read: (lambda read=read, name=name: read(f"{url}/{name}?{next(fresh)}"),) for read in readers
            }
            (ours, _), (other, _) = in_turns(jobs, runs=3).values()
            ratios.append(
                at_least(f"{name} in {ours:.2f} s: open and load / h5netcdf over fsspec", other / ours, 5)
            )
    return ratios


def main():
    warnings.simplefilter("ignore")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with workspace() as folder:
        round_trips(folder)
        ratios = ordinary(folder)
    if endpoint := os.environ.get("H5DIST_TEST_S3"):
        ratios += on_s3(endpoint)
    else:
        print("\nS3 is left out; run `ci/s3 ci/benchmark remote`.")
    targets("Targets at 30 ms", ratios)


if __name__ == "__main__":
    main()
