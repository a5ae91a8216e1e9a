import h5py
import pytest

from dask_h5dist._objects import classes, strategies


@pytest.fixture
def path(tmp_path):
    return tmp_path / "object.h5"


@pytest.fixture
def group(tmp_path):
    with h5py.File(tmp_path / "open.h5", "w") as file:
        yield file.create_group("run")


@pytest.fixture(autouse=True)
def private_registries(monkeypatch):
    """Forget whatever a test registers."""
    monkeypatch.setattr(classes, "_registered", dict(classes._registered))
    monkeypatch.setattr(strategies, "_custom", dict(strategies._custom))
