"""Writing the HDF5 file of a partition."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py
import numpy as np

from dask_h5dist._codecs.encode import Coded
from dask_h5dist._codecs.pipeline import Pipeline, pipeline_for
from dask_h5dist._hdf5.datasets import CHUNK_CRCS, create_dataset, write_array, write_coded
from dask_h5dist._hdf5.flags import create_flags, flag_notes, write_flags
from dask_h5dist._hdf5.records import write_record
from dask_h5dist._hdf5.writer import CHECKSUMMED, EDITABLE, NewFile
from dask_h5dist._io.base import Writer
from dask_h5dist._model.dtypes import Array, is_text
from dask_h5dist._model.manifest import Header
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.schema import Variable
from dask_h5dist._read.reader import stored_cells_name
from dask_h5dist._store.metadata import IN_PARTITION, StoreMetadata, write_metadata


class Precoded(NamedTuple):
    """A variable's chunks in C order, already in the schema's chunk shape."""

    chunks: Iterable[Coded]
    pipeline: Pipeline | None = None  # If not the schema's. It must hold a checksum.


@dataclass(frozen=True, slots=True, eq=False)
class PartitionData:
    """The contents of a partition. With no columns it is a placeholder that takes no space."""

    columns: Mapping[str, Array | Precoded]
    flags: Array
    ids: Array | None = None
    stored: Mapping[str, Array] = field(default_factory=dict)  # Which cells hold something, if not all.
    metadata: StoreMetadata | None = None


def _chunks(header: Header, variable: Variable) -> tuple[int, ...]:
    """A chunk longer than the partition is kept only where a merge can copy it: at the very end."""
    rows = variable.chunks[0]
    at_end = (
        header.start is not None and header.start % rows == 0 and header.start + header.rows == header.total
    )
    return variable.chunks if at_end and header.start else (min(rows, header.rows), *variable.chunks[1:])


def write_partition(writer: Writer, header: Header, data: PartitionData) -> None:
    """Write a partition. The arrays must already have the schema's types."""
    schema, notes = header.schema, flag_notes(data.flags)
    # Placeholders are what skerch's writers edit in place.
    with NewFile(writer, libver=CHECKSUMMED if data.columns else EDITABLE) as file:
        write_record(file.h5, PRIVATE, header.to_json() | notes | {"partial": bool(data.stored)})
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
            write_metadata(file, schema, data.metadata, IN_PARTITION)


def _write_column(
    file: NewFile, header: Header, name: str, variable: Variable, values: Array | Precoded | None
) -> None:
    compression, dtype = header.schema.compression, variable.dtype
    shape, chunks = (header.rows, *variable.shape), _chunks(header, variable)
    fill, crcs = None if is_text(dtype) else variable.fillvalue, None
    if isinstance(values, np.ndarray):
        dataset, crcs = write_array(file, name, values, dtype, chunks, compression, fill)
    else:
        pipeline = (values and values.pipeline) or pipeline_for(compression, dtype.itemsize)
        dataset = create_dataset(file.h5, name, shape, dtype, chunks, pipeline, fill)
        if values is not None:
            crcs = write_coded(file, dataset, shape, chunks, values.chunks)
    if crcs is not None:
        # They let a merge check a chunk at the speed of copying it.
        space = h5py.h5s.create_simple(crcs.shape)
        h5py.h5a.create(dataset, CHUNK_CRCS.encode(), h5py.h5t.STD_U32LE, space).write(crcs)
