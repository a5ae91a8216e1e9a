"""Coding chunks at the level that their variable asks for. `encode` has the fastest level of each codec."""

from collections.abc import Iterator

import imagecodecs
import numpy as np

from dask_h5dist._codecs.encode import Coded, encode, encode_array
from dask_h5dist._codecs.pipeline import DEFLATE, ZSTD, Filter, Pipeline
from dask_h5dist._model.dtypes import Array

_ENCODERS = {DEFLATE: imagecodecs.deflate_encode, ZSTD: imagecodecs.zstd_encode}


def _level(step: Filter) -> int:
    """HDF5 records it unsigned, and zstd has negative ones."""
    return int(np.uint32(step.values[0]).view(np.int32)) if step.id in _ENCODERS and step.values else 1


def encode_at_level(values: Array, chunks: tuple[int, ...], pipeline: Pipeline) -> Iterator[Coded]:
    """As `encode_array`."""
    position = next((n for n, step in enumerate(pipeline) if _level(step) > 1), None)
    if position is None:
        yield from encode_array(values, chunks, pipeline)
        return
    before, step, after = pipeline[:position], pipeline[position], pipeline[position + 1 :]
    # Both generators use the same scratch memory, so each result is copied before the other goes on.
    quick = (Coded([b"".join(chunk.parts)], chunk.mask) for chunk in encode_array(values, chunks, pipeline))
    for fastest, chunk in zip(quick, encode_array(values, chunks, before), strict=True):
        coded = _ENCODERS[step.id](b"".join(chunk.parts), level=_level(step))
        rest = encode(np.frombuffer(coded, np.uint8), after) if after else Coded([coded])
        thorough = Coded(rest.parts, chunk.mask | rest.mask << position + 1)
        # Level 1 codes each byte plane as suits it, which on noisy data can beat a closer search.
        yield thorough if thorough.size < fastest.size else fastest
