"""Types and checks of arguments that several public functions share."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Protocol, TypeAlias

from dask_h5dist._model.nesting import shown
from dask_h5dist.errors import ArgumentError


class _StoreLike(Protocol):
    def _h5dist_container(self) -> Any: ...


class _H5pyLike(Protocol):
    @property
    def file(self) -> Any: ...


PathArg: TypeAlias = str | PathLike[str]
Readable: TypeAlias = PathArg | _StoreLike | _H5pyLike | Sequence[PathArg | _StoreLike | _H5pyLike]
DatasetNames: TypeAlias = str | Sequence[str] | None
StorageOptions: TypeAlias = Any  # A mapping, a file system of fsspec's, or None.
Unwritten: TypeAlias = Literal["raise", "allow", "drop"]
Compression: TypeAlias = Literal["gzip", "zstd", "lzf", "lz4", "bitshuffle"] | None
Mode: TypeAlias = Literal["w-", "w", "a", "resume", "append"]
NewMode: TypeAlias = Literal["w-", "w"]
StoreMode: TypeAlias = Mode | Literal["a-", "r+"] | None
Region: TypeAlias = Mapping[str, slice | Literal["auto"]] | Literal["auto"]
Encoding: TypeAlias = Mapping[Any, Mapping[str, Any]] | Literal["keep"]
PartitionSize: TypeAlias = int | Literal["blocks"] | tuple[Any, ...] | Mapping[str, Any]


def as_integer(value: Any, *, allow_bool: bool = False) -> int | None:
    """An integer of any type as an `int`; None for any other value."""
    try:
        return None if isinstance(value, bool) and not allow_bool else operator.index(value)
    except TypeError:
        return None


def parse_count(value: Any, name: str, least: int = 0, below: int | None = None) -> int:
    count = as_integer(value)
    if count is None or count < least or (below is not None and count >= below):
        span = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
        raise ArgumentError(f"{name}={shown(value)}; expected an integer {span}.")
    return count


def with_overwrite(mode: Any, overwrite: Any) -> Any:
    """The mode of a function that also takes `overwrite=True` for mode "w"."""
    if overwrite and mode not in (None, "w-", "w"):
        raise ArgumentError(f"overwrite=True means mode='w', not mode={shown(mode)}; give only one of them.")
    return "w" if overwrite else mode


def may_overwrite(mode: Any, overwrite: Any) -> bool:
    """For a function that can only make something new, or replace it."""
    if mode not in (None, "w-", "w"):
        raise ArgumentError(f"mode={shown(mode)}; expected 'w-', or 'w' to replace what is there.")
    return bool(overwrite) or mode == "w"


def some(items: Any, most: int = 20) -> str:
    """The first items of a sequence, and how many more it has."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def parse_names(value: Any, name: str) -> tuple[str, ...]:
    """One string or several."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in names):
        raise ArgumentError(f"{name}={shown(value)}; expected a name, or several.")
    return names
