"""Whether datasets match and mean the same: the checks of appends, resumes, joins and regions.

A problem is returned as text that follows the words "it has", so that the caller can say what was refused.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dask_h5dist._model.attributes import (
    FILLS,
    MEANING,
    PACKING,
    ROOT,
    Attrs,
    Difference,
    agree_on,
    attr_label,
    fill_values,
    is_packed,
    looks_decoded,
    meaning_difference,
    packing_problem,
)
from dask_h5dist._model.dtypes import Array, DType, holds_bytes, varies_in_length
from dask_h5dist._model.names import DEFAULT_DIM
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.values import same_values
from dask_h5dist._model.warn import warn
from dask_h5dist.errors import ArgumentError

XARRAY = "xarray"  # The key of an xarray object's structure in a manifest's `extra`.
# Its notes by variable lie beside it, because earlier releases refuse a structure with a field they do not
# know.
XARRAY_NOTES = "xarray_cf"
DATES, TEXT = "cftime", "text"  # In a note: what values were before they were encoded, besides NumPy's types.

Purpose: TypeAlias = Literal["append", "resume", "convert", "join"]
NamedAttrs: TypeAlias = tuple[object, Mapping[str, Any]]  # What messages call an input, and its attributes.

_DEFAULT_NAME = re.compile(f"({DEFAULT_DIM}|(.+_)?dim_[0-9]+)_*")


def times_of(extra: Mapping[str, Any], name: str) -> Any:
    """The calendar or time zone that xarray's structure notes for a variable, if any."""
    return extra.get(XARRAY, {}).get("roles", {}).get(name, {}).get("times")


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
        return bool(times_of(self.extra, name))


def is_default_name(dim: str) -> bool:
    """Whether we or xarray made up the name of a dimension, so that it says nothing about the axis."""
    return bool(_DEFAULT_NAME.fullmatch(dim))


def _may_cast(given: DType, stored: DType) -> bool:
    """Whether values might survive the cast. Each one is still checked when it is written."""
    if varies_in_length(given) or varies_in_length(stored):
        return (
            varies_in_length(given) and varies_in_length(stored) and holds_bytes(given) == holds_bytes(stored)
        )
    if given.kind in "biufc" or stored.kind in "biufc":
        return given.kind in "biufc" and stored.kind in "biufc"
    return given.kind == stored.kind and given.names == stored.names


def schema_mismatch(stored: Schema, given: Schema, *, exact: bool = True) -> str | None:
    """The first way in which two schemas disagree. Unless `exact`, types may differ if they can be cast."""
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


def mismatch(stored: Description, given: Description, purpose: Purpose) -> str | None:
    """Why the rows of `given` do not belong with those of `stored`, or None if they do.

    - "append": types may be cast, and attributes that the source leaves out are the store's.
    - "resume": the same, but the types must be equal.
    - "convert": the extra check for appending a file, which means other values if it leaves attributes out.
    - "join": `given` is the first of several stores. `common_attrs` compares the attributes of all at once.
    """
    old, new = stored.schema, given.schema
    if purpose == "convert":
        decoding = _decoding_mismatch(stored, given) if XARRAY in given.extra else None
        problem = _times_mismatch(stored, given) or _omitted_meaning(stored, given)
        return problem or decoding or _moved_axis(old, new)
    if problem := schema_mismatch(old, new, exact=purpose == "resume"):
        return problem
    if purpose == "join":
        other_ids = f"IDs called {old.dim!r}, not {new.dim!r}" if old.ids and old.dim != new.dim else None
        problem = _times_mismatch(stored, given) or other_ids
        return problem or _decoding_mismatch(given, stored) or _moved_axis(old, new)
    if old.dim != new.dim and not (is_default_name(old.dim) or is_default_name(new.dim)):
        return f"its rows along {old.dim!r}, not {new.dim!r}"
    return _changed_meaning(stored, given)


def _axis_names(a: Schema, b: Schema) -> Iterator[tuple[str, tuple[str, ...], tuple[str, ...]]]:
    """Each variable that both have, with its dimensions in each. The rows come first."""
    for name in (name for name in a.variables if name in b.variables):
        yield name, (a.dim, *a.variables[name].dims), (b.dim, *b.variables[name].dims)
    for name in (name for name in a.statics if name in b.statics):
        yield name, a.statics[name].dims, b.statics[name].dims


