"""From the path a user gives to a store's master."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Expect, Version
from dask_h5dist._io.remote.ranges import RangeIgnoredError
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.manifest import ROOT_GROUP
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import MASTER_SUFFIX, Template
from dask_h5dist._model.urls import as_path, is_url, with_options
from dask_h5dist._store.master import is_edited_into_ordinary, read_master, revision_of
from dask_h5dist.errors import (
    AccessError,
    ArgumentError,
    DamagedError,
    ExistsError,
    FormatError,
    NotFoundError,
    RemoteError,
)

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_MAX_NAME_BYTES = 255


def absolute(path: Any) -> Path:
    """The absolute path without links, so that it is valid in any task and each file has one path."""
    if is_url(path := with_options(path, None)):
        return as_path(path)
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"Expected a path, not {path!r:.80}.")
    text = os.fsdecode(path)
    if not text or "\0" in text or "://" in text:
        raise ArgumentError(f"{text!r} is neither a path nor a URL such as s3://bucket/key.")
    if re.match(r"(s3|https?):/[^/]", text):
        raise ArgumentError(
            f"{text!r:.60} is a URL that has lost a slash, as in a Path; give it as a string."
        )
    if any(len(name) > _MAX_NAME_BYTES for name in os.fsencode(text).split(b"/")):
        raise ArgumentError(f"{text!r:.80} has a name of over {_MAX_NAME_BYTES} bytes; choose a shorter one.")
    return storage.real_path(os.path.expanduser(text))


def is_hdf5(path: Path) -> bool:
    """Whether a file has HDF5's signature, at its start or after a user block."""
    with storage.open_blob(path) as blob:
        offset = 0
        while head := blob.read(offset, 8):
            if head == _SIGNATURE:
                return True
            offset = max(512, 2 * offset)
    return False


def _is_template(path: Path) -> bool:
    return "{}" in path.name and not storage.exists(path)


def _master_in(folder: Path) -> Master | None:
    named = _usual_master(folder)
    if storage.is_file(named) and (master := read_master(absolute(named))):
        return master
    names = sorted(name for name in storage.list_folder(folder) if "ALL" in name and not name.startswith("."))
    paths = [absolute(folder / name) for name in names if not name.endswith(".part")]
    paths = [
        path
        for path in paths
        if storage.is_file(path) and (path.name.endswith(MASTER_SUFFIX) or is_hdf5(path))
    ]
    # A partition of skerch's looks like its merged file, and its stem too may contain "ALL".
    masters = [master for path in paths if (master := read_master(path)) and _may_be_master(master)]
    if len(masters) > 1:
        raise ArgumentError(f"{folder} holds several stores; choose one of {[m.path.name for m in masters]}.")
    return masters[0] if masters else None


def _may_be_master(master: Master) -> bool:
    return not master.manifest.merged or master.path.name == master.manifest.template.master


def _usual_master(folder: Path) -> Path:
    return folder / (folder.name + MASTER_SUFFIX)


def foresee_inputs(paths: list[Path]) -> None:
    """Ask in one round trip what these remote paths are. One without a suffix may well be a folder."""
    remote = [path for path in paths if is_url(path) and "{}" not in path.name]
    storage.foresee([*remote, *(_usual_master(path) for path in remote if not path.suffix)], Expect.HDF5)


def _remote_master(path: Path) -> Path:
    """The master in a remote folder, or else the path itself. It takes no listing, which may be forbidden."""
    foresee_inputs([path])
    is_file = False
    # Some servers answer for a folder with a page, or with an error. If that matters, it is raised later.
    with suppress(AccessError, RangeIgnoredError):
        is_file = storage.is_file(path)
    if (is_file and path.suffix) or path.name.endswith(MASTER_SUFFIX):
        return path
    try:
        return _usual_master(path) if storage.is_file(_usual_master(path)) else path
    except RemoteError:
        if not is_file:
            storage.is_file(path)
            raise
        return path


@remembering()
def find_master(given: Any) -> Master | None:
    """The store at a folder, template, master or merged file; None if no store is there."""
    path = absolute(given)
    if _is_template(path):
        path = absolute(path.with_name(Template(path.name).master))
    elif is_url(path):
        path = _remote_master(path)
    if storage.is_folder(path):
        return _master_in(path)
    if not storage.is_file(path):
        return None
    try:
        return read_master(path)
    except DamagedError:
        if path.name.endswith(MASTER_SUFFIX) or not storage.is_readable(path) or is_hdf5(path):
            raise
        raise FormatError(f"{path} is not an HDF5 file.") from None


