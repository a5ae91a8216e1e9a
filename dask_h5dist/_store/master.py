"""Writing and reading the master, and detecting that another writer has changed it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import ordered_group
from dask_h5dist._hdf5.datasets import create_dataset, creation_list, new_dataset
from dask_h5dist._hdf5.netcdf import name_dimensions
from dask_h5dist._hdf5.open import (
    open_self_contained,
    translate_damage,
    unless_unreadable,
)
from dask_h5dist._hdf5.records import is_netcdf_copy, read_record, stamp_of, write_record
from dask_h5dist._hdf5.writer import NewFile
from dask_h5dist._io import storage
from dask_h5dist._io.base import as_write_error
from dask_h5dist._model.dtypes import Array, DType, is_text
from dask_h5dist._model.manifest import NO_REVISION, SKERCH, Manifest
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.values import UNWRITTEN
from dask_h5dist._store.external_edits import copy_additions, matches_manifest
from dask_h5dist._store.metadata import StoreMetadata, write_metadata
from dask_h5dist._store.skerch import skerch_manifest
from dask_h5dist.errors import ConflictError, DamagedError, ExistsError


class _AtRevision(Protocol):
    @property
    def revision(self) -> str: ...


_State = TypeVar("_State", bound=_AtRevision)
_T = TypeVar("_T")


def write_manifest(file: h5py.File, manifest: Manifest) -> None:
    """Write the manifest, and the stamp: a summary whose size does not grow with the store."""
    private = ordered_group(file, PRIVATE)
    stamp = {
        "tag": manifest.store,
        "revision": manifest.revision,
        "sealed": manifest.sealed,
        "merging": manifest.merging and manifest.merging["out"],
        "merged": manifest.merged and manifest.merged["job"],
    }
    for name, record in (("stamp", stamp), ("manifest", manifest.to_json())):
        if name in private.attrs:
            del private.attrs[name]
        write_record(private, name, record)


def _create_virtual_dataset(
    file: h5py.File, manifest: Manifest, name: str, row: tuple[int, ...], dtype: DType, fill: Array | None
) -> None:
    shape = (manifest.rows, *row)
    if not all(shape):
        create_dataset(file, name, shape, dtype)
        return
    properties, space, zeros = creation_list(fill), h5py.h5s.create_simple(shape), (0,) * len(row)
    for position, partition in enumerate(manifest.files):
        start, stop = manifest.bounds[position : position + 2]
        space.select_hyperslab((start, *zeros), (1,) * len(shape), block=(stop - start, *row))
        # HDF5 reads % in these names as a format.
        names = (os.fsencode(text).replace(b"%", b"%%") for text in (partition, name))
        properties.set_virtual(space, *names, h5py.h5s.create_simple((stop - start, *row)))
    new_dataset(file, name, dtype, h5py.h5s.create_simple(shape), properties)


def publish_master(path: Path, manifest: Manifest, metadata: StoreMetadata, base: str | None) -> Master:
    """Publish a master in place of revision `base`, or with None where there is no file yet."""
    schema = manifest.schema
    # While a merge deletes partitions, virtual datasets would show other tools fill values.
    virtual = not (manifest.merging and manifest.merging["deletes"])
    with storage.put(path, lambda: revision_of(path) == base) as writer, NewFile(writer) as file:
        if virtual:
            for name, variable in schema.variables.items():
                fill = None if is_text(variable.dtype) else variable.fillvalue
                if fill is None and variable.dtype.kind in "fc":
                    fill = np.array(np.nan, variable.dtype)  # What other tools see for a lost file.
                _create_virtual_dataset(file.h5, manifest, name, variable.shape, variable.dtype, fill)
            _create_virtual_dataset(
                file.h5, manifest, schema.flags, (), np.dtype("O"), np.array(UNWRITTEN, object)
            )
        write_metadata(file, schema, metadata)
        if virtual:
            name_dimensions(file.h5, schema)
        if base is not None and stamp_of(path).get("tag", SKERCH) == manifest.store:
            with suppress(FileNotFoundError):  # Then the swap fails, as a conflict.
                copy_additions(path, schema, file.h5)
        write_manifest(file.h5, manifest)
    return Master(path, manifest)


def amend_master(master: Master, **changes: Any) -> Master:
    """Publish a change to the manifest that leaves the rest of the master as it is."""
    path, base, manifest = master.path, master.revision, master.manifest.revised(**changes)
    with storage.put(path, lambda: revision_of(path) == base) as writer:
        with as_write_error(path):
            writer.write([storage.read_bytes(path)], 0)
        with NewFile(writer, existing=True) as file:
            write_manifest(file.h5, manifest)
    return Master(path, manifest)


def revision_of(path: Path) -> str | None:
    """The revision of the master at `path`, or None if no file is there."""
    return stamp_of(path).get("revision", NO_REVISION) if storage.is_taken(path) else None


class RevisionProbe(NamedTuple):
    """The byte offset of the revision ID in a master. No other master or merged file has the same ID.

    With it a task detects a new commit by one small read, and without h5py's lock.
    """

    offset: int
    text: bytes

    @classmethod
    def of(cls, master: Master) -> "RevisionProbe | None":
        text = f'"revision":"{master.revision}"'.encode()
        with suppress(OSError):
            # A merged file may be huge, and no task writes to one.
            if not master.manifest.merged and (offset := storage.read_bytes(master.path).find(text)) >= 0:
                return cls(offset, text)
        return None

    def is_in(self, path: Path) -> bool:
        with suppress(OSError), storage.open_blob(path) as blob:
            return blob.read(self.offset, len(self.text)) == self.text
        return False


def read_master(path: Path) -> Master | None:
    """The store or merged file at `path`; None for any other HDF5 file, or one edited into such a file."""
    remedy = "Restore it, or if it is the master of a store, rebuild it with `h5dist repair`."
    with translate_damage(lambda error: f"{path} cannot be read as HDF5: {error}. {remedy}"):
        with open_self_contained(path) as file:
            private = file.get(PRIVATE) if file.id.links.exists(PRIVATE.encode()) else None
            is_ours = private is not None and not is_netcdf_copy(file)
            record = read_record(private, "manifest", path) if is_ours else None
            manifest = Manifest.from_json(record) if record else None
            if manifest and manifest.merged and not matches_manifest(file, manifest, path):
                return None
            like_skerch = private is None and PRIVATE not in file.attrs and "data" in file and "flags" in file
        if like_skerch:
            manifest = skerch_manifest(path)
    return None if manifest is None else Master(path, manifest)


def is_edited_into_ordinary(path: Path) -> bool:
    """Whether `path` is a readable merged file that no longer matches its manifest."""
    with unless_unreadable():
        if stamp_of(path).get("merged") and read_master(path) is None:
            with open_self_contained(path) as file:
                return read_record(file[PRIVATE], "manifest", path) is not None
    return False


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
    """A copy of a master beside the original names the same partitions, and must not delete them."""
    original = master.path.with_name(master.manifest.template.master)
    stamp = {} if original == master.path else stamp_of(original)
    if stamp.get("tag") == master.manifest.store and not stamp.get("merged"):
        raise ExistsError(f"The partitions of {master.path} belong to {original}; give that path instead.")


def refuse_merging(master: Master) -> None:
    if merging := master.manifest.merging:
        raise ConflictError(
            f"A merge of {master.path} into {merging['out']} has begun, so it takes no writes; "
            "run the same call again to finish the merge."
        )
