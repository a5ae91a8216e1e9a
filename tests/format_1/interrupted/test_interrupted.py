"""A job that was killed while it wrote format 1 can be read and finished by every later release."""

import hashlib
import os
import re
import shutil
import socket
import time
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.format_1.interrupted import states
from tests.format_1.interrupted.states import ATTRS, NEW, NEW_IDS, OLD, OLD_IDS, STATES
from tests.support import assert_same

RESULTS = {
    "append": (np.vstack([OLD, NEW]), np.hstack([OLD_IDS, NEW_IDS])),
    "overwrite": (NEW, NEW_IDS),
}
ORDER = h5d.permutation(len(OLD), states.SEED)
NO_PROCESS = 999_999_999  # Above every system's highest process ID.

same_tokens = pytest.mark.skipif(
    states.sample_token() != (states.FILES / "token.txt").read_text(),
    reason="this version of Dask makes other tokens, so the source is not recognised",
)


def this_machine():
    """As format 1 spells it in temporary names."""
    link = Path("/proc/self/ns/pid")
    namespace = os.readlink(link) if link.is_symlink() else ""
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


@pytest.fixture(params=["elsewhere, just now", "elsewhere, a month ago", "here"])
def killed(request, tmp_path):
    """Gives a copy of a state. Where and when its writer died decides which files count as abandoned."""

    def copy(name):
        folder = shutil.copytree(states.FILES / name, tmp_path / name)
        when = time.time() - (30 * 24 * 3600 if "month" in request.param else 0)
        for path in sorted(folder.rglob("*"), reverse=True):
            os.utime(path, (when, when))
            if request.param == "here":
                owner = f".h5dist-{this_machine()}-{NO_PROCESS}-"
                path.rename(path.with_name(re.sub(r"\.h5dist-\w{8}-\d+-", owner, path.name)))
        return folder

    return copy


def assert_reads(path, values, ids):
    s = h5d.Store(path)
    assert_same(h5d.read(path), values)
    assert_same(s.ids, ids)
    assert (s.attrs, s.verify(scheduler="sync")) == (ATTRS, [])


def assert_finished(path, values, ids):
    assert_reads(path, values, ids)
    with h5py.File(h5d.Store(path).master) as file:
        assert_same(file["data"][:], values)


def test_unsealed_store(killed):
    folder = killed("unsealed")
    s = h5d.Store(folder / "s")
    (pending,) = s.pending()
    with pytest.raises(h5d.UnwrittenError):
        h5d.read(s.path)
    assert_same(h5d.read(s.path, unwritten="drop"), np.delete(OLD, slice(pending.start, pending.stop), 0))
    states.store_old(folder, mode="resume")
    assert_finished(s.path, OLD, OLD_IDS)


@pytest.mark.parametrize("job", RESULTS)
def test_waiting_plan_is_unseen_and_the_call_can_be_repeated(killed, job):
    folder = killed(f"waiting-{job}")
    assert_finished(folder / "s", OLD, OLD_IDS)
    STATES[f"waiting-{job}"].call(folder)
    assert_finished(folder / "s", *RESULTS[job])


@same_tokens
@pytest.mark.parametrize("job", RESULTS)
@pytest.mark.parametrize("stage", ["waiting", "unsettled"])
def test_staged_job_is_resumed(killed, stage, job):
    folder = killed(f"{stage}-{job}")
    states.store_new(folder, mode="resume")
    assert_finished(folder / "s", *RESULTS[job])


@same_tokens
@pytest.mark.parametrize("job", RESULTS)
def test_repeating_a_committed_call_adds_no_rows(killed, job):
    folder = killed(f"unsettled-{job}")
    STATES[f"unsettled-{job}"].call(folder)
    assert_finished(folder / "s", *RESULTS[job])


@pytest.mark.parametrize("job", RESULTS)
def test_unsettled_commit_is_seen_and_the_next_job_settles_it(killed, job):
    folder = killed(f"unsettled-{job}")
    assert_finished(folder / "s", *RESULTS[job])
    merged = h5d.merge(folder / "s", folder / "m.h5", scheduler="sync")
    assert_finished(merged, *RESULTS[job])
    assert_finished(folder / "s", *RESULTS[job])
    assert {partition.path.suffix for partition in h5d.Store(folder / "s").partitions} == {".h5"}


@pytest.mark.parametrize("place", ["", "-in-place"])
@pytest.mark.parametrize("codec", ["gzip", "lzf"])
def test_deleting_merge(killed, codec, place):
    name = f"merge-{codec}{place}"
    folder = killed(name)
    with pytest.raises(h5d.DamagedError, match="finish the merge"):
        h5d.read(folder / "s")
    merged = STATES[name].call(folder)
    assert_finished(merged, OLD, OLD_IDS)
    with h5py.File(merged) as file:
        assert file["data"].compression == codec
    assert not list(folder.glob("s/s_0*.h5"))


def test_shuffle_into_a_store(killed):
    folder = killed("shuffle-store")
    with pytest.raises(h5d.UnwrittenError):
        h5d.read(folder / "out")
    written = h5d.Store(folder / "out").flags() == "OK"
    assert written.sum() == 3
    assert_same(h5d.read(folder / "out", unwritten="drop"), OLD[ORDER][written])
    assert_finished(states.shuffle(folder, "store"), OLD[ORDER], OLD_IDS[ORDER])
    assert_finished(folder / "s", OLD, OLD_IDS)


def test_shuffle_into_shards(killed):
    folder = killed("shuffle-shards")
    with pytest.raises(h5d.H5DistError, match="UNFINISHED"):
        h5d.read(folder / "out", "data")
    out = states.shuffle(folder, "shards")
    assert_same(h5d.read(out, "data"), OLD[ORDER])
    assert_same(h5d.read(out, "sample"), OLD_IDS[ORDER])
