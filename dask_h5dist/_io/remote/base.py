"""What the remote back ends share: opening files, the images that a process keeps, and searching folders."""

import fnmatch
import glob
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, cast

from dask_h5dist._io import visit
from dask_h5dist._io.base import Blob, Condition, Expect, Kind, Storage, Version, Walk, Writer
from dask_h5dist._io.cache import Cache
from dask_h5dist._io.remote.blob import RemoteBlob
from dask_h5dist._io.remote.ranges import (
    REQUEST_BYTES,
    Answer,
    Image,
    ObjectVersion,
    RangeIgnoredError,
    Request,
)
from dask_h5dist._model.urls import Remote, Url, as_path
from dask_h5dist.errors import AccessError, ArgumentError, NotFoundError

_END_BYTES = 64 << 10  # At the tail, that is our index for 3,000 chunks.

_images = Cache()  # The metadata of the files that were opened last, by their URLs.


def url_of(path: str | Path) -> Url:
    return cast(Url, path)


class RemoteStorage(Storage):
    """A back end that can only read, unless a subclass says otherwise."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote

    @abstractmethod
    def _get(self, url: Url, request: Request) -> Answer:
        """Raises `FileNotFoundError` if no file is there, or `ReplacedError` if it was pinned."""

    @abstractmethod
    def _list(self, url: Url) -> dict[str, bool]:
        """The names in a folder, and whether each is a folder itself."""

    def _first_answers(self, url: Url, expect: Expect, known: Image | None) -> list[Answer]:
        size = REQUEST_BYTES if expect is Expect.ALL else _END_BYTES
        unless = None if known is None or expect is Expect.ALL else known.version

        def get(start: int | None) -> Answer | None:
            try:
                return self._get(url, Request(start, size, known=unless))
            except RangeIgnoredError:
                if start is not None:
                    raise
                return None  # Some servers count only from the start of a file.

        starts = (0, None) if expect is Expect.HDF5 and known is None else (None,)
        return list(filter(None, visit.side_by_side(get, starts))) or list(filter(None, [get(0)]))

    def _look(self, url: Url, expect: Expect) -> tuple[Image, Image]:
        """The shared image of the file as it is now, and one with data that has come along."""
        if not url.key:
            raise FileNotFoundError(f"{url} is not a file")
        known = _images.get(url)
        answers = self._first_answers(url, expect, known)
        version = answers[0].version
        shared, own = known if known and known.version == version else Image(version), Image(version)
        for answer in answers:
            if answer.version == version:
                (own if expect is Expect.ALL else shared).add(answer.start, answer.data)
        if version.etag and expect is not Expect.ALL:
            _images.put(url, shared, shared.nbytes + _END_BYTES)  # It grows while it is in use.
        return shared, own

    def _seen(self, url: Url, expect: Expect = Expect.INDEX, *, remember: bool = True) -> tuple[Image, Image]:
        return visit.answer((url, "file"), partial(self._look, url, expect), remember=remember)

    def _listing(self, url: Url) -> dict[str, bool]:
        return visit.answer((url, "folder"), partial(self._list, url))

    def open(self, path: str | Path, expect: Expect | None = None, pinned: Version | None = None) -> Blob:
        url = url_of(path)
        known = _images.get(url) if pinned is not None else None
        if known and known.version == pinned:
            images = known, Image(known.version)
        else:  # The reader says what it expects, and opens more files than a call could remember.
            images = self._seen(url, expect or Expect.INDEX, remember=expect is None)
        return RemoteBlob(url, partial(self._get, url), *images)

    def foresee(self, files: Iterable[tuple[Path, Expect]], folders: Iterable[Path] = ()) -> None:
        questions: dict[Hashable, Callable[[], object]] = {
            (path, "file"): partial(self._look, url_of(path), expect) for path, expect in files
        }
        questions |= {(path, "folder"): partial(self._list, url_of(path)) for path in folders}
        requests: dict[Hashable, Callable[[], object]] = {
            question: partial(visit.learn, question, ask)
            for question, ask in questions.items()
            if not visit.is_remembered(question)
        }
        if requests and visit.is_remembering():
            visit.put_off(requests)
            visit.side_by_side(lambda request: request(), requests.values())

    def version(self, path: str | Path) -> Version | None:
        try:
            return self._seen(url_of(path))[0].version
        except NotFoundError:  # Of the bucket.
            raise
        except FileNotFoundError:
            return None

    def shows_changes(self, path: str | Path) -> bool:
        version = self.version(path)
        return not isinstance(version, ObjectVersion) or bool(version.etag)

    def lasting_version(self, path: str | Path) -> Version | None:
        return self.version(path)

    def _listed_kind(self, url: Url) -> Kind | None:
        """What a listing that the call has already made says of a name."""
        if not url.key or not visit.is_remembered((url.parent, "folder")):
            return None
        with suppress(OSError):
            return {None: Kind.ABSENT, True: Kind.FOLDER, False: Kind.FILE}[
                self._listing(url.parent).get(url.name)
            ]
        return None

    def is_file(self, path: str | Path) -> bool:
        url = url_of(path)
        if not visit.is_remembered((url, "file")) and (kind := self._listed_kind(url)):
            return kind is Kind.FILE
        return self.version(url) is not None

    def _has_members(self, url: Url) -> bool:
        return bool(self._list(url))

    def is_folder(self, path: str | Path) -> bool:
        url = url_of(path)
        if kind := self._listed_kind(url):
            return kind is Kind.FOLDER
        if not url.key:
            return True
        if visit.is_remembered((url, "folder")):
            return bool(self._listing(url))
        if visit.is_remembered((url, "file")) and self.is_readable(url):
            return False
        return visit.answer((url, "members"), partial(self._has_members, url))

    def kind(self, path: str | Path) -> Kind:
        return Kind.FILE if self.is_file(path) else Kind.FOLDER if self.is_folder(path) else Kind.ABSENT

    def is_readable(self, path: str | Path) -> bool:
        with suppress(AccessError):
            return self.version(path) is not None
        return False

    def list(self, folder: str | Path) -> list[str]:
        return list(self._listing(url_of(folder)))

    def real_path(self, path: str | Path) -> Path:
        return as_path(url_of(path).at(url_of(path).key))

    def _matches(self, folder: Url, parts: Sequence[str]) -> Iterator[Url]:
        part, *rest = parts
        if rest and not glob.has_magic(part):
            yield from self._matches(folder / part, rest)
            return
        listing = self._listing(folder)
        names = [name for name in listing if part.startswith(".") or not name.startswith(".")]
        if part == "**":
            yield from self._matches(folder, rest or ["*"])
            for name in filter(listing.get, names):
                yield from self._matches(folder / name, parts)
            return
        for name in (name for name in names if fnmatch.fnmatchcase(name, part)):
            if not rest:
                yield folder / name
            elif listing[name]:
                yield from self._matches(folder / name, rest)

    def glob(self, pattern: str) -> Sequence[str]:
        url = url_of(pattern)
        with visit.remembering():
            return list(self._matches(url.at(""), url.key.split("/")))

    def walk(self, folder: str) -> Walk:
        if listing := self._listing(url := url_of(folder)):
            folders = [name for name in listing if listing[name]]
            yield url, folders, [name for name in listing if not listing[name]]
            for name in folders:
                yield from self.walk(url / name)

    def modified(self, path: str | Path) -> float:
        """Unknown, and so the start of the epoch."""
        return 0.0

    def _refuse_write(self, path: str | Path) -> NoReturn:
        raise ArgumentError(f"{path} can only be read; write to a local path or to s3://.")

    def put(self, path: Path, only_if: Condition | None = None) -> AbstractContextManager[Writer]:
        self._refuse_write(path)

    def create(self, path: Path, only_if: Condition | None = None) -> AbstractContextManager[Writer]:
        self._refuse_write(path)

    def delete(self, path: str | Path) -> None:
        self._refuse_write(path)

    def make_folder(self, folder: Path) -> None:
        self._refuse_write(folder)

    def make_workspace(self, path: Path) -> None:
        self._refuse_write(path)

    def remove_workspace(self, path: Path) -> None:
        """None can have been made."""

    def sync_names(self, folder: Path) -> None:
        """A name is durable once its file is there."""

    def mark_changed(self, path: Path) -> None:
        """An object's time changes only with its bytes."""
