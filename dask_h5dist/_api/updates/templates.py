"""Committing the template of a lazy job, when regions come to fill it."""

from collections.abc import Sequence
from dataclasses import replace

from dask_h5dist._api.updates.parts import Part, require_stored
from dask_h5dist._api.updates.regions import placed_values
from dask_h5dist._dask.start import lay_out_placeholders
from dask_h5dist._model.foreign_arrays import is_a
from dask_h5dist._model.master import Master
from dask_h5dist._model.plan import Plan
from dask_h5dist._store.locate import Target, destination
from dask_h5dist._store.templates import commit_template, seal_template, waiting_template
from dask_h5dist.errors import ArgumentError, UnknownNameError


def _needs_template(part: Part, target: Target, template: Plan) -> bool:
    """Whether a region is meant for a lazy job, or for what that would only add to."""
    master = target.stored()
    if master is None or template.action == "replace":
        return True
    if template.action == "add" and part.is_xarray:
        names = part.source.data_vars if is_a(part.source, "xarray.Dataset") else [part.source.name]
        return any(name in template.schema.arrays for name in names)
    try:
        placed_values(part, master)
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
        require_stored(target)
    elif options.mode in ("a", "a-") and first.is_xarray:
        root = destination(target.given)[2]
        if root and root.manifest.is_template:
            if len(parts) == 1 and not first.group and options.append_dim is None and _fills(first, root):
                return [replace(first, options=replace(options, overwrites=True))]
            seal_template(root, lay_out_placeholders)
    return list(parts)
