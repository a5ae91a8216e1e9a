"""Finding the unfinished job that a request continues."""

import warnings
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from dask_h5dist._format.compare import difference
from dask_h5dist._format.master import Master
from dask_h5dist._format.values import same_values
from dask_h5dist._storage.annex import Annex, annex_of, read_annex
from dask_h5dist._storage.storing.job import Finish, Job, Request, in_place, staged
from dask_h5dist._storage.storing.plans import adopt, is_live, plans
from dask_h5dist.errors import ArgumentError


def _annex_difference(stored: Annex, request: Request) -> str | None:
    given = request.annex
    if given.ids is not None and stored.ids is not None and not same_values(stored.ids, given.ids):
        return "other IDs"
    for name, values in given.statics.items():
        if name not in stored.statics or not same_values(values, stored.statics[name]):
            return f"other values of {name!r}"
    return None


def _store_difference(old: Master, request: Request, annex: Annex) -> str | None:
    manifest, known = old.manifest, request.known
    if problem := difference(manifest.schema, request.schema):
        return problem
    if known is None and manifest.blocks != len(request.lengths):
        return f"another partitioning than the source's {len(request.lengths)} blocks of unknown length"
    if known is not None and sum(known) != manifest.rows:
        return f"another shape: {manifest.rows} rows, not {sum(known)}"
    if known is not None and known != (stored := [stop - start for start, stop in pairwise(manifest.bounds)]):
        return f"another partitioning: lengths {stored!s:.60}, not {known!s:.60}"
    return _annex_difference(annex, request)


def cut_short(old: Master, mode: str, request: Request) -> Job | None:
    """What is left of this very call, if it was killed after it had made or changed the master."""
    manifest = old.manifest
    if request.placeholders and not manifest.sealed and not manifest.token:
        kept = annex_of(old)
        same = manifest.schema.to_json() == request.schema.to_json()
        if same and _store_difference(old, request, kept) is None:
            return in_place(old, request)
    # Doing a committed append again would add its rows twice. An overwrite may as well start afresh.
    for path, plan in plans(old.path) if mode != "w" else ():
        same = plan.token == request.token and mode in (plan.mode, "resume")
        if same and manifest.jobs[-1:] == [plan.job] and not is_live(path, plan):
            return Job({}, Finish(old.path, plan.store, path, plan.job))
    return None


def _warn_if_other(token: str, request: Request, path: Path) -> None:
    if token and token != request.token:
        warnings.warn(
            f"{path} was begun from a source with another Dask token. Its finished partitions are kept; "
            "if the data differs, use mode='w'.",
            stacklevel=6,
        )


def resume(path: Path, old: Master | None, request: Request) -> Job | None:
    """The unfinished job that this request continues, or None where nothing has been begun."""
    base = None if old is None else old.manifest.revision
    waiting = [entry for entry in plans(path) if entry[1].base == base]
    waiting.sort(key=lambda entry: entry[1].token != request.token)
    problem = None
    for plan_path, plan in waiting:
        if old is not None and plan.token != request.token == old.manifest.token:
            break  # The caller means the store itself, not the job that was to change it.
        annex = read_annex(plan_path, plan.store, plan.schema)
        problem = difference(plan.schema, request.schema, exact=not plan.appends)
        problem = problem or _annex_difference(annex, request)
        problem = problem or ("another partitioning" if plan.lengths != request.lengths else None)
        if problem is None:
            _warn_if_other(plan.token, request, path)
            return staged(path, adopt(plan_path, path), plan, annex.ids, resumed=True)
    if old is not None:
        annex = annex_of(old)
        if (problem := _store_difference(old, request, annex)) is None:
            _warn_if_other(old.manifest.token, request, path)
            if old.manifest.merged:
                return Job({}, Finish(path, old.manifest.store))
            return in_place(old, replace(request, annex=annex), resumed=True)
    if problem:
        raise ArgumentError(f"Cannot resume {path}: it has {problem}. Give the same source, or use mode='w'.")
    return None
