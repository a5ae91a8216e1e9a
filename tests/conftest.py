import gc
import multiprocessing
import os
from pathlib import Path

import dask
import hdf5plugin  # noqa: F401 - before netCDF4, which would offer h5py plugins built for another HDF5
import pytest
from hypothesis import HealthCheck, settings

from tests.support import start_cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
multiprocessing.set_forkserver_preload(["dask.array", "xarray", "dask_h5dist"])


# `ci/test` leaves these out, to stay quick. `.ci/run` runs them too.
SLOW_PLACES = ("tests/faults/", "tests/shuffle/test_resume.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        starts_a_pool = parameters.get("scheduler") == "processes"
        if starts_a_pool or "corpus" in item.fixturenames or item.nodeid.startswith(SLOW_PLACES):
            item.add_marker("slow")


def pytest_collection_finish():
    # Otherwise each full garbage collection walks through all that the tests have imported.
    gc.freeze()


@pytest.fixture(scope="session")
def _cluster():
    with start_cluster() as client:
        yield client


@pytest.fixture
def client(_cluster):
    """A client of two worker processes, which is the default scheduler during the test."""
    with _cluster.as_current(), dask.config.set(scheduler=_cluster):
        yield _cluster


@pytest.fixture(params=["sync", "threads", "processes", "distributed"])
def scheduler(request):
    # Dask starts processes for each job, and a spawned one takes a second to import its packages.
    with dask.config.set({"multiprocessing.context": "forkserver"}):
        yield request.getfixturevalue("_cluster") if request.param == "distributed" else request.param


@pytest.fixture
def corpus():
    """Public HDF5 files, which are not part of the repository."""
    folder = Path(os.environ.get("H5DIST_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))
    if not folder.is_dir():
        pytest.skip("no corpus; set H5DIST_CORPUS")
    return folder


@pytest.fixture
def decodes(monkeypatch):
    """A list that grows by one for every chunk that this process decodes."""
    from dask_h5dist._codecs.decode import Decoder
    from dask_h5dist._read.chunks import ChunkReader

    calls, original, in_kernel = [], Decoder.__call__, ChunkReader._decode_in_kernel

    def counting(self, data, mask, out):
        calls.append(len(out))
        return original(self, data, mask, out)

    def counting_batch(self, table, axes, blob):
        calls.extend([self._layout.chunk_bytes] * len(table))
        return in_kernel(self, table, axes, blob)

    monkeypatch.setattr(Decoder, "__call__", counting)
    monkeypatch.setattr(ChunkReader, "_decode_in_kernel", counting_batch)
    return calls


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
