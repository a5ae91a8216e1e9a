"""The merge graph: survey each partition, lay the file out, copy each partition, check and publish."""

import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dask.task_spec import List, Task, TaskRef

from dask_h5dist._dask.compat import lazy_result
from dask_h5dist._dask.run import literal, resolve_scheduler, run, run_each
from dask_h5dist._merge.copy import copy
from dask_h5dist._merge.finish import abandon, finish_merge, lost_race_to_writer
from dask_h5dist._merge.job import MergeJob, Part, changed
from dask_h5dist._merge.plan import begin, lay_out, survey
from dask_h5dist._merge.start import Done, Existing, find_work
from dask_h5dist._model.manifest import new_id
from dask_h5dist.errors import DamagedError, WriteError


def _graph(job: MergeJob, parts: list[Part], last_step: Callable[[MergeJob, list[int], object], Any]) -> Any:
    token, shared = new_id(), literal(job)
    first, layout, last = (f"h5dist-merge-{step}-{token}" for step in ("begin", "plan", "publish"))
    surveys = [
        Task((f"h5dist-merge-survey-{token}", p.index), survey, shared, literal(p), TaskRef(first))
        for p in parts
    ]
    copies = [
        Task((f"h5dist-merge-copy-{token}", p.index), copy, shared, literal(p), TaskRef(layout))
        for p in parts
    ]
    tasks = [
        Task(first, begin, shared),
        *surveys,
        Task(layout, lay_out, shared, TaskRef(first), List(*(task.ref() for task in surveys))),
        *copies,
        Task(last, last_step, shared, List(*(task.ref() for task in copies)), TaskRef(layout)),
    ]
    return lazy_result(last, {task.key: task for task in tasks})


def _bytes_copied(_job: MergeJob, copied: list[int], _laid_out: object) -> list[int]:
    return copied


def _finish(done: Done, _checked: object) -> Path:
    return done()


def _checking_graph(existing: Existing) -> Any:
    token = new_id()
    checks = [
        Task((f"h5dist-merge-check-{token}", number), operator.call, literal(check))
        for number, check in enumerate(existing.checks)
    ]
    last = Task(
        f"h5dist-merge-publish-{token}",
        _finish,
        literal(existing.done),
        List(*(task.ref() for task in checks)),
    )
    return lazy_result(last.key, {task.key: task for task in (*checks, last)})


def merge_store(
    path: Any, out: Any, *, compute: bool, progress: bool | None, scheduler: Any, **options: Any
) -> Path | Any:
    resolve_scheduler(scheduler)
    work = find_work(path, out, **options)
    if isinstance(work, Existing):
        if not compute:
            return _checking_graph(work)
        run_each(operator.call, work.checks, "check", progress=progress, scheduler=scheduler)
        return work.done()
    job, parts = work
    if not compute:
        return _graph(job, parts, finish_merge)
    try:
        # The caller publishes the file, so that no task can do so after Ctrl-C.
        copied = run(_graph(job, parts, _bytes_copied), "merge", progress=progress, scheduler=scheduler)
        return finish_merge(job, copied, None)
    except BaseException as error:
        lost_race = isinstance(error, DamagedError | WriteError) and lost_race_to_writer(job)
        abandon(job)
        if lost_race:
            raise changed(job) from error
        raise
