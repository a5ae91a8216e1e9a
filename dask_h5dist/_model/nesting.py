"""Nested lists and dicts that contain themselves, or that share members so often that no walk would end."""

import reprlib
from collections import deque
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from dask_h5dist.errors import UnsupportedError

SCALARS = (int, float, complex, str, bytes, np.generic, type(None))

_MAX_DEPTH = 128  # Above every limit that a caller has, and far below Python's.
_MAX_COPIES = 1 << 27
# Up to these sizes any sharing is harmless. A scalar costs far less than an array or another object.
_FEW_SCALARS, _FEW_OBJECTS = 1 << 21, 1 << 14

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 3, 80, 80


def shown(value: Any) -> str:
    """A short repr for an error message, made without visiting the whole value."""
    return _SHORT.repr(value)[:80]


def members_of(value: Any) -> Collection[Any] | None:
    """What a container holds; None for anything else."""
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        return list(np.asarray(value).flat)
    return value if isinstance(value, list | tuple | set | frozenset | deque) else None


class Survey:
    """The size of a nested value, from one visit to each distinct container."""

    def __init__(self, value: Any, members: Callable[[Any], Collection[Any] | None] = members_of) -> None:
        self.leaf_types: set[type] = set()
        self.has_cycle = self.is_too_deep = False
        self._members = members
        self._held = 0  # Items as memory holds them, with each shared container counted once.
        self._sizes: dict[int, int | None] = {}  # By identity; None while a container is being visited.
        self._alive: list[Any] = []  # No identity may be reused during the survey.
        self._expanded = self._visit(value, 0)

    def _visit(self, value: Any, depth: int) -> int:
        if id(value) in self._sizes:
            known = self._sizes[id(value)]
            self.has_cycle |= known is None
            return known or 0
        items = self._members(value)
        if items is None:
            self.leaf_types.add(type(value))
            return 0
        if depth > _MAX_DEPTH:
            self.is_too_deep = True
            return 0
        self._sizes[id(value)] = None
        self._alive.append(value)
        self._held += len(items)
        size, types = len(items), set(map(type, items))
        if all(issubclass(kind, SCALARS) for kind in types):
            self.leaf_types |= types
        else:
            size += sum(self._visit(item, depth + 1) for item in items)
        self._sizes[id(value)] = size
        return size

    def check_sharing(self, what: str) -> None:
        """Let repeated rows and planes pass, as in ``[[0] * n] * n``, but not growth at every level."""
        few = _FEW_SCALARS if all(issubclass(kind, SCALARS) for kind in self.leaf_types) else _FEW_OBJECTS
        if self._expanded > max(few, self._held**3) or self._expanded - self._held > _MAX_COPIES:
            raise UnsupportedError(
                f"{what} holds the same containers many times over, and each would be copied: "
                f"{self._held:,} items would become {self._expanded:,}. Hold each once, or use an array."
            )

    def check(self, what: str) -> None:
        """Refuse a value that cannot be written out in full."""
        if self.has_cycle:
            raise UnsupportedError(f"{what} contains itself. Break the cycle.")
        if self.is_too_deep:
            raise UnsupportedError(f"{what} is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
        self.check_sharing(what)
