"""The reader against h5py, on files with random layouts and random pasts.

Set H5DIST_SEEDS to try more of them.
"""

import ctypes
import os
import random

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same

SEEDS = int(os.environ.get("H5DIST_SEEDS", "100"))
BOUNDS = ["earliest", "earliest", ("v108", "latest"), ("v110", "latest"), "latest"]
DTYPES = ["u1", "<i2", ">i2", "<u4", "<f4", ">f8", "<i8", "c8"]
FILTERS = {
    "gzip": lambda properties: properties.set_deflate(1),
    "shuffle": lambda properties: properties.set_shuffle(),
    "lzf": lambda properties: properties.set_filter(h5py.h5z.FILTER_LZF, h5py.h5z.FLAG_OPTIONAL),
    "fletcher32": lambda properties: properties.set_fletcher32(),
}
PIPELINES = [
    "",
    "",
    "gzip",
    "lzf",
    "shuffle",
    "shuffle gzip",
    "shuffle lzf",
    "fletcher32",
    "shuffle lzf fletcher32",
]


def leave_edges_unfiltered(properties):
    """h5py lacks this option, so call the HDF5 that it is linked with."""
    dont_filter_partial_chunks = 2
    hdf5 = ctypes.CDLL(h5py.defs.__file__)
    assert hdf5.H5Pset_chunk_opts(ctypes.c_int64(properties.id), dont_filter_partial_chunks) >= 0


def create(file, rng):
    dtype, properties = np.dtype(rng.choice(DTYPES)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    shape = limits = tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 3)))
    storage = rng.choices(["chunked", "contiguous", "compact"], [12, 2, 1])[0]
    if storage == "chunked":
        limits = tuple(rng.choice([n, n + rng.randint(1, 6), h5py.h5s.UNLIMITED]) for n in shape)
        properties.set_chunk(tuple(rng.randint(1, min(limit, 6)) for limit in limits))
        for name in rng.choice(PIPELINES).split():
            FILTERS[name](properties)
        if rng.random() < 0.25:
            leave_edges_unfiltered(properties)
    if storage == "compact":
        properties.set_layout(h5py.h5d.COMPACT)
    elif rng.random() < 0.2:
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    if rng.random() < 0.6:
        properties.set_fill_value(np.array(7, dtype))
    properties.set_fill_time(
        rng.choice([h5py.h5d.FILL_TIME_IFSET, h5py.h5d.FILL_TIME_ALLOC, h5py.h5d.FILL_TIME_NEVER])
    )
    space = h5py.h5s.create_simple(shape, limits)
    h5py.h5d.create(file.id, b"x", h5py.h5t.py_create(dtype), space, properties)


def window(shape, rng):
    return tuple(slice(*sorted((rng.randint(0, n), rng.randint(0, n))), rng.randint(1, 2)) for n in shape)


def write(dataset, rng):
    key = rng.choice([..., window(dataset.shape, rng), window(dataset.shape[:1], rng)])
    shape = np.empty(dataset.shape)[key].shape
    # Noise makes LZF give up on a chunk, which then gets a filter mask.
    values = np.random.default_rng(rng.getrandbits(32)).integers(1, rng.choice([3, 2**31]), shape)
    if values.size:
        dataset[key] = values.astype(dataset.dtype)


def resize(dataset, rng):
    if dataset.chunks:
        limits = zip(dataset.shape, dataset.maxshape, strict=True)
        dataset.resize([rng.choice([n, rng.randint(0, top or 14)]) for n, top in limits])


def new_file(path, rng):
    options = {"userblock_size": rng.choice([0, 0, 512, 2048]), "track_order": rng.random() < 0.3}
    h5py.File(path, "w", libver=rng.choice(BOUNDS), **options).close()
    return path


