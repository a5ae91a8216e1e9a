"""Planning a merge: measure every chunk, then lay the output out without its data."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._codecs.encode import chunk_origins
from dask_h5dist._codecs.pipeline import pipeline_for
from dask_h5dist._hdf5.datasets import create_dataset, text_crcs, write_text, write_text_crcs
from dask_h5dist._hdf5.flags import create_flags, write_flags
from dask_h5dist._hdf5.netcdf import name_dimensions
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.scratch import ScratchWriter
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._merge.addresses import read_addresses, write_addresses
from dask_h5dist._merge.job import MergeJob, Part, conflict_with_writer, fingerprint
from dask_h5dist._merge.shares import chunks_of, reencode
from dask_h5dist._merge.write_block import FINGERPRINT_FILE, block_writes, initial_fingerprint
from dask_h5dist._model.dtypes import Array, is_text
from dask_h5dist._model.manifest import Merged, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.tree import tree_of
from dask_h5dist._model.values import UNWRITTEN, encode_text
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.reader import piece_flags, read_rows
from dask_h5dist._read.verify import check_piece, count_flags
from dask_h5dist._store.external_edits import copy_additions
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import write_manifest
from dask_h5dist._store.metadata import metadata_of, snapshot_of, write_snapshot
from dask_h5dist.errors import FlagError, H5DistError, UnwrittenError, WriteError


@dataclass(frozen=True, slots=True, eq=False)
class PartSurvey:
    chunks: dict[str, Array]  # By variable: size and filter mask of each of the part's chunks.
    flag: str | None  # Of all its rows, if they have the same.


def is_planned(job: MergeJob) -> bool:
    return storage.exists(job.laid_out) or job.published


def begin(job: MergeJob) -> str | None:
    """Make the work folder; return the fingerprint of the partitions before anything reads them.

    Like `survey`, it returns None if the output has been laid out already.
    """
    if is_planned(job):
        return None
    # A step that is run again must not forget what the first run saw.
    if (initial := initial_fingerprint(job.work)) is None:
        master = open_master(job.master)
        if master.manifest.revision != job.revision:
            raise conflict_with_writer(job)
        disk.make_folder(job.work)
        initial, draft = fingerprint(master), temporary_name(job.work / FINGERPRINT_FILE)
        with as_write_error(job.out):
            disk.write_bytes(draft, initial.encode())
            disk.rename(draft, job.work / FINGERPRINT_FILE)
    return initial


def check_flags(path: str | Path, start: int, flags: Array, required: str | None) -> dict[str, int]:
    """Refuse rows that may not be merged; return the number of rows by flag."""
    counts = count_flags(flags)
    where = f"{path} (rows {start}:{start + len(flags)})"
    if UNWRITTEN in counts:
        raise UnwrittenError(
            f"{where}: row {start + int(np.argmax(flags == UNWRITTEN))} is unwritten. Finish the job, "
            "for example with store(..., mode='resume'), and merge again."
        )
    if required is not None and set(counts) - {required}:
        row = int(np.argmax(flags != required))
        raise FlagError(
            f"{where}: row {start + row} has the flag {str(flags[row])!r}; expected {required!r}."
        )
    return counts


def survey(job: MergeJob, part: Part, _resumed_job: object) -> PartSurvey | None:
    """Check a partition's flags and measure its chunks, encoding those that cannot be copied."""
    if is_planned(job):
        return None
    chunks, counts, chunked = {}, {}, job.chunked()
    draft = temporary_name(job.spill(part.index))
    with as_write_error(job.out), ExitStack() as stack:
        spill = None
        for piece in part.pieces:
            name = piece.spec.dataset
            with open_piece(piece) as opened:
                if piece is part.pieces[0]:
                    length = piece.stop - piece.start
                    if opened is None or opened.contents.flags is None:
                        flags = np.full(length, UNWRITTEN)
                    else:
                        flags = opened.contents.flags[piece.offset : piece.offset + length]
                    counts = check_flags(piece.path, piece.start, flags, job.require_flag)
                if name not in chunked or opened is None:
                    continue
                own = chunks_of(job, opened)
            if job.deletes and own.copied:
                check_piece(piece, "checksums")  # Damage must show while all partitions are still there.
            measured = np.column_stack((own.copied.sizes, own.copied.masks)).tolist()
            for chunk in reencode(job, part, name, own.reencoded):
                size = job.padding.planned_size(chunk.size) if job.padding else chunk.size
                measured.append((size, chunk.mask))
                if job.spills:
                    spill = spill or stack.enter_context(ScratchWriter(draft))
                    spill.append(*chunk.parts)
            chunks[name] = np.array(measured, np.int64).reshape(-1, 2)
        if spill:
            stack.close()
            if job.deletes:  # Such a merge is resumed, not begun again.
                disk.sync(draft)
            disk.rename(draft, job.spill(part.index))
    return PartSurvey(chunks, next(iter(counts)) if len(counts) == 1 else None)


def _write_strings(file: NewFile, dataset: Any, master: Master, name: str) -> None:
    """Strings live in the file's heap, not in chunks, so they cannot be copied later."""
    source, crcs = master.source(name), []
    for piece in source.pieces:
        values = read_rows(source, range(piece.start, piece.stop))
        raw = encode_text(values, source.dtype, repr(name))
        write_text(dataset, raw, piece.start)
        crcs.append(text_crcs(raw))
    write_text_crcs(file, name, np.concatenate(crcs))


