"""Adding, replacing and removing the variables of a group, without touching the others."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dask_h5dist._model.attributes import MEANING, ROOT, meaning_difference, same_attr
from dask_h5dist._model.compatibility import XARRAY, XARRAY_NOTES, times_of
from dask_h5dist._model.design import check_schema, names_in
from dask_h5dist._model.encoding import CHUNK_KEYS
from dask_h5dist._model.manifest import Group
from dask_h5dist._model.names import free_name
from dask_h5dist._model.plan import SetPlan
from dask_h5dist._model.schema import Schema
from dask_h5dist._model.values import same_values
from dask_h5dist._store.metadata import StoreMetadata
from dask_h5dist.errors import ArgumentError


class GroupState(NamedTuple):
    group: Group
    metadata: StoreMetadata


class Addition(NamedTuple):
    """What a job with mode="a" brings."""

    schema: Schema
    sets: list[SetPlan]
    metadata: StoreMetadata
    extra: Mapping[str, Any]
    rows: int | None  # None while they are not known.


def _omit(mapping: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name not in names}


def _extra_without(extra: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """Only the notes of xarray go by variable. Those of other adaptors describe all variables, or none."""
    if XARRAY not in extra:
        return {}
    structure = dict(extra[XARRAY])
    structure |= {key: _omit(structure.get(key, {}), names) for key in ("roles", "added")}
    structure["indexed"] = [name for name in structure.get("indexed", []) if name not in names]
    levels = structure.get("levels", {}).items()
    structure["levels"] = {dim: own for dim, own in levels if not set(own).intersection(names)}
    notes = _omit(extra.get(XARRAY_NOTES, {}), names)
    return {XARRAY: structure, **({XARRAY_NOTES: notes} if notes else {})}


def without(state: GroupState, names: Collection[str]) -> GroupState:
    """A group less some of its variables, static variables or IDs. Partitions that others share stay."""
    (group, metadata), schema = state, state.group.schema
    schema = replace(
        schema,
        variables=_omit(schema.variables, names),
        statics=_omit(schema.statics, names),
        ids=None if schema.dim in names else schema.ids,
    )
    sets = [replace(each, variables=[n for n in each.variables if n not in names]) for each in group.sets]
    group = replace(
        group,
        schema=schema,
        rows=group.rows if schema.variables or schema.ids else 0,
        sets=[each for each in sets if each.variables],
        blocks=0,
        extra=_with_array(_extra_without(group.extra, names), schema),
    )
    ids = metadata.ids if schema.ids else None
    return GroupState(group, StoreMetadata(_omit(metadata.attrs, names), ids, _omit(metadata.statics, names)))


def without_references(state: GroupState, names: Collection[str]) -> GroupState:
    """Strike deleted coordinates from the lists of them that we have added for netCDF readers."""
    group, metadata = state
    if XARRAY not in group.extra:
        return state
    added = {owner: dict(own) for owner, own in group.extra[XARRAY]["added"].items()}
    attrs = {owner: dict(own) for owner, own in metadata.attrs.items()}
    for owner, own in added.items():
        if "coordinates" not in own or not same_attr(
            attrs.get(owner, {}).get("coordinates"), own["coordinates"]
        ):
            continue
        if kept := " ".join(name for name in own["coordinates"].split() if name not in names):
            own["coordinates"] = attrs[owner]["coordinates"] = kept
        else:
            del own["coordinates"], attrs[owner]["coordinates"]
    extra = {**group.extra, XARRAY: {**group.extra[XARRAY], "added": added}}
    return GroupState(replace(group, extra=extra), replace(metadata, attrs=attrs))


def for_rewrite(state: GroupState, names: Collection[str]) -> GroupState:
    """What still describes these variables of a group once they are in a new store, in other chunks.

    The others count as deleted, so that xarray still decodes the ones that remain.
    """
    schema = state.group.schema
    if left_out := {*schema.variables, *schema.statics}.difference(names):
        state = without_references(without(state, left_out), left_out)
    schema, extra = state.group.schema, dict(state.group.extra)
    unlimited = tuple(dim for dim in schema.unlimited if dim == schema.dim or dim in _sizes(schema))
    if XARRAY_NOTES in extra:
        extra[XARRAY_NOTES] = {
            name: {**note, "given": _omit(note["given"], CHUNK_KEYS)} if "given" in note else note
            for name, note in extra[XARRAY_NOTES].items()
        }
    group = replace(state.group, schema=replace(schema, unlimited=unlimited), extra=extra)
    return GroupState(group, state.metadata)


def _with_array(extra: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """What was stored from a DataArray opens as one only while that is the only data variable."""
    if XARRAY not in extra:
        return extra
    structure = extra[XARRAY]
    roles = structure["roles"]
    data = [name for name in (*schema.variables, *schema.statics) if not roles.get(name, {}).get("coord")]
    return (
        extra
        if data == [structure.get("array")]
        else {**extra, XARRAY: {**structure, "array": None, "name": None}}
    )


def _merged_extra(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    given = _extra_without(given, ())
    if XARRAY not in stored or XARRAY not in given:
        return {**stored, **given}
    old, new = stored[XARRAY], given[XARRAY]
    structure = {**(old if old["roles"] else new), **{k: {**old[k], **new[k]} for k in ("roles", "levels")}}
    structure["added"] = _merged_by_owner(old["added"], new["added"])
    structure["indexed"] = list(dict.fromkeys([*old["indexed"], *new["indexed"]]))
    notes = {**stored.get(XARRAY_NOTES, {}), **given.get(XARRAY_NOTES, {})}
    return {XARRAY: structure, **({XARRAY_NOTES: notes} if notes else {})}


def _roles_kept(group: Group, given: Schema) -> dict[str, Any]:
    """A bare array that replaces a coordinate, with the same dimensions, is one too."""
    old, structure = {**group.schema.variables, **group.schema.statics}, group.extra[XARRAY]
    new = {**given.variables, **given.statics}
    same = {name for name in new if name in old and new[name].dims == old[name].dims}
    roles = {name: {**role, "times": None} for name, role in structure["roles"].items() if name in same}
    indexed = [name for name in structure["indexed"] if name in same]
    return {XARRAY: {**structure, "roles": roles, "indexed": indexed, "added": {}, "levels": {}}}


def _merged_by_owner(
    old: Mapping[str, Mapping[str, Any]], new: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    return {owner: {**old.get(owner, {}), **new.get(owner, {})} for owner in {**old, **new}}


def _sizes(schema: Schema, leave_out: Collection[str] = ()) -> dict[str, int]:
    """The length of each dimension but that of the rows."""
    every = _omit({**schema.variables, **schema.statics}, leave_out).values()
    return {dim: size for v in every for dim, size in zip(v.dims, v.shape, strict=True)}


def with_free_dims(stored: Schema, new: Addition) -> Addition:
    """Names that we made up for the axes of bare arrays give way to the store's."""
    schema = new.schema
    kept = _sizes(stored, [*schema.variables, *schema.statics])
    taken, names = names_in(stored) | names_in(schema), dict[str, str]()
    for name, variable in ({} if XARRAY in new.extra else schema.variables).items():
        for dim, size in zip(variable.dims, variable.shape, strict=True):
            if dim not in names and kept.get(dim, size) != size:
                names[dim] = free_name(f"{name.replace('/', '_')}_{dim}", {*taken, *names.values()})
    variables = {
        n: replace(v, dims=tuple(names.get(d, d) for d in v.dims)) for n, v in schema.variables.items()
    }
    sets = [replace(each, splits={names.get(d, d): b for d, b in each.splits.items()}) for each in new.sets]
    return new._replace(schema=replace(schema, variables=variables), sets=sets)


