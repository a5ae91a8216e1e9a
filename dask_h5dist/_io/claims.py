"""The local compare-and-swap: replacing a file only if nobody else has, without file locks.

To replace a file conditionally, a writer moves its finished temporary file into the target's folder
of claims, moves every other claim back out, checks its condition, and renames its claim onto the
target. Of two racing writers at least one sees the other's claim. It either evicts that claim, whose
rename then fails, or comes too late to, and then its check sees the new file. A dead writer's claim
is evicted like any other, so it blocks nobody.
"""

import os
import random
import time
from contextlib import suppress
from pathlib import Path

from dask_h5dist._io import disk
from dask_h5dist._io.base import Condition, as_write_error
from dask_h5dist._io.tempfiles import CLAIMS_SUFFIX

_ATTEMPTS = 50
_jitter = random.SystemRandom()  # Leaves the user's random state alone, and differs after a fork.


def back_off(attempt: int) -> None:
    time.sleep(_jitter.uniform(0, min(0.2, 0.001 * 2**attempt)))


def _claims(target: Path) -> Path:
    return target.with_name(f".{target.name}{CLAIMS_SUFFIX}")


def evict_claims(target: Path, *, keep: str | None = None) -> None:
    """Make every writer that is about to replace `target` check its condition again."""
    claims = _claims(target)
    with suppress(FileNotFoundError):
        for name in os.listdir(claims):
            if name != keep:
                with suppress(FileNotFoundError):
                    os.rename(claims / name, target.with_name(name))


def _swap(temporary: Path, target: Path, only_if: Condition) -> bool:
    claims = _claims(target)
    claim = claims / temporary.name
    for attempt in range(_ATTEMPTS):
        with suppress(FileExistsError):
            os.mkdir(claims)
        try:
            os.rename(temporary, claim)
        except FileNotFoundError:
            os.stat(temporary)  # If that is there, a finishing writer just removed the folder.
            continue
        try:
            evict_claims(target, keep=claim.name)
            if not only_if():
                return False
            with suppress(FileNotFoundError):
                os.rename(claim, target)
                return True
        finally:
            # Even after success: renaming one link of a file onto another does nothing.
            if os.path.lexists(claim):
                with suppress(FileNotFoundError):
                    os.rename(claim, temporary)
            with suppress(OSError):
                os.rmdir(claims)
        back_off(attempt)
    return False


def install(temporary: Path, target: Path, only_if: Condition | None = None) -> bool:
    """Rename a durable file onto `target`, if the condition holds at that instant. Otherwise it stays."""
    with as_write_error(target):
        if only_if is None:
            os.replace(temporary, target)
        elif not _swap(temporary, target, only_if):
            return False
        disk.sync(target.parent)
    return True
