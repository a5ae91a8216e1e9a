"""Read nodes without our marks: the trees of tdg and supervillain, and ordinary groups and datasets."""

import io
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from dask_h5dist._objects import classes, members, nodes, restricted, strategies, tensors
from dask_h5dist._objects.containers import read_items
from dask_h5dist._objects.datasets import read_array_node
from dask_h5dist._objects.instances import read_instance, read_instance_state, resolve_class
from dask_h5dist._objects.nodes import Node, child, load_state, text_attribute, where
from dask_h5dist._objects.pickled import require_permission, unpickle
from dask_h5dist._objects.read import read_value, report_incompatible, report_user_errors
from dask_h5dist._objects.scalars import read_bytes_node
from dask_h5dist._objects.strategies import Builtin, ReadOnly
from dask_h5dist._objects.versions import not_newer
from dask_h5dist.errors import FormatError, UnsupportedError

_METADATA = "H5Data_metadata"
_CLASS = "H5able_class"

OBSERVABLE_TAGS = ("observable", "extendable")
ARRAY_TAGS = ("numpy", "torch", *OBSERVABLE_TAGS)


def is_pickle(node: Node) -> bool:
    """Whether an untagged node has the form in which those libraries store pickles."""
    return (
        isinstance(node, h5py.Dataset)
        and node.shape == ()
        and node.dtype.kind == "V"
        and not node.dtype.names
    )


def _load_pickle(opaque: Any, node: Node) -> Any:
    data = opaque.tobytes()
    try:
        return restricted.loads(data, where(node))
    except UnsupportedError:
        if not load_state().allow_pickle:
            raise
    return unpickle(data, node)


def h5able_class_name(group: h5py.Group) -> str:
    return restricted.pickled_class_name(group.attrs[_CLASS].tobytes(), where(group))


def _read_h5able(group: h5py.Group) -> Any:
    name = h5able_class_name(group)
    if load_state().cls is not None or classes.find(name) is not None:
        return read_instance(group, resolve_class(group, name))
    if not load_state().allow_pickle:
        raise UnsupportedError(
            f"{where(group)} holds an instance of {name}, which is not registered. Call "
            f"objects.register(cls, aliases=[{name!r}]), or pass allow_pickle=True to have it imported."
        )
    # The imported class's own from_h5 would unpickle again, and knows nothing of our options.
    return read_instance_state(group, unpickle(group.attrs[_CLASS].tobytes(), group))


def _read_torch_object(node: h5py.Dataset) -> Any:
    require_permission(node)
    torch = tensors.installed_torch()
    if torch is None:
        raise UnsupportedError(
            f"{where(node)} was saved by torch. Install it, or leave the member out with fields=."
        )
    with report_user_errors("torch.load", node):
        return torch.load(io.BytesIO(read_bytes_node(node)), torch.get_default_device(), weights_only=False)


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("integer", "float", "bool", "complex"), lambda node: node[()].item()),
    **dict.fromkeys(("numpy", "extendable"), read_array_node),
    **dict.fromkeys(("torch", "observable"), tensors.read_tensor),
    "torch.Size": tensors.read_size,
    "torch.object": _read_torch_object,
    "h5able": _read_h5able,
    "dict": members.read_members,
    "list": read_items,
    "tuple": lambda group: tuple(read_items(group)),
    "batch": lambda group: read_value(child(group, "data")),
}


def _check_library(node: Node, tag: str, stored: dict[str, Any]) -> None:
    if "version" not in stored:
        return
    library = "torch" if tag.startswith("torch") or tag == "observable" else "numpy"
    current = tensors.torch_versions() if library == "torch" else {"numpy": np.__version__}
    if not not_newer({library: stored["version"]}, current):
        report_incompatible(node, f"{library} {stored['version']}", current[library])


def _read_tagged(node: Node, tag: str) -> Any:
    stored = _load_pickle(node.attrs[_METADATA], node) if _METADATA in node.attrs else {}
    if tag in _READERS:
        _check_library(node, tag, stored)
        return _READERS[tag](node)
    strategy = strategies.named(tag)
    if strategy is None or isinstance(strategy, Builtin):
        raise FormatError(
            f"{where(node)} was written by the strategy {tag!r}. Register one of that name with "
            "objects.register_strategy, or leave the member out with fields=."
        )
    if not strategy.compatible(stored):
        report_incompatible(node, f"strategy {tag!r} at {stored}", str(dict(strategy.metadata())))
    with report_user_errors(f"Strategy {tag!r}", node):
        return strategy.read(node)


class Unmarked(ReadOnly):
    name = nodes.UNMARKED

    def read(self, node: Any) -> Any:
        if (tag := text_attribute(node, nodes.LEGACY_STRATEGY)) is not None:
            return _read_tagged(node, tag)
        if isinstance(node, h5py.Group):
            cls = load_state().cls
            return members.read_members(node) if cls is None else read_instance_state(node, cls)
        if is_pickle(node):
            return _load_pickle(node[()], node)
        return read_array_node(node) if node.shape else node[()]
