"""Writing the HDF5 file of a partition."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dask_h5dist._codecs.encode import Coded
from dask_h5dist._codecs.pipeline import Pipeline, pipeline_for
from dask_h5dist._hdf5.datasets import create_dataset, index_chunked, padded_chunks, write_array, write_coded
from dask_h5dist._hdf5.flags import FlagRuns, create_flags, flag_notes, write_flags
from dask_h5dist._hdf5.records import write_record
from dask_h5dist._hdf5.writer import CHECKSUMMED, EDITABLE, NewFile
from dask_h5dist._io.base import Writer
from dask_h5dist._model.dtypes import Array, varies_in_length
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import FORMAT_VERSION, ROOT_GROUP
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.schema import Variable
from dask_h5dist._read.reader import stored_cells_name
from dask_h5dist._store.metadata import IN_PARTITION, StoreMetadata, write_metadata


class Precoded(NamedTuple):
    """A variable's chunks in C order."""

    chunks: Iterable[Coded]
    pipeline: Pipeline | None = None  # If not the schema's. It must hold a checksum.
    chunk_shape: tuple[int, ...] | None = None  # If not the schema's.


@dataclass(frozen=True, slots=True, eq=False)
class PartitionData:
    """The contents of a partition. With no columns it is a placeholder that takes no space."""

    columns: Mapping[str, Array | Precoded]
    flags: Array
    ids: Array | None = None
    stored: Mapping[str, Array] = field(default_factory=dict)  # Which cells hold something, if not all.
    metadata: StoreMetadata | None = None


def _chunks(header: Header, variable: Variable) -> tuple[int, ...]:
    """A chunk longer than the partition is kept only where a merge can copy it: at the end of an axis."""
    ends = variable.whole_shape(-1 if header.total is None else header.total)
    return tuple(
        size
        if cells.start and cells.start % size == 0 and cells.stop == end
        else min(size, max(1, len(cells)))
        for size, cells, end in zip(variable.chunks, variable.region(header.extent), ends, strict=True)
    )


def write_partition(writer: Writer, header: Header, data: PartitionData) -> None:
    """Write a partition. The arrays must already have the schema's types."""
    schema, notes = header.schema, flag_notes(data.flags)
    indexed = not header.is_skerch
    # Placeholders are what skerch's writers edit in place.
    with NewFile(writer, libver=CHECKSUMMED if data.columns else EDITABLE) as file:
        record = (
            header.to_json() | notes | {"partial": bool(data.stored)} | ({"indexed": True} if indexed else {})
        )
        write_record(file.h5, PRIVATE, record, 1 if header.is_skerch else FORMAT_VERSION)
        for name, variable in schema.variables.items():
            _write_column(file, header, name, variable, data.columns.get(name))
        flags = create_flags(file.h5, schema.flags, header.rows, notes["flag"])
        if notes["flag"] is None:
            write_flags(flags, data.flags)
        if schema.ids and data.ids is not None:
            write_array(file, schema.dim, data.ids, schema.ids.dtype, _chunks(header, schema.ids), "gzip")
        for name, cells in data.stored.items():
            chunks = _chunks(header, schema.variables[name])
            write_array(file, stored_cells_name(name), cells, cells.dtype, chunks, "gzip")
        if data.metadata:
            write_metadata(file, {ROOT_GROUP: schema}, {ROOT_GROUP: data.metadata}, IN_PARTITION)
        if indexed:
            FlagRuns.of(data.flags).add_to(file.index, schema.flags)
            described = ("tag", "store", "template", "rows", "start", "box", "partial")
            file.index.stamp = {key: record[key] for key in described}


def _write_column(
    file: NewFile, header: Header, name: str, variable: Variable, values: Array | Precoded | None
) -> None:
    compression, dtype = header.schema.compressor_of(variable), variable.file_dtype
    shape, chunks = header.shape_of(name), _chunks(header, variable)
    fill = None if varies_in_length(variable.dtype) else variable.fillvalue
    pipeline = pipeline_for(compression, dtype.itemsize)
    if isinstance(values, np.ndarray):
        if not (variable.text_width and values.size):
            write_array(file, name, values, dtype, chunks, compression, fill)
            return
        bands = np.split(values, range(chunks[0], len(values), chunks[0]))
        values = Precoded(padded_chunks(name, variable, bands, chunks, pipeline))
    pipeline = (values and values.pipeline) or pipeline
    chunks = (values and values.chunk_shape) or chunks
    dataset = create_dataset(file.h5, name, shape, dtype, chunks, pipeline, fill)
    if values is not None:
        table = write_coded(file, dataset, shape, chunks, values.chunks)
        index_chunked(file, name, table, shape, chunks, pipeline, variable.text_width)
