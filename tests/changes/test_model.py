import pytest

from tests.changes.machine import SEEDS, Machine

STEPS = 25


@pytest.mark.filterwarnings("ignore:.*master")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_store_follows_the_model(tmp_path, seed):
    machine = Machine(tmp_path / "s", seed)
    for _ in range(STEPS):
        machine.step()
    assert machine.s.verify() == []
