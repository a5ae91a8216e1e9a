"""File access for the whole package: each function calls the back end that its path belongs to."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from dask_h5dist._io.base import Blob, Condition, Kind, Storage, Version, Walk, Writer, as_write_error
from dask_h5dist._io.local import LocalStorage

_LOCAL = LocalStorage()


def backend_of(path: str | Path) -> Storage:
    """The back end for a path. A new one is added here."""
    return _LOCAL


def open_blob(path: str | Path) -> Blob:
    return backend_of(path).open(path)


def version(path: str | Path) -> Version | None:
    return backend_of(path).version(path)


def put(path: Path, only_if: Condition | None = None) -> AbstractContextManager[Writer]:
    return backend_of(path).put(path, only_if)


def create(path: Path, only_if: Condition | None = None) -> AbstractContextManager[Writer]:
    return backend_of(path).create(path, only_if)


def sync_names(folder: Path) -> None:
    backend_of(folder).sync_names(folder)


def delete(path: str | Path) -> None:
    backend_of(path).delete(path)


def list_folder(folder: str | Path) -> list[str]:
    return backend_of(folder).list(folder)


def is_file(path: str | Path) -> bool:
    return backend_of(path).kind(path) is Kind.FILE


def is_folder(path: str | Path) -> bool:
    return backend_of(path).kind(path) is Kind.FOLDER


def exists(path: str | Path) -> bool:
    return backend_of(path).kind(path) not in (Kind.ABSENT, Kind.BROKEN_LINK)


def is_taken(path: str | Path) -> bool:
    """Whether a name is in use, if only by a broken link."""
    return backend_of(path).kind(path) is not Kind.ABSENT


def size(path: str | Path) -> int:
    with open_blob(path) as blob:
        return blob.size


def read_bytes(path: str | Path) -> bytes:
    with open_blob(path) as blob:
        return blob.read()


def put_bytes(path: Path, data: bytes, only_if: Condition | None = None) -> None:
    with put(path, only_if) as writer, as_write_error(path):
        writer.write([data], 0)


def real_path(path: str | Path) -> Path:
    return backend_of(path).real_path(path)


def glob(pattern: str) -> Sequence[str]:
    return backend_of(pattern).glob(pattern)


def walk(folder: str) -> Walk:
    return backend_of(folder).walk(folder)


def is_readable(path: str | Path) -> bool:
    return backend_of(path).is_readable(path)


def lasting_version(path: str | Path) -> Version | None:
    return backend_of(path).lasting_version(path)
