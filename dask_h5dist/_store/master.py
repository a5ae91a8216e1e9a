"""Writing and reading the master, and detecting that another writer has changed it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

from dask_h5dist._hdf5.attrs import ordered_group
from dask_h5dist._hdf5.index import FileIndex, read_index, refuse_zeroed_index, stamp_of
from dask_h5dist._hdf5.netcdf import name_dimensions
from dask_h5dist._hdf5.open import open_from_blob, open_self_contained, translate_damage, unless_unreadable
from dask_h5dist._hdf5.records import (
    encode_record,
    is_netcdf_copy,
    parse_record,
    read_record,
    read_stamp,
    write_record,
)
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import storage
from dask_h5dist._io.base import Condition, as_write_error
from dask_h5dist._io.visit import ReplacedError, remembering
from dask_h5dist._model.manifest import FORMAT_VERSION, NO_REVISION, Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.tree import tree_of
from dask_h5dist._model.urls import is_url
from dask_h5dist._read.verify import check_structures
from dask_h5dist._store.external_edits import copy_additions, matches_manifest
from dask_h5dist._store.metadata import Snapshot, snapshot_of, write_snapshot
from dask_h5dist._store.skerch import skerch_manifest
from dask_h5dist._store.virtual import create_virtual_datasets
from dask_h5dist.errors import ConflictError, DamagedError, ExistsError

_MANIFEST_SECTION = "manifest"


class _AtRevision(Protocol):
    @property
    def revision(self) -> str: ...


_State = TypeVar("_State", bound=_AtRevision)
_T = TypeVar("_T")


def write_manifest(file: NewFile, manifest: Manifest, *, additions: bool = False) -> None:
    """Write the manifest, and the stamp: a summary whose size does not grow with the store.

    `additions` says whether the file holds anything that was copied from what another tool had added.
    """
    private, data = ordered_group(file.h5, PRIVATE), manifest.to_json()
    stamp = {
        "tag": manifest.lineage,
        "store": manifest.store,
        "version": manifest.version,
        "versions": manifest.versions,
        "revision": manifest.revision,
        "sealed": manifest.sealed,
        "merging": manifest.merging and manifest.merging["out"],
        "merged": manifest.merged and manifest.merged["job"],
        "tagged": bool(manifest.version_tags),
        "additions": additions,
        "indexed": True,
    }
    for name, record in (("stamp", stamp), ("manifest", data)):
        if name in private.attrs:
            del private.attrs[name]
        write_record(private, name, record, FORMAT_VERSION)
    file.index.stamp = stamp
    file.index.sections[_MANIFEST_SECTION] = encode_record(data)


def publish_master(
    path: Path, snapshot: Snapshot, base: Master | None, only_if: Condition = lambda: True
) -> Master:
    """Publish a master in place of `base`, or with None where there is no file yet."""
    manifest, revision = snapshot.manifest, base and base.revision
    # While a merge deletes partitions, virtual datasets would show other tools fill values.
    virtual = not (manifest.merging and manifest.merging["deletes"])
    with (
        storage.put(path, lambda: revision_of(path) == revision and only_if()) as writer,
        NewFile(writer) as file,
    ):
        if virtual:
            create_virtual_datasets(file.h5, manifest)
        write_snapshot(file, snapshot)
        if virtual:
            name_dimensions(file.h5, tree_of(manifest))
        additions = False
        if base is not None and base.manifest.store == manifest.store:
            with suppress(FileNotFoundError):  # Then the swap fails, as a conflict.
                additions = copy_additions(base, file.h5, manifest)
        write_manifest(file, manifest, additions=additions)
    return _backed_up(
        Master(path, manifest, index=file.index), may_have_copy=base is not None or manifest.sealed
    )


def _sound_bytes(master: Master) -> bytes | None:
    """The HDF5 part of a master; None unless its index shows it to be as we wrote it."""
    with suppress(ReplacedError), unless_unreadable(), storage.open_blob(master.path) as blob:
        index = read_index(blob, master.path)
        if index and master.index and index.stamp == master.index.stamp:
            check_structures(blob, index)
            return blob.read(0, index.size)
    return None


def amend_master(master: Master, only_if: Condition = lambda: True, **changes: Any) -> Master:
    """Publish a change to the manifest that leaves the rest of the master as it is."""
    path, manifest = master.path, master.manifest.revised(**changes)
    if (data := _sound_bytes(master)) is None:
        with as_conflict_if_changed(path, master.revision):
            latest = read_master(path) if storage.exists(path) else None
            if latest is None or latest.revision != master.revision:
                raise conflict_error(path)
            return publish_master(path, replace(snapshot_of(latest), manifest=manifest), latest, only_if)
    with storage.put(path, lambda: revision_of(path) == master.revision and only_if()) as writer:
        with as_write_error(path):
            writer.write([data], 0)
        with NewFile(writer, existing=True) as file:
            file.index = FileIndex(datasets=master.index.datasets, sections=dict(master.index.sections))
            write_manifest(file, manifest, additions=not master.is_pristine)
    return _backed_up(Master(path, manifest, index=file.index))


def copy_version(master: Master) -> None:
    """Keep the master's bytes under its version's name. Raises `ConflictError` if it has been replaced."""
    try:
        with storage.open_blob(master.path) as blob:
            data, index = blob.read(), read_index(blob, master.path)
    except (FileNotFoundError, ReplacedError):
        raise conflict_error(master.path) from None
    if (index.stamp["revision"] if index else revision_of(master.path)) != master.revision:
        raise conflict_error(master.path)
    with suppress(FileNotFoundError):
        if storage.read_bytes(master.version_copy) == data:
            return
    storage.put_bytes(master.version_copy, data)


def _backed_up(master: Master, *, may_have_copy: bool = True) -> Master:
    """Keep a copy for `repair`, unless the partitions' headers say all that it would."""
    manifest = master.manifest
    if manifest.retired is not None or manifest.merging or manifest.is_skerch:
        return master
    is_plain = manifest.is_plain and not (manifest.unnamed and is_url(master.path))
    # The change has been kept, and so must not be reported as failed. The next commit copies it again.
    with suppress(ConflictError, OSError):
        if is_plain and may_have_copy:  # The listing serves the tidying that follows too.
            storage.foresee([], folders=[master.path.parent])
        if not is_plain or (may_have_copy and storage.exists(master.version_copy)):
            copy_version(master)
    return master


