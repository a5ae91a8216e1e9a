"""From anything that `store` accepts to a table."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from dask_h5dist._api.options import StoreOptions
from dask_h5dist._dask.table import Table, bare, by_path, check_ids_length, flatten, is_lazy
from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._model.arguments import parse_names
from dask_h5dist._model.attributes import ROOT, is_packed, packing_problem
from dask_h5dist._model.compatibility import XARRAY, Annotations, axes_mismatch
from dask_h5dist._model.encoding import STORAGE_KEYS, Preferences, chunks_in, compressor_in, text_width_in
from dask_h5dist._model.foreign_arrays import (
    disk_attrs,
    disk_dims,
    has_index,
    has_labels,
    is_a,
    is_auto_unpacked,
    is_matrix,
    is_numbered,
    is_on_disk,
    is_xarray,
    read_whole,
    refusal,
)
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import DEFAULT_DIM, free_name
from dask_h5dist._model.source import to_front
from dask_h5dist._model.values import plain_array
from dask_h5dist._model.warn import warn
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._store.locate import Target
from dask_h5dist._store.metadata import description_of
from dask_h5dist._xarray.conventions import Scales
from dask_h5dist.errors import ArgumentError, UnknownNameError, UnsupportedError

_CONTINUING = ("append", "resume")


def table_of(source: Any, target: Target, options: StoreOptions) -> Table:
    """A type of a higher layer takes part by offering a method `_h5dist_table()`.

    A source that is to extend or finish what is stored is matched to its structure.
    """
    ids, dim, attrs, flags, mode = options.ids, options.dim, options.attrs, options.flags, options.mode
    if is_a(source, "xarray.Dataset", "xarray.DataArray"):
        table = _xarray_table(source, target, options)
    elif hasattr(type(source), "_h5dist_table"):
        table = source._h5dist_table()
        table = replace(table, ids=table.ids if ids is None else ids, dim=table.dim if dim is None else dim)
    else:
        table = _columns_table(source, target, options)
    if XARRAY not in table.extra:
        table = _with_preferences(table, options)
    if mode in (*_CONTINUING, "a"):
        table = _matched(table, target, mode)
    owners = {**table.attrs, ROOT: {**table.attrs.get(ROOT, {}), **encode_attrs(attrs)}}
    encoded = {name: encode_attrs(own, f"{name}.attrs".lstrip(".")) for name, own in owners.items()}
    return replace(table, attrs=encoded, flags=table.flags if flags is None else flags)


def _with_preferences(table: Table, options: StoreOptions) -> Table:
    """Arrays without labels are stored as they are, so of an encoding only chunks and codec apply to them."""
    preferences = {}
    for name, own in options.explicit_encodings.items():
        if name not in table.columns:
            raise UnknownNameError(f"encoding names {name!r}; expected some of {list(table.columns)}.")
        if others := sorted(own.keys() - set(STORAGE_KEYS)):
            raise ArgumentError(
                f"unexpected encoding parameters for {name!r}, which is no xarray variable: {others}."
            )
        chunks = chunks_in(own, np.shape(table.columns[name]), repr(name))
        preferences[name] = Preferences(
            chunks,
            compressor_in(own, options.compression, repr(name), is_explicit=True),
            text_width=text_width_in(own, repr(name)),
        )
    unlimited = parse_names(options.unlimited_dims or (), "unlimited_dims")
    if table.dim is None and len(unlimited) == 1:
        table = replace(table, dim=unlimited[0])
    if set(unlimited) - {table.dim or DEFAULT_DIM}:
        raise UnknownNameError(
            f"unlimited_dims names {list(unlimited)}; expected {table.dim or DEFAULT_DIM!r}."
        )
    return replace(table, preferences=preferences, unlimited=unlimited)


def _matched(table: Table, target: Target, mode: str) -> Table:
    """Bare arrays come with their axes as they are stored, and with their rows along the store's."""
    if (master := target.stored()) is None:
        return table
    if table.dim is None and mode == "a" and master.group.has_rows:
        table = replace(table, dim=master.schema.dim)
    axes = {name: variable.axis for name, variable in master.schema.variables.items() if variable.axis}
    if XARRAY in table.extra:
        return table if mode == "a" else replace(table, axes=axes)
    if mode == "a":
        return _replacing(table, master)
    columns = dict(table.columns)
    for name in axes.keys() & columns.keys():
        array = (
            bare(columns[name]) if is_lazy(bare(columns[name])) else plain_array(columns[name], repr(name))
        )
        if array.ndim > axes[name]:
            columns[name] = array.transpose(to_front(range(array.ndim), axes[name]))
    return replace(table, columns=columns, axes=axes)


def _replacing(table: Table, master: Master) -> Table:
    """A bare array that has the name and shape of a stored variable takes over its dimensions."""
    columns, statics = dict(table.columns), dict(table.statics)
    dims, axes, preferences = dict(table.dims), dict(table.axes), dict(table.preferences)
    for name in table.columns.keys() & {*master.schema.variables, *master.schema.statics}:
        array, variable = bare(columns[name]), master.variable(name)
        array = array if is_lazy(array) else plain_array(array, repr(name))
        if array.shape != master.shape_of(name):
            continue
        dims[name] = variable.dims
        if name in master.schema.statics:
            statics[name] = columns.pop(name)
            continue
        columns[name], axes[name] = array.transpose(to_front(range(array.ndim), variable.axis)), variable.axis
        if (own := preferences.get(name)) and own.chunks:
            preferences[name] = own._replace(chunks=to_front(own.chunks, variable.axis))
    return replace(
        table,
        columns=columns,
        statics=statics,
        dims=dims,
        axes=axes,
        keeps_axes=True,
        preferences=preferences,
    )


