"""From a checked table to the request of a job, and the token by which a resume knows its source."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.base import tokenize
from isal import isal_zlib

from dask_h5dist._dask.load import versions_read
from dask_h5dist._dask.partitioning import is_grid, plan_sets
from dask_h5dist._dask.table import Table, is_large, is_lazy
from dask_h5dist._model.design import Column, design_schema, dimension_names
from dask_h5dist._model.dtypes import DType
from dask_h5dist._store.job import Request
from dask_h5dist._store.metadata import StoreMetadata

# Keys beside the variables' names, which cannot be empty or start with a slash.
IDS_KEY, FLAGS_KEY = "/ids", "/flags"
_SLAB_BYTES = 4 << 20


def _fingerprint(array: Any) -> object:
    if is_lazy(array):
        return array.name
    if array is None:
        return None
    if array.dtype.hasobject or array.dtype.kind == "T":
        return array.tolist()
    # Dask's own hash of an array takes longer than compressing it.
    crc = 0
    if not array.ndim:
        return array.tobytes()
    if array.size:
        step = max(1, _SLAB_BYTES // max(1, array[:1].nbytes))
        for start in range(0, len(array), step):
            slab = np.ascontiguousarray(array[start : start + step])
            crc = isal_zlib.crc32(slab.reshape(-1).view("u1").data, crc)
    return array.shape, str(array.dtype), crc


def _all_arrays(table: Table) -> dict[str, Any]:
    large = {
        name: array for name, array in table.statics.items() if is_large(table, name) or not table.columns
    }
    return {**table.columns, **large, IDS_KEY: table.ids, FLAGS_KEY: table.flags}


def table_token(table: Table) -> str:
    return str(tokenize({name: _fingerprint(array) for name, array in _all_arrays(table).items()}))


def request_for(
    table: Table,
    dtypes: Mapping[str, DType],
    *,
    token: str,
    partition_size: Any,
    begun: Callable[[int], list[int] | None] = lambda rows: None,
    **coding: Any,
) -> Request:
    """The request for a checked table. `coding` has the options of `design_schema`."""
    assert table.dim is not None
    axes = table.axes if table.keeps_axes or is_grid(partition_size) else {}
    columns = {
        name: Column(dtypes[name], tuple(map(int, array.shape[1:])), table.dims.get(name), axes.get(name, 0))
        for name, array in table.columns.items()
    }
    statics = {name: Column(dtypes[name], a.shape, table.dims.get(name)) for name, a in table.statics.items()}
    sets = plan_sets(table, dimension_names(columns, statics, table.dim), partition_size, begun)
    ids = None if table.ids is None else dtypes[table.dim]
    schema = design_schema(
        columns, sets=sets, dim=table.dim, ids=ids, statics=statics, preferences=table.preferences, **coding
    )
    schema = replace(schema, unlimited=table.unlimited)
    small = {name: array for name, array in table.statics.items() if not is_large(table, name)}
    metadata = StoreMetadata(table.attrs, None if is_lazy(table.ids) else table.ids, small)
    arrays = _all_arrays(table).values()
    return Request(
        schema,
        sets,
        metadata,
        token,
        table.extra,
        in_memory=not any(map(is_lazy, arrays)),
        in_use=versions_read(arrays),
    )
