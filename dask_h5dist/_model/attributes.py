"""The attributes that say what stored numbers mean, and how two sets of them compare."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from dask_h5dist._model.dtypes import DType

Attrs: TypeAlias = Mapping[str, Mapping[str, Any]]  # By owner: a dataset, or ROOT.

ROOT = ""  # The owner of a store's or file's own attributes.

FILLS = ("_FillValue", "missing_value")
LIMITS = ("valid_range", "valid_min", "valid_max")
PACKING = {"scale_factor": 1, "add_offset": 0}  # With the values that change nothing.
# What stands for CF's `units` in NASA's products, openPMD, PIConGPU and Karabo.
_OTHER_UNITS = ("unit", "Units", "unitSI", "sim_unit", "unitSymbol", "metricPrefixSymbol")
# Rows that disagree on one of these cannot be one array.
MEANING = ("units", "calendar", *PACKING, *FILLS, "_Unsigned", *_OTHER_UNITS)
# Readers use these too, but appended rows may have good reason to extend or correct them.
ADVISORY = (*LIMITS, "flag_values", "flag_masks", "flag_meanings", "positive", "standard_name")

_CALENDAR_SYNONYMS = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}


class Difference(NamedTuple):
    """An attribute's two values. Its text follows the words "it has"."""

    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.key}={_plain(self.old)!r}, not {_plain(self.new)!r}"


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


def _normalized(attrs: Mapping[str, Any], key: str) -> Any:
    """An attribute in one spelling, whichever library wrote or read it. None if it is absent."""
    value = _plain(attrs.get(key))
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if key == "calendar" and isinstance(value, str):
        return _CALENDAR_SYNONYMS.get(value.lower(), value.lower())
    # NaN marks a gap whether or not an attribute says so.
    return None if key in FILLS and isinstance(value, float) and value != value else value


def agree_on(key: str, a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    """Whether an attribute is the same in both. One that readers interpret may differ in spelling."""
    if key in MEANING or key in ADVISORY:
        return same_attr(_normalized(a, key), _normalized(b, key))
    return same_attr(a.get(key), b.get(key))


def meaning_difference(
    old: Mapping[str, Any], new: Mapping[str, Any], *, optional: Collection[str] = _OTHER_UNITS
) -> Difference | None:
    """The first attribute of MEANING that differs. An `optional` one counts only if both have it."""
    for key in MEANING:
        holders = (key in old) + (key in new)
        if holders >= (2 if key in optional else 1) and not agree_on(key, old, new):
            return Difference(key, old.get(key), new.get(key))
    return None


def relabelling(stored: Mapping[str, Any], given: Mapping[str, Any]) -> list[str]:
    """The advisory attributes that `given` would replace, and the limits and units that it would add."""
    keys = [*LIMITS, *_OTHER_UNITS, *(key for key in ADVISORY if key in stored)]
    return [key for key in given if key in keys and not agree_on(key, stored, given)]


def is_packed(attrs: Mapping[str, Any]) -> bool:
    return any(key in attrs and not agree_on(key, attrs, PACKING) for key in PACKING)


def looks_decoded(stored: Mapping[str, Any], dtype: DType, given: Mapping[str, Any], new: DType) -> bool:
    """Whether values of type `new` are floats for packed integers, and do not say that they are packed."""
    return is_packed(stored) and not is_packed(given) and dtype.kind in "iu" and new.kind == "f"


def packing_problem(stored: Mapping[str, Any]) -> str:
    """Why decoded values are refused, to follow the name of a packed variable."""
    packing = ", ".join(f"{key}={_normalized(stored, key)!r}" for key in PACKING if key in stored)
    return (
        f"packed ({packing}), and the new values seem to be decoded. Give packed values: a NumPy or Dask "
        "array of the stored type, or an xarray object opened with mask_and_scale=False"
    )


def attr_label(owner: str, name: str) -> str:
    return f"{name!r} of {owner!r}" if owner else repr(name)


def fill_values(attrs: Mapping[str, Any]) -> list[Any]:
    """The values other than NaN that mark gaps."""
    found = [_normalized(attrs, key) for key in FILLS]
    values = [item for value in found for item in (value if isinstance(value, list) else [value])]
    return [value for value in values if value is not None and value == value]
