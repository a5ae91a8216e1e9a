"""A transaction: changes to a store that are prepared one by one, and committed together or not at all."""

import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self

from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import storage
from dask_h5dist._io.base import Condition, as_write_error
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.manifest import ROOT_GROUP, blank_group, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist._store.adding import GroupState
from dask_h5dist._store.changes import with_state
from dask_h5dist._store.commit import Change, commit, located, tidy
from dask_h5dist._store.garbage import collect_garbage
from dask_h5dist._store.locate import Target, destination
from dask_h5dist._store.master import conflict_error, write_manifest
from dask_h5dist._store.metadata import Snapshot, StoreMetadata, empty_store, snapshot_of, write_snapshot
from dask_h5dist._store.naming import lost_master_error, own_files
from dask_h5dist._store.versions import make_room, require_versions
from dask_h5dist.errors import ArgumentError

_TOKEN_DIGITS = 8


def token_of(job: str) -> str:
    """The token of the transaction that a job or tag belongs to, if it belongs to one."""
    return job[:_TOKEN_DIGITS]


def job_id(token: str) -> str:
    """A new job ID that begins with a transaction's token."""
    return token + new_id()[len(token) :]


class Transaction:
    """Context manager that commits its changes if its block ends without an error.

    Its folder holds its drafts. While that is there, no file whose tag begins with its `token` is garbage.
    An `explicit` one is the user's, and everything in it waits for the commit. Otherwise it belongs to one
    call, which may replace unfinished partitions in place, and may `commit` and try again on its own.
    """

    def __init__(self, base: Master, message: str, *, explicit: bool = False) -> None:
        self.path, self.message, self.explicit = base.path, message, explicit
        self.token = secrets.token_hex(_TOKEN_DIGITS // 2)
        self.folder: Path = temporary_name(base.path, token=self.token)
        self._in_use: set[str] = set()
        self._has_room = False
        self.checks_unfinished = False  # As for `commit`.
        self.base = self._draft = base.at(ROOT_GROUP)
        self._snapshot = self._written = snapshot_of(self._draft)
        self._changes: list[Change] = []
        self._conditions: list[Condition] = []
        self._committed: Master | None = None
        self._blank: Snapshot | None = None  # Stands for the store while there is none.
        self._is_open = False

    @classmethod
    def on_new_store(cls, path: Path, template: Template, message: str) -> Self:
        """An explicit transaction whose commit makes the store."""
        blank = with_state(
            empty_store(new_id(), template), ROOT_GROUP, GroupState(blank_group(), StoreMetadata())
        )
        transaction = cls(Master(path, blank.manifest), message, explicit=True)
        transaction._snapshot = transaction._blank = blank
        transaction._has_room = True
        storage.make_folder(path.parent)
        return transaction

    def __enter__(self) -> Self:
        """That of a lazy job is left open, and entered again by the task that commits it."""
        if not self._is_open:
            with as_write_error(self.path):
                storage.make_workspace(self.folder)
        self._is_open = True
        return self

    @contextmanager
    def savepoint(self) -> Iterator[None]:
        """Take back what the block adds, if it raises. The user may catch that error, and go on."""
        snapshot, count = self._snapshot, len(self._changes)
        try:
            yield
        except BaseException:
            self._snapshot = snapshot
            del self._changes[count:], self._conditions[count:]
            raise

    def discard(self) -> None:
        """End it without a commit."""
        self._is_open = False
        storage.remove_workspace(self.folder)

    def __exit__(self, kind: object, *error: object) -> None:
        is_complete = kind is None
        try:
            if is_complete and self._changes:
                is_complete = False
                self.commit()
                is_complete = True
        finally:
            self.discard()
            if self._committed:
                tidy(self._committed)
            elif not is_complete:
                self._remove_drafts()

    def _remove_drafts(self) -> None:
        if storage.exists(self.path):
            collect_garbage(self.path)
            return
        # There is no store yet, or a merge has taken it away, so no later collection would find them.
        for name in storage.list_folder(self.path.parent):
            if (self.base.manifest.template.tag_in(name) or "").startswith(self.token):
                storage.delete(self.path.with_name(name))

    def draft(self) -> Master:
        """The root of the store, as the changes so far would leave it."""
        if not self._is_open:
            raise ArgumentError(
                f"This transaction on {self.path} has ended; use the store, or begin another."
            )
        snapshot = self._snapshot
        if snapshot.metadata is not self._written.metadata:  # The reader takes IDs and statics from a file.
            path = storage.in_workspace(self.folder, new_id())
            with storage.put(path) as writer, NewFile(writer) as file:
                write_snapshot(file, snapshot)
                write_manifest(file, snapshot.manifest)
            self._draft, self._written = replace(self._draft, file=path, index=file.index), snapshot
        return replace(self._draft, manifest=snapshot.manifest)

    def make_room(self, in_use: Collection[str]) -> None:
        """Before partitions are written: free old versions, but for those that their values are read from."""
        self._in_use.update(in_use)
        if not self._has_room:
            make_room(self.base, {*in_use, self.base.manifest.version})
            self._has_room = True

    def add(self, change: Change, only_if: Condition = lambda: True) -> None:
        """Apply a change to the draft now, and to the store at the commit, if the condition then holds."""
        changed = located(self._snapshot, change(self._snapshot))
        # No master lists this version, so an array that has outlived a draft's files is stale.
        self._snapshot = replace(changed, manifest=replace(changed.manifest, version=job_id(self.token)))
        self._changes.append(change)
        self._conditions.append(only_if)

    def commit(self, changes: Sequence[Change] = (), conditions: Sequence[Condition] = ()) -> None:
        """Commit the changes that have been added, and these."""
        changes, conditions = [*self._changes, *changes], [*self._conditions, *conditions]

        def replay(snapshot: Snapshot | None) -> Snapshot:
            snapshot = snapshot or self._blank
            if snapshot is None:
                raise conflict_error(self.path)
            for change in changes:
                snapshot = change(snapshot)
            return snapshot

        def holds() -> bool:
            return storage.exists(self.folder) and all(condition() for condition in conditions)

        self._committed = commit(
            self.path, replay, self.message, holds, self._in_use, checks_unfinished=self.checks_unfinished
        )
        self._changes, self._conditions = [], []


def begin_on(target: Target, message: str) -> Transaction:
    """An explicit transaction on the store that is to be written, whether or not it is there yet."""
    path, template, root = destination(target.given)
    if root is None:
        if own_files(None, path, template):
            raise lost_master_error(path)
        return Transaction.on_new_store(path, template, message)
    require_versions(root, "write groups to")
    return Transaction(root, message, explicit=True)
