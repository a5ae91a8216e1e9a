"""Attributes of inputs whose rows are to become one array."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from dask_h5dist.errors import ArgumentError

Attrs: TypeAlias = Mapping[str, Mapping[str, Any]]  # By owner: a dataset, or "" for the file.

# They say what the stored numbers mean, so rows that disagree on them cannot be one array.
_MEANING = ("units", "calendar", "scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _same(a: Any, b: Any) -> bool:
    # As Python values, times would have lost their unit.
    if any(getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M") for value in (a, b)):
        return repr(a) == repr(b)
    a, b = _plain(a), _plain(b)
    return bool(a == b) or repr(a) == repr(b)  # The text makes NaN equal to NaN.


def meaning_difference(a: Mapping[str, Any], b: Mapping[str, Any]) -> str | None:
    """The first attribute that says what a variable's numbers mean, and differs between `a` and `b`."""
    for key in _MEANING:
        if not _same(a.get(key), b.get(key)):
            return f"{key}={_plain(a.get(key))!r}, not {_plain(b.get(key))!r}"
    return None


def attr_label(owner: str, name: str) -> str:
    return f"{name!r} of {owner!r}" if owner else repr(name)


def common_attrs(inputs: Iterable[tuple[object, Attrs]]) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """What all inputs, each given with its name, agree on; and the labels of the other attributes."""
    rest = iter(inputs)
    first, model = next(rest)
    differing: set[tuple[str, str]] = set()
    for other, attrs in rest:
        for owner in {**model, **attrs}:
            a, b = model.get(owner, {}), attrs.get(owner, {})
            for name in {**a, **b}:
                if name in a and name in b and _same(a[name], b[name]):
                    continue
                if owner and name in _MEANING:
                    raise ArgumentError(
                        f"The attribute {attr_label(owner, name)} differs between {other} and {first}, so "
                        "their numbers cannot be mixed; take them one by one, or decode them with xarray."
                    )
                differing.add((owner, name))
    common = {o: {n: v for n, v in own.items() if (o, n) not in differing} for o, own in model.items()}
    return common, sorted(attr_label(*key) for key in differing)
