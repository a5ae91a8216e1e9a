"""Mode "a" and `append_dim`, which add variables and rows."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask_h5dist._api.assigning import as_stored
from dask_h5dist._api.options import KEEP, StoreOptions
from dask_h5dist._api.sources import table_of
from dask_h5dist._api.updates.parts import Part, require_stored
from dask_h5dist._dask.batch import Batch
from dask_h5dist._dask.comparing import has_stored_values
from dask_h5dist._model.compatibility import XARRAY
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._model.names import is_within
from dask_h5dist._model.warn import warn
from dask_h5dist._store.changes import emptying
from dask_h5dist._store.locate import Target, destination
from dask_h5dist._store.versions import require_sealed
from dask_h5dist.errors import ArgumentError


def refuse_misfits(part: Part, target: Target) -> Part:
    """In mode "a" a variable that replaces another must have the group's sizes: `append_dim` may be amiss."""
    if not part.is_xarray or (master := target.stored()) is None:
        return part
    from dask_h5dist._xarray.regions import check_fit, own_variables, stored_names, stored_sizes

    names, source = stored_names(master), part.source
    if is_a(source, "xarray.Dataset"):
        if part.is_static and part.options.mode == "a-":
            return replace(
                part, source=source.drop_vars([name for name in source.variables if name in names])
            )
        variables = own_variables(source)
    else:
        variables = {source.name: source.variable, **own_variables(source.coords.to_dataset())}
    sizes = stored_sizes(master)
    for name, variable in variables.items():
        if name in names and XARRAY in master.extra and not variable.sizes.items() <= sizes.items():
            check_fit(name, variable, master, names[name], {})
    if not part.is_static:
        return part
    written = _to_write(variables, master, part.options)
    _warn_of_changes(written, master)
    return replace(part, source=source.drop_vars([name for name in source.data_vars if name not in written]))


def _to_write(statics: Mapping[Any, Any], master: Master, options: StoreOptions) -> list[Any]:
    """Of the variables without `append_dim`, the new ones, and in mode "a" those that differ."""
    from dask_h5dist._xarray.regions import check_fit, stored_names

    names, written = stored_names(master), []
    for name, variable in statics.items():
        if name in names:
            check_fit(name, variable, master, names[name], {})
            if options.mode == "a-":
                continue
            value = as_stored(master, names[name], (), variable, any_packing=True)
            if has_stored_values(master, names[name], value, options.scheduler, signed_zeros=True):
                continue
        written.append(name)
    return written


def _warn_of_changes(written: Iterable[Any], master: Master) -> None:
    from dask_h5dist._xarray.regions import stored_names

    if changed := [name for name in written if name in stored_names(master)]:
        warn(
            f"The append to {master.path} changes {[master.full_name(name) for name in changed]} for the "
            "earlier rows too. To keep what is stored, pass mode='a-'."
        )


def split_for_append(part: Part, target: Target) -> Part:
    """The part with what runs along `append_dim` as its source, and the `others` that are to be written.

    That computes the others, to compare them with the store's, so it is done once.
    """
    options, dim = part.options, part.options.append_dim
    if dim is None or options.edits or part.others is not None:
        return part
    if options.dim not in (None, dim):
        raise ArgumentError(f"dim={options.dim!r} and append_dim={dim!r} differ; give one of them.")
    if not part.is_xarray or (master := target.stored()) is None or not master.schema.arrays:
        return part
    from dask_h5dist._xarray.append import refuse_new_encodings
    from dask_h5dist._xarray.encoding import Encodings
    from dask_h5dist._xarray.regions import as_dataset, own_variables, stored_sizes

    dataset, sizes = as_dataset(part.source, master), stored_sizes(master)
    if dim not in sizes or dim not in dataset.dims:
        raise ArgumentError(
            f"append_dim={dim!r} does not match any existing dataset dimensions: {master.path} has "
            f"{list(sizes)}, and the source {list(dataset.dims)}."
        )
    refuse_new_encodings(options.explicit_encodings, master.schema, master.path)
    Encodings(explicit=options.explicit_encodings).check_names(dataset.variables)
    statics = {name: own for name, own in own_variables(dataset).items() if dim not in own.dims}
    written = _to_write(statics, master, options)
    apart = [name for name, own in dataset.variables.items() if dim not in own.dims]
    # Dropping one coordinate of a MultiIndex would drop all of them.
    written += [
        own for name in written if name in dataset.xindexes for own in dataset.xindexes.get_all_coords(name)
    ]
    others = dataset.drop_vars([name for name in dataset.variables if name not in written])
    return replace(part, source=dataset.drop_vars(apart), others=others.drop_attrs(deep=False))