def _shared_coordinates(stored: Schema, given: Schema) -> list[str]:
    """The coordinates of dimensions that both a variable that stays and one that is added run along."""
    replaced = [*given.variables, *given.statics]
    labels = [name for name, v in given.statics.items() if v.dims == (name,) and name in stored.statics]
    shared = [name for name in labels if name in _sizes(stored, replaced) and name in _sizes(given, labels)]
    has_rows = bool(given.variables and _omit(stored.variables, replaced))
    return [*shared, *([stored.dim] if has_rows and stored.ids and given.ids else [])]


def _coordinate_mismatch(state: GroupState, new: Addition, name: str) -> str | None:
    old, given = (m.statics.get(name, m.ids) for m in (state.metadata, new.metadata))
    attrs = [metadata.attrs.get(name, {}) for metadata in (state.metadata, new.metadata)]
    if difference := meaning_difference(*attrs, optional=MEANING):
        return f"{name!r} with {difference}"
    same_times = XARRAY not in new.extra or times_of(state.group.extra, name) == times_of(new.extra, name)
    if old is not None and given is not None and not (same_times and same_values(old, given)):
        return f"other labels along {name!r}; align the source with them, or replace them on their own first"
    return None


def _mismatch(rest: GroupState, new: Addition) -> str | None:
    """Why an addition does not fit beside what stays, to follow the words "it has"."""
    group, given = rest.group, new.schema
    if group.has_rows and (given.variables or given.ids):
        if group.schema.dim != given.dim:
            return f"its rows along {group.schema.dim!r}, not {given.dim!r}"
        if new.rows not in (None, group.rows):
            return f"{group.rows} rows, not {new.rows}"
    sizes = _sizes(group.schema)
    for dim, size in _sizes(given).items():
        if sizes.get(dim, size) != size:
            return f"the dimension {dim!r} with the length {sizes[dim]}, not {size}"
    # The attributes of a store of bare arrays describe those arrays.
    roots = [metadata.attrs.get(ROOT, {}) for metadata in (rest.metadata, new.metadata)]
    difference = meaning_difference(*roots, optional=MEANING)
    return str(difference) if difference and group.schema.variables else None


