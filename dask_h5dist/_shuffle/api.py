"""`shuffle` and `permutation`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from dask.delayed import Delayed

from dask_h5dist._dask.memory import parse_size
from dask_h5dist._dask.run import resolve_scheduler
from dask_h5dist._inputs.inventory import parse_names
from dask_h5dist._model.arguments import (
    Compression,
    NewMode,
    PathArg,
    StorageOptions,
    may_overwrite,
    parse_count,
)
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.selection import parse_index
from dask_h5dist._model.urls import require_local, with_options
from dask_h5dist._shuffle.graph import shuffle_graph, shuffle_with_peers
from dask_h5dist._shuffle.permutation import Permutation
from dask_h5dist._shuffle.plan import plan_shuffle
from dask_h5dist.errors import ArgumentError

_Paths: TypeAlias = PathArg | Sequence[PathArg]


class _Options(TypedDict, total=False):
    seed: int
    partitions: int | None
    layout: Literal["store", "shards"]
    memory_limit: int | str | None
    variables: str | Sequence[str] | None
    compression: Compression | Literal["keep"]
    overwrite: bool
    mode: NewMode
    num_parallel: int
    worker_id: int
    timeout: float
    progress: bool | None
    scheduler: Any
    storage_options: StorageOptions


@overload
def shuffle(
    inputs: _Paths, out: PathArg, *, compute: Literal[True] = True, **options: Unpack[_Options]
) -> Path: ...
@overload
def shuffle(
    inputs: _Paths, out: PathArg, *, compute: Literal[False], **options: Unpack[_Options]
) -> Delayed: ...
@overload
def shuffle(
    inputs: _Paths, out: PathArg, *, compute: bool, **options: Unpack[_Options]
) -> Path | Delayed: ...
def shuffle(
    inputs: PathArg | Sequence[PathArg],
    out: PathArg,
    *,
    seed: int = 0,
    partitions: int | None = None,
    layout: Literal["store", "shards"] = "store",
    memory_limit: int | str | None = None,
    variables: str | Sequence[str] | None = None,
    compression: Compression | Literal["keep"] = "keep",
    overwrite: bool = False,
    mode: NewMode = "w-",
    num_parallel: int = 1,
    worker_id: int = 0,
    timeout: float = 600,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    storage_options: StorageOptions = None,
) -> Path | Delayed:
    """Put the rows of data larger than memory into one random order, by way of scratch files.

    Every dataset with one entry per row travels with its row, as do a store's IDs and flags. Whatever
    cannot be carried over is named in a warning. If the call is killed, the same call finishes it, and
    after success it does nothing. The inputs are never changed. The output has partitions of whole
    rows, and the rows on axis 0, whatever the grid of an input.

    Parameters
    ----------
    inputs : path or list of paths
        A store, or a folder (searched recursively), glob or list of HDF5 files and stores. Their rows are
        numbered in the natural order of the paths, also where a list has another.
    out : path
        A folder, which every worker must see. It also holds the scratch files.
    seed : int
        The order depends only on this and on the number of rows; `permutation` gives it.
    partitions : int, optional
        The number of output files, whose lengths differ by at most one row. By default as many as the
        inputs have.
    layout : {"store", "shards"}
        A store, or ``data-00000.h5`` and so on as Cerebras Model Zoo reads them.
    memory_limit : int or str, optional
        The memory that one task may use for rows, in bytes or as in "2 GiB". By default 512 MiB.
    variables : str or list of str, optional
        The datasets to shuffle, if not all that are row-aligned. Static variables are then left out. The
        name of a store's group stands for its variables. A group, or variables of one, become the root of
        the output.
    compression : {"keep", "gzip", "zstd", "lzf", "lz4", "bitshuffle", None}
        The codec of an output store. "keep" is that of the first input if it is a store, and otherwise gzip.
        A codec that `encoding` gave to one variable is not kept.
    overwrite : bool
        Whether to replace a finished output of other inputs or arguments, once the new one is whole.
    mode : {"w-", "w"}
        "w" is the same as ``overwrite=True``.
    num_parallel, worker_id : int
        Share the work among `num_parallel` unrelated processes, which make the same call with each
        `worker_id` from 0. Each returns when the whole output is finished.
    timeout : float
        Seconds without a sign of life from another of those processes before `PeerTimeoutError`.
    compute, progress, scheduler
        As for `store`.
    storage_options : mapping or fsspec file system, optional
        As for `load`. Only the inputs may be URLs.

    Returns
    -------
    pathlib.Path
        The output, or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Notes
    -----
    Where an input has one row per chunk, coded as the output needs it, the chunks are moved without being
    decoded. A corrupt chunk in a file that is not a store's then raises only when the output is read.

    Examples
    --------
    >>> _ = h5d.store({"x": np.arange(6), "y": np.arange(6) * 10}, "sorted")
    >>> out = h5d.shuffle("sorted", "mixed", seed=1, partitions=2)
    >>> h5d.read(out, "x"), h5d.read(out, "y")
    (array([3, 0, 5, 2, 4, 1]), array([30,  0, 50, 20, 40, 10]))
    >>> sorted(path.name for path in h5d.shuffle("sorted", "zoo", partitions=2, layout="shards").iterdir())
    ['data-00000.h5', 'data-00001.h5']
    """
    resolve_scheduler(scheduler)
    count = parse_count(num_parallel, "num_parallel", 1)
    me = parse_count(worker_id, "worker_id", 0, count)
    if not isinstance(timeout, int | float) or math.isnan(timeout) or timeout <= 0:
        raise ArgumentError(f"timeout={timeout!r}; expected a positive number of seconds.")
    if count > 1 and not compute:
        raise ArgumentError("Processes that wait for each other cannot be lazy; drop compute=False.")
    require_local(out, "the output of a shuffle, with its scratch files,")
    job = plan_shuffle(
        with_options(inputs, storage_options),
        out,
        seed=parse_count(seed, "seed"),
        partitions=None if partitions is None else parse_count(partitions, "partitions", 1),
        layout=layout,
        memory=None if memory_limit is None else parse_size(memory_limit, "memory_limit"),
        names=parse_names(variables, "variables"),
        compression=compression,
        overwrite=may_overwrite(mode, overwrite),
    )
    with job.naming_corrupt_file():
        if count > 1:
            return shuffle_with_peers(job, me, count, timeout, progress=progress, scheduler=scheduler)
        return shuffle_graph(job, compute=compute, progress=progress, scheduler=scheduler)


def permutation(length: int, seed: int = 0, *, rows: Any = None) -> Array:
    """The order that `shuffle` gives: its output is ``data[permutation(len(data), seed)]``.

    The order is the same on every machine and with every version of NumPy.

    Parameters
    ----------
    length : int
        The number of rows in all the inputs.
    seed : int
        As given to `shuffle`.
    rows : slice, mask or integers, optional
        Work out only these rows of the output, in time and memory that do not depend on `length`.

    Returns
    -------
    numpy.ndarray
        For each row of the output, the number of the input row that it is.

    Examples
    --------
    >>> h5d.permutation(6, seed=1)
    array([3, 0, 5, 2, 4, 1])
    >>> h5d.permutation(10**12, rows=slice(2))
    array([440867048710, 404598950759])
    """
    length = parse_count(length, "length", 0, 1 << 62)
    index, dropped = parse_index(slice(None) if rows is None else rows, length, 0)
    sources = Permutation(length, (parse_count(seed, "seed"),)).sources(index)
    return sources.reshape(()) if dropped else sources
