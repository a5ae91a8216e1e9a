"""Write one value: pick its strategy, and mark its node."""

import dataclasses
import json
from collections.abc import Collection, Mapping
from typing import Any

import h5py

from dask_h5dist._model.nesting import Survey, members_of
from dask_h5dist._objects import nodes, strategies
from dask_h5dist._objects.classes import can_register, is_plain, is_registered, qualified_name, state_of
from dask_h5dist._objects.nodes import DumpState, Node, dump_state, unsupported, use_state, where
from dask_h5dist._objects.strategies import Builtin, Strategy
from dask_h5dist._objects.versions import FORMAT, FORMAT_KEY
from dask_h5dist.errors import ArgumentError, ExistsError


def write_value(group: h5py.Group, name: str, value: Any) -> None:
    """Store a value as the child `name` of a group, or leave the group as it was.

    This is how a strategy or an overridden `to_h5` stores the parts of its value. The options of the
    surrounding `dump` apply.

    Parameters
    ----------
    group : h5py.Group
        Open for writing.
    name : str
        A name that the group does not have yet, without a slash.
    value : object
        Anything `dump` accepts.

    Examples
    --------
    >>> import h5py
    >>> from dask_h5dist import objects
    >>> with h5py.File("run.h5", "w") as file:
    ...     objects.write_value(file, "shape", (4, 4))
    ...     objects.read_value(file["shape"])
    (4, 4)
    """
    if not isinstance(name, str) or name in ("", ".") or "/" in name or "\0" in name:
        raise ArgumentError(f"{name!r} cannot name a node. Give a string without a slash.")
    if name in group:
        raise ExistsError(f"{where(group)} already has a member {name!r}. Delete it or choose another name.")
    outermost = not dump_state().ancestors
    try:
        with use_state(DumpState(place=name) if outermost else dump_state()):
            write_member(group, name, value, "" if outermost else f".{name}")
    except BaseException:
        group.pop(name, None)
        raise


def write_member(group: h5py.Group, name: str, value: Any, step: str, *, observable: bool = False) -> None:
    """Write a part of the current value. `step` leads to it in Python syntax, such as ``[3]``."""
    outer = dump_state()
    state = DumpState(
        allow_pickle=outer.allow_pickle,
        is_attribute=outer.is_attribute,
        place=outer.place + step,
        ancestors=outer.ancestors,
        is_observable=observable,
    )
    write_node(group, name, value, state)


def write_node(group: h5py.Group, name: str, value: Any, state: DumpState) -> None:
    """Write and mark the node of one value."""
    if not state.ancestors:
        Survey(value, _parts).check_sharing(state.place)
    with use_state(dataclasses.replace(state, ancestors=(*state.ancestors, id(value)))):
        if id(value) in state.ancestors:
            raise unsupported("it contains itself. Break the cycle.")
        if len(state.ancestors) > nodes.MAX_DEPTH:
            raise unsupported(f"it is nested more than {nodes.MAX_DEPTH} levels deep. Flatten it.")
        strategy = _strategy_for(value)
        strategy.write(group, name, value)
        if name not in group:
            raise unsupported(
                f"strategy {strategy.name!r} did not create the node that `write` was asked for."
            )
        node = group[name]
        if not isinstance(strategy, Builtin) and nodes.STRATEGY in node.attrs:
            raise unsupported(
                f"strategy {strategy.name!r} handed its own node to write_value. "
                "Let it create a group and write the value into that."
            )
        mark(node, strategy)


def _parts(value: Any) -> Collection[Any] | None:
    """What a container or a registered instance holds."""
    is_instance = is_registered(type(value)) and is_plain(type(value))
    return state_of(value).values() if is_instance else members_of(value)


def _strategy_for(value: object) -> Strategy:
    strategy = strategies.for_value(value)
    if strategy is None and dump_state().is_attribute and isinstance(value, Mapping):
        strategy = strategies.named("dict")
    if strategy is None and dump_state().allow_pickle:
        strategy = strategies.named(nodes.PICKLE)
    if strategy is None:
        last_resort = "" if dump_state().is_attribute else ", or pass allow_pickle=True"
        first = "Register its class with objects.register" if can_register(type(value)) else "Convert it"
        raise unsupported(
            f"no strategy applies to a {qualified_name(type(value))}. {first}, "
            f"or add a strategy with objects.register_strategy{last_resort}."
        )
    return strategy


def mark(node: Node, strategy: Strategy) -> None:
    """Record on a node which strategy wrote it, and with which versions."""
    try:
        versions = json.dumps({**strategy.metadata(), FORMAT_KEY: FORMAT})
    except TypeError as error:
        raise unsupported(f"the metadata of strategy {strategy.name!r} must map names to strings.") from error
    node.attrs[nodes.STRATEGY] = strategy.name
    node.attrs[nodes.VERSIONS] = versions
