"""Stopping a call just before one of its file-system steps."""

import itertools
import os
import signal
from contextlib import ExitStack, contextmanager
from unittest import mock

STEPS = ("rename", "replace", "link", "unlink", "fsync", "mkdir", "rmdir")


@contextmanager
def before_steps(hook):
    """Call `hook(name, args)` before every step of this process, but for those that the hook itself takes."""
    inside = False

    def watched(name, original):
        def step(*args, **options):
            nonlocal inside
            if not inside:
                inside = True
                try:
                    hook(name, args)
                finally:
                    inside = False
            return original(*args, **options)

        return step

    with ExitStack() as stack:
        for name in STEPS:
            stack.enter_context(mock.patch.object(os, name, watched(name, getattr(os, name))))
        yield


def at_step(number, action, *, fsync=True):
    """Call `action()` before the step with this number."""
    counter = itertools.count()
    return before_steps(lambda name, _: (fsync or name != "fsync") and next(counter) == number and action())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def names_in(folder):
    """Everything under a folder, hidden or not."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
