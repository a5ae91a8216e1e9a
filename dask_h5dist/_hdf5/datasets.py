"""Creating datasets and filling them: the one path by which arrays reach a new file."""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from dask_h5dist._codecs.encode import Coded, chunk_origins
from dask_h5dist._codecs.levels import encode_at_level
from dask_h5dist._codecs.pipeline import BITSHUFFLE, FLETCHER32, SHUFFLE, Pipeline, pipeline_for
from dask_h5dist._hdf5.index import CHUNK_ENTRY
from dask_h5dist._hdf5.writer import TRACKED, NewFile
from dask_h5dist._model.dtypes import (
    Array,
    DType,
    holds_bytes,
    ragged_base,
    stored_dtype,
    to_stored,
    varies_in_length,
)
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.schema import Compressor, Variable
from dask_h5dist._model.values import decode_text, encode_text, pad_text

CHUNK_CRCS = "_h5dist_crc32"  # The attribute in which format 1 has the CRC-32 of each chunk.

_SMALL_CHUNK_BYTES = 32 << 10  # Up to here a copy costs less than a system call.
_BATCH_BYTES = 4 << 20
_BATCH_CHUNKS = 512


def file_dtype(dtype: DType) -> DType:
    """The type to ask h5py for."""
    if ragged_base(dtype) is not None:
        return dtype
    if varies_in_length(dtype):
        return h5py.string_dtype("ascii" if holds_bytes(dtype) else "utf-8")  # type: ignore[no-any-return]
    return stored_dtype(dtype)


def holds_type(found: DType, dtype: DType) -> bool:
    """Whether a dataset of type `found`, as h5py reads it, is how we store `dtype`."""
    if (base := ragged_base(dtype)) is not None:
        return (own := ragged_base(found)) is not None and own == base
    if varies_in_length(dtype):
        return h5py.check_string_dtype(found) is not None
    # h5py reads some records as complex numbers, so compare what HDF5 would be given.
    stored = stored_dtype(dtype)
    return bool(found == stored or found == h5py.h5t.py_create(stored, logical=True).dtype)


def text_crcs_name(name: str) -> str:
    return f"{PRIVATE}/crc32/{name.lstrip('/')}"


def text_crcs(raw: Array) -> Array:
    """A checksum for each row of encoded strings, which HDF5's filters never see."""
    rows = raw.reshape(len(raw) if raw.ndim else 1, math.prod(raw.shape[1:])).tolist()
    return np.array([zlib.crc32(b"\0".join(row)) for row in rows], np.uint32)


def creation_list(fill: Array | None) -> Any:
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    if fill is not None:
        if varies_in_length(fill.dtype):
            text = encode_text(fill, fill.dtype, "fillvalue")
            properties.set_fill_value(np.array(text.item(), h5py.string_dtype()))
        elif fill.dtype.kind == "S":
            # h5py mishandles the fill value of fixed strings unless it is given as a variable one.
            properties.set_fill_value(np.array(fill.item(), h5py.string_dtype("ascii")))
        else:
            properties.set_fill_value(to_stored(fill))
    return properties


def link_list() -> Any:
    """A link creation property list for a UTF-8 name, which also creates missing groups."""
    links = h5py.h5p.create(h5py.h5p.LINK_CREATE)
    links.set_create_intermediate_group(True)
    links.set_char_encoding(h5py.h5t.CSET_UTF8)
    return links


def new_dataset(group: Any, name: str | None, dtype: DType, space: Any, properties: Any) -> Any:
    """Create a dataset and any groups above it, or with no name an unlinked one; return its low-level ID."""
    file = group.id if isinstance(group, h5py.File) else h5py.h5i.get_file_id(group.id)
    if file.get_create_plist().get_attr_creation_order():
        properties.set_attr_creation_order(TRACKED)
    kind = h5py.h5t.py_create(file_dtype(dtype), logical=True)
    if name is None:
        return h5py.h5d.create(group.id, None, kind, space, dcpl=properties)
    return h5py.h5d.create(group.id, name.encode(), kind, space, dcpl=properties, lcpl=link_list())


def is_chunked(shape: tuple[int, ...], dtype: DType) -> bool:
    return bool(shape) and all(shape) and not varies_in_length(dtype)


def is_compact(dtype: DType) -> bool:
    """Whether a scalar of this type fits into an object header."""
    return dtype.itemsize < 32_000


def set_filters(properties: Any, pipeline: Pipeline) -> None:
    for number, values in pipeline:
        if number == SHUFFLE:
            properties.set_shuffle()
        elif number == FLETCHER32:
            properties.set_fletcher32()
        else:
            if number == BITSHUFFLE and h5py.h5z.filter_avail(number):
                values = values[3:]  # The plugin puts its version and the size of an item in front.
            # Optional, since HDF5 need not have the filter to take chunks that are already coded.
            properties.set_filter(number, h5py.h5z.FLAG_OPTIONAL, values)


