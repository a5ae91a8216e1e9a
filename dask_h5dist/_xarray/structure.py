"""What a store remembers of an xarray object beyond its arrays and attributes."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self

NON_COORDINATE = "_nc4_non_coord_"  # netCDF-4's prefix for a variable that only shares a dimension's name.
INDEX_ATTRS = "_h5dist_index_attrs"  # A MultiIndex has no dataset, so its first level carries its attributes.

_KEY = "xarray"


@dataclass(frozen=True, slots=True)
class Role:
    """What one stored array was in the object."""

    coord: bool = False
    axis: int = 0  # Where the row axis was.
    times: Mapping[str, Any] | None = None  # The calendar or time zone that its values are to be read in.


@dataclass(frozen=True, slots=True)
class Structure:
    roles: Mapping[str, Role]  # By stored name, in the object's order.
    indexed: list[str] = field(default_factory=list)  # Coordinates with an index of their own.
    levels: Mapping[str, list[str]] = field(default_factory=dict)  # Of each MultiIndex, by dimension.
    added: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # Attributes for netCDF readers.
    array: str | None = None  # The stored name of a DataArray's values.
    name: Any = None  # That DataArray's own name.

    def to_extra(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @classmethod
    def from_extra(cls, extra: Mapping[str, Any]) -> Self | None:
        """None for a store that was not written from an xarray object."""
        if (data := extra.get(_KEY)) is None:
            return None
        return cls(**{**data, "roles": {name: Role(**role) for name, role in data["roles"].items()}})


def own_name(stored: str) -> str:
    return stored.removeprefix(NON_COORDINATE)


def first_dimension(source: Any) -> Any:
    """Axis 0 of a DataArray, or of a Dataset's first data variable that has one. None if there is none."""
    arrays = [*getattr(source, "data_vars", {}).values(), source]
    return next((dim for array in arrays for dim in array.dims), None)
