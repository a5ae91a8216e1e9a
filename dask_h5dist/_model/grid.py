"""How a set of variables is cut into partitions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

Splits = Mapping[str, list[int]]  # The bounds on each dimension that is cut, other than the leading one.


class Extent(NamedTuple):
    """The cells of one partition: `start:stop` on the leading dimension, and a span on each that is split."""

    start: int
    stop: int
    box: Mapping[str, tuple[int, int]]


@dataclass(frozen=True, slots=True)
class Grid:
    """Partitions are numbered in C order, leading dimension first, so an append only adds numbers."""

    bounds: list[int]  # On the leading dimension. Slab i holds bounds[i]:bounds[i + 1].
    splits: Splits = field(default_factory=dict)

    def __post_init__(self) -> None:
        for bounds in (self.bounds, *self.splits.values()):
            if bounds[0] != 0 or any(start >= stop for start, stop in pairwise(bounds)):
                raise ValueError("its partitions are out of order")

    @property
    def per_slab(self) -> int:
        return boxes_per_slab(self.splits)

    @property
    def count(self) -> int:
        return (len(self.bounds) - 1) * self.per_slab

    def extent(self, index: int) -> Extent:
        slab, within = divmod(index, self.per_slab) if self.splits else (index, 0)
        return Extent(self.bounds[slab], self.bounds[slab + 1], box_at(self.splits, within))


def boxes_per_slab(splits: Splits) -> int:
    return math.prod(len(bounds) - 1 for bounds in splits.values())


def position_in_slab(splits: Splits, number: int) -> tuple[int, ...]:
    position = []
    for bounds in reversed(list(splits.values())):
        number, place = divmod(number, len(bounds) - 1)
        position.append(place)
    return tuple(reversed(position))


def box_at(splits: Splits, number: int) -> dict[str, tuple[int, int]]:
    places = zip(splits.items(), position_in_slab(splits, number), strict=True)
    return {dim: (bounds[place], bounds[place + 1]) for (dim, bounds), place in places}


def bounds_of(lengths: list[int], start: int = 0) -> list[int]:
    """The bounds of partitions of these lengths. An empty block makes no partition."""
    return list(accumulate(filter(None, lengths), initial=start))


def lengths_of(bounds: Sequence[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]
