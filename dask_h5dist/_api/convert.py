"""`convert`: a new store from stores, merged files or datasets of other HDF5 files."""

import math
import posixpath
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

from dask.delayed import Delayed

from dask_h5dist._api.handle import Store
from dask_h5dist._api.options import StoreOptions
from dask_h5dist._api.sources import table_of
from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.store import store_table
from dask_h5dist._dask.table import Table
from dask_h5dist._inputs.chosen import choose_datasets
from dask_h5dist._inputs.concat import concatenate, same_arrays
from dask_h5dist._inputs.container import Container
from dask_h5dist._inputs.discover import list_inputs
from dask_h5dist._inputs.flags import flags_of_group, marks_in, read_flags
from dask_h5dist._inputs.joined import joined_source
from dask_h5dist._io.visit import remembering
from dask_h5dist._model.arguments import (
    Compression,
    DatasetNames,
    Mode,
    PartitionSize,
    PathArg,
    Readable,
    StorageOptions,
    some,
    with_overwrite,
)
from dask_h5dist._model.attributes import ROOT, Attrs, same_attr
from dask_h5dist._model.compatibility import XARRAY, Description, common_attrs, mismatch, warn_of_renamed_axes
from dask_h5dist._model.design import Column, default_partition_size
from dask_h5dist._model.dtypes import Array, check_dtype
from dask_h5dist._model.encoding import Preferences
from dask_h5dist._model.labels import indexes_left_out, with_time_zone
from dask_h5dist._model.manifest import ROOT_GROUP
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import is_within, parse_group
from dask_h5dist._model.source import Source
from dask_h5dist._model.urls import both_with_options
from dask_h5dist._model.warn import warn
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._read.view import View
from dask_h5dist._store.adding import GroupState, for_rewrite
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.locate import Target
from dask_h5dist._store.metadata import StoreMetadata, description_of, read_all_attrs
from dask_h5dist._store.transaction import begin_on
from dask_h5dist.errors import ArgumentError, H5DistError

_MAX_BAND_BYTES = 256 << 20


class _Part(NamedTuple):
    """What is written to one group."""

    table: Table
    partition_size: PartitionSize | None  # Unless the caller gives one.
    masters: Sequence[Master]  # The groups that it comes from. There are none for a lone dataset.


def _flags(sources: Sequence[Source], inputs: Sequence[Container | Master]) -> Array | None:
    """The flag of each row, or None if all are WRITTEN. Unwritten rows are refused before the job begins."""
    flags = concatenate(sources, [entry.path for entry in inputs])
    return read_flags(flags) if marks_in(flags) else None


def _check_append(table: Table, masters: Sequence[Master], target: Master) -> None:
    stored = description_of(target)
    # One dataset of ordinary files has no schema of its own, and is taken for the store's variable.
    schema = masters[0].schema if masters else stored.schema
    extra = masters[0].extra if masters else table.extra
    names = {name: variable for name, variable in schema.variables.items() if name in table.columns}
    statics = {name: variable for name, variable in schema.statics.items() if name in table.statics}
    schema = replace(schema, variables=names, statics=statics, ids=None if table.ids is None else schema.ids)
    if problem := mismatch(stored, Description(schema, table.attrs, extra), "convert"):
        raise ArgumentError(
            f"Cannot append to {target.path}: it has {problem}. Convert the input to a store of its own."
        )
    warn_of_renamed_axes(
        [(target.path, stored.schema), ("the source", replace(schema, dim=stored.schema.dim))]
    )


def _without_coordinate_lists(table: Table) -> Table:
    """We add these for netCDF readers. A store that is appended to keeps its roles, and so its own lists."""
    added = table.extra.get(XARRAY, {}).get("added", {})
    attrs = {owner: dict(own) for owner, own in table.attrs.items()}
    for owner, own in attrs.items():
        if same_attr(own.get("coordinates"), added.get(owner, {}).get("coordinates")):
            own.pop("coordinates", None)
    return replace(table, attrs=attrs)


