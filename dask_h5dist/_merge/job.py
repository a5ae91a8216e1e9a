"""What the steps of a merge share: its description, its work folder, and each partition's part."""

import math
import os
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from dask_h5dist._codecs.pipeline import Padding, codec_for
from dask_h5dist._hdf5.datasets import is_chunked
from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._model.chunking import chunk_grid
from dask_h5dist._model.manifest import digest
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.source import Piece, Source
from dask_h5dist.errors import ConflictError


class ChunkNumbers(NamedTuple):
    """How a variable's chunks are numbered among all of the output's."""

    first: int
    per_band: int  # A band is the chunks that hold the same rows.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MergeJob:
    id: str
    master: Path
    revision: str | None  # Of the master when this call began the job; None if an earlier call began it.
    out: Path
    work: Path
    schema: Schema  # Of the output.
    rows: int
    require_flag: str | None = None
    deletes: bool
    overwrite: bool

    @property
    def resumed(self) -> bool:
        """Whether an earlier call began it, and may have deleted partitions."""
        return self.revision is None

    @property
    def in_place(self) -> bool:
        return self.out == self.master

    @property
    def published(self) -> bool:
        return bool(stamp_of(self.out).get("merged") == self.id)

    @property
    def spills(self) -> bool:
        """Whether re-encoded chunks wait in scratch files, or are encoded twice to save the space."""
        codec = codec_for(self.schema.compression)
        return not self.deletes or not (codec.is_repeatable or codec.padding)

    @property
    def padding(self) -> Padding | None:
        return None if self.spills else codec_for(self.schema.compression).padding

    @property
    def laid_out(self) -> Path:
        """The folder that appears, whole, once the output has been laid out."""
        return self.work / "laid-out"

    @property
    def file(self) -> Path:
        return self.laid_out / "merged"

    @property
    def addresses(self) -> Path:
        """The addresses of the output's chunks, variable after variable."""
        return self.laid_out / "addresses"

    def spill(self, index: int) -> Path:
        return self.work / f"segments-{index}"

    def unchecked_spill(self, index: int) -> Path:
        """The scratch file of release 0.1, in which each chunk follows its length and has no CRC."""
        return self.work / f"recoded-{index}"

    def marker(self, index: int) -> Path:
        """An empty file which says that a part has been copied durably."""
        return self.work / f"copied-{index}"

    def chunked(self) -> dict[str, ChunkNumbers]:
        """The variables that are stored in chunks."""
        found, first = {}, 0
        for name, variable in self.schema.variables.items():
            if is_chunked(shape := (self.rows, *variable.shape), variable.dtype):
                grid = chunk_grid(shape, variable.chunks)
                found[name] = ChunkNumbers(first, math.prod(grid[1:]))
                first += math.prod(grid)
        return found

    @property
    def chunk_count(self) -> int:
        variables = [self.schema.variables[name] for name in self.chunked()]
        return sum(math.prod(chunk_grid((self.rows, *v.shape), v.chunks)) for v in variables)


def conflict_with_writer(job: MergeJob) -> ConflictError:
    return ConflictError(
        f"The store {job.master} was written to, or merged by another call, during the merge; merge it again."
    )


class Deletable(NamedTuple):
    """A partition that may be deleted once these parts are copied."""

    path: str
    readers: tuple[int, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """The work of one task: the output chunks whose first row is in its partition."""

    index: int
    pieces: list[Piece]  # Its own, of every variable.
    sources: Mapping[str, Source]  # With the later partitions that its last chunks reach into.
    deletable: list[Deletable]


def output_schema(master: Master, compression: str | None) -> Schema:
    schema, rows = master.schema, max(1, master.rows)
    variables = {
        name: replace(variable, chunks=(min(variable.chunks[0], rows), *variable.chunks[1:]))
        for name, variable in schema.variables.items()
    }
    return replace(schema, variables=variables, compression=compression)


def split_into_parts(master: Master, job: MergeJob) -> list[Part]:
    bounds, variables = master.group.sets[0].grid.bounds, job.schema.variables
    pieces = {name: master.pieces(name) for name in variables}
    sizes = {name: variables[name].chunks[0] for name in job.chunked()}
    parts = []
    for index in range(len(master.partitions)):
        sources = {}
        for name, size in sizes.items():
            owns = -(-bounds[index] // size) * size < bounds[index + 1]
            reach = min(-(-bounds[index + 1] // size) * size, job.rows) if owns else bounds[index + 1]
            needed = pieces[name][index : bisect_right(bounds, reach - 1)]
            sources[name] = Source((job.rows, *variables[name].shape), variables[name].dtype, needed)
        parts.append(Part(index, [column[index] for column in pieces.values()], sources, []))
    if job.deletes:
        for part in parts:
            start = bounds[part.index]
            earlier = (bisect_right(bounds, start // size * size) - 1 for size in sizes.values())
            readers = tuple({part.index, *earlier})
            for reader in readers:
                parts[reader].deletable.append(Deletable(part.pieces[0].path, readers))
    return parts


def fingerprint(master: Master) -> str:
    """Changes when any partition does."""
    manifest, folder = master.manifest, master.path.parent
    paths = (
        [master.path] if manifest.merged else [os.path.join(folder, name) for name in manifest.file_names()]
    )
    return digest(manifest.store, master.group.jobs, [storage.version(path) for path in paths])
