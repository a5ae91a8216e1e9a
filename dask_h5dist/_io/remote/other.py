"""The back end for any file system of fsspec's. It only reads, and leaves retries to that file system."""

import errno
import pickle
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec

from dask_h5dist._io.remote.base import RemoteStorage
from dask_h5dist._io.remote.ranges import Answer, ObjectVersion, RangeIgnoredError, Request, replaced_error
from dask_h5dist._model.urls import Remote, Url
from dask_h5dist.errors import AccessError, ArgumentError, H5DistError, RemoteError

# What the file systems call the details that change with a file.
_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "CRC", "sha", "blob_id")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "updated", "modify", "created")


@contextmanager
def _translated(url: Url) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise FileNotFoundError(errno.ENOENT, "No such file", url) from None
    except PermissionError:
        raise AccessError(f"Access to {url} is refused; check the file system's credentials.") from None
    except H5DistError:
        raise
    except Exception as error:  # Each file system has errors of its own, whose text may hold secrets.
        raise RemoteError(f"Cannot read {url}: its file system raises {type(error).__name__}.") from None


class FsspecStorage(RemoteStorage):
    def __init__(self, remote: Remote) -> None:
        super().__init__(remote)
        scheme = remote.root.partition(":")[0]
        self._files: Any = remote.options.get("file_system")
        if self._files is None:
            try:
                self._files = fsspec.filesystem(scheme, **remote.options)
            except (ValueError, TypeError, ImportError) as error:
                raise ArgumentError(f"A URL of {scheme!r} cannot be opened: {error}") from error
        elif self._files.async_impl:  # It does not survive a fork, and a copy is made for this process.
            self._files = pickle.loads(pickle.dumps(self._files))

    def _address(self, url: Url) -> str:
        query = self._remote.options.get("_query")
        return f"{url}?{query}" if query else url[:]

    def _version(self, url: Url) -> ObjectVersion:
        self._files.invalidate_cache(url[:])
        details = self._files.info(self._address(url))
        if details["type"] == "directory":
            raise IsADirectoryError
        if details.get("size") is None:
            raise RangeIgnoredError(
                f"The size of {url} is unknown, so it cannot be read in parts; download it."
            )
        etag, time = (
            [f"{details[k]}" for k in keys if details.get(k)] for keys in (_VERSION_KEYS, _TIME_KEYS)
        )
        return ObjectVersion(" ".join(etag), " ".join(time), details["size"])

    def _get(self, url: Url, request: Request) -> Answer:
        """fsspec cannot pin a request, so the version is compared after it."""
        try:
            with _translated(url):
                version = request.pinned or self._version(url)
                if version == request.known:
                    return Answer(version)
                start, stop = request.span_in(version.size)
                data = self._files.cat_file(self._address(url), start, stop) if start < stop else b""
                if self._version(url) != version:
                    raise replaced_error(url)
        except FileNotFoundError:
            if request.pinned:
                raise replaced_error(url) from None
            raise
        if len(data) != stop - start:
            raise RangeIgnoredError(
                f"The file system of {url} cannot read a range of bytes; download the file."
            )
        if request.out is not None:
            request.out[:] = data
        return Answer(version, start, memoryview(data))

    def _list(self, url: Url) -> dict[str, bool]:
        folder = url[:] if url.key else f"{url}/"
        try:
            with _translated(url):
                self._files.invalidate_cache(folder)
                entries = self._files.ls(folder, detail=True) if self._files.isdir(folder) else []
        except FileNotFoundError:
            return {}
        return {
            posixpath.basename(entry["name"].rstrip("/")): entry["type"] == "directory" for entry in entries
        }
