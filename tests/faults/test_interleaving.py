"""A whole rival call, run before each step of another: the races that chance would seldom find."""

import itertools
import shutil

import numpy as np
import pytest

import dask_h5dist as h5d
from tests.faults.steps import at_step, before_steps
from tests.support import assert_same

X = np.arange(4).reshape(2, 2)


def write_cell(column):
    def write(folder):
        h5d.Store(folder / "s")[0, column] = -1

    def model(values):
        values[0, column] = -1
        return values

    return write, model


CALLS = {
    "write": write_cell(0),
    "write beside": write_cell(1),
    "append": (
        lambda folder: h5d.store(X, folder / "s", ids=[7, 8], mode="append"),
        lambda v: np.vstack([v, X]),
    ),
    "overwrite": (lambda folder: h5d.store(X + 9, folder / "s", ids=[3, 4], mode="w"), lambda _: X + 9),
    "merge": (lambda folder: h5d.merge(folder / "s"), lambda values: values),
    "deleting merge": (lambda folder: h5d.merge(folder / "s", delete_partitions=True), lambda values: values),
}
PAIRS = [
    ("write", "write beside"),
    ("write", "append"),
    ("write", "deleting merge"),
    ("append", "append"),
    ("merge", "write"),
    ("deleting merge", "write"),
    ("deleting merge", "deleting merge"),
]


@pytest.mark.parametrize(("first", "rival"), PAIRS)
def test_accepted_calls_take_effect_and_refused_ones_do_not(tmp_path, first, rival):
    before, folder, accepted, tried = tmp_path / "before", tmp_path / "work", [], []
    h5d.store(X, before / "s", ids=[1, 2])

    def attempt(name):
        tried.append(name)
        try:
            CALLS[name][0](folder)
        except h5d.ConflictError:
            return
        except h5d.ArgumentError as error:
            assert "is a merged file" in str(error)
            return
        accepted.append(name)

    for step in itertools.count():
        shutil.copytree(before, folder)
        accepted.clear(), tried.clear()
        with at_step(step, lambda: attempt(rival), fsync=False):
            attempt(first)
        if len(tried) == 1:
            break
        assert accepted
        outcomes = []
        for order in itertools.permutations(accepted):
            values = X.copy()
            for name in order:
                values = CALLS[name][1](values)
            outcomes.append(values.tolist())
        s = h5d.Store(folder / "s")
        assert h5d.read(s.path).tolist() in outcomes, (step, accepted)
        assert len(s.ids) == len(s)
        assert not [path for path in s.path.iterdir() if path.suffix != ".h5"], (step, accepted)
        shutil.rmtree(folder)
    assert step > 3


def test_stalled_merge_cannot_publish_over_a_later_write(tmp_path):
    s = h5d.store(X, tmp_path / "s")

    def rival(name, args):
        if name == "replace" and args[1] == s.master:
            h5d.merge(s.path, tmp_path / "m.h5")  # It takes the first merge for dead, and reopens the store.
            s[0] = -1

    with before_steps(rival), pytest.raises(h5d.ConflictError):
        h5d.merge(s.path)
    assert_same(h5d.read(s.path), [[-1, -1], [2, 3]])


def test_append_whose_files_a_rival_settles_first(tmp_path):
    s, seen = h5d.store(X, tmp_path / "s"), []

    def rival(name, _):
        if name == "link" and not seen:
            seen.append(name)
            s[3] = -1

    with before_steps(rival):
        h5d.store(X, s.path, mode="append")
    assert_same(h5d.read(s.path), [[0, 1], [2, 3], [0, 1], [-1, -1]])
