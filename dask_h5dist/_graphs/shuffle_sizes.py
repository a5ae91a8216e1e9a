"""Amounts of memory, written as Dask takes them."""

from typing import Any

from dask.utils import parse_bytes

from dask_h5dist.errors import ArgumentError


def parse_size(value: Any, name: str) -> int:
    """A number of bytes, given as a number or as text such as "2 GiB"."""
    try:
        size = 0 if isinstance(value, bool) else int(parse_bytes(value) if isinstance(value, str) else value)
    except (ValueError, TypeError, OverflowError):
        size = 0
    if size < 1 or (isinstance(value, str) and not any(map(str.isdigit, value))):
        raise ArgumentError(
            f"{name}={value!r}; expected a positive number of bytes, or text such as '2 GiB'."
        )
    return size
