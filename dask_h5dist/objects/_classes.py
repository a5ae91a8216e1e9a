"""The two ways to make a class storable: the mixin `H5able` and `register`."""

import dataclasses
from collections.abc import Iterable
from typing import Any, ClassVar, Self, TypeVar, cast

from dask_h5dist._objects import classes
from dask_h5dist._objects.instances import read_instance_state, write_instance_state
from dask_h5dist._objects.nodes import DumpState, LoadState, dump_state, load_state, use_state
from dask_h5dist._objects.selecting import parse_fields, plan_rows
from dask_h5dist.errors import ArgumentError
from dask_h5dist.objects._files import FileOrGroup
from dask_h5dist.objects._functions import dump_as, load_as

C = TypeVar("C", bound=type)


def register(cls: C, *, name: str | None = None, aliases: Iterable[str] = ()) -> C:
    """Allow instances of a class to be stored and rebuilt.

    An instance is stored as its attributes and rebuilt without calling its constructor. The class may set
    `h5_version` and `h5_observables`, as described for `H5able`.

    Parameters
    ----------
    cls : type
        A dataclass, named tuple, enumeration, or any class whose attributes are its whole state.
    name : str, optional
        The name that files record. The default is the module and the qualified name.
    aliases : iterable of str
        Other names to accept on load, such as the one a class had before it moved.

    Returns
    -------
    type
        `cls`, so that this function serves as a class decorator.

    Examples
    --------
    >>> from dataclasses import dataclass
    >>> from dask_h5dist import objects
    >>> @objects.register
    ... @dataclass(frozen=True)
    ... class Lattice:
    ...     sites: int
    >>> objects.dump({Lattice(8): "small"}, "run.h5")
    >>> objects.load("run.h5")
    {Lattice(sites=8): 'small'}
    """
    if not isinstance(cls, type):
        raise ArgumentError(f"Only classes can be registered, not {cls!r:.80}. Pass type(value).")
    if not classes.can_register(cls):
        raise ArgumentError(
            f"Instances of {cls.__name__} have contents besides their attributes. "
            "Store them with a strategy of their own: see objects.register_strategy."
        )
    classes.add(cls, name, aliases)
    return cls


class H5able:
    """A mixin that stores an instance as a group with a child for each attribute.

    Private attributes go under `_`. Subclasses are registered as they are defined. They may override
    `to_h5` and `from_h5`, and the overrides are also used where the instance is part of another object.

    Attributes
    ----------
    h5_version : str or int, optional
        Recorded with each instance. A change of its major number makes older files incompatible.
    h5_observables : tuple of str
        Attributes to store as columns that `extend` appends to and `rows=` selects from.

    Examples
    --------
    >>> from dask_h5dist import objects
    >>> class Run(objects.H5able):
    ...     h5_observables = ("energy",)
    ...     def __init__(self, beta):
    ...         self.beta, self.energy = beta, np.arange(4.0)
    >>> Run(0.5).to_h5("run.h5")
    >>> vars(Run.from_h5("run.h5", rows=slice(2, None)))
    {'beta': 0.5, 'energy': array([2., 3.])}
    """

    __slots__ = ()

    h5_version: ClassVar[str | int | None] = None
    h5_observables: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        classes.add(cls)

    def to_h5(self, group: FileOrGroup, *, allow_pickle: bool = False, overwrite: bool = False) -> None:
        """Store this instance. The parameters are those of `dump`.

        Examples
        --------
        >>> import h5py
        >>> from dask_h5dist import objects
        >>> class Run(objects.H5able):
        ...     def __init__(self):
        ...         self.beta, self._seed = 0.5, 7
        >>> with h5py.File("runs.h5", "w") as file:
        ...     Run().to_h5(file.create_group("first"))
        ...     print(file["first/beta"][()], file["first/_/seed"][()])
        0.5 7
        """
        state = dump_state()
        if state.hook_group is not None and state.hook_group == group and state.ancestors[-1] == id(self):
            # Called, perhaps through an override, by the dump of a containing object, which made the group.
            with use_state(dataclasses.replace(state, allow_pickle=state.allow_pickle or allow_pickle)):
                write_instance_state(group, self)
        else:
            dump_as(self, group, DumpState(allow_pickle=allow_pickle, in_hook=True), overwrite=overwrite)

    @classmethod
    def from_h5(
        cls,
        group: FileOrGroup,
        strict: bool = True,
        *,
        allow_pickle: bool = False,
        fields: Iterable[str] | None = None,
        rows: Any = None,
        lazy: bool = False,
    ) -> Self:
        """Read an instance without calling the constructor. The parameters are those of `load`.

        Examples
        --------
        >>> from dask_h5dist import objects
        >>> class Run(objects.H5able):
        ...     def __init__(self):
        ...         self.beta, self.field = 0.5, np.zeros(10**6)
        >>> Run().to_h5("run.h5")
        >>> vars(Run.from_h5("run.h5", fields=["beta"]))
        {'beta': 0.5}
        """
        state, own = load_state(), LoadState(strict=strict, allow_pickle=allow_pickle, lazy=lazy, cls=cls)
        if state.hook_group is None or state.hook_group != group:
            return cast(Self, load_as(group, own, fields, rows))
        # Called, perhaps through an override, by the load of a containing object, which checked the group.
        chosen = parse_fields(group, state.fields if fields is None else fields)
        rows = {**plan_rows(group, chosen, rows), **state.rows}
        with use_state(dataclasses.replace(state.combined_with(own), fields=chosen, rows=rows)):
            return cast(Self, read_instance_state(group, cls))
