"""Inferring a lost manifest from the headers of the partitions that remain."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from dask_h5dist._model.design import even_lengths
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import Manifest, block_of, check_partition_count, job_of, make_tag, new_id
from dask_h5dist.errors import DamagedError

_Span = tuple[int, int]  # The start and stop of some rows.


class Survivor(NamedTuple):
    """A partition whose header can still be read."""

    start: int
    name: str
    header: Header

    @property
    def stop(self) -> int:
        return self.start + self.header.rows

    @property
    def job(self) -> str:
        return job_of(self.header.tag)

    @property
    def block(self) -> int:
        return block_of(self.header.tag)


class _Entry(NamedTuple):
    stop: int
    name: str
    tag: str


def check_order(survivors: Sequence[Survivor]) -> None:
    for one, other in pairwise(survivors):
        if one.stop > other.start or (one.job == other.job and one.block >= other.block):
            raise DamagedError(
                f"{one.name} and {other.name} overlap or have each other's names; "
                "move away or rename the one that does not belong, and repair again."
            )


def _guess_bounds(start: int, stop: int, count: int | None, size: int, named: Collection[_Span]) -> list[int]:
    """Bounds for lost rows: by the names of unreadable files, the number of blocks, or a neighbour's size."""
    edges = sorted({start, stop, *(edge for rows in named for edge in rows if start < edge < stop)})
    if count and len(edges) == 2 and (stop - start) % count == 0:
        size = (stop - start) // count
    lengths = [
        length
        for low, high in pairwise(edges)
        for length in ([high - low] if (low, high) in named else even_lengths(high - low, size))
    ]
    return list(accumulate(lengths, initial=start))


def _lost_entries(
    before: Survivor | None, after: Survivor | None, total: int, unreadable: Mapping[_Span, str]
) -> Iterator[_Entry]:
    """Entries for the rows between two survivors.

    Bounds, names and tags are those that the job most likely gave, so that it can be resumed and a restored
    file is accepted. A wrong guess only leaves the rows damaged.
    """
    start, stop = before.stop if before else 0, after.start if after else total
    if start == stop:
        return
    spans: list[tuple[int, int, Survivor, int | None]] = []
    if before and after and before.job == after.job:
        spans.append((start, stop, before, after.block - before.block - 1))
    elif before:
        end = min(max(start, before.header.total or stop), stop)
        spans += [(start, end, before, None), (end, stop, after or before, after.block if after else None)]
    elif after:
        spans.append((start, stop, after, after.block))
    for low, high, sibling, count in spans:
        bounds = _guess_bounds(low, high, count, sibling.header.rows, unreadable)
        template = sibling.header.template
        first = sibling.block + 1 if sibling is before else sibling.block - (len(bounds) - 1)
        adjoins = low == sibling.stop or high == sibling.start
        job, first = (sibling.job, first) if adjoins and first >= 0 else (new_id(), 0)
        for block, rows in enumerate(pairwise(bounds), first):
            name = unreadable.get(rows) or template.partition(*rows, max(high, sibling.header.total or total))
            yield _Entry(rows[1], name, make_tag(job, block))


def infer_manifest(survivors: Sequence[Survivor], total: int, unreadable: Mapping[_Span, str]) -> Manifest:
    """A manifest of `total` rows. It is sealed, so that rows without a survivor count as damaged."""
    entries: list[_Entry] = []
    for before, after in pairwise([None, *survivors, None]):
        entries += _lost_entries(before, after, total, unreadable)
        if after:
            entries.append(_Entry(after.stop, after.name, after.header.tag))
        check_partition_count(len(entries))
    # An append can widen strings, so the schema is that of the longest store that any header saw.
    newest = max(survivors, key=lambda survivor: survivor.header.total or survivor.stop).header
    return Manifest(
        store=newest.store,
        template=newest.template,
        schema=newest.schema,
        bounds=[0, *(entry.stop for entry in entries)],
        files=[entry.name for entry in entries],
        tags=[entry.tag for entry in entries],
        sealed=True,
        jobs=list(dict.fromkeys(job_of(entry.tag) for entry in entries)),
    )
