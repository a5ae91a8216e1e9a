"""The virtual datasets through which other tools read a store's master."""

import functools
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import ordered_group
from dask_h5dist._hdf5.datasets import create_dataset, creation_list, new_dataset
from dask_h5dist._model.dtypes import Array, varies_in_length
from dask_h5dist._model.grid import Grid
from dask_h5dist._model.manifest import Manifest, VariableSet
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.values import UNWRITTEN

_FLAGS = Variable(np.dtype(object), (), (), ())


def _literal(name: str) -> bytes:
    """HDF5 reads % in the names of a mapping as a format."""
    return os.fsencode(name).replace(b"%", b"%%")


def _fill_for_lost_files(variable: Variable) -> Array | None:
    fill = None if varies_in_length(variable.dtype) else variable.fillvalue
    return np.array(np.nan, variable.dtype) if fill is None and variable.dtype.kind in "fc" else fill


def _boxes(variable: Variable, grid: Grid) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The first cell and the shape of each partition's part of a variable."""
    edges = [np.array(bounds) for bounds in (grid.bounds, *grid.splits.values())]
    places = np.indices([len(bounds) - 1 for bounds in edges]).reshape(len(edges), -1)
    starts = np.zeros((grid.count, len(variable.dims) + 1), np.int64)
    shapes = starts + variable.whole_shape(0)
    for axis, bounds, place in zip(variable.grid_axes(grid.splits), edges, places, strict=True):
        starts[:, axis], shapes[:, axis] = bounds[place], np.diff(bounds)[place]
    return zip(map(tuple, starts.tolist()), map(tuple, shapes.tolist()), strict=True)


def _create(
    file: Any, path: str, variable: Variable, grid: Grid, *, files: list[bytes], name: str, fill: Array | None
) -> None:
    """A virtual dataset at `path` that maps the dataset `name` of each partition's file."""
    shape = variable.whole_shape(grid.bounds[-1])
    if not all(shape):
        create_dataset(file, path, shape, variable.file_dtype)
        return
    properties, space, ones = creation_list(fill), h5py.h5s.create_simple(shape), (1,) * len(shape)
    inner, space_of = _literal(name), functools.cache(h5py.h5s.create_simple)
    for partition, (start, block) in zip(files, _boxes(variable, grid), strict=True):
        space.select_hyperslab(start, ones, block=block)
        properties.set_virtual(space, partition, inner, space_of(block))
    new_dataset(file, path, variable.file_dtype, h5py.h5s.create_simple(shape), properties)


def _files(manifest: Manifest, variable_set: VariableSet) -> list[bytes]:
    pairs = zip(variable_set.tags, variable_set.files, strict=True)
    return [_literal(manifest.unnamed.get(tag, name)) for tag, name in pairs]


def create_virtual_datasets(file: Any, manifest: Manifest) -> None:
    for path, group in manifest.groups.items():
        ordered_group(file, path)
        files = {each.id: _files(manifest, each) for each in group.sets}
        for name in (*group.schema.variables, *group.schema.statics):
            if own := group.set_of.get(name):
                variable = group.schema_of(own).variables[name]
                place, fill = posixpath.join(path, name), _fill_for_lost_files(variable)
                _create(file, place, variable, own.grid, files=files[own.id], name=name, fill=fill)
        if group.row_sets:
            # A cell can have one mapping only, so a row shows the flag that it has in its first partition.
            first = group.row_sets[0]
            _create(
                file,
                posixpath.join(path, group.schema.flags),
                _FLAGS,
                Grid(first.grid.bounds),
                files=files[first.id][:: first.grid.per_slab],
                name=first.flags,
                fill=np.array(UNWRITTEN, object),
            )
