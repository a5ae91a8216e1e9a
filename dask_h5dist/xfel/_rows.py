"""From the indexes of a key to pieces and rows for the reader."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from dask_h5dist._hdf5.open import version_of
from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._inputs.hdf5_file import ordinary_source
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.source import Source
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError, DamagedError
from dask_h5dist.xfel._files import RunFile, open_or_none, read_index
from dask_h5dist.xfel._finding import sequence_of
from dask_h5dist.xfel._stamps import Stamp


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


class Rows(NamedTuple):
    """The rows of some trains. `train_ids` and `counts` are by slot, in the order of the rows."""

    source: Source
    positions: slice | Array
    train_ids: Array
    counts: Array
    shares: Sequence[Share] = ()


def read_share(file: RunFile, source: str, group: str, name: str) -> Share:
    version = version_of(str(file.path))
    index = read_index(file, source, group)
    holes = file.holes
    if len(orphans := holes[index.count[holes] != 0]):
        warn(
            f"Slot {orphans[0]} of {file.path} has rows of {source!r} but the train ID 0, which marks "
            "padding. They are left out; Run.validate() lists every such slot."
        )
    with open_or_none(file.path, name) as node:
        present = isinstance(node, h5py.Dataset) and bool(node.shape)
    data = ordinary_source(file.path, name) if present else None
    first, count = index.first[file.slots], index.count[file.slots]
    stamp = Stamp.of(file.path, version, index)
    return Share(file=file, stamp=stamp, source=source, name=name, first=first, count=count, data=data)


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


def outside(first: Array, count: Array, length: int) -> Array:
    """Which slots claim rows that a dataset lacks. Values beyond 2**63 have become negative."""
    wrong: Array = (count != 0) & ((first < 0) | (count < 0) | (count > length - first))
    return wrong


def _check_bounds(share: Share, chosen: Array) -> None:
    length = share.data.shape[0] if share.data else 0
    wrong = chosen[outside(share.first[chosen], share.count[chosen], length)]
    if len(wrong):
        file, at = share.file, wrong[0]
        first, count = int(share.first[at]), int(share.count[at])
        raise DamagedError(
            f"Train {file.train_ids[at]} (slot {file.slots[at]} of {file.path}) should have rows "
            f"{first}:{first + count} of {share.name}, which "
            f"{f'has {length}' if share.data else 'is absent'}. Restore the file, or select other trains."
        )


def _refuse_duplicate_trains(parts: Sequence[tuple[Share, Array]]) -> None:
    """One aggregator may repeat an ID. Two that both have a train are two versions of the same data."""
    series: dict[str, int] = {}
    owners = [series.setdefault(sequence_of(share.file.path)[0], len(series)) for share, _ in parts]
    if len(series) < 2:
        return
    trusted = [share.file.train_ids[chosen[share.file.valid[chosen]]] for share, chosen in parts]
    ids, part = np.concatenate(trusted), np.repeat(np.arange(len(parts)), list(map(len, trusted)))
    order = np.argsort(ids, kind="stable")
    ids, part = ids[order], part[order]
    clashes = np.flatnonzero((ids[1:] == ids[:-1]) & (np.diff(np.array(owners)[part]) != 0))
    if len(clashes):
        one, other = (parts[n][0] for n in part[clashes[0] : clashes[0] + 2])
        raise ArgumentError(
            f"Both {one.file.path} and {other.file.path} hold {one.source!r} for train {ids[clashes[0]]}. "
            "Open only one of them: list the files, or pass include=."
        )


def _without_padding(data: Source, length: int) -> Source:
    """Cut after the last row needed, so that the rows of neighbouring files form one range."""
    if data.boxed or data.gaps or len(data.pieces) != 1:
        return data
    piece = data.pieces[0]._replace(stop=length)
    return Source((length, *data.shape[1:]), data.dtype, [piece], chunks=data.chunks)


def _row_index(first: Array, count: Array) -> slice | Array:
    stop = first + count
    if (first[1:] == stop[:-1]).all():
        return slice(int(first[0]), int(stop[-1]))
    ends = count.cumsum()
    rows: Array = np.repeat(stop - ends, count) + np.arange(ends[-1])
    return rows


def _among(train_ids: Array, trains: Array) -> Array:
    """`np.isin` for ascending `trains`, at a cost that does not grow with the rest of the run."""
    found: Array = trains[trains.searchsorted(train_ids).clip(max=len(trains) - 1)] == train_ids
    return found


def find_rows(shares: Sequence[Share], model: Source, trains: Array, with_suspects: bool) -> Rows:
    """One piece for each file, however the trains are scattered, so that no chunk is decoded twice.

    Stretches of neighbouring slots are ordered by their first ID, as in EXtra-data. `model` gives an
    empty result its shape and type.
    """
    parts, first_ids = [], []
    for share in shares:
        file = share.file
        if not len(trains) or file.highest < int(trains[0]) or file.lowest > int(trains[-1]):
            continue
        included = _among(file.train_ids, trains) & (file.valid | with_suspects)
        chosen = np.flatnonzero(included & (share.count != 0))
        if len(chosen):
            starts = np.flatnonzero(included & ~np.r_[False, included[:-1]])
            first_ids.append(file.train_ids[starts[starts.searchsorted(chosen, "right") - 1]])
            parts.append((share, chosen))
    if not parts:
        nothing = Source((0, *model.shape[1:]), model.dtype, [])
        return Rows(nothing, slice(0, 0), np.empty(0, np.uint64), np.empty(0, np.int64))
    _refuse_duplicate_trains(parts)
    sources, firsts, offset = [], [], 0
    for share, chosen in parts:
        _check_bounds(share, chosen)
        assert share.data is not None
        sources.append(_without_padding(share.data, int((share.first + share.count)[chosen].max())))
        firsts.append(share.first[chosen] + offset)
        offset += sources[-1].shape[0]
    order = np.argsort(np.concatenate(first_ids), kind="stable")
    counts = np.concatenate([share.count[chosen] for share, chosen in parts])[order]
    return Rows(
        concatenate(sources, [f"{share.name} in {share.file.path}" for share, _ in parts]),
        _row_index(np.concatenate(firsts)[order], counts),
        np.concatenate([share.file.train_ids[chosen] for share, chosen in parts])[order],
        counts,
        [share for share, _ in parts],
    )
