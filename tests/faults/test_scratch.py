"""A merge's scratch files go bad while it runs."""

import os

import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._merge import copy, plan
from tests.support import assert_same

X = np.random.default_rng(0).integers(0, 9, (12, 200))


def spoil_after_layout(monkeypatch, pattern, spoil):
    """Change the work folder's files between the layout and the first copy."""
    share, spoiled = copy._placed_chunks, []

    def spoiling(job, part, stack):
        if not spoiled:
            spoiled.extend(job.work.rglob(pattern))
            for path in spoiled:
                path.write_bytes(spoil(path.read_bytes()))
        return share(job, part, stack)

    monkeypatch.setattr(copy, "_placed_chunks", spoiling)
    return spoiled


SPOILS = {
    "first byte": lambda data: bytes([data[0] ^ 1]) + data[1:],
    "later byte": lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:],
    "zeros": lambda data: bytes(len(data)),
    "cut": lambda data: data[:30],
}


@pytest.mark.parametrize("spoil", SPOILS.values(), ids=SPOILS)
@pytest.mark.parametrize("deletes", [True, False])
def test_a_bad_spill_is_coded_again(tmp_path, monkeypatch, spoil, deletes):
    s = h5d.store(X, tmp_path / "s", partition_size=4, chunks=2)
    spoiled = spoil_after_layout(monkeypatch, "segments-*", spoil)
    options = {"compression": "lzf", "delete_partitions": deletes, "scheduler": "sync"}
    out = h5d.merge(s.path, tmp_path / "m.h5", **options)
    assert len(spoiled) == 3
    assert_same(h5d.read(out), X)


@pytest.mark.parametrize("spoil", SPOILS.values(), ids=SPOILS)
def test_a_bad_table_of_addresses_loses_nothing(tmp_path, monkeypatch, spoil):
    s = h5d.store(X, tmp_path / "s", partition_size=4, chunks=2)
    options = {"delete_partitions": True, "scheduler": "sync"}
    spoil_after_layout(monkeypatch, "addresses", spoil)
    with pytest.raises(h5d.WriteError, match="does not read back"):
        h5d.merge(s.path, tmp_path / "m.h5", **options)
    assert_same(h5d.read(h5d.merge(s.path, tmp_path / "m.h5", **options)), X)


def test_a_spill_that_goes_bad_before_the_layout(tmp_path, monkeypatch):
    s, write = h5d.store(X, tmp_path / "s", partition_size=4), plan._write_skeleton

    def spoiling(path, job, *rest):
        job.spill(1).write_bytes(SPOILS["later byte"](job.spill(1).read_bytes()))
        return write(path, job, *rest)

    monkeypatch.setattr(plan, "_write_skeleton", spoiling)
    assert_same(h5d.read(h5d.merge(s.path, compression="lzf", delete_partitions=True)), X)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="The system takes no advice on its cache.")
def test_the_whole_output_leaves_the_cache_before_it_is_read_back(tmp_path, monkeypatch):
    s, events = h5d.store(X, tmp_path / "s", chunks=1), []
    advise, read = os.posix_fadvise, LocalWriter.read_into
    monkeypatch.setattr(os, "posix_fadvise", lambda *args: (events.append(args[1:3]), advise(*args)))
    monkeypatch.setattr(LocalWriter, "read_into", lambda *args: (events.append("read"), read(*args))[1])
    h5d.merge(s.path, delete_partitions=True, scheduler="sync")
    assert events[events.index((0, 0)) + 1 :][: len(X)] == ["read"] * len(X)
