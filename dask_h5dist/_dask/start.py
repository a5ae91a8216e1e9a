"""Starting the job that stores a table: checking it against the store, and finding the blocks to write."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.comparing import has_stored_values
from dask_h5dist._dask.map_blocks import Blocks, map_blocks_then
from dask_h5dist._dask.partitioning import warn_of_large_partitions
from dask_h5dist._dask.request import FLAGS_KEY, IDS_KEY, request_for, table_token
from dask_h5dist._dask.run import resolve_scheduler, run_each, working_on
from dask_h5dist._dask.table import Table, checked, is_large, is_lazy
from dask_h5dist._io import storage
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.grid import boxes_per_slab, lengths_of, position_in_slab
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import numbered
from dask_h5dist._model.source import from_front
from dask_h5dist._model.values import UNWRITTEN, WRITTEN, same_values
from dask_h5dist._read.flags import row_flags
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.reader import read_opened
from dask_h5dist._read.verify import examine
from dask_h5dist._store.job import Job
from dask_h5dist._store.locate import Target
from dask_h5dist._store.resume import begun_lengths
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.start import start_job
from dask_h5dist._store.transaction import Transaction
from dask_h5dist.errors import ArgumentError, DamagedError


def write_block(writer: PartitionWriter, blocks: dict[str, Any]) -> int:
    return writer.write(blocks, blocks.get(IDS_KEY), blocks.get(FLAGS_KEY))


def _rows_kept(writer: PartitionWriter) -> int | None:
    """The rows of a partition that an earlier try has written soundly; None if it must be written."""
    pieces = writer.pieces() if storage.exists(writer.path) else []
    return len(pieces[0].rows) if pieces and examine(pieces, "checksums").done else None


def _stored_lengths(table: Table, target: Target, mode: str, token: str, rows: int) -> list[int] | None:
    """For a source without blocks: the partitioning of the job that it resumes, or of what it replaces."""
    if mode == "resume":
        return begun_lengths(target, token, rows)
    old = target.stored() if mode == "a" else None
    if old is None or old.rows != rows:
        return None
    replaced = (old.group.set_of[name] for name in table.columns if name in old.schema.variables)
    return next((lengths_of(each.grid.bounds) for each in replaced), None)


def _check_large_statics(table: Table, old: Master, scheduler: Any) -> None:
    """Appended rows must come with the static variables that are stored."""
    for name in (name for name in table.statics if is_large(table, name)):
        if name not in old.schema.statics or not has_stored_values(old, name, table.statics[name], scheduler):
            raise ArgumentError(
                f"{name!r} lacks the dimension {old.schema.dim!r} and differs from that in {old.path}."
            )


def _stored_marks(old: Master | None) -> Array | None:
    """The marks of a group's rows.

    A new set takes them over, so that they outlive the sets that have them now.
    """
    if old is None:
        return None
    try:
        flags = row_flags(old.flag_pieces(), range(old.rows))
    except DamagedError:  # Replacing a variable is one way to mend it.
        sound = [piece for piece in old.flag_pieces() if not examine([piece], "metadata").damage]
        flags = row_flags(sound, range(old.rows))
    is_mark = (flags != WRITTEN) & (flags != UNWRITTEN)
    return np.where(is_mark, flags, WRITTEN) if is_mark.any() else None


def _stored_order(array: Any, axis: int) -> Any:
    """From rows first to the order of the files."""
    return array.transpose(from_front(range(array.ndim), axis)) if axis else array


def _grids(table: Table, job: Job, todo: set[int]) -> tuple[list[Blocks], list[int]]:
    """The arrays of each set with their writers, and the blocks that these write, in the same order."""
    grids, blocks = [], []
    for first, set_plan in numbered(job.sets):
        variables = job.schema.of_set(set_plan.dim, set_plan.variables, job.schema.flags).variables
        arrays, axes = {}, {}
        for name, variable in variables.items():
            is_column = name in table.columns
            arrays[name] = (
                _stored_order(table.columns[name], variable.axis) if is_column else table.statics[name]
            )
            axes[name] = variable.grid_axes(set_plan.splits)
        if set_plan.dim == job.schema.dim:
            per_row = {IDS_KEY: table.ids if is_lazy(table.ids) else None, FLAGS_KEY: table.flags}
            arrays |= {name: array for name, array in per_row.items() if array is not None}
        per_slab, writers = boxes_per_slab(set_plan.splits), {}
        for block in (block for block in set_plan.filled_blocks if first + block in todo):
            slab, within = divmod(block, per_slab)
            writers[(slab, *position_in_slab(set_plan.splits, within))] = job.slots[first + block]
            blocks.append(first + block)
        grids.append(
            Blocks(arrays, [set_plan.lengths, *map(lengths_of, set_plan.splits.values())], writers, axes)
        )
    return grids, blocks


def _differing_variable(writer: PartitionWriter, blocks: dict[str, Any]) -> str | None:
    for piece in writer.pieces():
        with open_piece(piece) as opened:
            if opened and not same_values(read_opened(opened), np.asarray(blocks[piece.spec.dataset])):
                return piece.spec.dataset
    return None


def _check_kept_statics(table: Table, job: Job, kept: Collection[int], scheduler: Any) -> None:
    """A job is resumed with the static variables that it began with."""
    blocks = {block for block in kept if job.slots[block].header.schema.dim != job.schema.dim}
    grids = _grids(table, job, blocks)[0]
    names = (
        map_blocks_then("check", _differing_variable, list, grids, progress=False, scheduler=scheduler)
        if blocks
        else []
    )
    if name := next(filter(None, names), None):
        raise ArgumentError(
            f"Cannot resume {job.finish.master}: it has other values of {name!r}. Give the same source, or "
            "use mode='w'."
        )


def _lay_out_template(table: Table, job: Job) -> None:
    """As in Zarr, a template has the variables that are in memory at once, and regions bring the others."""
    grids = _grids(table, job, set(job.slots))[0]
    in_memory = [
        replace(
            grid,
            arrays={n: a for n, a in grid.arrays.items() if not is_lazy(a) and n not in (IDS_KEY, FLAGS_KEY)},
        )
        for grid in grids
    ]
    wanted = [grid for grid in in_memory if grid.arrays]
    if wanted and any(is_lazy(array) for grid in grids for array in grid.arrays.values()):
        map_blocks_then(
            "template", PartitionWriter.lay_out, list, wanted, progress=False, scheduler="threads"
        )


def lay_out_placeholders(writers: Sequence[PartitionWriter]) -> None:
    with working_on(*(writer.master for writer in writers[:1])):
        run_each(PartitionWriter.lay_out, writers, "create", progress=False, scheduler="threads")


class StartedJob(NamedTuple):
    job: Job
    grids: list[Blocks]  # What is left to write.
    todo: list[int]  # The blocks of those.
    kept: dict[int, int]  # The rows of each block that an earlier try has written.


def start_table(
    table: Table,
    target: Target,
    *,
    partition_size: Any = None,
    compression: Any = "gzip",
    chunks: Any = None,
    mode: str = "w-",
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    transaction: Transaction | None = None,
    template_jobs: int = 0,
) -> StartedJob:
    """Check a table, and record the job that stores it. `template_jobs` is as in `Plan`."""
    resolve_scheduler(scheduler)
    table, dtypes = checked(table, scheduler)
    token = table_token(table)
    request = request_for(
        table,
        dtypes,
        token=token,
        partition_size=partition_size,
        begun=partial(_stored_lengths, table, target, mode, token),
        compression=parse_compression(compression),
        chunks=chunks,
    )
    old = target.stored() if mode in ("append", "resume") else None
    if old and old.group.has_rows and mode == "append":
        _check_large_statics(table, old, scheduler)
    if not (old and any(each.grid.splits for each in old.group.sets)):  # Otherwise the store's grid counts.
        warn_of_large_partitions(table, request.sets)
    request = replace(
        request, group=target.group, template_jobs=template_jobs if request.known is not None else 0
    )
    job = start_job(target.given, mode, request, tidy=compute, transaction=transaction)
    if job.plan and job.plan.action == "add" and table.flags is None and request.known is not None:
        marks = _stored_marks(target.stored()) if table.columns else None
        table = replace(table, flags=marks if marks is not None and len(marks) == request.rows else None)
    kept = {}
    if job.resumed:
        found = run_each(
            _rows_kept, list(job.slots.values()), "check", progress=progress, scheduler=scheduler
        )
        kept = {block: rows for block, rows in zip(job.slots, found, strict=True) if rows}
        if (job.plan.token if job.plan else old and old.group.token) != token:
            _check_kept_statics(table, job, kept.keys(), scheduler)
    elif request.template_jobs:
        _lay_out_template(table, job)
    return StartedJob(job, *_grids(table, job, job.slots.keys() - kept.keys()), kept)
