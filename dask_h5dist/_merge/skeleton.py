"""The head of a merged file: all of it but the chunks of the partitions, which will follow it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dask_h5dist._codecs.pipeline import Pipeline, pipeline_for
from dask_h5dist._hdf5.attrs import ordered_group
from dask_h5dist._hdf5.datasets import (
    create_dataset,
    index_chunked,
    index_strings,
    is_chunked,
    padded_chunks,
    text_crcs,
    write_array,
    write_coded,
    write_text,
    write_text_crcs,
)
from dask_h5dist._hdf5.flags import FlagRuns
from dask_h5dist._hdf5.handles import h5py_lock
from dask_h5dist._hdf5.index import FileIndex
from dask_h5dist._hdf5.netcdf import name_dimensions
from dask_h5dist._hdf5.relocate import move_chunks
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io.base import Writer, as_write_error
from dask_h5dist._merge.flags import PlacedRuns, check_flags, combined, write_runs
from dask_h5dist._merge.job import MergeJob
from dask_h5dist._merge.output import output_of, with_time_units
from dask_h5dist._merge.parts import ChunkedDataset, chunk_count, chunked_datasets, partitioned
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.dtypes import Array, varies_in_length
from dask_h5dist._model.manifest import Manifest, Merged, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.source import Source
from dask_h5dist._model.times import divided
from dask_h5dist._model.tree import tree_of
from dask_h5dist._model.urls import relative_name
from dask_h5dist._model.values import encode_text
from dask_h5dist._read.reader import read_rows, read_source
from dask_h5dist._store.external_edits import copy_additions
from dask_h5dist._store.master import write_manifest
from dask_h5dist._store.metadata import snapshot_of, write_snapshot

_BATCH = 4096  # Chunks that are Python objects at one time.


def origins_of(dataset: ChunkedDataset) -> Iterator[list[tuple[int, ...]]]:
    """The first cell of every chunk, in C order and in batches."""
    grid = chunk_grid(dataset.shape, dataset.chunks)
    for low in range(0, count := math.prod(grid), _BATCH):
        places = np.unravel_index(np.arange(low, min(low + _BATCH, count)), grid)
        cells = ((place * size).tolist() for place, size in zip(places, dataset.chunks, strict=True))
        yield list(zip(*cells, strict=True))


def _reserve_chunks(file: NewFile, created: Any, dataset: ChunkedDataset, offsets: Array) -> None:
    """Enter each chunk with one byte, and note where that lies."""
    for low, origins in zip(range(0, len(offsets), _BATCH), origins_of(dataset), strict=True):
        with h5py_lock:
            offsets[low : low + _BATCH] = [file.reserve(created, origin, 1, 0) for origin in origins]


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


def _write_padded(
    file: NewFile, name: str, created: Any, source: Source, variable: Variable, pipeline: Pipeline
) -> None:
    """Text that has a width is written where other text is, so it is coded again and not copied."""
    chunks, rows = variable.chunks, range(source.shape[0])
    bands = (read_rows(source, rows[low : low + chunks[0]]) for low in rows[:: chunks[0]])
    coded = padded_chunks(name, variable, bands, chunks, pipeline)
    table = write_coded(file, created, source.shape, chunks, coded)
    index_chunked(file, name, table, source.shape, chunks, pipeline, variable.text_width)


def _write_variables(
    file: NewFile,
    master: Master,
    output: Master,
    datasets: Mapping[str, ChunkedDataset],
) -> Array:
    """Return the offsets of the placeholders."""
    tree, offsets = tree_of(output.manifest), np.zeros(chunk_count(datasets), np.uint64)
    for group, name in partitioned(output):
        variable, shape, path = group.variable(name), group.shape_of(name), group.full_name(name)
        compressor, unlimited = group.schema.compressor_of(variable), tree.unlimited_axes(path)
        fill = None if varies_in_length(variable.dtype) else variable.fillvalue
        if is_chunked(shape, variable.dtype) and path not in datasets:
            times = divided(read_source(master.at(group.group_path).source(name)), variable.step)
            fill = None if fill is None else divided(fill, variable.step)
            write_array(file, path, times, variable.dtype, variable.chunks, compressor, fill, unlimited)
            continue
        pipeline = pipeline_for(compressor, variable.dtype.itemsize)
        created = create_dataset(
            file.h5, path, shape, variable.file_dtype, variable.chunks, pipeline, fill, unlimited
        )
        if dataset := datasets.get(path):
            _reserve_chunks(file, created, dataset, offsets[dataset.numbers])
        elif all(shape) and variable.text_width:
            _write_padded(file, path, created, master.at(group.group_path).source(name), variable, pipeline)
        elif all(shape):
            _write_strings(file, path, created, master.at(group.group_path).source(name))
    return offsets


def _checked_flags(
    job: MergeJob, master: Master, runs: Iterable[tuple[str, PlacedRuns]]
) -> dict[str, FlagRuns]:
    """By the path of their dataset."""
    parts: dict[str, list[PlacedRuns]] = {path: [] for path in master.manifest.groups}
    for path, own in runs:
        parts[path].append(own)
    found = {}
    for group in master.groups_within():
        if group.schema.variables:
            flags = found[group.full_name(group.schema.flags)] = combined(parts[group.group_path], group.rows)
            check_flags(master.path / group.group_path, PlacedRuns(0, flags), job.require_flag)
    return found


def _merged_manifest(job: MergeJob, manifest: Manifest, initial: str) -> Manifest:
    source = relative_name(job.master, job.out.parent)
    if manifest.merged and job.in_place:
        source = manifest.merged["source"]  # Changing its codec does not make a file the owner of partitions.
    if manifest.is_skerch:
        manifest = replace(manifest, store=(store := new_id()), lineage=store)
    merged = Merged(job=job.id, source=source, fingerprint=initial)
    return manifest.revised(
        sealed=True,
        history=[],
        version_tags={},
        keep=1,
        retired=None,
        merging=None,
        merged=merged,
        displaced=manifest.displaced if job.in_place else {},
        ancestors=[],
    )


@dataclass(frozen=True, slots=True, eq=False)
class Head:
    """What it takes to give the chunks their places, once the rest has been written."""

    index: FileIndex
    datasets: Mapping[str, ChunkedDataset]
    placeholders: Array  # The offset of each chunk's one byte.
    leaves: Mapping[int, int]

    def place_chunks(self, writer: Writer, table: Array, end: int) -> None:
        """Enter every chunk's `CHUNK_ENTRY` into HDF5's indexes and ours. The last ends at `end`."""
        with as_write_error(writer.name):
            move_chunks(writer, self.leaves, self.placeholders, table, end)
        for path, dataset in self.datasets.items():
            description = {"shape": dataset.shape, "chunks": dataset.chunks, "filters": dataset.pipeline}
            self.index.add_chunked(path, table[dataset.numbers], **description)


def write_head(
    writer: Writer, job: MergeJob, master: Master, initial: str, runs: Iterable[tuple[str, PlacedRuns]]
) -> Head:
    """`runs` has the flags of every partition that has rows, each with its group."""
    output, flags = output_of(master, job), _checked_flags(job, master, runs)
    datasets, output = chunked_datasets(output), with_time_units(master, output)
    manifest = _merged_manifest(job, output.manifest, initial)
    output = replace(output, manifest=manifest)
    with NewFile(writer) as file:
        leaves = file.note_leaves()
        for group in manifest.groups:
            ordered_group(file.h5, group)
        placeholders = _write_variables(file, master, output, datasets)
        for name, own in flags.items():
            write_runs(file, name, own)
        write_snapshot(file, replace(snapshot_of(master), manifest=manifest))
        name_dimensions(file.h5, tree_of(manifest))
        additions = copy_additions(master, file.h5, manifest)
        write_manifest(file, manifest, additions=additions)
    return Head(file.index, datasets, placeholders, leaves)
