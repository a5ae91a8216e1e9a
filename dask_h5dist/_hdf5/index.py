"""The index at the end of each of our files: all that the reader needs, under one checksum.

It lies past the end of the HDF5 data, where HDF5 readers never look. HDF5 cuts it off when it has had the
file open for writing. So a file that still has its index has not been edited, and one without is read through
HDF5.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib

from dask_h5dist._hdf5.open import flush_own_writes, open_from_blob, unless_unreadable
from dask_h5dist._hdf5.records import encode_record, parse_record, read_stamp
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._io import storage
from dask_h5dist._io.base import Blob, Writer
from dask_h5dist._io.cache import parsed
from dask_h5dist._model.dtypes import Array

CHUNK_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u4"), ("mask", "<u4"), ("crc", "<u4")])

_MAGIC = b"H5DINDEX"
_FOOTER = struct.Struct("<QQI8s")  # Bytes of the sections, bytes of the record, CRC-32 of both, magic.
_TAIL_BYTES = 4096  # One read of this size finds most partitions' whole index.
_END_OF_FILE = struct.Struct("<28xQ")  # In HDF5's superblock, of version 2 or 3.
_SUPERBLOCKS = (b"\x89HDF\r\n\x1a\n\2", b"\x89HDF\r\n\x1a\n\3")
_READ_BYTES = 4 << 20


def gaps_between(tables: Sequence[Array], size: int) -> Iterator[tuple[int, int]]:
    """The spans of a file's first `size` bytes that none of these chunks takes."""
    # Chunks do not overlap, so their starts and their ends can be sorted apart, which takes less memory.
    starts = np.concatenate([np.zeros(1, "u8"), *(table["offset"] + table["size"] for table in tables)])
    stops = np.concatenate([*(table["offset"] for table in tables), np.full(1, size, "u8")])
    starts.sort()
    stops.sort()
    return zip(starts[starts < stops].tolist(), stops[starts < stops].tolist(), strict=True)


@dataclass(slots=True, eq=False)
class FileIndex:
    stamp: dict[str, Any] = field(default_factory=dict)
    datasets: dict[str, dict[str, Any]] = field(default_factory=dict)
    sections: dict[str, Any] = field(default_factory=dict)  # Buffers of bytes.
    size: int = 0  # Of the HDF5 data.
    crc: int = 0  # Of all of that but the chunks.
    memo: dict[str, Any] = field(default_factory=dict)  # What readers have made of it.

    def __reduce__(self) -> tuple[Any, ...]:
        """Sections may be views of one buffer, which pickle refuses."""
        sections = {name: bytes(data) for name, data in self.sections.items()}
        return FileIndex, (self.stamp, self.datasets, sections, self.size, self.crc)

    @property
    def nbytes(self) -> int:
        """About how much memory it takes, with what is made of it."""
        return 3 * sum(map(len, self.sections.values())) + 2048 * (1 + len(self.datasets))

    def add_chunked(self, name: str, table: Array, **description: Any) -> None:
        """`table` has a `CHUNK_ENTRY` for every chunk, in C order."""
        self.datasets[name] = description
        self.sections[f"chunks/{name}"] = table.tobytes()

    def chunk_table(self, name: str) -> Array:
        return np.frombuffer(self.sections[f"chunks/{name}"], CHUNK_ENTRY)

    def _between_chunks(self) -> Iterator[tuple[int, int]]:
        tables = [
            np.frombuffer(data, CHUNK_ENTRY) for n, data in self.sections.items() if n.startswith("chunks/")
        ]
        return gaps_between(tables, self.size)

    def checksum(self, file: Blob | Writer) -> int:
        """The CRC-32 of HDF5's own structures: the file up to the index, without the chunks."""
        crc = 0
        if isinstance(file, Blob) and file.is_remote:
            file.fetch(self._between_chunks(), is_data=True)
        for start, stop in self._between_chunks():
            for offset in range(start, stop, _READ_BYTES):
                file.read_into(data := bytearray(min(_READ_BYTES, stop - offset)), offset)
                crc = isal_zlib.crc32(data, crc)
        return crc

    def check(self, blob: Blob) -> None:
        """Raise if HDF5's own part of a file is damaged. We hardly read it, but every other tool does."""
        if self.checksum(blob) != self.crc:
            raise ValueError("the checksum of its HDF5 structures is wrong")

    def append_to(self, writer: Writer) -> None:
        """Put the index after an HDF5 file that has been closed."""
        self.size = writer.size()
        self.crc = self.checksum(writer)
        sizes = {name: len(data) for name, data in self.sections.items()}
        record = encode_record(
            {
                "stamp": self.stamp,
                "size": self.size,
                "crc32": self.crc,
                "datasets": self.datasets,
                "sections": sizes,
            }
        )
        body = b"".join([*self.sections.values(), record])
        footer = _FOOTER.pack(len(body) - len(record), len(record), isal_zlib.crc32(body), _MAGIC)
        writer.write([_MAGIC, body, footer], self.size)


