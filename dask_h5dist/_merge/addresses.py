"""The scratch file that tells the copying tasks the offset and size of every chunk of the output.

Each task reads only its own entries, so each entry has its own checksum.
"""

from pathlib import Path

import numpy as np

from dask_h5dist._io import storage
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import WriteError

_ENTRY_BYTES = 24  # Offset, size and checksum, as int64.


def _checksums(addresses: Array, first: int) -> Array:
    # The factors are odd, so any change to one field changes the sum modulo 2**64.
    numbers = np.arange(first + 1, first + 1 + len(addresses))
    sums: Array = addresses[:, 0] * 0x2545F4914F6CDD1D + addresses[:, 1] * 0x5851F42D4C957F2D + numbers
    return sums


def encode_addresses(addresses: Array) -> bytes:
    return np.column_stack([addresses, _checksums(addresses, 0)]).astype("<i8").tobytes()


def read_addresses(path: Path, first: int, count: int) -> Array:
    """Offset and size of `count` chunks, from number `first` on."""
    with storage.open_blob(path) as blob:
        raw = blob.read(_ENTRY_BYTES * first, _ENTRY_BYTES * count)
    entries = np.frombuffer(raw, "<i8", len(raw) // _ENTRY_BYTES * 3).reshape(-1, 3)
    if len(entries) != count or (entries[:, 2] != _checksums(entries, first)).any():
        raise WriteError(f"The scratch file {path} does not read back; check the disk and merge again.")
    return entries[:, :2]
