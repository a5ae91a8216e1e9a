"""What comes out of a shuffle."""

import json
import os
import pickle
import resource
import shutil
import tracemalloc
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._shuffle.scatter import Scratch
from tests.shuffle import children
from tests.shuffle.folders import hidden, read_shards, snapshot, write_file
from tests.support import assert_same, flip_byte, stored_chunks

pytestmark = pytest.mark.filterwarnings("error:The shuffle leaves out")


def assert_shuffled(out, columns, seed=0):
    for name, values in columns.items():
        assert_same(h5d.read(out, name), values[h5d.permutation(len(values), seed)])
    assert not hidden(Path(out))


@pytest.mark.parametrize(
    ("partitions", "limit"), [(1, 4000), (3, 9000), (40, None), (7, "1 GiB"), (None, 1500)]
)
def test_rows_stay_together_whatever_the_cut(zoo, layout, partitions, limit):
    before = snapshot("in")
    out = h5d.shuffle("in", "out", seed=5, partitions=partitions, layout=layout, memory_limit=limit)
    assert out == Path("out").resolve()
    assert_shuffled(out, zoo, 5)
    lengths = [len(h5d.read(path, "row")) for path in out.glob("*[0-9].h5")]
    assert len(lengths) == (partitions or 4) and max(lengths) - min(lengths) <= 1
    assert snapshot("in") == before
    assert layout == "shards" or h5d.Store(out).verify() == []


def test_on_a_cluster(zoo, layout, client):
    assert_shuffled(h5d.shuffle("in", "out", layout=layout, memory_limit=9000), zoo)


def test_sorted_classes_mix_alike_with_one_and_two_workers():
    y, ids = np.repeat(np.arange(4), 250), np.arange(1000, dtype="u8") + 2**63
    h5d.store({"X": np.arange(4000.0).reshape(-1, 4), "y": y}, "in", ids=ids, partition_size=5)
    order = h5d.permutation(1000)
    for scheduler in ("sync", "threads"):
        lazy = h5d.shuffle("in", scheduler, partitions=20, memory_limit="10 kB", compute=False)
        assert len(lazy.dask) < 50
        out = lazy.compute(scheduler=scheduler)
        assert_shuffled(out, {"X": np.arange(4000.0).reshape(-1, 4), "y": y})
        assert_same(h5d.Store(out).ids, ids[order])
    assert all(len(set(part)) == 4 for part in h5d.read(out, "y").reshape(20, -1))


def test_tasks_do_not_grow_with_the_job():
    sizes = []
    write_file(Path("model.h5"), x=np.zeros(2))
    for count in (64, 192):
        os.mkdir(f"in{count:03}")
        for index in range(count):
            shutil.copyfile("model.h5", f"in{count:03}/{index:03}.h5")
        tasks = h5d.shuffle(f"in{count:03}", f"out{count:03}", layout="shards", compute=False).dask
        assert len(tasks) == 2 + count // 16
        sizes.append(max(len(pickle.dumps(task)) for task in tasks.values()))
    assert sizes[1] < 1.05 * sizes[0]


def test_shards_are_as_model_zoo_reads_them(zoo):
    Path("in/data_params.json").write_text(json.dumps({"features": ["input_ids"]}))
    out = h5d.shuffle("in", "out", partitions=2, layout="shards")
    assert sorted(os.listdir(out)) == ["data-00000.h5", "data-00001.h5", "data_params.json"]
    assert (out / "data_params.json").read_text() == Path("in/data_params.json").read_text()
    with h5py.File(out / "data-00001.h5") as file:
        data = file["data"]
        assert set(file) == set(zoo)
        assert (file.attrs["n_examples"], file.attrs["n_examples"].dtype) == (20, np.int64)
        assert (data.chunks, data.compression, data.shuffle) == ((1, 3, 8), "gzip", False)
    for name, values in zoo.items():
        assert_same(read_shards(out, name), values[h5d.permutation(40)])


