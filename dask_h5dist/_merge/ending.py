"""Deleting a store whose merged file is whole.

A merge that involves a bucket cannot delete partitions one by one, since an upload is nothing until it is
complete. So it takes twice the space, and deletes them all at the end.
"""

from pathlib import Path

from dask_h5dist._io import storage
from dask_h5dist._merge.job import State, fingerprint
from dask_h5dist._merge.verify import first_missing
from dask_h5dist._merge.write_block import refuse_tagged, republish
from dask_h5dist._model.manifest import Merging
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import relative_name
from dask_h5dist._store.fences import stop_writers_in_place
from dask_h5dist._store.garbage import collect_garbage
from dask_h5dist._store.locate import find_master, open_master
from dask_h5dist._store.naming import own_files
from dask_h5dist.errors import ConflictError


def has_all_partitions(master: Master) -> bool:
    return set(master.manifest.file_names()) <= set(storage.list_folder(master.path.parent))


def _kept_error(master: Master, out: Path) -> ConflictError:
    return ConflictError(
        f"The store {master.path} was changed during the merge, so it is kept, and {out} has its earlier "
        "state. Merge it again with overwrite=True."
    )


def _block_writes(master: Master, result: Master) -> Master:
    merged = result.manifest.merged
    assert merged is not None
    if master.manifest.merging is None:
        if State.of(master.manifest) != State(result.manifest.version, None) or first_missing(result, master):
            raise _kept_error(master, result.path)
        refuse_tagged(master)
        out = relative_name(result.path, master.path.parent)
        merging = Merging(job=merged["job"], out=out, work="", compression=None, deletes=True)
        master = republish(master, merging=merging, sealed=True)
    elif master.manifest.merging["job"] != merged["job"]:
        raise _kept_error(master, result.path)
    stop_writers_in_place(master)
    # Once one partition has gone, this has been checked.
    if has_all_partitions(master) and fingerprint(master) != merged["fingerprint"]:
        republish(master, merging=None)
        raise _kept_error(master, result.path)
    return master


def delete_store(path: Path, out: Path) -> Path:
    """Delete the store that `out` was merged from, whose master is at `path`. It can be repeated."""
    result = open_master(out)
    if path == out:
        storage.delete_all(map(out.with_name, own_files(result, out, result.manifest.template)))
    elif master := find_master(path):
        master = _block_writes(master, result)
        storage.delete_all(map(path.with_name, master.manifest.file_names()))
        collect_garbage(path, is_ending=True)
        storage.delete(path)
    return out
