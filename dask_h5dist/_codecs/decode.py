"""From the bytes of an HDF5 chunk to its cells. No step may produce more than the chunk's declared size."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.buffers import Bytes, scratch
from dask_h5dist._codecs.pipeline import (
    CODECS,
    DEFLATE,
    FLETCHER32,
    SHUFFLE,
    CodecError,
    Filter,
    Pipeline,
    Values,
)


def can_decode(step: Filter) -> bool:
    return step.id in CODECS and CODECS[step.id].supports(step.values)


def input_padding(pipeline: Pipeline) -> int:
    """How many trailing bytes to pass to the decoder with a chunk that skips no filter.

    libdeflate ignores them. But it takes the last 25 bytes of its input in a slow loop, and where the top
    plane is constant those would stand for 25 KB.
    """
    return 32 if not kernel.in_use and pipeline and pipeline[-1].id == DEFLATE else 0


class _Stage(NamedTuple):
    decode: Callable[[Bytes, Values, Bytes], Any]
    values: Values
    buffer: Bytes | None  # None if it writes to the destination, or writes nothing.


class Decoder:
    """Decodes chunks of `size` bytes, in the thread that made it."""

    def __init__(self, pipeline: Pipeline, size: int) -> None:
        self._pipeline, self._size = pipeline, size
        self._stages_by_mask: dict[int, list[_Stage]] = {}

    def _stages(self, mask: int) -> list[_Stage]:
        """The filters that a chunk has been through, in the order of decoding."""
        steps = [step for position, step in enumerate(self._pipeline) if not mask >> position & 1]
        stages, capacity, buffers = [], self._size, 0
        for position, step in enumerate(steps):
            buffer = None
            if position and step.id != FLETCHER32:
                buffers += 1
                buffer = scratch(f"stage{buffers % 2}", capacity)
            stages.append(_Stage(CODECS[step.id].decode, step.values, buffer))
            if step.id == FLETCHER32:
                capacity += 4
            elif step.id != SHUFFLE:
                capacity += capacity // 8 + 1024  # A codec can enlarge what a later one is given.
        return stages[::-1]

    def __call__(self, data: Bytes, mask: int, out: Bytes) -> None:
        stages = self._stages_by_mask.get(mask)
        if stages is None:
            stages = self._stages_by_mask[mask] = self._stages(mask)
        try:
            for decode, values, buffer in stages:
                data = decode(data, values, out if buffer is None else buffer)
        except (RuntimeError, ValueError, OverflowError, struct.error) as error:
            raise CodecError(f"it does not decode ({error})") from error
        if len(data) != self._size:
            raise CodecError(f"it decodes to {len(data)} bytes, not {self._size}")
        if not stages or stages[-1].decode is CODECS[FLETCHER32].decode:  # No stage has written to `out`.
            out[:] = data
