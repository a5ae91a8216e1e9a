"""What a `Store` and a `Transaction` have in common: describing, reading and changing a group."""

import posixpath
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import dask.array as da
import numpy as np

from dask_h5dist._api.assigning import as_stored, by_variable, whole_blocks
from dask_h5dist._api.health import partitions_of
from dask_h5dist._api.records import Partition, VariableInfo
from dask_h5dist._dask.compat import refuse_under_planning
from dask_h5dist._dask.eager import EagerArray
from dask_h5dist._dask.load import as_dask, index_loaded
from dask_h5dist._dask.regions import region_value, write_region
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._model.arguments import as_integer, some
from dask_h5dist._model.attributes import ROOT
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import parse_index
from dask_h5dist._model.values import parse_flags
from dask_h5dist._objects.attributes import decode_attrs, encode_attrs
from dask_h5dist._objects.attrs_copy import AttrsCopy
from dask_h5dist._read.flags import row_flags
from dask_h5dist._read.reader import read_source
from dask_h5dist._read.view import View
from dask_h5dist._store.changes import deleting, updating_attrs
from dask_h5dist._store.edits import Edit, PartitionRef, flag_edits
from dask_h5dist._store.master import retry_on_new_revision
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist._store.regions import Workspace, prepare, publish_drafts
from dask_h5dist._store.transaction import Transaction
from dask_h5dist._store.versions import require_sealed, require_versions
from dask_h5dist.errors import ArgumentError, DamagedError, SelectionError

_T = TypeVar("_T")


