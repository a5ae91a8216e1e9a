"""Starting a write: checking it against what is at the path, and recording it there."""

import warnings
from contextlib import nullcontext
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from dask_h5dist._io import disk
from dask_h5dist._io.tempfiles import remove_abandoned
from dask_h5dist._model.attributes import attr_label, relabelling
from dask_h5dist._model.compatibility import Description, appended_schema, differing_static, mismatch
from dask_h5dist._model.manifest import SKERCH, Manifest, Plan, check_partition_count, make_tag, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist._model.values import exact_cast
from dask_h5dist._store.external_edits import check_additions_can_move
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.job import Job, Request, in_place, staged
from dask_h5dist._store.locate import destination
from dask_h5dist._store.master import as_conflict_if_changed, publish_master, refuse_borrowed, refuse_merging
from dask_h5dist._store.metadata import StoreMetadata, metadata_of
from dask_h5dist._store.naming import check_names_free, own_files, usual_names
from dask_h5dist._store.plans import discard_stale, write_plan
from dask_h5dist._store.resume import describe, find_interrupted_job, resume
from dask_h5dist.errors import ArgumentError, ConflictError, ExistsError

MODES = ("w-", "w", "resume", "append")


def start_job(given: Any, mode: str, request: Request, *, tidy: bool = True) -> Job:
    """Check a request against what is at the path, and record the job there.

    Without `tidy` the staged files of dead jobs are left alone.
    """
    if mode not in MODES:
        raise ArgumentError(f"mode={mode!r}; expected one of {MODES}.")
    check_partition_count(len(request.lengths))
    path, template, old = destination(given)
    if old and (job := find_interrupted_job(old, mode, request)):
        return job
    if old and mode == "w-":
        raise ExistsError(
            f"A store is already at {path}; choose another path, or write to it with store() and "
            "mode='w', 'resume' or 'append'."
        )
    if old:
        refuse_merging(old)
    if old and mode == "w":
        _refuse_replacing(old)
    if tidy:
        remove_abandoned(path.parent)
    old = old and finalize_commit(old)
    if mode == "resume" and (job := resume(path, old, request)):
        return job
    own = own_files(old, path, template) if old is None or mode == "w" else []
    if own and old is None and mode != "w":
        raise ExistsError(
            f"{path.parent} holds partitions whose master is lost; rebuild it with `h5dist repair`, "
            "or replace them with store(..., mode='w')."
        )
    store, start, base = new_id(), 0, None if old is None else old.manifest.revision
    appends = mode == "append" and old is not None
    if old is not None and appends:
        with as_conflict_if_changed(path, base):
            store, start, request = old.manifest.store, old.manifest.rows, _checked_append(old, request)
    if request.known is not None:
        bounds = list(accumulate(request.known, initial=start))
        with as_conflict_if_changed(path, base) if old else nullcontext():
            check_names_free(path, usual_names(template, bounds), own)
    disk.make_folder(path.parent)
    if tidy:
        discard_stale(path, superseded=True)
    # Even the first append is all or nothing, so that the same call can be repeated after a crash.
    if old is None and not own and request.known is not None and mode != "append":
        return in_place(_publish_first_master(path, template, store, request), request)
    plan = Plan(
        job=new_id(),
        store=store,
        template=template,
        schema=request.schema,
        lengths=request.lengths,
        base=base,
        start=start,
        appends=appends,
        token=request.token,
        extra=request.extra,
        mode=mode,
    )
    return staged(path, write_plan(path, plan, request.metadata), plan, request.metadata.ids)


def _refuse_replacing(old: Master) -> None:
    if old.manifest.merged and old.path.name != old.manifest.template.master:
        raise ExistsError(
            f"{old.path} is a merged file, and a store is a folder or template; remove the file, or choose "
            "another path."
        )
    refuse_borrowed(old)


def _publish_first_master(path: Path, template: Template, store: str, request: Request) -> Master:
    """The master is written first, so that a job can be watched and its finished rows read."""
    bounds, job = list(accumulate(request.known or (), initial=0)), new_id()
    manifest = Manifest(
        store=store,
        template=template,
        schema=request.schema,
        bounds=bounds,
        files=usual_names(template, bounds),
        tags=[make_tag(job, block) for block, rows in enumerate(request.lengths) if rows],
        sealed=False,
        jobs=[job],
        token=request.token,
        blocks=len(request.lengths),
        extra=request.extra,
    )
    try:
        return publish_master(path, manifest, request.metadata, None)
    except ConflictError:
        raise ExistsError(f"Another writer has just made a store at {path}.") from None


def _checked_append(old: Master, request: Request) -> Request:
    """Check an append, and return its request with the store's schema and the merged attributes."""
    manifest = old.manifest
    if manifest.merged or manifest.store == SKERCH:
        kind = "a merged file" if manifest.merged else "a dataset of skerch's"
        raise ArgumentError(f"{old.path} is {kind}, which cannot grow; `h5dist convert` makes a store of it.")
    if not manifest.sealed:
        raise ArgumentError(
            f"The job that wrote {old.path} is unfinished; finish it first with mode='resume'."
        )
    check_partition_count(old.count + len(request.lengths))
    check_additions_can_move(old)
    kept = metadata_of(old)
    stored = Description(manifest.schema, kept.attrs, manifest.extra)
    if problem := mismatch(stored, describe(request), "append"):
        raise ArgumentError(f"Cannot append to {old.path}: it has {problem}.")
    schema = appended_schema(manifest.schema, request.schema)
    if name := differing_static(kept.statics, request.metadata.statics):
        raise ArgumentError(
            f"{name!r} lacks the dimension {schema.dim!r} and differs from that in {old.path}."
        )
    ids = request.metadata.ids
    if schema.ids and ids is not None:
        ids = exact_cast(ids, schema.ids.dtype, "ids")
    # The source may have another name for the IDs, if one of the two names is a default.
    given = {schema.dim if o == request.schema.dim else o: a for o, a in request.metadata.attrs.items()}
    changed = [
        attr_label(o, key) for o, own in given.items() for key in relabelling(kept.attrs.get(o, {}), own)
    ]
    if changed and manifest.rows:
        warnings.warn(
            f"The append to {old.path} changes {', '.join(changed)} for the earlier rows too. To keep what "
            "is stored, leave these attributes out.",
            stacklevel=2,
        )
    attrs = {
        owner: {**kept.attrs.get(owner, {}), **given.get(owner, {})} for owner in {**kept.attrs, **given}
    }
    return replace(
        request, schema=schema, metadata=StoreMetadata(attrs, ids, kept.statics), extra=manifest.extra
    )
