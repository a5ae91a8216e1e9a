"""Strategies for instances of registered classes."""

import dataclasses
import enum
from collections.abc import Container
from typing import Any

import h5py

from dask_h5dist._objects import classes, members, nodes
from dask_h5dist._objects.nodes import Node, dump_state, load_state, unsupported, use_state, where
from dask_h5dist._objects.read import read_eagerly, report_incompatible, report_user_errors
from dask_h5dist._objects.strategies import Builtin
from dask_h5dist._objects.versions import same_series
from dask_h5dist._objects.write import write_member
from dask_h5dist.errors import ArgumentError, UnsupportedError


def _record_class(node: Node, cls: type) -> None:
    node.attrs[nodes.CLASS] = classes.name_of(cls)
    if (version := getattr(cls, "h5_version", None)) is not None:
        node.attrs[nodes.CLASS_VERSION] = str(version)


def resolve_class(node: Node, name: str) -> type:
    """Find the class that a node names, bearing in mind the one on which `from_h5` was called."""
    found, asked = classes.find(name), load_state().cls
    if asked is not None:
        # The second test is for a class that was defined again, as when a notebook cell is rerun.
        if found is None or issubclass(asked, found) or classes.name_of(found) == classes.name_of(asked):
            return asked
        if not issubclass(found, asked):
            raise ArgumentError(f"{where(node)} holds a {name}, not a {asked.__name__}. Use objects.load.")
    if found is None:
        raise UnsupportedError(
            f"{where(node)} holds an instance of {name}, which is not registered, and loading never imports. "
            f"Import its module, or call objects.register(cls, aliases=[{name!r}])."
        )
    return found


def _stored_class(node: Node) -> type:
    cls = resolve_class(node, node.attrs[nodes.CLASS])
    written, present = nodes.text_attribute(node, nodes.CLASS_VERSION), getattr(cls, "h5_version", None)
    if not same_series({"class": str(written)}, {"class": str(present)}):
        report_incompatible(node, f"{cls.__name__}.h5_version {written}", str(present))
    return cls


def _defaults_for_missing(node: h5py.Group, cls: type, stored: Container[str]) -> dict[str, Any]:
    """Report fields that a dataclass has gained since the node was written, and return their defaults."""
    gained = classes.missing_fields(cls, stored)
    if gained:
        names = [field.name for field in gained]
        report_incompatible(node, f"a {cls.__name__} without {names}", "one with them")
    defaults: dict[str, Any] = {}
    for field in gained:
        if field.default_factory is not dataclasses.MISSING:
            defaults[field.name] = field.default_factory()
        elif field.default is not dataclasses.MISSING:
            defaults[field.name] = field.default
    return defaults


def write_instance_state(group: h5py.Group, instance: object) -> None:
    state = classes.state_of(instance)
    if not all(type(name) is str for name in state):
        raise unsupported("the names of its attributes must be strings.")
    declared = getattr(type(instance), "h5_observables", ())
    observables = {*([declared] if isinstance(declared, str) else declared), *dump_state().observables}
    members.write_members(group, state, attributes=True, observables=observables)


def read_instance_state(group: h5py.Group, cls: type) -> Any:
    state = members.read_members(group)
    if load_state().fields is None:
        state.update(_defaults_for_missing(group, cls, state))
    with report_user_errors(f"Class {cls.__name__}", group):
        return classes.rebuild(cls, state)


def read_instance(group: h5py.Group, cls: Any) -> Any:
    """Read an instance, through its class's `from_h5` unless that is what called us."""
    state = load_state()
    if state.cls is not None or not hasattr(cls, "from_h5"):
        return read_instance_state(group, cls)
    with (
        use_state(dataclasses.replace(state, hook_group=group)),
        report_user_errors(f"{cls.__name__}.from_h5", group),
    ):
        return cls.from_h5(group, strict=state.strict)


class Instance(Builtin):
    name = "object"
    has_members = True

    def applies(self, value: Any) -> bool:
        return classes.is_registered(type(value)) and classes.is_plain(type(value))

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        state = dump_state()
        if state.in_hook or not hasattr(value, "to_h5"):
            write_instance_state(node, value)
        else:
            with use_state(dataclasses.replace(state, hook_group=node)):
                value.to_h5(node)
        _record_class(node, type(value))

    def read(self, node: h5py.Group) -> Any:
        return read_instance(node, _stored_class(node))


class NamedTuple(Builtin):
    name = "named_tuple"

    def applies(self, value: Any) -> bool:
        return classes.is_registered(type(value)) and classes.is_named_tuple(type(value))

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        if getattr(value, "__dict__", None):
            raise unsupported("it is a named tuple with further attributes. Use a dataclass.")
        node = group.create_group(name, track_order=True)
        members.write_members(node, dict(zip(value._fields, value, strict=True)), attributes=True)
        _record_class(node, type(value))

    def read(self, node: h5py.Group) -> Any:
        if load_state().fields is not None:
            raise ArgumentError(
                f"{where(node)} is a named tuple, which needs all its fields. Leave fields= out."
            )
        cls: Any = _stored_class(node)
        stored = members.read_members(node)
        if stored.keys() != set(cls._fields):
            report_incompatible(node, f"the fields {list(stored)}", str(list(cls._fields)))
        with report_user_errors(f"Class {cls.__name__}", node):
            values = {**cls._field_defaults, **stored}
            return tuple.__new__(cls, [values[field] for field in cls._fields])


class Enumeration(Builtin):
    name = "enum"

    def applies(self, value: Any) -> bool:
        return isinstance(value, enum.Enum) and classes.is_registered(type(value))

    def write(self, group: h5py.Group, name: str, value: enum.Enum) -> None:
        node = group.create_group(name, track_order=True)
        # Names survive renumbering, but a combination of flags has none.
        if value.name in type(value).__members__:
            write_member(node, "name", value.name, ".name")
        else:
            write_member(node, "value", value.value, ".value")
        _record_class(node, type(value))

    def read(self, node: h5py.Group) -> Any:
        cls: Any = _stored_class(node)
        with report_user_errors(f"Class {cls.__name__}", node):
            if "name" in node:
                return cls.__members__[read_eagerly(node, "name")]
            return cls(read_eagerly(node, "value"))


STRATEGIES = (Instance(), NamedTuple(), Enumeration())
