"""A manifest with its path, and the sources and pieces through which its variables are read."""

import os
from dataclasses import dataclass
from pathlib import Path

from dask_h5dist._model.manifest import Header, Manifest
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.source import DatasetSpec, Piece, Source
from dask_h5dist.errors import ArgumentError, UnknownNameError


def variable_spec(record: Manifest | Header, name: str, master: Path, *, sealed: bool) -> DatasetSpec:
    variable = record.schema.variables[name]
    return DatasetSpec(
        name,
        variable.dtype,
        encoded=not record.is_skerch,
        flags=record.schema.flags,
        master=str(master),
        sealed=sealed,
        fill=variable.fill,
    )


def lone_source(path: Path, tag: str, name: str, variable: Variable, shape: tuple[int, ...]) -> Source:
    """A dataset that one of our files holds whole: the IDs or a static variable."""
    spec = DatasetSpec(name, variable.dtype, encoded=True, master=str(path))
    piece = Piece(str(path), spec, shape, 0, shape[0] if shape else 1, tag=tag)
    return Source(shape, variable.dtype, [piece], chunks=variable.chunks)


@dataclass(frozen=True, slots=True, eq=False)
class Master:
    """A store's master, or a merged file."""

    path: Path
    manifest: Manifest

    @property
    def revision(self) -> str:
        return self.manifest.revision

    @property
    def count(self) -> int:
        return len(self.manifest.files)

    def partition_path(self, index: int) -> Path:
        """The file that holds a partition's rows now."""
        return self.path if self.manifest.merged else self.path.with_name(self.manifest.files[index])

    def variable_name(self, name: str | None) -> str:
        """`name` checked, or the only variable."""
        names = list(self.manifest.schema.variables)
        if name is None and len(names) != 1:
            raise ArgumentError(f"{self.path} holds the variables {names}; choose one by its name.")
        if name is not None and name not in names:
            raise UnknownNameError(f"{self.path} has no variable {name!r}; expected one of {names}.")
        return names[0] if name is None else name

    def pieces(self, name: str, indices: range | None = None) -> list[Piece]:
        manifest = self.manifest
        spec = variable_spec(manifest, name, self.path, sealed=manifest.sealed)
        row, bounds = manifest.schema.variables[name].shape, manifest.bounds
        spans = [(i, bounds[i], bounds[i + 1]) for i in (range(self.count) if indices is None else indices)]
        if manifest.merged:
            path, shape = str(self.path), (manifest.rows, *row)
            tag = "" if manifest.is_skerch else manifest.store
            return [Piece(path, spec, shape, low, high, offset=low, tag=tag) for _, low, high in spans]
        folder, files, tags = os.path.join(self.path.parent, ""), manifest.files, manifest.tags
        return [
            Piece(folder + files[i], spec, (stop - start, *row), start, stop, tag=tags[i])
            for i, start, stop in spans
        ]

    def partition_pieces(self, index: int) -> list[Piece]:
        """One partition's piece of every variable."""
        return [self.pieces(name, range(index, index + 1))[0] for name in self.manifest.schema.variables]

    def source(self, name: str | None = None) -> Source:
        """A variable, a static variable or the IDs."""
        manifest, schema = self.manifest, self.manifest.schema
        if name is not None and name in schema.statics:
            static = schema.statics[name]
            return lone_source(self.path, manifest.store, name, static, static.shape)
        if name == schema.dim and schema.ids:
            return lone_source(self.path, manifest.store, schema.dim, schema.ids, (manifest.rows,))
        name = self.variable_name(name)
        variable = schema.variables[name]
        return Source(
            (manifest.rows, *variable.shape),
            variable.dtype,
            self.pieces(name),
            chunks=variable.chunks,
            bounds=manifest.bounds,
        )

    def header(self, index: int) -> Header:
        manifest = self.manifest
        start, stop = manifest.bounds[index : index + 2]
        return Header(
            store=manifest.store,
            template=manifest.template,
            schema=manifest.schema,
            tag=manifest.tags[index],
            rows=stop - start,
            start=start,
            total=manifest.rows,
        )
