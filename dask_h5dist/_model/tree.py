"""The nodes that a manifest puts into a master or merged file, through all its groups."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.manifest import Manifest


class TreeDataset(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    dims: tuple[str, ...]  # The path of the dimension scale of each axis.
    in_partitions: bool = False


@dataclass(frozen=True)
class FileTree:
    datasets: dict[str, TreeDataset]  # Variables, static variables, IDs and flags, by path.
    groups: list[str]

    @cached_property
    def bare_dims(self) -> set[str]:
        """The dimensions without a coordinate. Each has an empty dataset as its dimension scale."""
        return {dim for dataset in self.datasets.values() for dim in dataset.dims} - self.datasets.keys()


def tree_of(manifest: Manifest) -> FileTree:
    datasets = {}
    for path, group in manifest.groups.items():
        schema, rows = group.schema, group.rows
        own = {
            name: TreeDataset(v.dtype, v.whole_shape(rows), v.with_lead(schema.dim, v.dims))
            for name, v in schema.variables.items()
        }
        own |= {name: TreeDataset(v.dtype, v.shape, v.dims) for name, v in schema.statics.items()}
        if schema.variables:
            own[schema.flags] = TreeDataset(np.dtype(object), (rows,), (schema.dim,))
        if schema.ids:
            own[schema.dim] = TreeDataset(schema.ids.dtype, (rows,), (schema.dim,))
        for name, dataset in own.items():
            dims = tuple(posixpath.join(path, dim) for dim in dataset.dims)
            datasets[posixpath.join(path, name)] = dataset._replace(
                dims=dims, in_partitions=name in group.set_of
            )
    return FileTree(datasets, list(manifest.groups))
