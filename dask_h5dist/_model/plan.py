"""The plan: the record from which a job can be finished, by the process that began it or by another."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol, Self

from dask_h5dist._model.grid import Grid, Splits, bounds_of, boxes_per_slab
from dask_h5dist._model.manifest import (
    ROOT_GROUP,
    Group,
    Manifest,
    VariableSet,
    blank_group,
    digest,
    fields_from_json,
    fields_to_json,
    make_tag,
)
from dask_h5dist._model.names import Template, is_within
from dask_h5dist._model.schema import Schema

# What a job does to its group: take its place, add rows to it, or add and replace variables.
Action = Literal["replace", "append", "add"]


class StoreState(Protocol):
    """One version of a store: a master, or a snapshot of one."""

    @property
    def manifest(self) -> Manifest: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class SetPlan:
    """How a job cuts the variables of one set."""

    dim: str
    variables: list[str]
    lengths: list[int | None]  # Of each block on the leading dimension, where known.
    splits: Splits = field(default_factory=dict)
    flags: str | None = None  # Their name in its partitions, if the set is there already.
    unknown: Mapping[str, Any] = field(default_factory=dict, compare=False)

    @property
    def blocks(self) -> int:
        return len(self.lengths) * boxes_per_slab(self.splits)

    @property
    def filled_blocks(self) -> list[int]:
        """The blocks that are not known to be empty, counted within the set."""
        per_slab = boxes_per_slab(self.splits)
        return [block for block in range(self.blocks) if self.lengths[block // per_slab] != 0]

    @property
    def known(self) -> list[int] | None:
        """The lengths of the partitions, if all are known."""
        return None if None in self.lengths else [rows for rows in self.lengths if rows]


def one_set(schema_dim: str, names: Iterable[str], lengths: Sequence[int | None]) -> list[SetPlan]:
    """The sets of a job that cuts all its variables into the same ranges of rows."""
    return [SetPlan(dim=schema_dim, variables=list(names), lengths=list(lengths))]


def numbered(sets: list[SetPlan]) -> Iterator[tuple[int, SetPlan]]:
    """Each set with the number of its first block. The blocks of a job are numbered through all its sets."""
    first = 0
    for set_plan in sets:
        yield first, set_plan
        first += set_plan.blocks


def filled_tags(job: str, first: int, set_plan: SetPlan) -> list[str]:
    return [make_tag(job, first + block) for block in set_plan.filled_blocks]


def variable_sets(
    job: str, sets: list[SetPlan], schema: Schema, template: Template, numbers: Iterator[int]
) -> list[VariableSet]:
    """The sets that a job makes, once all its lengths are known. `numbers` gives those that are free."""
    made = []
    for place, (first, set_plan) in enumerate(numbered(sets)):
        grid, number = Grid(bounds_of(set_plan.known or []), set_plan.splits), next(numbers)
        if not number and set_plan.dim != schema.dim:  # The plain names are for ranges of rows.
            number = next(numbers)
        made.append(
            VariableSet(
                id=f"{job}-{place}",
                number=number,
                dim=set_plan.dim,
                flags=schema.flags,
                variables=set_plan.variables,
                grid=grid,
                files=template.usual_names(number, grid),
                tags=filled_tags(job, first, set_plan),
            )
        )
    return made


def appended_set(
    old: VariableSet, job: str, first: int, set_plan: SetPlan, template: Template
) -> VariableSet:
    """A set with the partitions that a job appends to it, once all its lengths are known."""
    added = bounds_of(set_plan.known or [], old.grid.bounds[-1])[1:]
    grid = Grid(old.grid.bounds + added, old.grid.splits)
    files = old.files + template.usual_names(old.number, grid, len(old.files))
    return replace(old, grid=grid, files=files, tags=old.tags + filled_tags(job, first, set_plan))


def free_numbers(groups: Mapping[str, Group], group_path: str) -> Iterator[int]:
    """The numbers that new sets of a group may take. 0 is the root's."""
    used = {each.number for group in groups.values() for each in group.sets}
    return (number for number in itertools.count(1 if group_path else 0) if number not in used)


