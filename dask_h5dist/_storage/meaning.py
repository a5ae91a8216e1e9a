"""Whether the numbers of several inputs mean the same, going by attributes such as `units`."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._format.attributes import meaning_difference
from dask_h5dist._format.master import Master
from dask_h5dist._storage.annex import ROOT, read_all_attrs
from dask_h5dist._storage.attrs import foreign_attrs
from dask_h5dist._storage.files import open_ordinary
from dask_h5dist._storage.folders import path_of
from dask_h5dist._storage.links import locate_node
from dask_h5dist._storage.ordinary import only_dataset
from dask_h5dist.errors import ArgumentError

_Names = Sequence[str | None]  # None stands for the only dataset.


def _in_store(master: Master, names: _Names) -> list[Mapping[str, Any]]:
    attrs, variables = read_all_attrs(master), list(master.manifest.schema.variables)
    if len(variables) == 1:  # The attributes of a store of one array describe that array.
        attrs[variables[0]] = {**attrs[ROOT], **attrs.get(variables[0], {})}
    return [attrs.get((name or variables[0]).removeprefix("/"), {}) for name in names]


def _in_file(path: Path, name: str | None) -> Mapping[str, Any]:
    if name is None:
        with open_ordinary(path) as file:
            name = only_dataset(file, path)
    home, inner = locate_node(path, name)
    with open_ordinary(home) as file:
        return foreign_attrs(file[inner.encode(errors="surrogateescape")])


def _as_written(value: Any) -> Any:
    """Tools differ in writing one value as a scalar or an array, and text as bytes or a string."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _attrs_of(entry: Path | Master, names: _Names) -> list[dict[str, Any]]:
    found = _in_store(entry, names) if isinstance(entry, Master) else [_in_file(entry, n) for n in names]
    return [{key: _as_written(value) for key, value in attrs.items()} for attrs in found]


def _conflict(inputs: Sequence[Path | Master], names: _Names) -> str | None:
    if len(inputs) < 2:
        return None
    model = _attrs_of(inputs[0], names)
    for entry in inputs[1:]:
        for name, own, first in zip(names, _attrs_of(entry, names), model, strict=True):
            if problem := meaning_difference(own, first):
                what = "The data" if name is None else repr(name)
                return f"{what} in {path_of(entry)} has {problem} as in {path_of(inputs[0])}"
    return None


def refuse_mixed_meanings(inputs: Sequence[Path | Master], names: _Names) -> None:
    """For results that carry attributes, which would be wrong about some of the rows."""
    if conflict := _conflict(inputs, names):
        raise ArgumentError(
            f"{conflict}, so their numbers cannot be mixed; take them one by one, or decode them with xarray."
        )


def warn_of_mixed_meanings(inputs: Sequence[Path | Master], names: _Names) -> None:
    """For results that are the stored numbers alone."""
    if conflict := _conflict(inputs, names):
        warnings.warn(
            f"{conflict}. Their numbers are joined as stored; to compare them, decode each with xarray.",
            stacklevel=4,
        )
