"""Inferring one set of variables from the headers of its partitions that remain."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from dask_h5dist._model.design import even_lengths
from dask_h5dist._model.grid import Grid, Splits, box_at, boxes_per_slab
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import (
    VariableSet,
    block_of,
    check_partition_count,
    job_of,
    make_tag,
    new_id,
)
from dask_h5dist.errors import DamagedError

Span = tuple[int, int]  # The start and stop of some rows.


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


class _Slab(NamedTuple):
    """The partitions that have the same rows."""

    start: int
    stop: int
    job: str  # That which most likely wrote them.
    block: int  # Of the first.
    total: int | None  # The length of the rows at that time.
    survivors: Mapping[int, Survivor]  # By their number in the slab.


def _clash(one: Survivor, other: Survivor) -> DamagedError:
    return DamagedError(
        f"{one.name} and {other.name} overlap, do not fit together or have each other's names; "
        "move away or rename the one that does not belong, and repair again."
    )


def _guess_bounds(start: int, stop: int, count: int | None, size: int, named: Collection[Span]) -> list[int]:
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


@dataclass(frozen=True, eq=False)
class Remains:
    """What is left of one set."""

    number: int
    survivors: Sequence[Survivor]  # In the order of their rows.
    unreadable: Mapping[Span, str]

    @cached_property
    def header(self) -> Header:
        """An append can widen strings, so this is the header that saw the longest store."""
        return max(self.survivors, key=lambda each: each.header.total or each.stop).header

    @cached_property
    def tags(self) -> set[str]:
        return {each.header.tag for each in self.survivors}

    @cached_property
    def variables(self) -> list[str]:
        """A partition that was written after a variable was deleted or replaced lacks it."""
        held = [each.header.schema.variables for each in self.survivors]
        return [name for name in self.header.schema.variables if all(name in own for own in held)]

    @cached_property
    def splits(self) -> Splits:
        header = self.header
        for each in self.survivors:
            own = each.header
            if not self.variables or (own.group, list(own.box)) != (header.group, list(header.box)):
                raise _clash(next(s for s in self.survivors if s.header is header), each)
        variable, splits = header.schema.variables[self.variables[0]], {}
        for dim in header.box:
            spans = {tuple(each.header.box[dim]) for each in self.survivors}
            edges = sorted(
                {0, variable.shape[variable.dims.index(dim)], *(e for span in spans for e in span)}
            )
            size = max(stop - start for start, stop in spans)
            bounds = {e for low, high in pairwise(edges) for e in _guess_bounds(low, high, None, size, ())}
            splits[dim] = sorted(bounds)
        return splits

    @cached_property
    def _written(self) -> Counter[str]:
        return Counter(each.job for each in self.survivors)

    @cached_property
    def slabs(self) -> list[_Slab]:
        """Those that have a survivor."""
        numbers = {tuple(box_at(self.splits, n).values()): n for n in range(boxes_per_slab(self.splits))}
        slabs = []
        for _, same_start in groupby(self.survivors, lambda each: each.start):
            found, survivors = list(same_start), dict[int, Survivor]()
            for each in found:
                number = numbers.get(tuple((start, stop) for start, stop in each.header.box.values()))
                if number is None or number in survivors or each.stop != found[0].stop:
                    raise _clash(found[0], each)
                survivors[number] = each
            # A region gives each partition a job of its own, but keeps its block.
            number, usual = max(survivors.items(), key=lambda item: self._written[item[1].job])
            block = usual.block - number
            slabs.append(_Slab(usual.start, usual.stop, usual.job, block, usual.header.total, survivors))
        for one, other in pairwise(slabs):
            if one.stop > other.start or (one.job == other.job and one.block >= other.block):
                raise _clash(*(next(iter(slab.survivors.values())) for slab in (one, other)))
        return slabs

    @property
    def jobs(self) -> list[str]:
        """Those that added rows, as opposed to rewriting a partition."""
        step, starts = boxes_per_slab(self.splits), []
        for before, slab in pairwise(self.slabs):
            continues = (slab.start, slab.block) == (before.stop, before.block + step)
            if not continues or self._written[slab.job] > 1:
                starts.append(slab.job)
        return list(dict.fromkeys([self.slabs[0].job, *starts]))

    @property
    def last_slab_number(self) -> int:
        """Within its job."""
        return self.slabs[-1].block // boxes_per_slab(self.splits)

    @property
    def recorded_rows(self) -> int:
        return max(each.header.total or 0 for each in self.survivors)

    @property
    def seen_rows(self) -> int:
        return max(self.recorded_rows, self.slabs[-1].stop, *(stop for _, stop in self.unreadable))

    def _lost_slabs(self, before: _Slab | None, after: _Slab | None, total: int) -> Iterator[_Slab]:
        """Slabs for the rows between two that are left."""
        start, stop = before.stop if before else 0, after.start if after else total
        step = boxes_per_slab(self.splits)
        spans: list[tuple[int, int, _Slab, int | None]] = []
        if before and after and before.job == after.job:
            spans.append((start, stop, before, (after.block - before.block) // step - 1))
        elif before:
            end = min(max(start, before.total or stop), stop)
            spans.append((start, end, before, None))
            spans.append((end, stop, after or before, after.block // step if after else None))
        elif after:
            spans.append((start, stop, after, after.block // step))
        for low, high, sibling, count in spans:
            bounds = _guess_bounds(low, high, count, sibling.stop - sibling.start, self.unreadable)
            first = sibling.block + step * (1 if sibling is before else 1 - len(bounds))
            adjoins = low == sibling.stop or high == sibling.start
            job, first = (sibling.job, first) if adjoins and first >= 0 else (new_id(), 0)
            for n, rows in enumerate(pairwise(bounds)):
                yield _Slab(*rows, job, first + n * step, max(high, sibling.total or total), {})

    def _usual_names(self, slab: _Slab, total: int) -> list[str]:
        if not self.splits and (slab.start, slab.stop) in self.unreadable:
            return [self.unreadable[slab.start, slab.stop]]
        grid = Grid(sorted({0, slab.start, slab.stop, slab.total or total}), self.splits)
        names = self.header.template.usual_names(self.number, grid, grid.per_slab if slab.start else 0)
        return names[: grid.per_slab]

    def variable_set(self, total: int, known: Mapping[str, str], taken: set[str]) -> VariableSet:
        """The set with `total` rows. `known` has tags by name, and `taken` gains those that are guessed.

        Lost partitions get the bounds, names and tags that their job most likely gave, so that it can be
        resumed and a restored file is accepted. A wrong guess only leaves the rows damaged, unless the
        reader finds an older partition under that tag. So a tag that is `taken` is never guessed.
        """
        slabs: list[_Slab] = []
        for before, after in pairwise([None, *self.slabs, None]):
            slabs += [*self._lost_slabs(before, after, total), *([after] if after else [])]
            check_partition_count(len(slabs) * boxes_per_slab(self.splits))
        files, tags, template = [], [], self.header.template
        for slab in slabs:
            for number, name in enumerate(self._usual_names(slab, total)):
                if survivor := slab.survivors.get(number):
                    files.append(survivor.name if template.is_usual_name(survivor.name) else name)
                    tags.append(survivor.header.tag)
                    continue
                block = max(0, slab.block + number)
                tag = known.get(name, make_tag(slab.job, block))
                files.append(name)
                tags.append(make_tag(new_id(), block) if tag in taken else tag)
                taken.add(tags[-1])
        return VariableSet(
            id=f"{new_id()}-0",
            number=self.number,
            dim=self.header.schema.dim,
            flags=self.header.schema.flags,
            variables=self.variables,
            grid=Grid([0, *(slab.stop for slab in slabs)], self.splits),
            files=files,
            tags=tags,
        )
