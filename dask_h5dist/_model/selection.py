"""Selection arithmetic. Every axis is indexed on its own, as in h5py and xarray."""

import operator
from bisect import bisect_left
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.foreign_arrays import declared_shape
from dask_h5dist._model.nesting import shown
from dask_h5dist._model.values import plain_array
from dask_h5dist.errors import SelectionError, UnsupportedError

Index: TypeAlias = range | Array
Key: TypeAlias = slice | Array


def parse_index(key: Any, size: int, axis: int) -> tuple[Index, bool]:
    """The positions that `key` selects on one axis, and whether the axis is dropped."""
    expected = "expected an integer, a slice, a list of integers or a mask"
    if isinstance(key, slice):
        try:
            return range(size)[key], False
        except (TypeError, ValueError) as error:
            raise SelectionError(f"Cannot index axis {axis} with {key!r}: {error}.") from None
    if isinstance(key, range):
        return _parse_range(key, size, axis), False
    shape = declared_shape(key)
    if shape and getattr(key, "dtype", None) == np.dtype(bool) and shape[0] != size:
        raise SelectionError(f"The mask for axis {axis} has {shape[0]} items; expected {size}.")
    try:
        array = plain_array(key, "The index")
    except UnsupportedError as error:
        raise SelectionError(f"Cannot index axis {axis} with {shown(key)}; {expected}. {error}") from None
    if array.dtype == bool and array.ndim == 1:
        if len(array) != size:
            raise SelectionError(f"The mask for axis {axis} has {len(array)} items; expected {size}.")
        return np.flatnonzero(array), False
    if array.shape == (0,):
        return range(0), False
    if array.dtype.kind not in "iu" or array.ndim > 1:
        raise SelectionError(f"Cannot index axis {axis} with {shown(key)}; {expected}.")
    _check_bounds((int(array.min()), int(array.max())), size, axis)
    if array.ndim == 0:
        position = operator.index(array) % size
        return range(position, position + 1), True
    return array.astype(np.int64) % size, False


def _check_bounds(extremes: tuple[int, int], size: int, axis: int) -> None:
    for extreme in extremes:
        if not -size <= extreme < size:
            raise SelectionError(f"Index {extreme} is out of range for axis {axis}, which has length {size}.")


def _parse_range(key: range, size: int, axis: int) -> Index:
    """Index as with the list of the range's items, but build that list only if their signs differ."""
    if not key:
        return range(0)
    first, last = key[0], key[-1]
    _check_bounds((first, last), size, axis)
    if (first < 0) != (last < 0):
        return plain_array(key, "The index") % size
    step = key.step if first != last else 1
    return range(first % size, last % size + (1 if step > 0 else -1), step)


def expand_key(key: Any, ndim: int) -> tuple[Any, ...]:
    """One entry per axis."""
    keys = key if isinstance(key, tuple) else (key,)
    gaps = [position for position, item in enumerate(keys) if item is Ellipsis]
    given = len(keys) - len(gaps)
    if len(gaps) > 1 or given > ndim:
        raise SelectionError(f"The index {shown(key)} has too many entries for {ndim} axes.")
    at = gaps[0] if gaps else len(keys)
    return (*keys[:at], *[slice(None)] * (ndim - given), *keys[at + 1 :])


def as_array(index: Index) -> Array:
    return np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index


def as_key(index: Index) -> Key:
    return as_slice(index) if isinstance(index, range) else index


def as_slice(index: range) -> slice:
    if not index:
        return slice(0, 0)
    stop = index[-1] + (1 if index.step > 0 else -1)
    return slice(index.start, stop if stop >= 0 else None, index.step)


def take(index: Index, positions: Index) -> Index:
    """`index[positions]`, still a range where both are."""
    if not isinstance(index, range):
        return index[as_key(positions)]
    if isinstance(positions, range):
        return index[as_slice(positions)]
    cells: Array = index.start + index.step * positions
    return cells


def outer(keys: tuple[Key, ...], shape: tuple[int, ...]) -> tuple[Any, ...]:
    """A NumPy index that applies each key to its own axis."""
    if sum(not isinstance(key, slice) for key in keys) < 2:
        return (*keys, ...)
    return np.ix_(
        *(
            np.arange(*key.indices(n)) if isinstance(key, slice) else key
            for key, n in zip(keys, shape, strict=True)
        )
    )


