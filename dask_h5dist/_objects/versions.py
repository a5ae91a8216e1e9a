"""Which recorded versions can be read by the code that is installed."""

import re
from collections.abc import Mapping

# The version of the object format, and its key among the versions that each node records.
FORMAT = 1
FORMAT_KEY = "h5dist_format"

_RELEASE = re.compile(r"v?(\d{1,9})(?:\.(\d{1,9}))?(?:[.+\-a-z].*)?")


class VersionWarning(UserWarning):
    """A value of an incompatible version was loaded because `strict=False` was given.

    Examples
    --------
    >>> import warnings
    >>> from dask_h5dist import objects
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", objects.VersionWarning)
    """


def _series(version: object) -> tuple[int, ...] | None:
    """The part of a version that marks breaking changes: the major number, and for 0.x the minor one."""
    match = _RELEASE.fullmatch(str(version))
    if match is None:
        return None
    major, minor = int(match[1]), int(match[2] or 0)
    return (major,) if major else (0, minor)


def same_series(stored: Mapping[str, object], current: Mapping[str, object]) -> bool:
    """Whether every entry that both sides know is of one release series or, if it is no version, equal."""
    return all(
        (_series(stored[name]) or stored[name]) == (_series(current[name]) or current[name])
        for name in stored.keys() & current.keys()
    )


def not_newer(stored: Mapping[str, object], current: Mapping[str, object]) -> bool:
    """Whether no library was of a later release series than the installed one."""
    return all(
        (_series(stored[name]) or ()) <= (_series(current[name]) or ())
        for name in stored.keys() & current.keys()
    )
