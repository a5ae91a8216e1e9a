import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr

import dask_h5dist as h5d
from dask_h5dist._cli import main
from tests.support import assert_same, flip_byte

ESCAPE = "\x1b[2J\nred"


def module(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=150)


def test_help_imports_nothing_heavy():
    result = module("-X", "importtime", "-m", "dask_h5dist", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and not imported & {"h5py", "dask"}
    assert all(name in result.stdout for name in main.commands)


@pytest.mark.slow
def test_demo_runs_on_a_cluster():
    result = module("-m", "dask_h5dist", "demo", "out", "--frames", "40", "--workers", "1")
    assert (result.returncode, result.stderr) == (0, "")
    assert "came back" in result.stdout
    assert h5d.gzip_coder() in result.stdout
    with h5py.File("out/run.h5") as file:
        assert file["data"][:, 0, 0].tolist() == list(range(40))


def test_demo_replaces_nothing(h5dist, run):
    assert "run exists" in h5dist("demo", ".", code=1).stderr


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("info nowhere", 1, "nowhere"),
        ("info notes.txt", 1, "not an HDF5 file"),
        ("verify nowhere", 1, "No store"),
        ("status nowhere --watch", 1, "No store"),
        ("repair nowhere", 1, "no readable partition"),
        ("merge run notes.txt", 1, "--overwrite"),
        ("merge run --require-flag good", 1, "expected 'good'"),
        ("merge run --workers 0", 2, "--workers"),
        ("merge run --workers 1 --scheduler x", 2, "not both"),
        ("verify run --scheduler nonsense://x", 1, "No Dask scheduler"),
        ("convert run run", 1, "--mode w"),
        ("convert run new --key a", 2, "together"),
        ("convert run new --name other", 1, "no variable 'other'"),
        ("create new --shape 4,x --dtype f4 --partition-size 2", 2, "separated by commas"),
        ("create new --shape 4 --dtype real --partition-size 2", 1, "real"),
        ("create new --shape 4 --dtype i4 --partition-size 2 --fillvalue nan", 1, "nan"),
        ("create new --shape 4 --dtype i4 --partition-size 2 --attr unit", 2, "NAME=TEXT"),
        ("create new --dtype i4", 2, "--shape"),
        ("create run --shape 4 --dtype i4 --partition-size 2", 1, "remove it"),
        ("convert run", 2, "new store"),
        ("merg", 2, "No such command"),
        ("--nothing", 2, "No such option"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(h5dist, run, line, code, words):
    Path("notes.txt").write_text("mine")
    result = h5dist(*line.split(), code=code)
    assert result.stdout == "" and result.stderr.count("\n") == 1
    assert result.stderr.startswith("Error: ") and words in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["notes.txt", "run"]


def test_info_of_a_store_and_its_merged_file(h5dist, run):
    assert all(part in h5dist("info", "run").stdout for part in ("(10, 3)", "100 to 109", "'mm'"))
    assert h5d.gzip_coder() in h5dist("info", "run").stdout
    for path, kind in [("run", "store"), (h5d.merge("run", "run.h5"), "merged file")]:
        report = json.loads(h5dist("info", path, "--json").stdout)
        assert (report["kind"], report["rows"], report["partitions"]) == (kind, 10, 3)
        assert report["ids"] == {"dtype": "int64", "first": 100, "last": 109}
        assert report["variables"][0]["dims"] == ["train", "dim_0"] and report["static_variables"] == []


def test_json_is_strict(h5dist):
    h5d.store(np.arange(2), "odd", attrs={"gap": float("nan"), "axis": np.arange(2), "tree": {1: b"x"}})
    report = json.loads(h5dist("info", "odd", "--json").stdout, parse_constant=pytest.fail)
    assert report["attrs"] == {"gap": "nan", "axis": [0, 1], "tree": {"1": "b'x'"}}


def test_info_of_a_file_and_of_an_object(h5dist):
    with h5py.File("plain.h5", "w") as file:
        file.create_dataset("a/b", data=np.ones(9), compression="gzip")
    assert "fast" in h5dist("info", "plain.h5").stdout
    assert h5dist("info", "plain.h5").stdout.endswith(f"{h5d.gzip_coder()}\n")
    (entry,) = json.loads(h5dist("info", "plain.h5", "--json").stdout)["datasets"]
    assert (entry["name"], entry["shape"], entry["filters"]) == ("a/b", [9], ["gzip"])
    h5d.objects.dump({"beta": 0.5}, "object.h5")
    assert h5dist("info", "object.h5").stdout == h5d.objects.describe("object.h5") + "\n"


def test_info_and_convert_of_an_xfel_run(h5dist):
    examples = pytest.importorskip("extra_data.tests.make_examples")
    Path("r1").mkdir()
    examples.make_fxe_da_file("r1/RAW-R0001-DA01-S00000.h5")
    source, key = "SA1_XTD2_XGM/DOOCS/MAIN", "beamPosition.ixPos.value"
    with h5py.File("r1/RAW-R0001-DA01-S00000.h5", "r+") as file:
        file[f"CONTROL/{source}/{key.replace('.', '/')}"][:400] = np.arange(400)
    assert source in h5dist("info", "r1").stdout
    assert json.loads(h5dist("info", "r1", "--json").stdout)["trains"]["count"] == 400
    assert "--source" in h5dist("convert", "r1", "out", code=2).stderr
    h5dist("convert", "r1", "out", "--source", source, "--key", key)
    assert h5d.Store("out").ids.tolist() == list(range(10000, 10400))
    assert h5d.read("out").tolist() == list(range(400))


def test_text_from_files_cannot_steer_the_terminal(h5dist):
    h5d.store({ESCAPE: np.arange(2)}, "odd", attrs={ESCAPE: ESCAPE}, flags=ESCAPE)
    with h5py.File("odd.h5", "w") as file:
        file[ESCAPE] = [1]
    for args, code in [
        (("info", "odd"), 0),
        (("info", "odd.h5"), 0),
        (("status", "odd"), 0),
        (("info", ESCAPE), 1),
    ]:
        output = h5dist(*args, code=code).output
        assert "\x1b" not in output and r"\x1b[2J\nred" in output


def test_verify_lists_damage(h5dist, run):
    assert "all sound" in h5dist("verify", "run").stdout
    flip_byte(run.partitions[0].path)
    run.partitions[2].path.unlink()
    assert "2 problems" in h5dist("verify", "run", code=1).stdout
    report = json.loads(h5dist("verify", "run", "--json", code=1).stdout)
    assert not report["ok"] and [problem["index"] for problem in report["problems"]] == [0, 2]


def test_merge_on_a_given_scheduler(h5dist, run, values, client):
    h5dist("merge", "run", "run.h5", "--delete-partitions", "--scheduler", client.scheduler.address)
    with h5py.File("run.h5") as file:
        assert_same(file["data"], values)
    assert not list(Path().glob("run/*.h5"))


def test_create_then_watch_until_done(h5dist, monkeypatch):
    line = (
        "create job --shape 6,2 --dtype f4 --partition-size 2 --fillvalue nan --attr a=b=c --compression none"
    )
    h5dist(*line.split(), "--chunks", 1)
    store = h5d.Store("job")
    assert store.variables["data"].chunks == (1, 2)
    assert (store.attrs, store.compression) == ({"a": "b=c"}, None)
    assert np.isnan(h5d.read("job", unwritten="allow")).all()
    assert "[0-2]" in h5dist("status", "job").stdout
    steps = iter([[1], [], [0, 2]])

    class Writers:
        @staticmethod
        def sleep(_):
            for index in next(steps):
                store.write(index, np.ones((2, 2), "f4"))

    monkeypatch.setattr("dask_h5dist._cli.health.time", Writers)
    reports = [json.loads(line) for line in h5dist("status", "job", "--watch", "--json").stdout.splitlines()]
    assert [report["pending"] for report in reports] == [[0, 1, 2], [0, 2], []]
    assert reports[1]["flags"] == {"initialized": 4, "OK": 2}
    store.partitions[1].path.unlink()
    assert "damaged  1  [1]" in h5dist("status", "job", "--watch", code=1).stdout


def test_repair_reports_what_stays_damaged(h5dist, run):
    master, last = run.master, run.partitions[-1].path
    master.unlink()
    assert "h5dist repair" in h5dist("info", "run", code=1).stderr
    assert "10 rows in 3 partitions" in h5dist("repair", "run").stdout
    master.unlink()
    last.unlink()
    assert last.name in h5dist("repair", "run", code=1).stderr


def test_the_commands_of_skerch(h5dist):
    line = "create_hdf5_layout_lop --hdf5dir op --lop_shape=3,5 --dtype=complex64 --partsize=2 --lo 4 --ro 2"
    h5dist(*line.split())
    assert "not empty" in h5dist(*line.split(), code=1).stderr
    h5dist("create_hdf5_layout_lop", "--lo", 2, input="n\n", code=1)
    assert h5d.Store("op/rightouter_ALL.h5").shape == (2, 3)
    merge = ["merge_hdf5", "--in_path", "op/leftouter_ALL.h5", "--out_path", "lo.h5", "--delete_subfiles"]
    assert "unwritten" in h5dist(*merge, code=1).stderr
    h5d.Store("op/leftouter_ALL.h5")[:] = 1j
    h5dist(*merge, "--ok_flag", "OK")
    with h5py.File("lo.h5") as file:
        assert_same(file["data"], np.full((4, 5), 1j, "c8"))
    assert not list(Path("op").glob("left*"))


def test_an_interrupted_create_is_finished_by_the_same_command(h5dist, monkeypatch):
    def fail(*_):
        raise OSError("no space left")

    args = ("create", "new", "--shape", "4,2", "--dtype", "f4", "--partition-size", 2)
    with monkeypatch.context() as patch:
        patch.setattr("dask_h5dist._store.slots.PartitionWriter.lay_out", fail)
        h5dist(*args, code=1)
    h5dist(*args)
    assert all(partition.path.exists() for partition in h5d.Store("new").partitions)
    assert "remove it" in h5dist(*args, code=1).stderr


@pytest.mark.parametrize(("dtype", "text", "value"), [("S3", "12", b"12"), ("bool", "True", True)])
def test_create_takes_a_fill_value_of_bytes_or_bool(h5dist, dtype, text, value):
    h5dist("create", "new", "--shape", 2, "--dtype", dtype, "--partition-size", 2, "--fillvalue", text)
    assert h5d.read("new", unwritten="allow").tolist() == [value] * 2


def test_info_shows_ids_of_a_climate_calendar_as_dates(h5dist):
    pytest.importorskip("cftime")
    time = xr.date_range("2001-02-28", periods=3, calendar="360_day", use_cftime=True)
    h5d.store(xr.Dataset({"tas": ("time", np.zeros(3))}, {"time": time}), "run", group="g")
    shown = h5dist("info", "run", "--group", "g").stdout
    assert "2001-02-28 00:00:00 to 2001-02-30 00:00:00 (360_day calendar)" in shown
