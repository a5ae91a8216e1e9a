"""Noticing that a file was rewritten, so that its rows never get the train IDs of the old one."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from dask_h5dist._hdf5.open import flush_own_writes
from dask_h5dist._io import storage
from dask_h5dist._io.base import Version
from dask_h5dist._model.dtypes import Array
from dask_h5dist._read.view import View
from dask_h5dist.errors import DamagedError
from dask_h5dist.xfel._files import SourceIndex, read_index_at


def settled_version(path: Path) -> Version:
    """A version by which to keep what has been read. It is new at each call if a change might not show.

    That is so while this process writes the file, and within a tick of the file's clock after a change.
    """
    with suppress(OSError):
        version = storage.lasting_version(path)
        with storage.open_blob(path) as blob:
            if not flush_own_writes(blob) and version is not None and blob.cache_key is not None:
                return version
    return os.urandom(8)


def _digest(index: SourceIndex) -> bytes:
    return hashlib.sha256(index.train_ids.tobytes() + index.first.tobytes() + index.count.tobytes()).digest()


class Stamp(NamedTuple):
    """The version of a file and a digest of one of its indexes, small enough to go with every task."""

    path: Path
    version: Version
    name: str
    length: int
    digest: bytes

    @classmethod
    def of(cls, path: Path, version: Version, index: SourceIndex) -> Self:
        return cls(path, version, index.name, len(index.train_ids), _digest(index))

    def check(self) -> None:
        if settled_version(self.path) == self.version:
            return
        if _digest(read_index_at(self.path, self.name, self.length)) != self.digest:
            raise DamagedError(f"The index of {self.path}, {self.name}, has changed. Open the run again.")


@dataclass(frozen=True, slots=True, eq=False)
class StampedView(View):
    """A view that is read later. `stamps` has, for the path of each piece, the index that lists its rows."""

    stamps: Mapping[str, Stamp] = field(default_factory=dict)

    def narrowed(self) -> Self:
        view = View.narrowed(self)
        return replace(view, stamps={piece.path: self.stamps[piece.path] for piece in view.source.pieces})

    def read(self, out: Array | None = None, threads: int = 1) -> Array:
        values = View.read(self, out, threads)
        for stamp in set(self.stamps.values()):
            stamp.check()
        return values
