"""The manifest: the record in the master that says what one version of a store consists of."""

import hashlib
import posixpath
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, Self, TypedDict

from dask_h5dist._model.grid import Extent, Grid
from dask_h5dist._model.names import DEFAULT_DIM, Template
from dask_h5dist._model.schema import Schema, field_names, unknown_fields
from dask_h5dist.errors import ArgumentError

FORMAT_VERSION = 2
FEATURES: tuple[str, ...] = ()  # What a record may name in `requires` and still be read.
MAX_PARTITIONS = 1_000_000
ROOT_GROUP = ""
SKERCH = "skerch"  # The store ID of a dataset that skerch laid out. Test it with `is_skerch`.
NO_REVISION = "skerch"  # The revision of a master that skerch wrote. Test it with `has_revision`.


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


def fields_to_json(record: Any, **converted: Any) -> dict[str, Any]:
    """The JSON of a dataclass that has a mapping `unknown` of the fields that a later release has added."""
    plain = {name: getattr(record, name) for name in field_names(type(record))}
    return {**plain, **converted, **record.unknown}


def fields_from_json(cls: type[Any], data: Mapping[str, Any], **converted: Any) -> dict[str, Any]:
    """The arguments that make such a dataclass again."""
    known = {name: data[name] for name in field_names(cls) if name in data}
    return {**known, **converted, "unknown": unknown_fields(cls, data)}


class Merging(TypedDict):
    """A merge under way. Paths are relative to the master's folder, if they lie on its back end."""

    job: str
    out: str
    work: str  # Empty if `out` is whole already, and only the store is left to delete.
    compression: str | None
    deletes: bool
    # Release 0.1 records neither of these.
    unlimited: NotRequired[list[str]]
    coarsens_times: NotRequired[bool]


class Merged(TypedDict):
    """Where a merged file came from."""

    job: str
    source: str  # The master, relative to the merged file's folder.
    fingerprint: str


class HistoryEntry(TypedDict):
    version: str
    time: str  # In ISO 8601, with its zone.
    message: str
    superseded: bool  # Whether a later version has replaced any of its partitions.


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class VariableSet:
    """Variables that are cut in the same way, and share their partitions."""

    id: str  # The job that made it, and its place in that job.
    number: int  # It is in the names of its partitions, unless it is 0.
    dim: str  # The leading dimension: that of the rows, or else the first of each variable.
    flags: str  # The dataset of flags in each partition, which runs along `dim`.
    variables: list[str]
    grid: Grid
    files: list[str]  # The usual name of each partition.
    tags: list[str]  # "<job>:<block>", repeated in the partition. No two partitions ever have the same.
    unknown: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not len(self.files) == len(self.tags) == self.grid.count:
            raise ValueError("its lists differ in length")

    def to_json(self) -> dict[str, Any]:
        return fields_to_json(self, grid={"bounds": self.grid.bounds, "splits": self.grid.splits})

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        return cls(**fields_from_json(cls, data, grid=Grid(data["grid"]["bounds"], data["grid"]["splits"])))


class PartitionId(NamedTuple):
    """One partition: its set, and its number in that set's grid."""

    set: VariableSet
    number: int

    @property
    def tag(self) -> str:
        return self.set.tags[self.number]

    @property
    def extent(self) -> Extent:
        return self.set.grid.extent(self.number)


