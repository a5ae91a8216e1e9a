"""Describing the datasets of a file or store, and how the reader would treat each."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import h5py

from dask_h5dist._codecs import pipeline as codecs
from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._hdf5.datasets import is_chunked
from dask_h5dist._hdf5.layout import describe, filter_name, read_layout
from dask_h5dist._hdf5.links import links_below, locate_node
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._hdf5.walk import reachable
from dask_h5dist._inputs.hdf5_file import only_dataset, ordinary_source
from dask_h5dist._model.dtypes import DType, is_text
from dask_h5dist._model.manifest import SKERCH
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import natural_key
from dask_h5dist._model.source import Source
from dask_h5dist._read.fallback import missing_filters
from dask_h5dist.errors import H5DistError, UnknownNameError

Reader = Literal["fast", "h5py", "none"]

_FILTER_NAMES = {
    codecs.DEFLATE: "gzip",
    codecs.SHUFFLE: "shuffle",
    codecs.FLETCHER32: "fletcher32",
    codecs.LZF: "lzf",
    codecs.BLOSC: "blosc",
    codecs.LZ4: "lz4",
    codecs.BITSHUFFLE: "bitshuffle",
    codecs.ZSTD: "zstd",
}


class Coding(NamedTuple):
    chunks: tuple[int, ...] | None
    filters: tuple[str, ...]
    reader: Reader
    reason: str


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...] | None
    dtype: DType | None
    coding: Coding


def _coding(path: Path, name: str) -> Coding:
    with open_ordinary(path) as file:
        dataset = h5py.h5d.open(file.id, name.encode(errors="surrogateescape"))
        properties = dataset.get_create_plist()
        layout = read_layout(dataset, properties, ours=False)
        chunks = layout.chunks if properties.get_layout() == h5py.h5d.CHUNKED else None
        filters = tuple(_FILTER_NAMES.get(f.id) or filter_name(properties, f.id) for f in layout.pipeline)
        if layout.reason is None:
            return Coding(chunks, filters, "fast", "chunks decoded in parallel" if chunks else "contiguous")
        if missing := missing_filters(dataset):
            return Coding(chunks, filters, "none", f"needs filter {missing[0]}; install hdf5plugin")
        return Coding(chunks, filters, "h5py", layout.reason)


def _virtual_coding(path: Path, name: str, source: Source) -> Coding:
    origins = list(dict.fromkeys((Path(piece.path), piece.spec.dataset) for piece in source.pieces))
    if origins == [(path, name)]:
        return Coding(None, (), "h5py", "virtual dataset whose mappings or types only HDF5 can apply")
    reason = f"virtual dataset, resolved to its {len(origins)} source{'' if len(origins) == 1 else 's'}"
    codings = [_coding(*origin) for origin in origins]
    filters = tuple(dict.fromkeys(name for coding in codings for name in coding.filters))
    for reader in ("none", "h5py"):
        if slow := next((coding for coding in codings if coding.reader == reader), None):
            return Coding(source.chunks, filters, slow.reader, f"{reason}: {slow.reason}")
    return Coding(source.chunks, filters, "fast", reason)


def _entry(path: Path, name: str) -> Entry | None:
    """One bad dataset must not hide the others. None for a link to something else than a dataset."""
    shape = dtype = None
    try:
        home, inner = locate_node(path, name)
        with open_ordinary(home) as file:
            dataset = file.get(inner.encode(errors="surrogateescape"))
            if dataset is None:
                raise UnknownNameError(f"It links to {inner!r}, which {home} lacks.")
            if not isinstance(dataset, h5py.Dataset):
                return None
            layout, is_virtual = describe(dataset.id), dataset.is_virtual
        shape, dtype = layout.shape, layout.dtype
        source = ordinary_source(home, inner)
        coding = _virtual_coding(home, inner, source) if is_virtual else _coding(home, inner)
    except H5DistError as error:
        return Entry(name, shape, dtype, Coding(None, (), "none", str(error)))
    return Entry(name, source.shape, source.dtype, coding)


def file_entries(path: Path) -> Iterator[Entry]:
    with open_ordinary(path) as file:
        external = {name for name, kind in links_below(file).items() if kind == h5py.h5l.TYPE_EXTERNAL}
    names = [entry.name for entry in reachable(path) if not entry.is_alias or entry.name in external]
    return filter(None, (_entry(path, name) for name in sorted(names, key=natural_key)))


def store_entries(master: Master) -> Iterator[Entry]:
    """From the manifest, so that no partition is opened."""
    manifest, schema = master.manifest, master.manifest.schema
    if manifest.store == SKERCH:
        yield from file_entries(master.path)
        return
    for name in (*schema.variables, *([schema.dim] if schema.ids else []), *schema.statics):
        source = master.source(name)
        if is_chunked(source.shape, source.dtype):
            codec = schema.compression if name in schema.variables else "gzip"
            filters = tuple(_FILTER_NAMES[f.id] for f in codecs.pipeline_for(codec, source.dtype.itemsize))
            coding = Coding(source.chunks, filters, "fast", "chunks decoded in parallel")
        else:
            coding = Coding(None, (), "h5py", "strings" if is_text(source.dtype) else "scalar or empty")
        yield Entry(name, source.shape, source.dtype, coding)


def ordinary_attrs(path: Path, name: str | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes of a file, and of the dataset that `load` takes from it."""
    with open_ordinary(path) as file:
        own = foreign_attrs(file)
        name = only_dataset(file, path) if name is None else name
    home, inner = locate_node(path, name)
    with open_ordinary(home) as file:
        return own, foreign_attrs(file[inner.encode(errors="surrogateescape")])
