"""Joining the arrays of several inputs on axis 0, and comparing those that have no rows."""

from collections.abc import Sequence
from itertools import pairwise, product, starmap

import numpy as np

from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.selection import Selection
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.values import same_values
from dask_h5dist._read.reader import read_source
from dask_h5dist.errors import ArgumentError


def _metadata(dtype: DType) -> object:
    """What NumPy leaves out when it compares types: an enum's members, and what objects stand for."""
    if dtype.names:
        return [_metadata(dtype[name].base) for name in dtype.names]
    metadata = dict(dtype.metadata or {})
    metadata.pop("h5py_encoding", None)
    return {"vlen": bytes} if metadata.get("vlen") is str else metadata


def _common_dtype(a: DType, b: DType) -> DType | None:
    if _metadata(a) != _metadata(b):
        return None
    if a == b or (b.kind != "T" and a == b.newbyteorder()):
        return a
    return np.promote_types(a, b) if a.kind == b.kind and a.kind in "SU" else None


def _shown(dtype: DType) -> str:
    return f"{dtype} {dict(dtype.metadata)}" if dtype.metadata else str(dtype)


def _shifted(piece: Piece, rows: int) -> Piece:
    box = piece.box
    if box:
        first = box.region[0]
        first = (
            range(first.start + rows, first.stop + rows, first.step)
            if isinstance(first, range)
            else first + rows
        )
        box = box._replace(region=(first, *box.region[1:]))
    return piece._replace(start=piece.start + rows, stop=piece.stop + rows, box=box)


def has_rows_first(piece: Piece) -> bool:
    """False if the array has the axes of a variable whose rows are on another than the first."""
    return piece.spec.lead_first or not piece.spec.lead_axis


def _other_bounds(sources: Sequence[Source]) -> list[list[int]] | None:
    """The bounds of all the grids, so that no block is larger than a partition."""
    grids = [source.other_bounds for source in sources if source.other_bounds]
    return [sorted(set().union(*bounds)) for bounds in zip(*grids, strict=True)] or None


def concatenate(sources: Sequence[Source], labels: Sequence[object]) -> Source:
    """Join sources on axis 0. `labels` are what errors call them."""
    first = sources[0]
    if len(sources) == 1:
        return first
    pieces: list[Piece] = []
    dtype, bounds, gaps = first.dtype, [0], []
    for source, label in zip(sources, labels, strict=True):
        if source.pieces and not has_rows_first(piece := source.pieces[0]):
            raise ArgumentError(
                f"{label} has its rows on axis {piece.spec.lead_axis}, so it cannot be joined on axis 0; "
                "open_dataset() and convert() join stores along their rows."
            )
        common = _common_dtype(dtype, source.dtype)
        if not source.shape or source.shape[1:] != first.shape[1:] or common is None:
            raise ArgumentError(
                f"{label} has shape {source.shape} and dtype {_shown(source.dtype)}, so it cannot be joined "
                f"on axis 0 with {labels[0]}, which has {first.shape} and {_shown(first.dtype)}."
            )
        dtype, start = common, bounds[-1]
        pieces += [_shifted(piece, start) for piece in source.pieces if piece.stop > piece.start]
        gaps += [(start + low, start + high, fill) for low, high, fill in source.gaps]
        bounds += [start + stop for stop in (source.bounds or (0, source.shape[0]))[1:] if stop]
    stores = all(source.bounds for source in sources)
    shape = (bounds[-1], *first.shape[1:])
    overlaps = any(source.overlaps for source in sources)
    return Source(
        shape,
        dtype,
        pieces,
        gaps=gaps,
        overlaps=overlaps,
        chunks=first.chunks,
        bounds=bounds if stores else None,
        other_bounds=_other_bounds(sources),
    )


def same_arrays(a: Source, b: Source) -> bool:
    """Whether two arrays have the same values. One in partitions is compared a partition at a time."""
    if a.shape != b.shape:
        return False
    cut = b if a.bounds is None else a
    if cut.bounds is None:
        return same_values(read_source(a), read_source(b))
    spans = (starmap(slice, pairwise(bounds)) for bounds in (cut.bounds, *(cut.other_bounds or ())))
    regions = map(Selection.everything(a.shape).select, product(*spans))
    return all(same_values(read_source(a, region), read_source(b, region)) for region in regions)
