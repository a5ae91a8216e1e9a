"""Whether a source fits the store that it is to resume or extend."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dask_h5dist._model.attributes import (
    MEANING,
    PACKING,
    ROOT,
    Attrs,
    Difference,
    agree_on,
    attr_label,
    is_packed,
    looks_decoded,
    meaning_difference,
    packing_problem,
)
from dask_h5dist._model.dtypes import DType, holds_bytes, is_text
from dask_h5dist._model.names import DEFAULT_DIM
from dask_h5dist._model.schema import Schema
from dask_h5dist.errors import ArgumentError

XARRAY = "xarray"  # The key of an xarray object's structure in a manifest's `extra`.

NamedAttrs: TypeAlias = tuple[object, Mapping[str, Any]]  # What messages call an input, and its attributes.

_DEFAULT_NAME = re.compile(f"({DEFAULT_DIM}|(.+_)?dim_[0-9]+)_*")


class Description(NamedTuple):
    """What a store or a source says about its rows."""

    schema: Schema
    attrs: Attrs
    extra: Mapping[str, Any]

    def attrs_of(self, name: str) -> dict[str, Any]:
        """A variable's attributes. Those of the store apply to it as well, unless it came from a Dataset."""
        from_dataset = XARRAY in self.extra and self.extra[XARRAY].get("array") is None
        inherits = name in self.schema.variables and not from_dataset
        return {**(self.attrs.get(ROOT, {}) if inherits else {}), **self.attrs.get(name, {})}

    def has_times(self, name: str) -> bool:
        """Whether a variable's values are to be read in a calendar or time zone."""
        return bool(self.extra.get(XARRAY, {}).get("roles", {}).get(name, {}).get("times"))


def is_default_name(dim: str) -> bool:
    """Whether we or xarray made up the name of a dimension, so that it says nothing about the axis."""
    return bool(_DEFAULT_NAME.fullmatch(dim))


def _may_cast(given: DType, stored: DType) -> bool:
    """Whether values might survive the cast. Each one is still checked when it is written."""
    if is_text(given) or is_text(stored):
        return is_text(given) and is_text(stored) and holds_bytes(given) == holds_bytes(stored)
    if given.kind in "biufc" or stored.kind in "biufc":
        return given.kind in "biufc" and stored.kind in "biufc"
    return given.kind == stored.kind and given.names == stored.names


def difference(stored: Schema, given: Schema, *, exact: bool = True) -> str | None:
    """The first way in which two schemas disagree, to follow the words "it has"."""
    if set(stored.variables) != set(given.variables):
        return f"the variables {list(stored.variables)}, not {list(given.variables)}"
    if (stored.ids is None) != (given.ids is None):
        return "no IDs, but the source has" if stored.ids is None else "IDs, but the source has none"
    pairs = [(repr(name), variable, given.variables[name]) for name, variable in stored.variables.items()]
    for name, old, new in pairs:
        if old.shape != new.shape:
            return f"another shape: rows of {name} are {old.shape}, not {new.shape}"
        if old.dims != new.dims and sorted(old.dims) == sorted(new.dims):
            return f"its axes in another order: {name} has {old.dims}, not {new.dims}"
        if old.dtype != new.dtype and (exact or not _may_cast(new.dtype, old.dtype)):
            return f"another dtype: {name} is {old.dtype}, not {new.dtype}"
    if stored.ids and given.ids and not _may_cast(given.ids.dtype, stored.ids.dtype):
        return f"IDs of dtype {stored.ids.dtype}, not {given.ids.dtype}"
    return None


def _shared_names(stored: Schema, given: Schema) -> dict[str, str]:
    """The source's name for each dataset that both have."""
    names = {name: name for name in stored.variables if name in given.variables}
    names |= {name: name for name in stored.statics if name in given.statics}
    return names | ({stored.dim: given.dim} if stored.ids and given.ids else {})


def times_difference(stored: Description, given: Description) -> str | None:
    """Times with a zone are stored in UTC, so that local times without one must not follow them."""
    for name, own in _shared_names(stored.schema, given.schema).items():
        if stored.has_times(name) != given.has_times(own):
            return f"{name!r} {'with' if stored.has_times(name) else 'without'} a time zone or calendar"
    return None


