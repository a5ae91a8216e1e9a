"""`Samples` and `batches`."""

import pickle
from collections.abc import Generator
from pathlib import Path

import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist.training import Samples, batches
from tests.shuffle.folders import write_file
from tests.support import assert_same, flip_byte, run_python


@pytest.fixture
def rows103():
    x = np.arange(103)
    h5d.store({"x": x, "y": np.stack([x, -x], axis=1)}, "set", ids=x + 500, partition_size=10, chunks=5)
    return Samples("set")


def epoch_of(data, size, **options):
    found = list(batches(data, size, **options))
    assert all(np.array_equal(batch["x"], -batch["y"][:, 1]) for batch in found)
    return [batch["x"].tolist() for batch in found]


def test_samples(zoo):
    samples = pickle.loads(pickle.dumps(Samples("in")))
    assert (len(samples), samples.names) == (40, ("data", "img_path", "row"))
    assert_same(samples[np.int64(-1)]["data"], zoo["data"][39])
    assert samples[8]["img_path"] == zoo["img_path"][8].tolist()
    assert [sample["row"] for sample in samples.__getitems__([30, 2, 30, 7])] == [30, 2, 30, 7]
    assert samples.__getitems__([]) == []
    assert_same(samples[5:9]["data"], zoo["data"][5:9])
    assert list(Samples("in", "row")) == list(range(40))
    assert Samples("in", ["row"])[3] == {"row": 3}
    for index in (40, -41, 1.5, "data"):
        with pytest.raises(IndexError):
            samples[index]


def test_ids_come_by_name(rows103):
    assert rows103.names == ("x", "y")
    assert Samples("set", ["x", "sample"])[2] == {"x": 2, "sample": 502}
    assert sorted(np.concatenate(list(batches("set", 50, name="sample")))) == list(range(500, 603))


def test_torch_is_not_imported(zoo):
    run_python("""
        from dask_h5dist.training import Samples, batches
        Samples("in")[0], next(batches("in", 4))
        assert "torch" not in sys.modules
    """)


@pytest.mark.filterwarnings("ignore")
def test_in_a_data_loader_with_forked_workers(zoo):
    data = pytest.importorskip("torch.utils.data")
    write_file(Path("big.h5"), x=np.arange(4, dtype=">f4"))
    assert next(iter(data.DataLoader(Samples("big.h5"), 4))).tolist() == [0, 1, 2, 3]
    samples = Samples("in")
    assert samples[pytest.importorskip("torch").tensor([3])]["row"].tolist() == [3]
    samples[0]  # So that the workers inherit whatever a read leaves behind.
    found = list(data.DataLoader(samples, 16, shuffle=True, num_workers=2, multiprocessing_context="fork"))
    rows = np.concatenate([batch["row"] for batch in found])
    assert sorted(rows) == list(range(40))
    assert_same(np.concatenate([batch["data"] for batch in found]), zoo["data"][rows])
    assert [path for batch in found for path in batch["img_path"][0]] == zoo["img_path"][rows, 0].tolist()


@pytest.mark.parametrize("buffer_size", [1, 400, "1 MiB"])
def test_two_ranks_of_two_workers(rows103, buffer_size):
    epochs = []
    for epoch in range(2):
        options = {"seed": 3, "epoch": epoch, "world_size": 4, "buffer_size": buffer_size}
        ranks = [epoch_of(rows103, 4, rank=rank, **options) for rank in range(4)]
        assert sorted(row for rank in ranks for batch in rank for row in batch) == list(range(103))
        assert {len(batch) for rank in ranks for batch in rank[:-1]} == {4}
        for start in (1, 3, 4, len(ranks[1])):
            assert epoch_of(rows103, 4, rank=1, start=start, threads=1, **options) == ranks[1][start:]
        epochs.append({row for batch in ranks[0] for row in batch})
    assert epochs[0] != epochs[1]


def test_ranks_may_differ_in_batch_size():
    h5d.store(np.arange(1000), "set")
    options = {"world_size": 2, "buffer_size": 16 * 130}
    found = [batch for n, size in enumerate((10, 70)) for batch in batches("set", size, rank=n, **options)]
    assert sorted(np.concatenate(found)) == list(range(1000))


