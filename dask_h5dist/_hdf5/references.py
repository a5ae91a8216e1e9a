"""Pickling of HDF5 object and region references, so that blocks of them can pass between processes.

A reference is an address within its file. h5py shows those bytes only to HDF5, so they go through an
attribute of a file in memory.
"""

import copyreg
import io
from typing import Any

import h5py
import numpy as np

_TYPES = {
    h5py.Reference: (h5py.ref_dtype, h5py.h5t.STD_REF_OBJ),
    h5py.RegionReference: (h5py.regionref_dtype, h5py.h5t.STD_REF_DSETREG),
}


def reference_bytes(reference: Any) -> bytes:
    dtype, stored = _TYPES[type(reference)]
    raw = np.zeros((), f"V{stored.get_size()}")
    with h5py.File(io.BytesIO(), "w") as file:
        file.attrs.create("reference", reference, dtype=dtype)
        file.attrs.get_id("reference").read(raw, mtype=stored)
    return raw.tobytes()


def _reduce(reference: Any) -> tuple[Any, ...]:
    return _restore, (isinstance(reference, h5py.RegionReference), reference_bytes(reference))


def _restore(is_region: bool, raw: bytes) -> Any:
    allow_pickling_references()  # This process may have to pass it on.
    return reference_from(is_region, raw)


def reference_from(is_region: bool, raw: bytes) -> Any:
    stored = _TYPES[h5py.RegionReference if is_region else h5py.Reference][1]
    with h5py.File(io.BytesIO(), "w") as file:
        attribute = h5py.h5a.create(file.id, b"reference", stored, h5py.h5s.create(h5py.h5s.SCALAR))
        attribute.write(np.frombuffer(raw, f"V{len(raw)}").reshape(()), mtype=stored)
        return file.attrs["reference"]


def allow_pickling_references() -> None:
    for cls in _TYPES:
        copyreg.pickle(cls, _reduce)
