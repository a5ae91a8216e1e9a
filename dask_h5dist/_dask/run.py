"""Running a graph on whichever scheduler is in force, with a progress bar."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TypeVar

import dask
import dask.system
import dask.threaded
from dask.base import get_scheduler
from dask.task_spec import DataNode, List, Task, TaskRef

from dask_h5dist._dask.compat import lazy_result
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.urls import is_url
from dask_h5dist.errors import ArgumentError

_T = TypeVar("_T")
_DONE = "h5dist-done"  # Our key in a scheduler's metadata.
_LEAST_REMOTE_THREADS = 8
_waits: ContextVar[bool] = ContextVar("h5dist_waits", default=False)


def _is_interactive() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel") or bool(sys.stderr and sys.stderr.isatty())


def resolve_scheduler(scheduler: Any) -> Any:
    """Dask's `get` function for a `scheduler=` argument."""
    try:
        return get_scheduler(scheduler=scheduler) or dask.threaded.get
    except (ValueError, RuntimeError) as error:
        raise ArgumentError(f"scheduler={scheduler!r} cannot be used: {error}") from error


def client_of(scheduler: Any) -> Any:
    """The `distributed.Client` that would run a graph, or None for a local scheduler."""
    owner = getattr(resolve_scheduler(scheduler), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


@contextmanager
def working_on(*paths: object) -> Iterator[None]:
    """If any path is remote, graphs that we run on threads get more of them, since they will mostly wait."""
    token = _waits.set(_waits.get() or any(map(is_url, paths)))
    try:
        yield
    finally:
        _waits.reset(token)


def local_threads() -> int:
    """The threads or processes of a local scheduler that has no pool of the user's."""
    default = max(_LEAST_REMOTE_THREADS, dask.system.CPU_COUNT) if _waits.get() else dask.system.CPU_COUNT
    return int(dask.config.get("num_workers", None) or default)


def run(lazy: Any, label: str, *, progress: bool | None = None, scheduler: Any = None) -> Any:
    """Compute a collection.

    When this raises, a cluster starts no further task of it, though those under way run to their end.
    On a local scheduler none is still running.
    """
    get, client = resolve_scheduler(scheduler), client_of(scheduler)
    show = _is_interactive() if progress is None else progress
    if client is not None and show:
        import distributed

        future = client.compute(lazy)
        try:
            with redirect_stdout(sys.stderr):
                distributed.progress(future, notebook=False, scheduler=client.scheduler.address)
                print()
            return future.result()
        finally:
            future.release()  # A traceback would keep the future, and so the job, alive.
    options = {}
    with ExitStack() as stack:
        if show:
            from tqdm import tqdm
            from tqdm.dask import TqdmCallback

            stack.enter_context(TqdmCallback(desc=label, unit="task", tqdm_class=tqdm))
        if get is dask.threaded.get and dask.config.get("pool", None) is None:
            # Dask's shared pool would let the siblings of a failed task go on writing.
            options["pool"] = stack.enter_context(ThreadPoolExecutor(local_threads(), "h5dist"))
        return dask.compute(lazy, scheduler=get if client is None else client, **options)[0]


def _worker_client() -> Any:
    """The client of the worker that runs this task, or None on a local scheduler."""
    import distributed

    try:
        distributed.get_worker()
    except ValueError:
        return None
    return distributed.get_client()


def has_run(name: str) -> bool:
    """Whether `run_once` has finished the step of this name on the cluster that runs this task."""
    client = _worker_client()
    return client is not None and bool(client.get_metadata([_DONE, name], False))


def run_once(name: str, step: Callable[[], object]) -> None:
    """Do a step of a task, unless an earlier run of that task has finished it.

    Only a cluster runs a task again, so its scheduler keeps the record, and no file has to outlive the job.
    """
    if has_run(name):
        return
    step()
    if (client := _worker_client()) is not None:
        client.set_metadata([_DONE, name], True)


def literal(value: Any) -> Any:
    """A task's argument that Dask must not look into."""
    return DataNode(None, value)


def task_per_item(name: str, func: Callable[..., Any], items: Sequence[Any], *args: Any) -> list[Task]:
    """Tasks that call `func(item, *args)`."""
    prefix = f"h5dist-{name}-{new_id()}"
    return [Task((prefix, number), func, literal(item), *args) for number, item in enumerate(items)]


def run_then(
    label: str,
    finish: Callable[[list[Any]], Any],
    keys: Sequence[Any],
    *,
    tasks: Sequence[Task] = (),
    arrays: Sequence[Any] = (),
    compute: bool,
    progress: bool | None,
    scheduler: Any,
) -> Any:
    """Compute `keys`, which belong to `tasks` or to blocks of `arrays`, and return `finish(results)`.

    The caller runs `finish`, so that no task can commit a job after Ctrl-C. Only with ``compute=False``,
    where no caller waits, does a last task run it; that task is returned, as a `Delayed`.
    """
    last = Task(f"finish-h5dist-{label}-{new_id()}", list if compute else finish, List(*map(TaskRef, keys)))
    lazy = lazy_result(last.key, {task.key: task for task in (*tasks, last)}, arrays)
    return finish(run(lazy, label, progress=progress, scheduler=scheduler)) if compute else lazy


def run_each(
    func: Callable[[Any], _T], items: Sequence[Any], label: str, *, progress: bool | None, scheduler: Any
) -> list[_T]:
    """`func` of every item, one task each."""
    tasks = task_per_item(label, func, items)
    keys = [task.key for task in tasks]
    return list(
        run_then(label, list, keys, tasks=tasks, compute=True, progress=progress, scheduler=scheduler)
    )
