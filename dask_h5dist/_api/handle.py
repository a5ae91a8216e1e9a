"""The `Store` class."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import dask
import dask.array as da
import numpy as np

from dask_h5dist._api.assigning import as_stored
from dask_h5dist._api.display import html_view, text_view
from dask_h5dist._api.health import partitions_of, problems_of, status_of
from dask_h5dist._api.records import Partition, Problem, Status, VariableInfo
from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._dask.load import as_dask, index_loaded
from dask_h5dist._dask.regions import write_region
from dask_h5dist._dask.table import flatten, is_lazy
from dask_h5dist._model.arguments import PathArg, as_integer
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Pick, as_key, parse_index
from dask_h5dist._model.values import parse_flags
from dask_h5dist._objects.attributes import decode_attrs
from dask_h5dist._objects.attrs_copy import AttrsCopy
from dask_h5dist._read.reader import piece_flags, read_source
from dask_h5dist._read.view import View
from dask_h5dist._store.locate import MasterCache, open_master
from dask_h5dist._store.master import retry_on_new_revision
from dask_h5dist._store.metadata import ROOT, read_all_attrs
from dask_h5dist._store.regions import Edit, PartitionRef, apply, check_flaggable, writable
from dask_h5dist._store.slots import conform
from dask_h5dist.errors import ArgumentError, DamagedError, SelectionError

_T = TypeVar("_T")


class Store:
    """A store on disk, or a merged file: its description, flags and health, and writing to it.

    It holds no open file, can be pickled, and follows the store as other processes change it.

    Parameters
    ----------
    path : path
        The store's folder, template or master, a merged file, or a dataset of skerch's.

    Examples
    --------
    >>> s = h5d.create("run", (4, 3), "i4", partition_size=2)
    >>> s.write(0, np.ones((2, 3), "i4"))
    >>> [partition.index for partition in s.pending()]
    [1]
    >>> s[2:] = 7
    >>> s[1:3, 0].compute()
    array([1, 7], dtype=int32)
    >>> s.verify()
    []
    """

    def __init__(self, path: PathArg) -> None:
        self._cache = MasterCache(open_master(path))
        self._master = self._cache.path

    def __getstate__(self) -> dict[str, Any]:
        return {"_master": self._master}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._master = state["_master"]
        self._cache = MasterCache(self._master)

    def _current(self) -> Master:
        return self._cache.current()

    def _read(self, read: Callable[[Master], _T], should_retry: Callable[[_T], object] | None = None) -> _T:
        """Read one revision of the store. A commit moves files, which looks like damage, so then retry."""
        return retry_on_new_revision(
            read, self._current(), lambda _: self._current(), DamagedError, should_retry
        )

    @property
    def master(self) -> Path:
        """The master file."""
        return self._master

    @property
    def path(self) -> Path:
        """A path that opens this store: its folder, or its master where the folder is not named for it."""
        folder = self._master.parent
        return folder if self._master.name == f"{folder.name}_ALL.h5" else self._master

    @property
    def variables(self) -> dict[str, VariableInfo]:
        """The row-aligned variables, by name."""
        manifest = self._current().manifest
        return {
            name: VariableInfo(
                name, (manifest.rows, *v.shape), v.dtype, (manifest.schema.dim, *v.dims), v.chunks
            )
            for name, v in manifest.schema.variables.items()
        }

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the only variable."""
        return self.variables[self._current().variable_name(None)].shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the only variable."""
        return self.variables[self._current().variable_name(None)].dtype

    @property
    def dim(self) -> str:
        """The name of axis 0."""
        return self._current().manifest.schema.dim

    @property
    def compression(self) -> str | None:
        """The codec."""
        return self._current().manifest.schema.compression

    @property
    def merged(self) -> bool:
        """Whether this is a merged file."""
        return self._current().manifest.merged is not None

    @property
    def ids(self) -> Array | None:
        """The labels of the rows, or None."""
        return self._read(_read_ids)

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the store's attributes. Changing it stores nothing, and warns."""
        return AttrsCopy(decode_attrs(read_all_attrs(self._current())[ROOT]))

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """The partitions in order. In a merged file they all have its path."""
        return partitions_of(self._current())

    def __len__(self) -> int:
        return self._current().manifest.rows

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return text_view(self)

    def _repr_html_(self) -> str:
        return html_view(self)

    def flags(self) -> Array:
        """Read the flag of every row.

        Returns
        -------
        numpy.ndarray of str
            "initialized" for an unwritten row. A damaged partition raises `DamagedError`.

        Examples
        --------
        >>> h5d.store(np.arange(2), "run").flags().tolist()
        ['OK', 'OK']
        """
        return self._read(_read_flags)

    def status(self) -> Status:
        """Sort the partitions into done, pending and damaged, and count the flags.

        This reads no data, so it is quick and safe beside live writers; `verify` also finds corrupt chunks.

        Examples
        --------
        >>> status = h5d.create("run", (4,), "f4", partition_size=2).status()
        >>> len(status.done), len(status.pending), status.flags
        (0, 2, {'initialized': 4})
        """
        return self._read(status_of, lambda status: status.damaged)

    def pending(self) -> list[Partition]:
        """List the partitions that hold an unwritten row, with those too damaged to tell.

        Examples
        --------
        >>> len(h5d.create("run", (4,), "f4", partition_size=2).pending())
        2
        """
        status = self.status()
        return sorted((*status.pending, *status.damaged), key=lambda partition: partition.index)

    def verify(self, *, progress: bool | None = None, scheduler: Any = None) -> list[Problem]:
        """Decode every chunk, one task per partition, and list every problem found.

        Parameters
        ----------
        progress, scheduler
            As for `store`.

        Returns
        -------
        list of Problem
            Damage and unwritten rows. Empty when the store is sound and complete.

        Examples
        --------
        >>> s = h5d.store(np.arange(4), "run", partition_size=2)
        >>> s.partitions[1].path.unlink()
        >>> [(problem.kind, problem.start, problem.stop) for problem in s.verify()]
        [('damaged', 2, 4)]
        """
        return self._read(
            partial(problems_of, progress=progress, scheduler=scheduler),
            lambda problems: any(problem.kind == "damaged" for problem in problems),
        )

    def write(self, index: int, block: Any, *, flags: Any = "OK") -> None:
        """Write one whole partition. Unrelated processes may do this side by side, with no scheduler.

        Parameters
        ----------
        index : int
            The partition.
        block : array, or mapping of arrays by variable
            Exactly the partition's shape. A cast that would change a value is refused. An xarray object is
            placed by the names of its dimensions.
        flags : str or sequence of str
            One flag for all its rows, or one for each.

        Examples
        --------
        >>> s = h5d.create("run", (4,), "f4", partition_size=2)
        >>> s.write(1, [2.0, 3.5], flags=["OK", "saturated"])
        >>> s.flags().tolist()
        ['initialized', 'initialized', 'OK', 'saturated']
        """
        master = writable(self._current())
        number = as_integer(index)
        if number is None or not 0 <= number < master.count:
            raise SelectionError(
                f"{self._master} has no partition {index!r}; expected 0 to {master.count - 1}."
            )
        partition, schema = PartitionRef.of(master, number), master.manifest.schema
        blocks = _by_variable(master, block)
        if isinstance(block, Mapping):  # A Dataset's coordinates may be variables of the store.
            blocks |= {name: block[name] for name in getattr(block, "coords", ()) if name in schema.variables}
        if set(blocks) != set(schema.variables):
            raise ArgumentError(
                f"The block has the variables {list(blocks)}; expected {list(schema.variables)}."
            )
        blocks = as_stored(master, slice(*master.manifest.bounds[index : index + 2]), blocks)
        lazy = {name: value for name, value in blocks.items() if is_lazy(value)}
        for name, array in lazy.items():
            expected = (partition.header.rows, *schema.variables[name].shape)
            if array.shape != expected and not np.isnan(array.shape).any():
                raise ArgumentError(
                    f"Partition {index} of {name!r} has shape {array.shape}; expected {expected}."
                )
        blocks |= dask.compute(lazy)[0] if lazy else {}
        values: Any = conform(partition.header, blocks, f"Partition {index}")[0]
        regions = {name: (slice(None),) * array.ndim for name, array in values.items()}
        apply(partition, Edit(regions, values, slice(None), parse_flags(flags, partition.header.rows)))

    def set_flags(self, rows: Any, flag: Any) -> None:
        """Mark rows. Each partition concerned is rewritten.

        Parameters
        ----------
        rows : int, slice, mask or integers
            Rows that hold no data at all are refused, since a flag would make them pass as written.
            Flagging a partly written row accepts its fill values as data.
        flag : str or sequence of str
            One flag for all, or one for each. "initialized" makes rows unwritten again.

        Examples
        --------
        >>> s = h5d.store(np.arange(3), "run")
        >>> s.set_flags([0, 2], "bad")
        >>> s.flags().tolist()
        ['bad', 'OK', 'bad']
        """
        master = writable(self._current())
        index = parse_index(rows, master.manifest.rows, 0)[0]
        words, pick, bounds = parse_flags(flag, len(index)), Pick.of(index), master.manifest.bounds
        source, edits = master.source(master.manifest.schema.first), []
        for piece in source.touching(pick):
            inside = pick.clip(piece.start, piece.stop)
            partition = PartitionRef.of(master, int(np.searchsorted(bounds, piece.start)))
            edits.append((partition, Edit(rows=as_key(inside.source), flags=words[as_key(inside.target)])))
        for partition, edit in edits:
            check_flaggable(partition, edit)
        for partition, edit in edits:
            apply(partition, edit)

    def __getitem__(self, key: Any) -> da.Array:
        """A lazy Dask array: `s[10:20]`, or with several variables `s["name"]` and `s["name", 10:20]`."""
        name, key = _split_key(key)
        array = as_dask(View.of(self._current().source(name)))
        narrowed = index_loaded(array, key)
        if narrowed is not None:
            return narrowed
        if any(map(is_lazy, key if isinstance(key, tuple) else (key,))):
            refuse_under_planning("index with a Dask array", "compute() the index first")
        return array[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Write a window, one task per partition touched. A mapping as `value` writes several variables.

        The key indexes the stored axes, rows first. An xarray value is placed by the names of its dimensions.
        """
        name, key = _split_key(key)
        master = writable(self._current())
        values = _by_variable(master, value) if name is None else {name: value}
        write_region(master, key, as_stored(master, key, values), progress=False, scheduler=None)


def _read_ids(master: Master) -> Array | None:
    schema = master.manifest.schema
    return read_source(master.source(schema.dim)) if schema.ids else None


def _read_flags(master: Master) -> Array:
    pieces = master.pieces(master.manifest.schema.first)
    parts: Any = [np.array([], str), *map(piece_flags, pieces)]
    flags: Array = np.concatenate(parts)
    return flags


def _split_key(key: Any) -> tuple[str | None, Any]:
    if isinstance(key, str):
        return key, ()
    return (key[0], key[1:]) if isinstance(key, tuple) and key and isinstance(key[0], str) else (None, key)


def _by_variable(master: Master, value: Any) -> dict[str, Any]:
    return dict(flatten(dict(value))) if isinstance(value, Mapping) else {master.variable_name(None): value}
