"""The attributes that mark a node of an object tree, and the state of the dump or load that visits it.

The state travels in context variables. That way a user's strategy, or an overridden `to_h5`, recurses with
a plain `write_value(group, name, value)` and still gets the caller's options, the check for cycles and the
place in error messages.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self, TypeAlias

import h5py
import numpy as np
from numpy.typing import NDArray

from dask_h5dist.errors import DamagedError, FormatError, UnsupportedError

Node: TypeAlias = "h5py.Group | h5py.Dataset"

STRATEGY = "h5dist_strategy"
VERSIONS = "h5dist_versions"
CLASS = "h5dist_class"
CLASS_VERSION = "h5dist_class_version"
# On the top group of a dump: a random ID, by which lazy arrays detect that it was overwritten.
DUMP_ID = "h5dist_dump_id"
OBSERVABLE = "h5dist_observable"
# On a member whose observables have been extended together with those of a group above it.
JOINED = "h5dist_joined"
# On the top group of a dump: the children that an overridden `to_h5` wrote, which no list of keys mentions.
EXTRAS = "h5dist_extras"
# Present only while rows are being appended: how many of them are known to be complete.
COMMITTED = "h5dist_committed_rows"
LEGACY_STRATEGY = "H5Data_strategy"
# Starts the name of a group in which nodes are prepared. One is left behind only if its process is killed.
SCRATCH = ".h5dist-scratch-"

# The names of two strategies that are looked up by name, since they apply to no type.
PICKLE = "pickle"
UNMARKED = "unmarked"

# Levels of nesting. Every level takes several Python frames, and Python allows 1,000 of those.
MAX_DEPTH = 64


def where(node: Node) -> str:
    """Name a node for an error message."""
    file = node.file
    # A file in memory has no name but that of its buffer.
    return repr(node.name) if file.driver == "fileobj" else f"{node.name!r} of {file.filename}"


def text_attribute(node: Node, name: str) -> str | None:
    """Return a string attribute, or None if the node has none of that name."""
    if name not in node.attrs:
        return None
    value = node.attrs[name]
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if not isinstance(value, str):
        raise DamagedError(f"Attribute {name} on {where(node)} should be text. Restore the file from a copy.")
    return value


def strategy_name(node: Node) -> str | None:
    """The strategy that this package, tdg or supervillain recorded on a node, if any."""
    return text_attribute(node, STRATEGY) or text_attribute(node, LEGACY_STRATEGY)


def is_marked(node: Node) -> bool:
    """Whether this package, tdg or supervillain wrote the node as a value."""
    return STRATEGY in node.attrs or LEGACY_STRATEGY in node.attrs


def child(group: h5py.Group, path: str) -> Any:
    """Return a node below `group`, without following links that could lead into other files."""
    node = group
    for name in path.split("/"):
        link = node.get(name, getlink=True)
        if link is None:
            raise DamagedError(f"{where(group)} has lost its member {path!r}. Restore the file from a copy.")
        if not isinstance(link, h5py.HardLink):
            raise FormatError(
                f"Member {path!r} in {where(group)} is a soft or external link, and objects are not read "
                "through links. Load the link's target, or leave the member out with fields=."
            )
        node = node[name]
    return node


def require_own_data(dataset: h5py.Dataset) -> None:
    """Refuse a dataset whose bytes lie in other files, where HDF5 would read a lost file as zeros."""
    if dataset.is_virtual or dataset.external:
        raise FormatError(f"{where(dataset)} keeps its data in other files. Read it with dask_h5dist.load.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DumpState:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadState:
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

    def combined_with(self, other: Self) -> Self:
        """Where one load calls another, what either of them allows is allowed."""
        return dataclasses.replace(
            self,
            strict=self.strict and other.strict,
            allow_pickle=self.allow_pickle or other.allow_pickle,
            lazy=self.lazy or other.lazy,
        )


_dump_state: ContextVar[DumpState | None] = ContextVar("dump_state", default=None)
_load_state: ContextVar[LoadState | None] = ContextVar("load_state", default=None)


def dump_state() -> DumpState:
    """The state of the dump in progress, or the defaults outside of one."""
    return _dump_state.get() or DumpState()


def load_state() -> LoadState:
    """The state of the load in progress, or the defaults outside of one."""
    return _load_state.get() or LoadState()


@contextlib.contextmanager
def use_state(state: DumpState | LoadState) -> Iterator[None]:
    """Set the state of the current dump or load, for the duration of the block."""
    variable: ContextVar[Any] = _dump_state if isinstance(state, DumpState) else _load_state
    token = variable.set(state)
    try:
        yield
    finally:
        variable.reset(token)


def unsupported(reason: str) -> UnsupportedError:
    """The error for the value that is being written."""
    return UnsupportedError(f"Cannot store {dump_state().place}: {reason}")
