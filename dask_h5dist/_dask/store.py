"""Storing a table: one task per block writes a partition, and then the job is committed."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.utils import format_bytes
from isal import isal_zlib

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.map_blocks import map_blocks_then
from dask_h5dist._dask.run import resolve_scheduler, run_each
from dask_h5dist._dask.table import Table, checked, has_unknown_length, is_lazy
from dask_h5dist._io import storage
from dask_h5dist._model.design import Column, default_partition_size, design_schema, even_lengths
from dask_h5dist._read.verify import examine
from dask_h5dist._store.job import Finish, Job, Request
from dask_h5dist._store.metadata import StoreMetadata
from dask_h5dist._store.plans import running
from dask_h5dist._store.resume import begun_lengths
from dask_h5dist._store.slots import PartitionWriter
from dask_h5dist._store.start import start_job
from dask_h5dist.errors import ArgumentError, UnsupportedError

# Keys beside the variables' names, which cannot be empty or start with a slash.
_IDS, _FLAGS = "/ids", "/flags"
# Joining blocks is worth a warning where a partition is both this large and this many times a block.
_LARGE_PARTITION_BYTES, _MANY_BLOCKS = 128 << 20, 8
_SLAB_BYTES = 4 << 20


def _write_partition(writer: PartitionWriter, blocks: dict[str, Any]) -> int:
    return writer.write(blocks, blocks.get(_IDS), blocks.get(_FLAGS))


def _commit(finish: Finish, kept: dict[int, int], written: list[int], rows: list[int]) -> Path:
    """`kept` has the row counts from an earlier try, by block, and `rows` those of the blocks `written`."""
    return finish({**kept, **dict(zip(written, rows, strict=True))})


def _commit_then(commit: Callable[[list[int]], Path], then: Callable[[Path], Any], rows: list[int]) -> Any:
    return then(commit(rows))


def _rows_kept(writer: PartitionWriter) -> int | None:
    """The rows of a partition that an earlier try has written soundly; None if it must be written."""
    pieces = writer.pieces() if storage.exists(writer.path) else []
    return pieces[0].shape[0] if pieces and examine(pieces, "checksums").done else None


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
    if array is None:
        return None
    if array.dtype.hasobject or array.dtype.kind == "T":
        return array.tolist()
    # Dask's own hash of an array takes longer than compressing it.
    crc = 0
    if array.ndim and array.size:
        step = max(1, _SLAB_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), step):
            slab = np.ascontiguousarray(array[start : start + step])
            crc = isal_zlib.crc32(slab.reshape(-1).view("u1").data, crc)
    return array.shape, str(array.dtype), crc


def _all_arrays(table: Table) -> dict[str, Any]:
    return {**table.columns, _IDS: table.ids, _FLAGS: table.flags}


def _token(table: Table) -> str:
    return str(tokenize({name: _fingerprint(array) for name, array in _all_arrays(table).items()}))


def _store_request(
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
    in_memory = not any(map(is_lazy, _all_arrays(table).values()))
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
    request = _store_request(table, dtypes, lengths, token, compression, chunks)
    _warn_of_large_partitions(table, lengths)
    job = start_job(path, mode, request, tidy=compute)
    kept = {}
    if job.resumed:
        found = run_each(
            _rows_kept, list(job.slots.values()), "check", progress=progress, scheduler=scheduler
        )
        kept = {block: rows for block, rows in zip(job.slots, found, strict=True) if rows}
    todo = [block for block in job.slots if block not in kept]
    arrays = {**table.columns, _IDS: table.ids if is_lazy(table.ids) else None, _FLAGS: table.flags}
    commit = partial(_commit, job.finish, kept, todo)
    write = partial(
        map_blocks_then,
        "store",
        _write_partition,
        commit if compute else partial(_commit_then, commit, then),
        arrays={name: array for name, array in arrays.items() if array is not None},
        sizes=[lengths],
        destinations={(block,): job.slots[block] for block in todo},
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )
    if not compute:
        return write()
    try:
        with running(job.finish.job):
            return then(_write_or_clean_up(write, job, mode))
    except BaseException as error:
        if job.finish.committed:
            job.keep_plan()
            error.add_note(f"The change to {job.finish.master} had already been committed.")
        raise


def _write_or_clean_up(write: Callable[[], Path], job: Job, mode: str) -> Path:
    try:
        return write()
    except Exception as error:
        # Only tidying is left. Reporting a failure would invite the caller to apply the change twice.
        if job.finish.committed:
            return job.finish({})
        if mode == "append" and isinstance(error, ArgumentError | UnsupportedError):
            job.finish.abandon()
        job.discard_if_conflicting()
        raise