def _moved_axis(stored: Schema, given: Schema) -> str | None:
    for name, old, new in _axis_names(stored, given):
        if problem := axes_mismatch(old, new):
            return f"{name!r} with {problem}"
    return None


def warn_of_renamed_axes(schemas: Iterable[tuple[object, Schema]]) -> None:
    """Only a warning, since two stores may have different names for one dimension."""
    inputs = list(schemas)
    for other, schema in inputs[1:]:
        first, model = inputs[0]
        for name, old, new in _axis_names(model, schema):
            pairs = zip(old, new, strict=False)
            if any(a != b and not is_default_name(a) and not is_default_name(b) for a, b in pairs):
                warn(
                    f"{name!r} has the dimensions {new} in {other}, and {old} in {first}. They are joined "
                    "by position; if they are different dimensions, take the inputs one by one."
                )
                return


def differing_static(stored: Mapping[str, Array], given: Mapping[str, Array]) -> str | None:
    """The first static variable of `given` that is not stored with the same values."""
    return next((n for n in given if n not in stored or not same_values(given[n], stored[n])), None)


def _times_mismatch(stored: Description, given: Description) -> str | None:
    """Times with a zone are stored in UTC, so local times without one must not follow them."""
    for name, own in _shared_names(stored.schema, given.schema).items():
        if stored.has_times(name) != given.has_times(own):
            return f"{name!r} {'with' if stored.has_times(name) else 'without'} a time zone or calendar"
    return None


