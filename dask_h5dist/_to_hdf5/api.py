"""`to_hdf5`."""

from collections.abc import Mapping
from typing import Any

from dask_h5dist._hdf5.attrs import Encoded
from dask_h5dist._model.arguments import Compression
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._to_hdf5.graph import write_single
from dask_h5dist._to_hdf5.region import as_in_dataset
from dask_h5dist.errors import ArgumentError, UnsupportedError


def to_hdf5(
    source: Any,
    file: Any,
    name: str = "data",
    *,
    region: Any = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    attrs: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
) -> Any:
    """Write an array as one dataset of one HDF5 file, from any scheduler.

    The workers compress their blocks into scratch files beside `file`, and one last step moves the
    compressed bytes in. A new file appears whole or not at all. In an existing file a new dataset gets
    its name only once it is whole, and the rest is left alone.

    Parameters
    ----------
    source : array
        A Dask or NumPy array, with blocks of any shape.
    file : path or h5py.Group
        A file, which is created if need be, or a group that is open for writing.
    name : str
        The dataset. Missing groups above it are created.
    region : tuple of slices and integers, optional
        Write this window of an existing dataset, in that dataset's type, chunks and codec. This edits
        the file in place: **a crash during the last step can leave a mix of old and new values that
        nothing marks, or a file that HDF5 cannot open.** A store has no such risk.
    compression, chunks, compute, progress, scheduler
        As for `store`.
    attrs : mapping, optional
        Attributes of a new dataset: numbers, strings and flat sequences of them.
    overwrite : bool
        Whether a new dataset may replace one of the same name.

    Returns
    -------
    pathlib.Path
        The file, or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Examples
    --------
    >>> _ = h5d.to_hdf5(da.zeros(6, chunks=2), "one.h5", "entry/x")
    >>> _ = h5d.to_hdf5(da.ones(2), "one.h5", "entry/x", region=np.s_[1:3])
    >>> h5d.read("one.h5")
    array([0., 1., 1., 0., 0., 0.])
    """
    plain = encode_attrs(attrs)
    if strange := [key for key, value in plain.items() if isinstance(value, Encoded)]:
        raise UnsupportedError(f"attrs[{strange[0]!r}] cannot be an HDF5 attribute; a store can hold it.")
    if region is not None and (plain or chunks is not None or overwrite):
        raise ArgumentError("attrs, chunks and overwrite are for a new dataset; leave them out with region=.")
    return write_single(
        source if region is None else as_in_dataset(file, name, region, source),
        file,
        name,
        region=region,
        compression=compression,
        chunks=chunks,
        attrs=plain,
        overwrite=overwrite,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )
