"""Finding the unfinished job that a request continues."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from dask_h5dist._model.compatibility import Description, Purpose, differing_static, mismatch, schema_mismatch
from dask_h5dist._model.grid import lengths_of
from dask_h5dist._model.manifest import Group, block_of, job_of
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import Plan
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.values import same_values
from dask_h5dist._model.warn import warn
from dask_h5dist._read.verify import examine
from dask_h5dist._store.adding import GroupState, without
from dask_h5dist._store.job import Finish, Job, Request, finished_job, in_place, staged
from dask_h5dist._store.locate import Target, destination, group_in
from dask_h5dist._store.metadata import StoreMetadata, metadata_of
from dask_h5dist._store.plans import adopt, is_live, plan_metadata, plans, waiting_plans
from dask_h5dist.errors import ArgumentError


def describe(request: Request) -> Description:
    return Description(request.schema, request.metadata.attrs, request.extra)


def _stored_lengths(old: Master) -> list[int]:
    return lengths_of(old.group.row_sets[0].grid.bounds) if old.group.row_sets else []


def _same_layout(stored: Schema, given: Schema, name: str) -> bool:
    old, new = stored.statics.get(name), given.statics.get(name)
    return old is not None and new is not None and (old.shape, old.dtype) == (new.shape, new.dtype)


def _lacking(request: Request, names: Iterable[str]) -> str | None:
    """For the variables that a job must be able to write again."""
    given = {*request.schema.variables, *request.schema.statics}
    return next(
        (f"the variable {name!r}, which the source lacks" for name in names if name not in given), None
    )


def _source_mismatch(
    begun: Group | Plan, metadata: StoreMetadata, request: Request, purpose: Purpose
) -> str | None:
    """How a request differs from the source of a store or plan, apart from its partitioning."""
    stored = Description(begun.schema, metadata.attrs, begun.extra)
    if problem := mismatch(stored, describe(request), purpose):
        return problem
    given = request.metadata
    # Large ones lie in partitions, and only the source's token speaks for their values.
    large = [name for name in request.schema.statics if name not in given.statics]
    if name := next((n for n in large if not _same_layout(begun.schema, request.schema, n)), None):
        return f"no {name!r} of the source's shape and type"
    compared = {
        n: v for n, v in given.statics.items() if n in metadata.statics or n not in begun.schema.statics
    }
    if name := differing_static(metadata.statics, compared):
        return f"other values of {name!r}"
    if given.ids is not None and metadata.ids is not None and not same_values(metadata.ids, given.ids):
        return "other IDs"
    return None


def _store_mismatch(
    old: Master, request: Request, metadata: StoreMetadata, *, has_one_set: bool = True
) -> str | None:
    group, known = old.group, request.known
    if problem := schema_mismatch(group.schema, request.schema) or _lacking(request, group.set_of):
        return problem
    if known is None and group.blocks != len(request.lengths):
        return f"another partitioning than the source's {len(request.lengths)} blocks of unknown length"
    if known is not None and request.rows != group.rows:
        return f"another shape: {group.rows} rows, not {request.rows}"
    # A store with a grid or several sets says how the source is to be cut.
    has_ranges = len(group.row_sets) == 1 and not group.row_sets[0].grid.splits and has_one_set
    if known is not None and has_ranges and known != (stored := _stored_lengths(old)):
        return f"another partitioning: lengths {stored!s:.60}, not {known!s:.60}"
    return _source_mismatch(group, metadata, request, "resume")


def find_interrupted_job(old: Master, mode: str, request: Request) -> Job | None:
    """If this same call crashed after it had written the master, the job that finishes it."""
    if request.placeholders and not old.manifest.sealed and not old.group.token:
        kept = metadata_of(old)
        same = old.schema.to_json() == request.schema.to_json()
        cuts = [(each.variables, each.known, each.splits) for each in request.sets]
        same = same and cuts == [
            (s.variables, lengths_of(s.grid.bounds), s.grid.splits) for s in old.group.sets
        ]
        if same and _store_mismatch(old, request, kept) is None:
            return in_place(old, request)
    if mode in ("w", "a"):
        return None  # These can be repeated, but a committed append would add its rows twice.
    for path, plan in plans(old.path):
        same = plan.token == request.token and mode in (plan.mode, "resume")
        if same and old.group.jobs[-1:] == [plan.job] and not is_live(path, plan):
            return finished_job(old, Finish(old.path, plan.store, path, plan.job), plan)
    return None


def _warn_of_other_token(token: str, request: Request, path: Path) -> None:
    if token and token != request.token:
        warn(
            f"{path} was begun from a source with another Dask token. Its finished partitions are kept; "
            "if the data differs, use mode='w'."
        )


def _plan_mismatch(path: Path, plan: Plan, request: Request) -> str | None:
    metadata = plan_metadata(path, plan)
    problem = _source_mismatch(plan, metadata, request, "append" if plan.appends else "resume")
    problem = problem or _lacking(request, (name for each in plan.sets for name in each.variables))
    return problem or ("another partitioning" if plan.lengths != request.lengths else None)


def _has_same_shape(plan: Plan, request: Request) -> bool:
    """Whether the request could be the plan's source, cut into other blocks."""
    if schema_mismatch(plan.schema, request.schema, exact=not plan.appends):
        return False
    return (
        None in plan.lengths or request.known is None or sum(request.known) == sum(filter(None, plan.lengths))
    )


