"""The compiled kernel, with zlib, NumPy and h5py as oracles."""

import hashlib
import os
import runpy
import sys
import sysconfig
import zlib
from pathlib import Path
from types import SimpleNamespace

import h5py
import imagecodecs
import numpy as np
import pytest
from isal import isal_zlib

import dask_h5dist as h5d
from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.encode import chunk_origins, encode, encode_array
from dask_h5dist._codecs.pipeline import DEFLATE, FLETCHER32, SHUFFLE, Filter, pipeline_for

compiled = pytest.importorskip("dask_h5dist._codecs._kernel", reason="the kernel is not built")
EMPTY_BLOCK = b"\x00\x00\xff\xff"


@pytest.fixture(autouse=True)
def in_use(monkeypatch):
    monkeypatch.setattr(kernel, "in_use", True)
    before = compiled.instructions()
    yield
    compiled.allow_vectors(before != "plain")


@pytest.fixture(params=["wide", "vectors", "plain"])
def instructions(request):
    compiled.allow_vectors(request.param != "plain", request.param == "wide")


def exact(size):
    """No byte to spare, so that a sanitizer sees any step beyond it."""
    return np.empty(size, "u1")


def deflate(data, planes=1, memory=exact):
    out = exact(compiled.room(len(data)))
    return out[: compiled.deflate(np.frombuffer(data, "u1").copy(), planes, out, memory)].tobytes()


def inflate(stream, capacity):
    """The bytes, or None if the stream is refused; and the number of hints that were followed."""
    out = exact(capacity)
    try:
        size, hints = compiled.inflate(np.frombuffer(stream, "u1").copy(), out, kernel.memory)
    except ValueError:
        return None, 0
    return out[:size].tobytes(), hints


def by_zlib(stream, capacity):
    decoder = zlib.decompressobj()
    try:
        data = decoder.decompress(stream, capacity + 1)
    except zlib.error:
        return None
    return data if decoder.eof and len(data) <= capacity else None


