"""The shuffle graph: scratch files and then outputs, with barriers. The caller commits them, if it waits."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dask.delayed import Delayed
from dask.task_spec import List, Task, TaskRef

from dask_h5dist._dask.run import has_run, literal, run_each, run_once, run_then
from dask_h5dist._io import disk, storage
from dask_h5dist._model.manifest import new_id
from dask_h5dist._shuffle.gather import GatherTask
from dask_h5dist._shuffle.outputs import StartedOutput
from dask_h5dist._shuffle.peers import Peers
from dask_h5dist._shuffle.plan import ShufflePlan
from dask_h5dist.errors import H5DistError


def _before_commit(commit: str, step: Callable[[], object], *_: object) -> None:
    """A dead worker's tasks are run again even after the commit, which has removed their scratch files."""
    try:
        step()
    except (H5DistError, FileNotFoundError):
        if not has_run(commit):
            raise


def _barrier(_: object) -> None:
    """Stands between the passes, so that the edges are runs plus groups and not their product."""


def _pending(
    job: ShufflePlan, started: StartedOutput, groups: Sequence[GatherTask], **options: Any
) -> list[GatherTask]:
    if not started.resumed:
        return list(groups)
    found = run_each(GatherTask.pending, groups, "check", **options)
    return job.groups(started, {number for numbers in found for number in numbers})


def shuffle_graph(
    job: ShufflePlan, *, compute: bool, progress: bool | None, scheduler: Any
) -> Path | Delayed:
    """The output's path, or a Dask collection that gives it."""
    started = job.output.begin(job.spec, tidy=compute)
    groups = _pending(
        job, started, job.groups(started, started.targets), progress=progress, scheduler=scheduler
    )
    scatter, barrier, gather, copy, commit = (
        f"h5dist-shuffle-{step}-{new_id()}" for step in ("scatter", "barrier", "gather", "copy", "commit")
    )
    tasks, after, passes = list[Task](), list[TaskRef](), job.scratch.passes
    if groups:
        job.make_scratch(tidy=compute)
        for step in range(passes.last + 1):
            makers = [
                Task((scatter, len(tasks) + n), _before_commit, commit, literal(job.maker(file)), *after)
                for n, file in enumerate(passes.files(step))
            ]
            tasks += [*makers, Task(f"{barrier}-{step}", _barrier, List(*(task.ref() for task in makers)))]
            after = [tasks[-1].ref()]
    writes = [Task((gather, group.index), _before_commit, commit, literal(group), *after) for group in groups]
    writes += [
        Task((copy, n), _before_commit, commit, literal(step)) for n, step in enumerate(started.copies)
    ]
    if not compute:
        started = started._replace(commit=partial(run_once, commit, started.commit))
    tasks += writes
    keys, finish = [task.key for task in writes], job.finish(started)
    return run_then(
        "shuffle", finish, keys, tasks=tasks, compute=compute, progress=progress, scheduler=scheduler
    )


def _write_share(job: ShufflePlan, peers: Peers, started: StartedOutput, **options: Any) -> None:
    """Write this peer's share of every pass."""
    every = job.groups(started, started.targets)
    mine = _pending(
        job, started, [group for group in every if peers.owner(group.index) == peers.me], **options
    )
    owners: dict[str, int] = {}  # Of the files of the pass before.

    def late() -> set[int]:
        return {owners[name] for name in owners.keys() - storage.list_folder(job.scratch.folder)}

    # Even with no output of its own left to write: another peer may need these files.
    for step in range(job.scratch.passes.last + 1):
        if owners:
            peers.wait(late)
        files = job.scratch.passes.files(step)
        owners = {file.name: peers.owner(number) for number, file in enumerate(files)}
        run_each(
            operator.call, [job.maker(f) for f in files if owners[f.name] == peers.me], "scatter", **options
        )
    if mine:
        peers.wait(late)
        run_each(operator.call, mine, "gather", **options)


def _lead(job: ShufflePlan, peers: Peers, **options: Any) -> StartedOutput:
    """Begin the job, do a share of it, and wait until every output is written."""
    started = job.output.begin(job.spec, tidy=True)
    _write_share(job, peers, started, **options)
    run_each(operator.call, started.copies, "copy", **options)
    waiting = dict(started.targets)

    def late() -> set[int]:
        for number in [n for n, target in waiting.items() if target.is_written()]:
            del waiting[number]
        return {peers.owner(number // job.spec.schedule.grouped) for number in waiting}

    peers.wait(late)
    return started


def _follow(job: ShufflePlan, peers: Peers, **options: Any) -> None:
    output, spec = job.output, job.spec
    peers.wait(lambda: () if output.can_join(spec) else (0,))
    try:
        _write_share(job, peers, output.begin(spec, tidy=False), **options)
    except (H5DistError, FileNotFoundError):
        # On a resume the others may need nothing more of this peer, and finish while it still works.
        if not output.is_finished(spec):
            raise
    peers.wait(lambda: () if output.is_finished(spec) else (0,))


def _check_finished(job: ShufflePlan, peers: Peers, **options: Any) -> None:
    """Verify the checksums of a finished output. Peer 0 alone rewrites damaged files; the others wait."""
    if peers.me == 0:
        with peers.alive():
            shuffle_graph(job, compute=True, **options)
        disk.remove(job.output.scratch)  # Again, in case a last heartbeat got in the way.
        return
    started = job.output.begin(job.spec, tidy=False)
    damaged = _pending(job, started, job.groups(started, started.targets), **options)
    if damaged:
        scratch = job.output.scratch
        peers.wait(lambda: [0] if any(map(GatherTask.pending, damaged)) or storage.exists(scratch) else [])


def shuffle_with_peers(job: ShufflePlan, me: int, count: int, timeout: float, **options: Any) -> Path:
    """Do one share of a shuffle, and return when all of it is done. Peer 0 begins and commits it."""
    output, peers = job.output, Peers(job.scratch.folder, me, count, timeout)
    if output.is_finished(job.spec):
        _check_finished(job, peers, **options)
        return output.path
    job.make_scratch(tidy=me == 0)
    with peers.alive():
        if me == 0:
            job.finish(_lead(job, peers, **options))()
        else:
            _follow(job, peers, **options)
    disk.remove(output.scratch)  # Again, in case a last heartbeat got in the way.
    return output.path
