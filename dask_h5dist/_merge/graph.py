"""The merge graph: survey each partition, lay the file out, copy each partition, check and publish."""

import operator
from functools import partial
from pathlib import Path
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import List, Task

from dask_h5dist._dask.run import literal, run_each, run_then, task_per_item
from dask_h5dist._merge.copy import copy
from dask_h5dist._merge.finish import Copied, abandon, finish_merge, has_conflict, mount_of
from dask_h5dist._merge.job import MergeJob, conflict_with_writer
from dask_h5dist._merge.parts import Part
from dask_h5dist._merge.plan import lay_out
from dask_h5dist._merge.start import Cleanup, ExistingOutput
from dask_h5dist._merge.survey import begin, survey
from dask_h5dist._model.manifest import new_id
from dask_h5dist.errors import DamagedError, WriteError


def _finish_after_checks(cleanup: Cleanup, _checked: object) -> Path:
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


def run_merge(job: MergeJob, parts: list[Part], **options: Any) -> Path | Delayed:
    """The options are those of `run_then`."""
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
