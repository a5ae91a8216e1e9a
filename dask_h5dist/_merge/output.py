"""How a merged file differs from its store: in chunks, codec, unlimited dimensions and the units of times."""

import math
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from dask_h5dist._hdf5.netcdf import TIME_ATTRS
from dask_h5dist._merge.job import MergeJob
from dask_h5dist._model.arguments import parse_names
from dask_h5dist._model.attributes import Attrs
from dask_h5dist._model.compatibility import XARRAY
from dask_h5dist._model.manifest import Group
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Variable
from dask_h5dist._model.times import coarsest_unit, finest_unit, own_unit
from dask_h5dist._model.tree import tree_of
from dask_h5dist._read.reader import read_source
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist.errors import UnknownNameError

# Times in partitions get other units only up to this many, since one task reads and writes them all.
_MAX_TIMES = 1 << 22
_BOUNDS = ("bounds", "climatology")


def unlimited_paths(master: Master, given: Any) -> frozenset[str]:
    """The dimensions that `unlimited_dims=` stands for, by default those that the store was given."""
    dims = {dim for dataset in tree_of(master.manifest).datasets.values() for dim in dataset.dims}
    if given is None:
        groups = master.manifest.groups.items()
        return frozenset(dims & {posixpath.join(p, dim) for p, g in groups for dim in g.schema.unlimited})
    if isinstance(given, Mapping):
        by_group = ((str(path).strip("/"), parse_names(own, "unlimited_dims")) for path, own in given.items())
        wanted = {posixpath.join(path, name) for path, names in by_group for name in names}
        unknown, found = wanted - dims, wanted
    else:
        wanted = set(parse_names(given, "unlimited_dims"))
        found = {dim for dim in dims if posixpath.basename(dim) in wanted}
        unknown = wanted.difference(map(posixpath.basename, found))
    if unknown:
        raise UnknownNameError(f"unlimited_dims names {sorted(unknown)}; expected some of {sorted(dims)}.")
    return frozenset(found)


def _holds_times(group: Group, name: str, variable: Variable) -> bool:
    role = group.extra.get(XARRAY, {}).get("roles", {}).get(name, {})
    return variable.dtype.kind in "mM" or "calendar" in (role.get("times") or {})


def _output_variable(group: Group, name: str, variable: Variable, job: MergeJob) -> Variable:
    shape = variable.shape if name in group.schema.statics else variable.whole_shape(group.rows)
    is_small = name not in group.set_of or math.prod(shape) <= _MAX_TIMES
    may_coarsen = job.coarsens_times and is_small and _holds_times(group, name, variable)
    fitted = tuple(min(n, max(1, size)) for n, size in zip(variable.chunks, shape, strict=True))
    return replace(
        variable,
        chunks=fitted if name in group.set_of else variable.chunks,
        compressor=variable.compressor if job.compression == "keep" else None,
        time_unit=own_unit(variable.dtype) if may_coarsen else None,
    )


def output_of(master: Master, job: MergeJob) -> Master:
    """What the merged file will hold. Variables with a `time_unit` are those that may get a coarser one."""
    groups = {}
    for path, group in master.manifest.groups.items():
        arrays = {name: _output_variable(group, name, own, job) for name, own in group.schema.arrays.items()}
        schema = replace(
            group.schema.with_arrays(arrays),
            compression=group.schema.compression if job.compression == "keep" else job.compression,
            unlimited=tuple(
                dim for above, dim in map(posixpath.split, sorted(job.unlimited)) if above == path
            ),
        )
        groups[path] = replace(group, schema=schema)
    return Master(job.out, replace(master.manifest, groups=groups))


def bounded_times(group: Group, attrs: Attrs) -> Iterator[tuple[str, str]]:
    """Each variable of times that has bounds, with those.

    CF gives bounds the units of their coordinate, and CDO never looks at their own.
    """
    times = {name for name, variable in group.schema.arrays.items() if _holds_times(group, name, variable)}
    for name in sorted(times):
        named = (attrs.get(name, {}).get(key) for key in _BOUNDS)
        yield from ((name, bounds) for bounds in named if isinstance(bounds, str) and bounds in times)


def _time_units(stored: Master, output: Group) -> dict[str, str | None]:
    """The unit of each variable of a group that may get a coarser one; None where it keeps its own."""
    arrays = output.schema.arrays
    own = {name: variable.time_unit for name, variable in arrays.items() if variable.time_unit}
    attrs, units = read_all_attrs(stored) if own else {}, dict(own)
    for name in own:
        is_described = arrays[name].dtype.kind in "mM" and attrs.get(name, {}).keys() & set(TIME_ATTRS)
        if not is_described:
            units[name] = coarsest_unit(read_source(stored.source(name)))
    for pair in bounded_times(output, attrs):
        common = finest_unit(units.get(name) or own_unit(arrays[name].dtype) or "ns" for name in pair)
        units |= dict.fromkeys(own.keys() & set(pair), common)
    return {name: None if finest_unit([unit, own[name]]) == unit else unit for name, unit in units.items()}


def with_time_units(master: Master, output: Master) -> Master:
    """The output with its times in the coarsest units that are exact. It reads them all."""
    groups = {}
    for path, group in output.manifest.groups.items():
        units, arrays = _time_units(master.at(path), group), group.schema.arrays
        changed = {name: replace(arrays[name], time_unit=unit) for name, unit in units.items()}
        groups[path] = replace(group, schema=group.schema.with_arrays(changed))
    return replace(output, manifest=replace(output.manifest, groups=groups))
