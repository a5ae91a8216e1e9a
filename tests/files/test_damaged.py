"""What is damaged in an ordinary file must not pass for absent."""

import h5py
import numpy as np
import pytest

import dask_h5dist as h5d
from dask_h5dist._inputs.container import FileContainer
from tests.support import spoil_header


@pytest.fixture(params=["earliest", "latest"])
def path(request, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w", libver=request.param) as file:
        file["scan/data"], file["scan/id"], file["id"] = np.ones(3), [1, 2, 3], [7, 8, 9]
        file["linked/data"], file["linked/id"] = np.ones(3), h5py.SoftLink("/scan/id")
    return tmp_path / "a.h5"


def test_a_damaged_dataset_is_not_absent(path):
    spoil_header(path, "scan/id")
    for call in (
        lambda: h5d.read(path, "scan/id"),
        lambda: h5d.open_dataset(path, "linked"),
        lambda: h5d.structured.open(path, "linked"),
        lambda: h5d.to_hdf5(np.zeros(3, int), path, "scan/id", region=np.s_[:3]),
    ):
        with pytest.raises(h5d.DamagedError, match=r"a\.h5 cannot be read"):
            call()
    assert h5d.read(path, "id").tolist() == [7, 8, 9]


def test_a_namesake_does_not_stand_in_for_damaged_ids(path):
    with h5py.File(path, "r+") as file:
        file["scan/meta/id"], file["meta/id"] = [1, 2, 3], [7, 8, 9]
    spoil_header(path, "scan/meta/id")
    with pytest.raises(h5d.DamagedError, match=r"a\.h5"):
        h5d.open_dataset(path, "scan/data", ids="meta/id")


@pytest.mark.parametrize("name", ["none", "scan/none/id", "id/below", "id/far/below", "caf\udce9"])
def test_an_absent_name_is_not_damage(path, name):
    with pytest.raises(h5d.UnknownNameError):
        h5d.read(path, name)


def test_an_unreadable_attribute_that_gives_the_meaning(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.create_dataset("data", data=[1, 2]).attrs["units"] = np.bytes_("days since 2000-01-01")
    # The oldest format has no checksums. This gives the string a character set that does not exist.
    path.write_bytes(path.read_bytes().replace(b"units\0\0\0\x13\x01", b"units\0\0\0\x13\x51"))
    with pytest.raises(h5d.DamagedError, match=r"a\.h5"):
        h5d.open_dataset(path)


def test_a_damaged_count_of_rows(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w", libver="latest") as file:
        file["data"] = np.ones(5)
        file.attrs.update({"n_examples": 3} | dict.fromkeys("abcdefghij", 0))  # So many go into a heap.
    path.write_bytes(path.read_bytes().replace(b"n_examples", b"n_exXmples"))
    with pytest.raises(h5d.DamagedError, match=r"a\.h5"):
        FileContainer(path).arrays()
