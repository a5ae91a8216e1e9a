"""The catalogue of a group in a netCDF-4 or plain HDF5 file."""

import math
import posixpath
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.links import open_node, own_children
from dask_h5dist._hdf5.netcdf import TIME_ATTRS, is_bare
from dask_h5dist._hdf5.remote import explore, fetching
from dask_h5dist._hdf5.walk import walk
from dask_h5dist._inputs.hdf5_file import offered_names, ordinary_source
from dask_h5dist._model.dtypes import Array, blank
from dask_h5dist._model.names import DEFAULT_DIM, free_name
from dask_h5dist._model.source import Box, Source
from dask_h5dist._model.warn import warn
from dask_h5dist._read.view import View
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.conventions import Dimension, PhonyNames, Scales, netcdf_attrs, netcdf_encoding
from dask_h5dist._xarray.structure import own_name
from dask_h5dist.errors import ArgumentError, UnknownNameError


@dataclass(frozen=True, slots=True, eq=False)
class _FileVariable:
    """A dataset whose axes may have no names yet."""

    source: Source
    scales: list[Dimension | None]  # For every axis of the source.
    labels: list[str]  # HDF5's own names for axes; empty where there is none.
    attrs: dict[str, Any]
    encoding: dict[str, Any]


def group_paths(path: Path, name: str) -> list[str]:
    """A group and all below it, parents first, relative to that group."""
    nodes = walk(path, name, follow_links=False, every_path=True)
    if not nodes or nodes[0].kind != "group":
        raise UnknownNameError(f"{path} has no group {name!r}; see `h5dist info`.")
    return [node.name for node in nodes if node.kind == "group"]


@fetching
def file_catalogue(
    path: Path,
    name: str | None,
    dropped: frozenset[str],
    phony: PhonyNames | None,
    rows: int | None,
    *,
    one_array: bool = False,
) -> Catalogue:
    """The datasets of a group, or one dataset with its coordinates.

    Axes without a scale get netCDF's names if `phony` is given, and otherwise ours. In that case the
    datasets with `rows` rows, by default as many as the largest has, share the dimension of the rows.
    `one_array` says that the caller will take the group's only variable.
    """
    with open_node(path, name or "/") as target:
        (home, inner, file), node = target, target.node
        if not isinstance(node, h5py.Group | h5py.Dataset):
            raise UnknownNameError(
                f"{path} has no dataset or group {name!r}; expected one of {offered_names(path)}."
            )
        is_dataset = isinstance(node, h5py.Dataset)
        if is_dataset and is_bare(node):
            raise UnknownNameError(f"{name!r} in {path} is a dimension without values; name a variable.")
        group = file[posixpath.dirname(f"/{inner}")] if is_dataset else node
        explore(file, group)
        scales, dataset_name = Scales(group), own_name(posixpath.basename((name or "").rstrip("/")))
        places = {dataset_name: inner} if is_dataset else _member_paths(group)
        found = _read_variables(home, places, dropped, file, scales)
        if is_dataset and found:
            places = _coordinate_paths(found[dataset_name], group)
            found |= _read_variables(home, places, dropped | {dataset_name}, file, scales)
        has_own = found or not dropped.isdisjoint(places)
        if not has_own and not is_dataset and phony is None and (below := _datasets_below(home, inner)):
            if len(below) == 1:
                return file_catalogue(home, f"{inner}/{below[0]}", dropped, phony, rows)
            raise ArgumentError(f"{path} has its datasets in groups: {below[:30]}; name a dataset or group.")
        if not is_dataset and (unread := places.keys() - found.keys() - dropped):
            _report_links(home, inner, list(found), unread, one_array)
        attrs = {} if is_dataset else netcdf_attrs(group)
        spare = None if phony is None else phony.by_length(group, scales)
    dim, dims = _name_axes(found, spare, rows)
    listed = {
        word
        for item in (*found.values(), None)
        for word in _listed_coordinates(item.attrs if item else attrs)
    }
    entries = {}
    for own, item in found.items():
        # The engine leaves CF's list of coordinates to xarray, where the caller can turn it off.
        coord = dims[own] == (own,) or (
            phony is None and own in listed and not (is_dataset and own == dataset_name)
        )
        text = h5py.check_string_dtype(item.source.dtype)
        convert = _decode_text if text and text.length is None else None
        entries[own] = Entry(
            View.of(item.source), dims[own], item.attrs, item.encoding, coord, convert=convert
        )
    used = [scale for item in found.values() for scale in item.scales if scale]
    catalogue = Catalogue(
        str(path),
        entries,
        dim,
        attrs,
        indexed=frozenset(own for own in entries if dims[own] == (own,)),
        unlimited=frozenset(scale.name for scale in used if scale.unlimited),
        array_name={dataset_name: dataset_name} if is_dataset else {},
        is_netcdf=bool(used),
        names_axes=bool(used),
    )
    return catalogue.about([dataset_name]) if is_dataset and found else catalogue


def _member_paths(group: Any) -> dict[str, str]:
    """The paths of a group's variables, and of links that may lead to some."""
    bare = [name for name, dataset in own_children(group, h5py.Dataset).items() if is_bare(dataset)]
    others = {*bare, *own_children(group, h5py.Group), *own_children(group, h5py.Datatype)}
    return {own_name(name): posixpath.join(group.name, name) for name in group if name not in others}


def _datasets_below(path: Path, group: str) -> list[str]:
    nodes = [node for node in walk(path, group) if not node.is_alias]
    return [node.name for node in nodes if node.kind not in ("group", "dimension", "dangling link")]


