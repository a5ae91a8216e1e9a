"""kill -9 before every file-system step of every way of writing."""

import itertools
import re
import shutil
import signal

import pytest

from tests.faults.children import killed_at
from tests.faults.protocols import PROTOCOLS


def state_of(folder):
    """The files and their sizes, without the random parts of their names."""
    random = re.compile("[0-9a-f]{8}-[0-9]+-[0-9a-f]{12}|[0-9a-f]{16}")
    return sorted(
        (random.sub("", str(p)), p.stat().st_size if p.is_file() else -1) for p in folder.rglob("*")
    )


@pytest.mark.parametrize("name", PROTOCOLS)
def test_kill_at_every_step(tmp_path, forker, name):
    protocol, before, folder = PROTOCOLS[name](), tmp_path / "before", tmp_path / "work"
    before.mkdir()
    protocol.prepare(before)
    progress, previous = [], None
    for step in itertools.count():
        shutil.copytree(before, folder)
        code, outcome = forker.run(killed_at, step, protocol, folder)
        assert code in (0, -signal.SIGKILL), outcome
        if not code:
            break
        # A step that changed nothing, such as an fsync, leaves what we have just recovered from.
        if (state := state_of(folder)) != previous:
            progress.append(protocol.inspect(folder))
            protocol.again(folder)
            protocol.finished(folder)
        previous = state
        shutil.rmtree(folder)
    progress.append(protocol.inspect(folder))
    protocol.finished(folder)
    assert step >= 8
    assert progress == sorted(progress) and progress[0] < progress[-1]
