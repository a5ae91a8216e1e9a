"""A whole rival call, run before each step of another: the races that chance would seldom find."""

import copy
import itertools
import os
import shutil

import numpy as np
import pytest

import dask_h5dist as h5d
from tests.faults.checks import contents, leftovers, whole_contents
from tests.faults.steps import at_step, before_steps, before_steps_and_calls, sample
from tests.support import assert_same

X = np.arange(8).reshape(4, 2)


def complete(path):
    return h5d.store(X, path, ids=[1, 2, 3, 4], partition_size=2)


def changed(path):
    """It keeps an older version with other partitions."""
    s = h5d.store(-X, path, ids=[1, 2, 3, 4], partition_size=2)
    s[:] = X


def unfinished(path):
    """Its partitions are replaced in place."""
    h5d.create(path, X.shape, X.dtype, ids=[1, 2, 3, 4], partition_size=2, fillvalue=0)


# Each call is a function of the store, and a model that changes its `contents` in place.


def write_cell(row, column):
    def write(s):
        s["data", row, column] = -1

    def model(state):
        state["data"][row][column] = -1

    return write, model


def add_variable(name):
    return (
        lambda s: h5d.store({name: X[:, 0]}, s.path, mode="a"),
        lambda state: state.update({name: X[:, 0].tolist()}),
    )


def transact(s):
    with s.transaction() as t:
        t[:, 1] = -2
        t.update_attrs({"run": 7})


def transacted(state):
    state.update({"data": [[first, -2] for first, _ in state["data"]], "@run": 7})


def restore(s):
    history = s.history()
    if history[-1].message != "create":
        raise h5d.StaleError("The first version has been freed.")
    s.restore(history[-1].version)


def unchanged(state):
    pass


CALLS = {
    "write": write_cell(0, 0),
    "write beside": write_cell(0, 1),
    "write elsewhere": write_cell(3, 0),
    "append": (
        lambda s: h5d.store(X[:1], s.path, ids=[7], mode="append"),
        lambda state: state["data"].extend(X[:1].tolist()),
    ),
    "other append": (
        lambda s: h5d.store(X[1:3], s.path, ids=[8, 9], mode="append"),
        lambda state: state["data"].extend(X[1:3].tolist()),
    ),
    "overwrite": (
        lambda s: h5d.store(X + 9, s.path, ids=[5, 6, 7, 8], mode="w", partition_size=2),
        lambda state: state.update(data=(X + 9).tolist()),
    ),
    "add": add_variable("a"),
    "other add": add_variable("b"),
    "attributes": (lambda s: s.update_attrs({"step": 1}), lambda state: state.update({"@step": 1})),
    "transaction": (transact, transacted),
    "tag": (lambda s: s.tag("kept"), unchanged),
    "restore": (restore, lambda state: state.update(data=(-X).tolist())),
    "vacuum": (lambda s: s.vacuum(), unchanged),
    "merge": (lambda s: h5d.merge(s.path), unchanged),
    "deleting merge": (lambda s: h5d.merge(s.path, delete_partitions=True), unchanged),
}


def both_ways(start, first, second, *, refusable=()):
    """Cases for two calls. Those that are not `refusable` must be accepted, whatever the other does."""
    pairs = dict.fromkeys([(first, second), (second, first)])
    return [pytest.param(start, *pair, refusable, id="-".join([start.__name__, *pair])) for pair in pairs]


def rivals(start, first, second):
    """Cases for two calls of which either may be refused."""
    return both_ways(start, first, second, refusable=(first, second))


RACES = [
    *both_ways(complete, "write", "write beside")[:1],
    *both_ways(changed, "write", "write elsewhere")[:1],
    *both_ways(unfinished, "write", "write beside")[:1],
    *both_ways(changed, "write", "append"),
    *both_ways(unfinished, "write", "append"),
    *both_ways(changed, "write", "vacuum"),
    *both_ways(changed, "append", "vacuum"),
    *both_ways(complete, "write", "add"),
    *both_ways(complete, "write", "attributes"),
    *both_ways(complete, "write", "tag"),
    *both_ways(unfinished, "write", "tag"),
    *both_ways(complete, "add", "other add")[:1],
    *both_ways(changed, "restore", "vacuum", refusable=["restore"]),
    *both_ways(complete, "transaction", "write", refusable=["transaction"]),
    *both_ways(unfinished, "transaction", "write", refusable=["transaction"]),
    *rivals(changed, "restore", "write"),
    *rivals(complete, "overwrite", "write"),
    *rivals(complete, "append", "append"),
    *rivals(complete, "append", "other append")[:1],
    *rivals(complete, "merge", "write")[:1],
    *rivals(changed, "deleting merge", "write"),
    *rivals(complete, "deleting merge", "deleting merge"),
]


def chosen_steps(call, count, seed):
    """Make a call, and return a sample of its steps. A rival may come between two reads too."""
    names = []
    with before_steps_and_calls(lambda name, _: names.append(name)):
        call()
    assert len(names) > 3
    return sample(
        [step for step, name in enumerate(names) if name not in ("fsync", "real_path")], count, seed
    )


