"""From the bytes of an HDF5 chunk to its cells. No step may produce more than the chunk's declared size."""

import struct
from collections.abc import Callable
from typing import Any

import imagecodecs

from dask_h5dist._codecs import pipeline as ids
from dask_h5dist._codecs.buffers import Bytes, scratch
from dask_h5dist._codecs.byteshuffle import unshuffle
from dask_h5dist._codecs.pipeline import (
    _BITSHUFFLE_LZ4,
    _BITSHUFFLE_ZSTD,
    CodecError,
    Filter,
    Pipeline,
    _bitshuffle,
    _blosc,
    _fletcher32,
    _lz4,
    _Values,
)

_DECODERS: dict[int, Callable[[Bytes, _Values, Bytes], Any]] = {
    ids.DEFLATE: lambda data, values, out: imagecodecs.deflate_decode(data, out=out),
    ids.SHUFFLE: lambda data, values, out: unshuffle(data, values[0], out),
    ids.ZSTD: lambda data, values, out: imagecodecs.zstd_decode(data, out=out),
    ids.LZF: lambda data, values, out: imagecodecs.lzf_decode(data, out=out),
    ids.LZ4: _lz4,
    ids.BLOSC: _blosc,
    ids.BITSHUFFLE: _bitshuffle,
}


def can_decode(step: Filter) -> bool:
    if step.id == ids.SHUFFLE:
        return len(step.values) == 1 and step.values[0] > 0
    if step.id == ids.BITSHUFFLE:
        known = (0, _BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD)
        return len(step.values) >= 3 and step.values[2] > 0 and (*step.values, 0, 0)[4] in known
    return step.id == ids.FLETCHER32 or step.id in _DECODERS


def input_padding(pipeline: Pipeline) -> int:
    """How many bytes past the end of a chunk that skips no filter had best be decoded with it.

    libdeflate ignores them. But it takes the last 25 bytes of its input in a slow loop, and where the top
    plane is constant those would stand for 25 KB.
    """
    return 32 if pipeline and pipeline[-1].id == ids.DEFLATE else 0


class Decoder:
    """Decodes chunks of `size` bytes, in the thread that made it."""

    def __init__(self, pipeline: Pipeline, size: int) -> None:
        self._pipeline, self._size = pipeline, size
        self._plans: dict[int, list[tuple[Any, _Values, Bytes | None]]] = {}

    def _plan(self, mask: int) -> list[tuple[Any, _Values, Bytes | None]]:
        steps = [step for position, step in enumerate(self._pipeline) if not mask >> position & 1]
        plan: list[tuple[Any, _Values, Bytes | None]] = []
        room, buffers = self._size, 0
        for position, step in enumerate(steps):
            if step.id == ids.FLETCHER32:
                plan.append((None, (), None))
                room += 4
                continue
            buffers += position > 0
            target = scratch(f"stage{buffers % 2}", room) if position else None
            plan.append((_DECODERS[step.id], step.values, target))
            if step.id != ids.SHUFFLE:
                room += room // 8 + 1024  # A codec can enlarge what a later one is given.
        return plan[::-1]

    def __call__(self, data: Bytes, mask: int, out: Bytes) -> None:
        plan = self._plans.get(mask)
        if plan is None:
            plan = self._plans[mask] = self._plan(mask)
        landed = False
        try:
            for decode, values, target in plan:
                if decode is None:
                    data = _fletcher32(data)
                else:
                    landed = target is None
                    data = decode(data, values, out if target is None else target)
        except (RuntimeError, ValueError, OverflowError, struct.error) as error:
            raise CodecError(f"it does not decode ({error})") from error
        if len(data) != self._size:
            raise CodecError(f"it decodes to {len(data)} bytes, not {self._size}")
        if not landed:
            out[:] = data
