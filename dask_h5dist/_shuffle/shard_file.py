"""Writing one shard."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from dask_h5dist._codecs.pipeline import DEFLATE, Filter
from dask_h5dist._hdf5.attrs import write_attrs
from dask_h5dist._hdf5.datasets import create_dataset, write_coded, write_text
from dask_h5dist._hdf5.netcdf import describe_times
from dask_h5dist._hdf5.open import unless_unreadable
from dask_h5dist._hdf5.records import write_record
from dask_h5dist._hdf5.writer import CHECKSUMMED, NewFile
from dask_h5dist._inputs.container import N_EXAMPLES
from dask_h5dist._inputs.hdf5_file import DTYPE_RECORD, ordinary_source, own_datasets
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Blob, Writer, as_write_error
from dask_h5dist._model.dtypes import DType, dtype_to_json, holds_bytes, is_text, stored_dtype
from dask_h5dist._model.values import encode_text
from dask_h5dist._read.verify import check_piece
from dask_h5dist._shuffle.columns import ragged_base
from dask_h5dist._shuffle.gather import Buckets
from dask_h5dist._shuffle.marks import SHARD_RECORD, shard_record
from dask_h5dist._store.metadata import ROOT

GZIP = (Filter(DEFLATE, (1,)),)
_SMALL_CHUNK_BYTES = 16 << 10  # For labels and paths, where a chunk per sample would be mostly overhead.


def _dtype_note(dtype: DType) -> Any:
    """What our reader must be told, where h5py would read another type."""
    changes = not holds_bytes(dtype) if is_text(dtype) else stored_dtype(dtype) != dtype
    return dtype_to_json(dtype) if changes else None


def _write_cells(file: NewFile, buckets: Buckets, number: int, rows: range) -> Any:
    column = buckets.columns[number]
    shape, dtype = (len(rows), *column.shape), column.dtype
    if ragged := ragged_base(dtype) is not None:
        dataset = file.h5.create_dataset(column.name, shape, dtype).id
    else:
        # h5py reads UTF-8 strings as bytes, yet they must be labelled UTF-8 again.
        kind = np.dtype("O") if h5py.check_vlen_dtype(dtype) is str else dtype
        dataset = create_dataset(file.h5, column.name, shape, kind)
    if not all(shape):
        return dataset
    for _, span in buckets.spans(rows):
        values = buckets.values(number, span)
        raw = values if ragged else encode_text(values, dtype, repr(column.name))
        write_text(dataset, raw, span.start - rows.start)
    return dataset


def _write_column(file: NewFile, buckets: Buckets, number: int, rows: range) -> Any:
    column = buckets.columns[number]
    if is_text(column.dtype):
        return _write_cells(file, buckets, number, rows)
    shape, pipeline = (len(rows), *column.shape), column.pipeline or GZIP
    step = 1 if column.form == "chunks" else _SMALL_CHUNK_BYTES // max(1, column.width)
    chunks = (max(1, min(step, len(rows))), *column.shape)
    dataset = create_dataset(file.h5, column.name, shape, column.dtype, chunks, pipeline)
    if all(shape):
        write_coded(file, dataset, shape, chunks, buckets.coded(number, rows, chunks, pipeline))
    return dataset


def _file_checksum(file: Blob | Writer, size: int) -> bytes:
    crc, buffer = 0, memoryview(bytearray(1 << 20))
    for offset in range(0, size, len(buffer)):
        file.read_into(block := buffer[: size - offset], offset)
        crc = isal_zlib.crc32(block, crc)
    return b"%08x" % crc


def _read_through(path: Path) -> None:
    """Raise if any dataset of a file does not decode."""
    for name in own_datasets(path):
        for piece in ordinary_source(path, name).pieces:
            check_piece(piece, "values")


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    staged: Path
    final: Path
    record: Mapping[str, Any]
    attrs: Mapping[str, Mapping[str, Any]]
    existed: bool  # Whether an earlier attempt has left a file for it.

    def is_written(self) -> bool:
        if self.existed:  # Its owner may be about to replace it.
            return self.is_valid()
        # The staged name first, since a peer may be renaming it just now.
        return any(shard_record(path) == self.record for path in (self.staged, self.final))

    @property
    def _checksum_path(self) -> Path:
        """Strings have no checksum within a shard, so one for the whole file lies in the scratch folder."""
        return self.staged.with_suffix(".crc")

    def is_valid(self) -> bool:
        return self._verify(self.staged) or (not storage.exists(self.staged) and self._verify(self.final))

    def _verify(self, path: Path) -> bool:
        if shard_record(path) != self.record:
            return False
        with unless_unreadable():
            if storage.exists(self._checksum_path):
                with storage.open_blob(path) as blob:
                    return storage.read_bytes(self._checksum_path) == _file_checksum(blob, blob.size)
            _read_through(path)
            return True
        return False

    def write(self, buckets: Buckets, rows: range) -> None:
        with storage.put(self.staged) as writer, as_write_error(self.final):
            writer.name = self.final
            self._write_file(writer, buckets, rows)
            disk.write_bytes(self._checksum_path, _file_checksum(writer, writer.size()))

    def _write_file(self, writer: Writer, buckets: Buckets, rows: range) -> None:
        with NewFile(writer, libver=CHECKSUMMED) as file:
            write_attrs(file.h5, {**self.attrs.get(ROOT, {}), N_EXAMPLES: np.int64(len(rows))}, None)
            write_record(file.h5, SHARD_RECORD, self.record)
            for number, column in enumerate(buckets.columns):
                dataset = h5py.Dataset(_write_column(file, buckets, number, rows))
                write_attrs(dataset, self.attrs.get(column.name, {}), None)
                describe_times(dataset, column.dtype)
                if note := _dtype_note(column.dtype):
                    write_record(dataset, DTYPE_RECORD, note)
