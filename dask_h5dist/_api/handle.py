"""The `Store` class."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from dask_h5dist._api.contents import Contents
from dask_h5dist._api.display import html_view, text_view
from dask_h5dist._api.health import problems_of, status_of
from dask_h5dist._api.records import Partition, Problem, Status, VersionInfo
from dask_h5dist._api.transaction import Transaction
from dask_h5dist._inputs.container import StoreContainer
from dask_h5dist._model.arguments import PathArg, StorageOptions, parse_count
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import parse_group
from dask_h5dist._model.urls import with_options
from dask_h5dist._store import transaction as core
from dask_h5dist._store import versions
from dask_h5dist._store.commit import history_of
from dask_h5dist._store.locate import MasterCache, open_master
from dask_h5dist._store.regions import writable
from dask_h5dist.errors import ArgumentError


class Store(Contents):
    """A store on disk, or a merged file: its description, flags and health, and writing to it.

    It holds no open file, can be pickled, and follows the store as other processes change it. The functions
    that read take it in place of a path, with its group and version. If it has one variable, so do
    ``numpy.asarray`` and ``dask.array.from_array``. `merge`, `copy` and `shuffle` take its `path`.

    Parameters
    ----------
    path : path
        The store's folder, template or master, a merged file, or a dataset of skerch's.
    version : str, optional
        A version from `history`, or a tag. The store is then pinned to it, and read-only.
    group : str, optional
        The group to describe and write, in place of the root.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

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

    def __init__(
        self,
        path: PathArg,
        version: str | None = None,
        *,
        group: str | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        path = with_options(path, storage_options)
        newest = open_master(path)
        self.__setstate__({"_master": newest.path, "_group": parse_group(group)})
        self._cache = MasterCache(newest)
        self._version = None if version is None else versions.kept_version(newest, version)
        self._within(newest)

    def __getstate__(self) -> dict[str, Any]:
        return {"_master": self._master, "_version": self._version, "_group": self._group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._master: Path = state["_master"]
        self._version, self._group = state.get("_version"), state.get("_group", "")
        self._cache = MasterCache(self._master)
        self._known: tuple[Master, Master] | None = None

    def _within(self, newest: Master) -> Master:
        """This handle's version and group."""
        known = self._known
        # Like a lazy array, a pinned handle reads on until a file that it needs has been freed.
        is_unlisted = self._version is not None and self._version not in newest.manifest.versions
        if known is None or (known[0] is not newest and not (is_unlisted and known[1].index)):
            known = self._known = newest, versions.at_version(newest, self._version).at(self._group)
        return known[1]

    def _current(self) -> Master:
        return self._within(self._cache.current())

    def _h5dist_container(self) -> StoreContainer:
        return StoreContainer(self._current(), is_pinned=self._version is not None)

    def _newest(self) -> Master:
        """The root of the store, for a change to it."""
        if self._version is not None:
            raise ArgumentError(
                f"This handle is pinned to the version {self._version} of {self._master}, and is read-only; "
                "open the store without a version."
            )
        return self._cache.current()

    def _writable(self) -> Master:
        return writable(self._within(self._newest()))

    def _editing(
        self, master: Master, message: str, *, explicit: bool = False
    ) -> AbstractContextManager[core.Transaction]:
        return core.Transaction(master, message, explicit=explicit)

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
    def group(self) -> str:
        """The path of the group that this handle is for. It is empty for the root."""
        return str(self._group)

    @property
    def version(self) -> str:
        """The version that this handle shows: the newest, unless it is pinned."""
        return self._current().manifest.version

    def __repr__(self) -> str:
        return text_view(self)

    def _repr_html_(self) -> str:
        return html_view(self)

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

        Those of static variables and of the groups below come last, and `write` takes only this group's.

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

    @contextmanager
    def transaction(self, message: str = "") -> Iterator[Transaction]:
        """Make several changes in one commit, or none if the block raises.

        Parameters
        ----------
        message : str
            What `history` is to say of the new version.

        Yields
        ------
        Transaction

        Raises
        ------
        ConflictError
            If another writer has changed the same partitions or variables meanwhile. Nothing is then kept.

        Examples
        --------
        >>> s = h5d.store(np.zeros(4), "run", partition_size=2)
        >>> with s.transaction("first and last") as t:
        ...     t[0] = 1.0
        ...     t[-1] = 4.0
        >>> h5d.read("run")
        array([1., 0., 0., 4.])
        """
        if not isinstance(message, str):
            raise ArgumentError(f"message={message!r:.80}; expected a string.")
        master = self._changeable("begin a transaction on")
        versions.require_sealed(master)
        with core.Transaction(master, message, explicit=True) as transaction:
            yield Transaction(transaction, self._group)

    def history(self) -> list[VersionInfo]:
        """List the versions that the store keeps, newest first.

        A commit keeps the version before it, and the next job frees that before it writes. `tag` and `keep`
        make versions stay.

        Examples
        --------
        >>> s = h5d.store(np.zeros(4), "run")
        >>> s[0] = 1.0
        >>> [entry.message for entry in s.history()]
        ['write data', 'create']
        """
        newest = self._cache.current()
        tags = newest.manifest.version_tags
        return [
            VersionInfo(
                entry["version"],
                datetime.fromisoformat(entry["time"]),
                entry["message"],
                tuple(name for name, version in tags.items() if version == entry["version"]),
            )
            for entry in history_of(newest)
        ]

    def tag(self, name: str, version: str | None = None) -> None:
        """Give a version a name, and keep it until `untag`.

        Parameters
        ----------
        name : str
            It must not name another version already.
        version : str, optional
            A version that is still kept. By default the newest.

        Examples
        --------
        >>> s = h5d.store(np.arange(3), "run")
        >>> s.tag("raw")
        >>> s[:] = 0
        >>> h5d.read("run", version="raw")
        array([0, 1, 2])
        """
        versions.tag_version(self._newest(), name, version)

    def untag(self, name: str) -> None:
        """Remove a tag. The next job, or `vacuum`, may then free its version.

        Examples
        --------
        >>> s = h5d.store(np.arange(3), "run")
        >>> s.tag("raw")
        >>> s.untag("raw")
        >>> s.history()[0].tags
        ()
        """
        versions.untag_version(self._newest(), name)

    def restore(self, version: str) -> None:
        """Commit a new version with the contents of a kept one, in all groups. No partition is copied.

        Parameters
        ----------
        version : str
            A version from `history`, or a tag.

        Examples
        --------
        >>> s = h5d.store(np.arange(3), "run")
        >>> s[:] = 0
        >>> s.restore(s.history()[1].version)
        >>> h5d.read("run")
        array([0, 1, 2])
        """
        versions.restore_version(self._newest(), version)

    def keep(self, n: int) -> None:
        """From now on, never free the `n` newest versions. A new store has 1.

        Examples
        --------
        >>> s = h5d.store(np.zeros(2), "run")
        >>> s.keep(3)
        >>> for value in range(5):
        ...     s[0] = value
        >>> len(s.history())
        3
        """
        versions.keep_versions(self._newest(), parse_count(n, "n", 1))

    def vacuum(self) -> None:
        """Free every version but the newest, the tagged and those within `keep`.

        It also removes the files of jobs that have died or failed, which then cannot be resumed.

        Examples
        --------
        >>> s = h5d.store(np.zeros(2), "run")
        >>> s[0] = 1.0
        >>> s.vacuum()
        >>> len(s.history())
        1
        """
        versions.vacuum(self._newest())
