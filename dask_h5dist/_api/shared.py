"""`allocate_shared`."""

import math
import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.nesting import shown
from dask_h5dist._read.shared_memory import shared_array
from dask_h5dist.errors import ArgumentError

_MAX_AXES = 64  # NumPy's limit.


def parse_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, islice(shape, _MAX_AXES + 1) if np.iterable(shape) else (shape,)))
    except (TypeError, ValueError):
        sizes = None
    if (
        sizes is None
        or len(sizes) > _MAX_AXES
        or min(sizes, default=0) < 0
        or math.prod(filter(None, sizes)) >= 1 << 60
    ):
        raise ArgumentError(
            f"shape={shown(shape)}; expected integers that are not negative, and under 2**60 cells."
        )
    return sizes


def allocate_shared(shape: int | Sequence[int], dtype: Any) -> Array:
    """Make an array of zeros that the processes of `read` can fill without a copy.

    The memory is freed with the array, like any other.

    Parameters
    ----------
    shape : int or tuple of int
    dtype : dtype
        Any type of fixed size.

    Returns
    -------
    numpy.ndarray

    Examples
    --------
    >>> _ = h5d.store(np.arange(4.0), "run")
    >>> out = h5d.allocate_shared(4, "f8")
    >>> h5d.read("run", out=out, read_procs=2)
    array([0., 1., 2., 3.])
    """
    try:
        kind = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"dtype={dtype!r}; expected a NumPy type.") from None
    return shared_array(parse_shape(shape), kind)
