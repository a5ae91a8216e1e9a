"""Attributes that other tools can read, and that we read back with their exact types.

A plain value becomes an HDF5 attribute, and a note of its *kind* restores the Python type. Anything
else arrives already `Encoded` as a small HDF5 tree, which is kept in our private group.

netCDF wants fill values and valid limits in the type of their variable. They are written so, and their kind
then holds the value as it was given, as text.
"""

import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.handles import H5PY_ERRORS
from dask_h5dist._model.attributes import FILLS, LIMITS, MEANING, is_packed
from dask_h5dist._model.values import same_values

# Names to which dimension scales and netCDF-4 give a meaning.
RESERVED = re.compile(
    r"CLASS|NAME|(DIMENSION|REFERENCE)_LIST|DIMENSION_LABELS|_(h5dist|Netcdf4|NCProp|nc3_).*"
)
_UNSAFE_TEXT = re.compile("[\0\ud800-\udfff]")
_SEQUENCES = {"list": list, "tuple": tuple}
_SPELLED = "="  # The prefix of a kind that holds its value as text.


@dataclass(frozen=True, slots=True)
class Encoded:
    """The image of an HDF5 file whose node `value` stands for a Python object."""

    image: bytes


def _is_plain_number(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biufc" and dtype.isnative and not dtype.metadata


def kind_of(name: str, value: Any) -> str | None:
    """How a value can be an HDF5 attribute that netCDF tolerates, or None if it cannot."""
    kind = type(value)
    if not name or len(name) > 255 or RESERVED.fullmatch(name) or _UNSAFE_TEXT.search(name):
        return None
    if kind in (str, np.str_):
        return None if _UNSAFE_TEXT.search(value) else "same" if kind is str else "numpy"
    if kind in (bytes, np.bytes_):
        return None if b"\0" in value else "item" if kind is bytes else "same"
    if kind in (bool, float, complex) or (kind is int and -(2**63) <= value < 2**64):
        return "item"
    if isinstance(value, np.generic):
        return "same" if _is_plain_number(value.dtype) else None
    if kind is np.ndarray and value.size and value.ndim <= 1 and _is_plain_number(value.dtype):
        return "array"
    if kind in (list, tuple) and len(types := set(map(type, value))) == 1:
        plain = all(kind_of(name, item) for item in value)
        if plain and (types <= {str, float, bool} or (types == {int} and max(value) < 2**63)):
            return kind.__name__
    return None


def _restore(kind: str, value: Any) -> Any:
    """The value in the type that it was given in, unless another tool has put one of another shape there."""
    array = np.asarray(value)
    if kind in _SEQUENCES and array.ndim == 1:
        return _SEQUENCES[kind](array.tolist())
    if kind == "item" and array.size == 1:
        return array.item()
    if kind == "numpy" and isinstance(value, str):
        return np.str_(value)
    return array if kind == "array" and array.dtype.kind in "biufc" else value


def spell(value: Any) -> str | None:
    """Numbers as text from which `unspell` restores them with their types; None for other values."""
    kind = kind_of("value", value)
    if kind is None or (array := np.asarray(value)).dtype.kind not in "biuf":
        return None
    return f"{_SPELLED}{kind} {array.dtype.str} {array.ndim} {array.tobytes().hex()}"


def unspell(text: str) -> Any:
    kind, dtype, ndim, digits = text.removeprefix(_SPELLED).split()
    array = np.frombuffer(bytes.fromhex(digits), dtype).copy()
    return _restore(kind, array if int(ndim) else array[0])


def _as_type(value: Any, dtype: np.dtype[Any]) -> Any:
    """Numbers as `dtype`, or None if it cannot hold them. Floats round, as the data that they mark did."""
    given = np.asarray(value)
    with np.errstate(all="ignore"):
        cast = given.astype(dtype)
    if dtype.kind == "f":
        holds = (np.isinf(cast) == np.isinf(given)).all() and ((cast == 0) == (given == 0)).all()
    else:
        holds = cast.tolist() == given.tolist()  # Python compares integers and floats exactly.
    return cast[()] if holds else None


def _for_netcdf(name: str, attrs: Mapping[str, Any], node: Any) -> Any:
    """An attribute in the type of its dataset, where netCDF asks for that and the type can hold it.

    None for a `_FillValue` that no cell can equal, since netCDF's tools fail on one of another type.
    """
    value = attrs[name]
    if name not in (*FILLS, *LIMITS) or not isinstance(node, h5py.Dataset) or spell(value) is None:
        return value
    dtype, given = node.dtype.newbyteorder("="), np.asarray(value).dtype
    if given == dtype:
        return value
    if dtype.kind not in "iuf":
        return None if name == "_FillValue" and dtype.kind in "OS" else value
    if name in LIMITS and given.kind == "f" and dtype.kind != "f" and is_packed(attrs):
        return value  # By their type, these are limits of the unpacked values.
    cast = _as_type(value, dtype)
    if cast is None and dtype.kind == "i" and str(attrs.get("_Unsigned")).lower() == "true":
        unsigned = _as_type(value, np.dtype(f"u{dtype.itemsize}"))
        cast = None if unsigned is None else unsigned.view(dtype)
    return value if cast is None and name != "_FillValue" else cast


def ordered_group(parent: Any, path: str) -> Any:
    """Like `require_group`, but new groups track creation order: netCDF-C cannot edit a file otherwise."""
    for name in filter(None, path.split("/")):
        parent = parent[name] if name in parent else parent.create_group(name, track_order=True)
    return parent


def write_attrs(node: Any, attrs: Mapping[str, Any], private: Any) -> list[tuple[str, str]]:
    """Attach attributes to a node; return each one's name and kind. Encoded ones go below `private`."""
    kinds = []
    for name, value in attrs.items():
        if isinstance(value, Encoded):
            trees = ordered_group(private, "attrs")
            kind = f"attrs/{len(trees)}"
            with h5py.File(io.BytesIO(value.image), "r") as image:
                image.copy("value", private, kind)
        elif (typed := _for_netcdf(name, attrs, node)) is not value:
            kind = spell(value) or "same"
            # Without a private group there is no note of kinds, so nothing may be left out.
            if typed is not None or private is None:
                node.attrs[name] = value if typed is None else typed
        else:
            kind = kind_of(name, value) or "same"
            if isinstance(value, str | bytes):
                value = str(value) if isinstance(value, str) else np.bytes_(value)
            elif kind in _SEQUENCES and isinstance(value[0], str):
                value = np.array(value, h5py.string_dtype())
            node.attrs[name] = value
        kinds.append((name, kind))
    return kinds


def read_attrs(node: Any, kinds: list[tuple[str, str]], private: Any) -> dict[str, Any]:
    attrs = {}
    for name, kind in kinds:
        if kind.startswith("attrs/"):
            buffer = io.BytesIO()
            with h5py.File(buffer, "w", libver=("v108", "v110")) as image:
                image.copy(private[kind], "value")
            attrs[name] = Encoded(buffer.getvalue())
        elif kind.startswith(_SPELLED):
            attrs[name] = unspell(kind)
        elif name in node.attrs:
            attrs[name] = _restore(kind, node.attrs[name])
    for name, kind in kinds:
        if kind.startswith(_SPELLED) and name in node.attrs:
            found, written = node.attrs[name], _for_netcdf(name, attrs, node)
            if not same_values(np.asarray(found), np.asarray(written)):
                attrs[name] = found  # Another tool has changed it.
    return attrs


def _lacks_numpy_type(error: Exception) -> bool:
    """Whether h5py failed because NumPy has no counterpart for a type."""
    return isinstance(error, TypeError | ValueError) or "conversion path" in str(error)


def foreign_attrs(node: Any) -> dict[str, Any]:
    """A node's attributes as h5py reads them, less HDF5's bookkeeping and references into the file."""
    attrs = {}
    for name in node.attrs:
        try:
            if not RESERVED.fullmatch(name) and not h5py.check_ref_dtype(node.attrs.get_id(name).dtype):
                attrs[name] = node.attrs[name]
        except H5PY_ERRORS as error:
            # To pass over a damaged one, such as `units`, would change what the values mean.
            # Where no checksum covers it, a damaged type looks like one that NumPy lacks.
            if name in (*MEANING, "coordinates", "bounds") or not _lacks_numpy_type(error):
                raise
    return attrs