def _storable(attrs: Attrs, differing: Sequence[str]) -> Attrs:
    """The result of `common_attrs` encoded for a store, with warnings of what is left out."""
    if differing:
        warn(f"Attributes that differ between the inputs are left out: {some(differing)}.")
    encoded: dict[str, dict[str, Any]] = {owner: {} for owner in attrs}
    for owner, own in attrs.items():
        for key, value in own.items():
            try:
                encoded[owner] |= encode_attrs({key: value})
            except H5DistError as error:
                warn(f"The attribute {key!r} is left out: {error}")
    return encoded


def _check_join(masters: Sequence[Master], attrs: Sequence[Attrs]) -> None:
    first, schema = masters[0], masters[0].schema
    model = Description(schema, attrs[0], first.extra)
    for master, own in zip(masters[1:], attrs[1:], strict=True):
        problem = mismatch(Description(master.schema, own, master.extra), model, "join")
        is_same = master.schema.statics.keys() == schema.statics.keys() and all(
            same_arrays(first.source(name), master.source(name)) for name in schema.statics
        )
        if not is_same:
            problem = problem or f"other values of the variables without the dimension {schema.dim!r}"
        if problem:
            raise ArgumentError(f"{master.path} cannot be joined with {first.path}: it has {problem}.")
    warn_of_renamed_axes((master.path, master.schema) for master in masters)


def _own_partition_size(master: Master, names: Iterable[str]) -> PartitionSize | None:
    """What keeps a store's partitions, given that its arrays are loaded with one block for each."""
    sets = {master.group.set_of[name] for name in names}
    return "blocks" if len(sets) > 1 or any(each.grid.splits for each in sets) else None


def _part_of_stores(masters: Sequence[Master], name: str | None) -> _Part:
    """One group of the stores, or one of its variables."""
    first, schema = masters[0], masters[0].schema
    all_attrs = [read_all_attrs(master) for master in masters]
    _check_join(masters, all_attrs)

    def joined(dataset: str) -> View:
        sources = [master.source(dataset, lead_first=True) for master in masters]
        return View.of(concatenate(sources, [master.path for master in masters]))

    def static(dataset: str) -> Any:
        view = View.of(first.source(dataset))
        return as_dask(view) if dataset in first.group.set_of else view.read()

    columns = {n: as_dask(joined(n)) for n in (schema.variables if name is None else [name])}
    # With one variable go only the coordinates of its axes.
    statics = {n: static(n) for n in schema.statics if name is None or n in schema.variables[name].dims}
    owners = {ROOT, schema.dim, *columns, *statics}
    attrs = [
        (master.path, {owner: own for owner, own in found.items() if name is None or owner in owners})
        for master, found in zip(masters, all_attrs, strict=True)
    ]
    metadata = StoreMetadata(_storable(*common_attrs(attrs)), None, {})
    kept = for_rewrite(GroupState(first.group, metadata), [*columns, *statics])
    widths = {n: [master.schema.variables[n].text_width or 0 for master in masters] for n in columns}
    table = Table(
        columns,
        ids=joined(schema.dim).read() if schema.ids else None,
        dim=schema.dim,
        flags=_flags([flags_of_group(master) for master in masters], masters),
        statics=statics,
        dims={n: v.dims for n, v in {**schema.variables, **schema.statics}.items() if n in owners},
        axes={n: schema.variables[n].axis for n in columns},
        keeps_axes=True,
        attrs=kept.metadata.attrs,
        extra=kept.group.extra,
        unlimited=kept.group.schema.unlimited,
        preferences={n: Preferences(text_width=max(own)) for n, own in widths.items() if all(own)},
    )
    return _Part(table, _own_partition_size(first, columns), masters)


def _parts_of_stores(masters: Sequence[Master]) -> dict[str, _Part]:
    """A group of the stores and all below it, by their paths from it."""
    top = masters[0].group_path
    paths = [group.group_path for group in masters[0].groups_within()]
    for master in masters:
        if odd := sorted({group.group_path for group in master.groups_within()}.symmetric_difference(paths)):
            raise ArgumentError(
                f"{master.path} cannot be joined with {masters[0].path}: only one of them has the groups "
                f"{some(odd)}. Convert each group by its name."
            )
        if added := [name for name in additions_of(master) if is_within(name, top)]:
            warn(
                f"{some(added)} in {master.path} were added by another tool, and are left out; "
                "convert each by its name."
            )
    parts = {}
    for path in paths:
        parts[path.removeprefix(top).strip("/")] = _part_of_stores([each.at(path) for each in masters], None)
    return parts


