"""The table of codecs, `CODECS`, and the filter pipelines that are made of them.

The encoder, the decoder, the values of `compression=` and the names in listings all come from that table.
A new value of `compression=` also belongs in the type `Compression` and in the command's choices.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import imagecodecs

from dask_h5dist._codecs import kernel
from dask_h5dist._codecs.buffers import Bytes, scratch
from dask_h5dist._codecs.byteshuffle import shuffle_bytes, unshuffle_bytes
from dask_h5dist._codecs.deflate import Deflater, inflate
from dask_h5dist._model.schema import Compressor
from dask_h5dist.errors import ArgumentError

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
LZF, BLOSC, LZ4, BITSHUFFLE, ZSTD = 32000, 32001, 32004, 32008, 32015
_BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD = 2, 3
_BITSHUFFLE_VERSION = (0, 5)
_BITSHUFFLE_BLOCK_BYTES = 8192  # What the filter takes for a block size of 0.
_LZ4_BLOCK_BYTES = 1 << 30  # Likewise.

Values: TypeAlias = tuple[int, ...]  # The parameters that HDF5 records with a filter.


class Filter(NamedTuple):
    """One step of a dataset's pipeline, as HDF5 records it."""

    id: int
    values: Values = ()


Pipeline: TypeAlias = tuple[Filter, ...]


