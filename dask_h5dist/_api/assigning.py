"""Values that are written to a region of a store or dataset, in the form in which it holds them."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import dask
import numpy as np

from dask_h5dist._api.sources import annotations_of
from dask_h5dist._dask.table import by_path, flatten, is_lazy
from dask_h5dist._model.attributes import FILLS, is_packed
from dask_h5dist._model.compatibility import Description, Destination, axes_mismatch
from dask_h5dist._model.dtypes import Array, ragged_base
from dask_h5dist._model.foreign_arrays import is_a, is_on_disk, is_xarray
from dask_h5dist._model.header import Header
from dask_h5dist._model.master import Master
from dask_h5dist._model.selection import Selection, as_key
from dask_h5dist._model.values import exact_cast, plain_array
from dask_h5dist._read.view import View
from dask_h5dist._store.metadata import description_of
from dask_h5dist._store.slots import conform
from dask_h5dist.errors import ArgumentError, UnsupportedError


def for_region(
    value: Any, key: Any, what: str, describe: Callable[[], Destination], *, to_integers: bool
) -> Any:
    """A value as the destination holds it. xarray values are placed by name, and others by position.

    `describe` reads a file, so it is not called for bare numbers, unless they are floats for integers.
    """
    if is_xarray(value):
        from dask_h5dist._xarray.placing import placed

        destination = describe()
        return placed(value, destination, Selection.everything(destination.shape).select(key))
    given = annotations_of(value)
    if is_on_disk(value):  # `plain_array` refuses one that has gaps, so its fill value does not matter.
        given = replace(given, attrs={name: v for name, v in given.attrs.items() if name not in FILLS})
    value = value[...] if is_a(value, "dask_h5dist.Store") else value
    array = value if is_lazy(value) else plain_array(value, what)
    may_be_decoded = given.is_decoded or (to_integers and array.dtype.kind == "f" and array.size != 0)
    if may_be_decoded or given.attrs or given.dims or given.row_labels is not None:
        destination = describe()
        destination.check_meaning(given, array.dtype)
        region = Selection.everything(destination.shape).select(key)
        if problem := axes_mismatch(tuple(destination.dims[axis] for axis in region.kept), given.dims):
            raise destination.refusal(problem)
        if given.row_labels is not None and 0 < array.ndim <= len(region.kept):
            axis = region.kept[-array.ndim]
            rows = as_key(region.indices[axis])
            destination.warn_of_labels(destination.dims[axis], rows, given.row_labels, "pass only its values")
    return value if np.isscalar(value) else array  # A Python float may still round to a narrower type.


def as_stored(master: Master, name: str, key: Any, value: Any, *, any_packing: bool = False) -> Any:
    """`for_region` for an array of a store. An xarray value gets the store's encoding; see `coder_of`."""
    to_integers = master.array(name).dtype.kind in "iu"
    describe, what = cache(partial(description_of, master)), f"The value for {name!r}"
    if is_xarray(value):
        from dask_h5dist._xarray.placing import in_stored_encoding

        if value.dtype.kind != "O" and ragged_base(master.array(name).dtype) is not None:
            # Its last dimension would become the items of one cell, and that cell would fill the region.
            raise UnsupportedError(f"{what} holds {value.dtype}; a ragged array needs an array in each cell.")
        value = in_stored_encoding(value, describe(), name, what, any_packing=any_packing)
    elif isinstance(value, list | tuple) and ragged_base(dtype := master.array(name).dtype) is not None:
        value = exact_cast(value, dtype, what)  # NumPy makes no array of lists that differ in length.
    return for_region(
        value, key, what, lambda: _destination(master, name, describe()), to_integers=to_integers
    )


def _labels(master: Master, dim: str, key: Any) -> Array | None:
    schema = master.schema
    if not (schema.ids if dim == schema.dim else dim in schema.statics):
        return None
    return View.of(master.source(dim), key).read()


def _destination(master: Master, name: str, stored: Description) -> Destination:
    variable, own = master.array(name), stored.attrs.get(name, {})
    return Destination(
        what=f"{name!r} in {master.path}",
        dims=master.dims_of(name),
        shape=master.shape_of(name),
        dtype=variable.dtype,
        attrs=stored.attrs_of(name),
        labels=partial(_labels, master),
        decodable=is_packed(own) or bool(own.keys() & set(FILLS)),
        zoned=stored.has_times(name),
    )


def by_variable(master: Master, value: Any) -> dict[str, Any]:
    return (
        by_path(flatten(dict(value))) if isinstance(value, Mapping) else {master.variable_name(None): value}
    )


def whole_blocks(master: Master, header: Header, block: Any, what: str) -> dict[str, Any]:
    """The arrays of all variables of a partition, checked and cast."""
    names = list(header.schema.variables)
    blocks = (
        {names[0]: block}
        if len(names) == 1 and not isinstance(block, Mapping)
        else by_variable(master, block)
    )
    if isinstance(block, Mapping):  # A Dataset's coordinates may be variables of the store.
        blocks |= {name: block[name] for name in getattr(block, "coords", ()) if name in names}
    if set(blocks) != set(names):
        raise ArgumentError(f"The block has the variables {list(blocks)}; expected {names}.")
    for name, variable in header.schema.variables.items():
        key = tuple(slice(cells.start, cells.stop) for cells in variable.region(header.extent))
        blocks[name] = as_stored(master, name, key, blocks[name])
    lazy = {name: value for name, value in blocks.items() if is_lazy(value)}
    for name, array in lazy.items():
        if array.shape != header.shape_of(name) and not np.isnan(array.shape).any():
            raise ArgumentError(
                f"{what} of {name!r} has shape {array.shape}; expected {header.shape_of(name)}."
            )
    blocks |= dask.compute(lazy)[0] if lazy else {}
    return conform(header, blocks, what)[0]