def _attrs_of(entry: Container, name: str | None, variable: str) -> Attrs:
    entry, name = entry.locate(name or "")
    name = name or entry.only_array()
    attrs = entry.attrs([ROOT, name])
    return {ROOT: attrs[ROOT], variable: attrs.get(name, {})}


def _part_of_dataset(inputs: Sequence[Container], name: str | None, target: Target, mode: str) -> _Part:
    for entry in inputs:
        entry.source(name)  # Refuses a missing dataset before its attributes are read.
    # Under the usual name, an added dataset would replace the one that the store was made from.
    variable = posixpath.basename(name or inputs[0].only_array()) if mode == "a" else "data"
    # Other meanings are refused here, before `joined_source` would warn of them.
    shared, differing = common_attrs((entry.label, _attrs_of(entry, name, variable)) for entry in inputs)
    source = joined_source(inputs, name)
    what = f"{'The dataset' if name is None else repr(name)} in {inputs[0].path}"
    if not source.shape:
        raise ArgumentError(f"{what} is a scalar; expected an array whose axis 0 is the rows.")
    check_dtype(source.dtype, what)
    labelled = [entry for entry in inputs if entry.ids_name]
    if labelled and not all(entry.master for entry in inputs):
        warn(f"The IDs of {labelled[0].path} are left out, as other inputs have none.")
    for group, own in (entry.locate(name or "") for entry in inputs):
        if group.master and (zoned := with_time_zone(group.master, [own or group.only_array()])):
            warn(f"The time zone of {zoned[0]!r} in {group.path} is left out, so its times are in UTC.")
            break
    flags = _flags([entry.flags(name or entry.only_array()) for entry in inputs], inputs)
    table = table_of({variable: as_dask(View.of(source))}, target, StoreOptions(flags=flags, mode=mode))
    is_grid = any(len(bounds) > 2 for bounds in source.other_bounds or ())
    size: PartitionSize | None = "blocks" if is_grid else None
    if source.bounds is None:
        size = _partition_size(source)
    return _Part(replace(table, attrs=_storable(shared, differing)), size, [])


def _parts(inputs: Sequence[Container], name: str | None, target: Target, mode: str) -> dict[str, _Part]:
    """What is to be written to each group, by its path from the target."""
    places = [entry.locate(name or "") for entry in inputs]
    masters, own = [group.master for group, _ in places if group.master], places[0][1]
    if len(masters) == len(inputs) and all(other == own for _, other in places):
        if not own:
            return _parts_of_stores(masters)
        if own in masters[0].schema.variables:
            return {ROOT_GROUP: _part_of_stores(masters, own)}
    return {ROOT_GROUP: _part_of_dataset(inputs, name, target, mode)}


def _warn_of_lost_indexes(parts: Mapping[str, _Part]) -> None:
    tops, lost = parts[ROOT_GROUP].masters, list[str]()
    for table, _, masters in parts.values() if tops else ():
        names = [masters[0].schema.dim, *table.columns, *table.statics]
        lost += indexes_left_out(masters[0], names, tops[0].group_path)
    if lost:
        warn(
            f"The coordinates {some(list(dict.fromkeys(lost)))} label what is converted, and are left out. "
            "To keep them, convert the whole store."
        )


def _store_part(part: _Part, target: Target, partition_size: Any, **options: Any) -> Any:
    if options["mode"] == "append" and (stored := target.stored()):
        _check_append(part.table, part.masters, stored)
        if stored.group.has_rows:
            part = part._replace(table=_without_coordinate_lists(part.table))
    size = part.partition_size if partition_size is None else partition_size
    return store_table(part.table, target, partition_size=size, **options)


def _store_groups(
    parts: Mapping[str, _Part], target: Target, mode: str, then: Callable[[Path], Store], **options: Any
) -> Store:
    """Write them in one commit, so that no failure leaves a store that lacks some."""
    if mode == "resume" or not options["compute"]:
        raise ArgumentError(
            f"The groups {some([path for path in parts if path])} are written in one transaction, which can "
            "be neither lazy nor resumed; convert each by its name, with group=."
        )
    with begin_on(target, "convert") as transaction:
        for path, part in parts.items():
            place = Target(transaction.draft(), posixpath.join(target.group, path).strip("/"))
            _store_part(part, place, mode=mode, transaction=transaction, then=str, **options)
    return then(transaction.path)


