"""A text picture of an object tree. It builds no instance, reads no array and opens no pickle."""

from collections.abc import Iterator
from typing import Any

import h5py

from dask_h5dist._hdf5.links import own_children
from dask_h5dist._objects import legacy, members, nodes, tensors
from dask_h5dist._objects.containers import ITEMS
from dask_h5dist._objects.datasets import dtype_of, row_count
from dask_h5dist._objects.nodes import Node, child, strategy_name, text_attribute
from dask_h5dist._objects.read import read_value, report_damage
from dask_h5dist._objects.scalars import STRATEGIES as SCALARS
from dask_h5dist._objects.selecting import ARRAY_STRATEGIES, has_rows, is_observable
from dask_h5dist.errors import H5DistError

_MAX_CHILDREN = 50
_MAX_SHOWN_BYTES = 4096
_SHOWN = {*(strategy.name for strategy in SCALARS), "integer", "numpy_scalar", "numpy_dtype"} - {"none"}


def _kind(node: Node) -> str:
    if name := strategy_name(node):
        return name
    return "group" if isinstance(node, h5py.Group) else "pickle" if legacy.is_pickle(node) else "dataset"


def _summary(node: Any) -> str:
    kind = _kind(node)
    if isinstance(node, h5py.Group):
        if kind == "h5able" and nodes.STRATEGY not in node.attrs:
            return f"object {legacy.h5able_class_name(node)}"
        detail = text_attribute(node, nodes.CLASS) or text_attribute(node, "distribution")
        return f"{kind} {detail}" if detail else kind
    if ITEMS in node.attrs:
        items = node.attrs[ITEMS]
        return f"{kind}, packed as JSON" if items == "json" else f"{kind} of {len(node)} {items}"
    if has_rows(node) or kind in ARRAY_STRATEGIES:
        shape = (row_count(node), *node.shape[1:]) if node.shape else ()
        dtype = text_attribute(node, tensors.TORCH_DTYPE) or dtype_of(node)
        suffix = ", observable" if is_observable(node) and kind != "observable" else ""
        return f"{kind} {dtype} {shape}{suffix}"
    if kind in _SHOWN and node.nbytes <= _MAX_SHOWN_BYTES:
        return f"{kind} = {members.short_repr(read_value(node))}"
    return kind


def _children(node: Any) -> list[tuple[str, str]]:
    """The label and path of each node to show below this one."""
    if members.has_members(node):
        paths = members.member_paths(node).items()
        return [(key if members.is_plain_name(key) else members.short_repr(key), path) for key, path in paths]
    return [(name, name) for name in own_children(node)] if isinstance(node, h5py.Group) else []


def lines(parent: Any, path: str | None, label: str, indent: str = "", depth: int = 0) -> Iterator[str]:
    """Draw the node at `path` below `parent`, or without a path `parent` itself."""
    try:
        with report_damage(parent):
            node = parent if path is None else child(parent, path)
            summary, children = _summary(node), _children(node)
    except H5DistError as error:
        # One bad node should not hide the rest from someone who is trying to find out what is wrong.
        summary, children = f"unreadable ({error})", []
    yield "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in f"{label}: {summary}")
    shown = children[:_MAX_CHILDREN] if depth < nodes.MAX_DEPTH else []
    for position, (name, below) in enumerate(shown, 1):
        branch, trunk = ("└── ", "    ") if position == len(children) else ("├── ", "│   ")
        yield from lines(node, below, indent + branch + name, indent + trunk, depth + 1)
    if len(shown) < len(children):
        yield f"{indent}└── ... and {len(children) - len(shown)} more"