def row_lengths(sets: list[SetPlan], dim: str) -> list[int | None]:
    """The lengths of the blocks of the first set that has rows."""
    return next((set_plan.lengths for set_plan in sets if set_plan.dim == dim), [])


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Plan:
    """A job whose partitions are staged first and join the store all at once."""

    job: str
    store: str
    template: Template
    group: str = ROOT_GROUP
    action: Action
    schema: Schema
    sets: list[SetPlan]
    base: str | None  # The version that the job began on. None if there was no store.
    # What of that version must still be there at the commit; see `foundation`. If None, all of it.
    builds_on: str | None = None
    parent: str = ""  # The job that made the group to which this one adds, if there was one.
    start: int  # Rows kept from that version: 0 unless appending.
    token: str
    extra: Mapping[str, Any]
    given_attrs: Mapping[str, list[str]] | None = None  # Of an append, by owner: those that the source set.
    mode: str = "w"  # Of the call that began the job.
    # If regions may fill the job in place of its own tasks: how many jobs its call recorded, for one commit.
    template_jobs: int = 0
    hidden: bool = True  # Whether its partitions have hidden names, which those of format 1 do not.
    unknown: Mapping[str, Any] = field(default_factory=dict)

    @property
    def appends(self) -> bool:
        return self.action == "append"

    @property
    def lengths(self) -> list[int | None]:
        return row_lengths(self.sets, self.schema.dim)

    @property
    def blocks(self) -> int:
        return sum(set_plan.blocks for set_plan in self.sets)

    @property
    def replaces_store(self) -> bool:
        return self.mode == "w" and self.group == ROOT_GROUP

    def replaces(self, group_path: str) -> bool:
        """Whether the job takes the place of a group."""
        below = self.mode == "w" and is_within(group_path, self.group)
        return self.action == "replace" and (below or group_path == self.group)

    def foundation(self, store: StoreState | None) -> str:
        """A digest of all in a version that the job depends on. Other commits do not conflict with it."""
        manifest = store.manifest if store else None
        groups = manifest.groups if manifest else {}
        group = groups.get(self.group) or blank_group()
        kind = (bool(manifest and manifest.merged), bool(manifest and manifest.is_skerch))
        if self.action == "replace":
            return digest(kind, {p: g.jobs for p, g in groups.items() if self.replaces(p) and not g.is_blank})
        if self.action == "append":
            sets = [(each.id, each.variables) for each in group.sets]
            return digest(
                kind, group.jobs, group.rows, sets, list(group.schema.statics), bool(group.schema.ids)
            )
        names = [*self.schema.variables, *self.schema.statics]
        replaced = {group.set_of[name].id: group.set_of[name].tags for name in names if name in group.set_of}
        return digest(kind, self.parent and group.jobs[:1], replaced)

    def is_committed(self, store: StoreState | None) -> bool:
        return store is not None and store.manifest.has_job(self.job)

    def applies_to(self, store: StoreState | None) -> bool:
        """Whether the job can still be committed on top of this version."""
        if self.builds_on is None:
            return self.base == (store.manifest.version if store else None)
        return self.builds_on == self.foundation(store) and not self.is_committed(store)

    def file_name(self, block: int) -> str:
        name = self.template.hidden(make_tag(self.job, block))
        return name if self.hidden else name.removeprefix(".")

    def to_json(self) -> dict[str, Any]:
        sets = [fields_to_json(set_plan) for set_plan in self.sets]
        return fields_to_json(self, template=self.template.text, schema=self.schema.to_json(), sets=sets)

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        rest, schema = dict(data), Schema.from_json(data["schema"])
        if "lengths" in data:  # Format 1.
            only = {"dim": schema.dim, "variables": list(schema.variables), "lengths": rest.pop("lengths")}
            rest |= {
                "sets": [only],
                "action": "append" if rest.pop("appends") else "replace",
                "hidden": False,
            }
        sets = [SetPlan(**fields_from_json(SetPlan, each)) for each in rest["sets"]]
        return cls(
            **fields_from_json(cls, rest, template=Template(data["template"]), schema=schema, sets=sets)
        )
