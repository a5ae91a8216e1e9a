"""`region=` and mode "r+", which change values that are stored."""

from collections.abc import Mapping
from typing import Any

from dask_h5dist._api.assigning import as_stored
from dask_h5dist._api.updates.parts import Part, require_stored
from dask_h5dist._dask.batch import Batch
from dask_h5dist._dask.comparing import has_stored_values
from dask_h5dist._dask.regions import RegionValue, region_value
from dask_h5dist._dask.start import lay_out_placeholders
from dask_h5dist._dask.table import by_path, flatten
from dask_h5dist._model.attributes import ROOT, same_attr
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._objects.attributes import encode_attrs
from dask_h5dist._store.changes import updating_attrs
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist._store.templates import seal_template
from dask_h5dist._store.versions import require_sealed, require_versions
from dask_h5dist.errors import ArgumentError, UnsupportedError


def _xarray_values(part: Part, master: Master) -> list[tuple[str, Any, Any]]:
    from dask_h5dist._xarray.append import refuse_new_encodings
    from dask_h5dist._xarray.encoding import Encodings
    from dask_h5dist._xarray.regions import as_dataset, region_variables, resolve_region

    options = part.options
    refuse_new_encodings(options.explicit_encodings, master.schema, master.path)
    dataset, labelled = as_dataset(part.source, master), as_dataset(part.labelled, master)
    Encodings(explicit=options.explicit_encodings).check_names(dataset.variables)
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
        arrays = by_path(flatten(part.source)) if isinstance(part.source, Mapping) else {None: part.source}
    values = []
    for given, value in arrays.items():
        dims = master.dims_of(name := master.variable_name(given))
        if region and not region.keys() & set(dims):
            raise ArgumentError(f"region names {list(region)}; {name!r} has the dimensions {dims}.")
        values.append((name, tuple(region.get(dim, slice(None)) for dim in dims), value))
    if unknown := region.keys() - {dim for name, _, _ in values for dim in master.dims_of(name)}:
        raise ArgumentError(f"region names {sorted(unknown)}, which none of the variables has.")
    return values


def placed_values(part: Part, master: Master) -> list[tuple[str, Any, Any]]:
    """Each variable's name in the store, the index that it is written at, and its value."""
    return (_xarray_values if part.is_xarray else _bare_values)(part, master)


def _region_values(part: Part, master: Master) -> list[RegionValue]:
    """Arrays of the master that would stay the same are left out, so that most regions need no commit."""
    options, found = part.options, []
    values = placed_values(part, master)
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
            region.is_in_master
            and has_stored_values(master, name, value, options.scheduler, key, signed_zeros=True)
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
    master = require_stored(batch.target(part.group))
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
