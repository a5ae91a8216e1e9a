"""Checks and casts that never change a value."""

import warnings
from typing import Any

import numpy as np

from dask_h5dist._format.dtypes import OBJECT_BYTES, Array, DType, allocate, holds_bytes, is_text
from dask_h5dist.errors import ArgumentError, UnsupportedError

UNWRITTEN = "initialized"
WRITTEN = "OK"

_MAY_ROUND: dict[type, str] = {float: "fc", complex: "c"}


def plain_array(values: Any, what: str) -> Array:
    """`values` as an ordinary array, unless that would drop a mask or round an integer."""
    if isinstance(values, np.ma.MaskedArray):
        mask = np.ma.getmaskarray(values)
        if np.ascontiguousarray(mask).view(bool).any():
            raise UnsupportedError(
                f"{what} has masked cells, which HDF5 cannot hold; store its filled() values, "
                "and the mask as a second variable."
            )
    try:
        array: Array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UnsupportedError(f"{what} is not an array: {error}") from error
    if isinstance(values, list | tuple) and array.dtype.kind in "fU" and array.size:
        items = np.array(values, dtype=object)
        if array.dtype.kind == "U":
            # NumPy would turn numbers into text and cut trailing NULs.
            return array if (array.astype(object) == items).all() else items
        if all(isinstance(item, int | np.integer) for item in items.flat):
            # NumPy reads [1, 2**63 + 1] as floats.
            if items.min() < 0:
                raise UnsupportedError(f"{what} holds integers that no one integer type can hold.")
            return items.astype("u8")
    return array


def text_dtype(values: Array) -> DType:
    """For an object array, whether it holds bytes or str, judged by its first item."""
    if values.dtype.kind != "O" or not values.size:
        return values.dtype
    return OBJECT_BYTES if isinstance(values.flat[0], bytes) else np.dtype("O")


def encode_text(values: Array, dtype: DType, what: str) -> Array:
    """Strings as an object array of UTF-8 bytes."""
    kind = bytes if holds_bytes(dtype) else str
    result = np.empty(values.size, object)
    for position, item in enumerate(values.reshape(-1).tolist()):
        if not isinstance(item, kind):
            raise UnsupportedError(
                f"{what} holds {item!r:.60} ({type(item).__name__}); "
                f"expected {kind.__name__} in every cell of an object array. A lazy array of bytes "
                "objects must declare the dtype h5py.string_dtype()."
            )
        try:
            raw = item.encode() if isinstance(item, str) else item
        except UnicodeEncodeError:
            raw = None
        if raw is None or b"\0" in raw:
            raise UnsupportedError(
                f"{what} holds {item!r:.60}; HDF5 strings cannot hold NULs or lone surrogates. "
                "Encode such text and store it with a fixed-width bytes dtype."
            )
        result[position] = raw
    return result.reshape(values.shape)


def decode_text(raw: Array, dtype: DType) -> Array:
    if holds_bytes(dtype):
        return raw
    return np.array([item.decode() for item in raw.reshape(-1).tolist()], dtype).reshape(raw.shape)


def _family(dtype: DType) -> str:
    if dtype.kind in "biufc":
        return "number"
    if dtype.kind == "S" or holds_bytes(dtype):
        return "S"
    return "text" if is_text(dtype) else dtype.kind


def exact_cast(values: Any, dtype: DType, what: str) -> Array:
    """`values` as `dtype`, or an error if any value would change.

    A Python float has no precision of its own, so it may round to a narrower float.
    """
    array = plain_array(values, what)
    if array.dtype == dtype:
        return array
    if not array.size:
        return np.empty(array.shape, dtype)
    if dtype.names and array.dtype.names == dtype.names:
        result = allocate(array.shape, dtype)
        for name in dtype.names:
            if array.dtype[name].shape != dtype[name].shape:
                raise UnsupportedError(f"{what} has dtype {array.dtype}; expected {dtype}.")
            result[name] = exact_cast(array[name], dtype[name].base, f"Field {name!r} of {what}")
        return result
    if dtype.names or array.dtype.names or _family(text_dtype(array)) != _family(dtype):
        raise UnsupportedError(f"{what} has dtype {array.dtype}, which cannot become {dtype}.")
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        result = array.astype(dtype)
        if dtype.kind in _MAY_ROUND.get(type(values), "") and np.isfinite(result):
            return result
        back = result.astype(array.dtype)
        same = (back == array) | ((array != array) & (result != result))
        if dtype.kind in "iuf" and array.dtype.kind in "iuf":
            same &= (array < 0) == (result < 0)
    if not np.all(same):
        culprit = array[~np.asarray(same)].flat[0]
        raise UnsupportedError(
            f"{what} holds {culprit!s:.60} ({array.dtype}), which would change as {dtype}; "
            "if that is intended, cast it yourself with astype."
        )
    return result


def parse_fillvalue(value: Any, dtype: DType) -> Array | None:
    if value is None:
        return None
    if dtype.names and isinstance(value, tuple) and len(value) == len(dtype.names):
        record = allocate((), dtype)
        for name, item in zip(dtype.names, value, strict=True):
            record[name] = exact_cast(item, dtype[name].base, f"Field {name!r} of fillvalue")
        return record
    fill = exact_cast(value, dtype, f"fillvalue={value!r}")
    if fill.ndim:
        raise ArgumentError(f"fillvalue={value!r} has shape {fill.shape}; expected one value.")
    return fill


def parse_flags(flags: Any, rows: int) -> Array:
    """One word for all rows, or a word per row, as an array of str."""
    words = plain_array(flags, "flags")
    if text_dtype(words).kind == "S" or holds_bytes(text_dtype(words)):
        words = np.strings.decode(words.astype("S"), "utf-8")
    if words.shape not in ((), (rows,)) or (words.size and not is_text(words.dtype)):
        raise ArgumentError(f"flags={flags!r:.80}; expected one string, or one for each of {rows} rows.")
    if not all(
        encode_text(np.array(flags, object) if type(flags) is str else words, np.dtype("O"), "flags").flat
    ):
        raise ArgumentError("A flag cannot be empty; expected a word such as 'OK'.")
    return np.broadcast_to(np.array(words.tolist(), str), (rows,))


def same_values(a: Array, b: Array) -> bool:
    """Equality in which NaN equals NaN, and NaT equals NaT."""
    if a.shape != b.shape or a.dtype.names != b.dtype.names:
        return False
    if a.dtype.names:
        return all(same_values(a[name], b[name]) for name in a.dtype.names)
    if a.size and _family(text_dtype(a)) != _family(text_dtype(b)):
        return False
    return not a.size or bool(np.all((a == b) | ((a != a) & (b != b))))