def _partition_size(source: Source) -> int:
    """Whole stored chunks where memory allows, so that none is decoded twice."""
    row_bytes = Column(source.dtype, source.shape[1:]).row_bytes
    size, band = default_partition_size(row_bytes), source.chunks[0] if source.chunks else 1
    return math.ceil(size / band) * band if band * row_bytes <= _MAX_BAND_BYTES else size


class _ConvertOptions(TypedDict, total=False):
    partition_size: PartitionSize | None
    compression: Compression
    chunks: Any
    mode: Mode
    overwrite: bool
    group: str | None
    version: str | None
    progress: bool | None
    scheduler: Any
    storage_options: StorageOptions


@overload
def convert(
    source: Readable,
    path: PathArg,
    name: DatasetNames = None,
    *,
    compute: Literal[True] = True,
    **options: Unpack[_ConvertOptions],
) -> Store: ...
@overload
def convert(
    source: Readable,
    path: PathArg,
    name: DatasetNames = None,
    *,
    compute: Literal[False],
    **options: Unpack[_ConvertOptions],
) -> Delayed: ...
@overload
def convert(
    source: Readable,
    path: PathArg,
    name: DatasetNames = None,
    *,
    compute: bool,
    **options: Unpack[_ConvertOptions],
) -> Store | Delayed: ...
def convert(
    source: Readable,
    path: PathArg,
    name: DatasetNames = None,
    *,
    partition_size: PartitionSize | None = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    mode: Mode = "w-",
    overwrite: bool = False,
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
    group: str | None = None,
    version: str | None = None,
    storage_options: StorageOptions = None,
) -> Store | Delayed:
    """Make a store of anything that `load` accepts.

    Stores and merged files keep all their variables, IDs, flags, attributes and groups, and the order of
    their axes. A dataset of any other file becomes the variable "data", with its attributes and those of its
    file; with ``mode="a"`` it keeps its own name. Of several inputs, attributes that differ are left out with
    a warning. Those that give the values their meaning, such as ``scale_factor`` and ``units``, must agree,
    also with a store that is appended to. Unwritten rows are refused.

    Parameters
    ----------
    source : path, Store, h5py.Dataset, or a list of them
        As for `load`.
    path : path
        The new store's folder or template.
    name : str or list of str, optional
        The one variable or dataset to take, a group of a store with all below it, or as for `load` several
        datasets to join.
    partition_size : int, "blocks", tuple or mapping, optional
        As for `store`. By default a store keeps its own grid, and other data gets about 32 MiB of rows.
    compression, chunks, mode, overwrite, compute, progress, scheduler, group
        As for `store`. Several groups are written in one transaction, which can be neither lazy nor resumed.
    version : str, optional
        The version or tag of `source` to take.
    storage_options : mapping or fsspec file system, optional
        As for `load`. They apply to `source` and to `path`.

    Returns
    -------
    Store
        Or with ``compute=False`` a ``dask.delayed`` value that gives it.

    Examples
    --------
    >>> import h5py
    >>> for number in (2, 10):
    ...     with h5py.File(f"scan{number}.h5", "w") as file:
    ...         file["counts"] = np.full(3, number)
    >>> s = h5d.convert("scan*.h5", "run", partition_size=4)
    >>> len(s.partitions), h5d.read("run")
    (2, array([ 2,  2,  2, 10, 10, 10]))
    """
    source, path = both_with_options(source, path, storage_options)
    target, mode = Target(path, parse_group(group)), with_overwrite(mode, overwrite)
    with remembering():  # So that the attributes and the values are of one version.
        inputs, name = choose_datasets(list_inputs(source, version), name)
        parts = _parts(inputs, name and name.removeprefix("/"), target, mode)
    if mode not in ("a", "append"):  # Otherwise the target has its own.
        _warn_of_lost_indexes(parts)
    write = partial(_store_groups, parts) if len(parts) > 1 else partial(_store_part, parts[ROOT_GROUP])
    result: Store | Delayed = write(
        target,
        then=partial(Store, group=target.group),
        partition_size=partition_size,
        compression=compression,
        chunks=chunks,
        mode=mode,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )
    return result
