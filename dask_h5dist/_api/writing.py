"""What a call of `store` comes to: one job where that will do, and otherwise a batch."""

import posixpath
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from dask_h5dist._api.options import StoreOptions
from dask_h5dist._api.sources import table_of
from dask_h5dist._api.updates.appending import (
    as_plain_append,
    plan_append,
    refuse_misfits,
    refuse_uneven_growth,
    split_for_append,
)
from dask_h5dist._api.updates.parts import Part
from dask_h5dist._api.updates.regions import assign_part
from dask_h5dist._api.updates.templates import prepare_store
from dask_h5dist._dask.batch import Batch
from dask_h5dist._dask.run import resolve_scheduler, working_on
from dask_h5dist._dask.store import store_table
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.names import parse_group
from dask_h5dist._store.commit import after_commit
from dask_h5dist._store.locate import Target, open_master
from dask_h5dist._store.regions import writable
from dask_h5dist._store.transaction import Transaction, begin_on
from dask_h5dist.errors import ArgumentError


def _parts_of_tree(tree: Any, group: str, options: StoreOptions) -> list[Part]:
    from dask_h5dist._xarray.trees import nodes_of

    if options.mode == "resume":
        raise ArgumentError(
            "A DataTree is written in one transaction, which cannot be resumed; use mode='w'."
        )
    given = {field.name: getattr(options, field.name) for field in fields(options)}
    parts = []
    for node in nodes_of(tree, given):
        own = replace(options, **node.options)
        # Groups that lack the dimension are treated as its static variables are.
        is_static = options.append_dim is not None and own.append_dim is None
        path = parse_group(posixpath.join(group, node.path))
        parts.append(Part(path, node.dataset, own, node.inherited, is_static=is_static))
    return parts


def _template_jobs(parts: Sequence[Part]) -> int:
    """As in `Plan`. Lazy jobs of xarray objects can be templates, as in Zarr."""
    is_template = all(
        part.is_xarray and not part.options.compute and part.options.mode not in ("append", "resume")
        for part in parts
    )
    return len(parts) if is_template else 0


def _as_one_job(part: Part, target: Target) -> Part | None:
    """The part as a job that needs no batch, and so can be resumed. None if it is more than that."""
    options = part.options
    if options.edits:
        return None
    if options.append_dim is not None:
        return as_plain_append(part, target)
    if options.mode in ("a", "a-"):
        return replace(refuse_misfits(part, target), options=replace(options, mode="a"))
    return part


def _plan(batch: Batch, parts: Sequence[Part]) -> None:
    for given in parts:
        target = batch.target(given.group)
        part = split_for_append(given, target)
        job = _as_one_job(part, target)
        if job is not None:
            # Only a call that has one job for each group and nothing else can be committed from its plans.
            templates = _template_jobs(parts) if part.options.append_dim is None else 0
            table = table_of(job.source, target, job.options)
            batch.store(
                table, part.group, mode=job.options.mode, template_jobs=templates, **job.options.layout
            )
        elif part.options.edits:
            assign_part(batch, part)
        else:
            plan_append(batch, part)


def write_source(
    source: Any,
    target: Target,
    options: StoreOptions,
    then: Callable[[Path], Any],
    transaction: Transaction | None = None,
) -> Any:
    """The result is `then(master)`, or a Dask collection that gives it. A `transaction` is the user's."""
    resolve_scheduler(options.scheduler)
    is_tree = is_a(source, "xarray.DataTree")
    parts = (
        _parts_of_tree(source, target.group, options)
        if is_tree
        else [Part(target.group, source, options, source)]
    )
    if transaction is None:
        parts = prepare_store(target, parts)
    if not is_tree:
        parts = [split_for_append(parts[0], target)]
    running: dict[str, Any] = {"progress": options.progress, "scheduler": options.scheduler}
    if not is_tree and (job := _as_one_job(parts[0], target)):
        return store_table(
            table_of(job.source, target, job.options),
            target,
            then=then,
            mode=job.options.mode,
            compute=options.compute,
            transaction=transaction,
            template_jobs=_template_jobs(parts),
            **job.options.layout,
            **running,
        )
    with ExitStack() as stack:
        if transaction is None and all(part.options.edits for part in parts):
            # It is not explicit, so that regions which share a partition take turns instead of failing.
            transaction = stack.enter_context(
                Transaction(writable(open_master(target.given)), "write a region")
            )
        elif transaction is None:
            message = f"append along {options.append_dim}" if options.append_dim else "write a tree"
            transaction = stack.enter_context(begin_on(target, message))
        else:
            stack.enter_context(transaction.savepoint())
        batch = Batch(transaction, stack, **running)
        if is_tree and options.append_dim is not None and not options.edits:
            refuse_uneven_growth(parts, batch.target(target.group), options.append_dim)
        _plan(batch, parts)
        if not options.compute:
            return batch.postpone(then)
        with working_on(transaction.path):
            batch.write()
    return after_commit(then, transaction.path)
