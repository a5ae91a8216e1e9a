"""`open_dataset` and `open_dataarray`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xarray as xr

from dask_h5dist._io.visit import remembering
from dask_h5dist._model.arguments import DatasetNames, Readable, StorageOptions, Unwritten
from dask_h5dist._model.master import Master
from dask_h5dist._model.urls import with_options
from dask_h5dist._xarray.decode import dask_dataset
from dask_h5dist._xarray.from_store import store_catalogue
from dask_h5dist._xarray.opening import open_catalogue
from dask_h5dist._xarray.options import Options
from dask_h5dist._xarray.store_decoding import decoders_for, with_decoding


@remembering()
def open_dataset(
    path: Readable,
    name: DatasetNames = None,
    *,
    dim: str | None = None,
    ids: Any = None,
    extra_dims: Sequence[str] | Mapping[str, str] | None = None,
    rows: Any = None,
    roi: Any = (),
    chunks: int | str | Mapping[str, Any] | None = None,
    flags: bool = False,
    fields: bool | None = None,
    drop_variables: str | Iterable[str] | None = None,
    decode_cf: bool | None = None,
    unwritten: Unwritten = "raise",
    fillvalue: Any = None,
    version: str | None = None,
    storage_options: StorageOptions = None,
) -> xr.Dataset:
    """Open a store or any HDF5 data as a Dataset of Dask arrays, with its rows labelled by their IDs.

    A Dataset that was stored comes back identical. Labels are read now, and data when it is computed.

    Parameters
    ----------
    path : path, Store, h5py.Dataset, or a list of them
        As for `load`. Several inputs are joined along their rows.
    name : str, optional
        One variable or dataset to open with its coordinates, or a group. By default the variables or
        datasets at the root. `xarray.open_datatree` with ``engine="h5dist"`` opens all groups.
        Datasets of several names are joined as in `load`, into the variable "data".
    dim : str, optional
        A name for axis 0, which is otherwise the stored one or "sample". In a netCDF file it may instead
        say which dimension is the rows.
    ids : array or str, optional
        A label for each row, or the name of the dataset or field that holds them. They replace stored IDs.
        A name without a leading slash is first looked for in and beside what is opened.
    extra_dims : sequence or mapping of str, optional
        Names for the other axes that `roi` leaves, or new names by old. Axes that the file does not name
        are "dim_0", "dim_1" and so on.
    rows : slice, mask or integers, optional
        The rows to take, by position.
    roi : tuple or mapping, optional
        Indices for the other axes of the variable that has most, or by dimension. They apply to every
        variable with those dimensions.
    chunks : int, str or mapping by dimension, optional
        Dask blocks. By default a store has one block per partition.
    flags : bool
        Whether to read the flags now, as the coordinate "flags".
    fields : bool, optional
        Whether each field of a record becomes a variable. By default it does if the records are all there
        is, unless they were stored as part of a Dataset.
    drop_variables : str or iterable of str, optional
        Variables to leave out.
    decode_cf : bool, optional
        Whether to apply CF's attributes for fill values, scaling and times. By default only in netCDF files,
        and to the variables that a store has encoded.
    unwritten : {"raise", "allow", "drop"}
        As for `load`.
    fillvalue : scalar, or mapping of them by variable, optional
        For "allow". A scalar applies to every data variable with rows.
    version : str, optional
        As for `load`.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    xarray.Dataset

    See Also
    --------
    open_dataarray, select_ids, align_ids

    Examples
    --------
    >>> columns = {"image": np.ones((4, 2, 3)), "energy": np.array([9.1, 9.2, 9.3, 9.4])}
    >>> _ = h5d.store(columns, "run", ids=[100, 101, 103, 104], dim="trainId", partition_size=2)
    >>> ds = h5d.open_dataset("run", extra_dims=["y", "x"])
    >>> ds.image.dims, ds.image.chunks
    (('trainId', 'y', 'x'), ((2, 2), (2,), (3,)))
    >>> float(ds.energy.sel(trainId=103))
    9.3
    """
    path = with_options(path, storage_options)
    options = Options.from_arguments(locals(), decoders=decoders_for(decode_cf))
    return dask_dataset(open_catalogue(path, options), chunks, decode_cf)


@remembering()
def open_dataarray(
    path: Readable,
    name: DatasetNames = None,
    *,
    dim: str | None = None,
    ids: Any = None,
    extra_dims: Sequence[str] | Mapping[str, str] | None = None,
    rows: Any = None,
    roi: Any = (),
    chunks: int | str | Mapping[str, Any] | None = None,
    flags: bool = False,
    decode_cf: bool | None = None,
    unwritten: Unwritten = "raise",
    fillvalue: Any = None,
    version: str | None = None,
    storage_options: StorageOptions = None,
) -> xr.DataArray:
    """Open one array of a store or any HDF5 file as a lazy DataArray, with its coordinates.

    Parameters
    ----------
    path, dim, ids, extra_dims, rows, roi, chunks, flags, decode_cf, unwritten, fillvalue, version
        As for `open_dataset`.
    name : str, optional
        The variable or dataset, with its group if it has one. The group alone, or nothing for the root,
        will do where there is only one besides the coordinates.
    storage_options : mapping or fsspec file system, optional
        As for `load`.

    Returns
    -------
    xarray.DataArray
        Unless the store was written from a Dataset, it also has the store's attributes.

    Examples
    --------
    >>> import h5py
    >>> with h5py.File("scan.h5", "w") as file:
    ...     file["frames"], file["train"] = np.arange(24).reshape(3, 2, 4), [7, 8, 9]
    >>> x = h5d.open_dataarray("scan.h5", "frames", dim="trainId", ids="train", roi=0, extra_dims=["x"])
    >>> x.dims, x.sel(trainId=8).values
    (('trainId', 'x'), array([ 8,  9, 10, 11]))
    """
    path = with_options(path, storage_options)
    catalogue = open_catalogue(
        path, Options.from_arguments(locals(), one_array=True, decoders=decoders_for(decode_cf))
    )
    ((variable, own_name),) = catalogue.array_name.items()
    array = dask_dataset(catalogue, chunks, decode_cf)[variable]
    array.name = own_name
    return array.assign_attrs(catalogue.attrs) if catalogue.is_store and not catalogue.is_dataset else array


@remembering()
def group_dataset(group: Master, *, decode_cf: bool | None) -> xr.Dataset:
    """As `open_dataset`, for one group of one version."""
    catalogue = store_catalogue(group, None, lead_first=False, flags=False)
    return dask_dataset(with_decoding(catalogue, decoders_for(decode_cf)), None, decode_cf)
