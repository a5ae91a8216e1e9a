"""Finding the unfinished job that a request continues."""

import warnings
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from dask_h5dist._model.compatibility import Description, Purpose, differing_static, mismatch, schema_mismatch
from dask_h5dist._model.manifest import Manifest, Plan, block_of, job_of
from dask_h5dist._model.master import Master
from dask_h5dist._model.values import same_values
from dask_h5dist._store.job import Finish, Job, Request, in_place, staged
from dask_h5dist._store.locate import destination
from dask_h5dist._store.metadata import StoreMetadata, metadata_of, read_metadata
from dask_h5dist._store.plans import adopt, is_live, plans, waiting_plans
from dask_h5dist.errors import ArgumentError


def describe(request: Request) -> Description:
    return Description(request.schema, request.metadata.attrs, request.extra)


def _lengths(bounds: list[int]) -> list[int]:
    return [stop - start for start, stop in pairwise(bounds)]


def _source_mismatch(
    begun: Manifest | Plan, metadata: StoreMetadata, request: Request, purpose: Purpose
) -> str | None:
    """How a request differs from the source of a store or plan, apart from its partitioning."""
    stored = Description(begun.schema, metadata.attrs, begun.extra)
    if problem := mismatch(stored, describe(request), purpose):
        return problem
    given = request.metadata
    if name := differing_static(metadata.statics, given.statics):
        return f"other values of {name!r}"
    if given.ids is not None and metadata.ids is not None and not same_values(metadata.ids, given.ids):
        return "other IDs"
    return None


def _store_mismatch(old: Master, request: Request, metadata: StoreMetadata) -> str | None:
    manifest, known = old.manifest, request.known
    if problem := schema_mismatch(manifest.schema, request.schema):
        return problem
    if known is None and manifest.blocks != len(request.lengths):
        return f"another partitioning than the source's {len(request.lengths)} blocks of unknown length"
    if known is not None and sum(known) != manifest.rows:
        return f"another shape: {manifest.rows} rows, not {sum(known)}"
    if known is not None and known != (stored := _lengths(manifest.bounds)):
        return f"another partitioning: lengths {stored!s:.60}, not {known!s:.60}"
    return _source_mismatch(manifest, metadata, request, "resume")


def find_interrupted_job(old: Master, mode: str, request: Request) -> Job | None:
    """If this same call crashed after it had written the master, the job that finishes it."""
    manifest = old.manifest
    if request.placeholders and not manifest.sealed and not manifest.token:
        kept = metadata_of(old)
        same = manifest.schema.to_json() == request.schema.to_json()
        if same and _store_mismatch(old, request, kept) is None:
            return in_place(old, request)
    if mode == "w":
        return None  # An overwrite can be repeated, but a committed append would add its rows twice.
    for path, plan in plans(old.path):
        same = plan.token == request.token and mode in (plan.mode, "resume")
        if same and manifest.jobs[-1:] == [plan.job] and not is_live(path, plan):
            return Job({}, Finish(old.path, plan.store, path, plan.job), plan=plan)
    return None


def _warn_of_other_token(token: str, request: Request, path: Path) -> None:
    if token and token != request.token:
        warnings.warn(
            f"{path} was begun from a source with another Dask token. Its finished partitions are kept; "
            "if the data differs, use mode='w'.",
            stacklevel=6,
        )


def _plan_mismatch(path: Path, plan: Plan, request: Request) -> str | None:
    metadata = read_metadata(path, plan.store, plan.schema)
    problem = _source_mismatch(plan, metadata, request, "append" if plan.appends else "resume")
    return problem or ("another partitioning" if plan.lengths != request.lengths else None)


def _has_same_shape(plan: Plan, request: Request) -> bool:
    """Whether the request could be the plan's source, cut into other blocks."""
    if schema_mismatch(plan.schema, request.schema, exact=not plan.appends):
        return False
    return (
        None in plan.lengths or request.known is None or sum(request.known) == sum(filter(None, plan.lengths))
    )


def _fits_earlier_job(old: Master, request: Request) -> bool:
    """Whether the request could be the source of the store, or of one of the jobs that have built it."""
    manifest, metadata, ids = old.manifest, metadata_of(old), request.metadata.ids
    if _store_mismatch(old, request, metadata) is None:
        return True
    if len(manifest.jobs) < 2 or schema_mismatch(manifest.schema, request.schema, exact=False):
        return False
    for _, group in groupby(range(old.count), lambda index: job_of(manifest.tags[index])):
        indices = list(group)
        bounds = manifest.bounds[indices[0] : indices[-1] + 2]
        if request.known is None:
            fits = block_of(manifest.tags[indices[-1]]) < len(request.lengths)
        else:
            fits = request.known == _lengths(bounds)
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
    kind, mode = ("append", "append") if plan.mode == "append" else ("write", "w")
    return ArgumentError(
        f"Cannot resume {master}: an unfinished {kind} {reason}. Give the same source to finish it, start it "
        f"afresh with mode={mode!r}, or give it up by deleting {path}."
    )


def _plan_to_finish(master: Path, old: Master | None, request: Request) -> tuple[Path, Plan] | None:
    """The waiting plan that a request is meant for. Raises rather than guess."""
    waiting = waiting_plans(master, None if old is None else old.manifest.revision)
    own = [(path, plan) for path, plan in waiting if plan.token == request.token]
    if not own and old is not None and old.manifest.token == request.token:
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


def resume(path: Path, old: Master | None, request: Request) -> Job | None:
    """The unfinished job that this request continues, or None where nothing has been begun."""
    if found := _plan_to_finish(path, old, request):
        plan_path, plan = found
        _warn_of_other_token(plan.token, request, path)
        ids = read_metadata(plan_path, plan.store, plan.schema).ids
        return staged(path, adopt(plan_path, path), plan, ids, resumed=True)
    if old is None:
        return None
    metadata = metadata_of(old)
    if problem := _store_mismatch(old, request, metadata):
        raise ArgumentError(f"Cannot resume {path}: it has {problem}. Give the same source, or use mode='w'.")
    _warn_of_other_token(old.manifest.token, request, path)
    if old.manifest.merged:
        return Job({}, Finish(path, old.manifest.store))
    return in_place(old, replace(request, metadata=metadata), resumed=True)


def begun_lengths(given: Any, token: str, rows: int) -> list[int] | None:
    """The partitioning that a resume must follow, for a source that has none of its own."""
    path, _, old = destination(given)
    waiting = [plan for _, plan in waiting_plans(path, None if old is None else old.manifest.revision)]
    choices = [plan.lengths for plan in waiting if plan.token == token]
    if old is not None:
        choices.append([*_lengths(old.manifest.bounds)])
    for lengths in choices:
        known = [length for length in lengths if length is not None]
        if known == lengths and sum(known) == rows:
            return known
    return None
