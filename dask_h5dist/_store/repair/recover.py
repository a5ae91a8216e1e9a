"""Recovering attributes, IDs and small static variables where no master of the same version has them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import ROOT_GROUP, Manifest, PartitionId, job_of, new_id
from dask_h5dist._model.master import Master, lone_source
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.values import exact_cast, same_values
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.adding import GroupState, without
from dask_h5dist._store.metadata import IN_PARTITION, Snapshot, StoreMetadata, metadata_of, read_metadata
from dask_h5dist._store.repair.assemble import earlier_group
from dask_h5dist._store.repair.scan import Scan, unless_damaged
from dask_h5dist.errors import ArgumentError, DamagedError


class _Recovered(NamedTuple):
    metadata: StoreMetadata
    unknown: list[str]  # The variables that came later. It may describe others that had their names.


def _from_earlier(master: Master, earlier: Master | None) -> _Recovered | None:
    group, path = master.group, master.group_path
    if earlier is None:
        return None
    if not group.sets and earlier.manifest.groups.get(path) is group:
        return _Recovered(metadata_of(earlier.at(path)), [])
    before = earlier_group(earlier, path, {tag for each in group.sets for tag in each.tags})
    if before is None:
        return None
    tags = {tag for each in before.sets for tag in each.tags}
    unknown = [name for each in group.sets if tags.isdisjoint(each.tags) for name in each.variables]
    return _Recovered(metadata_of(earlier.at(path)), unknown)


def _from_partition(master: Master, found: Scan) -> _Recovered | None:
    if master.group_path != ROOT_GROUP:
        return None
    for first in (PartitionId(each, 0) for each in master.group.row_sets if each.tags):
        path = master.partition_path(first)
        header: Header = found.headers.get(path.name) or master.header(first)
        with unless_damaged():
            if stamp_of(path).get("tag") == first.tag:
                metadata = read_metadata(path, first.tag, header.schema, IN_PARTITION)
                jobs = set(map(job_of, first.set.tags))
                others = [each for each in master.group.sets if jobs.isdisjoint(map(job_of, each.tags))]
                return _Recovered(metadata, [name for each in others for name in each.variables])
    return None


def _stored_ids(
    master: Master, found: Scan, variable: Variable, known: Array
) -> Iterator[tuple[slice, Array]]:
    """The IDs in the partitions. Those that are `known` are read only if another set may contradict them."""
    for partition in master.row_partitions:
        rows, path = slice(*partition.extent[:2]), master.partition_path(partition)
        if known[rows].all() and (
            len(master.group.row_sets) == 1 or partition.number % partition.set.grid.per_slab
        ):
            continue
        header = found.headers.get(path.name)  # An append may have widened the strings since.
        stored = (header and header.schema.ids) or variable
        with suppress(DamagedError):
            source = lone_source(path, partition.tag, master.schema.dim, stored, (rows.stop - rows.start,))
            yield rows, read_source(source)


def _ids(master: Master, found: Scan, first: Array | None, given: Any, notes: list[str]) -> Array | None:
    """`first` are the IDs of the first rows."""
    variable = master.schema.ids
    if variable is None:
        return checked_ids(master, None, given)
    ids, known = np.empty(master.rows, variable.dtype), np.zeros(master.rows, bool)
    if first is not None and len(first) <= len(ids) and np.can_cast(first.dtype, ids.dtype):
        ids[: len(first)], known[: len(first)] = first, True
    for rows, values in _stored_ids(master, found, variable, known):
        is_known = known[rows]
        if not np.can_cast(values.dtype, ids.dtype) or not same_values(ids[rows][is_known], values[is_known]):
            known[:] = False  # The IDs have been replaced, and nothing shows which are the newer.
            break
        ids[rows], known[rows] = values, True
    if given is not None:
        return checked_ids(master, ids, given, known)
    if known.all():
        return ids
    # A made-up ID would pass for a real one once its row was written again.
    group = master.group_path
    remedy = "" if group else " If you have them, remove the new master and call repair(path, ids=...)."
    notes.append(
        f"The IDs of {np.count_nonzero(~known)} rows, from row {np.argmin(known)} on, are lost, so "
        f"{f'the group {group!r}' if group else 'the store'} now has none.{remedy}"
    )
    return None


def checked_ids(
    master: Master, ids: Array | None, given: Any, known: Array | slice = slice(None)
) -> Array | None:
    """The IDs that the user has given, if they agree with those that are `known`."""
    if given is None:
        return None
    if ids is None:
        raise ArgumentError(f"ids were given, but the store {master.path} had none.")
    stated = exact_cast(given, ids.dtype, "ids")
    if stated.shape != ids.shape or not same_values(stated[known], ids[known]):
        raise ArgumentError(f"ids differ from the {len(ids)} that the partitions of {master.path} had.")
    return stated


def _recover_group(
    master: Master, earlier: Master | None, found: Scan, given_ids: Any, notes: list[str]
) -> GroupState:
    group, schema, path = master.group, master.schema, master.group_path
    recovered = _from_earlier(master, earlier) or _from_partition(master, found)
    metadata, unknown = recovered or _Recovered(StoreMetadata(), [])
    ids = _ids(master, found, metadata.ids, given_ids, notes)
    small = {name: v for name, v in schema.statics.items() if name not in group.set_of}
    statics = {
        name: values
        for name, values in metadata.statics.items()
        if name in small and (values.shape, values.dtype) == (small[name].shape, small[name].dtype)
    }
    lost = [name for name in small if name not in statics]
    if recovered is None and not group.is_blank:
        cause = (
            f"Only the master described the group {path!r}" if path else "The first partition is damaged too"
        )
        notes.append(
            f"{cause}, so no attributes could be restored{f', nor the variables {lost}' * bool(lost)}."
        )
    elif lost or unknown:
        parts = [f"the attributes of {unknown}"] * bool(unknown) + [f"the variables {lost}"] * bool(lost)
        notes.append(f"Lost with the master: {' and '.join(parts)}{f' in the group {path!r}' * bool(path)}.")
    info = metadata.job_info
    if not group.token and len(group.jobs) == 1:
        group = replace(group, token=info.get("token", ""), blocks=info.get("blocks", 0))
    extra = group.extra or info.get("extra", {})
    state = GroupState(replace(group, extra=extra), replace(metadata, ids=ids, statics=statics))
    # The attributes, and the adaptors' notes, must not describe what is gone or has been replaced.
    held = ["", *schema.variables, *schema.statics, schema.dim]
    parents = {name.rsplit("/", depth)[0] for name in held for depth in range(name.count("/") + 1)}
    gone = [*lost, *(owner for owner in metadata.attrs if owner not in parents)]
    gone += [schema.dim] if schema.ids and ids is None else []
    state = without(state, gone) if gone else state
    if not unknown:
        return state
    plain = without(state, unknown)
    kept = state.group if group.extra else replace(state.group, extra=plain.group.extra)
    return GroupState(kept, replace(state.metadata, attrs=plain.metadata.attrs))


def recover_snapshot(
    master: Master, earlier: Master | None, found: Scan, ids: Any, notes: list[str]
) -> Snapshot:
    """`earlier` is an older version, if one is left."""
    states = {
        path: _recover_group(master.at(path), earlier, found, None if path else ids, notes)
        for path in master.manifest.groups
    }
    groups = {path: state.group for path, state in states.items()}
    manifest: Manifest = replace(master.manifest, groups=groups, lineage=new_id())
    return Snapshot(manifest, {path: state.metadata for path, state in states.items()})
