"""The records that describe a store: the master's manifest and each partition's header."""

import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self, TypedDict

from dask_h5dist._model.names import Template
from dask_h5dist._model.schema import Schema, field_names, unknown_fields
from dask_h5dist.errors import ArgumentError

FORMAT_VERSION = 1
FEATURES: tuple[str, ...] = ()  # What a record may name in `requires` and still be read.
MAX_PARTITIONS = 1_000_000
SKERCH = "skerch"  # The store ID of a dataset that skerch laid out. Test it with `is_skerch`.
NO_REVISION = "skerch"  # The revision of a master that skerch wrote. Test it with `has_revision`.
UNKNOWN_ROWS = -1  # In the header of a block that is not yet computed. Test it with `rows_known`.


def new_id() -> str:
    return secrets.token_hex(8)


def digest(*state: object) -> str:
    """A hash of plain values that is the same in every process."""
    return hashlib.sha256(repr(state).encode()).hexdigest()[:32]


def make_tag(job: str, block: int) -> str:
    return f"{job}:{block}"


def job_of(tag: str) -> str:
    return tag.partition(":")[0]


def block_of(tag: str) -> int:
    return int(tag.partition(":")[2])


def check_partition_count(count: int) -> None:
    if count > MAX_PARTITIONS:
        raise ArgumentError(
            f"That makes {count:,} partitions, and a store holds at most {MAX_PARTITIONS:,}; "
            "use a larger partition_size."
        )


class Merging(TypedDict):
    """A merge under way. Paths are relative to the master's folder."""

    job: str
    out: str
    work: str
    compression: str | None
    deletes: bool


class Merged(TypedDict):
    """Where a merged file came from."""

    job: str
    source: str  # The master, relative to the merged file's folder.
    fingerprint: str


class _Record:
    """Base of the dataclasses that are stored as JSON, and that hold a store ID, a template and a schema.

    Each has a mapping `unknown` of the fields that a later release has added.
    """

    __slots__ = ()
    store: str

    @property
    def is_skerch(self) -> bool:
        """Whether skerch laid the store out. Its partitions then have no tags and no metadata."""
        return self.store == SKERCH

    def to_json(self: Any) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in field_names(type(self))}
        return data | {"template": self.template.text, "schema": self.schema.to_json(), **self.unknown}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        known = {name: data[name] for name in field_names(cls) if name in data}
        parsed = {
            "template": Template(data["template"]),
            "schema": Schema.from_json(data["schema"]),
            "unknown": unknown_fields(cls, data),
        }
        return cls(**(known | parsed))


@dataclass(frozen=True, slots=True, eq=False)
class Manifest(_Record):
    """Everything needed to find and check the partitions."""

    store: str  # Changes when the store is replaced.
    template: Template
    schema: Schema
    bounds: list[int]  # Partition i holds rows bounds[i]:bounds[i + 1].
    files: list[str]
    tags: list[str]  # "<job>:<block>", repeated in the partition's header.
    sealed: bool  # Whether all partitions were written once, so that an absent one is lost.
    jobs: list[str] = field(default_factory=list)  # The job that made the store, then each append.
    token: str = ""  # Dask's token of the source.
    blocks: int = 0  # How many blocks the source had, empty ones too; 0 after an append.
    extra: Mapping[str, Any] = field(default_factory=dict)  # Notes of the adaptors.
    retired: list[str] | None = None  # Files of a replaced store, to delete. None once finalized.
    merging: Merging | None = None
    merged: Merged | None = None
    revision: str = field(default_factory=new_id)  # Changes whenever the master does.
    unknown: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not len(self.files) == len(self.tags) == len(self.bounds) - 1 or self.bounds[0] != 0:
            raise ValueError("its lists differ in length")
        if any(start >= stop for start, stop in pairwise(self.bounds)):
            raise ValueError("its partitions are out of order")
        # These names get replaced and deleted, so they must not reach outside the folder.
        if any("/" in name for name in (*self.files, *(self.retired or ()))):
            raise ValueError("it names a file in another folder")

    @property
    def rows(self) -> int:
        return self.bounds[-1]

    @property
    def has_revision(self) -> bool:
        return self.revision != NO_REVISION

    def revised(self, **changes: Any) -> Self:
        return replace(self, revision=new_id(), **changes)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Header(_Record):
    """The record in each partition: enough to detect a swap, and to rebuild a lost master."""

    store: str
    template: Template
    schema: Schema
    tag: str
    rows: int
    start: int | None  # None where the source's lengths were unknown.
    total: int | None  # The store's length when the partition was written.
    unknown: Mapping[str, Any] = field(default_factory=dict)

    @property
    def rows_known(self) -> bool:
        return self.rows != UNKNOWN_ROWS


@dataclass(frozen=True, slots=True, eq=False)
class Plan(_Record):
    """A job whose partitions are staged first and join the store all at once."""

    job: str
    store: str
    template: Template
    schema: Schema
    lengths: list[int | None]  # Rows of each block, where known.
    base: str | None  # The revision of the master that the job builds on or replaces.
    start: int  # Rows kept from that master: 0 unless appending.
    appends: bool
    token: str
    extra: Mapping[str, Any]
    mode: str = "w"  # Of the call that began the job.
    unknown: Mapping[str, Any] = field(default_factory=dict)
