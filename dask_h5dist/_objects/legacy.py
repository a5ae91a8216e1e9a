"""Read nodes without our marks: the trees of tdg and supervillain, and ordinary groups and datasets."""

import io
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from dask_h5dist._objects import classes, members, restricted, strategies, tensors
from dask_h5dist._objects.containers import read_items
from dask_h5dist._objects.datasets import read_array
from dask_h5dist._objects.instances import read_attributes, read_instance, resolve_class
from dask_h5dist._objects.nodes import LEGACY_STRATEGY, Node, child, text_attribute, where
from dask_h5dist._objects.pickled import require_permission, unpickle
from dask_h5dist._objects.read import as_damaged_error, incompatible, read_value
from dask_h5dist._objects.scalars import read_bytes
from dask_h5dist._objects.strategies import Builtin, ReadOnly
from dask_h5dist._objects.versions import not_from_the_future
from dask_h5dist._objects.walk import UNMARKED, reading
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
        if not reading().allow_pickle:
            raise
    return unpickle(data, node)


def class_name(group: h5py.Group) -> str:
    return restricted.class_name(group.attrs[_CLASS].tobytes(), where(group))


def _read_h5able(group: h5py.Group) -> Any:
    name = class_name(group)
    if reading().cls is not None or classes.find(name) is not None:
        return read_instance(group, resolve_class(group, name))
    if not reading().allow_pickle:
        raise UnsupportedError(
            f"{where(group)} holds an instance of {name}, which is not registered. Call "
            f"objects.register(cls, aliases=[{name!r}]), or pass allow_pickle=True to have it imported."
        )
    # The imported class's own from_h5 would unpickle again, and knows nothing of our options.
    return read_attributes(group, unpickle(group.attrs[_CLASS].tobytes(), group))


def _read_torch_object(node: h5py.Dataset) -> Any:
    require_permission(node)
    torch = tensors.installed_torch()
    if torch is None:
        raise UnsupportedError(
            f"{where(node)} was saved by torch. Install it, or leave the member out with fields=."
        )
    with as_damaged_error("torch.load", node):
        return torch.load(io.BytesIO(read_bytes(node)), torch.get_default_device(), weights_only=False)


def _read_number(node: h5py.Dataset) -> Any:
    return node[()].item()


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("integer", "float", "bool", "complex"), _read_number),
    **dict.fromkeys(("numpy", "extendable"), read_array),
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
    if not not_from_the_future({library: stored["version"]}, current):
        incompatible(node, f"{library} {stored['version']}", current[library])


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
        incompatible(node, f"strategy {tag!r} at {stored}", str(dict(strategy.metadata())))
    with as_damaged_error(f"Strategy {tag!r}", node):
        return strategy.read(node)


class Unmarked(ReadOnly):
    name = UNMARKED

    def read(self, node: Any) -> Any:
        if (tag := text_attribute(node, LEGACY_STRATEGY)) is not None:
            return _read_tagged(node, tag)
        if isinstance(node, h5py.Group):
            cls = reading().cls
            return members.read_members(node) if cls is None else read_attributes(node, cls)
        if is_pickle(node):
            return _load_pickle(node[()], node)
        return read_array(node) if node.shape else node[()]
