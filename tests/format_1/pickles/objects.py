"""The objects whose pickles are in `files/`, which must never be rewritten.

Running this module with version 0.1.0 wrote them. Paths are kept out of the pickles, as persistent IDs
relative to `tests/format_1`, so that they lead to the files wherever those are.
"""

import json
import pickle
from pathlib import Path

import numpy as np

import dask_h5dist as h5d
from dask_h5dist import structured, training, xfel

FILES = Path(__file__).resolve().parent / "files"
ROOT = FILES.parents[1]
CAMERA = "A/B/CAM:out"


class Pickler(pickle.Pickler):
    def persistent_id(self, value):
        if isinstance(value, str | Path) and Path(value).is_relative_to(ROOT):
            return isinstance(value, Path), str(Path(value).relative_to(ROOT))
        return None


class Unpickler(pickle.Unpickler):
    def persistent_load(self, key):
        is_path, relative = key
        return ROOT / relative if is_path else str(ROOT / relative)


def load(name):
    with open(FILES / f"{name}.pickle", "rb") as file:
        return Unpickler(file).load()


def make():
    store, unfinished = (h5d.Store(ROOT / "files" / name) for name in ("store", "unfinished"))
    run = xfel.open_run(FILES / "run")
    return {
        "Store": store,
        "Partition": store.partitions[1],
        "VariableInfo": store.variables["image"],
        "Problem": unfinished.verify(scheduler="sync")[0],
        "Status": unfinished.status(),
        "DatasetInfo": h5d.list_datasets(ROOT / "files" / "merged.h5")[0],
        "Samples": training.Samples(store.path, "image"),
        "Structured": structured.Structured({"a": np.arange(3), "b": {"c": np.ones((3, 2))}}),
        "Run": run,
        "SourceData": run[CAMERA],
        "KeyData": run[CAMERA, "data.frames"],
        "by_id": xfel.by_id[11:13],
        "by_index": xfel.by_index[1:],
    }


def write():
    from tests.surface import classes
    from tests.xfel.runs import write_camera

    (FILES / "run").mkdir(parents=True)
    write_camera(FILES / "run" / "RAW-R0001-DA01-S00000.h5", [10, 11, 12])
    for name, value in make().items():
        with open(FILES / f"{name}.pickle", "wb") as file:
            Pickler(file, protocol=4).dump(value)
    homes = {path: [cls.__module__, cls.__qualname__] for path, cls in classes().items()}
    (FILES / "classes.json").write_text(json.dumps(homes, indent=1) + "\n")


if __name__ == "__main__":
    write()
