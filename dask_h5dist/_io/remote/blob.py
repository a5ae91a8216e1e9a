"""One version of a remote file, open for reading."""

import copy
import io
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, BinaryIO, Self, cast

from dask_h5dist._io.base import Blob, Span
from dask_h5dist._io.remote.ranges import REQUEST_BYTES, Answer, Image, Request, joined
from dask_h5dist._io.visit import busy_pass, put_off, side_by_side

_GAP = 16 << 10
_LEAST_READ = 16 << 10
_SHARED_BYTES = 1 << 20  # What is fetched in longer runs is data, which only this blob keeps.
_OWN_BYTES = 64 << 20


class RemoteBlob(Blob):
    """Every request is pinned to its version. `shared` has the metadata that the process has fetched."""

    is_remote = True
    request_bytes = REQUEST_BYTES

    def __init__(self, name: Hashable, get: Callable[[Request], Answer], shared: Image, own: Image) -> None:
        self._name, self._get, self._shared, self._own = name, get, shared, own
        self._version = self.version = shared.version
        self.size = shared.version.size

    @property
    def cache_key(self) -> Hashable | None:
        return (self._name, self._version) if self._version.etag else None

    def read_at_hand(self, out: Any, offset: int) -> list[Span]:
        view = memoryview(out).cast("B")
        if offset + len(view) > self.size:
            raise OSError(f"it ends at byte {self.size}, within the data")
        return self._shared.holes(self._own.holes([(offset, offset + len(view))], view, offset), view, offset)

    def read_into(self, out: Any, offset: int) -> None:
        if not len(view := memoryview(out)) or not (holes := self.read_at_hand(view, offset)):
            return
        view = view.cast("B")
        put_off({object(): partial(self.fetch, holes)})

        def read(span: Span) -> None:
            part = view[span[0] - offset : span[1] - offset]
            self._get(Request(span[0], len(part), self._version, out=part))

        side_by_side(read, joined([(holes[0][0], holes[-1][1])], 0))

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        if size is not None and size < _LEAST_READ and self.lacks([(offset, offset + size)]):
            self.fetch([(offset, offset + _LEAST_READ)])  # One small read is followed by another.
        return super().read(offset, size)

    def _holes(self, spans: Iterable[Span]) -> list[Span]:
        return self._shared.holes(self._own.holes((start, min(stop, self.size)) for start, stop in spans))

    def lacks(self, spans: Iterable[Span]) -> bool:
        return bool(self._holes(spans))

    def fetch(self, spans: Iterable[Span], *, is_data: bool = False) -> None:
        spans = list(spans)
        if busy_pass() and self.lacks(spans):
            put_off({object(): partial(self.fetch, spans, is_data=is_data)})
        if is_data and self._own.nbytes > _OWN_BYTES and self.lacks(spans):
            self._own = Image(self._version)

        def fetch(span: Span) -> None:
            image = self._own if is_data or span[1] - span[0] > _SHARED_BYTES else self._shared
            image.add(span[0], self._get(Request(span[0], span[1] - span[0], self._version)).data)

        side_by_side(fetch, joined(self._holes(spans), _GAP))

    def stream(self) -> BinaryIO:
        return cast(BinaryIO, BlobStream(self))

    def duplicate(self) -> Self:
        """What it fetches goes with it, and is not kept for as long as this blob is."""
        other = copy.copy(self)
        other._own = self._own.copy()
        return other

    def close(self) -> None:
        """It holds no connection."""


class BlobStream(io.RawIOBase):
    """A blob as a file object."""

    def __init__(self, blob: Blob) -> None:
        self._blob, self._position = blob, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._blob.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")[: max(0, self._blob.size - self._position)]
        if view:
            self._fill(view, self._position)
        self._position += len(view)
        return len(view)

    def _fill(self, out: memoryview, offset: int) -> None:
        self._blob.read_into(out, offset)
