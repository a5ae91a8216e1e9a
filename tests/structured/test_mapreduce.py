import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from dask_h5dist import mapreduce, structured
from dask_h5dist._dask import memory as budget
from dask_h5dist._read.view import View
from tests.support import assert_same


def computed(lazy):
    """The result, which must be what the graph promised."""
    result = np.asarray(lazy.compute())
    assert (result.shape, result.dtype) == (lazy.shape, lazy.dtype)
    return result


@pytest.fixture
def reads(monkeypatch):
    """The size of every read from a file."""
    sizes, original = [], View.read

    def noting(self, *args):
        block = original(self, *args)
        sizes.append(block.nbytes)
        return block

    monkeypatch.setattr(View, "read", noting)
    return sizes


@settings(max_examples=40)
@given(st.data())
def test_reductions_match_numpy(data):
    shape = tuple(data.draw(st.lists(st.integers(0, 5), max_size=3)))
    values = np.random.default_rng(0).integers(-100, 100, shape, dtype="i1")
    lazy = da.from_array(values, tuple(data.draw(st.integers(1, 5)) for _ in shape))
    op = data.draw(st.sampled_from([np.add, np.multiply, np.maximum, np.logical_or, np.bitwise_xor, np.gcd]))
    axis = data.draw(
        st.none() | st.sets(st.sampled_from(range(len(shape)))).map(tuple) if shape else st.none()
    )
    result = mapreduce.reduce(
        data.draw(st.sampled_from([lazy, values])), op, axis, memory_limit=data.draw(st.integers(3, 60))
    )
    try:
        expected = op.reduce(values, axis)
    except ValueError:
        if result.size:
            with pytest.raises(h5d.ArgumentError, match="empty"):
                result.compute(scheduler="sync")
    else:
        with dask.config.set(scheduler="sync"):
            assert_same(computed(result), expected)


def test_ufuncs_that_depend_on_the_order():
    values = np.arange(1.0, 25).reshape(6, 4)
    x = da.from_array(values, 2)
    assert_same(computed(mapreduce.reduce(x, np.subtract, 0, memory_limit=50)), np.subtract.reduce(values))
    assert_same(computed(mapreduce.reduce(x[0], np.divide)), np.divide.reduce(values[0]))
    with pytest.raises(h5d.ArgumentError, match="one axis"):
        mapreduce.reduce(x, np.subtract)
    with pytest.raises(h5d.ArgumentError, match="needs its axis whole"):
        mapreduce.reduce(x, np.subtract, 0, memory_limit=40)
    with pytest.raises(h5d.ArgumentError, match="order"):
        mapreduce.accumulate(np.sum, np.subtract, x)


def test_types_and_accuracy():
    tenths = np.full(1 << 20, 0.1, "f4")
    assert computed(mapreduce.reduce(tenths, np.add, memory_limit="64KiB")) == pytest.approx(104857.6, 1e-6)
    assert mapreduce.reduce(tenths[:4], np.add, dtype="f8").compute().dtype == "f8"
    days = np.arange(9).astype("M8[D]")
    assert_same(computed(mapreduce.reduce(days, np.maximum, memory_limit=16)), days[-1])
    big = np.array([10**30, 1, 2], object)
    assert mapreduce.reduce(da.from_array(big, 1), np.add).compute() == 10**30 + 3
    flags = mapreduce.accumulate(lambda block: np.array([True, False]), np.add, da.ones(6, chunks=2))
    assert_same(computed(flags), [3, 0])


def check_everything(step, fields, tmp_path):
    s, (x, y, rho) = structured.open(step, "fields"), fields.values()
    other = da.from_array(rho, (5, 2, 3))

    def weigh(e, a, b, *, scale):
        assert e.nbytes + a.nbytes + b.nbytes <= 1000 and e.attrs_of("x") == {"sim_unit": 2.5}
        return scale * e.x * a + b

    result = mapreduce.map(weigh, s.E, other, rho, scale=2, memory_limit="1kB")
    h5d.store(result, tmp_path / "run")
    assert_same(h5d.read(tmp_path / "run"), 2 * x * rho + rho)
    peaks = mapreduce.map_reduce(weigh, np.maximum, s.E, other, rho, axis=-2, scale=2, memory_limit=1000)
    assert_same(computed(peaks), (2 * x * rho + rho).max(axis=1))
    lows = mapreduce.reduce(s, np.minimum, axis=0, memory_limit=500).compute()
    assert_same(lows.E.y, y.min(axis=0))

    def histogram(values, weights, bins):
        return np.histogram(values, bins, (-3, 3), weights=weights.astype(int))[0]

    counts = mapreduce.accumulate(histogram, np.add, s.E.x, s.rho, bins=5, memory_limit=300)
    assert_same(computed(counts), histogram(x, rho, 5))
    assert computed(mapreduce.reduce(s.rho, np.add)) == rho.sum()


