"""Write or read one value: pick its strategy, mark or check its node, and keep track of the place.

The state of a walk travels in context variables. That way a user's strategy, or an overridden `to_h5`,
recurses with a plain `write_value(group, name, value)` and still gets the caller's options, the check for
cycles and the place in error messages.
"""

import contextlib
import dataclasses
import json
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dask_h5dist._objects import strategies
from dask_h5dist._objects.classes import qualified_name
from dask_h5dist._objects.nodes import MAX_DEPTH, STRATEGY, VERSIONS, Node, text_attribute, where
from dask_h5dist._objects.strategies import Builtin, Strategy
from dask_h5dist._objects.versions import VersionWarning
from dask_h5dist.errors import (
    ArgumentError,
    DamagedError,
    ExistsError,
    FormatError,
    H5DistError,
    UnsupportedError,
)

FORMAT = 1
FORMAT_KEY = "h5dist_format"
PICKLE = "pickle"
UNMARKED = "unmarked"


@dataclasses.dataclass(frozen=True)
class Writing:
    """The options of a dump, and how far it has descended."""

    allow_pickle: bool = False
    is_attribute: bool = False  # Whether this is among a store's `attrs`, which are held in memory.
    place: str = "obj"
    # The identities of the value being written and of all that contain it.
    ancestors: tuple[int, ...] = ()
    # The rest describes the current value alone, and its members do not inherit them.
    observables: tuple[Any, ...] = ()
    is_observable: bool = False
    in_hook: bool = False  # Whether the value's own `to_h5` began this dump.
    hook_group: "h5py.Group | None" = None  # The group that this dump handed to the value's `to_h5`.


@dataclasses.dataclass(frozen=True)
class Reading:
    """The options of a load, and how far it has descended."""

    strict: bool = True
    allow_pickle: bool = False
    lazy: bool = False
    # Turns a dataset into a Dask array. It comes from the layer that knows Dask.
    open_lazily: Callable[[h5py.Dataset], Any] | None = None
    # The rows to read, by the HDF5 name of each dataset they apply to.
    rows: Mapping[str, range | NDArray[np.intp]] = dataclasses.field(default_factory=dict)
    depth: int = 0
    # The rest describes the current node alone, and its members do not inherit them.
    fields: tuple[Any, ...] | None = None
    cls: type | None = None  # The class whose `from_h5` began this load.
    hook_group: "h5py.Group | None" = None  # The group that this load handed to a class's `from_h5`.


_writing: ContextVar[Writing | None] = ContextVar("writing", default=None)
_reading: ContextVar[Reading | None] = ContextVar("reading", default=None)


def writing() -> Writing:
    return _writing.get() or Writing()


def reading() -> Reading:
    return _reading.get() or Reading()


@contextlib.contextmanager
def using(state: Writing | Reading) -> Iterator[None]:
    """Make `state` that of the current walk."""
    variable: ContextVar[Any] = _writing if isinstance(state, Writing) else _reading
    token = variable.set(state)
    try:
        yield
    finally:
        variable.reset(token)


def unsupported(reason: str) -> UnsupportedError:
    """The error for the value that is being written."""
    return UnsupportedError(f"Cannot store {writing().place}: {reason}")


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
    outermost = _writing.get() is None
    try:
        with using(Writing(place=name) if outermost else writing()):
            write_member(group, name, value, "" if outermost else f".{name}")
    except BaseException:
        group.pop(name, None)
        raise


def write_member(group: h5py.Group, name: str, value: Any, step: str, *, observable: bool = False) -> None:
    """Write a part of the current value. `step` leads to it in Python syntax, such as ``[3]``."""
    outer = writing()
    state = Writing(
        outer.allow_pickle, outer.is_attribute, outer.place + step, outer.ancestors, is_observable=observable
    )
    write_node(group, name, value, state)


