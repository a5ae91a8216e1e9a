"""Choosing the coder of a variable that is new to a store, from its values and its encoding."""

import itertools
from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._dask.compat import is_from_memory
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.attributes import FILLS, PACKING, is_packed
from dask_h5dist._model.compatibility import DATES, TEXT
from dask_h5dist._model.dtypes import OBJECT_BYTES, Array, DType
from dask_h5dist._model.times import CALENDAR_UNITS, CF_UNITS, EPOCH
from dask_h5dist._model.values import plain_array
from dask_h5dist._model.warn import warn
from dask_h5dist._xarray import compat
from dask_h5dist._xarray.coder import NUMBER_KEYS, TIME_KEYS, Coder, split_gaps
from dask_h5dist._xarray.extension_types import (
    is_extension_type,
    unused_integer,
)
from dask_h5dist._xarray.times import calendar_of
from dask_h5dist.errors import ArgumentError, UnsupportedError


def first_cell(variable: xr.Variable) -> Any:
    """In an array of objects, the first that is no gap. Of a Dask array, only the first block is computed."""
    if variable.dtype != object or not variable.size:
        return None
    data: Any = variable.data
    values = np.asarray(data.blocks[(0,) * data.ndim] if is_lazy(data) and data.ndim else data)
    return next((cell for cell in values.flat if not (pd.api.types.is_scalar(cell) and pd.isna(cell))), None)


def with_storable_type(
    variable: xr.Variable, encoding: Mapping[str, Any], what: str, *, applies: bool
) -> xr.Variable:
    """Objects that are numbers become those. Where encodings apply, so do xarray's other conversions."""
    data: Any = variable.data
    dtype, attrs = variable.dtype, dict(variable.attrs)
    if isinstance(dtype, np.dtype) and hasattr(dtype, "na_object"):
        data = data.astype(object)
        data = Coder(what, TEXT, data.dtype, {}).encode_array(data) if applies else data
    elif dtype.kind == "S" and encoding.get("dtype") is str:
        data = np.strings.decode(variable.values, "utf-8")
    elif (
        dtype.kind == "O"
        and isinstance(data, np.ndarray)
        and variable.size
        and all(isinstance(c, Number) for c in data.flat)
    ):
        data = plain_array(data.tolist(), what)
    elif applies and dtype.kind in "iu" and isinstance(fill := attrs.get("_FillValue"), int):
        attrs["_FillValue"] = dtype.type(fill) if np.iinfo(dtype).min <= fill <= np.iinfo(dtype).max else fill
    else:
        return variable
    return xr.Variable(variable.dims, data, attrs, variable.encoding)


def _unused_text(present: Array, is_bytes: bool) -> Any:
    marks = itertools.chain([""], ("NA" + "_" * length for length in itertools.count()))
    used = set(present.tolist())
    return next(mark for text in marks if (mark := text.encode() if is_bytes else text) not in used)


def _text_coder(variable: xr.Variable, encoding: Mapping[str, Any], what: str, first: Any) -> Coder | None:
    """For text with gaps or a fill value, or with NULs, which only fixed-width strings can hold."""
    data, is_bytes = variable.data, isinstance(first, bytes)
    dtype = OBJECT_BYTES if is_bytes else np.dtype(object)
    attrs = {key: encoding[key] for key in FILLS[:1] if isinstance(encoding.get(key), str | bytes)}
    if attrs and isinstance(mark := attrs["_FillValue"], bytes) != is_bytes:
        attrs["_FillValue"] = mark.encode() if isinstance(mark, str) else mark.decode()
    was_characters = "char_dim_name" in variable.encoding or variable.encoding.get("dtype") == "S1"
    if is_lazy(data) and not was_characters and not is_from_memory(data):
        mark = variable.encoding.get("_FillValue")
        attrs = attrs or ({"_FillValue": mark} if type(mark) is type(first) and mark is not None else {})
        return Coder(what, TEXT, dtype, attrs) if attrs else None
    text = np.asarray(data, object)
    gaps = np.asarray(pd.isna(text))
    present = text[~gaps]
    if not all(isinstance(cell, bytes if is_bytes else str) for cell in present):
        return None  # It is refused, as any array of other objects.
    if (
        (gaps.any() or is_extension_type(variable.dtype))
        and not attrs
        and not variable.attrs.keys() & set(FILLS)
    ):
        attrs = {"_FillValue": _unused_text(present, is_bytes)}
    if (is_bytes or was_characters) and any((b"\0" if is_bytes else "\0") in cell for cell in present):
        cells = (cell if is_bytes else cell.encode() for cell in (*present, *attrs.values()))
        dtype, attrs = (
            np.dtype(f"S{max(map(len, cells))}"),
            attrs | ({} if is_bytes else {"_Encoding": "utf-8"}),
        )
    return Coder(what, TEXT, dtype, attrs) if attrs or dtype.kind == "S" else None