def is_refusal(error):
    return isinstance(error, h5d.ConflictError | h5d.StaleError) or "is a merged file" in str(error)


def after(state, names):
    state = copy.deepcopy(state)
    for name in names:
        CALLS[name][1](state)
    return state


@pytest.mark.parametrize(("start", "first", "rival", "refusable"), RACES)
def test_accepted_calls_take_effect_and_refused_ones_do_not(tmp_path, start, first, rival, refusable):
    before, path, accepted, tagged = tmp_path / "before" / "s", tmp_path / "work" / "s", [], []
    start(before)
    initial = contents(before)

    def attempt(name):
        try:
            CALLS[name][0](h5d.Store(path))
        except Exception as error:
            if name in refusable and is_refusal(error):
                return
            pytest.fail(f"{name}: {error!r}")  # The call that a rival interrupts cannot swallow this.
        accepted.append(name)
        if name == "tag":
            tagged.append(contents(path, "kept"))

    shutil.copytree(before, path)
    for step in chosen_steps(lambda: attempt(first), 3, first + rival):
        shutil.rmtree(path)
        shutil.copytree(before, path)
        accepted.clear(), tagged.clear()
        with at_step(step, lambda: attempt(rival), before=before_steps_and_calls):
            attempt(first)
        assert accepted, step
        outcomes = [after(initial, order) for order in itertools.permutations(accepted)]
        assert whole_contents(path) in outcomes, (step, accepted)
        s = h5d.Store(path)
        assert len(s.ids) == len(s)
        assert not tagged or contents(path, "kept") == tagged[0], step
        unwanted = [name for name in os.listdir(path) if name[-3:] != ".h5"] if s.merged else leftovers(path)
        assert not unwanted, (step, accepted)


def test_writer_in_place_cannot_change_a_version_that_has_just_been_tagged(tmp_path):
    unfinished(tmp_path / "s")
    s, tagged = h5d.Store(tmp_path / "s"), []

    def rival(name, args):
        if name == "rename" and args[1] == s.partitions[0].path and not tagged:
            s.tag("kept")
            tagged.append(contents(s.path, "kept"))

    with before_steps(rival):
        s[0] = -1
    assert [contents(s.path, "kept")] == tagged
    assert contents(s.path)["data"][0] == [-1, -1]


def write_all(s):
    s[:] = X + 9


WRITERS = {
    "region": write_all,
    "overwrite": CALLS["overwrite"][0],
    "restore": restore,
    "two regions": lambda s: (write_all(s), write_all(s)),
    "appends": lambda s: [CALLS[name][0](s) for name in ("append", "other append", "vacuum")],
}


@pytest.mark.parametrize("name", WRITERS)
def test_lazy_array_keeps_its_version_between_any_two_steps(tmp_path, name):
    """One commit never makes it stale, nor do appends."""
    before, path = tmp_path / "before" / "s", tmp_path / "work" / "s"
    changed(before)
    shutil.copytree(before, path)
    steps = chosen_steps(lambda: WRITERS[name](h5d.Store(path)), 12, name)
    shutil.rmtree(path)
    shutil.copytree(before, path)
    lazy, counter = h5d.load(path), itertools.count()

    def compute():
        try:
            assert_same(lazy.compute(), X)
        except h5d.StaleError:
            assert name == "two regions"

    with before_steps_and_calls(lambda *_: next(counter) in steps and compute()):
        WRITERS[name](h5d.Store(path))
    compute()


@pytest.mark.parametrize("name", WRITERS)
def test_reader_that_is_overtaken_sees_one_version(tmp_path, name):
    before, path = tmp_path / "before" / "s", tmp_path / "work" / "s"
    changed(before)
    seen = []

    def read():
        try:
            seen.append(h5d.read(path).tolist())
        except h5d.StaleError:
            assert name == "two regions"

    shutil.copytree(before, path)
    for step in chosen_steps(read, 3, name):
        shutil.rmtree(path)
        shutil.copytree(before, path)
        seen.clear()
        with at_step(step, lambda: WRITERS[name](h5d.Store(path)), before=before_steps_and_calls):
            read()
        assert seen in ([], [X.tolist()], [contents(path)["data"]]), step


def test_stalled_merge_cannot_publish_over_a_later_write(tmp_path):
    s = h5d.store(X[:2], tmp_path / "s")

    def rival(name, args):
        if name == "replace" and args[1] == s.master:
            h5d.merge(s.path, tmp_path / "m.h5")  # It takes the first merge for dead, and reopens the store.
            s[0] = -1

    with before_steps(rival), pytest.raises(h5d.ConflictError):
        h5d.merge(s.path)
    assert_same(h5d.read(s.path), [[-1, -1], [2, 3]])


def test_append_whose_files_a_rival_settles_first(tmp_path):
    s, seen = h5d.store(X[:2], tmp_path / "s"), []

    def rival(name, args):
        if name == "link" and args[1].parent.suffix == ".fence" and not seen:
            seen.append(name)
            s[3] = -1

    with before_steps(rival):
        h5d.store(X[:2], s.path, mode="append")
    assert_same(h5d.read(s.path), [[0, 1], [2, 3], [0, 1], [-1, -1]])
