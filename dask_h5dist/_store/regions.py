"""Editing regions or flags of one partition: read it, change it, and replace it by a compare-and-swap."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from dask_h5dist._hdf5.flags import same_flag
from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Version
from dask_h5dist._io.claims import back_off, install
from dask_h5dist._io.local import LocalWriter
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.dtypes import Array, allocate
from dask_h5dist._model.manifest import Header
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Pick
from dask_h5dist._model.source import Piece, Source
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.reader import AllowUnwritten, piece_flags, read_opened, read_rows, stored_cells
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import refuse_merging, retry_on_new_revision, revision_of
from dask_h5dist._store.metadata import read_metadata
from dask_h5dist._store.partition import PartitionData, write_partition
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError, UnwrittenError

_ATTEMPTS = 12


@dataclass(frozen=True, slots=True, eq=False)
class Edit:
    """New values for regions of variables, or new flags for rows, counted within the partition."""

    regions: Mapping[str, tuple[slice, ...]] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    rows: Array | slice | None = None
    flags: Array | None = None


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class PartitionRef:
    """One partition of one revision of a store, small enough to travel with a task."""

    master: Path
    revision: str
    index: int
    header: Header
    pieces: list[Piece]
    ids: Source | None

    @classmethod
    def of(cls, master: Master, index: int) -> "PartitionRef":
        schema = master.manifest.schema
        return cls(
            master=master.path,
            revision=master.revision,
            index=index,
            header=master.header(index),
            pieces=master.partition_pieces(index),
            ids=master.source(schema.dim) if schema.ids else None,
        )

    @property
    def path(self) -> Path:
        return Path(self.pieces[0].path)


def writable(master: Master) -> Master:
    """The master with its last commit finalized. Raises if the store takes no edits."""
    if master.manifest.merged:
        raise ArgumentError(
            f"{master.path} is a merged file; write windows into it with to_hdf5(region=...)."
        )
    refuse_merging(master)
    return finalize_commit(master)


def _covers(edit: Edit, piece: Piece, first_axis: int = 0) -> bool:
    """Whether the edit's region spans the piece on every axis from `first_axis` on."""
    region = edit.regions.get(piece.spec.dataset)
    sizes = list(zip(region or (), piece.shape, strict=False))[first_axis:]
    return region is not None and all(len(range(size)[key]) == size for key, size in sizes)


def _read_partition(partition: PartitionRef, edit: Edit) -> tuple[dict[str, Array], dict[str, Array], Array]:
    """The partition's values, which of their cells hold something, and its flags."""
    flags = same_flag(UNWRITTEN, partition.header.rows)
    columns, stored = {}, {}
    for piece in partition.pieces:
        name, covered = piece.spec.dataset, _covers(edit, piece)
        fill = partition.header.schema.variables[name].fill
        try:
            with open_piece(piece) as opened:
                if opened is not None:
                    assert opened.contents.flags is not None
                    flags = opened.contents.flags
                    if opened.contents.unwritten is None:
                        stored[name] = np.broadcast_to(True, piece.shape)
                    else:
                        stored[name] = stored_cells(opened, tuple(Pick.of(range(n)) for n in piece.shape))
                    if not covered:
                        columns[name] = read_opened(opened, filling=AllowUnwritten(fill))
        except DamagedError:
            if not covered:
                raise
        stored.setdefault(name, np.zeros(piece.shape, bool))
        if name not in columns and not covered:
            columns[name] = allocate(piece.shape, piece.spec.dtype)
            columns[name][...] = fill
    return columns, stored, flags


def _rows_where(stored: Mapping[str, Array], *, whole: bool) -> Array:
    """The rows in which all cells hold something, or without `whole`, any."""
    test = np.all if whole else np.any
    by_variable = [test(cells, axis=tuple(range(1, cells.ndim))) for cells in stored.values()]
    rows: Array = test(by_variable, axis=0)
    return rows


def _edited(partition: PartitionRef, edit: Edit) -> PartitionData:
    if edit.flags is not None and all(_covers(edit, piece) for piece in partition.pieces):
        return PartitionData(edit.values, edit.flags)
    columns, stored, flags = _read_partition(partition, edit)
    complete = _rows_where(stored, whole=True)
    rewritten = np.ones(len(flags), bool)
    for piece in partition.pieces:
        name, touched = piece.spec.dataset, np.zeros(len(flags), bool)
        if name in edit.regions:
            region = edit.regions[name]
            if name in columns:
                columns[name][region] = edit.values[name]
            else:
                columns[name] = edit.values[name]
            if stored[name].flags.writeable:
                stored[name][region] = True
            touched[region[0]] = _covers(edit, piece, first_axis=1)
        rewritten &= touched
    finished = rewritten | (_rows_where(stored, whole=True) & ~complete)
    flags = np.where(finished & (flags == UNWRITTEN), WRITTEN, flags)
    if edit.flags is not None:
        flags = flags.astype(np.promote_types(flags.dtype, edit.flags.dtype))
        flags[edit.rows] = edit.flags
        _refuse_empty(partition, (flags != UNWRITTEN) & ~_rows_where(stored, whole=False))
    return PartitionData(columns, flags, stored=stored if (flags == UNWRITTEN).any() else {})


