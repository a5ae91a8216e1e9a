"""The hidden copies of a master: which is the newest, whether it is current, and which versions are left."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from dask_h5dist._model.arguments import some
from dask_h5dist._model.manifest import Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import Template
from dask_h5dist._store.commit import history_of
from dask_h5dist._store.master import read_master
from dask_h5dist._store.metadata import StoreMetadata, snapshot_of
from dask_h5dist._store.repair.scan import Scan, unless_damaged


@dataclass(frozen=True, slots=True)
class Copies:
    sound: dict[str, Master]  # By version.
    damaged: dict[str, str]  # Their names, by version.

    def newest(self) -> Master | None:
        """Clocks may differ, so they only decide between versions of which neither has the other's."""
        older = {version for copy in self.sound.values() for version in copy.manifest.versions[1:]}
        latest = [copy for version, copy in self.sound.items() if version not in older]
        return max(latest, key=lambda copy: datetime.fromisoformat(history_of(copy)[0]["time"]), default=None)


def readable_metadata(master: Master) -> dict[str, StoreMetadata] | None:
    with unless_damaged():
        return dict(snapshot_of(master).metadata)
    return None


def _read_copy(path: Path, file: Path) -> Master | None:
    with unless_damaged():
        if found := read_master(file):
            copy = replace(found, path=path, file=file)
            return copy if copy.version_copy == file and readable_metadata(copy) else None
    return None


def read_copies(found: Scan, path: Path, template: Template) -> Copies:
    copies = Copies({}, {})
    for name in found.listing:
        if version := template.version_in(name):
            if copy := _read_copy(path, path.with_name(name)):
                copies.sound[version] = copy
            else:
                copies.damaged[version] = name
    return copies


def describe(copy: Master) -> str:
    entry = history_of(copy)[0]
    return f"the version {entry['version']} of {entry['time'][:19].replace('T', ' ')} UTC"


def has_partitions(manifest: Manifest, found: Scan) -> bool:
    """Whether anything is left of the partitions that a version had written. True if it had none."""
    usual, template = manifest.usual_names(), manifest.template
    present = {*found.hidden(template), *(each.tag for each in found.visible(template).values())}
    is_cut = not set(found.unreadable).isdisjoint(usual.values())
    return not (usual and manifest.sealed) or not present.isdisjoint(usual) or is_cut


def _later_partitions(manifest: Manifest, copies: Copies, found: Scan) -> dict[str, str]:
    """The tags, by name, of the visible partitions that a later commit than this one must have put there."""
    template, usual = manifest.template, manifest.usual_names()
    visible, hidden, tags = found.visible(template), found.hidden(template), {n: t for t, n in usual.items()}
    older = {tag for copy in copies.sound.values() for tag in copy.manifest.usual_names()}
    others = {
        name: each
        for name, each in visible.items()
        if each.tag not in usual and manifest.displaced.get(name) != each.tag
    }
    is_outnumbered = 2 * len(others) >= len(visible)
    later = {}
    for name, (store, tag) in others.items():
        # A commit keeps what it replaces, so without that this file has been put there by hand.
        is_swapped = tag in older and name in tags and tags[name] not in hidden
        is_half_named = tag in hidden and tag not in older
        if is_half_named or (not is_swapped if store == manifest.store else is_outnumbered):
            later[name] = tag
    return later


def checked_manifest(copy: Master, copies: Copies, found: Scan, notes: list[str]) -> Manifest | None:
    """The manifest of a copy, if the partitions bear it out. None if a later change has been finished.

    A change is undone if it was interrupted while its files were getting their names. Nothing tells of all
    that it was to do, and everything that it replaced is still there.
    """
    manifest, template = copy.manifest, copy.manifest.template
    hidden, later = found.hidden(template), _later_partitions(manifest, copies, found)
    # The hidden names of new partitions are the last thing that a change removes.
    if not has_partitions(manifest, found) or (later and hidden.keys().isdisjoint(later.values())):
        return None
    present = set(found.listing).difference(later)
    displaced = {
        tag: hidden[tag]
        for tag, name in manifest.usual_names().items()
        if tag in hidden and tag not in manifest.unnamed and name not in present
    }
    unknown = [name for version, name in copies.damaged.items() if version not in manifest.versions]
    jobs = [*manifest.usual_names(), *(job for group in manifest.groups.values() for job in group.jobs)]
    is_begun = any(not any(job.startswith(token) for job in jobs) for token in found.tokens(template))
    if later or displaced or unknown or is_begun:
        signs = (
            f"The damaged {some(unknown, 3)} may be a later one." if unknown else "A writer was interrupted."
        )
        notes.append(f"The store is back at {describe(copy)}. {signs} If a change is missing, make it again.")
    if not (later or displaced):
        return manifest
    return replace(manifest, unnamed={**manifest.unnamed, **displaced}, retired=later)


def with_remaining_versions(manifest: Manifest, copies: Copies, found: Scan, notes: list[str]) -> Manifest:
    """A manifest without the older versions of which the master, or every partition, is lost."""
    left = {version for version, copy in copies.sound.items() if has_partitions(copy.manifest, found)}
    gone = [version for version in manifest.versions[1:] if version not in left]
    if not gone:
        return manifest
    tags = {name: version for name, version in manifest.version_tags.items() if version not in gone}
    untagged = [name for name in manifest.version_tags if name not in tags]
    with_tags = f", and with them the tags {untagged}" if untagged else ""
    notes.append(f"Dropped from the history, as their files are lost: {some(gone, 3)}{with_tags}.")
    history = [entry for entry in manifest.history if entry["version"] not in gone]
    return replace(manifest, history=history, version_tags=tags)


def note_unlisted(manifest: Manifest, copies: Copies, found: Scan, notes: list[str]) -> None:
    """Name the files that look like the store's, and that no version has."""
    template, retired = manifest.template, {**manifest.displaced, **(manifest.retired or {})}
    kept = [manifest, *(copies.sound[version].manifest for version in manifest.versions[1:])]
    listed, usual = {tag for each in kept for tag in each.usual_names()}, manifest.usual_names()
    visible = found.visible(template)
    strays = [name for name, each in visible.items() if usual.get(each.tag) != name]
    strays = [
        name for name in (*strays, *filter(template.is_usual_name, found.foreign)) if name not in retired
    ]
    if strays:
        notes.append(f"Left out, as not the store's or not under their own names: {some(strays, 3)}.")
    hidden = [name for tag, name in found.hidden(template).items() if tag not in listed]
    hidden += [name for name in found.listing if template.version_in(name) not in (None, *manifest.versions)]
    if hidden:
        notes.append(
            f"Left out, as files of unfinished jobs or of versions that are not kept: {some(hidden, 3)}. "
            "Run any such job again. Later writes and vacuum delete these files, so first copy the folder, "
            "hidden files included, if you may need their rows."
        )
