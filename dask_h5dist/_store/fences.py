"""Making other writers look at a store again, if they have checked it and are about to write.

On a disk their claims are evicted. A bucket has no claims, but there a write is on condition of the master's
bytes, so changing those does the same. A writer that replaces an unfinished partition in place is not stopped
by that. It looks at the master afterwards instead, and lifts any fence that it finds there.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dask_h5dist._io import storage
from dask_h5dist._io.claims import evict_claims, evict_claims_on
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Piece
from dask_h5dist._model.urls import as_path, is_url
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._store.master import amend_master, current_master
from dask_h5dist.errors import ConflictError, DamagedError


def stop_commits(path: Path) -> None:
    """Make every writer that is about to replace this master check its condition again."""
    if not is_url(path):
        evict_claims(path)
    elif (master := current_master(path)) and not (master.manifest.merged or master.manifest.merging):
        with suppress(ConflictError):  # Then another writer has changed it, which does as well.
            amend_master(master)


def stop_writers_in_place(master: Master) -> bool:
    """Make them look at the master again, since they must not change a version that is to stay."""
    if not is_url(master.path):
        evict_claims_on(master.path.parent, set(master.manifest.file_names()))
    return True


def _renew(piece: Piece) -> None:
    """Give an unfinished partition other bytes that say the same."""
    with suppress(ConflictError, DamagedError), open_piece(piece) as opened:  # Any other change does as well.
        if opened is None or opened.contents.unwritten is None or (index := opened.contents.index) is None:
            return
        path, blob = as_path(piece.path), opened.blob
        with storage.put(path, lambda: storage.version(path) == blob.version) as writer:
            writer.write([blob.read(0, index.size)], 0)
            replace(index, stamp={**index.stamp, "renewed": new_id()}).append_to(writer)


def stop_late_writers(master: Master) -> None:
    """After a tag in a bucket: fail the writes in place that were checked before it, and have yet to land."""
    if is_url(master.path) and not any(group.token for group in master.manifest.groups.values()):
        pieces = [piece for group in master.groups_within() for piece in group.flag_pieces()]
        storage.for_each(_renew, pieces, master.path)


def fenced(master: Master) -> Master:
    """Before a commit checks unfinished partitions: have it fail if one is replaced after that check."""
    return amend_master(master, fenced=True) if is_url(master.path) and not master.manifest.fenced else master


def lift_fence(path: Path) -> Master | None:
    """After a partition has been replaced in place: the newest master, on which no commit overlooks that."""
    while (master := current_master(path)) and master.manifest.fenced:
        with suppress(ConflictError):
            return amend_master(master)
    return master
