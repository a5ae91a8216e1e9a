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
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_h5dist._io import disk
from dask_h5dist._io.base import Condition, as_write_error
from dask_h5dist._io.tempfiles import CLAIMS_SUFFIX, temporary_name

_ATTEMPTS = 50
_FENCE_SUFFIX = ".fence"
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
            if name.endswith(_FENCE_SUFFIX) and name != keep:
                _break_fence(claims / name, target)
            elif name != keep:
                with suppress(FileNotFoundError):
                    os.rename(claims / name, target.with_name(name))


def evict_claims_on(folder: Path, names: Collection[str]) -> None:
    """As `evict_claims` for many files of a folder, at the cost of one listing."""
    for entry in os.listdir(folder):
        if entry.endswith(CLAIMS_SUFFIX) and (name := entry[1:].removesuffix(CLAIMS_SUFFIX)) in names:
            evict_claims(folder / name)


def _break_fence(folder: Path, target: Path) -> None:
    # Once it has been moved, its owner can put nothing new into it.
    with suppress(FileNotFoundError):
        os.rename(folder, broken := temporary_name(target))
        disk.remove(broken)


@contextmanager
def fence(target: Path) -> Iterator[Path]:
    """A folder for renames that must not happen once another writer has replaced `target`, or made a fence.

    Either removes the folder first, so a rename into or out of it then raises `FileNotFoundError`. Check the
    target after entering. What is left in the folder is removed.
    """
    claims = _claims(target)
    folder = claims / temporary_name(target, _FENCE_SUFFIX.removeprefix(".")).name
    try:
        with as_write_error(target):
            while True:
                with suppress(FileExistsError):
                    os.mkdir(claims)
                with suppress(FileNotFoundError):  # A finishing writer has just removed the claims.
                    os.mkdir(folder)
                    break
            evict_claims(target, keep=folder.name)
        yield folder
    finally:
        disk.remove(folder)
        with suppress(OSError):
            os.rmdir(claims)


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
                try:
                    os.rename(claim, target)
                except FileExistsError:  # On Windows, where `rename` replaces nothing.
                    os.replace(claim, target)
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


def install_new(temporary: Path, target: Path) -> bool:
    """Give a durable file the name `target`, unless that is taken. It may keep its old name too."""
    with as_write_error(target):
        try:
            if disk.link(temporary, target):
                return True
        except FileExistsError:
            return False
    return install(temporary, target, lambda: not os.path.lexists(target))
