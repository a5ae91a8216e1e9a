import os

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dask_h5dist as h5d
from tests.strategies import indices, select
from tests.support import assert_same, run_python

# Shape, type, and where each of three sources of shape (4, 6) goes, with the part of it that is taken.
LAYOUTS = {
    "rows": ((14, 6), "i2", lambda n: (np.s_[8 - 4 * n : 12 - 4 * n], ...)),
    "modules": ((4, 4, 6), "i2", lambda n: (np.s_[:, n], ...)),
    "last axis": ((4, 6, 3), "i8", lambda n: (np.s_[..., n], ...)),
    "interleaved": ((12, 3), "f4", lambda n: (np.s_[n::3], np.s_[:, ::2])),
    "one row each": ((3, 6), "i2", lambda n: (n, 2)),
    "overlapping": ((8, 6), "i2", lambda n: (np.s_[2 * n : 2 * n + 4], ...)),
    "reshaped": ((3, 24), "i2", lambda n: (n, ...)),
    "clamped": ((12, 6), "i1", lambda n: (np.s_[4 * n : 4 * n + 4], ...)),
    "blocks": ((12, 6), "i2", lambda n: (h5py.MultiBlockSlice(2 * n, 6, 2, 2), ...)),
}


def build(folder, kind):
    shape, dtype, place = LAYOUTS[kind]
    layout = h5py.VirtualLayout(shape, dtype)
    for n in range(3):
        with h5py.File(folder / f"{n}%.h5", "w") as file:
            file.create_dataset(
                "x", data=np.arange(24, dtype="i2").reshape(4, 6) + 100 * n, compression="gzip"
            )
        region, window = place(n)
        layout[region] = h5py.VirtualSource(f"{n}%%.h5", "x", (4, 6))[window]
    with h5py.File(folder / "v.h5", "w") as file:
        file.create_virtual_dataset("v", layout, fillvalue=-1)
    with h5py.File(folder / "v.h5") as file:
        return folder / "v.h5", file["v"][...]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return {kind: build(tmp_path_factory.mktemp("vds"), kind) for kind in LAYOUTS}


@settings(max_examples=150)
@given(st.sampled_from(list(LAYOUTS)), st.data())
def test_equals_h5py(built, kind, data):
    path, whole = built[kind]
    key = data.draw(st.tuples(*map(indices, whole.shape)))
    assert_same(h5d.read(path, rows=key[0], roi=key[1:]), select(whole, key))


@pytest.mark.parametrize("kind", LAYOUTS)
def test_lost_source_raises(tmp_path, monkeypatch, kind):
    path, whole = build(tmp_path, kind)
    lazy = h5d.load([path, path], chunks=3)
    assert_same(lazy.compute(), np.concatenate([whole, whole]))
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir((tmp_path / "1%.h5").rename(tmp_path / "cwd" / "1%.h5").parent)
    for attempt in (lambda: h5d.read(path), lazy.compute):
        with pytest.raises(h5d.DamagedError, match=r"1%\.h5.*missing"):
            attempt()


def test_numbered_series_with_a_gap(tmp_path):
    for n in range(3):
        with h5py.File(tmp_path / f"p{n}.h5", "w") as file:
            file["x"] = [n, n]
    properties, space = (
        h5py.h5p.create(h5py.h5p.DATASET_CREATE),
        h5py.h5s.create_simple((0,), (h5py.UNLIMITED,)),
    )
    space.select_hyperslab((0,), (h5py.UNLIMITED,), (2,), (2,))
    properties.set_virtual(space, b"p%b.h5", b"x", h5py.h5s.create_simple((2,)))
    with h5py.File(tmp_path / "v.h5", "w") as file:
        h5py.h5d.create(file.id, b"v", h5py.h5t.STD_I64LE, space, properties)
    assert h5d.read(tmp_path / "v.h5").tolist() == [0, 0, 1, 1, 2, 2]
    (tmp_path / "p1.h5").unlink()
    with pytest.raises(h5d.DamagedError, match=r"p1\.h5"):
        h5d.read(tmp_path / "v.h5")


def test_more_sources_than_descriptors(tmp_path):
    code = """
    import h5py, resource
    layout = h5py.VirtualLayout((100,), int)
    for n in range(100):
        with h5py.File(f"{n}.h5", "w") as file:
            file["x"] = [n]
        layout[n : n + 1] = h5py.VirtualSource(f"{n}.h5", "x", (1,))
    with h5py.File("v.h5", "w") as file:
        file.create_virtual_dataset("v", layout)
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    assert h5d.read("v.h5").tolist() == list(range(100))
    """
    run_python(code, cwd=tmp_path)


@pytest.mark.parametrize("kind", ["rows", "clamped"])
def test_names_follow_the_sources(tmp_path, kind):
    path, _ = build(tmp_path, kind)
    before = h5d.load(path).name
    with h5py.File(tmp_path / "1%.h5", "r+") as file:
        file["x"][0] = 9
    os.utime(tmp_path / "1%.h5", (1, 1))
    assert h5d.load(path).name != before


def test_sources_are_looked_for_beside_a_link_first(tmp_path):
    for folder in ("blobs", "view"):
        (tmp_path / folder).mkdir()
    path, whole = build(tmp_path / "blobs", "rows")
    (tmp_path / "view" / "v.h5").symlink_to(path)
    assert_same(h5d.read(tmp_path / "view" / "v.h5"), whole)
    with h5py.File(tmp_path / "view" / "0%.h5", "w") as file:
        file["x"] = np.full((4, 6), 77, "i2")
    with h5py.File(tmp_path / "view" / "v.h5") as file:
        expected = file["v"][...]
    assert 77 in expected
    assert_same(h5d.read(tmp_path / "view" / "v.h5"), expected)


def test_definitions_that_differ_get_names_that_differ(tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["x"] = np.arange(1.0, 9)
    arrays, expected = [], []
    for rows, fill in ((3, 0.1), (6, 0.1), (6, 0.1 + 1e-12)):
        layout = h5py.VirtualLayout((8,), "f8")
        layout[:rows] = h5py.VirtualSource("source.h5", "x", (8,))[:rows]
        with h5py.File(tmp_path / "v.h5", "w") as file:
            expected.append(file.create_virtual_dataset("x", layout, fillvalue=fill)[:])
        arrays.append(h5d.load(tmp_path / "v.h5"))
    assert_same(np.stack(arrays).compute(), np.stack(expected))
