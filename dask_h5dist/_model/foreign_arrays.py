"""The arrays of other libraries: what each kind holds besides its values, and how to get those unchanged.

Types are recognised by the names of their classes, so that none of the libraries is imported.
"""

import base64
import math
from collections.abc import Iterator, Mapping, MappingView, Set
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from dask_h5dist._model.attributes import FILLS, LIMITS, PACKING
from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import UnsupportedError

_PANDAS_COLUMNS = ("pandas.Series", "pandas.Index", "pandas.ExtensionArray")
_ON_DISK = ("h5py.Dataset", "zarr.Array", "h5netcdf.BaseVariable", "netCDF4.Variable")
_PACKING = (*PACKING, "_Unsigned")


@lru_cache(maxsize=256)
def _lineage(cls: type) -> frozenset[str]:
    return frozenset(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in cls.__mro__)


def is_a(value: Any, *kinds: str) -> bool:
    """Whether a value is an instance of one of these classes, each named as "package.Class"."""
    cls: type = type(value)
    return not _lineage(cls).isdisjoint(kinds)


def refusal(value: Any, what: str, reason: str) -> UnsupportedError:
    cls = type(value)
    name = f"{cls.__module__.partition('.')[0]}.{cls.__name__}".removeprefix("builtins.")
    return UnsupportedError(f"{what} is of type {name}, {reason}.")