@dataclass(frozen=True, slots=True, eq=False)
class Selection:
    """The cells chosen from an array: positions on every axis, and which axes an integer dropped."""

    indices: tuple[Index, ...]
    dropped: tuple[bool, ...]

    @classmethod
    def everything(cls, shape: tuple[int, ...]) -> Self:
        return cls(tuple(range(size) for size in shape), (False,) * len(shape))

    @classmethod
    def parse(cls, shape: tuple[int, ...], rows: Any = None, roi: Any = ()) -> Self:
        """From the `rows` and `roi` of the public functions."""
        keys = () if roi is None else roi if isinstance(roi, tuple) else (roi,)
        if shape or rows is not None:
            keys = (slice(None) if rows is None or rows is Ellipsis else rows, *keys)
        return cls.everything(shape).select(keys)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(index) for index, drop in zip(self.indices, self.dropped, strict=True) if not drop)

    @property
    def kept(self) -> list[int]:
        """The original axis of each axis of the result."""
        return [axis for axis, drop in enumerate(self.dropped) if not drop]

    def select(self, key: Any) -> Self:
        """The selection that indexing the result with `key` would give."""
        indices, dropped, kept = list(self.indices), list(self.dropped), self.kept
        for position, (axis, item) in enumerate(zip(kept, expand_key(key, len(kept)), strict=True)):
            chosen, dropped[axis] = parse_index(item, len(indices[axis]), position)
            indices[axis] = take(indices[axis], chosen)
        return type(self)(tuple(indices), tuple(dropped))

    def with_axes(self, result: Array) -> Array:
        """A view of the result in which the dropped axes have length 1."""
        return result[(*(None if drop else slice(None) for drop in self.dropped), ...)]


class Pick(NamedTuple):
    """On one axis: the positions to read, ascending, and where each goes in the result."""

    source: Index
    target: Index

    @classmethod
    def of(cls, index: Index) -> Self:
        target = range(len(index))
        if isinstance(index, range):
            return cls(index, target) if index.step > 0 else cls(index[::-1], target[::-1])
        if (index[1:] >= index[:-1]).all():
            return cls(index, target)
        order = np.argsort(index, kind="stable")
        return cls(index[order], order)

    def clip(self, start: int, stop: int, offset: int = 0) -> "Pick":
        """The part within `start:stop`, counted so that `start` becomes `offset`."""
        source, shift = self.source, offset - start
        if isinstance(source, range):
            low, high = bisect_left(source, start), bisect_left(source, stop)
            part = source[low:high]
            return Pick(range(part.start + shift, part.stop + shift, part.step), self.target[low:high])
        low, high = source.searchsorted((start, stop)).tolist()
        return Pick(source[low:high] + shift, self.target[low:high])

    def through(self, region: Index, mapped: Index) -> "Pick":
        """The part within `region`, moved to the matching positions of `mapped`."""
        if isinstance(region, range) and region.step == 1:
            inside = self.clip(region.start, region.stop)
            return Pick(take(mapped, inside.source), inside.target)
        near = self.clip(int(region[0]), int(region[-1]) + 1, int(region[0]))
        source, cells = as_array(near.source), as_array(region)
        places = np.searchsorted(cells, source)
        found = cells[places] == source
        return Pick(take(mapped, places[found]), as_array(near.target)[found])

    def packed(self) -> "Pick":
        """The same positions, going to a dense array of their own."""
        return Pick(self.source, range(len(self.source)))

    def by_chunk(self, size: int) -> list[tuple[int, Key, Key]]:
        """For each chunk touched: its number, the key within it, and the key in the result."""
        source, target = self
        parts: list[tuple[int, Key, Key]] = []
        if isinstance(source, range):
            low = 0
            while low < len(source):
                number, first = divmod(source[low], size)
                count = min(len(source) - low, (size - 1 - first) // source.step + 1)
                inside = slice(first, first + (count - 1) * source.step + 1, source.step)
                parts.append((number, inside, as_key(target[low : low + count])))
                low += count
        elif len(source):
            numbers, within = np.divmod(source, size)
            for low, high in pairwise([0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(source)]):
                if high - low == 1:
                    first, place = int(within[low]), int(target[low])
                    parts.append((int(numbers[low]), slice(first, first + 1, 1), slice(place, place + 1, 1)))
                else:
                    parts.append((int(numbers[low]), within[low:high], as_key(target[low:high])))
        return parts


def scatter(out: Array, picks: tuple[Pick, ...], values: Array) -> None:
    """Put densely packed `values` where the picks send them."""
    out[outer(tuple(as_key(pick.target) for pick in picks), out.shape)] = values
