"""Leaves as a record array, as xarray objects, and as a table to store."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.base import tokenize

from dask_h5dist._dask.aligned import common_chunks, each_block, extract, in_blocks, is_unknown
from dask_h5dist._dask.table import Table, is_lazy
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.names import DEFAULT_DIM, free_name
from dask_h5dist.errors import ArgumentError
from dask_h5dist.structured._tree import Attrs, Leaves, check_lengths_known, shared_ndim

if TYPE_CHECKING:
    import xarray

NDIM_KEY = "structured_ndim"  # The key in a store's manifest that records `Structured.ndim`.


def _pack(leaves: Leaves, ndim: int, dtype: DType) -> Array:
    shared_ndim(leaves, ndim)
    records = np.empty(next(iter(leaves.values())).shape[:ndim], dtype)
    for path, values in leaves.items():
        field: Any = records
        for name in path.split("/"):
            field = field[name]
        field[...] = values
    return records


def _pack_block(paths: list[str], dtype: DType, shape: Array, *blocks: Any) -> dict[str, Array]:
    return {"": _pack(dict(zip(paths, blocks, strict=True)), len(shape), dtype)}


def to_records(leaves: Leaves, ndim: int, dtype: DType) -> Any:
    arrays = list(leaves.values())
    if not any(map(is_lazy, arrays)):
        return _pack(leaves, ndim, dtype)
    check_lengths_known(arrays, "make records")
    chunks = common_chunks(arrays, ndim, range(ndim))
    arrays = [in_blocks(array, chunks) for array in arrays]
    name = f"h5dist-records-{tokenize(list(leaves), ndim, [array.name for array in arrays])}"
    packed = each_block(partial(_pack_block, list(leaves), dtype), arrays, chunks, name)
    return extract(packed, "", chunks, (), dtype)


def to_dataset(leaves: Leaves, ndim: int, attrs: Attrs, dims: str | Sequence[str] | None) -> "xarray.Dataset":
    import xarray

    shared = [f"dim_{n}" for n in range(ndim)] if dims is None else [dims] if isinstance(dims, str) else dims
    if len(shared) != ndim or len(set(shared)) != ndim:
        raise ArgumentError(f"dims={dims!r}; expected {ndim} distinct names, one for each axis.")
    if any(is_unknown(leaf.shape) for leaf in leaves.values()):
        raise ArgumentError("xarray needs the structure's length; call compute_chunk_sizes() first.")
    variables = {}
    for path, leaf in leaves.items():
        own = [f"{path.replace('/', '_')}_dim_{axis}" for axis in range(ndim, leaf.ndim)]
        variables[path] = xarray.Variable([*shared, *own], leaf, attrs.get(path))
    return xarray.Dataset(variables, attrs=attrs.get(""))


def to_table(leaves: Leaves, ndim: int, attrs: Attrs) -> Table:
    arrays = list(leaves.values())
    if ndim and any(is_lazy(array) and max(array.numblocks[1:], default=1) > 1 for array in arrays):
        # A partition is whole rows, and just joining the blocks across them could give any size.
        chunks = common_chunks(arrays, ndim, [0])
        leaves = {path: in_blocks(leaf, chunks) if is_lazy(leaf) else leaf for path, leaf in leaves.items()}
    dim = free_name(DEFAULT_DIM, {path.split("/")[0] for path in leaves})
    return Table(leaves, dim=dim, attrs=attrs, extra={NDIM_KEY: ndim})


def with_known_sizes(leaves: Leaves) -> Leaves:
    check_lengths_known(leaves.values(), "count blocks")
    # Dask's method changes the array that it is called on.
    return {path: leaf.copy().compute_chunk_sizes() for path, leaf in leaves.items()}
