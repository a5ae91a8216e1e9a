"""The compiled kernel, from the sources in `c`.

Its loops release the GIL, and bad input raises `ValueError`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

_Array: TypeAlias = np.ndarray[Any, Any]
# For each axis: the dataset's length, the chunks' length, ascending positions in the dataset, and those of
# the same cells in the array. Positions are a range or an array of int64.
_Axes: TypeAlias = tuple[tuple[int, int, range | _Array, range | _Array], ...]
_Scratch: TypeAlias = Callable[[int], _Array]  # It lends that many bytes of working memory.

def read_chunks(
    file: int | _Array,
    table: tuple[_Array, _Array, _Array, _Array],
    array: _Array,
    axes: _Axes,
    has_shuffle: bool,
    scratch: _Scratch,
    /,
) -> tuple[int, str | None]:
    """Fill an array from the chunks with these numbers, offsets, sizes and masks.

    `file` is a descriptor, or bytes in memory.
    It returns how many it has read, and what is wrong with the next, if there is one.
    """

def code_chunks(
    array: _Array,
    axes: _Axes,
    has_shuffle: bool,
    first: int,
    table: _Array,
    out: _Array,
    scratch: _Scratch,
    /,
) -> int:
    """Code chunks from number `first` on, end to end, while `table` has rows and `out` has `room` for one.

    Each row gets a chunk's size and CRC-32. It returns how many it has coded.
    """

def room(size: int, /) -> int:
    """The bytes of output that coding `size` bytes may need."""

def deflate(data: _Array, planes: int, out: _Array, scratch: _Scratch, /) -> int:
    """Code byte planes as a zlib stream, and return its size."""

def inflate(stream: _Array, out: _Array, scratch: _Scratch, /) -> tuple[int, int]:
    """Decode a zlib stream; return its decoded size, and how many hints proved right."""

def transpose(data: _Array, itemsize: int, out: _Array, to_planes: bool, /) -> None:
    """Shuffle or unshuffle the whole items of `data`."""

def allow_vectors(is_allowed: bool, is_wide_allowed: bool = True, /) -> None: ...
def instructions() -> str:
    """Those in use: "AVX-512", "AVX2" or "plain"."""