def test_on_threads(step, fields, tmp_path):
    check_everything(step, fields, tmp_path)


def test_on_a_cluster(step, fields, tmp_path, client):
    check_everything(step, fields, tmp_path)


@pytest.mark.parametrize(("limit", "chunks_decoded"), [(1200, 12), (600, 12), (300, 24), (12, 576)])
def test_files_are_read_in_pieces(step, fields, reads, decodes, limit, chunks_decoded):
    e = structured.open(step, "fields/E")
    total = mapreduce.map_reduce(lambda b: b.x * b.y, np.add, e, memory_limit=limit).compute()
    assert total == pytest.approx((fields["E/x"] * fields["E/y"]).sum())
    assert max(reads) <= limit * 8 / 12 and sum(reads) == e.nbytes
    assert len(decodes) == chunks_decoded


def test_rows_of_unlike_arrays_are_matched_on_request():
    images, ids = np.arange(96.0).reshape(6, 4, 4), np.arange(6)
    with pytest.raises(h5d.ArgumentError, match=r"\(6, 4, 4\) for array 1; \(6,\) for array 2.*distaxes=0"):
        mapreduce.map(np.add, images, ids)

    @mapreduce.map(distaxes=0, memory_limit=300)
    def describe(image, number, shift=0):
        """Two summaries."""
        return {"sum": image.sum(axis=(1, 2)) + number + shift, "edge": {"top": image[:, 0]}}

    result = describe(da.from_array(images, 3), ids, shift=1)
    assert (result.shape, describe.__doc__) == ((6,), "Two summaries.")
    assert_same(computed(result["sum"]), images.sum(axis=(1, 2)) + ids + 1)
    assert_same(computed(result.edge.top), images[:, 0])
    columns = mapreduce.map_reduce(lambda b: b.T.T, np.add, images, distaxes=0, axis=(0, 2), memory_limit=300)
    assert_same(computed(columns), images.sum(axis=(0, 2)))
    assert_same(computed(mapreduce.map(np.negative)(ids)), -ids)
    with pytest.raises(h5d.ArgumentError, match=r"100 bytes.*takes 136"):
        describe(images, ids, memory_limit=100)


def test_results_of_any_shape_and_plain_ops():
    x = da.arange(20, chunks=3)
    assert mapreduce.map_reduce(lambda b: b[b % 9 == 8], np.minimum, x).compute() == 8
    assert mapreduce.map_reduce(len, np.add, x).compute() == 20
    top = mapreduce.accumulate(
        lambda b: np.sort(np.r_[b, -1, -1])[-2:], lambda a, b: np.sort(np.r_[a, b])[-2:], x
    )
    assert_same(computed(top), [18, 19])
    both = mapreduce.accumulate(lambda b: {"n": b.size, "h": np.bincount(b % 2, minlength=2)}, np.add, x)
    assert both.compute().n == 20 and both.compute().h.tolist() == [10, 10]


def test_a_function_that_writes_changes_no_input():
    values = np.ones(6)
    kept = da.from_array(values, 2).persist()

    def double(block):
        block *= 2
        return block

    for _ in range(2):
        assert_same(computed(mapreduce.map(double, kept)), 2 * values)
    assert kept.sum().compute() == values.sum() == 6


def test_masked_arrays_with_empty_blocks():
    s = structured.Structured({"a": da.arange(12, chunks=3), "b": da.ones(12, chunks=5)})
    late = s[s.a > 7]
    assert mapreduce.reduce(late, np.minimum).compute().a == 8
    assert mapreduce.accumulate(lambda t: t.a.max(), np.maximum, late).compute() == 11
    assert_same(mapreduce.map(np.add, late.a, late.b).compute(), [9.0, 10, 11, 12])
    assert mapreduce.reduce(s[s.a < 0].b, np.add).compute() == 0
    with pytest.raises(h5d.ArgumentError, match="compute_chunk_sizes"):
        mapreduce.reduce(late.a, np.add, memory_limit=8).compute()
    with pytest.raises(h5d.ArgumentError, match="differ in length"):
        mapreduce.map(np.add, late.a, s[s.a > 10].a).compute()
    with pytest.raises(h5d.ArgumentError, match="compute_chunk_sizes"):
        mapreduce.fragments(late)


