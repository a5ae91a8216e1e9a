"""Comparisons that are stricter than `==`: types, order, dtypes and the bits of floats all count."""

import datetime as dt
import struct
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist import objects


def exact(value: Any) -> Any:
    """A hashable form that is equal for two values only if they are the same in every respect."""
    cls = type(value)
    if isinstance(value, np.ma.MaskedArray):
        return cls, exact(value.data), exact(value.mask), exact(value.fill_value), value.hardmask
    if isinstance(value, np.ndarray):
        # Records and long doubles have padding, whose bytes mean nothing.
        padded = value.dtype.names or value.dtype.char in "gG"
        items = (
            repr(value.tolist())
            if padded
            else exact(value.tolist())
            if value.dtype.hasobject
            else value.tobytes()
        )
        return cls, value.dtype, value.shape, items
    if isinstance(value, np.generic):
        return cls, repr(value), exact(np.asarray(value))
    if isinstance(value, dict):
        return cls, tuple((exact(key), exact(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return cls, tuple(map(exact, value))
    if isinstance(value, set | frozenset):
        return cls, len(value), frozenset(map(exact, value))
    if isinstance(value, float | complex):
        return cls, struct.pack("dd", value.real, value.imag)
    if isinstance(value, dt.datetime | dt.time):
        return cls, repr(value), value.fold
    return cls, value if isinstance(value, int) else repr(value)


def assert_same(found: Any, expected: Any) -> None:
    assert exact(found) == exact(expected)


def round_trip(value: Any, path: Path, **options: Any) -> Any:
    objects.dump(value, path)
    return objects.load(path, **options)


def snapshot(group: h5py.Group) -> dict[str, Any]:
    """Every name, attribute and value below a group, as plain h5py sees them."""
    found = {".": {name: repr(value) for name, value in group.attrs.items()}}

    def visit(name: str, node: Any) -> None:
        found[name] = {key: repr(value) for key, value in node.attrs.items()}
        if isinstance(node, h5py.Dataset):
            found[name]["data"] = repr((node.shape, node.maxshape, np.asarray(node[()]).tolist()))

    group.visititems(visit)
    return found
