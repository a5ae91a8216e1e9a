"""A rival call, or a kill, before each request of a call that writes.

By default only the requests that write are tried, and with `H5DIST_EXHAUSTIVE=1` all.
"""

import itertools
import multiprocessing
import os
import signal
from contextlib import suppress
from operator import setitem

import dask
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same

VALUES = np.arange(1, 9)

pytestmark = pytest.mark.timeout(900)  # The server is slow on a contested key.


def write(row):
    return lambda path: setitem(h5d.Store(path), row, -1), lambda values: values[row] == -1


def in_transaction(row):
    def call(path):
        with h5d.Store(path).transaction() as t:
            t[row] = -1

    return call, lambda values: values[row] == -1


def append(value):
    return lambda path: h5d.store(np.array([value]), path, mode="append"), lambda values: value in values


VACUUM = (lambda path: h5d.Store(path).vacuum(), None)
RACES = {  # Whether the store begins unfinished; then each call, with a test of whether it has taken effect.
    "two regions": (False, write(0), write(1)),
    "two appends": (False, append(-5), append(-6)),
    "a region and a vacuum": (False, write(0), VACUUM),
    "an append and a vacuum": (False, append(-5), VACUUM),
    "a vacuum and a region": (False, VACUUM, write(1)),
    "two writers in place": (True, write(0), write(1)),
    "a transaction and a writer in place": (True, in_transaction(0), write(1)),
    "a writer in place and a transaction": (True, write(0), in_transaction(1)),
}


@pytest.fixture(autouse=True)
def _one_task_at_a_time():
    with dask.config.set(scheduler="sync"):
        yield


def before_request(proxy, number, action):
    """Returns a list that is empty until the action has run."""
    count, done = itertools.count(), []

    def fault(call, usual):
        is_step = "H5DIST_EXHAUSTIVE" in os.environ or (call.method != "GET" and "probe" not in call.path)
        if is_step and next(count) == number:
            done.append(action())
        return usual()

    proxy.fault = fault
    return done


def is_accepted(call, path):
    with suppress(h5d.ConflictError):
        call(path)
        return True
    return False


def new_store(path, is_unfinished=False):
    if is_unfinished:
        return h5d.create(path, 8, "i8", partition_size=4)
    s = h5d.store(VALUES + 1, path, partition_size=4)
    s[:] = VALUES  # So that there is something to free.
    return s


@pytest.mark.parametrize("race", RACES)
def test_accepted_calls_take_effect_and_refused_ones_do_not(bucket, proxy, race):
    is_unfinished, (first, has_first), (rival, has_rival) = RACES[race]
    for step in itertools.count():
        s = new_store(bucket.url(f"s{step}"), is_unfinished)
        done = before_request(proxy, step, lambda s=s: is_accepted(rival, s.path))
        accepted = is_accepted(first, bucket.url(f"s{step}", proxy))
        if not done:
            break
        values = h5d.read(s.path, unwritten="allow")
        for has_effect, expected in ((has_first, accepted), (has_rival, done[0])):
            assert has_effect is None or has_effect(values) == expected, step
        assert (accepted and done[0]) or "transaction" in race or race == "two appends"
        assert not s.status().damaged
    assert step > 1


def test_a_write_in_place_between_a_commits_check_and_its_swap(bucket, proxy):
    """The commit's condition has held, and only the master's bytes can stop it."""
    s = new_store(bucket.url("s"), is_unfinished=True)
    commits = itertools.count()

    def is_last_swap(call):
        return call.method == "PUT" and call.path.endswith("_ALL.h5") and next(commits) == 1

    left = proxy.spoil(lambda usual: (setitem(s, 1, -1), usual())[1], 1, is_last_swap)
    assert not is_accepted(in_transaction(0)[0], bucket.url("s", proxy))
    assert not left and h5d.read(s.path, unwritten="allow")[:2].tolist() == [0, -1]


