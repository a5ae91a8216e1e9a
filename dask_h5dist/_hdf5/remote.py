"""Letting HDF5 read a remote file without waiting for the network under h5py's lock.

HDF5 is given only the bytes that are at hand. A miss ends the function that is reading, the misses are
fetched outside the lock, and the function is run again.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, ParamSpec, TypeVar

import h5py

from dask_h5dist._hdf5.handles import H5PY_ERRORS, holds_h5py_lock
from dask_h5dist._hdf5.lookahead import Guess, guesses_from, is_index_node
from dask_h5dist._io import visit
from dask_h5dist._io.base import Blob, Span
from dask_h5dist._io.remote.blob import BlobStream
from dask_h5dist.errors import FormatError

_P = ParamSpec("_P")
_T = TypeVar("_T")

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_BEHIND = 4096
_LEAST_AHEAD, _MOST_AHEAD = 16 << 10, 8 << 20
_MAX_GUESS_BYTES = 64 << 20
_COORDINATE_BYTES = 1 << 20

visit.beware_of_lock(holds_h5py_lock)


def fetching(func: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function that opens files in HDF5. It may be run again, so it must change nothing.

    Without it a remote file is still read right, but one range at a time, while other threads wait.
    """

    @functools.wraps(func)
    def run(*args: _P.args, **options: _P.kwargs) -> _T:
        if holds_h5py_lock():  # Then it is up to the caller that took it.
            result = func(*args, **options)
            visit.end_pass_if_missed()
            return result
        with visit.remembering():
            return visit.until_unchanged(lambda: visit.in_passes(lambda: func(*args, **options)))

    return run


@contextmanager
def despite_misses() -> Iterator[None]:
    """For one of many independent steps, so that the misses of all share a round trip."""
    try:
        yield
    except visit.Deferred:
        pass
    except Exception:
        current = visit.busy_pass()
        if current is None or not current.has_missed:
            raise


