"""The engine behind ``xarray.open_dataset(path, engine="h5dist")``.

xarray imports every installed engine whenever any file is opened, so the rest of the package is
imported only when this one is used.
"""

import io
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import xarray as xr
from xarray.backends import BackendEntrypoint, H5netcdfBackendEntrypoint

from dask_h5dist._io.visit import remembering
from dask_h5dist._model.names import MASTER_SUFFIX
from dask_h5dist._model.urls import has_scheme, with_options
from dask_h5dist.errors import ArgumentError, H5DistError, UnknownNameError

_FOR_ROWS = ("ids", "rows", "flags")  # In a tree, these options pass over the groups that have no rows.
_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "concat_characters",
    "decode_coords",
    "use_cftime",
)
_PATH_ONLY = {
    **dict.fromkeys(("dim", "ids", "extra_dims", "rows", "fillvalue", "version")),
    "roi": (),
    "flags": False,
    "fields": False,
    "unwritten": "raise",
}


def _is_stream(source: Any) -> bool:
    """Whether it is a file object, or a file's contents. Other bytes are a path."""
    if isinstance(source, bytes):
        return b"\0" in source
    return isinstance(source, memoryview) or (hasattr(source, "read") and hasattr(source, "seek"))


def _as_file(stream: Any) -> Any:
    """The engine h5netcdf of older releases takes no bytes."""
    return io.BytesIO(stream) if isinstance(stream, bytes) else stream


