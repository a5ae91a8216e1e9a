"""The graph of `to_hdf5`: one task per block encodes its chunks, then one step puts them into the file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._codecs.pipeline import parse_compression, pipeline_for
from dask_h5dist._dask.compat import Chunks, Grid
from dask_h5dist._dask.map_blocks import map_blocks_then
from dask_h5dist._dask.run import resolve_scheduler, run_once
from dask_h5dist._dask.table import checked_array, has_unknown_length, is_lazy
from dask_h5dist._hdf5.datasets import is_chunked
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.scratch import scratch_folder
from dask_h5dist._io.tempfiles import remove_abandoned, temporary_name
from dask_h5dist._model.chunking import choose_chunks, parse_chunks
from dask_h5dist._model.design import Column, default_partition_size
from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.names import check_name
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.values import exact_cast
from dask_h5dist._to_hdf5.assemble import Assembly
from dask_h5dist._to_hdf5.journal import Journal
from dask_h5dist._to_hdf5.spills import Spill, spill_block
from dask_h5dist._to_hdf5.target import Target, check_new, existing_target, is_held, resolve
from dask_h5dist.errors import ArgumentError, SelectionError


def _blocks(array: Any) -> Chunks:
    if is_lazy(array) or not array.size or not array.ndim:
        return tuple(array.chunks) if is_lazy(array) else tuple((size,) for size in array.shape)
    step = default_partition_size(Column(array.dtype, array.shape[1:]).row_bytes)
    rows = tuple(min(step, len(array) - start) for start in range(0, len(array), step))
    return (rows, *((size,) for size in array.shape[1:]))


def _aligned(sizes: tuple[int, ...], cells: range, chunk: int) -> tuple[int, ...]:
    """Block sizes whose inner edges have moved back to the edges of chunks."""
    moved = (edge - (cells.start + edge) % chunk for edge in accumulate(sizes[:-1]))
    edges = sorted({0, len(cells), *(edge for edge in moved if edge > 0)})
    return tuple(stop - start for start, stop in pairwise(edges)) or (0,)


def _new_target(path: Path, name: str, array: Any, dtype: DType, compression: Any, chunks: Any) -> Target:
    shape, pipeline = (
        tuple(map(int, array.shape)),
        pipeline_for(parse_compression(compression), dtype.itemsize),
    )
    if not is_chunked(shape, dtype):
        return Target(path, name, shape, dtype, (), pipeline)
    if chunks is None or chunks is True:
        rows, *others = _blocks(array)
        bounds = list(accumulate(filter(None, rows), initial=0))
        sizes = choose_chunks([max(axis) for axis in others], dtype.itemsize, bounds)
    else:
        sizes = parse_chunks(chunks, shape[1:], dtype.itemsize, name)
    return Target(path, name, shape, dtype, tuple(map(min, sizes, shape)), pipeline)


def _placed(array: Any, target: Target, region: Any) -> tuple[Any, tuple[range, ...]]:
    """The source with an axis for each of the dataset's, and the cells that it goes to."""
    selection = Selection.everything(target.shape).select(region)
    window = tuple(index for index in selection.indices if isinstance(index, range) and index.step > 0)
    if len(window) != len(target.shape):
        raise SelectionError(f"region={region!r:.80}; expected integers and slices with positive steps.")
    if array.shape != selection.shape:
        raise ArgumentError(f"The source has shape {array.shape}; region={region!r} has {selection.shape}.")
    if not is_lazy(array):
        array = exact_cast(array, target.dtype, "The source")
    if any(selection.dropped):
        array = array[tuple(None if gone else slice(None) for gone in selection.dropped)]
    return array, window


def _spill_without_caller(
    target: Target, work: Path, window: tuple[range, ...], blocks: dict[str, Any]
) -> Spill:
    with as_write_error(target.path):
        disk.make_scratch_folder(work)
    return spill_block(target, work, window, blocks)


def _assemble_in_task(assembly: Assembly, work: Path, spills: Sequence[Spill]) -> Path:
    """The journal covers a worker that dies during the change, and `run_once` one that dies after it."""
    run_once(work.name, partial(assembly, spills))
    disk.remove(work)
    remove_abandoned(work.parent)
    return assembly.target.path


def write_single(
    source: Any,
    file: Any,
    name: Any,
    *,
    region: Any,
    compression: Any,
    chunks: Any,
    attrs: Mapping[str, Any],
    overwrite: bool,
    compute: bool,
    progress: bool | None,
    scheduler: Any,
) -> Any:
    resolve_scheduler(scheduler)
    check_name(name.removeprefix("/") if isinstance(name, str) else name, "The dataset")
    path, name, group = resolve(file, name)
    array, dtype = checked_array(source, "The source", scheduler)
    if has_unknown_length(array):
        raise ArgumentError("The source's length is unknown; call compute_chunk_sizes(), or use store().")
    here = group is not None or is_held(path)
    if here and not compute:
        raise ArgumentError(f"{path} is open in this process, where no task can reach it; use compute=True.")
    if region is None:
        check_new(path, name, group, overwrite)
        target = _new_target(path, name, array, dtype, compression, chunks)
        window = tuple(map(range, target.shape))
    else:
        target = existing_target(path, name, group)
        if target.dtype.kind == dtype.kind == "O":  # HDF5 takes both str and bytes.
            target = replace(target, dtype=dtype)
        array, window = _placed(array, target, region)
    blocks = _blocks(array)
    if target.chunks and all(cells.step == 1 for cells in window):
        blocks = tuple(map(_aligned, blocks, window, target.chunks))
    if group is None:
        disk.make_folder(path.parent)
    # A group may belong to a file that lives in memory.
    work = temporary_name(
        path if group is None or storage.is_file(path) else disk.temporary_folder() / "h5dist"
    )
    grid, windows = Grid(blocks), {}
    for position in np.ndindex(*map(len, blocks)):
        windows[position] = tuple(cells[key] for cells, key in zip(window, grid.key(position), strict=True))
    write = partial(
        map_blocks_then,
        "to_hdf5",
        arrays={name: array},
        sizes=blocks,
        destinations=windows,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )
    if not compute:
        assembly = Assembly(target, overwrite, attrs, Journal(work))
        return write(partial(_spill_without_caller, target, work), partial(_assemble_in_task, assembly, work))
    with scratch_folder(work, path):
        write(partial(spill_block, target, work), partial(Assembly(target, overwrite, attrs), group=group))
    remove_abandoned(work.parent)
    return path
