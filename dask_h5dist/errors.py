"""The errors of this package. Each is an `H5DistError` and also the fitting built-in."""

__all__ = [
    "AccessError",
    "ArgumentError",
    "ConflictError",
    "DamagedError",
    "ExistsError",
    "FlagError",
    "FormatError",
    "H5DistError",
    "NotFoundError",
    "PeerTimeoutError",
    "RemoteError",
    "SelectionError",
    "StaleError",
    "UnknownNameError",
    "UnsupportedError",
    "UnwrittenError",
    "WriteError",
]


class H5DistError(Exception):
    """Base class of every error this package raises.

    Examples
    --------
    >>> try:
    ...     h5d.load("nowhere")
    ... except h5d.H5DistError as error:
    ...     print(type(error).__name__)
    NotFoundError
    """


class DamagedError(H5DistError, OSError):
    """A file is missing, cut, swapped or corrupt. No option turns this into fill values."""


class UnwrittenError(H5DistError, ValueError):
    """Rows were asked for that nobody has written yet."""


class StaleError(DamagedError):
    """The version of a store that an array was opened on has been freed. Open the store again."""


class FlagError(H5DistError, ValueError):
    """A row has another flag than the one required."""


class ArgumentError(H5DistError, ValueError):
    """An argument has a value that cannot be used."""


class UnsupportedError(H5DistError, TypeError, ValueError):
    """A type or value cannot be stored or converted without changing it."""


class SelectionError(H5DistError, IndexError, ValueError):
    """An index is out of range, or of a kind that is not supported."""


class UnknownNameError(H5DistError, KeyError, ValueError):
    """No variable, dataset or label has the name asked for."""

    # KeyError would show the message as a quoted repr.
    __str__ = Exception.__str__


class NotFoundError(H5DistError, FileNotFoundError):
    """Nothing that can be opened is at the path."""


class ExistsError(H5DistError, FileExistsError):
    """Writing would replace something that the caller did not ask to replace."""


class FormatError(H5DistError, OSError, ValueError):
    """A file is not HDF5, is of a newer format, or needs a filter that is not installed."""


class ConflictError(H5DistError, RuntimeError):
    """Another writer changed the same thing first. Nothing of the losing write was kept."""


class PeerTimeoutError(H5DistError, TimeoutError):
    """A process that shares a job has stopped, or has never started."""


class WriteError(H5DistError, OSError):
    """The file system refused a write, for example because the disk is full."""


class RemoteError(H5DistError, OSError):
    """A server cannot be reached, or does not do what is asked. It says nothing about the files."""


class AccessError(RemoteError, PermissionError):
    """A server refuses access, or there are no credentials for it."""
