"""Deleting the hidden files that no kept version and no running job needs."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._hdf5.open import unless_unreadable
from dask_h5dist._io import storage
from dask_h5dist._io.tempfiles import temporary_prefix, token_in
from dask_h5dist._io.visit import not_remembering
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import is_url
from dask_h5dist._store.fences import stop_commits
from dask_h5dist._store.finalize import remove_second_names
from dask_h5dist._store.master import current_master, read_master
from dask_h5dist.errors import DamagedError


def read_version(master: Master, version: str) -> Master | None:
    """An older version, from the copy of its master. None if that is not there."""
    copy = master.path.with_name(master.manifest.template.version_copy(version))
    try:
        found = read_master(copy)
    except DamagedError:
        if storage.exists(copy):
            raise
        return None
    if found is None or found.manifest.version != version:
        return None
    return replace(found, path=master.path, file=copy)


def _readable_manifest(master: Master, version: str) -> Manifest | None:
    with unless_unreadable():
        found = read_version(master, version)
        return found.manifest if found else None
    return None


def _unlisted(master: Master, names: Collection[str], *, is_ending: bool) -> list[str]:
    """Those of these names that are hidden files of the store, and belong to no version that it keeps."""
    template, versions = master.manifest.template, master.manifest.versions
    displaced = {name: master.manifest.displaced[name] for name in master.manifest.displaced.keys() & names}
    if is_ending or master.manifest.merged:
        ours = {
            name for name in names if template.tag_in(name) or template.version_in(name)
        } | displaced.keys()
        return sorted(ours.difference(master.manifest.file_names()))
    copies = [name for name in names if template.version_in(name) not in (None, *versions)]
    files = {tag: name for name in names if (tag := template.tag_in(name))}
    files |= {tag or name: name for name, tag in displaced.items()}
    for version in versions:
        if not files:
            break
        manifest = master.manifest if version == versions[0] else _readable_manifest(master, version)
        if manifest is None:  # Any of them may be its partitions.
            return copies
        for each in manifest.sets:
            for tag in each.tags:
                files.pop(tag, None)
    return [*files.values(), *copies]


def job_tokens(path: Path, listing: list[str]) -> tuple[str, ...]:
    """How the tags begin of the jobs and transactions whose plans or folders lie beside this master."""
    prefix = temporary_prefix(path)
    return tuple(filter(None, (token_in(name) for name in listing if name.startswith(prefix))))


def unclaimed(master: Master, names: Collection[str], listing: list[str]) -> list[str]:
    """Those that are no job's."""
    template, tokens = master.manifest.template, job_tokens(master.path, listing)
    return [name for name in names if not (template.tag_in(name) or "").startswith(tokens)]


def _owns_hidden_files(master: Master) -> bool:
    """They are named after the template, which copies of the master and merged files have too."""
    merged, usual = master.manifest.merged, master.path.with_name(master.manifest.template.master)
    if merged and merged["source"] != master.path.name:
        return False
    return usual == master.path or not storage.is_taken(usual) or bool(stamp_of(usual).get("merged"))


def collect_garbage(path: Path, *, is_ending: bool = False) -> None:
    """A store that has been merged in place keeps no versions, nor does one that `is_ending` by a merge."""
    listing = storage.list_folder(path.parent)
    hidden = [name for name in listing if name.startswith(".") and name.endswith((".part", ".master"))]
    if hidden or (is_ending and is_url(path)):
        with not_remembering():  # Each look must be later than the one before.
            _collect(path, listing, hidden, is_ending=is_ending)


def _collect(path: Path, listing: list[str], hidden: list[str], *, is_ending: bool) -> None:
    master = current_master(path)
    if master is None or not _owns_hidden_files(master):
        return
    if not is_url(path):
        _remove_leftover_links(master, hidden, set(listing))
    names = [*hidden, *(master.manifest.displaced.keys() & listing)]
    if not (unused := _unlisted(master, unclaimed(master, names, listing), is_ending=is_ending)):
        return
    # A listing may miss a plan that is made meanwhile, so we list again. A job without a plan can commit no
    # more once it has had to check for that again, and if it has committed, the master then shows so.
    unused = unclaimed(master, unused, storage.list_folder(path.parent))
    stop_commits(path)
    if (latest := current_master(path)) is None:
        return
    if latest.revision != master.revision:
        unused = _unlisted(latest, unused, is_ending=False)
    storage.delete_all(map(path.with_name, unused))


def _remove_leftover_links(master: Master, hidden: list[str], present: set[str]) -> None:
    """A finalizer that crashed at its very end leaves partitions with both their names."""
    manifest = master.manifest
    tags = {name: tag for name in hidden if (tag := manifest.template.tag_in(name))}
    if not tags or manifest.retired is not None or manifest.merging or manifest.merged:
        return
    usual = manifest.usual_names()
    if second := [n for n, tag in tags.items() if tag not in manifest.unnamed and usual.get(tag) in present]:
        remove_second_names(master, second)
