"""Strategies for lists, tuples, sets and dicts.

A node per item costs a thousand times more than an array element, so uniform items, and many plain ones, are
packed into a single dataset.
"""

import datetime as dt
import itertools
import json
import math
import struct
from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

import h5py
import numpy as np

from dask_h5dist._objects import members, scalars
from dask_h5dist._objects.arrays import SCALAR_TYPES
from dask_h5dist._objects.attrs_copy import AttrsCopy
from dask_h5dist._objects.datasets import create_with_checksums, read_array_node, read_in_memory
from dask_h5dist._objects.nodes import MAX_DEPTH, child, dump_state, load_state
from dask_h5dist._objects.read import read_value
from dask_h5dist._objects.scalars import fits_hdf5_string, read_text_node, write_text_node
from dask_h5dist._objects.strategies import OfType, has_custom_strategy
from dask_h5dist._objects.write import write_member

ITEMS = "items"
# Plain data stays a browsable tree up to this many values.
JSON_ABOVE = 256
# Packing copies its items, which pays only for arrays that take less time than their nodes would.
_SMALL_ARRAY_BYTES = 2**14
_ARRAYS = "numpy.ndarray"

_PYTHON_NUMBERS: dict[type, str] = {bool: "?", int: "i8", float: "f8", complex: "c16"}
_NUMPY_NUMBERS = {cls: name for name, cls in SCALAR_TYPES.items() if np.dtype(cls).kind in "biufc"}
SEQUENCES: dict[str, type] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}
_TEXTUAL = {each.types[0]: each for each in scalars.STRATEGIES if isinstance(each, scalars.Textual)}
# Long doubles have padding, and differ between machines.
_PORTABLE_NUMBERS = {cls: name for cls, name in _NUMPY_NUMBERS.items() if np.dtype(cls).char not in "gG"}


def _only_type(items: Collection[Any]) -> type | None:
    found = set(map(type, items))
    return found.pop() if len(found) == 1 else None


def _levels_left() -> int:
    return MAX_DEPTH - len(dump_state().ancestors) + 1


def _are_small_arrays_of_one_kind(arrays: Collection[Any]) -> bool:
    first = next(iter(arrays))
    if not first.size or not 0 < first.ndim < 32 or first.nbytes > _SMALL_ARRAY_BYTES:
        return False
    dtype = first.dtype
    return dtype.kind in "biufc" and all(
        array.shape == first.shape and array.dtype == dtype and not array.dtype.metadata for array in arrays
    )


def _write_uniform(group: h5py.Group, name: str, items: Collection[Any]) -> bool:
    """Store items of one type, or equally long rows of numbers, as an array. Return whether they were."""
    cls, shape, label = _only_type(items), [len(items)], ""
    if has_custom_strategy(items):
        return False
    if cls in (list, tuple) and len(lengths := set(map(len, items))) == 1 and _levels_left() > 1:
        shape.append(lengths.pop())
        items, label = list(itertools.chain.from_iterable(items)), f"{cls.__name__} of "
        cls = _only_type(items)
    if cls is None or _levels_left() < 1 or (label and has_custom_strategy(items)):
        return False
    if cls is np.ndarray and not label and len(items) > JSON_ABOVE and _are_small_arrays_of_one_kind(items):
        create_with_checksums(group, name, np.array(items, next(iter(items)).dtype)).attrs[ITEMS] = _ARRAYS
        return True
    if cls is str and not label and fits_hdf5_string("".join(items)):
        node = group.create_dataset(name, data=list(items), dtype=h5py.string_dtype())
        node.attrs[ITEMS] = "str"
        return True
    if cls not in _PYTHON_NUMBERS and cls not in _NUMPY_NUMBERS:
        return False
    try:
        array = np.fromiter(items, _PYTHON_NUMBERS.get(cls, cls), len(items))
    except OverflowError:
        return False
    label += cls.__name__ if cls in _PYTHON_NUMBERS else f"numpy.{_NUMPY_NUMBERS[cls]}"
    create_with_checksums(group, name, array.reshape(shape)).attrs[ITEMS] = label
    return True


class _NotPlainError(Exception):
    """A value has no JSON form, and needs a node of its own."""


