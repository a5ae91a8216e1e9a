"""How netCDF-4 writes dimensions and attributes in HDF5. Plain HDF5 files may follow any part of it."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from dask_h5dist._hdf5.attrs import foreign_attrs
from dask_h5dist._hdf5.handles import H5PY_ERRORS
from dask_h5dist._hdf5.links import own_children
from dask_h5dist._hdf5.netcdf import is_bare, is_scale
from dask_h5dist._model.warn import warn

_FILTER_IDS = {"szip": 4, "bzip2": 307, "blosc": 32001, "zstd": 32015}


@dataclass(frozen=True, slots=True)
class Dimension:
    name: str
    path: str  # Of its scale.
    size: int
    unlimited: bool
    bare: bool  # Whether the scale only marks the dimension, and holds no coordinate.


def _ancestors(group: Any) -> list[Any]:
    """The groups from the root down to this one."""
    parts = [part for part in group.name.split("/") if part]
    return [group.file["/" + "/".join(parts[:depth])] for depth in range(len(parts) + 1)]


class Scales:
    """The dimensions of one open file."""

    def __init__(self, group: Any) -> None:
        self._file = group.file
        self._is_sound = False
        # Finding a scale's name from a reference searches the whole file, so those in view are listed first.
        self._known: dict[Any, Dimension] = {}
        self._numbered: dict[int, Dimension] = {}
        for ancestor in _ancestors(group):
            for dataset in filter(is_scale, own_children(ancestor, h5py.Dataset).values()):
                dimension = self.dimension(dataset)
                if "_Netcdf4Dimid" in dataset.attrs:
                    self._numbered[int(np.ravel(dataset.attrs["_Netcdf4Dimid"])[0])] = dimension

    def _referenced(self, reference: Any, *, needs_name: bool = False) -> Any:
        """None for a deleted dataset, whose references stay behind."""
        try:
            node = self._file[reference]
            if isinstance(node, h5py.Dataset) and (not needs_name or node.id in self._known or node.name):
                return node
        except H5PY_ERRORS:
            pass
        if not self._is_sound:
            # A damaged dataset fails in the same way, but still has a name, so a visit raises.
            h5py.h5o.visit(self._file.id, lambda name, info: None, info=True)
            self._is_sound = True
        return None

    def dimension(self, scale: Any) -> Dimension:
        if scale.id not in self._known:
            size, unlimited = scale.shape[0], scale.maxshape[0] is None
            # An unlimited dimension is as long as the longest variable that has it.
            users = scale.attrs.get("REFERENCE_LIST", ()) if unlimited else ()
            for reference, axis in users:
                user = self._referenced(reference)
                is_longer = user is not None and axis < user.ndim and user.shape[axis] > size
                # A deleted dataset can still be opened until its space is used again, but has no name.
                if is_longer and self._referenced(reference, needs_name=True) is not None:
                    size = user.shape[axis]
            name = scale.name.rpartition("/")[2]
            self._known[scale.id] = Dimension(name, scale.name, size, unlimited, is_bare(scale))
        return self._known[scale.id]

    def of(self, dataset: Any) -> list[Dimension | None]:
        """The dimension of each axis; None where it has no scale, or one of another length."""
        shape = dataset.shape or ()
        found: list[Dimension | None] = [None] * len(shape)
        if is_scale(dataset):
            numbers = np.ravel(dataset.attrs.get("_Netcdf4Coordinates", [])).tolist()
            if len(numbers) == len(shape) > 1:
                found = [self._numbered.get(number) for number in numbers]
            elif len(shape) == 1:
                found = [self.dimension(dataset)]
        elif "DIMENSION_LIST" in dataset.attrs:
            for axis, references in zip(range(len(shape)), dataset.attrs["DIMENSION_LIST"], strict=False):
                # Tools that copy attributes blindly leave other things than references here.
                last = np.ravel(references)[-1:].tolist()  # netCDF takes the last.
                if not last or not isinstance(last[0], h5py.Reference):
                    continue
                if (scale := self._referenced(last[0], needs_name=True)) is not None and scale.shape:
                    found[axis] = self.dimension(scale)
                else:
                    where = f"{dataset.name!r} in {self._file.filename}"
                    warn(f"Axis {axis} of {where} has lost its dimension scale, and with it its name.")
        return [
            d if d and (d.size == size or (d.unlimited and d.size > size)) else None
            for d, size in zip(found, shape, strict=True)
        ]


class PhonyNames:
    """netCDF's names for axes without a scale. Their numbers run on from group to group."""

    def __init__(self) -> None:
        self._count = 0
        self._groups: dict[str, dict[int, list[str]]] = {}

    def by_length(self, group: Any, scales: Scales) -> dict[int, list[str]]:
        """The names for axes of each length. A dataset takes them in order."""
        for ancestor in _ancestors(group):
            if ancestor.name not in self._groups:
                self._groups[ancestor.name] = self._make_names(ancestor, scales)
        return self._groups[group.name]

    def _make_names(self, group: Any, scales: Scales) -> dict[int, list[str]]:
        names: dict[int, list[str]] = {}
        needed: Counter[int] = Counter()
        for dataset in own_children(group, h5py.Dataset).values():
            if is_scale(dataset):
                dimension = scales.dimension(dataset)
                if not dimension.unlimited:
                    names.setdefault(dimension.size, []).append(dimension.name)
            elif not any(scales.of(dataset)):
                needed |= Counter(dataset.shape or ())
        for size, count in needed.items():
            while len(names.setdefault(size, [])) < count:
                names[size].append(f"phony_dim_{self._count}")
                self._count += 1
        return names


def netcdf_attrs(node: Any) -> dict[str, Any]:
    """Attributes as netCDF readers give them: text decoded, and a single value without its array."""
    attrs = {}
    for name, value in foreign_attrs(node).items():
        # These two must keep the type of the values that they stand for.
        is_value = name in ("_FillValue", "missing_value")
        if isinstance(value, h5py.Empty):
            value = (b"" if is_value else "") if value.dtype.kind == "S" else np.array([], value.dtype)
        elif isinstance(value, np.ndarray | np.bytes_) and h5py.check_string_dtype(value.dtype):
            wide = node.attrs.get_id(name).dtype.itemsize > 1
            decodes = wide or (value.size == 1 and not is_value)
            value = [_text(item) if decodes else item for item in np.ravel(value).tolist()]
        attrs[name] = value[0] if isinstance(value, np.ndarray | list) and len(value) == 1 else value
    return attrs


def _text(item: Any) -> Any:
    return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item


def netcdf_encoding(dataset: Any) -> dict[str, Any]:
    """How a dataset is stored, as the `encoding` that `to_netcdf` takes."""
    properties = dataset.id.get_create_plist()
    filters = {properties.get_filter(index)[0] for index in range(properties.get_nfilters())}
    encoding = {
        "contiguous": dataset.chunks is None,
        "chunksizes": dataset.chunks,
        "zlib": dataset.compression == "gzip",
        **{name: number in filters for name, number in _FILTER_IDS.items()},
        "shuffle": dataset.shuffle,
        "fletcher32": dataset.fletcher32,
    }
    if dataset.compression == "gzip":
        encoding["complevel"] = dataset.compression_opts
    if dataset.compression == "lzf":
        encoding |= {"compression": "lzf", "compression_opts": None}
    return encoding