def refuse_uneven_growth(parts: Sequence[Part], target: Target, dim: str) -> None:
    """A tree no longer opens once a group has another length than one above it."""
    from dask_h5dist._xarray.regions import stored_sizes

    if (root := destination(target.given)[2]) is None:
        return
    paths = [path for path in root.manifest.groups if is_within(path, target.group)]
    before = {path: sizes[dim] for path in paths if dim in (sizes := stored_sizes(root.at(path)))}
    added = {part.group: part.source.sizes[dim] for part in parts if dim in part.source.dims}
    after = {path: before.get(path, 0) + added.get(path, 0) for path in (*before, *added)}
    for above, below in itertools.permutations(after, 2):
        was_uneven = above in before and below in before and before[above] != before[below]
        if is_within(below, above) and after[above] != after[below] and not was_uneven:
            raise ArgumentError(
                f"Cannot append to {root.path}: along {dim!r}, the group '/{below}' would have length "
                f"{after[below]}, and '/{above}' above it {after[above]}. The tree must have the same groups "
                "with that dimension as the store."
            )


def _appending(options: StoreOptions) -> StoreOptions:
    return replace(options, mode="append", dim=options.append_dim, unlimited_dims=None, encoding=None)


def as_plain_append(part: Part, target: Target) -> Part | None:
    """The job, if `append_dim` only adds rows or makes the group. The part has been split."""
    options, master = part.options, target.stored()
    if master is None or not master.schema.arrays:
        return replace(part, options=replace(options, mode="append", dim=options.append_dim))
    if not part.is_xarray:
        if options.append_dim != master.schema.dim:
            raise ArgumentError(
                f"append_dim={options.append_dim!r}; arrays without labels can only be appended along the "
                f"rows of {master.path}, {master.schema.dim!r}."
            )
        return replace(part, options=replace(_appending(options), encoding=options.encoding))
    if master.schema.dim != options.append_dim or part.others is None or part.others.variables:
        return None
    return replace(part, options=_appending(options))


def plan_append(batch: Batch, part: Part) -> None:
    """An append that must first turn the rows to `append_dim`, or that writes other variables too."""
    from dask_h5dist._xarray.repartition import is_cut_on_other_axes, table_along

    options, master = part.options, require_stored(batch.target(part.group))
    rows, others = part.source, part.others
    layout: dict[str, Any] = {"compression": master.schema.compression}
    if master.schema.dim != options.append_dim:
        require_sealed(master)
        if master.group.sets:
            warn(
                f"{master.path} has its rows along {master.schema.dim!r}, so it is written again, once, "
                f"with them along {options.append_dim!r}. That becomes the first axis in its files, while "
                "xarray keeps showing the present order. To spare that, pass dim= when it is first stored."
            )
        table = table_along(master, str(options.append_dim))
        batch.transaction.add(emptying(master))
        size = "blocks" if is_cut_on_other_axes(master) else None
        batch.store(table, part.group, mode="a", partition_size=size, **layout)
    _warn_of_changes(others.variables, master)
    # Coordinates go first and on their own, since other variables must agree with the store's.
    coords = others.drop_vars(list(others.data_vars))
    for dataset in (coords, others.drop_vars(list(others.coords))):
        if dataset.variables:
            encoding = options.encoding and KEEP
            if explicit := {
                n: own for n, own in options.explicit_encodings.items() if n in dataset.variables
            }:
                encoding = explicit
            own = StoreOptions(mode="a", append_dim=options.append_dim, encoding=encoding, **layout)
            batch.store(table_of(dataset, batch.target(part.group), own), part.group, mode="a", **layout)
    own = _appending(options)
    batch.store(table_of(rows, batch.target(part.group), own), part.group, mode="append", **own.layout)
