"""Which NumPy types can be stored, and the form each takes in a file."""

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from dask_h5dist._model.names import MAX_NAME_DEPTH
from dask_h5dist.errors import UnsupportedError

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

# h5py marks variable-length types with this metadata, and reads their strings as bytes.
OBJECT_BYTES: DType = np.dtype("O", metadata={"vlen": bytes})

_MAX_DESCRIPTION = 64_000
_EXPECTED = (
    "numbers, bool, datetime64, timedelta64, bytes, strings, ragged arrays of numbers, or records of "
    "fixed-size fields"
)


def varies_in_length(dtype: DType) -> bool:
    """Whether cells vary in length: strings, and ragged arrays, whose bytes are stored in the same way."""
    return dtype.kind in "OUT"


def holds_bytes(dtype: DType) -> bool:
    return dtype.kind == "O" and "vlen" in (dtype.metadata or {}) and ragged_base(dtype) is None


def ragged_base(dtype: DType) -> DType | None:
    """The type of the items, if each cell is an array of numbers with a length of its own."""
    if dtype.kind != "O" or not dtype.metadata:
        return None
    base: DType = np.dtype(dtype.metadata.get("vlen", str))
    return base if base.kind in "biufc" else None


def ragged_dtype(base: DType) -> DType:
    """As `h5py.vlen_dtype`, but in the machine's byte order, since h5py misreads the other."""
    return np.dtype("O", metadata={"vlen": base if base.isnative else base.newbyteorder("=")})


def declared_dtype(dtype: DType) -> DType:
    """The type that a store gives to an array that h5py has read, or that is marked in h5py's way."""
    if (base := ragged_base(dtype)) is not None:
        return ragged_dtype(base)
    return OBJECT_BYTES if holds_bytes(dtype) else dtype


def memory_itemsize(dtype: DType) -> int:
    """Bytes a cell takes in memory, for sizing blocks. For Python objects it is a guess at one string."""
    return max(dtype.itemsize, 64 if dtype.hasobject else 0)


def check_dtype(dtype: DType, what: str) -> None:
    """Refuse a type that would not come back as it went in."""
    if _depth_exceeds(dtype, MAX_NAME_DEPTH):
        raise UnsupportedError(f"{what} has records nested over {MAX_NAME_DEPTH} deep; flatten them.")
    if dtype.kind == "O":
        marks: Any = dtype.metadata or {}
        storable = "ref" not in marks and marks.get("vlen", str) in (str, bytes)
        storable |= ragged_base(dtype) is not None
    else:
        storable = dtype.kind == "U" or dtype == np.dtype("T") or _is_fixed(dtype)
    if storable and _description_bytes(dtype) > _MAX_DESCRIPTION:
        raise UnsupportedError(f"{what} has more fields than an HDF5 type can hold; store them as variables.")
    if not storable:
        raise UnsupportedError(f"{what} has dtype {dtype}, which cannot be stored; expected {_EXPECTED}.")


def _depth_exceeds(dtype: DType, levels: int) -> bool:
    return any(not levels or _depth_exceeds(dtype[name].base, levels - 1) for name in dtype.names or ())


def _description_bytes(dtype: DType) -> int:
    """An upper estimate of the bytes that the type takes in an object header."""
    fields = (
        len(name.encode(errors="replace")) + _description_bytes(dtype[name].base)
        for name in dtype.names or ()
    )
    return (80 if dtype.kind in "bc" else 40) + sum(fields)


def _is_fixed(dtype: DType) -> bool:
    if dtype.subdtype:
        return dtype.itemsize > 0 and _is_fixed(dtype.base)
    if dtype.names is None:
        return dtype.kind in "biufcmMSU" and dtype.itemsize > 0 and dtype.isbuiltin != 2
    assert dtype.fields is not None
    spans = sorted((field[1], field[1] + field[0].itemsize) for field in dtype.fields.values())
    # Overlapping fields, titles included, have no HDF5 counterpart.
    disjoint = all(spans[i][1] <= spans[i + 1][0] for i in range(len(spans) - 1))
    return bool(spans) and disjoint and all(_is_fixed(dtype[name]) for name in dtype.names)


def _map_leaves(dtype: DType, change: Callable[[DType], DType]) -> DType:
    if dtype.subdtype:
        return np.dtype((_map_leaves(dtype.base, change), dtype.shape))
    if dtype.names is None:
        return change(dtype)
    assert dtype.fields is not None
    layout: Any = {
        "names": dtype.names,
        "formats": [_map_leaves(dtype[name], change) for name in dtype.names],
        "offsets": [dtype.fields[name][1] for name in dtype.names],
        "itemsize": dtype.itemsize,
    }
    return np.dtype(layout)  # type: ignore[no-any-return]


