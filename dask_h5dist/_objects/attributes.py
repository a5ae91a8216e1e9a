"""Encode a store's attributes that HDF5 has no type for as object trees, and decode them."""

import io
from collections.abc import Mapping
from typing import Any

import h5py

from dask_h5dist._hdf5.attrs import Encoded, kind_of
from dask_h5dist._hdf5.writer import EDITABLE
from dask_h5dist._model.nesting import Survey, shown
from dask_h5dist._model.urls import is_url
from dask_h5dist._objects.nodes import DumpState, LoadState
from dask_h5dist._objects.read import read_node
from dask_h5dist._objects.write import write_node
from dask_h5dist.errors import ArgumentError, H5DistError


def _encode(value: Any, place: str) -> Encoded:
    buffer = io.BytesIO()
    with h5py.File(buffer, "w", libver=EDITABLE) as image:
        write_node(image, "value", value, DumpState(is_attribute=True, place=place))
    return Encoded(buffer.getvalue())


def _decode(encoded: Encoded, name: str) -> Any:
    try:
        with h5py.File(io.BytesIO(encoded.image), "r") as image:
            return read_node(image["value"], LoadState())
    except H5DistError as error:
        raise type(error)(f"Cannot read attrs[{name!r}]: {error}") from error


def encode_attrs(attrs: Any, owner: str = "attrs") -> dict[str, Any]:
    """Attributes as the storage layer takes them: plain values, or `Encoded` trees."""
    if attrs is None:
        return {}
    if not isinstance(attrs, Mapping) or not all(isinstance(name, str) for name in attrs):
        raise ArgumentError(f"{owner} is {shown(attrs)}; expected a mapping with string keys.")
    attrs = {name: value[:] if is_url(value) else value for name, value in attrs.items()}  # Without secrets.
    for name, value in attrs.items():
        Survey(value).check(f"{owner}[{name!r}]")
    # What is already encoded passes through, as when the attributes of one store go to another.
    return {
        name: value
        if isinstance(value, Encoded) or kind_of(name, value)
        else _encode(value, f"{owner}[{name!r}]")
        for name, value in attrs.items()
    }


def decode_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `encode_attrs`."""
    return {
        name: _decode(value, name) if isinstance(value, Encoded) else value for name, value in attrs.items()
    }
