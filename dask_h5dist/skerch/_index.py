"""Stand-ins for the h5py objects of skerch's index file, which go to the parts themselves.

HDF5's virtual datasets give zeros for a lost part, lock out writers, and crash when flags are written.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from math import prod
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self

import numpy as np

from dask_h5dist._api.handle import Store
from dask_h5dist._dask.parallel import read_view
from dask_h5dist._inputs.joined import open_source
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.dtypes import Array, DType
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Pick, as_key
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._objects.attributes import decode_attrs
from dask_h5dist._read.flags import row_flags
from dask_h5dist._read.view import View
from dask_h5dist._store.locate import MasterCache, find_master
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist.errors import ArgumentError, FormatError, UnknownNameError


class IndexFile:
    """Used like an h5py file, but holds no file open."""

    def __init__(self, path: Path, mode: str) -> None:
        self.filename, self.mode = str(path), mode
        master = find_master(path)
        # No manifest fits the layout of releases up to 0.11, which is read as any virtual dataset is.
        self._is_stacked = master is None
        self._origin = open_source(path) if master is None else MasterCache(master)
        self._known: tuple[Master, Source] | None = None
        self._data()  # What does not fit is refused now.

    def _data(self) -> Source:
        """That of the newest version, so that a write shows at once, as it does in h5py."""
        if isinstance(self._origin, Source):
            return self._origin
        master = self._origin.current()
        if self._known is None or self._known[0] is not master:
            name = master.variable_name(None)
            if name not in master.schema.variables or master.variable(name).axis:
                raise FormatError(
                    f"{name!r} in {self.filename} does not have its rows on axis 0, as skerch's layout does; "
                    "dask_h5dist.load reads it."
                )
            self._known = master, master.source(name)
        return self._known[1]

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

    def values(self) -> list["IndexData"]:
        return [self[name] for name in self]

    def items(self) -> list[tuple[str, "IndexData"]]:
        return [(name, self[name]) for name in self]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    @property
    def attrs(self) -> Mapping[str, Any]:
        """Read-only; `Store.update_attrs` changes them."""
        if isinstance(self._origin, Source):
            return MappingProxyType({})
        return MappingProxyType(decode_attrs(read_all_attrs(self._origin.current())[ROOT]))

    def __len__(self) -> int:
        return len(self.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, name: str) -> "IndexData | IndexFlags":
        if name not in self:
            raise UnknownNameError(f"{self.filename} has no dataset {name!r}; expected 'data' or 'flags'.")
        return IndexData(self) if name == "data" else IndexFlags(self)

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

    def __init__(self, file: IndexFile) -> None:
        self.file = file
        source = self._source
        self.shape, self.dtype = source.shape, source.dtype
        self.ndim, self.size = len(self.shape), prod(self.shape)

    @property
    def _source(self) -> Source:
        return self.file._data()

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

    @property
    def _source(self) -> Source:
        if self.file._is_stacked:
            return open_source(self.file.filename, "flags")
        return Source(self.file._data().shape[:1], np.dtype(object), [])

    def __getitem__(self, key: Any) -> Any:
        if self.file._is_stacked:
            return super().__getitem__(key)
        selection = View.of(self._source).select(key).selection
        rows, flags = Pick.of(selection.indices[0]), np.empty(len(selection.indices[0]), object)
        slabs = defaultdict[range, list[Piece]](list)  # A row of a grid lies in several partitions.
        for piece in self.file._data().touching(rows):
            slabs[piece.rows].append(piece)
        for slab, pieces in slabs.items():
            inside, words = rows.clip(slab.start, slab.stop), row_flags(pieces, slab)
            flags[as_key(inside.target)] = np.strings.encode(words[as_key(inside.source)], "utf-8")
        return flags.reshape(selection.shape)[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.file._store.set_flags(View.of(self._source).select(key).selection.indices[0], value)
