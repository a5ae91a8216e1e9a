"""`load` and `read`."""

from contextlib import suppress
from typing import Any

import dask.array as da

from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.parallel import read_view
from dask_h5dist._inputs.joined import open_source
from dask_h5dist._io.visit import afresh, remembering
from dask_h5dist._model.arguments import DatasetNames, Readable, StorageOptions, Unwritten
from dask_h5dist._model.dtypes import Array
from dask_h5dist._model.urls import with_options
from dask_h5dist._read.view import View
from dask_h5dist.errors import StaleError

_RETRIES = 10


@remembering()
def load(
    path: Readable,
    name: DatasetNames = None,
    *,
    rows: Any = None,
    roi: Any = (),
    chunks: Any = None,
    unwritten: Unwritten = "raise",
    fillvalue: Any = None,
    version: str | None = None,
    storage_options: StorageOptions = None,
) -> da.Array:
    """Open a store or any HDF5 data as a lazy Dask array.

    Only the chunks that are asked for get decoded, also when the result is indexed. The array holds
    paths, never open files, so it works on every scheduler.

    Parameters
    ----------
    path : path, Store, h5py.Dataset, h5py.File, or a list of them
        A store's folder, template or master, or any HDF5 file. A list (in its order), or a glob or
        folder (in natural order), is joined on axis 0. Each may be a URL, or a file of fsspec's.
        A `Store` brings its group and version. h5py's objects may be closed once this returns.
    name : str or list of str, optional
        The variable or dataset, with its group if it has one. It may be left out where there is only one.
        In ordinary files, a list of names (in its order) or a pattern such as "entry/data/data_*" (in
        natural order) is joined on axis 0, file by file.
    rows : slice, mask or integers, optional
        The rows to take, in any order, on whichever axis a store's variable has them. Each block reads its
        own rows, so a permutation of many small rows decodes chunks repeatedly: `shuffle` is made for that.
    roi : tuple, optional
        Indices for the other axes. Each applies to its own axis, as in h5py.
    chunks : optional
        Dask blocks, in any form that Dask takes. By default a store's blocks are its partitions, and
        other files get multiples of their stored chunks near Dask's ``array.chunk-size``.
    unwritten : {"raise", "allow", "drop"}
        What to do with rows that nobody has written. "allow" gives what is stored, and `fillvalue`
        where nothing is. "drop" leaves them out, and reads the flags now. Damage always raises.
    fillvalue : scalar, optional
        For "allow". By default the value given to `create`, or zero.
    version : str, optional
        A version or tag of a store. By default the newest. The array stays with the version it was opened on.
    storage_options : mapping or fsspec file system, optional
        For URLs. S3 takes s3fs's names: ``endpoint_url``, ``key``, ``secret``, ``token``, ``anon`` and
        ``profile``; the rest comes from AWS's variables and files. A web server takes ``headers``.
        Both take ``timeout`` and ``retries``. Other schemes, and a file system, are read through fsspec.

    Returns
    -------
    dask.array.Array
        Computing it raises `UnwrittenError` or `DamagedError` if the rows concerned are not sound, and
        `StaleError` if its version has been freed.

    Examples
    --------
    >>> _ = h5d.store(da.arange(12, chunks=6).reshape(4, 3), "run")
    >>> x = h5d.load("run")
    >>> x.chunks
    ((2, 2), (3,))
    >>> h5d.load("run", rows=[3, 0], roi=np.s_[1:]).compute()
    array([[10, 11],
           [ 1,  2]])
    """
    path = with_options(path, storage_options)
    return as_dask(View.of(open_source(path, name, version), rows, roi, unwritten, fillvalue), chunks)


def read(
    path: Readable,
    name: DatasetNames = None,
    *,
    rows: Any = None,
    roi: Any = (),
    out: Array | None = None,
    read_procs: int = 1,
    decomp_threads: int = -1,
    unwritten: Unwritten = "raise",
    fillvalue: Any = None,
    version: str | None = None,
    storage_options: StorageOptions = None,
) -> Array:
    """Read a store or any HDF5 data into memory, on all cores.

    Parameters
    ----------
    path, name, rows, roi, unwritten, fillvalue, version
        As for `load`.
    out : numpy.ndarray, optional
        The array to fill. It must have the result's shape, and a type that holds every value.
    read_procs : int
        Processes that read side by side, which can help on a parallel file system; -1 chooses. They
        fill an array from `allocate_shared` directly, and any other by way of a copy.
    decomp_threads : int
        Threads that decode, in each process; -1 shares out the cores that we may use.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    numpy.ndarray
        `out`, if it was given.

    Examples
    --------
    >>> _ = h5d.store(np.arange(12).reshape(4, 3), "run")
    >>> h5d.read("run", rows=slice(1, 3), roi=0)
    array([3, 6])
    """
    path = with_options(path, storage_options)

    @afresh()
    def attempt() -> Array:
        view = View.of(open_source(path, name, version), rows, roi, unwritten, fillvalue)
        return read_view(view, out, read_procs, decomp_threads)

    for _ in range(_RETRIES):
        # If writers have freed the version during the read, another is the newest now.
        with suppress(StaleError):
            return attempt()
    return attempt()
