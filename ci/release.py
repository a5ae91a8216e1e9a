"""Exchange files with version 0.1.0: `python ci/release.py PYTHON`, where PYTHON has that version installed.

Its stores must open whole here and take every change. Ours it must refuse, clearly and without changing them.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import xarray as xr

import dask_h5dist as h5d

CUBE = np.arange(6 * 4 * 3.0).reshape(6, 4, 3)
FLAGS = ["OK", "noisy", "OK", "OK", "OK", "OK"]
DATASET = xr.Dataset(
    {
        "cube": (("shot", "y", "x"), CUBE, {"units": "V"}),
        "note": ("shot", np.array(["", "é", "c", "d", "e", "f"], object)),
        "dark": ("y", np.arange(4.0)),
    },
    {"shot": np.arange(6) + 100},
    {"settings": {"gain": (1, 2.5)}},
)
CODECS = ("gzip", "zstd", "lzf", None)


def write_old(folder):
    for codec in CODECS:
        s = h5d.store(DATASET.isel(shot=slice(4)), folder / f"{codec}", partition_size=2, compression=codec)
        h5d.store(DATASET.isel(shot=slice(4, None)), s.path, mode="append")
        s.set_flags(1, "noisy")
        h5d.merge(s.path, folder / f"{codec}.h5")


def contents_of(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def check_whole(path, expected=DATASET, version=None):
    s = h5d.Store(path, version)
    xr.testing.assert_identical(h5d.open_dataset(path, version=version), expected)
    assert (s.flags()[:6].tolist(), s.verify()) == (FLAGS, [])


def write_region(s):
    s["cube", 5] = -1
    return DATASET.assign(cube=DATASET.cube.copy(data=np.concatenate([CUBE[:5], np.full((1, 4, 3), -1)])))


def append(s):
    h5d.store(DATASET, s.path, mode="append")
    return DATASET.isel(shot=[*range(6), *range(6)])


def add(s):
    h5d.store(xr.Dataset({"count": ("shot", np.arange(6))}), s.path, mode="a")
    return DATASET.assign(count=("shot", np.arange(6)))


def tag(s):
    s.tag("raw")
    return DATASET


def check_old(old, changed):
    before = contents_of(old)
    for codec in CODECS:
        check_whole(old / f"{codec}")
        check_whole(old / f"{codec}.h5")
        for change in (write_region, append, add, tag):
            s = h5d.Store(shutil.copytree(old / f"{codec}", changed / f"{change.__name__}-{codec}"))
            untouched = [part.path for part in s.partitions[: 2 if change is write_region else 3]]
            version, states = s.version, [(path.stat().st_ino, path.read_bytes()) for path in untouched]
            check_whole(s.path, change(s))
            check_whole(s.path, version=version)
            assert states == [(path.stat().st_ino, path.read_bytes()) for path in untouched]
    assert contents_of(old) == before


def write_new(folder):
    rows = h5d.store(DATASET, folder / "rows", partition_size=2)
    h5d.store(DATASET, folder / "grid", partition_size={"shot": 3, "y": 2})
    h5d.merge(rows.path, folder / "merged.h5")


def refuse_new(folder):
    reads = {
        "Store": h5d.Store,
        "read": lambda path: h5d.read(path, "cube"),
        "load": lambda path: h5d.load(path, "cube").compute(),
        "open_dataset": lambda path: h5d.open_dataset(path).load(),
        "engine": lambda path: xr.open_dataset(path, engine="h5dist").load(),
        "convert": lambda path: h5d.convert(path, folder / "out", "cube"),
        "merge": lambda path: h5d.merge(path, folder / "out.h5", delete_partitions=True),
        "shuffle": lambda path: h5d.shuffle(path, folder / "out"),
    }
    writes = {
        mode: lambda path, mode=mode: h5d.store(DATASET, path, mode=mode)
        for mode in ("w-", "w", "append", "resume")
    }
    writes["repair"] = h5d.repair
    # It refuses to open any partition as a store, its own too.
    of_partition = {name: call for name, call in reads.items() if name not in ("Store", "merge")}
    calls = {folder / name: reads | writes for name in ("rows", "grid", "append-gzip", "tag-gzip")}
    calls |= {folder / "merged.h5": reads, folder / "rows" / "rows_00-02.h5": of_partition}
    failures = []
    for path, own in calls.items():
        for name, call in own.items():
            try:
                outcome = call(path)
            except Exception as error:
                outcome = error
            if not (isinstance(outcome, h5d.FormatError) and "upgrade dask-h5dist" in str(outcome)):
                failures.append(f"{name} of {path.name} gave {outcome!r:.300}")
    assert not failures, "\n".join(failures)


def main(python):
    def in_release(step, folder):
        subprocess.run([python, "-I", __file__, step.__name__, folder], check=True)

    with tempfile.TemporaryDirectory() as work:
        old, new = Path(work, "old"), Path(work, "new")
        in_release(write_old, old)
        check_old(old, new)
        write_new(new)
        before = contents_of(new)
        in_release(refuse_new, new)
        assert contents_of(new) == before, "the release has changed files that it cannot read"
    print("Stores of 0.1.0 open and change; 0.1.0 refuses format 2.")


if __name__ == "__main__":
    if len(sys.argv) == 2:
        main(sys.argv[1])
    else:
        {"write_old": write_old, "refuse_new": refuse_new}[sys.argv[1]](Path(sys.argv[2]))
