"""Finalizing a commit: its partitions get their usual names, and those that it replaced get hidden ones.

Readers try both names of a file, so nothing depends on this step but the programs that open partitions by
name. It is idempotent, and any writer finishes it after a crash. Every name is replaced or removed through
a fence, so a finalizer that has fallen behind another cannot undo a later commit's work.
"""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.claims import back_off, evict_claims_on, fence
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import is_url
from dask_h5dist._store.master import amend_master, conflict_error, publish_master, read_master, revision_of
from dask_h5dist._store.metadata import snapshot_of
from dask_h5dist.errors import ConflictError, DamagedError

_ATTEMPTS = 200


class _Renamer:
    """Changes names in a store's folder for as long as its master stays at one revision."""

    def __init__(self, master: Master, fenced: Path) -> None:
        self._master, self._folder, self._fenced = master, master.path.parent, fenced

    def _check_fence(self) -> None:
        if not storage.is_folder(self._fenced):
            raise conflict_error(self._master.path)

    def link_over(self, name: str, new_name: str) -> bool:
        """Give a file another name. False if it is lost, or the file system has no hard links."""
        step = self._fenced / new_name
        try:
            if not disk.link(self._folder / name, step):
                return False
            disk.rename(step, self._folder / new_name)
        except FileNotFoundError:
            self._check_fence()
            return False
        return True

    def hide(self, name: str, tag: str) -> None:
        """Give a replaced partition its hidden name too."""
        path, hidden = self._folder / name, self._master.manifest.template.hidden(tag)
        try:
            if not disk.link(path, self._folder / hidden):
                # Without hard links no new file takes its name, so this cannot move the wrong one.
                disk.rename(path, self._folder / hidden)
        except FileExistsError:
            if stamp_of(path).get("tag") == tag:  # A crash may have left that name on an earlier state of it.
                self.link_over(name, hidden)
        except FileNotFoundError:
            pass

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                disk.rename(self._folder / name, self._fenced / name)
            except FileNotFoundError:
                self._check_fence()


@contextmanager
def _renamer(master: Master) -> Iterator[_Renamer]:
    with fence(master.path) as fenced, as_write_error(master.path.parent):
        if revision_of(master.path) != master.revision:
            raise conflict_error(master.path)
        yield _Renamer(master, fenced)


def remove_second_names(master: Master, names: Iterable[str]) -> None:
    """Remove hidden names of partitions that have their usual ones, unless another writer comes between."""
    with suppress(ConflictError), _renamer(master) as renamer:
        renamer.remove(names)


def left_in_place(manifest: Manifest) -> Manifest:
    """A manifest finalized as in a bucket, where a new name would cost a copy."""
    return replace(manifest, retired=None, displaced={**manifest.displaced, **(manifest.retired or {})})


def _finalize(master: Master, named: set[str]) -> Master:
    """`named` collects the tags that have their usual names, so that another try need not repeat them."""
    manifest, folder = master.manifest, master.path.parent
    if is_url(folder):
        return amend_master(master, retired=None, displaced=left_in_place(manifest).displaced)
    retired, usual = manifest.retired or {}, manifest.usual_names()
    with _renamer(master) as renamer:
        evict_claims_on(folder, retired)  # Or a late writer could bring a replaced file back.
        if not named and any(retired.values()):
            for name, tag in retired.items():
                if tag:
                    renamer.hide(name, tag)
            storage.sync_names(folder)
        for tag, name in manifest.unnamed.items():
            if tag not in named and renamer.link_over(name, usual[tag]):
                named.add(tag)
        unnamed = {tag: name for tag, name in manifest.unnamed.items() if tag not in named}
        finalized = manifest.revised(unnamed=unnamed, retired=None)
        renamer.remove(set(retired).difference(finalized.file_names(), manifest.file_names()))
    storage.sync_names(folder)
    if not named:
        return amend_master(master, retired=None)
    result = publish_master(master.path, replace(snapshot_of(master), manifest=finalized), master)
    remove_second_names(result, [manifest.unnamed[tag] for tag in named])
    return result


def finalize_commit(master: Master) -> Master:
    """The same group of the newest version, once the last commit has been finalized."""
    named: set[str] = set()
    for attempt in itertools.count():
        if master.manifest.retired is None:
            break
        try:
            return _finalize(master, named).at(master.group_path)
        except (ConflictError, DamagedError) as error:
            latest = read_master(master.path)
            if latest is None or master.group_path not in latest.manifest.groups:
                raise conflict_error(master.path) from error
            if latest.revision != master.revision:
                master, named = latest.at(master.group_path), set()
            elif isinstance(error, DamagedError) or attempt >= _ATTEMPTS:
                raise
            else:  # Another finalizer has broken our fence.
                back_off(attempt)
    return master
