"""The keywords that `store` shares with `to_zarr`: `region`, `append_dim` and their modes.

xarray is imported only where the source is one of its objects.
"""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from dask_h5dist._api.assigning import as_stored
from dask_h5dist._api.options import KEEP, StoreOptions
from dask_h5dist._api.sources import table_of
from dask_h5dist._dask.batch import Batch
from dask_h5dist._dask.regions import RegionValue, region_value
from dask_h5dist._dask.store import has_stored_values, lay_out_placeholders
from dask_h5dist._dask.table import flatten
from dask_h5dist._model.attributes import ROOT, same_attr
from dask_h5dist._model.compatibility import XARRAY
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import Plan
from dask_h5dist._model.warn import warn
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._store.changes import emptying, updating_attrs
from dask_h5dist._store.locate import Target, destination
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist._store.templates import commit_template, seal_template, waiting_template
from dask_h5dist._store.versions import require_sealed, require_versions
from dask_h5dist.errors import ArgumentError, NotFoundError, UnknownNameError, UnsupportedError


@dataclass(frozen=True, slots=True, eq=False)
class Part:
    """What a call writes to one group."""

    group: str
    source: Any
    options: StoreOptions
    labelled: Any  # The source, in a tree with the coordinates that it inherits.
    _: KW_ONLY
    keeps_stored: bool = False  # Whether only those of its variables count that the group lacks.

    @property
    def is_xarray(self) -> bool:
        return is_a(self.source, "xarray.Dataset", "xarray.DataArray")


def _stored(target: Target) -> Master:
    if (master := target.stored()) is None:
        place = f"{destination(target.given)[0]}{f' in the group {target.group!r}' if target.group else ''}"
        raise NotFoundError(
            f"Nothing is stored at {place}, and a region or mode='r+' only changes values. Write a template "
            "first, with store(..., compute=False)."
        )
    return master


# Regions.


def _xarray_values(part: Part, master: Master) -> list[tuple[str, Any, Any]]:
    from dask_h5dist._xarray.append import refuse_new_encodings
    from dask_h5dist._xarray.regions import as_dataset, region_variables, resolve_region

    options = part.options
    refuse_new_encodings(options.explicit_encodings, master.schema, master.path)
    dataset, labelled = as_dataset(part.source, master), as_dataset(part.labelled, master)
    wanted = dict.fromkeys(dataset.dims, "auto") if isinstance(options.region, str) else options.region
    region = resolve_region(labelled, master, wanted)
    if options.append_dim in region:
        raise ArgumentError(
            f"You cannot list the same dimension in both append_dim and region: {options.append_dim!r}."
        )
    variables = region_variables(dataset, master, None if options.region is None else region)
    return [
        (name, tuple(region.get(d, slice(None)) for d in master.dims_of(name)), v)
        for name, v in variables.items()
    ]


def _bare_values(part: Part, master: Master) -> list[tuple[str, Any, Any]]:
    region = part.options.region or {}
    if isinstance(region, str) or not all(isinstance(key, slice) for key in region.values()):
        raise ArgumentError("region='auto' goes by labels, so it needs an xarray object; give slices.")
    if is_a(part.source, "pandas.DataFrame"):
        arrays = dict(part.source.items())
    else:
        arrays = dict(flatten(part.source)) if isinstance(part.source, Mapping) else {None: part.source}
    values = []
    for given, value in arrays.items():
        dims = master.dims_of(name := master.variable_name(given))
        if region and not region.keys() & set(dims):
            raise ArgumentError(f"region names {list(region)}; {name!r} has the dimensions {dims}.")
        values.append((name, tuple(region.get(dim, slice(None)) for dim in dims), value))
    if unknown := region.keys() - {dim for name, _, _ in values for dim in master.dims_of(name)}:
        raise ArgumentError(f"region names {sorted(unknown)}, which none of the variables has.")
    return values


