"""Records of a later release: unknown fields are ignored and kept, and `requires` is obeyed."""

import json
import shutil
import zlib

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.format_1.interrupted import states
from tests.format_1.interrupted.states import NEW, NEW_IDS, OLD, OLD_IDS
from tests.support import assert_same

LATER = {"later": {"list": [1, None]}, "unknown": "a name that we use ourselves"}
NEEDS = {"requires": ["time-travel"]}


def record_of(path, name="manifest"):
    with h5py.File(path) as file:
        node = file if name == "_h5dist" else file["_h5dist"]
        return json.loads(node.attrs[name].split(b" ", 2)[2])


def rewrite(path, name, record):
    text = json.dumps(record, separators=(",", ":")).encode()
    with h5py.File(path, "r+") as file:
        node = file if name == "_h5dist" else file["_h5dist"]
        del node.attrs[name]
        node.attrs[name] = np.bytes_(b"1 %08x %s" % (zlib.crc32(text), text))


def add(path, name, fields):
    rewrite(path, name, record_of(path, name) | fields)


def schema_levels(record):
    schema = record["groups"][""]["schema"] if "groups" in record else record["schema"]
    return [schema, schema["variables"]["data"], schema["ids"]]


def group_levels(record):
    return [level for group in record.get("groups", {}).values() for level in (group, *group["sets"])]


def add_at_every_level(path, name="manifest"):
    record = record_of(path, name)
    merges = [record.get("merging") or {}, record.get("merged") or {}]
    for level in [record, *group_levels(record), *schema_levels(record), *record.get("sets", ()), *merges]:
        level.update(LATER)
    rewrite(path, name, record)


def assert_kept(*levels):
    assert [{name: level.get(name) for name in LATER} for level in levels] == [LATER] * len(levels)


def break_signature(path):
    path.write_bytes(bytes(8) + path.read_bytes()[8:])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def s(tmp_path):
    return states.store_old(tmp_path)


@pytest.fixture
def killed(tmp_path):
    return lambda name: shutil.copytree(states.FILES / name, tmp_path / name)


def append(s):
    return states.append(s.path.parent).master


def merge(s, **options):
    return h5d.merge(s.path, scheduler="sync", **options)


def window(s):
    s[0] = OLD[0]
    return s.master


def repair(s):
    break_signature(s.master)
    with pytest.warns(UserWarning, match="damaged master is kept"):
        h5d.repair(s.path)
    return s.master


REWRITES = {
    "append": append,
    "window": window,
    "repair": repair,
    "merge": merge,
    "merge elsewhere": lambda s: merge(s, out=s.path.parent / "m.h5", compression="lzf"),
    "deleting merge": lambda s: merge(s, delete_partitions=True),
}


@pytest.mark.parametrize("name", REWRITES)
def test_unknown_fields_are_ignored_and_kept(s, name):
    add_at_every_level(s.master)
    for partition in s.partitions:
        add_at_every_level(partition.path, "_h5dist")
    result = REWRITES[name](h5d.Store(s.path))
    assert_same(h5d.read(result, rows=slice(len(OLD))), OLD)
    record = record_of(result)
    assert_kept(record, *group_levels(record), *schema_levels(record))


def test_sealing_keeps_unknown_fields(killed):
    folder = killed("unsealed")
    add_at_every_level(folder / "s/s_ALL.h5")
    record = record_of(states.store_old(folder, mode="resume").master)
    assert record["sealed"]
    assert_kept(record, *schema_levels(record))


def test_a_plan_with_unknown_fields_is_resumed(s):
    states.append(s.path.parent, compute=False)
    (plan,) = s.path.glob(".*.plan")
    add_at_every_level(plan, "plan")
    states.store_new(s.path.parent, mode="resume")
    assert_same(h5d.read(s.path), np.vstack([OLD, NEW]))
    assert_kept(*schema_levels(record_of(s.master)))


def test_a_merge_with_unknown_fields_is_finished(killed):
    folder = killed("merge-gzip")
    add_at_every_level(folder / "s/s_ALL.h5")
    merged = states.STATES["merge-gzip"].call(folder)
    add_at_every_level(merged)
    assert_same(h5d.read(merged), OLD)


def test_a_rebuilt_master_has_the_unknown_fields_of_the_schema(s):
    for partition in s.partitions:
        add_at_every_level(partition.path, "_h5dist")
    s.master.unlink()
    h5d.repair(s.path)
    assert_same(h5d.read(s.path), OLD)
    assert_kept(*schema_levels(record_of(s.master)))


def test_an_overwrite_is_a_new_store_without_the_unknown_fields(s):
    add_at_every_level(s.master)
    assert "later" not in json.dumps(record_of(states.overwrite(s.path.parent).master))


def test_an_empty_requires_is_accepted_and_not_written(s):
    add(s.master, "manifest", {"requires": []})
    assert "requires" not in record_of(append(s))
    assert_same(h5d.Store(s.path).ids, np.hstack([OLD_IDS, NEW_IDS]))


CALLS = {
    "read": lambda path: h5d.read(path),
    "window": lambda path: window(h5d.Store(path)),
    "resume": lambda path: states.store_old(path.parent, mode="resume"),
    "merge": lambda path: h5d.merge(path, delete_partitions=True, scheduler="sync"),
    "append": lambda path: states.append(path.parent),
    "overwrite": lambda path: states.overwrite(path.parent),
    "repair": h5d.repair,
}


def assert_refused(call, path):
    before = contents(path)
    with pytest.raises(h5d.FormatError, match=r"requires .*time-travel.*upgrade"):
        CALLS[call](path)
    assert contents(path) == before


@pytest.mark.parametrize("call", CALLS)
def test_a_manifest_that_requires_more_is_refused(s, call):
    add(s.master, "manifest", NEEDS)
    assert_refused(call, s.path)


@pytest.mark.parametrize("call", ["read", "window", "resume", "merge"])
def test_a_partition_that_requires_more_is_refused(s, call):
    add(s.partitions[0].path, "_h5dist", NEEDS)
    assert_refused(call, s.path)


@pytest.mark.parametrize("needy", ["manifest", "partition"])
def test_repair_does_not_rebuild_what_it_cannot_understand(s, needy):
    if needy == "manifest":
        add(s.master, "manifest", NEEDS)
    else:
        add(s.partitions[0].path, "_h5dist", NEEDS)
    break_signature(s.master)
    assert_refused("repair", s.path)


def test_a_plan_that_requires_more_is_neither_used_nor_removed(killed):
    folder = killed("waiting-overwrite")
    (plan,) = folder.glob("s/.*.plan")
    add(plan, "plan", NEEDS)
    staged = {path: path.read_bytes() for path in [plan, *folder.glob("s/*.part")]}
    assert_same(h5d.read(states.append(folder).path), np.vstack([OLD, NEW]))
    assert contents(folder).items() >= staged.items()