def _stored_type(encoding: Mapping[str, Any], own: DType, what: str) -> DType:
    try:
        dtype: DType = np.dtype(encoding.get("dtype") or own)
    except TypeError:
        dtype = np.dtype(object)
    if dtype.kind not in "iuf":
        raise ArgumentError(
            f"The encoding of {what} has dtype={encoding['dtype']!r}; expected a type of numbers."
        )
    return dtype


def _number_coder(what: str, decoded: str, dtype: DType, attrs: Mapping[str, Any]) -> Coder:
    """With fill values in the stored type, as netCDF wants them."""
    attrs = {key: value for key, value in attrs.items() if value is not None}
    for key in attrs.keys() & {*PACKING, *FILLS}:
        if np.asarray(attrs[key]).dtype.kind not in "iuf" or (
            key == "scale_factor" and not np.all(attrs[key])
        ):
            raise ArgumentError(f"The encoding of {what} has {key}={attrs[key]!r}; expected a number.")
    for key in [key for key in FILLS if key in attrs and np.size(attrs[key]) == 1]:
        others = {other: value for other, value in attrs.items() if other not in FILLS}
        fill = Coder(what, "<f8", dtype, {**others, key: attrs[key]}).fill
        if fill is not None:
            if dtype.kind != "f" and fill != attrs[key]:
                warn(
                    f"{what}: its {key} attribute can't be represented as {dtype}, and is stored as {fill}, "
                    "which has the same bits.",
                    xr.SerializationWarning,
                )
            attrs[key] = dtype.type(fill)
        elif np.isnan(attrs[key]):
            del attrs[key]
        elif key == "_FillValue":
            raise ArgumentError(
                f"The encoding of {what} has {key}={attrs[key]!r}, which {dtype} cannot hold."
            )
    return Coder.of(what, decoded, dtype, attrs)


