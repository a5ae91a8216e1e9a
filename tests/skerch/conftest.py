import numpy as np
import pytest


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "d").mkdir()


@pytest.fixture
def values():
    return np.arange(1, 31, dtype="f4").reshape(10, 3)
