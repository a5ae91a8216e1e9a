import dask
import pytest


@pytest.fixture(autouse=True)
def _one_task_at_a_time():
    with dask.config.set(scheduler="sync"):
        yield
