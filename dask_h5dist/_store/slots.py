"""What one writing task does: check its block, write its partition, publish it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dask_h5dist._hdf5.flags import same_flag
from dask_h5dist._hdf5.records import stamp_of
from dask_h5dist._io import disk, storage
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.manifest import Header, job_of
from dask_h5dist._model.master import lone_source, variable_spec
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.source import Piece
from dask_h5dist._model.values import UNWRITTEN, WRITTEN, exact_cast, parse_flags, same_values
from dask_h5dist._store.master import RevisionProbe, conflict_error
from dask_h5dist._store.metadata import read_metadata
from dask_h5dist._store.partition import Precoded, Rows, write_partition
from dask_h5dist._store.plans import is_committed
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError

UNKNOWN = -1


def conform(
    schema: Schema, blocks: Mapping[str, Any], rows: int, what: str
) -> tuple[dict[str, Array | Precoded], int]:
    """Blocks with exactly the schema's shapes and types, and their number of rows."""
    columns: dict[str, Array | Precoded] = {}
    for name, variable in schema.variables.items():
        if isinstance(blocks[name], Precoded):
            columns[name] = blocks[name]
            continue
        columns[name] = values = exact_cast(blocks[name], variable.dtype, f"{what} of {name!r}")
        if rows == UNKNOWN and values.ndim:
            rows = len(values)
        if values.shape != (rows, *variable.shape):
            raise ArgumentError(
                f"{what} of {name!r} has shape {values.shape}; expected {(rows, *variable.shape)}."
            )
    return columns, rows


@dataclass(frozen=True, slots=True, eq=False)
class PartitionWriter:
    """The place of one block in a job. Its size does not depend on the number of blocks."""

    block: int
    header: Header  # Its rows are UNKNOWN where the source's are.
    path: Path
    master: Path
    plan: Path | None  # Of a staged job.
    ids: Array | None
    first: bool  # Whether it keeps the copy of the annex.
    holds_ids: bool = False  # Whether the partition is the only place where its IDs are.
    probe: RevisionProbe | None = None  # In the master that the job began with.

    def write(self, blocks: Mapping[str, Any], ids: Any = None, flags: Any = None) -> int:
        """Write and publish the partition; return its number of rows."""
        schema, what = self.header.schema, f"Block {self.block}"
        columns, rows = conform(schema, blocks, self.header.rows, what)
        if ids is not None and schema.ids:
            ids = exact_cast(ids, schema.ids.dtype, f"{what} of ids")
            if ids.shape != (rows,):
                raise ArgumentError(f"{what} of ids has shape {ids.shape}; expected {(rows,)}.")
            if self.ids is not None and not same_values(ids, self.ids):
                raise ArgumentError(f"{what} has other IDs than the store {self.master}.")
        if rows:
            words = same_flag(WRITTEN, rows) if flags is None else parse_flags(flags, rows)
            try:
                self._publish(Rows(columns, words, self.ids if ids is None else ids), replaces=True)
            except (ConflictError, DamagedError) as error:
                if self.plan is None:
                    raise
                # Dask runs a task again if its worker dies, even after the job was committed.
                if self._is_committed():
                    return rows
                if storage.exists(self.plan):
                    raise
                raise conflict_error(self.master) from error
        return rows

    def lay_out(self) -> None:
        """Publish a placeholder, unless a writer has been quicker."""
        try:
            self._publish(Rows({}, same_flag(UNWRITTEN, self.header.rows), self.ids), replaces=False)
        except ConflictError:
            if not storage.exists(self.path):
                raise

    def _publish(self, rows: Rows, *, replaces: bool) -> None:
        header = replace(self.header, rows=len(rows.flags))
        if self.first:
            rows = replace(
                rows, metadata=read_metadata(self.plan or self.master, header.store, header.schema)
            )

        def valid() -> bool:
            if self.plan:
                # After the commit this file is the store's, and the block may have been read from it.
                return storage.exists(self.plan) and not self._is_committed()
            return self._store_is_open() and (replaces or not storage.is_taken(self.path))

        with storage.put(self.path, valid) as writer:
            write_partition(writer, header, rows)
        # By this time alone xarray tells versions of a master apart, and other machines that a plan is alive.
        disk.mark_changed(self.plan or self.master)

    def _is_committed(self) -> bool:
        if self.probe and self.probe.is_in(self.master):
            return False
        return is_committed(self.master, job_of(self.header.tag))

    def _store_is_open(self) -> bool:
        """A task can outlive its job, and must not then put a partition into a newer or merged store."""
        if self.probe and self.probe.is_in(self.master):
            return True
        stamp = stamp_of(self.master)
        ours = stamp.get("tag", "") == (self.header.store if self.header.tag or stamp else "")
        return ours and not stamp.get("merging") and not stamp.get("merged")

    def pieces(self) -> list[Piece]:
        """The partition's piece of every variable, for checking an earlier try; empty if it has no length."""
        header = self.header
        rows = stamp_of(self.path).get("rows") if header.rows == UNKNOWN else header.rows
        if not rows:
            return []
        start = header.start or 0
        pieces = [
            Piece(
                str(self.path),
                variable_spec(header.schema, name, header.store, self.master, sealed=True),
                (rows, *variable.shape),
                start,
                start + rows,
                tag=header.tag,
            )
            for name, variable in header.schema.variables.items()
        ]
        if self.holds_ids and header.schema.ids:
            pieces += lone_source(self.path, header.tag, header.schema.dim, header.schema.ids, (rows,)).pieces
        return pieces
