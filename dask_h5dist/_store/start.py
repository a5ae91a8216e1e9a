"""Starting a write: checking it against what is at the path, and recording it there."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask_h5dist._io import storage
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.visit import not_remembering, remembering
from dask_h5dist._model.attributes import attr_label, relabelling
from dask_h5dist._model.compatibility import Description, appended_schema, differing_static, mismatch
from dask_h5dist._model.design import fit_groups
from dask_h5dist._model.manifest import (
    ROOT_GROUP,
    Group,
    Manifest,
    blank_group,
    check_partition_count,
    new_id,
    with_group,
)
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist._model.plan import Plan, SetPlan, appended_set, free_numbers, numbered, variable_sets
from dask_h5dist._model.urls import is_url
from dask_h5dist._model.values import exact_cast
from dask_h5dist._model.warn import warn
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.adding import Addition, GroupState, with_added, with_free_dims
from dask_h5dist._store.commit import history_entry
from dask_h5dist._store.external_edits import check_additions_can_move
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.job import Job, Request, in_place, staged
from dask_h5dist._store.locate import destination, group_in
from dask_h5dist._store.master import (
    conflict_error,
    publish_master,
    refuse_borrowed,
    refuse_merging,
    revision_of,
)
from dask_h5dist._store.metadata import Snapshot, StoreMetadata, metadata_of
from dask_h5dist._store.naming import check_names_free, lost_master_error, own_files
from dask_h5dist._store.plans import discard_stale, write_plan
from dask_h5dist._store.resume import describe, find_interrupted_job, resume
from dask_h5dist._store.transaction import Transaction, job_id
from dask_h5dist._store.versions import make_room, require_sealed, require_versions
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError, ExistsError

MODES = ("w-", "w", "a", "resume", "append")
_RETRIES = 10


def start_job(
    given: Any, mode: str, request: Request, *, tidy: bool = True, transaction: Transaction | None = None
) -> Job:
    """Check a request against what is at the path, and record the job there.

    Without `tidy` the staged files of dead jobs, and old versions, are left alone. A job in a `transaction`
    is given its draft in place of a path.
    """
    if mode not in MODES:
        raise ArgumentError(f"mode={mode!r}; expected one of {MODES}.")
    if transaction and mode == "resume":
        raise ArgumentError("A transaction cannot resume a job; call store() outside it.")
    check_partition_count(sum(each.blocks for each in request.sets))
    start = partial(_start, given, mode, request, tidy=tidy, transaction=transaction)
    for _ in range(_RETRIES):
        with suppress(_StoreChanged):
            return start()
    return start()


class _StoreChanged(ConflictError):
    """Another writer committed while a job was being checked.

    Nothing is written yet, so it can start over.
    """


@remembering()
def _start(given: Any, mode: str, request: Request, **options: Any) -> Job:
    path, template, root = destination(given)
    # Where there is no store, one look at the folder does for all checks.
    with nullcontext() if root is None else not_remembering():
        return _start_at(path, template, root, mode, request, **options)


def _start_at(
    path: Path,
    template: Template,
    root: Master | None,
    mode: str,
    request: Request,
    *,
    tidy: bool,
    transaction: Transaction | None,
) -> Job:
    old = group_in(root, request.group)
    if old and not transaction and (job := find_interrupted_job(old, mode, request)):
        return job
    if old and mode == "w-":
        raise ExistsError(
            f"{f'The group {request.group!r}' if request.group else 'A store'} is already at {path}; choose "
            "another path, or write to it with store() and mode='w', 'a', 'resume' or 'append'."
        )
    if root:
        refuse_merging(root)
    if tidy:
        remove_abandoned(path.parent)
    if root and not transaction:
        root = finalize_commit(root)
    if mode == "resume" and (job := resume(path, root, request)):
        return job
    plan = Plan(
        job=job_id(transaction.token) if transaction else new_id(),
        store=new_id(),
        template=template,
        group=request.group,
        action="add" if mode == "a" else "replace",
        schema=request.schema,
        sets=request.sets,
        base=root.manifest.version if root else None,
        start=0,
        token=request.token,
        extra=request.extra,
        mode=mode,
        template_jobs=request.template_jobs,
    )
    try:
        plan, metadata = _checked(root, plan, request) if root else (plan, request.metadata)
        own = _check_names(path, root, plan, transaction.base if transaction else None)
    except (DamagedError, ExistsError) as error:
        if root is None or transaction or revision_of(path) == root.revision:
            raise
        raise _StoreChanged(*conflict_error(path).args) from error
    plan = replace(plan, builds_on=plan.foundation(root))
    storage.make_folder(path.parent)
    if transaction:
        transaction.make_room(request.in_use)
    elif tidy:
        discard_stale(path, superseded=lambda other: other.group == plan.group)
        if root and not root.manifest.merged:
            make_room(root, request.in_use)
    # Even the first append is all or nothing, so that the same call can be repeated after a crash.
    is_first = root is None and not own and not plan.group and mode not in ("append", "a")
    if is_first and request.known is not None:
        return in_place(_publish_first_master(path, plan, request), request)
    return staged(path, root, write_plan(path, plan, metadata), plan, metadata.ids)


def _checked(root: Master, plan: Plan, request: Request) -> tuple[Plan, StoreMetadata]:
    """The plan and metadata of a job that changes a store. Raises unless the two fit."""
    if plan.replaces_store:
        _refuse_replacing(root)
        return plan, request.metadata
    old, manifest = group_in(root, plan.group), root.manifest
    if plan.mode == "append" and (manifest.merged or manifest.is_skerch):
        kind = "a merged file" if manifest.merged else "a dataset of skerch's"
        raise ArgumentError(
            f"{root.path} is {kind}, which cannot grow; `h5dist convert` makes a store of it."
        )
    require_versions(root, "add to")
    if plan.group == ROOT_GROUP:
        require_sealed(root)
    check_additions_can_move(root)
    plan, metadata, schema = replace(plan, store=manifest.store), request.metadata, request.schema
    if old and plan.mode == "append" and old.group.has_rows:
        plan, metadata = _checked_append(old, plan, request)
        schema = plan.schema
    elif plan.mode == "a" or (old and plan.mode == "append"):
        state = GroupState(old.group, metadata_of(old)) if old else GroupState(blank_group(), StoreMetadata())
        new = Addition(request.schema, request.sets, metadata, request.extra, request.rows)
        new = with_free_dims(state.group.schema, new)
        schema = with_added(state, new, root.path).group.schema
        given = replace(new.schema, compression=schema.compression)
        plan = replace(plan, action="add", schema=given, sets=new.sets, parent="".join(state.group.jobs[:1]))
    groups = {path: group for path, group in manifest.groups.items() if not plan.replaces(path)}
    fit_groups(with_group(groups, plan.group, Group(schema=schema, extra=plan.extra)))
    check_partition_count(
        plan.blocks + sum(len(each.tags) for group in groups.values() for each in group.sets)
    )
    return plan, metadata


def _refuse_replacing(old: Master) -> None:
    if old.manifest.merged and old.path.name != old.manifest.template.master:
        raise ExistsError(
            f"{old.path} is a merged file, and a store is a folder or template; remove the file, or choose "
            "another path."
        )
    refuse_borrowed(old)


def _check_names(path: Path, root: Master | None, plan: Plan, base: Master | None) -> list[str]:
    """Refuse a job whose partitions would meet other files. Return the files that the store may replace.

    In a transaction, these include the files of the version that is its `base`.
    """
    own = own_files(root, path, plan.template) + (own_files(base, path, plan.template) if base else [])
    if own and root is None and not plan.replaces_store:
        raise lost_master_error(path)
    if any(each.known is None for each in plan.sets) or (root and is_url(path)):
        return own
    groups = {
        name: g for name, g in (root.manifest.groups if root else {}).items() if not plan.replaces(name)
    }
    if plan.appends:
        names = []
        for first, each in numbered(plan.sets):
            old = groups[plan.group].set_of[each.variables[0]]
            names += appended_set(old, plan.job, first, each, plan.template).files[len(old.files) :]
    else:
        sets = variable_sets(
            plan.job, plan.sets, plan.schema, plan.template, free_numbers(groups, plan.group)
        )
        names = [name for each in sets for name in each.files]
    check_names_free(path, names, own)
    return own


def _publish_first_master(path: Path, plan: Plan, request: Request) -> Master:
    """The master is written first, so that a job can be watched and its finished rows read."""
    group = Group(
        schema=plan.schema,
        rows=request.rows or 0,
        sets=variable_sets(plan.job, plan.sets, plan.schema, plan.template, free_numbers({}, ROOT_GROUP)),
        jobs=[plan.job],
        token=plan.token,
        blocks=len(plan.lengths),
        extra=plan.extra,
    )
    version = new_id()
    manifest = Manifest(
        store=plan.store,
        template=plan.template,
        groups={ROOT_GROUP: group},
        sealed=False,
        is_template=bool(request.template_jobs),
        lineage=plan.store,
        version=version,
        history=[history_entry(version, "create")],
    )
    try:
        return publish_master(path, Snapshot(manifest, {ROOT_GROUP: request.metadata}), None)
    except ConflictError:
        raise ExistsError(f"Another writer has just made a store at {path}.") from None


def _checked_append(old: Master, plan: Plan, request: Request) -> tuple[Plan, StoreMetadata]:
    """The plan with the store's schema and sets, and the metadata with the merged attributes."""
    kept, given = metadata_of(old), request.metadata
    if problem := mismatch(Description(old.schema, kept.attrs, old.extra), describe(request), "append"):
        raise ArgumentError(f"Cannot append to {old.path}: it has {problem}.")
    schema = appended_schema(old.schema, request.schema)
    in_partitions = {
        name: read_source(old.source(name)) for name in given.statics if name in old.group.set_of
    }
    if name := differing_static({**kept.statics, **in_partitions}, given.statics):
        raise ArgumentError(
            f"{name!r} lacks the dimension {schema.dim!r} and differs from that in {old.path}."
        )
    ids = given.ids
    if schema.ids and ids is not None:
        ids = exact_cast(ids, schema.ids.dtype, "ids")
    # The source may have another name for the IDs, if one of the two names is a default.
    new = {schema.dim if owner == request.schema.dim else owner: own for owner, own in given.attrs.items()}
    changed = [
        attr_label(o, key) for o, own in new.items() for key in relabelling(kept.attrs.get(o, {}), own)
    ]
    if changed and old.rows:
        warn(
            f"The append to {old.path} changes {', '.join(changed)} for the earlier rows too. To keep what "
            "is stored, leave these attributes out."
        )
    attrs = {owner: {**kept.attrs.get(owner, {}), **new.get(owner, {})} for owner in {**kept.attrs, **new}}
    sets = [
        SetPlan(
            dim=each.dim,
            variables=each.variables,
            lengths=request.lengths,
            splits=each.grid.splits,
            flags=each.flags,
        )
        for each in old.group.row_sets
    ]
    plan = replace(
        plan,
        action="append",
        schema=schema,
        sets=sets,
        start=old.rows,
        extra=old.extra,
        given_attrs={owner: list(own) for owner, own in new.items()},
    )
    return plan, StoreMetadata(attrs, ids, kept.statics)