@remembering()
def revision_of(path: Path) -> str | None:
    """The revision of the master at `path`, or None if no file is there."""
    return stamp_of(path).get("revision", NO_REVISION) if storage.is_taken(path) else None


def store_in(stamp: dict[str, Any]) -> str | None:
    """The ID of the store that a master's stamp belongs to. Format 1 has it as the tag."""
    store: str | None = stamp.get("store", stamp.get("tag"))
    return store


def version_in(stamp: dict[str, Any]) -> str | None:
    version: str | None = stamp.get("version", stamp.get("revision"))
    return version


def _indexed_master(path: Path, index: FileIndex) -> Master | None:
    if _MANIFEST_SECTION not in index.sections:
        return None
    if _MANIFEST_SECTION not in index.memo:
        record = parse_record(bytes(index.sections[_MANIFEST_SECTION]), "manifest", path)
        index.memo[_MANIFEST_SECTION] = Manifest.from_json(record)
    return Master(path, index.memo[_MANIFEST_SECTION], index=index)


@fetching
def read_master(path: Path) -> Master | None:
    """The store or merged file at `path`; None for any other HDF5 file, or one edited into such a file."""
    remedy = "Restore it, or if it is the master of a store, rebuild it with `h5dist repair`."
    with translate_damage(lambda error: f"{path} cannot be read as HDF5: {error}. {remedy}"):
        with storage.open_blob(path) as blob:
            if index := read_index(blob, path):
                return _indexed_master(path, index)
            with open_from_blob(blob) as file:
                private = file.get(PRIVATE) if file.id.links.exists(PRIVATE.encode()) else None
                is_ours = private is not None and not is_netcdf_copy(file)
                record = read_record(private, "manifest", path) if is_ours else None
                manifest = Manifest.from_json(record) if record else None
                if manifest:
                    refuse_zeroed_index(blob, read_stamp(file, path))
                if manifest and manifest.merged and not matches_manifest(file, manifest, path):
                    return None
                is_foreign = private is None and PRIVATE not in file.attrs
                like_skerch = is_foreign and "data" in file and "flags" in file
        if like_skerch:
            manifest = skerch_manifest(path)
    return None if manifest is None else Master(path, manifest)


@fetching
def is_edited_into_ordinary(path: Path) -> bool:
    """Whether `path` is a readable merged file that no longer matches its manifest."""
    with unless_unreadable():
        if stamp_of(path).get("merged") and read_master(path) is None:
            with open_self_contained(path) as file:
                return read_record(file[PRIVATE], "manifest", path) is not None
    return False


@remembering()
def current_master(path: Path) -> Master | None:
    """As `read_master`, but None too where no file is."""
    return read_master(path) if storage.exists(path) else None


def conflict_error(path: Path) -> ConflictError:
    return ConflictError(
        f"Another writer changed the store {path} while this job ran, so none of it was kept. Run it again."
    )


@contextmanager
def as_conflict_if_changed(path: Path, revision: str | None) -> Iterator[None]:
    """Re-raise damage or a file in the way as a conflict, if another writer committed since `revision`."""
    try:
        yield
    except (ConflictError, DamagedError, ExistsError) as error:
        if revision_of(path) == revision:
            raise
        raise conflict_error(path) from error


def retry_on_new_revision(
    attempt: Callable[[_State], _T],
    state: _State,
    refresh: Callable[[_State], _State],
    error: type[Exception],
    should_retry: Callable[[_T], object] | None = None,
) -> _T:
    """Return `attempt(state)`, repeating it whenever another writer's commit may have made it fail.

    It has failed if it raises `error`, or if `should_retry` holds for its result. It is then repeated with
    `refresh(state)`, unless that has the same revision.
    """
    while True:
        try:
            result = attempt(state)
        except error:
            if (latest := refresh(state)).revision == state.revision:
                raise
        else:
            failed = should_retry is not None and should_retry(result)
            if not failed or (latest := refresh(state)).revision == state.revision:
                return result
        state = latest


def refuse_borrowed(master: Master) -> None:
    """A copy of a master beside the original names the same partitions, and must not change them."""
    original = master.path.with_name(master.manifest.template.master)
    stamp = {} if original == master.path else stamp_of(original)
    # The names of a copy that is out of date belong to the original too, even if that is another store by
    # now.
    is_shared = store_in(stamp) == master.manifest.store if master.manifest.merged else "revision" in stamp
    if is_shared and not stamp.get("merged"):
        raise ExistsError(f"The partitions of {master.path} belong to {original}; give that path instead.")


def refuse_merging(master: Master) -> None:
    if merging := master.manifest.merging:
        raise ConflictError(
            f"A merge of {master.path} into {merging['out']} has begun, so it takes no writes; "
            "run the same call again to finish the merge."
        )
