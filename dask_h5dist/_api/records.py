"""The frozen records that the properties and methods of a `Store` return."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, slots=True)
class Partition:
    """One partition: its position, its rows `start:stop` and its file.

    Examples
    --------
    >>> last = h5d.store(np.arange(5), "run", partition_size=2).partitions[-1]
    >>> last.index, last.start, last.stop, last.path.name
    (2, 4, 5, 'run_04-05.h5')
    """

    index: int
    start: int
    stop: int
    path: Path


@dataclass(frozen=True, slots=True)
class VariableInfo:
    """One variable: its whole shape, its type, the names of its axes and its HDF5 chunks.

    Examples
    --------
    >>> h5d.store(np.zeros((5, 2)), "run").variables["data"].dims
    ('sample', 'dim_0')
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    dims: tuple[str, ...]
    chunks: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that `Store.verify` found. `index` is the partition's, or None for the master.

    Examples
    --------
    >>> h5d.create("run", (2,), "f4", partition_size=2).verify()[0].kind
    'unwritten'
    """

    kind: Literal["damaged", "unwritten"]
    path: Path
    index: int | None
    start: int
    stop: int
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True, slots=True)
class Status:
    """The partitions by state, and the number of rows by flag, as `Store.status` found them.

    Examples
    --------
    >>> h5d.store(np.arange(3), "run").status().flags
    {'OK': 3}
    """

    done: tuple[Partition, ...]
    pending: tuple[Partition, ...]
    damaged: tuple[Partition, ...]
    flags: dict[str, int]
