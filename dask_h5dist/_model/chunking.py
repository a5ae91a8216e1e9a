"""The choice of HDF5 chunk shapes."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from dask_h5dist._model.grid import lengths_of
from dask_h5dist.errors import ArgumentError

TARGET_BYTES = 1 << 20
# HDF5 1.x cannot hold a chunk of 4 GiB, and the codec libraries count bytes in 32 signed bits.
MAX_CHUNK_BYTES = 1 << 30
# Chunks that are much smaller, so as to divide the partitions, would slow every read to speed up one merge.
_MAX_SHRINK = 16


def _even(length: int, limit: int) -> int:
    """The size that cuts `length` into the fewest equal parts of at most `limit`."""
    return -(-length // -(-length // limit))


def fit_chunks(shape: Sequence[int], itemsize: int, limit: int = TARGET_BYTES) -> tuple[int, ...]:
    """A chunk of at most `limit` bytes that is one contiguous range of a C-ordered array."""
    sizes = [max(1, size) for size in shape]
    return tuple(
        _even(size, max(1, limit // (itemsize * math.prod(sizes[axis + 1 :]))))
        for axis, size in enumerate(sizes)
    )


def choose_chunks(row_shape: Sequence[int], itemsize: int, bounds: Sequence[int] | None) -> tuple[int, ...]:
    """Chunks of about 1 MiB whose rows, where possible, divide the start of every partition.

    A merge can copy such chunks as they are. `bounds` is None where lengths are not yet known.
    """
    whole_row = tuple(max(1, size) for size in row_shape)
    row_bytes = itemsize * math.prod(whole_row)
    if row_bytes > TARGET_BYTES * 3 // 2:
        return (1, *fit_chunks(row_shape, itemsize))
    target = max(1, TARGET_BYTES // row_bytes)
    if bounds is None or len(bounds) < 2:
        return (target, *whole_row)
    longest = max(lengths_of(bounds))
    if len(bounds) == 2:
        return (_even(longest, target), *whole_row)
    wanted = min(target, longest)
    best = _nearest_divisor(bounds, wanted)
    return (best if _MAX_SHRINK * best >= wanted else wanted, *whole_row)


def _nearest_divisor(bounds: Sequence[int], wanted: int) -> int:
    """The chunk length nearest to `wanted` that divides the start of every partition on an axis."""
    step, most = math.gcd(*bounds[:-1]), min(2 * wanted, max(lengths_of(bounds)))
    small = [n for n in range(1, min(math.isqrt(step), most) + 1) if step % n == 0]
    divisors = [n for n in (*small, *(step // n for n in small)) if n <= most]
    return min(divisors, key=lambda n: max(n / wanted, wanted / n))


def choose_grid_chunks(edges: Sequence[Sequence[int]], itemsize: int) -> tuple[int, ...]:
    """As `choose_chunks`, for partitions that have these bounds on each axis."""
    longest = [max([1, *lengths_of(bounds)]) for bounds in edges]
    chunks, cells = [], max(1, TARGET_BYTES // itemsize)
    for bounds, length in zip(reversed(edges), reversed(longest), strict=True):
        wanted = min(length, max(1, cells))
        chunks.append(_nearest_divisor(bounds, wanted) if len(bounds) > 2 else _even(length, wanted))
        cells //= chunks[-1]
    free = fit_chunks(longest, itemsize)
    return tuple(reversed(chunks)) if _MAX_SHRINK * math.prod(chunks) >= math.prod(free) else free


def parse_chunks(chunks: Any, row_shape: Sequence[int], itemsize: int, name: str) -> tuple[int, ...]:
    """A chunk shape given by the user: a size for every axis, or rows alone."""
    expected = f"expected a positive number of rows, or {1 + len(row_shape)} positive sizes"
    limits = [max(1, size) for size in row_shape]
    try:
        given = chunks if isinstance(chunks, Sequence) else (chunks, *limits)
        sizes = tuple(operator.index(size) for size in given)
    except TypeError:
        sizes = ()
    if len(sizes) != 1 + len(limits) or min(sizes) < 1:
        raise ArgumentError(f"chunks={chunks!r} does not suit {name!r}; {expected}.")
    if any(size > limit for size, limit in zip(sizes[1:], limits, strict=True)):
        raise ArgumentError(
            f"chunks={chunks!r} is larger than a row of {name!r}, of shape {tuple(row_shape)}."
        )
    if itemsize * math.prod(sizes) > MAX_CHUNK_BYTES:
        raise ArgumentError(f"chunks={chunks!r} makes chunks of {name!r} over 1 GiB; choose smaller ones.")
    return sizes


def chunk_grid(shape: Sequence[int], chunks: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
