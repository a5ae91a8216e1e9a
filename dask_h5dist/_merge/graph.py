"""The merge graph: survey each partition, lay the file out, copy each partition, check and publish."""

import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import List, Task

from dask_h5dist._dask.run import literal, run_each, run_then, task_per_item
from dask_h5dist._io import storage
from dask_h5dist._io.base import Upload
from dask_h5dist._merge.copy import copy
from dask_h5dist._merge.finish import Copied, abandon, finish_merge, finish_upload, has_conflict, mount_of
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, source_of
from dask_h5dist._merge.parts import Part
from dask_h5dist._merge.plan import lay_out
from dask_h5dist._merge.start import ExistingOutput
from dask_h5dist._merge.survey import begin, survey
from dask_h5dist._merge.upload import begin_upload, bundles_of, send
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import DamagedError, WriteError


def _finish_after_checks(cleanup: Callable[[], Path], _checked: object) -> Path:
    return cleanup()


def check_then_finish(existing: ExistingOutput, **options: Any) -> Path | Delayed:
    """For a merged file that is there already. The options are those of `run_then`."""
    checks = task_per_item("merge-check", operator.call, existing.checks)
    finish = partial(_finish_after_checks, existing.cleanup)
    return run_then("check", finish, [task.key for task in checks], tasks=checks, **options)


def _copy(job: MergeJob, part: Part, laid_out: object) -> Copied:
    return Copied(copy(job, part, laid_out), mount_of(job))


def _finish_after_copies(job: MergeJob, results: list[Any], *, compute: bool, **options: Any) -> Path:
    _laid_out, *copied = results
    if not compute:  # Then this is a task itself.
        return finish_merge(job, copied)
    return finish_merge(job, copied, partial(run_each, operator.call, label="check", **options))


def _finish_after_uploads(job: MergeJob, results: list[Any], *, compute: bool, **options: Any) -> Path:
    begun, *sent = results
    if not compute:
        return finish_upload(job, begun, sent)
    return finish_upload(job, begun, sent, partial(run_each, operator.call, label="check", **options))


def _run_upload(job: MergeJob, parts: list[Part], **options: Any) -> Path | Delayed:
    """A caller that waits begins the upload itself, so that it can abort it."""
    storage.make_folder(job.out.parent)
    bundles, key = bundles_of(source_of(job), parts), f"h5dist-merge-begin-{new_id()}"
    begun: tuple[Upload, str] | None = begin_upload(job) if options["compute"] else None
    first = Task(key, tuple, literal(begun)) if begun else Task(key, begin_upload, literal(job))
    tasks = [first, *task_per_item("merge-send", partial(send, job), bundles, first.ref())]
    finish = partial(_finish_after_uploads, job, **(options if begun else {"compute": False}))
    try:
        return run_then("merge", finish, [task.key for task in tasks], tasks=tasks, **options)
    except BaseException as error:
        if begun:
            storage.backend_of(job.out).abort_upload(begun[0])
        if isinstance(error, DamagedError) and has_conflict(job):
            raise conflict_with_writer(job) from error
        raise


def run_merge(job: MergeJob, parts: list[Part], **options: Any) -> Path | Delayed:
    """The options are those of `run_then`."""
    if is_url(job.out):
        return _run_upload(job, parts, **options)
    first = Task(f"h5dist-merge-begin-{new_id()}", begin, literal(job))
    surveys = task_per_item("merge-survey", partial(survey, job), parts, first.ref())
    surveyed = List(*(task.ref() for task in surveys))
    layout = Task(f"h5dist-merge-plan-{new_id()}", lay_out, literal(job), first.ref(), surveyed)
    copies = task_per_item("merge-copy", partial(_copy, job), parts, layout.ref())
    # The layout is named too, since a store without partitions has no copies that would need it.
    tasks, keys = [first, *surveys, layout, *copies], [task.key for task in (layout, *copies)]
    finish = partial(_finish_after_copies, job, **(options if options["compute"] else {"compute": False}))
    try:
        return run_then("merge", finish, keys, tasks=tasks, **options)
    except BaseException as error:
        is_conflict = isinstance(error, DamagedError | WriteError) and has_conflict(job)
        abandon(job)
        if is_conflict:
            raise conflict_with_writer(job) from error
        raise