def test_compressed_rows_move_undecoded(decodes):
    values = np.arange(240, dtype="i4").reshape(10, 3, 8)
    write_file(Path("in/a.h5"), data=values)
    h5d.store(values, "store", chunks=1, partition_size=4)
    h5d.shuffle("in", "shards", layout="shards", memory_limit=3000)
    h5d.shuffle("store", "again", partitions=1)
    h5d.shuffle("in", "plain", memory_limit=3000)
    assert not decodes
    chunks = stored_chunks("in/a.h5")
    assert stored_chunks("shards/data-00000.h5") == [chunks[row] for row in h5d.permutation(10)]
    assert stored_chunks(h5d.Store("plain").partitions[0].path) == stored_chunks("shards/data-00000.h5")
    assert_shuffled("again", {"data": values})


def test_a_store_of_moved_rows_is_like_any_other(zoo):
    store = h5d.Store(h5d.shuffle("in", "out", partitions=2, variables="data"))
    values = zoo["data"][h5d.permutation(40)]
    assert store.verify() == []
    with h5py.File(store.master) as file:
        assert_same(file["data"][:], values)
    assert_same(h5d.read(h5d.merge("out", "copy.h5")), values)
    store.set_flags([25], "odd")
    store[3:5] = values[3:5] = -1
    h5d.store(values[:2], "out", mode="append")
    values = np.concatenate([values, values[:2]])
    assert_shuffled(h5d.shuffle("out", "again"), {"data": values})  # From partitions of both codings.
    with h5py.File(h5d.merge("out", delete_partitions=True)) as file:
        assert_same(file["data"][:], values)


def test_small_chunks_are_written_together_among_large_ones():
    """With LZF, whose chunks lie in scratch memory, or skip the filter if they do not shrink."""
    values = np.repeat(np.arange(40, dtype="u1"), 40_000).reshape(40, -1)
    values[[0, 17, 18]] = np.random.default_rng(0).integers(0, 256, (3, 40_000))
    for name, array in {"mixed": values, "many": values[0, :4400].reshape(-1, 4)}.items():
        store = h5d.store(array, name, chunks=1, partition_size=len(array), compression="lzf")
        assert store.verify() == []
        with h5py.File(store.partitions[0].path) as file:
            assert_same(file["data"][:], array)


def test_files_of_other_codings_join_the_moved_rows(layout):
    values = np.arange(24 * 6, dtype="i4").reshape(6, 4, 6)
    values[5, 1:] = 7
    styles = [
        {"chunks": (1, 6), "compression": "gzip", "shuffle": True},
        {"chunks": (1, 6), "compression": "gzip"},
        {"chunks": (3, 2), "compression": "lzf"},
        {"chunks": (1, 6), "compression": "gzip", "shuffle": True, "dtype": ">i4"},
        {},
    ]
    for index, style in enumerate(styles):
        with h5py.File(f"{index}.h5", "w") as file:
            file.create_dataset("data", data=values[index], **style)
    with h5py.File("5.h5", "w") as file:  # A chunk that skips the filters, and three that are absent.
        data = file.create_dataset("data", (4, 6), "i4", fillvalue=7, **styles[0])
        data.id.write_direct_chunk((0, 0), values[5, 0].tobytes(), 3)
    assert_shuffled(h5d.shuffle("*.h5", "out", layout=layout), {"data": values.reshape(24, 6)})


def test_corruption_raises_in_the_shuffle_or_on_reading(zoo):
    h5d.store(zoo["data"], "store", chunks=1)
    flip_byte(h5d.Store("store").partitions[0].path)
    with pytest.raises(h5d.DamagedError, match="store_"):
        h5d.shuffle("store", "never", layout="shards")
    assert not list(Path("never").glob("*.h5"))
    flip_byte("in/part2.h5")
    with pytest.raises(h5d.DamagedError, match="part2"):
        h5d.shuffle("in", "decoded", compression="zstd")
    for layout in ("shards", "store"):
        out = h5d.shuffle("in", f"moved-{layout}", layout=layout)
        with pytest.raises(h5d.DamagedError):
            h5d.read(out, "data")
    assert h5d.Store(out).verify()


