import zlib
from dataclasses import replace
from functools import partial
from typing import get_args

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from isal import isal_zlib

import dask_h5dist as h5d
from dask_h5dist._cli import options
from dask_h5dist._codecs import byteshuffle as shuffle
from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.decode import Decoder
from dask_h5dist._codecs.deflate import padded
from dask_h5dist._codecs.encode import encode, encode_array
from dask_h5dist._codecs.levels import encode_at_level
from dask_h5dist._codecs.pipeline import CODECS, COMPRESSIONS, CodecError, pipeline_for
from dask_h5dist._merge import shares
from dask_h5dist._model.arguments import Compression
from dask_h5dist._model.chunking import choose_chunks


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.setattr(kernel, "in_use", False)


@pytest.fixture(params=["kernel", "libraries"])
def either_coder(request, monkeypatch):
    if request.param == "kernel" and not kernel.is_built:
        pytest.skip("the kernel is not built")
    monkeypatch.setattr(kernel, "in_use", request.param == "kernel")


def planes(seed, kinds, items):
    rng = np.random.default_rng(seed)
    columns = [rng.integers(0, kind, items, dtype="u1", endpoint=True) for kind in kinds]
    return np.stack(columns, axis=1).reshape(-1)


@settings(max_examples=80)
@given(
    st.sampled_from(["gzip", "zstd", "lzf", None]),
    st.lists(st.sampled_from([0, 7, 255]), min_size=1, max_size=5),
    st.sampled_from([1, 9, 1000, 49_152, 65_535, 65_536, 131_071]),
)
def test_round_trip(compression, kinds, items):
    data, pipeline = planes(items, kinds, items), pipeline_for(compression, len(kinds))
    coded = encode(data, pipeline)
    stored, out = b"".join(coded.parts), np.empty_like(data)
    if compression == "gzip":
        assert zlib.decompress(stored) == data.reshape(items, -1).T.tobytes()
    Decoder(pipeline, len(data))(np.frombuffer(stored, "u1"), coded.mask, out)
    assert (out == data).all()


def test_noisy_planes_are_stored_but_distant_repeats_are_found(libraries):
    data = planes(0, [255, 255, 0, 255], 100_000)
    stored = b"".join(encode(data, pipeline_for("gzip", 4)).parts)
    assert data[0::4][:60_000].tobytes() in stored
    assert len(stored) < 301_000
    repeating = np.tile(planes(0, [255], 5000), 40)
    assert (
        encode(repeating, pipeline_for("gzip", 1)).size
        == len(isal_zlib.compress(repeating.data, 1))
        < 190_000
    )


@pytest.mark.parametrize("compression", ["gzip", "zstd", "lzf", None])
@pytest.mark.parametrize("declared", [996, 1004])
def test_wrong_length_is_refused(either_coder, compression, declared):
    pipeline = pipeline_for(compression, 4)
    stored = np.frombuffer(b"".join(encode(np.zeros(1000, "u1"), pipeline).parts), "u1")
    with pytest.raises(CodecError):
        Decoder(pipeline, declared)(stored, 0, np.empty(declared, "u1"))


@pytest.mark.parametrize("itemsize", [2, 3, 8, 40])
def test_shuffle_equals_hdf5(tmp_path, either_coder, itemsize):
    data = planes(1, [255] * itemsize, 50)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        dataset = file.create_dataset("x", data=data.view(f"V{itemsize}"), chunks=(50,), shuffle=True)
        expected = np.frombuffer(dataset.id.read_direct_chunk((0,))[1], "u1")
    assert (shuffle.shuffle_bytes(data, itemsize, np.empty_like(data)) == expected).all()
    assert (shuffle.unshuffle_bytes(expected, itemsize, np.empty_like(data)) == data).all()


@given(st.integers(1, 2**10), st.integers(1, 20), st.integers(1, 2**22))
def test_even_partitions_get_chunks_that_a_merge_can_copy(size, count, row):
    size *= 16
    chunks = choose_chunks((row,), 1, [*range(0, size * count + 1, size), size * count + 1])
    assert size % chunks[0] == 0 or size * row > 2**20
    assert min(2**16 - row, size * row / 16) <= chunks[0] * chunks[1] <= 2**21


def test_planes_that_change_along_the_array(either_coder):
    kinds = [[255, 255], [0, 0], [40, 255], [255, 3]] * 5
    values = np.stack([planes(n, kind, 100_000).view("u2") for n, kind in enumerate(kinds)])
    for first in (0, 2):
        coded = encode_array(values[first:], (1, 100_000), pipeline_for("gzip", 2))
        for row, chunk in zip(values[first:], coded, strict=True):
            shuffled = row.view("u1").reshape(-1, 2).T.tobytes()
            assert zlib.decompress(b"".join(chunk.parts)) == shuffled
            assert (
                chunk.size < 1.1 * len(isal_zlib.compress(shuffled, 1)) + 64
            )  # For a second stream's framing.


