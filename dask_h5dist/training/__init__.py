"""Feeding a training loop from a store or a folder of HDF5 files. Nothing here imports torch.

Examples
--------
>>> from dask_h5dist import training
>>> _ = h5d.store({"x": np.ones((10, 3), "f4"), "y": np.arange(10)}, "set")
>>> [batch["x"].shape for batch in training.batches("set", 4, epoch=0)]
[(4, 3), (4, 3), (2, 3)]
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import dask.system
import numpy as np

from dask_h5dist._dask.memory import parse_size
from dask_h5dist._inputs.chosen import as_containers, choose_datasets
from dask_h5dist._inputs.container import join_names
from dask_h5dist._inputs.discover import at_versions
from dask_h5dist._inputs.inventory import parse_names, take_inventory
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.arguments import StorageOptions, parse_count, some
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import Index, Pick, Selection, parse_index
from dask_h5dist._model.urls import with_options
from dask_h5dist._model.warn import warn
from dask_h5dist._read.reader import read_source
from dask_h5dist._shuffle.marks import find_training_inputs
from dask_h5dist.errors import ArgumentError, SelectionError
from dask_h5dist.training._epoch import Epoch, block_bounds, buffered_bytes, share
from dask_h5dist.training._stream import Batches, native, stream_batches

__all__ = ["Samples", "batches"]

_MAX_THREADS = 4  # A machine usually runs several ranks or loader workers.


class Samples:
    """A map-style dataset: the rows of a store or of HDF5 files, by number.

    It holds paths and no open files, so it can be pickled, and used after a fork, as the workers of a
    ``torch.utils.data.DataLoader`` do. Strings come as Python's own, in lists where a row has several,
    which torch can collate.

    Parameters
    ----------
    path : path or list of paths
        Anything that `shuffle` takes as input, with its rows in the same order; also a `Store` or an h5py
        dataset.
    name : str or list of str, optional
        With one name, or a pattern as in `load`, a sample is an array. With a list it is a dict of them.
        By default it is the only row-aligned dataset, or a dict of all. A store's IDs come only if named, by
        its `dim`. The name of a store's group stands for its variables, as the default does for those of
        the root.
    version : str, optional
        A version or tag of a store. By default the newest. The samples stay with that version, and raise
        `StaleError` once it has been freed; tag it to train on a store that is being changed.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Attributes
    ----------
    names : tuple of str
        The datasets that make up a sample.

    Examples
    --------
    >>> from dask_h5dist.training import Samples
    >>> _ = h5d.store({"x": np.arange(8).reshape(4, 2), "y": np.arange(4)}, "set")
    >>> samples = Samples("set")
    >>> len(samples), samples[-1]
    (4, {'x': array([6, 7]), 'y': np.int64(3)})
    >>> Samples("set", "x").__getitems__([2, 0])
    [array([4, 5]), array([0, 1])]
    """

    @remembering()
    def __init__(
        self,
        path: Any,
        name: str | Sequence[str] | None = None,
        *,
        version: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        path = with_options(path, storage_options)
        inputs = at_versions(find_training_inputs(as_containers(path)).containers, version)
        if isinstance(name, str):
            inputs, name = choose_datasets(inputs, name)
        names, top = parse_names(name, "name"), inputs[0].master.group_path if inputs[0].master else ""
        inventory = take_inventory(inputs, names)
        if inventory.groups:
            warn(f"The samples leave out the groups {some(inventory.groups)}.")
        if names and inventory.group in (join_names(top, each) for each in names):
            names = None
        if names:
            sources = {join_names(inventory.group, n): source for n, source in inventory.sources.items()}
            self._sources = {n: sources[join_names(top, n)] for n in names}
        else:
            self._sources = {n: source for n, source in inventory.sources.items() if n != inventory.ids}
        if not self._sources:
            raise ArgumentError(f"{inventory.entries[0].path} holds only IDs; name them, or add a variable.")
        self.names = tuple(self._sources)
        self._lone = isinstance(name, str | None) and len(self.names) == 1
        self._rows = inventory.rows

    def __len__(self) -> int:
        return self._rows

    def __repr__(self) -> str:
        return f"<Samples: {self._rows} rows of {', '.join(self.names)}>"

    def __getitem__(self, index: Any) -> Any:
        """One sample; or for a slice, mask or list of numbers, those samples stacked."""
        try:
            # A tensor of one item converts to an integer whatever its rank.
            number = None if getattr(index, "ndim", 0) else operator.index(index)
        except TypeError:
            number = None
        return self._as_sample(self._read(index)) if number is None else self.__getitems__([number])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """A list of samples, read with one visit to each file."""
        rows: Any = indices
        if type(indices) is list and all(type(row) is int and 0 <= row < self._rows for row in indices):
            rows = np.array(indices, np.int64)  # As a sampler gives them, which needs no closer look.
        elif np.ndim(indices) != 1:
            raise SelectionError(f"Cannot take the samples {indices!r:.80}; expected a list of numbers.")
        columns = [
            v.tolist() if v.dtype.kind in "SUT" or v.dtype == object else v for v in self._read(rows).values()
        ]
        if self._lone:
            return list(columns[0])
        return [dict(zip(self.names, row, strict=True)) for row in zip(*columns, strict=True)]

    def _read(self, rows: Any) -> dict[str, Array]:
        return {
            name: native(read_source(source, Selection.parse(source.shape, rows)))
            for name, source in self._sources.items()
        }

    def _as_sample(self, columns: Mapping[str, Any]) -> Any:
        return columns[self.names[0]] if self._lone else columns


def _chosen_rows(rows: Any, length: int) -> Index:
    """Ascending, so that a split is read in the order of its files however it was drawn."""
    index, is_one = parse_index(slice(None) if rows is None else rows, length, 0)
    if is_one:
        raise SelectionError(f"rows={rows!r} is one number; expected a slice, a mask or a list of rows.")
    return Pick.of(index).source


def batches(
    path: Any,
    batch_size: int,
    *,
    name: str | Sequence[str] | None = None,
    rows: Any = None,
    seed: int = 0,
    epoch: int = 0,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
    equal_batches: bool = False,
    drop_last: bool = False,
    buffer_size: int | str = "64 MiB",
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> Batches:
    """One rank's batches for one epoch, read in blocks and mixed in a buffer.

    Over all ranks each row comes once. Blocks of about 1 MiB are taken in a random order, and their rows
    are mixed within the buffer while threads fill the next one. Neighbouring rows thus come near each
    other, so `shuffle` sorted data first.

    Parameters
    ----------
    path : path, list of paths, or Samples
        As for `Samples`. Passing a `Samples` saves looking at every file again in each epoch.
    batch_size : int
        Rows per batch. A rank's last batch may have fewer.
    name : str or list of str, optional
        As for `Samples`.
    rows : slice, mask or integers, optional
        Only these rows, such as a training or validation split. The ranks share them, so all must give
        the same. Their order does not matter, and a row that is listed twice comes twice.
    seed, epoch : int
        They choose the order, and must be the same on all ranks.
    rank, world_size : int
        Which of how many readers this is. Their numbers of rows differ by at most one.
    start : int
        How many of this rank's batches to skip, without reading them. The rest are exactly those of an
        uninterrupted epoch with the same data and arguments.
    equal_batches : bool
        Give all ranks the same number and sizes of batches, by leaving out fewer than `world_size` rows.
    drop_last : bool
        Leave out a last batch that is short.
    buffer_size : int or str
        The bytes of rows that are mixed together. Twice as much memory is used. Like the data and
        `name`, it must be the same on all ranks; `batch_size` need not.
    threads : int, optional
        Threads that read ahead; by default one per core, up to 4. The order does not depend on it.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    generator
        Of arrays, or dicts of arrays, which are the caller's to keep. Its `len` is the number of batches
        that it gives in all, which leaves out those before `start`.

    Examples
    --------
    >>> from dask_h5dist.training import batches
    >>> _ = h5d.store(np.arange(10), "set")
    >>> list(batches("set", 2, rank=0, world_size=2))
    [array([8, 2]), array([4, 0]), array([3])]
    >>> list(batches("set", 2, rank=0, world_size=2, start=2))
    [array([3])]
    >>> len(batches("set", 2, rows=slice(7)))
    4
    """
    size, ranks = parse_count(batch_size, "batch_size", 1), parse_count(world_size, "world_size", 1)
    rank, start = parse_count(rank, "rank", 0, ranks), parse_count(start, "start")
    seed, epoch = parse_count(seed, "seed"), parse_count(epoch, "epoch")
    memory = parse_size(buffer_size, "buffer_size")
    threads = (
        min(dask.system.cpu_count(), _MAX_THREADS) if threads is None else parse_count(threads, "threads", 1)
    )
    if isinstance(path, Samples) and name is not None:
        raise ArgumentError(f"name={name!r} cannot change a Samples; give it to Samples instead.")
    samples = path if isinstance(path, Samples) else Samples(path, name, storage_options=storage_options)

    chosen = _chosen_rows(rows, len(samples))
    mine = share(len(chosen), rank, ranks, equal=equal_batches)
    if drop_last:
        mine = mine[: len(mine) // size * size]
    if start > (count := math.ceil(len(mine) / size)):
        raise ArgumentError(
            f"start={start}, but rank {rank} has {count} batches in an epoch; it counts batches."
        )
    sources = samples._sources
    # The 8 bytes are a row's place in the order.
    fitting = memory // (8 + sum(buffered_bytes(source, chosen) for source in sources.values()))
    step = size * max(1, fitting // size)
    first, skip = divmod(start * size, step)
    spans = [mine[low : low + step] for low in range(first * step, len(mine), step)] if start < count else []
    # The ranks share out one sequence, which so must not depend on the batch size of any.
    sequence = Epoch(block_bounds(sources.values(), chosen, min(fitting, len(chosen) // ranks)), seed, epoch)
    stream = stream_batches(sources, samples._as_sample, chosen, sequence, spans, size, skip, threads)
    return Batches(stream, count - start)