def edited_master(given: Any) -> Path | None:
    """The file of a store that was merged in place, if another tool has since made it an ordinary one."""
    path = absolute(given)
    if storage.is_folder(path) or (is_url(path) and not storage.is_file(path) and "{}" not in path.name):
        path = _usual_master(path)
    elif _is_template(path):
        path = path.with_name(Template(path.name).master)
    else:
        return None
    return path if is_edited_into_ordinary(path) else None


@remembering()
def open_master(given: Any) -> Master:
    master = find_master(given)
    if master is not None:
        return master
    path = edited_master(given) or absolute(given)
    if storage.is_file(path):
        edited = " since another tool changed its variables" if is_edited_into_ordinary(path) else ""
        raise FormatError(
            f"{path} is not a store or a merged file{edited}; load() reads it, `h5dist convert` makes one."
        )
    raise NotFoundError(
        f"No store is at {path}; expected a store's folder, template or master. "
        "If only its master is lost, `h5dist repair` rebuilds it."
    )


def new_location(given: Any) -> tuple[Path, Template]:
    """The master and template that a new store at this path would have."""
    path = absolute(given)
    if _is_template(path):
        folder, template = path.parent, Template(path.name)
    elif path.name.endswith(MASTER_SUFFIX) and not storage.is_folder(path):
        folder, template = path.parent, Template(path.name.removesuffix("ALL.h5") + "{}.h5")
    else:
        folder, template = path, Template(path.name.replace("{}", "") + "_{}.h5")
    return folder / template.master, template


@remembering()
def destination(given: Any) -> tuple[Path, Template, Master | None]:
    """Where a store is to be written: its master, its template, and the store that is there now.

    A transaction gives its draft in place of a path.
    """
    if isinstance(given, Master):
        return given.path, given.manifest.template, given
    if is_url(path := absolute(given)):
        if "" in path.parts[1:-1]:
            raise ArgumentError(
                f"{path} has two slashes in a row, which servers treat differently; leave one out."
            )
        is_folder = "{}" not in path.name and not path.name.endswith(MASTER_SUFFIX)
        storage.foresee(
            [path, _usual_master(path)] if is_folder else [], folders=[path if is_folder else path.parent]
        )
    try:
        master = find_master(given)
    except FormatError:
        if not storage.is_file(path) or is_hdf5(path):
            raise
        master = None
    if master is not None:
        return master.path, master.manifest.template, master
    path, template = new_location(given)
    above = [path.parent] if is_url(path) else path.parents  # In a bucket, a key may begin another.
    blocker = next((p for p in (path, *above) if storage.is_taken(p)), None)
    if blocker == path or (blocker and not storage.is_folder(blocker)):
        raise ExistsError(f"{blocker} is a file and not a store, and is never replaced; choose another path.")
    return path, template, None


def group_in(root: Master | None, group: str) -> Master | None:
    """A group of a store; None if nothing has been stored in it."""
    found = root.manifest.groups.get(group) if root else None
    return root.at(group) if root and found and not found.is_blank else None


class Target(NamedTuple):
    """What a job writes to."""

    given: Any  # As for `destination`.
    group: str = ROOT_GROUP

    def stored(self) -> Master | None:
        return group_in(destination(self.given)[2], self.group)


class MasterCache:
    """The newest master at a path, which is parsed again only after it has changed."""

    def __init__(self, master: Master | Path) -> None:
        self._known = master if isinstance(master, Master) else None
        self.path = master.path if isinstance(master, Master) else master
        self._version: Version | None = None
        self._skerch_file: object = None

    @remembering()
    def current(self) -> Master:
        version, known = storage.version(self.path), self._known
        if known is None or version is None or (version != self._version and self._is_stale(known)):
            known = self._known = open_master(self.path)
        self._version = version
        return known

    def _is_stale(self, known: Master) -> bool:
        """Whether the manifest has changed. Every write touches the master, so its version does not tell."""
        if known.manifest.merged:
            return True  # Other tools edit it, and leave its revision as it is.
        if not known.manifest.has_revision:
            file = storage.version(self.path) if is_url(self.path) else disk.local_id(self.path)
            before, self._skerch_file = self._skerch_file, (file, storage.size(self.path))
            if before != self._skerch_file:
                return True
        return revision_of(self.path) != known.revision
