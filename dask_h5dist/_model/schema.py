"""The schema of a store: its variables, with their types, shapes and chunks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from dask_h5dist._model.dtypes import (
    Array,
    DType,
    blank,
    dtype_from_json,
    dtype_to_json,
    holds_bytes,
    is_text,
)


def field_names(cls: type[Any]) -> list[str]:
    """The fields of a record's dataclass that this release writes."""
    return [entry.name for entry in fields(cls) if entry.name != "unknown"]


def unknown_fields(cls: type[Any], data: Mapping[str, Any]) -> dict[str, Any]:
    """What a later release has added to a record. We ignore it, and write it back as it was."""
    known = field_names(cls)
    return {name: value for name, value in data.items() if name not in known}


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """A named array.

    `shape` and `dims` leave out axis 0 for a row-aligned variable, and are whole for a static one.
    `chunks` always covers every axis.
    """

    dtype: DType
    shape: tuple[int, ...]
    dims: tuple[str, ...]
    chunks: tuple[int, ...]
    fillvalue: Array | None = None
    unknown: Mapping[str, Any] = field(default_factory=dict)

    @property
    def fill(self) -> Array:
        return blank(self.dtype) if self.fillvalue is None else self.fillvalue

    def to_json(self) -> dict[str, Any]:
        data = {
            "dtype": dtype_to_json(self.dtype),
            "shape": self.shape,
            "dims": self.dims,
            "chunks": self.chunks,
            **self.unknown,
        }
        if self.fillvalue is not None:
            item = self.fillvalue.item() if is_text(self.dtype) else self.fillvalue.tobytes()
            data["fillvalue"] = (item.encode() if isinstance(item, str) else item).hex()
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        dtype, fill = dtype_from_json(data["dtype"]), None
        if "fillvalue" in data:
            raw = bytes.fromhex(data["fillvalue"])
            if is_text(dtype):
                fill = np.array(raw if holds_bytes(dtype) else raw.decode(), dtype)
            else:
                fill = np.frombuffer(raw, dtype).reshape(())
        shape, dims, chunks = tuple(data["shape"]), tuple(data["dims"]), tuple(data["chunks"])
        return cls(dtype, shape, dims, chunks, fill, unknown_fields(cls, data))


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

    @property
    def first(self) -> str:
        """The name of the first variable. Flags, which all variables share, are read through it."""
        return next(iter(self.variables))

    def to_json(self) -> dict[str, Any]:
        return {
            "variables": {name: variable.to_json() for name, variable in self.variables.items()},
            "dim": self.dim,
            "compression": self.compression,
            "flags": self.flags,
            "ids": self.ids and self.ids.to_json(),
            "statics": {name: variable.to_json() for name, variable in self.statics.items()},
            "auto_chunks": self.auto_chunks,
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
        )
