"""The scratch file that tells the copying tasks the offset and size of every chunk of the output."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import WriteError

ADDRESS = np.dtype([("offset", "<i8"), ("size", "<i8")])
_PER_SEGMENT = 256  # Chunks. A task reads only the segments that hold its own.


def write_addresses(path: Path, table: Array) -> None:
    """`table` has an `offset` and a `size` for each chunk."""
    with ScratchWriter(path) as file:
        for first in range(0, len(table), _PER_SEGMENT):
            file.append(table[first : first + _PER_SEGMENT][["offset", "size"]].astype(ADDRESS).tobytes())


@contextmanager
def _opened(path: Path) -> Iterator[ScratchReader]:
    try:
        with ScratchReader(path) as file:
            yield file
    except DamagedScratchError as error:
        raise WriteError(
            f"The scratch file {path} does not read back; check the disk and merge again."
        ) from error


def read_addresses(path: Path, numbers: Array) -> Array:
    """The `ADDRESS` of each of these chunks."""
    segments, places = np.unique(numbers // _PER_SEGMENT, return_inverse=True)
    with _opened(path) as file:
        table = np.frombuffer(b"".join(map(file.segment, segments.tolist())), ADDRESS)
    found: Array = table[places * _PER_SEGMENT + numbers % _PER_SEGMENT]
    return found


def read_all_addresses(path: Path) -> Array:
    with _opened(path) as file:
        return np.frombuffer(b"".join(file), ADDRESS)
