"""The commit: one conditional replacement of the master makes a new version of the store."""

import itertools
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeAlias, TypeVar

from dask_h5dist._io import storage
from dask_h5dist._io.base import Condition
from dask_h5dist._io.claims import back_off
from dask_h5dist._model.manifest import HistoryEntry, Manifest, check_partition_count, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import is_url
from dask_h5dist._model.values import same_values
from dask_h5dist._store.fences import fenced
from dask_h5dist._store.finalize import finalize_commit, left_in_place
from dask_h5dist._store.garbage import collect_garbage
from dask_h5dist._store.master import (
    conflict_error,
    copy_version,
    current_master,
    publish_master,
    refuse_borrowed,
    refuse_merging,
    revision_of,
)
from dask_h5dist._store.metadata import Snapshot, StoreMetadata, snapshot_of
from dask_h5dist._store.naming import check_names_free, own_files
from dask_h5dist.errors import ConflictError, DamagedError, ExistsError, RemoteError, WriteError

# It makes the next version's groups and metadata from the newest, which is None where there is no store yet.
# It may be called again, on another writer's version, and raises `ConflictError` if it does not apply to
# that.
Change: TypeAlias = Callable[[Snapshot | None], Snapshot]

_T = TypeVar("_T")
_ANCESTORS = 500  # Far more commits than can follow each other while a request is tried again.


def history_entry(version: str, message: str) -> HistoryEntry:
    return {
        "version": version,
        "time": datetime.now(UTC).isoformat(),
        "message": message,
        "superseded": False,
    }


def history_of(master: Master) -> list[HistoryEntry]:
    """A store of format 1, or of skerch's, has one version, as old as its master."""
    if master.manifest.history:
        return master.manifest.history
    time = datetime.fromtimestamp(storage.modified(master.own_file), UTC)
    return [{**history_entry(master.manifest.version, ""), "time": time.isoformat()}]


def kept_history(
    manifest: Manifest, history: list[HistoryEntry], newest: int, in_use: Collection[str] = ()
) -> list[HistoryEntry]:
    """The `newest` versions, or more if the store keeps more, and all that are tagged or `in_use`."""
    count, tagged = max(newest, manifest.keep), {*manifest.version_tags.values(), *in_use}
    return [entry for place, entry in enumerate(history) if place < count or entry["version"] in tagged]


def _only_grows(old: StoreMetadata, new: StoreMetadata) -> bool:
    if any(new.statics.get(name) is not values for name, values in old.statics.items()):
        return False
    if old.ids is None or new.ids is old.ids:
        return True
    return new.ids is not None and same_values(new.ids[: len(old.ids)], old.ids)


def located(before: Snapshot | None, after: Snapshot) -> Snapshot:
    """A changed snapshot with the names of its new partitions, and with the lineage of its master."""
    manifest, old = after.manifest, before.manifest if before else None
    known = old.usual_names() if old else {}
    places = {tag: name for name, tag in old.displaced.items()} if old else {}
    unnamed = {
        tag: manifest.unnamed.get(tag) or places.get(tag) or manifest.template.hidden(tag)
        for each in manifest.sets
        for tag in each.tags
        if tag not in known or (old and tag in old.unnamed)
    }
    if places:  # A restored partition may have its usual name already.
        usual = manifest.usual_names()
        unnamed = {tag: name for tag, name in unnamed.items() if name != usual[tag]}
    grows = (
        before is not None
        and before.manifest.store == manifest.store
        and all(
            g in manifest.groups and _only_grows(own, after.metadata[g]) for g, own in before.metadata.items()
        )
    )
    lineage = old.lineage if old and grows else new_id()
    return replace(after, manifest=replace(manifest, unnamed=unnamed, lineage=lineage))


def _keeps_versions(old: Master | None) -> bool:
    return old is not None and not old.manifest.merged and not old.manifest.is_skerch


