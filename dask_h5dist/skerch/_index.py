"""Stand-ins for the h5py objects of skerch's index file, which go to the parts themselves.

HDF5's virtual datasets give zeros for a lost part, lock out writers, and crash when flags are written.
"""

from collections.abc import Iterator
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np

from dask_h5dist._api.handle import Store
from dask_h5dist._dask.parallel import read_view
from dask_h5dist._inputs.discover import open_source
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.selection import Pick, as_key
from dask_h5dist._model.source import Source
from dask_h5dist._read.reader import piece_flags
from dask_h5dist._read.view import View
from dask_h5dist._store.locate import find_master
from dask_h5dist.errors import ArgumentError, UnknownNameError


class IndexFile:
    """Used like an h5py file, but holds no file open."""

    def __init__(self, path: Path, mode: str) -> None:
        self.filename, self.mode = str(path), mode
        master = find_master(path)
        # No manifest fits the layout of releases up to 0.11, which is read as any virtual dataset is.
        self._is_stacked = master is None
        self._source = open_source(path) if master is None else master.source()

    @cached_property
    def _store(self) -> Store:
        """The store to write to."""
        if self.mode == "r":
            raise ArgumentError(f"{self.filename} was loaded with filemode='r'; use 'r+' to write.")
        if self._is_stacked:
            raise ArgumentError(f"{self.filename} is from skerch 0.11 or older; load a part to write to it.")
        return Store(self.filename)

    def keys(self) -> tuple[str, str]:
        return "data", "flags"

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> "IndexData | IndexFlags":
        if name not in self:
            raise UnknownNameError(f"{self.filename} has no dataset {name!r}; expected 'data' or 'flags'.")
        return IndexData(self, self._source) if name == "data" else IndexFlags(self)

    def flush(self) -> None:
        """Every write is durable when it returns."""

    def close(self) -> None:
        """Nothing is open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class IndexData:
    """Indexed like an h5py dataset. Lost and unwritten rows raise."""

    is_virtual = True

    def __init__(self, file: IndexFile, source: Source) -> None:
        self.file, self._source = file, source
        self.shape, self.dtype = source.shape, source.dtype
        self.ndim, self.size = len(self.shape), prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self[...], dtype)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.file.filename!r}: {self.dtype} {self.shape}>"

    def __getitem__(self, key: Any) -> Any:
        return read_view(View.of(self._source).select(key))[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.file._store[key] = value


class IndexFlags(IndexData):
    """The flags, which read as bytes, as in h5py."""

    def __init__(self, file: IndexFile) -> None:
        if file._is_stacked:
            super().__init__(file, open_source(file.filename, "flags"))
        else:
            super().__init__(file, Source(file._source.shape[:1], np.dtype(object), []))

    def __getitem__(self, key: Any) -> Any:
        if self.file._is_stacked:
            return super().__getitem__(key)
        selection = View.of(self._source).select(key).selection
        rows, flags = Pick.of(selection.indices[0]), np.empty(len(selection.indices[0]), object)
        for piece in self.file._source.touching(rows):
            inside, words = rows.clip(piece.start, piece.stop), piece_flags(piece)
            assert words is not None
            flags[as_key(inside.target)] = np.strings.encode(words[as_key(inside.source)], "utf-8")
        return flags.reshape(selection.shape)[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.file._store.set_flags(View.of(self._source).select(key).selection.indices[0], value)
