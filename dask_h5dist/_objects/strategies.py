"""The interface of a strategy, and the registry that picks one for a value or a node."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import h5py

from dask_h5dist._objects.versions import not_newer, same_series
from dask_h5dist.errors import ArgumentError, UnknownNameError, UnsupportedError


class Strategy(abc.ABC):
    """A named way to store one kind of value.

    Subclass it, set `name` and pass the class to `register_strategy`.

    Attributes
    ----------
    name : str
        Recorded on every node the strategy writes, and used to find it again on load.

    Examples
    --------
    >>> from collections import deque
    >>> from dask_h5dist import objects
    >>> @objects.register_strategy
    ... class Deques(objects.Strategy):
    ...     name = "deque"
    ...     def applies(self, value):
    ...         return type(value) is deque
    ...     def write(self, group, name, value):
    ...         node = group.create_group(name, track_order=True)
    ...         objects.write_value(node, "items", list(value))
    ...         objects.write_value(node, "maxlen", value.maxlen)
    ...     def read(self, node):
    ...         return deque(objects.read_value(node["items"]), objects.read_value(node["maxlen"]))
    >>> objects.dump(deque("ab", 3), "recent.h5")
    >>> objects.load("recent.h5")
    deque(['a', 'b'], maxlen=3)
    >>> objects.unregister_strategy("deque")
    """

    name: str

    @abc.abstractmethod
    def applies(self, value: Any) -> bool:
        """Whether this strategy stores `value`."""

    @abc.abstractmethod
    def write(self, group: h5py.Group, name: str, value: Any) -> object:
        """Create the dataset or group `group[name]` that holds `value`. The result is ignored."""

    @abc.abstractmethod
    def read(self, node: Any) -> Any:
        """Rebuild the value from the dataset or group that `write` created."""

    def metadata(self) -> Mapping[str, str | int]:
        """Versions to record with each value, such as ``{"scipy": scipy.__version__}``."""
        return {}

    def compatible(self, stored: Mapping[str, str | int]) -> bool:
        """Whether a value that was written with the metadata `stored` can be read.

        By default each version must have its present major number, and below 1.0 its minor number too.
        """
        return same_series(stored, self.metadata())


class Builtin(Strategy):
    """A strategy of this package."""

    types: tuple[type, ...] = ()
    # Whether the node has named members, and so can be the group that the caller dumps into.
    has_members = False

    def applies(self, value: Any) -> bool:
        # A subclass would come back as its base, so only the exact type will do.
        return type(value) in self.types

    def compatible(self, stored: Mapping[str, str | int]) -> bool:
        # These layouts use no internals of any library, so only files from newer versions are refused.
        return not_newer(stored, self.metadata())


class OfType(Builtin):
    """The strategy for exactly one type, after which it is named by default."""

    def __init__(self, cls: type, name: str | None = None) -> None:
        self.cls: Any = cls
        self.name, self.types = name or cls.__name__, (cls,)


class ReadOnly(Builtin):
    """How to read a kind of node that no value is written as."""

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        raise UnsupportedError(f"The strategy {self.name!r} only reads.")


_builtin: dict[str, Builtin] = {}
_custom: dict[str, Strategy] = {}

S = TypeVar("S", bound=Strategy | type[Strategy])


def add_builtin(*strategies: Builtin) -> None:
    """Register strategies of this package. No two of them apply to the same value."""
    _builtin.update((strategy.name, strategy) for strategy in strategies)


def register_strategy(strategy: S) -> S:
    """Make a strategy available for writing and reading.

    The latest registration is tried first, and all of them before the built-in strategies.

    Parameters
    ----------
    strategy : Strategy or subclass of Strategy
        A class is instantiated without arguments.

    Returns
    -------
    Strategy or type
        The argument, so that this function serves as a class decorator.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> class Dots(objects.Strategy):
    ...     name = "ellipsis"
    ...     def applies(self, value): return value is ...
    ...     def write(self, group, name, value): group[name] = "..."
    ...     def read(self, node): return ...
    >>> _ = objects.register_strategy(Dots)
    >>> objects.dump([...], "dots.h5")
    >>> objects.load("dots.h5")
    [Ellipsis]
    >>> objects.unregister_strategy("ellipsis")
    """
    instance = strategy() if isinstance(strategy, type) and issubclass(strategy, Strategy) else strategy
    if not isinstance(instance, Strategy):
        raise ArgumentError(f"{strategy!r} is not a strategy. Subclass dask_h5dist.objects.Strategy.")
    name = getattr(instance, "name", None)
    if not isinstance(name, str) or not name or not name.isprintable():
        raise ArgumentError(
            f"Strategy {type(instance).__name__} needs a `name`: a string to record in files."
        )
    holder = named(name)
    # Running a notebook cell or reloading a module defines the same class anew.
    if holder is not None and repr(type(holder)) != repr(type(instance)):
        raise ArgumentError(f"The strategy name {name!r} belongs to {type(holder).__name__}. Choose another.")
    _custom.pop(name, None)
    _custom[name] = instance
    return strategy


def unregister_strategy(name: str) -> None:
    """Remove a strategy that was added with `register_strategy`.

    Parameters
    ----------
    name : str
        The strategy's name.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> objects.unregister_strategy("int")
    Traceback (most recent call last):
    dask_h5dist.errors.UnknownNameError: 'int' is not among the strategies you registered: [].
    """
    if _custom.pop(name, None) is None:
        raise UnknownNameError(f"{name!r} is not among the strategies you registered: {sorted(_custom)}.")


def named(name: str) -> Strategy | None:
    """Return the strategy of that name, if there is one."""
    return _builtin.get(name) or _custom.get(name)


def has_custom_strategy(values: Iterable[object]) -> bool:
    """Whether a strategy of the user's applies to one of the values, which then needs its own node."""
    return bool(_custom) and any(strategy.applies(value) for value in values for strategy in _custom.values())


def for_value(value: object) -> Strategy | None:
    """Return the strategy that stores `value`, if there is one."""
    candidates = (*reversed(_custom.values()), *_builtin.values())
    return next((strategy for strategy in candidates if strategy.applies(value)), None)
