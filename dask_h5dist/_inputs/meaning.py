"""Whether the numbers of several inputs mean the same, going by attributes such as `units`."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dask_h5dist._inputs.container import Container
from dask_h5dist._model.attributes import PACKING, ROOT, meaning_difference
from dask_h5dist._model.master import Master
from dask_h5dist._store.metadata import read_all_attrs
from dask_h5dist.errors import ArgumentError

Labelled: TypeAlias = tuple[str, Mapping[str, Any]]  # What messages call a dataset, and its attributes.

# What stands for CF's `units` in NASA's products, openPMD, PIConGPU and Karabo.
_OTHER_UNITS = ("unit", "Units", "unitSI", "sim_unit", "unitSymbol", "metricPrefixSymbol")


class _Conflict(NamedTuple):
    text: str
    is_certain: bool  # Or else only one of the two datasets has the attribute.


def _difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> str | None:
    for key in _OTHER_UNITS:
        if problem := meaning_difference({"units": a.get(key)}, {"units": b.get(key)}):
            return key + problem.removeprefix("units")
    return meaning_difference(a, b)


def _conflicts(datasets: Iterable[Labelled]) -> Iterator[_Conflict]:
    variants: list[Labelled] = []
    for label, attrs in datasets:
        own = {**PACKING, **attrs}  # Values that do not say that they are packed are not.
        if not all(_difference(own, known) for _, known in variants):
            continue
        for other, known in variants:
            clash = _difference({**known, **own}, {**own, **known})
            yield _Conflict(f"{label} has {clash or _difference(own, known)} as in {other}", bool(clash))
        variants.append((label, own))


def check_meanings(datasets: Iterable[Labelled], *, refuse: bool) -> None:
    """Warn if datasets that are to be joined differ in meaning.

    `refuse` is for results that carry attributes: it raises where those would be wrong about some rows.
    """
    doubt = None
    for conflict in _conflicts(datasets):
        if refuse and conflict.is_certain:
            raise ArgumentError(f"{conflict.text}, so their numbers cannot be mixed; take them one by one.")
        doubt = conflict.text
        if conflict.is_certain:
            break
    if doubt:
        warnings.warn(
            f"{doubt}. Their numbers are joined as stored; to compare them, take them one by one.",
            stacklevel=5,
        )


def _in_store(master: Master, name: str | None) -> Mapping[str, Any]:
    attrs, variables = read_all_attrs(master), list(master.manifest.schema.variables)
    name = name.removeprefix("/") if name else variables[0]
    if variables == [name]:  # The attributes of a store of one array describe that array.
        return {**attrs[ROOT], **attrs.get(name, {})}
    return attrs.get(name, {})


def _labelled(entry: Container, name: str | None) -> Labelled:
    if entry.master:
        attrs = _in_store(entry.master, name)
    else:
        owner = name or entry.only_array()
        attrs = entry.attrs([owner])[owner]
    return (f"{name!r} in {entry.path}" if name else str(entry.path)), attrs


def refuse_mixed_meanings(inputs: Sequence[Container], names: Iterable[str]) -> None:
    """For results that carry attributes."""
    if len(inputs) < 2:
        return
    for name in names:
        check_meanings((_labelled(entry, name) for entry in inputs), refuse=True)


def warn_of_mixed_meanings(inputs: Sequence[Container], names: Iterable[str | None]) -> None:
    """For results that are the stored numbers alone. The name None stands for the only dataset."""
    if len(inputs) < 2:
        return
    for name in names:
        check_meanings((_labelled(entry, name) for entry in inputs), refuse=False)
