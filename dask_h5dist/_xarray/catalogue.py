"""The description of a Dataset whose values are not read yet. Stores and ordinary files both give one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.source import Source
from dask_h5dist._read.view import View
from dask_h5dist._xarray.coder import Coder

# xarray has no unit coarser than seconds. A span of months or years has no length in them.
_COARSE = {"M": ("Y", "M", "W", "D", "h", "m"), "m": ("W", "D", "h", "m")}


@dataclass(frozen=True, slots=True, eq=False)
class Entry:
    """One variable."""

    view: View
    dims: tuple[str, ...]  # Of the view's axes, then of the axes that a record's field has of its own.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    encoding: Mapping[str, Any] = field(default_factory=dict)
    coord: bool = False
    axis: int = 0  # Where the view's first axis belongs.
    member: tuple[str, ...] = ()  # The path to a field, if the view holds records.
    convert: Callable[[Array], Array] | None = None  # Makes dates of integers, or the reverse.
    zone: str | None = None
    note: Mapping[str, Any] = field(default_factory=dict)  # Of a store's variable; see `encoding`.
    added: Mapping[str, str] = field(default_factory=dict)  # Attributes that only netCDF's readers are shown.
    coder: Coder | None = None  # If its values are to be decoded as they are read.
    to_pandas: Callable[[Array], Any] | None = None  # For a type that cannot be lazy.

    @property
    def view_dims(self) -> tuple[str, ...]:
        return self.dims[: len(self.view.shape)]

    @property
    def empty(self) -> Array:
        """An array of no rows that has the variable's type, and the field's own axes."""
        return self.pick(np.empty(0, self.view.dtype))

    @property
    def dtype(self) -> DType:
        return self.empty.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """In the order of `dims`."""
        return (*self.view.shape, *self.empty.shape[1:])

    @property
    def order(self) -> list[int]:
        """The positions in `dims`, as the variable is to have them."""
        order = list(range(1, len(self.dims)))
        return [*order[: self.axis], 0, *order[self.axis :]] if self.dims else []

    @property
    def is_as_stored(self) -> bool:
        """Whether the variable is just what the view reads."""
        return not (self.axis or self.member or self.convert or self.coder) and self.dtype == self.view.dtype

    def pick(self, stored: Array) -> Array:
        """The variable's values, from what the view reads."""
        for name in self.member:
            stored = stored[name]
        if stored.dtype.kind in "mM" and np.datetime_data(stored.dtype)[0] in _COARSE[stored.dtype.kind]:
            stored = stored.astype(f"{stored.dtype.kind}8[s]")
        if self.coder is not None:
            return self.coder.decode(stored)
        return stored if self.convert is None else self.convert(stored)

    def select(self, keys: Mapping[str, Any]) -> Self:
        if not keys.keys() & set(self.view_dims):
            return self
        view = self.view.select(tuple(keys.get(dim, slice(None)) for dim in self.view_dims))
        gone = [axis for axis, dim in enumerate(self.view_dims) if isinstance(keys.get(dim), int)]
        axis = 0 if 0 in gone else self.axis - sum(other <= self.axis for other in gone)
        dims = tuple(dim for position, dim in enumerate(self.dims) if position not in gone)
        return replace(self, view=view, dims=dims, axis=axis)


@dataclass(frozen=True, slots=True, eq=False)
class Catalogue:
    where: str  # The path, for error messages.
    entries: Mapping[str, Entry]
    dim: str | None  # The dimension of the rows.
    attrs: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, xr.Variable] = field(default_factory=dict)  # Coordinates held in memory.
    indexed: frozenset[str] = frozenset()  # Coordinates with an index of their own.
    levels: Mapping[str, list[str]] = field(default_factory=dict)  # Of each MultiIndex, by dimension.
    unlimited: frozenset[str] = frozenset()
    array_name: Mapping[str, Any] = field(default_factory=dict)  # A stored DataArray's name, by its entry.
    flags: Source | None = None  # Those of the rows, if they were asked for and there are any.
    name: str = ""  # In a store, what was asked for, less the group that this lies in.
    groups: Sequence[str] = ()  # The groups of a store below the one that was opened.
    note: Mapping[str, Any] = field(default_factory=dict)  # Of a store's group; see `encoding`.
    added: Mapping[str, str] = field(default_factory=dict)  # As in `Entry`.
    is_store: bool = False
    is_dataset: bool = False  # Whether it was stored from a Dataset, and so must come back as it was.
    is_netcdf: bool = False
    names_axes: bool = False  # Whether its author chose the names of the dimensions.

    @property
    def hint_at_groups(self) -> str:
        return f" and the groups {list(self.groups)}" if self.groups else ""

    @property
    def data(self) -> dict[str, Entry]:
        return {name: entry for name, entry in self.entries.items() if not entry.coord}

    @property
    def sizes(self) -> dict[str, int]:
        return {d: n for e in self.entries.values() for d, n in zip(e.dims, e.shape, strict=True)}

    def about(self, names: list[str]) -> Self:
        """Only these variables, and the coordinates that apply to them."""
        dims, wanted = {dim for name in names for dim in self.entries[name].dims}, set(names)
        entries = {
            name: entry
            for name, entry in self.entries.items()
            if name in wanted or (entry.coord and dims.issuperset(entry.dims))
        }
        return replace(self, entries=entries)

    def without(self, names: frozenset[str]) -> Self:
        return replace(
            self,
            entries={name: entry for name, entry in self.entries.items() if name not in names},
            labels={name: label for name, label in self.labels.items() if name not in names},
            levels={dim: levels for dim, levels in self.levels.items() if dim not in names},
        )

    def selected(self, keys: Mapping[str, Any]) -> Self:
        """Index by dimension, with an `int`, a slice or an array of positions for each."""
        return replace(
            self,
            entries={name: entry.select(keys) for name, entry in self.entries.items()},
            labels={name: label.isel(keys, missing_dims="ignore") for name, label in self.labels.items()},
        )

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Rename dimensions, and with them their coordinates."""

        def new(name: Any) -> str:
            return str(names.get(name, name))

        def key(name: str, dims: tuple[Any, ...]) -> str:
            return new(name) if dims == (name,) else name

        return replace(
            self,
            entries={
                key(n, e.dims): replace(e, dims=tuple(map(new, e.dims))) for n, e in self.entries.items()
            },
            labels={
                key(n, v.dims): xr.Variable(tuple(map(new, v.dims)), v.data, v.attrs)
                for n, v in self.labels.items()
            },
            dim=self.dim and new(self.dim),
            indexed=frozenset(map(new, self.indexed)),
            levels={new(dim): levels for dim, levels in self.levels.items()},
            unlimited=frozenset(map(new, self.unlimited)),
        )
