"""Publishing a file whole, and replacing one only if nobody else has, without file locks.

To replace a file conditionally, a writer moves its finished temporary file into the target's folder
of claims, moves every other claim back out, checks its condition, and renames its claim onto the
target. Of two racing writers at least one sees the other's claim. It either evicts that claim, whose
rename then fails, or comes too late to, and then its check sees the new file. A dead writer's claim
is evicted like any other, so it blocks nobody.
"""

import errno
import os
import random
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dask_h5dist._io.pacing import step_aside
from dask_h5dist._io.tempfiles import CLAIMS_SUFFIX, remove, temporary_name
from dask_h5dist.errors import ConflictError, H5DistError, WriteError

_ATTEMPTS = 50
_jitter = random.SystemRandom()  # Leaves the user's random state alone, and differs after a fork.


@contextmanager
def as_write_error(path: Path) -> Iterator[None]:
    """Name the file in whatever error the file system gives."""
    try:
        yield
    except H5DistError:
        raise
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}. Remove the cause and run the call again."
        raise (WriteError(error.errno, message) if error.errno else WriteError(message)) from error


def sync(path: Path) -> None:
    """Make a file's contents, or a folder's list of names, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems have no fsync for folders.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.is_dir():
        make_folder(folder.parent)
        with as_write_error(folder):
            folder.mkdir(exist_ok=True)
            sync(folder.parent)


def touch(path: Path) -> None:
    """Give a file a new modification time, finer than the kernel's tick where we may."""
    now = time.time_ns()
    try:
        os.utime(path, ns=(now, now))
    except PermissionError:
        with suppress(PermissionError):
            os.utime(path)


def mark_changed(path: Path) -> None:
    """Touch a file after a write that has been kept, and so must not be reported as failed."""
    with suppress(OSError):
        touch(path)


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


def _swap(temporary: Path, target: Path, valid: Callable[[], bool]) -> bool:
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
            if not valid():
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


def make_durable(temporary: Path) -> None:
    touch(temporary)
    step_aside()
    sync(temporary)


def install(temporary: Path, target: Path, valid: Callable[[], bool] | None = None) -> bool:
    """Rename a durable file onto `target`, if `valid()` holds at that instant. Otherwise it stays."""
    with as_write_error(target):
        if valid is None:
            os.replace(temporary, target)
        elif not _swap(temporary, target, valid):
            return False
        sync(target.parent)
    return True


@contextmanager
def replacing(target: Path, valid: Callable[[], bool] | None = None) -> Iterator[Path]:
    """Yield a temporary name whose file becomes `target`, whole, if the block succeeds."""
    temporary = temporary_name(target)
    try:
        yield temporary
        with as_write_error(target):
            make_durable(temporary)
        if not install(temporary, target, valid):
            raise ConflictError(
                f"Another writer changed {target} or its store first; this write was not kept. "
                "Open the store again and repeat it."
            )
    except BaseException:
        remove(temporary)
        raise
