"""Committing a staged job: one atomic replacement of the master makes its partitions part of the store."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._io import storage
from dask_h5dist._io.tempfiles import remove_abandoned
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import Manifest, Plan, check_partition_count, make_tag
from dask_h5dist._model.master import Master, lone_source
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.master import (
    as_conflict_if_changed,
    conflict_error,
    current_master,
    publish_master,
    revision_of,
)
from dask_h5dist._store.metadata import StoreMetadata, read_all_attrs, read_metadata
from dask_h5dist._store.naming import check_names_free, own_files, usual_names
from dask_h5dist._store.plans import discard, discard_stale, read_plan
from dask_h5dist.errors import ArgumentError, ConflictError


def _gather_ids(
    master: Path, plan: Plan, metadata: StoreMetadata, lengths: Mapping[int, int]
) -> Array | None:
    variable = plan.schema.ids
    if variable is None:
        return None
    if metadata.ids is None:  # The IDs were lazy, so only the partitions have them.
        parts = [np.empty(0, variable.dtype)]
        for block, rows in lengths.items():
            path, tag = master.with_name(plan.template.staged(plan.job, block)), make_tag(plan.job, block)
            parts.append(read_source(lone_source(path, tag, plan.schema.dim, variable, (rows,))))
        return np.concatenate(parts, dtype=variable.dtype)
    if len(metadata.ids) != sum(lengths.values()):
        raise ArgumentError(
            f"ids has {len(metadata.ids)} items; the source has {sum(lengths.values())} rows."
        )
    return metadata.ids


def commit(master: Path, plan_path: Path, job: str, counts: Mapping[int, int]) -> None:
    """Commit a staged job. `counts` has the rows of each block whose length the plan lacks."""
    current = current_master(master)
    plan = read_plan(plan_path)
    if not (current and job in current.manifest.jobs):
        if plan is None:
            raise conflict_error(master)
        try:
            if plan.base != (current and current.revision):
                raise conflict_error(master)
            with as_conflict_if_changed(master, plan.base):
                current = _publish(master, plan_path, plan, current, counts)
        except ConflictError:
            if revision_of(master) != plan.base:
                discard(plan_path, plan, master)
            raise
    finalize_commit(current)
    discard_stale(master, keep=plan_path)
    remove_abandoned(master.parent)
    if plan:  # Removed last: while the plan exists, a repeated call sees that the job was committed.
        discard(plan_path, plan, master)


def _publish(
    path: Path, plan_path: Path, plan: Plan, old: Master | None, counts: Mapping[int, int]
) -> Master:
    every = ((block, counts[block] if rows is None else rows) for block, rows in enumerate(plan.lengths))
    lengths = {block: rows for block, rows in every if rows}
    metadata = read_metadata(plan_path, plan.store, plan.schema)
    metadata = replace(metadata, ids=_gather_ids(path, plan, metadata, lengths))
    bounds = list(accumulate(lengths.values(), initial=plan.start))
    files = [plan.template.staged(plan.job, block) for block in lengths]
    tags, jobs = [make_tag(plan.job, block) for block in lengths], [plan.job]
    retired = [] if plan.appends else own_files(old, path, plan.template)
    check_names_free(path, usual_names(plan.template, bounds), retired)
    if lost := set(files).difference(storage.list_folder(path.parent)):
        raise ConflictError(f"{path.with_name(min(lost))} is gone; finish the job with mode='resume'.")
    unknown: Mapping[str, Any] = {}
    if plan.appends and old:
        kept = old.manifest
        bounds, files, tags = kept.bounds + bounds[1:], kept.files + files, kept.tags + tags
        jobs, unknown = kept.jobs + jobs, kept.unknown
        check_partition_count(len(files))
        attrs = read_all_attrs(old)  # Another tool may have added some while the job ran.
        for owner, given in metadata.attrs.items():
            attrs.setdefault(owner, {}).update(given)
        metadata = replace(metadata, attrs=attrs)
        if plan.schema.ids and metadata.ids is not None:
            ids = [read_source(old.source(plan.schema.dim)), metadata.ids]
            metadata = replace(metadata, ids=np.concatenate(ids, dtype=plan.schema.ids.dtype))
    manifest = Manifest(
        store=plan.store,
        template=plan.template,
        schema=plan.schema,
        bounds=bounds,
        files=files,
        tags=tags,
        sealed=True,
        jobs=jobs,
        token=plan.token,
        blocks=0 if plan.appends else len(plan.lengths),
        extra=plan.extra,
        retired=retired,
        unknown=unknown,
    )
    return publish_master(path, manifest, metadata, plan.base)