def _write_flags(file: NewFile, job: MergeJob, master: Master, surveys: Sequence[PartSurvey]) -> None:
    words = {entry.flag for entry in surveys}
    uniform = words.pop() if len(words) == 1 else None
    dataset = create_flags(file.h5, job.schema.flags, job.rows, uniform)
    if uniform is None:
        for piece in master.pieces(job.schema.first):
            if (flags := piece_flags(piece)) is not None:
                write_flags(dataset, flags, piece.start)


def _write_skeleton(
    path: Path, job: MergeJob, master: Master, initial: str, surveys: Sequence[PartSurvey]
) -> Array:
    """Write all of the output but its chunks, and return the offset and size that each of those will have."""
    schema, table, chunked = job.schema, [], job.chunked()
    with LocalWriter(path, job.out) as writer, NewFile(writer) as file:
        for name, variable in schema.variables.items():
            shape, dtype = (job.rows, *variable.shape), variable.dtype
            pipeline = pipeline_for(schema.compression, dtype.itemsize)
            fill = None if is_text(dtype) else variable.fillvalue
            dataset = create_dataset(file.h5, name, shape, dtype, variable.chunks, pipeline, fill)
            if name in chunked:
                measured = np.concatenate([entry.chunks[name] for entry in surveys]).tolist()
                for origin, (size, mask) in zip(chunk_origins(shape, variable.chunks), measured, strict=True):
                    table.append((file.reserve(dataset, origin, size, mask), size))
            elif all(shape):
                _write_strings(file, dataset, master, name)
        _write_flags(file, job, master, surveys)
        write_snapshot(file, snapshot_of(master))
        name_dimensions(file.h5, tree_of(master.manifest))
        copy_additions(master, file.h5, master.manifest)
        source, earlier = os.path.relpath(job.master, job.out.parent), master.manifest.merged
        if earlier and job.in_place:
            source = earlier["source"]  # Changing its codec does not make a file the owner of partitions.
        merged = Merged(job=job.id, source=source, fingerprint=initial)
        store = new_id() if master.manifest.is_skerch else master.manifest.store
        groups = {"": replace(master.group, schema=schema)}
        manifest = replace(master.manifest, store=store, groups=groups, sealed=True, retired=None)
        lineage = store if master.manifest.is_skerch else manifest.lineage
        write_manifest(
            file, manifest.revised(merging=None, merged=merged, history=[], version_tags={}, lineage=lineage)
        )
        file.index.stamp = {}
    return np.array(table, np.int64).reshape(-1, 2)


def _indexed_addresses(path: Path, job: MergeJob) -> Array:
    """Read back all but the chunks, and return where HDF5 will look for those."""
    output, chunked = open_master(path), job.chunked()
    metadata_of(output)
    addresses = [np.empty((0, 2), np.int64)]
    if not output.partitions:
        return addresses[0]
    for name in job.schema.variables:
        whole = output.pieces(name, range(1))[0]._replace(stop=job.rows)
        if name not in chunked:
            check_piece(whole, "values")
            continue
        with open_piece(whole) as opened:
            assert opened is not None
            addresses.append(np.column_stack((opened.layout.table.offsets, opened.layout.table.sizes)))
    return np.concatenate(addresses)


def _check_skeleton(path: Path, job: MergeJob, table: Array) -> None:
    if not np.array_equal(_indexed_addresses(path, job), table):
        raise WriteError(f"The layout of {job.out} does not read back; check the disk and merge again.")


def _check_resumed(job: MergeJob) -> None:
    """The work folder has waited since the last call, so check it before more partitions are deleted."""
    try:
        try:
            table = read_addresses(job.addresses, 0, job.chunk_count)
        except (FileNotFoundError, WriteError):
            # It is damaged, or release 0.1 began the merge. The output's index has the addresses too.
            table, draft = _indexed_addresses(job.file, job), temporary_name(job.addresses)
            with as_write_error(job.addresses):
                write_addresses(draft, table)
                disk.rename(draft, job.addresses)
        else:
            _check_skeleton(job.file, job, table)
    except H5DistError:
        if not job.published:  # Otherwise another run of the same merge has finished it.
            raise


def lay_out(job: MergeJob, initial: str | None, surveys: Sequence[PartSurvey | None]) -> None:
    """Put the skeleton and its addresses in place. A merge that deletes then blocks writes to the store."""
    if job.published:
        return
    master = open_master(job.master)
    if not storage.exists(job.laid_out):
        measured = [entry for entry in surveys if entry]
        if master.manifest.revision != job.revision or initial is None or len(measured) < len(surveys):
            raise conflict_with_writer(job)
        draft = temporary_name(job.laid_out)
        try:
            with as_write_error(job.out):
                disk.make_scratch_folder(draft)
            table = _write_skeleton(draft / job.file.name, job, master, initial, measured)
            if job.deletes:
                _check_skeleton(draft / job.file.name, job, table)
            with as_write_error(job.out):
                write_addresses(draft / job.addresses.name, table)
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
    elif job.resumed:
        _check_resumed(job)
    if job.deletes:
        block_writes(job, master)
