"""Checks of arguments that count something."""

import operator
from typing import Any

from dask_h5dist._format.nesting import shown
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
