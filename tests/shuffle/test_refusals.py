"""Bad input is refused before anything is written, and nothing but a shuffle's own files is replaced."""

import os
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.shuffle.folders import hidden, snapshot, write_file
from tests.support import assert_same


def assert_refused(error, match, *args, **options):
    before = snapshot("."), sorted(Path().rglob("*"))
    with pytest.raises(error, match=match):
        h5d.shuffle(*args, **options)
    assert (snapshot("."), sorted(Path().rglob("*"))) == before


@pytest.mark.parametrize(
    "odd",
    [
        {"data": np.zeros((2, 3, 9), "i4")},
        {"data": np.zeros((2, 3, 8), "i8")},
        {"row": np.arange(3)},
        {"row": None},
        {"data": None},
    ],
)
@pytest.mark.parametrize("name", ["a-first", "z-last"])
def test_a_misfit_is_named(zoo, odd, name):
    datasets = {key: values[:2] for key, values in zoo.items()} | odd
    write_file(
        Path(f"in/{name}.h5"), **{key: values for key, values in datasets.items() if values is not None}
    )
    assert_refused(h5d.ArgumentError, name, "in", "out")


def test_a_link_to_another_input_is_a_repeat(zoo):
    os.symlink("part1.h5", "in/latest.h5")
    assert_refused(h5d.ArgumentError, r"part1\.h5 is among the inputs twice", "in", "out")


@pytest.mark.parametrize(("name", "value"), [("scale_factor", 2), ("_Unsigned", "true")])
def test_other_units_are_a_misfit(zoo, name, value):
    with h5py.File("in/part2.h5", "r+") as file:
        file["row"].attrs[name] = value
    assert_refused(h5d.ArgumentError, rf"'{name}' of 'row'.*part2", "in", "out")


def test_unreadable_inputs(zoo, layout):
    Path("empty").mkdir()
    for nothing in ("nowhere", "empty", "in/*.nc", ["in", "empty"]):
        assert_refused(h5d.NotFoundError, "No store or HDF5 file", nothing, "out", layout=layout)
    assert_refused(h5d.ArgumentError, "twice", ["in", "in/part1.h5"], "out", layout=layout)
    h5d.create("store", (4,), "i4", partition_size=2).write(0, np.ones(2, "i4"))
    assert_refused(h5d.UnwrittenError, "store_02-04", "store", "out", layout=layout)
    assert_refused(h5d.ArgumentError, "twice", "store/*.h5", "out", layout=layout)
    assert_refused(h5d.DamagedError, "without their master", "store/*-02.h5", "out", layout=layout)
    os.remove("store/store_00-02.h5")
    assert_refused(h5d.DamagedError, "store_00-02", "store", "out", layout=layout)
    os.truncate("in/part2.h5", 900)
    assert_refused(h5d.DamagedError, "part2", "in", "out", layout=layout)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"seed": -1}, "seed"),
        ({"seed": None}, "seed"),
        ({"partitions": 0}, "partitions"),
        ({"partitions": 41}, "at most 40"),
        ({"layout": "zarr"}, "layout"),
        ({"memory_limit": "lots"}, "memory_limit"),
        ({"memory_limit": 100}, "one row"),
        ({"variables": ["dtaa"]}, "no dataset 'dtaa'"),
        ({"layout": "shards", "compression": "zstd"}, "always 'gzip'"),
        ({"num_parallel": 2, "worker_id": 2}, "worker_id"),
        ({"num_parallel": 2, "compute": False}, "lazy"),
        ({"timeout": 0}, "timeout"),
        ({"scheduler": "nobody"}, "scheduler"),
    ],
)
def test_bad_arguments(zoo, options, match):
    assert_refused(h5d.H5DistError, match, "in", "out", **options)


@pytest.mark.parametrize("kind", ["store", "shards"])
def test_an_output_never_replaces_its_input(zoo, kind, layout):
    out = h5d.shuffle("in", "own", layout=kind)
    os.symlink("own", "link")
    Path("linked").mkdir()
    os.symlink(max(out.glob("*.h5")), "linked/a.h5")
    cases = [("own", "own"), ("own", "link"), ("link", "own"), (".", "own")]
    if kind == layout:
        cases.append(("linked", "own"))
    if kind == "shards":
        cases.append(("own/data-0000[01].h5", "own"))
    for inputs, target in cases:
        assert_refused(h5d.ArgumentError, "input", inputs, target, layout=layout, overwrite=True)


@pytest.mark.parametrize("inputs", ["in", "in/**/*.h5"])
def test_an_output_inside_the_input_is_not_input(zoo, layout, inputs):
    out = h5d.shuffle(inputs, "in/mixed", layout=layout)
    before = snapshot(out)
    h5d.shuffle(inputs, "in/mixed", layout=layout)
    assert snapshot(out) == before
    h5d.shuffle(inputs, "in/mixed", layout=layout, seed=1, overwrite=True)
    assert_same(h5d.read(out, "row"), h5d.permutation(40, 1))
    with pytest.warns(UserWarning, match="earlier shuffle.*mixed"):
        assert len(h5d.read(h5d.shuffle("in", "second"), "row")) == 40


def test_a_finished_output_is_replaced_only_on_request(zoo, layout):
    out = h5d.shuffle("in", "out", layout=layout, partitions=5)
    before = snapshot(out)
    assert h5d.shuffle("in", "out", layout=layout, partitions=5, memory_limit="1 MB") == out
    assert snapshot(out) == before
    assert_refused(h5d.ExistsError, "overwrite=True", "in", "out", layout=layout, partitions=5, seed=1)
    assert_refused(h5d.ExistsError, "overwrite=True", "in", "out", layout=layout, partitions=2)
    h5d.shuffle("in", "out", layout=layout, partitions=2, seed=1, overwrite=True)
    assert_same(h5d.read(out, "row"), h5d.permutation(40, 1))
    assert len(list(out.glob("*[0-9].h5"))) == 2 and not hidden(out)


def test_other_peoples_files_stay(zoo):
    write_file(Path("theirs/data-00000.h5"), x=np.arange(3))
    assert_refused(h5d.ExistsError, "data-00000", "in", "theirs", layout="shards")
    write_file(Path("theirs/index.h5"), x=np.arange(3))
    assert_refused(h5d.ExistsError, "index.h5", "in", "theirs", layout="shards", overwrite=True)
    assert_refused(h5d.ExistsError, "is a file", "in", "theirs/index.h5", layout="shards")
    h5d.create("waiting", (40,), "i8", partition_size=10)
    assert_refused(h5d.ExistsError, "overwrite=True", "in", "waiting")
