"""All use of xarray's private API. `tests/xarray/test_compat.py` checks what it relies on."""

import importlib
import importlib.util
import inspect
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from dask.base import tokenize
from xarray.backends import BackendArray, H5NetCDFStore, NetCDF4DataStore
from xarray.backends.api import DATAARRAY_NAME as DATAARRAY_NAME
from xarray.backends.api import DATAARRAY_VARIABLE as DATAARRAY_VARIABLE
from xarray.backends.common import NONE_VAR_NAME as NONE_VAR_NAME
from xarray.backends.h5netcdf_ import H5NetCDFArrayWrapper
from xarray.backends.netCDF4_ import NetCDF4ArrayWrapper
from xarray.coding import times as coding_times
from xarray.coding.variables import CFScaleOffsetCoder
from xarray.conventions import decode_cf_variable, encode_dataset_coordinates
from xarray.conventions import decode_cf_variables as decode_cf_variables
from xarray.core import indexing

from dask_h5dist._model.dtypes import Array
from dask_h5dist.errors import ArgumentError

# Older releases have what writes netCDF in their `api`.
writers: Any = importlib.import_module(
    "xarray.backends." + ("writers" if importlib.util.find_spec("xarray.backends.writers") else "api")
)


class _OuterIndexed(BackendArray):
    def __init__(self, array: Any) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._array.__getitem__)


def lazy_data(array: Any) -> Any:
    """Data for a variable that defers all indexing, from an array that indexes each axis on its own."""
    return indexing.LazilyIndexedArray(_OuterIndexed(array))


def is_in_memory(variable: xr.Variable) -> bool:
    return bool(variable._in_memory)


class Versioned(xr.Variable):
    """A lazy variable whose Dask keys change with its files.

    `xarray.open_dataset(chunks=...)` derives keys from the path and its modification time alone, and a
    cluster answers known keys from memory. A template has no such time, and that of a folder or a virtual
    dataset need not follow the data. `chunk` is the one step of that call that a backend can influence.
    """

    __slots__ = ()

    def __new__(cls, dims: Any = None, data: Any = None, *args: Any, **kwargs: Any) -> Any:
        # xarray builds results with type(self); those that no longer read a file are plain variables.
        if data is None or isinstance(data, indexing.ExplicitlyIndexed):
            return super().__new__(cls)
        return xr.Variable(dims, data, *args, **kwargs)

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("from_array_kwargs") or {}
        if options.get("name"):
            kwargs["from_array_kwargs"] = {**options, "name": f"{options['name']}-{tokenize(self._data)}"}
        return self.to_base_variable().chunk(*args, **kwargs)

    def load(self, **kwargs: Any) -> Any:
        super().load(**kwargs)
        self.__class__ = xr.Variable  # type: ignore[assignment]
        return self


def versioned(variable: xr.Variable) -> xr.Variable:
    if is_in_memory(variable):
        return variable
    result: xr.Variable = Versioned(variable.dims, variable._data, variable.attrs, variable.encoding)
    return result


_INDEXES_FOR_ENGINES = "create_default_indexes" in inspect.signature(xr.open_dataset).parameters


def for_decoding(variable: xr.Variable) -> xr.Variable:
    """xarray 2025.6 refuses to decode a duration whose encoding names its stored type."""
    is_duration = str(variable.attrs.get("dtype")).startswith("timedelta64")
    if is_duration and xr.__version__.startswith("2025.6."):
        variable = variable.copy(deep=False)
        variable.encoding.pop("dtype", None)
    return variable


def as_engines_give(dataset: xr.Dataset, order: Iterable[Hashable]) -> xr.Dataset:
    """Older releases leave the indexes of dimensions to an engine, and list variables in the file's order."""
    if _INDEXES_FOR_ENGINES:
        return dataset
    bare = {n: c.variable for n, c in dataset.coords.items() if c.dims == (n,) and n not in dataset.xindexes}
    names = dict.fromkeys([*(name for name in order if name in dataset.variables), *dataset.variables])
    return dataset.assign_coords(bare)[list(names)]


def open_netcdf_store(path: str, mode: str, engine: Any, **options: Any) -> Any:
    """xarray's writer for the root of a file.

    The options are `format`, `invalid_netcdf` and `auto_complex`.
    """
    if hasattr(writers, "get_writable_netcdf_store"):
        return writers.get_writable_netcdf_store(path, engine, mode=mode, autoclose=False, **options)
    given = {"format": options["format"] and options["format"].upper()}
    if options["invalid_netcdf"]:
        if engine != "h5netcdf":
            raise ArgumentError(f"invalid_netcdf=True is for the engine 'h5netcdf', not {engine!r}.")
        given["invalid_netcdf"] = True
    if options["auto_complex"] is not None:
        given["auto_complex"] = options["auto_complex"]
    return (H5NetCDFStore if engine == "h5netcdf" else NetCDF4DataStore).open(path, mode=mode, **given)


def child_store(root: Any, group: str) -> Any:
    """The writer of a group, given that of the root."""
    if hasattr(root, "get_child_store"):
        return root.get_child_store(group)
    return type(root)(root._manager, group=group, mode=root._mode, lock=root.lock)


