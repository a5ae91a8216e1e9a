"""The change that a staged job makes, once its partitions have been written."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from dask_h5dist._io import storage
from dask_h5dist._model.arguments import some
from dask_h5dist._model.attributes import MEANING, meaning_difference
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.grid import boxes_per_slab
from dask_h5dist._model.manifest import Group, blank_group, make_tag
from dask_h5dist._model.master import lone_source
from dask_h5dist._model.plan import Plan, appended_set, free_numbers, numbered, variable_sets
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.adding import Addition, GroupState, with_added, with_free_dims
from dask_h5dist._store.changes import with_state, without_groups
from dask_h5dist._store.commit import Change
from dask_h5dist._store.master import conflict_error
from dask_h5dist._store.metadata import Snapshot, StoreMetadata, empty_store
from dask_h5dist._store.plans import plan_metadata
from dask_h5dist.errors import ArgumentError, ConflictError


def _with_lengths(plan: Plan, counts: Mapping[int, int]) -> Plan:
    """`counts` has the rows of each block whose length the plan lacks."""
    sets = []
    for first, set_plan in numbered(plan.sets):
        lengths, per_slab = list(set_plan.lengths), boxes_per_slab(set_plan.splits)
        for slab in (slab for slab, rows in enumerate(set_plan.lengths) if rows is None):
            found = {counts[first + slab * per_slab + box] for box in range(per_slab)}
            if len(found) > 1:
                raise ArgumentError(
                    f"The blocks of {set_plan.variables} differ in their rows: {sorted(found)}."
                )
            lengths[slab] = found.pop()
        sets.append(replace(set_plan, lengths=lengths))
    totals = {sum(each.known or ()) for each in sets if each.dim == plan.schema.dim}
    if len(totals) > 1:
        raise ArgumentError(
            f"The lengths differ: {sorted(totals)}; expected the same number of rows in each."
        )
    return replace(plan, sets=sets)


def _gather_ids(master: Path, plan: Plan, ids: Array | None) -> Array | None:
    variable, rows = plan.schema.ids, sum(filter(None, plan.lengths))
    if variable is None or not plan.schema.variables:
        return ids
    if ids is None:  # The IDs were lazy, so only the partitions have them.
        parts, per_slab = [np.empty(0, variable.dtype)], boxes_per_slab(plan.sets[0].splits)
        for slab, length in enumerate(plan.lengths):
            path, tag = master.with_name(plan.file_name(slab * per_slab)), make_tag(plan.job, slab * per_slab)
            if length:
                parts.append(read_source(lone_source(path, tag, plan.schema.dim, variable, (length,))))
        return np.concatenate(parts, dtype=variable.dtype)
    if len(ids) != rows:
        raise ArgumentError(f"ids has {len(ids)} items; the source has {rows} rows.")
    return ids


def _rows(plan: Plan, metadata: StoreMetadata) -> int:
    return sum(filter(None, plan.lengths)) if metadata.ids is None else len(metadata.ids)


def _replaced(snapshot: Snapshot, plan: Plan, metadata: StoreMetadata) -> GroupState:
    others = {path: group for path, group in snapshot.manifest.groups.items() if path != plan.group}
    sets = variable_sets(plan.job, plan.sets, plan.schema, plan.template, free_numbers(others, plan.group))
    rows = _rows(plan, metadata)
    return GroupState(
        Group(schema=plan.schema, rows=rows, sets=sets, blocks=len(plan.lengths), extra=plan.extra), metadata
    )


def _appended(path: Path, state: GroupState, plan: Plan, metadata: StoreMetadata) -> GroupState:
    group, kept = state
    sets = {each.id: each for each in group.sets}
    for first, set_plan in numbered(plan.sets):
        old = group.set_of[set_plan.variables[0]]
        sets[old.id] = appended_set(old, plan.job, first, set_plan, plan.template)
    attrs = {owner: dict(own) for owner, own in kept.attrs.items()}
    for owner, own in metadata.attrs.items():
        if meaning_difference(attrs.setdefault(owner, {}), own, optional=MEANING):
            raise conflict_error(path)
        given = own if plan.given_attrs is None else plan.given_attrs.get(owner, ())
        attrs[owner] |= {key: own[key] for key in given}
    ids = None
    if plan.schema.ids and kept.ids is not None and metadata.ids is not None:
        ids = np.concatenate([kept.ids, metadata.ids], dtype=plan.schema.ids.dtype)
    rows = group.rows + _rows(plan, metadata)
    # A new group may have taken a name that we made up.
    schema = replace(plan.schema, dim=group.schema.dim, flags=group.schema.flags)
    group = replace(group, schema=schema, rows=rows, sets=list(sets.values()), blocks=0)
    return GroupState(group, StoreMetadata(attrs, ids, kept.statics))


def _added(
    path: Path, snapshot: Snapshot, state: GroupState, plan: Plan, metadata: StoreMetadata
) -> GroupState:
    new = Addition(plan.schema, plan.sets, metadata, plan.extra, _rows(plan, metadata))
    new = with_free_dims(state.group.schema, new)
    try:
        group, merged = with_added(state, new, path)
    except ArgumentError as error:
        if plan.base != (snapshot.manifest.version or None):
            raise ConflictError(f"Another writer changed the store while this job ran. {error}") from error
        raise
    numbers = free_numbers({**snapshot.manifest.groups, plan.group: group}, plan.group)
    sets = variable_sets(plan.job, new.sets, plan.schema, plan.template, numbers)
    return GroupState(replace(group, sets=group.sets + sets), merged)


def _files(plan: Plan) -> dict[str, str]:
    """By tag."""
    blocks = [first + block for first, each in numbered(plan.sets) for block in each.filled_blocks]
    return {make_tag(plan.job, block): plan.file_name(block) for block in blocks}


def require_written(path: Path, plan: Plan) -> None:
    if lost := set(_files(plan).values()).difference(storage.list_folder(path.parent)):
        raise ConflictError(f"{path.with_name(min(lost))} is gone; finish the job with mode='resume'.")


def job_change(path: Path, plan_path: Path, plan: Plan, counts: Mapping[int, int]) -> Change:
    """It holds all that it needs of the plan, whose file may then go."""
    plan = _with_lengths(plan, counts)
    require_written(path, plan)
    return planned_change(path, plan_path, plan)


def planned_change(path: Path, plan_path: Path, plan: Plan) -> Change:
    """The same for a job whose lengths are known. It need not have written anything yet."""
    files, metadata = _files(plan), plan_metadata(plan_path, plan)
    metadata = replace(metadata, ids=_gather_ids(path, plan, metadata.ids))

    def change(newest: Snapshot | None) -> Snapshot:
        if not plan.applies_to(newest):
            raise conflict_error(path)
        snapshot = empty_store(plan.store, plan.template) if newest is None or plan.replaces_store else newest
        snapshot = without_groups(
            snapshot, [own for own in snapshot.manifest.groups if plan.replaces(own) and own != plan.group]
        )
        old = GroupState(blank_group(), StoreMetadata())
        if plan.action != "replace" and plan.group in snapshot.manifest.groups:
            old = GroupState(snapshot.manifest.groups[plan.group], snapshot.metadata[plan.group])
        if plan.action == "replace":
            group, own = _replaced(snapshot, plan, metadata)
        elif plan.action == "append":
            group, own = _appended(path, old, plan, metadata)
        else:
            group, own = _added(path, snapshot, old, plan, metadata)
        group = replace(group, jobs=[*old.group.jobs, plan.job], token=plan.token)
        changed = with_state(snapshot, plan.group, GroupState(group, own))
        return replace(
            changed, manifest=replace(changed.manifest, unnamed={**changed.manifest.unnamed, **files})
        )

    return change


def job_message(plan: Plan) -> str:
    """What the history says of a job."""
    verbs = {
        "replace": "overwrite" if plan.mode == "w" and plan.base else "create",
        "append": "append",
        "add": "add",
    }
    names = f" {some([*plan.schema.variables, *plan.schema.statics], 5)}" if plan.action == "add" else ""
    return f"{verbs[plan.action]}{names}" + (f" in {plan.group}" if plan.group else "")
