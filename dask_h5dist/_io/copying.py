"""Copies of whole files on a mounted file system."""

import errno
import os
import shutil
from pathlib import Path
from typing import Any


def copy_file(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)


def require_writable(path: Path) -> None:
    """Renaming a copy onto a file would go round that file's write protection."""
    if not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def copy_permissions(source: Path, target: Path) -> None:
    shutil.copymode(source, target)


def copy_from_stream(stream: Any, target: Path) -> None:
    with open(target, "xb") as file:
        shutil.copyfileobj(stream, file)


def copy_to_stream(source: Path, stream: Any) -> None:
    with open(source, "rb") as file:
        shutil.copyfileobj(file, stream)
