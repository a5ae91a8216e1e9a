"""File names of a store, and the names allowed inside its files."""

import re
from dataclasses import dataclass
from typing import Any

from dask_h5dist.errors import ArgumentError

PRIVATE = "_h5dist"
DEFAULT_DIM = "sample"
MASTER_SUFFIX = "_ALL.h5"
MAX_NAME_DEPTH = 32
_MAX_TEMPLATE_BYTES = 180  # Leaves room for row numbers and temporary suffixes in 255 bytes.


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
        width = len(str(total)) + 1
        return self.text.replace("{}", f"{start:0{width}}-{stop:0{width}}")

    def staged(self, job: str, block: int) -> str:
        """The name of a partition that waits for its job to be committed."""
        return self.text.replace("{}", f"{job}-{block}") + ".part"

    def rows_of(self, name: str) -> tuple[int, int] | None:
        """The rows that a partition's name stands for, or None for any other name."""
        before, after = map(re.escape, self.text.split("{}"))
        match = re.fullmatch(f"{before}([0-9]+)-([0-9]+){after}", name)
        return (int(match[1]), int(match[2])) if match else None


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


def free_name(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    return name


def natural_key(text: str) -> tuple[list[Any], str]:
    """A sort key under which 2 comes before 10."""
    parts = re.split("([0-9]+)", text)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)], text
