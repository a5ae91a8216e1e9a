"""Comparing a stored array with values, without holding a large one in memory."""

from typing import Any

import dask.array as da
import numpy as np

from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.run import run
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._model.values import same_values
from dask_h5dist._read.view import View


def _is_same(stored: Array, given: Array, signed_zeros: bool) -> bool:
    if not same_values(stored, given):
        return False
    if not signed_zeros or stored.dtype.kind != "f" or given.dtype.kind not in "biuf":
        return True
    return not np.any((stored == 0) & (np.signbit(stored) != np.signbit(given)))


def _differs(stored: Array, given: Array, signed_zeros: bool) -> Array:
    return np.full((1,) * stored.ndim, not _is_same(stored, given, signed_zeros))


def has_stored_values(
    master: Master, name: str, given: Any, scheduler: Any, key: Any = (), *, signed_zeros: bool = False
) -> bool:
    """Whether a region of a stored array holds these values. One in partitions is compared by block."""
    view = View.of(master.source(name)).select(key)
    if view.shape != np.shape(given):
        return False
    if name not in master.group.set_of:
        values = run(given, "check", progress=False, scheduler=scheduler) if is_lazy(given) else given
        return _is_same(view.read(), np.asarray(values), signed_zeros)
    kept = as_dask(view, given.chunks if is_lazy(given) else None)
    given = given if is_lazy(given) else da.from_array(given, kept.chunks, name=False)
    ones, meta = tuple((1,) * count for count in kept.numblocks), np.empty((0,) * kept.ndim, bool)
    differs = da.map_blocks(_differs, kept, given, signed_zeros, chunks=ones, meta=meta).any()
    return not run(differs, "check", progress=False, scheduler=scheduler)
