"""CF attributes of variables that xarray has decoded.

Unless they are encoded, values are stored as they are in memory, so the file's attributes must describe
those. A *note* in the manifest says how the object differed: its `encoding`, and its own valid `limits`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from dask_h5dist._hdf5.attrs import spell, unspell
from dask_h5dist._model.attributes import FILLS, LIMITS, PACKING, agree_on, fill_values, is_packed
from dask_h5dist._model.dtypes import DType
from dask_h5dist._model.values import same_values

# They name other variables, and `decode_coords="all"` moves them to `encoding`.
REFERENCES = (
    "bounds",
    "cell_measures",
    "climatology",
    "formula_terms",
    "geometry",
    "grid_mapping",
    "interior_ring",
    "node_coordinates",
    "node_count",
    "part_node_count",
)
_OPPOSITE = {"valid_min": "valid_max", "valid_max": "valid_min", "valid_range": "valid_range"}


def references(variable: xr.Variable) -> dict[str, str]:
    """The attributes naming other variables that are only in `encoding`."""
    return _texts(variable, REFERENCES)


def _texts(variable: xr.Variable, keys: tuple[str, ...]) -> dict[str, str]:
    found = {key: variable.encoding.get(key) for key in keys if key not in variable.attrs}
    return {key: str(value) for key, value in found.items() if isinstance(value, str)}


def _decoded_limits(limits: Mapping[str, Any], encoding: Mapping[str, Any], dtype: Any) -> dict[str, Any]:
    """Valid limits for the decoded values. They are left out where we cannot tell what they count in."""
    if dtype.kind in "mMO" or not encoding.keys() & {"dtype", "_Unsigned", *PACKING}:
        return {}
    decoded, stored = {}, np.dtype(encoding.get("dtype", np.int64))
    for key, value in limits.items():
        limit = np.array(value)
        if limit.dtype.kind == "f" and stored.kind != "f":
            decoded[key] = value  # By their type, these are limits of the unpacked values already.
            continue
        if str(encoding.get("_Unsigned")).lower() == "true" and stored.kind == "i":
            limit = limit.astype(f"u{stored.itemsize}")
        limit = limit.astype(dtype)
        if dtype.kind == "f" and is_packed(encoding):
            # The steps and types of xarray's own decoding, so that a value at a limit stays valid.
            scale, offset = (encoding.get(name, neutral) for name, neutral in PACKING.items())
            limit *= np.asarray(scale).item() if np.ndim(scale) else scale
            limit += np.asarray(offset).item() if np.ndim(offset) else offset
            if np.all(scale < 0):
                key, limit = _OPPOSITE[key], np.flip(limit)
        decoded[key] = np.array(limit)[()]
    return decoded


def _are_narrow_integers(limits: Mapping[str, Any]) -> bool:
    dtypes = [np.asarray(value).dtype for value in limits.values()]
    return all(dtype.kind in "iu" and dtype.itemsize < 8 for dtype in dtypes)


def is_recoded(given: xr.Variable, stored: xr.Variable) -> bool:
    """Whether encoding a variable has made its numbers count something else than in the file it came from."""
    before = {**given.encoding, **given.attrs}
    return given is not stored and not all(agree_on(key, before, stored.attrs) for key in (*PACKING, "units"))


def for_netcdf(variable: xr.Variable, *, has_other_units: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    """A variable's attributes as they apply to its values, and the note from which `restored` undoes that.

    If it `has_other_units` than its valid limits, as decoded times do, these are only noted.
    """
    attrs, encoding = dict(variable.attrs), variable.encoding
    texts = _texts(variable, (*REFERENCES, "coordinates"))
    note: dict[str, Any] = {"texts": texts} if texts else {}
    limits = {key: attrs[key] for key in LIMITS if spell(attrs.get(key))}
    unpacked = is_packed(encoding) and not is_packed(attrs) and variable.dtype.kind == "f"
    unsigned = "_Unsigned" in encoding and "_Unsigned" not in attrs and variable.dtype.kind in "uf"
    # Most operations keep the attributes but drop the encoding. Then only the limits' type shows a packing.
    widened = variable.dtype.kind == "f" and not is_packed(attrs) and _are_narrow_integers(limits)
    if not limits or not (has_other_units or unpacked or unsigned or widened):
        return attrs, note
    note["limits"] = {key: spell(value) for key, value in limits.items()}
    if not has_other_units:  # The limits make sense only with the packing, so that comes back too.
        note["numbers"] = {key: text for key in (*PACKING, *FILLS) if (text := spell(encoding.get(key)))}
        note["texts"] = texts | _texts(variable, ("_Unsigned",))
        if "dtype" in encoding:
            note["dtype"] = np.dtype(encoding["dtype"]).str
    others = {key: value for key, value in attrs.items() if key not in limits}
    return others | _decoded_limits(limits, _encoding(note), variable.dtype), note


def _encoding(note: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {key: unspell(text) for key, text in note.get("numbers", {}).items()}
    return {
        **note.get("texts", {}),
        **numbers,
        **({"dtype": np.dtype(note["dtype"])} if "dtype" in note else {}),
    }


def without_repeated_limits(
    attrs: Mapping[str, Any],
    note: Mapping[str, Any],
    stored: Mapping[str, Any],
    stored_note: Mapping[str, Any],
) -> dict[str, Any]:
    """The attributes of appended values, less limits that the object had in common with the stored one."""
    if is_packed(_encoding(note)) and is_packed(_encoding(stored_note)):
        return dict(attrs)  # Both are decoded already, perhaps by different factors.
    new, old = (
        _own_limits(n) or {key: a[key] for key in LIMITS if key in a}
        for a, n in ((attrs, note), (stored, stored_note))
    )
    repeated = new.keys() == old.keys() and all(np.array_equal(new[key], old[key]) for key in new)
    return {key: value for key, value in attrs.items() if not (repeated and key in LIMITS)}


def _own_limits(note: Mapping[str, Any]) -> dict[str, Any]:
    return {key: unspell(text) for key, text in note.get("limits", {}).items()}


def restored(
    attrs: Mapping[str, Any], note: Mapping[str, Any], dtype: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes and the encoding that the variable had, from the attributes in the file."""
    attrs, encoding = dict(attrs), _encoding(note)
    if limits := _own_limits(note):
        written = _decoded_limits(limits, encoding, dtype)
        found = {key: attrs[key] for key in LIMITS if spell(attrs.get(key))}
        if found.keys() == written.keys() and all(
            same_values(np.asarray(found[key]), np.asarray(written[key])) for key in found
        ):
            attrs = {key: value for key, value in attrs.items() if key not in found} | limits
        else:  # An append has brought other limits, which the packing does not apply to.
            encoding = {key: encoding[key] for key in (*REFERENCES, "coordinates") if key in encoding}
    return attrs, {key: value for key, value in encoding.items() if key not in attrs}


def with_fills(data: Any, variable: xr.Variable, stored: Mapping[str, Any], dtype: DType) -> Any:
    """The `data` of a variable, with the stored fill value in the cells that xarray masked.

    NaN is kept if `dtype` can hold it and it did not come from that fill value, as it is in a new store.
    """
    was_masked = any(fill in fill_values(stored) for fill in fill_values(variable.encoding))
    if dtype.kind == "f" and not was_masked:
        return data
    fills = [stored[key] for key in FILLS if spell(stored.get(key))]
    if not fills or data.dtype.kind != "f" or variable.attrs.keys() & set(FILLS):
        return data
    fill = np.ravel(fills[0])[0]
    if np.isnan(fill):
        return data
    # A Python number takes on the type of the values, which could round a large integer.
    return np.where(np.isnan(data), fill if fill.dtype.kind in "iu" else float(fill), data)
