"""A changed byte or a zeroed sector anywhere in a file of ours gives the right values or an error.

Set H5DIST_EXHAUSTIVE to try every byte, and not a seeded sample.
"""

import os
from contextlib import suppress

import numpy as np
import pytest

import dask_h5dist as h5d

SECTOR = 512
COLUMNS = {"x": np.arange(8.0).reshape(4, 2), "name": np.array(["ab", "cd", "", "efg"], object), "gain": 2.5}
ATTRS = {"units": "days since 2020-01-01", "notes": ["x" * 600, "y"], "setup": {"slits": (1, 2)}}


def contents(path):
    s = h5d.Store(path)
    parts = {name: lambda name=name: h5d.read(path, name, unwritten="allow").tolist() for name in COLUMNS}
    parts |= {"attrs": lambda: s.attrs, "flags": lambda: s.flags().tolist(), "ids": lambda: s.ids.tolist()}
    found = {}
    for name, read in parts.items():
        with suppress(h5d.H5DistError):
            found[name] = read()
    return found


def damaged_copies(sound):
    for at in range(0, len(sound), SECTOR):
        yield sound[:at] + bytes(len(sound[at : at + SECTOR])) + sound[at + SECTOR :]
    random = np.random.default_rng(0)
    places = range(len(sound)) if "H5DIST_EXHAUSTIVE" in os.environ else random.integers(len(sound), size=10)
    for at in places:
        yield sound[:at] + bytes([sound[at] ^ 1 << int(random.integers(8))]) + sound[at + 1 :]


def test_a_large_scalar_is_checked(tmp_path):
    s = h5d.store(np.array(b"x" * 40_000), tmp_path / "s")
    s.master.write_bytes(s.master.read_bytes().replace(b"x" * 30_000, b"y" + b"x" * 29_999))
    assert h5d.read(s.path) == b"x" * 40_000  # From the master's backup.
    next(s.path.glob(".*.master")).unlink()
    with pytest.raises(h5d.DamagedError):
        h5d.read(s.path)


@pytest.mark.parametrize("kind", ["partition", "placeholder", "master", "merged file"])
def test_damage_is_never_misread_and_verify_finds_it(tmp_path, kind):
    s = h5d.store(COLUMNS, tmp_path / "s", ids=list("pqrs"), attrs=ATTRS, flags=["OK", "bad", "OK", "OK"])
    if kind == "placeholder":
        s = h5d.create(
            tmp_path / "new",
            {"x": (4, 2), "name": 4, "gain": 4},
            "f4",
            partition_size=4,
            ids=list("pqrs"),
            attrs=ATTRS,
        )
    path = h5d.merge(s.path, tmp_path / "m.h5") if kind == "merged file" else s.path
    file = {"merged file": path, "master": s.master}.get(kind, s.partitions[0].path)
    sound, expected = file.read_bytes(), contents(path)
    assert len(expected) == 6 and expected["attrs"] == ATTRS
    for data in damaged_copies(sound):
        file.write_bytes(data)
        with suppress(h5d.H5DistError):
            assert contents(path).items() <= expected.items()
            assert data == sound or "damaged" in {problem.kind for problem in h5d.Store(path).verify()}
