"""Finalizing a commit: give staged partitions their final names, and delete the replaced ones."""

import errno

from dask_h5dist._io import disk
from dask_h5dist._io.base import as_write_error
from dask_h5dist._io.claims import evict_claims, install
from dask_h5dist._io.tempfiles import temporary_name
from dask_h5dist._model.master import Master
from dask_h5dist._store.master import (
    amend_master,
    publish_master,
    read_master,
    retry_on_new_revision,
    revision_of,
)
from dask_h5dist._store.metadata import metadata_of
from dask_h5dist._store.naming import usual_names
from dask_h5dist.errors import ConflictError

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


def _conflict(master: Master) -> ConflictError:
    return ConflictError(f"Another writer changed the store {master.path}.")


def _link(master: Master, staged: str, name: str) -> bool:
    """Hard-link a staged file to its final name. False where the file system has no hard links."""
    path, revision = master.path, master.revision
    temporary = temporary_name(path.with_name(name))
    try:
        with as_write_error(path.with_name(name)):
            try:
                disk.link(path.with_name(staged), temporary)
            except OSError as error:
                if error.errno == errno.ENOENT and revision_of(path) != revision:
                    raise _conflict(master) from error
                # A staged file that is simply lost keeps its name, and shows as damage.
                if error.errno in (*_NO_HARD_LINKS, errno.ENOENT):
                    return False
                raise
        if not install(temporary, path.with_name(name), lambda: revision_of(path) == revision):
            raise _conflict(master)
    finally:
        disk.remove(temporary)
    return True


def finalize_commit(master: Master) -> Master:
    """Finalize the last commit. It is idempotent, so any writer can finish it after a crash."""
    return retry_on_new_revision(_finalize, master, lambda old: read_master(old.path) or old, ConflictError)


def _finalize(master: Master) -> Master:
    manifest, path = master.manifest, master.path
    if manifest.retired is None:
        return master
    files = list(manifest.files)
    for index, name in enumerate(usual_names(manifest.template, manifest.bounds)):
        if files[index].endswith(".part") and _link(master, files[index], name):
            files[index] = name
    if revision_of(path) != manifest.revision:
        raise _conflict(master)
    for name in set(manifest.retired).difference(files):
        evict_claims(path.with_name(name))  # Or a late writer could bring the file back.
        disk.remove(path.with_name(name))
    if files == manifest.files:
        return amend_master(master, retired=None)
    finalized = publish_master(
        path, manifest.revised(files=files, retired=None), metadata_of(master), manifest.revision
    )
    for name in set(manifest.files).difference(files):
        disk.remove(path.with_name(name))
    disk.sync(path.parent)
    return finalized
