"""Publishing edited partitions.

A complete partition never changes: its successor gets a new tag, and a commit puts all of those in at once.
One that still has unwritten rows is replaced in place, so that independent writers do not queue on the
master. After a conflict an edit is applied again, to the other writer's version of the partition.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from dask_h5dist._io import disk, storage
from dask_h5dist._io.base import Version, Writer, as_write_error
from dask_h5dist._io.claims import back_off, evict_claims, install
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._io.visit import until_unchanged
from dask_h5dist._model.manifest import Manifest, PartitionId, block_of, make_tag, new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import is_url
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.reader import read_opened, read_rows
from dask_h5dist._store.commit import Change
from dask_h5dist._store.edits import Edit, PartitionRef, edited, region_picks
from dask_h5dist._store.fences import lift_fence
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import refuse_merging, retry_on_new_revision, revision_of
from dask_h5dist._store.metadata import Snapshot
from dask_h5dist._store.partition import write_partition
from dask_h5dist._store.transaction import Transaction, job_id
from dask_h5dist.errors import ArgumentError, ConflictError, DamagedError

_ATTEMPTS = 30


def writable(master: Master) -> Master:
    """The master with its last commit finalized. Raises if the store takes no edits."""
    if master.manifest.merged:
        raise ArgumentError(
            f"{master.path} is a merged file; write windows into it with to_hdf5(region=...)."
        )
    refuse_merging(master)
    return finalize_commit(master)


def _edits_in_place(path: Path, manifest: Manifest, *, unfinished: bool) -> bool:
    """Whether a partition keeps its tag. An unfinished one must not, if a version that is to stay has it."""
    if manifest.is_skerch or not manifest.sealed:
        return True
    # In a bucket the master does not show such an edit, so it is only for stores that readers expect it of.
    if is_url(path) and any(group.token for group in manifest.groups.values()):
        return False
    return unfinished and not manifest.version_tags and manifest.keep == 1


def _may_race(master: Master) -> bool:
    """Whether a writer, even one that began before a tag, may replace an unfinished partition in place."""
    return _edits_in_place(master.path, replace(master.manifest, version_tags={}, keep=1), unfinished=True)


@dataclass(frozen=True, slots=True, kw_only=True)
class Workspace:
    """What a task must know of the transaction that it writes drafts for."""

    folder: Path
    token: str
    explicit: bool
    complete_in_place: bool
    unfinished_in_place: bool

    @classmethod
    def of(cls, transaction: Transaction, manifest: Manifest) -> Self:
        own = not transaction.explicit
        return cls(
            folder=transaction.folder,
            token=transaction.token,
            explicit=transaction.explicit,
            complete_in_place=own and _edits_in_place(transaction.path, manifest, unfinished=False),
            unfinished_in_place=own and _edits_in_place(transaction.path, manifest, unfinished=True),
        )


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Draft:
    """An edited partition, durable under a hidden name, and the state of the file that it builds on."""

    partition: PartitionRef
    edit: Edit  # Without its values, which are in the file.
    file: Path
    tag: str
    base: Version | None
    was_unfinished: bool

    @property
    def in_place(self) -> bool:
        return self.tag == self.partition.header.tag


def prepare(workspace: Workspace, partition: PartitionRef, edit: Edit) -> Draft:
    """Write the edited partition. Each try has its own name: a worker that seems dead may still write."""

    def write_draft(partition: PartitionRef) -> Draft:
        # Taken first: if the file changes while we read it, publishing fails.
        base, header = storage.version(partition.path), partition.header
        with edited(partition, edit) as result:
            data = replace(result.data, metadata=partition.metadata)
            if partition.ids is not None:
                data = replace(data, ids=read_rows(partition.ids, range(*header.extent[:2])))
            publish: Callable[[Path], AbstractContextManager[Writer]] = storage.put
            file = storage.in_workspace(workspace.folder, new_id())
            if not (workspace.unfinished_in_place if result.was_unfinished else workspace.complete_in_place):
                header = replace(header, tag=make_tag(job_id(workspace.token), block_of(header.tag)))
                file = partition.master.with_name(header.template.hidden(header.tag))
                publish = partial(storage.create, only_if=partial(storage.exists, workspace.folder))
            with publish(file) as writer:
                write_partition(writer, header, data)
        return Draft(
            partition=replace(partition, metadata=None),
            edit=replace(edit, values={}),
            file=file,
            tag=header.tag,
            base=base,
            was_unfinished=result.was_unfinished,
        )

    def attempt(partition: PartitionRef) -> Draft:
        return until_unchanged(partial(write_draft, partition), _ATTEMPTS)

    if workspace.explicit:
        return attempt(partition)
    return retry_on_new_revision(attempt, partition, _refreshed, DamagedError)


def _find(manifest: Manifest, partition: PartitionRef, names: Collection[str]) -> PartitionId:
    """The partition that has the same cells of these variables in another version."""
    group, header = manifest.groups.get(partition.group), partition.header
    sets = group.sets if group and manifest.store == header.store else []
    for each in sets:
        is_there = each.id == partition.set_id and partition.number < len(each.tags)
        if (
            is_there
            and each.grid.extent(partition.number) == header.extent
            and set(names) <= set(each.variables)
        ):
            return PartitionId(each, partition.number)
    raise ConflictError(f"The store {partition.master} was replaced during this write, which was not kept.")


def _in(master: Master, partition: PartitionRef, names: Collection[str] = ()) -> PartitionRef:
    found = _find(master.manifest, partition, names)
    return PartitionRef.of(master.at(partition.group), found)


def _refreshed(partition: PartitionRef) -> PartitionRef:
    if revision_of(partition.master) == partition.revision:
        return partition
    return _in(writable(open_master(partition.master)), partition)


def _is_listed(manifest: Manifest, draft: Draft) -> bool:
    """Whether a version has the partition that a draft builds on, and no variable that the draft lacks."""
    found, header = _find(manifest, draft.partition, draft.edit.regions), draft.partition.header
    return found.tag == header.tag and set(found.set.variables) <= header.schema.variables.keys()


def _is_current(master: Master, draft: Draft) -> bool:
    in_place = _edits_in_place(master.path, master.manifest, unfinished=draft.was_unfinished)
    return _is_listed(master.manifest, draft) and draft.in_place == in_place and _has_same_file(draft)


def _has_same_file(draft: Draft) -> bool:
    return storage.version(draft.partition.path) == draft.base


def _builds_on_same_files(drafts: Sequence[Draft]) -> bool:
    """The condition of a commit.

    It and a writer in place each evict the other's claim, so not both succeed.
    """
    unfinished = [draft for draft in drafts if draft.was_unfinished]
    for draft in unfinished:
        if not is_url(draft.partition.path):
            evict_claims(draft.partition.path)
    return all(map(_has_same_file, unfinished))


def _replacing(drafts: Sequence[Draft]) -> Change:
    def change(newest: Snapshot | None) -> Snapshot:
        if newest is None or not all(_is_listed(newest.manifest, draft) for draft in drafts):
            raise ConflictError(
                f"Another writer changed the same partitions of {drafts[0].partition.master} first; none of "
                "this write was kept. Repeat it."
            )
        tags, groups = (
            {draft.partition.header.tag: draft.tag for draft in drafts},
            dict(newest.manifest.groups),
        )
        for path in {draft.partition.group for draft in drafts}:
            sets = [
                replace(each, tags=[tags.get(tag, tag) for tag in each.tags]) for each in groups[path].sets
            ]
            groups[path] = replace(groups[path], sets=sets)
        return replace(newest, manifest=replace(newest.manifest, groups=groups))

    return change


def _install_in_bucket(master: Master, draft: Draft) -> bool:
    try:
        storage.copy(
            draft.file,
            draft.partition.path,
            lambda: _has_same_file(draft) and revision_of(master.path) == master.revision,
        )
    except ConflictError:
        return False
    # A commit may have put a successor in its place that builds on what it held before.
    newest = lift_fence(master.path)
    return newest is not None and _is_listed(writable(newest).manifest, draft)


def _install(master: Master, draft: Draft) -> bool:
    """Replace a partition in place. On a conflict this returns False, and the draft stays."""
    if is_url(master.path):
        return _install_in_bucket(master, draft)

    def valid() -> bool:
        evict_claims(master.path)
        return _has_same_file(draft) and revision_of(master.path) == master.revision

    beside = temporary_name(draft.partition.path)
    with as_write_error(draft.partition.path):
        disk.rename(draft.file, beside)
        try:
            if not install(beside, draft.partition.path, valid):
                disk.rename(beside, draft.file)
                return False
        finally:
            disk.remove(beside)
    storage.mark_changed(master.path)  # Only the modification time tells xarray that a file changed.
    return True


def _redo(workspace: Workspace, task: tuple[Draft, PartitionRef]) -> Draft:
    """Apply the edit of a draft to another writer's version of the partition."""
    (draft, latest), values = task, {}
    for piece in draft.partition.pieces:
        if region := draft.edit.regions.get(piece.spec.dataset):
            spec = replace(piece.spec, sealed=True, version=None)
            with open_piece(
                piece._replace(path=str(draft.file), spec=spec, tag=draft.tag, fallback="")
            ) as opened:
                assert opened is not None
                values[piece.spec.dataset] = read_opened(opened, region_picks(region, piece.shape))
    return prepare(workspace, latest, replace(draft.edit, values=values))