def with_added(state: GroupState, new: Addition, where: object) -> GroupState:
    """A group with the variables of an addition, though not yet with their sets.

    Raises if they do not fit.
    """
    given = new.schema
    shared = _shared_coordinates(state.group.schema, given)
    brought = [*given.variables, *given.statics, *([given.dim] if given.ids else [])]
    rest = without(state, {name for name in brought if name not in shared})
    problems = (_coordinate_mismatch(state, new, name) for name in shared)
    if problem := _mismatch(rest, new) or next(filter(None, problems), None):
        raise ArgumentError(f"Cannot add to {where}: it has {problem}.")
    old, kept = state.group.schema, rest.group.schema
    takes_ids = given.ids is not None and given.dim not in shared
    variables, statics = (
        {**kept.variables, **given.variables},
        {**kept.statics, **_omit(given.statics, shared)},
    )
    schema = replace(
        given if state.group.is_blank else kept,
        # A variable that is replaced keeps its place.
        variables={name: variables[name] for name in {**old.variables, **variables} if name in variables},
        statics=statics,
        ids=given.ids if takes_ids else kept.ids,
        dim=kept.dim if rest.group.has_rows else given.dim,
        unlimited=tuple(dict.fromkeys([*kept.unlimited, *given.unlimited])),
    )
    if not (schema.variables or schema.ids):
        schema = replace(schema, dim=free_name(schema.dim, {*statics, *_sizes(schema)}))
    schema = replace(schema, flags=free_name(schema.flags, names_in(schema)))
    check_schema(schema)
    is_alone = not (rest.group.has_rows or kept.statics)
    extra = dict(new.extra) if is_alone else _merged_extra(rest.group.extra, new.extra)
    if XARRAY in state.group.extra and XARRAY not in new.extra:
        extra = _merged_extra(extra, _roles_kept(state.group, given))
    group = replace(
        rest.group,
        schema=schema,
        rows=rest.group.rows if rest.group.has_rows else new.rows or 0,
        extra=_with_array(extra, schema) if brought else state.group.extra,
    )
    attrs = dict(rest.metadata.attrs)
    if is_alone:  # What we added for the sake of the old variables goes with them.
        attrs[ROOT] = _omit(
            attrs.get(ROOT, {}), rest.group.extra.get(XARRAY, {}).get("added", {}).get(ROOT, ())
        )
    metadata = StoreMetadata(
        _merged_by_owner(attrs, new.metadata.attrs),
        new.metadata.ids if takes_ids else rest.metadata.ids,
        {**rest.metadata.statics, **_omit(new.metadata.statics, shared)},
    )
    return GroupState(group, metadata)
