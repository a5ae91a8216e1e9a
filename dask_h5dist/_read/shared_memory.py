"""Arrays in memory that child processes can map. It is an anonymous file, so a kill leaks nothing."""

import math
import mmap
import os
import tempfile
import weakref
from typing import Any

import numpy as np

from dask_h5dist._io.system import children_inherit_descriptors
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist.errors import UnsupportedError


class _SharedMemory(mmap.mmap):
    descriptor: int


def shared_array(shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype.hasobject:
        raise UnsupportedError(f"dtype {dtype} refers to Python objects, which processes cannot share.")
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("h5dist")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        size = max(1, math.prod(shape) * dtype.itemsize)
        os.ftruncate(descriptor, size)
        memory = _SharedMemory(descriptor, size)
    except BaseException:
        os.close(descriptor)
        raise
    memory.descriptor = descriptor
    weakref.finalize(memory, os.close, descriptor)
    return np.ndarray(shape, dtype, memory)


def can_share(shape: tuple[int, ...], dtype: DType) -> bool:
    return math.prod(shape) > 1 and not dtype.hasobject and children_inherit_descriptors()


def memory_of(array: Any) -> _SharedMemory | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, _SharedMemory) else None
