"""URLs as paths. A `Url` goes wherever a `Path` does, and carries what it takes to reach its file."""

import glob
import hashlib
import os
import posixpath
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self, cast
from urllib.parse import unquote, urlsplit

from dask_h5dist.errors import ArgumentError

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_LOCAL_PROTOCOLS = {"file", "local"}


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Remote:
    """A bucket, web server or fsspec file system. Its options may hold secrets, so it has no repr."""

    client: str  # "s3", "http" or "fsspec".
    root: str  # How its URLs begin, such as "s3://bucket".
    options: Mapping[str, Any]
    identity: str = field(init=False)  # Equal where one client will do for both.
    place: str = field(init=False)  # Equal where the same URL means the same file, whatever the credentials.

    def __post_init__(self) -> None:
        options, passed_on = self.options, self.options.get("client_kwargs") or {}
        if self.client == "fsspec":
            # A file system may hold an archive open that has since been replaced, so none is shared.
            identity = secrets.token_hex(16)
            place: Any = options["file_system"].__dask_tokenize__() if "file_system" in options else options
            place = (place, options.get("_query"))
        else:
            identity = _digest(self.root, sorted(options.items()))
            place = [options.get(key) for key in ("endpoint_url", "profile", "_query")]
            place.append(passed_on.get("endpoint_url"))
        object.__setattr__(self, "identity", identity)
        object.__setattr__(self, "place", _digest(self.client, place))


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode(errors="replace")).hexdigest()


class Url(str):
    """The URL of a file or folder, with those methods of `Path` that only handle names.

    Its text has no password or query. Those are in `remote`, which `str`, `+` and `/` pass on. Other ways to
    make text of it, such as formatting, lose that, and the storage layer refuses what they give.
    """

    remote: Remote

    def __new__(cls, text: str, remote: Remote) -> Self:
        url = super().__new__(cls, text)
        url.remote = remote
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return Url, (self[:], self.remote)

    def __str__(self) -> Self:
        return self

    def __eq__(self, other: object) -> bool:
        is_elsewhere = isinstance(other, Url) and other.remote.place != self.remote.place
        return isinstance(other, str) and self[:] == other[:] and not is_elsewhere

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __add__(self, text: str) -> "Url":
        return Url(self[:] + text, self.remote)

    def __truediv__(self, name: "str | os.PathLike[str]") -> "Url":
        return self.at(posixpath.join(self.key, os.fspath(name).lstrip("/")))

    @property
    def key(self) -> str:
        """What follows the bucket or host."""
        return self[len(self.remote.root) + 1 :]

    def at(self, key: str) -> "Url":
        """Another key of the same bucket or host. No ".." leads out of that."""
        parts: list[str] = []
        for part in key.rstrip("/").split("/"):
            if part == "..":
                del parts[-1:]
            elif part != ".":
                parts.append(part)
        return Url("/".join([self.remote.root, *parts]) if any(parts) else self.remote.root, self.remote)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "Url":
        return self.at(self.key.rpartition("/")[0])

    @property
    def parents(self) -> list["Url"]:
        return [self.parent, *self.parent.parents] if self.key else []

    @property
    def parts(self) -> tuple[str, ...]:
        return (self.remote.root, *self.key.split("/"))

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def beside(self, name: str) -> "Url":
        """What a file here means by a name. Of one that would lead elsewhere, only the last part counts."""
        found, (first, has_folder, _) = self.parent / name, self.key.partition("/")
        # With fsspec the host or bucket is the first part of the key.
        leaves = self.remote.client == "fsspec" and has_folder and not found.key.startswith(f"{first}/")
        return self.with_name(posixpath.basename(name)) if leaves or name.startswith("/") else found

    def is_relative_to(self, other: object) -> bool:
        return other in (self, *self.parents)


def is_url(path: object) -> bool:
    return isinstance(path, Url)


def has_scheme(text: str) -> bool:
    return bool(_SCHEME.match(text))


def as_path(path: "str | os.PathLike[str]") -> Path:
    """`Path(path)`, which would spoil a URL."""
    return cast(Path, path) if isinstance(path, Url) else Path(path)


def split_path(path: "str | os.PathLike[str]") -> tuple[str, str]:
    """`os.path.split`. The folder of a bucket or host is itself."""
    return (path.parent, path.name) if isinstance(path, Url) else os.path.split(path)


def join_path(folder: str | Path, name: str) -> str:
    """`os.path.join`, which on Windows would spoil a URL."""
    return posixpath.join(folder, name) if is_url(folder) else os.path.join(folder, name)


def escape_glob(path: "str | os.PathLike[str]") -> str:
    return path.at(glob.escape(path.key)) if isinstance(path, Url) else glob.escape(os.fspath(path))