def check_for_netcdf(dataset: xr.Dataset, engine: str, invalid_netcdf: bool) -> None:
    """Raise what xarray raises for names and attributes that netCDF cannot hold."""
    writers._validate_dataset_names(dataset)
    writers._validate_attrs(dataset, engine, invalid_netcdf)


def unlimited_dims_of(dataset: xr.Dataset, given: Any) -> Any:
    """Those given, or else those of the dataset's encoding."""
    if hasattr(writers, "_sanitize_unlimited_dims"):
        return writers._sanitize_unlimited_dims(dataset, given)
    dims = dataset.encoding.get("unlimited_dims") if given is None else given
    if dims is None:
        return None
    dims = set(dims) if isinstance(dims, Iterable) and not isinstance(dims, str) else {dims}
    if given is not None and (unknown := dims - set(dataset.dims)):
        raise ArgumentError(f"unlimited_dims names {unknown}; expected some of {list(dataset.dims)}.")
    return dims


def define_group(
    store: Any, dataset: xr.Dataset, encoding: Mapping[Any, Any], unlimited_dims: Any
) -> list[tuple[Hashable, xr.Variable]]:
    """Write a group's attributes and dimensions, and give its variables as CF encodes them."""
    variables, attrs = encode_dataset_coordinates(dataset)
    for name, own in encoding.items():
        variables[name].encoding = own
    variables, attrs = store.encode(variables, attrs)
    for name in (name for name, variable in variables.items() if variable.dtype.kind == "T"):
        # Older xarray hands NumPy's StringDType to netCDF as it is.
        texts = variables[name].data.astype(np.dtype(object, metadata={"element_type": str}))
        variables[name] = variables[name].copy(data=texts)
    store.set_attributes(attrs)
    store.set_dimensions(variables, unlimited_dims=unlimited_dims)
    return list(variables.items())


def define_variable(
    store: Any, name: str, variable: xr.Variable, *, strict: bool, unlimited_dims: Any
) -> None:
    """Create a variable without its values. With `strict`, an unknown key in its encoding raises."""
    store.prepare_variable(name, variable, strict, unlimited_dims=unlimited_dims)


def existing_variable(store: Any, name: str) -> tuple[tuple[str, ...], Any, dict[str, Any]] | None:
    """The dimensions, type and attributes of a variable that the group has already."""
    if name not in store.ds.variables:
        return None
    found = store.ds.variables[name]
    if isinstance(store, NetCDF4DataStore):
        return found.dimensions, found.dtype, {key: found.getncattr(key) for key in found.ncattrs()}
    return found.dimensions, found.dtype, dict(found.attrs)


def netcdf_array(store: Any, name: str) -> Any:
    """A variable of a group, which takes encoded values by assignment."""
    wrapper = NetCDF4ArrayWrapper if isinstance(store, NetCDF4DataStore) else H5NetCDFArrayWrapper
    return wrapper(name, store)


def _unnamed(values: Array, attrs: Mapping[str, Any], encoding: Mapping[str, Any]) -> xr.Variable:
    return xr.Variable([f"axis_{n}" for n in range(values.ndim)], values, dict(attrs), dict(encoding))


def scaled(values: Array, packing: Mapping[str, Any]) -> Array:
    """Floats after `add_offset` and `scale_factor`, in xarray's own arithmetic, and not yet rounded."""
    return CFScaleOffsetCoder().encode(_unnamed(values, {}, packing)).values


def unpacked(stored: Array, attrs: Mapping[str, Any]) -> Array:
    """Numbers, masked and scaled as their attributes say."""
    variable = _unnamed(stored, attrs, {})
    return decode_cf_variable("values", variable, decode_times=False, decode_timedelta=False).values


def time_counts(times: Array, units: str | None, calendar: str | None, dtype: Any) -> tuple[Array, str]:
    """Times as numbers, and their units.

    For an integer `dtype` these are finer if need be, with a warning.
    """
    if times.dtype.kind == "m":
        return coding_times.encode_cf_timedelta(times, units, dtype)
    return coding_times.encode_cf_datetime(times, units, calendar, dtype)[:2]


def exact_time_counts(times: Array, units: str, calendar: str | None, dtype: Any) -> Array:
    """Times as numbers. For an integer `dtype`, it raises ValueError unless they are whole."""
    if times.dtype.kind == "m":
        return coding_times._eagerly_encode_cf_timedelta(times, units, dtype, allow_units_modification=False)[
            0
        ]
    return coding_times._eagerly_encode_cf_datetime(
        times, units, calendar, dtype, allow_units_modification=False
    )[0]


def counted_times(counts: Array, units: str, calendar: str | None, unit: Any) -> Array:
    """The inverse, in NumPy's `unit` or a finer one.

    Without a unit, or out of its range, they are cftime's.
    """
    if " since " not in units:
        return coding_times.decode_cf_timedelta(counts, units, unit)
    return coding_times.decode_cf_datetime(counts, units, calendar, None if unit else True, unit or "ns")
