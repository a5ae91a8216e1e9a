"""Helpers that several test modules share."""

import subprocess
import sys
import textwrap
from contextlib import contextmanager
from importlib import metadata

import h5py
import numpy as np
import pytest
from packaging.version import Version

_PRELUDE = "import os, sys\nimport numpy as np\nimport dask.array as da\nimport dask_h5dist as h5d\n"


@contextmanager
def start_cluster(workers=2, **options):
    """A client of worker processes on the loopback interface. It does not become the default scheduler."""
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "silence_logs": 50, **options}
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=workers, processes=True, **local, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def run_python(code, *args, cwd=None, check=True):
    """Run code in a fresh interpreter that has imported os, sys, np, da and h5d."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=150)
    assert not check or result.returncode == 0, result.stderr
    return result


def skip_before(package, version, reason):
    """Skip the rest of a test on releases before the oldest that is known to have what it needs."""
    if Version(metadata.version(package)) < Version(version):
        pytest.skip(f"{package} {metadata.version(package)} {reason}")


def assert_same(found, expected):
    """Equal in shape, type and every value, with NaN equal to NaN."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for name in expected.dtype.names or ():
        assert_same(found[name], expected[name])
    if not expected.dtype.names:
        np.testing.assert_array_equal(found, expected)


def flip_byte(path, name="data", chunk=0):
    """Corrupt the middle of one stored chunk."""
    with h5py.File(path) as file:
        info = file[name].id.get_chunk_info(chunk)
    with open(path, "r+b") as file:
        file.seek(info.byte_offset + info.size // 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x55]))


def stored_chunks(path, name="data"):
    with h5py.File(path) as file:
        dataset, origins = file[name].id, []
        dataset.chunk_iter(lambda info: origins.append(info.chunk_offset))
        return [dataset.read_direct_chunk(origin) for origin in sorted(origins)]


def spoil_header(path, name):
    """Make one group or dataset unreadable. Its name stays listed."""
    with h5py.File(path) as file:
        address = h5py.h5o.get_info(file[name].id).addr
    with open(path, "r+b") as file:
        file.seek(address)
        file.write(b"\xff")
