"""The nodes that a manifest puts into a master or merged file, through all its groups."""

import posixpath
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.manifest import Manifest


@dataclass(frozen=True, slots=True)
class TreeDataset:
    """A store and its merged file have equal ones."""

    dtype: DType
    shape: tuple[int, ...]
    dims: tuple[str, ...]  # The path of the dimension scale of each axis.
    in_partitions: bool = False
    time_unit: str | None = field(default=None, compare=False)
    coordinate: str | None = field(default=None, compare=False)  # Its name, if it calls itself a coordinate.


@dataclass(frozen=True)
class FileTree:
    datasets: dict[str, TreeDataset]  # Variables, static variables, IDs and flags, by path.
    groups: list[str]
    unlimited: frozenset[str] = field(default=frozenset(), compare=False)  # Dimensions, by path.

    def unlimited_axes(self, name: str) -> list[int]:
        return [axis for axis, dim in enumerate(self.datasets[name].dims) if dim in self.unlimited]

    @cached_property
    def bare_dims(self) -> set[str]:
        """The dimensions without a coordinate. Each has an empty dataset as its dimension scale."""
        return {dim for dataset in self.datasets.values() for dim in dataset.dims} - self.datasets.keys()


def tree_of(manifest: Manifest) -> FileTree:
    datasets, unlimited = {}, set()
    for path, group in manifest.groups.items():
        schema, rows = group.schema, group.rows
        own = {
            name: TreeDataset(
                v.dtype, v.whole_shape(rows), v.with_lead(schema.dim, v.dims), time_unit=v.time_unit
            )
            for name, v in schema.variables.items()
        }
        own |= {
            name: TreeDataset(v.dtype, v.shape, v.dims, time_unit=v.time_unit)
            for name, v in schema.statics.items()
        }
        if schema.variables:
            coordinate = schema.flags if manifest.merged else None
            own[schema.flags] = TreeDataset(np.dtype(object), (rows,), (schema.dim,), coordinate=coordinate)
        if schema.ids:
            own[schema.dim] = TreeDataset(
                schema.ids.dtype, (rows,), (schema.dim,), time_unit=schema.ids.time_unit
            )
        for name, dataset in own.items():
            dims = tuple(posixpath.join(path, dim) for dim in dataset.dims)
            datasets[posixpath.join(path, name)] = replace(
                dataset, dims=dims, in_partitions=name in group.set_of
            )
        if manifest.merged:
            unlimited |= {posixpath.join(path, dim) for dim in schema.unlimited}
    return FileTree(datasets, list(manifest.groups), frozenset(unlimited))
