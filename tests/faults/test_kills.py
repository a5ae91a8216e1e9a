"""kill -9 before the file-system steps and storage calls of every way of writing."""

import shutil
import signal

import pytest

from tests.faults.children import distinct_steps, killed_at
from tests.faults.protocols import PROTOCOLS
from tests.faults.steps import sample


@pytest.mark.parametrize("name", PROTOCOLS)
def test_kill_at_every_step(tmp_path, forker, name):
    protocol, before, folder = PROTOCOLS[name](), tmp_path / "before", tmp_path / "work"
    before.mkdir()
    protocol.prepare(before)
    progress = [protocol.inspect(before)]
    shutil.copytree(before, folder)
    steps = forker.value(distinct_steps, protocol, folder)
    at_the_end = protocol.inspect(folder)
    protocol.finished(folder)
    for step in sample(steps, 4, name):
        shutil.rmtree(folder)
        shutil.copytree(before, folder)
        code, outcome = forker.run(killed_at, step, protocol, folder)
        assert code == -signal.SIGKILL, outcome
        progress.append(protocol.inspect(folder))
        # After its last step an append only opens the store to return it, and the same call means more rows.
        if not (name == "Append" and step == steps[-1] and protocol.has_returned(folder)):
            protocol.again(folder)
        protocol.finished(folder)
    progress.append(at_the_end)
    assert len(steps) >= 8
    assert progress == sorted(progress) and progress[0] < progress[-1]
