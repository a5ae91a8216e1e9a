"""Names of temporary files, which include the owning process."""

import functools
import hashlib
import os
import re
import secrets
import socket
from pathlib import Path

import psutil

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


def owner_is_running(path: Path) -> bool | None:
    """None unless this is a temporary name that was made on this machine."""
    owner = _local_owner(path)
    return None if owner is None else _is_running(owner)
