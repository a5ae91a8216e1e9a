"""Temporary names that say who made them, and the removal of those whose maker is dead."""

import functools
import hashlib
import os
import re
import secrets
import shutil
import socket
import time
from contextlib import suppress
from pathlib import Path

CLAIMS_SUFFIX = ".claims"
# We cannot ask another machine about its processes, so its files must lie untouched this long.
FOREIGN_SECONDS = 7 * 24 * 3600

_OWNED = re.compile(r"\..*\.h5dist-([0-9a-f]{8})-([0-9]{1,9})-[0-9a-f]+\.(tmp|plan)", re.DOTALL)


@functools.cache
def _machine() -> str:
    """Equal for two processes only if each can see the other's process ID."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def temporary_name(target: Path, suffix: str = "tmp") -> Path:
    """A unique hidden name beside `target`, owned by this process."""
    stem = os.fsdecode(os.fsencode(target.name)[:190]).encode(errors="ignore").decode()
    return target.with_name(f".{stem}.h5dist-{_machine()}-{os.getpid()}-{secrets.token_hex(6)}.{suffix}")


def is_mine(path: Path) -> bool:
    match = _OWNED.fullmatch(path.name)
    return bool(match and match[1] == _machine() and int(match[2]) == os.getpid())


def is_abandoned(path: Path) -> bool:
    """Whether this is one of our temporary names, and the process that made it is gone."""
    match = _OWNED.fullmatch(path.name)
    if not match:
        return False
    try:
        if match[1] != _machine():
            return time.time() - path.lstat().st_mtime > FOREIGN_SECONDS
        os.kill(int(match[2]), 0)  # Signal 0 only asks whether the process exists.
    except ProcessLookupError:
        return True
    except OSError:
        pass
    return False


def remove(path: Path) -> None:
    """Remove a temporary file or folder, if it is there and we can."""
    try:
        os.unlink(path)
    except (IsADirectoryError, PermissionError):
        shutil.rmtree(path, ignore_errors=True)
    except OSError:
        pass


def sweep(folder: Path) -> None:
    """Remove the temporary files that dead writers left in a folder."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if not name.startswith("."):
                continue
            path = folder / name
            if name.endswith(".tmp") and is_abandoned(path):
                remove(path)
            elif name.endswith(CLAIMS_SUFFIX) and not path.is_symlink():
                sweep(path)
                with suppress(OSError):
                    path.rmdir()
