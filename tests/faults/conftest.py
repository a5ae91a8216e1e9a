import dask
import pytest

from tests.faults.forking import Forker


@pytest.fixture(scope="session")
def forker():
    with Forker() as forker:
        yield forker


@pytest.fixture(autouse=True)
def _one_task_at_a_time():
    """So that a fault strikes at the same point on every run. The `client` fixture overrides it."""
    with dask.config.set(scheduler="sync"):
        yield
