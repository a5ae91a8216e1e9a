"""The top group of a dump: writing it all or not at all, and finding the value in it."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

import h5py

from dask_h5dist._hdf5.datasets import link_list
from dask_h5dist._hdf5.links import own_children
from dask_h5dist._objects import members, nodes
from dask_h5dist._objects.legacy import is_pickle
from dask_h5dist._objects.nodes import DumpState, Node, child, is_marked, text_attribute, where
from dask_h5dist._objects.read import check_versions, read_value, strategy_of
from dask_h5dist._objects.strategies import Builtin, ReadOnly
from dask_h5dist._objects.write import mark, write_node
from dask_h5dist.errors import ExistsError

VALUE = "value"


class Wrapper(ReadOnly):
    """The mark of a group whose object has no named members, and so lies in the child `value`."""

    name = "root"

    def read(self, node: h5py.Group) -> Any:
        return read_value(child(node, VALUE))


def holds_object(group: h5py.Group) -> bool:
    """Whether a group is an object, or has values as its children like the top group of a tdg file."""
    if is_marked(group):
        return True
    children = own_children(group)
    if isinstance(private := children.get(members.PRIVATE), h5py.Group):
        children[members.PRIVATE] = next(filter(is_marked, own_children(private).values()), private)
    return any(is_marked(node) or is_pickle(node) for node in children.values())


def _unlisted(group: h5py.Group) -> set[str]:
    """The children of an object that are none of its members."""
    paths = members.member_paths(group).values() if members.KEYS in group else [VALUE]
    return set(group) - {members.KEYS, *(path.partition("/")[0] for path in paths)}


def is_whole_object(group: h5py.Group) -> bool:
    """Whether a group holds an object that we wrote, and nothing that was put beside it."""
    return nodes.STRATEGY in group.attrs and _unlisted(group) <= set(
        json.loads(group.attrs.get(nodes.EXTRAS, "[]"))
    )


def dump_id(node: Node) -> str | None:
    """The ID of the dump that a node is part of. Trees of other origin have none."""
    while nodes.DUMP_ID not in node.attrs and node.name != "/":
        node = node.parent
    return text_attribute(node, nodes.DUMP_ID)


def value_node(node: Node) -> Any:
    """The node that holds the value of a top group: the group itself, or its child `value`."""
    if text_attribute(node, nodes.STRATEGY) != Wrapper.name:
        return node
    check_versions(node, strategy_of(node))
    return child(node, VALUE)


@contextlib.contextmanager
def scratch_group(group: h5py.Group) -> Iterator[h5py.Group]:
    """A child of `group` that is deleted afterwards, with whatever is still in it."""
    name = nodes.SCRATCH + uuid.uuid4().hex
    scratch = group.create_group(name)
    try:
        yield scratch
    finally:
        del group[name]


def move(undo: contextlib.ExitStack, source: Any, old: str, target: Any, new: str) -> None:
    """Move a node, and have `undo` move it back."""
    source.id.links.move(old.encode(), target.id, new.encode(), lcpl=link_list())
    undo.callback(target.id.links.move, new.encode(), source.id, old.encode(), lcpl=link_list())


def copy_attribute(source: Node, target: Node, name: str) -> None:
    target.attrs.create(name, source.attrs[name], dtype=source.attrs.get_id(name).dtype)


def write_toplevel(group: h5py.Group, value: Any, state: DumpState, *, overwrite: bool) -> None:
    """Make `group` the object. It is built in a scratch group, so a failure changes nothing."""
    if is_marked(group) and not overwrite:
        raise ExistsError(f"{where(group)} already holds an object. Pass overwrite=True to replace it.")
    old_children, old_attributes = list(group), list(group.attrs)
    with scratch_group(group) as scratch, contextlib.ExitStack() as undo:
        new, old = scratch.create_group("new"), scratch.create_group("old", track_order=True)
        write_node(new, VALUE, value, state)
        strategy = strategy_of(new[VALUE])
        if isinstance(new[VALUE], h5py.Group) and isinstance(strategy, Builtin) and strategy.has_members:
            new = new[VALUE]
        else:
            mark(new, Wrapper())
        new.attrs[nodes.DUMP_ID] = uuid.uuid4().hex
        if nodes.CLASS in new.attrs and (extras := _unlisted(new)):
            new.attrs[nodes.EXTRAS] = json.dumps(sorted(extras))
        if overwrite:
            for name in old_children:
                move(undo, group, name, old, name)
            for name in old_attributes:
                copy_attribute(group, old, name)
                del group.attrs[name]
                undo.callback(copy_attribute, old, group, name)
        elif taken := [*set(new).intersection(old_children), *set(new.attrs).intersection(old_attributes)]:
            raise ExistsError(
                f"{where(group)} already has {sorted(taken)}. Dump into a new group, or pass overwrite=True "
                "to replace all that is in this one."
            )
        for name in list(new):
            move(undo, new, name, group, name)
        # The strategy comes last, because it is what makes the group an object.
        for name in sorted(new.attrs, key=lambda name: name == nodes.STRATEGY):
            copy_attribute(new, group, name)
            undo.callback(group.attrs.__delitem__, name)
        group.file.flush()
        undo.pop_all()
