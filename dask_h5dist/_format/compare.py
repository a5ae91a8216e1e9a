"""Whether a source fits the store that it is to resume or extend."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from dask_h5dist._format.dtypes import DType, holds_bytes, is_text
from dask_h5dist._format.schema import Schema
from dask_h5dist.errors import ArgumentError


def _may_cast(given: DType, stored: DType) -> bool:
    """Whether values might survive the cast. Each one is still checked when it is written."""
    if is_text(given) or is_text(stored):
        return is_text(given) and is_text(stored) and holds_bytes(given) == holds_bytes(stored)
    if given.kind in "biufc" or stored.kind in "biufc":
        return given.kind in "biufc" and stored.kind in "biufc"
    return given.kind == stored.kind and given.names == stored.names


def difference(stored: Schema, given: Schema, *, exact: bool = True) -> str | None:
    """The first way in which two schemas disagree, to follow the words "it has"."""
    if set(stored.variables) != set(given.variables):
        return f"the variables {list(stored.variables)}, not {list(given.variables)}"
    if (stored.ids is None) != (given.ids is None):
        return "no IDs, but the source has" if stored.ids is None else "IDs, but the source has none"
    pairs = [(repr(name), variable, given.variables[name]) for name, variable in stored.variables.items()]
    for name, old, new in pairs:
        if old.shape != new.shape:
            return f"another shape: rows of {name} are {old.shape}, not {new.shape}"
        if old.dims != new.dims and sorted(old.dims) == sorted(new.dims):
            return f"its axes in another order: {name} has {old.dims}, not {new.dims}"
        if old.dtype != new.dtype and (exact or not _may_cast(new.dtype, old.dtype)):
            return f"another dtype: {name} is {old.dtype}, not {new.dtype}"
    if stored.ids and given.ids and not _may_cast(given.ids.dtype, stored.ids.dtype):
        return f"IDs of dtype {stored.ids.dtype}, not {given.ids.dtype}"
    return None


def appended_schema(stored: Schema, given: Schema, path: Path) -> Schema:
    """The schema of a store once rows of `given` have been appended."""
    if problem := difference(stored, given, exact=False):
        raise ArgumentError(f"Cannot append to {path}: it has {problem}.")
    variables, ids = dict(stored.variables), stored.ids
    for name, old in stored.variables.items():
        new = given.variables[name]
        # Chunks that were sized for a small first write should not bind all later ones.
        if stored.auto_chunks and new.chunks[0] >= 8 * old.chunks[0] and new.chunks[1:] == old.chunks[1:]:
            variables[name] = replace(old, chunks=new.chunks)
        if old.dtype.kind == new.dtype.kind == "U":  # Stored with variable length, so it can widen.
            variables[name] = replace(variables[name], dtype=np.promote_types(old.dtype, new.dtype))
    if ids and given.ids and ids.dtype.kind == given.ids.dtype.kind == "U":
        ids = replace(ids, dtype=np.promote_types(ids.dtype, given.ids.dtype))
    return replace(stored, variables=variables, ids=ids)
