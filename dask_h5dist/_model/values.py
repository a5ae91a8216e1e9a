"""Checks and casts that never change a value."""

import math
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from dask_h5dist._model.dtypes import (
    OBJECT_BYTES,
    Array,
    DType,
    allocate,
    declared_dtype,
    holds_bytes,
    ragged_base,
    ragged_dtype,
    varies_in_length,
)
from dask_h5dist._model.foreign_arrays import check_room, declared_shape, has_labels, refusal, unwrap
from dask_h5dist._model.nesting import SCALARS, Survey, shown
from dask_h5dist.errors import ArgumentError, H5DistError, UnsupportedError

UNWRITTEN = "initialized"
WRITTEN = "OK"

_MAY_ROUND: dict[type, str] = {float: "fc", complex: "c"}
_SEQUENCES = (list, tuple, deque)


def plain_array(values: Any, what: str) -> Array:
    """`values` as an ordinary array, unless that would lose a mask, a unit, a column's name or a digit."""
    if type(values) is np.ndarray:
        return values
    try:
        if isinstance(values, SCALARS):
            return np.asarray(values)
        if isinstance(values, range):
            return _from_range(values, what)
        if isinstance(values, _SEQUENCES):
            return _from_list(values, what)
        return plain_array(unwrap(values, what), what)
    except H5DistError:
        raise
    except MemoryError as error:
        raise UnsupportedError(f"{what} is too large to hold in memory; make it a Dask array.") from error
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise UnsupportedError(f"{what} is not an array: {error}") from error


def _from_range(values: range, what: str) -> Array:
    check_room(values, what)
    if values and max(abs(values.start), abs(values.stop), abs(values.step)) < 2**53:
        return np.arange(values.start, values.stop, values.step)  # It finds the length with floats.
    return _from_list(list(values), what)


def leaves_of(values: Any) -> Iterator[Any]:
    """The items of nested lists and tuples."""
    for item in values:
        if isinstance(item, _SEQUENCES):
            yield from leaves_of(item)
        else:
            yield item


def _with_plain_leaves(item: Any, what: str) -> Any:
    if isinstance(item, _SEQUENCES):
        return [_with_plain_leaves(inner, what) for inner in item]
    if isinstance(item, SCALARS):
        return item
    if has_labels(item) and item.ndim:
        raise refusal(
            item, what, "whose labels would be lost; join the items with concat(), or pass their values"
        )
    array = plain_array(item, what)
    return array if array.ndim else array[()]


def _from_list(values: Any, what: str) -> Array:
    """Nested lists as an array, refused if NumPy's common type would change an item."""
    survey = Survey(values, lambda item: item if isinstance(item, _SEQUENCES) else None)
    survey.check(what)
    types = survey.leaf_types
    if not all(issubclass(kind, SCALARS) for kind in types):
        values = _with_plain_leaves(values, f"An item of {what}")
    array: Array = np.asarray(values)
    kind = array.dtype.kind
    if not array.size or kind in "biuO" or types <= {float, complex}:
        return array
    if kind in "US":
        # NumPy would turn numbers into text and cut trailing NULs. Bytes of one length keep theirs.
        items = np.array(values, dtype=object)
        is_full = kind == "S" and all(isinstance(x, bytes) and len(x) == array.itemsize for x in items.flat)
        return array if is_full or (array.astype(object) == items).all() else items
    groups = defaultdict(list)
    for leaf in leaves_of(values):
        groups[getattr(leaf, "dtype", type(leaf))].append(leaf)
    if all(np.dtype(key).kind in "iu" for key in groups):
        # NumPy reads [1, 2**63 + 1] as floats.
        items = np.array(values, dtype=object)
        if items.min() < 0:
            raise UnsupportedError(f"{what} holds integers that no one integer type can hold.")
        return items.astype("u8")
    if len(groups) == 1:
        return array
    for leaves in groups.values():
        parts = leaves if isinstance(leaves[0], np.ndarray) else [leaves]
        for part in parts:
            exact_cast(part, array.dtype, f"{what}, whose items mix types,")
    return array


