"""A plain merge: the netCDF-4 file that `to_netcdf` would make of the stored object."""

import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from dask_h5dist._codecs.pipeline import parse_compression
from dask_h5dist._dask.table import is_lazy
from dask_h5dist._io import storage
from dask_h5dist._merge.flags import PlacedRuns, check_flags, flags_of
from dask_h5dist._merge.output import bounded_times, unlimited_paths
from dask_h5dist._merge.start import check_output_path
from dask_h5dist._model.arguments import PathArg
from dask_h5dist._model.dtypes import ragged_base
from dask_h5dist._model.encoding import CHUNK_KEYS, STORAGE_KEYS
from dask_h5dist._model.master import Master
from dask_h5dist._model.source import from_front
from dask_h5dist._model.times import CF_UNITS, EPOCH, coarsest_unit, finest_unit, own_unit
from dask_h5dist._model.values import WRITTEN
from dask_h5dist._model.warn import warn
from dask_h5dist._netcdf.api import engine_for, write_groups
from dask_h5dist._netcdf.skeleton import Group
from dask_h5dist._netcdf.sources import as_dataset
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.external_edits import additions_of
from dask_h5dist._store.locate import absolute, open_master
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist._store.versions import at_version
from dask_h5dist._xarray.api import group_dataset
from dask_h5dist._xarray.cf import for_netcdf
from dask_h5dist._xarray.coder import NUMBER_KEYS
from dask_h5dist._xarray.decode import split_by_group
from dask_h5dist._xarray.extension_types import with_numpy_types
from dask_h5dist._xarray.labels import stacked_dims
from dask_h5dist._xarray.structure import Structure, own_name
from dask_h5dist._xarray.write import with_named_variables
from dask_h5dist.errors import ArgumentError, ExistsError, UnsupportedError

_LOADED_BYTES = 16 << 20  # xarray chooses the units of times only if they are in memory, and so loads text.


def _encoding(group: Master, name: str, variable: xr.Variable, *, keeps_codec: bool) -> dict[str, Any]:
    """Without chunks of its own a variable gets the store's, each of which lies in one block."""
    stored, own = group.array(name), variable.encoding
    encoding = {key: value for key, value in own.items() if keeps_codec or key not in STORAGE_KEYS}
    given = next((own[key] for key in CHUNK_KEYS if key in own), None)
    if given is None and name in group.group.set_of and stored.dtype.kind in "biufcmM":
        structure = Structure.from_extra(group.extra)
        moved = structure.roles[name].axis if structure and name in structure.roles and not stored.axis else 0
        given = from_front(stored.chunks, moved)
    encoding.pop("chunks", None)
    if given and variable.size and stored.dtype.kind not in "OSTU":
        encoding |= {"chunksizes": tuple(map(min, given, variable.shape)), "contiguous": False}
    return encoding


def _forget_packing(variable: xr.Variable) -> None:
    """Its encoding came back only to explain its valid limits. The stored values need not fit that."""
    variable.attrs = for_netcdf(variable, has_other_units=False)[0]
    variable.encoding = {k: v for k, v in variable.encoding.items() if k not in ("dtype", *NUMBER_KEYS)}


