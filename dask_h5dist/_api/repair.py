"""`repair`."""

from typing import Any

from dask_h5dist._api.handle import Store
from dask_h5dist._model.arguments import PathArg, StorageOptions, as_integer
from dask_h5dist._model.urls import with_options
from dask_h5dist._model.warn import warn
from dask_h5dist._store.repair.rebuild import repair_master
from dask_h5dist.errors import ArgumentError


def repair(
    path: PathArg, *, rows: int | None = None, ids: Any = None, storage_options: StorageOptions = None
) -> Store:
    """Rebuild a lost or damaged master. A sound master is left alone.

    It comes from its hidden copy, with the history and tags, if the partitions show that copy to be current.
    Otherwise it is made from the partitions. Their contents are not changed, and a damaged master is kept
    under a hidden name. The rows of a lost partition stay in the store, as damage. Files of other stores and
    of unfinished jobs are left out. A warning names each thing that was left out or could not be restored.

    Parameters
    ----------
    path : path
        The store's folder, template or master.
    rows : int, optional
        The store's length. It is asked for where the source's length was unknown and the partitions
        cannot show that the last of them is there.
    ids : array, optional
        The IDs of all rows, for when some were lost with their partition. Without them such a store
        comes back with no IDs.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    Store

    Notes
    -----
    If the newest copy is lost too, nothing shows a change that left no partition behind. Attributes, IDs and
    small static variables then come back as they were when the first partition was written, and if every
    partition of the last append is lost, only `rows` can tell. `rows` and `ids` are those of the root.

    Examples
    --------
    >>> s = h5d.store(np.arange(6), "run", partition_size=2, attrs={"unit": "mm"})
    >>> s.partitions[-1].path.unlink()
    >>> s.master.unlink()
    >>> s = h5d.repair("run")
    >>> len(s), s.attrs, [(problem.start, problem.stop) for problem in s.verify()]
    (6, {'unit': 'mm'}, [(4, 6)])
    """
    path = with_options(path, storage_options)
    if rows is not None and as_integer(rows) is None:
        raise ArgumentError(f"rows={rows!r}; expected the number of rows that the store had.")
    master, notes = repair_master(path, as_integer(rows), ids)
    for note in notes:
        warn(note)
    return Store(master)
