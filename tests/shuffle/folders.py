"""Folders of training data, written and read with plain h5py."""

import os

import h5py
import numpy as np

from dask_h5dist._store.locate import find_master
from dask_h5dist._store.versions import at_version


def write_file(path, attrs=(), **datasets):
    """`data` gets a gzip chunk per row, as in Model Zoo's files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attrs)
        for name, values in datasets.items():
            if name == "data" and len(values):
                file.create_dataset(name, data=values, chunks=(1, *values.shape[1:]), compression="gzip")
            else:
                file[name] = values


def write_zoo(folder, lengths=(7, 1, 12, 20), seed=0):
    """Shards whose `img_path` differs in width; returns all their rows."""
    rows = sum(lengths)
    columns = {
        "data": np.random.default_rng(seed).integers(0, 999, (rows, 3, 8), "i4"),
        "img_path": np.array([[b"x" * (row % 23) + b"%d" % row, b"None"] for row in range(rows)]),
        "row": np.arange(rows),
    }
    for index, (stop, length) in enumerate(zip(np.cumsum(lengths), lengths, strict=True)):
        part = {name: values[stop - length : stop] for name, values in columns.items()}
        if length:
            part["img_path"] = np.array(part["img_path"].tolist())
        write_file(folder / f"part{index}.h5", {"n_examples": length}, **part)
    return columns


def read_shards(folder, name):
    parts = []
    for path in sorted(folder.glob("*.h5")):
        with h5py.File(path) as file:
            assert file.attrs["n_examples"] == len(file[name])
            parts.append(file[name][:])
    return np.concatenate(parts)


def snapshot(folder):
    """The contents and times of every file below a folder."""
    paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    return {path: (os.stat(path).st_mtime_ns, np.fromfile(path, "u1").tobytes()) for path in paths}


def hidden(folder):
    """What is hidden below a folder, other than the files of a store's newest version and the one before."""
    kept = set()
    if master := find_master(folder):
        template = master.manifest.template
        for version in master.manifest.versions[:2]:
            tags = at_version(master, version).manifest.usual_names()
            kept |= {template.version_copy(version), *map(template.hidden, tags)}
    return [path for path in folder.rglob(".*") if path.name not in kept]
