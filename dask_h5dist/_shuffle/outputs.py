"""What a shuffle asks of a layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from dask_h5dist._inputs.inventory import Inventory
from dask_h5dist._model.source import Source
from dask_h5dist._shuffle.columns import Column
from dask_h5dist._shuffle.extras import Extras
from dask_h5dist._shuffle.gather import Target
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import Schedule


@dataclass(frozen=True, slots=True, eq=False)
class Order:
    """What is to be written."""

    token: str  # Of the inputs, and of every argument that shows in the output.
    inventory: Inventory
    extras: Extras
    columns: Sequence[Column]
    permutation: Permutation
    schedule: Schedule
    overwrite: bool


class Begun(NamedTuple):
    targets: Mapping[int, Target]
    commit: Callable[[], object]  # Makes the written targets the output. Harmless if they are already.
    resumed: bool  # Whether some targets may be written already.


class Output(Protocol):
    path: Path  # What the caller opens afterwards.
    folder: Path
    scratch: Path
    plain: bool  # Whether it has no place of its own for IDs, static variables and objects.

    def owns(self, path: Path) -> bool:
        """Whether writing the output could replace this file, or be confused by it."""

    def column(self, name: str, source: Source) -> Column:
        """How a dataset is to travel. Raises if the layout cannot hold it."""

    def check(self, order: Order) -> None:
        """Raise if something is in the way. Changes nothing."""

    def can_join(self, order: Order) -> bool:
        """Whether `begin` would only take part in the job, and not have to start it."""

    def begin(self, order: Order, *, tidy: bool) -> Begun: ...

    def is_finished(self, order: Order) -> bool: ...
