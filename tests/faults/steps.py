"""Stopping a call just before one of its file-system steps or storage calls."""

import itertools
import os
import random
import signal
from contextlib import ExitStack, contextmanager
from unittest import mock

from dask_h5dist._io import storage

STEPS = ("rename", "replace", "link", "unlink", "fsync", "mkdir", "rmdir")
STORAGE_CALLS = ("open", "version", "kind", "put", "create", "sync_names", "delete", "list")
STORAGE_CALLS += ("real_path", "glob", "walk", "is_readable", "lasting_version")

# Without it, the tests that would try every step try a seeded sample.
EXHAUSTIVE = bool(os.environ.get("H5DIST_EXHAUSTIVE"))


def sample(items, count, seed):
    """`count` of the items, in their order; in an exhaustive run, all."""
    if EXHAUSTIVE or len(items) <= count:
        return list(items)
    return [items[place] for place in sorted(random.Random(seed).sample(range(len(items)), count))]


def before_steps(hook):
    """Call `hook(name, args)` before every step by which the local back end changes the disk."""
    return _before({os: STEPS}, hook)


def before_storage_calls(hook):
    """Call `hook(name, args)` before every call of the storage interface."""
    return _before({storage.backend_of("/"): STORAGE_CALLS}, hook)


def before_steps_and_calls(hook):
    return _before({os: STEPS, storage.backend_of("/"): STORAGE_CALLS}, hook)


@contextmanager
def _before(names_by_owner, hook):
    """The calls that the hook itself makes are left alone."""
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
        for owner, names in names_by_owner.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, watched(name, getattr(owner, name))))
        yield


def at_step(number, action, *, fsync=True, before=before_steps):
    """Call `action()` before the step with this number."""
    counter = itertools.count()
    return before(lambda name, _: (fsync or name != "fsync") and next(counter) == number and action())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def names_in(folder):
    """Everything under a folder, hidden or not."""
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))
