"""The classes a file may name, and the state of their instances. Nothing is ever imported by name."""

import dataclasses
import enum
import types
from collections.abc import Container, Iterable, Mapping
from typing import Any

from dask_h5dist.errors import ArgumentError

# Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_IMMUTABLETYPE: a class statement sets the first and never the second.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Each class with the name chosen for it, if any, and its former names. Default names are worked out on
# demand, because `dataclass(slots=True)` sets a class's qualified name only after creating it.
_registered: dict[type, tuple[str | None, tuple[str, ...]]] = {}


def add(cls: type, name: str | None = None, aliases: Iterable[str] = ()) -> None:
    """Register a class. A later definition of the same class takes over its names."""
    aliases = (aliases,) if isinstance(aliases, str) else tuple(aliases)
    for wanted in aliases if name is None else (name, *aliases):
        if not isinstance(wanted, str) or not wanted or not wanted.isprintable():
            raise ArgumentError(f"A class is registered under a printable string, not {wanted!r}.")
        holder = find(wanted)
        if holder is not None and qualified_name(holder) != qualified_name(cls):
            raise ArgumentError(f"The name {wanted!r} belongs to {qualified_name(holder)}. Choose another.")
    _registered.pop(cls, None)
    _registered[cls] = (name, aliases)


def is_registered(cls: type) -> bool:
    return cls in _registered


def qualified_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def name_of(cls: type) -> str:
    """The name under which files record a registered class."""
    return _registered[cls][0] or qualified_name(cls)


def find(name: str) -> type | None:
    """Return the class that was last registered under `name`, if any."""
    for cls, (chosen, aliases) in reversed(list(_registered.items())):
        if name in (chosen, qualified_name(cls), *aliases):
            return cls
    return None


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def is_plain(cls: type) -> bool:
    """Whether attributes are all there is to an instance, which is not so for a subclass of `dict`."""
    written_in_python = all(
        base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE
        for base in cls.__mro__[:-1]
        if base.__module__ != "typing"
    )
    return written_in_python and not issubclass(cls, enum.Enum)


def can_register(cls: type) -> bool:
    return is_plain(cls) or is_named_tuple(cls) or issubclass(cls, enum.Enum)


def _slots(cls: type) -> dict[str, types.MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def state_of(instance: object) -> dict[str, Any]:
    """Return the instance's own attributes, from its slots and its dictionary."""
    state = {}
    for name, slot in _slots(type(instance)).items():
        try:
            state[name] = slot.__get__(instance)
        except AttributeError:  # The slot was never assigned.
            continue
    state.update(getattr(instance, "__dict__", {}))
    # `Box[int]()` leaves this annotation of the typing module on the instance.
    state.pop("__orig_class__", None)
    return state


def missing_fields(cls: type, state: Container[str]) -> list[dataclasses.Field[Any]]:
    """The fields that the constructor of a dataclass would have set, and `state` lacks."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return [field for field in fields if field.init and field.name not in state]


def rebuild(cls: type, state: Mapping[str, Any]) -> Any:
    """Make an instance with these attributes, calling no constructor, property or `__setattr__`."""
    instance: Any = object.__new__(cls)
    slots = _slots(cls)
    for name, value in state.items():
        if name in slots:
            slots[name].__set__(instance, value)
        else:
            instance.__dict__[name] = value
    return instance
