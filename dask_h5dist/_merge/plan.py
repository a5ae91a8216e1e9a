"""Laying the output out: all of it is written but the chunks of the partitions, which get their places."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._codecs.pipeline import pipeline_for
from dask_h5dist._hdf5.attrs import ordered_group
from dask_h5dist._hdf5.datasets import (
    create_dataset,
    index_chunked,
    index_strings,
    is_chunked,
    text_crcs,
    write_array,
    write_text,
    write_text_crcs,
)
from dask_h5dist._hdf5.flags import FlagRuns
from dask_h5dist._hdf5.handles import h5py_lock
from dask_h5dist._hdf5.index import CHUNK_ENTRY, FileIndex
from dask_h5dist._hdf5.netcdf import name_dimensions
from dask_h5dist._hdf5.open import open_self_contained, translate_damage
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._merge.addresses import ADDRESS, read_all_addresses, write_addresses
from dask_h5dist._merge.flags import PlacedRuns, check_flags, combined, write_runs
from dask_h5dist._merge.index import checked_index, layout_error, write_spare_index
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, source_of
from dask_h5dist._merge.output import output_of, with_time_units
from dask_h5dist._merge.parts import ChunkedDataset, chunk_count, chunked_datasets, partitioned
from dask_h5dist._merge.survey import PartSurvey
from dask_h5dist._merge.verify import check_metadata
from dask_h5dist._merge.write_block import block_writes
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.dtypes import Array, is_text
from dask_h5dist._model.manifest import Manifest, Merged, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Source
from dask_h5dist._model.times import divided
from dask_h5dist._model.tree import tree_of
from dask_h5dist._model.values import encode_text
from dask_h5dist._read.reader import read_rows, read_source
from dask_h5dist._read.verify import check_piece
from dask_h5dist._store.external_edits import copy_additions
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import write_manifest
from dask_h5dist._store.metadata import snapshot_of, write_snapshot
from dask_h5dist.errors import H5DistError, WriteError

_BATCH = 4096  # Chunks that are Python objects at one time.


def _origins(dataset: ChunkedDataset) -> Iterator[list[tuple[int, ...]]]:
    """The first cell of every chunk, in C order and in batches."""
    grid = chunk_grid(dataset.shape, dataset.chunks)
    for low in range(0, count := math.prod(grid), _BATCH):
        places = np.unravel_index(np.arange(low, min(low + _BATCH, count)), grid)
        cells = ((place * size).tolist() for place, size in zip(places, dataset.chunks, strict=True))
        yield list(zip(*cells, strict=True))


def _reserve_chunks(file: NewFile, created: Any, dataset: ChunkedDataset, table: Array) -> None:
    """Fill in the offsets of a dataset's table."""
    for low, origins in zip(range(0, len(table), _BATCH), _origins(dataset), strict=True):
        batch = table[low : low + _BATCH]
        entries = zip(origins, batch["size"].tolist(), batch["mask"].tolist(), strict=True)
        with h5py_lock:
            batch["offset"] = [file.reserve(created, *entry) for entry in entries]