KILLED = {  # The call, the values after it, and what finishes it if the same call does not.
    "overwrite": (lambda path: h5d.store(-VALUES, path, mode="w", partition_size=4), -VALUES),
    "append": (append(-5)[0], np.append(VALUES, -5)),
    "region": (
        lambda path: setitem(h5d.Store(path), slice(3, 5), -1),
        np.where(VALUES // 2 == 2, -1, VALUES),
    ),
    "merge": (lambda path: h5d.merge(path, path + ".h5", delete_partitions=True), None),
}


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", KILLED)
def test_a_killed_call_is_whole_or_absent_and_can_be_finished(bucket, proxy, kind):
    call, after = KILLED[kind]
    for step in itertools.count():
        s = new_store(bucket.url(f"s{step}"))
        child = multiprocessing.get_context("fork").Process(
            target=call, args=(bucket.url(f"s{step}", proxy),)
        )
        done = before_request(proxy, step, lambda child=child: os.kill(child.pid, signal.SIGKILL))
        child.start()
        child.join()
        if not done:
            break
        proxy.wait_until_idle()  # The request still reaches the server.
        if after is None:
            assert_same(h5d.read(call(s.path)), VALUES)
            assert bucket.names(f"s{step}") == bucket.uploads() == []
            continue
        if not np.array_equal(found := h5d.read(s.path), after):
            assert_same(found, VALUES)
            call(s.path)
        s.vacuum()
        assert_same(h5d.read(s.path), after)
        names = {name for name in bucket.names(f"s{step}") if not name.endswith(".master")}
        assert names == {s.master.name, *(partition.path.name for partition in s.partitions)}
    assert child.exitcode == 0 and step > 1


def test_a_write_that_is_under_way_does_not_change_a_tagged_version(bucket, proxy):
    s = new_store(bucket.url("s"), is_unfinished=True)
    left = proxy.spoil(
        lambda usual: (s.tag("empty"), usual())[1],
        1,
        lambda call: call.method == "PUT" and "s_0" in call.path,
    )
    write(0)[0](bucket.url("s", proxy))
    found = [h5d.read(s.path, unwritten="allow", version=version)[0] for version in ("empty", None)]
    assert not left and found == [0, -1]


def test_a_partition_that_is_replaced_while_it_is_read_is_not_damaged(bucket, proxy):
    values = np.random.default_rng(0).random((3, 30_000))
    s = h5d.create(bucket.url("s"), (4, 30_000), "f8", partition_size=4, chunks=1)
    s[0] = values[0]
    slow = h5d.Store(bucket.url("s", proxy))
    for call in (lambda: setitem(slow, 2, values[2]), lambda: slow.status().damaged):
        values[1] += 1
        left = proxy.spoil(
            lambda usual: (setitem(s, 1, values[1]), usual())[1], 1, lambda call: "If-Match" in call.headers
        )
        assert not call() and not left
    assert_same(h5d.read(s.path, rows=slice(3), unwritten="allow"), values)


def test_a_commit_is_not_reported_as_failed_if_only_tidying_fails(bucket, proxy):
    s, committed = new_store(bucket.url("s")), []

    def down_after_the_commit(call, usual):
        if committed:
            return None
        if call.method == "PUT" and call.path.endswith("_ALL.h5"):
            committed.append(call)
        return usual()

    with h5d.Store(bucket.url("s", proxy)).transaction() as t:
        t.store(np.array([-5]), mode="append")
        proxy.fault = down_after_the_commit
    assert committed and h5d.read(s.path).tolist() == [*VALUES, -5]


def test_an_append_says_that_it_was_committed_if_the_server_then_stays_away(bucket, proxy):
    s = new_store(bucket.url("s"))
    proxy.fault = lambda call, usual: None if call.method == "DELETE" and ".plan" in call.path else usual()
    with pytest.raises(h5d.RemoteError) as caught:
        append(-5)[0](bucket.url("s", proxy))
    assert "already been committed" in caught.value.__notes__[0] and len(s) == 9
