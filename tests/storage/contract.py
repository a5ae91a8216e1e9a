"""What every storage back end must do. Its tests inherit `StorageContract`, and give `backend` and `root`."""

import glob
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dask_h5dist as h5d
from dask_h5dist._io.base import Kind
from dask_h5dist._model.urls import escape_glob


def put(backend, path, data, only_if=None):
    with backend.put(path, only_if) as writer:
        writer.write([data], 0)


def get(backend, path):
    with backend.open(path) as blob:
        return blob.read()


class StorageContract:
    @pytest.fixture
    def make_folder(self):
        """A back end whose folders must be created overrides this."""
        return lambda folder: None

    def test_absent(self, backend, root):
        assert (backend.version(root / "a"), backend.kind(root / "a")) == (None, Kind.ABSENT)
        assert backend.list(root / "a") == []
        backend.delete(root / "a")
        with pytest.raises(FileNotFoundError):
            backend.open(root / "a")

    @pytest.mark.parametrize("name", ["a", ".hidden", "é *[1]%20.h5"])
    def test_put_list_and_delete(self, backend, root, name):
        put(backend, root / name, b"data")
        assert backend.list(root) == [name]
        assert (backend.kind(root / name), backend.kind(root)) == (Kind.FILE, Kind.FOLDER)
        assert get(backend, root / name) == b"data"
        backend.delete(root / name)
        assert backend.list(root) == []

    def test_create_never_replaces(self, backend, root):
        with backend.create(root / "a") as writer:
            writer.write([b"first"], 0)
        with pytest.raises(FileExistsError), backend.create(root / "a") as writer:
            writer.write([b"second"], 0)
        with pytest.raises(h5d.ConflictError), backend.create(root / "b", lambda: False) as writer:
            writer.write([b"unwanted"], 0)
        backend.sync_names(root)
        assert (backend.list(root), get(backend, root / "a")) == (["a"], b"first")

    def test_ranges(self, backend, root):
        put(backend, root / "a", bytes(range(10)))
        with backend.open(root / "a") as blob:
            blob.read_into(out := bytearray(3), 4)
            assert (blob.size, out, blob.read(8, 5), blob.read(20)) == (10, b"\4\5\6", b"\x08\x09", b"")
            with pytest.raises(OSError):
                blob.read_into(out, 8)
            with blob.stream() as stream:
                assert (stream.seek(7), stream.read()) == (7, b"\7\x08\x09")
            other = blob.duplicate()
        with other:
            assert other.read(0, 2) == b"\0\1"

    def test_writing_in_any_order(self, backend, root):
        with backend.put(root / "a") as writer:
            writer.write([b"e", b"fg"], 4, final=True)
            writer.write([b"a"], 0)
            assert (writer.size(), writer.read_into(out := bytearray(9), 3), out[:4]) == (7, 4, b"\0efg")
            writer.truncate(6)
        assert get(backend, root / "a") == b"a\0\0\0ef"

    def test_a_file_appears_whole_or_not_at_all(self, backend, root):
        put(backend, root / "a", b"old")
        with pytest.raises(KeyboardInterrupt), backend.put(root / "a") as writer:
            writer.write([b"new"], 0)
            assert get(backend, root / "a") == b"old"
            raise KeyboardInterrupt
        assert (get(backend, root / "a"), backend.list(root)) == (b"old", ["a"])

    def test_every_put_gives_a_new_version(self, backend, root):
        versions = set()
        for number in range(20):
            put(backend, root / "a", b"%02d" % number)
            with backend.open(root / "a") as blob:
                assert blob.version == backend.version(root / "a")
                versions.add(blob.version)
        assert len(versions) == 20

    def test_a_blob_never_shows_a_later_version(self, backend, root):
        put(backend, root / "a", b"old")
        with backend.open(root / "a") as blob:
            put(backend, root / "a", b"new")
            try:
                assert blob.read() == b"old"
            except OSError:
                return  # A back end may have dropped the old one.

    def test_a_failed_condition_changes_nothing(self, backend, root):
        put(backend, root / "a", b"old")
        with pytest.raises(h5d.ConflictError):
            put(backend, root / "a", b"new", lambda: False)
        assert (get(backend, root / "a"), backend.list(root)) == (b"old", ["a"])

    def test_of_racing_puts_one_wins(self, backend, root):
        start = threading.Barrier(4)

        def race(path, base, data):
            start.wait()
            try:
                put(backend, path, data, lambda: backend.version(path) == base)
            except h5d.ConflictError:
                return None
            return data

        with ThreadPoolExecutor(4) as pool:
            for turn in range(10):  # The first turn creates the file.
                base = backend.version(root / "a")
                racers = [pool.submit(race, root / "a", base, b"%d %d" % (turn, n)) for n in range(4)]
                assert [racer.result() for racer in racers if racer.result()] == [get(backend, root / "a")]

    @pytest.fixture
    def tree(self, backend, root, make_folder):
        for name in ("a.h5", ".hidden.h5", "b[1].txt", "sub/c.h5", "sub/deep/d.h5", "other/e.h5"):
            make_folder((root / name).parent)
            put(backend, root / name, b"data")
        return root

    def test_a_file_has_one_real_path(self, backend, tree):
        real = backend.real_path(tree / "a.h5")
        assert backend.real_path(str(tree) + "/sub/.././a.h5") == backend.real_path(real) == real
        assert get(backend, real) == b"data"
        assert backend.real_path(tree / "absent") == real.with_name("absent")

    @pytest.mark.parametrize(
        ("pattern", "names"),
        [
            ("*", ["a.h5", "b[1].txt", "other", "sub"]),
            (".*", [".hidden.h5"]),
            ("*/[cd].h?", ["sub/c.h5"]),
            ("**/*.h5", ["a.h5", "other/e.h5", "sub/c.h5", "sub/deep/d.h5"]),
            (glob.escape("b[1].txt"), ["b[1].txt"]),
            ("absent/*", []),
        ],
    )
    def test_glob(self, backend, tree, pattern, names):
        found = backend.glob(escape_glob(tree) + f"/{pattern}")
        assert sorted(found) == [str(tree / name) for name in names]

    def test_walk(self, backend, tree):
        found = []
        for folder, subfolders, files in backend.walk(str(tree)):
            found.append((folder, sorted(subfolders), sorted(files)))
            subfolders[:] = [name for name in subfolders if name != "other"]
        assert found == [
            (str(tree), ["other", "sub"], [".hidden.h5", "a.h5", "b[1].txt"]),
            (str(tree / "sub"), ["deep"], ["c.h5"]),
            (str(tree / "sub/deep"), [], ["d.h5"]),
        ]
        assert list(backend.walk(str(tree / "absent"))) == []

    def test_is_readable(self, backend, tree):
        assert backend.is_readable(tree / "a.h5") and not backend.is_readable(tree / "absent")

    def test_a_lasting_version_changes_only_with_the_file(self, backend, root):
        assert backend.lasting_version(root / "a") is None
        put(backend, root / "a", b"old")
        version = backend.lasting_version(root / "a")
        assert (get(backend, root / "a"), backend.lasting_version(root / "a")) == (b"old", version)
        put(backend, root / "a", b"new")
        assert backend.lasting_version(root / "a") not in (version, None)