def write_node(group: h5py.Group, name: str, value: Any, state: Writing) -> None:
    """Write and mark the node of one value."""
    with using(dataclasses.replace(state, ancestors=(*state.ancestors, id(value)))):
        if id(value) in state.ancestors:
            raise unsupported("it contains itself. Break the cycle.")
        if len(state.ancestors) > MAX_DEPTH:
            raise unsupported(f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        strategy = _strategy_for(value)
        strategy.write(group, name, value)
        if name not in group:
            raise unsupported(
                f"strategy {strategy.name!r} did not create the node that `write` was asked for."
            )
        node = group[name]
        if not isinstance(strategy, Builtin) and STRATEGY in node.attrs:
            raise unsupported(
                f"strategy {strategy.name!r} handed its own node to write_value. "
                "Let it create a group and write the value into that."
            )
        mark(node, strategy)


def _strategy_for(value: object) -> Strategy:
    strategy = strategies.for_value(value)
    if strategy is None and writing().allow_pickle:
        strategy = strategies.named(PICKLE)
    if strategy is None:
        last_resort = "" if writing().is_attribute else ", or pass allow_pickle=True"
        raise unsupported(
            f"no strategy applies to a {qualified_name(type(value))}. Register its class with "
            f"objects.register or a strategy with objects.register_strategy{last_resort}."
        )
    return strategy


def mark(node: Node, strategy: Strategy) -> None:
    """Record on a node which strategy wrote it, and with which versions."""
    try:
        versions = json.dumps({**strategy.metadata(), FORMAT_KEY: FORMAT})
    except TypeError as error:
        raise unsupported(f"the metadata of strategy {strategy.name!r} must map names to strings.") from error
    node.attrs[STRATEGY] = strategy.name
    node.attrs[VERSIONS] = versions


def read_value(node: Node) -> Any:
    """Read the value that `write_value` stored in a node.

    This is how a strategy or an overridden `from_h5` reads the parts of its value. The options of the
    surrounding `load` apply.

    Parameters
    ----------
    node : h5py.Group or h5py.Dataset

    Returns
    -------
    object

    Examples
    --------
    >>> import h5py
    >>> from dask_h5dist import objects
    >>> with h5py.File("run.h5", "w") as file:
    ...     objects.write_value(file, "seeds", {1, 2})
    ...     objects.read_value(file["seeds"])
    {1, 2}
    """
    outer = reading()
    return read_node(
        node, dataclasses.replace(outer, depth=outer.depth + 1, fields=None, cls=None, hook_group=None)
    )


def read_eagerly(node: Node) -> Any:
    """Read a part that is of no use as a Dask array, whatever `lazy` says."""
    with using(dataclasses.replace(reading(), lazy=False)):
        return read_value(node)


def read_node(node: Node, state: Reading) -> Any:
    """Check the marks of a node and read its value."""
    # The outermost `read_value` starts at depth 1.
    if state.depth > MAX_DEPTH + 1:
        raise FormatError(f"{where(node)} is nested more than {MAX_DEPTH} levels deep, or contains itself.")
    with using(state), explaining_damage(node):
        strategy = strategy_of(node)
        check_versions(node, strategy)
        if isinstance(strategy, Builtin):
            return strategy.read(node)
        with blaming(f"Strategy {strategy.name!r}", node):
            return strategy.read(node)


def strategy_of(node: Node) -> Strategy:
    name = text_attribute(node, STRATEGY) or UNMARKED
    strategy = strategies.named(name)
    if strategy is None:
        raise FormatError(
            f"{where(node)} was written by the strategy {name!r}, which is not registered. "
            "Import the module that registers it, or leave the member out with fields=."
        )
    return strategy


def check_versions(node: Node, strategy: Strategy) -> None:
    if strategy.name == UNMARKED:
        return
    stored = json.loads(node.attrs[VERSIONS])
    written = stored.pop(FORMAT_KEY)
    if written > FORMAT:
        incompatible(node, f"object format {written}", f"format {FORMAT}")
    if not strategy.compatible(stored):
        incompatible(node, f"strategy {strategy.name!r} at {stored}", str(dict(strategy.metadata())))


def incompatible(node: Node, written: str, present: str) -> None:
    """Raise or warn, as `strict` says, about a node of another version."""
    message = (
        f"{where(node)} is of an incompatible version: it was written with {written}; here is {present}."
    )
    if reading().strict:
        raise FormatError(f"{message} Use a matching version, or pass strict=False to try anyway.")
    warnings.warn(message, VersionWarning, stacklevel=2)


# What h5py, NumPy and the standard library raise when a node does not hold what its marks promise.
_MISMATCHES = (
    ArithmeticError,
    AttributeError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
    struct.error,
)


@contextlib.contextmanager
def explaining_damage(node: Node) -> Iterator[None]:
    """Report a failure to make sense of `node` as damage."""
    try:
        yield
    except H5DistError:
        raise
    except _MISMATCHES as error:
        raise DamagedError(
            f"{where(node)} is damaged ({type(error).__name__}: {error}). Restore the file from a copy."
        ) from error


@contextlib.contextmanager
def blaming(code: str, node: Node) -> Iterator[None]:
    """Report a failure of the user's code as such, since the file may well be sound."""
    try:
        yield
    except H5DistError:
        raise
    except _MISMATCHES as error:
        raise FormatError(f"{code} could not read {where(node)}: {type(error).__name__}: {error}") from error
