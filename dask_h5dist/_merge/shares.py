"""Which of a partition's chunks a merge copies as they are, and which it re-encodes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dask_h5dist._codecs.encode import Coded, encode_array
from dask_h5dist._codecs.pipeline import pipeline_for, same_coding
from dask_h5dist._hdf5.layout import NO_CHUNKS, ChunkTable
from dask_h5dist._merge.job import MergeJob, Part
from dask_h5dist._model.dtypes import to_stored
from dask_h5dist._read.pieces import OpenPiece
from dask_h5dist._read.reader import read_rows
from dask_h5dist._read.verify import chunk_numbers

_SLAB_BYTES = 16 << 20


class PartChunks(NamedTuple):
    """A part's chunks of one variable: first those copied, then those re-encoded."""

    first_band: int
    copied: ChunkTable  # In C order.
    reencoded: range  # Rows of the whole array.


def chunks_of(job: MergeJob, opened: OpenPiece) -> PartChunks:
    piece, layout = opened.piece, opened.layout
    variable = job.schema.variables[piece.spec.dataset]
    size = variable.chunks[0]
    first, end = -(-piece.start // size) * size, min(-(-piece.stop // size) * size, job.rows)
    copied, boundary = NO_CHUNKS, first
    if (
        layout.reason is None
        and layout.contiguous is None
        and layout.chunks == variable.chunks
        and (piece.start - piece.offset) % size == 0
        and same_coding(layout.pipeline, pipeline_for(job.schema.compression, variable.dtype.itemsize))
    ):
        whole = end if end == piece.stop else max(first, piece.stop // size * size)
        shift = piece.offset - piece.start
        found, table = layout.locate(
            chunk_numbers(layout, (range(first + shift, whole + shift), *piece.cells[1:]))
        )
        # Where a chunk is absent, the reader knows whether that is damage or a fill value.
        if first < whole and found.all():
            copied, boundary = table, whole
    return PartChunks(first // size, copied, range(boundary, end))


def reencode(job: MergeJob, part: Part, name: str, rows: range) -> Iterator[Coded]:
    source, variable = part.sources[name], job.schema.variables[name]
    pipeline = pipeline_for(job.schema.compression, variable.dtype.itemsize)
    band_bytes = variable.chunks[0] * int(np.prod(variable.shape)) * variable.dtype.itemsize
    # A foreign partition may be one chunk, which every slab would decode anew.
    step = (
        variable.chunks[0] * max(1, _SLAB_BYTES // band_bytes) if source.pieces[0].tag else max(1, len(rows))
    )
    for start in range(rows.start, rows.stop, step):
        slab = read_rows(source, range(start, min(start + step, rows.stop)))
        yield from encode_array(to_stored(slab), variable.chunks, pipeline)
