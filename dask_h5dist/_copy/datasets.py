"""Creating the copy of each dataset, and choosing how its values get there."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import h5py
import numpy as np

from dask_h5dist._codecs.decode import can_decode
from dask_h5dist._codecs.encode import can_encode
from dask_h5dist._codecs.pipeline import (
    BITSHUFFLE,
    DEFLATE,
    SHUFFLE,
    Filter,
    Pipeline,
    pipeline_for,
    same_coding,
)
from dask_h5dist._copy.cells import has_addresses, has_references, opaque, read_cells
from dask_h5dist._copy.coding import Coding, Shape
from dask_h5dist._copy.hierarchy import text_of
from dask_h5dist._copy.outside import check_values_are_found
from dask_h5dist._copy.routes import TASK_BYTES, Moved, Original, Recoded, merged_spans, regions_to_copy
from dask_h5dist._draft.routes import Region, Route
from dask_h5dist._hdf5.datasets import creation_list, set_filters
from dask_h5dist._hdf5.handles import H5PY_ERRORS
from dask_h5dist._hdf5.layout import (
    ChunkTable,
    Layout,
    describe_dataset,
    filter_name,
    read_pipeline,
    same_in_memory,
    trusted_chunks,
)
from dask_h5dist._hdf5.remote import is_self_contained
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._inputs.hdf5_file import ordinary_source
from dask_h5dist._model.chunking import MAX_CHUNK_BYTES, chunk_grid, fit_chunks
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.schema import Compressor
from dask_h5dist._model.source import DatasetSpec, Piece, Source
from dask_h5dist._read.fallback import missing_filters
from dask_h5dist._to_hdf5.target import TargetDataset
from dask_h5dist.errors import ArgumentError, FormatError, UnsupportedError

_T = TypeVar("_T")
_LEAST_CHUNKED_BYTES = 4 << 10  # The index of a chunked dataset takes half of this.
_SMALL_BYTES = 256 << 10  # Values that are coded sooner than a task would start.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Job:
    source: Path  # As the caller knows it. It may be remote.
    original: Original
    target: Path
    coding: Coding
    inline: bool


class _Old:
    """A dataset of the original."""

    def __init__(self, dataset: Any, path: bytes) -> None:
        self.id, self.path, self.name = dataset, path, text_of(path)
        # Before the space, for which HDF5 clips the unlimited mappings of a virtual dataset.
        self.properties = dataset.get_create_plist()
        self.kind, self.space = dataset.get_type(), dataset.get_space()
        self.shape: Shape = self.space.shape or ()
        self.limits: Shape = self.space.get_simple_extent_dims(True) or ()
        self.itemsize: int = self.kind.get_size()
        self.nbytes = self.space.get_simple_extent_npoints() * self.itemsize
        self.layout_class = self.properties.get_layout()
        self.chunks: Shape = self.properties.get_chunk() if self.layout_class == h5py.h5d.CHUNKED else ()
        self.pipeline = read_pipeline(self.properties)
        self.has_addresses = has_addresses(self.kind)

    @property
    def has_values(self) -> bool:
        return bool(self.nbytes and self.id.get_storage_size())

    @property
    def has_fill(self) -> bool:
        return bool(self.properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED)

    @property
    def suits_object_copy(self) -> bool:
        """HDF5's copy of an object would clear references, and keep the address in a fill value."""
        return not has_references(self.kind) and not (self.has_addresses and self.has_fill)

    def listed_chunks(self) -> tuple[ChunkTable, Array] | None:
        """The stored chunks and their origins. None if HDF5's list of them cannot be trusted."""
        table = trusted_chunks(self.id, Layout(self.shape, opaque(self.kind), self.chunks, self.pipeline))
        if table is None:
            return None
        grid = chunk_grid(self.shape, self.chunks)
        return table, np.stack(np.unravel_index(table.numbers, grid), axis=1) * self.chunks

    def regions(self, chunks: Shape) -> list[Region]:
        """Where it has values, in whole chunks of a new shape."""
        if not self.has_values:
            return []
        listed = self.listed_chunks() if self.chunks else None
        is_sparse = listed and len(listed[0]) < math.prod(chunk_grid(self.shape, self.chunks))
        stored = listed[1] if listed and is_sparse else None
        return regions_to_copy(self.shape, self.chunks, chunks, self.itemsize, stored)

    def for_reader(self, path: Path) -> Source | None:
        """None unless our reader gives its stored cells unconverted."""
        with suppress(TypeError, ValueError):  # NumPy has no such type.
            if (layout := describe_dataset(self.id, self.properties)).reason is None:
                piece = Piece(str(path), DatasetSpec(self.name, layout.dtype), self.shape, 0, self.shape[0])
                return Source(self.shape, layout.dtype, [piece])
        return None