def read_index(blob: Blob, path: str | Path) -> FileIndex | None:
    """The index of a file; None if it has none, or one that is not whole."""
    if flush_own_writes(blob) or blob.size < _FOOTER.size:
        return None
    tail = blob.read(max(0, blob.size - _TAIL_BYTES))
    data_size, record_size, crc, magic = _FOOTER.unpack(tail[-_FOOTER.size :])
    size = data_size + record_size
    start = blob.size - _FOOTER.size - size
    if magic != _MAGIC or start < 0:
        return None
    if size + _FOOTER.size <= len(tail):
        return _parse(tail[-_FOOTER.size - size : -_FOOTER.size], data_size, crc, start, path)
    key = (str(path), blob.size, size, crc)
    index: FileIndex | None = parsed.get(key)
    if index is None and (index := _parse(blob.read(start, size), data_size, crc, start, path)):
        parsed.put(key, index, index.nbytes)
    return index


def _parse(body: bytes, data_size: int, crc: int, start: int, path: str | Path) -> FileIndex | None:
    if isal_zlib.crc32(body) != crc:
        return None
    record = parse_record(body[data_size:], "index", path)
    if record["size"] + len(_MAGIC) != start:  # It is another file's, which this one holds as data.
        return None
    sections, offset, view = {}, 0, memoryview(body)
    for name, size in record["sections"].items():
        sections[name] = view[offset : offset + size]
        offset += size
    return FileIndex(record["stamp"], record["datasets"], sections, record["size"], record["crc32"])


def is_whole(blob: Blob, index: FileIndex) -> bool:
    """Whether the bytes of an index are in the file as they were written."""
    data = blob.read(index.size)
    crc = _FOOTER.unpack(data[-_FOOTER.size :])[2]
    return data.startswith(_MAGIC) and isal_zlib.crc32(data[len(_MAGIC) : -_FOOTER.size]) == crc


def refuse_zeroed_index(blob: Blob, stamp: dict[str, Any]) -> None:
    """For a file without a sound index: raise unless HDF5 has removed it, or it never had one.

    Damage to the index may reach into HDF5's heap of strings, which has no checksum.
    """
    head = blob.read(0, _END_OF_FILE.size)
    if not stamp.get("indexed") or not head.startswith(_SUPERBLOCKS) or flush_own_writes(blob):
        return
    start = blob.read(_END_OF_FILE.unpack(head)[0], len(_MAGIC))
    if start and (_MAGIC.startswith(start) or not any(start)):
        raise ValueError("the index at its end is cut or corrupt")


@fetching
def stamp_of(path: str | Path) -> dict[str, Any]:
    """The stamp of the file at `path`; empty too if it cannot be read, or needs a later release.

    That of a partition is sure to have only its `tag`, `store`, `template` and `rows`.
    """
    with unless_unreadable(), storage.open_blob(path) as blob:
        if index := read_index(blob, path):
            return index.stamp
        with open_from_blob(blob) as file:
            return read_stamp(file, path)
    return {}
