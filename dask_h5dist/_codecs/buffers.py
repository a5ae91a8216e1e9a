"""Scratch memory that each thread keeps, because fresh pages cost as much as fast decoding."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_KEPT_BYTES = 8 << 20
_local = threading.local()


def scratch(purpose: str, size: int) -> Bytes:
    """`size` bytes, valid until this thread next asks for the same purpose."""
    buffer: Bytes | None = getattr(_local, purpose, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, np.uint8)
        if size <= _KEPT_BYTES:
            setattr(_local, purpose, buffer)
    return buffer[:size]


@contextmanager
def held_scratch(purpose: str, size: int) -> Iterator[Bytes]:
    """As `scratch`, but until the block ends, whoever asks for the same purpose gets other memory."""
    buffer = scratch(purpose, size)
    kept = vars(_local).pop(purpose, None)
    try:
        yield buffer
    finally:
        setattr(_local, purpose, kept)


def address(array: np.ndarray[Any, Any]) -> int:
    return int(array.__array_interface__["data"][0])


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Whether a record has bytes outside its fields. In a view of some fields, those hold the others."""
    fields = [dtype[name] for name in dtype.names or ()]
    if sum(field.itemsize for field in fields) < dtype.itemsize:
        return bool(fields)
    return any(has_gaps(field.base) for field in fields)


def as_bytes(array: np.ndarray[Any, Any]) -> Bytes:
    """The memory of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)
