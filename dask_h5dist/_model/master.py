"""A manifest with its path, and the sources and pieces through which its variables are read."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from dask_h5dist._model.grid import Extent
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import ROOT_GROUP, Group, Manifest, PartitionId, VariableSet
from dask_h5dist._model.names import is_within
from dask_h5dist._model.schema import Schema, Variable
from dask_h5dist._model.source import Box, DatasetSpec, Piece, Source, to_front
from dask_h5dist._model.urls import join_path
from dask_h5dist.errors import ArgumentError, UnknownNameError


def variable_spec(schema: Schema, name: str, master: Path, **more: Any) -> DatasetSpec:
    variable = schema.variables[name]
    arguments = {"encoded": True, "flags": schema.flags, "dataset": name, **more}
    return DatasetSpec(
        dtype=variable.dtype,
        master=str(master),
        fill=variable.fill,
        lead_axis=variable.axis,
        step=variable.step,
        **arguments,
    )


def variable_piece(
    path: str,
    spec: DatasetSpec,
    variable: Variable,
    extent: Extent,
    tag: str,
    *,
    fallback: str = "",
    whole_rows: int | None = None,
) -> Piece:
    """A variable's cells in one partition, or with `whole_rows` the same cells in a merged file."""
    start, stop, box = extent
    if not box and not variable.axis:
        rows, offset = (stop - start, 0) if whole_rows is None else (whole_rows, start)
        return Piece(path, spec, (rows, *variable.shape), start, stop, offset, tag, None, fallback)
    region = variable.region(extent)
    if whole_rows is None:
        shape = tuple(map(len, region))
        mapped = tuple(map(range, shape))
    else:
        shape, mapped = variable.whole_shape(whole_rows), region
    if spec.lead_first:
        region, mapped = to_front(region, variable.axis), to_front(mapped, variable.axis)
    return Piece(path, spec, shape, region[0].start, region[0].stop, 0, tag, Box(region, mapped), fallback)


def lone_source(
    path: Path, tag: str, name: str, variable: Variable, shape: tuple[int, ...], **more: Any
) -> Source:
    """A dataset that one of our files holds whole: the IDs or a static variable."""
    fallback = more.pop("fallback", "")
    spec = DatasetSpec(
        name, variable.dtype, encoded=True, step=variable.step, **{"master": str(path), **more}
    )
    piece = Piece(str(path), spec, shape, 0, shape[0] if shape else 1, tag=tag, fallback=fallback)
    return Source(shape, variable.dtype, [piece], chunks=variable.chunks)


