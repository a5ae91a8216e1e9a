"""Whether the numbers of several inputs mean the same, going by attributes such as `units`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from dask_h5dist._inputs.container import Container, StoreContainer
from dask_h5dist._model.attributes import ROOT, Difference
from dask_h5dist._model.compatibility import NamedAttrs, conflicts, warn_of_renamed_axes
from dask_h5dist._model.master import Master
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError


def check_meanings(datasets: Iterable[NamedAttrs], *, refuse: bool) -> None:
    """Warn if datasets that are to be joined differ in meaning.

    `refuse` is for results that carry attributes: it raises where those would be wrong about some rows.
    """
    doubt = None
    for earlier, later, (key, old, new), is_certain in conflicts(datasets):
        doubt = f"{later} has {Difference(key, new, old)} as in {earlier}"
        if is_certain and refuse:
            raise ArgumentError(f"{doubt}, so their numbers cannot be mixed; take them one by one.")
        if is_certain:
            break
    if doubt:
        warn(f"{doubt}. Their numbers are joined as stored; to compare them, take them one by one.")


def _in_store(master: Master, name: str | None) -> Mapping[str, Any]:
    group, name = StoreContainer(master).locate(name or "")
    variables, name = list(group.master.schema.variables), name or group.only_array()
    attrs = group.attrs([ROOT, name])
    if variables == [name]:  # The attributes of a store of one array describe that array.
        return {**attrs[ROOT], **attrs.get(name, {})}
    return attrs.get(name, {})


def _named_attrs(entry: Container, name: str | None) -> NamedAttrs:
    if entry.master:
        attrs = _in_store(entry.master, name)
    else:
        owner = name or entry.only_array()
        attrs = entry.attrs([owner])[owner]
    return (f"{name!r} in {entry.path}" if name else entry.label), attrs


def _schemas(inputs: Sequence[Container], name: str | None) -> list[tuple[object, Schema]]:
    """Those of the stores, cut down to the one variable."""
    found: list[tuple[object, Schema]] = []
    for group, own in (entry.locate(name or "") for entry in inputs):
        if group.master and (own := own or group.only_array()) in (schema := group.master.schema).variables:
            found.append((group.path, replace(schema, variables={own: schema.variables[own]}, statics={})))
    return found


def refuse_mixed_meanings(inputs: Sequence[Container], names: Iterable[str]) -> None:
    """For results that carry attributes."""
    if len(inputs) < 2:
        return
    for name in names:
        check_meanings((_named_attrs(entry, name) for entry in inputs), refuse=True)


def warn_of_mixed_meanings(inputs: Sequence[Container], names: Iterable[str | None]) -> None:
    """For results that are the stored numbers alone. The name None stands for the only dataset."""
    if len(inputs) < 2:
        return
    for name in names:
        check_meanings((_named_attrs(entry, name) for entry in inputs), refuse=False)
        warn_of_renamed_axes(_schemas(inputs, name))
