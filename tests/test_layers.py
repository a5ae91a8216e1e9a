"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

import dask_h5dist

PACKAGE = Path(dask_h5dist.__file__).parent
PUBLIC = ("mapreduce", "objects", "skerch", "structured", "training", "xfel")
LAYERS = [("errors",), ("_format",), ("_codecs",), ("_storage",), ("_objects",), ("_graphs",), ("_xarray",)]
LAYERS += [("_api",), PUBLIC, ("_cli",), ("__main__",)]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
FORBIDDEN = {
    "_format": {"h5py", "dask", "xarray"},
    "_codecs": {"h5py", "dask", "xarray"},
    "_storage": {"dask", "distributed", "xarray"},
    "_graphs": {"h5py", "xarray"},
}


def imports():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def test_layers():
    for module, target in imports():
        layer, parts = [*module.split("."), None][1], target.split(".")
        assert parts[0] not in FORBIDDEN.get(layer, ()), (module, target)
        if layer in RANK and parts[0] == "dask_h5dist" and parts[1:] and parts[1] in RANK:
            assert RANK[parts[1]] <= RANK[layer], (module, target)
            if layer == "_cli" and parts[1] != "_cli":
                assert not any(part.startswith("_") for part in parts), (module, target)


def test_no_cycles():
    pairs = list(imports())
    graph = {module: set() for module, _ in pairs}
    for module, target in pairs:
        home = target if target in graph else target.rpartition(".")[0]
        if home in graph and home not in (module, "dask_h5dist"):
            graph[module].add(home)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
