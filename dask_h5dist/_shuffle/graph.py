"""The shuffle graph: runs, one barrier, and groups of outputs. The caller commits them, if it waits."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask.task_spec import List, Task, TaskRef

from dask_h5dist._dask.compat import lazy_result
from dask_h5dist._dask.run import has_run, literal, run, run_each, run_once
from dask_h5dist._io import disk, storage
from dask_h5dist._model.manifest import new_id
from dask_h5dist._shuffle.gather import Group
from dask_h5dist._shuffle.outputs import Begun
from dask_h5dist._shuffle.peers import Peers
from dask_h5dist._shuffle.plan import Shuffle
from dask_h5dist.errors import H5DistError


def _after(step: Callable[[], Any], _: object) -> Any:
    return step()


def _before_commit(commit: str, step: Callable[[], object], *_: object) -> None:
    """A dead worker's tasks are run again even after the commit, which has removed their scratch files."""
    try:
        step()
    except (H5DistError, FileNotFoundError):
        if not has_run(commit):
            raise


def _barrier(_: object) -> None:
    """Stands between the passes, so that the edges are runs plus groups and not their product."""


def _pending(job: Shuffle, begun: Begun, groups: Sequence[Group], **options: Any) -> list[Group]:
    if not begun.resumed:
        return list(groups)
    found = run_each(Group.pending, groups, "check", **options)
    return job.groups(begun, {number for numbers in found for number in numbers})


def shuffle_graph(job: Shuffle, *, compute: bool, progress: bool | None, scheduler: Any) -> Any:
    """The output's path, or a Dask collection that gives it."""
    begun = job.output.begin(job.order, tidy=compute)
    groups = _pending(job, begun, job.groups(begun, begun.targets), progress=progress, scheduler=scheduler)
    scatter, barrier, gather, last = (
        f"h5dist-shuffle-{step}-{new_id()}" for step in ("scatter", "barrier", "gather", "finish")
    )
    if groups:
        job.make_scratch(tidy=compute)
    runs = [
        Task((scatter, n), _before_commit, last, literal(job.run(n)))
        for n in range(job.order.schedule.runs if groups else 0)
    ]
    writes = [
        Task((gather, group.index), _before_commit, last, literal(group), TaskRef(barrier))
        for group in groups
    ]
    finish, written = job.finish(begun), List(*(task.ref() for task in writes))
    if not compute:
        finish = replace(finish, commit=partial(run_once, last, finish.commit))
    tasks = [
        *runs,
        Task(barrier, _barrier, List(*(task.ref() for task in runs))),
        *writes,
        Task(last, _barrier, written) if compute else Task(last, _after, literal(finish), written),
    ]
    lazy = lazy_result(last, {task.key: task for task in tasks})
    if not compute:
        return lazy
    run(lazy, "shuffle", progress=progress, scheduler=scheduler)
    return finish()


def _take_part(job: Shuffle, peers: Peers, begun: Begun, **options: Any) -> None:
    """Write this peer's share of both passes."""
    runs = {f"{n}.run": n for n in range(job.order.schedule.runs)}
    every = job.groups(begun, begun.targets)
    mine = _pending(job, begun, [group for group in every if peers.owner(group.index) == peers.me], **options)
    # Even with no output of its own left to write: another peer may need these runs.
    run_each(
        operator.call, [job.run(n) for n in runs.values() if peers.owner(n) == peers.me], "scatter", **options
    )
    if mine:
        folder = job.scratch.folder
        peers.wait(lambda: {peers.owner(runs[name]) for name in runs.keys() - storage.list_folder(folder)})
        run_each(operator.call, mine, "gather", **options)


def _lead(job: Shuffle, peers: Peers, **options: Any) -> Begun:
    """Begin the job, do a share of it, and wait until every output is written."""
    begun = job.output.begin(job.order, tidy=True)
    _take_part(job, peers, begun, **options)
    waiting = dict(begun.targets)

    def late() -> set[int]:
        for number in [n for n, target in waiting.items() if target.is_written()]:
            del waiting[number]
        return {peers.owner(number // job.order.schedule.grouped) for number in waiting}

    peers.wait(late)
    return begun


def _follow(job: Shuffle, peers: Peers, **options: Any) -> None:
    output, order = job.output, job.order
    peers.wait(lambda: () if output.can_join(order) else (0,))
    try:
        _take_part(job, peers, output.begin(order, tidy=False), **options)
    except (H5DistError, FileNotFoundError):
        # On a resume the others may need nothing more of this peer, and finish under its feet.
        if not output.is_finished(order):
            raise
    peers.wait(lambda: () if output.is_finished(order) else (0,))


def _check_finished(job: Shuffle, peers: Peers, **options: Any) -> None:
    """Verify the checksums of a finished output. Peer 0 alone rewrites damaged files; the others wait."""
    if peers.me == 0:
        with peers.alive():
            shuffle_graph(job, compute=True, **options)
        disk.remove(job.output.scratch)  # Again, in case a last heartbeat got in the way.
        return
    begun = job.output.begin(job.order, tidy=False)
    damaged = _pending(job, begun, job.groups(begun, begun.targets), **options)
    if damaged:
        scratch = job.output.scratch
        peers.wait(lambda: [0] if any(map(Group.pending, damaged)) or storage.exists(scratch) else [])


def shuffle_with_peers(job: Shuffle, me: int, count: int, timeout: float, **options: Any) -> Path:
    """Do one share of a shuffle, and return when all of it is done. Peer 0 begins and commits it."""
    output, peers = job.output, Peers(job.scratch.folder, me, count, timeout)
    if output.is_finished(job.order):
        _check_finished(job, peers, **options)
        return output.path
    job.make_scratch(tidy=me == 0)
    with peers.alive():
        if me == 0:
            job.finish(_lead(job, peers, **options))()
        else:
            _follow(job, peers, **options)
    disk.remove(output.scratch)  # Again, in case a last sign of life got in the way.
    return output.path
