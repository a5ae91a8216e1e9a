"""What one call remembers of remote files, and how it puts off the requests that it must not wait for now.

A question to a server costs a round trip, so a call that only reads asks each one once. A call that commits
needs today's answer, and so remembers nothing, or only until it writes.
"""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from dask_h5dist.errors import StaleError

_Item = TypeVar("_Item")
_T = TypeVar("_T")

MAX_REQUESTS = 64  # At one time, for one read.
_RESTARTS = 5
_MAX_PASSES = 200  # Each repeats the work of those before, so beyond this waiting is the lesser evil.


class ReplacedError(StaleError):
    """A remote file was replaced or deleted between two requests for it."""


class Deferred(BaseException):
    """Ends a pass that needs bytes which are not here yet. No handler of errors must take it for one."""


@dataclass(slots=True)
class Pass:
    """One run of a function that must not wait for the network while it is busy."""

    number: int
    requests: dict[Hashable, Callable[[], object]] = field(default_factory=dict)  # To make before the next.
    has_missed: bool = False


_answers: ContextVar[dict[Hashable, Any] | None] = ContextVar("h5dist_answers", default=None)
_pass: ContextVar[Pass | None] = ContextVar("h5dist_pass", default=None)


_lock_tests: list[Callable[[], bool]] = []


def beware_of_lock(is_held: Callable[[], bool]) -> None:
    """Name a lock that any thread may need. Its holder is busy: it starts no thread, and avoids waiting."""
    _lock_tests.append(is_held)


def _is_busy() -> bool:
    return any(is_held() for is_held in _lock_tests)


@contextmanager
def _with_answers(answers: dict[Hashable, Any] | None) -> Iterator[None]:
    token = _answers.set(answers)
    try:
        yield
    finally:
        _answers.reset(token)


@contextmanager
def remembering() -> Iterator[None]:
    """Within the block, or the function that this decorates, a remote file stays as it was first seen."""
    known = _answers.get()
    with _with_answers({} if known is None else known):
        yield


@contextmanager
def afresh(*kept: Hashable) -> Iterator[None]:
    """As `remembering`, but of what has been seen before the block, only these answers count."""
    known = _answers.get() or {}
    with _with_answers({question: known[question] for question in kept if question in known}):
        yield


@contextmanager
def not_remembering() -> Iterator[None]:
    with _with_answers(None):
        yield


def forget() -> None:
    if known := _answers.get():
        known.clear()


def is_remembering() -> bool:
    return _answers.get() is not None


def is_remembered(question: Hashable) -> bool:
    return question in (_answers.get() or ())


def answer(question: Hashable, ask: Callable[[], _T], *, remember: bool = True) -> _T:
    """`ask()`, or what it gave or raised earlier in this call."""
    known = _answers.get()
    found: Any = None if known is None else known.get(question)
    if found is None:
        put_off({question: lambda: learn(question, ask)})
        if known is None or not remember:
            return ask()
        found = learn(question, ask)
    if isinstance(found, Exception):
        raise found
    return found[0]  # type: ignore[no-any-return]


def learn(question: Hashable, ask: Callable[[], object]) -> object:
    """Remember an answer. An error is raised only to whoever asks the question later."""
    try:
        found: object = (ask(),)
    except OSError as error:
        found = error
    if (known := _answers.get()) is not None:
        known[question] = found
    return found


def busy_pass() -> Pass | None:
    """The pass that this thread is in, if it must not wait just now."""
    current = _pass.get()
    return current if current is not None and _is_busy() else None


def put_off(requests: dict[Hashable, Callable[[], object]]) -> None:
    """If this thread must not wait now, end its pass, and have these requests made before the next."""
    if current := busy_pass():
        current.requests |= requests
        current.has_missed = True
        raise Deferred


def end_pass_if_missed() -> None:
    """HDF5 turns some failures to read into "absent", so nothing counts that a pass finds after a miss."""
    if (current := _pass.get()) is not None and current.has_missed:
        raise Deferred


def in_passes(func: Callable[[], _T]) -> _T:
    """Run a function again and again, making the requests that it has put off, until it needs no more."""
    for number in range(_MAX_PASSES):
        token = _pass.set(current := Pass(number))
        try:
            result = func()
            end_pass_if_missed()
            return result
        except Deferred:
            pass
        finally:
            _pass.reset(token)
        side_by_side(lambda request: request(), current.requests.values())
    return func()


def until_unchanged(func: Callable[[], _T], tries: int = _RESTARTS) -> _T:
    """Run a function again if a file that it was reading has been replaced."""
    for _ in range(tries):
        try:
            return func()
        except ReplacedError:
            forget()
    return func()


def sharing_answers(func: Callable[..., _T]) -> Callable[..., _T]:
    """`func`, for another thread that works for the same call."""
    known = _answers.get()

    def call(*args: Any) -> _T:
        with _with_answers(known):
            return func(*args)

    return call


def side_by_side(func: Callable[[_Item], _T], items: Iterable[_Item], most: int = MAX_REQUESTS) -> list[_T]:
    """`func` of every item, for calls that mostly wait.

    The threads are its own. A forked child would lack those of a pool, and nested calls could use them up.
    """
    todo = list(enumerate(items))[::-1]
    results: list[Any] = [None] * len(todo)
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                place, item = todo.pop()
            except IndexError:
                return
            try:
                results[place] = func(item)
            except BaseException as error:
                errors.append(error)

    count = 0 if _is_busy() else min(most, len(todo)) - 1
    threads = [threading.Thread(target=sharing_answers(work), name="h5dist-request") for _ in range(count)]
    for thread in threads:
        thread.start()
    try:
        work()
        for thread in threads:
            thread.join()
    finally:
        todo.clear()  # After Ctrl-C.
    if errors:
        raise errors[0]
    return results