def _dataset(group: Master, *, keeps_codec: bool) -> xr.Dataset:
    """Encoded numbers are passed on as they are stored, so that none can change."""
    if ragged := [name for name, v in group.schema.arrays.items() if ragged_base(v.dtype) is not None]:
        raise UnsupportedError(f"{ragged[0]!r} is ragged, which xarray cannot write; merge without plain.")
    structure = Structure.from_extra(group.extra) or Structure({})
    decoded, raw = (with_named_variables(group_dataset(group, decode_cf=own)) for own in (None, False))
    stacked = stacked_dims(decoded)
    decoded, raw = decoded.reset_index(stacked), raw.reset_index(stacked)
    variables = {}
    for name, stored in group.schema.arrays.items():
        note, own = structure.notes.get(name, {}), own_name(name)
        is_raw = "encoded" in note and "pandas" not in note and stored.dtype.kind in "iuf"
        variable = (raw if is_raw else decoded).variables[own].to_base_variable()
        if "encoded" not in note and note.get("limits") and ("dtype" in note or note.get("numbers")):
            _forget_packing(variable)
        variable.encoding = _encoding(group, name, variable, keeps_codec=keeps_codec)
        if note.get("given", {}).get("marks_nan") is False:
            variable.encoding["_FillValue"] = None
        elif "_FillValue" in variable.attrs or ("pandas" in note and stored.dtype.kind not in "OSTU"):
            variable.encoding.pop("_FillValue", None)
        if "pandas" in note:
            variable.encoding.pop("dtype", None)
        elif is_raw and stored.dtype.metadata and is_lazy(data := variable.data):
            # xarray finds an enum's name in the type of the values, and Dask skips a cast to an equal type.
            meta = np.empty((0,) * variable.ndim, variable.encoding["dtype"])
            variable.data = data.map_blocks(np.asarray, meta=meta)
        variables[own] = (
            variable.compute()
            if variable.dtype.kind in "mMO" and variable.nbytes <= _LOADED_BYTES
            else variable
        )
    for pair in bounded_times(group.group, read_all_attrs(group)):
        # xarray would choose for each on its own.
        if all(own_unit(group.array(name).dtype) for name in pair):
            unit = finest_unit(coarsest_unit(read_source(group.source(name))) for name in pair)
            for own in map(own_name, pair):
                variables[own].encoding |= {"units": f"{CF_UNITS[unit]} since {EPOCH}", "dtype": "int64"}
    ordered = {name: variables[str(name)] for name in decoded.variables}
    dataset = xr.Dataset(ordered, attrs=decoded.attrs).set_coords(list(decoded.coords))
    if structure.array is not None and not dataset.attrs:
        array = dataset[structure.array].rename(None)
        array.name = structure.name
        dataset = as_dataset(array)
    return with_numpy_types(dataset, {})


def _groups(master: Master, unlimited: frozenset[str], *, keeps_codec: bool) -> Iterator[Group]:
    paths = list(master.manifest.groups)
    for group in master.groups_within():
        dims = [dim for above, dim in map(posixpath.split, sorted(unlimited)) if above == group.group_path]
        for inner, dataset in split_by_group(_dataset(group, keeps_codec=keeps_codec), "").items():
            path = posixpath.join(group.group_path, inner).strip("/")
            has_children = any(posixpath.dirname(other) == path for other in paths if other)
            yield Group(path or None, dataset, {}, [dim for dim in dims if dim in dataset.dims], has_children)


def _check_rows(master: Master, require_flag: str | None) -> None:
    for group in master.groups_within():
        flags = flags_of(group)
        check_flags(master.path / group.group_path, PlacedRuns(0, flags), require_flag)
        if marks := sorted(set(flags.words) - {WRITTEN, require_flag}):
            warn(f"A plain file has no flags, so the marks {marks!s:.200} are left out.")


def merge_plain(
    path: PathArg,
    out: PathArg | None,
    *,
    version: Any,
    require_flag: str | None,
    deletes: bool,
    compression: Any,
    unlimited_dims: Any,
    overwrite: bool,
    **options: Any,
) -> Path | Delayed:
    """The options are `compute`, `progress` and `scheduler`."""
    master = at_version(open_master(path), version)
    if out is None or deletes or (target := absolute(out)) == master.path:
        raise ArgumentError(
            "A plain file cannot take the place of its store: give another file as out, leave out "
            "delete_partitions, and remove the store afterwards."
        )
    check_output_path(target, master)
    if storage.is_taken(target) and not overwrite:
        raise ExistsError(f"{target} exists; pass overwrite=True to replace it, or choose another name.")
    if added := additions_of(master):
        warn(f"{added!s:.200} were added to {master.path} by another tool, and are left out.")
    _check_rows(master, require_flag)
    keeps_codec = compression == "keep"
    used = [group.schema.compression for group in master.groups_within() if group.group.sets] or ["gzip"]
    codec = used[0] if keeps_codec else parse_compression(compression)
    groups = list(_groups(master, unlimited_paths(master, unlimited_dims), keeps_codec=keeps_codec))
    variables = [variable for group in groups for variable in group.dataset.variables.values()]
    needs_lzf = any(variable.encoding.get("compression") == "lzf" for variable in variables)
    has_complex = any(variable.dtype.kind == "c" for variable in variables)
    engine = engine_for(groups, "h5netcdf" if needs_lzf else None, codec, auto_complex=has_complex or None)
    return write_groups(groups, engine, codec, "w" if overwrite else "w-", target, **options)
