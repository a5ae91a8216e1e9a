"""The graph of `to_hdf5`: one task per block encodes its chunks, then one step puts them into the file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from dask.delayed import Delayed

from dask_h5dist._codecs.pipeline import parse_compression, pipeline_for
from dask_h5dist._dask.compat import BlockGrid, Chunks
from dask_h5dist._dask.map_blocks import Blocks, map_blocks_then
from dask_h5dist._dask.run import run_once
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._hdf5.datasets import is_chunked
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.scratch import scratch_folder
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.chunking import choose_chunks, parse_chunks
from dask_h5dist._model.design import Column, default_partition_size
from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.urls import is_url
from dask_h5dist._model.values import exact_cast
from dask_h5dist._to_hdf5.assemble import Assembly, Journal
from dask_h5dist._to_hdf5.spills import Spill, spill_block
from dask_h5dist._to_hdf5.target import TargetDataset
from dask_h5dist.errors import ArgumentError, SelectionError


def _block_sizes(array: Any) -> Chunks:
    if is_lazy(array):
        return tuple(array.chunks)
    if not array.size or not array.ndim:
        return tuple((size,) for size in array.shape)
    step = default_partition_size(Column(array.dtype, array.shape[1:]).row_bytes)
    rows = tuple(min(step, len(array) - start) for start in range(0, len(array), step))
    return (rows, *((size,) for size in array.shape[1:]))


def aligned_to_chunks(sizes: tuple[int, ...], cells: range, chunk: int) -> tuple[int, ...]:
    """Block sizes whose inner edges have moved back to the edges of chunks."""
    moved = (edge - (cells.start + edge) % chunk for edge in accumulate(sizes[:-1]))
    edges = sorted({0, len(cells), *(edge for edge in moved if edge > 0)})
    return tuple(stop - start for start, stop in pairwise(edges)) or (0,)


def new_target(
    path: Path, name: str, array: Any, dtype: DType, compression: Any, chunks: Any
) -> TargetDataset:
    shape = tuple(map(int, array.shape))
    pipeline = pipeline_for(parse_compression(compression), dtype.itemsize)
    if not is_chunked(shape, dtype):
        sizes = None
    elif chunks is None or chunks is True:
        rows, *others = _block_sizes(array)
        bounds = list(accumulate(filter(None, rows), initial=0))
        sizes = choose_chunks([max(axis) for axis in others], dtype.itemsize, bounds)
    else:
        sizes = parse_chunks(chunks, shape[1:], dtype.itemsize, name)
    sizes = sizes and tuple(map(min, sizes, shape))
    return TargetDataset(path=path, name=name, shape=shape, dtype=dtype, chunks=sizes, pipeline=pipeline)


def fit_to_region(array: Any, target: TargetDataset, key: Any) -> tuple[Any, tuple[range, ...]]:
    """The source with an axis for each of the dataset's, and the region that `key` selects."""
    selection = Selection.everything(target.shape).select(key)
    region = tuple(index for index in selection.indices if isinstance(index, range) and index.step > 0)
    if len(region) != len(target.shape):
        raise SelectionError(f"region={key!r:.80}; expected integers and slices with positive steps.")
    if array.shape != selection.shape:
        raise ArgumentError(f"The source has shape {array.shape}; region={key!r} has {selection.shape}.")
    if not is_lazy(array):
        array = exact_cast(array, target.dtype, "The source")
    if any(selection.dropped):
        array = array[tuple(None if gone else slice(None) for gone in selection.dropped)]
    return array, region


def _spill_without_caller(
    target: TargetDataset, work: Path, region: tuple[range, ...], blocks: dict[str, Any]
) -> Spill:
    with as_write_error(target.path):
        disk.make_scratch_folder(work)
    return spill_block(target, work, region, blocks)


def _assemble_in_task(assembly: Assembly, work: Path, spills: Sequence[Spill]) -> Path:
    """The journal covers a worker that dies during the change, and `run_once` one that dies after it."""
    run_once(work.name, partial(assembly, spills))
    disk.remove(work)
    remove_abandoned(work.parent)
    return assembly.target.path


def write_dataset(
    assembly: Assembly,
    array: Any,
    region: tuple[range, ...],
    group: h5py.Group | None,
    *,
    compute: bool,
    **options: Any,
) -> Path | Delayed:
    """Write `array` to a region of the assembly's dataset. The options are `progress` and `scheduler`."""
    target, path = assembly.target, assembly.target.path
    blocks = _block_sizes(array)
    if target.chunks and all(cells.step == 1 for cells in region):
        blocks = tuple(map(aligned_to_chunks, blocks, region, target.chunks))
    if group is None:
        storage.make_folder(path.parent)
    # A group may belong to a file that lives in memory.
    is_on_disk = not is_url(path) and (group is None or storage.is_file(path))
    work = temporary_name(path if is_on_disk else disk.temporary_folder() / "h5dist")
    grid, regions = BlockGrid(blocks), {}
    for position in np.ndindex(*map(len, blocks)):
        regions[position] = tuple(cells[key] for cells, key in zip(region, grid.key(position), strict=True))
    options |= {"grids": [Blocks({target.name: array}, blocks, regions)], "compute": compute}
    if not compute:
        finish = partial(_assemble_in_task, replace(assembly, journal=Journal(work)), work)
        return map_blocks_then("to_hdf5", partial(_spill_without_caller, target, work), finish, **options)
    with scratch_folder(work, path):
        spill = partial(spill_block, target, work)
        map_blocks_then("to_hdf5", spill, partial(assembly, group=group), **options)
    remove_abandoned(work.parent)
    return path