def _report_links(path: Path, group: str, found: list[str], links: set[str], one_array: bool) -> None:
    """Report a group's links that gave no variable: they lead to other groups, or are broken."""
    nodes = [node for node in walk(path, group) if node.kind != "group" and not node.is_alias]
    behind = [node for node in nodes if own_name(node.name.split("/")[0]) in links]
    if one_array and (others := [entry.name for entry in behind if entry.kind != "dangling link"]):
        names = [*found, *others]
        raise ArgumentError(f"{path} holds the datasets {names[:30]}; choose one by its name.")
    broken = [e.name for e in behind if e.kind in ("broken link", "dangling link") and "/" not in e.name]
    if broken:
        warn(f"The broken links {broken[:30]} in {path} are left out.")


def _listed_coordinates(attrs: Mapping[str, Any]) -> list[str]:
    text = attrs.get("coordinates")
    return text.split() if isinstance(text, str) else []


def _coordinate_paths(item: _FileVariable, group: Any) -> dict[str, str]:
    places = {
        name: posixpath.join(group.name, name) for name in _listed_coordinates(item.attrs) if name in group
    }
    return places | {scale.name: scale.path for scale in item.scales if scale}


def _read_variables(
    path: Path, places: Mapping[str, str], dropped: frozenset[str], file: Any, scales: Scales
) -> dict[str, _FileVariable]:
    found = {}
    for name, place in places.items():
        if name in dropped:
            continue
        with open_node(path, place, file) as target:
            home, inner, dataset = target.path, target.name, target.node
            if isinstance(dataset, h5py.Dataset) and not is_bare(dataset):
                own = scales if home == path else Scales(dataset.parent)
                found[name] = _read_variable(ordinary_source(home, inner), dataset, own)
    return found


def _read_variable(source: Source, dataset: Any, scales: Scales) -> _FileVariable:
    found, labels = scales.of(dataset), []
    if "DIMENSION_LABELS" in dataset.attrs:
        labels = [axis.label for axis in dataset.dims]
    # An array type gives the source axes that the dataset lacks.
    found += [None] * (len(source.shape) - len(found))
    labels += [""] * (len(source.shape) - len(labels))
    shape = tuple(scale.size if scale else size for scale, size in zip(found, source.shape, strict=True))
    if shape != source.shape:
        has_fill = not source.dtype.hasobject or h5py.check_string_dtype(source.dtype)
        fill = np.array(dataset.fillvalue, source.dtype) if has_fill else blank(source.dtype)
        source = _padded(source, shape, fill)
    attrs, encoding = netcdf_attrs(dataset), netcdf_encoding(dataset)
    text = h5py.check_string_dtype(source.dtype)
    is_str = text is not None and text.length is None and text.encoding == "utf-8"
    encoding |= {"dtype": str if is_str else source.dtype, "original_shape": shape}
    if source.dtype.kind in "mM":  # One of our datasets, which the reader already gives as times.
        attrs = {key: value for key, value in attrs.items() if key not in (*TIME_ATTRS, "_FillValue")}
    return _FileVariable(source, found, labels, attrs, {**encoding, "source": dataset.file.filename})


def _padded(source: Source, shape: tuple[int, ...], fill: Array) -> Source:
    """A variable that is shorter than its unlimited dimensions reads as its fill value beyond its end."""
    rest = tuple(map(range, source.shape[1:]))
    pieces = [
        p._replace(
            box=p.box
            or Box((range(p.start, p.stop), *rest), (range(p.offset, p.offset + p.stop - p.start), *rest))
        )
        for p in source.pieces
        if all(source.shape)
    ]
    gaps = [(0, shape[0], fill), *source.gaps]
    return Source(shape, source.dtype, pieces, gaps=gaps, overlaps=source.overlaps, chunks=source.chunks)


def _decode_text(raw: Array) -> Array:
    items = [item.decode(errors="surrogateescape") if isinstance(item, bytes) else item for item in raw.flat]
    return np.array(items, object).reshape(raw.shape)


def _name_axes(
    found: Mapping[str, _FileVariable], phony: Mapping[int, list[str]] | None, rows: int | None
) -> tuple[str | None, dict[str, tuple[str, ...]]]:
    """The dimension of the rows, and the dimensions of every dataset."""
    sizes = {s.name: s.size for item in found.values() for s in item.scales if s}
    arrays = [name for name, item in found.items() if item.source.shape]
    fitting = [name for name in arrays if found[name].source.shape[0] == rows] or arrays
    main = max(fitting, key=lambda name: math.prod(found[name].source.shape), default=None)
    named = {}
    for name, item in found.items():
        dims: list[str] = []
        seen: Counter[int] = Counter()
        for axis, (size, scale) in enumerate(zip(item.source.shape, item.scales, strict=True)):
            if scale and sizes[scale.name] == size:
                dims.append(scale.name)
                continue
            is_row = main is not None and size == found[main].source.shape[0]
            if phony is None:
                ours = f"dim_{axis - 1}" if axis else DEFAULT_DIM if is_row else ""
                candidates = [item.labels[axis], ours]
            else:
                candidates = phony.get(size, [])[seen[size] :][:1]
                seen[size] += 1
            dims.append(
                _choose_dim(
                    candidates, f"{name}_dim_{axis}", size, dims, sizes, found if phony is None else {}
                )
            )
        named[name] = tuple(dims)
    return main and named[main][0], named


def _choose_dim(
    candidates: list[str],
    fallback: str,
    size: int,
    own: list[str],
    sizes: dict[str, int],
    nodes: Mapping[str, _FileVariable],
) -> str:
    """The first candidate that suits an axis of this size. A dataset of that name must be its coordinate."""
    for name in candidates:
        suits = name not in nodes or nodes[name].source.shape == (size,)
        if name and name not in own and suits and sizes.setdefault(name, size) == size:
            return name
    name = free_name(fallback, {*sizes, *nodes})
    sizes[name] = size
    return name
