"""The schema of a store: its variables, with their types, shapes and chunks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from dask_h5dist._model.dtypes import (
    Array,
    DType,
    blank,
    dtype_from_json,
    dtype_to_json,
    holds_bytes,
    padded_dtype,
    varies_in_length,
)
from dask_h5dist._model.grid import Extent, Splits
from dask_h5dist._model.times import step_of

_T = TypeVar("_T")


def field_names(cls: type[Any]) -> list[str]:
    """The fields of a record's dataclass that this release writes."""
    return [entry.name for entry in fields(cls) if entry.name != "unknown"]


def unknown_fields(cls: type[Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """What a later release has added to a record. We ignore it, and write it back as it was."""
    known = field_names(cls)
    return {name: value for name, value in data.items() if name not in known}


class Compressor(NamedTuple):
    """How the chunks of one variable are compressed."""

    codec: str | None
    level: int = 1
    shuffle: bool = True


# For what lies in the master, so that a reader without the group's codec can still open that file.
GZIP = Compressor("gzip")


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """A named array.

    `shape` and `dims` leave out the axis of the rows, and are whole for a static variable. `axis` says where
    the rows are in the files. `chunks` covers every axis, in that order.
    """

    dtype: DType
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    chunks: tuple[int, ...]
    fillvalue: Array | None = None
    axis: int = 0
    unknown: Mapping[str, Any] = field(default_factory=dict)
    compressor: Compressor | None = None  # If not the group's codec at its fastest level.
    time_unit: str | None = None  # What its times count in a merged file, if not their own unit.
    text_width: int | None = None  # The bytes that each string is padded to, so that they lie in chunks.

    @property
    def file_dtype(self) -> DType:
        """The type to create its datasets with."""
        return padded_dtype(self.dtype, self.text_width)

    @property
    def step(self) -> int:
        """The factor from the integers in the file to its values."""
        return step_of(self.dtype, self.time_unit)

    @property
    def fill(self) -> Array:
        return blank(self.dtype) if self.fillvalue is None else self.fillvalue

    def with_lead(self, lead: _T, others: Sequence[_T]) -> tuple[_T, ...]:
        """An item for each axis, in the order of the files, from that for the rows and those for the rest."""
        return (*others[: self.axis], lead, *others[self.axis :])

    def whole_shape(self, rows: int) -> tuple[int, ...]:
        return self.with_lead(rows, self.shape)

    def grid_axes(self, splits: Splits) -> tuple[int, ...]:
        """Its axes that a grid cuts, in the grid's order."""
        return (self.axis, *map(self.with_lead(None, self.dims).index, splits))

    def region(self, extent: Extent) -> tuple[range, ...]:
        """The cells that a partition holds."""
        spans = (extent.box.get(dim, (0, size)) for dim, size in zip(self.dims, self.shape, strict=True))
        return self.with_lead(range(extent.start, extent.stop), [range(*span) for span in spans])

    def to_json(self) -> dict[str, Any]:
        data = {
            "dtype": dtype_to_json(self.dtype),
            "shape": self.shape,
            "dims": self.dims,
            "chunks": self.chunks,
            **({"axis": self.axis} if self.axis else {}),
            **({"compressor": self.compressor._asdict()} if self.compressor else {}),
            **({"time_unit": self.time_unit} if self.time_unit else {}),
            **({"text_width": self.text_width} if self.text_width else {}),
            **self.unknown,
        }
        if self.fillvalue is not None:
            item = self.fillvalue.item() if varies_in_length(self.dtype) else self.fillvalue.tobytes()
            data["fillvalue"] = (item.encode() if isinstance(item, str) else item).hex()
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        dtype, fill = dtype_from_json(data["dtype"]), None
        if "fillvalue" in data:
            raw = bytes.fromhex(data["fillvalue"])
            if varies_in_length(dtype):
                fill = np.array(raw if holds_bytes(dtype) else raw.decode(), dtype)
            else:
                fill = np.frombuffer(raw, dtype).reshape(())
        shape, dims, chunks = tuple(data["shape"]), tuple(data["dims"]), tuple(data["chunks"])
        compressor = data.get("compressor")
        return cls(
            dtype,
            shape,
            dims,
            chunks,
            fill,
            axis=data.get("axis", 0),
            unknown=unknown_fields(cls, data),
            compressor=compressor and Compressor(*(compressor[key] for key in Compressor._fields)),
            time_unit=data.get("time_unit"),
            text_width=data.get("text_width"),
        )


@dataclass(frozen=True, slots=True, eq=False)
class Schema:
    """The variables of a store and how they are coded. The IDs are the dataset named `dim`."""

    variables: Mapping[str, Variable]
    dim: str
    compression: str | None
    flags: str = "flags"  # The name of the dataset of flags; another one if a variable has this name.
    ids: Variable | None = None
    statics: Mapping[str, Variable] = field(default_factory=dict)
    auto_chunks: bool = True
    unknown: Mapping[str, Any] = field(default_factory=dict)
    unlimited: tuple[str, ...] = ()  # The dimensions that netCDF's tools may extend in a merged file.

    @property
    def arrays(self) -> dict[str, Variable]:
        """The variables, the static variables and the IDs."""
        return {**self.variables, **self.statics, **({self.dim: self.ids} if self.ids else {})}

    def with_arrays(self, changed: Mapping[str, Variable]) -> Self:
        """The schema with some of its `arrays` replaced."""
        return replace(
            self,
            variables={name: changed.get(name, own) for name, own in self.variables.items()},
            statics={name: changed.get(name, own) for name, own in self.statics.items()},
            ids=self.ids and changed.get(self.dim, self.ids),
        )

    def compressor_of(self, variable: Variable) -> Compressor:
        """For a variable that lies in partitions."""
        compressor = variable.compressor or Compressor(self.compression)
        # A byte shuffle would tear the words of text apart.
        return compressor._replace(shuffle=False) if variable.text_width else compressor

    @property
    def moves_rows(self) -> bool:
        """Whether any variable has its rows on another axis than the first."""
        return any(variable.axis for variable in self.variables.values())

    def of_set(self, dim: str, names: Sequence[str], flags: str) -> "Schema":
        """What the partitions of a set hold. For static variables, their first axis stands for the rows."""
        if dim == self.dim:
            return replace(self, variables={name: self.variables[name] for name in names}, flags=flags)
        statics = {name: self.statics[name] for name in names}
        variables = {name: replace(v, shape=v.shape[1:], dims=v.dims[1:]) for name, v in statics.items()}
        return Schema(variables, dim, self.compression, flags)

    def to_json(self) -> dict[str, Any]:
        return {
            "variables": {name: variable.to_json() for name, variable in self.variables.items()},
            "dim": self.dim,
            "compression": self.compression,
            "flags": self.flags,
            "ids": self.ids and self.ids.to_json(),
            "statics": {name: variable.to_json() for name, variable in self.statics.items()},
            "auto_chunks": self.auto_chunks,
            **({"unlimited": self.unlimited} if self.unlimited else {}),
            **self.unknown,
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(
            {name: Variable.from_json(entry) for name, entry in data["variables"].items()},
            data["dim"],
            data["compression"],
            data["flags"],
            data["ids"] and Variable.from_json(data["ids"]),
            {name: Variable.from_json(entry) for name, entry in data["statics"].items()},
            data["auto_chunks"],
            unknown_fields(cls, data),
            tuple(data.get("unlimited", ())),
        )