def meaning_change(stored: Description, given: Description) -> str | None:
    """How new rows would mean something else than the store's, to follow the words "it has".

    What the source leaves out, the store supplies, so a bare array holds values as they are stored. An
    xarray object must state its packing and time zone, since decoding is what removes those attributes.
    """
    dims, labelled = (stored.schema.dim, given.schema.dim), XARRAY in given.extra
    if dims[0] != dims[1] and not any(map(is_default_name, dims)):
        return f"its rows along {dims[0]!r}, not {dims[1]!r}"
    if problem := meaning_difference(stored.attrs.get(ROOT, {}), given.attrs.get(ROOT, {}), optional=MEANING):
        return str(problem)
    if labelled and (problem := times_difference(stored, given)):
        return problem
    # What the source's own attributes only repeat of the store's does not override a variable's.
    news = {k: v for k, v in given.attrs.get(ROOT, {}).items() if k not in stored.attrs.get(ROOT, {})}
    changes = given._replace(attrs={**given.attrs, ROOT: news})
    for name, own in _shared_names(stored.schema, given.schema).items():
        old, new = stored.attrs_of(name), given.attrs_of(own)
        if _dtype(stored.schema, name).kind in "mM":  # NaT marks their gaps, whatever fill value they name.
            old = {"_FillValue": changes.attrs_of(own).get("_FillValue"), **old}
        if problem := meaning_difference(old, {**old, **changes.attrs_of(own)}):
            return f"{name!r} with {problem}"
        decoded = labelled and is_packed(stored.attrs.get(name, {})) and not is_packed(new)
        if decoded or looks_decoded(old, _dtype(stored.schema, name), new, _dtype(given.schema, own)):
            return f"{name!r} {packing_problem(old)}"
    return None


def _dtype(schema: Schema, name: str) -> DType:
    if schema.ids and name == schema.dim:
        return schema.ids.dtype
    return (schema.variables.get(name) or schema.statics[name]).dtype


def appended_schema(stored: Schema, given: Schema, path: Path) -> Schema:
    """The schema of a store once rows of `given` have been appended."""
    if problem := difference(stored, given, exact=False):
        raise ArgumentError(f"Cannot append to {path}: it has {problem}.")
    variables, ids = dict(stored.variables), stored.ids
    for name, old in stored.variables.items():
        new = given.variables[name]
        # Chunks that were sized for a small first write should not bind all later ones.
        if stored.auto_chunks and new.chunks[0] >= 8 * old.chunks[0] and new.chunks[1:] == old.chunks[1:]:
            variables[name] = replace(old, chunks=new.chunks)
        if old.dtype.kind == new.dtype.kind == "U":  # Stored with variable length, so it can widen.
            variables[name] = replace(variables[name], dtype=np.promote_types(old.dtype, new.dtype))
    if ids and given.ids and ids.dtype.kind == given.ids.dtype.kind == "U":
        ids = replace(ids, dtype=np.promote_types(ids.dtype, given.ids.dtype))
    return replace(stored, variables=variables, ids=ids)


class Conflict(NamedTuple):
    """Two inputs of a join that differ in meaning."""

    earlier: object
    later: object
    difference: Difference
    is_certain: bool  # False if only one of the two has the attribute.


def conflicts(inputs: Iterable[NamedAttrs]) -> Iterator[Conflict]:
    """How each input differs from the earlier ones. An input without packing attributes is not packed."""
    distinct: list[NamedAttrs] = []
    for name, attrs in inputs:
        own = {**PACKING, **attrs}
        found = [meaning_difference(known, own, optional=()) for _, known in distinct]
        if None in found:
            continue
        for (earlier, known), first in zip(distinct, filter(None, found), strict=True):
            certain = meaning_difference(known, own, optional=MEANING)
            yield Conflict(earlier, name, certain or first, is_certain=certain is not None)
        distinct.append((name, own))


def check_root_attrs(inputs: Iterable[NamedAttrs]) -> None:
    """Refuse to join inputs whose root attributes contradict each other. A plain array's units are there."""
    for earlier, later, problem, is_certain in conflicts(inputs):
        if is_certain:
            raise ArgumentError(
                f"{earlier} cannot be joined with {later}: it has {problem}. Take them one by one."
            )


def common_attrs(inputs: Iterable[tuple[object, Attrs]]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """The attributes that all named inputs agree on, and labels of the rest. Other meanings are refused."""
    (first, model), *rest = every = list(inputs)
    check_root_attrs((name, attrs.get(ROOT, {})) for name, attrs in every)
    differing: set[tuple[str, str]] = set()
    for other, attrs in rest:
        for owner in {**model, **attrs}:
            a, b = model.get(owner, {}), attrs.get(owner, {})
            if owner != ROOT and (problem := meaning_difference(a, b)):
                raise ArgumentError(
                    f"The attribute {attr_label(owner, problem.key)} differs between {other} and {first}, so "
                    "their numbers cannot be mixed; take them one by one, or decode them with xarray."
                )
            agreed = {key for key in a.keys() & b.keys() if agree_on(key, a, b)}
            differing |= {(owner, key) for key in {*a, *b} - agreed}
    common = {o: {n: v for n, v in own.items() if (o, n) not in differing} for o, own in model.items()}
    return common, sorted(attr_label(*key) for key in differing)