def decoding_difference(note: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    """Why values that have the `other` note may change if they are decoded by this one, as in a join.

    The attributes do not show the unit that times are rounded to, nor booleans, nor the order of categories.
    """
    decoded = note.get("encoded", TEXT)
    is_narrow = decoded == DATES or (decoded != TEXT and np.dtype(decoded).kind in "bmM")
    if is_narrow and other.get("encoded") != decoded:
        return f"another type: {other.get('encoded', 'plain numbers')} would be read as {decoded}"
    own, theirs = note.get("pandas", {}), other.get("pandas", {})
    if own.get("ordered"):
        wanted = theirs["categories"] if theirs.get("ordered") else None
        used = set(wanted or ())
        if [each for each in own["categories"] if each in used] != wanted:
            return f"another order of categories: {wanted!s:.200} would be read as {own['categories']!s:.200}"
    return None


def _decoding_mismatch(first: Description, later: Description) -> str | None:
    old, new = (each.extra.get(XARRAY_NOTES, {}) for each in (first, later))
    for name, own in _shared_names(first.schema, later.schema).items():
        if difference := decoding_difference(old.get(name, {}), new.get(own, {})):
            return f"{name!r} with {difference}"
    return None


def _omitted_meaning(stored: Description, given: Description) -> str | None:
    for name, own in _shared_names(stored.schema, given.schema).items():
        new = given.attrs_of(own)
        if difference := meaning_difference({**new, **stored.attrs.get(name, {})}, new):
            return f"{name!r} with {difference}"
    return None


def _changed_meaning(stored: Description, given: Description) -> str | None:
    """A bare array holds values as they are stored.

    An xarray object must state its packing and time zone, since decoding is what removes those attributes.
    """
    from_xarray = XARRAY in given.extra
    old_root, new_root = stored.attrs.get(ROOT, {}), given.attrs.get(ROOT, {})
    if difference := meaning_difference(old_root, new_root, optional=MEANING):
        return str(difference)
    if from_xarray and (problem := _times_mismatch(stored, given)):
        return problem
    # A root attribute that the store has already does not override a variable's own.
    added = {key: value for key, value in new_root.items() if key not in old_root}
    changes = given._replace(attrs={**given.attrs, ROOT: added})
    for name, own in _shared_names(stored.schema, given.schema).items():
        old, new, dtype = stored.attrs_of(name), given.attrs_of(own), _dtype(stored.schema, name)
        if dtype.kind in "mM":  # NaT marks their gaps, whatever fill value they name.
            old = {"_FillValue": changes.attrs_of(own).get("_FillValue"), **old}
        if difference := meaning_difference(old, {**old, **changes.attrs_of(own)}):
            return f"{name!r} with {difference}"
        decoded = from_xarray and is_packed(stored.attrs.get(name, {})) and not is_packed(new)
        if decoded or looks_decoded(old, dtype, new, _dtype(given.schema, own)):
            return f"{name!r} {packing_problem(old)}"
    return None


def _dtype(schema: Schema, name: str) -> DType:
    if schema.ids and name == schema.dim:
        return schema.ids.dtype
    return (schema.variables.get(name) or schema.statics[name]).dtype


def appended_schema(stored: Schema, given: Schema) -> Schema:
    """The schema of a store once matching rows have been appended."""
    variables, ids = dict(stored.variables), stored.ids
    for name, old in stored.variables.items():
        new = given.variables[name]
        # Chunks that were sized for a small first write should not bind all later ones.
        comparable = stored.auto_chunks and not old.axis and not new.axis
        if comparable and new.chunks[0] >= 8 * old.chunks[0] and new.chunks[1:] == old.chunks[1:]:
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


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Annotations:
    """What an array holds besides its values."""

    attrs: Mapping[str, Any] = field(default_factory=dict)
    dims: tuple[str, ...] = ()  # Empty if its axes have no names.
    row_labels: Array | None = None
    is_decoded: bool = False  # Whether it is known not to be packed.


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Destination:
    """The array that a region is written to."""

    what: str  # What errors call it.
    dims: tuple[str, ...]  # In stored order. An axis without a name has a default one, such as "dim_0".
    shape: tuple[int, ...]
    dtype: DType
    attrs: Mapping[str, Any]
    labels: Callable[[str, Any], Array | None]  # A dimension's coordinate at a key, if it has one.
    decodable: bool = True  # Whether readers apply `attrs`. They do not apply those of a store's root.
    zoned: bool = False  # Whether its times are the UTC of times with a zone.

    def refusal(self, problem: object) -> ArgumentError:
        return ArgumentError(f"Cannot write to {self.what}: it has {problem}. Convert the value to match.")

    def check_meaning(self, value: Annotations, dtype: DType, *, encoded: bool = False) -> None:
        """Refuse a value that means something else. It is `encoded` if we made its numbers from dates."""
        stored, given = self.attrs, value.attrs
        decoded = value.is_decoded and self.decodable and is_packed(stored) and not is_packed(given)
        if decoded or looks_decoded(stored, self.dtype, given, dtype):
            raise ArgumentError(f"{self.what} is {packing_problem(stored)}.")
        # Without its packing or calendar a number is misread; without its unit it is only unlabelled.
        if encoded or is_packed(given):
            difference = meaning_difference(stored, {**stored, **given})
        else:
            difference = meaning_difference(stored, given, optional=MEANING)
        if difference:
            raise self.refusal(difference)
        known = fill_values(stored)
        unknown = [fill for fill in fill_values(given) if fill not in known]
        if unknown and known:
            raise self.refusal(f"the fill value {known[0]!r}, not {unknown[0]!r}")
        if unknown:
            fills = {key: given[key] for key in FILLS if key in given}
            warn(f"{self.what} has no fill value, so cells with {fills} will read as data.")

    def warn_of_labels(self, dim: str, key: Any, given: Array, remedy: str) -> None:
        """Only a warning: a program may well move values to other rows on purpose."""
        stored = self.labels(dim, key)
        if stored is None or given.shape != stored.shape:
            return
        # Numbers that count from some date cannot be compared with the times that they decode to.
        if (given.dtype.kind in "mM") == (stored.dtype.kind in "mM") and not same_values(given, stored):
            warn(
                f"The value for {self.what} is labelled {dim}={given!s:.60}, but is written at "
                f"{dim}={stored!s:.60}. If that is intended, {remedy}."
            )


def axes_mismatch(stored: tuple[str, ...], given: tuple[str, ...]) -> str | None:
    """Whether matching axes by position, from the last as in NumPy, would misplace one that both name."""
    for old, new in zip(reversed(stored), reversed(given), strict=False):
        if old != new and new in stored and not is_default_name(new):
            return f"its axes in another order: {stored}, not {given}"
    return None
