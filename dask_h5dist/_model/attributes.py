"""Attributes of inputs whose rows are to become one array, and what they say that the values mean."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from dask_h5dist._model.dtypes import DType

Attrs: TypeAlias = Mapping[str, Mapping[str, Any]]  # By owner: a dataset, or "" for the file.

ROOT = ""  # The owner of a store's or file's own attributes.

FILLS = ("_FillValue", "missing_value")
LIMITS = ("valid_range", "valid_min", "valid_max")
PACKING = {"scale_factor": 1, "add_offset": 0}  # With the values that change nothing.
# They say what the stored numbers mean, so rows that disagree on them cannot be one array.
MEANING = ("units", "calendar", *PACKING, *FILLS, "_Unsigned")
# Readers go by these too, but rows that are added may have good reason to extend or correct them.
_ADVISORY = (*LIMITS, "flag_values", "flag_masks", "flag_meanings", "positive", "standard_name")


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def same_attr(a: Any, b: Any) -> bool:
    """Whether two attributes have the same value, as Python or NumPy objects."""
    # As Python values, times would have lost their unit.
    if any(getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M") for value in (a, b)):
        return repr(a) == repr(b)
    a, b = _plain(a), _plain(b)
    return bool(a == b) or repr(a) == repr(b)  # The text makes NaN equal to NaN.


def _stated(attrs: Mapping[str, Any], key: str) -> Any:
    """An attribute, less the differences that come from how it was written or read."""
    value = _plain(attrs.get(key))
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    # NaN marks a gap whether or not an attribute says so.
    return None if key in FILLS and isinstance(value, float) and value != value else value


def meaning_difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> str | None:
    """The first attribute that says what a variable's numbers mean, and differs between `a` and `b`."""
    for key in MEANING:
        if not same_attr(_stated(a, key), _stated(b, key)):
            return f"{key}={_plain(a.get(key))!r}, not {_plain(b.get(key))!r}"
    return None


def contradiction(a: Mapping[str, Any], b: Mapping[str, Any]) -> str | None:
    """As `meaning_difference`, but an attribute that only one of them has is no difference."""
    return meaning_difference({**b, **a}, {**a, **b})


def relabelling(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The advisory attributes that `given` would replace, and the valid limits that it would add."""
    keys = [key for key in _ADVISORY if key in given and (key in stored or key in LIMITS)]
    return [key for key in keys if _stated(stored, key) != _stated(given, key)]


def is_packed(attrs: Mapping[str, Any]) -> bool:
    return any(
        key in attrs and not same_attr(_stated(attrs, key), neutral) for key, neutral in PACKING.items()
    )


def looks_decoded(stored: Mapping[str, Any], dtype: DType, given: Mapping[str, Any], new: DType) -> bool:
    """Whether values of type `new` are floats for packed integers, and do not say that they are packed."""
    return is_packed(stored) and not is_packed(given) and dtype.kind in "iu" and new.kind == "f"


def packing_problem(stored: Mapping[str, Any]) -> str:
    """Why decoded values are refused, to follow the name of a packed variable."""
    packing = ", ".join(f"{key}={_stated(stored, key)!r}" for key in PACKING if key in stored)
    return (
        f"packed ({packing}), and the new values seem to be decoded. Give packed values: a NumPy or Dask "
        "array of the stored type, or an xarray object opened with mask_and_scale=False"
    )


def attr_label(owner: str, name: str) -> str:
    return f"{name!r} of {owner!r}" if owner else repr(name)
