"""From the indexes of a key and a choice of trains to pieces and rows for the reader."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.source import Source
from dask_h5dist.errors import ArgumentError, DamagedError
from dask_h5dist.xfel._finding import sequence_of
from dask_h5dist.xfel._rows import Rows, Share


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


def _is_one_piece(data: Source) -> bool:
    return not (data.boxed or data.gaps) and len(data.pieces) == 1


def _without_padding(data: Source, length: int) -> Source:
    """Cut after the last row needed, so that the rows of neighbouring files form one range."""
    if not _is_one_piece(data):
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


class _Placement(NamedTuple):
    """As `Rows`, but for any key whose datasets have the same lengths."""

    lengths: dict[int, int]  # The rows needed of each share, by its position.
    positions: slice | Array
    train_ids: Array
    counts: Array


def _place(shares: Sequence[Share], trains: Array, with_suspects: bool) -> _Placement:
    """Stretches of neighbouring slots are ordered by their first ID, as in EXtra-data."""
    parts, first_ids, lengths = [], [], {}
    for position, share in enumerate(shares):
        file = share.file
        if not len(trains) or file.highest < int(trains[0]) or file.lowest > int(trains[-1]):
            continue
        included = _among(file.train_ids, trains) & (file.valid | with_suspects)
        chosen = np.flatnonzero(included & (share.count != 0))
        if len(chosen):
            starts = np.flatnonzero(included & ~np.concatenate(([False], included[:-1])))
            first_ids.append(file.train_ids[starts[starts.searchsorted(chosen, "right") - 1]])
            parts.append((share, chosen))
            lengths[position] = int((share.first + share.count)[chosen].max())
    if not parts:
        return _Placement({}, slice(0, 0), np.empty(0, np.uint64), np.empty(0, np.int64))
    _refuse_duplicate_trains(parts)
    firsts, offset = [], 0
    for (share, chosen), length in zip(parts, lengths.values(), strict=True):
        _check_bounds(share, chosen)
        assert share.data is not None
        firsts.append(share.first[chosen] + offset)
        offset += length if _is_one_piece(share.data) else share.data.shape[0]
    order = np.argsort(np.concatenate(first_ids), kind="stable")
    counts = np.concatenate([share.count[chosen] for share, chosen in parts])[order]
    return _Placement(
        lengths,
        _row_index(np.concatenate(firsts)[order], counts),
        np.concatenate([share.file.train_ids[chosen] for share, chosen in parts])[order],
        counts,
    )


def _placement(shares: Sequence[Share], trains: Array, with_suspects: bool) -> _Placement:
    """The last one for each index is kept, since the next key of its group mostly has the same."""
    kept, index = shares[0].file.placements, shares[0].stamp.name
    basis = with_suspects, [(s.stamp, s.data and (s.data.shape[0], _is_one_piece(s.data))) for s in shares]
    known_trains, known_basis, placement = kept.get(index, (None, None, None))
    if known_trains is not trains or known_basis != basis:
        placement = _place(shares, trains, with_suspects)
        kept[index] = trains, basis, placement
    return cast(_Placement, placement)


def find_rows(shares: Sequence[Share], model: Source, trains: Array, with_suspects: bool) -> Rows:
    """One piece for each file, however the trains are scattered, so that no chunk is decoded twice.

    `model` gives an empty result its shape and type.
    """
    lengths, positions, train_ids, counts = _placement(shares, trains, with_suspects)
    if not lengths:
        return Rows(Source((0, *model.shape[1:]), model.dtype, []), positions, train_ids, counts)
    used = [shares[position] for position in lengths]
    sources = [_without_padding(cast(Source, shares[at].data), length) for at, length in lengths.items()]
    source = concatenate(sources, [f"{share.name} in {share.file.path}" for share in used])
    return Rows(source, positions, train_ids, counts, used)