def _h5netcdf_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Our reader shares a file between threads by its path, so h5netcdf reads what has none."""
    for name, default in _PATH_ONLY.items():
        value = options.get(name, default)
        if type(value) is not type(default) or value != default:
            raise ArgumentError(f"{name}= needs a path; save the file object or bytes to a file first.")
    shared = {name: options.get(name) for name in (*_DECODERS, "drop_variables", "group", "phony_dims")}
    return {"phony_dims": "access"} | {name: value for name, value in shared.items() if value is not None}


class H5DistBackend(BackendEntrypoint):
    """Opens stores, netCDF-4 and plain HDF5 files lazily, decoding chunks on all cores.

    Besides xarray's own arguments it takes `group` and `phony_dims` as h5netcdf does, `decomp_threads` as for
    `read`, and `dim`, `ids`, `extra_dims`, `rows`, `roi`, `flags`, `fields`, `unwritten`, `fillvalue`,
    `version` and `storage_options` as for `open_dataset`.
    With ``chunks={}`` a store has one block per partition. Bytes, and file objects other than fsspec's, are
    read by h5netcdf.
    Complex numbers are always recognized, so `auto_complex` cannot be False.

    Examples
    --------
    >>> import xarray as xr
    >>> _ = h5d.store(np.arange(6), "run", ids=np.arange(10, 16), dim="trainId", partition_size=4)
    >>> ds = xr.open_dataset("run", engine="h5dist", chunks={})
    >>> ds["data"].chunks, int(ds["data"].sel(trainId=15))
    (((4, 2),), 5)
    """

    description = "Open dask_h5dist stores, netCDF-4 and HDF5 files with parallel decompression"
    supports_groups = True

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        """Only a `Store` or its folder. The netCDF engines claim every HDF5 file and URL first."""
        if hasattr(type(filename_or_obj), "_h5dist_container"):
            return True
        path = os.fsdecode(filename_or_obj) if isinstance(filename_or_obj, str | os.PathLike) else ""
        if not path or has_scheme(path) or "\0" in path:
            return False

        from dask_h5dist._io import storage

        try:
            # Other folders, such as Zarr's, cost one listing and no import of h5py.
            if not any(
                name.endswith(MASTER_SUFFIX) for name in storage.list_folder(os.path.expanduser(path))
            ):
                return False
        except OSError:
            return False

        from dask_h5dist._store.locate import edited_master, find_master

        try:
            return bool(find_master(path) or edited_master(path))
        except H5DistError:
            return True  # Opening it says what is wrong, which is more than xarray's "no match" does.

    @remembering()
    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: Any = True,
        decode_times: Any = True,
        decode_timedelta: Any = None,
        concat_characters: Any = None,
        decode_coords: Any = True,
        use_cftime: Any = None,
        group: str | None = None,
        dim: str | None = None,
        ids: Any = None,
        extra_dims: Any = None,
        rows: Any = None,
        roi: Any = (),
        flags: bool = False,
        fields: bool = False,
        unwritten: str = "raise",
        fillvalue: Any = None,
        version: str | None = None,
        decomp_threads: int | None = None,
        phony_dims: str | None = None,
        auto_complex: bool | None = None,
        storage_options: Any = None,
        _phony: Any = None,
        _inputs: Any = None,
    ) -> xr.Dataset:
        """Open one group of a file or store, by default the root. Call it through `xarray.open_dataset`."""
        if auto_complex is False:
            raise ArgumentError("auto_complex=False; this engine always reads complex numbers as such.")
        filename_or_obj = with_options(filename_or_obj, storage_options)
        if _is_stream(filename_or_obj):
            shared = _h5netcdf_options(locals())
            return H5netcdfBackendEntrypoint().open_dataset(_as_file(filename_or_obj), **shared)

        from dask_h5dist._inputs.discover import list_inputs
        from dask_h5dist._xarray.compat import NONE_VAR_NAME
        from dask_h5dist._xarray.decode import backend_dataset
        from dask_h5dist._xarray.like_netcdf import phony_names, require_group, with_netcdf_details
        from dask_h5dist._xarray.opening import open_catalogue
        from dask_h5dist._xarray.options import Options

        if not isinstance(group, str | None):
            raise ArgumentError(f"group={group!r:.80}; the group must be a string or None.")
        as_netcdf = dim is None and ids is None and extra_dims is None
        inputs = _inputs or list_inputs(filename_or_obj, version)
        file = inputs[0].path if len(inputs) == 1 and not inputs[0].master else None
        phony = (_phony or phony_names(file, phony_dims)) if as_netcdf else None
        decoders = {
            "mask_and_scale": mask_and_scale,
            "decode_times": decode_times,
            "decode_timedelta": decode_timedelta,
            "decode_coords": decode_coords,
            "use_cftime": use_cftime,
        }
        options = Options.from_arguments(locals(), name=group, phony=phony)
        try:
            catalogue = open_catalogue(filename_or_obj, options, inputs)
        except UnknownNameError:
            if file:
                require_group(file, group)
            raise
        if file:
            catalogue = with_netcdf_details(catalogue, group, options.drop_variables)
        # A store holds strings as strings, so its single bytes are not the letters of words.
        decoders["concat_characters"] = (
            not catalogue.is_store if concat_characters is None else concat_characters
        )
        dataset = backend_dataset(catalogue, decomp_threads, decoders, filename_or_obj)
        has_unnamed = catalogue.is_netcdf and not catalogue.is_store and NONE_VAR_NAME in dataset.data_vars
        return dataset.rename_vars({NONE_VAR_NAME: None}) if has_unnamed else dataset

    @remembering()
    def open_groups_as_dict(
        self, filename_or_obj: Any, *, group: str | None = None, **options: Any
    ) -> dict[str, xr.Dataset]:
        """Open a group and all below it. Call it through `xarray.open_groups`."""
        filename_or_obj = with_options(filename_or_obj, options.pop("storage_options", None))
        if _is_stream(filename_or_obj):
            shared = _h5netcdf_options({**options, "group": group})
            return H5netcdfBackendEntrypoint().open_groups_as_dict(_as_file(filename_or_obj), **shared)

        from dask_h5dist._inputs.discover import list_inputs
        from dask_h5dist._xarray.decode import split_by_group
        from dask_h5dist._xarray.from_file import group_paths
        from dask_h5dist._xarray.from_store import container_for_xarray
        from dask_h5dist._xarray.like_netcdf import phony_names, require_group

        inputs = list_inputs(filename_or_obj, options.get("version"))  # Once, so that all is of one version.
        first, base = container_for_xarray(inputs[0]), (group or "").strip("/")
        open_group = partial(self.open_dataset, filename_or_obj, _inputs=inputs)
        groups: dict[str, xr.Dataset] = {}
        if first.master:
            top, rest = first.master.locate(base)
            within = [top] if rest else top.groups_within()
            for each in within:
                lacks_rows = len(within) > 1 and not each.group.has_rows
                own = {key: value for key, value in options.items() if not (lacks_rows and key in _FOR_ROWS)}
                dataset = open_group(group=each.full_name(rest).removeprefix(first.master.group_path), **own)
                path = each.group_path.removeprefix(top.group_path)
                groups |= {
                    f"{path}/{k}".strip("/"): part for k, part in split_by_group(dataset, rest).items()
                }
        else:
            require_group(first.path, group)
            phony = phony_names(first.path, options.get("phony_dims"))
            groups = {
                path: open_group(group=f"{base}/{path}", _phony=phony, **options)
                for path in group_paths(first.path, base)
            }
        # As in xarray's own engines, paths are relative if a group was asked for.
        return {(path or "." if group else f"/{path}"): dataset for path, dataset in groups.items()}

    def open_datatree(self, filename_or_obj: Any, **options: Any) -> xr.DataTree:
        """Open a group and all below it as a tree. Call it through `xarray.open_datatree`."""
        groups = self.open_groups_as_dict(filename_or_obj, **options)
        tree = xr.DataTree.from_dict(groups)
        for path, dataset in groups.items():
            tree[path].set_close(dataset.close)
        return tree
