"""The keys of xarray's `encoding` that say how a variable is chunked and compressed."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from dask_h5dist._model.arguments import as_integer, parse_count
from dask_h5dist._model.chunking import MAX_CHUNK_BYTES
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.schema import Compressor
from dask_h5dist.errors import ArgumentError, UnsupportedError

CHUNK_KEYS = ("chunksizes", "chunks")  # netCDF's and Zarr's.
_CODEC_KEYS = ("compression", "zlib", "zstd", "contiguous", "compressor", "compressors")
_LEVEL_KEYS = ("complevel", "compression_opts")
_FOREIGN_CODECS = ("szip", "bzip2", "blosc")
STORAGE_KEYS = (
    *CHUNK_KEYS,
    *_CODEC_KEYS,
    *_LEVEL_KEYS,
    *_FOREIGN_CODECS,
    "shuffle",
    "fletcher32",
    "text_width",
)

_CODECS = {"zlib": "gzip", "gzip": "gzip", "zstd": "zstd", "lzf": "lzf"}
_HIGHEST_LEVELS = {"gzip": 9, "zstd": 22}
_NETCDF_LEVEL = 4  # What netCDF takes for a codec without a level.


class Preferences(NamedTuple):
    """What an encoding asks of the store for one array."""

    chunks: tuple[int, ...] | None = None  # With the rows first.
    compressor: Compressor | None = None
    fill: Array | None = None  # For unwritten cells.
    text_width: int | Literal["auto"] | None = None


def text_width_in(encoding: Mapping[str, Any], what: str) -> int | Literal["auto"] | None:
    width = encoding.get("text_width")
    if isinstance(width, str) and width == "auto":
        return "auto"
    if width is not None and not 0 < (as_integer(width) or 0) <= MAX_CHUNK_BYTES:
        raise ArgumentError(
            f"The text_width of {what} is {shown(width)}; expected 'auto', or a number of bytes up to 1 GiB."
        )
    return as_integer(width)


def parse_encodings(given: Any, expected: str = "a mapping") -> dict[Any, dict[str, Any]]:
    """`encoding=` by variable, or for a tree by group. As in xarray, each is anything that `dict` takes."""
    try:
        return {name: dict(own) for name, own in given.items()}
    except (AttributeError, TypeError, ValueError):
        raise ArgumentError(
            f"encoding={shown(given)}; expected {expected} whose values must be castable to dicts."
        ) from None


def chunks_in(encoding: Mapping[str, Any], shape: tuple[int, ...], what: str) -> tuple[int, ...] | None:
    given = next((encoding[key] for key in CHUNK_KEYS if encoding.get(key) is not None), None)
    if given is None or not shape:
        return None
    sizes = [
        as_integer(size) for size in (given if isinstance(given, tuple | list) else [given] * len(shape))
    ]
    if len(sizes) != len(shape) or any(size is None or (size < 1 and size != -1) for size in sizes):
        raise ArgumentError(f"The chunks of {what} are {shown(given)}; expected {len(shape)} positive sizes.")
    return tuple(
        size if size and size > 0 else max(1, length) for size, length in zip(sizes, shape, strict=True)
    )


def _foreign_codec(encoding: Mapping[str, Any]) -> Any:
    named = [key for key in (*_FOREIGN_CODECS, "compressor", "compressors") if encoding.get(key)]
    codec = encoding.get("compression")
    is_known = not codec or (isinstance(codec, str) and codec in _CODECS)
    return next(iter(named), None) if is_known else codec


def compressor_in(
    encoding: Mapping[str, Any], default: str | None, what: str, *, is_explicit: bool
) -> Compressor | None:
    """None where the group's codec serves.

    A variable from an uncompressed file has `zlib=False`, so only the caller's own encoding means "none".
    """
    if (foreign := _foreign_codec(encoding)) and is_explicit:
        raise UnsupportedError(
            f"The encoding of {what} asks for {foreign!r}; a store takes compression='zlib', 'zstd' or 'lzf'."
        )
    names = [encoding.get("compression"), *(key for key in ("zlib", "zstd") if encoding.get(key))]
    codec = None if foreign else next((_CODECS[name] for name in names if name), None)
    level = next((encoding[key] for key in _LEVEL_KEYS if encoding.get(key) is not None), None)
    if codec is not None:
        level = _NETCDF_LEVEL if level is None else level
    elif ("compression" in encoding and not encoding["compression"]) or (
        is_explicit
        and any(key in encoding and bool(encoding[key]) == (key == "contiguous") for key in _CODEC_KEYS)
    ):  # No engine reports that of a file.
        return Compressor(None)
    elif is_explicit and (level is not None or "shuffle" in encoding):
        codec = default
    else:
        return None
    if codec == "gzip" and level == 0:
        return Compressor(None) if is_explicit else None
    if codec in _HIGHEST_LEVELS and level is not None:
        level = level if is_explicit else min(max(1, level), _HIGHEST_LEVELS[codec])
        level = parse_count(level, f"The complevel of {what}", 1, _HIGHEST_LEVELS[codec] + 1)
    else:
        level = 1
    return Compressor(codec, level, bool(encoding.get("shuffle", True)))


def keys_of(compressor: Compressor) -> dict[str, Any]:
    """A compressor as xarray's engines report it, and take it again."""
    codec, level, shuffle = compressor
    keys = {"zlib": codec == "gzip", "zstd": codec == "zstd", "shuffle": shuffle and codec is not None}
    keys_of_others = {"compression": codec} if codec in ("zstd", "lzf") else {}
    return {**keys, **keys_of_others, "complevel": level if codec in _HIGHEST_LEVELS else 0}
