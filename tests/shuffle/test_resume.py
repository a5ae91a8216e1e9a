"""Kills, resumption, and processes that share a shuffle."""

import itertools
import os
import resource
import shutil
import signal
from pathlib import Path

import h5py
import pytest
from click.testing import CliRunner

import dask_h5dist as h5d
from dask_h5dist._cli import main
from dask_h5dist._codecs import kernel
from dask_h5dist._shuffle import scatter as runs
from tests.shuffle import children
from tests.shuffle.folders import hidden, read_shards, snapshot
from tests.support import assert_same, flip_byte

OPTIONS = {"partitions": 3, "memory_limit": 6000, "variables": ["data", "row"], "scheduler": "sync"}


def rows_if_readable(out, layout):
    try:
        return (read_shards(out, "row") if layout == "shards" else h5d.read(out, "row")).tolist()
    except (OSError, ValueError):
        return None


@pytest.mark.parametrize("overwrite", [False, True])
def test_killed_at_every_step(zoo, layout, overwrite, forker):
    options = {**OPTIONS, "layout": layout, "overwrite": overwrite, "partitions": 2, "memory_limit": 12_000}
    old = h5d.permutation(40, 9).tolist() if overwrite else None
    if overwrite:
        h5d.shuffle("in", "old", **{**options, "seed": 9, "partitions": 3})
    new = h5d.permutation(40).tolist()
    for step in itertools.count():
        out = Path(f"out{step}")
        if overwrite:
            shutil.copytree("old", out)
        code, outcome = forker.run(children.killed_at, Path.cwd(), step, out, options)
        if code == 0:
            break
        assert code == -signal.SIGKILL, outcome
        found = rows_if_readable(out, layout)
        assert found in (old, new) or (found is None and (out / "UNFINISHED-shuffle.h5").exists())
        h5d.shuffle("in", out, **options)
        assert_same(h5d.read(out, "data"), zoo["data"][new])
        assert len(list(out.glob("[!.]*"))) == 2 + (layout == "store") and not hidden(out), os.listdir(out)
    assert step >= 6


def interrupted(layout, **options):
    """Do the first pass, and write one output."""
    lazy = h5d.shuffle("in", "out", **{**OPTIONS, **options}, layout=layout, compute=False)
    tasks = {key: task for key, task in lazy.dask.items() if isinstance(key, tuple)}
    for key, task in tasks.items():
        if "scatter" in key[0] or key[1] == 0:
            task(dict.fromkeys(task.dependencies))
    return sorted(Path("out").rglob("*.run"))


def test_finished_work_is_kept_and_damaged_scratch_is_not(zoo, layout, monkeypatch):
    files = interrupted(layout)
    assert len(files) >= 3
    (first,) = [
        path.stat().st_ino for path in Path("out").rglob("*") if path.suffix == ".part" or "0-0" in path.name
    ]
    files[0].write_bytes(bytes(files[0].stat().st_size))
    os.truncate(files[1], files[1].stat().st_size - 1)
    files[2].write_bytes(files[2].read_bytes()[:-1] + b"\xaa")
    reads, read = [], runs.read_packed
    monkeypatch.setattr(runs, "read_packed", lambda *args: reads.append(args[2]) or read(*args))
    out = h5d.shuffle("in", "out", **OPTIONS, layout=layout)
    assert len(set(reads)) == 3
    assert min(out.glob("*.h5")).stat().st_ino == first
    assert_same(h5d.read(out, "data"), zoo["data"][h5d.permutation(40)])


def test_a_damaged_output_file_is_made_again(zoo, layout):
    interrupted(layout)
    (waiting,) = [path for path in Path("out").rglob("*") if path.suffix == ".part" or "0-0" in path.name]
    flip_byte(waiting)
    for _ in range(2):
        out = h5d.shuffle("in", "out", **OPTIONS, layout=layout)
        assert_same(h5d.read(out, "data"), zoo["data"][h5d.permutation(40)])
        flip_byte(min(out.glob("*.h5")))


def test_a_changed_string_in_a_waiting_shard_is_noticed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").mkdir()
    with h5py.File("text/a.h5", "w") as file:
        file["data"] = [f"sample {n}" for n in range(8)]
    lazy = h5d.shuffle("text", "out", layout="shards", compute=False)
    for step in ("scatter", "gather"):
        for task in (task for key, task in lazy.dask.items() if step in key[0]):
            task(dict.fromkeys(task.dependencies))
    (waiting,) = Path("out").rglob("*.part")
    waiting.write_bytes(waiting.read_bytes().replace(b"sample 3", b"sample 9"))
    out = h5d.shuffle("text", "out", layout="shards")
    assert sorted(read_shards(out, "data")) == [b"sample %d" % n for n in range(8)]


@pytest.mark.parametrize("change", ["seed", "input", "limit"])
def test_progress_of_another_job_is_not_reused(zoo, layout, change):
    interrupted(layout)
    options = {**OPTIONS, **{"seed": {"seed": 1}, "limit": {"memory_limit": 3000}}.get(change, {})}
    if change == "input":
        status = os.stat("in/part3.h5")
        with h5py.File("in/part3.h5", "r+") as file:
            file["row"][:] = zoo["row"][20:] = -zoo["row"][20:]
        os.utime("in/part3.h5", ns=(status.st_atime_ns, status.st_mtime_ns))
    out = h5d.shuffle("in", "out", **options, layout=layout)
    assert_same(h5d.read(out, "row"), zoo["row"][h5d.permutation(40, options.get("seed", 0))])
    assert not hidden(out)