def create_dataset(
    group: Any,
    name: str | None,
    shape: tuple[int, ...],
    dtype: DType,
    chunks: tuple[int, ...] = (),
    pipeline: Pipeline = (),
    fill: Array | None = None,
    unlimited: Collection[int] = (),
) -> Any:
    """An empty dataset, by its low-level ID.

    Strings, scalars and empty arrays are contiguous, unless they have `unlimited` axes.
    """
    properties, limit = creation_list(fill), shape
    if unlimited and varies_in_length(dtype):
        # HDF5 extends only chunked datasets. A single chunk has the layout of a contiguous one.
        chunks, pipeline = tuple(max(1, size) for size in shape), ()
    if chunks and (unlimited or is_chunked(shape, dtype)):
        properties.set_chunk(chunks)
        limit = tuple(
            h5py.h5s.UNLIMITED if axis in unlimited else max(shape[axis], size)
            for axis, size in enumerate(chunks)
        )
        set_filters(properties, pipeline)
    elif not shape and not varies_in_length(dtype) and is_compact(dtype):
        properties.set_layout(h5py.h5d.COMPACT)  # In the object header, under its checksum.
    return new_dataset(group, name, dtype, h5py.h5s.create_simple(shape, limit), properties)


def write_coded(
    file: NewFile, dataset: Any, shape: tuple[int, ...], chunks: tuple[int, ...], coded: Iterable[Coded]
) -> Array:
    """Write every chunk of a dataset, in C order; return the `CHUNK_ENTRY` of each."""
    entries, offsets, batch, held = [], [], list[tuple[tuple[int, ...], Coded]](), 0
    for origin, chunk in zip(chunk_origins(shape, chunks), coded, strict=True):
        size, is_kept = chunk.size, chunk.outlasts_next or all(type(part) is bytes for part in chunk.parts)
        entries.append((0, size, chunk.mask, chunk.crc))
        # The kernel knows the CRC. Its last chunk ends a batch, all of which the next one overwrites.
        if not is_kept and chunk.known_crc is None and size <= _SMALL_CHUNK_BYTES:
            chunk, is_kept = Coded([b"".join(chunk.parts)], chunk.mask), True
        batch.append((origin, chunk))
        held += size
        # Coding a chunk empties the processor's caches, so the calls to HDF5 are cheaper in batches.
        # A chunk in scratch memory must be written before the next one is coded.
        if not is_kept or held >= _BATCH_BYTES or len(batch) == _BATCH_CHUNKS:
            offsets += file.write_chunks(dataset, batch)
            batch, held = [], 0
    table = np.array(entries, CHUNK_ENTRY)
    table["offset"] = offsets + file.write_chunks(dataset, batch)
    return table


def index_chunked(
    file: NewFile,
    name: str,
    table: Array,
    shape: tuple[int, ...],
    chunks: tuple[int, ...],
    pipeline: Pipeline,
    text_width: int | None = None,
) -> None:
    padding = {"text_width": text_width} if text_width else {}
    file.index.add_chunked(name, table, shape=shape, chunks=chunks, filters=pipeline, **padding)


def padded_chunks(
    name: str, variable: Variable, bands: Iterable[Array], chunks: tuple[int, ...], pipeline: Pipeline
) -> Iterator[Coded]:
    """The chunks of text that has a width, from bands as long as a chunk. One band is padded at a time."""
    assert variable.text_width
    for band in bands:
        yield from encode_at_level(
            pad_text(band, variable.dtype, variable.text_width, repr(name)), chunks, pipeline
        )


def index_strings(file: NewFile, name: str, dataset: Any) -> None:
    """Enter a dataset of strings, once they have been written."""
    offset = dataset.get_offset()
    offset = dataset.get_chunk_info(0).byte_offset if offset is None else offset
    file.index.datasets[name] = {"shape": dataset.shape, "strings": offset}


def write_text_crcs(file: NewFile, name: str, crcs: Array) -> None:
    write_array(file, text_crcs_name(name), crcs, crcs.dtype, (max(1, min(len(crcs), 1 << 16)),), None)


def write_array(
    file: NewFile,
    name: str,
    values: Array,
    dtype: DType,
    chunks: tuple[int, ...],
    compression: Compressor | str | None,
    fill: Array | None = None,
    unlimited: Collection[int] = (),
) -> None:
    """Write an array, and enter it into the file's index."""
    pipeline = pipeline_for(compression, dtype.itemsize)
    dataset = create_dataset(
        file.h5,
        name,
        values.shape,
        dtype,
        chunks,
        pipeline,
        None if varies_in_length(dtype) else fill,
        unlimited,
    )
    if is_chunked(values.shape, dtype):
        coded = encode_at_level(to_stored(values), chunks, pipeline)
        table = write_coded(file, dataset, values.shape, chunks, coded)
        index_chunked(file, name, table, values.shape, chunks, pipeline)
    elif values.size and varies_in_length(dtype):
        raw = encode_text(values, dtype, repr(name))
        write_text(dataset, raw)
        index_strings(file, name, dataset)
        write_text_crcs(file, name, text_crcs(raw))
    elif values.size:
        dataset.write(h5py.h5s.ALL, h5py.h5s.ALL, np.array(to_stored(values)), mtype=dataset.get_type())


def write_text(dataset: Any, raw: Array, start: int = 0) -> None:
    """Put encoded strings or ragged arrays into a dataset from row `start` on."""
    if ragged_base(dataset.dtype) is not None:
        raw = decode_text(raw, dataset.dtype)
    space = dataset.get_space()
    if raw.ndim:
        space.select_hyperslab((start, *[0] * (raw.ndim - 1)), raw.shape)
    dataset.write(h5py.h5s.create_simple(raw.shape), space, np.array(raw, dataset.dtype, order="C"))
