"""The choice of Dask blocks for a view."""

import math
from itertools import pairwise
from typing import Any

import dask
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from dask_h5dist._dask.compat import Chunks
from dask_h5dist._model.dtypes import memory_itemsize
from dask_h5dist._model.selection import Index
from dask_h5dist._read.view import View
from dask_h5dist.errors import ArgumentError


def usual_block_bytes() -> int:
    return int(parse_bytes(dask.config.get("array.chunk-size")))


def cut(index: Index, bounds: Any) -> tuple[int, ...]:
    """Block sizes for positions on an axis whose stored blocks start at `bounds`."""
    if len(index) < 2:
        return (len(index),)
    edges = np.asarray(bounds, np.int64)
    backwards = index[0] > index[-1]
    ascending = index[::-1] if backwards else index
    if isinstance(ascending, range):
        below = np.clip(-((ascending.start - edges) // ascending.step), 0, len(ascending))
    elif (ascending[1:] >= ascending[:-1]).all():
        below = ascending.searchsorted(edges)
    else:
        return _equal_blocks(len(index), int(np.diff(edges).max()))
    sizes = np.diff(below)
    sizes = sizes[sizes > 0]
    if not isinstance(index, range):  # Repeats must not make a block of any size.
        longest = int(np.diff(edges).max())
        sizes = np.array([part for size in sizes.tolist() for part in _equal_blocks(size, longest)])
    return tuple((sizes[::-1] if backwards else sizes).tolist())


def _equal_blocks(length: int, size: int) -> tuple[int, ...]:
    return (size,) * (length // size) + ((length % size,) if length % size else ())


def block_shape(
    shape: tuple[int, ...], stored: tuple[int, ...] | None, itemsize: int, limit: int
) -> list[int]:
    """Whole multiples of the stored chunks within `limit` bytes, filling the last axes first."""
    block = [max(1, min(size, n)) for size, n in zip(stored or (1,) * len(shape), shape, strict=True)]
    for axis in reversed(range(len(shape))):
        times = max(1, limit // (itemsize * math.prod(block)))
        block[axis] = max(1, min(block[axis] * times, shape[axis]))
    return block


def default_chunks(view: View) -> Chunks:
    """A store's partitions; otherwise multiples of the stored chunks near Dask's configured size."""
    source, selection = view.source, view.selection
    if source.bounds is not None:
        edges = [source.bounds, *(source.other_bounds or ((0, size) for size in source.shape[1:]))]
    else:
        itemsize = memory_itemsize(source.dtype)
        limit = usual_block_bytes()
        block = block_shape(source.shape, source.chunks, itemsize, limit)
        edges = [[*range(0, size, step), size] for size, step in zip(source.shape, block, strict=True)]
        if len(source.pieces) > 1 and not source.boxed:
            edges[0] = _edges_by_piece(view, block[0])
    return tuple(cut(selection.indices[axis], edges[axis]) for axis in selection.kept)


def _edges_by_piece(view: View, step: int) -> list[int]:
    """Each file has its own grid of chunks, so blocks start anew with each."""
    starts = sorted({0, *(piece.start for piece in view.source.pieces), view.source.shape[0]})
    return [edge for start, stop in pairwise(starts) for edge in range(start, stop, step)] + starts[-1:]


def parse_blocks(view: View, chunks: Any) -> Chunks:
    default = default_chunks(view)
    if chunks is None:
        return default
    stored = view.source.chunks
    previous = stored and tuple(stored[axis] for axis in view.selection.kept)
    if isinstance(chunks, dict):
        chunks = tuple(chunks.get(axis, chunks.get(axis - len(default), d)) for axis, d in enumerate(default))
    try:
        dtype = np.dtype(f"V{memory_itemsize(view.dtype)}")
        parsed: Chunks = normalize_chunks(chunks, view.shape, dtype=dtype, previous_chunks=previous)
        if any(size < 0 for sizes in parsed for size in sizes) or tuple(map(sum, parsed)) != view.shape:
            raise ValueError("sizes must be positive")
    except (ValueError, TypeError, ZeroDivisionError, AssertionError) as error:
        raise ArgumentError(
            f"chunks={chunks!r} does not suit an array of shape {view.shape}: {error}"
        ) from error
    return parsed