def _write_strings(file: NewFile, name: str, created: Any, source: Source) -> None:
    """Strings live in the file's heap, not in chunks, so they cannot be copied later."""
    assert source.bounds is not None
    per_slab, crcs = len(source.pieces) // (len(source.bounds) - 1), []
    for start, stop in zip(source.bounds, source.bounds[1:], strict=False):
        # Checksums cover whole rows, so this is the nearest that we can come to one partition at a time.
        step = -(-(stop - start) // per_slab)
        for low in range(start, stop, step):
            raw = encode_text(read_rows(source, range(low, min(low + step, stop))), source.dtype, repr(name))
            write_text(created, raw, low)
            crcs.append(text_crcs(raw))
    index_strings(file, name, created)
    write_text_crcs(file, name, np.concatenate(crcs))


def _write_variables(
    file: NewFile,
    master: Master,
    output: Master,
    datasets: Mapping[str, ChunkedDataset],
    surveys: Sequence[PartSurvey],
) -> Array:
    """Return the `CHUNK_ENTRY` of every chunk that has been given a place."""
    tree = tree_of(output.manifest)
    table = np.zeros(chunk_count(datasets), CHUNK_ENTRY)
    for chunks, _, _ in surveys:
        table["size"][chunks["number"]], table["mask"][chunks["number"]] = chunks["size"], chunks["mask"]
    for group, name in partitioned(output):
        variable, shape, path = group.variable(name), group.shape_of(name), group.full_name(name)
        compressor, unlimited = group.schema.compressor_of(variable), tree.unlimited_axes(path)
        fill = None if is_text(variable.dtype) else variable.fillvalue
        if is_chunked(shape, variable.dtype) and path not in datasets:
            times = divided(read_source(master.at(group.group_path).source(name)), variable.step)
            fill = None if fill is None else divided(fill, variable.step)
            write_array(file, path, times, variable.dtype, variable.chunks, compressor, fill, unlimited)
            continue
        pipeline = pipeline_for(compressor, variable.dtype.itemsize)
        created = create_dataset(
            file.h5, path, shape, variable.dtype, variable.chunks, pipeline, fill, unlimited
        )
        if dataset := datasets.get(path):
            _reserve_chunks(file, created, dataset, table[dataset.numbers])
            index_chunked(file, path, table[dataset.numbers], shape, variable.chunks, pipeline)
        elif all(shape):
            _write_strings(file, path, created, master.at(group.group_path).source(name))
    return table


def _checked_flags(job: MergeJob, master: Master, surveys: Sequence[PartSurvey]) -> dict[str, FlagRuns]:
    """By the path of their dataset."""
    parts: dict[str, list[PlacedRuns]] = {path: [] for path in master.manifest.groups}
    for entry in surveys:
        if entry.flags:
            parts[entry.group].append(entry.flags)
    found = {}
    for group in master.groups_within():
        if group.schema.variables:
            flags = found[group.full_name(group.schema.flags)] = combined(parts[group.group_path], group.rows)
            check_flags(master.path / group.group_path, PlacedRuns(0, flags), job.require_flag)
    return found


def _merged_manifest(job: MergeJob, manifest: Manifest, initial: str) -> Manifest:
    source = os.path.relpath(job.master, job.out.parent)
    if manifest.merged and job.in_place:
        source = manifest.merged["source"]  # Changing its codec does not make a file the owner of partitions.
    if manifest.is_skerch:
        manifest = replace(manifest, store=(store := new_id()), lineage=store)
    merged = Merged(job=job.id, source=source, fingerprint=initial)
    return manifest.revised(
        sealed=True, history=[], version_tags={}, keep=1, retired=None, merging=None, merged=merged
    )


def _write_skeleton(
    path: Path, job: MergeJob, master: Master, initial: str, surveys: Sequence[PartSurvey]
) -> FileIndex:
    """Write all of the output but its chunks, and beside it their addresses."""
    output, flags = output_of(master, job), _checked_flags(job, master, surveys)
    datasets, output = chunked_datasets(output), with_time_units(master, output)
    manifest = _merged_manifest(job, output.manifest, initial)
    output = replace(output, manifest=manifest)
    with LocalWriter(path, job.out) as writer, NewFile(writer) as file:
        for group in manifest.groups:
            ordered_group(file.h5, group)
        with as_write_error(job.out):
            write_addresses(
                path.with_name(job.addresses.name), _write_variables(file, master, output, datasets, surveys)
            )
        for name, runs in flags.items():
            write_runs(file, name, runs)
        write_snapshot(file, replace(snapshot_of(master), manifest=manifest))
        name_dimensions(file.h5, tree_of(manifest))
        additions = copy_additions(master, file.h5, manifest)
        write_manifest(file, manifest, additions=additions)
    return file.index


def _list_addresses(node: Any, dataset: ChunkedDataset, table: Array) -> None:
    """Fill a dataset's table from HDF5's own, which is a B-tree and so lists the chunks in C order."""
    expected = enumerate(origin for origins in _origins(dataset) for origin in origins)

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
