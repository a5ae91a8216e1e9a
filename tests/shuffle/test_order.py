"""The permutation, and the arithmetic that cuts a shuffle into tasks."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dask_h5dist as h5d
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.schedule import COPIES, Schedule


def assert_uniform(counts, freedom):
    """Chi-squared within five standard deviations, on both sides: too even is not random either."""
    counts = np.asarray(counts, float)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("rows", [0, 1, 2, 103, 16_384, 16_385, 129**2, 100_003])
def test_it_is_a_permutation_with_an_inverse(rows):
    order = h5d.permutation(rows, 3)
    assert order.dtype == np.int64
    assert np.array_equal(np.sort(order), np.arange(rows))
    assert np.array_equal(Permutation(rows, (3,)).destinations(order), np.arange(rows))
    assert np.array_equal(h5d.permutation(rows, 3, rows=slice(None, None, -7)), order[::-7])


def test_the_order_never_changes():
    assert h5d.permutation(6, 1).tolist() == [3, 0, 5, 2, 4, 1]
    assert h5d.permutation(10**12, rows=[0, 1]).tolist() == [440867048710, 404598950759]
    assert h5d.permutation(6, 1, rows=2) == 5


def test_every_order_of_five_rows_is_as_likely():
    counts = Counter(tuple(h5d.permutation(5, seed)) for seed in range(6000))
    assert len(counts) == 120
    assert_uniform(list(counts.values()), 119)


@pytest.mark.parametrize("rows", [16_400, 400_000])
def test_large_orders_show_no_pattern(rows):
    order, bins = h5d.permutation(rows, 0), 20
    place, origin = np.arange(rows) * bins // rows, order * bins // rows
    assert_uniform(np.bincount(place * bins + origin), (bins - 1) ** 2)
    assert_uniform(np.bincount(np.arange(rows) % bins * bins + order % bins), (bins - 1) ** 2)
    for lag in (1, math.isqrt(rows - 1) + 1):
        assert_uniform(np.bincount(origin[lag:] * bins + origin[:-lag]), (bins - 1) ** 2)
    assert abs((np.diff(order) > 0).sum() - rows / 2) < 5 * math.sqrt(rows / 12)


def test_neighbours_land_independently_over_seeds():
    pairs = np.array([h5d.permutation(20_000, seed, rows=[0, 1]) for seed in range(1500)]) // 2500
    assert_uniform(np.bincount(pairs[:, 0] * 8 + pairs[:, 1]), 63)


@given(st.integers(1, 3000), st.integers(1, 200), st.integers(1, 200), st.integers(1, 500))
def test_buckets_tile_the_outputs_within_the_limit(rows, inputs, outputs, fitting):
    schedule = Schedule.fitting(rows, inputs, min(outputs, rows), 10, COPIES * 10 * fitting)
    lengths = [len(schedule.output(n)) for n in range(schedule.outputs)]
    assert sum(lengths) == rows and max(lengths) - min(lengths) <= 1
    starts = schedule.bucket_starts(np.arange(schedule.buckets + 1))
    assert (starts[0], starts[-1]) == (0, rows)
    assert 0 <= np.diff(starts).min() <= np.diff(starts).max() <= fitting
    assert schedule.run_rows <= fitting
    firsts = [schedule.output(schedule.group(n)[0]).start for n in range(schedule.groups)]
    assert firsts == starts[: -1 : schedule.split].tolist()


@pytest.mark.parametrize("files", [1_000, 10_000, 1_000_000])
def test_scratch_reads_are_linear_in_small_files(files):
    schedule = Schedule.fitting(4 * files, files, files, 2048, 512 << 20)
    assert schedule.runs * schedule.buckets <= 17 * files
