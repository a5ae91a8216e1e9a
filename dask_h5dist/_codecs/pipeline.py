"""Filter pipelines as HDF5 records them, and the ones we write."""

import struct
from typing import Any, NamedTuple, TypeAlias

import imagecodecs

from dask_h5dist._codecs.buffers import Bytes, scratch
from dask_h5dist.errors import ArgumentError

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 32000, 32001, 32004, 32008, 32015

CODECS = {"gzip": DEFLATE, "zstd": ZSTD, "lzf": LZF}


class Filter(NamedTuple):
    id: int
    values: tuple[int, ...] = ()


Pipeline: TypeAlias = tuple[Filter, ...]


class CodecError(Exception):
    """Bytes that do not decode to a chunk. The reader adds which file they came from."""


def parse_compression(compression: Any) -> str | None:
    if compression is None or (isinstance(compression, str) and compression in CODECS):
        return compression
    raise ArgumentError(f"compression={compression!r}; expected 'gzip', 'zstd', 'lzf' or None.")


def pipeline_for(compression: str | None, itemsize: int) -> Pipeline:
    """Our pipeline for a codec. Each ends in a checksum: gzip carries its own Adler-32."""
    if compression is None:
        return (Filter(FLETCHER32),)
    shuffle = (Filter(SHUFFLE, (itemsize,)),) if itemsize > 1 else ()
    codec = Filter(CODECS[compression], () if compression == "lzf" else (1,))
    return (*shuffle, codec) if compression == "gzip" else (*shuffle, codec, Filter(FLETCHER32))


def same_coding(a: Pipeline, b: Pipeline) -> bool:
    """Whether chunks of one pipeline are valid in the other. Levels do not matter to a decoder."""
    return [f if f.id == SHUFFLE else f.id for f in a] == [f if f.id == SHUFFLE else f.id for f in b]


_Values = tuple[int, ...]
_BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD = 2, 3


def _fletcher32(data: Bytes) -> Bytes:
    body, stored = data[:-4], data[-4:].tobytes()
    found = struct.pack("<I", imagecodecs.h5checksum_fletcher32(body))
    # HDF5 before 1.6.3 swapped the bytes of each half, and the library still accepts that.
    if stored != found and stored != bytes(found[k] for k in (1, 0, 3, 2)):
        raise CodecError("its Fletcher-32 checksum is wrong")
    return body


def _blosc(data: Bytes, values: _Values, out: Bytes) -> Any:
    # Blosc trusts the length in its header and would read past the buffer.
    if struct.unpack_from("<I", data.data, 12)[0] > len(data):
        raise CodecError("it is shorter than its Blosc header says")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def _lz4(data: Bytes, values: _Values, out: Bytes) -> Any:
    size, block = struct.unpack_from(">QI", data.data)
    if size > len(out) or (size and not block):
        raise CodecError(f"its header declares {size} bytes in blocks of {block}")
    _blocks(data, out[:size], block, imagecodecs.lz4_decode, may_be_stored=True)
    return out[:size]


def _blocks(data: Bytes, out: Bytes, block: int, decode: Any, *, may_be_stored: bool) -> int:
    """Fill `out` from the length-prefixed blocks after a 12-byte header; return where they end."""
    at, memory = 12, data.data
    for start in range(0, len(out), block):
        target = out[start : start + block]
        (length,) = struct.unpack_from(">I", memory, at)
        source = data[at + 4 : at + 4 + length]
        at += 4 + length
        if may_be_stored and length == len(target):
            target[:] = source
        elif len(decode(source, out=target)) != len(target):
            raise CodecError("one of its blocks is short")
    return at


def _bitshuffle(data: Bytes, values: _Values, out: Bytes) -> Any:
    itemsize, block, codec = (*values, 0, 0)[2:5]
    if codec:
        size, block_bytes = struct.unpack_from(">QI", data.data)
        if size > len(out) or not block_bytes or block_bytes % (8 * itemsize):
            raise CodecError(f"its header declares {size} bytes in blocks of {block_bytes}")
        block, planes = block_bytes // itemsize, scratch("bits", size)
        whole = size - size % (8 * itemsize)  # The last few items are neither shuffled nor compressed.
        decode = imagecodecs.lz4_decode if codec == _BITSHUFFLE_LZ4 else imagecodecs.zstd_decode
        at = _blocks(data, planes[:whole], block_bytes, decode, may_be_stored=False)
        planes[whole:] = data[at : at + size - whole]
        data = planes
    out = out[: len(data)]
    imagecodecs.bitshuffle_decode(data.data, itemsize=itemsize, blocksize=block, out=out.data)
    return out