def test_an_input_that_changes_meanwhile_is_noticed(zoo):
    lazy = h5d.shuffle("in", "out", compute=False)
    with h5py.File("in/part0.h5", "r+") as file:
        file["row"][0] = 99
    with pytest.raises(h5d.ConflictError, match=r"part0\.h5 changed"):
        lazy.compute(scheduler="sync")


def test_a_lost_output_file_is_made_again(zoo, layout):
    out = h5d.shuffle("in", "out", layout=layout)
    min(out.glob("*.h5")).unlink()
    os.truncate(sorted(out.glob("*.h5"))[1], 500)
    assert_same(h5d.read(h5d.shuffle("in", "out", layout=layout), "row"), h5d.permutation(40))


def test_a_full_disk_is_named_and_the_call_resumes(zoo, forker):
    for limit, name in ((1000, ".run"), (3000, "data-0")):
        options = {"layout": "shards", "memory_limit": 12_000, "partitions": 1}
        said = forker.value(children.limited, Path.cwd(), resource.RLIMIT_FSIZE, limit, "in", "out", options)
        assert "File too large" in said and name in said
        assert os.listdir("out") == [".shuffling"]
    assert_same(read_shards(h5d.shuffle("in", "out", **options), "row"), h5d.permutation(40))


def h5dist(*args):
    return CliRunner().invoke(main, ["shuffle", *map(str, args)])


def test_the_command(zoo):
    result = h5dist("in", "out", 3, "--seed", 4, "--multi_modal")
    assert (result.exit_code, result.output) == (0, f"Shuffled into {Path('out').resolve()}, 3 shards.\n")
    assert_same(read_shards(Path("out"), "img_path"), zoo["img_path"][h5d.permutation(40, 4)])
    result = h5dist("in", "out", 3)
    assert result.exit_code == 1 and result.output.count("\n") == 1 and "--overwrite" in result.output
    assert h5dist("in", "store", 2, "--layout", "store", "--variable", "row").exit_code == 0
    assert list(h5d.Store("store").variables) == ["row"]


def test_unrelated_processes_give_the_same_output(zoo, layout, forker):
    args = ["in", "out", "5", "--layout", layout, "--memory-limit", "12kB", "--num_parallel", "3"]
    alone = h5dist(*args, "--worker_id", 0, "--timeout", 0.2)
    assert alone.exit_code == 1 and "without a sign of worker 1" in alone.output
    assert rows_if_readable(Path("out"), layout) is None
    calls = [(children.command, Path.cwd(), *args, "--timeout", 100, "--worker_id", n) for n in (2, 1, 0)]
    results = forker.together(*calls)
    assert [outcome[0] for _, outcome in results] == [0, 0, 0], results
    for name, values in zoo.items():
        assert_same(h5d.read("out", name), values[h5d.permutation(40)])
    assert not hidden(Path("out"))
    before = snapshot("out")
    assert [h5dist(*args, "--worker_id", worker).exit_code for worker in range(3)] == [0, 0, 0]
    assert snapshot("out") == before
    if layout == "shards":
        shutil.rmtree("out")
        h5dist("in", "out", 5)
        alone = snapshot("out")
        assert alone.keys() == before.keys()
        for name, values in zoo.items():
            assert_same(read_shards(Path("out"), name), values[h5d.permutation(40)])
        if kernel.in_use:  # ISA-L codes the same bytes differently in about one process of a hundred.
            assert {p: v[1] for p, v in alone.items()} == {p: v[1] for p, v in before.items()}


def test_a_killed_peer_is_reported(zoo, forker):
    options = {"layout": "shards", "memory_limit": 12_000, "num_parallel": 2}
    assert forker.run(children.killed_waiting, Path.cwd(), {**options, "worker_id": 1})[0] == -signal.SIGKILL
    with pytest.raises(h5d.PeerTimeoutError, match="worker 1 of 2: it has died") as caught:
        h5d.shuffle("in", "out", timeout=0.2, **options)
    assert isinstance(caught.value, TimeoutError)
    assert not list(Path("out").glob("*.h5"))
    assert_same(read_shards(h5d.shuffle("in", "out", layout="shards"), "row"), h5d.permutation(40))


@pytest.mark.parametrize("layout", ["store", "shards"])
def test_peers_verify_a_finished_output(zoo, layout):
    options = {**OPTIONS, "layout": layout}
    h5d.shuffle("in", "out", **options)
    path = min(Path("out").glob("*[0-9].h5"))
    flip_byte(path, "data")
    with pytest.raises(h5d.PeerTimeoutError, match="worker 0"):
        h5d.shuffle("in", "out", num_parallel=2, worker_id=1, timeout=0.05, **options)
    for worker in range(2):
        h5d.shuffle("in", "out", num_parallel=2, worker_id=worker, **options)
    assert_same(h5d.read("out", "data"), zoo["data"][h5d.permutation(40)])
    assert not hidden(Path("out"))
