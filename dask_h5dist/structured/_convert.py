"""Leaves as a record array, as xarray objects and as a table to store, and back from Dask's results."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from dask.base import replace_name_in_key, tokenize
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull

from dask_h5dist._dask.aligned import common_chunks, each_block, extract, in_blocks, is_unknown
from dask_h5dist._dask.table import Table, is_lazy
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.names import DEFAULT_DIM, free_name
from dask_h5dist._model.values import plain_array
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
        # By default a partition is whole rows, and just joining the blocks across them could give any size.
        chunks = common_chunks(arrays, ndim, [0])
        leaves = {path: in_blocks(leaf, chunks) if is_lazy(leaf) else leaf for path, leaf in leaves.items()}
    dim = free_name(DEFAULT_DIM, {path.split("/")[0] for path in leaves})
    return Table(leaves, dim=dim, attrs=attrs, extra={NDIM_KEY: ndim})


def merged_graph(arrays: Iterable[Any]) -> Any:
    graphs = [array.__dask_graph__() for array in arrays]
    if not graphs:
        return None
    if all(isinstance(graph, HighLevelGraph) for graph in graphs):
        return HighLevelGraph.merge(*graphs)
    return {key: task for graph in graphs for key, task in graph.items()}


class AfterCompute:
    """Joins the blocks of each lazy leaf. It travels with the graph, so it holds no Dask array."""

    def __init__(self, leaves: Leaves, build: Callable[[Leaves], Any]) -> None:
        self._build = build
        self._eager = {path: None if is_lazy(leaf) else leaf for path, leaf in leaves.items()}
        self._joins = {path: leaf.__dask_postcompute__() for path, leaf in leaves.items() if is_lazy(leaf)}

    def __call__(self, results: Sequence[Any]) -> Any:
        leaves = dict(self._eager)
        for (path, (join, args)), blocks in zip(self._joins.items(), results, strict=True):
            leaves[path] = plain_array(join(blocks, *args), f"The field {path!r}")
        return self._build(leaves)


def after_persist(
    graph: Any, leaves: Leaves, build: Callable[[Leaves], Any], *, rename: Mapping[str, str] | None = None
) -> Any:
    """Each leaf keeps only its own part of the graph, so that dropping a field frees its memory."""
    rebuilt = dict(leaves)
    for path, leaf in leaves.items():
        if is_lazy(leaf):
            rebuild, args = leaf.__dask_postpersist__()
            keys = [replace_name_in_key(key, rename or {}) for key in flatten(leaf.__dask_keys__())]
            own = graph.cull(set(keys)) if isinstance(graph, HighLevelGraph) else cull(graph, keys)[0]
            rebuilt[path] = rebuild(own, *args, **({"rename": rename} if rename else {}))
    return build(rebuilt)
