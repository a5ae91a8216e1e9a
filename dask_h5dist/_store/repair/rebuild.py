"""Rebuilding a lost or unreadable master from the partitions, which are only read."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._hdf5.open import H5PY_ERRORS, is_exhaustion, open_self_contained
from dask_h5dist._hdf5.records import read_stamp
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._model.arguments import some
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import Manifest, new_id
from dask_h5dist._model.master import Master, lone_source
from dask_h5dist._model.names import MASTER_SUFFIX, PRIVATE, Template
from dask_h5dist._model.values import exact_cast, same_values
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.locate import absolute, find_master, new_location
from dask_h5dist._store.master import is_edited_into_ordinary, publish_master, read_master
from dask_h5dist._store.metadata import IN_PARTITION, StoreMetadata, metadata_of, read_metadata
from dask_h5dist._store.naming import remaining_partitions
from dask_h5dist._store.repair.infer import check_order, infer_manifest
from dask_h5dist._store.repair.scan import (
    FoundPartitions,
    find_partitions,
    no_partitions_error,
    salvaged_manifest,
    scan,
)
from dask_h5dist.errors import ArgumentError, DamagedError, ExistsError, FormatError


def _locate(given: Any) -> tuple[Path, Template]:
    """The master's place. A folder may have been renamed, so its partitions are asked for the template."""
    path = absolute(given)
    if storage.is_folder(path):
        template = scan(path).template()
        return path / template.master, template
    if "{}" in path.name or path.name.endswith(MASTER_SUFFIX):
        return new_location(path)
    for header in scan(path.parent).headers.values():
        if header.template.master == path.name:
            return path, header.template
    raise no_partitions_error(path)


def _copy_of_metadata(master: Master) -> StoreMetadata | None:
    manifest = master.manifest
    if not master.count:
        return None
    path, tag = master.partition_path(0), manifest.tags[0]
    try:
        with open_self_contained(path) as file:
            stamp = read_stamp(file, path)
        if stamp.get("tag") == tag:
            return read_metadata(path, tag, manifest.schema, IN_PARTITION)
    except H5PY_ERRORS as error:
        if isinstance(error, FormatError) or is_exhaustion(error):
            raise  # The copy is not lost, so no master may be made without it.
    return None


def _length(path: Path, found: FoundPartitions, rows: int | None) -> int:
    """The store's length. Guessing it would turn a lost last partition into a shorter array."""
    first, last = found.survivors[0], found.survivors[-1]
    recorded = max(survivor.header.total or 0 for survivor in found.survivors)
    seen = max(recorded, last.stop, *(stop for _, stop in found.unreadable))
    if rows is not None:
        if rows < seen:
            raise ArgumentError(
                f"rows={rows}, but the partitions of {path} show that it had at least {seen}."
            )
        return rows
    if recorded >= last.stop:
        return seen
    if first.start == 0 and first.job == last.job:
        with suppress(DamagedError):
            copy = read_metadata(
                path.with_name(first.name), first.header.tag, first.header.schema, IN_PARTITION
            )
            later = sum(start >= last.stop for start, _ in found.unreadable)
            if copy.job_info.get("blocks") == last.block + 1 + later:
                return seen
    raise DamagedError(
        f"The last rows of {path} came from a source of unknown length, so nothing shows whether a partition "
        f"after row {seen} is lost. State the length: rows={seen} if none is."
    )


def _inferred(path: Path, template: Template, rows: int | None, notes: list[str]) -> Manifest:
    found = find_partitions(scan(path.parent), template)
    check_order(found.survivors)
    if found.unrelated:
        notes.append(
            f"Left out, as not the store's or not under their own names: {some(found.unrelated, 3)}."
        )
    if found.staged:
        notes.append(
            f"Left out, as staged by a job that is not known to have finished: {some(found.staged, 3)}. "
            "Run that job again."
        )
    return infer_manifest(found.survivors, _length(path, found, rows), found.unreadable)


