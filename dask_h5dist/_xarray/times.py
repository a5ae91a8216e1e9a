"""Times that NumPy has no type for: those of other calendars, and those with a time zone."""

import importlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.times import CALENDAR_UNITS
from dask_h5dist.errors import ArgumentError, UnsupportedError


def _cftime() -> Any:
    try:
        return importlib.import_module("cftime")
    except ImportError:
        raise UnsupportedError("Dates of a climate calendar need the package cftime; install it.") from None


def calendar_of(value: Any) -> dict[str, Any] | None:
    """The calendar of a cftime date; None for anything else."""
    if type(value).__module__.partition(".")[0] != "cftime":
        return None
    return {"calendar": value.calendar, "has_year_zero": bool(value.has_year_zero)}


def _count(dates: Array, calendar: Mapping[str, Any], what: str) -> Array:
    for date in dates.flat:
        if calendar_of(date) != calendar:
            raise UnsupportedError(f"{what} holds {date!r:.80}; expected dates of one calendar, {calendar}.")
    counts = _cftime().date2num(dates.reshape(-1), CALENDAR_UNITS, **calendar) if dates.size else []
    return np.asarray(counts, np.int64).reshape(dates.shape)


def encode_dates(dates: Any, calendar: Mapping[str, Any], what: str) -> tuple[Any, dict[str, str]]:
    """Dates as integers, with the CF attributes that say what these count."""
    count = partial(_count, calendar=calendar, what=what)
    meta = np.empty((0,) * dates.ndim, np.int64)
    counts = dates.map_blocks(count, dtype=np.int64, meta=meta) if is_lazy(dates) else count(dates)
    return counts, {"units": CALENDAR_UNITS, "calendar": calendar["calendar"]}


def decode_dates(counts: Array, calendar: Mapping[str, Any]) -> Array:
    dates = _cftime().num2date(counts.reshape(-1), CALENDAR_UNITS, **calendar) if counts.size else []
    return np.asarray(dates, object).reshape(counts.shape)


def encode_zoned(times: Any, what: str) -> tuple[Array, dict[str, str]]:
    """Times with a zone as UTC, and the zone's name."""
    index = pd.DatetimeIndex(times)
    zone = str(index.tz)
    try:
        known = pd.DatetimeTZDtype(index.unit, zone) == index.dtype
    except (KeyError, ValueError, TypeError):
        known = False
    if not known:
        raise UnsupportedError(f"{what} has the time zone {zone}, which has no name; convert it to UTC.")
    return index.tz_convert(None).to_numpy(), {"zone": zone}


def in_utc(times: Any, zone: Any) -> Array:
    """One time or several, without a zone. Those that had none are taken to be in `zone`.

    NumPy's own times are taken as UTC, since that is what xarray's `values` and scalars hold.
    """
    times = times.data if isinstance(times, xr.DataArray) else times
    try:
        times = times if np.ndim(times) else np.atleast_1d(times)
        index = pd.DatetimeIndex(times)
        if not index.tz:
            index = index.tz_localize("UTC" if np.asarray(times).dtype.kind == "M" else zone)
    except (ValueError, TypeError) as error:
        raise ArgumentError(f"ids={times!r:.80}; expected times in one zone. {error}") from None
    return np.asarray(index.tz_convert(None))


def decode_zoned(times: Array, zone: Any) -> Any:
    return pd.DatetimeIndex(times).tz_localize("UTC").tz_convert(zone)
