"""The scratch file that tells the copying tasks the offset and size of every chunk of the output."""

from pathlib import Path

import numpy as np

from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import WriteError

_PER_SEGMENT = 256  # Chunks. A task reads only the segments that hold its own.


def write_addresses(path: Path, addresses: Array) -> None:
    with ScratchWriter(path) as file:
        for first in range(0, len(addresses), _PER_SEGMENT):
            file.append(addresses[first : first + _PER_SEGMENT].astype("<i8").tobytes())


def read_addresses(path: Path, first: int, count: int) -> Array:
    """Offset and size of `count` chunks, from number `first` on."""
    try:
        with ScratchReader(path) as file:
            segments = file.read(range(first // _PER_SEGMENT, -(-(first + count) // _PER_SEGMENT)))
    except DamagedScratchError as error:
        raise WriteError(
            f"The scratch file {path} does not read back; check the disk and merge again."
        ) from error
    return np.frombuffer(b"".join(segments), "<i8").reshape(-1, 2)[first % _PER_SEGMENT :][:count]
