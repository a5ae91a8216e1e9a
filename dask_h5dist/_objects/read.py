"""Read one value: check the marks of its node, and distinguish damage from a failure of the user's code."""

import contextlib
import dataclasses
import json
import struct
from collections.abc import Iterator
from typing import Any

import h5py

from dask_h5dist._model.warn import warn
from dask_h5dist._objects import nodes, strategies
from dask_h5dist._objects.nodes import LoadState, Node, child, load_state, use_state, where
from dask_h5dist._objects.strategies import Builtin, Strategy
from dask_h5dist._objects.versions import FORMAT, FORMAT_KEY, VersionWarning
from dask_h5dist.errors import DamagedError, FormatError, H5DistError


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
    outer = load_state()
    return read_node(
        node, dataclasses.replace(outer, depth=outer.depth + 1, fields=None, cls=None, hook_group=None)
    )


def read_eagerly(group: h5py.Group, name: str) -> Any:
    """Read a child into memory even under `lazy`, since it is of no use as a Dask array."""
    with use_state(dataclasses.replace(load_state(), lazy=False)):
        return read_value(child(group, name))


def read_node(node: Node, state: LoadState) -> Any:
    """Check the marks of a node and read its value."""
    # The outermost `read_value` starts at depth 1.
    if state.depth > nodes.MAX_DEPTH + 1:
        raise FormatError(
            f"{where(node)} is nested more than {nodes.MAX_DEPTH} levels deep, or contains itself."
        )
    with use_state(state), report_damage(node):
        strategy = strategy_of(node)
        check_versions(node, strategy)
        if isinstance(strategy, Builtin):
            if isinstance(node, h5py.Dataset):
                nodes.require_own_data(node)
            return strategy.read(node)
        with report_user_errors(f"Strategy {strategy.name!r}", node):
            return strategy.read(node)


def strategy_of(node: Node) -> Strategy:
    name = nodes.text_attribute(node, nodes.STRATEGY) or nodes.UNMARKED
    strategy = strategies.named(name)
    if strategy is None:
        raise FormatError(
            f"{where(node)} was written by the strategy {name!r}, which is not registered. "
            "Import the module that registers it, or leave the member out with fields=."
        )
    return strategy


def check_versions(node: Node, strategy: Strategy) -> None:
    if strategy.name == nodes.UNMARKED:
        return
    stored = json.loads(node.attrs[nodes.VERSIONS])
    written = stored.pop(FORMAT_KEY)
    if written > FORMAT:
        report_incompatible(node, f"object format {written}", f"format {FORMAT}")
    if not strategy.compatible(stored):
        report_incompatible(node, f"strategy {strategy.name!r} at {stored}", str(dict(strategy.metadata())))


def report_incompatible(node: Node, written: str, present: str) -> None:
    """Raise or warn, as `strict` says, about a node of another version."""
    message = (
        f"{where(node)} is of an incompatible version: it was written with {written}; here is {present}."
    )
    if load_state().strict:
        raise FormatError(f"{message} Use a matching version, or pass strict=False to try anyway.")
    warn(message, VersionWarning)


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
def report_damage(node: Node) -> Iterator[None]:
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
def report_user_errors(code: str, node: Node) -> Iterator[None]:
    """Report a failure of the user's code as such, since the file may well be sound."""
    try:
        yield
    except H5DistError:
        raise
    except _MISMATCHES as error:
        raise FormatError(f"{code} could not read {where(node)}: {type(error).__name__}: {error}") from error