def text_dtype(values: Array) -> DType:
    """For an object array, whether it holds bytes, str or arrays, judged by its first item."""
    if ragged_base(values.dtype) is not None:
        return declared_dtype(values.dtype)
    if values.dtype.kind != "O" or not values.size:
        return values.dtype
    if isinstance(first := values.flat[0], np.ndarray) and first.dtype.kind in "biufc":
        # An empty array is often a float by accident. Cells that the common type would change are refused.
        arrays = (cell for cell in values.flat if isinstance(cell, np.ndarray) and cell.size)
        kinds = {cell.dtype for cell in arrays if cell.dtype.kind in "biufc"}
        return ragged_dtype(np.result_type(*kinds or [first.dtype]))
    return OBJECT_BYTES if isinstance(first, bytes) else np.dtype("O")


def _objects(cells: Iterable[Any], shape: tuple[int, ...], dtype: Any = object) -> Array:
    """An object array of these cells. `np.array` would stack arrays that happen to have one length."""
    flat: Array = np.fromiter(cells, object, math.prod(shape)).view(dtype)
    return flat.reshape(shape)


def _ragged_cell(cell: Any, base: DType, what: str) -> Array:
    if type(cell) is np.ndarray and cell.ndim == 1 and cell.dtype == base:
        return cell
    items = plain_array(cell, f"A cell of {what}")
    if items.ndim != 1:
        raise UnsupportedError(
            f"{what} holds {shown(cell)}, of shape {items.shape}; expected an array of {base} with one axis "
            "in every cell of a ragged array."
        )
    return exact_cast(items, base, f"A cell of {what}")


def _as_cells(values: Any, what: str) -> Array:
    """As in h5py, the innermost lists, or the last axis of an array of numbers, are the cells."""
    if isinstance(values, _SEQUENCES) and values and not isinstance(values[0], SCALARS):
        Survey(values, lambda item: item if isinstance(item, _SEQUENCES) else None).check(what)
        parts = [_as_cells(item, what) for item in values]
        if len({part.shape for part in parts}) > 1:
            raise UnsupportedError(f"{what} is ragged on more than its last axis; expected one at most.")
        return np.stack(parts)
    array = plain_array(values, what)
    if array.dtype.kind == "O":
        return array
    shape = array.shape[:-1]
    return _objects((array[(*place, ...)] for place in np.ndindex(shape)), shape)


def _as_ragged(values: Any, dtype: DType, base: DType, what: str) -> Array:
    cells = _as_cells(values, what)
    return _objects((_ragged_cell(cell, base, what) for cell in cells.flat), cells.shape, dtype)


def encode_text(values: Array, dtype: DType, what: str) -> Array:
    """Strings as an object array of UTF-8 bytes, and ragged arrays as one of the bytes of their items."""
    if (base := ragged_base(dtype)) is not None:
        return _objects((_ragged_cell(cell, base, what).tobytes() for cell in values.flat), values.shape)
    kind = bytes if holds_bytes(dtype) else str
    result = np.empty(values.size, object)
    for position, item in enumerate(values.reshape(-1).tolist()):
        if not isinstance(item, kind):
            raise UnsupportedError(
                f"{what} holds {shown(item)} ({type(item).__name__}); "
                f"expected {kind.__name__} in every cell of an object array. A lazy array of bytes "
                "objects must declare the dtype h5py.string_dtype(), and a ragged one h5py.vlen_dtype(...)."
            )
        try:
            raw = item.encode() if isinstance(item, str) else item
        except UnicodeEncodeError:
            raw = None
        if raw is None or b"\0" in raw:
            raise UnsupportedError(
                f"{what} holds {shown(item)}; HDF5 strings cannot hold NULs or lone surrogates. "
                "Encode such text and store it with a fixed-width bytes dtype."
            )
        result[position] = raw
    return result.reshape(values.shape)


