"""Choosing trains, the same way for a run, a source and a key."""

import copy
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np

from dask_h5dist._model.arguments import parse_count
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import as_key, parse_index
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError, SelectionError


class _Choice:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __class_getitem__(cls, value: Any) -> Self:
        return cls(value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.value!r}]"


class by_id(_Choice):
    """Trains chosen by ID: ``by_id[a:b]`` without its end, ``by_id[[a, b]]`` or ``by_id[a]``.

    Examples
    --------
    >>> h5d.xfel.by_id[[10000, 10007]]
    by_id[[10000, 10007]]
    """


class by_index(_Choice):
    """Trains chosen by position, which is also what a bare index means.

    Examples
    --------
    >>> h5d.xfel.by_index[[0, -1]]
    by_index[[0, -1]]
    """


def _exact(value: Any) -> int:
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        raise SelectionError(f"{value!r:.80} is no train ID; expected an integer, which is exact.")
    return int(value)


def _with_ids(train_ids: Array, wanted: Any) -> Array:
    # Python's integers throughout: NumPy turns a mixture of signed and unsigned ones into floats.
    if isinstance(wanted, slice):
        start, stop = (
            None if end is None else bisect_left(train_ids, _exact(end), key=int)
            for end in (wanted.start, wanted.stop)
        )
        if wanted.step is not None and _exact(wanted.step) < 1:
            raise SelectionError(f"by_id has the step {wanted.step}; expected a positive one.")
        return train_ids[start : stop : wanted.step]
    if not isinstance(wanted, list | tuple | range | set | frozenset):
        wanted = np.ravel(wanted).tolist()
    possible = [value for value in map(_exact, wanted) if 0 <= value < 1 << 64]
    found = train_ids[np.isin(train_ids, np.array(possible, np.uint64))]
    if len(wanted) and not len(found):
        warn(f"None of the given train IDs is among these {len(train_ids)} trains.")
    return found


def choose(train_ids: Array, choice: Any) -> Array:
    """The chosen ones of some ascending train IDs: ascending too, and each once."""
    # By name, so that EXtra-data's classes of the same names work as well.
    kind = type(choice).__name__
    if kind == "by_id":
        return _with_ids(train_ids, choice.value)
    if kind == "by_index":
        choice = choice.value
    if (xarray := sys.modules.get("xarray")) and isinstance(choice, xarray.DataArray):
        labels = choice.coords.get("trainId")
        if choice.dtype != bool or choice.ndim != 1 or labels is None or labels.dims != choice.dims:
            raise SelectionError(
                f"The DataArray has dtype {choice.dtype} and dimensions {choice.dims}; expected a mask "
                "along trainId. To choose by its values, use by_id[...]."
            )
        return _with_ids(train_ids, labels.values[choice.values])
    if not isinstance(choice, slice | int | np.integer | list | range | np.ndarray):
        raise SelectionError(
            f"Cannot choose trains with a {kind}; expected positions, a slice, a mask or by_id[...]."
        )
    try:
        positions = parse_index(choice, len(train_ids), 0)[0]
    except SelectionError as error:
        raise SelectionError(f"{error} Trains are chosen by position here; for IDs use by_id[...].") from None
    return np.unique(train_ids[as_key(positions)])


class Trains:
    """Something that stands for a choice of trains, and from which fewer can be chosen."""

    _trains: Array  # Ascending IDs, each once.

    # Python would otherwise iterate through `__getitem__`, a train at a time.
    __iter__ = None

    def _only(self, trains: Array) -> Self:
        """A copy for other trains. Whatever depends on the trains is a cached property, and is dropped."""
        other = copy.copy(self)
        other._trains = trains
        for name in vars(self):
            if isinstance(getattr(type(self), name, None), cached_property):
                del vars(other)[name]
        return other

    @cached_property
    def train_ids(self) -> list[int]:
        """The ID of every chosen train, ascending and once each, whether or not it has data."""
        return list(self._trains.tolist())

    def select_trains(self, trains: Any) -> Self:
        """The same for some of the trains. Indexing does this too.

        Parameters
        ----------
        trains : int, slice, list, mask, by_id[...] or xarray.DataArray
            Positions in `train_ids`, IDs, or a mask labelled with ``trainId``. IDs that are not there are
            passed over.

        Examples
        --------
        >>> from extra_data.tests.make_examples import make_fxe_da_file
        >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
        >>> run = h5d.xfel.open_run(".")
        >>> run.select_trains(np.s_[:2]).train_ids, run[h5d.xfel.by_id[10398:]].train_ids
        ([10000, 10001], [10398, 10399])
        """
        return self._only(choose(self._trains, trains))

    def split_trains(self, parts: int | None = None, trains_per_part: int | None = None) -> Iterator[Self]:
        """Split into parts of nearly equal numbers of trains. Trains without data count.

        Parameters
        ----------
        parts : int, optional
            The least number of parts, as far as there are trains.
        trains_per_part : int, optional
            The most trains in a part.

        Examples
        --------
        >>> from extra_data.tests.make_examples import make_fxe_da_file
        >>> make_fxe_da_file("RAW-R0001-DA01-S00000.h5")
        >>> [len(part.train_ids) for part in h5d.xfel.open_run(".")[:11].split_trains(trains_per_part=8)]
        [5, 6]
        """
        if parts is None and trains_per_part is None:
            raise ArgumentError("split_trains needs parts, trains_per_part or both.")
        total = len(self._trains)
        count = 0 if parts is None else min(parse_count(parts, "parts", 1), total)
        if trains_per_part is not None:
            count = max(count, -(-total // parse_count(trains_per_part, "trains_per_part", 1)))
        return (self._only(self._trains[n * total // count : (n + 1) * total // count]) for n in range(count))
