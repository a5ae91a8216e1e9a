"""Letting another task have the core while this one only waits for the disk."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MAX_WAITING = 8
_local = threading.local()


def step_aside() -> None:
    """Say that the running task has done its computing. Outside a `PacedPool` this does nothing."""
    if cores := getattr(_local, "cores", None):
        _local.cores = None
        cores.release()


class PacedPool(ThreadPoolExecutor):
    """Runs a task per core, not counting those that have stepped aside.

    Merely having more threads than cores does not do: they share the cores evenly, finish together,
    and then all wait in fsync at once.
    """

    def __init__(self, cores: int) -> None:
        super().__init__(cores + min(cores, _MAX_WAITING), "h5dist")
        self._cores = threading.Semaphore(cores)

    def _run(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._cores.acquire()
        _local.cores = self._cores
        try:
            return func(*args, **kwargs)
        finally:
            step_aside()

    def submit(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        return super().submit(self._run, func, *args, **kwargs)