def sample(kind, size, seed=0):
    """Made from raw random bits, which unlike NumPy's distributions are the same in every release."""
    a, b = np.random.PCG64(seed).random_raw(size // 4 + 1).astype("<u8").view("u1")[: 2 * size].reshape(2, -1)
    values = {
        "noise": lambda: a,
        "constant": lambda: np.full(size, 7),
        "counts": lambda: a % 16 + b % 32,
        "skewed": lambda: np.bitwise_count(a & b & np.roll(a, 1)),
        "smooth": lambda: np.cumsum(a % 3 - 1.0).astype(int) * 37,
        "sparse": lambda: np.where(a == 0, b, 0),
        "periodic": lambda: np.resize(a[: 1 + seed % 40], size),
        "distant": lambda: np.resize(a[:30_000], size),
        "rare": lambda: np.where(np.arange(size) % 997 == 40, a, b % 2),
        "mixed": lambda: np.where(np.arange(size) // 5000 % 3, a % 64, 0),
    }[kind]()
    return values.astype("u1").tobytes()


KINDS = ["noise", "constant", "counts", "skewed", "smooth", "sparse", "periodic", "distant", "rare", "mixed"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_reader_decodes_what_it_codes(instructions, kind):
    sizes = [1, 2, 3, 4, 9, 17, 18, 259, 260, 2047, 2048, 32_767, 32_768, 65_536, 262_145]
    for seed, size in enumerate([*sizes, *np.random.default_rng(0).integers(1, 9000, 15).tolist()]):
        data = sample(kind, size, seed)
        stream = deflate(data, 1 + seed % 3)
        assert zlib.decompress(stream) == isal_zlib.decompress(stream) == data
        assert imagecodecs.deflate_decode(stream, out=size) == data
        assert inflate(stream, size)[0] == data
        assert inflate(stream, size - 1)[0] is None
        assert len(stream) <= 1.001 * size + 24


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_about_as_small_as_isal(kind):
    data = sample(kind, 1 << 18, 5)
    assert len(deflate(data)) <= 1.02 * len(isal_zlib.compress(data, 1)) + 32


@pytest.mark.parametrize("kind", KINDS)
def test_it_decodes_what_others_code(instructions, kind):
    strategies = (zlib.Z_DEFAULT_STRATEGY, zlib.Z_FIXED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE)
    for seed, size in enumerate((0, 1, 300, 4096, 5000, 20_000, 40_000, 70_000)):
        data = sample(kind, size, 7 * seed)
        coder = zlib.compressobj(seed % 5, zlib.DEFLATED, 15 - seed % 7, 1 + seed, strategies[(seed + 1) % 4])
        flushed = coder.compress(data[:99]) + coder.flush(zlib.Z_SYNC_FLUSH) + coder.compress(data[99:])
        for stream in (flushed + coder.flush(), isal_zlib.compress(data, seed % 4), zlib.compress(data, 1)):
            assert inflate(stream, size)[0] == inflate(stream + b"more", size + 999)[0] == data


@pytest.mark.parametrize("fill", [0, 255])
def test_the_bytes_depend_on_the_input_alone(instructions, fill):
    """A deleting merge relies on it. A change to the coder stops one that is half done from finishing."""
    data = b"".join(sample(kind, 70_001, 3) for kind in KINDS)
    stream = deflate(data, len(KINDS), lambda size: np.full(size, fill, "u1"))
    assert hashlib.sha256(stream).hexdigest()[:16] == "1157e0c3c429f63e"


@pytest.mark.parametrize(
    ("kind", "size", "lanes"),
    [
        ("counts", 40_001, 4),
        ("skewed", 60_001, 4),
        ("smooth", 60_001, 4),
        ("counts", 70_001, 32),
        ("smooth", 140_001, 32),
    ],
)
def test_hints_are_followed_but_not_trusted(instructions, kind, size, lanes):
    data = sample(kind, size)
    stream, end = deflate(data), 2 + 20 * lanes
    assert inflate(stream, len(data)) == (data, 1)
    assert stream[end + 1 : end + 5] != EMPTY_BLOCK
    for digit in range(2, end, 5):
        assert stream[digit + 1 : digit + 5] == EMPTY_BLOCK
        for bit in (8, 128):
            wrong = bytearray(stream)
            wrong[digit] ^= bit
            assert zlib.decompress(wrong) == data
            assert inflate(wrong, len(data)) == (data, 0)


def mended(stream):
    """With the checksum of whatever it now holds, so that a wrong result cannot hide behind a refusal."""
    decoder = zlib.decompressobj(-15)
    try:
        data = decoder.decompress(stream[2:])
    except zlib.error:
        return stream
    return stream[: len(stream) - len(decoder.unused_data)] + zlib.adler32(data).to_bytes(4)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("counts", 12_000),
        ("counts", 70_000),
        ("smooth", 25_000),
        ("smooth", 140_000),
        ("sparse", 3000),
        ("rare", 40),
    ],
)
def test_it_refuses_just_what_zlib_refuses(instructions, kind, size):
    rng, data, verdicts = np.random.default_rng(size), sample(kind, size), set()
    for stream in (deflate(data), zlib.compress(data)):
        for _ in range(100):
            damaged = bytearray(stream)
            damaged[rng.integers(min(len(stream), rng.choice([150, 1 << 20])))] ^= 1 << rng.integers(8)
            for candidate in (damaged, mended(damaged), stream[: -rng.integers(1, 12)]):
                expected = by_zlib(candidate, size + 400)
                assert inflate(candidate, size + 400)[0] == expected
                verdicts.add(expected is None)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("function", "result", "place"),
    [("code_chunks", 5, 100), ("code_chunks", 4, (0, 1)), ("inflate", 1, 100), ("transpose", 2, 100)],
    ids=["stream", "crc", "planes", "items"],
)
def test_a_wrong_build_is_not_used(monkeypatch, function, result, place):
    monkeypatch.delenv("H5DIST_KERNEL", raising=False)
    assert kernel._start() is None
    original = getattr(compiled, function)

    def wrong(*arguments):
        original(*arguments)
        arguments[result][place] ^= 1

    monkeypatch.setattr(compiled, function, wrong)
    assert "self-test" in kernel._start()


@pytest.mark.parametrize("is_free_threaded", [0, 1])
def test_the_stable_abi_is_asked_for_only_where_there_is_one(monkeypatch, is_free_threaded):
    script, found = Path(__file__).parents[2] / "setup.py", {}
    if not script.exists():
        pytest.skip("the sources are not here")
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": is_free_threaded}.get)
    setuptools = SimpleNamespace(Extension=lambda name, **options: options, setup=found.update)
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    runpy.run_path(str(script))
    (extension,) = found["ext_modules"]
    asks = [found["options"], extension["define_macros"], extension["py_limited_api"]]
    assert list(map(bool, asks)) == [not is_free_threaded] * 3


