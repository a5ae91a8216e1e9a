"""What labels a store's variables from outside them, and is lost if they are copied on their own."""

import posixpath
from collections.abc import Collection, Iterator

from dask_h5dist._model.compatibility import XARRAY, times_of
from dask_h5dist._model.master import Master


def _indexes(master: Master) -> Iterator[tuple[str, str, int]]:
    """The name, dimension and length of each array that labels a dimension, alone or in a MultiIndex."""
    levels = {name for own in master.extra.get(XARRAY, {}).get("levels", {}).values() for name in own}
    for name in master.schema.arrays:
        dims = master.dims_of(name)
        if name in levels or dims == (name,):
            yield name, dims[0], master.shape_of(name)[0]


def indexes_left_out(master: Master, names: Collection[str], top: str | None = None) -> list[str]:
    """The indexes of these arrays that are not among them, by their paths.

    Those that a DataTree's node inherits lie in the groups above it. The group `top`, and all below it,
    count as copied too.
    """
    taken = master.schema.arrays.keys() & names
    sizes = {each for n in taken for each in zip(master.dims_of(n), master.shape_of(n), strict=True)}
    top = master.group_path if top is None else top
    group, found = master, []
    while True:
        own = [(name, (dim, size)) for name, dim, size in _indexes(group) if (dim, size) in sizes]
        sizes -= {axis for _, axis in own}
        if group is master:
            found += [master.full_name(name) for name, _ in own if name not in taken]
        elif len(group.group_path) < len(top) and XARRAY in group.extra:
            found += [f"/{group.full_name(name)}" for name, _ in own]
        if not group.group_path:
            return found
        group = group.at(posixpath.dirname(group.group_path))


def with_time_zone(master: Master, names: Collection[str]) -> list[str]:
    """Those of the arrays that hold the UTC of times with a zone."""
    return [name for name in names if "zone" in (times_of(master.extra, name) or {})]