def _time_coder(
    variable: xr.Variable, encoding: Mapping[str, Any], what: str, first: Any, *, applies: bool
) -> Coder | None:
    """None for times that stay as they are, which all later ones then fit too.

    Where encodings apply, dates of cftime that are in memory get xarray's units even if none are asked for.
    """
    data, calendar = variable.data, calendar_of(first)
    asked = {key for key in ("units", "dtype", *NUMBER_KEYS) if encoding.get(key) is not None}
    if not asked and (is_lazy(data) or not calendar or not applies):
        return None
    if clash := variable.attrs.keys() & {*TIME_KEYS, "dtype"}:
        raise ArgumentError(
            f"{what} holds times and has the attribute {min(clash)!r}; put that in its encoding."
        )
    attrs = {key: encoding.get(key) for key in (*TIME_KEYS, *NUMBER_KEYS)}
    dtype = _stored_type(encoding, np.dtype(np.float64 if is_packed(encoding) else np.int64), what)
    if attrs["units"] and (" since " in str(attrs["units"])) == (variable.dtype.kind == "m"):
        expected = "'hours'" if variable.dtype.kind == "m" else "'hours since 2000-01-01'"
        raise ArgumentError(
            f"The encoding of {what} has units={attrs['units']!r}; expected some like {expected}."
        )
    if variable.dtype.kind != "m":
        attrs["calendar"] = attrs["calendar"] or (calendar["calendar"] if calendar else "proleptic_gregorian")
    times = None if is_lazy(data) else np.asarray(data)[~np.asarray(pd.isna(data))]
    if times is not None and times.size:
        wanted = None if encoding.get("dtype") is None else np.dtype(float) if is_packed(encoding) else dtype
        try:
            counts, units = compat.time_counts(times, attrs["units"], attrs["calendar"], wanted)
        except (ValueError, KeyError, OverflowError) as error:
            raise ArgumentError(f"The encoding of {what} does not suit its times: {error}") from error
        attrs["units"], dtype = units, counts.dtype if wanted is None and counts.dtype.kind == "f" else dtype
    elif not attrs["units"]:
        word = None if calendar else CF_UNITS[np.datetime_data(variable.dtype)[0]]
        attrs["units"] = (
            CALENDAR_UNITS if calendar else word if variable.dtype.kind == "m" else f"{word} since {EPOCH}"
        )
    return _number_coder(what, DATES if calendar else variable.dtype.str, dtype, attrs)


def extension_coder(variable: xr.Variable, encoding: Mapping[str, Any], what: str) -> Coder | None:
    """It always has a fill value, since later rows may have gaps."""
    if is_packed(encoding):
        raise UnsupportedError(
            f"{what} has the pandas dtype {variable.dtype}; to pack it, convert it to floats."
        )
    dense, gaps = split_gaps(pd.array(variable.data))
    if dense.dtype == object:
        return _text_coder(variable, encoding, what, "")
    dtype = np.dtype("i1") if dense.dtype.kind == "b" else dense.dtype
    fill = variable.attrs.get("_FillValue", encoding.get("_FillValue"))
    if fill is None:
        fill = np.nan if dtype.kind == "f" else unused_integer(dense[~gaps].astype(dtype), what)
    return _number_coder(what, dense.dtype.str, dtype, {"_FillValue": fill})


def new_coder(
    variable: xr.Variable, encoding: Mapping[str, Any], what: str, first: Any, *, applies: bool
) -> Coder | None:
    """None where the values are stored as they are. `first` is the `first_cell` of the variable."""
    dtype: Any = variable.dtype
    if clash := {key for key in NUMBER_KEYS if encoding.get(key) is not None and key in variable.attrs}:
        raise ArgumentError(
            f"{what} has {min(clash)!r} both as an attribute and in its encoding; remove one."
        )
    if is_extension_type(dtype):
        return extension_coder(variable, encoding, what)
    if isinstance(dtype, pd.StringDtype):
        return _text_coder(variable, encoding, what, "")
    if not isinstance(dtype, np.dtype):
        return None
    if dtype.kind in "mM" or calendar_of(first):
        return _time_coder(variable, encoding, what, first, applies=applies)
    if dtype.kind == "O" or (dtype.kind in "UST" and encoding.get("_FillValue") is not None):
        return _text_coder(variable, encoding, what, b"" if dtype.kind == "S" else first)
    attrs = {key: encoding[key] for key in NUMBER_KEYS if encoding.get(key) is not None}
    if dtype.kind not in "iuf":
        if attrs.keys() & PACKING.keys():
            raise UnsupportedError(f"{what} has dtype {dtype}, which cannot be packed; drop its encoding.")
        return None
    stored = _stored_type(
        encoding, np.dtype(float) if is_packed(attrs) and dtype.kind != "f" else dtype, what
    )
    if not attrs and (variable.attrs.keys() & set(NUMBER_KEYS) or (stored == dtype and not stored.metadata)):
        return None
    own = {key: variable.attrs[key] for key in FILLS if key in variable.attrs}
    return _number_coder(what, dtype.str, stored, {**own, **attrs})