def _stored_leaf(dtype: DType) -> DType:
    if dtype.kind in "mM":
        return np.dtype(dtype.str[0] + "i8")
    if dtype.kind == "U":
        return np.dtype(f"S{dtype.itemsize}", metadata={"h5py_encoding": "utf-8"})
    return dtype


def stored_dtype(dtype: DType) -> DType:
    """The type a file holds for a fixed-size type. Item size and field offsets never change."""
    return _map_leaves(dtype, _stored_leaf)


def padded_dtype(dtype: DType, width: int | None) -> DType:
    """What text is in a file if it has a `text_width`. Without one, any type is left as it is."""
    if width is None:
        return dtype
    return np.dtype(f"S{width}", metadata={"h5py_encoding": "ascii" if holds_bytes(dtype) else "utf-8"})


def _unicode_fields(dtype: DType) -> Iterator[tuple[str, ...]]:
    for name in dtype.names or ():
        if dtype[name].base.kind == "U":
            yield (name,)
        yield from ((name, *rest) for rest in _unicode_fields(dtype[name].base))


def stored_as_is(dtype: DType) -> bool:
    """Whether the bytes in memory are the bytes in the file."""
    return not varies_in_length(dtype) and next(_unicode_fields(dtype), None) is None


def _transcode(values: Array, dtype: DType, logical: DType, code: Callable[..., Array]) -> Array:
    if stored_as_is(logical):
        return values.view(dtype)
    result: Array = values.view(f"V{dtype.itemsize}").copy().view(dtype)
    for path in _unicode_fields(logical):
        source, target = values, result
        for name in path:
            source, target = source[name], target[name]
        if source.size:
            target[...] = code(source.astype(source.dtype.newbyteorder("=")), "utf-8", "surrogatepass")
    return result


def to_stored(values: Array) -> Array:
    """Fixed-size values in the form a file holds: times as integers, Unicode fields as UTF-8."""
    return _transcode(values, stored_dtype(values.dtype), values.dtype, np.strings.encode)


def from_stored(values: Array, dtype: DType) -> Array:
    """The inverse of `to_stored`, and of the padding of text."""
    if varies_in_length(dtype):
        cells = values.reshape(-1).tolist()
        return np.array(cells if holds_bytes(dtype) else list(map(bytes.decode, cells)), dtype).reshape(
            values.shape
        )
    return _transcode(values, dtype, dtype, np.strings.decode)


def dtype_to_json(dtype: DType) -> Any:
    if dtype.subdtype:
        return {"base": dtype_to_json(dtype.base), "shape": list(dtype.shape)}
    if dtype.names is not None:
        assert dtype.fields is not None
        return {
            "fields": [[name, dtype_to_json(dtype[name]), dtype.fields[name][1]] for name in dtype.names],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if (base := ragged_base(dtype)) is not None:
        return {"ragged": dtype_to_json(base)}
    if dtype.kind == "O":
        return "bytes" if holds_bytes(dtype) else "str"
    if dtype.kind == "T":
        return "T"
    if dtype.metadata and (members := dtype.metadata.get("enum")):
        return {"base": dtype.str, "enum": {name: int(value) for name, value in members.items()}}
    return dtype.str


def dtype_from_json(data: Any) -> DType:
    if isinstance(data, str):
        return OBJECT_BYTES if data == "bytes" else np.dtype("O" if data == "str" else data)
    if "ragged" in data:
        return ragged_dtype(dtype_from_json(data["ragged"]))
    if "enum" in data:
        return np.dtype(str(data["base"]), metadata={"enum": data["enum"]})
    if "shape" in data:
        return np.dtype((dtype_from_json(data["base"]), tuple(data["shape"])))
    names, formats, offsets = zip(*data["fields"], strict=True)
    layout: Any = {
        "names": names,
        "formats": [dtype_from_json(entry) for entry in formats],
        "offsets": offsets,
        "itemsize": data["itemsize"],
        "aligned": data["aligned"],
    }
    return np.dtype(layout)  # type: ignore[no-any-return]


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    """An array to be filled. Records are zeroed so that their padding never holds stale memory."""
    return np.zeros(shape, dtype) if dtype.names else np.empty(shape, dtype)


def blank(dtype: DType) -> Array:
    """The value of a cell that holds nothing, where no fill value was chosen."""
    if (base := ragged_base(dtype)) is not None:
        cell = np.empty((), dtype)
        cell[()] = np.empty(0, base)
        return cell
    if dtype.kind == "O":
        return np.array(b"" if holds_bytes(dtype) else "", dtype)
    return np.zeros((), dtype)
