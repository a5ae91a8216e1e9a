"""What the steps of a merge share: its description, its work folder, and the version that it merges."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from dask_h5dist._hdf5.index import stamp_of
from dask_h5dist._io import storage
from dask_h5dist._io.base import Version
from dask_h5dist._io.visit import not_remembering
from dask_h5dist._model.manifest import Manifest, digest
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import is_url, join_path
from dask_h5dist._store.locate import open_master
from dask_h5dist._store.versions import at_version
from dask_h5dist.errors import ConflictError


class State(NamedTuple):
    """What a master holds. Unlike its revision, this outlasts tagging and the freeing of older versions."""

    version: str
    merged_by: str | None

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(manifest.version, manifest.merged["job"] if manifest.merged else None)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class MergeJob:
    id: str
    master: Path
    state: State
    pinned: bool = False  # Whether later commits leave it alone, since the call named a version.
    resumed: bool = False  # Whether an earlier call began it, and may have deleted partitions.
    out: Path
    work: Path
    compression: str | None  # "keep" only where the groups or variables differ in theirs.
    unlimited: frozenset[str]  # The paths of the dimensions that are to be unlimited.
    coarsens_times: bool = True  # False for a merge that release 0.1 began.
    require_flag: str | None = None
    deletes: bool  # Whether it deletes each partition as soon as that is copied.
    deletes_afterwards: bool = False  # What a merge that involves a bucket does instead.
    overwrite: bool

    @property
    def in_place(self) -> bool:
        return self.out == self.master

    @property
    def published(self) -> bool:
        return bool(stamp_of(self.out).get("merged") == self.id)

    @property
    def laid_out(self) -> Path:
        """The folder that appears, whole, once the output has been laid out."""
        return self.work / "laid-out"

    @property
    def file(self) -> Path:
        return self.laid_out / "merged"

    @property
    def addresses(self) -> Path:
        """The addresses of the output's chunks, dataset after dataset."""
        return self.laid_out / "addresses"

    @property
    def spare_index(self) -> Path:
        return self.laid_out / "index"

    def spill(self, index: int) -> Path:
        return self.work / f"segments-{index}"

    def unchecked_spill(self, index: int) -> Path:
        """The scratch file of release 0.1, in which each chunk follows its length and has no CRC."""
        return self.work / f"recoded-{index}"

    def marker(self, index: int) -> Path:
        """A file which says that a part has been copied durably. It holds the CRCs of its chunks."""
        return self.work / f"copied-{index}"


def conflict_with_writer(job: MergeJob) -> ConflictError:
    return ConflictError(
        f"The store {job.master} was written to, or merged by another call, during the merge; merge it again."
    )


def has_moved_on(job: MergeJob, newest: Manifest) -> bool:
    """Whether a commit or another merge has come in the job's way."""
    if newest.merging:
        return newest.merging["job"] != job.id
    state = State.of(newest)
    return state.merged_by != job.state.merged_by if job.pinned else state != job.state


def source_of(job: MergeJob) -> Master:
    """The version that the job merges, unless another writer has come in its way."""
    newest = open_master(job.master)
    if has_moved_on(job, newest.manifest):
        raise conflict_with_writer(job)
    return at_version(newest, job.state.version)


def _file_version(path: str, hidden: str, tag: str) -> Version | None:
    """Of a partition that a later commit may have moved to its hidden name, which it gets first."""
    version = storage.version(path)
    other = storage.version(hidden) if tag and not is_url(path) else None
    return version if other in (None, version) or stamp_of(path).get("tag") == tag else other


def fingerprint(master: Master) -> str:
    """Changes when any partition does. Work folders and merged files of format 1 have it too."""
    manifest, folder = master.manifest, join_path(master.path.parent, "")
    if manifest.merged:
        versions = [storage.version(master.path)]
    else:
        tags = (tag for each in manifest.sets for tag in each.tags)
        files = [
            (folder + name, folder + manifest.template.hidden(tag), tag)
            for name, tag in zip(manifest.file_names(), tags, strict=True)
        ]
        with not_remembering():
            versions = storage.for_each(lambda file: _file_version(*file), files, master.path)
    return digest(manifest.store, [job for group in manifest.groups.values() for job in group.jobs], versions)