def relative_name(path: Path, folder: Path) -> str:
    """How a file in `folder` names `path`: relatively where it can, so that both may move together."""
    file, place = os.fspath(path), os.fspath(folder)
    if isinstance(file, Url) and isinstance(place, Url) and file.remote.root == place.remote.root:
        return posixpath.relpath(f"/{file.key}", f"/{place.key}")
    return file[:] if is_url(path) or is_url(folder) else os.path.relpath(path, folder)


def require_local(path: Any, what: str) -> None:
    if isinstance(found := with_options(path, None), Url):
        raise ArgumentError(f"{found} is a URL, and {what} needs a path in a local or mounted file system.")


def _is_file_system(value: Any) -> bool:
    return hasattr(value, "unstrip_protocol")


def is_fsspec_file(value: Any) -> bool:
    """Whether it is a file of fsspec's that its path stands for, unlike one that is unpacked or pinned."""
    if not (_is_file_system(getattr(value, "fs", None)) and hasattr(value, "path")):
        return False
    return not any(getattr(value, name, None) for name in ("compression", "version_id", "generation"))


def _in_file_system(file_system: Any, path: str) -> str:
    protocols = [file_system.protocol] if isinstance(file_system.protocol, str) else file_system.protocol
    text = str(file_system.unstrip_protocol(path))
    if _LOCAL_PROTOCOLS.intersection(protocols):
        return text.partition("://")[2]
    return _fsspec_url(text, {"file_system": file_system})


def _fsspec_url(text: str, options: Mapping[str, Any]) -> Url:
    scheme, _, rest = text.partition("://")
    if scheme in ("http", "https") and "?" in rest:
        rest, _, query = rest.partition("?")
        options = {**options, "_query": query}
    # The first name may be a bucket, or already a file, as in an archive.
    root = f"{scheme}://" if rest.startswith("/") else f"{scheme}:/"
    return Url(root, Remote("fsspec", root, options)).at(rest.lstrip("/"))


def _web_url(text: str, options: Mapping[str, Any]) -> Url:
    try:
        parts = urlsplit(text)
    except ValueError as error:
        raise ArgumentError(f"The URL has no valid host: {error}.") from None
    login, _, host = parts.netloc.rpartition("@")
    hidden = {"login": unquote(login), "query": parts.query}
    if "%" in parts.path:  # A signed URL must be sent as it was spelt.
        hidden["spelling"] = parts.path
    root = f"{parts.scheme}://{host}"
    remote = Remote("http", root, {**options, **{f"_{key}": own for key, own in hidden.items() if own}})
    return Url(root, remote).at(unquote(parts.path).lstrip("/"))


def _parse(text: str, options: Mapping[str, Any]) -> str:
    scheme, _, rest = text.partition("://")
    scheme, (host, _, key) = scheme.lower(), rest.partition("/")
    if scheme == "file":
        if host not in ("", "localhost"):
            raise ArgumentError(f"A file URL names the host {host!r}; expected file:///path.")
        from urllib.request import url2pathname  # xarray imports this module, and that one is slow.

        return url2pathname(f"/{key}")
    if scheme not in ("s3", "s3a", "http", "https"):
        if "::" in rest:
            raise ArgumentError("A chain of URLs is not taken; give fsspec's file system as storage_options.")
        if "@" in host and ":" in host.partition("@")[0]:
            raise ArgumentError(f"A URL of {scheme!r} holds a password; give that in storage_options.")
        return _fsspec_url(text, options)
    if not host or (scheme.startswith("s3") and "@" in host):
        raise ArgumentError(f"Expected {scheme}://name/path. Credentials belong in storage_options.")
    if scheme.startswith("http"):
        return _web_url(text, options)
    return Url(f"s3://{host}", Remote("s3", f"s3://{host}", options)).at(key)


def both_with_options(source: Any, target: Any, storage_options: Any) -> tuple[Any, Any]:
    """`with_options` for what is read and what is written. A file system of fsspec's is only read."""
    for_target = None if _is_file_system(storage_options) else storage_options
    return with_options(source, storage_options), with_options(target, for_target)


def with_options(given: Any, storage_options: Any) -> Any:
    """What a user has given as a path, or a list of them, with each URL made a `Url`.

    `storage_options` is None, a mapping, or a file system of fsspec's. Local paths have no use for a mapping.
    """
    if not (
        storage_options is None or isinstance(storage_options, Mapping) or _is_file_system(storage_options)
    ):
        raise ArgumentError(
            f"storage_options is a {type(storage_options).__name__}; expected a mapping or a file system."
        )
    if isinstance(given, list | tuple):
        return [with_options(item, storage_options) for item in given]
    if is_fsspec_file(given):
        return _in_file_system(given.fs, given.path)
    if isinstance(given, Url) and storage_options is None:
        return given
    if isinstance(given, str) and _is_file_system(storage_options):
        return _in_file_system(storage_options, given[:])
    if isinstance(given, str) and has_scheme(given):
        return _parse(given[:], dict(storage_options or {}))
    return given