def longest_text(values: Array, dtype: DType, what: str) -> int:
    """In bytes of UTF-8."""
    return max(map(len, encode_text(values, dtype, what).flat), default=0)


def check_width(longest: int, width: int, what: str) -> None:
    if longest > width:
        raise UnsupportedError(
            f"{what} holds a string of {longest:,} bytes, and its text_width is {width:,}; "
            "store the variable with a larger text_width, or with none."
        )


def pad_text(values: Array, dtype: DType, width: int, what: str) -> Array:
    """Strings as UTF-8 of one width, which HDF5 can compress."""
    raw = encode_text(values, dtype, what)
    check_width(max(map(len, raw.flat), default=0), width, what)
    return raw.astype(f"S{width}")


def decode_text(raw: Array, dtype: DType) -> Array:
    if holds_bytes(dtype):
        return raw
    if (base := ragged_base(dtype)) is not None:
        return _objects((np.frombuffer(cell, base).copy() for cell in raw.flat), raw.shape, dtype)
    return np.array([item.decode() for item in raw.reshape(-1).tolist()], dtype).reshape(raw.shape)


def _family(dtype: DType) -> str:
    if dtype.kind in "biufc":
        return "number"
    if ragged_base(dtype) is not None:
        return "ragged"
    if dtype.kind == "S" or holds_bytes(dtype):
        return "S"
    return "text" if varies_in_length(dtype) else dtype.kind


def exact_cast(values: Any, dtype: DType, what: str) -> Array:
    """`values` as `dtype`, or an error if any value would change.

    A Python float has no precision of its own, so it may round to a narrower float.
    """
    if (base := ragged_base(dtype)) is not None:
        return _as_ragged(values, dtype, base, what)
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
        try:
            result = array.astype(dtype)
            back = result.astype(array.dtype)
        except OverflowError as error:  # Since NumPy 2.5, times out of a unit's range do not wrap around.
            raise UnsupportedError(f"{what} holds {array.dtype} values that {dtype} cannot hold.") from error
        if dtype.kind in _MAY_ROUND.get(type(values), "") and np.isfinite(result):
            return result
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
    if ragged_base(dtype) is not None:
        raise UnsupportedError("A ragged array takes no fillvalue; its unwritten cells are empty arrays.")
    if dtype.names and isinstance(value, tuple) and len(value) == len(dtype.names):
        record = allocate((), dtype)
        for name, item in zip(dtype.names, value, strict=True):
            record[name] = exact_cast(item, dtype[name].base, f"Field {name!r} of fillvalue")
        return record
    fill = exact_cast(value, dtype, f"fillvalue={shown(value)}")
    if fill.ndim:
        raise ArgumentError(f"fillvalue={shown(value)} has shape {fill.shape}; expected one value.")
    return fill


def parse_flags(flags: Any, rows: int) -> Array:
    """One word for all rows, or a word per row, as an array of str."""
    expected = f"expected one string, or one for each of {rows} rows"
    if declared_shape(flags) not in (None, (), (rows,)):
        raise ArgumentError(f"flags has shape {declared_shape(flags)}; {expected}.")
    words = plain_array(flags, "flags")
    if text_dtype(words).kind == "S" or holds_bytes(text_dtype(words)):
        words = np.strings.decode(words.astype("S"), "utf-8")
    if words.shape not in ((), (rows,)) or (words.size and not varies_in_length(words.dtype)):
        raise ArgumentError(f"flags={shown(flags)}; {expected}.")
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
    if not a.size:
        return True
    if (family := _family(text_dtype(a))) != _family(text_dtype(b)):
        return False
    if family == "ragged":
        return all(same_values(np.asarray(x), np.asarray(y)) for x, y in zip(a.flat, b.flat, strict=True))
    return bool(np.all((a == b) | ((a != a) & (b != b))))
