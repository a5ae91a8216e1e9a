"""Which datasets of the inputs are row-aligned, and each of those as one array."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._inputs.container import Arrays, Container
from dask_h5dist._inputs.meaning import warn_of_mixed_meanings
from dask_h5dist._model.source import Source
from dask_h5dist._read.pieces import pinned
from dask_h5dist.errors import ArgumentError, UnknownNameError

_Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Inventory:
    entries: Sequence[Container]
    counts: list[int]  # The rows of each entry.
    sources: dict[str, Source]
    ids: str | None  # Which of the sources is the IDs of the stores.
    others: list[str]  # What is not row-aligned.
    groups: list[str]  # Those of the stores that have rows of their own, and so are left out.

    @property
    def group(self) -> str:
        """The group of the stores that the entries stand for, and that all names are relative to."""
        return self.entries[0].master.group_path if self.entries[0].master else ""

    def flags(self) -> Source:
        name = next(iter(self.sources))
        return concatenate([entry.flags(name) for entry in self.entries], [e.path for e in self.entries])

    @property
    def rows(self) -> int:
        return sum(self.counts)


def _including_added(contents: Sequence[Arrays]) -> list[Arrays]:
    """Give their rows to the added datasets that every input has."""
    added = {name for content in contents for name in content.added}
    shared = {name for name in added if all(name in c.added or c.shapes.get(name) for c in contents)}
    return [
        c._replace(shapes=c.shapes | {name: c.added[name] for name in shared & c.added.keys()})
        for c in contents
    ]


def _main_array(contents: Sequence[Arrays], path: Path) -> str:
    """The dataset whose length is the number of rows in every input."""
    shapes, declared, _ = next(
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
        evidence = (
            shape[0] == largest[0],
            lengths[shape[0]] == max(lengths.values()),
            any(other.shapes.get(name, shape)[:1] != shape[:1] for other in contents),
        )
        return shape[0] == declared, sum(evidence), math.prod(shape)

    return max(arrays, key=likelihood)


def _is_aligned(name: str, contents: Sequence[Arrays], counts: Sequence[int]) -> bool:
    shapes = [content.shapes.get(name) for content in contents]
    fits = sum(bool(shape and shape[0] == count) for shape, count in zip(shapes, counts, strict=True))
    # A table that every file repeats may be as long as a few of them by chance.
    return fits > 0 and not (len(set(shapes)) == 1 and 2 * fits < len(counts))


def _joined(name: str, entries: Sequence[Container]) -> Source:
    labels = [f"{name!r} in {entry.label}" for entry in entries]
    return pinned(concatenate([entry.source(name, lead_first=True) for entry in entries], labels))


def _check_length(name: str, main: str, shapes: Mapping[str, _Shape], path: Path) -> None:
    if not (shape := shapes.get(name)):
        raise ArgumentError(
            f"{path} has no rows of {name!r}, which other inputs have; leave the file out, "
            "or name the datasets that you want."
        )
    if shape[0] != shapes[main][0]:
        raise ArgumentError(
            f"{path} has {shape[0]} rows of {name!r} and {shapes[main][0]} of {main!r}; repair the file, "
            "or name the datasets that you want."
        )


def parse_names(names: Any, what: str) -> list[str] | None:
    if names is None:
        return None
    given = [names] if isinstance(names, str) else names
    if not isinstance(given, list | tuple) or not given or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"{what}={names!r:.80}; expected the name of a dataset, or a list of them.")
    return list(dict.fromkeys(name.removeprefix("/") for name in given))


def _in_one_group(
    entries: Sequence[Container], names: Sequence[str]
) -> tuple[Sequence[Container], Sequence[str] | None]:
    """The group of each store that the names lead into, and the names within it. A group's own means all."""
    located = [[entry.locate(name) for name in names] for entry in entries]
    within = [own for _, own in located[0]]
    for entry, places in zip(entries, located, strict=True):
        paths = {group.master.group_path for group, _ in places if group.master}
        if len(paths) > 1 or [own for _, own in places] != within:
            raise ArgumentError(
                f"{list(names)!s:.200} do not lie in one group of every input, as {entry.path} shows. Each "
                "group of a store has rows of its own; take them one by one."
            )
    is_whole_group = "" in within and "" not in names
    return [places[0][0] for places in located], None if is_whole_group else within


def take_inventory(
    entries: Sequence[Container],
    names: Sequence[str] | None = None,
    *,
    warn: bool = True,
    with_added: bool = False,
) -> Inventory:
    """Find the row-aligned datasets of the inputs, or raise naming the input that does not fit.

    Inputs in other units or with other packing get a warning, unless the caller is to refuse them.
    Datasets that another tool has added to merged files count if they are named, or with `with_added`.
    The variables of stores have their rows first.
    """
    if names:
        entries, names = _in_one_group(entries, names)
    groups = [] if names else list(dict.fromkeys(path for entry in entries for path in entry.groups))
    contents = [entry.arrays() for entry in entries]
    if groups and not any(shape for content in contents for shape in content.shapes.values()):
        raise ArgumentError(
            f"{entries[0].path} has rows only in the groups {groups}; choose one by its name."
        )
    if with_added or names:
        contents = _including_added(contents)
    every = list(dict.fromkeys(name for content in contents for name in content.shapes))
    if unknown := [name for name in names or () if name not in every]:
        raise UnknownNameError(
            f"{entries[0].path} has no dataset {unknown[0]!r}; expected some of {every[:30]}."
        )
    main = names[0] if names else _main_array(contents, entries[0].path)
    for entry, content in zip(entries, contents, strict=True):
        _check_length(main, main, content.shapes, entry.path)
    counts = [content.shapes[main][0] for content in contents]
    aligned = list(names or (name for name in every if _is_aligned(name, contents, counts)))
    for entry, content in zip(entries, contents, strict=True):
        for name in aligned:
            _check_length(name, main, content.shapes, entry.path)
    others = [] if names else [name for name in every if name not in aligned]
    ids_names = {entry.ids_name for entry in entries}
    ids = ids_names.pop() if len(ids_names) == 1 else None
    if ids:
        aligned = [*(name for name in aligned if name != ids), ids]
    sources = {name: _joined(name, entries) for name in aligned}
    if warn:
        warn_of_mixed_meanings(entries, aligned)
    return Inventory(entries, counts, sources, ids, others, groups)
