"""How a shuffle is cut into tasks.

The first pass sorts each *run* of input rows by destination into a scratch file. The second collects each
*bucket* of output rows from all runs. Both are sized by memory and not by files, so that many small files
do not make many small reads: a bucket is several whole outputs, or a part of one.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import ArgumentError

MAX_RUNS = 100_000
DEFAULT_MEMORY = 512 << 20
COPIES = 3  # A task holds its rows, a reordered copy, and what it is coding.
_WORTHWHILE_BYTES = 16 << 20  # A smaller task costs more in reads than it gains in parallelism.
_ENOUGH_TASKS = 256


def even_bound(index: Any, total: Any, parts: int) -> Any:
    """Where part `index` starts, if sizes differ by at most one. Takes integers or arrays of them."""
    return index * (total // parts) + np.minimum(index, total % parts)


def _files_per_task(files: int) -> int:
    """Constant for any usual job; beyond that it keeps runs times buckets linear in the files."""
    return max(32, math.isqrt(files) // 4)


@dataclass(frozen=True, slots=True)
class Schedule:
    """A few integers from which every task works out its share."""

    rows: int
    outputs: int
    run_rows: int
    grouped: int  # Outputs per bucket.
    split: int  # Buckets per output. This or `grouped` is 1.

    @classmethod
    def fitting(cls, rows: int, inputs: int, outputs: int, row_bytes: int, memory: int) -> Self:
        most = max(1, memory // (COPIES * row_bytes))
        if rows > most * MAX_RUNS:
            raise ArgumentError(
                f"With memory_limit={memory:,} bytes, {rows:,} rows need over {MAX_RUNS:,} scratch files; "
                f"raise it to at least {COPIES * row_bytes * -(-rows // MAX_RUNS):,}."
            )
        usual = min(most, max(1, _WORTHWHILE_BYTES // row_bytes, rows // _ENOUGH_TASKS))
        longest = -(-rows // outputs)
        return cls(
            rows,
            outputs,
            run_rows=min(usual, -(-rows // inputs) * _files_per_task(inputs)),
            grouped=max(1, min(usual // longest, _files_per_task(outputs))),
            split=-(-longest // most),
        )

    @property
    def runs(self) -> int:
        return -(-self.rows // self.run_rows)

    @property
    def groups(self) -> int:
        """The number of tasks in the second pass."""
        return -(-self.outputs // self.grouped)

    @property
    def buckets(self) -> int:
        return self.groups * self.split

    def run(self, index: int) -> range:
        return range(index * self.run_rows, min((index + 1) * self.run_rows, self.rows))

    def output(self, index: int) -> range:
        return range(*(int(even_bound(n, self.rows, self.outputs)) for n in (index, index + 1)))

    def group(self, index: int) -> range:
        """The outputs that one task writes."""
        return range(index * self.grouped, min((index + 1) * self.grouped, self.outputs))

    def bucket_starts(self, buckets: Array) -> Array:
        """The first output row of each of these buckets; for the one past the last, the number of rows."""
        group, part = np.divmod(buckets, self.split)
        start, stop = (
            even_bound(np.minimum(n * self.grouped, self.outputs), self.rows, self.outputs)
            for n in (group, group + 1)
        )
        starts: Array = start + even_bound(part, stop - start, self.split)
        return starts
