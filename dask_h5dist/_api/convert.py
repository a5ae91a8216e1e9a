"""`convert`: a new store from stores, merged files or datasets of other HDF5 files."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict, Unpack, overload

import numpy as np
from dask.delayed import Delayed

from dask_h5dist._api.handle import Store
from dask_h5dist._dask.load import as_dask
from dask_h5dist._dask.store import store_table
from dask_h5dist._dask.table import Table
from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._inputs.container import Container
from dask_h5dist._inputs.discover import check_dataset_name, list_inputs, open_source
from dask_h5dist._model.arguments import Compression, Mode, PathArg, some
from dask_h5dist._model.attributes import Attrs
from dask_h5dist._model.compatibility import Description, common_attrs, differing_static, mismatch
from dask_h5dist._model.design import Column, default_partition_size
from dask_h5dist._model.dtypes import Array, check_dtype
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import Source
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._read.reader import piece_flags
from dask_h5dist._read.view import View
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.locate import Target, destination
from dask_h5dist._store.metadata import ROOT, description_of, metadata_of
from dask_h5dist.errors import ArgumentError, H5DistError, UnwrittenError

_MAX_BAND_BYTES = 256 << 20


def _flags(source: Source) -> Array | None:
    """The flag of each row, or None if all are WRITTEN. Unwritten rows are refused before the job begins."""
    marked = []
    for piece in source.pieces:
        words = piece_flags(piece)
        if words is None or (words == WRITTEN).all():
            continue
        if (words == UNWRITTEN).any():
            raise UnwrittenError(
                f"{piece.path} (rows {piece.start}:{piece.stop}) has unwritten rows. Finish the job, or "
                "leave them out with store(load(path, unwritten='drop'), ...)."
            )
        if piece.box is None or tuple(map(len, piece.box.region[1:])) == source.shape[1:]:
            marked.append((piece, words))
    if not marked:
        return None
    flags = np.full(source.shape[0], WRITTEN, np.result_type("U2", *{words.dtype for _, words in marked}))
    for piece, words in marked:
        flags[piece.start : piece.stop] = words
    return flags


def _check_append(table: Table, masters: Sequence[Master], path: PathArg) -> None:
    if (target := destination(path)[2]) is None:
        return
    stored = description_of(target)
    # One dataset of ordinary files has no schema of its own, and is taken for the store's variable.
    schema = stored.schema if table.dim is None else masters[0].schema
    extra = masters[0].extra if masters else table.extra
    names = {name: variable for name, variable in schema.variables.items() if name in table.columns}
    statics = {name: variable for name, variable in schema.statics.items() if name in table.statics}
    schema = replace(schema, variables=names, statics=statics, ids=None if table.ids is None else schema.ids)
    if problem := mismatch(stored, Description(schema, table.attrs, extra), "convert"):
        raise ArgumentError(
            f"Cannot append to {target.path}: it has {problem}. Convert the input to a store of its own."
        )


def _storable(attrs: Attrs, differing: Sequence[str]) -> Attrs:
    """The result of `common_attrs` encoded for a store, with warnings of what is left out."""
    if differing:
        warnings.warn(
            f"Attributes that differ between the inputs are left out: {some(differing)}.", stacklevel=4
        )
    encoded: dict[str, dict[str, Any]] = {owner: {} for owner in attrs}
    for owner, own in attrs.items():
        for key, value in own.items():
            try:
                encoded[owner] |= encode_attrs({key: value})
            except H5DistError as error:
                warnings.warn(f"The attribute {key!r} is left out: {error}", stacklevel=4)
    return encoded


def _table_of_stores(masters: Sequence[Master], name: str | None) -> tuple[Table, Source]:
    first, all_metadata = masters[0].group, [metadata_of(master) for master in masters]
    schema, statics = first.schema, all_metadata[0].statics
    for master in masters:
        if name is None and (added := additions_of(master)):
            warnings.warn(
                f"{some(added)} in {master.path} were added by another tool, and are left out; "
                "convert each by its name.",
                stacklevel=3,
            )
    model = Description(schema, all_metadata[0].attrs, first.extra)
    for master, metadata in zip(masters[1:], all_metadata[1:], strict=True):
        problem = mismatch(Description(master.schema, metadata.attrs, master.extra), model, "join")
        if metadata.statics.keys() != statics.keys() or differing_static(statics, metadata.statics):
            problem = problem or f"other values of the variables without the dimension {schema.dim!r}"
        if problem:
            raise ArgumentError(f"{master.path} cannot be joined with {masters[0].path}: it has {problem}.")

    def joined(dataset: str) -> Source:
        return concatenate([master.source(dataset) for master in masters], [m.path for m in masters])

    sources = {n: joined(n) for n in (schema.variables if name is None else [name])}
    if name is not None:  # Only the coordinates of its axes go with it.
        statics = {n: values for n, values in statics.items() if n in schema.variables[name].dims}
    owners = {ROOT, schema.dim, *sources, *statics}
    attrs = [
        (master.path, {o: a for o, a in metadata.attrs.items() if name is None or o in owners})
        for master, metadata in zip(masters, all_metadata, strict=True)
    ]
    leading = next(iter(sources.values()))
    is_whole = len(sources) == len(schema.variables) and statics.keys() == schema.statics.keys()
    table = Table(
        {n: as_dask(View.of(source)) for n, source in sources.items()},
        ids=View.of(joined(schema.dim)).read() if schema.ids else None,
        dim=schema.dim,
        flags=_flags(leading),
        statics=statics,
        dims={n: v.dims for n, v in {**schema.variables, **schema.statics}.items() if n in owners},
        attrs=_storable(*common_attrs(attrs)),
        extra=first.extra if is_whole else {},
    )
    return table, leading


def _attrs_of(entry: Container, name: str | None) -> Attrs:
    name = name or entry.only_array()
    attrs = entry.attrs([ROOT, name])
    return {ROOT: attrs[ROOT], "data": attrs.get(name, {})}


def _table_of_dataset(given: Any, inputs: Sequence[Container], name: str | None) -> tuple[Table, Source]:
    for entry in inputs:
        entry.source(name)  # Refuses a missing dataset before its attributes are read.
    # Other meanings are refused here, before `open_source` would warn of them.
    shared, differing = common_attrs((entry.path, _attrs_of(entry, name)) for entry in inputs)
    source = open_source(given, name)
    what = f"{'The dataset' if name is None else repr(name)} in {inputs[0].path}"
    if not source.shape:
        raise ArgumentError(f"{what} is a scalar; expected an array whose axis 0 is the rows.")
    check_dtype(source.dtype, what)
    labelled = [entry for entry in inputs if entry.ids_name]
    if labelled and not all(entry.master for entry in inputs):
        warnings.warn(f"The IDs of {labelled[0].path} are left out, as other inputs have none.", stacklevel=3)
    attrs = _storable(shared, differing)
    return Table({"data": as_dask(View.of(source))}, flags=_flags(source), attrs=attrs), source


def _partition_size(source: Source) -> int:
    """Whole stored chunks where memory allows, so that none is decoded twice."""
    row_bytes = Column(source.dtype, source.shape[1:]).row_bytes
    size, band = default_partition_size(row_bytes), source.chunks[0] if source.chunks else 1
    return math.ceil(size / band) * band if band * row_bytes <= _MAX_BAND_BYTES else size


class _ConvertOptions(TypedDict, total=False):
    partition_size: int | None
    compression: Compression
    chunks: Any
    mode: Mode
    progress: bool | None
    scheduler: Any


@overload
def convert(
    source: PathArg | Sequence[PathArg],
    path: PathArg,
    name: str | None = None,
    *,
    compute: Literal[True] = True,
    **options: Unpack[_ConvertOptions],
) -> Store: ...
@overload
def convert(
    source: PathArg | Sequence[PathArg],
    path: PathArg,
    name: str | None = None,
    *,
    compute: Literal[False],
    **options: Unpack[_ConvertOptions],
) -> Delayed: ...
@overload
def convert(
    source: PathArg | Sequence[PathArg],
    path: PathArg,
    name: str | None = None,
    *,
    compute: bool,
    **options: Unpack[_ConvertOptions],
) -> Store | Delayed: ...
def convert(
    source: PathArg | Sequence[PathArg],
    path: PathArg,
    name: str | None = None,
    *,
    partition_size: int | None = None,
    compression: Compression = "gzip",
    chunks: Any = None,
    mode: Mode = "w-",
    compute: bool = True,
    progress: bool | None = None,
    scheduler: Any = None,
) -> Store | Delayed:
    """Make a store of anything that `load` accepts.

    Stores and merged files keep all their variables, IDs, flags and attributes. A dataset of any other
    file becomes the variable "data", with its attributes and those of its file. Of several inputs,
    attributes that differ are left out with a warning. Those that give the values their meaning, such as
    ``scale_factor`` and ``units``, must agree, also with a store that is appended to. Unwritten rows are
    refused.

    Parameters
    ----------
    source : path or list of paths
        As for `load`.
    path : path
        The new store's folder or template.
    name : str, optional
        The one variable or dataset to take.
    partition_size : int, optional
        Rows per partition. By default a store keeps its own, and other data gets about 32 MiB.
    compression, chunks, mode, compute, progress, scheduler
        As for `store`.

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
    check_dataset_name(name)
    inputs, name = list_inputs(source), name and name.removeprefix("/")
    masters = [entry.master for entry in inputs if entry.master]
    if len(masters) == len(inputs) and (name is None or name in masters[0].schema.variables):
        table, leading = _table_of_stores(masters, name)
    else:
        table, leading = _table_of_dataset(source, inputs, name)
    if mode == "append":
        _check_append(table, masters, path)
    if partition_size is None and leading.bounds is None:
        partition_size = _partition_size(leading)
    result: Store | Delayed = store_table(
        table,
        Target(path),
        then=Store,
        partition_size=partition_size,
        compression=compression,
        chunks=chunks,
        mode=mode,
        compute=compute,
        progress=progress,
        scheduler=scheduler,
    )
    return result
