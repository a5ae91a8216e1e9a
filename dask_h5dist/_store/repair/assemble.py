"""Assembling a manifest from the partitions, where no copy of the master is current."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import permutations
from pathlib import Path

from dask_h5dist._model.arguments import some
from dask_h5dist._model.manifest import (
    ROOT_GROUP,
    Group,
    HistoryEntry,
    Manifest,
    VariableSet,
    new_id,
    with_group,
)
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist._model.schema import Schema
from dask_h5dist._store.commit import history_entry, history_of
from dask_h5dist._store.metadata import IN_PARTITION, read_metadata
from dask_h5dist._store.repair.infer import Remains
from dask_h5dist._store.repair.scan import Scan, find_partitions
from dask_h5dist.errors import ArgumentError, DamagedError


def _has_all_blocks(path: Path, remains: Remains) -> bool:
    """Whether the first partition shows that the last block of its job is there."""
    first, last = remains.survivors[0], remains.slabs[-1]
    if first.start or first.job != last.job:
        return False
    with suppress(DamagedError):
        copy = read_metadata(path.with_name(first.name), first.header.tag, first.header.schema, IN_PARTITION)
        later = sum(start >= last.stop for start, _ in remains.unreadable)
        return copy.job_info.get("blocks") == remains.last_slab_number + 1 + later
    return False


def _length(path: Path, sets: Sequence[Remains], rows: int | None, notes: list[str]) -> int:
    """The length that some sets share. Guessing it would turn a lost last partition into a shorter array."""
    seen, group = max(each.seen_rows for each in sets), sets[0].header.group
    if rows is not None:
        if rows < seen:
            raise ArgumentError(
                f"rows={rows}, but the partitions of {path} show that it had at least {seen}."
            )
        return rows
    recorded, last = max(each.recorded_rows for each in sets), max(each.slabs[-1].stop for each in sets)
    if recorded >= last or any(_has_all_blocks(path, each) for each in sets):
        return seen
    doubt = (
        f"The last rows of {f'the group {group!r} in ' if group else ''}{path} came from a source of unknown "
        f"length, so nothing shows whether a partition after row {seen} is lost."
    )
    if not group:
        raise DamagedError(f"{doubt} State the length: rows={seen} if none is.")
    notes.append(doubt)
    return seen


def earlier_group(earlier: Master | None, path: str, tags: set[str]) -> Group | None:
    """A group of an earlier version, if it shares one of these partitions, and so has not been replaced."""
    group = earlier.manifest.groups.get(path) if earlier else None
    return group if group and any(not tags.isdisjoint(each.tags) for each in group.sets) else None


def _held_variables(sets: Sequence[Remains], before: Group | None) -> dict[int, list[str]]:
    """By set. A partition keeps a variable that was deleted or replaced for as long as it has others."""
    held = {}
    for each in sets:
        same = [old for old in (before.sets if before else []) if not each.tags.isdisjoint(old.tags)]
        held[each.number] = [n for n in each.variables if all(n in old.variables for old in same)]
    for one, other in permutations(sets, 2):
        # Had the smaller set come first, nothing of it would be left.
        if set(held[other.number]) < set(held[one.number]):
            held[one.number] = [name for name in held[one.number] if name not in held[other.number]]
    for one, other in permutations(sets, 2):
        if both := [name for name in held[one.number] if name in held[other.number]]:
            raise DamagedError(
                f"{one.survivors[0].name} and {other.survivors[0].name} both hold {both}, and nothing shows "
                "which replaced the other. Restore the master or its hidden copies, or move the partitions "
                "of the older set away and repair again."
            )
    return held


def _schema(
    sets: Sequence[Remains], made: Sequence[VariableSet], lead: Schema, before: Group | None
) -> Schema:
    variables, statics, ids = {}, dict((before.schema if before else lead).statics), lead.ids
    for remains, each in zip(sets, made, strict=True):
        schema = remains.header.schema
        for name in each.variables:
            variable = schema.variables[name]
            statics.pop(name, None)
            if each.dim == lead.dim:
                variables[name], ids = variable, ids or schema.ids
            else:
                shape, dims = (each.grid.bounds[-1], *variable.shape), (each.dim, *variable.dims)
                statics[name] = replace(variable, shape=shape, dims=dims)
    order = [name for name in (before.schema if before else lead).statics if name in statics]
    statics = {name: statics[name] for name in (*order, *statics)}
    return replace(lead, variables=variables, statics=statics, ids=ids)


def _row_dim(sets: Sequence[Remains]) -> str:
    """Only the headers of the rows tell of IDs and static variables. Otherwise the rows come first."""
    schemas = [each.header.schema for each in sets]
    return next((schema for schema in schemas if schema.ids or schema.statics), schemas[0]).dim


def _with_history(manifest: Manifest, earlier: Master) -> Manifest:
    older: list[HistoryEntry] = [{**entry, "superseded": True} for entry in history_of(earlier)]
    history, old = manifest.history + older, earlier.manifest
    return replace(manifest, history=history, version_tags=old.version_tags, keep=old.keep)


def assemble_manifest(
    found: Scan, template: Template, rows: int | None, earlier: Master | None, notes: list[str]
) -> Manifest:
    """It is sealed, so that cells without a survivor count as damaged. `earlier` is an older version."""
    path, partitions = found.folder / template.master, find_partitions(found, template)
    by_group: dict[str, list[Remains]] = {}
    for number, survivors in sorted(partitions.survivors.items()):
        ordered = sorted(survivors, key=lambda each: each.start)
        remains = Remains(number, ordered, partitions.unreadable.get(number, {}))
        by_group.setdefault(remains.header.group, []).append(remains)
    every = [each for survivors in partitions.survivors.values() for each in survivors]
    # A file whose HDF5 structures are damaged can still be read through its index.
    indexed = {name: found.identities.get(name) for name in found.unreadable}
    known = {name: each.tag for name, each in indexed.items() if each and each.store == partitions.store}
    taken = {*found.hidden(template), *(each.header.tag for each in every)}
    groups: dict[str, Group] = {}
    for group, sets in sorted(by_group.items()):
        before = earlier_group(earlier, group, {tag for each in sets for tag in each.tags})
        dim, held = before.schema.dim if before else _row_dim(sets), _held_variables(sets, before)
        row_sets = [each for each in sets if each.header.schema.dim == dim]
        length = _length(path, row_sets, None if group else rows, notes) if row_sets else 0
        made = [
            replace(
                each.variable_set(length if each in row_sets else each.seen_rows, known, taken),
                variables=held[each.number],
            )
            for each in sets
            if held[each.number]
        ]
        lead = before.schema if before and not row_sets else row_sets[0].header.schema
        schema = _schema([each for each in sets if held[each.number]], made, lead, before)
        jobs = list(dict.fromkeys(job for each in sets for job in each.jobs))
        groups = with_group(groups, group, Group(schema=schema, rows=length, sets=made, jobs=jobs))
    if earlier and earlier.manifest.store == partitions.store:
        for group, old in earlier.manifest.groups.items():
            if not old.sets and group not in by_group:
                groups = with_group(groups, group, old)
    if rows is not None and ROOT_GROUP not in by_group:
        raise ArgumentError(f"rows={rows} is the length of the root of {path}, which has no partition.")
    if lost := [
        n for s, own in partitions.unreadable.items() if s not in partitions.survivors for n in own.values()
    ]:
        notes.append(f"Left out, as no partition of their variables can be read: {some(lost, 3)}.")
    if not all(each.header.alone for each in every):
        notes.append(
            "The store had several sets of variables or groups, and only its master listed them all. One "
            "whose partitions are all lost, or that had none, is missing now, and a deleted variable may be "
            "back."
        )
    version = new_id()
    manifest = Manifest(
        store=partitions.store,
        template=template,
        groups=dict(sorted(groups.items())),
        sealed=True,
        lineage=new_id(),
        version=version,
        history=[history_entry(version, "repair")],
        unnamed={each.header.tag: each.name for each in every if template.tag_in(each.name)},
    )
    return _with_history(manifest, earlier) if earlier else manifest
