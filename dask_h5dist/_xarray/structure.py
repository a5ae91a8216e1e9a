"""What a store remembers of an xarray object beyond its arrays and attributes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from dask_h5dist._model.compatibility import XARRAY, XARRAY_NOTES
from dask_h5dist._model.schema import unknown_fields

NON_COORDINATE = "_nc4_non_coord_"  # netCDF-4's prefix for a variable that only shares a dimension's name.
INDEX_ATTRS = "_h5dist_index_attrs"  # A MultiIndex has no dataset, so its first level carries its attributes.

_TINY = 4  # A variable is tiny if another has this many times its cells.


@dataclass(frozen=True, slots=True)
class Role:
    """What one stored array was in the object."""

    coord: bool = False
    axis: int = 0  # Where the row axis was.
    times: Mapping[str, Any] | None = None  # The calendar or time zone that its values are to be read in.
    unknown: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Fields of later releases.


@dataclass(frozen=True, slots=True)
class Structure:
    roles: Mapping[str, Role]  # By stored name, in the object's order.
    indexed: list[str] = field(default_factory=list)  # Coordinates with an index of their own.
    levels: Mapping[str, list[str]] = field(default_factory=dict)  # Of each MultiIndex, by dimension.
    added: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # Attributes for netCDF readers.
    array: str | None = None  # The stored name of a DataArray's values.
    name: Any = None  # That DataArray's own name.
    notes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # By stored name; see `cf`.
    unknown: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Fields of later releases.

    def to_extra(self) -> dict[str, Any]:
        data = _to_json(self) | {"roles": {name: _to_json(role) for name, role in self.roles.items()}}
        notes = data.pop("notes")
        return {XARRAY: data, **({XARRAY_NOTES: notes} if notes else {})}

    @classmethod
    def from_extra(cls, extra: Mapping[str, Any]) -> Self | None:
        """None for a store that was not written from an xarray object."""
        if (data := extra.get(XARRAY)) is None:
            return None
        roles = {name: Role(**_arguments(Role, role)) for name, role in data["roles"].items()}
        return cls(**_arguments(cls, {**data, "roles": roles, "notes": extra.get(XARRAY_NOTES, {})}))


def _to_json(record: Role | Structure) -> dict[str, Any]:
    data = asdict(record)
    unknown = data.pop("unknown")
    return {**unknown, **data}


def _arguments(cls: type[Role | Structure], data: Mapping[str, Any]) -> dict[str, Any]:
    unknown = unknown_fields(cls, data)
    return {key: value for key, value in data.items() if key not in unknown} | {"unknown": unknown}


def own_name(stored: str) -> str:
    return stored.removeprefix(NON_COORDINATE)


def first_dimension(source: Any) -> Any:
    """Axis 0 of a DataArray, or of a Dataset's first data variable that has one. None if there is none."""
    arrays = [*getattr(source, "data_vars", {}).values(), source]
    return next((dim for array in arrays for dim in array.dims), None)


def default_dimension(source: Any) -> Any:
    """The first dimension, unless a tiny variable gives it and the real data would then stay in one piece."""
    first, arrays = first_dimension(source), [a for a in getattr(source, "data_vars", {}).values() if a.dims]
    largest = max(arrays, key=lambda array: array.size, default=None)
    if largest is None or not 0 < arrays[0].size * _TINY <= largest.size:
        return first
    split = [dim for dim, sizes in largest.variable.chunksizes.items() if len(sizes) > 1]
    if split:
        return first if first in split else split[0]
    # Without blocks to go by, a few rows beside a large constant must not pass for such a case.
    return largest.dims[0] if first not in largest.dims and _is_bounds(arrays[0].name, source) else first


def _is_bounds(name: Any, dataset: Any) -> bool:
    named = (str(v.attrs.get(key)) for v in dataset.variables.values() for key in ("bounds", "climatology"))
    return str(name).endswith(("bnds", "bounds")) or name in named
