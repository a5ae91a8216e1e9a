"""Handing out batches from one buffer while threads fill the other."""

from collections.abc import Callable, Generator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeAlias

from dask_h5dist._model.dtypes import Array, allocate
from dask_h5dist._model.selection import Index, take
from dask_h5dist._model.source import Source
from dask_h5dist._read.reader import read_rows
from dask_h5dist.training._epoch import Epoch

Batch: TypeAlias = Array | dict[str, Array]


def native(values: Array) -> Array:
    """torch takes no other byte order."""
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


class Batches(Generator[Batch, None, None]):
    """A generator that knows how many batches it gives in all."""

    def __init__(self, stream: Generator[Batch, None, None], count: int) -> None:
        self._stream, self._count = stream, count

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return True  # As for any generator.

    def send(self, value: None) -> Batch:
        return self._stream.send(value)

    def throw(self, *error: Any) -> Batch:
        return self._stream.throw(*error)


def stream_batches(
    sources: Mapping[str, Source],
    as_batch: Callable[[dict[str, Array]], Batch],
    chosen: Index,
    epoch: Epoch,
    spans: Sequence[range],
    batch_size: int,
    skip: int,
    threads: int,
) -> Generator[Batch, None, None]:
    """Hand out one span while the next is read. `skip` rows of the first are left out."""
    buffers = [
        {name: allocate((len(span), *source.shape[1:]), source.dtype) for name, source in sources.items()}
        for span in spans[:2]
    ]
    pool = ThreadPoolExecutor(threads, "h5dist-prefetch")

    def fetch(number: int) -> list[Future[Array]]:
        if number == len(spans):
            return []
        reads, at = [], 0
        for block in epoch.blocks(spans[number]):
            rows = take(chosen, block)
            for name, buffer in buffers[number % 2].items():
                reads.append(pool.submit(read_rows, sources[name], rows, buffer[at : at + len(block)]))
            at += len(block)
        return reads

    try:
        reads = fetch(0)
        for number, span in enumerate(spans):
            current, reads = reads, fetch(number + 1)
            for read in current:
                read.result()
            order = epoch.order(span)
            first = skip if number == 0 else 0
            for start in range(first, len(span), batch_size):
                rows = order[start : start + batch_size]
                yield as_batch({n: native(b.take(rows, 0)) for n, b in buffers[number % 2].items()})
    finally:
        # Not waited for: the garbage collector may close a generator from one of those very threads.
        pool.shutdown(wait=False, cancel_futures=True)