def history(folder, rng):
    """Yield the path of a file after each of several rounds of edits."""
    path = new_file(folder / "0.h5", rng)
    for visit in range(1, rng.randint(2, 5)):
        if visit > 1 and rng.random() < 0.25:
            source, path = path, new_file(folder / f"{visit}.h5", rng)
            with h5py.File(source) as old, h5py.File(path, "r+", libver=rng.choice(BOUNDS)) as file:
                old.copy("x", file)
        with h5py.File(path, "r+", libver=rng.choice(BOUNDS)) as file:
            if visit == 1:
                create(file, rng)
            try:
                for _ in range(rng.randint(0, 3)):
                    rng.choice([write, write, resize])(file["x"], rng)
            except RuntimeError:
                return  # HDF5 itself fails at a few resizes, and leaves nothing to compare with.
        yield path


@pytest.mark.slow
def test_random_histories(tmp_path):
    readers = []
    for seed in range(SEEDS):
        rng = random.Random(seed)
        for path in history(tmp_path, rng):
            try:
                with h5py.File(path) as file:
                    whole = file["x"][...]
            except OSError:
                break  # Very rarely, HDF5 cannot read what it wrote.
            key = window(whole.shape, rng)
            assert h5d.read(path).tobytes() == whole.tobytes(), f"seed {seed}"
            part = h5d.read(path, rows=key[0], roi=key[1:])
            assert (part.dtype, part.tobytes()) == (whole.dtype, whole[key].tobytes()), f"seed {seed}"
            readers.append(h5d.list_datasets(path)[0].reader)
    # Or h5py was only compared with itself.
    assert readers.count("fast") > 0.6 * len(readers) > 0.6 * SEEDS


@pytest.mark.parametrize("written", [np.s_[:], np.s_[:, :2], np.s_[2:, :2]])
def test_extensible_index_in_a_file_of_the_oldest_version(tmp_path, written):
    path, values = tmp_path / "f.h5", np.zeros((4, 6), int)
    values[written] = np.arange(1, 25).reshape(4, 6)[written]
    h5py.File(path, "w").close()
    with h5py.File(path, "r+", libver="latest") as file:
        file.create_dataset("x", (4, 6), int, chunks=(2, 2), maxshape=(4, None))[written] = values[written]
    assert_same(h5d.read(path), values)


def test_unfiltered_edge_chunk_that_keeps_an_old_mask(tmp_path):
    values = np.random.default_rng(1).integers(0, 2**32, 128, "u4")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((64,))
    for step in (FILTERS["shuffle"], FILTERS["lzf"], leave_edges_unfiltered):
        step(properties)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        space = h5py.h5s.create_simple((128,), (h5py.h5s.UNLIMITED,))
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.STD_U32LE, space, properties))[:] = values
    with h5py.File(tmp_path / "f.h5", "r+") as file:
        file["x"].resize((100,))
    assert_same(h5d.read(tmp_path / "f.h5"), values[:100])


def test_usual_files_stay_on_the_fast_path(tmp_path):
    h5netcdf = pytest.importorskip("h5netcdf")
    values = np.arange(24).reshape(4, 6)
    with h5py.File(tmp_path / "a.mat", "w", userblock_size=512) as file:
        file["contiguous"] = values
        file.create_dataset("chunked", data=values, chunks=(2, 2), compression="gzip")
        file.create_dataset("growing", data=values, chunks=(2, 2), maxshape=(4, None))
        file.create_dataset("one band", data=values, chunks=(4, 2), maxshape=(40, None))
    with h5netcdf.File(tmp_path / "b.nc", "w") as file:
        file.dimensions = {"station": 4, "time": None}
        file.resize_dimension("time", 6)
        file.create_variable("x", ("station", "time"), data=values, chunks=(2, 2))
    entries = [entry for entry in h5d.list_datasets(tmp_path) if entry.shape == values.shape]
    assert [entry.reader for entry in entries] == ["fast"] * 5
    for entry in entries:
        assert_same(h5d.read(entry.file, entry.name), values)


@pytest.mark.parametrize("layout", [{}, {"chunks": (2, 3)}, {"chunks": (2, 3), "compression": "gzip"}])
def test_user_block(tmp_path, layout):
    values = np.arange(24.0).reshape(4, 6)
    with h5py.File(tmp_path / "f.mat", "w", userblock_size=1024) as file:
        file.create_dataset("x", data=values, **layout)
    assert_same(h5d.read(tmp_path / "f.mat"), values)
