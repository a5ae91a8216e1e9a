"""The file without its large variables' values.

xarray and its engine write it, so the conventions are theirs.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dask_h5dist._dask.table import is_lazy
from dask_h5dist._netcdf.packing import checked_for_overwriting
from dask_h5dist._xarray import compat

_SMALL_BYTES = 256 << 10  # Values in memory that the engine writes sooner than a task would start.
_CODEC_KEYS = ("zlib", "szip", "bzip2", "blosc", "zstd", "compression")
_ENCODINGS: dict[str, dict[str, Any]] = {
    "gzip": {"zlib": True, "complevel": 1},
    "zstd": {"compression": "zstd", "complevel": 1},
    "lzf": {"compression": "lzf", "complevel": 0},
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Engine:
    """One of xarray's netCDF-4 engines, with its options."""

    name: str
    format: str | None
    invalid_netcdf: bool
    auto_complex: bool | None

    @contextmanager
    def open(self, path: Path, mode: str) -> Iterator[Any]:
        store = compat.open_netcdf_store(
            str(path),
            mode,
            self.name,
            format=self.format,
            invalid_netcdf=self.invalid_netcdf,
            auto_complex=self.auto_complex,
        )
        try:
            yield store
        finally:
            store.close()


class Group(NamedTuple):
    path: str | None  # None for the root.
    dataset: xr.Dataset
    encoding: Mapping[Any, Any]
    unlimited_dims: Any
    has_children: bool = False


class Pending(NamedTuple):
    """A variable of the skeleton that still lacks its values."""

    group: str | None
    name: str
    values: Any  # A Dask or NumPy array, as CF encodes it.


def store_of(root: Any, group: str | None) -> Any:
    return root if group is None else compat.child_store(root, group)


def _takes_default_codec(variable: xr.Variable, given: Mapping[str, Any]) -> bool:
    # A variable that was read from an uncompressed file has `zlib=False`; only the caller's own means "none".
    is_decided = given.get("contiguous") or any(key in given for key in _CODEC_KEYS)
    has_codec = any(variable.encoding.get(key) for key in _CODEC_KEYS)
    has_filters = variable.ndim > 0 and variable.dtype.kind not in "OUT"
    return has_filters and not is_decided and not has_codec


def _is_pending(values: Any) -> bool:
    if is_lazy(values):
        return bool(values.size)
    return values.nbytes > _SMALL_BYTES and values.dtype.kind not in "OUT"


def _write_group(store: Any, group: Group, compression: str | None) -> Iterator[Pending]:
    for key, variable in compat.define_group(store, group.dataset, group.encoding, group.unlimited_dims):
        name, given = compat.NONE_VAR_NAME if key is None else str(key), group.encoding.get(key, {})
        if compression and _takes_default_codec(variable, given):
            chosen = {own: given[own] for own in ("complevel", "shuffle") if own in given}
            default = {**_ENCODINGS[compression], "shuffle": True, "contiguous": False}
            variable.encoding = {**variable.encoding, **default, **chosen}
        strict = key in group.encoding
        existing = compat.existing_variable(store, name)
        values = checked_for_overwriting(name, variable, *existing) if existing else variable.data
        compat.define_variable(store, name, variable, strict=strict, unlimited_dims=group.unlimited_dims)
        if not _is_pending(values):
            compat.netcdf_array(store, name)[...] = np.asarray(values)
            continue
        if (
            group.has_children
            and not is_lazy(values)
            and set(variable.dims) & set(group.unlimited_dims or ())
        ):
            # A group inherits a dimension only if it has the right length by then, and writing gives it that.
            last_cell = tuple(slice(size - 1, size) for size in values.shape)
            compat.netcdf_array(store, name)[last_cell] = values[last_cell]
        yield Pending(group.path, name, values)


def write_skeleton(
    path: Path, mode: str, engine: Engine, groups: Sequence[Group], compression: str | None
) -> list[Pending]:
    with engine.open(path, mode) as root:
        return [
            pending
            for group in groups
            for pending in _write_group(store_of(root, group.path), group, compression)
        ]
