"""The store graph: one task per block writes a partition, and a last one finishes the job."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import List, Task, TaskRef
from isal import isal_zlib

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._format.design import Column, default_partition_size, design_schema, even_lengths
from dask_h5dist._format.dtypes import Array
from dask_h5dist._format.manifest import new_id
from dask_h5dist._graphs.blocks import block_keys, lazy_result, map_recipes
from dask_h5dist._graphs.load import reblock
from dask_h5dist._graphs.run import literal, resolve_scheduler, run, run_each
from dask_h5dist._graphs.table import Table, checked, has_unknown_length, is_lazy
from dask_h5dist._storage.annex import Annex
from dask_h5dist._storage.checks import examine
from dask_h5dist._storage.locate import find_master
from dask_h5dist._storage.storing.job import Finish, Job, Request
from dask_h5dist._storage.storing.plans import running
from dask_h5dist._storage.storing.slots import Slot
from dask_h5dist._storage.storing.start import start_job
from dask_h5dist.errors import ArgumentError, UnsupportedError

# Beside the variables' names, which cannot be empty or start with a slash.
_IDS, _FLAGS = "/ids", "/flags"


@dataclass(frozen=True, slots=True, eq=False)
class _Order:
    """What one task is told: its slot, the names of its Dask blocks, and its rows of NumPy arrays."""

    slot: Slot
    lazy: tuple[str, ...]
    eager: Mapping[str, Array]


@dataclass(frozen=True, slots=True, eq=False)
class _Orders:
    slots: Mapping[int, Slot]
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


def _finish(
    finish: Finish, then: Callable[[Path], Any], kept: dict[int, int], blocks: list[int], rows: list[int]
) -> Any:
    return then(finish({**kept, **dict(zip(blocks, rows, strict=True))}))


def _rows_kept(slot: Slot) -> int:
    """The rows of a slot that an earlier try has filled soundly; 0 if it must be written."""
    pieces = slot.pieces() if slot.path.exists() else []
    return pieces[0].shape[0] if pieces and examine(pieces, "checksums").done else 0


def _lengths(table: Table, partition_size: Any, resumed: Any) -> list[int | None]:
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
        master = resumed and find_master(resumed)
        if master and master.manifest.rows == rows:  # An array in memory has no partitioning of its own.
            return [int(size) for size in np.diff(master.manifest.bounds)]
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


def _request(
    table: Table, dtypes: Mapping[str, Any], lengths: list[int | None], compression: Any, chunks: Any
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
    annex = Annex(table.attrs, None if is_lazy(table.ids) else table.ids, table.statics)
    arrays = {**table.columns, _IDS: table.ids, _FLAGS: table.flags}
    token = tokenize({name: _fingerprint(array) for name, array in arrays.items()})
    return Request(schema, lengths, annex, token, table.extra)


def _one_block_per_partition(array: Any, lengths: Sequence[int | None]) -> Any:
    chunks: dict[int, Any] = {axis: -1 for axis in range(1, array.ndim) if array.numblocks[axis] > 1}
    if None not in lengths and tuple(array.chunks[0]) != tuple(lengths):
        chunks[0] = tuple(lengths)
    return reblock(array, chunks) if chunks else array


def _graph(
    table: Table, lengths: list[int | None], job: Job, kept: dict[int, int], then: Callable[[Path], Any]
) -> Any:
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
    task = Task(last, partial(_finish, job.finish, then), literal(kept), literal(todo), results)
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
    lengths = _lengths(table, partition_size, path if mode == "resume" else None)
    job = start_job(path, mode, _request(table, dtypes, lengths, compression, chunks), tidy=compute)
    kept = {}
    if job.resumed:
        found = run_each(
            _rows_kept, list(job.slots.values()), "check", progress=progress, scheduler=scheduler
        )
        kept = {block: rows for block, rows in zip(job.slots, found, strict=True) if rows}
    lazy = _graph(table, lengths, job, kept, then)
    if not compute:
        return lazy
    try:
        with running(job.finish.job):
            return run(lazy, "store", progress=progress, scheduler=scheduler)
    except Exception as error:
        # If a worker dies after the commit, Dask computes the source again, which may be the store that has
        # just been replaced. Reporting that would invite the caller to apply the change twice.
        if job.finish.committed:
            return then(job.finish({}))
        if mode == "append" and isinstance(error, ArgumentError | UnsupportedError):
            job.finish.abandon()
        job.drop_if_outrun()
        raise