def test_checksums_of_the_largest_sums(instructions):
    data = b"\xff" * 100_003
    assert inflate(zlib.compress(data), len(data))[0] == zlib.decompress(deflate(data)) == data


def random_array(rng):
    dtype = np.dtype(rng.choice(["u1", "<i2", "S3", ">u4", "i8", "V16", "V40"]))
    shape = tuple(rng.integers(1, rng.choice([5, 14, 70]), rng.integers(1, 4)).tolist())[
        :: rng.choice([1, -1])
    ]
    shape = shape if np.prod(shape) < 5000 else shape[:2]
    chunks = tuple(size if rng.random() < 0.4 else int(rng.integers(size // 4, size)) + 1 for size in shape)
    cells = rng.integers(1, 5, (*shape, dtype.itemsize), "u1")
    return cells.view(dtype)[..., 0], chunks


def test_batches_gather_any_view(instructions):
    rng = np.random.default_rng(0)
    for _ in range(60):
        array, chunks = random_array(rng)
        views = (array, np.asfortranarray(array), array[::-1], array.repeat(2, -1)[..., ::2])
        view, planes = views[rng.integers(4)], rng.choice([1, array.itemsize])
        view = np.broadcast_to(view[:1], view.shape) if rng.random() < 0.1 else view
        coded = encode_array(view, chunks, pipeline_for("gzip", int(planes)))
        for origin, chunk in zip(chunk_origins(view.shape, chunks), coded, strict=True):
            part = view[tuple(slice(low, low + size) for low, size in zip(origin, chunks, strict=True))]
            expected = np.zeros(chunks, view.dtype)
            expected[tuple(map(slice, part.shape))] = part
            (stream,) = chunk.parts
            assert zlib.decompress(stream) == expected.view("u1").reshape(-1, planes).T.tobytes()
            assert chunk.crc == zlib.crc32(stream)


def random_index(rng, size):
    low, high = sorted(rng.integers(0, size, 2).tolist())
    strided = slice(low, high + 1, int(rng.integers(1, 6)))
    return [slice(None), slice(None), strided, slice(high, None, -2), rng.integers(0, size, 5)][
        rng.integers(5)
    ]


def test_batches_scatter_any_selection(tmp_path, instructions):
    rng, arrays = np.random.default_rng(1), []
    with h5py.File(tmp_path / "f.h5", "w") as file:
        for number in range(20):
            array, chunks = random_array(rng)
            chunks = tuple(map(min, chunks, array.shape))
            file.create_dataset(
                str(number), data=array, chunks=chunks, compression="gzip", shuffle=number % 3 > 0
            )
            arrays.append(array)
    for number, array in enumerate(arrays):
        for _ in range(4):
            keys = [random_index(rng, size) for size in array.shape]
            expected = array[
                np.ix_(*(np.arange(size)[key] for size, key in zip(array.shape, keys, strict=True)))
            ]
            found = h5d.read(tmp_path / "f.h5", str(number), rows=keys[0], roi=tuple(keys[1:]))
            assert (found.shape, found.tobytes()) == (expected.shape, expected.tobytes())


@pytest.mark.parametrize("chunk_bytes", [40, 20_000, 300_000])
def test_many_batches_reach_the_file_whole(tmp_path, chunk_bytes):
    rows = min(1100, 5_000_000 // chunk_bytes)
    values = np.frombuffer(sample("noise", rows * chunk_bytes), "u1").reshape(rows, -1)
    store = h5d.store(values, tmp_path / "s", chunks=1, partition_size=rows)
    with h5py.File(store.master) as file:
        assert (file["data"][...] == values).all()
    assert (h5d.read(store.path) == values).all()


def test_arrays_that_are_coded_in_turns_keep_their_own_memory():
    arrays = [np.frombuffer(sample("counts", 400, seed), "u1") for seed in (0, 1)]
    coded = [encode_array(array, (100,), (Filter(DEFLATE),)) for array in arrays]
    for low, chunks in zip(range(0, 400, 100), zip(*coded, strict=True), strict=True):
        assert [zlib.decompress(c.parts[0]) for c in chunks] == [a[low : low + 100].tobytes() for a in arrays]


def test_single_chunks_and_batches_are_coded_alike():
    data, pipeline = np.frombuffer(sample("smooth", 160_000), "u1"), (Filter(SHUFFLE, (4,)), Filter(DEFLATE))
    single = b"".join(encode(data, pipeline).parts)
    assert single == b"".join(next(encode_array(data.view("u4"), (40_000,), pipeline)).parts)


def test_the_coder_never_reads_an_array_that_may_change(monkeypatch):
    data, original = sample("counts", 5000), compiled.deflate
    array = np.frombuffer(data, "u1").copy()
    monkeypatch.setattr(compiled, "deflate", lambda *arguments: array.fill(0) or original(*arguments))
    (chunk,) = encode_array(array, array.shape, (Filter(DEFLATE), Filter(FLETCHER32)))
    assert zlib.decompress(chunk.parts[0]) == data


def test_the_libraries_never_read_an_array_that_may_change(monkeypatch):
    data, original = sample("counts", 50_000), isal_zlib.compress
    array = np.frombuffer(data, "u1").copy()
    monkeypatch.setattr(kernel, "in_use", False)
    monkeypatch.setattr(isal_zlib, "compress", lambda *arguments: array.fill(0) or original(*arguments))
    (chunk,) = encode_array(array, array.shape, (Filter(DEFLATE),))
    assert zlib.decompress(b"".join(chunk.parts)) == data


def test_a_merged_file_keeps_the_hints(tmp_path):
    values = np.frombuffer(sample("counts", 100_000), "u1").reshape(2, -1)
    store = h5d.store(values, tmp_path / "s", partition_size=1)
    with h5py.File(h5d.merge(store.path)) as file:
        assert inflate(file["data"].id.read_direct_chunk((1, 0))[1], 50_000) == (values[1].tobytes(), 1)


@pytest.mark.parametrize("surveys_in_kernel", [False, True])
def test_a_deleting_merge_pads_only_what_was_planned_without_it(tmp_path, monkeypatch, surveys_in_kernel):
    from dask_h5dist._merge import copy

    values, transfer = np.frombuffer(sample("smooth", 5000), "u1").reshape(10, -1), copy._transfer
    store = h5d.store(values, tmp_path / "s", partition_size=5, chunks=3)
    monkeypatch.setattr(kernel, "in_use", surveys_in_kernel)
    monkeypatch.setattr(copy, "_transfer", lambda *args: setattr(kernel, "in_use", True) or transfer(*args))
    with h5py.File(h5d.merge(store.path, delete_partitions=True, scheduler="sync")) as file:
        assert (file["data"][...] == values).all()
        stream = file["data"].id.read_direct_chunk((3, 0))[1]
    assert (stream == deflate(values[3:6].tobytes())) == surveys_in_kernel


@pytest.mark.parametrize(
    "axis",
    [
        (4, 2, range(5), range(5)),
        (4, 2, range(4), range(1, 5)),
        (4, 2, range(4), range(3)),
        (4, 2, range(3, -1, -1), range(4)),
        (4, 2, np.array([1, 0]), range(2)),
        (4, 2, range(2), np.array([0, -1])),
        (4, 2, np.array([0, 1], "i4"), range(2)),
        (4, 0, range(4), range(4)),
        (4, 1 << 40, range(4), range(4)),
    ],
)
def test_no_argument_leads_outside_a_buffer(axis):
    with pytest.raises(ValueError, match=r"position|int64|chunk"):
        compiled.read_chunks(-1, tuple(np.ones((4, 1), "i8")), exact(4), (axis,), False, exact)


def test_a_failed_or_short_read_is_reported(tmp_path):
    arguments = tuple(np.array([[0], [0], [9], [0]])), exact(4), ((4, 4, range(4), range(4)),), False, exact
    with pytest.raises(OSError, match=os.strerror(9)):
        compiled.read_chunks(-1, *arguments)
    (tmp_path / "short").write_bytes(b"12345678")
    with open(tmp_path / "short", "rb") as file:
        assert compiled.read_chunks(file.fileno(), *arguments) == (0, "the file ends within the data")
