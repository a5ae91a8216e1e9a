"""Values of any HDF5 type as opaque cells, so that no conversion to NumPy's types can change one.

A cell of variable length points to memory that HDF5 allocates in reading, and that h5py has no call to free.
So this is the last resort for such datasets.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dask_h5dist._codecs.buffers import as_bytes
from dask_h5dist._copy.hierarchy import address_of
from dask_h5dist._draft.routes import Region
from dask_h5dist._hdf5.handles import H5PY_ERRORS
from dask_h5dist._hdf5.references import reference_bytes, reference_from
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist.errors import UnsupportedError


def opaque(kind: Any) -> DType:
    return np.dtype(f"V{kind.get_size()}")


def _classes_in(kind: Any) -> set[int]:
    """Those of a type and of all its parts. A string of variable length counts as a sequence."""
    own = kind.get_class()
    if own == h5py.h5t.COMPOUND:
        return {own}.union(*(_classes_in(kind.get_member_type(n)) for n in range(kind.get_nmembers())))
    if own in (h5py.h5t.ARRAY, h5py.h5t.VLEN):
        return {own} | _classes_in(kind.get_super())
    return {h5py.h5t.VLEN if own == h5py.h5t.STRING and kind.is_variable_str() else own}


def has_references(kind: Any) -> bool:
    return h5py.h5t.REFERENCE in _classes_in(kind)


def has_addresses(kind: Any) -> bool:
    """Whether the stored bytes of this type mean something only in their own file."""
    return not _classes_in(kind).isdisjoint((h5py.h5t.REFERENCE, h5py.h5t.VLEN))


def _spaces(dataset: Any, region: Region) -> tuple[Any, Any]:
    space, shape = dataset.get_space(), tuple(map(len, region))
    if region:
        space.select_hyperslab(tuple(cells.start for cells in region), shape)
    return h5py.h5s.create_simple(shape), space


def read_cells(dataset: Any, region: Region) -> Array:
    kind = dataset.get_type()
    cells = np.zeros(tuple(map(len, region)), opaque(kind))
    dataset.read(*_spaces(dataset, region), cells, mtype=kind)
    return cells


class References:
    """Turns references into one file into those to the same objects of its copy."""

    def __init__(self, old: Any, new: Any, places: Mapping[int, tuple[bytes, int]]) -> None:
        """`places` has the path and new address of each object, by its old address."""
        self._old, self._new, self._places = old, new, places
        self.broken: dict[str, None] = {}  # The owners of references that lead nowhere, and are now null.

    def translate(self, cells: Array, kind: Any, owner: str) -> Array:
        """In place."""
        if has_references(kind):
            self._within(as_bytes(cells).reshape(-1, kind.get_size()), kind, owner)
        return cells

    def _within(self, rows: Array, kind: Any, owner: str) -> None:
        """Each of the `rows` has the bytes of one cell."""
        own = kind.get_class()
        if own == h5py.h5t.COMPOUND:
            for number in range(kind.get_nmembers()):
                if has_references(member := kind.get_member_type(number)):
                    start = kind.get_member_offset(number)
                    self._within(rows[:, start : start + member.get_size()], member, owner)
        elif own == h5py.h5t.ARRAY:
            items = rows.copy()
            self._within(items.reshape(-1, kind.get_super().get_size()), kind.get_super(), owner)
            rows[...] = items
        elif own == h5py.h5t.VLEN:
            item = kind.get_super()
            for count, pointer in rows.copy().view(np.uintp).tolist():
                if count:
                    memory = (ctypes.c_uint8 * (count * item.get_size())).from_address(pointer)
                    self._within(np.ctypeslib.as_array(memory).reshape(count, -1), item, owner)
        elif kind == h5py.h5t.STD_REF_OBJ:
            addresses = [self._object(address, owner) for address in rows.copy().view("u8")[:, 0].tolist()]
            rows[...] = np.array(addresses, "u8")[:, None].view("u1")
        elif kind == h5py.h5t.STD_REF_DSETREG:
            for row in rows:
                row[...] = self._region(row.tobytes(), owner) if row.any() else 0
        else:
            raise UnsupportedError(f"{owner} has references of HDF5 1.12's kind, which h5py cannot follow.")

    def _object(self, address: int, owner: str) -> int:
        if address in self._places:
            return self._places[address][1]
        if address:
            self.broken[owner] = None
        return 0

    def _region(self, raw: bytes, owner: str) -> Any:
        reference = reference_from(True, raw)
        try:
            path, _ = self._places[address_of(h5py.h5r.dereference(reference, self._old))]
        except H5PY_ERRORS:
            self.broken[owner] = None
            return 0
        space = h5py.h5r.get_region(reference, self._old)
        made = h5py.h5r.create(self._new, path, h5py.h5r.DATASET_REGION, space)
        return np.frombuffer(reference_bytes(made), "u1")


def copy_cells(old: Any, new: Any, region: Region, references: References, owner: str) -> None:
    kind = old.get_type()
    if kind.get_class() == h5py.h5t.STRING and kind.is_variable_str():
        # As Python's bytes, which are exact but for a null pointer, and are freed.
        cells, kind = np.empty(tuple(map(len, region)), kind.dtype), None
        old.read(*_spaces(old, region), cells)
    else:
        cells = references.translate(read_cells(old, region), kind, owner)
    new.write(*_spaces(new, region), cells, mtype=kind)