@dataclass(frozen=True, eq=False, kw_only=True)
class Group:
    """The variables of the root, or of one group, with dimensions and a length of their own."""

    schema: Schema
    rows: int = 0
    sets: list[VariableSet] = field(default_factory=list)  # A static variable in none lies in the master.
    jobs: list[str] = field(default_factory=list)  # The job that made the group, then each that added to it.
    token: str = ""  # Dask's token of the last job's source.
    blocks: int = 0  # How many blocks of rows that source had, empty ones too; 0 unless it made the group.
    extra: Mapping[str, Any] = field(default_factory=dict)  # Notes of the adaptors.
    unknown: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def set_of(self) -> dict[str, VariableSet]:
        """The set of each variable that lies in partitions."""
        return {name: variable_set for variable_set in self.sets for name in variable_set.variables}

    @cached_property
    def row_sets(self) -> list[VariableSet]:
        return [variable_set for variable_set in self.sets if variable_set.dim == self.schema.dim]

    @cached_property
    def _set_schemas(self) -> dict[str, Schema]:
        return {each.id: self.schema.of_set(each.dim, each.variables, each.flags) for each in self.sets}

    @property
    def has_rows(self) -> bool:
        """Whether anything runs along the dimension of the rows."""
        return bool(self.schema.variables or self.schema.ids)

    @property
    def is_blank(self) -> bool:
        """Whether it is there only because a group below it is."""
        return not (self.jobs or self.has_rows or self.schema.statics)

    def schema_of(self, variable_set: VariableSet) -> Schema:
        """What the partitions of a set hold."""
        return self._set_schemas[variable_set.id]

    def partitions(self) -> Iterator[PartitionId]:
        """Those of the rows come first."""
        for variable_set in sorted(self.sets, key=lambda each: each.dim != self.schema.dim):
            yield from (PartitionId(variable_set, number) for number in range(len(variable_set.tags)))

    def to_json(self) -> dict[str, Any]:
        return fields_to_json(self, schema=self.schema.to_json(), sets=[each.to_json() for each in self.sets])

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        sets = [VariableSet.from_json(each) for each in data["sets"]]
        return cls(**fields_from_json(cls, data, schema=Schema.from_json(data["schema"]), sets=sets))


def blank_group() -> Group:
    return Group(schema=Schema({}, DEFAULT_DIM, "gzip"))


def with_group(groups: Mapping[str, Group], path: str, group: Group) -> dict[str, Group]:
    """The groups with one put in, and with blank ones above it where there are none."""
    parts = path.split("/")
    above = ("/".join(parts[:depth]) for depth in range(len(parts)))
    return {**groups, **{parent: blank_group() for parent in above if parent not in groups}, path: group}