def test_equal_batches(rows103):
    def sizes(**options):
        return [[len(b) for b in epoch_of(rows103, 17, rank=n, world_size=3, **options)] for n in range(3)]

    assert sizes() == [[17, 17, 1], [17, 17], [17, 17]]
    assert sizes(equal_batches=True) == [[17, 17]] * 3
    assert [len(batch) for batch in epoch_of(rows103, 50, drop_last=True)] == [50, 50]
    assert epoch_of(rows103, 2, rank=150, world_size=200) == []


def test_blocks_are_read_once_mixed_and_skipped_on_restart(decodes):
    h5d.store(np.arange(40_000), "set", chunks=100, partition_size=10_000)
    found = list(batches("set", 500, buffer_size=16 * 4000))
    assert len(decodes) == 400
    assert all(len(set(batch // 100)) > 30 and len(set(batch // 10_000)) == 4 for batch in found)
    decodes.clear()
    assert_same(list(batches("set", 500, buffer_size=16 * 4000, start=75)), found[75:])
    assert len(decodes) == 40


@pytest.mark.parametrize(
    "rows",
    [slice(13, 90), slice(None, None, -3), np.arange(103) % 5 > 0, [7, -1, 7, 50], range(4, 9), [], slice(0)],
)
@pytest.mark.parametrize("buffer_size", [400, "1 MiB"])
def test_the_ranks_share_a_split(rows103, rows, buffer_size):
    options = {"rows": rows, "world_size": 2, "buffer_size": buffer_size}
    ranks = [epoch_of(rows103, 4, rank=rank, **options) for rank in range(2)]
    assert sorted(row for rank in ranks for batch in rank for row in batch) == sorted(np.arange(103)[rows])
    for start in range(min(3, len(ranks[0]) + 1)):
        assert epoch_of(rows103, 4, start=start, **options) == ranks[0][start:]
        assert len(batches(rows103, 4, start=start, **options)) == len(ranks[0]) - start


def test_a_split_reads_only_its_chunks_and_each_once(decodes):
    h5d.store(np.arange(40_000), "set", chunks=100, partition_size=10_000)
    for rows, chunks in [(slice(10_050, 30_000), 200), (h5d.permutation(40_000)[:4000], 400)]:
        decodes.clear()
        first, *_ = batches("set", 500, rows=rows)
        assert len(decodes) == chunks and len(set(first // 100)) > 100


def test_all_rows_are_no_split(rows103):
    assert epoch_of(rows103, 4, rows=np.ones(103, bool)) == epoch_of(rows103, 4)
    for rows in (3, [103], [True, False], "x"):
        with pytest.raises(h5d.SelectionError):
            batches(rows103, 4, rows=rows)


def test_batches_are_a_generator_with_a_length(rows103):
    epoch = batches(rows103, 10, drop_last=True)
    assert isinstance(epoch, Generator) and iter(epoch) is epoch
    assert (len(next(epoch)["x"]), len(epoch.send(None)["x"]), len(epoch)) == (10, 10, 10)
    epoch.close()
    assert list(epoch) == []
    with pytest.raises(KeyError):
        batches(rows103, 10).throw(KeyError())
    empty = batches(rows103, 10, start=11)
    assert empty and len(empty) == 0


def test_damaged_and_unwritten_rows_raise(zoo):
    flip_byte("in/part2.h5")
    with pytest.raises(h5d.DamagedError, match="part2"):
        list(batches("in", 4))
    h5d.create("waiting", (4,), "i4", partition_size=2)
    with pytest.raises(h5d.UnwrittenError):
        Samples("waiting")[0]
    Path("in/UNFINISHED-shuffle.h5").write_text("")
    with pytest.raises(h5d.UnwrittenError, match="unfinished"):
        Samples("in")


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 0}, {"rank": 1}, {"start": 27}, {"epoch": -1}, {"buffer_size": "x"}, {"name": "x"}],
)
def test_bad_arguments_raise_at_the_call(rows103, options):
    with pytest.raises(h5d.ArgumentError, match=next(iter(options))):
        batches(rows103, **{"batch_size": 4, **options})
