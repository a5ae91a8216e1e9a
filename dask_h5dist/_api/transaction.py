"""The `Transaction` class."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from dask_h5dist._api.contents import Contents
from dask_h5dist._api.options import StoreOptions
from dask_h5dist._api.writing import write_source
from dask_h5dist._model.arguments import (
    Compression,
    Encoding,
    PartitionSize,
    Region,
    StoreMode,
    with_overwrite,
)
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import parse_group
from dask_h5dist._store import transaction as core
from dask_h5dist._store.locate import Target


class Transaction(Contents):
    """Changes to a store that are committed together, or not at all. `Store.transaction` makes one.

    It is read and written as a `Store` is, and shows its own changes. Nobody else sees them before the
    commit.

    Examples
    --------
    >>> s = h5d.store({"tas": np.zeros(4)}, "run", partition_size=2)
    >>> with s.transaction("recalibrate") as t:
    ...     t["tas", 1:3] = 5.0
    ...     t.store({"error": t["tas"] / 10}, mode="a")
    ...     t.update_attrs({"calibration": 2})
    >>> h5d.read("run", "error"), s.history()[0].message
    (array([0. , 0.5, 0.5, 0. ]), 'recalibrate')
    """

    def __init__(self, transaction: core.Transaction, group: str) -> None:
        self._transaction, self._group = transaction, group

    def _current(self) -> Master:
        return self._transaction.draft().at(self._group)

    def _writable(self) -> Master:
        return self._current()

    @contextmanager
    def _editing(self, master: Master, message: str, *, explicit: bool = False) -> Iterator[core.Transaction]:
        with self._transaction.savepoint():
            yield self._transaction

    def __repr__(self) -> str:
        return f"<Transaction on {str(self._transaction.path)!r}>"

    def store(
        self,
        source: Any,
        *,
        mode: StoreMode = "w-",
        overwrite: bool = False,
        group: str | None = None,
        ids: Any = None,
        dim: str | None = None,
        attrs: Mapping[str, Any] | None = None,
        partition_size: PartitionSize | None = None,
        compression: Compression = "gzip",
        chunks: Any = None,
        progress: bool | None = None,
        scheduler: Any = None,
        flags: Any = None,
        append_dim: str | None = None,
        region: Region | None = None,
        encoding: Encoding | None = None,
        unlimited_dims: Any = None,
    ) -> None:
        """Write a source now, to join the store at the commit.

        Parameters
        ----------
        source, mode, group, ids, dim, attrs, partition_size, compression, chunks, progress, scheduler, flags
            As for `store`, except that no job can be resumed.
        overwrite, append_dim, region, encoding, unlimited_dims
            As for `store`.

        Examples
        --------
        >>> s = h5d.store(np.arange(2), "run")
        >>> with s.transaction() as t:
        ...     t.store(np.arange(2, 5), mode="append")
        ...     len(t), len(s)
        (5, 2)
        """
        mode = with_overwrite(mode, overwrite)
        options = StoreOptions.from_arguments(locals())
        target = Target(self._transaction.draft(), posixpath.join(self._group, parse_group(group)).strip("/"))
        write_source(source, target, options, str, self._transaction)
