"""How a shuffle is cut into tasks.

The first pass sorts each *run* of input rows by destination into a scratch file. The last collects each
*bucket* of output rows from all runs. Both are sized by memory and not by files, so that many small files
do not make many small reads: a bucket is several whole outputs, or a part of one.

Runs times buckets grows with the square of the data. Where that would make the reads many and small, passes
in between each join a few scratch files and split their rows further.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import ArgumentError

MAX_RUNS = 100_000
DEFAULT_MEMORY = 512 << 20
COPIES = 3  # A task holds its rows, a reordered copy, and what it is coding.
_WORTHWHILE_BYTES = 16 << 20  # A smaller task costs more in reads than it gains in parallelism.
_ENOUGH_TASKS = 256
_FEW_READS = 32  # For one task and column.
_WORTHWHILE_READ = 64 << 10  # Smaller reads cost more than copying their bytes in another pass.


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
        """The number of tasks in the last pass."""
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


@dataclass(frozen=True, slots=True)
class Passes:
    """The scratch files of each pass, counted from 0. The outputs are collected from those of the `last`.

    A file has the rows that come from one *stretch* of runs and go to one *band* of buckets. With each pass,
    stretches become `fan` times as long and bands as much narrower, so all files are about as large as a run.
    """

    runs: int
    buckets: int
    last: int = 0
    fan: int = 1

    @classmethod
    def fitting(cls, schedule: Schedule, row_bytes: int) -> Self:
        """The fewest passes in which a task's reads are few or large."""
        fan, last = (width := min(schedule.runs, schedule.buckets)), 0
        while fan > _FEW_READS and max(1, schedule.run_rows // fan) * row_bytes < _WORTHWHILE_READ:
            last += 1
            fan = next(n for n in itertools.count(2) if n ** (last + 1) >= width)
        return cls(schedule.runs, schedule.buckets, last, fan if last else 1)

    def stretch_runs(self, step: int) -> int:
        return int(self.fan**step)

    def stretches(self, step: int) -> int:
        return -(-self.runs // self.stretch_runs(step))

    def segment_buckets(self, step: int) -> int:
        """The buckets that share a segment. In the last pass each has its own."""
        return 1 if step == self.last else self.band_buckets(step + 1)

    def band_buckets(self, step: int) -> int:
        return int(-(-self.buckets // self.fan**self.last) * self.fan ** (self.last - step))

    def segments(self, step: int) -> int:
        """For each column of a file."""
        return self.band_buckets(step) // self.segment_buckets(step)

    def files(self, step: int) -> list["ScratchFile"]:
        bands = range(-(-self.buckets // self.band_buckets(step)))
        return [ScratchFile(step, stretch, band) for stretch in range(self.stretches(step)) for band in bands]


class ScratchFile(NamedTuple):
    step: int  # Its pass.
    stretch: int
    band: int

    @property
    def name(self) -> str:
        return f"{self.step}-{self.stretch}-{self.band}.run" if self.step else f"{self.stretch}.run"