def _next_manifest(
    path: Path, old: Master | None, changed: Manifest, message: str, in_use: Collection[str]
) -> Manifest:
    """The manifest of a change as a new version, with the history and with the names that are to be freed."""
    usual, version = changed.usual_names(), new_id()
    check_partition_count(len(usual))
    own = own_files(old, path, changed.template)
    if not is_url(path):
        check_names_free(path, (usual[tag] for tag in changed.unnamed), own)
    history = [history_entry(version, message)]
    if old and _keeps_versions(old):
        dropped = {tag: name for tag, name in old.manifest.usual_names().items() if tag not in usual}
        names = {old.manifest.unnamed.get(tag, name): tag for tag, name in dropped.items()}
        retired = {name: tag for name, tag in names.items() if name != changed.template.hidden(tag)}
        retired |= _still_displaced(old, usual)
        history += [
            {**entry, "superseded": entry["superseded"] or bool(dropped)} for entry in history_of(old)
        ]
        changed = replace(changed, version_tags=old.manifest.version_tags, keep=old.manifest.keep)
    else:
        retired = dict.fromkeys(own, "")
    manifest = changed.revised(
        version=version,
        history=kept_history(changed, history, 2, in_use),
        retired=retired if retired or changed.unnamed else None,
        displaced={},
        ancestors=[old.manifest.version, *old.manifest.ancestors][:_ANCESTORS]
        if old and is_url(path)
        else [],
    )
    return left_in_place(manifest) if is_url(path) else manifest


def _still_displaced(old: Master, listed: Collection[str]) -> dict[str, str]:
    """The displaced files that have been neither freed, nor restored as one of the tags `listed`."""
    present = set(storage.list_folder(old.path.parent)) if old.manifest.displaced else ()
    return {
        name: tag for name, tag in old.manifest.displaced.items() if name in present and tag not in listed
    }


def _publish(path: Path, snapshot: Snapshot, old: Master | None, only_if: Condition) -> Master:
    try:
        return publish_master(path, snapshot, old, only_if)
    except ConflictError:
        # It may still have landed, if the answer was lost and another writer committed before we asked.
        newest = current_master(path) if is_url(path) else None
        if newest and snapshot.manifest.version in (newest.manifest.version, *newest.manifest.ancestors):
            return newest
        raise


def _try_commit(
    path: Path,
    old: Master | None,
    change: Change,
    *,
    message: str,
    only_if: Condition,
    in_use: Collection[str],
) -> Master:
    before = snapshot_of(old) if old else None
    after = located(before, change(before))
    if old and old.manifest.merged and old.manifest.store == after.manifest.store:
        raise conflict_error(path)
    manifest = _next_manifest(path, old, after.manifest, message, in_use)
    if manifest.unnamed:
        storage.sync_names(path.parent)
    if old and _keeps_versions(old):
        copy_version(old)
    try:
        return _publish(path, replace(after, manifest=manifest), old, only_if)
    except RemoteError as error:
        error.add_note(
            f"The commit may have landed: see whether history() has the version {manifest.version}."
        )
        raise


def commit(
    path: Path,
    change: Change,
    message: str,
    only_if: Condition = lambda: True,
    in_use: Collection[str] = (),
    *,
    checks_unfinished: bool = False,
) -> Master:
    """Apply a change to the newest version, again and again until no other writer comes between.

    Follow it with `tidy`. `only_if` must hold at the instant of the commit. Versions `in_use` are not freed.
    `checks_unfinished` says that the condition looks at partitions that others may replace in place.
    """
    attempts = itertools.count()
    while True:
        old = current_master(path)
        if old:
            refuse_merging(old)
            refuse_borrowed(old)
            old = finalize_commit(old)
        try:
            old = fenced(old) if old and checks_unfinished else old
            return _try_commit(path, old, change, message=message, only_if=only_if, in_use=in_use)
        except (ConflictError, DamagedError, ExistsError):
            has_changed = revision_of(path) != old.revision if old else current_master(path) is not None
            if not has_changed:
                raise
        back_off(next(attempts))


def tidy(master: Master) -> Master:
    """After a commit: give the files their names, and delete those of versions that are no longer kept."""
    try:
        master = finalize_commit(master)
    except (ConflictError, DamagedError, WriteError) as error:
        error.add_note(f"The change to {master.path} had already been committed.")
        raise
    with suppress(RemoteError):  # A failure would invite the caller to make the change again.
        collect_garbage(master.path)
    return master


def after_commit(then: Callable[[Path], _T], path: Path) -> _T:
    """`then(path)`, whose failure must not pass for that of the change."""
    try:
        return then(path)
    except RemoteError as error:
        error.add_note(f"The change to {path} had already been committed.")
        raise