@pytest.mark.parametrize("extra", range(20, 32))
def test_padding_keeps_a_stream_valid(extra):
    data = planes(0, [7], 500)
    stream = isal_zlib.compress(data.data, 1)
    grown, out = padded(stream, len(stream) + extra), np.empty_like(data)
    assert (len(grown), zlib.decompress(grown)) == (len(stream) + extra, data.tobytes())
    Decoder(pipeline_for("gzip", 1), len(data))(np.frombuffer(grown, "u1"), 0, out)
    assert (out == data).all()


def test_rounded_values_get_the_closer_search(libraries):
    walk = np.random.default_rng(0).normal(0, 0.01, (1, 1 << 18)).cumsum(1).round(2).astype("f4")
    (chunk,) = encode_array(walk, walk.shape, pipeline_for("gzip", 4))
    shuffled = walk.view("u1").reshape(-1, 4).T.tobytes()
    assert zlib.decompress(b"".join(chunk.parts)) == shuffled
    assert chunk.size < 0.995 * len(isal_zlib.compress(shuffled, 1))


@pytest.mark.parametrize("lost", [1, 4, 5, 20, 40])
def test_a_cut_stream_is_not_completed_from_what_lies_behind_it(tmp_path, either_coder, lost):
    data = planes(0, [3], 200_000)
    stream = zlib.compress(data)
    with h5py.File(tmp_path / "f.h5", "w") as file:
        for name, first in (("whole", stream), ("cut", stream[:-lost])):
            dataset = file.create_dataset(
                name, (2, len(data)), "u1", chunks=(1, len(data)), compression="gzip"
            )
            dataset.id.write_direct_chunk((0, 0), first)
            dataset.id.write_direct_chunk((1, 0), stream)
    for rows in ([0], [0, 1]):
        # This leaves the lost bytes in scratch memory.
        assert (h5d.read(tmp_path / "f.h5", "whole", rows=rows, decomp_threads=1) == data).all()
        with pytest.raises(h5d.DamagedError, match="chunk 0"):
            h5d.read(tmp_path / "f.h5", "cut", rows=rows, decomp_threads=1)


def test_every_list_of_compressions_follows_the_table():
    assert get_args(get_args(Compression)[0]) == tuple(COMPRESSIONS), "update `Compression`"
    assert (*COMPRESSIONS, "none") == options.CODECS, "update the command's choices"


def test_a_deleting_merge_codes_twice_only_where_the_table_allows(monkeypatch):
    spills = partial(shares.spills, deletes=True)
    assert [name for name in (*COMPRESSIONS, None) if spills(name)] == ["lzf"]
    assert pipeline_for("gzip", 4)[-1].id == COMPRESSIONS["gzip"].id, "no filter may follow a padded stream"
    zstd = COMPRESSIONS["zstd"].id
    monkeypatch.setitem(CODECS, zstd, replace(CODECS[zstd], is_repeatable=False))
    assert spills("zstd")


def with_hidden_field(nested):
    """Records of which a view leaves out a field, and that view. All bytes of the field are "#"."""
    records = np.zeros(40, [("a", "i4"), ("b", "S8"), ("c", "f4")])
    records["b"] = b"#" * 8
    view = records[["a", "c"]]
    return records, view.view([("pair", view.dtype, (2,))]) if nested else view


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_reading_into_some_fields_leaves_the_others(tmp_path, either_coder, compression, nested):
    (source, values), (records, out) = with_hidden_field(nested), with_hidden_field(nested)
    source["a"], records["b"] = np.arange(40), b"kept"
    h5d.store(values, tmp_path / "s", compression=compression, chunks=10)
    h5d.read(tmp_path / "s", out=out)
    assert records.tolist() == [(n, b"kept", 0) for n in range(40)]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_storing_some_fields_leaves_out_the_others(tmp_path, either_coder, compression, nested):
    values = with_hidden_field(nested)[1]
    h5d.store(values, tmp_path / "s", compression=compression, chunks=10, partition_size=len(values))
    (partition,) = (tmp_path / "s").glob("*-*.h5")
    with h5py.File(partition) as file:
        stored = file["data"].id.read_direct_chunk((10,))[1]
    assert (zlib.decompress(stored) if compression else stored).startswith(bytes(10 * values.itemsize))


def test_a_higher_level_keeps_the_mask_of_a_skipped_filter():
    pipeline = (COMPRESSIONS["lzf"], COMPRESSIONS["gzip"]._replace(values=(9,)))
    # The repeats lie too far apart for LZF, which is therefore skipped.
    rng = np.random.default_rng(0)
    values = np.tile(rng.integers(0, 200, 20_000, "u1"), 3)
    values[20_000::7] = rng.integers(0, 200, len(values[20_000::7]))
    [chunk] = encode_at_level(values, values.shape, pipeline)
    assert chunk.mask == 1
    assert zlib.decompress(b"".join(chunk.parts)) == values.tobytes()
