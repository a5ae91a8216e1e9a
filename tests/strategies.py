"""Selections for property tests, and what NumPy makes of them."""

import numpy as np
from hypothesis import strategies as st


def indices(size, lists=True):
    options = [st.slices(size) if size else st.just(slice(None)), st.just(slice(None))]
    if size:
        positions = st.integers(-size, size - 1)
        options.append(positions)
        if lists:
            options.append(st.lists(positions, max_size=9))
            options.append(st.lists(st.booleans(), min_size=size, max_size=size).map(np.array))
    return st.one_of(options)


def select(values, key):
    """Index each axis on its own."""
    for axis in reversed(range(len(key))):
        values = values[(*[slice(None)] * axis, key[axis], ...)]
    return values
