"""Independent writers and windows."""

import dask.array as da
import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.faults.checks import assert_tidy
from tests.faults.children import write_column, write_partitions
from tests.faults.sources import Counted
from tests.faults.steps import before_steps, names_in
from tests.support import assert_same, flip_byte

X = np.arange(24).reshape(8, 3)


def test_unrelated_processes_fill_a_store(tmp_path, forker):
    s = h5d.create(tmp_path / "s", X.shape, X.dtype, partition_size=2, ids=X[:, 0])
    shares = [{index: X[2 * index : 2 * index + 2] for index in share} for share in ([0, 2], [3, 1])]
    assert forker.together(*((write_partitions, s.path, share) for share in shares)) == [(0, None)] * 2
    assert_same(h5d.read(s.path), X)
    assert s.verify() == []


def test_real_zeros_are_not_unwritten_rows(tmp_path):
    s = h5d.create(tmp_path / "s", (4,), "i4", partition_size=2)
    s.write(0, [0, 0])
    with pytest.raises(h5d.UnwrittenError, match="row 2"):
        h5d.read(s.path)
    assert h5d.read(s.path, unwritten="allow", fillvalue=-1).tolist() == [0, 0, -1, -1]
    assert h5d.load(s.path, unwritten="drop").compute().tolist() == [0, 0]
    assert s.flags().tolist() == ["OK", "OK", "initialized", "initialized"]
    with pytest.raises(h5d.UnsupportedError, match="fillvalue"):
        h5d.read(s.path, unwritten="allow", fillvalue=np.nan)
    with pytest.raises(h5d.UnwrittenError, match="Row 2"):
        s.set_flags([1, 2], "bad")
    assert s.flags()[1] == "OK"
    with pytest.raises(h5d.ExistsError):
        h5d.create(s.path, (4,), "i4", partition_size=2)


@pytest.mark.parametrize(
    ("index", "block", "flags", "message"),
    [
        (0, [1, 2, 3], "OK", "shape"),
        (0, 1, "OK", "shape"),
        (0, [1.5, 2], "OK", "would change"),
        (0, [1, 300], "OK", "would change"),
        (0, [1, -1], "OK", "would change"),
        (0, {"other": [1, 2]}, "OK", "variables"),
        (0, [1, 2], ["OK"], "flags"),
        (2, [1, 2], "OK", "no partition 2"),
    ],
)
def test_bad_blocks_are_refused(tmp_path, index, block, flags, message):
    s = h5d.create(tmp_path / "s", (4,), "u1", partition_size=2)
    with pytest.raises(h5d.H5DistError, match=message):
        s.write(index, block, flags=flags)
    assert len(s.pending()) == 2


def test_row_is_written_once_every_variable_is(tmp_path):
    s = h5d.create(tmp_path / "s", {"a": (2, 2), "b": (2,)}, {"a": "f4", "b": "U3"}, partition_size=2)
    s["a", 0] = 1
    assert s.flags().tolist() == ["initialized"] * 2
    s["b", :] = ["é", "xyz"]
    assert s.flags().tolist() == ["OK", "initialized"]
    assert h5d.read(s.path, "b", unwritten="allow").tolist() == ["é", "xyz"]


def test_refused_window_changes_nothing(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=2)
    before = names_in(tmp_path)
    with pytest.raises(h5d.UnsupportedError, match="would change"):
        s[:] = da.from_array(np.where(X == 23, 0.5, 0), chunks=2)
    with pytest.raises(RuntimeError, match="stopped"):
        s[:] = Counted(-X, 2, limit=3).array
    with pytest.raises(h5d.ArgumentError, match="shape"):
        s[:3] = X[:2]
    with pytest.raises(h5d.SelectionError, match="slices only"):
        s[[1, 2]] = 0
    assert names_in(tmp_path) == before
    assert_same(h5d.read(s.path), X)


def test_window_rewrites_only_its_partitions_and_may_read_them(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=2)
    before = [partition.path.stat().st_mtime_ns for partition in s.partitions]
    s[1:4] = s[:3]
    after = [partition.path.stat().st_mtime_ns for partition in s.partitions]
    assert [old == new for old, new in zip(before, after, strict=True)] == [False, False, True, True]
    assert_same(h5d.read(s.path), X[[0, 0, 1, 2, 4, 5, 6, 7]])


def test_damage_is_not_laundered_by_a_window(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=4)
    flip_byte(s.partitions[0].path)
    with pytest.raises(h5d.DamagedError):
        s[0] = 1
    s[:4] = X[:4]
    assert_same(h5d.read(s.path), X)


def test_every_accepted_write_of_racing_processes_survives(tmp_path, forker):
    s = h5d.store(np.zeros((6, 4), int), tmp_path / "s", partition_size=6)
    outcomes = forker.together(*((write_column, s.path, column) for column in range(4)))
    expected = np.zeros((6, 4), int)
    for column, (code, accepted) in enumerate(outcomes):
        assert code == 0, accepted
        expected[accepted, column] = column + 1
    assert expected.any()
    assert_same(h5d.read(s.path), expected)
    assert_tidy(s.path)


def test_writer_that_always_loses_gets_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr("dask_h5dist._store.regions.back_off", lambda attempt: None)
    s = h5d.store(np.zeros(2, int), tmp_path / "s")

    def rival(name, args):
        if name == "mkdir" and str(args[0]).endswith(".claims"):
            s.write(0, [0, 7])

    with before_steps(rival), pytest.raises(h5d.ConflictError, match="not kept"):
        s[0] = 1
    assert h5d.read(s.path).tolist() == [0, 7]


@pytest.mark.parametrize("seed", range(2))
def test_windows_and_flags_follow_a_numpy_model(tmp_path, seed):
    rng, shape = np.random.default_rng(seed), (7, 3)
    s = h5d.create(tmp_path / "s", shape, "i2", partition_size=3, chunks=(2, 2), fillvalue=-1)
    values, stored, flags = np.full(shape, -1, "i2"), np.zeros(shape, bool), np.full(7, "initialized")

    def index(size):
        if rng.random() < 0.3:
            return int(rng.integers(-size, size))
        ends = (None if rng.random() < 0.5 else int(rng.integers(-size, size + 2)) for _ in range(2))
        return slice(*ends, int(rng.choice([1, 1, 2, 3, -1, -2])))

    for _ in range(30):
        if rng.random() < 0.7:
            key, touched = (index(7), index(3)), np.zeros(shape, bool)
            value = rng.integers(0, 99, values[key].shape[rng.integers(2) :])
            s[key] = da.from_array(value, chunks=2) if rng.random() < 0.3 else value
            values[key], touched[key] = value, True
            finished = touched.all(1) | ((stored | touched).all(1) & ~stored.all(1))
            flags[finished & (flags == "initialized")] = "OK"
            stored |= touched
        else:
            rows, word = rng.permutation(7)[:2], str(rng.choice(["OK", "bad", "initialized"]))
            if word != "initialized" and not stored[rows].any(1).all():
                with pytest.raises(h5d.UnwrittenError):
                    s.set_flags(rows, word)
            else:
                s.set_flags(rows, word)
                flags[rows] = word
                stored[flags != "initialized"] = True
        assert s.flags().tolist() == flags.tolist()
        assert_same(h5d.read(s.path, unwritten="allow", fillvalue=-5), np.where(stored, values, -5))
    with h5py.File(s.master) as file:
        assert_same(file["data"][:], values)
