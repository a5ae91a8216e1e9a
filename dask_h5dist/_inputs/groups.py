"""The datasets below a group, in a store or any HDF5 file, with their attributes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dask_h5dist._inputs.concat import concatenate
from dask_h5dist._inputs.container import join_names
from dask_h5dist._inputs.discover import list_inputs
from dask_h5dist._inputs.meaning import refuse_mixed_meanings
from dask_h5dist._model.attributes import Attrs
from dask_h5dist._model.names import is_within
from dask_h5dist._model.source import Source
from dask_h5dist.errors import ArgumentError, UnknownNameError


@dataclass(frozen=True, slots=True, eq=False)
class GroupContents:
    """Names are relative to the group, whose own attributes have the owner ""."""

    sources: dict[str, Source]
    attrs: Attrs
    extra: dict[str, Any]  # What an adaptor noted in the store.


def _clean(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))


def open_group(given: Any, group: str, names: Sequence[str] | None, version: Any = None) -> GroupContents:
    """Every array below a group, or only those at and below `names`. Several files are joined on axis 0.

    The variables of a store have their rows first, as the one axis that all of them share.
    """
    inputs, group = list_inputs(given, version), _clean(group)
    labels = [entry.path for entry in inputs]
    wanted = [""] if names is None else [_clean(name) for name in names]
    found, attrs, extra = inputs[0].tree(group, wanted)
    if "" in found:
        raise ArgumentError(f"{group!r} in {labels[0]} is a dataset, not a group; open it with h5d.load().")
    for name in wanted:
        if not any(is_within(leaf, name) for leaf in found):
            raise UnknownNameError(
                f"{labels[0]} has no dataset at or below '/{join_names(group, name)}'; "
                "h5d.list_datasets() shows what it holds."
            )
    for entry, label in zip(inputs[1:], labels[1:], strict=True):
        if odd := sorted(set(found).symmetric_difference(entry.tree(group, wanted).names)):
            raise ArgumentError(
                f"{labels[0]} cannot be joined with {label}: only one of them has {odd!s:.400}. "
                "Choose the fields that all have with names=[...]."
            )
    sources = {
        name: concatenate(
            [entry.source(join_names(group, name), lead_first=True) for entry in inputs], labels
        )
        for name in found
    }
    refuse_mixed_meanings(inputs, [join_names(group, name) for name in found])
    return GroupContents(sources, attrs, dict(extra))
