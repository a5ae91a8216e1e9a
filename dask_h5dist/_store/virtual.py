"""The virtual datasets through which other tools read a store's master."""

import os
import posixpath
from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import ordered_group
from dask_h5dist._hdf5.datasets import create_dataset, creation_list, new_dataset
from dask_h5dist._model.dtypes import Array, is_text
from dask_h5dist._model.grid import Extent
from dask_h5dist._model.manifest import Manifest, VariableSet
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.values import UNWRITTEN

_FLAGS = Variable(np.dtype(object), (), (), ())


def _literal(name: str) -> bytes:
    """HDF5 reads % in the names of a mapping as a format."""
    return os.fsencode(name).replace(b"%", b"%%")


def _fill_for_lost_files(variable: Variable) -> Array | None:
    fill = None if is_text(variable.dtype) else variable.fillvalue
    return np.array(np.nan, variable.dtype) if fill is None and variable.dtype.kind in "fc" else fill


def _create(
    file: Any,
    path: str,
    variable: Variable,
    *,
    rows: int,
    name: str,
    partitions: Iterable[tuple[bytes, Extent]],
    fill: Array | None,
) -> None:
    """A virtual dataset at `path` that maps the dataset `name` of each partition."""
    shape = variable.whole_shape(rows)
    if not all(shape):
        create_dataset(file, path, shape, variable.dtype)
        return
    properties, space, ones = creation_list(fill), h5py.h5s.create_simple(shape), (1,) * len(shape)
    spaces: dict[tuple[int, ...], Any] = {}
    inner = _literal(name)
    for partition, extent in partitions:
        region = variable.region(extent)
        if (block := tuple(map(len, region))) not in spaces:
            spaces[block] = h5py.h5s.create_simple(block)
        space.select_hyperslab(tuple(cells.start for cells in region), ones, block=block)
        properties.set_virtual(space, partition, inner, spaces[block])
    new_dataset(file, path, variable.dtype, h5py.h5s.create_simple(shape), properties)


def _partitions(manifest: Manifest, variable_set: VariableSet) -> list[tuple[bytes, Extent]]:
    names = map(manifest.unnamed.get, variable_set.tags, variable_set.files)
    return [(_literal(str(name)), variable_set.grid.extent(number)) for number, name in enumerate(names)]


def create_virtual_datasets(file: Any, manifest: Manifest) -> None:
    for path, group in manifest.groups.items():
        ordered_group(file, path)
        partitions = {each.id: _partitions(manifest, each) for each in group.sets}
        for name in (*group.schema.variables, *group.schema.statics):
            if own := group.set_of.get(name):
                variable = group.schema_of(own).variables[name]
                _create(
                    file,
                    posixpath.join(path, name),
                    variable,
                    rows=own.grid.bounds[-1],
                    name=name,
                    partitions=partitions[own.id],
                    fill=_fill_for_lost_files(variable),
                )
        if group.row_sets:
            # A cell can have one mapping only, so a row shows the flag that it has in its first partition.
            first = group.row_sets[0]
            _create(
                file,
                posixpath.join(path, group.schema.flags),
                _FLAGS,
                rows=group.rows,
                name=first.flags,
                partitions=partitions[first.id][:: first.grid.per_slab],
                fill=np.array(UNWRITTEN, object),
            )
