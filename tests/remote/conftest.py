import os
import secrets
from urllib.parse import urlsplit

import pytest

from dask_h5dist._hdf5.handles import holds_h5py_lock
from dask_h5dist._io.remote import retry
from tests.remote.buckets import Bucket
from tests.remote.servers import HOST, Server


@pytest.fixture(autouse=True)
def _no_real_aws(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)


@pytest.fixture(autouse=True)
def _never_waits_under_the_lock(monkeypatch):
    run, late = retry.Retries.run, []

    def checked(self, request, what):
        late.extend([what] if holds_h5py_lock() else [])
        return run(self, request, what)

    monkeypatch.setattr(retry.Retries, "run", checked)
    yield
    assert not late


@pytest.fixture
def web(tmp_path):
    """It serves `tmp_path`."""
    with Server(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def endpoint():
    if not (url := os.environ.get("H5DIST_TEST_S3")):
        pytest.skip("no S3 server; run `ci/s3 ci/test`")
    assert urlsplit(url).hostname == HOST
    return url


@pytest.fixture
def bucket(endpoint):
    """A new folder in the bucket."""
    return Bucket(endpoint, secrets.token_hex(6))


@pytest.fixture
def proxy(endpoint):
    with Server(endpoint) as server:
        yield server
