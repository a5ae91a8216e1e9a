"""Reading variable-length values without HDF5, which can hang or take gigabytes on a damaged heap."""

import struct

import numpy as np

from dask_h5dist._io.base import Blob
from dask_h5dist._model.dtypes import Array

_REFERENCE = np.dtype([("size", "<u4"), ("collection", "<u8"), ("object", "<u4")])
_COLLECTION = struct.Struct("<5s3xQ")  # Signature with version, and size.
_OBJECT = struct.Struct("<H6xQ")  # Number and size.
_USUAL_BYTES = 64 << 10  # HDF5 makes a larger collection only for a longer string.


def _objects(blob: Blob, address: int, last: int) -> dict[int, bytes]:
    """The objects of a collection in the global heap, by number, as far as number `last`."""
    blob.read_into(head := bytearray(_COLLECTION.size), min(address, blob.size))
    signature, size = _COLLECTION.unpack(head)
    if signature != b"GCOL\1" or address + size > blob.size:
        raise ValueError("its heap of strings is corrupt")
    data, objects, position = blob.read(address, size), {}, _COLLECTION.size
    while position + _OBJECT.size <= size and last not in objects:
        number, length = _OBJECT.unpack_from(data, position)
        position += _OBJECT.size
        if not number:  # The free space.
            break
        objects[number] = data[position : position + length]
        position += (length + 7) // 8 * 8
    return objects


def read_strings(blob: Blob, offset: int, rows: Array, width: int) -> list[bytes]:
    """The cells in some rows, which ascend, of a contiguous dataset at `offset` with `width` cells a row.

    The caller checks their CRC.
    """
    first = int(rows[0])
    references = np.empty((int(rows[-1]) + 1 - first, width), _REFERENCE)
    blob.read_into(references.reshape(-1).view(np.uint8), offset + first * width * _REFERENCE.itemsize)
    references = references[rows - first].reshape(-1)
    used = references[references["size"] > 0]
    addresses, which = np.unique(used["collection"], return_inverse=True)
    blob.fetch(((address, address + _USUAL_BYTES) for address in addresses.tolist()), is_data=True)
    last = np.zeros(len(addresses), np.uint32)
    np.maximum.at(last, which, used["object"])
    heap = {a: _objects(blob, a, n) for a, n in zip(addresses.tolist(), last.tolist(), strict=True)}
    try:
        return [heap[address][number] if size else b"" for size, address, number in references.tolist()]
    except KeyError:
        raise ValueError("its heap lacks a string") from None
