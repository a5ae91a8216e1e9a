"""What lies in a store's folder."""

import h5py

import dask_h5dist as h5d
from tests.support import assert_same


def files_of(s):
    """The bytes of each partition that has its usual name."""
    return {path.name: path.read_bytes() for path in s.path.glob("[!.]*.h5") if path != s.master}


def hidden_partitions(s):
    return sorted(s.path.glob(".*.part"))


def assert_holds(s, name, expected):
    """For our reader, and for plain h5py on the master."""
    assert_same(h5d.read(s.path, name), expected)
    with h5py.File(s.master) as file:
        assert_same(file[name][()], expected)
