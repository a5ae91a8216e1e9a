"""Shards as Cerebras Model Zoo reads them. They wait in the scratch folder until all are written."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from isal import isal_zlib

from dask_h5dist._codecs.pipeline import DEFLATE, FLETCHER32, SHUFFLE, Filter, Pipeline
from dask_h5dist._hdf5.attrs import write_attrs
from dask_h5dist._hdf5.datasets import create_dataset, write_coded, write_text
from dask_h5dist._hdf5.netcdf import describe_times
from dask_h5dist._hdf5.open import unless_unreadable
from dask_h5dist._hdf5.records import write_record
from dask_h5dist._hdf5.writer import CHECKSUMMED, NewFile
from dask_h5dist._inputs.container import N_EXAMPLES
from dask_h5dist._inputs.folders import UNFINISHED
from dask_h5dist._inputs.hdf5_file import DTYPE_RECORD, ordinary_source, own_datasets
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Blob, Writer, as_write_error
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.chunking import MAX_CHUNK_BYTES
from dask_h5dist._model.dtypes import (
    DType,
    check_dtype,
    dtype_to_json,
    holds_bytes,
    ragged_base,
    stored_dtype,
    varies_in_length,
)
from dask_h5dist._model.source import Source
from dask_h5dist._model.values import encode_text
from dask_h5dist._read.verify import check_piece
from dask_h5dist._shuffle.columns import ShuffleColumn, can_be_chunks, plain_column, row_pipeline
from dask_h5dist._shuffle.gather import Buckets, OutputFile
from dask_h5dist._shuffle.marks import SHARD_NAME, SHARD_RECORD, shard_record
from dask_h5dist._shuffle.outputs import OutputSpec, StartedOutput
from dask_h5dist._store.locate import absolute
from dask_h5dist.errors import ConflictError, ExistsError, UnsupportedError

GZIP = (Filter(DEFLATE, (1,)),)
_SMALL_CHUNK_BYTES = 16 << 10  # For labels and paths, where a chunk per sample would be mostly overhead.


def _dtype_note(dtype: DType) -> Any:
    """What our reader must be told, where h5py would read another type."""
    if ragged_base(dtype) is not None:
        return None
    changes = not holds_bytes(dtype) if varies_in_length(dtype) else stored_dtype(dtype) != dtype
    return dtype_to_json(dtype) if changes else None


def _write_cells(file: NewFile, buckets: Buckets, number: int, rows: range) -> Any:
    column = buckets.columns[number]
    shape, dtype = (len(rows), *column.shape), column.dtype
    # h5py reads UTF-8 strings as bytes, yet they must be labelled UTF-8 again.
    kind = np.dtype("O") if h5py.check_vlen_dtype(dtype) is str else dtype
    dataset = create_dataset(file.h5, column.name, shape, kind)
    if not all(shape):
        return dataset
    for _, span in buckets.spans(rows):
        raw = encode_text(buckets.values(number, span), dtype, repr(column.name))
        write_text(dataset, raw, span.start - rows.start)
    return dataset


def _write_column(file: NewFile, buckets: Buckets, number: int, rows: range) -> Any:
    column = buckets.columns[number]
    if varies_in_length(column.dtype):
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


def _is_standard(pipeline: Pipeline) -> bool:
    """Whether it is gzip, with no filter that some HDF5 lacks."""
    others = (SHUFFLE, FLETCHER32)
    return [step.id for step in pipeline if step.id not in others] == [DEFLATE]


def _shard_name(index: int, count: int) -> str:
    # Model Zoo sorts the names as text, so all have one width.
    return f"data-{index:0{max(5, len(str(count - 1)))}}.h5"


def _staged(work: Path, index: int) -> Path:
    return work / f"{index}.part"


def _shards_in(folder: Path) -> set[str]:
    """The names of the shards in a folder, which must hold nothing else that would be read as one."""
    listed = storage.list_folder(folder) if storage.is_folder(folder) else ()
    names = {name for name in listed if name.endswith(".h5")} - {UNFINISHED}
    if strays := [name for name in names if not SHARD_NAME.fullmatch(name)]:
        raise ExistsError(
            f"{folder / min(strays)} would be read as one of the shards; move it, or choose another folder."
        )
    return names


def _commit(folder: Path, work: Path, token: str, count: int) -> None:
    warning = folder / UNFINISHED
    names = [_shard_name(index, count) for index in range(count)]
    staged = {name: path for n, name in enumerate(names) if storage.exists(path := _staged(work, n))}
    for name in set(names).difference(staged):
        if shard_record(folder / name).get("token") != token:
            raise ConflictError(
                f"The shard {name} was written but is not in {work}. Every worker must see the same "
                "file system, and only one shuffle may write to a folder; run the call again."
            )
    surplus = _shards_in(folder).difference(names)
    if not (staged or surplus or storage.exists(warning)):
        return
    text = f"{token}\nThese shards are incomplete. Run the same shuffle again.\n"
    storage.put_bytes(warning, text.encode())
    with as_write_error(folder):
        for name in surplus:
            storage.delete(folder / name)
        for name, path in staged.items():
            disk.rename(path, folder / name)
        disk.sync(folder)
        storage.delete(warning)
        disk.sync(folder)
    remove_abandoned(folder)


class ShardOutput:
    plain = True

    def __init__(self, out: Any) -> None:
        self.path = self.folder = absolute(out)
        self.scratch = self.folder / ".shuffling"
        blocker = next(path for path in (self.folder, *self.folder.parents) if storage.is_taken(path))
        if not storage.is_folder(blocker):
            raise ExistsError(f"{blocker} is a file, and shards need a folder; choose another path.")

    def owns(self, path: Path) -> bool:
        return path.parent == self.folder

    def column(self, name: str, source: Source) -> ShuffleColumn:
        column = plain_column(name, source)
        check_dtype(column.dtype, repr(name))
        if not can_be_chunks(column):
            return column
        if column.width > MAX_CHUNK_BYTES:
            raise UnsupportedError(f"A row of {name!r} is over 1 GiB, too much for one chunk; use a store.")
        pipeline = row_pipeline(column, source)
        if _is_standard(pipeline):
            return replace(column, form="chunks", pipeline=pipeline)
        is_sample = name == "data" or (column.shape and column.dtype.kind != "S")
        return replace(column, form="chunks", pipeline=GZIP) if is_sample else column

    def check(self, spec: OutputSpec) -> None:
        names = _shards_in(self.folder)
        if spec.overwrite or storage.exists(self.folder / UNFINISHED):
            return
        tokens = {name: shard_record(self.folder / name).get("token") for name in sorted(names)}
        # Beside shards of this job, an unreadable one is ours too, and is made again.
        ours = {spec.token, None} if spec.token in tokens.values() else set()
        expected = {_shard_name(index, spec.schedule.outputs) for index in range(spec.schedule.outputs)}
        others = [name for name, token in tokens.items() if token not in ours or name not in expected]
        if others and not storage.exists(self.folder / UNFINISHED):  # A peer may have started to commit.
            raise ExistsError(
                f"{self.folder / others[0]} is not from a shuffle of these inputs with these arguments; "
                "choose another folder, or replace the shards with overwrite=True."
            )

    def can_join(self, spec: OutputSpec) -> bool:
        return True

    def begin(self, spec: OutputSpec, *, tidy: bool) -> StartedOutput:
        count, work = spec.schedule.outputs, self.scratch / spec.token
        targets: dict[int, OutputFile] = {}
        resumed = False
        for index in range(count):
            staged, final = _staged(work, index), self.folder / _shard_name(index, count)
            record = {"token": spec.token, "index": index}
            existed = storage.exists(staged) or shard_record(final) == record
            targets[index] = Shard(staged, final, record, spec.extras.attrs, existed)
            resumed |= existed
        return StartedOutput(targets, partial(_commit, self.folder, work, spec.token, count), resumed)

    def is_finished(self, spec: OutputSpec) -> bool:
        count = spec.schedule.outputs
        names = [_shard_name(index, count) for index in range(count)]
        return (
            _shards_in(self.folder) == set(names)
            and all(shard_record(self.folder / name).get("token") == spec.token for name in names)
            and not storage.exists(self.folder / UNFINISHED)
        )