def test_meta_spares_the_trial():
    x, names = da.arange(2, 6, chunks=2), dict(enumerate("abcdef"[2:], 2))

    def spell(block):
        return np.array([names[n] for n in block])

    with pytest.raises(h5d.ArgumentError, match=r"KeyError.*meta="):
        mapreduce.map(spell, x)
    assert_same(computed(mapreduce.map(spell, x, meta="U1")), list("cdef"))


X = da.arange(12, chunks=5)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mapreduce.map(lambda b: None, X), "returned None"),
        (lambda: mapreduce.map(np.sum, X), "accumulate"),
        (lambda: mapreduce.map(lambda b: b[b < 7], X), r"shape \(2,\); expected \(5,\)|shape \(0,\)"),
        (lambda: mapreduce.map(lambda b: b / 2, X, meta=int), "does not fit"),
        (lambda: mapreduce.map(np.add, X, X[1:]), "differ in shape"),
        (lambda: mapreduce.map(np.clip, X, a_min=X.mean(), a_max=None), "lazy"),
        (lambda: mapreduce.map(X), "function"),
        (lambda: mapreduce.map(np.abs, X, meta="nonsense"), "meta="),
        (lambda: mapreduce.accumulate(np.bincount, np.add, X), "must not depend on the block"),
        (lambda: mapreduce.accumulate(np.histogram, np.add, X), "tuple"),
        (lambda: mapreduce.accumulate(lambda b: b[:1], np.append, X), "must keep both"),
        (lambda: mapreduce.map_reduce(np.abs, np.add), "No array"),
        (lambda: mapreduce.reduce(X, sum), "ufunc"),
        (lambda: mapreduce.reduce(X, np.sin), "ufunc"),
        (lambda: mapreduce.reduce(X / 2, np.bitwise_or), "float64"),
        (lambda: mapreduce.reduce(X, np.add, axis=1), "axis=1"),
        (lambda: mapreduce.reduce(X, np.add, memory_limit=7), "7 bytes.*takes 8"),
    ],
)
def test_misuse_is_refused(build, message):
    with pytest.raises(h5d.H5DistError, match=message):
        build().compute(scheduler="sync")


@pytest.mark.parametrize(("limit", "count"), [("1MB", 1), (2000, 3), (400, 12), (100, 72)])
def test_fragments_cover_everything_once(step, fields, reads, limit, count):
    s, seen = structured.open(step, "fields"), np.zeros((12, 6, 4), int)
    slabs = list(mapreduce.fragments(s.E, fields["rho"], offset=True, memory_limit=limit))
    assert len(slabs) == count and not reads
    for e, rho, start in slabs:
        where = tuple(slice(at, at + size) for at, size in zip(start, e.shape, strict=True))
        assert e.nbytes + rho.nbytes <= budget.limit_in_bytes(limit)
        assert_same(e.x.compute(scheduler="sync"), fields["E/x"][where])
        assert_same(rho, fields["rho"][where])
        seen[where] += 1
    assert (seen == 1).all() and sum(reads) == fields["E/x"].nbytes


@pytest.mark.parametrize("limit", [0, -1, 0.0, True, None, "lots", "GB", "0.25", float("nan"), float("inf")])
def test_bad_limits_are_refused(limit):
    with pytest.raises(h5d.ArgumentError, match="memory_limit="):
        mapreduce.fragments(X, memory_limit=limit)


def test_a_fraction_is_of_one_thread_s_memory(monkeypatch):
    monkeypatch.setattr(budget, "machine_memory", lambda: 6400)
    with dask.config.set(num_workers=4):
        assert mapreduce.map(np.abs, np.ones(500)).chunksize == (50,)
        assert (budget.limit_in_bytes(1.0), budget.limit_in_bytes(1), budget.limit_in_bytes(2e3)) == (
            1600,
            1,
            2000,
        )


def test_the_poorest_worker_counts(client, monkeypatch):
    info = client.scheduler_info(n_workers=-1)
    first, second = info["workers"].values()
    first.update(memory_limit=8000, nthreads=4)
    second.update(memory_limit=4000, nthreads=1)
    monkeypatch.setattr(client, "scheduler_info", lambda n_workers: info)
    assert budget.limit_in_bytes(0.25) == 500
    first["memory_limit"] = second["memory_limit"] = 0
    assert budget.thread_memory() == budget.machine_memory() // 5
    info["workers"].clear()
    with pytest.raises(h5d.ArgumentError, match="no workers"):
        mapreduce.reduce(X, np.add)


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")],
)
def test_nested_cgroups_count(tmp_path, line, file):
    contents = {
        "proc/self/cgroup": line,
        "sys/fs/cgroup/memory.max": "max",
        f"sys/fs/cgroup/{file}": "4096\n",
    }
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert budget.machine_memory(tmp_path) == 4096
