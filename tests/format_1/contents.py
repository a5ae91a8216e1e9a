"""What the files in `files/` hold. Running this module wrote them; they must never be rewritten."""

import datetime
from fractions import Fraction
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr

import dask_h5dist as h5d

FILES = Path(__file__).parent / "files"
IDS = np.array([10, 11, 11, 9, 2**63 + 1], "u8")
FLAGS = ["OK", "OK", "OK", "noisy", "OK"]
ATTRS = {"title": "ångström", "count": 3, "settings": {"gain": (1, 2.5), 7: None}}
COLUMNS = {
    "image": np.arange(60, dtype=">u2").reshape(5, 3, 4),
    "flags": np.array([True, False, True, True, False]),
    "log/time": np.array(["2020-01-01", "NaT", "2021-06-01", "1969-12-31", "2030-01-01"], "M8[ms]"),
    "log/note": np.array(["", "é", "three", "4", "five"], object),
    "record": np.array(
        [(n, "é€", n * 1j) for n in range(5)], [("wait", "m8[s]"), ("tag", "U2"), ("z", "c8")]
    ),
}
DATASET = xr.Dataset(
    {"wave": (("x", "shot"), np.arange(8.0).reshape(2, 4), {"units": "V"}), "dark": ("x", [0.5, 1.5])},
    {"shot": ["a", "b", "c", "é"], "x": [0.0, 0.1]},
    {"run": 7},
)
OBJECT = {
    "numbers": [1, 2**70, -3],
    (1, "a/b"): {None, 2.5},
    "packed": list(range(100)),
    "when": datetime.datetime(2020, 1, 2, 3, 4, tzinfo=datetime.UTC),
    "ratio": Fraction(1, 3),
    "raw": b"\0\xff",
}
FIELD = np.arange(2000.0).reshape(20, 100)


def write():
    options = {"ids": IDS, "dim": "trainId", "attrs": ATTRS, "flags": FLAGS, "partition_size": 3}
    h5d.merge(h5d.store(COLUMNS, FILES / "store", **options).path, FILES / "merged.h5")
    h5d.store(DATASET, FILES / "dataset", dim="shot", compression="zstd")
    unfinished = h5d.create(
        FILES / "unfinished", (4, 2), "f4", partition_size=2, compression="lzf", fillvalue=-1
    )
    unfinished[0] = [1, 2]
    unfinished[1, 0] = 3
    h5d.objects.dump({"plain": OBJECT, "array": FIELD, "lazy": da.from_array(FIELD, 10)}, FILES / "object.h5")


if __name__ == "__main__":
    write()
