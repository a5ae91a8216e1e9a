"""Finding rows by ID. IDs are compared exactly, never by way of floats, and may repeat."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._model.dtypes import Array, DType, varies_in_length
from dask_h5dist._model.values import exact_cast, plain_array
from dask_h5dist._xarray.times import in_utc
from dask_h5dist.errors import ArgumentError, UnsupportedError

_ASKED = "The IDs and those asked for"
_BLOCK_IDS = 1 << 16


def _common_type(arrays: Sequence[Array], what: str) -> list[Array]:
    """The arrays in one type that changes no value. Empty ones do not affect the choice."""
    typed = [array for array in arrays if array.size] or list(arrays[:1])
    kinds = {array.dtype.kind for array in typed}
    if "O" in kinds or "T" in kinds:
        candidates: list[DType] = (
            [np.dtype(object)] if all(varies_in_length(array.dtype) for array in typed) else []
        )
    elif len(kinds) == 1:
        candidates = [np.result_type(*typed)]
    elif kinds <= set("iuf"):
        integers = [array.dtype for array in typed if array.dtype.kind != "f"]
        candidates = [*integers, np.dtype("i8"), np.dtype("u8"), np.dtype("f8"), np.dtype(object)]
    else:
        candidates = []
    for dtype in candidates:
        try:
            # Python compares its own numbers exactly, whatever their types.
            return [a.astype(object) if dtype.kind == "O" else exact_cast(a, dtype, what) for a in arrays]
        except UnsupportedError:
            continue
    raise UnsupportedError(
        f"{what} have the dtypes {[str(array.dtype) for array in typed]}, which cannot be compared exactly; "
        "cast them to one."
    )


def as_ids(values: Any, like: Array, zone: Any) -> Array:
    """The caller's IDs as an array, with text and datetimes read as times if the IDs are times."""
    if zone:
        values = in_utc(values, zone)
    array = np.atleast_1d(plain_array(values, "ids"))
    if array.ndim != 1 or (array.dtype.kind == "b" and like.dtype.kind != "b"):
        raise ArgumentError(f"ids={values!r:.80}; expected an ID, a list of IDs or a slice.")
    if like.dtype.kind in "mM" and varies_in_length(array.dtype):
        try:
            return np.array([_time(item, like.dtype) for item in array.tolist()])
        except ValueError as error:
            raise ArgumentError(f"ids={values!r:.80}; expected times. {error}") from None
    return array


def _time(item: Any, dtype: DType) -> Any:
    return item.to_numpy() if hasattr(item, "to_numpy") else dtype.type(item)


def _codes(arrays: Sequence[Array], what: str) -> tuple[Array, list[Array]]:
    """The distinct IDs in order, and each array as positions among them."""
    try:
        distinct, codes = np.unique(np.concatenate(_common_type(arrays, what)), return_inverse=True)
    except TypeError as error:
        if isinstance(error, UnsupportedError):
            raise
        raise UnsupportedError(f"{what} cannot be compared: {error}. Cast them to one type.") from None
    return distinct, np.split(codes, np.cumsum([len(array) for array in arrays])[:-1])


def _ramps(counts: Array) -> Array:
    """`range(count)` for each count, concatenated."""
    numbers: Array = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return numbers


class _RowsById:
    """The rows of each ID."""

    def __init__(self, codes: Array, distinct: int) -> None:
        self.counts = np.bincount(codes, minlength=distinct)
        self._order, self._starts = np.argsort(codes, kind="stable"), np.cumsum(self.counts) - self.counts

    def rows(self, codes: Array, entries: Array) -> Array:
        """The row of each pair of ID and entry; -1 where there is none."""
        rows, present = np.full(len(codes), -1), entries < self.counts[codes]
        rows[present] = self._order[(self._starts[codes] + entries)[present]]
        return rows

    def entries(self) -> Array:
        """For each row, how many earlier rows have its ID."""
        entries = np.empty(len(self._order), np.int64)
        entries[self._order] = _ramps(self.counts)
        return entries


def entry_numbers(ids: Array) -> Array:
    distinct, (codes,) = _codes([ids], "The IDs")
    return _RowsById(codes, len(distinct)).entries()


def _rows_where(ids: Array, holds: Callable[[Array], Array], step: int) -> Array:
    """It goes by blocks, since casting and comparing take several times the memory of the IDs."""
    starts = range(0, max(1, len(ids)), step)
    return np.concatenate([start + np.flatnonzero(holds(ids[start : start + step])) for start in starts])


def _may_be_among(wanted: Array, ids: Array) -> Array:
    """NaN and NaT always may. Objects that have no order are left for `_codes` to refuse."""
    ids, wanted = _common_type([ids, wanted], _ASKED)
    try:
        known = np.sort(wanted[wanted == wanted])
        found = len(known) > 0 and known.take(np.searchsorted(known, ids), mode="clip") == ids
        return np.asarray(found | (ids != ids))
    except TypeError:
        return np.ones(len(ids), bool)


def rows_of(ids: Array, wanted: Array) -> tuple[Array, Array]:
    """Every row of each wanted ID in turn, and the wanted IDs that no row has."""
    rows = _rows_where(ids, partial(_may_be_among, wanted), max(_BLOCK_IDS, len(wanted)))
    distinct, (own, asked) = _codes([ids[rows], wanted], _ASKED)
    groups = _RowsById(own, len(distinct))
    counts = groups.counts[asked]
    return rows[groups.rows(np.repeat(asked, counts), _ramps(counts))], wanted[counts == 0]


def rows_between(ids: Array, span: slice, zone: Any) -> Array:
    """The rows whose IDs lie in a range that includes both ends."""
    if span.step is not None:
        raise ArgumentError(f"ids={span} has a step; pass the IDs as a list.")
    ends = [
        (as_ids([end], ids, zone), holds)
        for end, holds in ((span.start, np.greater_equal), (span.stop, np.less_equal))
        if end is not None
    ]

    def is_inside(block: Array) -> Array:
        inside = np.ones(len(block), bool)
        for end, holds in ends:
            inside &= holds(*_common_type([block, end], "The IDs and the ends of the range"))
        return inside

    return _rows_where(ids, is_inside, _BLOCK_IDS)


class Join(NamedTuple):
    ids: Array
    entries: Array
    rows: list[Array]  # For each source, its row for every pair of ID and entry; -1 where it has none.


def join_ids(arrays: Sequence[Array], join: str, *, broadcast: bool) -> Join:
    """With `broadcast`, a source that has an ID once serves all its entries with that row."""
    distinct, codes = _codes(arrays, "The IDs")
    groups = [_RowsById(own, len(distinct)) for own in codes]
    counts = np.stack([group.counts for group in groups])
    most = counts.max(axis=0)
    if broadcast:
        counts = np.where(counts == 1, most, counts)
    if join == "left":
        times = np.where(groups[0].counts == 1, counts[0], 1)[codes[0]]
        result, entries = np.repeat(codes[0], times), np.repeat(groups[0].entries(), times) + _ramps(times)
    else:
        times = most if join == "outer" else counts.min(axis=0)
        result, entries = np.repeat(np.arange(len(distinct)), times), _ramps(times)
    rows = [g.rows(result, np.where(broadcast & (g.counts[result] == 1), 0, entries)) for g in groups]
    return Join(distinct[result], entries, rows)