class SparseStream(BlobStream):
    """A remote file as HDF5 sees it."""

    def __init__(self, blob: Blob) -> None:
        super().__init__(blob)
        self._base = 0  # Addresses count from the end of a user block.
        self._nodes: dict[int, bytes] = {}
        self._missed: list[Span] = []
        self._wanted: dict[bool, list[Span]] = {False: [], True: []}  # By whether they are data.
        self._ahead = _LEAST_AHEAD

    def _fill(self, out: memoryview, offset: int) -> None:
        if self._blob.read_at_hand(out, offset):
            self._missed.append((offset, offset + len(out)))
            self._fetch_now_or_later()
            self._blob.read_into(out, offset)
        if out[:8] == _SIGNATURE:
            self._base = offset
        elif is_index_node(bytes(out[:4])):
            self._nodes[offset] = bytes(out)

    def want(self, spans: Iterable[Span], *, is_data: bool = False) -> None:
        """Have these bytes fetched, which may end the pass."""
        if self._blob.lacks(spans := list(spans)):
            self._wanted[is_data] += spans
            self._fetch_now_or_later()

    def _fetch_now_or_later(self) -> None:
        if current := visit.busy_pass():
            # Where guessing does not help, ever longer reads keep the passes few.
            self._ahead = min(_LEAST_AHEAD << min(max(0, current.number - 3), 16), _MOST_AHEAD)
        visit.put_off({self: self._fetch})
        self._fetch()

    def _possible(self, guesses: Iterable[Guess]) -> list[Guess]:
        placed = (guess._replace(address=guess.address + self._base) for guess in guesses)
        return [g for g in placed if 0 < g.size <= _MAX_GUESS_BYTES and g.address < self._blob.size]

    def _fetch(self) -> None:
        ahead = max(_LEAST_AHEAD, self._ahead // max(1, len(self._missed)))
        spans = [(max(0, start - _BEHIND), max(stop, start + ahead)) for start, stop in self._missed]
        spans += self._wanted[False]
        guesses = self._possible(guess for node in self._nodes.values() for guess in guesses_from(node))
        self._blob.fetch(self._wanted[True], is_data=True)
        self._missed, self._nodes, self._wanted = [], {}, {False: [], True: []}
        seen: set[int] = set()
        while spans or guesses:  # A level of the index at a time.
            self._blob.fetch([*spans, *((guess.address, guess.address + guess.size) for guess in guesses)])
            parents = {
                guess.address: guess for guess in guesses if guess.parser and guess.address not in seen
            }
            seen.update(parents)
            nodes = ((self._blob.read(at, size), parser) for at, size, parser in parents.values())
            spans, guesses = [], self._possible(guess for node in nodes for guess in guesses_from(*node))


class RemoteFile(h5py.File):  # type: ignore[misc]
    stream: SparseStream


def is_self_contained(properties: Any) -> bool:
    """Whether a dataset with this creation property list has its values in its own file."""
    return bool(properties.get_layout() != h5py.h5d.VIRTUAL and not properties.get_external_count())


def stored_spans(
    dataset: Any, rows: range | None = None, wanted: Callable[[Any], bool] | None = None
) -> list[Span]:
    """Where a dataset, given by its low-level ID, has its bytes.

    If it is contiguous, `rows` narrows them. If it is chunked, `wanted` is asked about each chunk's origin.
    """
    if dataset.get_create_plist().get_layout() == h5py.h5d.CHUNKED:
        chunks: list[Any] = []
        dataset.chunk_iter(chunks.append)
        kept = (chunk for chunk in chunks if wanted is None or wanted(chunk.chunk_offset))
        return [(chunk.byte_offset, chunk.byte_offset + chunk.size) for chunk in kept]
    if (offset := dataset.get_offset()) is None or not (size := dataset.get_storage_size()):
        return []
    if rows is None:
        return [(offset, offset + size)]
    row_bytes = size // dataset.shape[0]
    return [(offset + rows.start * row_bytes, offset + rows.stop * row_bytes)]


def grows_with_sources(dataset: Any) -> bool:
    """Whether HDF5 opens other files just to tell the shape of a dataset, which it cannot do remotely."""
    properties = dataset.get_create_plist()
    if properties.get_layout() != h5py.h5d.VIRTUAL:
        return False
    spaces = map(properties.get_virtual_vspace, range(properties.get_virtual_count()))
    slabs = (s for s in spaces if s.get_select_type() == h5py.h5s.SEL_HYPERSLABS and s.is_regular_hyperslab())
    return any(h5py.h5s.UNLIMITED in sizes for slab in slabs for sizes in slab.get_regular_hyperslab()[2:])


def needs_disk_error(name: str, path: object, what: str) -> FormatError:
    return FormatError(
        f"{name!r} in {path} is {what}, which HDF5 can read only from a disk; download it and its sources."
    )


def refuse_growing(file: Any, node: Any) -> None:
    if isinstance(file, RemoteFile) and isinstance(node, h5py.Dataset) and grows_with_sources(node.id):
        raise needs_disk_error(node.name, file.filename, "a virtual dataset without a limit")


def _touch(file: RemoteFile, node: Any) -> None:
    for name in node.attrs:
        with despite_misses(), suppress(*H5PY_ERRORS):
            node.attrs[name]
    if isinstance(node, h5py.Dataset) and is_self_contained(node.id.get_create_plist()):
        is_small = node.ndim == 1 and math.prod(node.shape) * node.dtype.itemsize <= _COORDINATE_BYTES
        if is_small and node.is_scale:
            file.stream.want(stored_spans(node.id))


def explore(file: Any, group: Any) -> None:
    """Fetch what describes the members of a remote group and of those above it, and its coordinates."""
    while isinstance(file, RemoteFile):
        for name in (".", *group):
            node = None
            with despite_misses(), suppress(*H5PY_ERRORS):  # Whoever needs it will say what is wrong.
                if name == "." or isinstance(group.get(name, getlink=True), h5py.HardLink):
                    _touch(file, node := group[name])
            refuse_growing(file, node)
        if group.name == "/":
            visit.end_pass_if_missed()
            return
        group = group.parent