def _region_values(part: Part, master: Master) -> list[RegionValue]:
    """Arrays of the master that would stay the same are left out, so that most regions need no commit."""
    options, found = part.options, []
    values = (_xarray_values if part.is_xarray else _bare_values)(part, master)
    if options.append_dim is not None:
        raise UnsupportedError(
            "Give either append_dim or region: append a template, and then fill its regions."
        )
    if options.ids is not None or options.flags is not None:
        raise ArgumentError("A region or mode='r+' takes neither ids nor flags; see Store.set_flags.")
    for name, key, given in values:
        value = as_stored(master, name, key, given, any_packing=True)
        region = region_value(master, name, key, value)
        if region and not (
            region.is_in_master and has_stored_values(master, name, value, options.scheduler, key)
        ):
            found.append(region)
    return found


def _new_attrs(part: Part, master: Master) -> dict[str, Any]:
    """As in xarray, "r+" leaves the group's attributes alone. `attrs=` applies in any mode."""
    own = part.source.attrs if part.options.mode != "r+" and is_a(part.source, "xarray.Dataset") else {}
    given = {**encode_attrs(own), **encode_attrs(part.options.attrs)}
    stored = read_all_attrs(master)[ROOT] if given else {}
    return {
        key: value for key, value in given.items() if key not in stored or not same_attr(stored[key], value)
    }


def assign_part(batch: Batch, part: Part) -> None:
    master = _stored(batch.target(part.group))
    values, attrs = _region_values(part, master), _new_attrs(part, master)
    if attrs or any(value.is_in_master for value in values):
        require_versions(master, "change the attributes or static variables of")
        if master.manifest.is_template:
            seal_template(master, lay_out_placeholders)
        else:
            require_sealed(master)
    if attrs:
        batch.transaction.add(updating_attrs(master, ROOT, attrs, ()))
    batch.assign(values)


# Templates.


def _needs_template(part: Part, target: Target, template: Plan) -> bool:
    """Whether a region is meant for a lazy job, or for what that would only add to."""
    master = target.stored()
    if master is None or template.action == "replace":
        return True
    if template.action == "add" and part.is_xarray:
        names = part.source.data_vars if is_a(part.source, "xarray.Dataset") else [part.source.name]
        return any(name in template.schema.arrays for name in names)
    try:
        (_xarray_values if part.is_xarray else _bare_values)(part, master)
    except (ArgumentError, UnknownNameError):
        return True
    return False


def _fills(part: Part, master: Master) -> bool:
    """Whether mode "a" brings only variables that a template has. They then keep its attributes."""
    from dask_h5dist._xarray.regions import as_dataset, own_variables, stored_names

    is_known = own_variables(as_dataset(part.source, master)).keys() <= stored_names(master).keys()
    return (
        is_known
        and not part.options.explicit_encodings
        and part.options.ids is None
        and part.options.flags is None
    )


def prepare_store(target: Target, parts: Sequence[Part]) -> list[Part]:
    """Make a template ready for what is to be written, and return the parts as they are then to be taken."""
    first = parts[0]
    options = first.options
    if options.edits:
        template = waiting_template(target)
        own = [plan for _, plan in template if plan.group == target.group]
        if own and _needs_template(first, target, own[0]):
            commit_template(target, template, lay_out_placeholders)
        _stored(target)
    elif options.mode in ("a", "a-") and first.is_xarray:
        root = destination(target.given)[2]
        if root and root.manifest.is_template:
            if len(parts) == 1 and not first.group and options.append_dim is None and _fills(first, root):
                return [replace(first, options=replace(options, overwrites=True))]
            seal_template(root, lay_out_placeholders)
    return list(parts)


# Adding and appending.


def refuse_misfits(part: Part, target: Target) -> Part:
    """In mode "a" a variable that replaces another must have the group's sizes: `append_dim` may be amiss."""
    if not part.is_xarray or (master := target.stored()) is None:
        return part
    from dask_h5dist._xarray.regions import check_fit, own_variables, stored_names, stored_sizes

    names, source = stored_names(master), part.source
    if is_a(source, "xarray.Dataset"):
        if part.keeps_stored:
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
    return part


