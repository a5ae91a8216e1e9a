import os
import shutil

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from tests.support import assert_same, flip_byte

X = np.random.default_rng(0).integers(0, 99, (40, 50))


def edit(change):
    def damage(s, path):
        with h5py.File(path, "r+") as file:
            change(file)

    return damage


def replace_data(values, **options):
    def change(file):
        del file["data"]
        file.create_dataset("data", **({"data": values} if options == {} else options))

    return edit(change)


def from_another_store(s, path):
    other = h5d.store(X + 1, s.path.parent / "other" / s.path.name, partition_size=10)
    shutil.copy(other.partitions[1].path, path)


def zero_chunk(s, path):
    with h5py.File(path) as file:
        info = file["data"].id.get_chunk_info(0)
    with open(path, "r+b") as file:
        file.seek(info.byte_offset)
        file.write(bytes(info.size))


DAMAGE = {
    "missing": lambda s, path: path.unlink(),
    "cut": lambda s, path: os.truncate(path, path.stat().st_size - 20),
    "emptied": lambda s, path: path.write_bytes(b""),
    "swapped": lambda s, path: shutil.copy(s.partitions[2].path, path),
    "foreign": from_another_store,
    "corrupt": lambda s, path: flip_byte(path),
    "zeroed": zero_chunk,
    "reshaped": replace_data(X[:11]),
    "retyped": replace_data(X[:10].astype("f8")),
    "hollow": replace_data(None, shape=(10, 50), dtype=X.dtype, chunks=(10, 50)),
    "no flags": edit(lambda file: file.__delitem__("flags")),
}


@pytest.mark.parametrize("compression", ["gzip", None])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_raises_and_other_rows_read(tmp_path, kind, compression):
    s = h5d.store(X, tmp_path / "s", partition_size=10, compression=compression)
    assert_same(h5d.read(s.path), X)
    DAMAGE[kind](s, s.partitions[1].path)
    for attempt in (
        lambda: h5d.read(s.path, unwritten="allow"),
        lambda: h5d.load(s.path)[15].compute(),
        lambda: h5d.merge(s.path, tmp_path / "m.h5"),
        lambda: h5d.merge(s.path, delete_partitions=True),
    ):
        with pytest.raises(h5d.DamagedError, match=r"s_010-020.h5 \(rows 10:20\).*resume"):
            attempt()
    assert not [name for name in os.listdir(tmp_path) if name not in ("s", "other")]
    assert_same(h5d.read(s.path, rows=[0, 39]), X[[0, 39]])
    assert [(problem.kind, problem.index) for problem in s.verify()] == [("damaged", 1)]
    h5d.store(X, s.path, partition_size=10, mode="resume")
    assert_same(h5d.read(s.path), X)


def test_verify_lists_every_fault(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=10)
    s.partitions[0].path.unlink()
    flip_byte(s.partitions[3].path)
    s.set_flags(25, "initialized")
    assert [(p.kind, p.start) for p in s.verify()] == [("damaged", 0), ("unwritten", 20), ("damaged", 30)]


def test_forbidden_partition(tmp_path):
    from tests.support import run_python

    code = """
    s = h5d.store(np.arange(4), "s", partition_size=2)
    h5d.read("s"), s.verify()
    s.partitions[1].path.chmod(0)
    if os.geteuid() == 0:  # Root may read anything, unless it gives that up.
        import ctypes
        header, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, nothing) == 0
    print(h5d.read("s", rows=[0]), *s.verify(scheduler="sync"))
    """
    out = run_python(code, cwd=tmp_path).stdout
    assert out.startswith("[0]")
    assert "(rows 2:4) cannot be read: permission denied" in out


def test_corrupt_string(tmp_path):
    s = h5d.store(np.array(["needle", "other"]), tmp_path / "s")
    path = s.partitions[0].path
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle"))
    with pytest.raises(h5d.DamagedError, match="checksum"):
        h5d.read(s.path)
    assert h5d.read(s.path, rows=[1]).tolist() == ["other"]


def test_namesake_in_working_directory_is_ignored(tmp_path, monkeypatch):
    s = h5d.store(X, tmp_path / "s", partition_size=10)
    shutil.move(s.partitions[0].path, tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(h5d.DamagedError, match="missing"):
        h5d.read("s")


def test_newer_format_is_refused(tmp_path):
    s = h5d.store(X, tmp_path / "s")
    with h5py.File(s.master, "r+") as file:
        for name, value in dict(file["_h5dist"].attrs).items():
            file["_h5dist"].attrs[name] = np.bytes_(b"3" + value[1:])
    for attempt in (h5d.load, h5d.Store, lambda path: h5d.store(X, path, mode="w")):
        with pytest.raises(h5d.FormatError, match=r"format 3.*upgrade"):
            attempt(s.path)


def test_lost_or_cut_master(tmp_path):
    s = h5d.store(X, tmp_path / "s", partition_size=10)
    os.truncate(s.master, 100)
    with pytest.raises(h5d.DamagedError, match="repair"):
        h5d.load(s.path)
    s.master.unlink()
    with pytest.raises(h5d.DamagedError, match="repair"):
        h5d.load(s.path)


def test_corrupt_flag_does_not_make_a_row_written(tmp_path):
    s = h5d.store(X[:2], tmp_path / "s", flags=["OK", "initialized"])
    path = s.partitions[0].path
    path.write_bytes(path.read_bytes().replace(b"initialized", b"initialised"))
    with pytest.raises(h5d.DamagedError, match="corrupt"):
        h5d.read(s.path)
