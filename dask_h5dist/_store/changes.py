"""The changes that write no partition: to attributes, and the removal of variables and groups."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from dask_h5dist._hdf5.netcdf import TIME_ATTRS
from dask_h5dist._model.attributes import ROOT, meaning_difference
from dask_h5dist._model.compatibility import differing_static, times_of
from dask_h5dist._model.design import fit_groups
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import Group, with_group
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import is_within
from dask_h5dist._model.values import same_values
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.adding import GroupState, without, without_references
from dask_h5dist._store.commit import Change
from dask_h5dist._store.master import conflict_error
from dask_h5dist._store.metadata import Snapshot, StoreMetadata, metadata_of, read_all_attrs
from dask_h5dist.errors import ArgumentError, UnknownNameError


def with_state(snapshot: Snapshot, path: str, state: GroupState) -> Snapshot:
    """A snapshot with one group put in, or replaced."""
    groups = fit_groups(with_group(snapshot.manifest.groups, path, state.group))
    others = {own: snapshot.metadata.get(own) or StoreMetadata() for own in groups if own != path}
    return Snapshot(replace(snapshot.manifest, groups=groups), {**others, path: state.metadata})


def without_groups(snapshot: Snapshot, paths: Collection[str]) -> Snapshot:
    groups = {path: group for path, group in snapshot.manifest.groups.items() if path not in paths}
    return Snapshot(
        replace(snapshot.manifest, groups=groups), {path: snapshot.metadata[path] for path in groups}
    )


def same_group(master: Master, snapshot: Snapshot | None) -> tuple[Snapshot, GroupState]:
    """A group as a later snapshot has it. Raises `ConflictError` if it has been replaced or removed."""
    group = snapshot.manifest.groups.get(master.group_path) if snapshot else None
    if snapshot is None or group is None or snapshot.manifest.store != master.manifest.store:
        raise conflict_error(master.path)
    if master.group.jobs and group.jobs[:1] != master.group.jobs[:1]:
        raise conflict_error(master.path)
    return snapshot, GroupState(group, snapshot.metadata[master.group_path])


def _names_within(master: Master, name: str) -> list[str]:
    arrays = master.schema.arrays
    if names := [own for own in arrays if is_within(own, name)]:
        return names
    groups = [path for path in master.manifest.groups if path]
    held = f"{list(arrays)}, or of the groups {groups}" if groups else list(arrays)
    raise UnknownNameError(
        f"{master.path} has no variable {master.full_name(name)!r}; expected one of {held}."
    )


def _unless_replaced(master: Master, names: Collection[str]) -> Callable[[GroupState], None]:
    """A check that raises `ConflictError` if the group has since replaced one of these variables."""
    sets = {name: master.group.set_of[name].id for name in names if name in master.group.set_of}
    small = [name for name in names if name in master.schema.statics and name not in sets]
    values = {name: read_source(master.source(name)) for name in small}

    def check(state: GroupState) -> None:
        set_of, statics = state.group.set_of, state.metadata.statics
        same_sets = all(name in set_of and set_of[name].id == own for name, own in sets.items())
        same_types = all(name in statics and statics[name].dtype == own.dtype for name, own in values.items())
        if not (same_sets and same_types) or differing_static(statics, values):
            raise conflict_error(master.path)

    return check


def _refuse_time_attrs(master: Master, owner: str, keys: Collection[str]) -> None:
    variable = master.schema.arrays.get(owner)
    has_calendar = times_of(master.extra, owner)
    if variable and (variable.dtype.kind in "mM" or has_calendar) and (ours := set(keys) & set(TIME_ATTRS)):
        raise ArgumentError(
            f"{owner!r} holds times, and its attribute {min(ours)!r} tells other tools how they are stored. "
            "To change the times, replace the variable with store(..., mode='a')."
        )


def updating_attrs(master: Master, owner: str, attrs: Mapping[str, Any], drop: Collection[str]) -> Change:
    """`attrs` must be encoded already."""
    check = _unless_replaced(master, _names_within(master, owner) if owner != ROOT else ())
    _refuse_time_attrs(master, owner, [*attrs, *drop])

    def change(newest: Snapshot | None) -> Snapshot:
        snapshot, (group, metadata) = same_group(master, newest)
        check(GroupState(group, metadata))
        if owner != ROOT and not any(is_within(name, owner) for name in group.schema.arrays):
            raise conflict_error(master.path)
        own = {key: value for key, value in metadata.attrs.get(owner, {}).items() if key not in drop}
        updated = replace(metadata, attrs={**metadata.attrs, owner: {**own, **attrs}})
        return with_state(snapshot, master.group_path, GroupState(group, updated))

    return change


def assigning(master: Master, name: str, key: Any, values: Array, *, is_shared: bool) -> Change:
    """Write to a region of an array that lies in the master: a static variable, or the IDs.

    If it `is_shared`, as by regions, others may change its values meanwhile, but not what these mean.
    """
    variable, shape = master.array(name), master.shape_of(name)
    attrs, check = read_all_attrs(master).get(name, {}), _unless_replaced(master, [] if is_shared else [name])

    def change(newest: Snapshot | None) -> Snapshot:
        snapshot, (group, metadata) = same_group(master, newest)
        check(GroupState(group, metadata))
        is_ids, found = name == master.schema.dim, group.schema.arrays.get(name)
        array = metadata.ids if is_ids else metadata.statics.get(name)
        if found is None or array is None or meaning_difference(attrs, metadata.attrs.get(name, {})):
            raise conflict_error(master.path)
        if (found.dtype, found.dims, array.shape) != (variable.dtype, variable.dims, shape):
            raise conflict_error(master.path)
        array = array.copy()
        array[(*key, ...)] = values
        updated = (
            replace(metadata, ids=array)
            if is_ids
            else replace(metadata, statics={**metadata.statics, name: array})
        )
        return with_state(snapshot, master.group_path, GroupState(group, updated))

    return change


def emptying(master: Master) -> Change:
    """Remove all arrays of a group, so that they can be written again from this very version."""

    def contents(group: Group) -> object:
        return group.jobs, [(each.variables, each.tags) for each in group.sets]

    before = metadata_of(master)

    def change(newest: Snapshot | None) -> Snapshot:
        snapshot, state = same_group(master, newest)
        now = state.metadata
        same_ids = before.ids is None or (now.ids is not None and same_values(now.ids, before.ids))
        same_attrs = repr(now.attrs) == repr(before.attrs)
        is_same = contents(state.group) == contents(master.group) and same_ids and same_attrs
        if not is_same or differing_static(now.statics, before.statics):
            raise conflict_error(master.path)
        rest = without(state, {*master.schema.arrays, *now.attrs})
        return with_state(snapshot, master.group_path, rest._replace(group=replace(rest.group, extra={})))

    return change


def deleting(master: Master, name: str) -> Change:
    """Remove a variable or all below a name, or with an empty name the group itself."""
    names = _names_within(master, name) if name else []
    check = _unless_replaced(master, names)

    def change(newest: Snapshot | None) -> Snapshot:
        snapshot, state = same_group(master, newest)
        if not name:
            return without_groups(
                snapshot, [p for p in snapshot.manifest.groups if is_within(p, master.group_path)]
            )
        check(state)
        owners = [owner for owner in state.metadata.attrs if is_within(owner, name)]
        rest = without_references(without(state, {*names, *owners}), names)
        return with_state(snapshot, master.group_path, rest)

    return change
