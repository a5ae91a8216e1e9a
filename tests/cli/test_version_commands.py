"""The command on versions, grids and groups."""

import json
from datetime import datetime
from pathlib import Path

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same, flip_byte


def log(h5dist):
    return json.loads(h5dist("log", "run", "--json").stdout)


def test_tag_log_restore_and_vacuum(h5dist, run, values):
    first = run.version
    assert first in h5dist("tag", "run", "007").stdout
    run[0] = -1
    h5dist("tag", "run", "again", "007")
    entries = log(h5dist)
    assert [(e["message"], e["tags"]) for e in entries] == [("write data", []), ("create", ["007", "again"])]
    assert datetime.fromisoformat(entries[0]["time"]) == run.history()[0].time
    assert h5dist("log", "run").stdout.splitlines()[2].startswith(first)
    assert "--delete" in h5dist("tag", "run", "007", code=1).stderr
    h5dist("restore", "run", "007")
    assert_same(h5d.read("run"), values)
    for name in ("007", "again"):
        h5dist("tag", "run", name, "--delete")
    assert "Freed 1 version" in h5dist("vacuum", "run", "--keep", 2).stdout
    assert "Freed 0 versions" in h5dist("vacuum", "run").stdout
    h5dist("vacuum", "run", "--keep", 1)
    assert len(log(h5dist)) == 1 and not list(Path("run").glob(".*.part"))


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("log nowhere", 1, "No store"),
        ("tag run raw --delete", 1, "no tag 'raw'"),
        ("tag run raw old", 1, "no tag or version 'old'"),
        ("tag run raw old --delete", 2, "no VERSION"),
        ("restore run 0123456789abcdef", 1, "no longer has"),
        ("vacuum run --keep 0", 2, "--keep"),
        ("info run --at old", 1, "no tag or version"),
        ("info run run --group a", 2, "one store"),
        ("verify run --group a", 1, "no group 'a'"),
        ("convert run new --partition-size 2,x", 2, "each axis"),
        ("convert run new --partition-size 2,2,2", 1, "(2, 2, 2)"),
        ("create new --shape 4 --dtype i4 --partition-size blocks", 1, "blocks"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(h5dist, line, code, words):
    master = h5d.store(np.zeros((4, 2)), "run").master
    before, result = master.read_bytes(), h5dist(*line.split(), code=code)
    assert result.stdout == "" and result.stderr.count("\n") == 1 and words in result.stderr
    assert master.read_bytes() == before and not Path("new").exists()


def test_tags_and_messages_stay_text(h5dist, run):
    with run.transaction("\x1b[2J\nred") as transaction:
        transaction.update_attrs({"unit": "m"})
    assert r"\x1b[2J\nred" in h5dist("log", "run").stdout
    assert "'a delete=True'" in h5dist("tag", "run", "a delete=True", "--delete", code=1).stderr


def test_an_older_version_is_described_checked_merged_and_converted(h5dist, run, values):
    run.tag("raw")
    h5d.store(np.arange(3), "run", mode="w")
    report = json.loads(h5dist("info", "run", "--at", "raw", "--json").stdout)
    assert (report["rows"], report["tags"], report["static_variables"]) == (10, ["raw"], [])
    assert "3 of 3 partitions" in h5dist("status", "run", "--at", "raw").stdout
    h5dist("merge", "run", "raw.h5", "--at", "raw")
    h5dist("convert", "run", "raw", "--at", "raw")
    with h5py.File("raw.h5") as file:
        assert_same(file["data"], values)
    assert_same(h5d.read("raw"), values)
    flip_byte(min(Path("run").glob(".*.part")))
    h5dist("verify", "run")
    h5dist("verify", "run", "--at", "raw", code=1)


def test_grids_and_groups(h5dist, run, values):
    h5dist("convert", "run", "grid", "--partition-size", "5,2")
    h5dist("convert", "grid", "same", "--partition-size", "blocks")
    h5dist("create", "empty", "--shape", "4,6", "--dtype", "i4", "--partition-size", "-1,2")
    assert [len(h5d.Store(path).partitions) for path in ("grid", "same", "empty")] == [4, 4, 3]
    assert_same(h5d.read("same"), values)
    inner = h5d.store({"x": np.arange(3), "gain": 2.5}, "grid", group="a/b")
    assert all(part in h5dist("info", "grid").stdout for part in ("grid 2 x 2", "a/b  3 rows", "2 kept"))
    root, group = (
        json.loads(h5dist("info", "grid", "--json", *more).stdout) for more in ([], ["--group=a/b"])
    )
    assert (root["grids"], root["static_variables"]) == ({"data": [2, 2]}, [])
    assert root["bytes"] == sum(path.stat().st_size for path in Path("grid").glob("*.h5"))
    assert (group["rows"], [each["name"] for each in group["static_variables"]]) == (3, ["gain"])
    inner.partitions[0].path.unlink()
    assert "and 2 groups" in h5dist("verify", "grid", code=1).stdout
    assert "damaged  1  [0]" in h5dist("status", "grid", "--group", "a/b", code=1).stdout