class CodecError(Exception):
    """Bytes that do not decode to a chunk. The reader adds which file they came from."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Codec:
    """Our implementation of one HDF5 filter."""

    name: str
    # From the coded bytes, the filter's values and a buffer for the result, to the decoded bytes.
    decode: Callable[[Bytes, Values, Bytes], Any]
    supports: Callable[[Values], bool] = lambda values: True  # With other values, h5py reads the dataset.
    # From the bytes, the filter's values, their number of byte planes and the array's deflater, to the parts
    # of the coded chunk, or to None, which skips the filter for this chunk. A codec without it is only read.
    encode: Callable[[Bytes, Values, int, Deflater], list[Any] | None] | None = None
    compression_values: Values | None = None  # If given, `compression=name` writes the filter with them.
    has_checksum: bool = False  # If not, Fletcher-32 follows it in the pipelines that we write.
    # Whether `encode` gives the same bytes each time, in any thread or process. If so, a deleting merge saves
    # space by coding chunks twice, in place of spilling them.
    is_repeatable: bool = False


def _encode_zstd(data: Bytes, values: Values, planes: int, deflater: Deflater) -> list[Any]:
    return [imagecodecs.zstd_encode(data, level=1, out=scratch("coded", len(data) * 9 // 8 + 1024))]


def _encode_lzf(data: Bytes, values: Values, planes: int, deflater: Deflater) -> list[Any] | None:
    try:
        return [imagecodecs.lzf_encode(data, out=scratch("coded", len(data)))]
    except imagecodecs.LzfError:
        return None  # It did not shrink. h5py's filter stores such chunks as they are, too.


def _encode_blocks(data: Bytes, size: int, block: int, encode: Any, *, may_be_stored: bool) -> list[Any]:
    """The reverse of `_decode_blocks`, with the header of a chunk of `size` bytes."""
    parts: list[Any] = [struct.pack(">QI", size, block)]
    memory = data.data
    for start in range(0, len(data), block):
        plain = memory[start : start + block]
        coded = encode(plain)
        coded = plain if may_be_stored and len(coded) >= len(plain) else coded
        parts += struct.pack(">I", len(coded)), coded
    return parts


def _encode_lz4(data: Bytes, values: Values, planes: int, deflater: Deflater) -> list[Any]:
    block = min(len(data), (*values, 0)[0] or _LZ4_BLOCK_BYTES)
    return _encode_blocks(data, len(data), block, imagecodecs.lz4_encode, may_be_stored=True)


def _encode_bitshuffle(data: Bytes, values: Values, planes: int, deflater: Deflater) -> list[Any]:
    itemsize, block, codec = (*values, 0, 0)[2:5]
    block = block or max(128, _BITSHUFFLE_BLOCK_BYTES // itemsize // 8 * 8)
    bits, whole = scratch("bits", len(data)), len(data) - len(data) % (8 * itemsize)
    imagecodecs.bitshuffle_encode(data.data, itemsize=itemsize, blocksize=block, out=bits.data)
    if not codec:
        return [bits]
    encode = imagecodecs.lz4_encode if codec == _BITSHUFFLE_LZ4 else imagecodecs.zstd_encode
    parts = _encode_blocks(bits[:whole], len(data), block * itemsize, encode, may_be_stored=False)
    return [b"".join([*parts, bits[whole:].data])]


def _fletcher32(data: Bytes) -> bytes:
    return struct.pack("<I", imagecodecs.h5checksum_fletcher32(data))


def _decode_fletcher32(data: Bytes, values: Values, out: Bytes) -> Bytes:
    """Unlike the other decoders, it returns a view of `data` and leaves `out` alone."""
    body, stored = data[:-4], data[-4:].tobytes()
    found = _fletcher32(body)
    # HDF5 before 1.6.3 swapped the bytes of each half, and the library still accepts that.
    if stored != found and stored != bytes(found[k] for k in (1, 0, 3, 2)):
        raise CodecError("its Fletcher-32 checksum is wrong")
    return body


def _decode_blosc(data: Bytes, values: Values, out: Bytes) -> Any:
    # Blosc trusts the length in its header and would read past the buffer.
    if struct.unpack_from("<I", data.data, 12)[0] > len(data):
        raise CodecError("it is shorter than its Blosc header says")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


def _decode_lz4(data: Bytes, values: Values, out: Bytes) -> Any:
    size, block = struct.unpack_from(">QI", data.data)
    if size > len(out) or (size and not block):
        raise CodecError(f"its header declares {size} bytes in blocks of {block}")
    _decode_blocks(data, out[:size], block, imagecodecs.lz4_decode, may_be_stored=True)
    return out[:size]


def _decode_blocks(data: Bytes, out: Bytes, block: int, decode: Any, *, may_be_stored: bool) -> int:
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


def _decode_bitshuffle(data: Bytes, values: Values, out: Bytes) -> Any:
    itemsize, block, codec = (*values, 0, 0)[2:5]
    if codec:
        size, block_bytes = struct.unpack_from(">QI", data.data)
        if size > len(out) or not block_bytes or block_bytes % (8 * itemsize):
            raise CodecError(f"its header declares {size} bytes in blocks of {block_bytes}")
        block, planes = block_bytes // itemsize, scratch("bits", size)
        whole = size - size % (8 * itemsize)  # The last few items are neither shuffled nor compressed.
        decode = imagecodecs.lz4_decode if codec == _BITSHUFFLE_LZ4 else imagecodecs.zstd_decode
        at = _decode_blocks(data, planes[:whole], block_bytes, decode, may_be_stored=False)
        planes[whole:] = data[at : at + size - whole]
        data = planes
    out = out[: len(data)]
    imagecodecs.bitshuffle_decode(data.data, itemsize=itemsize, blocksize=block, out=out.data)
    return out


def _supports_bitshuffle(values: Values) -> bool:
    itemsize, _, codec = (*values, 0, 0, 0, 0, 0)[2:5]
    return itemsize > 0 and codec in (0, _BITSHUFFLE_LZ4, _BITSHUFFLE_ZSTD)


CODECS: dict[int, Codec] = {
    DEFLATE: Codec(
        name="gzip",
        decode=lambda data, values, out: inflate(data, out),
        encode=lambda data, values, planes, deflater: deflater(data, planes),
        compression_values=(1,),
        has_checksum=True,  # Adler-32.
        is_repeatable=True,  # By the kernel. What ISA-L codes in its place is `padded` to the planned size.
    ),
    ZSTD: Codec(
        name="zstd",
        decode=lambda data, values, out: imagecodecs.zstd_decode(data, out=out),
        encode=_encode_zstd,
        compression_values=(1,),
        is_repeatable=True,
    ),
    LZF: Codec(
        name="lzf",
        decode=lambda data, values, out: imagecodecs.lzf_decode(data, out=out),
        encode=_encode_lzf,
        compression_values=(),
    ),
    SHUFFLE: Codec(
        name="shuffle",
        decode=lambda data, values, out: unshuffle_bytes(data, values[0], out),
        supports=lambda values: len(values) == 1 and values[0] > 0,
        encode=lambda data, values, planes, deflater: [
            shuffle_bytes(data, planes, scratch("planes", len(data)))
        ],
        is_repeatable=True,
    ),
    FLETCHER32: Codec(
        name="fletcher32",
        decode=_decode_fletcher32,
        encode=lambda data, values, planes, deflater: [data, _fletcher32(data)],
        is_repeatable=True,
    ),
    BLOSC: Codec(name="blosc", decode=_decode_blosc),
    LZ4: Codec(name="lz4", decode=_decode_lz4, encode=_encode_lz4, compression_values=(), is_repeatable=True),
    BITSHUFFLE: Codec(
        name="bitshuffle",
        decode=_decode_bitshuffle,
        supports=_supports_bitshuffle,
        encode=_encode_bitshuffle,
        compression_values=(),  # They depend on the type, so `pipeline_for` gives them.
        is_repeatable=True,
    ),
}
COMPRESSIONS = {
    codec.name: Filter(number, codec.compression_values)
    for number, codec in CODECS.items()
    if codec.compression_values is not None
}


def parse_compression(compression: Any) -> str | None:
    if compression is None or (isinstance(compression, str) and compression in COMPRESSIONS):
        return compression
    names = ", ".join(map(repr, COMPRESSIONS))
    raise ArgumentError(f"compression={compression!r}; expected {names} or None.")


def pipeline_for(compression: Compressor | str | None, itemsize: int) -> Pipeline:
    """The pipeline that we write for a compressor, or a value of `compression=`. Each ends in a checksum."""
    codec, level, shuffle = compression if isinstance(compression, Compressor) else Compressor(compression)
    if codec is None:
        return (Filter(FLETCHER32),)
    step = COMPRESSIONS[codec]
    if step.id == BITSHUFFLE:  # It takes the place of the byte shuffle.
        return Filter(BITSHUFFLE, (*_BITSHUFFLE_VERSION, itemsize, 0, _BITSHUFFLE_LZ4)), Filter(FLETCHER32)
    step = step._replace(values=(level,)) if step.values else step
    steps = (Filter(SHUFFLE, (itemsize,)), step) if shuffle and itemsize > 1 else (step,)
    return steps if CODECS[step.id].has_checksum else (*steps, Filter(FLETCHER32))


def suits_kernel(pipeline: Pipeline, itemsize: int, chunk_bytes: int) -> bool:
    """Whether the kernel's loops can take whole batches of these chunks: gzip, after a shuffle or alone."""
    return (
        kernel.in_use
        and 0 < chunk_bytes <= kernel.MAX_CHUNK_BYTES
        and pipeline[:-1] in ((), (Filter(SHUFFLE, (itemsize,)),))
        and [step.id for step in pipeline[-1:]] == [DEFLATE]
    )


def codec_for(compression: str | None) -> Codec:
    """The codec that decides the size of a chunk, for a value of `compression=`."""
    return CODECS[FLETCHER32 if compression is None else COMPRESSIONS[compression].id]


def _for_decoder(step: Filter) -> Filter:
    """The step with only those values that decoding depends on."""
    if step.id == BITSHUFFLE:
        return step._replace(values=(*step.values, 0, 0)[2:5])
    return step if step.id == SHUFFLE else Filter(step.id)


def same_coding(a: Pipeline, b: Pipeline) -> bool:
    """Whether chunks of one pipeline are valid in the other. Levels do not matter to a decoder."""
    return list(map(_for_decoder, a)) == list(map(_for_decoder, b))
