"""Filter pipelines as HDF5 records them, and the ones we write."""

from typing import Any, NamedTuple, TypeAlias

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
