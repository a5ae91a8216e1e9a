"""Names of temporary files, which include the owning process, and the removal of abandoned ones."""

import functools
import hashlib
import os
import re
import secrets
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from dask_h5dist._io import disk

CLAIMS_SUFFIX = ".claims"
# We cannot ask another machine about its processes, so its files must lie untouched this long.
FOREIGN_SECONDS = 7 * 24 * 3600

_OWNED = re.compile(r"\..*\.h5dist-([0-9a-f]{8})-([0-9]{1,9})-([0-9a-f]+)\.(tmp|plan|fence)", re.DOTALL)


@functools.cache
def this_machine() -> str:
    """Equal for two processes only if each can see the other's process ID."""
    try:
        namespace = os.readlink("/proc/self/ns/pid")
    except OSError:
        namespace = ""
    return hashlib.sha256(f"{socket.gethostname()} {namespace}".encode()).hexdigest()[:8]


def temporary_prefix(target: Path) -> str:
    """How every temporary name for `target` starts."""
    stem = os.fsencode(target.name)[:190].decode(errors="ignore")
    return f".{stem}.h5dist-"


def temporary_name(target: Path, suffix: str = "tmp", token: str = "") -> Path:
    """A unique hidden name beside `target`, owned by this process. A `token` is in hexadecimal digits."""
    owner = f"{this_machine()}-{os.getpid()}"
    return target.with_name(f"{temporary_prefix(target)}{owner}-{token or secrets.token_hex(6)}.{suffix}")


def is_temporary(path: Path) -> bool:
    return bool(_OWNED.fullmatch(path.name))


def token_in(name: str) -> str | None:
    """The token of a temporary name, or None for any other name."""
    match = _OWNED.fullmatch(name)
    return match[3] if match else None


def _local_owner(path: Path) -> int | None:
    match = _OWNED.fullmatch(path.name)
    return int(match[2]) if match and match[1] == this_machine() else None


def _is_running(process: int) -> bool:
    try:
        # A killed process exists until it is waited for, and in a container perhaps nobody waits.
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return bool(psutil.pid_exists(process))  # Another user's process may be hidden, but for its ID.


def is_in_use(path: Path) -> bool:
    """Whether the owner of this temporary file is another process, and one that we can see running."""
    owner = _local_owner(path)
    return owner is not None and owner != os.getpid() and _is_running(owner)


def is_abandoned(path: Path) -> bool:
    """Whether this is one of our temporary names, and the process that made it is gone."""
    if (owner := _local_owner(path)) is not None:
        return not _is_running(owner)
    try:
        return is_temporary(path) and time.time() - path.lstat().st_mtime > FOREIGN_SECONDS
    except OSError:
        return False


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files that dead writers left in a folder."""
    with suppress(OSError):
        for name in os.listdir(folder):
            if not name.startswith("."):
                continue
            path = folder / name
            if name.endswith((".tmp", ".fence")) and is_abandoned(path):
                disk.remove(path)
            elif name.endswith(CLAIMS_SUFFIX) and not path.is_symlink():
                remove_abandoned(path)
                with suppress(OSError):
                    path.rmdir()
