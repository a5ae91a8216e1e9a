"""Strategies for NumPy arrays, scalars and dtypes."""

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dask_h5dist._objects import datasets
from dask_h5dist._objects.datasets import read_array_node, read_in_memory, write_array_node
from dask_h5dist._objects.read import read_eagerly
from dask_h5dist._objects.scalars import read_bytes_node, read_text_node, write_bytes_node, write_text_node
from dask_h5dist._objects.strategies import Builtin
from dask_h5dist._objects.write import write_member

# Distinct types can share a dtype, as int64 and longlong do on Linux.
SCALAR_TYPES: dict[str, type] = {cls.__name__: cls for cls in np.sctypeDict.values() if cls is not np.object_}
_SCALARS = frozenset(SCALAR_TYPES.values())


class NumPyBacked(Builtin):
    def metadata(self) -> Mapping[str, str]:
        return {"numpy": np.__version__}


class Array(NumPyBacked):
    name = "numpy"

    def applies(self, value: Any) -> bool:
        # A memory map is an ordinary array that happens to lie in a file.
        return type(value) in (np.ndarray, np.memmap) and value.dtype.kind not in "OT"

    def write(self, group: h5py.Group, name: str, value: NDArray[Any]) -> None:
        write_array_node(group, name, np.asarray(value))

    def read(self, node: h5py.Dataset) -> Any:
        return read_array_node(node)


class ObjectArray(NumPyBacked):
    """An array of Python objects or of variable-width strings: its shape and the list of its items."""

    name = "numpy_objects"

    def applies(self, value: Any) -> bool:
        return type(value) is np.ndarray and value.dtype.kind in "OT"

    def write(self, group: h5py.Group, name: str, value: NDArray[Any]) -> None:
        node = group.create_group(name, track_order=True)
        write_member(node, "shape", value.shape, ".shape")
        write_member(node, "items", value.ravel().tolist(), ".flat")
        if value.dtype.kind == "T":
            options = {
                key: getattr(value.dtype, key) for key in ("na_object", "coerce") if hasattr(value.dtype, key)
            }
            write_member(node, "string_dtype", options, ".dtype")

    def read(self, node: h5py.Group) -> NDArray[Any]:
        items = read_eagerly(node, "items")
        # np.array would turn items that are sequences into further axes.
        array = np.fromiter(items, object, len(items)).reshape(read_eagerly(node, "shape"))
        if "string_dtype" in node:
            return array.astype(np.dtypes.StringDType(**read_eagerly(node, "string_dtype")))
        return array


class MaskedArray(NumPyBacked):
    name = "numpy_masked"
    types = (np.ma.MaskedArray,)

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        for part in ("data", "mask", "fill_value"):
            write_member(node, part, getattr(value, part), f".{part}")
        node.attrs["hard_mask"] = bool(value.hardmask)

    def read(self, node: h5py.Group) -> Any:
        data, mask, fill_value = (read_eagerly(node, part) for part in ("data", "mask", "fill_value"))
        # NumPy's default fill value overflows narrow integers, and is refused when it is passed explicitly.
        array: Any = np.ma.MaskedArray(data, mask, hard_mask=bool(node.attrs["hard_mask"]))
        if np.asarray(fill_value).tobytes() != np.asarray(array.fill_value).tobytes():
            array.fill_value = fill_value
        return array


class Scalar(NumPyBacked):
    name = "numpy_scalar"

    def applies(self, value: Any) -> bool:
        return type(value) in _SCALARS

    def write(self, group: h5py.Group, name: str, value: np.generic) -> None:
        # As arrays, these two would lose trailing NUL characters.
        if isinstance(value, np.str_):
            node = write_text_node(group, name, value[:])
        elif isinstance(value, np.bytes_):
            node = write_bytes_node(group, name, value[:])
        else:
            node = write_array_node(group, name, np.asarray(value))
        node.attrs["type"] = type(value).__name__

    def read(self, node: h5py.Dataset) -> Any:
        cls = SCALAR_TYPES[node.attrs["type"]]
        if cls is np.str_:
            return cls(read_text_node(node))
        if cls is np.bytes_:
            return cls(read_bytes_node(node))
        value = read_in_memory(node).reshape(())[()]
        return value if type(value) is cls else cls(value)


class DType(NumPyBacked):
    name = "numpy_dtype"

    def applies(self, value: Any) -> bool:
        return isinstance(value, np.dtype) and datasets.dtype_to_text(value) is not None

    def write(self, group: h5py.Group, name: str, value: np.dtype[Any]) -> None:
        write_text_node(group, name, str(datasets.dtype_to_text(value)))

    def read(self, node: h5py.Dataset) -> np.dtype[Any]:
        return datasets.dtype_from_text(read_text_node(node))


STRATEGIES = (Array(), ObjectArray(), MaskedArray(), Scalar(), DType())
