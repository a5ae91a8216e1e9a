"""Strategies for lists, tuples, sets and dicts."""

from collections import OrderedDict
from collections.abc import Collection
from typing import Any

import h5py

from dask_h5dist._objects import members, packing
from dask_h5dist._objects.nodes import child, dump_state, load_state
from dask_h5dist._objects.read import read_value
from dask_h5dist._objects.strategies import Builtin
from dask_h5dist._objects.write import write_member


def read_items(group: h5py.Group) -> list[Any]:
    return [read_value(child(group, str(index))) for index in range(group.attrs["len"])]


class Sequence(Builtin):
    def __init__(self, cls: type) -> None:
        self.name, self.types = cls.__name__, (cls,)

    def write(self, group: h5py.Group, name: str, value: Collection[Any]) -> None:
        if packing.write_uniform(group, name, value) or packing.write_json(group, name, list(value)):
            return
        node = group.create_group(name, track_order=True)
        node.attrs["len"] = len(value)
        for index, item in enumerate(value):
            write_member(node, str(index), item, f"[{index}]")

    def read(self, node: Any) -> Any:
        return self.types[0](
            read_items(node) if isinstance(node, h5py.Group) else packing.unpack_container(node)
        )


class Dict(Builtin):
    has_members = True

    def __init__(self, name: str, cls: type) -> None:
        self.name, self.types = name, (cls,)

    def write(self, group: h5py.Group, name: str, value: dict[Any, Any]) -> None:
        observables = dump_state().observables
        # Only the number of its own items counts, so that a small dict with one large member stays a group.
        is_large = len(value) > packing.JSON_ABOVE
        if is_large and not observables and packing.write_json(group, name, dict(value)):
            return
        node = group.create_group(name, track_order=True)
        members.write_members(node, value, attributes=False, observables=observables)

    def read(self, node: Any) -> Any:
        if isinstance(node, h5py.Group):
            return self.types[0](members.read_members(node))
        return self.types[0](members.select(packing.unpack_container(node), load_state().fields, node))


STRATEGIES = (
    *(Sequence(cls) for cls in packing.SEQUENCES.values()),
    Dict("dict", dict),
    Dict("ordered_dict", OrderedDict),
)
