"""A DataTree as a Dataset for each group of a store."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import xarray as xr

from dask_h5dist._model.arguments import parse_names
from dask_h5dist._model.encoding import parse_encodings
from dask_h5dist.errors import ArgumentError, UnknownNameError


class Node(NamedTuple):
    path: str  # From the top of what is stored, whose own is empty.
    dataset: xr.Dataset
    inherited: xr.Dataset  # With the coordinates of the nodes above it, too.
    options: dict[str, Any]  # The options of `store` that differ from node to node.


def _by_group(tree: xr.DataTree, name: str, given: Any) -> Mapping[str, Any]:
    if unknown := [path for path in given if path not in tree.groups]:
        raise UnknownNameError(f"unexpected {name} group names {unknown}; expected some of {tree.groups}.")
    return dict(given)


def _check_known(name: str, given: Any, known: set[Any]) -> None:
    if unknown := [key for key in given if key not in known]:
        raise UnknownNameError(f"{name} names {unknown}; expected some of {sorted(map(str, known))}.")


def nodes_of(tree: xr.DataTree, options: Mapping[str, Any]) -> Iterator[Node]:
    """Parents come first. An option that names a dimension or variable applies to the nodes that have it."""
    if any(options[name] is not None for name in ("ids", "flags")):
        raise ArgumentError(
            "The groups of a DataTree have their own rows, so it takes neither ids nor flags."
        )
    datasets = {node.path: node.to_dataset(inherit=node is tree) for node in tree.subtree}
    dims = {dim for dataset in datasets.values() for dim in dataset.dims}
    encoding, unlimited = options["encoding"], options["unlimited_dims"]
    if isinstance(encoding, Mapping):
        encoding = _by_group(tree, "encoding", encoding)
    if isinstance(unlimited, Mapping):
        unlimited = _by_group(tree, "unlimited_dims", unlimited)
    elif unlimited is not None:
        _check_known("unlimited_dims", unlimited := parse_names(unlimited, "unlimited_dims"), dims)
    by_name = {
        "partition_size": dims,
        "region": dims,
        "chunks": {n for d in datasets.values() for n in d.variables},
    }
    by_name = {name: known for name, known in by_name.items() if isinstance(options[name], Mapping)}
    for name, known in by_name.items():
        _check_known(name, options[name], known)
    for name in ("dim", "append_dim"):
        _check_known(name, [] if options[name] is None else [options[name]], dims)
    for node in tree.subtree:
        dataset = datasets[node.path]
        own = {
            name: options[name] if options[name] in dataset.dims else None for name in ("dim", "append_dim")
        }
        cut = {dim for name, v in dataset.variables.items() if name not in dataset.dims for dim in v.dims}
        held = {"partition_size": cut, "region": set(dataset.dims), "chunks": set(dataset.variables)}
        own |= {
            name: {key: value for key, value in options[name].items() if key in held[name]}
            for name in by_name
        }
        if isinstance(sizes := options["partition_size"], tuple | list):
            own["partition_size"] = (
                sizes if any(v.ndim == len(sizes) for v in dataset.data_vars.values()) else None
            )
        if isinstance(encoding, Mapping):
            own["encoding"] = parse_encodings(encoding.get(node.path, {}))
        if isinstance(unlimited, Mapping):
            own["unlimited_dims"] = unlimited.get(node.path)
        elif unlimited is not None:
            own["unlimited_dims"] = [dim for dim in unlimited if dim in dataset.dims]
        if node is not tree:
            own["attrs"] = None
        yield Node(
            "" if node is tree else node.relative_to(tree), dataset, node.to_dataset(inherit=True), own
        )
