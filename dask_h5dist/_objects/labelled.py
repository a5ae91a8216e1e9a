"""Strategies for xarray objects. xarray is imported only to read one of them."""

import sys
from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._objects.nodes import child, unsupported
from dask_h5dist._objects.read import read_eagerly, read_value
from dask_h5dist._objects.strategies import Builtin
from dask_h5dist._objects.write import write_member

# The rest of an encoding describes the file that the variable came from.
_KEPT_ENCODING = ("_FillValue", "add_offset", "calendar", "dtype", "missing_value", "scale_factor", "units")


def _xarray() -> Any:
    import xarray

    return xarray


class _XarrayBacked(Builtin):
    class_name: str

    def applies(self, value: Any) -> bool:
        # If xarray has not been imported, the value cannot be one of its objects.
        module = sys.modules.get("xarray")
        return module is not None and type(value) is getattr(module, self.class_name, None)

    def metadata(self) -> Mapping[str, str]:
        return {"xarray": _xarray().__version__}

    def compatible(self, stored: Mapping[str, str | int]) -> bool:
        # xarray's versions are dates, and do not signal breaking changes.
        return True


class XarrayVariable(_XarrayBacked):
    name = "xarray_variable"
    class_name = "Variable"

    def applies(self, value: Any) -> bool:
        # The engine's variables are of a subclass until they are read.
        return super().applies(value) or is_a(value, "dask_h5dist.Versioned")

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        # pandas holds strings in a type of its own, which an array of objects represents without loss.
        is_pandas_text = getattr(value.dtype, "name", None) in ("str", "string")
        write_member(node, "dims", value.dims, ".dims")
        write_member(node, "data", value.values if is_pandas_text else value.data, ".data")
        if value.attrs:
            write_member(node, "attrs", dict(value.attrs), ".attrs")
        if encoding := {key: item for key, item in value.encoding.items() if key in _KEPT_ENCODING}:
            if isinstance(encoding.get("dtype"), type):
                encoding["dtype"] = np.dtype(encoding["dtype"])
            write_member(node, "encoding", encoding, ".encoding")

    def read(self, node: h5py.Group) -> Any:
        extras = {part: read_eagerly(node, part) for part in ("attrs", "encoding") if part in node}
        data = read_value(child(node, "data"))
        # The slow path would turn an array of objects into one of dates or strings.
        return _xarray().Variable(read_eagerly(node, "dims"), data, **extras, fastpath=data.ndim > 0)


def _write_coordinates(node: h5py.Group, value: Any) -> None:
    indexes = _xarray().indexes
    groups, derived = [], set()
    for index, variables in value.xindexes.group_by_index():
        if type(index) is indexes.PandasMultiIndex:
            # Its own coordinate is the tuples of its levels, and is rebuilt from them.
            derived.add(index.dim)
        elif type(index) is not indexes.PandasIndex:
            raise unsupported(f"it has a {type(index).__name__}. Drop that with drop_indexes.")
        groups.append([name for name in variables if name not in derived])
    variables = {
        name: item.to_base_variable() for name, item in value.coords.variables.items() if name not in derived
    }
    indexed = {name for names in groups for name in names}
    unindexed = {name: item for name, item in variables.items() if name not in indexed}
    by_index = [{name: variables[name] for name in names} for names in groups]
    write_member(node, "coords", unindexed, ".coords")
    write_member(node, "indexes", by_index, ".xindexes")
    write_member(node, "order", list(value.coords), ".coords")


def _read_coordinates(node: h5py.Group) -> Any:
    xarray = _xarray()
    # An index lives in memory, whatever `lazy` says.
    groups = read_eagerly(node, "indexes")
    variables = read_value(child(node, "coords"))
    for indexed in groups:
        variables.update(indexed)
    dataset = xarray.Dataset(coords=xarray.Coordinates(variables, indexes={}))
    for indexed in groups:
        dataset = dataset.set_xindex(list(indexed))
    ordered = {name: dataset.variables[name] for name in read_eagerly(node, "order")}
    return xarray.Coordinates(ordered, indexes=dict(dataset.xindexes))


class XarrayDataArray(_XarrayBacked):
    name = "xarray_dataarray"
    class_name = "DataArray"

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        write_member(node, "name", value.name, ".name")
        write_member(node, "variable", value.variable.to_base_variable(), "")
        _write_coordinates(node, value)

    def read(self, node: h5py.Group) -> Any:
        variable = read_value(child(node, "variable"))
        array = _xarray().DataArray(variable, coords=_read_coordinates(node))
        # Assigned afterwards, since the constructor names an unnamed array after its Dask graph.
        array.name, array.encoding = read_eagerly(node, "name"), variable.encoding
        return array


class XarrayDataset(_XarrayBacked):
    name = "xarray_dataset"
    class_name = "Dataset"

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        variables = {key: value.variables[key].to_base_variable() for key in value.data_vars}
        write_member(node, "data_vars", variables, "")
        write_member(node, "attrs", dict(value.attrs), ".attrs")
        _write_coordinates(node, value)

    def read(self, node: h5py.Group) -> Any:
        variables, attrs = read_value(child(node, "data_vars")), read_eagerly(node, "attrs")
        return _xarray().Dataset(variables, _read_coordinates(node), attrs)


class XarrayDataTree(_XarrayBacked):
    name = "xarray_datatree"
    class_name = "DataTree"

    def write(self, group: h5py.Group, name: str, value: Any) -> None:
        node = group.create_group(name, track_order=True)
        # Coordinates that the top inherits from a parent would otherwise be lost.
        datasets = {path: tree.to_dataset(inherit=tree is value) for path, tree in value.subtree_with_keys}
        write_member(node, "name", value.name, ".name")
        write_member(node, "datasets", datasets, "")

    def read(self, node: h5py.Group) -> Any:
        datasets = read_value(child(node, "datasets"))
        return _xarray().DataTree.from_dict(datasets, name=read_eagerly(node, "name"))


STRATEGIES = (XarrayVariable(), XarrayDataArray(), XarrayDataset(), XarrayDataTree())
