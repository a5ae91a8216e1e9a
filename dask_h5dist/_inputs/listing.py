"""Describing the datasets of a file or store, and how the reader would treat each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import h5py

from dask_h5dist._codecs.pipeline import CODECS, pipeline_for
from dask_h5dist._hdf5.datasets import is_chunked
from dask_h5dist._hdf5.layout import describe_dataset, filter_name, read_layout
from dask_h5dist._hdf5.links import open_node
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._hdf5.walk import walk
from dask_h5dist._inputs.chosen import ChosenDataset
from dask_h5dist._inputs.container import Container
from dask_h5dist._inputs.hdf5_file import ordinary_source
from dask_h5dist._model.dtypes import DType, varies_in_length
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import natural_key
from dask_h5dist._model.schema import GZIP
from dask_h5dist._model.source import Source
from dask_h5dist._model.urls import as_path
from dask_h5dist._read.fallback import missing_filters
from dask_h5dist._store.external_edits import needs_netcdf_view
from dask_h5dist.errors import H5DistError, RemoteError, UnknownNameError

Reader = Literal["fast", "h5py", "none"]


class Coding(NamedTuple):
    chunks: tuple[int, ...] | None
    filters: tuple[str, ...]
    reader: Reader
    reason: str


class ListedArray(NamedTuple):
    name: str
    shape: tuple[int, ...] | None
    dtype: DType | None
    coding: Coding


@fetching
def _coding(path: Path, name: str) -> Coding:
    with open_ordinary(path) as file:
        dataset = h5py.h5d.open(file.id, name.encode(errors="surrogateescape"))
        properties = dataset.get_create_plist()
        layout = read_layout(dataset, properties, ours=False)
        chunks = layout.chunks if properties.get_layout() == h5py.h5d.CHUNKED else None
        filters = tuple(filter_name(properties, f.id) for f in layout.pipeline)
        if layout.reason is None:
            return Coding(chunks, filters, "fast", "chunks decoded in parallel" if chunks else "contiguous")
        if missing := missing_filters(dataset):
            return Coding(chunks, filters, "none", f"needs filter {missing[0]}; install hdf5plugin")
        return Coding(chunks, filters, "h5py", layout.reason)


def _virtual_coding(path: Path, name: str, source: Source) -> Coding:
    origins = list(dict.fromkeys((as_path(piece.path), piece.spec.dataset) for piece in source.pieces))
    if origins == [(path, name)]:
        return Coding(None, (), "h5py", "virtual dataset whose mappings or types only HDF5 can apply")
    reason = f"virtual dataset, resolved to its {len(origins)} source{'' if len(origins) == 1 else 's'}"
    codings = [_coding(*origin) for origin in origins]
    filters = tuple(dict.fromkeys(name for coding in codings for name in coding.filters))
    for reader in ("none", "h5py"):
        if slow := next((coding for coding in codings if coding.reader == reader), None):
            return Coding(source.chunks, filters, slow.reader, f"{reason}: {slow.reason}")
    return Coding(source.chunks, filters, "fast", reason)


@fetching
def _entry(path: Path, name: str) -> ListedArray | None:
    """One bad dataset must not hide the others. None for a link to something else than a dataset."""
    shape = dtype = None
    try:
        with open_node(path, name) as target:
            home, inner, dataset = target.path, target.name, target.node
            if dataset is None:
                raise UnknownNameError(f"It links to {inner!r}, which {home} lacks.")
            if not isinstance(dataset, h5py.Dataset):
                return None
            layout, is_virtual = describe_dataset(dataset.id), dataset.is_virtual
        shape, dtype = layout.shape, layout.dtype
        source = ordinary_source(home, inner)
        coding = _virtual_coding(home, inner, source) if is_virtual else _coding(home, inner)
    except RemoteError:
        raise
    except H5DistError as error:
        return ListedArray(name, shape, dtype, Coding(None, (), "none", str(error)))
    return ListedArray(name, source.shape, source.dtype, coding)


def _file_entries(path: Path) -> Iterator[ListedArray]:
    names = [
        node.name for node in walk(path) if node.kind != "group" and (node.is_external or not node.is_alias)
    ]
    return filter(None, (_entry(path, name) for name in sorted(names, key=natural_key)))


def _store_entries(master: Master) -> Iterator[ListedArray]:
    """From the manifest, so that no partition is opened."""
    schema = master.schema
    for name in (*schema.variables, *([schema.dim] if schema.ids else []), *schema.statics):
        source, variable = master.source(name), schema.arrays[name]
        if is_chunked(source.shape, variable.file_dtype):
            codec = (
                schema.compressor_of(variable) if name in master.group.set_of else variable.compressor or GZIP
            )
            filters = tuple(CODECS[f.id].name for f in pipeline_for(codec, source.dtype.itemsize))
            coding = Coding(source.chunks, filters, "fast", "chunks decoded in parallel")
        else:
            coding = Coding(
                None, (), "h5py", "strings" if varies_in_length(source.dtype) else "scalar or empty"
            )
        yield ListedArray(master.full_name(name), source.shape, source.dtype, coding)


def list_arrays(container: Container) -> Iterator[ListedArray]:
    if isinstance(container, ChosenDataset):
        if container.store:
            return (entry for entry in list_arrays(container.store) if entry.name == container.name)
        return filter(None, [_entry(container.path, container.name)])
    master = container.master
    if master is None or master.manifest.is_skerch or needs_netcdf_view(master):
        return _file_entries(container.path)
    return (entry for group in master.groups_within() for entry in _store_entries(group))
