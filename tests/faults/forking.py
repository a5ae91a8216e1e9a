"""Real child processes at a few milliseconds each: one warm process, without threads, forks them all."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path


class Forker:
    """Runs module-level functions, each in a child process of its own."""

    def __enter__(self):
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.faults.forking"],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def together(self, *calls):
        """Run calls, each a function and its arguments, at once. Return each one's exit code and outcome."""
        pickle.dump(calls, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def run(self, *call):
        return self.together(call)[0]

    def value(self, *call):
        code, outcome = self.run(*call)
        assert code == 0, outcome
        return outcome


def _fork(function, *args):
    reading, writing = os.pipe()
    if child := os.fork():
        os.close(writing)
        return child, reading
    try:
        code, outcome = 0, pickle.dumps(function(*args))
    except BaseException:
        code, outcome = 1, pickle.dumps(traceback.format_exc())
    with open(writing, "wb") as pipe:
        pipe.write(outcome)
    os._exit(code)


def _wait(child, reading):
    with open(reading, "rb") as pipe:
        outcome = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code, pickle.loads(outcome) if code >= 0 else None


def _serve():
    import dask

    import tests.faults.children  # noqa: F401
    from tests.faults.protocols import DeletingMerge, Transaction, UnknownLengths, Window

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    dask.config.set(scheduler="sync")
    # Whatever is imported or cached on first use is there from now on.
    for kind in (UnknownLengths, Window, Transaction, DeletingMerge):
        with tempfile.TemporaryDirectory() as folder:
            kind().prepare(Path(folder))
            kind().call(Path(folder))
    gc.disable()  # A collection would make each child copy all its pages.
    while sys.stdin.buffer.peek(1):
        children = [_fork(*call) for call in pickle.load(sys.stdin.buffer)]
        pickle.dump([_wait(*child) for child in children], replies)
        replies.flush()


if __name__ == "__main__":
    _serve()
