"""Merging into a bucket. Tasks upload their chunks as parts, and the last step adds the first and last part.

The parts of an upload may be sent in any order, so no task needs to know where its chunks will lie, and the
workers share no disk.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dask_h5dist._codecs.encode import Coded
from dask_h5dist._hdf5.index import CHUNK_ENTRY, gaps_between
from dask_h5dist._io import storage
from dask_h5dist._io.base import Upload, as_write_error
from dask_h5dist._io.remote.spool import Spool
from dask_h5dist._io.uploads import MAX_PARTS, MIN_PART_BYTES, PART_BYTES, upload_in_parts
from dask_h5dist._merge.flags import PlacedRuns
from dask_h5dist._merge.job import MergeJob, conflict_with_writer, fingerprint, source_of
from dask_h5dist._merge.parts import Part
from dask_h5dist._merge.shares import reencode, split_share
from dask_h5dist._merge.skeleton import write_head
from dask_h5dist._merge.survey import checked_runs
from dask_h5dist._merge.write_block import refuse_tagged
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import is_url
from dask_h5dist._read.pieces import open_piece
from dask_h5dist._read.verify import check_piece, checked_chunks
from dask_h5dist._store.fences import fenced
from dask_h5dist.errors import ConflictError, DamagedError, ExistsError

_HEAD_NUMBERS, _TAIL_NUMBERS = range(1, 401), range(MAX_PARTS - 99, MAX_PARTS + 1)
_TASK_NUMBERS = range(_HEAD_NUMBERS.stop, _TAIL_NUMBERS.start)
_MAX_WASTE = 0.02  # Of a range that the server copies, the share that may be other bytes than chunks.


class Bundle(NamedTuple):
    """The work of one task: enough partitions to make a part, and the numbers that its parts may have."""

    parts: list[Part]
    numbers: range


class Sent(NamedTuple):
    """What a task reports. Offsets count from the start of its bytes."""

    numbers: Array  # Of its chunks, in the output.
    table: Array  # The `CHUNK_ENTRY` of each.
    size: int
    tags: dict[int, str]  # Of its parts. It has none if its bytes are too few for one.
    known: list[tuple[int, bytes]]  # What the last step must know: those too few, or what is no chunk.
    flags: list[tuple[str, PlacedRuns]] = []  # noqa: RUF012 - with their groups


def bundles_of(master: Master, parts: list[Part]) -> list[Bundle]:
    def size_of(part: Part) -> int:
        with open_piece(part.piece) as opened:
            return opened.blob.size if opened else 0

    if master.manifest.merged:
        sizes = [storage.size(master.path) // len(parts) for _ in parts]
    else:
        sizes = storage.for_each(size_of, parts, master.path)
    # A partition is left alone where it can be, since only then can the server copy it.
    least = max(MIN_PART_BYTES * 11 // 10, 3 * sum(sizes) // len(_TASK_NUMBERS))
    groups: list[list[Part]] = []
    filled = 0
    for part, size in zip(parts, sizes, strict=True):
        if not filled or size >= least:
            groups.append([])
            filled = 0
        groups[-1].append(part)
        filled = 0 if size >= least or filled + size >= max(least, PART_BYTES) else filled + max(1, size)
    step = len(_TASK_NUMBERS) // max(1, len(groups))
    return [Bundle(group, _TASK_NUMBERS[n * step : (n + 1) * step]) for n, group in enumerate(groups)]


def _copied_by_server(job: MergeJob, upload: Upload, part: Part, number: int) -> Sent | None:
    """None unless the partition has the chunks as the output needs them, close together, with their CRCs."""
    numbers, tables = [], []
    with ExitStack() as stack:
        blobs = []
        for share in part.shares:
            opened = stack.enter_context(open_piece(share.pieces[0]))
            if opened is None or opened.contents.index is None or opened.layout.crcs is None:
                return None
            copied, reencoded, own = split_share(share, opened)
            if reencoded:
                return None
            columns = [copied.offsets, copied.sizes, copied.masks, opened.layout.crcs[copied.numbers]]
            tables.append(np.rec.fromarrays(columns, CHUNK_ENTRY).view(np.ndarray))
            numbers.append(own)
            blobs.append(opened.blob)
        if len({blob.version for blob in blobs}) != 1:
            return None
        table, blob = np.concatenate(tables), blobs[0]
        start, stop = int(table["offset"].min()), int((table["offset"] + table["size"]).max())
        if stop - start < MIN_PART_BYTES or table["size"].sum() < (1 - _MAX_WASTE) * (stop - start):
            return None
        if job.deletes_afterwards:  # Damage must show while the partitions are still there.
            for share in part.shares:
                check_piece(share.pieces[0], "checksums")
        backend = storage.backend_of(upload.path)
        if (tag := backend.copy_part(upload, number, part.piece.path, blob.version, (start, stop))) is None:
            return None
        gaps = [gap for gap in gaps_between([table], stop) if gap[0] >= start]
        blob.fetch(gaps)
        known = [(low - start, blob.read(low, high - low)) for low, high in gaps]
    table["offset"] -= start
    return Sent(np.concatenate(numbers), table, stop - start, {number: tag}, known)


def _chunks(job: MergeJob, part: Part) -> Iterator[tuple[int, Coded]]:
    """Each with its number in the output."""
    for share in part.shares:
        with open_piece(share.pieces[0], is_read_whole=True) as opened:
            if opened is None:
                raise conflict_with_writer(job)
            copied, reencoded, numbers = split_share(share, opened)
            for own_number, data, mask in checked_chunks(opened, copied):
                yield numbers[copied.numbers.searchsorted(own_number)], Coded([data], mask)
        yield from zip(numbers[len(copied) :], reencode(share, reencoded), strict=True)


def _sent_by_us(job: MergeJob, upload: Upload, bundle: Bundle) -> Sent:
    numbers, entries, size = [], [], 0
    with Spool(job.out) as spool:
        for number, chunk in (pair for part in bundle.parts for pair in _chunks(job, part)):
            with as_write_error(job.out):
                spool.write(chunk.parts, size)
            numbers.append(number)
            entries.append((size, chunk.size, chunk.mask, chunk.crc))
            size += chunk.size
        sent = Sent(np.array(numbers, np.int64), np.array(entries, CHUNK_ENTRY), size, {}, [])
        if size < MIN_PART_BYTES:
            return sent._replace(known=[(0, spool.read(0, size))])
        backend = storage.backend_of(job.out)
        return sent._replace(tags=upload_in_parts(backend, upload, size, spool.read, bundle.numbers))


def begin_upload(job: MergeJob) -> tuple[Upload, str]:
    """Also return the fingerprint of the partitions, before anything reads them."""
    initial = fingerprint(source_of(job))
    return storage.backend_of(job.out).begin_upload(job.out), initial


def send(job: MergeJob, bundle: Bundle, begun: tuple[Upload, str]) -> Sent:
    try:
        return _send(job, bundle, begun[0])
    except Exception:
        storage.backend_of(job.out).abort_upload(begun[0])  # A lazy merge has no caller to do that.
        raise


def _send(job: MergeJob, bundle: Bundle, upload: Upload) -> Sent:
    first, *others = bundle.parts
    runs = storage.for_each(partial(checked_runs, job), bundle.parts, job.master)
    may_copy = not others and first.shares and is_url(job.master)
    sent = _copied_by_server(job, upload, first, bundle.numbers[0]) if may_copy else None
    flags = [(part.group, own) for part, own in zip(bundle.parts, runs, strict=True) if part.has_rows]
    return (sent or _sent_by_us(job, upload, bundle))._replace(flags=flags)


class _Outline(Spool):
    """The output as far as its index checksums it: the head, and the bytes between the uploaded chunks."""

    def __init__(self, job: MergeJob) -> None:
        super().__init__(job.out)
        self.gaps: dict[int, bytes] = {}
        self.end: int | None = None  # Of the HDF5 data, once that is known.
        self.tail = b""

    def read_into(self, out: Any, offset: int) -> int:
        if offset not in self.gaps:
            return super().read_into(out, offset)
        out[:] = self.gaps[offset][: len(out)]
        if rest := self.gaps[offset][len(out) :]:
            self.gaps[offset + len(out)] = rest
        return len(out)

    def size(self) -> int:
        return super().size() if self.end is None else self.end

    def write(self, parts: Sequence[Any], offset: int, *, final: bool = False) -> None:
        if offset == self.end:
            self.tail = b"".join(parts)
        else:
            super().write(parts, offset)


def _is_unchanged(job: MergeJob, before: object, initial: str) -> bool:
    """The condition on which the output appears."""
    if fingerprint(source_of(job)) != initial:
        return False
    return (job.overwrite and not job.in_place) or storage.version(job.out) == before


def complete(job: MergeJob, begun: tuple[Upload, str], sent: Sequence[Sent]) -> None:
    """Lay the file out, upload its head and its index, and make it appear."""
    (upload, initial), backend = begun, storage.backend_of(job.out)
    if job.in_place and not (master := source_of(job)).manifest.merged:
        fenced(master)  # Its partitions may be of a kind that is replaced in place.
    before = storage.version(job.out) if job.in_place else None
    master = source_of(job)
    if job.in_place:
        refuse_tagged(master)
    with _Outline(job) as outline:
        head = write_head(outline, job, master, initial, [flags for each in sent for flags in each.flags])
        table, end = np.zeros(len(head.placeholders), CHUNK_ENTRY), outline.size()
        tags = {number: tag for each in sent for number, tag in each.tags.items()}
        for each in sorted(sent, key=lambda each: bool(each.tags)):
            if not each.tags:
                outline.write([each.known[0][1]], end)
            else:
                if end < MIN_PART_BYTES:  # The head is a part too.
                    outline.truncate(end := MIN_PART_BYTES)
                outline.gaps |= {end + offset: data for offset, data in each.known}
            table[each.numbers] = each.table
            table["offset"][each.numbers] += end
            end += each.size
        if not table["size"].all():
            raise conflict_with_writer(job)
        head_bytes = outline.size()
        head.place_chunks(outline, table, end)
        outline.end = end
        head.index.append_to(outline)
        outline.end, tail = None, outline.tail
        if tags:
            tags |= upload_in_parts(
                backend, upload, len(tail), lambda at, n: tail[at : at + n], _TAIL_NUMBERS
            )
        else:
            outline.write([tail], end)
            head_bytes += len(tail)
        tags |= upload_in_parts(backend, upload, head_bytes, outline.read, _HEAD_NUMBERS)
    try:
        backend.complete_upload(upload, tags, partial(_is_unchanged, job, before, initial))
    except (ConflictError, DamagedError) as error:
        if job.published:  # Another run of this step was quicker.
            return
        if not (job.in_place or job.overwrite) and storage.is_file(job.out):
            raise ExistsError(
                f"{job.out} appeared during the merge; move it, or pass overwrite=True."
            ) from None
        raise conflict_with_writer(job) from error