def declared_shape(value: Any) -> tuple[int, ...] | None:
    """The shape of an array or range, if it is known without reading or computing anything."""
    if isinstance(value, range):
        return ((value[-1] - value[0]) // value.step + 1 if value else 0,)  # len() overflows.
    shape = getattr(value, "shape", None)
    is_known = isinstance(shape, tuple) and all(isinstance(size, int | np.integer) for size in shape)
    return shape if is_known else None


def check_room(value: Any, what: str) -> None:
    """Refuse a range or lazy array that memory cannot hold, before any of it is computed."""
    shape = declared_shape(value) or ()
    try:
        np.empty(shape, f"V{getattr(getattr(value, 'dtype', None), 'itemsize', 8)}")  # No page is touched.
    except (MemoryError, ValueError):
        raise UnsupportedError(
            f"{what} has {math.prod(shape):,} items, too many to hold in memory; check its length."
        ) from None


def check_mask(mask: Any, what: str) -> None:
    if np.ascontiguousarray(mask).view(bool).any():
        raise UnsupportedError(
            f"{what} has masked cells, which HDF5 cannot hold; store its filled() values, "
            "and the mask as a second variable."
        )


def check_mapping(tree: Any, what: str) -> None:
    """Refuse a hierarchy that holds more than its members' names and values."""
    if is_a(tree, "xarray.DataTree"):
        raise refusal(tree, what, "whose groups would be lost here; pass it to store() on its own")
    if is_a(tree, "zarr.Group") and not isinstance(tree, Mapping):
        raise refusal(tree, what, "a group; store xarray.open_zarr() of it, or a dict of its arrays")
    if is_a(tree, "netCDF4.Dataset", "h5netcdf.Group"):
        raise refusal(tree, what, "a group; use h5d.convert() or h5d.open_dataset() on its file")
    if is_a(tree, "h5py.Group", "zarr.Group"):
        has_scales = any("DIMENSION_LIST" in getattr(member, "attrs", ()) for member in tree.values())
        if len(tree.attrs) or has_scales:
            raise refusal(
                tree,
                what,
                "a group whose attributes or dimension scales would be lost; "
                "use h5d.convert() or h5d.structured.open() on its file",
            )


def is_on_disk(value: Any) -> bool:
    return is_a(value, *_ON_DISK)


def is_xarray(value: Any) -> bool:
    return is_a(value, "xarray.DataArray", "xarray.Variable")


def has_index(value: Any) -> bool:
    return is_a(value, "pandas.Series", "pandas.DataFrame")


def is_auto_unpacked(value: Any) -> bool:
    """Whether an array on disk is packed, and its library unpacks it as it reads."""
    return is_a(value, "netCDF4.Variable") and value.scale and not set(_PACKING).isdisjoint(value.ncattrs())


def disk_attrs(dataset: Any) -> Mapping[str, Any]:
    """The attributes of an array on disk, less those that its library applies as it reads."""
    if is_a(dataset, "zarr.Array") and dataset.dtype.kind == "f":
        attrs = dict(dataset.attrs)
        if isinstance(fill := attrs.get("_FillValue"), str):  # xarray writes a double in base 64.
            attrs["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8").astype(dataset.dtype)[0]
        return attrs
    if not is_a(dataset, "netCDF4.Variable"):
        return dataset.attrs  # type: ignore[no-any-return]
    applied = (*_PACKING, *FILLS, *LIMITS) if is_auto_unpacked(dataset) else ()
    return {name: dataset.getncattr(name) for name in dataset.ncattrs() if name not in applied}


def disk_dims(dataset: Any) -> tuple[str, ...]:
    """The names of the axes of a netCDF or Zarr array, if it has any."""
    if not is_a(dataset, "zarr.Array"):
        return tuple(dataset.dimensions)
    names = getattr(getattr(dataset, "metadata", None), "dimension_names", None)
    return tuple(map(str, names or dataset.attrs.get("_ARRAY_DIMENSIONS", ())))


def read_whole(dataset: Any, what: str) -> Any:
    """The values of an array on disk, with their mask if its library gives one."""
    check_room(dataset, what)
    return np.asanyarray(dataset)


def _from_disk(dataset: Any, what: str) -> Any:
    attrs = disk_attrs(dataset)
    remedy = "which would be lost; decode it with h5d.open_dataarray(), or pass its raw values, dataset[...]"
    for name in _PACKING:
        if name in attrs:
            raise refusal(dataset, what, f"with the attribute {name!r}, {remedy}")
    values = read_whole(dataset, what)
    for name in FILLS:
        if name in attrs and not np.ma.is_masked(values) and np.isin(values, attrs[name]).any():
            raise refusal(dataset, what, f"with gaps marked by {name!r}, {remedy}")
    return values


def _check_column(column: Any, what: str, *, gaps: bool, zone: Any) -> None:
    if gaps:
        raise refusal(
            column,
            what,
            f"with missing values that its dtype {getattr(column, 'dtype', None) or column.type} marks and "
            "NumPy's cannot; fill them, and store where they were as a second variable",
        )
    if zone:
        raise refusal(column, what, f"whose time zone {zone} would be lost; convert it to UTC without a zone")


def _from_pandas(column: Any, what: str) -> Any:
    dtype = column.dtype
    if is_a(dtype, "pandas.SparseDtype") and dtype.kind in "biu":
        _check_column(column, what, gaps=bool(np.any(column.isna())), zone=None)
        return np.asarray(column, dtype.subtype)
    if isinstance(dtype, np.dtype) or is_a(dtype, "pandas.SparseDtype", "pandas.NumpyEADtype"):
        return np.asarray(column)
    if is_a(dtype, "pandas.PeriodDtype", "pandas.IntervalDtype"):
        raise refusal(column, what, f"with the dtype {dtype}, which HDF5 lacks; use its start or its text")
    zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
    _check_column(column, what, gaps=bool(column.isna().any()), zone=zone)
    if not is_a(dtype, "pandas.CategoricalDtype"):
        return np.asarray(column, dtype.numpy_dtype if dtype.kind in "biuf" else None)
    if dtype.ordered:
        raise refusal(column, what, "whose categories have an order that would be lost; store their codes")
    return column.astype(dtype.categories.dtype)


def is_numbered(index: Any) -> bool:
    """Whether a pandas index only counts the rows or columns, and so labels nothing."""
    if index.name is not None or index.nlevels > 1 or index.dtype.kind not in "iu":
        return False
    return bool(np.array_equal(index, np.arange(len(index))))


def is_matrix(frame: Any) -> bool:
    """Whether a DataFrame's columns have no names and one NumPy type."""
    dtypes = set(frame.dtypes)
    return is_numbered(frame.columns) and len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype)


