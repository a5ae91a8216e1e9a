"""Which datasets of the inputs are row-aligned, and each of those as one array."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._hdf5.links import links_below
from dask_h5dist._hdf5.netcdf import is_bare
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._inputs.concat import concatenate, source_of
from dask_h5dist._inputs.discover import path_of
from dask_h5dist._inputs.hdf5_file import ordinary_source
from dask_h5dist._inputs.meaning import warn_of_mixed_meanings
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.source import Source
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist.errors import ArgumentError, UnknownNameError

N_EXAMPLES = "n_examples"

_Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Inventory:
    entries: Sequence[Path | Master]
    counts: list[int]  # The rows of each entry.
    sources: dict[str, Source]
    ids: str | None  # Which of the sources is the IDs of the stores.
    others: list[str]  # What is not row-aligned.

    @property
    def rows(self) -> int:
        return sum(self.counts)


class _Contents(NamedTuple):
    shapes: dict[str, _Shape]  # Empty for what cannot have rows.
    rows: int | None  # Where the input declares them.


def _file_contents(path: Path) -> _Contents:
    shapes: dict[str, _Shape] = {}
    indirect = []
    with open_ordinary(path) as file:
        for name, kind in links_below(file).items():
            if name.split("/")[0] == PRIVATE:
                continue
            if kind != h5py.h5l.TYPE_HARD:
                indirect.append(name)
                continue
            node = file[name.encode(errors="surrogateescape")]
            if isinstance(node, h5py.Dataset) and not is_bare(node):
                shapes[name] = node.shape or ()
        declared = np.asarray(file.attrs.get(N_EXAMPLES, ""))
    for name in indirect:
        try:
            shapes[name] = ordinary_source(path, name).shape
        except UnknownNameError:  # It leads to a group, or nowhere.
            shapes[name] = ()
    return _Contents(
        shapes, int(declared.item()) if declared.size == 1 and declared.dtype.kind in "iu" else None
    )


def _store_contents(master: Master) -> _Contents:
    schema, rows = master.manifest.schema, master.manifest.rows
    shapes = {name: (rows, *variable.shape) for name, variable in schema.variables.items()}
    if schema.ids:
        shapes[schema.dim] = (rows,)
    return _Contents(shapes | dict.fromkeys([*schema.statics, *additions_of(master)], ()), rows)


def _leader(contents: Sequence[_Contents], path: Path) -> str:
    """The dataset whose length is the number of rows in every input."""
    shapes, declared = next(
        (c for c in contents if any(s[:1] > (0,) for s in c.shapes.values())), contents[0]
    )
    arrays = {name: shape for name, shape in shapes.items() if shape}
    if not arrays:
        raise ArgumentError(f"{path} holds no dataset with rows; leave it out.")
    if "data" in arrays:
        return "data"
    lengths = Counter(shape[0] for shape in arrays.values())
    largest = max(arrays.values(), key=math.prod)

    def likelihood(name: str) -> tuple[bool, int, int]:
        shape = arrays[name]
        signs = (
            shape[0] == largest[0],
            lengths[shape[0]] == max(lengths.values()),
            any(other.shapes.get(name, shape)[:1] != shape[:1] for other in contents),
        )
        return shape[0] == declared, sum(signs), math.prod(shape)

    return max(arrays, key=likelihood)


def _is_aligned(name: str, contents: Sequence[_Contents], counts: Sequence[int]) -> bool:
    shapes = [content.shapes.get(name) for content in contents]
    fits = sum(bool(shape and shape[0] == count) for shape, count in zip(shapes, counts, strict=True))
    # A table that every file repeats may be as long as a few of them by chance.
    return fits > 0 and not (len(set(shapes)) == 1 and 2 * fits < len(counts))


def _joined(name: str, entries: Sequence[Path | Master]) -> Source:
    labels = [f"{name!r} in {path_of(entry)}" for entry in entries]
    return concatenate([source_of(entry, name) for entry in entries], labels)


def _check_length(name: str, leader: str, shapes: Mapping[str, _Shape], path: Path) -> None:
    if not (shape := shapes.get(name)):
        raise ArgumentError(
            f"{path} has no rows of {name!r}, which other inputs have; leave the file out, "
            "or name the datasets that you want."
        )
    if shape[0] != shapes[leader][0]:
        raise ArgumentError(
            f"{path} has {shape[0]} rows of {name!r} and {shapes[leader][0]} of {leader!r}; repair the file, "
            "or name the datasets that you want."
        )


def _ids_name(entry: Path | Master) -> str | None:
    return entry.manifest.schema.dim if isinstance(entry, Master) and entry.manifest.schema.ids else None


def parse_names(names: Any, what: str) -> list[str] | None:
    if names is None:
        return None
    given = [names] if isinstance(names, str) else names
    if not isinstance(given, list | tuple) or not given or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"{what}={names!r:.80}; expected the name of a dataset, or a list of them.")
    return list(dict.fromkeys(name.removeprefix("/") for name in given))


def take_inventory(
    entries: Sequence[Path | Master], names: Sequence[str] | None = None, *, warn: bool = True
) -> Inventory:
    """Match the inputs with each other, or raise naming the one that does not fit.

    Inputs in other units or with other packing get a warning, unless the caller is to refuse them.
    """
    contents = [_store_contents(e) if isinstance(e, Master) else _file_contents(e) for e in entries]
    every = list(dict.fromkeys(name for content in contents for name in content.shapes))
    if unknown := [name for name in names or () if name not in every]:
        raise UnknownNameError(
            f"{path_of(entries[0])} has no dataset {unknown[0]!r}; expected some of {every[:30]}."
        )
    leader = names[0] if names else _leader(contents, path_of(entries[0]))
    for entry, content in zip(entries, contents, strict=True):
        _check_length(leader, leader, content.shapes, path_of(entry))
    counts = [content.shapes[leader][0] for content in contents]
    aligned = list(names or (name for name in every if _is_aligned(name, contents, counts)))
    for entry, content in zip(entries, contents, strict=True):
        for name in aligned:
            _check_length(name, leader, content.shapes, path_of(entry))
    others = [] if names else [name for name in every if name not in aligned]
    labels = set(map(_ids_name, entries))
    ids = labels.pop() if len(labels) == 1 else None
    if ids:
        aligned = [*(name for name in aligned if name != ids), ids]
    sources = {name: _joined(name, entries) for name in aligned}
    if warn:
        warn_of_mixed_meanings(entries, aligned)
    return Inventory(entries, counts, sources, ids, others)
