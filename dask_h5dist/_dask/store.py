"""The store graph: one task per block writes a partition, and then the caller commits the job.

Only with ``compute=False``, where there is no caller to wait, does a last task commit it.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import List, Task, TaskRef
from dask.utils import format_bytes
from isal import isal_zlib

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.compat import block_keys, lazy_result, map_recipes
from dask_h5dist._dask.load import reblock
from dask_h5dist._dask.run import literal, resolve_scheduler, run, run_each
from dask_h5dist._dask.table import Table, checked, has_unknown_length, is_lazy
from dask_h5dist._io import storage
from dask_h5dist._model.design import Column, default_partition_size, design_schema, even_lengths
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import new_id
from dask_h5dist._read.verify import examine
from dask_h5dist._store.job import Finish, Job, Request
from dask_h5dist._store.metadata import StoreMetadata
from dask_h5dist._store.plans import running
from dask_h5dist._store.resume import begun_lengths
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.start import start_job
from dask_h5dist.errors import ArgumentError, UnsupportedError

# Beside the variables' names, which cannot be empty or start with a slash.
_IDS, _FLAGS = "/ids", "/flags"
# Joining blocks is worth a warning where a partition is both this large and this many times a block.
_LARGE_PARTITION_BYTES, _MANY_BLOCKS = 128 << 20, 8


@dataclass(frozen=True, slots=True, eq=False)
class _Order:
    """What one task is told: its slot, the names of its Dask blocks, and its rows of NumPy arrays."""

    slot: PartitionWriter
    lazy: tuple[str, ...]
    eager: Mapping[str, Array]


@dataclass(frozen=True, slots=True, eq=False)
class _Orders:
    slots: Mapping[int, PartitionWriter]
    lazy: tuple[str, ...]
    eager: Mapping[str, Array]
    starts: list[int]

    def __call__(self, position: tuple[int, ...]) -> _Order | None:
        block = position[0]
        if block not in self.slots:
            return None
        rows = slice(*self.starts[block : block + 2])
        return _Order(self.slots[block], self.lazy, {name: array[rows] for name, array in self.eager.items()})


def _write_block(order: _Order, *blocks: Any) -> int:
    columns = {**order.eager, **dict(zip(order.lazy, blocks, strict=True))}
    return order.slot.write(columns, columns.get(_IDS), columns.get(_FLAGS))


def _counts(kept: dict[int, int], blocks: list[int], rows: list[int]) -> dict[int, int]:
    return {**kept, **dict(zip(blocks, rows, strict=True))}


def _count_and_finish(finish: Finish, then: Callable[[Path], Any], *counted: Any) -> Any:
    return then(finish(_counts(*counted)))


def _rows_kept(slot: PartitionWriter) -> int:
    """The rows of a slot that an earlier try has filled soundly; 0 if it must be written."""
    pieces = slot.pieces() if storage.exists(slot.path) else []
    return pieces[0].shape[0] if pieces and examine(pieces, "checksums").done else 0


def _lengths(table: Table, partition_size: Any, resumed: Any, token: str) -> list[int | None]:
    arrays = list(table.columns.values())
    if has_unknown_length(arrays[0]):
        if partition_size is not None:
            raise ArgumentError("partition_size needs a source of known length; call compute_chunk_sizes().")
        return [None] * int(arrays[0].numblocks[0])
    rows = len(arrays[0])
    if partition_size is None:
        if lazy := [array for array in arrays if is_lazy(array)]:
            # Following the largest variable moves the least data between blocks.
            largest = max(lazy, key=lambda array: math.prod(array.shape) * array.dtype.itemsize)
            return [int(size) for size in largest.chunks[0]]
        if resumed and (begun := begun_lengths(resumed, token, rows)):
            return list(begun)
        partition_size = default_partition_size(sum(Column(a.dtype, a.shape[1:]).row_bytes for a in arrays))
    return list(even_lengths(rows, partition_size))


def _fingerprint(array: Any) -> object:
    if is_lazy(array):
        return array.name
    if array is None or array.dtype.hasobject or array.dtype.kind == "T":
        return None if array is None else array.tolist()
    # Dask's own hash of an array takes longer than compressing it.
    crc, step = 0, max(1, (1 << 22) // max(1, array[:1].nbytes)) if array.ndim else 1
    for start in range(0, len(array), step) if array.ndim and array.size else ():
        crc = isal_zlib.crc32(
            np.ascontiguousarray(array[start : start + step]).reshape(-1).view("u1").data, crc
        )
    return array.shape, str(array.dtype), crc


def _sources(table: Table) -> dict[str, Any]:
    return {**table.columns, _IDS: table.ids, _FLAGS: table.flags}


def _token(table: Table) -> str:
    return str(tokenize({name: _fingerprint(array) for name, array in _sources(table).items()}))


def _request(
    table: Table,
    dtypes: Mapping[str, Any],
    lengths: list[int | None],
    token: str,
    compression: Any,
    chunks: Any,
) -> Request:
    assert table.dim is not None
    known = None if None in lengths else list(accumulate((rows for rows in lengths if rows), initial=0))
    schema = design_schema(
        {
            n: Column(dtypes[n], tuple(map(int, a.shape[1:])), table.dims.get(n))
            for n, a in table.columns.items()
        },
        bounds=known,
        dim=table.dim,
        compression=parse_compression(compression),
        chunks=chunks,
        ids=None if table.ids is None else dtypes[table.dim],
        statics={n: Column(dtypes[n], a.shape, table.dims.get(n)) for n, a in table.statics.items()},
    )
    metadata = StoreMetadata(table.attrs, None if is_lazy(table.ids) else table.ids, table.statics)
    in_memory = not any(map(is_lazy, _sources(table).values()))
    return Request(schema, lengths, metadata, token, table.extra, in_memory=in_memory)


def _warn_of_large_partitions(table: Table, lengths: list[int | None]) -> None:
    """A task holds a whole partition, so blocks that were sized to fit in memory no longer do."""
    rows = max(filter(None, lengths), default=0)
    for name, array in table.columns.items():
        if not is_lazy(array) or math.prod(array.numblocks[1:]) == 1:
            continue
        block = math.prod(map(max, array.chunks)) * array.dtype.itemsize
        partition = rows * math.prod(array.shape[1:]) * array.dtype.itemsize
        if partition > _LARGE_PARTITION_BYTES and partition >= _MANY_BLOCKS * block:
            warnings.warn(
                f"The blocks of {name!r} are split on other axes than the rows, and are joined into "
                f"partitions of {format_bytes(partition)}, {partition // block} times a block. One task must "
                "hold each. For smaller partitions, rechunk to fewer rows per block, pass partition_size=, "
                "or for an xarray object choose another dim=.",
                stacklevel=4,
            )
            return


def _one_block_per_partition(array: Any, lengths: Sequence[int | None]) -> Any:
    chunks: dict[int, Any] = {axis: -1 for axis in range(1, array.ndim) if array.numblocks[axis] > 1}
    if None not in lengths and tuple(array.chunks[0]) != tuple(lengths):
        chunks[0] = tuple(lengths)
    return reblock(array, chunks) if chunks else array


def _graph(
    table: Table, lengths: list[int | None], job: Job, kept: dict[int, int], last_step: Callable[..., Any]
) -> Any:
    """`last_step` takes the arguments of `_counts`."""
    name, todo = f"h5dist-store-{new_id()}", [block for block in job.slots if block not in kept]
    keys, arrays = [], []
    if todo:
        columns = {**table.columns, _IDS: table.ids if is_lazy(table.ids) else None, _FLAGS: table.flags}
        lazy = {n: _one_block_per_partition(a, lengths) for n, a in columns.items() if is_lazy(a)}
        eager = {n: a for n, a in columns.items() if a is not None and n not in lazy}
        orders = _Orders(
            job.slots, tuple(lazy), eager, list(accumulate((n or 0 for n in lengths), initial=0))
        )
        rank = max((array.ndim for array in lazy.values()), default=1)
        chunks = ((1,) * len(lengths), *[(1,)] * (rank - 1))
        arrays = [map_recipes(_write_block, orders, chunks, np.dtype(int), name, list(lazy.values()))]
        keys = block_keys(arrays[0])
    last = f"finish-{name}"
    results = List(*(TaskRef(keys[block]) for block in todo))
    task = Task(last, last_step, literal(kept), literal(todo), results)
    return lazy_result(last, {last: task}, arrays)


def store_table(
    table: Table,
    path: Any,
    *,
    then: Callable[[Path], Any],
    partition_size: Any = None,
    compression: Any = "gzip",
    chunks: Any = None,
    mode: str = "w-",
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
) -> Any:
    """Store a table. The result is `then(master)`, or a Dask collection that gives it."""
    resolve_scheduler(scheduler)
    table, dtypes = checked(table, scheduler)
    token = _token(table)
    lengths = _lengths(table, partition_size, path if mode == "resume" else None, token)
    request = _request(table, dtypes, lengths, token, compression, chunks)
    _warn_of_large_partitions(table, lengths)
    job = start_job(path, mode, request, tidy=compute)
    kept = {}
    if job.resumed:
        found = run_each(
            _rows_kept, list(job.slots.values()), "check", progress=progress, scheduler=scheduler
        )
        kept = {block: rows for block, rows in zip(job.slots, found, strict=True) if rows}
    if not compute:
        return _graph(table, lengths, job, kept, partial(_count_and_finish, job.finish, then))
    lazy = _graph(table, lengths, job, kept, _counts)
    try:
        with running(job.finish.job):
            return then(_run_and_commit(lazy, job, mode, progress=progress, scheduler=scheduler))
    except BaseException as error:
        if job.finish.committed:
            job.keep_plan()
            error.add_note(f"The change to {job.finish.master} had already been committed.")
        raise


def _run_and_commit(lazy: Any, job: Job, mode: str, **options: Any) -> Path:
    try:
        return job.finish(run(lazy, "store", **options))
    except Exception as error:
        # Only tidying is left. Reporting a failure would invite the caller to apply the change twice.
        if job.finish.committed:
            return job.finish({})
        if mode == "append" and isinstance(error, ArgumentError | UnsupportedError):
            job.finish.abandon()
        job.discard_if_conflicting()
        raise