def _xarray_table(source: Any, target: Target, options: StoreOptions) -> Table:
    from dask_h5dist._xarray.append import adding_table, continuing_table
    from dask_h5dist._xarray.encoding import Encodings
    from dask_h5dist._xarray.write import xarray_table

    check_ids_length(options.ids, list(source.sizes.values()))
    has_append_dim, unlimited = options.append_dim is not None, options.unlimited_dims
    encodings = Encodings(
        applies=options.encoding is not None,
        explicit=options.explicit_encodings,
        compression=options.compression,
        unlimited=None if unlimited is None else parse_names(unlimited, "unlimited_dims"),
        any_packing=has_append_dim,
    )
    labels: dict[str, Any] = {"ids": options.ids, "dim": options.dim, "encodings": encodings}
    if options.mode in _CONTINUING:
        return continuing_table(source, target, options.mode, needs_statics=not has_append_dim, **labels)
    if options.mode == "a" and (master := target.stored()):
        return adding_table(source, master, **labels)
    return xarray_table(source, **labels)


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


def annotations_of(value: Any) -> Annotations:
    """What a pandas object, an array on disk or a Store holds besides its values. It reads none of them."""
    if has_index(value):
        only_counts = is_numbered(value.index) or (
            is_a(value.index, "pandas.RangeIndex") and value.index.name is None
        )
        return Annotations(attrs=value.attrs, row_labels=None if only_counts else np.asarray(value.index))
    if is_a(value, "dask_h5dist.Store"):
        master = value._current()
        stored, name = description_of(master), master.variable_name(None)
        dims = master.dims_of(name)
        labels = value.ids if dims[:1] == (master.schema.dim,) else None
        return Annotations(attrs=stored.attrs_of(name), dims=dims, row_labels=labels)
    if is_a(value, "h5py.Dataset"):
        scales = Scales(value.parent).of(value) if "DIMENSION_LIST" in value.attrs else []
        names = [scale.name if scale else DEFAULT_DIM for scale in scales]
        if not names and "DIMENSION_LABELS" in value.attrs:
            names = [axis.label or DEFAULT_DIM for axis in value.dims]
        return Annotations(attrs=foreign_attrs(value), dims=tuple(names))
    if is_on_disk(value):
        return Annotations(attrs=disk_attrs(value), dims=disk_dims(value), is_decoded=is_auto_unpacked(value))
    return Annotations()


def _storable(attrs: Mapping[str, Any], name: str) -> dict[str, Any]:
    """The attributes of an array on disk. One that cannot be stored does not make its values unusable."""
    encoded: dict[str, Any] = {}
    for key, value in attrs.items():
        try:
            encoded |= encode_attrs({key: value})
        except UnsupportedError:
            warn(f"The attribute {key!r} of {name!r} cannot be stored, and is left out.")
    return encoded


def _check_append(name: str, given: Annotations, target: Target) -> None:
    """Check what only an array on disk can tell: the order of its axes, and that it has been unpacked."""
    master = target.stored()
    if master is None or name not in master.schema.variables:
        return
    stored = description_of(master)
    problem = axes_mismatch(master.dims_of(name), given.dims)
    if given.is_decoded and is_packed(stored.attrs_of(name)):
        problem = f"{name!r} {packing_problem(stored.attrs_of(name))}"
    if problem:
        raise ArgumentError(f"Cannot append to {master.path}: it has {problem}.")


def _columns_and_attrs(
    source: Any, target: Target, mode: str
) -> tuple[dict[str, Any], dict[str, Mapping[str, Any]]]:
    columns = by_path(_leaves(source))
    attrs = {ROOT: source.attrs} if _is_frame(source) else {}
    for name, value in columns.items():
        if is_on_disk(value):
            given = annotations_of(value)
            if mode == "append":
                _check_append(name, given, target)
            attrs[name], columns[name] = _storable(given.attrs, name), read_whole(value, repr(name))
        elif has_index(value):
            attrs[name] = value.attrs
    return columns, {owner: own for owner, own in attrs.items() if own}


def _columns_table(source: Any, target: Target, options: StoreOptions) -> Table:
    """An array, a mapping or a DataFrame. One with labels goes the way of a Dataset."""
    ids, dim, mode = options.ids, options.dim, options.mode
    if _is_frame(source) and isinstance(ids, str):
        from dask_h5dist._xarray.labels import indexed_by

        source, ids = indexed_by(source, ids), None
    columns, attrs = _columns_and_attrs(source, target, mode)
    if _is_frame(source) and dim is None and source.index.name is None and DEFAULT_DIM in columns:
        dim = free_name(DEFAULT_DIM, set(columns))
    labelled = {name: value for name, value in columns.items() if is_xarray(value) and has_labels(value)}
    indexed = [value for value in columns.values() if has_index(value)]
    if not labelled and not indexed:
        return Table(columns, ids, dim, attrs=attrs)

    from dask_h5dist._xarray.append import continued
    from dask_h5dist._xarray.labels import has_zone, joint_dataset, row_labels

    targets = continued(target, mode)[2] if mode in _CONTINUING else []
    if mode == "a" and (master := target.stored()) and master.group.has_rows:
        targets = [master.group]
    stored = targets[0].schema if targets else None
    if indexed:
        check_ids_length(ids, [len(value) for value in indexed])
    index = row_labels(columns, ids, stored, is_frame=_is_frame(source))
    if not labelled and index is None and not any(map(has_zone, indexed)):
        return Table(columns, ids, dim, attrs=attrs)
    dataset, dim = joint_dataset(columns, attrs, labelled, index, dim, stored.dim if stored else None)
    return _xarray_table(dataset, target, replace(options, ids=ids, dim=dim))