def _run_here(func: Callable[[Any], Draft], items: Sequence[Any]) -> list[Draft]:
    return [func(item) for item in items]


def publish_drafts(
    transaction: Transaction,
    master: Master,
    drafts: list[Draft],
    run: Callable[[Callable[[Any], Draft], Sequence[Any]], list[Draft]] = _run_here,
) -> None:
    """`master` is the version that the drafts were prepared on, and `run` maps a function over a list."""
    if transaction.explicit:
        if drafts:
            transaction.checks_unfinished |= any(draft.was_unfinished for draft in drafts) and _may_race(
                master
            )
            transaction.add(_replacing(drafts), partial(_builds_on_same_files, drafts))
        return
    is_partly_kept = False
    try:
        for attempt in range(_ATTEMPTS):
            if revision_of(master.path) != master.revision:
                master = writable(open_master(master.path))
            drafts = _up_to_date(transaction, master, drafts, run)
            left = _publish_once(transaction, master, drafts)
            if not left:
                return
            is_partly_kept, drafts = is_partly_kept or len(left) < len(drafts), left
            back_off(attempt + 2)
        raise ConflictError(
            f"Other writers kept changing {drafts[0].partition.path}; this write was not kept. Repeat it."
        )
    except Exception as error:
        if is_partly_kept or (len(drafts) > 1 and any(draft.in_place for draft in drafts)):
            error.add_note("The window's other partitions may have been written.")
        raise


def _up_to_date(transaction: Transaction, master: Master, drafts: list[Draft], run: Any) -> list[Draft]:
    current, stale = list[Draft](), list[Draft]()
    for draft in drafts:
        (current if _is_current(master, draft) else stale).append(draft)
    if not stale:
        return current
    tasks = [(draft, _in(master, draft.partition, draft.edit.regions)) for draft in stale]
    current += run(partial(_redo, Workspace.of(transaction, master.manifest)), tasks)
    for draft in stale:
        storage.delete(draft.file)
    return current


def _publish_once(transaction: Transaction, master: Master, drafts: list[Draft]) -> list[Draft]:
    """Return the drafts that another writer has come before."""
    left = [draft for draft in drafts if draft.in_place and not _install(master, draft)]
    if versioned := [draft for draft in drafts if not draft.in_place]:
        transaction.checks_unfinished = any(draft.was_unfinished for draft in versioned) and _may_race(master)
        try:
            transaction.commit([_replacing(versioned)], [partial(_builds_on_same_files, versioned)])
        except ConflictError:
            left += versioned
    return left