class _JsonEncoder:
    """Turns plain values into JSON data, wrapping what JSON lacks as ``{"type": content}``."""

    def __init__(self) -> None:
        self.count = 0

    def encode(self, value: Any, levels_left: int) -> Any:
        cls = type(value)
        self.count += 1
        if levels_left < 0 or has_custom_strategy((value,)):
            raise _NotPlainError
        if value is None or cls is bool or cls is str:
            return value
        if cls is int:
            return value if value.bit_length() < 64 else {"int": hex(value)}
        if cls is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if cls is complex:
            return {"complex": [self.encode(value.real, 0), self.encode(value.imag, 0)]}
        if cls is bytes:
            return {"bytes": value.hex()}
        if cls is dict:
            return {"dict": [[self.encode(part, levels_left - 1) for part in item] for item in value.items()]}
        if cls in SEQUENCES.values():
            items = [self.encode(item, levels_left - 1) for item in value]
            return items if cls is list else {cls.__name__: items}
        if cls in _TEXTUAL:
            return {_TEXTUAL[cls].name: _TEXTUAL[cls].show(value)}
        # ISO 8601 has no place for the fold, nor for the name of a zone.
        if cls is dt.datetime and not value.fold and (value.tzinfo is None or value.tzinfo is dt.UTC):
            return {"datetime": value.isoformat()}
        if cls in _PORTABLE_NUMBERS:
            little = np.array(value, value.dtype.newbyteorder("<"))
            return {"numpy": [_PORTABLE_NUMBERS[cls], little.tobytes().hex()]}
        raise _NotPlainError


def _numpy_number(content: list[str]) -> Any:
    cls = SCALAR_TYPES[content[0]]
    (value,) = np.frombuffer(bytes.fromhex(content[1]), np.dtype(cls).newbyteorder("<"))
    return value if type(value) is cls else cls(value)


_FROM_JSON: dict[str, Callable[[Any], Any]] = {
    **SEQUENCES,
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "complex": lambda parts: complex(*parts),
    "bytes": bytes.fromhex,
    "dict": dict,
    **{strategy.name: strategy.parse for strategy in _TEXTUAL.values()},
    "datetime": dt.datetime.fromisoformat,
    "numpy": _numpy_number,
}


def _unwrap(wrapped: dict[str, Any]) -> Any:
    ((kind, content),) = wrapped.items()
    return _FROM_JSON[kind](content)


def _write_json(group: h5py.Group, name: str, items: list[Any] | dict[Any, Any]) -> bool:
    """Store many plain values as one JSON text. Return False if they are few, or not plain."""
    encoder = _JsonEncoder()
    try:
        data = encoder.encode(items, _levels_left())
    except _NotPlainError:
        return False
    if encoder.count <= JSON_ABOVE:
        return False
    # Escapes would fuse two lone surrogates into one character.
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":"))
    write_text_node(group, name, text).attrs[ITEMS] = "json"
    return True


def _unpack_container(node: h5py.Dataset) -> Any:
    """Return the list or dict that `_write_uniform` or `_write_json` stored."""
    label = node.attrs[ITEMS]
    if label == "json":
        return json.loads(read_text_node(node), object_hook=_unwrap)
    if label == "str":
        return node.asstr()[...].tolist()
    if label == _ARRAYS:
        stacked = read_array_node(node)
        # Copies, so that one item that is kept does not keep all the others in memory.
        return [stacked[index].copy() for index in range(len(stacked))]
    row_type, _, item_type = label.rpartition(" of ")
    array = read_in_memory(node)
    if item_type.startswith("numpy."):
        array = array.view(SCALAR_TYPES[item_type.removeprefix("numpy.")])
        return list(map(SEQUENCES[row_type], array)) if row_type else list(array)
    return list(map(tuple, array.tolist())) if row_type == "tuple" else array.tolist()


def read_items(group: h5py.Group) -> list[Any]:
    return [read_value(child(group, str(index))) for index in range(group.attrs["len"])]


class Sequence(OfType):
    def write(self, group: h5py.Group, name: str, value: Collection[Any]) -> None:
        if _write_uniform(group, name, value) or _write_json(group, name, list(value)):
            return
        node = group.create_group(name, track_order=True)
        node.attrs["len"] = len(value)
        for index, item in enumerate(value):
            write_member(node, str(index), item, f"[{index}]")

    def read(self, node: Any) -> Any:
        return self.cls(read_items(node) if isinstance(node, h5py.Group) else _unpack_container(node))


class Dict(OfType):
    has_members = True

    def applies(self, value: Any) -> bool:
        # A store's attributes are written as the dict that they stand for.
        return type(value) is self.cls or (self.cls is dict and type(value) is AttrsCopy)

    def write(self, group: h5py.Group, name: str, value: dict[Any, Any]) -> None:
        observables = dump_state().observables
        # Only the number of its own items counts, so that a small dict with one large member stays a group.
        is_large = len(value) > JSON_ABOVE
        if is_large and not observables and _write_json(group, name, dict(value)):
            return
        node = group.create_group(name, track_order=True)
        members.write_members(node, value, attributes=False, observables=observables)

    def read(self, node: Any) -> Any:
        if isinstance(node, h5py.Group):
            return self.cls(members.read_members(node))
        return self.cls(members.select(_unpack_container(node), load_state().fields, node))


STRATEGIES = (
    *(Sequence(cls) for cls in SEQUENCES.values()),
    Dict(dict),
    Dict(OrderedDict, "ordered_dict"),
)
