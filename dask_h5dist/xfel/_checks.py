"""Everything that is irregular in the indexes of a run."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import h5py
import numpy as np

from dask_h5dist.errors import DamagedError
from dask_h5dist.xfel._files import RunFile, datasets_below, open_or_none, read_index
from dask_h5dist.xfel._finding import sequence_of
from dask_h5dist.xfel._rows import outside


def _train_problems(file: RunFile) -> Iterator[tuple[int, str]]:
    ids = file.train_ids
    yield from ((slot, "the train ID is 0, so its rows are left out") for slot in file.holes.tolist())
    repeated = np.ones(len(ids), bool)
    repeated[np.unique(ids, return_index=True)[1]] = False
    for at in np.flatnonzero(repeated):
        yield int(file.slots[at]), f"train {ids[at]} is repeated"
    for at in np.flatnonzero(ids[1:] < ids[:-1]) + 1:
        yield int(file.slots[at]), f"train {ids[at]} comes after {ids[at - 1]}"
    for at in np.flatnonzero(~file.valid):
        yield int(file.slots[at]), f"train {ids[at]} is suspect"


def _index_problems(file: RunFile, source: str, group: str) -> Iterator[tuple[int, str]]:
    index = read_index(file, source, group)
    first, count = index.first, index.count
    top = f"{file.sources[source].section}/{file.sources[source].stored}/{group}".rstrip("/")
    used = np.flatnonzero(count)
    for slot, step in zip(used[1:], first[used[1:]] - (first + count)[used[:-1]], strict=True):
        if step:
            relation = "leave a gap after" if step > 0 else "start before the end of"
            yield int(slot), f"its rows of {top} {relation} those of the train before"
    for name in datasets_below(file.path, top):
        with open_or_none(file.path, f"{top}/{name}") as node:
            length = node.shape[0] if isinstance(node, h5py.Dataset) and node.shape else 0
        for slot in np.flatnonzero(outside(first, count, length))[:1]:
            yield int(slot), f"its rows lie outside {top}/{name}, which has {length}"


def absent_sequences(files: Sequence[RunFile]) -> Iterator[str]:
    """The paths of the sequence files between those that were opened."""
    for (stem, low), (other, high) in pairwise(sorted(sequence_of(file.path) for file in files)):
        if stem == other:
            yield from (f"{stem}-S{number:05}.h5" for number in range(low + 1, high))


def problems(files: Sequence[RunFile]) -> Iterator[str]:
    yield from (f"{path}: this sequence file is not among those opened" for path in absent_sequences(files))
    for file in files:
        found = list(_train_problems(file))
        for source, listing in file.sources.items():
            if listing.canonical != source:  # A legacy name.
                continue
            for group in sorted(listing.groups):
                try:
                    found += _index_problems(file, source, group)
                except DamagedError as error:
                    yield str(error)
        yield from (f"{file.path}, slot {slot}: {problem}" for slot, problem in sorted(found))