def _batches(items: Iterable[_T], size_of: Callable[[_T], int]) -> Iterator[list[_T]]:
    batch, held = [], 0
    for item in items:
        batch.append(item)
        if (held := held + size_of(item)) >= TASK_BYTES:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _new_storage(old: _Old, coding: Coding) -> tuple[Shape, Pipeline]:
    """The chunks and filters of the copy."""
    if not old.shape or not all(old.limits):
        return old.chunks, old.pipeline
    chunks = coding.chunks_for(old.name, old.shape, old.itemsize, old.limits) or old.chunks
    if coding.keeps_codec:
        return chunks, old.pipeline
    if old.has_addresses:  # Filters never see the values, so all that counts is that any reader has them.
        is_usual = all(step.id in (DEFLATE, SHUFFLE) for step in old.pipeline)
        return chunks, (old.pipeline if is_usual else (Filter(DEFLATE, (1,)),)) if coding.compression else ()
    if not chunks and (coding.compression is None or old.nbytes < _LEAST_CHUNKED_BYTES):
        return (), ()
    pipeline = pipeline_for(Compressor(coding.compression, coding.level or 1), old.itemsize)
    if chunks == old.chunks and coding.level is None and same_coding(pipeline, old.pipeline):
        return chunks, old.pipeline
    is_usable = chunks and math.prod(chunks) * old.itemsize <= MAX_CHUNK_BYTES
    return chunks if is_usable else fit_chunks(old.shape, old.itemsize), pipeline


def _set_storage(properties: Any, chunks: Shape, pipeline: Pipeline | None = None) -> None:
    """Setting the chunks also clears the original's kind of index, and its option for unfiltered edges."""
    properties.set_chunk(chunks)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_INCR)
    if pipeline is not None:
        if properties.get_nfilters():
            properties.remove_filter(h5py.h5z.FILTER_ALL)
        set_filters(properties, pipeline)


