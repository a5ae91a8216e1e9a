"""What a storage back end must provide. `tests/storage/contract.py` has the tests that each must pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

from dask_h5dist.errors import H5DistError, WriteError

# It differs once a file has been replaced or rewritten, and is the same from every machine. Only compare it.
Version: TypeAlias = Hashable
Condition: TypeAlias = Callable[[], bool]
# For each folder: its path, and the names of its subfolders and of its files.
Walk: TypeAlias = Iterator[tuple[str, list[str], list[str]]]


class Kind(Enum):
    ABSENT = auto()
    FILE = auto()
    FOLDER = auto()
    BROKEN_LINK = auto()
    OTHER = auto()  # A pipe, a socket or a device.


class LocalId(NamedTuple):
    """Which file on a mounted file system this is, whatever its name. Only `inode` is the same elsewhere."""

    device: int
    inode: int


class Blob(ABC):
    """One version of a file, open for reading. Threads may share it, and it outlives the file's name."""

    size: int
    version: Version
    local_id: LocalId | None = None  # It tells whether this process has the same file open in h5py.

    @property
    @abstractmethod
    def cache_key(self) -> Hashable | None:
        """A key for what has been parsed from these bytes; None while a change might go unnoticed."""

    @abstractmethod
    def read_into(self, out: Any, offset: int) -> None:
        """Fill a buffer of bytes from `offset` on. Raises `OSError` if the file ends first."""

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes, or by default all that follow `offset`."""
        left = max(0, self.size - offset)
        data = bytearray(left if size is None else min(size, left))
        self.read_into(data, offset)
        return bytes(data)

    @abstractmethod
    def stream(self) -> BinaryIO:
        """A file object, for HDF5. Closing it leaves the blob open. Only one may be in use at a time."""

    @abstractmethod
    def duplicate(self) -> Self:
        """The same version, to be closed on its own."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Writer(ABC):
    """A file that is being written, in any order. Bytes that are never written read as zeros."""

    name: Path  # The path to show in error messages.
    path: Path  # Its temporary path. Scratch files that belong to it go beside that.

    @property
    def local_id(self) -> LocalId | None:
        return None

    @abstractmethod
    def write(self, parts: Sequence[Any], offset: int, *, final: bool = False) -> None:
        """Write buffers of bytes end to end. With `final`, the back end may flush them at once."""

    @abstractmethod
    def read_into(self, out: Any, offset: int) -> int:
        """Read back what has been written; return the number of bytes."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def truncate(self, size: int) -> None: ...


class Storage(ABC):
    """Files by their absolute paths. A `Path` is only a name here: nobody calls its methods for I/O."""

    @abstractmethod
    def open(self, path: str | Path) -> Blob:
        """Raises `FileNotFoundError` if no file is there."""

    @abstractmethod
    def version(self, path: str | Path) -> Version | None:
        """None if no file is there."""

    @abstractmethod
    def kind(self, path: str | Path) -> Kind: ...

    @abstractmethod
    def put(self, path: Path, only_if: Condition | None = None) -> AbstractContextManager[Writer]:
        """Write a file that appears whole and durably when the block ends, or not at all.

        With `only_if` this is a compare-and-swap: it raises `ConflictError` unless the condition holds, and
        no other conditional put has replaced the file since the condition was checked.
        """

    @abstractmethod
    def create(self, path: Path, only_if: Condition | None = None) -> AbstractContextManager[Writer]:
        """As `put`, but it raises `FileExistsError` rather than replace a file. It is the cheaper of the two.

        The condition is checked just before the file appears. Its name is durable after `sync_names`.
        """

    @abstractmethod
    def sync_names(self, folder: Path) -> None:
        """Make the names of the files that have been created in a folder durable."""

    @abstractmethod
    def delete(self, path: str | Path) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def list(self, folder: str | Path) -> list[str]:
        """The names in a folder, in no order; none if it is absent."""

    @abstractmethod
    def real_path(self, path: str | Path) -> Path:
        """The one absolute path of a file or folder, without links or "..". It need not exist."""

    @abstractmethod
    def glob(self, pattern: str) -> Sequence[str]:
        """The paths that match, in no order. `**` spans folders, and no wildcard matches a leading dot."""

    @abstractmethod
    def walk(self, folder: str) -> Walk:
        """A folder and those below, parents first. It enters no link, nor a subfolder taken off its list."""

    @abstractmethod
    def is_readable(self, path: str | Path) -> bool:
        """Whether a file is there and we are allowed to read it."""

    @abstractmethod
    def lasting_version(self, path: str | Path) -> Version | None:
        """Like `version`, but it also changes with a file whose modification time is put back.

        Jobs on disk hold digests of it, so a back end must give the same value in every release.
        """


@contextmanager
def as_write_error(path: Path) -> Iterator[None]:
    """Name the file in whatever error the back end gives."""
    try:
        yield
    except H5DistError:
        raise
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}. Remove the cause and run the call again."
        raise (WriteError(error.errno, message) if error.errno else WriteError(message)) from error