def _slabs_by_job(jobs: list[str], tags: list[str]) -> list[list[int]]:
    """The slabs that each job wrote. A region gives a partition another job's tag, but keeps its block."""
    runs: list[list[int]] = []
    known, current = set(jobs), None
    for slab, tag in enumerate(tags):
        job = job_of(tag) if job_of(tag) in known else None
        has_other_job = None not in (job, current) and job != current
        if not slab or has_other_job or block_of(tag) <= block_of(tags[slab - 1]):
            runs.append([])
            current = None
        runs[-1].append(slab)
        current = job or current
    return runs


def _fits_earlier_job(old: Master, request: Request) -> bool:
    """Whether the request could be the source of the store, or of one of the jobs that have built it."""
    metadata, ids = metadata_of(old), request.metadata.ids
    if _store_mismatch(old, request, metadata) is None:
        return True
    group = old.group
    if (
        len(group.jobs) < 2
        or not group.row_sets
        or schema_mismatch(group.schema, request.schema, exact=False)
    ):
        return False
    grid, tags = group.row_sets[0].grid, group.row_sets[0].tags
    for slabs in _slabs_by_job(group.jobs, tags[:: grid.per_slab]):
        bounds = grid.bounds[slabs[0] : slabs[-1] + 2]
        if request.known is None:
            fits = block_of(tags[slabs[-1] * grid.per_slab]) // grid.per_slab < len(request.lengths)
        else:
            fits = request.known == lengths_of(bounds)
        if fits and (
            ids is None or metadata.ids is None or same_values(metadata.ids[bounds[0] : bounds[-1]], ids)
        ):
            return True
    return False


def _ambiguity(old: Master | None, request: Request, fitting: list[tuple[Path, Plan]]) -> str | None:
    """Why a request with another token cannot be assumed to be the source of the plans that it fits."""
    if request.in_memory:
        return "was begun from another source"
    if any(is_live(path, plan) for path, plan in fitting):
        return "was begun from a source with another Dask token, and is still running"
    if len({plan.token for _, plan in fitting}) > 1:
        return "is one of several that this source fits, all with other Dask tokens"
    if old is not None and _fits_earlier_job(old, request):
        return "was begun from a source with another Dask token, and this one also fits rows already stored"
    return None


