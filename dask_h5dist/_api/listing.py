"""`list_datasets`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from dask_h5dist._inputs.discover import list_inputs
from dask_h5dist._inputs.listing import list_arrays
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.arguments import Readable, StorageOptions
from dask_h5dist._model.urls import with_options


@dataclass(frozen=True, slots=True)
class DatasetInfo:
    """One dataset, and the way that `load` and `read` take to it.

    Attributes
    ----------
    file : pathlib.Path
    name : str
        With its group, if it has one.
    shape, dtype
        As `load` gives them. None behind a broken link.
    chunks : tuple of int or None
        The stored chunks; of a virtual dataset, those of its first source.
    filters : tuple of str
        In the order of writing.
    reader : {"fast", "h5py", "none"}
        "fast" reads and decodes on all cores, "h5py" on one at a time; "none" cannot be read.
    reason : str
        Why.

    Examples
    --------
    >>> _ = h5d.store(np.zeros((4, 3)), "run")
    >>> h5d.list_datasets("run")[0].filters
    ('shuffle', 'gzip')
    """

    file: Path
    name: str
    shape: tuple[int, ...] | None
    dtype: np.dtype[Any] | None
    chunks: tuple[int, ...] | None
    filters: tuple[str, ...]
    reader: Literal["fast", "h5py", "none"]
    reason: str


@remembering()
def list_datasets(
    path: Readable, *, version: str | None = None, storage_options: StorageOptions = None
) -> list[DatasetInfo]:
    """List the datasets of HDF5 files or of a store, and say how each would be read.

    Parameters
    ----------
    path : path, Store, h5py.Dataset, h5py.File, or a list of them
        As for `load`.
    version : str, optional
        As for `load`.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    list of DatasetInfo
        File by file. A dataset that cannot be read is listed too, with the reason.

    Examples
    --------
    >>> import h5py
    >>> with h5py.File("scan.h5", "w") as file:
    ...     _ = file.create_dataset("frames", data=np.ones((4, 3)), compression="gzip")
    ...     file["title"] = "a scan"
    >>> [(entry.name, entry.reader, entry.reason) for entry in h5d.list_datasets("scan.h5")]
    [('frames', 'fast', 'chunks decoded in parallel'), ('title', 'h5py', 'scalar')]
    """
    path = with_options(path, storage_options)
    found = []
    for item in list_inputs(path, version):
        found += [DatasetInfo(item.path, e.name, e.shape, e.dtype, *e.coding) for e in list_arrays(item)]
    return found
