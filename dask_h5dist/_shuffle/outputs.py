"""The interface of a shuffle's output, which is a store or shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from dask_h5dist._inputs.inventory import Inventory
from dask_h5dist._model.source import Source
from dask_h5dist._shuffle.columns import ShuffleColumn
from dask_h5dist._shuffle.extras import Extras
from dask_h5dist._shuffle.gather import OutputFile
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import Schedule


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class OutputSpec:
    """What is to be written."""

    token: str  # Of the inputs, and of every argument that shows in the output.
    inventory: Inventory
    extras: Extras
    columns: Sequence[ShuffleColumn]
    permutation: Permutation
    schedule: Schedule
    overwrite: bool


def text_widths(inventory: Inventory) -> dict[str, list[int]]:
    """For each variable that is compressed text in any input, its width in each input, or 0 for none."""
    schemas = [entry.master.schema.variables if entry.master else {} for entry in inventory.entries]
    widths = {
        name: [(own[name].text_width or 0) if name in own else 0 for own in schemas]
        for name in inventory.sources
    }
    return {name: found for name, found in widths.items() if any(found)}


class StartedOutput(NamedTuple):
    targets: Mapping[int, OutputFile]
    commit: Callable[[], object]  # Publishes the written files as the output. It is idempotent.
    resumed: bool  # Whether some targets may be written already.
    # Each writes a partition of static variables, unless that is there and sound.
    copies: Sequence[Callable[[], object]] = ()


class Output(Protocol):
    path: Path  # What the caller opens afterwards.
    folder: Path
    scratch: Path
    plain: bool  # Whether it has no place of its own for IDs, static variables and objects.

    def owns(self, path: Path) -> bool:
        """Whether writing the output could replace this file, or be confused by it."""

    def column(self, name: str, source: Source) -> ShuffleColumn:
        """The form in which a dataset is shuffled. Raises if the layout cannot hold it."""

    def check(self, spec: OutputSpec) -> None:
        """Raise if existing files may not be replaced. It changes nothing."""

    def can_join(self, spec: OutputSpec) -> bool:
        """Whether the job has been started, so that `begin` would only join it."""

    def begin(self, spec: OutputSpec, *, tidy: bool) -> StartedOutput: ...

    def is_finished(self, spec: OutputSpec) -> bool:
        """Whether the metadata shows the finished output. No checksum is verified."""
