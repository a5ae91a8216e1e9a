"""What a storage back end must provide. `tests/storage/contract.py` has the tests that each must pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

from dask_h5dist.errors import ConflictError, H5DistError, WriteError

# It differs once a file has been replaced or rewritten, and is the same from every machine. Only compare it.
Version: TypeAlias = Hashable
Condition: TypeAlias = Callable[[], bool]
Span: TypeAlias = tuple[int, int]  # The start and stop of some bytes.
# For each folder: its path, and the names of its subfolders and of its files.
Walk: TypeAlias = Iterator[tuple[str, list[str], list[str]]]


class Kind(Enum):
    ABSENT = auto()
    FILE = auto()
    FOLDER = auto()
    BROKEN_LINK = auto()
    OTHER = auto()  # A pipe, a socket or a device.


class Expect(Enum):
    """What will be read of a file. A remote back end fetches that with the request that opens it."""

    INDEX = auto()  # Its last bytes.
    HDF5 = auto()  # Its first bytes too.
    ALL = auto()


class Upload(NamedTuple):
    """A file that any process may upload parts of, and that appears when they are put together."""

    path: Path
    id: str
    mark: str = ""


class LocalId(NamedTuple):
    """Which file on a mounted file system this is, whatever its name. Only `inode` is the same elsewhere."""

    device: int
    inode: int


class Blob(ABC):
    """One version of a file, open for reading. Threads may share it, and it outlives the file's name."""

    size: int
    version: Version
    local_id: LocalId | None = None  # It tells whether this process has the same file open in h5py.
    is_remote = False  # Whether each read costs a round trip.
    # What is best read at once. Of a local file, that stays in the processor's cache.
    request_bytes = 1 << 20

    @property
    def descriptor(self) -> int | None:
        """The file's, if the system can read it directly."""
        return None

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

    def fetch(self, spans: Iterable[Span], *, is_data: bool = False) -> None:  # noqa: B027
        """Have these bytes at hand, since they will be read. Those that are not data are kept for longer."""

    def lacks(self, spans: Iterable[Span]) -> bool:
        """Whether reading these bytes would wait for a network."""
        return False

    def read_at_hand(self, out: Any, offset: int) -> list[Span]:
        """As `read_into`, but without waiting for a network. Return the spans that are left unfilled."""
        self.read_into(out, offset)
        return []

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
    def open(self, path: str | Path, expect: Expect | None = None, pinned: Version | None = None) -> Blob:
        """Raises `FileNotFoundError` if no file is there.

        A back end that has opened the `pinned` version before may give that without asking again.
        """

    def foresee(self, files: Iterable[tuple[Path, Expect]], folders: Iterable[Path] = ()) -> None:  # noqa: B027
        """Ask side by side about files and folders that a call which remembers is going to look at."""

    @abstractmethod
    def version(self, path: str | Path) -> Version | None:
        """None if no file is there."""

    @abstractmethod
    def kind(self, path: str | Path) -> Kind: ...

    def shows_changes(self, path: str | Path) -> bool:
        """Whether a file's version is sure to change with it."""
        return True

    def is_file(self, path: str | Path) -> bool:
        return self.kind(path) is Kind.FILE

    def is_folder(self, path: str | Path) -> bool:
        return self.kind(path) is Kind.FOLDER

    @abstractmethod
    def modified(self, path: str | Path) -> float:
        """When a file was last written or marked as changed, in seconds since the epoch."""

    @abstractmethod
    def mark_changed(self, path: Path) -> None:
        """Give a file a new version, if that is possible without writing it. It never fails."""

    @abstractmethod
    def make_folder(self, folder: Path) -> None:
        """Make ready to write files there, or raise."""

    @abstractmethod
    def make_workspace(self, path: Path) -> None:
        """Make a place for temporary files. It `exists`, and its folder lists it, until it is removed."""

    def in_workspace(self, path: Path, name: str) -> Path:
        return path / name

    @abstractmethod
    def remove_workspace(self, path: Path) -> None:
        """Remove a workspace with its files, or a temporary file, as far as we can."""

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

    # The rest is for a back end that cannot write in place. `_io/uploads.py` has the limits on parts.

    def begin_upload(self, path: Path) -> Upload:
        raise NotImplementedError

    def upload_part(self, upload: Upload, number: int, data: bytes) -> str:
        """Return the part's tag. The parts will lie in the order of their numbers, which may have gaps."""
        raise NotImplementedError

    def copy_part(self, upload: Upload, number: int, source: str, version: Version, span: Span) -> str | None:
        """As `upload_part`, but the server takes the bytes from another file. None if it cannot."""
        return None

    def complete_upload(self, upload: Upload, parts: dict[int, str], only_if: Condition | None) -> None:
        """Make the file appear, as `put` does."""
        raise NotImplementedError

    def abort_upload(self, upload: Upload) -> None:
        raise NotImplementedError

    def uploads(self, folder: Path) -> Sequence[Upload]:
        """Those of a folder's files that have been begun, and neither completed nor aborted."""
        return []


def lost_race_error(path: str | Path) -> ConflictError:
    return ConflictError(
        f"Another writer changed {path} or its store first; this write was not kept. "
        "Open the store again and repeat it."
    )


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
