"""The versions that a store keeps: finding, tagging, restoring and freeing them."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

from dask_h5dist._io import storage
from dask_h5dist._io.storage import remove_abandoned
from dask_h5dist._model.master import Master
from dask_h5dist._model.warn import warn
from dask_h5dist._store.commit import commit, history_of, kept_history, tidy
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.fences import stop_late_writers, stop_writers_in_place
from dask_h5dist._store.finalize import finalize_commit
from dask_h5dist._store.garbage import collect_garbage, read_version, unclaimed
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.master import (
    amend_master,
    conflict_error,
    refuse_borrowed,
    refuse_merging,
    retry_on_new_revision,
)
from dask_h5dist._store.metadata import Snapshot, snapshot_of
from dask_h5dist._store.plans import discard_stale
from dask_h5dist.errors import (
    ArgumentError,
    ConflictError,
    DamagedError,
    ExistsError,
    StaleError,
    UnknownNameError,
)

_VERSION = re.compile("[0-9a-f]{16}")


def kept_version(master: Master, version: Any) -> str:
    """The kept version that a tag or a version stands for."""
    manifest = master.manifest
    if not isinstance(version, str):
        raise ArgumentError(f"version={version!r:.80}; expected a tag, or a version from history().")
    found = manifest.version_tags.get(version, version)
    if found in manifest.versions:
        return found
    kept = f"the tags {list(manifest.version_tags)} and the versions {manifest.versions!s:.400}"
    if _VERSION.fullmatch(version):
        raise StaleError(
            f"{master.path} no longer has the version {version}; open the store again. It has {kept}."
        )
    raise UnknownNameError(f"{master.path} has no tag or version {version!r:.80}; it has {kept}.")


def at_version(master: Master, version: Any) -> Master:
    """The root of one of the versions that the newest master lists. With None, that master itself."""
    if version is None or (found := kept_version(master, version)) == master.manifest.version:
        return master
    if (older := read_version(master, found)) is None:
        kept_version(open_master(master.path), found)  # It may have been freed just now.
        copy = master.path.with_name(master.manifest.template.version_copy(found))
        raise DamagedError(f"{copy}, the master of the version {found}, is missing or swapped; restore it.")
    return older


def require_versions(master: Master, what: str) -> None:
    """Refuse `what` unless the store can take a commit."""
    manifest = master.manifest
    if manifest.merged or manifest.is_skerch:
        kind = "a merged file" if manifest.merged else "a dataset of skerch's"
        raise ArgumentError(
            f"Cannot {what} {master.path}: it is {kind}; `h5dist convert` makes a store of it."
        )
    refuse_merging(master)
    refuse_borrowed(master)


def require_sealed(master: Master) -> None:
    if not master.manifest.sealed:
        raise ArgumentError(
            f"The job that wrote {master.path} is unfinished; finish it first with mode='resume'."
        )


def _amend(master: Master, what: str, changes: Callable[[Master], dict[str, Any]]) -> Master:
    """Change fields of the newest manifest, without making a version."""

    def attempt(master: Master) -> Master:
        require_versions(master, what)
        master = finalize_commit(master)
        fields = changes(master)
        if all(getattr(master.manifest, name) == value for name, value in fields.items()):
            return master
        return amend_master(
            master, partial(stop_writers_in_place, master), **{"history": history_of(master), **fields}
        )

    return retry_on_new_revision(attempt, master, lambda old: open_master(old.path), ConflictError)


def tag_version(master: Master, name: Any, version: Any) -> None:
    if not isinstance(name, str) or not name or not name.isprintable() or _VERSION.fullmatch(name):
        raise ArgumentError(f"The tag {name!r:.80} must be printable text that does not look like a version.")
    wanted = master.manifest.version if version is None else kept_version(master, version)

    def tagged(master: Master) -> dict[str, Any]:
        require_sealed(master)
        tags = master.manifest.version_tags
        if tags.get(name, kept_version(master, wanted)) != wanted:
            raise ExistsError(
                f"The tag {name!r} of {master.path} names the version {tags[name]}; untag it first."
            )
        return {"version_tags": {**tags, name: wanted}}

    stop_late_writers(_amend(master, "tag", tagged))


def untag_version(master: Master, name: Any) -> None:
    def untagged(master: Master) -> dict[str, Any]:
        tags = master.manifest.version_tags
        if not isinstance(name, str) or name not in tags:
            raise UnknownNameError(f"{master.path} has no tag {name!r:.80}; expected one of {list(tags)}.")
        return {"version_tags": {other: version for other, version in tags.items() if other != name}}

    _amend(master, "untag", untagged)


def keep_versions(master: Master, count: int) -> None:
    latest = _amend(master, "keep versions of", lambda _: {"keep": count})
    if count > 1:
        stop_late_writers(latest)


def _without_old_versions(master: Master, in_use: Collection[str] = ()) -> dict[str, Any]:
    return {"history": kept_history(master.manifest, master.manifest.history, 1, in_use)}


def make_room(master: Master, in_use: Collection[str] = ()) -> Master:
    """Before a job writes partitions: finalize the last commit, and free the partitions of older versions.

    Those that the job reads its values from are `in_use`, and stay.
    """
    kept = _without_old_versions(master, in_use)["history"]
    if not any(entry["superseded"] and entry not in kept for entry in master.manifest.history):
        return finalize_commit(master)
    latest = _amend(master, "write to", partial(_without_old_versions, in_use=in_use))
    collect_garbage(master.path)
    if master.group_path not in latest.manifest.groups:
        raise conflict_error(master.path)
    return latest.at(master.group_path)


def _is_dead_upload(master: Master, name: str) -> bool:
    """Whether it is of a partition that no job is left to write."""
    template, manifest = master.manifest.template, master.manifest
    if template.tag_in(name):
        return bool(unclaimed(master, [name], storage.list_folder(master.path.parent)))
    return template.is_usual_name(name) and manifest.sealed and all(g.token for g in manifest.groups.values())


def vacuum(master: Master) -> None:
    _amend(master, "vacuum", _without_old_versions)
    remove_abandoned(master.path.parent)
    discard_stale(master.path, superseded=lambda plan: True)
    storage.abort_uploads(master.path.parent, lambda name: _is_dead_upload(master, name))
    collect_garbage(master.path)


def restore_version(master: Master, version: Any) -> None:
    require_versions(master, "restore")
    wanted = kept_version(master, version)
    source = at_version(master, wanted)
    try:
        older = Snapshot(source.manifest, dict(snapshot_of(source).metadata))
        lost = set(additions_of(source))
    except (DamagedError, FileNotFoundError):
        kept_version(open_master(master.path), wanted)  # It may have been freed just now.
        raise
    if source.manifest.store == master.manifest.store:
        lost.difference_update(additions_of(master))
    if lost:
        warn(
            f"{sorted(lost)} were added to that version by another tool, and are not restored. They are in "
            f"{source.own_file} for as long as it is kept."
        )

    def restored(newest: Snapshot | None) -> Snapshot:
        if newest is None or wanted not in newest.manifest.versions:
            raise conflict_error(master.path)
        old = older.manifest
        manifest = replace(newest.manifest, store=old.store, groups=old.groups, sealed=old.sealed)
        return Snapshot(manifest, older.metadata)

    tidy(commit(master.path, restored, f"restore {version}"))
