"""After a power loss a store is whole, its call can be finished, and one that has returned is kept."""

import random
import shutil

import pytest

import dask_h5dist as h5d
from tests.faults.power import record
from tests.faults.protocols import PROTOCOLS
from tests.faults.steps import EXHAUSTIVE, sample

QUICK = ["Resume", "Append", "Overwrite", "Window", "Transaction", "Restore"]
QUICK += ["Merge", "MergeInPlace", "DeletingMerge", "DeletingMergeInPlace"]


def recorded(forker, protocol, folder, dropped=None):
    """The moments of a call, by a process that is gone afterwards; and how far the whole call comes."""
    folder.mkdir()
    protocol.prepare(folder)
    moments = forker.value(record, protocol, folder, dropped)
    return moments, protocol.inspect(folder)


def states(moment, folder, count, rng):
    for _ in range(count):
        shutil.rmtree(folder)
        moment.build(folder, rng)
        yield


@pytest.mark.parametrize("name", PROTOCOLS if EXHAUSTIVE else QUICK)
def test_power_loss_at_any_moment(tmp_path, forker, name):
    protocol, folder, rng = PROTOCOLS[name](), tmp_path / "work", random.Random(0)
    (*during, returned), whole = recorded(forker, protocol, folder)
    for moment in sample(during, 4, name):
        for _ in states(moment, folder, 4 if EXHAUSTIVE else 1, rng):
            if protocol.inspect(folder) and name == "Merge":
                continue  # A merge knows its own output by the partitions' inodes, which are new here.
            protocol.again(folder)
            protocol.finished(folder)
    for _ in states(returned, folder, 20 if EXHAUSTIVE else 3, rng):
        assert protocol.inspect(folder) == whole


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("Append", "*.part.*.tmp"),
        ("Window", ".s_ALL.h5.*.tmp"),
        ("Overwrite", "s"),
        ("DeletingMerge", "laid-out/merged"),
    ],
    ids=["partition", "master", "folder", "merged file"],
)
def test_the_lack_of_an_fsync_is_found(tmp_path, forker, name, dropped):
    protocol, folder = PROTOCOLS[name](), tmp_path / "work"
    moments, whole = recorded(forker, protocol, folder, dropped)
    with pytest.raises((AssertionError, h5d.H5DistError)):
        for _ in states(moments[-1], folder, 20, random.Random(0)):
            assert protocol.inspect(folder) == whole
