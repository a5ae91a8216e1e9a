"""CF's encodings of values: packing, fill values and the units of times.

The arithmetic is xarray's, so that the numbers are those of its own files. But where xarray would wrap a
value, or turn it into a gap, we raise.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from dask.base import tokenize

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.attributes import FILLS, PACKING, agree_on, fill_values, is_packed
from dask_h5dist._model.compatibility import DATES, TEXT
from dask_h5dist._model.dtypes import Array, DType, holds_bytes, varies_in_length
from dask_h5dist._model.times import NOT_A_TIME
from dask_h5dist._model.values import exact_cast
from dask_h5dist._model.warn import warn
from dask_h5dist._xarray import compat
from dask_h5dist._xarray.times import calendar_of
from dask_h5dist.errors import H5DistError, UnsupportedError

NUMBER_KEYS = (*PACKING, *FILLS, "_Unsigned")
TIME_KEYS = ("units", "calendar")

_REAL_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
_REFORM = (1582, 10, 15)


def split_gaps(values: Any) -> tuple[Array, Array]:
    """An array of NumPy's, and where it has gaps. Any value may stand in those."""
    gaps = np.asarray(pd.isna(values))
    if isinstance(values, np.ndarray | np.generic):
        return np.asarray(values), gaps
    present = values[~gaps]
    if isinstance(values.dtype, pd.CategoricalDtype):
        present = present.astype(values.dtype.categories.dtype)
    present = np.asarray(present, getattr(present.dtype, "numpy_dtype", None))
    dense = np.zeros(len(gaps), present.dtype)
    dense[~gaps] = present
    return dense, gaps


def integer_type(dtype: DType, attrs: Mapping[str, Any]) -> DType:
    """The type that stored integers stand for. netCDF-3 has no unsigned ones, and marks them instead."""
    kind = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower(), dtype.kind)
    return np.dtype(f"{kind}{dtype.itemsize}")


