"""Warnings that name the caller's line, however deep in the package they arise."""

import inspect
import warnings

_OURS = (__name__.partition(".")[0], "contextlib")  # Some of our functions have decorators of contextlib's.


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _OURS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