@pytest.mark.parametrize("limit", [None, 20_000])
def test_every_type_comes_back(layout, limit):
    times = np.array(["2020-01-01", "NaT", "1969-07-20"] * 5, "M8[ns]")
    records = np.zeros(15, np.dtype([("flag", "?"), ("when", "M8[s]"), ("who", "U3")], align=True))
    records["when"], records["who"] = times, ["åß∂", "", "日本語"] * 5
    words = [f"naïve {'☃' * n}" for n in range(15)]
    columns = {
        "times": times,
        "spans": times - times[0],
        "records": records,
        "fixed": np.array(words),
        "objects": np.array(words * 2, object).reshape(15, 2),
        "strings": np.array(words, "T"),
        "group/bool": np.arange(15) % 2 == 0,
        "complex": np.arange(30).reshape(15, 2) * 1j,
        "nothing": np.zeros((15, 0)),
        "swapped": np.arange(15, dtype=">u2"),
    }
    h5d.store(columns, "in", partition_size=4)
    assert_shuffled(h5d.shuffle("in", "out", partitions=2, layout=layout, memory_limit=limit), columns)


def test_ragged_rows_and_foreign_strings():
    ragged = np.array([np.arange(n, dtype="i4") for n in range(6)], h5py.vlen_dtype("i4"))
    text = np.array([f"é{n}" for n in range(6)], h5py.string_dtype())
    write_file(Path("in.h5"), tokens=ragged, text=text)
    order = h5d.permutation(6)
    with h5py.File(h5d.shuffle("in.h5", "out", layout="shards") / "data-00000.h5") as file:
        assert [row.tolist() for row in file["tokens"]] == [list(range(n)) for n in order]
        assert file["text"].asstr()[:].tolist() == text[order].tolist()
    found = h5d.read(h5d.shuffle("in.h5", "store"), "tokens")
    assert [row.tolist() for row in found] == [list(range(n)) for n in order]
    assert_shuffled("store", {"text": h5d.read("in.h5", "text")})


def test_a_store_keeps_its_ids_flags_attributes_and_codec():
    flags, ids = np.array(["OK", "étrange", "OK", "bad", "OK"]), np.array(list("abcde"))
    attrs = {"beam": 9.3, "setup": {"gain": [1, 2]}}
    h5d.store(np.arange(5), "in", ids=ids, dim="name", flags=flags, attrs=attrs, compression="zstd")
    out, order = h5d.Store(h5d.shuffle("in", "out", partitions=2)), h5d.permutation(5)
    assert (out.ids.tolist(), out.flags().tolist()) == (ids[order].tolist(), flags[order].tolist())
    assert dict(out.attrs) == attrs
    with h5py.File(out.partitions[0].path) as file:
        assert "32015" in file["data"]._filters
    with pytest.warns(UserWarning, match="only a store can hold: 'setup'"):
        shards = h5d.shuffle("in", "shards", layout="shards")
    assert_shuffled(shards, {"name": ids, "flags": np.strings.encode(flags, "utf-8")})


def test_an_xarray_dataset_stays_one():
    dataset = xr.Dataset(
        {"image": (("train", "x"), np.arange(12.0).reshape(4, 3), {"units": "keV"})},
        {"train": [7, 8, 9, 10], "x": [0.1, 0.2, 0.3]},
    )
    h5d.store(dataset, "in")
    found = h5d.open_dataset(h5d.shuffle("in", "out"))
    xr.testing.assert_identical(found.compute(), dataset.isel(train=h5d.permutation(4)))


def test_what_is_left_out_is_named(layout):
    for index, rows in enumerate((3, 5, 4)):
        attrs = {"tokenizer": "gpt2", "part": index}
        write_file(Path(f"in/{index}/a.h5"), attrs, X=np.ones((rows, 9)), mean=np.zeros(3), version=2)
        Path(f"in/{index}/data_params.json").write_text(str(index))
    with pytest.warns(UserWarning) as caught:
        out = h5d.shuffle("in", "out", layout=layout)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(word in said for word in ("'mean'", "'version'", "'part'", "in/2/data_params.json"))
    assert {warning.filename for warning in caught} == {__file__}
    with h5py.File(max(out.glob("*.h5"))) as file:
        assert file.attrs["tokenizer"] == "gpt2" and "part" not in file.attrs and "mean" not in file


