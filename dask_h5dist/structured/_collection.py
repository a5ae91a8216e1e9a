"""The parts of Dask's collection protocol that turn results and graphs back into leaves."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from dask.base import replace_name_in_key
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.values import plain_array
from dask_h5dist.structured._tree import Leaves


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
