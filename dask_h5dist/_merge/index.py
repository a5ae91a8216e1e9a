"""The merged file's index. The layout writes it without the chunks' CRCs, which only the copying yields.

The last step writes it again in place. A spare copy in the work folder survives a crash in that write.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from dask_h5dist._codecs.buffers import scratch
from dask_h5dist._codecs.encode import Coded
from dask_h5dist._hdf5.index import FileIndex, read_index
from dask_h5dist._hdf5.records import encode_record, parse_record
from dask_h5dist._io import storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.scratch import DamagedScratchError, ScratchReader, ScratchWriter
from dask_h5dist._merge.job import MergeJob, conflict_with_writer
from dask_h5dist._merge.parts import ChunkedDataset, chunk_count
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import WriteError

COPIED = np.dtype([("number", "<i8"), ("crc", "<u4")])  # What a task reports of each chunk that it wrote.


def write_spare_index(path: Path, index: FileIndex) -> None:
    fields = {"stamp": index.stamp, "datasets": index.datasets, "size": index.size, "crc": index.crc}
    with ScratchWriter(path) as file:
        file.append(encode_record({**fields, "sections": list(index.sections)}))
        for section in index.sections.values():
            file.append(section)


def _spare_index(path: Path) -> FileIndex | None:
    with suppress(FileNotFoundError, DamagedScratchError), ScratchReader(path) as file:
        record, *sections = file
        fields = parse_record(bytes(record), "index", path)
        return FileIndex(**{**fields, "sections": dict(zip(fields["sections"], sections, strict=True))})
    return None


def checked_index(job: MergeJob) -> FileIndex | None:
    """The output's index, once HDF5's structures have been checked against it. Format 1 has none."""
    with as_write_error(job.out), storage.open_blob(job.file) as blob:
        index = read_index(blob, job.file) or _spare_index(job.spare_index)
        is_sound = index is None or (blob.size >= index.size and index.checksum(blob) == index.crc)
    if not is_sound:
        raise layout_error(job)
    return index


def layout_error(job: MergeJob) -> WriteError:
    return WriteError(f"The layout of {job.out} does not read back; check the disk and merge again.")


class _IndexWriter(LocalWriter):
    """Shows the file as ending before its index, so that another of the same size is written over it."""

    def __init__(self, job: MergeJob, index: FileIndex) -> None:
        super().__init__(job.file, job.out, existing=True)
        self._hdf5_size = index.size

    def size(self) -> int:
        return self._hdf5_size


def _stored_crc(writer: LocalWriter, entry: Array) -> int:
    writer.read_into(data := scratch("stored", int(entry["size"])), int(entry["offset"]))
    return Coded([data]).crc


def complete_index(job: MergeJob, datasets: Mapping[str, ChunkedDataset], copied: Iterable[Array]) -> None:
    """Enter the CRCs. A range that nobody filled could read as zeros, so each chunk must be accounted for."""
    crcs, is_known = (np.zeros(chunk_count(datasets), dtype) for dtype in (np.uint32, bool))
    for report in copied:
        crcs[report["number"]], is_known[report["number"]] = report["crc"], True
    # In a merge that deletes the markers account for them, even if a crash has spoilt the CRCs that they
    # hold.
    if not (job.deletes or is_known.all()):
        raise conflict_with_writer(job)
    if (laid_out := checked_index(job)) is None:
        return
    index = replace(laid_out, datasets=dict(laid_out.datasets), sections=dict(laid_out.sections), memo={})
    with as_write_error(job.out), _IndexWriter(job, index) as writer:
        for name, dataset in datasets.items():
            table = index.chunk_table(name).copy()
            table["crc"] = crcs[dataset.numbers]
            for number in np.flatnonzero(~is_known[dataset.numbers]):
                table["crc"][number] = _stored_crc(writer, table[number])
            index.add_chunked(name, table, **index.datasets[name])
        index.append_to(writer)
