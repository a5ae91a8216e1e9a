"""From anything that `store` accepts to a table."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dask_h5dist._dask.table import Table, check_ids_length, flatten
from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._model.foreign_arrays import (
    disk_attrs,
    has_labels,
    is_a,
    is_matrix,
    is_on_disk,
    read_whole,
    refusal,
)
from dask_h5dist._model.names import DEFAULT_DIM, free_name
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._store.metadata import ROOT
from dask_h5dist.errors import ArgumentError, UnsupportedError

_CONTINUING = ("append", "resume")


def table_of(
    source: Any, *, ids: Any, dim: str | None, flags: Any, path: Any = None, mode: str = "w-"
) -> Table:
    """A type of a higher layer takes part by offering a method `_h5dist_table()`.

    An xarray object that is to extend or finish the store at `path` is matched to that store's structure.
    """
    if is_a(source, "xarray.Dataset", "xarray.DataArray"):
        table = _xarray_table(source, ids, dim, path, mode)
    elif hasattr(type(source), "_h5dist_table"):
        table = source._h5dist_table()
        table = replace(table, ids=table.ids if ids is None else ids, dim=table.dim if dim is None else dim)
    else:
        table = _columns_table(source, ids, dim, path, mode)
    return table if flags is None else replace(table, flags=flags)


def _xarray_table(source: Any, ids: Any, dim: str | None, path: Any, mode: str) -> Table:
    from dask_h5dist._xarray.append import continuing_table
    from dask_h5dist._xarray.write import xarray_table

    check_ids_length(ids, list(source.sizes.values()))
    if mode in _CONTINUING:
        return continuing_table(source, path, mode, ids=ids, dim=dim)
    return xarray_table(source, ids=ids, dim=dim)


def _is_frame(value: Any) -> bool:
    """Whether a value is a DataFrame whose columns are to be variables."""
    return is_a(value, "pandas.DataFrame") and not is_matrix(value)


def _leaves(source: Any) -> Iterator[tuple[str, Any]]:
    if _is_frame(source):
        from dask_h5dist._xarray.labels import frame_columns

        yield from frame_columns(source, "The source").items()
    elif not isinstance(source, Mapping):
        yield "data", source
    else:
        for name, value in flatten(source):
            if not _is_frame(value):
                yield name, value
            elif value.attrs:
                raise refusal(value, repr(name), "whose attrs would be lost; store it on its own")
            else:
                yield from ((f"{name}/{inner}", column) for inner, column in _leaves(value))


def _storable_attrs(dataset: Any, name: str) -> dict[str, Any]:
    """The attributes of an array on disk. A strange one does not make its values unusable."""
    attrs: dict[str, Any] = {}
    for key, value in (
        foreign_attrs(dataset) if is_a(dataset, "h5py.Dataset") else disk_attrs(dataset)
    ).items():
        try:
            attrs |= encode_attrs({key: value})
        except UnsupportedError:
            warnings.warn(
                f"The attribute {key!r} of {name!r} cannot be stored, and is left out.", stacklevel=6
            )
    return attrs


def _columns_and_attrs(source: Any) -> tuple[dict[str, Any], dict[str, Mapping[str, Any]]]:
    columns: dict[str, Any] = {}
    attrs = {ROOT: source.attrs} if _is_frame(source) else {}
    for name, value in _leaves(source):
        if name in columns:
            raise ArgumentError(f"Two variables have the same path, {name!r}; rename one.")
        columns[name] = value
        if is_on_disk(value):
            attrs[name] = _storable_attrs(value, name)
            columns[name] = read_whole(value, repr(name))
        elif is_a(value, "pandas.Series", "pandas.DataFrame"):
            attrs[name] = value.attrs
    return columns, {owner: own for owner, own in attrs.items() if own}


def _columns_table(source: Any, ids: Any, dim: str | None, path: Any, mode: str) -> Table:
    """An array, a mapping or a DataFrame. One with labels goes the way of a Dataset."""
    if _is_frame(source) and isinstance(ids, str):
        from dask_h5dist._xarray.labels import indexed_by

        source, ids = indexed_by(source, ids), None
    columns, attrs = _columns_and_attrs(source)
    if _is_frame(source) and dim is None and source.index.name is None and DEFAULT_DIM in columns:
        dim = free_name(DEFAULT_DIM, set(columns))
    arrays = {name: c for name, c in columns.items() if is_a(c, "xarray.DataArray", "xarray.Variable")}
    labelled = {name: array for name, array in arrays.items() if has_labels(array)}
    indexed = [value for value in columns.values() if is_a(value, "pandas.Series", "pandas.DataFrame")]
    if not labelled and not indexed:
        return Table(columns, ids, dim, attrs=attrs)

    from dask_h5dist._xarray.append import continued
    from dask_h5dist._xarray.labels import has_zone, joint_dataset, row_labels

    targets = continued(path, mode)[2] if mode in _CONTINUING else []
    stored = targets[0].schema if targets else None
    if indexed:
        check_ids_length(ids, [len(value) for value in indexed])
    index = row_labels(columns, ids, stored, is_frame=_is_frame(source))
    if not labelled and index is None and not any(map(has_zone, indexed)):
        return Table(columns, ids, dim, attrs=attrs)
    dataset, dim = joint_dataset(columns, attrs, labelled, index, dim, stored.dim if stored else None)
    return _xarray_table(dataset, ids, dim, path, mode)
