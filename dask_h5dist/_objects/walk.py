"""The state of a dump or a load: its options, and its place in the tree.

The state of a walk travels in context variables. That way a user's strategy, or an overridden `to_h5`,
recurses with a plain `write_value(group, name, value)` and still gets the caller's options, the check for
cycles and the place in error messages.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dask_h5dist.errors import UnsupportedError

FORMAT = 1
FORMAT_KEY = "h5dist_format"
PICKLE = "pickle"
UNMARKED = "unmarked"


@dataclasses.dataclass(frozen=True)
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


@dataclasses.dataclass(frozen=True)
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


_dump_state: ContextVar[DumpState | None] = ContextVar("dump_state", default=None)
_load_state: ContextVar[LoadState | None] = ContextVar("load_state", default=None)


def dump_state() -> DumpState:
    return _dump_state.get() or DumpState()


def load_state() -> LoadState:
    return _load_state.get() or LoadState()


@contextlib.contextmanager
def use_state(state: DumpState | LoadState) -> Iterator[None]:
    """Make `state` that of the current walk."""
    variable: ContextVar[Any] = _dump_state if isinstance(state, DumpState) else _load_state
    token = variable.set(state)
    try:
        yield
    finally:
        variable.reset(token)


def unsupported(reason: str) -> UnsupportedError:
    """The error for the value that is being written."""
    return UnsupportedError(f"Cannot store {dump_state().place}: {reason}")
