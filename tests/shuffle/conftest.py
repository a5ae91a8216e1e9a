import pytest

from tests.faults.forking import Forker
from tests.shuffle.folders import write_zoo


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="package")
def forker():
    with Forker() as forker:
        yield forker


@pytest.fixture
def zoo(tmp_path):
    """The rows of the shards in the folder "in"."""
    return write_zoo(tmp_path / "in")


@pytest.fixture(params=["store", "shards"])
def layout(request):
    return request.param
