"""Rebuilding a lost or damaged master. The contents of the partitions are only read."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from dask_h5dist._hdf5.index import FileIndex, read_index
from dask_h5dist._hdf5.open import open_self_contained
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._model.manifest import ROOT_GROUP, Manifest, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import MASTER_SUFFIX, PRIVATE, Template
from dask_h5dist._model.urls import is_url
from dask_h5dist._read.verify import check_structures
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.locate import absolute, find_master, new_location
from dask_h5dist._store.master import is_edited_into_ordinary, publish_master, read_master, revision_of
from dask_h5dist._store.metadata import Snapshot
from dask_h5dist._store.naming import remaining_partitions
from dask_h5dist._store.repair.assemble import assemble_manifest
from dask_h5dist._store.repair.copies import (
    Copies,
    checked_manifest,
    describe,
    note_unlisted,
    read_copies,
    readable_metadata,
    with_remaining_versions,
)
from dask_h5dist._store.repair.recover import checked_ids, recover_snapshot
from dask_h5dist._store.repair.scan import Scan, no_partitions_error, salvaged_manifest, scan, unless_damaged
from dask_h5dist.errors import ArgumentError, DamagedError, ExistsError, FormatError


class _Origin(NamedTuple):
    """What the new master is made from."""

    manifest: Manifest
    source: Master | None = None  # A master of the same version whose metadata can be read.
    earlier: Master | None = None  # Failing that, one of an older version.


def _locate(given: Any) -> tuple[Path, Template, Scan]:
    """The master's place. A folder may have been renamed, so its partitions are asked for the template."""
    path = absolute(given)
    if storage.is_folder(path):
        found = scan(path)
        return path / found.template().master, found.template(), found
    found = scan(path.parent)
    if "{}" in path.name or path.name.endswith(MASTER_SUFFIX):
        return *new_location(path), found
    for header in found.headers.values():
        if header.template.master == path.name:
            return path, header.template, found
    raise no_partitions_error(path)


def _has_sound_structures(master: Master) -> bool:
    with unless_damaged(), storage.open_blob(master.own_file) as blob:
        if index := read_index(blob, master.own_file):
            check_structures(blob, index)
        return True
    return False


@fetching
def _surviving_manifest(path: Path) -> Manifest | None:
    """The manifest of a damaged master, if it can still be read."""
    if not storage.is_taken(path):
        return None
    if storage.exists(path) and not storage.is_readable(path):
        raise DamagedError(f"{path} cannot be read: permission denied. It may be sound; ask for access.")
    try:
        master = read_master(path)
    except DamagedError:
        return salvaged_manifest(path)
    if master is not None:
        return master.manifest
    with open_self_contained(path) as file:
        is_ours = file.id.links.exists(PRIVATE.encode())
    if is_edited_into_ordinary(path):
        raise ExistsError(
            f"{path} was changed or copied by another tool, and is an ordinary HDF5 file now. To rebuild "
            "the master from the partitions, move it away and repair again."
        )
    if not is_ours:
        raise ExistsError(f"{path} is an HDF5 file but no master; move it away, and repair again.")
    return salvaged_manifest(path)


def _from_damaged(path: Path, manifest: Manifest, master: Master | None, copies: Copies) -> _Origin:
    """`master` is the damaged one, if it still opens."""
    copy = copies.sound.get(manifest.version)
    source = master if master and readable_metadata(master) else copy
    if manifest.merged:
        if path.name != manifest.template.master or not remaining_partitions(path, manifest):
            raise DamagedError(f"{path} is a merged file with no partitions to rebuild it from; restore it.")
        manifest = replace(manifest, merged=None)
    elif copy and master is None and not manifest.merging:
        manifest = copy.manifest  # The salvaged text may be that of an earlier revision.
    earlier = next((copies.sound[v] for v in manifest.versions[1:] if v in copies.sound), None)
    return _Origin(manifest, source, earlier)


def _from_folder(
    found: Scan, template: Template, copies: Copies, rows: int | None, ids: Any, notes: list[str]
) -> _Origin:
    copy = copies.newest()
    # The user may know of more than the copy does.
    is_short = copy and ((rows or 0) > copy.rows or (ids is not None and copy.schema.ids is None))
    if copy and not is_short and (manifest := checked_manifest(copy, copies, found, notes)):
        return _Origin(manifest, copy)
    return _Origin(assemble_manifest(found, template, rows, copy, notes), earlier=copy)


def _snapshot(path: Path, origin: _Origin, found: Scan, ids: Any, notes: list[str]) -> Snapshot:
    master = Master(path, origin.manifest)
    if origin.source and (metadata := readable_metadata(origin.source)):
        checked_ids(master, metadata[ROOT_GROUP].ids, ids)
        return Snapshot(origin.manifest, metadata)
    if origin.earlier:
        notes.append(
            f"The newest copy of the master is out of date: it is {describe(origin.earlier)}. The store now "
            "has the partitions that are there; later changes to attributes, tags and small variables are "
            "lost, and so are later rows of which no partition is left."
        )
    return recover_snapshot(master, origin.earlier, found, ids, notes)


def _keep_aside(path: Path, notes: list[str]) -> None:
    """It may have been merged in place, and then hold the only copy of some rows."""
    aside = path.with_name(f".{path.name}.damaged-{new_id()}")
    with as_write_error(path):
        if is_url(path):
            storage.copy(path, aside)
        elif not disk.link(path, aside):
            disk.rename(path, aside)
    notes.append(f"The damaged master is kept as {aside}.")


def _base(path: Path, source: Master | None, manifest: Manifest, notes: list[str]) -> Master:
    """Stands for the file that is to be replaced, if any, and holds what other tools had added to it."""
    if source and not source.is_pristine and not _has_sound_structures(source):
        notes.append("What other tools had added to the master cannot be read safely, and is left out.")
        source = None
    base = replace(source, path=source.own_file) if source else Master(path, manifest, index=FileIndex())
    return replace(base, manifest=replace(base.manifest, revision=cast("str", revision_of(path))))


def repair_master(given: Any, rows: int | None, ids: Any) -> tuple[Path, list[str]]:
    """Rebuild the master unless it is sound. Return it, and what the user must be told."""
    master = None
    with suppress(DamagedError, FormatError):  # A newer format is refused again further on.
        master = find_master(given)
    if master and _has_sound_structures(master) and readable_metadata(master):
        if rows not in (None, master.rows) or ids is not None:
            raise ExistsError(
                f"{master.path} is sound, so it is kept; to rebuild it anyway, remove it first."
            )
        return master.path, []
    if master:
        path, template, found = master.path, master.manifest.template, scan(master.path.parent)
    else:
        path, template, found = _locate(given)
    notes: list[str] = []
    surviving, copies = _surviving_manifest(path), read_copies(found, path, template)
    if surviving:
        origin = _from_damaged(path, surviving, master, copies)
    else:
        origin = _from_folder(found, template, copies, rows, ids, notes)
    if rows not in (None, length := origin.manifest.groups[ROOT_GROUP].rows):
        raise ArgumentError(f"rows={rows}, but what is left of {path} says {length}.")
    snapshot = _snapshot(path, origin, found, ids, notes)
    manifest = with_remaining_versions(snapshot.manifest, copies, found, notes).revised()
    note_unlisted(manifest, copies, found, notes)
    if storage.is_taken(path):
        _keep_aside(path, notes)
    base = _base(path, origin.source, manifest, notes)
    finalize_commit(publish_master(path, replace(snapshot, manifest=manifest), base))
    return path, notes
