"""Laying the output out: all of it is written but the chunks of the partitions, which get their places."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._hdf5.index import CHUNK_ENTRY, FileIndex
from dask_h5dist._hdf5.open import open_self_contained, translate_damage
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._merge.addresses import ADDRESS, read_all_addresses, write_addresses
from dask_h5dist._merge.index import checked_index, layout_error, write_spare_index
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, source_of
from dask_h5dist._merge.output import output_of
from dask_h5dist._merge.parts import ChunkedDataset, chunk_count, chunked_datasets, partitioned
from dask_h5dist._merge.skeleton import origins_of, write_head
from dask_h5dist._merge.survey import PartSurvey
from dask_h5dist._merge.verify import check_metadata
from dask_h5dist._merge.write_block import block_writes
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._read.verify import check_piece
from dask_h5dist._store.locate import open_master
from dask_h5dist.errors import H5DistError, WriteError


def _write_skeleton(
    path: Path, job: MergeJob, master: Master, initial: str, surveys: Sequence[PartSurvey]
) -> FileIndex:
    """Write all of the output but its chunks, and beside it their addresses."""
    with LocalWriter(path, job.out) as writer:
        head = write_head(writer, job, master, initial, [(s.group, s.flags) for s in surveys if s.flags])
        table = np.zeros(len(head.placeholders), CHUNK_ENTRY)
        for chunks, _, _ in surveys:
            table["size"][chunks["number"]], table["mask"][chunks["number"]] = chunks["size"], chunks["mask"]
        table["offset"] = writer.size() + table["size"].cumsum(dtype=np.uint64) - table["size"]
        end = writer.size() + int(table["size"].sum(dtype=np.uint64))
        head.place_chunks(writer, table, end)
        with as_write_error(job.out):
            writer.truncate(end)
            head.index.append_to(writer)
            write_addresses(path.with_name(job.addresses.name), table)
    return head.index


def _list_addresses(node: Any, dataset: ChunkedDataset, table: Array) -> None:
    """Fill a dataset's table from HDF5's own, which is a B-tree and so lists the chunks in C order."""
    expected = enumerate(origin for origins in origins_of(dataset) for origin in origins)

    def enter(chunk: Any) -> None:
        number, origin = next(expected, (0, None))
        if chunk.chunk_offset == origin:
            table[number] = (chunk.byte_offset, chunk.size)

    node.id.chunk_iter(enter)


def _listed_addresses(path: Path, job: MergeJob, datasets: Mapping[str, ChunkedDataset]) -> Array:
    """Read back all but the chunks, and return where HDF5 will look for those."""
    output, table = open_master(path), np.zeros(chunk_count(datasets), ADDRESS)
    check_metadata(path)
    for group, name in partitioned(output):
        if group.full_name(name) not in datasets:
            for piece in group.pieces(name):
                check_piece(piece, "values")
    with translate_damage(lambda error: f"{path} is damaged: {error}."), open_self_contained(path) as file:
        for name, dataset in datasets.items():
            _list_addresses(file[name], dataset, table[dataset.numbers])
    if not table["size"].all():
        raise layout_error(job)
    return table


def _check_skeleton(path: Path, job: MergeJob, datasets: Mapping[str, ChunkedDataset]) -> None:
    addresses = read_all_addresses(path.with_name(job.addresses.name))
    if not np.array_equal(_listed_addresses(path, job, datasets), addresses):
        raise layout_error(job)


def _check_resumed(job: MergeJob, datasets: Mapping[str, ChunkedDataset]) -> None:
    """The work folder has waited since the last call, so check it before more partitions are deleted."""
    try:
        index = checked_index(job)
        try:
            read_all_addresses(job.addresses)
        except (FileNotFoundError, WriteError):
            # It is damaged, or release 0.1 began the merge. The output has the addresses too.
            if index is None:
                table = _listed_addresses(job.file, job, datasets)
            else:
                table = np.concatenate([np.empty(0, CHUNK_ENTRY), *map(index.chunk_table, datasets)])
            with as_write_error(job.addresses):
                write_addresses(draft := temporary_name(job.addresses), table)
                disk.rename(draft, job.addresses)
        else:
            if index is None:  # Otherwise its checksum has shown the skeleton to be as it was checked.
                _check_skeleton(job.file, job, datasets)
    except H5DistError:
        if not job.published:  # Otherwise another run of the same merge has finished it.
            raise


def _put_in_place(job: MergeJob, master: Master, initial: str, surveys: Sequence[PartSurvey]) -> None:
    draft = temporary_name(job.laid_out)
    try:
        with as_write_error(job.out):
            disk.make_scratch_folder(draft)
        index = _write_skeleton(draft / job.file.name, job, master, initial, surveys)
        with as_write_error(job.out):
            write_spare_index(draft / job.spare_index.name, index)
        del index  # It is as large as what the check holds.
        if job.deletes:
            _check_skeleton(draft / job.file.name, job, chunked_datasets(output_of(master, job)))
        with as_write_error(job.out):
            if job.deletes:  # No other merge is resumed.
                disk.sync(draft / job.spare_index.name)
            for path in (draft / job.file.name, draft / job.addresses.name, draft):
                disk.sync(path)
            try:
                disk.rename(draft, job.laid_out)
            except OSError:
                if not storage.exists(job.laid_out):  # Or another run of this step was quicker.
                    raise
            disk.sync(job.work)
    finally:
        disk.remove(draft)


def lay_out(job: MergeJob, initial: str | None, surveys: Sequence[PartSurvey | None]) -> None:
    """Put the skeleton and its addresses in place. A merge that deletes then blocks writes to the store."""
    if job.published:
        return
    master = source_of(job)
    if not storage.exists(job.laid_out):
        measured = [entry for entry in surveys if entry]
        if job.resumed or initial is None or len(measured) < len(surveys):
            raise conflict_with_writer(job)
        try:
            _put_in_place(job, master, initial, measured)
        except (OSError, H5DistError):
            if job.published:  # Another run of the same merge has finished it, and removed the work folder.
                return
            raise
    elif job.resumed:
        _check_resumed(job, chunked_datasets(output_of(master, job)))
    if job.deletes:
        block_writes(job)