def _split_for_append(part: Part, master: Master) -> tuple[Any, Any]:
    """The Dataset of what runs along `append_dim`, and that of the other variables that are to be written."""
    from dask_h5dist._xarray.append import refuse_new_encodings
    from dask_h5dist._xarray.regions import as_dataset, check_fit, own_variables, stored_names, stored_sizes

    options, dim = part.options, str(part.options.append_dim)
    dataset, names, sizes = as_dataset(part.source, master), stored_names(master), stored_sizes(master)
    if dim not in sizes or dim not in dataset.dims:
        raise ArgumentError(
            f"append_dim={dim!r} does not match any existing dataset dimensions: {master.path} has "
            f"{list(sizes)}, and the source {list(dataset.dims)}."
        )
    refuse_new_encodings(options.explicit_encodings, master.schema, master.path)
    statics = {name: own for name, own in own_variables(dataset).items() if dim not in own.dims}
    written = []
    for name, variable in statics.items():
        if name in names:
            check_fit(name, variable, master, names[name], {})
            if options.mode == "a-":
                continue
            value = as_stored(master, names[name], (), variable, any_packing=True)
            if has_stored_values(master, names[name], value, options.scheduler):
                continue
        written.append(name)
    apart = [name for name, own in dataset.variables.items() if dim not in own.dims]
    others = dataset.drop_vars([name for name in dataset.variables if name not in written], errors="ignore")
    return dataset.drop_vars(apart), others.drop_attrs(deep=False)


def _appending(options: StoreOptions) -> StoreOptions:
    return replace(options, mode="append", dim=options.append_dim, unlimited_dims=None, encoding=None)


def is_plain_append(part: Part, target: Target) -> Part | None:
    """The job, if `append_dim` only adds rows or makes the group."""
    options, master = part.options, target.stored()
    if options.dim not in (None, options.append_dim):
        raise ArgumentError(
            f"dim={options.dim!r} and append_dim={options.append_dim!r} differ; give one of them."
        )
    if master is None or not master.schema.arrays:
        return replace(part, options=replace(options, mode="append", dim=options.append_dim))
    if not part.is_xarray:
        if options.append_dim != master.schema.dim:
            raise ArgumentError(
                f"append_dim={options.append_dim!r}; arrays without labels can only be appended along the "
                f"rows of {master.path}, {master.schema.dim!r}."
            )
        return replace(part, options=replace(_appending(options), encoding=options.encoding))
    if master.schema.dim != options.append_dim:
        return None
    rows, others = _split_for_append(part, master)
    return None if others.variables else replace(part, source=rows, options=_appending(options))


def plan_append(batch: Batch, part: Part) -> None:
    """An append that must first turn the rows to `append_dim`, or that writes other variables too."""
    from dask_h5dist._xarray.regions import stored_names
    from dask_h5dist._xarray.repartition import is_cut_on_other_axes, table_along

    options, master = part.options, _stored(batch.target(part.group))
    rows, others = _split_for_append(part, master)
    layout: dict[str, Any] = {"compression": master.schema.compression}
    if master.schema.dim != options.append_dim:
        require_sealed(master)
        if master.group.sets:
            warn(
                f"{master.path} has its rows along {master.schema.dim!r}, so it is written again, once, "
                f"with them along {options.append_dim!r}. To spare that, pass dim= when it is first stored."
            )
        table = table_along(master, str(options.append_dim))
        batch.transaction.add(emptying(master))
        size = "blocks" if is_cut_on_other_axes(master) else None
        batch.store(table, part.group, mode="a", partition_size=size, **layout)
    if changed := [name for name in others.variables if name in stored_names(master)]:
        warn(
            f"The append to {master.path} changes {changed} for the earlier rows too. To keep what is "
            "stored, pass mode='a-'."
        )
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
