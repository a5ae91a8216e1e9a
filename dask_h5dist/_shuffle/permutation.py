"""A random permutation of which any part can be had without the rest.

It is built from a hash and integer arithmetic, not from NumPy's generators, whose streams may change
between releases. Changing anything here changes every user's order.
"""

import functools
import hashlib
import math
from dataclasses import dataclass

import numpy as np

from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import Index, as_array

# A Feistel network is measurably biased on few rows, so those are sorted by random keys instead.
_SORTED_ROWS = 1 << 14
_ROUNDS = 8
_STEP = 1 << 14  # The temporaries of this many rows stay in the processor's cache.


def _random_words(key: str, count: int) -> Array:
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")


@functools.lru_cache(maxsize=4)
def _tables(key: str, rows: int) -> tuple[Array, Array]:
    sources = np.argsort(_random_words(key, rows), kind="stable")
    return sources, np.argsort(sources)


def _scatter(values: Array, word: np.uint64, limit: int) -> Array:
    """A keyed hash of each value, below `limit`. The constants are those of SplitMix64."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + word
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    scaled: Array = (mixed >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32)
    return scaled


@dataclass(frozen=True, slots=True)
class Permutation:
    """Row `i` of the shuffled data is row `sources(i)` of the original."""

    rows: int
    seed: tuple[int, ...]

    def sources(self, positions: Index) -> Array:
        return self._map(positions, inverse=False)

    def destinations(self, rows: Index) -> Array:
        return self._map(rows, inverse=True)

    def _map(self, index: Index, *, inverse: bool) -> Array:
        key = " ".join(map(str, (self.rows, *self.seed)))
        if self.rows <= _SORTED_ROWS:
            found: Array = _tables(key, self.rows)[inverse][as_array(index).astype(np.int64)]
            return found
        words, result = _random_words(key, _ROUNDS), np.empty(len(index), np.int64)
        for start in range(0, len(index), _STEP):
            values = self._encipher(as_array(index[start : start + _STEP]).astype(np.uint64), words, inverse)
            # The network permutes a square a little larger than the rows; walk on until back inside.
            while len(outside := np.flatnonzero(values >= self.rows)):
                values[outside] = self._encipher(values[outside], words, inverse)
            result[start : start + _STEP] = values
        return result

    def _encipher(self, values: Array, words: Array, inverse: bool) -> Array:
        side = math.isqrt(self.rows - 1) + 1
        base = np.uint64(side)
        high, low = np.divmod(values, base)
        for word in words[::-1] if inverse else words:
            # Of x and x - base, which wraps round if negative, the smaller is x modulo base.
            if inverse:
                total = low + (base - _scatter(high, word, side))
                high, low = np.minimum(total, total - base), high
            else:
                total = high + _scatter(low, word, side)
                high, low = low, np.minimum(total, total - base)
        joined: Array = high * base + low
        return joined
