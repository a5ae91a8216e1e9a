"""Groups with named members: the items of a dict and the attributes of an instance.

The child `.keys` lists the members in order. It keeps keys that are no valid HDF5 names, reveals a member
that went missing, and lets the group hold other things besides.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import h5py

from dask_h5dist._objects import nodes
from dask_h5dist._objects.nodes import child, load_state, text_attribute, unsupported, where
from dask_h5dist._objects.read import read_eagerly, read_value
from dask_h5dist._objects.scalars import fits_hdf5_string
from dask_h5dist._objects.write import write_member
from dask_h5dist.errors import UnknownNameError

KEYS = ".keys"
PRIVATE = "_"
DICT_STRATEGIES = ("dict", "ordered_dict")


def is_plain_name(key: object) -> bool:
    """Whether a key can be the name of its node."""
    if type(key) is not str or not 0 < len(key) < 256:
        return False
    return "/" not in key and not key.startswith(".") and fits_hdf5_string(key)


def member_path(key: Any, position: int, *, attributes: bool) -> str:
    """Where a member lies in its group."""
    folder = ""
    if attributes and key.startswith("_"):
        folder, key = f"{PRIVATE}/", key[1:]
    return folder + (key if is_plain_name(key) else f".{position}")


def parent_for(group: h5py.Group, path: str) -> tuple[h5py.Group, str]:
    """The group in which to create the member at `path`, and its name there."""
    folder, _, name = path.rpartition("/")
    if not folder:
        return group, name
    if folder not in group:
        group.create_group(folder, track_order=True)
    return group.require_group(folder), name


def write_members(
    group: h5py.Group, members: Mapping[Any, Any], *, attributes: bool, observables: Collection[Any] = ()
) -> None:
    write_member(group, KEYS, list(members), ".keys()")
    lengths = {}
    for position, (key, value) in enumerate(members.items()):
        parent, name = parent_for(group, member_path(key, position, attributes=attributes))
        step = f".{key}" if attributes else f"[{short_repr(key)}]"
        write_member(parent, name, value, step, observable=key in observables)
        if key in observables:
            if nodes.OBSERVABLE not in parent[name].attrs:
                raise unsupported(
                    f"the observable {key!r} is a {type(value).__name__}. Make it a numeric array."
                )
            lengths[key] = len(parent[name])
    if len(set(lengths.values())) > 1:
        raise unsupported(f"its observables differ in length: {lengths}. Give each the same rows.")


def short_repr(key: object) -> str:
    # Python refuses to print an integer of thousands of digits.
    try:
        text = repr(key)
    except ValueError:
        text = "..."
    return text if len(text) <= 80 else f"{text[:77]}..."


def holds_attributes(group: h5py.Group) -> bool:
    """Whether the members are attributes, of which the private ones lie under `_`."""
    return nodes.strategy_name(group) not in DICT_STRATEGIES


def has_members(node: Any) -> bool:
    if not isinstance(node, h5py.Group):
        return False
    if nodes.STRATEGY in node.attrs:
        return KEYS in node
    return text_attribute(node, nodes.LEGACY_STRATEGY) in (None, "h5able", "dict")


def is_packed_dict(node: Any) -> bool:
    return isinstance(node, h5py.Dataset) and text_attribute(node, nodes.STRATEGY) in DICT_STRATEGIES


def member_paths(group: h5py.Group) -> dict[Any, str]:
    """Map the key of each member to its path in the group."""
    attributes = holds_attributes(group)
    if nodes.STRATEGY in group.attrs:
        keys = read_eagerly(group, KEYS)
        return {key: member_path(key, position, attributes=attributes) for position, key in enumerate(keys)}
    paths = {name: name for name in group if not name.startswith(nodes.SCRATCH)}
    if attributes and PRIVATE in paths:
        private = child(group, PRIVATE)
        if isinstance(private, h5py.Group) and not nodes.is_marked(private):
            del paths[PRIVATE]
            paths.update((f"_{name}", f"{PRIVATE}/{name}") for name in private)
    return paths


def select(members: Mapping[Any, Any], fields: Iterable[Any] | None, node: Any) -> dict[Any, Any]:
    """Keep the members that `fields` names, in their stored order."""
    if fields is None:
        return dict(members)
    wanted = dict.fromkeys(fields)
    for field in wanted:
        if field not in members:
            known = ", ".join(short_repr(key) for key in list(members)[:20])
            raise UnknownNameError(f"{where(node)} has no field {field!r}. Choose from: {known}.")
    return {key: value for key, value in members.items() if key in wanted}


def read_members(group: h5py.Group) -> dict[Any, Any]:
    paths = select(member_paths(group), load_state().fields, group)
    return {key: read_value(child(group, path)) for key, path in paths.items()}