class Contents:
    def _current(self) -> Master:
        """The group, as it is now."""
        raise NotImplementedError

    def _writable(self) -> Master:
        """The same, if partitions may be written."""
        raise NotImplementedError

    def _editing(
        self, master: Master, message: str, *, explicit: bool = False
    ) -> AbstractContextManager[Transaction]:
        """The transaction for one change."""
        raise NotImplementedError

    def _changeable(self, what: str) -> Master:
        """The group, if the store can take a commit."""
        require_versions(self._current(), what)
        return self._writable()

    def _read(self, read: Callable[[Master], _T], should_retry: Callable[[_T], object] | None = None) -> _T:
        """Read one revision of the store. If later commits free it meanwhile, read the newest."""
        return retry_on_new_revision(
            read, self._current(), lambda _: self._current(), DamagedError, should_retry
        )

    @property
    def variables(self) -> dict[str, VariableInfo]:
        """The row-aligned variables, by name."""
        master = self._current()
        return {
            name: VariableInfo(name, master.shape_of(name), v.dtype, master.dims_of(name), v.chunks)
            for name, v in master.schema.variables.items()
        }

    @property
    def groups(self) -> list[str]:
        """The paths of the groups below this one, which have their own rows."""
        master = self._current()
        return [
            posixpath.relpath(f"/{g.group_path}", f"/{master.group_path}") for g in master.groups_within()[1:]
        ]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the only variable."""
        master = self._current()
        return master.shape_of(master.variable_name(None))

    @property
    def ndim(self) -> int:
        """The number of axes of the only variable."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the only variable."""
        master = self._current()
        return master.variable(master.variable_name(None)).dtype

    @property
    def dim(self) -> str:
        """The name of the dimension of the rows."""
        return self._current().schema.dim

    @property
    def compression(self) -> str | None:
        """The codec."""
        return self._current().schema.compression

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
        """A copy of the store's attributes. Changing it stores nothing, and warns; see `update_attrs`."""
        return AttrsCopy(decode_attrs(read_all_attrs(self._current())[ROOT]))

    @property
    def partitions(self) -> tuple[Partition, ...]:
        """The partitions of the rows, set by set and in C order. In a merged file they all have its path."""
        return partitions_of(self._current())

    def __len__(self) -> int:
        return self._current().rows

    def __bool__(self) -> bool:
        return True

    def __contains__(self, name: object) -> bool:
        """Whether a variable or group has this name. Anything but a string is looked for among the values."""
        if not isinstance(name, str):
            return name in np.asarray(self)
        master = self._current()
        group, own = master.locate(name.strip("/"))
        return own in group.schema.arrays if own else bool(name.strip("/"))

    def copy(self) -> EagerArray:
        """Fix the only variable at its present version, as an array that reads what is indexed at once.

        No data is copied. ``dask.array.from_array`` calls this, and so never mixes two versions.

        Examples
        --------
        >>> s = h5d.store(np.arange(3), "run")
        >>> before = s.copy()
        >>> s[0] = 7
        >>> before[:2], da.from_array(s).compute()
        (array([0, 1]), array([7, 1, 2]))
        """
        return EagerArray(View.of(self._current().source(None)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._read(lambda master: EagerArray(View.of(master.source(None))).__array__(dtype, copy))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """What NumPy would do without this method, by which Dask knows an array that it should `copy`."""
        if method == "at" or any(isinstance(out, Contents) for out in options.get("out", ())):
            return NotImplemented
        arrays = [np.asarray(each) if isinstance(each, Contents) else each for each in inputs]
        if isinstance(options.get("where"), Contents):
            options["where"] = np.asarray(options["where"])
        return getattr(ufunc, method)(*arrays, **options)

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
        master, number = self._writable(), as_integer(index)
        if number is None or not 0 <= number < len(master.partitions):
            raise SelectionError(
                f"{master.path} has no partition {index!r}; expected 0 to {len(master.partitions) - 1}."
            )
        partition = PartitionRef.of(master, master.partitions[number])
        values = whole_blocks(master, partition.header, block, f"Partition {index}")
        regions = {name: (slice(None),) * array.ndim for name, array in values.items()}
        edit = Edit(regions, values, slice(None), parse_flags(flags, partition.header.rows))
        self._apply(master, [(partition, edit)], f"write partition {number}")

    def _apply(self, master: Master, edits: list[tuple[PartitionRef, Edit]], message: str) -> None:
        with self._editing(master, message) as transaction:
            transaction.make_room(())
            workspace = Workspace.of(transaction, master.manifest)
            publish_drafts(transaction, master, [prepare(workspace, *edit) for edit in edits])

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
        master = self._writable()
        index = parse_index(rows, master.rows, 0)[0]
        if len(index) and not master.group.row_sets:
            raise ArgumentError(f"{master.path} has no variable with rows, so it can have no flags.")
        if edits := flag_edits(master, index, parse_flags(flag, len(index))):
            self._apply(master, edits, "set flags")

    def update_attrs(
        self, mapping: Mapping[str, Any], name: str | None = None, *, drop: Collection[str] = ()
    ) -> None:
        """Set attributes, and keep the others. No partition is written.

        Parameters
        ----------
        mapping : mapping
            The attributes, as `store` takes them.
        name : str, optional
            The variable or group that they belong to. By default they are the store's.
        drop : collection of str, optional
            Attributes to remove.

        Examples
        --------
        >>> s = h5d.store(np.arange(3), "run", attrs={"sample": "water", "note": "draft"})
        >>> s.update_attrs({"operator": "night shift"}, drop=["note"])
        >>> s.attrs
        {'sample': 'water', 'operator': 'night shift'}
        """
        if not isinstance(mapping, Mapping):
            raise ArgumentError(f"update_attrs got {mapping!r:.80}; expected a mapping of attributes.")
        group, owner = self._changeable("change the attributes of").locate(_checked_name(name or ""))
        change = updating_attrs(
            group, owner, encode_attrs(mapping), [drop] if isinstance(drop, str) else list(drop)
        )
        with self._editing(group, f"update the attributes of {name or 'the store'}") as transaction:
            transaction.add(change)

    def __getitem__(self, key: Any) -> da.Array:
        """A lazy Dask array: `s[10:20]`, or with several variables `s["name"]` and `s["name", 10:20]`."""
        name, key = _split_key(key)
        group, own = _variable_in(self._current(), name)
        array = as_dask(View.of(group.source(own)))
        narrowed = index_loaded(array, key)
        if narrowed is not None:
            return narrowed
        if any(map(is_lazy, key if isinstance(key, tuple) else (key,))):
            refuse_under_planning("index with a Dask array", "compute() the index first")
        return array[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Write a window, one task per partition touched. A mapping as `value` writes several variables.

        The key indexes the stored axes. An xarray value is placed by the names of its dimensions.
        """
        name, key = _split_key(key)
        master, regions = self._writable(), []
        for path, given in (by_variable(master, value) if name is None else {name: value}).items():
            group, inner = _variable_in(master, path)
            own = group.variable_name(inner)
            if region := region_value(group, own, key, as_stored(group, own, key, given)):
                regions.append(region)
        if not regions:
            return
        # Static variables in the master change by a commit, which must then take the partitions along.
        if has_statics := any(region.is_in_master for region in regions):
            require_sealed(master)
        message = f"write {some([region.master.full_name(region.name) for region in regions], 5)}"
        with self._editing(master, message, explicit=has_statics) as transaction:
            write_region(transaction, regions, progress=False, scheduler=None)

    def __delitem__(self, name: str) -> None:
        """Remove a variable or a group. Its partitions are freed with the versions that have it."""
        master = self._changeable("delete from")
        require_sealed(master)
        group, own = master.locate(_checked_name(name))
        if not own and group.group_path == master.group_path:
            raise ArgumentError(
                f"Cannot delete {name!r} from {master.path}; expected a variable or group in it."
            )
        change = deleting(group, own)
        with self._editing(group, f"delete {name}") as transaction:
            transaction.add(change)


def _checked_name(name: Any) -> str:
    if not isinstance(name, str):
        raise ArgumentError(f"{name!r:.80} is not the name of a variable or group.")
    return name.strip("/")


def _variable_in(master: Master, name: str | None) -> tuple[Master, str | None]:
    group, own = master.locate(name or "")
    return group, own or None


def _read_ids(master: Master) -> Array | None:
    schema = master.schema
    return read_source(master.source(schema.dim)) if schema.ids else None


def _read_flags(master: Master) -> Array:
    return row_flags(master.flag_pieces(), range(master.rows))


def _split_key(key: Any) -> tuple[str | None, Any]:
    if isinstance(key, str):
        return key, ()
    return (key[0], key[1:]) if isinstance(key, tuple) and key and isinstance(key[0], str) else (None, key)
