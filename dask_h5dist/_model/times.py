"""The units that stored times count in.

A merged file has its times in the coarsest unit that is exact, since netCDF's tools mistake nanoseconds.
"""

from collections.abc import Iterable

import numpy as np

from dask_h5dist._model.dtypes import Array, DType

# CF's word for each of NumPy's units that it has one for, coarsest first.
CF_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
EPOCH = "1970-01-01"
# Dates of a climate calendar are stored as integers, at cftime's resolution. They span 292,000 years.
CALENDAR_UNITS = f"microseconds since {EPOCH}"
NOT_A_TIME = np.iinfo(np.int64).min


def own_unit(dtype: DType) -> str | None:
    """What values of a time type count, or integers that are dates. None if CF has no word for it."""
    unit, count = np.datetime_data(dtype) if dtype.kind in "mM" else ("us", 1)
    return unit if count == 1 and unit in CF_UNITS else None


def step_of(dtype: DType, unit: str | None) -> int:
    """How many of a type's own unit make one `unit`."""
    own = own_unit(dtype)
    return int(np.array(1, f"m8[{unit}]") // np.array(1, f"m8[{own}]")) if unit and own else 1


def coarser_type(dtype: DType, step: int) -> DType:
    """The time type whose unit is `step` of this one's."""
    if step == 1:
        return dtype
    unit = next(unit for unit in CF_UNITS if step_of(dtype, unit) == step)
    return np.dtype(f"{dtype.str[:3]}[{unit}]")


def _counts(times: Array) -> Array:
    return times.view(f"{times.dtype.str[0]}i8")


def coarsest_unit(times: Array) -> str:
    """The coarsest unit of which all these times are a whole number. Their type must have an `own_unit`."""
    counts = _counts(times)
    divisor = int(np.gcd.reduce(counts[counts != NOT_A_TIME].astype(np.int64), initial=0))
    return next(unit for unit in CF_UNITS if divisor % step_of(times.dtype, unit) == 0)


def finest_unit(units: Iterable[str]) -> str:
    return max(units, key=list(CF_UNITS).index)


def divided(times: Array, step: int) -> Array:
    """Times that are multiples of `step`, as the file holds them. They keep their type."""
    if step == 1:
        return times
    counts = _counts(times)
    return np.where(counts == NOT_A_TIME, counts, counts // step).astype(counts.dtype).view(times.dtype)


def multiplied(stored: Array, step: int) -> Array:
    """The inverse of `divided`."""
    if step == 1:
        return stored
    counts = _counts(stored)
    present = np.where(counts == NOT_A_TIME, 0, counts)
    if present.size and np.abs(present).max() > np.iinfo(np.int64).max // step:
        raise ValueError(f"it holds a time that is out of the range of {stored.dtype}")
    return np.where(counts == NOT_A_TIME, counts, present * step).astype(counts.dtype).view(stored.dtype)
