"""A hierarchy as xarray's Datasets, which is what stores, Zarr and netCDF have in common."""

import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np
import pandas as pd
import xarray as xr

from dask_h5dist._copy.coding import Coding, Shape
from dask_h5dist._copy.hierarchy import attribute_names, hierarchy_of, text_of
from dask_h5dist._copy.routes import TASK_BYTES, block_for
from dask_h5dist._hdf5.netcdf import is_bare
from dask_h5dist._hdf5.open import open_ordinary
from dask_h5dist._hdf5.remote import fetching
from dask_h5dist._merge.flags import flags_of
from dask_h5dist._model.arguments import some
from dask_h5dist._model.chunking import fit_chunks
from dask_h5dist._model.dtypes import memory_itemsize
from dask_h5dist._model.encoding import CHUNK_KEYS
from dask_h5dist._model.manifest import new_id
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import PRIVATE
from dask_h5dist._model.values import UNWRITTEN, WRITTEN
from dask_h5dist._model.warn import warn
from dask_h5dist._xarray.backend import H5DistBackend
from dask_h5dist._xarray.extension_types import with_numpy_types
from dask_h5dist._xarray.labels import stacked_dims
from dask_h5dist._xarray.structure import own_name
from dask_h5dist.errors import UnsupportedError

Groups: TypeAlias = dict[str, xr.Dataset]  # By absolute path, parents first.

# Attributes that only say what the dimensions of a Dataset say.
_BOOKKEEPING = (b"DIMENSION_L", b"REFERENCE_LIST", b"_Netcdf4", b"_NCProp", b"_nc3_", PRIVATE.encode())
_LOADED_BYTES = 64 << 10  # A smaller variable is read at once.
# `open_groups` passes over `decode_cf=False`.
_AS_STORED: dict[str, Any] = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_timedelta", "concat_characters", "decode_coords"), False
)
_OF_SCALES = (b"CLASS", b"NAME")
_VALUE_KEYS = (
    *("dtype", "_FillValue", "missing_value", "_Unsigned", "scale_factor", "add_offset"),
    *("units", "calendar", "coordinates", "grid_mapping", "bounds", "char_dim_name"),
)


def groups_of_store(master: Master) -> Groups:
    for group in master.groups_within():
        if marks := sorted(set(flags_of(group).words) - {WRITTEN, UNWRITTEN}):
            warn(f"Zarr has no flags, so the marks {some(marks, 5)} are left out.")
    return _as_plain_arrays(xr.open_groups(master.path, engine=H5DistBackend, **_AS_STORED))


def _as_plain_arrays(groups: Groups) -> Groups:
    """As in a merged file, a MultiIndex becomes its levels, and times with a zone UTC."""
    if zoned := [name for name, v in variables_in(groups) if isinstance(v.dtype, pd.DatetimeTZDtype)]:
        warn(f"Zarr has no time zones, so these times are in UTC: {some(zoned)}.")
    return {name: with_numpy_types(own.reset_index(stacked_dims(own)), {}) for name, own in groups.items()}


@fetching
def _lacking(path: Path, groups: Groups) -> list[str]:
    """The links, objects and attributes of a file that its Datasets do not show."""
    held = {name: set(group.attrs) for name, group in groups.items()}
    held |= {name: {*each.attrs, *each.encoding} for name, each in variables_in(groups)}

    def shown_as(name: bytes) -> str:
        above, own = posixpath.split(text_of(name))
        return posixpath.join(above, own_name(own))

    with open_ordinary(path) as file:
        hierarchy, lacking, bare = hierarchy_of(file.id), [], set()
        for name, kind in hierarchy.members.values():
            node = h5py.h5o.open(file.id, name)
            is_scale = kind == h5py.h5o.TYPE_DATASET and h5py.h5ds.is_scale(node)
            if is_scale and is_bare(h5py.Dataset(node)):
                bare.add(name)
            elif (attrs := held.get(shown_as(name))) is not None:
                implied = _BOOKKEEPING + _OF_SCALES * is_scale
                keys = (text_of(key) for key in attribute_names(node) if not key.startswith(implied))
                lacking += [f"{text_of(name)}@{key}" for key in keys if key not in attrs]
        names = (link.path for link in hierarchy.links if link.path not in bare)
        lacking += [text_of(name) for name in names if shown_as(name) not in held]
        return lacking + ["the user block"] * bool(file.userblock_size)


def groups_of_file(path: Path) -> Groups:
    """Numbers stay as they are stored, with the attributes that say how to decode them."""
    groups = xr.open_groups(path, engine=H5DistBackend, **_AS_STORED)
    if lacking := _lacking(path, groups):
        warn(f"Only an HDF5 file can hold these parts of {path}, so they are left out: {some(lacking)}.")
    return groups