@dataclass(frozen=True, eq=False)
class Master:
    """One group of one version of a store, or of a merged file. By default that is the root."""

    path: Path  # The master under its fixed name.
    manifest: Manifest
    group_path: str = ROOT_GROUP
    file: Path | None = None  # Where the manifest was read, if that is a copy: an old version or a draft.
    index: Any = None  # The `FileIndex` of that file. None if it has none, as after an edit by another tool.

    @property
    def revision(self) -> str:
        return self.manifest.revision

    @property
    def group(self) -> Group:
        return self.manifest.groups[self.group_path]

    @property
    def schema(self) -> Schema:
        return self.group.schema

    @property
    def rows(self) -> int:
        return self.group.rows

    @property
    def extra(self) -> Mapping[str, Any]:
        return self.group.extra

    @property
    def own_file(self) -> Path:
        """The file that has this version's IDs, attributes and small static variables."""
        return self.file or self.path

    @property
    def is_pristine(self) -> bool:
        """Whether its index shows that no other tool has changed or added anything."""
        return self.index is not None and not self.index.stamp.get("additions")

    @property
    def version_copy(self) -> Path:
        """The hidden copy of this version's master, which is there once a later version is."""
        return self.path.with_name(self.manifest.template.version_copy(self.manifest.version))

    def at(self, group_path: str) -> Self:
        """Another group of the same version."""
        if group_path not in self.manifest.groups:
            known = [path for path in self.manifest.groups if path]
            raise UnknownNameError(f"{self.path} has no group {group_path!r}; expected one of {known}.")
        return self if group_path == self.group_path else replace(self, group_path=group_path)

    def full_name(self, name: str) -> str:
        """The path of one of the group's datasets in the master."""
        return posixpath.join(self.group_path, name)

    def locate(self, name: str) -> tuple[Self, str]:
        """The group that a name leads into, from this one, and the rest of the name."""
        path, rest = self.manifest.group_holding(self.full_name(name.lstrip("/")))
        return self.at(path), rest

    @cached_property
    def partitions(self) -> list[PartitionId]:
        return list(self.group.partitions())

    @cached_property
    def row_partitions(self) -> list[PartitionId]:
        return [partition for partition in self.partitions if partition.set.dim == self.schema.dim]

    def partition_path(self, partition: PartitionId) -> Path:
        """The file that holds a partition's cells now."""
        usual = partition.set.files[partition.number]
        if self.manifest.merged:
            return self.path
        return self.path.with_name(self.manifest.unnamed.get(partition.tag, usual))

    def variable_name(self, name: str | None) -> str:
        """`name` checked, or the only variable. Static ones count only if there are no others."""
        schema = self.schema
        if name is not None and (name in schema.variables or name in schema.statics):
            return name
        names = list(schema.variables or schema.statics)
        if name is None and len(names) == 1:
            return names[0]
        groups = [
            path for path in self.manifest.groups if path and posixpath.dirname(path) == self.group_path
        ]
        held = f"{names} and the groups {groups}" if groups else names
        if name is None and not names and not groups:
            raise ArgumentError(f"{self.path} holds no variable.")
        if name is None:
            raise ArgumentError(f"{self.path} holds the variables {held}; choose one by its name.")
        raise UnknownNameError(f"{self.path} has no variable {name!r}; expected one of {held}.")

    def variable(self, name: str) -> Variable:
        """A variable or a static variable."""
        return self.schema.statics.get(name) or self.schema.variables[self.variable_name(name)]

    def array(self, name: str) -> Variable:
        """A variable, a static variable or the IDs."""
        return (self.schema.ids if name == self.schema.dim else None) or self.variable(name)

    def shape_of(self, name: str) -> tuple[int, ...]:
        variable = self.array(name)
        return variable.shape if name in self.schema.statics else variable.whole_shape(self.rows)

    def dims_of(self, name: str) -> tuple[str, ...]:
        variable = self.array(name)
        return (
            variable.dims
            if name in self.schema.statics
            else variable.with_lead(self.schema.dim, variable.dims)
        )

    def groups_within(self) -> list[Self]:
        """This group and all below it."""
        return [self.at(path) for path in self.manifest.groups if is_within(path, self.group_path)]

    def pieces(self, name: str, numbers: range | None = None, *, lead_first: bool = False) -> list[Piece]:
        """A variable's piece in each partition of its set. `lead_first` moves the rows to axis 0."""
        manifest, variable_set = self.manifest, self.group.set_of[name]
        schema, grid = self.group.schema_of(variable_set), variable_set.grid
        variable = schema.variables[name]
        numbers = range(len(variable_set.tags)) if numbers is None else numbers
        spec = variable_spec(
            schema,
            name,
            self.path,
            encoded=not manifest.is_skerch,
            sealed=manifest.sealed,
            lead_first=lead_first,
        )
        if manifest.merged:
            flags = self.full_name(self.schema.flags) if name in self.schema.variables else None
            spec = replace(spec, dataset=self.full_name(name), flags=flags)
            path, tag, rows = str(self.path), "" if manifest.is_skerch else manifest.lineage, grid.bounds[-1]
            return [
                variable_piece(path, spec, variable, grid.extent(n), tag, whole_rows=rows) for n in numbers
            ]
        if not manifest.is_skerch:
            spec = replace(spec, version=manifest.version, editable=not self.group.token)
            spec = replace(spec, fills_file=len(variable_set.variables) == 1)
        folder, pieces = join_path(self.path.parent, ""), []
        for number in numbers:
            tag, usual = variable_set.tags[number], folder + variable_set.files[number]
            # A commit or its finalizing may move the file at any time, from one of these names to the other.
            if tag in manifest.unnamed:
                path, other = folder + manifest.unnamed[tag], usual
            else:
                path, other = usual, folder + manifest.template.hidden(tag) if tag else ""
            pieces.append(variable_piece(path, spec, variable, grid.extent(number), tag, fallback=other))
        return pieces

    def partition_pieces(self, partition: PartitionId) -> list[Piece]:
        """One partition's piece of every variable."""
        numbers = range(partition.number, partition.number + 1)
        return [self.pieces(name, numbers)[0] for name in partition.set.variables]

    def flag_pieces(self) -> list[Piece]:
        """A piece for each partition that has flags of the rows."""
        return [piece for each in self.group.row_sets for piece in self.pieces(each.variables[0])]

    def _in_master(self, name: str, variable: Variable, shape: tuple[int, ...], *, grows: bool) -> Source:
        manifest, more = self.manifest, {}
        if not manifest.merged:
            more = {
                "version": manifest.version,
                "fallback": str(self.path if self.file else self.version_copy),
            }
        path, name = self.own_file, self.full_name(name)
        return lone_source(
            path, manifest.lineage, name, variable, shape, master=str(self.path), grows=grows, **more
        )

    def source(self, name: str | None = None, *, lead_first: bool = False) -> Source:
        """A variable, a static variable or the IDs, with its axes as stored, or with its rows first."""
        schema = self.schema
        if name == schema.dim and schema.ids:
            return self._in_master(schema.dim, schema.ids, (self.rows,), grows=True)
        name = self.variable_name(name)
        if name not in self.group.set_of:
            return self._in_master(name, schema.statics[name], schema.statics[name].shape, grows=False)
        variable_set = self.group.set_of[name]
        variable, grid = self.group.schema_of(variable_set).variables[name], variable_set.grid
        lead_first = lead_first and variable.axis > 0
        others = [
            grid.splits.get(dim, [0, size]) for dim, size in zip(variable.dims, variable.shape, strict=True)
        ]
        edges = (grid.bounds, *others) if lead_first else variable.with_lead(grid.bounds, others)
        return Source(
            tuple(bounds[-1] for bounds in edges),
            variable.dtype,
            self.pieces(name, lead_first=lead_first),
            chunks=to_front(variable.chunks, variable.axis) if lead_first else variable.chunks,
            bounds=edges[0],
            other_bounds=edges[1:],
        )

    def header(self, partition: PartitionId) -> Header:
        start, stop, box = partition.extent
        return Header(
            store=self.manifest.store,
            template=self.manifest.template,
            schema=self.group.schema_of(partition.set),
            tag=partition.tag,
            rows=stop - start,
            start=start,
            total=partition.set.grid.bounds[-1],
            box=box,
            group=self.group_path,
            alone=self.is_only_set(partition.set),
        )

    def is_only_set(self, variable_set: VariableSet) -> bool:
        return len(self.manifest.groups) == 1 and self.group.sets == [variable_set] == self.group.row_sets