def test_listing_order_does_not_matter():
    names = ["in/2.h5", "in/10.h5", "in/deep/er/1.h5"]
    for index, name in enumerate(names):
        write_file(Path(name), x=np.arange(4 * index, 4 * index + 4))
    write_file(Path("in/3.h5"), x=np.arange(0))
    write_file(Path("in/copies/2.h5.bak"), x=np.arange(4))
    for number, inputs in enumerate(["in", "in/**/*.h5", "in/**", names[::-1]]):
        assert_shuffled(h5d.shuffle(inputs, f"out{number}"), {"x": np.arange(12)})


def test_links_virtual_datasets_and_several_stores(layout):
    h5d.store(da.arange(6, chunks=2), "in/a")
    h5d.merge(h5d.store(da.arange(6, 12, chunks=2), "b").path, "in/b.h5")
    assert_shuffled(h5d.shuffle("in", "stores", layout=layout), {"data": np.arange(12)})
    write_file(Path("raw.h5"), data=np.arange(8).reshape(4, 2))
    mapping = h5py.VirtualLayout((6, 2), int)
    mapping[1:5] = h5py.VirtualSource("raw.h5", "data", (4, 2))
    with h5py.File("view.h5", "w") as file:
        file.create_virtual_dataset("data", mapping, fillvalue=-1)
        file["labels"] = h5py.ExternalLink("in/a/a_ALL.h5", "data")
    columns = {"data": np.array([-1, -1, *range(8), -1, -1]).reshape(6, 2), "labels": np.arange(6)}
    assert_shuffled(h5d.shuffle("view.h5", "out", layout=layout), columns)


def test_memory_stays_within_the_limit(layout):
    limit, values = 4 << 20, np.random.default_rng(0).integers(0, 256, (640, 65536), "u1")
    h5d.store(values, "in", chunks=4, compression=None)
    h5d.shuffle(h5d.store(values[:40], "small").path, "warm", layout=layout, scheduler="sync")
    tracemalloc.start()
    try:
        h5d.shuffle("in", "out", partitions=1, layout=layout, memory_limit=limit, scheduler="sync")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert values.nbytes == 10 * limit and peak < limit + (1 << 20)  # One chunk of the output beside it.
    assert_shuffled("out", {"data": values})


def test_compressed_buckets_are_read_together(monkeypatch):
    values = np.repeat(np.arange(120, dtype="i4"), 1000).reshape(120, -1)
    write_file(Path("in.h5"), data=values)
    reads, original = [], Scratch.read
    monkeypatch.setattr(Scratch, "read", lambda *args: reads.append(args) or original(*args))
    out = h5d.shuffle("in.h5", "out", layout="shards", memory_limit=130_000)
    assert len(reads) == reads[0][0].schedule.runs == reads[0][0].schedule.buckets == 12
    assert_shuffled(out, {"data": values})


@pytest.mark.slow
def test_300_files_with_64_descriptors(forker):
    values = np.arange(600).reshape(300, 1, 2)
    for index, rows in enumerate(values):
        write_file(Path(f"in/{index}.h5"), data=rows)
    limits = (children.limited, Path.cwd(), resource.RLIMIT_NOFILE, 64)
    assert forker.value(*limits, "in", "store", {"memory_limit": 3600, "partitions": 70}) is None
    assert forker.value(*limits, "store", "shards", {"layout": "shards"}) is None
    order = h5d.permutation(300)
    assert_same(read_shards(Path("shards"), "data"), values[order, 0][order])


def test_rows_added_to_a_merged_file_are_shuffled():
    h5d.store(xr.Dataset({"v": (("t", "x"), np.ones((4, 4)))}, {"t": np.arange(4)}), "s", dim="t")
    h5d.merge("s", "m.nc")
    added = {"w": ("t", "x"), "per_column": ("x", "t")}
    values = np.arange(16.0).reshape(4, 4)
    with h5py.File("m.nc", "a") as file:
        for name, dims in added.items():
            file[name] = values
            file[name].attrs["units"] = "m"
            for axis, dim in zip(file[name].dims, dims, strict=True):
                axis.attach_scale(file[dim])
    with pytest.warns(UserWarning, match="one entry per row: 'per_column'"):
        out = h5d.open_dataset(h5d.shuffle("m.nc", "out"))
    assert (out.w.dims, out.w.attrs) == (("t", "x"), {"units": "m"})
    assert_same(out.w.values, values[h5d.permutation(4)])