def row_group(schema: Schema, bounds: list[int], files: list[str], tags: list[str], **more: Any) -> Group:
    """A group whose variables are all cut into the same ranges of rows, as in format 1 and for skerch."""
    only = VariableSet(
        id="rows",
        number=0,
        dim=schema.dim,
        flags=schema.flags,
        variables=list(schema.variables),
        grid=Grid(bounds),
        files=files,
        tags=tags,
    )
    return Group(schema=schema, rows=bounds[-1], sets=[only], **more)


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Manifest:
    """Everything needed to find and check the partitions."""

    store: str  # Changes when the store is replaced.
    template: Template
    groups: Mapping[str, Group]  # By path, parents first. The root is always there.
    sealed: bool  # Whether all partitions were written once, so that an absent one is lost.
    # The tag of the master itself. It changes unless the IDs have only grown and the static variables stayed.
    lineage: str
    version: str  # Changes with the contents.
    revision: str = field(default_factory=new_id)  # Changes whenever the master does.
    history: list[HistoryEntry] = field(default_factory=list)  # The versions kept, this one first.
    version_tags: Mapping[str, str] = field(default_factory=dict)  # The user's names for versions.
    keep: int = 1  # How many of the newest versions are never freed.
    unnamed: Mapping[str, str] = field(default_factory=dict)  # By tag: files not under their usual names.
    # The names that files of older versions still occupy, each with its tag, or with "" if it is to be
    # deleted. None once the commit has been finalized.
    retired: Mapping[str, str] | None = None
    # In a bucket no file is renamed, so those of `retired` stay where they are until they are freed.
    displaced: Mapping[str, str] = field(default_factory=dict)
    ancestors: list[str] = field(default_factory=list)  # In a bucket: the last versions, kept or not.
    fenced: bool = False  # In a bucket: whether a commit is checking unfinished partitions.
    merging: Merging | None = None
    is_template: bool = False  # Whether it is unsealed because a lazy job has only been recorded.
    merged: Merged | None = None
    unknown: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # These names get replaced and deleted, so they must not reach outside the folder.
        texts = [*self.unnamed.values(), *(entry["version"] for entry in self.history)]
        texts += [name + tag for name, tag in (*(self.retired or {}).items(), *self.displaced.items())]
        texts += ["".join(each.files) + "".join(each.tags) for each in self.sets]
        if "/" in "".join(texts):
            raise ValueError("it names a file in another folder")

    @property
    def is_skerch(self) -> bool:
        """Whether skerch laid the store out. Its partitions then have no tags and no metadata."""
        return self.store == SKERCH

    @property
    def has_revision(self) -> bool:
        return self.revision != NO_REVISION

    @property
    def sets(self) -> list[VariableSet]:
        """Those of every group."""
        return [variable_set for group in self.groups.values() for variable_set in group.sets]

    @property
    def versions(self) -> list[str]:
        """Those that are kept, newest first. Format 1 has no history."""
        return [entry["version"] for entry in self.history] or [self.version]

    def usual_names(self) -> dict[str, str]:
        """Of every partition, by its tag."""
        return {tag: name for each in self.sets for tag, name in zip(each.tags, each.files, strict=True)}

    def file_names(self) -> list[str]:
        """The name that each partition of every group has now."""
        pairs = (pair for each in self.sets for pair in zip(each.tags, each.files, strict=True))
        return [self.unnamed.get(tag, name) for tag, name in pairs]

    @property
    def is_plain(self) -> bool:
        """Whether the headers of the partitions say all that this manifest does."""
        root = self.groups[ROOT_GROUP]
        one_set = len(self.groups) == len(root.sets) == len(root.row_sets) == 1
        simple = one_set and not root.sets[0].grid.splits and not root.schema.moves_rows
        has_history = len(self.history) > 1 or len(root.jobs) > 1 or self.version_tags or self.keep > 1
        return simple and not has_history

    def has_job(self, job: str) -> bool:
        return any(job in group.jobs for group in self.groups.values())

    def group_holding(self, name: str) -> tuple[str, str]:
        """The deepest group whose path begins a name, and the rest of the name."""
        path = name = name.strip("/")
        while path and path not in self.groups:
            path = posixpath.dirname(path)
        return path, name[len(path) :].lstrip("/")

    def revised(self, **changes: Any) -> Self:
        return replace(self, revision=new_id(), **{"fenced": False, **changes})

    def to_json(self) -> dict[str, Any]:
        groups = {path: group.to_json() for path, group in self.groups.items()}
        return fields_to_json(self, template=self.template.text, groups=groups)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        template = Template(data["template"])
        if "bounds" in data and "lineage" not in data:
            return cls(**_from_format_1(data, template))
        groups = {path: Group.from_json(group) for path, group in data["groups"].items()}
        return cls(**fields_from_json(cls, data, template=template, groups=groups))


def _from_format_1(data: Mapping[str, Any], template: Template) -> dict[str, Any]:
    """The arguments of `Manifest`. Format 1 has one set, one version, and lists the actual names of files."""
    rest = dict(data)
    schema, bounds, names, tags = (rest.pop(key) for key in ("schema", "bounds", "files", "tags"))
    usual = [
        template.partition(bounds[number], bounds[number + 1], bounds[-1]) if name.endswith(".part") else name
        for number, name in enumerate(names)
    ]
    notes = {key: rest.pop(key) for key in ("jobs", "token", "blocks", "extra") if key in rest}
    return fields_from_json(
        Manifest,
        rest,
        template=template,
        groups={ROOT_GROUP: row_group(Schema.from_json(schema), bounds, usual, tags, **notes)},
        lineage=data["store"],
        version=data["revision"],
        retired=None if data.get("retired") is None else dict.fromkeys(data["retired"], ""),
        unnamed={tag: name for tag, name in zip(tags, names, strict=True) if name.endswith(".part")},
    )
