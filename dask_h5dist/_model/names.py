"""File names of a store, and the names allowed inside its files."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from dask_h5dist._model.grid import Grid, box_at
from dask_h5dist.errors import ArgumentError

PRIVATE = "_h5dist"
DEFAULT_DIM = "sample"
MASTER_SUFFIX = "_ALL.h5"
MAX_NAME_DEPTH = 32
_MAX_TEMPLATE_BYTES = 180  # Leaves room for row numbers and temporary suffixes in 255 bytes.
_MAX_BOX_BYTES = 30


def _span(start: int, stop: int, total: int) -> str:
    width = len(str(total)) + 1
    return f"{start:0{width}}-{stop:0{width}}"


@dataclass(frozen=True, slots=True)
class Template:
    """A base name with one `{}`, which stands for `ALL` or for a partition's rows."""

    text: str

    def __post_init__(self) -> None:
        if self.text.count("{}") != 1 or "/" in self.text:
            raise ArgumentError(f"The template {self.text!r} must be a file name with exactly one '{{}}'.")
        if len(self.text.encode(errors="replace")) > _MAX_TEMPLATE_BYTES:
            raise ArgumentError(
                f"The name {self.text!r} is over {_MAX_TEMPLATE_BYTES} bytes; choose a shorter one."
            )

    @property
    def master(self) -> str:
        return self.text.replace("{}", "ALL")

    def partition(self, start: int, stop: int, total: int) -> str:
        return self.text.replace("{}", _span(start, stop, total))

    def usual_names(self, number: int, grid: Grid, first: int = 0) -> list[str]:
        """The names of the partitions of set `number`, from partition `first` on."""
        boxes = [
            "".join(f"_{_span(*span, grid.splits[dim][-1])}" for dim, span in box_at(grid.splits, n).items())
            for n in range(grid.per_slab)
        ]
        if len(boxes[0]) > _MAX_BOX_BYTES:
            boxes = [f"_{n}" for n in range(grid.per_slab)]
        prefix, bounds = f"s{number}_" if number else "", grid.bounds[first // grid.per_slab :]
        slabs = [prefix + _span(start, stop, bounds[-1]) for start, stop in pairwise(bounds)]
        return [self.text.replace("{}", slab + box) for slab in slabs for box in boxes]

    def hidden(self, tag: str) -> str:
        """The name of a partition before its job is finalized, and once a later version has replaced it."""
        return f".{self.text.replace('{}', tag.replace(':', '-'))}.part"

    def version_copy(self, version: str) -> str:
        """The name of the copy of a version's master."""
        return f".{self.text.replace('{}', version)}.master"

    def _match(self, middle: str, name: str, around: str = "{}") -> re.Match[str] | None:
        return re.fullmatch(around.format(middle.join(map(re.escape, self.text.split("{}")))), name)

    def tag_in(self, name: str) -> str | None:
        """The tag that a hidden name stands for, or None for any other name. Format 1's lack the dot."""
        match = self._match("([0-9a-f]{16})-([0-9]+)", name, r"\.?{}\.part")
        return f"{match[1]}:{match[2]}" if match else None

    def version_in(self, name: str) -> str | None:
        match = self._match("([0-9a-f]{16})", name, r"\.{}\.master")
        return match[1] if match else None

    def is_usual_name(self, name: str) -> bool:
        """Whether a partition of any set or grid could have this name."""
        return bool(self._match("(s[0-9]+_)?[0-9]+-[0-9]+(_[0-9-]+)*", name))


def check_name(name: Any, what: str, *, nested: bool = True) -> str:
    """A name for a variable or dimension. In a nested one, `/` separates HDF5 groups."""
    if not isinstance(name, str):
        raise ArgumentError(f"{what} is called {name!r}; expected a string.")
    parts = name.split("/")
    if any(part in ("", ".", "..") for part in parts) or re.search("[\0\ud800-\udfff]", name):
        raise ArgumentError(f"{what} is called {name!r}, which HDF5 cannot hold; choose another name.")
    if len(parts) > (MAX_NAME_DEPTH if nested else 1):
        limit = f"at most {MAX_NAME_DEPTH} levels" if nested else "no '/'"
        raise ArgumentError(f"{what} is called {name!r:.80}; expected {limit}.")
    if parts[0] == PRIVATE:
        raise ArgumentError(f"{what} is called {name!r}, but {PRIVATE!r} is reserved; choose another name.")
    return str(name)


def parse_group(group: Any) -> str:
    """The path of a group without its outer slashes. That of the root is empty."""
    path = group.strip("/") if isinstance(group, str) else group
    return "" if path is None or path == "" else check_name(path, "The group")


def is_within(name: str, group: str) -> bool:
    return not group or name == group or name.startswith(f"{group}/")


def free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def natural_key(text: str) -> tuple[list[Any], str]:
    """A sort key under which 2 comes before 10."""
    parts = re.split("([0-9]+)", text)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], text
