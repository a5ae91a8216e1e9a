"""Running a graph on whichever scheduler is in force, with a progress bar."""

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stdout
from typing import Any, TypeVar

import dask
import dask.system
import dask.threaded
from dask.base import get_scheduler
from dask.task_spec import DataNode, List, Task, TaskRef

from dask_h5dist._format.manifest import new_id
from dask_h5dist._graphs.blocks import lazy_result
from dask_h5dist._storage.pacing import PacedPool
from dask_h5dist.errors import ArgumentError

_T = TypeVar("_T")


def _is_watched() -> bool:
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


def run(lazy: Any, label: str, *, progress: bool | None = None, scheduler: Any = None) -> Any:
    """Compute a collection. With threads, no task is still running when this returns or raises."""
    get, client = resolve_scheduler(scheduler), client_of(scheduler)
    show = _is_watched() if progress is None else progress
    if client is not None and show:
        import distributed

        future = client.compute(lazy)
        with redirect_stdout(sys.stderr):
            distributed.progress(future, notebook=False, scheduler=client.scheduler.address)
            print()
        return future.result()
    options = {}
    with ExitStack() as stack:
        if show:
            from tqdm import tqdm
            from tqdm.dask import TqdmCallback

            stack.enter_context(TqdmCallback(desc=label, unit="task", tqdm_class=tqdm))
        if get is dask.threaded.get and dask.config.get("pool", None) is None:
            # Dask's shared pool would let the siblings of a failed task go on writing.
            threads = dask.config.get("num_workers", None)
            pool = ThreadPoolExecutor(threads, "h5dist") if threads else PacedPool(dask.system.CPU_COUNT)
            options["pool"] = stack.enter_context(pool)
        return dask.compute(lazy, scheduler=get if client is None else client, **options)[0]


def literal(value: Any) -> Any:
    """A task's argument that Dask must not look into."""
    return DataNode(None, value)


def run_each(
    func: Callable[[Any], _T], items: Sequence[Any], label: str, *, progress: bool | None, scheduler: Any
) -> list[_T]:
    """`func` of every item, one task each."""
    name = f"h5dist-{label}-{new_id()}"
    tasks = {(name, n): Task((name, n), func, literal(item)) for n, item in enumerate(items)}
    result = f"gather-{name}"
    gather = Task(result, list, List(*map(TaskRef, tasks)))
    results: list[_T] = run(
        lazy_result(result, {**tasks, result: gather}), label, progress=progress, scheduler=scheduler
    )
    return results