@dataclass(slots=True, eq=False)
class Datasets:
    """Creates datasets in the copy, and collects what is left to do for their values."""

    job: Job
    file: NewFile
    # For HDF5 to copy once every object exists that a reference may lead to.
    through_hdf5: list[tuple[bytes, list[Region]]] = field(default_factory=list)
    _spans: list[Array] = field(default_factory=list)
    _recoded: list[Route] = field(default_factory=list)

    def routes(self) -> list[Route]:
        """One for each task."""
        nowhere = TargetDataset(
            path=self.job.target, name="", shape=(), dtype=np.dtype("u1"), chunks=None, pipeline=()
        )
        spans = merged_spans(np.concatenate(self._spans)) if self._spans else ()
        batches = _batches(spans, lambda span: span[2])
        return [*self._recoded, *(Moved(nowhere, self.job.original, np.array(each)) for each in batches)]

    def create(self, dataset: Any, path: bytes, kind: Any) -> Any:
        """The copy, in the type `kind` and without a name. None if HDF5 has to copy the object itself."""
        old, job = _Old(dataset, path), self.job
        if not is_self_contained(old.properties):
            if job.inline:
                return self._inlined(old, kind)
            check_values_are_found(old.name, old.properties, job.source, job.target)
            return self._new(old, kind, old.properties)
        chunks, pipeline = _new_storage(old, job.coding)
        if (chunks, pipeline) == (old.chunks, old.pipeline):
            return self._kept(old, kind)
        if job.coding.keeps_codec and not can_encode(pipeline):
            names = ", ".join(filter_name(old.properties, step.id) for step in pipeline)
            raise ArgumentError(
                f"{old.name!r} in {job.source} has filters that cannot be written ({names}), so it keeps "
                "its chunks unless you also choose a compression."
            )
        source = old.for_reader(job.original.path)
        if source is None:
            self._require_filters(old)
        _set_storage(properties := old.properties.copy(), chunks, pipeline)
        new = self._new(old, kind, properties)
        if old.has_addresses:
            # By the old chunks, since HDF5 cannot read an absent one that has a fill value.
            self.through_hdf5.append((path, old.regions(old.chunks or chunks)))
        else:
            self._recode(old, new, source, old.regions(chunks))
        return new

    def _new(self, old: _Old, kind: Any, properties: Any) -> Any:
        properties.set_obj_track_times(False)
        return h5py.h5d.create(self.file.h5.id, None, kind, old.space, dcpl=properties)

    def _require_filters(self, old: _Old) -> None:
        if old.has_values and (missing := missing_filters(old.id)):
            raise FormatError(
                f"{old.name!r} in {self.job.source} needs the HDF5 filter {missing[0]} to be decoded. "
                "Install hdf5plugin, the extra dask-h5dist[hdf5plugin]."
            )

    def _kept(self, old: _Old, kind: Any) -> Any:
        properties = old.properties.copy()
        moves = old.has_values and not old.has_addresses and old.layout_class != h5py.h5d.COMPACT
        if not moves:
            self._require_filters(old)
        if old.has_addresses and old.suits_object_copy and not old.kind.committed():
            return None
        listed = old.listed_chunks() if moves and old.chunks else None
        if old.chunks:
            new = None if moves and listed is None else self._with_same_filters(old, kind, properties)
            if new is None and not old.suits_object_copy:
                raise UnsupportedError(
                    f"The filters of {old.name!r} in {self.job.source} cannot be kept; choose a compression."
                )
            if new is None:
                return None
        else:
            if moves:  # So that it has its place now, and HDF5 writes nothing there.
                properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
                properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
            new = self._new(old, kind, properties)
        if listed:
            table, origins = listed
            entries = zip(
                map(tuple, origins.tolist()), table.sizes.tolist(), table.masks.tolist(), strict=True
            )
            places = [self.file.reserve(new, *entry) for entry in entries]
            self._spans.append(np.column_stack([table.offsets, places, table.sizes]))
        elif moves:
            self._spans.append(np.array([[old.id.get_offset(), new.get_offset(), old.nbytes]]))
        else:
            self.through_hdf5.append((old.path, old.regions(old.chunks)))
        return new

    def _with_same_filters(self, old: _Old, kind: Any, properties: Any) -> Any:
        """None if HDF5 refuses them, or if a filter rewrites its parameters so that chunks may not fit."""
        is_known = all(map(can_decode, old.pipeline))
        has_bitshuffle = any(step.id == BITSHUFFLE for step in old.pipeline)
        _set_storage(properties, old.chunks, old.pipeline if is_known and has_bitshuffle else None)
        try:
            new = self._new(old, kind, properties)
        except H5PY_ERRORS:
            return None
        found = read_pipeline(new.get_create_plist())
        return new if found == old.pipeline or (is_known and same_coding(found, old.pipeline)) else None

    def _inlined(self, old: _Old, kind: Any) -> Any:
        source = ordinary_source(self.job.source, old.name)  # It raises if a file is missing.
        if source.shape != old.shape or not old.shape or not same_in_memory(old.kind, source.dtype):
            raise UnsupportedError(
                f"{old.name!r} in {self.job.source} is not an array of numbers or records, so inline=True "
                "cannot take its values."
            )
        properties = creation_list(
            np.array(h5py.Dataset(old.id).fillvalue, source.dtype) if old.has_fill else None
        )
        properties.set_attr_creation_order(old.properties.get_attr_creation_order())
        chunks, pipeline = _new_storage(old, self.job.coding)
        chunks = chunks or fit_chunks(old.shape, old.itemsize)
        if all(old.limits):
            _set_storage(properties, chunks, pipeline)
        new = self._new(old, kind, properties)
        self._recode(old, new, source, regions_to_copy(old.shape, (), chunks, old.itemsize, None))
        return new

    def _recode(self, old: _Old, new: Any, source: Source | None, regions: list[Region]) -> None:
        if not regions:
            return
        properties = new.get_create_plist()
        chunks = properties.get_chunk()
        target = TargetDataset(
            path=self.job.target,
            name=cast(str, old.path),  # h5py takes bytes, and not every name is UTF-8.
            shape=old.shape,
            dtype=opaque(old.kind),
            chunks=chunks,
            pipeline=read_pipeline(properties),
        )
        grows = tuple(limit > size for limit, size in zip(old.limits, old.shape, strict=True))
        fill = np.zeros((), target.dtype)
        if any(grows) and old.has_fill:
            fill = read_cells(new, (range(1),) * len(chunks)).reshape(())
        route = Recoded(target, chunks, grows, fill, self.job.original, old.path, source)
        if old.nbytes <= _SMALL_BYTES:
            # The open dataset is quicker than opening the file again, if HDF5 can read it.
            has_filters = all(h5py.h5z.filter_avail(step.id) for step in old.pipeline)
            read = (
                partial(read_cells, old.id)
                if has_filters and is_self_contained(old.properties)
                else route.read
            )
            for cells, chunk in replace(route, regions=regions).coded(read):
                self.file.write_chunks(new, [(tuple(side.start for side in cells), chunk)])
            return
        for batch in _batches(regions, lambda region: math.prod(map(len, region)) * old.itemsize):
            rows = range(min(each[0].start for each in batch), max(each[0].stop for each in batch))
            self._recoded.append(replace(route, regions=batch, source=source and source.narrowed(rows)))