def _refusal(master: Path, path: Path, plan: Plan, reason: str) -> ArgumentError:
    kind, mode = {"append": ("append", "append"), "a": ("addition", "a")}.get(plan.mode, ("write", "w"))
    return ArgumentError(
        f"Cannot resume {master}: an unfinished {kind} {reason}. Give the same source to finish it, start it "
        f"afresh with mode={mode!r}, or give it up by deleting {path}."
    )


def _plan_to_finish(master: Path, root: Master | None, request: Request) -> tuple[Path, Plan] | None:
    """The waiting plan that a request is meant for. Raises rather than guess."""
    waiting, old = waiting_plans(master, root, request.group), group_in(root, request.group)
    own = [(path, plan) for path, plan in waiting if plan.token == request.token]
    if not own and old is not None and old.group.token == request.token:
        return None  # The caller means the store itself, not the job that was to change it.
    problems = [(path, plan, _plan_mismatch(path, plan, request)) for path, plan in own or waiting]
    if fitting := [(path, plan) for path, plan, problem in problems if problem is None]:
        if not own and (ambiguity := _ambiguity(old, request, fitting)):
            raise _refusal(master, *fitting[0], ambiguity)
        return fitting[0]
    for path, plan, problem in problems:
        if own or old is None or _has_same_shape(plan, request):
            raise _refusal(master, path, plan, f"has {problem}")
    return None


def _part_for(old: Master, request: Request, metadata: StoreMetadata) -> Master:
    """Of a group that several jobs have built: as much as the source is of, if that is whole sets."""
    given = {*request.schema.variables, *request.schema.statics}
    is_whole = all(
        given.issuperset(each.variables) or given.isdisjoint(each.variables) for each in old.group.sets
    )
    others = old.group.set_of.keys() - given
    if len(old.group.jobs) < 2 or not others or not is_whole:
        return old
    others |= set() if request.schema.ids else {old.schema.dim}
    part = without(GroupState(old.group, metadata), others).group
    return replace(old, manifest=replace(old.manifest, groups={**old.manifest.groups, old.group_path: part}))


def resume(path: Path, root: Master | None, request: Request) -> Job | None:
    """The unfinished job that this request continues, or None where nothing has been begun."""
    if found := _plan_to_finish(path, root, request):
        plan_path, plan = found
        _warn_of_other_token(plan.token, request, path)
        ids = plan_metadata(plan_path, plan).ids
        return staged(path, root, adopt(plan_path, plan, path), plan, ids, resumed=True)
    if (old := group_in(root, request.group)) is None:
        return None
    metadata = metadata_of(old)
    part = _part_for(old, request, metadata)
    if problem := _store_mismatch(part, request, metadata, has_one_set=part is old):
        remedy = "mode='w'" if part is old else "mode='a'"
        raise ArgumentError(f"Cannot resume {path}: it has {problem}. Give the same source, or use {remedy}.")
    _warn_of_other_token(old.group.token, request, path)
    if old.manifest.merged:
        return finished_job(old, Finish(path, old.manifest.store))
    if old.manifest.version_tags and any(
        examine([piece], "metadata").unwritten for piece in old.flag_pieces()
    ):
        raise ArgumentError(
            f"Cannot resume {path}: that fills its unwritten rows in place, and would change them in tagged "
            "versions too. Write them with Store.write, or untag those versions."
        )
    return in_place(old, replace(request, metadata=metadata), resumed=True)


def begun_lengths(target: Target, token: str, rows: int) -> list[int] | None:
    """The partitioning that a resume must follow, for a source that has none of its own."""
    path, _, root = destination(target.given)
    choices = [plan.lengths for _, plan in waiting_plans(path, root, target.group) if plan.token == token]
    if old := group_in(root, target.group):
        choices.append([*_stored_lengths(old)])
    for lengths in choices:
        known = [length for length in lengths if length is not None]
        if known == lengths and sum(known) == rows:
            return known
    return None
