"""All use of xarray's private API. `tests/xarray/test_compat.py` checks what it relies on."""

from typing import Any

import xarray as xr
from dask.base import tokenize
from xarray.backends import BackendArray
from xarray.conventions import decode_cf_variables as decode_cf_variables
from xarray.core import indexing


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
