"""What each file holds of a key: its index, its dataset and that one's attributes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._io.base import Version
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.source import Source
from dask_h5dist._model.warn import warn
from dask_h5dist.xfel._files import RunFile, open_or_none, read_index
from dask_h5dist.xfel._lookup import Found
from dask_h5dist.xfel._stamps import Stamp, settled_version


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Share:
    """What one file holds of a key. `first` and `count` go with the file's `train_ids`."""

    file: RunFile
    stamp: Stamp
    source: str
    name: str
    first: Array
    count: Array
    data: Source | None  # The whole dataset with its padding, if the file has it.
    values: Array | None  # Those of a small dataset, in the version of the `stamp`.

    def __setstate__(self, state: list[Any]) -> None:
        # Version 0.1.0 pickled no values.
        for entry, value in zip(fields(self), [*state, None], strict=False):
            object.__setattr__(self, entry.name, value)


class Rows(NamedTuple):
    """The rows of some trains. `train_ids` and `counts` are by slot, in the order of the rows."""

    source: Source
    positions: slice | Array
    train_ids: Array
    counts: Array
    shares: Sequence[Share] = ()

    def from_memory(self) -> Array | None:
        """The values, if those of every file were read with its description and are still the file's."""
        kept = [share.values for share in self.shares if share.values is not None]
        if not kept or len(kept) < len(self.shares):
            return None
        if any(settled_version(share.file.path) != share.stamp.version for share in self.shares):
            return None
        parts = [own[: piece.stop - piece.start] for own, piece in zip(kept, self.source.pieces, strict=True)]
        return np.concatenate(parts, dtype=self.source.dtype)[self.positions]


class _KnownIndex(NamedTuple):
    stamp: Stamp
    first: Array
    counts: Array
    orphans: Array  # The slots that have rows and no train.


def _index_of(file: RunFile, source: str, group: str, version: Version) -> _KnownIndex:
    """All keys of a group share it, so it is read once for each version of the file."""
    known: _KnownIndex | None = file.indexes.get((source, group))
    if known is None or known.stamp.version != version:
        index, holes = read_index(file, source, group), file.holes
        known = file.indexes[source, group] = _KnownIndex(
            Stamp.of(file.path, version, index),
            index.first[file.slots],
            index.count[file.slots],
            holes[index.count[holes] != 0],
        )
    return known


def read_share(file: RunFile, source: str, group: str, found: Found) -> Share:
    stamp, first, count, orphans = _index_of(file, source, group, found.version)
    if len(orphans):
        warn(
            f"Slot {orphans[0]} of {file.path} has rows of {source!r} but the train ID 0, which marks "
            "padding. They are left out; Run.validate() lists every such slot."
        )
    name, _, data, values = found
    return Share(
        file=file, stamp=stamp, source=source, name=name, first=first, count=count, data=data, values=values
    )


def read_attributes(share: Share, with_parent: bool) -> dict[str, Any]:
    """Control values have most attributes on their group, which wins where both have one."""
    assert share.data is not None
    # A virtual dataset need not repeat the attributes of its sources.
    places = [(Path(p.path), p.spec.dataset) for p in share.data.pieces[:1]]
    found: dict[str, Any] = {}
    for path, name in [*places, (share.file.path, share.name)]:
        owners = [name, name.rpartition("/")[0]] if with_parent else [name]
        for owner in owners:
            with open_or_none(path, owner) as node:
                found.update({} if node is None else node.attrs)
    return found
