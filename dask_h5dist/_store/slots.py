"""The task of a job: check one block, and write and publish its partition."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dask_h5dist._hdf5.flags import same_flag
from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._io.visit import afresh
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.header import Header
from dask_h5dist._model.manifest import job_of
from dask_h5dist._model.master import lone_source, variable_piece, variable_spec
from dask_h5dist._model.source import Piece
from dask_h5dist._model.values import UNWRITTEN, WRITTEN, exact_cast, parse_flags, same_values
from dask_h5dist._read.verify import examine
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.master import conflict_error, current_master, store_in, version_in
from dask_h5dist._store.metadata import StoreMetadata, metadata_of
from dask_h5dist._store.partition import PartitionData, Precoded, write_partition
from dask_h5dist._store.plans import is_committed, plan_metadata, read_plan
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError


def conform(header: Header, blocks: Mapping[str, Any], what: str) -> tuple[dict[str, Array | Precoded], int]:
    """Cast blocks to the schema's types and check their shapes. Return them, and their number of rows."""
    columns: dict[str, Array | Precoded] = {}
    for name, variable in header.schema.variables.items():
        if isinstance(blocks[name], Precoded):
            columns[name] = blocks[name]
            continue
        columns[name] = values = exact_cast(blocks[name], variable.dtype, f"{what} of {name!r}")
        if not header.rows_known and values.ndim > variable.axis:
            header = replace(header, rows=values.shape[variable.axis])
        if values.shape != (expected := header.shape_of(name)):
            raise ArgumentError(f"{what} of {name!r} has shape {values.shape}; expected {expected}.")
    return columns, header.rows


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PartitionWriter:
    """Writes the partition of one block. It travels with a task, so it knows nothing of the other blocks."""

    block: int
    header: Header
    path: Path
    master: Path
    plan: Path | None = None  # Of a staged job.
    ids: Array | None
    holds_metadata: bool  # Whether the partition has the copy of the store's metadata, as the first does.
    holds_ids: bool = False  # Whether the partition is the only place where its IDs are.
    version: str | None = None  # Of the store when the job began.

    def write(self, blocks: Mapping[str, Any], ids: Any = None, flags: Any = None) -> int:
        """Write and publish the partition; return its number of rows."""
        schema, what = self.header.schema, f"Block {self.block}"
        columns, rows = conform(self.header, blocks, what)
        if ids is not None and schema.ids:
            ids = exact_cast(ids, schema.ids.dtype, f"{what} of ids")
            if ids.shape != (rows,):
                raise ArgumentError(f"{what} of ids has shape {ids.shape}; expected {(rows,)}.")
            if self.ids is not None and not same_values(ids, self.ids):
                raise ArgumentError(f"{what} has other IDs than the store {self.master}.")
        if rows:
            words = same_flag(WRITTEN, rows) if flags is None else parse_flags(flags, rows)
            data = PartitionData(columns, words, self.ids if ids is None else ids)
            try:
                self._publish(data, replaces=True)
            except (ConflictError, DamagedError) as error:
                if self.plan is None:
                    raise
                # Dask runs a task again if its worker dies, even after the job was committed.
                if self._is_committed():
                    self._fill_template(data)
                    return rows
                if storage.exists(self.plan):
                    raise
                raise conflict_error(self.master) from error
        return rows

    def _fill_template(self, data: PartitionData) -> None:
        """A region has committed the job as a template, if this partition is in the store and unwritten."""
        master = current_master(self.master)
        if master is None or self.header.group not in master.manifest.groups:
            return
        group = finalize_commit(master).at(self.header.group)
        for partition in group.partitions:
            if (
                partition.tag == self.header.tag
                and examine(group.partition_pieces(partition), "metadata").unwritten
            ):
                writer = replace(self, path=group.partition_path(partition), plan=None, version=None)
                writer._publish(data, replaces=True)

    def lay_out(self, blocks: Mapping[str, Any] | None = None) -> None:
        """Publish a placeholder, unless the partition is there already.

        It has the `blocks` of some variables.
        """
        schema = self.header.schema
        given = {name: variable for name, variable in schema.variables.items() if name in (blocks or {})}
        header = replace(self.header, schema=replace(schema, variables=given))
        columns = conform(header, blocks or {}, f"Block {self.block}")[0]
        if len(given) == len(schema.variables):
            data = PartitionData(columns, same_flag(WRITTEN, header.rows), self.ids)
        else:
            stored = {name: np.ones(header.shape_of(name), bool) for name in given}
            data = PartitionData(columns, same_flag(UNWRITTEN, header.rows), self.ids, stored)
        try:
            self._publish(data, replaces=False)
        except ConflictError:
            if not storage.exists(self.path):
                raise

    def _metadata(self) -> StoreMetadata:
        if self.plan is None and (master := current_master(self.master)):
            return metadata_of(master)
        if self.plan and (plan := read_plan(self.plan)):
            return plan_metadata(self.plan, plan)
        raise conflict_error(self.master)

    def _publish(self, rows: PartitionData, *, replaces: bool) -> None:
        try:
            with afresh():
                storage.foresee(filter(None, [self.path, self.master, self.plan]))
                self._write_file(rows, replaces=replaces)
        except FileExistsError:
            if replaces and not examine(self.pieces(), "metadata").done:  # Or another run of this task won.
                raise conflict_error(self.master) from None
        # The modification time tells xarray that a master changed, and other machines that a job is alive.
        storage.mark_changed(self.plan or self.master)

    def _write_file(self, rows: PartitionData, *, replaces: bool) -> None:
        header = replace(self.header, rows=len(rows.flags))
        if self.holds_metadata:
            if not self._is_wanted():
                raise conflict_error(self.master)
            rows = replace(rows, metadata=self._metadata())
        # Creating a file is much cheaper than replacing one, which only a repeated or resumed task has to do.
        publish = storage.put if replaces and storage.is_taken(self.path) else storage.create
        with publish(self.path, self._is_wanted) as writer:
            write_partition(writer, header, rows)

    def _is_wanted(self) -> bool:
        if self.plan:
            # After the commit this file is the store's, and the block may have been read from it.
            return storage.exists(self.plan) and not self._is_committed()
        return self._store_is_open()

    def _is_committed(self) -> bool:
        unchanged = self.version is not None and version_in(stamp_of(self.master)) == self.version
        return not unchanged and is_committed(self.master, job_of(self.header.tag))

    def _store_is_open(self) -> bool:
        """Whether the store still takes this partition. A task can outlive a replacement or merge."""
        stamp = stamp_of(self.master)
        if not stamp:  # A master that skerch wrote has no stamp, and its partitions have no tags.
            return not self.header.tag
        if store_in(stamp) != self.header.store or stamp.get("merging") or stamp.get("merged"):
            return False
        if stamp.get("tagged") and storage.exists(self.path) and examine(self.pieces(), "metadata").unwritten:
            return False  # Filling it would change a tagged version.
        if version_in(stamp) == self.version or self.header.is_skerch:
            return True
        master = current_master(self.master)
        return master is not None and any(self.header.tag in each.tags for each in master.manifest.sets)

    def pieces(self) -> list[Piece]:
        """The partition's piece of every variable, for checking an earlier try; empty if it has no length."""
        header, schema = self.header, self.header.schema
        rows = header.rows if header.rows_known else stamp_of(self.path).get("rows")
        if not rows:
            return []
        extent, pieces = replace(header, rows=rows).extent, []
        for name, variable in schema.variables.items():
            spec = variable_spec(schema, name, self.master, encoded=not header.is_skerch)
            pieces.append(variable_piece(str(self.path), spec, variable, extent, header.tag))
        if self.holds_ids and schema.ids:
            pieces += lone_source(self.path, header.tag, schema.dim, schema.ids, (rows,)).pieces
        return pieces
