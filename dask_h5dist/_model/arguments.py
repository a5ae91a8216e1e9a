"""Checks of arguments that count something."""

import operator
from os import PathLike
from typing import Any, Literal, TypeAlias

from dask_h5dist._model.nesting import shown
from dask_h5dist.errors import ArgumentError


def parse_count(value: Any, name: str, least: int = 0, below: int | None = None) -> int:
    try:
        count = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        count = None
    if count is None or count < least or (below is not None and count >= below):
        span = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ArgumentError(f"{name}={shown(value)}; expected an integer {span}.")
    return count


def some(items: Any, most: int = 20) -> str:
    """The first items of a sequence, and how many more it has."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


PathArg: TypeAlias = str | PathLike[str]
Unwritten: TypeAlias = Literal["raise", "allow", "drop"]

Compression: TypeAlias = Literal["gzip", "zstd", "lzf"] | None
Mode: TypeAlias = Literal["w-", "w", "resume", "append"]
