"""Removing the older versions of a store that a merge has put an end to."""

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._io.claims import evict_claims
from dask_h5dist._io.tempfiles import temporary_prefix, token_in
from dask_h5dist._model.master import Master
from dask_h5dist._store.master import revision_of


def _owns_hidden_files(master: Master) -> bool:
    """They are named after the template, which copies of the master and merged files have too."""
    manifest = master.manifest
    is_over = manifest.merged["source"] == master.path.name if manifest.merged else bool(manifest.merging)
    usual = master.path.with_name(manifest.template.master)
    is_shared = usual != master.path and storage.is_taken(usual) and not stamp_of(usual).get("merged")
    return is_over and not is_shared


def remove_versions(master: Master) -> None:
    """`master` has been merged in place, or is the last that is left of a store whose merge deletes."""
    path, template = master.path, master.manifest.template
    names = storage.list_folder(path.parent)
    hidden = {name for name in names if template.tag_in(name) or template.version_in(name)}
    hidden.difference_update(master.manifest.file_names())
    if not hidden or not _owns_hidden_files(master):
        return
    # A job may be writing a new store over the merged file. As in `collect_garbage`, it either has a plan in
    # a second listing, or has changed the master, or can commit no more.
    prefix, names = temporary_prefix(path), storage.list_folder(path.parent)
    tokens = tuple(filter(None, (token_in(name) for name in names if name.startswith(prefix))))
    evict_claims(path)
    if revision_of(path) == master.revision:
        for name in sorted(hidden):
            if not (template.tag_in(name) or "").startswith(tokens):
                storage.delete(path.with_name(name))