def _ids(master: Master, copy: StoreMetadata | None, given: Any, notes: list[str]) -> Array | None:
    manifest, variable = master.manifest, master.schema.ids
    if variable is None:
        if given is not None:
            raise ArgumentError(f"ids were given, but the store {master.path} had none.")
        return None
    ids = np.empty(manifest.rows, variable.dtype)
    known = np.zeros(manifest.rows, bool)
    if copy and copy.ids is not None and len(copy.ids) <= len(ids):
        ids[: len(copy.ids)], known[: len(copy.ids)] = copy.ids, True
    for index, tag in enumerate(manifest.tags):
        start, stop = manifest.bounds[index : index + 2]
        with suppress(DamagedError):
            if not known[start:stop].all():
                path, dim = master.partition_path(index), manifest.schema.dim
                ids[start:stop] = read_source(lone_source(path, tag, dim, variable, (stop - start,)))
                known[start:stop] = True
    if given is not None:
        stated = exact_cast(given, variable.dtype, "ids")
        if stated.shape != ids.shape or not same_values(stated[known], ids[known]):
            raise ArgumentError(f"ids differ from the {len(ids)} that the partitions of {master.path} had.")
        return stated
    if known.all():
        return ids
    # A made-up ID would pass for a real one once its row was written again.
    notes.append(
        f"The IDs of {np.count_nonzero(~known)} rows, from row {np.argmin(known)} on, are lost, so the store "
        "now has none. If you have them, remove the new master and call repair(path, ids=...)."
    )
    return None


def _with_metadata(master: Master, given_ids: Any, notes: list[str]) -> tuple[Manifest, StoreMetadata]:
    manifest, copy = master.manifest, _copy_of_metadata(master)
    schema, ids = manifest.schema, _ids(master, copy, given_ids, notes)
    if copy is None:
        statics = f", nor the variables {list(schema.statics)}" if schema.statics else ""
        notes.append(f"The first partition is damaged too, so no attributes could be restored{statics}.")
    metadata = replace(copy or StoreMetadata(), ids=ids)
    kept = replace(schema, ids=None if ids is None else schema.ids, statics=schema.statics if copy else {})
    extra = manifest.extra or metadata.job_info.get("extra", {})
    if kept.ids is not schema.ids or len(kept.statics) < len(schema.statics):
        # The adaptors' notes would describe what is gone.
        extra, attrs = {}, {owner: a for owner, a in metadata.attrs.items() if owner != schema.dim}
        metadata = replace(metadata, attrs=attrs)
    if not manifest.token and len(manifest.jobs) == 1:
        manifest = replace(
            manifest, token=metadata.job_info.get("token", ""), blocks=metadata.job_info.get("blocks", 0)
        )
    return manifest.revised(schema=kept, extra=extra), metadata


def _has_readable_metadata(master: Master) -> bool:
    try:
        metadata_of(master)
    except DamagedError:
        return False
    return True


def _surviving_manifest(path: Path) -> Manifest | None:
    """The manifest of a damaged master, if it can still be read. It is preferred to an inferred one."""
    if not storage.is_taken(path):
        return None
    if storage.exists(path) and not disk.is_readable(path):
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


def repair_master(given: Any, rows: int | None, ids: Any) -> tuple[Path, list[str]]:
    """Rebuild the master unless it is sound. Return it, and what the user must be told."""
    master = None
    with suppress(DamagedError, FormatError):  # A newer format is refused again further on.
        master = find_master(given)
    if master and _has_readable_metadata(master):
        if rows not in (None, master.rows) or ids is not None:
            raise ExistsError(
                f"{master.path} is sound, so it is kept; to rebuild it anyway, remove it first."
            )
        return master.path, []
    path, template = (master.path, master.manifest.template) if master else _locate(given)
    notes: list[str] = []
    manifest = _surviving_manifest(path)
    if manifest is None:
        manifest = _inferred(path, template, rows, notes)
    elif rows not in (None, manifest.rows):
        raise ArgumentError(f"rows={rows}, but what is left of {path} says {manifest.rows}.")
    elif manifest.merged:
        if path.name != template.master or not remaining_partitions(path, manifest):
            raise DamagedError(f"{path} is a merged file with no partitions to rebuild it from; restore it.")
        manifest = replace(manifest, merged=None)
    manifest, metadata = _with_metadata(Master(path, manifest), ids, notes)
    if storage.is_taken(path):
        # It may have been merged in place, and then hold the only copy of some rows.
        aside = path.with_name(f".{path.name}.damaged-{new_id()}")
        with as_write_error(path):
            disk.rename(path, aside)
        notes.append(f"The damaged master is kept as {aside}.")
    return publish_master(path, manifest, metadata, None).path, notes
