"""From a path and the caller's options to a catalogue."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from dask_h5dist._inputs.chosen import ChosenDataset, choose_datasets
from dask_h5dist._inputs.container import Container, FileContainer
from dask_h5dist._inputs.discover import list_inputs
from dask_h5dist._inputs.flags import flags_of_array, is_whole_rows
from dask_h5dist._model.names import free_name
from dask_h5dist._model.source import Source
from dask_h5dist._model.urls import as_path
from dask_h5dist._model.values import plain_array
from dask_h5dist._read.view import View
from dask_h5dist._store.external_edits import flags_dataset
from dask_h5dist._xarray.catalogue import Catalogue, Entry
from dask_h5dist._xarray.from_file import file_catalogue
from dask_h5dist._xarray.from_store import container_for_xarray, store_catalogue
from dask_h5dist._xarray.joining import joined
from dask_h5dist._xarray.options import Options, apply_options, flagged_sources, split_records
from dask_h5dist._xarray.store_decoding import with_decoding
from dask_h5dist.errors import ArgumentError, UnknownNameError


def open_catalogue(path: Any, options: Options, inputs: Sequence[Container] | None = None) -> Catalogue:
    """`inputs` are those at `path`, if they have been found already.

    All that is read is of their versions.
    """
    inputs, name = choose_datasets(inputs or list_inputs(path, options.version), options.name)
    if len(inputs) == 1 and isinstance(only := inputs[0], ChosenDataset):
        inputs, name = [FileContainer(only.path)], only.name
    inputs, options = [container_for_xarray(entry) for entry in inputs], replace(options, name=name)
    ids = _given_ids(inputs, options)
    catalogue = _joined_catalogue(inputs, options, None if ids is None else len(ids))
    if options.one_array:
        catalogue = _one_array(catalogue, options)
    return apply_options(catalogue, options, ids)


def _joined_catalogue(inputs: Sequence[Container], options: Options, rows: int | None = None) -> Catalogue:
    dropped, catalogues = options.drop_variables, []
    lead_first = len(inputs) > 1 or options.unwritten == "drop"
    for item in inputs:
        if item.master:
            catalogue = store_catalogue(item.master, options.name, lead_first=lead_first, flags=options.flags)
            catalogue = catalogue.without(dropped)
        else:
            phony, hint = (options.phony, rows) if len(inputs) == 1 else (None, None)
            name = item.name if isinstance(item, ChosenDataset) else options.name
            catalogue = file_catalogue(item.path, name, dropped, phony, hint, one_array=options.one_array)
            if catalogue.is_netcdf and options.dim in catalogue.sizes:
                catalogue = replace(catalogue, dim=options.dim)
            if options.flags:
                catalogue = replace(catalogue, flags=_flags_of_file(catalogue))
        catalogues.append(catalogue)
    if all(isinstance(item, ChosenDataset) for item in inputs):
        catalogues = _under_one_name(catalogues)
    return with_decoding(joined(catalogues), options.decoders)


def _under_one_name(catalogues: list[Catalogue]) -> list[Catalogue]:
    """Datasets of different names become one variable, "data"."""
    names = {name for each in catalogues for name in each.array_name}
    if len(names) < 2:
        return catalogues
    common = free_name("data", {*catalogues[0].entries, *catalogues[0].sizes} - names)
    return [
        replace(
            each,
            entries={common if name in each.array_name else name: e for name, e in each.entries.items()},
            array_name={common: common},
        )
        for each in catalogues
    ]


def _flags_of_file(catalogue: Catalogue) -> Source | None:
    for source in flagged_sources(catalogue):
        if all(piece.spec.flags and is_whole_rows(piece, source) for piece in source.pieces):
            return flags_of_array(source)
    return None


def _given_ids(inputs: Sequence[Container], options: Options) -> xr.Variable | None:
    ids, attrs = options.ids, {}
    if ids is None:
        return None
    if isinstance(ids, str):
        entry = _id_entry(inputs, options)
        # Unwritten rows are dropped later, from the IDs and all variables at once.
        unwritten = "allow" if options.unwritten == "drop" else options.unwritten
        ids, attrs = entry.pick(View.of(entry.view.source, unwritten=unwritten).read()), dict(entry.attrs)
    values = plain_array(ids, "ids")
    if values.ndim != 1:
        raise ArgumentError(f"ids has shape {values.shape}; expected one ID per row.")
    return xr.Variable("ids", values, attrs)


def _id_entry(inputs: Sequence[Container], options: Options) -> Entry:
    """`ids` names a dataset in or beside what is opened, else one from the root, or a field of a record."""
    if any(isinstance(item, ChosenDataset) for item in inputs):
        raise ArgumentError(
            f"ids={options.ids!r} could belong to any of the joined datasets; give the IDs as an array, for "
            "example from read()."
        )
    name, base = options.ids, (options.name or "").strip("/")
    options = replace(options, one_array=False, flags=False, drop_variables=frozenset())
    nearby = [] if name.startswith("/") else [base, base.rpartition("/")[0]]
    for place in dict.fromkeys([*(f"{group}/{name}" for group in nearby if group), name]):
        try:
            found = _joined_catalogue(inputs, replace(options, name=place))
        except UnknownNameError:
            continue
        own = found.name if found.is_store else next(iter(found.array_name), None)
        if own is not None and own in found.entries:
            return found.entries[own]
    entries = split_records(_joined_catalogue(inputs, options)).entries
    if name not in entries:
        raise UnknownNameError(
            f"ids={name!r} names no dataset or field in {inputs[0].path}; see `h5dist info`."
        )
    return entries[name]


def _one_array(catalogue: Catalogue, options: Options) -> Catalogue:
    asked = catalogue.name if catalogue.is_store else (options.name or "").strip("/")
    names = [asked] if catalogue.is_store and asked in catalogue.entries else list(catalogue.array_name)
    names = [name for name in names if name in catalogue.entries] or list(catalogue.data)
    if len(names) > 1 and isinstance(options.ids, str):
        names = [name for name in names if name != options.ids.strip("/")]
    if len(names) > 1 and not asked and not catalogue.is_store:
        flags = flags_dataset(as_path(catalogue.where))
        names = [name for name in names if name != flags]
    if len(names) != 1:
        raise ArgumentError(
            f"{catalogue.where} holds the variables {names}{catalogue.hint_at_groups}; choose one by its "
            "name, or use open_dataset."
        )
    alias = catalogue.array_name.get(names[0], names[0])
    return replace(catalogue.about(names), array_name={names[0]: alias})
