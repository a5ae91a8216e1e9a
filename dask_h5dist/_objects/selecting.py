"""Which nodes the `fields` and `rows` of a load apply to."""

from collections.abc import Iterator
from typing import Any

import h5py

from dask_h5dist._hdf5.links import own_children
from dask_h5dist._model.selection import Index, parse_index
from dask_h5dist._objects import legacy, members, nodes
from dask_h5dist._objects.datasets import row_count
from dask_h5dist._objects.nodes import Node, child, text_attribute, where
from dask_h5dist.errors import ArgumentError, SelectionError

ARRAY_STRATEGIES = ("numpy", "torch", "dask")
_ARRAYS_IN_PARTS = ("numpy_masked", "numpy_objects")


def is_observable(node: Node) -> bool:
    if not isinstance(node, h5py.Dataset):
        return False
    return (
        nodes.OBSERVABLE in node.attrs
        or text_attribute(node, nodes.LEGACY_STRATEGY) in legacy.OBSERVABLE_TAGS
    )


def has_rows(node: Node) -> bool:
    """Whether a node is an array with at least one axis."""
    if not isinstance(node, h5py.Dataset) or not node.shape or node.dtype.hasobject:
        return False
    if nodes.STRATEGY in node.attrs:
        return text_attribute(node, nodes.STRATEGY) in ARRAY_STRATEGIES
    return text_attribute(node, nodes.LEGACY_STRATEGY) in (None, *legacy.ARRAY_TAGS)


def column_of(node: Node) -> Any:
    """The node itself, or for a batch of supervillain the dataset inside it."""
    return child(node, "data") if text_attribute(node, nodes.LEGACY_STRATEGY) == "batch" else node


def _observables(node: Node, owner: str, depth: int = 0) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yield the observables at or below a node, each with the name of the object it belongs to."""
    node = column_of(node)
    if is_observable(node):
        yield owner, node
    elif isinstance(node, h5py.Group) and depth <= 2 * nodes.MAX_DEPTH:
        for member in own_children(node).values():
            yield from _observables(member, node.name.removesuffix(f"/{members.PRIVATE}") or "/", depth + 1)


def parse_fields(node: Node, fields: Any) -> tuple[Any, ...] | None:
    if fields is None:
        return None
    if not members.has_members(node) and not members.is_packed_dict(node):
        raise ArgumentError(f"{where(node)} is no dict or object, so it has no fields. Leave fields= out.")
    try:
        return (fields,) if isinstance(fields, str) else tuple(dict.fromkeys(fields))
    except TypeError:
        raise ArgumentError(f"fields={fields!r:.80}; expected a list of names.") from None


def plan_rows(top: Node, fields: tuple[Any, ...] | None, rows: Any) -> dict[str, Index]:
    """Map the name of each dataset that `rows` applies to, to the positions it selects there."""
    if rows is None:
        return {}
    chosen = [top]
    if members.has_members(top):
        paths = members.select(members.member_paths(top), fields, top)
        chosen = [child(top, path) for path in paths.values()]
    columns = [found for node in chosen for found in _observables(node, top.name)]
    if not columns and next(_observables(top, top.name), None) is None:
        columns = [(top.name, node) for node in chosen if has_rows(node)]
        for node in chosen:
            if text_attribute(node, nodes.STRATEGY) in _ARRAYS_IN_PARTS:
                raise SelectionError(
                    f"{where(node)} is an array with a mask or of objects, from which rows= cannot select. "
                    "Leave it out with fields=."
                )
    if not columns:
        raise ArgumentError(
            f"Nothing that is being loaded from {where(top)} is an observable. Leave rows= out."
        )
    lengths: dict[str, dict[str, int]] = {}
    for owner, column in columns:
        lengths.setdefault(owner, {})[column.name] = row_count(column)
    plan = {}
    for siblings in lengths.values():
        if len(set(siblings.values())) > 1:
            raise SelectionError(
                f"rows= would pick unrelated rows from {top.file.filename}, because the columns differ in "
                f"length: {siblings}. Choose columns of one length with fields=."
            )
        # An integer keeps its axis: a loaded object should have the same form whatever was selected.
        index, _ = parse_index(rows, next(iter(siblings.values())), 0)
        plan.update(dict.fromkeys(siblings, index))
    return plan
