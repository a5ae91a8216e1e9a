"""File access for the whole package: each function calls the back end that its path belongs to."""

import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from dask_h5dist._io.base import (
    Blob,
    Condition,
    Expect,
    Kind,
    Storage,
    Upload,
    Version,
    Walk,
    Writer,
    as_write_error,
)
from dask_h5dist._io.local import LocalStorage
from dask_h5dist._io.tempfiles import CLAIMS_SUFFIX, FOREIGN_SECONDS, is_temporary, owner_is_running
from dask_h5dist._io.uploads import SINGLE_PUT_BYTES, upload_in_parts
from dask_h5dist._io.visit import side_by_side
from dask_h5dist._model.urls import Remote, Url, as_path, has_scheme, is_url

_Item = TypeVar("_Item")
_T = TypeVar("_T")

_LOCAL = LocalStorage()
_AWS_VARIABLES = [
    f"AWS_{name}"
    for name in (
        "ENDPOINT_URL",
        "ENDPOINT_URL_S3",
        "ACCESS_KEY_ID",
        "SECRET_ACCESS_KEY",
        "SESSION_TOKEN",
        "PROFILE",
        "NO_SIGN_REQUEST",
    )
]
_MAX_BACKENDS = 64
_remote_backends: dict[Hashable, Storage] = {}


def _new_backend(remote: Remote) -> Storage:
    """A new back end is added here. Each is imported on first use, since its client takes a while."""
    if remote.client == "http":
        from dask_h5dist._io.remote.web import WebStorage

        return WebStorage(remote)
    if remote.client == "fsspec":
        from dask_h5dist._io.remote.other import FsspecStorage

        return FsspecStorage(remote)
    if find_spec("botocore") is None:
        raise ImportError(f"{remote.root} needs botocore; install the extra dask-h5dist[s3].")
    from dask_h5dist._io.remote.s3 import S3Storage

    return S3Storage(remote)


def backend_of(path: str | Path) -> Storage:
    if not isinstance(path, Url):
        assert not (isinstance(path, str) and has_scheme(path)), f"{path} has lost its storage options"
        return _LOCAL
    # Connections do not survive a fork, and a client reads AWS's variables only once.
    settings = tuple(os.environ.get(name) for name in _AWS_VARIABLES) if path.remote.client == "s3" else ()
    key = (path.remote.identity, os.getpid(), settings)
    if (backend := _remote_backends.get(key)) is None:
        if len(_remote_backends) >= _MAX_BACKENDS:
            _remote_backends.clear()
        backend = _remote_backends.setdefault(key, _new_backend(path.remote))
    return backend


def open_blob(path: str | Path, expect: Expect | None = None, pinned: Version | None = None) -> Blob:
    return backend_of(path).open(path, expect, pinned)


def foresee(files: Iterable[str | Path], expect: Expect = Expect.INDEX, folders: Iterable[Path] = ()) -> None:
    """In a call that remembers, ask about remote files and folders side by side, before they are needed."""
    wanted = [(as_path(path), expect) for path in files if is_url(path)]
    listed = [folder for folder in folders if is_url(folder)]
    by_backend: dict[Storage, tuple[list[tuple[Path, Expect]], list[Path]]] = {}
    for path, own in wanted:
        by_backend.setdefault(backend_of(path), ([], []))[0].append((path, own))
    for folder in listed:
        by_backend.setdefault(backend_of(folder), ([], []))[1].append(folder)
    for backend, questions in by_backend.items():
        backend.foresee(*questions)


def for_each(func: Callable[[_Item], _T], items: Iterable[_Item], place: object) -> list[_T]:
    """`func` of every item: side by side if it deals with a remote `place`, and else one by one."""
    return side_by_side(func, items) if is_url(place) else list(map(func, items))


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
    return backend_of(path).is_file(path)


def is_folder(path: str | Path) -> bool:
    return backend_of(path).is_folder(path)


def exists(path: str | Path) -> bool:
    """A remote folder does not count: it is in no file's way, and asking for it costs a round trip."""
    return (
        is_file(path) if is_url(path) else backend_of(path).kind(path) not in (Kind.ABSENT, Kind.BROKEN_LINK)
    )


def is_taken(path: str | Path) -> bool:
    """Whether a name is in use, if only by a broken link."""
    return is_file(path) if is_url(path) else backend_of(path).kind(path) is not Kind.ABSENT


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


def modified(path: str | Path) -> float:
    return backend_of(path).modified(path)


def mark_changed(path: Path) -> None:
    backend_of(path).mark_changed(path)


def make_folder(folder: Path) -> None:
    backend_of(folder).make_folder(folder)


def make_workspace(path: Path) -> None:
    backend_of(path).make_workspace(path)


def in_workspace(path: Path, name: str) -> Path:
    return backend_of(path).in_workspace(path, name)


def remove_workspace(path: Path) -> None:
    backend_of(path).remove_workspace(path)


def delete_all(paths: Iterable[Path]) -> None:
    found = list(paths)
    for_each(delete, found, found and found[0])


def copy(source: str | Path, target: Path, only_if: Condition | None = None) -> None:
    """Copy a file through this process, between any two back ends."""
    with open_blob(source) as blob:
        if is_url(target) and blob.size > SINGLE_PUT_BYTES:
            with uploading(target) as upload:
                parts = upload_in_parts(backend_of(target), upload, blob.size, blob.read)
                backend_of(target).complete_upload(upload, parts, only_if)
            return
        with put(target, only_if) as writer:
            for offset in range(0, blob.size, SINGLE_PUT_BYTES):
                data = blob.read(offset, SINGLE_PUT_BYTES)
                with as_write_error(target):
                    writer.write([data], offset, final=True)


@contextmanager
def uploading(path: Path) -> Iterator[Upload]:
    """An upload that is aborted if the block raises."""
    upload = backend_of(path).begin_upload(path)
    try:
        yield upload
    except BaseException:
        backend_of(path).abort_upload(upload)
        raise


def abort_uploads(folder: Path, is_dead: Callable[[str], bool]) -> None:
    """Abort the unfinished uploads of those files of a folder whose names pass a test."""
    backend = backend_of(folder)
    for_each(
        backend.abort_upload, [each for each in backend.uploads(folder) if is_dead(each.path.name)], folder
    )


def is_abandoned(path: Path) -> bool:
    """Whether this is one of our temporary names, and the process that made it is gone."""
    if (is_running := owner_is_running(path)) is not None:
        return not is_running
    try:
        return is_temporary(path) and time.time() - modified(path) > FOREIGN_SECONDS
    except OSError:
        return False


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files that dead writers left in a folder."""
    with suppress(OSError):
        for name in list_folder(folder):
            if not name.startswith("."):
                continue
            path = folder / name
            if name.endswith((".tmp", ".fence")) and is_abandoned(path):
                remove_workspace(path)
            elif name.endswith(CLAIMS_SUFFIX) and not is_url(path) and not path.is_symlink():
                remove_abandoned(path)
                with suppress(OSError):
                    path.rmdir()


def shows_changes(path: str | Path) -> bool:
    return backend_of(path).shows_changes(path)
