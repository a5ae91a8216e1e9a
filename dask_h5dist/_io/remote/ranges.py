"""Ranges of bytes in one version of a remote file: asking for them, and keeping those that have come."""

import re
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._io.base import Span
from dask_h5dist._io.remote.retry import TransientError
from dask_h5dist._io.visit import ReplacedError
from dask_h5dist.errors import RemoteError

REQUEST_BYTES = 8 << 20  # One connection to S3 carries about that in the time of three round trips.
_READ_BYTES = 256 << 10  # The libraries allocate each read anew, and memory of this size is used again.


class ObjectVersion(NamedTuple):
    etag: str
    modified: str  # Only where the server gives no strong ETag.
    size: int


class Request(NamedTuple):
    """For `size` bytes from `start` on, or with a `start` of None the last ones. The file may have fewer."""

    start: int | None
    size: int
    pinned: ObjectVersion | None = None  # The version that it must be.
    known: ObjectVersion | None = None  # If it still is this one, no bytes are wanted.
    out: memoryview | None = None  # Where they belong, if the file is pinned.

    @property
    def range_header(self) -> str:
        return (
            f"bytes=-{self.size}"
            if self.start is None
            else f"bytes={self.start}-{self.start + self.size - 1}"
        )

    def span_in(self, size: int) -> Span:
        if self.start is None:
            return max(0, size - self.size), size
        return min(self.start, size), min(self.start + self.size, size)


class Answer(NamedTuple):
    version: ObjectVersion
    start: int = 0
    data: memoryview = memoryview(b"")


class RangeIgnoredError(RemoteError):
    """A server has sent other bytes than were asked for."""


def replaced_error(url: str) -> ReplacedError:
    return ReplacedError(f"{url} was replaced or deleted after it was opened; open it again.")


def version_in(headers: Mapping[str, str], size: int) -> ObjectVersion:
    """`headers` has its names in lower case, or ignores case."""
    etag = headers.get("etag", "")
    if etag and not etag.startswith("W/"):
        return ObjectVersion(etag, "", size)
    return ObjectVersion("", headers.get("last-modified", ""), size)


def receive(url: str, request: Request, headers: Mapping[str, str], read: Callable[[int], bytes]) -> Answer:
    """The answer of a successful GET, once its headers show it to be the bytes that were asked for."""
    given = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("content-range", ""))
    if given:
        span, size = (int(given[1]), int(given[2]) + 1), int(given[3])
    else:  # It is the whole file.
        size = int(length) if (length := headers.get("content-length", "")).isdecimal() else -1
        span = (0, size)
    version = version_in(headers, size)
    if size >= 0 and request.pinned not in (None, version):  # Not every server obeys If-Match.
        raise replaced_error(url)
    if size < 0 or span != request.span_in(size):
        raise RangeIgnoredError(
            f"The server of {url} ignores the header Range, so the file cannot be read in parts. Download "
            "it, or use a server that supports range requests."
        )
    data = np.empty(span[1] - span[0], np.uint8).data if request.out is None else request.out
    done = 0
    while done < len(data):
        if not (part := read(min(_READ_BYTES, len(data) - done))):
            raise TransientError("the answer was cut short")
        data[done : done + len(part)] = part
        done += len(part)
    return Answer(version, span[0], data)


def joined(spans: Iterable[Span], gap: int) -> list[Span]:
    """The requests that cover some spans: neighbours are joined, and long ones cut."""
    runs: list[list[int]] = []
    for start, stop in sorted(spans):
        if runs and start - runs[-1][1] <= gap:
            runs[-1][1] = max(runs[-1][1], stop)
        elif start < stop:
            runs.append([start, stop])
    return [
        (low, min(low + REQUEST_BYTES, stop))
        for start, stop in runs
        for low in range(start, stop, REQUEST_BYTES)
    ]


class Image:
    """The parts of one version of a file that have been fetched. Threads may share it."""

    def __init__(self, version: ObjectVersion) -> None:
        self.version, self.nbytes = version, 0
        self._lock = threading.Lock()
        self._starts: list[int] = []
        self._parts: list[memoryview] = []  # They do not overlap.

    def _cover(self, start: int, stop: int) -> tuple[list[tuple[int, memoryview]], list[Span]]:
        """What it has of a span, each part with its offset, and the holes."""
        found, holes = [], []
        place = max(0, bisect_right(self._starts, start) - 1)
        while start < stop and place < len(self._starts) and (first := self._starts[place]) < stop:
            if first > start:
                holes.append((start, first))
                start = first
            if part := self._parts[place][start - first : stop - first]:
                found.append((start, part))
                start += len(part)
            place += 1
        return found, [*holes, (start, stop)] if start < stop else holes

    def copy(self) -> "Image":
        other = Image(self.version)
        with self._lock:
            other._starts, other._parts, other.nbytes = self._starts[:], self._parts[:], self.nbytes
        return other

    def add(self, start: int, data: memoryview) -> None:
        with self._lock:
            for low, high in self._cover(start, start + len(data))[1]:
                place = bisect_right(self._starts, low)
                self._starts.insert(place, low)
                self._parts.insert(place, data[low - start : high - start])
                self.nbytes += high - low

    def holes(self, spans: Iterable[Span], out: Any = None, origin: int = 0) -> list[Span]:
        """What it lacks of these spans. The rest is copied into `out`, if given, whose offset is `origin`."""
        lacking = []
        for span in spans:
            with self._lock:
                found, holes = self._cover(*span)
            lacking += holes
            for start, part in () if out is None else found:
                out[start - origin : start - origin + len(part)] = part
        return lacking
