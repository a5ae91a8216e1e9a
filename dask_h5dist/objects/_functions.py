"""The public functions: dump, load, extend and describe."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import h5py

from dask_h5dist._objects import classes, toplevel, tree
from dask_h5dist._objects.extending import extend_group
from dask_h5dist._objects.nodes import DumpState, LoadState, dump_state, load_state, use_state, where
from dask_h5dist._objects.read import read_node, report_damage
from dask_h5dist._objects.selecting import parse_fields, plan_rows
from dask_h5dist.errors import ArgumentError, FormatError, NotFoundError, UnknownNameError
from dask_h5dist.objects import _files
from dask_h5dist.objects._dask import open_lazily
from dask_h5dist.objects._files import FileOrGroup


def dump(
    obj: Any,
    file_or_group: FileOrGroup,
    *,
    observables: Iterable[Any] = (),
    allow_pickle: bool = False,
    overwrite: bool = False,
) -> None:
    """Store an object as a tree of HDF5 groups and datasets.

    A file is replaced atomically. A group is left as it was if the dump fails.

    Parameters
    ----------
    obj : object
        Plain Python values, NumPy, Dask, xarray and torch objects, and instances of registered classes,
        nested up to 64 levels deep.
    file_or_group : path or h5py.Group
        The file to create, or a group that becomes the object.
    observables : iterable of keys
        Members of `obj` to store as columns that `extend` appends to and `rows=` selects from.
    allow_pickle : bool
        Pickle values that no strategy applies to. Loading them needs ``allow_pickle=True`` as well.
    overwrite : bool
        Replace whatever the file or group holds. Without it, only a file from an earlier dump is replaced.

    Raises
    ------
    UnsupportedError
        For a cycle, too deep a nesting or an unsupported value. The message gives its place.
    ExistsError
        If something would be replaced and `overwrite` is false.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> objects.dump({"steps": 10**30, (0, 1): [None, 2.5]}, "run.h5")
    >>> objects.load("run.h5")
    {'steps': 1000000000000000000000000000000, (0, 1): [None, 2.5]}
    """
    names = (observables,) if isinstance(observables, str) else tuple(observables)
    members = obj if isinstance(obj, dict) else classes.state_of(obj) if names else {}
    if unknown := [name for name in names if name not in members]:
        raise UnknownNameError(f"observables= names {unknown}, which the {type(obj).__name__} does not have.")
    dump_as(obj, file_or_group, DumpState(allow_pickle=allow_pickle, observables=names), overwrite=overwrite)


def _is_below(hook_group: "h5py.Group | None", group: h5py.Group) -> bool:
    """Whether an overridden `to_h5` or `from_h5` is handling one of its parts, and not some other object."""
    if hook_group is None or group.file != hook_group.file:
        return False
    return bool(group.name.startswith(hook_group.name.rstrip("/") + "/"))


def dump_as(obj: Any, target: FileOrGroup, state: DumpState, *, overwrite: bool) -> None:
    """Dump an object with the options in `state`."""
    with _files.for_dumping(target, overwrite=overwrite) as group:
        if _is_below((outer := dump_state()).hook_group, group):
            assert outer.hook_group is not None
            # An override may hand its own instance on, to the inherited method with another group.
            is_own = state.in_hook and outer.ancestors[-1] == id(obj)
            state = dataclasses.replace(
                state,
                allow_pickle=state.allow_pickle or outer.allow_pickle,
                is_attribute=outer.is_attribute,
                place=outer.place + group.name.removeprefix(outer.hook_group.name).replace("/", "."),
                ancestors=outer.ancestors[:-1] if is_own else outer.ancestors,
            )
        toplevel.write_toplevel(group, obj, state, overwrite=overwrite)


def load(
    file_or_group: FileOrGroup,
    strict: bool = True,
    allow_pickle: bool = False,
    *,
    fields: Iterable[Any] | None = None,
    rows: Any = None,
    lazy: bool = False,
) -> Any:
    """Read an object that `dump`, tdg or supervillain wrote.

    Nothing is imported or unpickled because a file names it: classes are found among those registered.

    Parameters
    ----------
    file_or_group : path or h5py.Group
    strict : bool
        Raise on a value of an incompatible version. If false, warn with `VersionWarning` and try anyway.
    allow_pickle : bool
        Load pickles, which can run any code. Use it only on files you trust.
    fields : iterable of keys, optional
        Read only these items of a dict, or these attributes of an instance.
    rows : int, slice, list of int or mask, optional
        Read only these rows of each observable, in this order. An integer keeps the axis. In an object
        without observables, this selects from the members that are arrays.
    lazy : bool
        Return every array as a Dask array. One that was dumped as a Dask array always comes back as one.

    Returns
    -------
    object
        The top group of a tdg or supervillain file names no class and comes back as a dict.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> objects.dump({"beta": 0.5, "energy": np.arange(5.0)}, "run.h5", observables=["energy"])
    >>> objects.load("run.h5", fields=["energy"], rows=[4, 0])
    {'energy': array([4., 0.])}
    """
    state = LoadState(strict=strict, allow_pickle=allow_pickle, lazy=lazy)
    return load_as(file_or_group, state, fields, rows)


def load_as(target: FileOrGroup, state: LoadState, fields: Any, rows: Any) -> Any:
    """Load an object with the options in `state`."""
    with _files.for_reading(target) as group:
        outer, cls = load_state(), state.cls
        if _is_below(outer.hook_group, group):
            state = dataclasses.replace(state.combined_with(outer), rows=outer.rows)
        with use_state(LoadState(strict=state.strict, allow_pickle=state.allow_pickle)), report_damage(group):
            if not toplevel.holds_object(group):
                raise FormatError(
                    f"{where(group)} holds no object. Pass the group that it was dumped into, or read "
                    "arrays with dask_h5dist.load."
                )
            node = toplevel.value_node(group)
            fields = parse_fields(node, fields)
            rows = {**plan_rows(node, fields, rows), **state.rows}
        # The depth carries over from a surrounding load, so that hooks cannot follow links in a circle.
        state = dataclasses.replace(
            state, open_lazily=open_lazily, rows=rows, depth=outer.depth, fields=fields
        )
        value = read_node(node, state)
        if cls is not None and not isinstance(value, cls):
            raise ArgumentError(
                f"{where(group)} holds a {type(value).__name__}, not a {cls.__name__}. Use load."
            )
        return value


def extend(group: FileOrGroup, columns: Mapping[Any, Any]) -> None:
    """Append rows to the observables of a stored object: to all of them, or to none.

    Afterwards every observable of the object must have the same length. An array member becomes an
    observable when it is first extended. An unknown name makes a new column, which has to bring values
    for the rows that the others already have.

    Parameters
    ----------
    group : h5py.Group or path
        A dumped dict or instance, or an empty group.
    columns : mapping
        The rows for each name, stacked along axis 0, with the dtype and row shape of the column.
        A mapping in place of rows addresses the columns of that member.

    Raises
    ------
    ArgumentError, UnsupportedError
        If rows would have to be broadcast or cast, or the columns would differ in length. Nothing is
        written then.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> objects.dump({"beta": 0.5}, "run.h5")
    >>> for step in range(3):
    ...     objects.extend("run.h5", {"step": [step], "energy": [step / 2]})
    >>> objects.load("run.h5")
    {'beta': 0.5, 'step': array([0, 1, 2]), 'energy': array([0. , 0.5, 1. ])}
    """
    if not isinstance(columns, Mapping):
        raise ArgumentError(f"Expected a mapping from names to rows, not a {type(columns).__name__}.")
    with _files.for_editing(group) as opened:
        extend_group(opened, columns)


def is_object(file_or_group: FileOrGroup) -> bool:
    """Tell whether a file or group holds something that `load` reads.

    Parameters
    ----------
    file_or_group : path or h5py.Group

    Returns
    -------
    bool
        False too for a folder, a missing file and a file that is not HDF5.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> objects.dump([1, 2], "run.h5")
    >>> objects.is_object("run.h5"), objects.is_object("other.h5")
    (True, False)
    """
    try:
        with _files.for_reading(file_or_group) as group, report_damage(group):
            return toplevel.holds_object(group)
    except (NotFoundError, FormatError):
        return False


def describe(file_or_group: FileOrGroup) -> str:
    """Draw an object as a tree, without loading its arrays, classes or pickles.

    Parameters
    ----------
    file_or_group : path or h5py.Group

    Returns
    -------
    str
        A line for each node, and at most 50 children of any one.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> objects.dump({"beta": 0.5, "sites": [0, 1, 2], "field": np.zeros((4, 2))}, "run.h5")
    >>> print(objects.describe("run.h5"))
    /: dict
    ├── beta: float = 0.5
    ├── sites: list of 3 int
    └── field: numpy float64 (4, 2)
    """
    with _files.for_reading(file_or_group) as group, use_state(LoadState()), report_damage(group):
        return "\n".join(tree.lines(toplevel.value_node(group), None, group.name))
