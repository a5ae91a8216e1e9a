import numpy as np
import pytest
from click.testing import CliRunner

import dask_h5dist as h5d
from dask_h5dist._cli import main


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def h5dist():
    """Run the command; it must end with the expected code and without a traceback."""

    def run(*args, code=0, **options):
        result = CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False, color=True, **options)
        assert result.exit_code == code, result.output
        return result

    return run


@pytest.fixture
def values():
    return np.arange(30, dtype="f4").reshape(10, 3)


@pytest.fixture
def run(values):
    """The store "run", with partitions of 4, 4 and 2 rows."""
    return h5d.store(
        values, "run", ids=np.arange(100, 110), dim="train", attrs={"unit": "mm"}, partition_size=4
    )