def variables_in(groups: Groups) -> Iterator[tuple[str, xr.Variable]]:
    """Each with its absolute name."""
    for above, group in groups.items():
        yield from ((posixpath.join(above, str(name)), each) for name, each in group.variables.items())


def _own_chunks(variable: xr.Variable) -> Shape | None:
    own = next((variable.encoding[key] for key in CHUNK_KEYS if variable.encoding.get(key)), None)
    return tuple(map(min, own, variable.shape)) if own and len(own) == variable.ndim else None


def with_chunks(groups: Groups, coding: Coding) -> Groups:
    """Cut variables into blocks of whole chunks. Of how each was stored, only "chunksizes" is left."""
    coding.check_applies({name: variable.ndim for name, variable in variables_in(groups)})
    for name, variable in variables_in(groups):
        itemsize, old, own = memory_itemsize(variable.dtype), _own_chunks(variable), variable.encoding
        chunks = (coding.chunks_for(name, variable.shape, itemsize) or old) if variable.size else None
        if variable.nbytes > _LOADED_BYTES and not isinstance(variable, xr.IndexVariable):
            new = chunks or fit_chunks(variable.shape, itemsize)
            block = block_for(variable.shape, old or new, new, itemsize, TASK_BYTES)
            sizes = dict(zip(variable.dims, block, strict=True))
            variable.data = variable.chunk(sizes, name=f"h5dist-copy-{new_id()}").data
        variable.encoding = {key: own[key] for key in _VALUE_KEYS if key in own}
        if "dtype" in own and np.dtype(own["dtype"]).kind not in "iuf":  # Each format has its own text.
            del variable.encoding["dtype"]
        variable.encoding |= {"chunksizes": chunks} if chunks else {}
    return groups


def _all_attrs(groups: Groups) -> Iterator[tuple[str, dict[Any, Any]]]:
    yield from ((name, group.attrs) for name, group in groups.items())
    yield from ((name, variable.attrs) for name, variable in variables_in(groups))


def _suits_netcdf(value: Any) -> bool:
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        return kinds <= {int, float} or kinds == {str}
    return not isinstance(value, bool | dict | None)


def for_netcdf(groups: Groups) -> Groups:
    """Zarr's attributes are any JSON."""
    for name, variable in variables_in(groups):
        if variable.dtype.kind == "f" and variable.dtype.itemsize == 2:
            raise UnsupportedError(
                f"{name!r} holds float16, which netCDF lacks. Copy it to a store, and that to a file."
            )
        if variable.dtype.kind in "bc" and variable.attrs.pop("_FillValue", None) is not None:
            warn(f"netCDF has no fill value for {variable.dtype}, so that of {name!r} is left out.")
        if variable.dtype.kind == "S":  # xarray gives it one more axis, for the letters.
            variable.encoding.pop("chunksizes", None)
    changed = []
    for name, attrs in _all_attrs(groups):
        for key in [key for key, value in attrs.items() if not _suits_netcdf(value)]:
            attrs[key] = json.dumps(attrs[key])
            changed.append(f"{name}@{key}")
    if changed:
        warn(f"netCDF has no type for these attributes, so they are written as JSON text: {some(changed)}.")
    return groups


def _as_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode()
    raise TypeError(type(value))


def with_json_attrs(groups: Groups) -> Groups:
    """For Zarr. xarray spells the fill value itself."""
    lacking = []
    for name, attrs in _all_attrs(groups):
        for key in [key for key in attrs if key != "_FillValue"]:
            try:
                attrs[key] = json.loads(json.dumps(attrs[key], default=_as_json))
            except (TypeError, ValueError):
                del attrs[key]
                lacking.append(f"{name}@{key}")
    if lacking:
        warn(f"Zarr's attributes are JSON, so these are left out: {some(lacking)}.")
    return groups


def with_words(groups: Groups) -> Groups:
    """Join netCDF's arrays of letters into strings.

    No reader does that for a store, and in a netCDF file xarray would give each letter one more axis.
    """
    joined = {}
    for name, group in groups.items():
        letters = {
            own: each.dtype == "S1" and each.ndim > 0 and not str(each.dims[-1]).startswith("phony_dim_")
            for own, each in group.variables.items()
        }
        options: dict[str, Any] = _AS_STORED | {"concat_characters": letters}
        joined[name] = xr.decode_cf(group, **options) if any(letters.values()) else group
    return joined


def as_tree(groups: Groups, source: Path) -> xr.DataTree:
    try:
        return xr.DataTree.from_dict(groups)
    except ValueError as error:
        reason = str(error).splitlines()[0].rstrip(":.")
        raise UnsupportedError(
            f"The groups of {source} do not make a DataTree: {reason}. Store each group "
            "on its own, with store(..., group=)."
        ) from error