@dataclass(frozen=True, slots=True, eq=False)
class Coder:
    """Turns the values of one variable into what the store holds, and back."""

    what: str  # What errors call the variable.
    decoded: str  # `DATES`, `TEXT` or NumPy's spelling of a type.
    dtype: DType  # As stored.
    attrs: Mapping[str, Any]  # Those of CF that say how.
    is_nullable: bool = False  # Whether it is for a type of pandas', whose fill value the user never saw.

    @classmethod
    def of(cls, what: str, decoded: str, dtype: DType, attrs: Mapping[str, Any]) -> Self:
        """From all attributes of the stored variable."""
        is_time = decoded == DATES or (decoded != TEXT and np.dtype(decoded).kind in "mM")
        keys = (*FILLS, "_Encoding") if decoded == TEXT else (*NUMBER_KEYS, *(TIME_KEYS if is_time else ()))
        return cls(what, decoded, dtype, {key: attrs[key] for key in keys if key in attrs})

    @property
    def kind(self) -> str:
        """As NumPy's, of the decoded values. It is "M" for all dates, and "O" for text."""
        return {DATES: "M", TEXT: "O"}.get(self.decoded) or np.dtype(self.decoded).kind

    @property
    def is_identity(self) -> bool:
        """Whether decoding changes nothing, as for floats whose fill value is NaN."""
        changes = fill_values(self.attrs) or self.attrs.keys() & {*PACKING, "_Unsigned"}
        return self.kind in "iuf" and not changes

    @property
    def fill(self) -> Any:
        """What is stored for a gap; None if there is no such value."""
        if self.kind == "O":
            return next((self.attrs[key] for key in FILLS if key in self.attrs), None)
        if self.dtype.kind == "f":
            return next((np.ravel(self.attrs[key])[0] for key in FILLS if key in self.attrs), np.nan)
        lowest, highest = np.iinfo(f"i{self.dtype.itemsize}").min, np.iinfo(f"u{self.dtype.itemsize}").max
        for fill in fill_values(self.attrs):
            if isinstance(fill, int | float) and lowest <= fill <= highest and fill == int(fill):
                cast = np.array(int(fill) % (highest + 1), "u8").astype(self.dtype)[()]
                if cast == fill or "_Unsigned" in self.attrs:
                    return cast
        is_time = self.kind in "mM" and self.dtype.kind == "i" and self.dtype.itemsize == 8
        return np.int64(NOT_A_TIME) if is_time and not is_packed(self.attrs) else None

    def is_encoded(self, dtype: Any, attrs: Mapping[str, Any]) -> bool:
        """Whether values of this type, with these attributes, are in the stored form already."""
        if self.kind in "mM":
            return bool(dtype.kind in "iuf" and "units" in attrs)
        if is_packed(self.attrs) or is_packed(attrs):
            return is_packed(attrs)
        return bool(attrs.keys() & {*FILLS, "_Unsigned", "_Encoding"})

    def encode_array(self, array: Any) -> Any:
        """`encode` for a NumPy, pandas or Dask array."""
        if not is_lazy(array):
            return self.encode(array)
        if self.is_identity and array.dtype == self.dtype and not self.dtype.metadata:
            return array
        name = f"h5dist-encode-{tokenize(array.name, self.dtype.str, sorted(map(repr, self.attrs.items())))}"
        meta = np.empty((0,) * array.ndim, self.dtype)
        return array.map_blocks(self.encode, dtype=self.dtype, meta=meta, name=name)

    def encode(self, values: Any) -> Array:
        if self.kind == "O":
            return self._encode_text(*split_gaps(values))
        if self.kind in "mM":
            return self._encode_numbers(*self._count(*split_gaps(values)))
        dense, gaps = split_gaps(values)
        if dense.dtype.kind not in "biuf":
            raise UnsupportedError(f"{self.what} has dtype {dense.dtype}, and the store has numbers there.")
        # A fill value among NumPy's values is the user's way to mark a gap, unless packing gives it.
        is_marked = isinstance(values, np.ndarray | np.generic) and not is_packed(self.attrs)
        if self.kind == "b":
            exact_cast(dense[~gaps], np.dtype(bool), self.what)
        return self._encode_numbers(dense, gaps, may_be_fill=is_marked and not self.is_nullable)

    def _refusal(self, problem: str) -> UnsupportedError:
        how = ", ".join(f"{key}={np.asarray(value).tolist()!r}" for key, value in self.attrs.items())
        return UnsupportedError(
            f"{self.what} {problem}, which its encoding cannot hold (dtype={self.dtype}{how and ', '}{how}). "
            "Change the values, or store the variable with another encoding."
        )

    def _encode_numbers(self, values: Array, gaps: Array, *, may_be_fill: bool = False) -> Array:
        numbers, fill, has_gaps = values, self.fill, gaps.any()
        if has_gaps and fill is None:
            raise self._refusal("has gaps and no _FillValue")
        with np.errstate(all="ignore"):
            if self.attrs.keys() & PACKING.keys():
                numbers = compat.scaled(
                    values if values.dtype.kind == "f" else values.astype(float), self.attrs
                )
            if self.dtype.kind == "f":
                stored = numbers.astype(self.dtype)
                fits = np.isfinite(stored) | ~np.isfinite(values)
            else:
                stored, fits = self._as_integers(numbers)
        is_rounded = values.dtype.kind == "f" and self.dtype.kind != "f"
        if fill is not None and (is_rounded or not may_be_fill):
            is_meant = may_be_fill and np.round(values) == values
            for marker in (fill, *fill_values(self.attrs)):
                fits = fits & ((stored != marker) | is_meant)
        if not np.all(fits := fits | gaps):
            raise self._refusal(f"holds {values[~fits].flat[0]}")
        if has_gaps:
            stored = np.where(gaps, self.dtype.type(fill), stored).astype(self.dtype, copy=False)
        return stored.view(self.dtype)  # A cast to an equal type leaves out the members of an enum.

    def _as_integers(self, numbers: Array) -> tuple[Array, Array]:
        """The stored integers, and which of them are right."""
        wanted = integer_type(self.dtype, self.attrs)
        limits, whole = (
            np.iinfo(wanted),
            np.asarray(np.round(numbers)) if numbers.dtype.kind == "f" else numbers,
        )
        if whole.dtype.kind == "f":
            # One past the highest integer is a power of two, which a float holds exactly.
            fits = (whole >= np.float64(limits.min)) & (whole < np.float64(limits.max + 1))
            if self.kind != "f" and not is_packed(self.attrs):
                fits &= whole == numbers
        else:
            fits = (whole >= limits.min) & (whole <= limits.max)
        return whole.astype(wanted).astype(self.dtype, copy=False), np.asarray(fits)

    def _checked_times(self, times: Array) -> Array:
        calendar = self.attrs.get("calendar", "standard")
        is_real = str(calendar).lower() in _REAL_CALENDARS
        if times.dtype != object and self.decoded != DATES:
            return exact_cast(times, np.dtype(self.decoded), self.what)
        for found in (
            {(calendar_of(date) or {}).get("calendar") for date in times} if times.dtype == object else ()
        ):
            if not (
                found in _REAL_CALENDARS if is_real else agree_on("calendar", {"calendar": found}, self.attrs)
            ):
                raise self._refusal(f"holds dates of the calendar {found!r}" if found else "holds no dates")
        if times.dtype != object and not (times.dtype.kind == "M" and is_real):
            raise self._refusal(f"has dtype {times.dtype}")
        if times.dtype == object:
            self._check_reform(times, is_proleptic=str(calendar).lower() == "proleptic_gregorian")
        return times if self.decoded == DATES else self._as_numpy_times(times)

    def _check_reform(self, dates: Array, *, is_proleptic: bool) -> None:
        """The real calendars give the same names to the same days only since the Gregorian reform."""
        for date in dates:
            is_other = (date.calendar == "proleptic_gregorian") != is_proleptic
            if is_other and (date.year, date.month, date.day) < _REFORM:
                raise self._refusal(f"holds {date} of the calendar {date.calendar!r}")

    def _as_numpy_times(self, dates: Array) -> Array:
        """The variable is read as NumPy's times, so each of cftime's must be one of those."""
        try:
            times = np.array([date.isoformat() for date in dates], "M8[us]")
        except ValueError as error:
            raise self._refusal(f"holds a date that is no {np.dtype(self.decoded)}") from error
        return exact_cast(times, np.dtype(self.decoded), self.what)

    def _count(self, values: Array, gaps: Array) -> tuple[Array, Array]:
        """Times as numbers of the units."""
        is_whole = self.dtype.kind != "f" and not is_packed(self.attrs)
        counts = np.zeros(values.shape, np.int64 if is_whole else np.float64)
        if gaps.all():
            return counts, gaps
        times = self._checked_times(values[~gaps])
        try:
            found = compat.exact_time_counts(
                times, self.attrs["units"], self.attrs.get("calendar"), counts.dtype
            )
        except (ValueError, OverflowError) as error:
            if isinstance(error, H5DistError):
                raise
            raise self._refusal("holds times that are too fine or too far") from error
        narrows = self.dtype.kind == "f" and self.dtype.itemsize < 8 and not is_packed(self.attrs)
        if narrows and not np.allclose(found.astype(self.dtype), found, rtol=1e-12, atol=1e-9):
            raise self._refusal("holds times that are too fine")
        counts[~gaps] = exact_cast(found, counts.dtype, self.what) if is_whole else found
        return counts, gaps

    def _encode_text(self, values: Array, gaps: Array) -> Array:
        text, fill = values.astype(object), self.fill
        if fill is not None and (text[~gaps] == fill).any():
            raise self._refusal(f"holds {fill!r}, the mark of its gaps")
        if gaps.any() and fill is None:
            warn(
                f"{self.what} has gaps and no _FillValue, so they are stored as empty text. To keep them, "
                "give it one with encoding= when it is first stored."
            )
            fill = b"" if holds_bytes(self.dtype) or self.dtype.kind == "S" else ""
        text[gaps] = fill
        if varies_in_length(self.dtype):
            return text.view(self.dtype) if holds_bytes(self.dtype) else text
        cells = [
            cell.encode() if isinstance(cell, str) and "_Encoding" in self.attrs else cell
            for cell in text.flat
        ]
        if not all(
            isinstance(cell, bytes) and len(cell) <= self.dtype.itemsize and cell[-1:] != b"\0"
            for cell in cells
        ):
            raise self._refusal("holds text that is too long, or ends in NUL")
        return np.array(cells, self.dtype).reshape(text.shape)

    def gaps(self, stored: Array) -> Array:
        marks = [self.fill, *([] if self.kind == "O" else fill_values(self.attrs))]
        found = np.asarray(pd.isna(stored))
        for mark in (mark for mark in marks if mark is not None):
            found = found | (stored == mark)
        return np.asarray(found)

    def decode(self, stored: Array) -> Array:
        if self.kind in "mM":
            return self._decode_times(stored)
        if self.kind != "O":
            return compat.unpacked(stored, self.attrs)
        if "_Encoding" in self.attrs and stored.dtype.kind == "S":
            stored = np.asarray(np.strings.decode(stored, "utf-8"))
        text = stored.astype(object)
        text[self.gaps(text)] = np.nan
        return text

    def _decode_times(self, stored: Array) -> Array:
        dtype, gaps = np.dtype(object if self.decoded == DATES else self.decoded), self.gaps(stored)
        times = np.full(stored.shape, np.nan if self.decoded == DATES else "NaT", dtype)
        if gaps.all():
            return times
        packing = {key: self.attrs[key] for key in (*PACKING, "_Unsigned") if key in self.attrs}
        counts = compat.unpacked(stored[~gaps], packing)
        unit = None if self.decoded == DATES else np.datetime_data(self.decoded)[0]
        if counts.dtype.kind == "f" and unit not in (None, "ns"):
            # xarray would go to nanoseconds for the rounding error of a fraction, and could overflow.
            whole = np.floor(counts).astype(np.int64)
            start, stop = (self._times_at(n, unit).astype(dtype) for n in (whole, whole + 1))
            ticks = np.round((counts - whole) * (stop - start).astype(np.int64))
            times[~gaps] = start + ticks.astype(np.int64).astype(f"m8[{unit}]")
        else:
            times[~gaps] = self._times_at(counts, unit)
        return times

    def _times_at(self, counts: Array, unit: str | None) -> Array:
        calendar = self.attrs.get("calendar")
        is_real = str(calendar or "standard").lower() in _REAL_CALENDARS
        times = compat.counted_times(counts, self.attrs["units"], calendar, unit if is_real else None)
        if unit and times.dtype == object:
            return np.array([date.isoformat() for date in times], self.decoded)
        return times