def has_labels(value: Any) -> bool:
    """Whether an xarray or pandas array has more than its values and the labels that its library makes up."""
    if has_index(value):
        return bool(value.attrs) or not is_numbered(value.index)
    if not is_xarray(value):
        return False
    made_up = tuple(f"dim_{axis}" for axis in range(value.ndim))
    return bool(value.dims != made_up or value.attrs or getattr(value, "coords", None))


def _from_polars(column: Any, what: str) -> Array:
    cells = column
    while is_a(cells.dtype, "polars.Array"):
        cells = cells.explode()
    _check_column(column, what, gaps=cells.null_count() > 0, zone=getattr(cells.dtype, "time_zone", None))
    values: Array = np.asarray(column)
    if cells.dtype.is_nested() or (cells.dtype.is_integer() and values.dtype.kind not in "iu"):
        raise refusal(column, what, f"and NumPy has no type like {column.dtype}; cast or unnest it")
    return values


def _from_array_like(value: Any, what: str) -> Any:
    for name in ("units", "unit"):
        if getattr(value, name, None) is not None:
            raise refusal(value, what, "whose units would be lost; store its numbers, and the units in attrs")
    if isinstance(coords := getattr(value, "coords", None), Mapping) and coords:
        raise refusal(value, what, "whose coordinates would be lost; convert it to an xarray.DataArray")
    if isinstance(mask := getattr(value, "mask", None), np.ndarray | np.bool_ | bool):
        check_mask(np.asarray(mask, None if isinstance(value, np.ndarray) else bool), what)
    if is_a(value, "torch.MaskedTensor"):
        check_mask(~np.asarray(value.get_mask()), what)
    values = np.asanyarray(value)
    declared = getattr(value, "dtype", None)
    if isinstance(declared, np.dtype) and not np.can_cast(declared, values.dtype, "equiv"):
        raise refusal(
            value, what, f"which holds {declared} but gives NumPy {values.dtype}; convert it yourself"
        )
    if isinstance(values, np.ma.MaskedArray):
        check_mask(np.ma.getmaskarray(values), what)
    return np.asarray(values) if values is value else values


def unwrap(value: Any, what: str) -> Any:
    """One step towards a NumPy array: what `value` wraps, unless that would lose a part of it."""
    cls = type(value)
    if isinstance(value, np.ndarray) and cls.__module__.partition(".")[0] == "numpy":
        check_mask(np.ma.getmask(value), what)
        return np.asarray(value)
    check_mapping(value, what)
    if is_xarray(value):
        return value.data
    if is_a(value, "dask_h5dist.Store") and (value.attrs or value.ids is not None):
        raise refusal(value, what, "whose IDs or attributes would be lost; use h5d.convert(), or its [...]")
    if is_a(value, "dask.Array", "dask.Series", "dask_expr.Series"):
        check_room(value, what)
        return value.compute()
    if is_a(value, *_PANDAS_COLUMNS):
        return _from_pandas(value, what)
    if is_a(value, "pandas.DataFrame") and is_matrix(value):
        return value.to_numpy()
    if is_on_disk(value):
        return _from_disk(value, what)
    if is_a(value, "pyarrow.Array", "pyarrow.ChunkedArray"):
        _check_column(value, what, gaps=value.null_count > 0, zone=getattr(value.type, "tz", None))
        return np.asarray(value)
    if is_a(value, "polars.Series"):
        return _from_polars(value, what)
    if hasattr(cls, "columns") and not isinstance(value, np.ndarray):
        raise refusal(value, what, "a table whose columns have names and types; pass a dict of its columns")
    if hasattr(cls, "todense"):
        raise refusal(value, what, "a sparse array; make it dense, or store its indices and values")
    if isinstance(value, Mapping):
        raise refusal(value, what, "a mapping that is empty or stands where one array is expected")
    if isinstance(value, Set | MappingView | Iterator):
        raise refusal(value, what, "which has no fixed order or length; make a list or an array of it")
    if any(hasattr(value, name) for name in ("__array__", "__array_interface__", "__array_struct__")):
        return _from_array_like(value, what)
    try:
        return np.asarray(memoryview(value))
    except TypeError:
        is_sequence = hasattr(cls, "__len__") and hasattr(cls, "__getitem__")
        return list(islice(value, len(value))) if is_sequence else np.asarray(value)