def _refuse_empty(partition: PartitionRef, rows: Array) -> None:
    if rows.any() and any(all(piece.shape) for piece in partition.pieces):
        row = partition.pieces[0].start + int(np.argmax(rows))
        raise UnwrittenError(
            f"Row {row} of {partition.master} holds no data, and a flag would hide that; write it first."
        )


def check_flaggable(partition: PartitionRef, edit: Edit) -> None:
    """Raise now what setting these flags would raise."""

    def check(partition: PartitionRef) -> None:
        flags = piece_flags(partition.pieces[0])
        if flags is not None and (flags[edit.rows] == UNWRITTEN).any():
            _edited(partition, edit)

    retry_on_new_revision(check, partition, _refreshed, DamagedError)


@dataclass(frozen=True, slots=True, eq=False)
class Draft:
    """An edited partition, durable under a temporary name, and the version that it builds on."""

    partition: PartitionRef
    regions: Mapping[str, tuple[slice, ...]]
    file: Path
    base: Version | None


def prepare(partition: PartitionRef, edit: Edit, file: Path) -> Draft:
    """Write the edited partition to the temporary file `file`."""

    def write_draft(partition: PartitionRef) -> Draft:
        # Taken first: if the file changes while we read it, publishing fails.
        base = storage.version(partition.path)
        data, header, piece = _edited(partition, edit), partition.header, partition.pieces[0]
        if partition.ids is not None:
            data = replace(data, ids=read_rows(partition.ids, range(piece.start, piece.stop)))
        if partition.index == 0 and not header.is_skerch:
            data = replace(data, metadata=read_metadata(partition.master, header.store, header.schema))
        with LocalWriter(file, partition.path) as writer:
            write_partition(writer, header, data)
            writer.sync()
        return Draft(partition, edit.regions, file, base)

    return retry_on_new_revision(write_draft, partition, _refreshed, DamagedError)


def publish(draft: Draft, wanted: Callable[[], bool] = lambda: True) -> bool:
    """Replace the partition by a draft. On a conflict this returns False, and the draft stays."""
    partition = draft.partition

    def valid() -> bool:
        unchanged = (
            storage.version(partition.path) == draft.base
            and revision_of(partition.master) == partition.revision
        )
        return unchanged and wanted()

    if not install(draft.file, partition.path, valid):
        return False
    disk.mark_changed(partition.master)  # Only the modification time tells xarray that a file changed.
    return True


def _refreshed(partition: PartitionRef) -> PartitionRef:
    if revision_of(partition.master) == partition.revision:
        return partition
    master = writable(open_master(partition.master))
    if master.manifest.store != partition.header.store:
        raise ConflictError(
            f"The store {partition.master} was replaced during this write, which was not kept."
        )
    return PartitionRef.of(master, partition.index)


def apply(partition: PartitionRef, edit: Edit, wanted: Callable[[], bool] = lambda: True) -> None:
    """Edit a partition. On a conflict the edit is applied again, to the other writer's version."""
    for attempt in range(_ATTEMPTS):
        temporary = temporary_name(partition.path)
        try:
            if publish(prepare(partition, edit, temporary), wanted):
                return
        finally:
            disk.remove(temporary)
        if not wanted():
            raise ConflictError(f"The write to {partition.path} was given up by its caller.")
        back_off(attempt + 2)
        partition = _refreshed(partition)
    raise ConflictError(f"Other writers kept changing {partition.path}; this write was not kept. Repeat it.")


def reapply(draft: Draft) -> None:
    """After a conflict, apply the regions of a draft to the other writer's version of the partition."""
    values = {}
    for piece in draft.partition.pieces:
        if region := draft.regions.get(piece.spec.dataset):
            spec = replace(piece.spec, sealed=True)
            with open_piece(piece._replace(path=str(draft.file), spec=spec)) as opened:
                assert opened is not None
                picks = tuple(
                    Pick.of(range(size)[key]) for key, size in zip(region, piece.shape, strict=True)
                )
                values[piece.spec.dataset] = read_opened(opened, picks)
    # An interrupted caller removes its drafts, and a task that outlives the call must publish nothing.
    apply(_refreshed(draft.partition), Edit(draft.regions, values), draft.file.exists)
