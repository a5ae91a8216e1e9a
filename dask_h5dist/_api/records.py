"""The frozen records that the properties and methods of a `Store` return."""

from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dask_h5dist._model.arguments import some

_SHOWN = 8


@dataclass(frozen=True, slots=True)
class Partition:
    """One partition: its position, its rows `start:stop` and its file.

    `region` has a slice for each axis of its `variables`. Where these differ in shape, it ends with the last
    axis that is cut.

    Examples
    --------
    >>> last = h5d.store(np.arange(5), "run", partition_size=2).partitions[-1]
    >>> last.index, last.start, last.stop, last.path.name
    (2, 4, 5, 'run_04-05.h5')
    >>> h5d.store(np.zeros((4, 6)), "grid", partition_size=(2, 3)).partitions[1].region
    (slice(0, 2, None), slice(3, 6, None))
    """

    index: int
    start: int
    stop: int
    path: Path
    region: tuple[slice, ...] = field(default=(), compare=False, repr=False)
    variables: tuple[str, ...] = field(default=(), compare=False, repr=False)

    def __setstate__(self, state: list[Any]) -> None:
        # Version 0.1.0 pickled the first four fields.
        values = [*state, (slice(*state[1:3]),), ()]
        for entry, value in zip(fields(self), values, strict=False):
            object.__setattr__(self, entry.name, value)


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
    >>> h5d.create("new", (300,), "f4", partition_size=100).status()
    <Status: 0 done, 3 pending (0, 1, 2), 0 damaged; rows by flag: 'initialized' 300>
    """

    done: tuple[Partition, ...]
    pending: tuple[Partition, ...]
    damaged: tuple[Partition, ...]
    flags: dict[str, int]

    def __repr__(self) -> str:
        pending, damaged = (
            f" ({some([each.index for each in partitions], _SHOWN)})" if partitions else ""
            for partitions in (self.pending, self.damaged)
        )
        flags = some([f"{flag!r:.40} {rows}" for flag, rows in self.flags.items()], _SHOWN)
        return (
            f"<Status: {len(self.done)} done, {len(self.pending)} pending{pending}, "
            f"{len(self.damaged)} damaged{damaged}; rows by flag: {flags or 'none'}>"
        )


@dataclass(frozen=True, slots=True)
class VersionInfo:
    """One version that a store keeps, as `Store.history` lists it.

    Examples
    --------
    >>> s = h5d.store(np.arange(3), "run")
    >>> s.tag("raw")
    >>> newest = s.history()[0]
    >>> newest.version == s.version, newest.message, newest.tags
    (True, 'create', ('raw',))
    """

    version: str
    time: datetime
    message: str
    tags: tuple[str, ...]
