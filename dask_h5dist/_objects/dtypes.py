"""The form of an array in an object file: that of a store, except that text has a fixed width."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dask_h5dist._model.dtypes import (
    check_dtype,
    dtype_from_json,
    dtype_to_json,
    from_stored,
    stored_dtype,
    to_stored,
)
from dask_h5dist.errors import UnsupportedError


def dtype_to_text(dtype: np.dtype[Any]) -> str | None:
    """Describe a dtype as JSON. None means that it would not come back the same."""
    try:
        text = json.dumps(dtype_to_json(dtype))
        return text if dtype_from_text(text) == dtype else None
    except (TypeError, ValueError):
        return None


def dtype_from_text(text: str) -> np.dtype[Any]:
    return dtype_from_json(json.loads(text))


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Whether arrays of this dtype fit in one dataset."""
    if dtype.hasobject or not dtype.itemsize:
        return False
    if dtype == np.dtype(f"V{dtype.itemsize}"):
        return True
    try:
        check_dtype(dtype, "The array")
    except UnsupportedError:
        return False
    return True


def encode_array(array: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind != "U":
        return to_stored(array)
    native = array.astype(array.dtype.newbyteorder("="), copy=False)
    stored = stored_dtype(array.dtype)
    encoded = np.asarray(np.strings.encode(native, "utf-8", "surrogatepass"), stored)
    return encoded.reshape(array.shape).view(stored)


def decode_array(stored: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    if stored.dtype.itemsize != dtype.itemsize:
        raise ValueError(f"data of type {stored.dtype} is described as {dtype}")
    if dtype.kind != "U":
        return from_stored(stored, dtype)
    return np.asarray(np.strings.decode(stored, "utf-8", "surrogatepass")).astype(dtype).reshape(stored.shape)
